"""Launching the passes of a separable filter."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.algorithms.filters import tiling
from convolt.algorithms.filters.base import Filtering, Windows
from convolt.algorithms.filters.batches import AXES, Batch, Table
from convolt.kernels.gpu.borders import mode_argument
from convolt.kernels.gpu.filter_bands import band_bytes
from convolt.kernels.gpu.filter_strips import stage_bytes
from convolt.kernels.gpu.separable import filter_tiles
from convolt.problems.device import Device
from convolt.runtime.compiler import KernelBuild, Resources
from convolt.runtime.devices import describe
from convolt.runtime.program import Program
from convolt.runtime.view import View

# A tensor's shape, strides and dtype.
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Pass(NamedTuple):
    program: Program
    programs: int
    table: Table


class _Plan(NamedTuple):
    passes: list[_Pass]
    between: list[int]  # the cells of scratch that each pass but the last writes


def workspace_bytes(filtering: Filtering) -> int:
    return sum(_plan(filtering).between) * filtering.sum_dtype.itemsize


def builds(filtering: Filtering) -> tuple[KernelBuild, ...]:
    return tuple(build for each in _plan(filtering).passes for build in each.program.builds)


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
        each.program.run(*ends, table, spans, taps, programs=each.programs)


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
        table, programs, is_wide = tiling.tiling(
            sweep, sources, targets, filtering.windows, sums, device.processors
        )
        down, across = (
            filtering.modes[axis - AXES] if axis in sweep.filtered else None
            for axis in sweep.roles[:2]
        )
        dtypes = sources.dtype, targets.dtype, sums
        program = _program(device, *dtypes, down, across, sweep.resources, is_wide)
        passes.append(_Pass(program, programs, table))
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
) -> Program:
    """One launch, whose grid and sizes each run brings."""
    program, lanes = Program(device), 32 * resources.warps
    bands = tiling.allows_bands(source, target, 2 - (down, across).count(None))
    shared_bytes = max(stage_bytes(lanes), band_bytes(lanes) if bands else 0)
    program.launch(
        filter_tiles,
        0,
        resources,
        sources=View(0, source, (), (), aligned=False),
        targets=View(1, target, (), (), aligned=False),
        table=View(2, torch.int64, (), (), aligned=False),
        spans=View(3, torch.int32, (), (), aligned=False),
        taps=View(4, sums, (), ()),
        stand_in=program.scratch((shared_bytes,), torch.uint8) if device.interpreted else None,
        LANES=lanes,
        SHARED_BYTES=shared_bytes,
        DOWN=down and mode_argument(down).value,
        ACROSS=across and mode_argument(across).value,
        BANDS=bands,
        WIDE=is_wide,
    )
    return program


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
