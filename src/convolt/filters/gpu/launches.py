"""Separable filters: one or two axes of every sample of a batch, in one launch."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from convolt.core.devices import Device, describe
from convolt.core.views import View
from convolt.device.gpu.indexing import mode_argument
from convolt.filters.gpu import ptx, tiling
from convolt.filters.gpu import table as fields
from convolt.filters.gpu.bands import band_bytes, filter_by_bands, weigh
from convolt.filters.gpu.strips import (
    Source,
    Stage,
    Target,
    filter_by_strips,
    readable_cell,
    small_divmod,
    stage_bytes,
)
from convolt.filters.gpu.table import (
    column_offset,
    common,
    field,
    own_entry,
    own_part,
    own_plane,
    own_window,
    size,
)
from convolt.filters.problem import AXES, Batch, Filtering, Table, Windows
from convolt.runtime.compiler import KernelBuild, Resources
from convolt.runtime.recorder import Recorder

# A tensor's shape, strides and dtype.
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


@triton.jit
def filter_tiles(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,  # each window's length, and its taps before the centre
    taps: tl.tensor,
    stand_in: tl.tensor,
    LANES: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    DOWN: tl.constexpr,  # the padding mode, or None if that axis has no window
    ACROSS: tl.constexpr,
    BANDS: tl.constexpr,  # whether the dtypes allow the tensor cores
    WIDE: tl.constexpr,  # whether a size needs 64 bits
    CHAINED: tl.constexpr,
) -> None:
    """Filter a run of rows, of as many pixels and channels as give each lane one column.

    Fast because: memory is read and written once, and what lies between the axes stays on chip.
    """
    entry, item, index = own_entry(table)
    index, pixels = own_part(index, common(table, fields.TILE_PIXELS), entry, fields.PIXEL, WIDE)
    length = common(table, fields.TILE_CHANNELS)
    index, channels = own_part(index, length, entry, fields.CHANNEL, WIDE)
    index, rows = own_part(index, common(table, fields.RUN_ROWS), entry, fields.ROW, WIDE)
    sources, targets, last = own_plane(index, entry, sources, targets)
    # Samples with windows of their own are either the entries or the last outer axis.
    down = own_window(table, spans, taps, item + last, fields.DOWN_WINDOW, DOWN)
    across = own_window(table, spans, taps, item + last, fields.ACROSS_WINDOW, ACROSS)

    lane = tl.arange(0, LANES)
    staged = pixels.cells + across.length - 1
    columns = channels.cells * staged
    is_interleaved = common(table, fields.INTERLEAVED) != 0
    column = tl.minimum(lane, columns - 1)  # spare lanes repeat the last one's work
    slow, fast = small_divmod(column, tl.where(is_interleaved, channels.cells, staged))
    channel, pixel = tl.where(is_interleaved, fast, slow), tl.where(is_interleaved, slow, fast)

    width = size(entry, fields.SOURCE_SIZES + fields.PIXEL, WIDE)
    read, exists = readable_cell(pixels.first + pixel - across.before, width, ACROSS)
    source = Source(
        sources + column_offset(entry, fields.SOURCE_PITCHES, read, channels.first + channel),
        exists,
        rows.first - down.before,
        size(entry, fields.SOURCE_SIZES + fields.ROW, WIDE),
        field(entry, fields.SOURCE_PITCHES + fields.ROW),
    )
    pitch = field(entry, fields.TARGET_PITCHES + fields.ROW)
    targets += rows.first * pitch
    written = pixels.first + pixel
    target = Target(
        targets + column_offset(entry, fields.TARGET_PITCHES, written, channels.first + channel),
        (lane < columns) & (pixel < pixels.cells),
        rows.cells,
        pitch,
    )

    memory = ptx.reserve(stand_in, SHARED_BYTES)
    if BANDS:
        suits_bands, losses = weigh(down, across, lane)
    if BANDS and suits_bands:
        dilation = tl.where(is_interleaved, channels.cells, 1)
        filter_by_bands(source, target, down, across, losses, memory, columns, dilation, DOWN)
    else:
        slots = common(table, fields.CHANNEL_SLOTS)
        stage = Stage(memory, channels.cells, pixels.cells, slots, channel * slots + pixel)
        filter_by_strips(source, target, down, across, stage, columns, DOWN, ACROSS)


class _Pass(NamedTuple):
    recorder: Recorder
    ctas: int
    table: Table


class _Plan(NamedTuple):
    passes: list[_Pass]
    between: list[int]  # the cells of scratch that each pass but the last writes


def workspace_bytes(filtering: Filtering) -> int:
    return sum(_plan(filtering).between) * filtering.sum_dtype.itemsize


def builds(filtering: Filtering) -> tuple[KernelBuild, ...]:
    return tuple(build for each in _plan(filtering).passes for build in each.recorder.builds)


def run(filtering: Filtering) -> None:
    passes, between = _plan(filtering)
    device, dtype = filtering.sources.device, filtering.sum_dtype
    stages = [filtering.sources.tensors[0], filtering.targets.tensors[0]]
    if between:
        scratch = torch.empty(sum(between), dtype=dtype, device=device)
        stages[1:1] = scratch.split_with_sizes(between)
    tables = [each.table for each in passes]
    taps, spans, *uploaded = _uploaded(filtering.windows, tables, dtype, device)
    for each, ends, table in zip(passes, itertools.pairwise(stages), uploaded, strict=True):
        each.recorder.queue(*ends, table, spans, taps, ctas=each.ctas)


def _plan(filtering: Filtering) -> _Plan:
    """A list's tables hold its addresses, so only a single tensor's plan can be kept."""
    sources, targets, windows, modes = filtering
    if len(sources.tensors) > 1:
        return _new_plan(filtering, describe(sources.device))
    source, target = sources.tensors[0], targets.tensors[0]
    forms = (
        (source.shape, source.stride(), source.dtype),
        (target.shape, target.stride(), target.dtype),
    )
    device = describe(source.device)
    return _kept_plan(device, sources.places, forms, windows.taps.shape, windows.longest, modes)


@functools.lru_cache(maxsize=1024)
def _kept_plan(
    device: Device,
    places: tuple[int, ...],
    forms: tuple[_Form, _Form],
    taps_shape: tuple[int, ...],
    longest: tuple[int, ...],
    modes: tuple[str, ...],
) -> _Plan:
    sources, targets = (
        Batch.of([torch.empty_strided(shape, strides, dtype=dtype, device="meta")], places)
        for shape, strides, dtype in forms
    )
    unread = torch.empty(taps_shape, device="meta")
    return _new_plan(Filtering(sources, targets, Windows(unread, unread, longest), modes), device)


def _new_plan(filtering: Filtering, device: Device) -> _Plan:
    sweeps, sums, last = tiling.sweeps(filtering), filtering.sum_dtype, filtering.targets
    stages, between = [filtering.sources], []
    for sweep in sweeps[:-1]:
        shapes = stages[-1].shapes.copy()
        shapes[:, sweep.filtered] = last.shapes[:, sweep.filtered]
        strides, starts, total = last.packing(shapes)
        scratch = torch.empty(total, dtype=sums, device="meta")  # stands for all the tensors
        stages.append(Batch([scratch], last.places, shapes, strides, starts * sums.itemsize))
        between.append(total)

    passes = []
    for sweep, (sources, targets) in zip(sweeps, itertools.pairwise([*stages, last]), strict=True):
        table, ctas, is_wide = tiling.tiling(
            sweep, sources, targets, filtering.windows, sums, device.sm_count
        )
        down, across = (
            filtering.modes[axis - AXES] if axis in sweep.filtered else None
            for axis in sweep.roles[:2]
        )
        dtypes = sources.dtype, targets.dtype, sums
        recorder = _program(device, *dtypes, down, across, sweep.resources, is_wide)
        passes.append(_Pass(recorder, ctas, table))
    return _Plan(passes, between)


@functools.cache
def _program(
    device: Device,
    source: torch.dtype,
    target: torch.dtype,
    sums: torch.dtype,
    down: str | None,
    across: str | None,
    resources: Resources,
    is_wide: bool,
) -> Recorder:
    """One launch, whose grid and sizes each run brings."""
    recorder, lanes = (
        Recorder(device, ("sources", "targets", "table", "spans", "taps")),
        32 * resources.warps,
    )
    bands = tiling.allows_bands(source, target, 2 - (down, across).count(None))
    shared_bytes = max(stage_bytes(lanes), band_bytes(lanes) if bands else 0)
    recorder.launch(
        filter_tiles,
        0,
        resources,
        sources=View("sources", source, (), (), aligned=False),
        targets=View("targets", target, (), (), aligned=False),
        table=View("table", torch.int64, (), (), aligned=False),
        spans=View("spans", torch.int32, (), (), aligned=False),
        taps=View("taps", sums, (), ()),
        stand_in=recorder.scratch((shared_bytes,), torch.uint8) if device.interpreted else None,
        LANES=lanes,
        SHARED_BYTES=shared_bytes,
        DOWN=down and mode_argument(down).value,
        ACROSS=across and mode_argument(across).value,
        BANDS=bands,
        WIDE=is_wide,
    )
    return recorder


def _uploaded(
    windows: Windows, tables: list[Table], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Taps, spans and tables on the device. What the host holds goes in one copy, with no wait."""
    taps, spans, width = windows.taps, windows.spans, tiling.window_taps(windows)
    if taps.device == device:
        if taps.dtype != dtype or taps.shape[-1] != width:
            taps = torch.constant_pad_nd(taps.to(dtype), (0, width - taps.shape[-1]))
        placed, arrays = [taps, spans], tables
    else:
        padded = np.zeros((*taps.shape[:-1], width), f"f{dtype.itemsize}")
        padded[..., : taps.shape[-1]] = taps.numpy()
        placed, arrays = [], [each.ravel().view(np.int64) for each in (padded, spans.numpy())]
        arrays += tables
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=staged.numpy())
    return [*placed, *staged.to(device, non_blocking=True).split_with_sizes(sizes)]
