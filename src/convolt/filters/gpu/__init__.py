"""One pass of a filter on the GPU: a launch for an image and two for a volume, whatever the batch.

This module cuts the pass into launches and tiles, and fills the kernel's table.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.core.algorithm import Program
from convolt.core.geometry import ceil_div, round_up
from convolt.filters.gpu import kernel
from convolt.filters.gpu.tiles import SPARE_SLOTS, STEP_TAPS, STRIP_BYTES
from convolt.filters.problem import AXES, SAMPLE, Batch, FilterProblem, Table, Tensors
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

# Small CTAs wait less at their barriers. But a window's halo takes lanes for every interleaved
# channel, which calls for large ones unless bands need the shared memory.
_SMALL = Resources(warps=8, blocks_per_sm=4)
_LARGE = Resources(warps=16, blocks_per_sm=2)

_WARP = 32  # lanes, and banks of shared memory
_SECTOR_ELEMENTS = 16  # that make a sector of 16-bit elements
_SET_UP_ROWS = 32  # that take a CTA as long as its set-up
_NARROW_LIMIT = 2**30


class Sweep(NamedTuple):
    """One launch: a batch's axes in the kernel's roles, and which of the first two it filters."""

    roles: tuple[int, ...]
    down: bool
    across: bool
    resources: Resources

    @property
    def filtered(self) -> list[int]:
        return list(itertools.compress(self.roles, (self.down, self.across)))


class _Launch(NamedTuple):
    recorder: Recorder
    ctas: int
    table: Table


def prepare(problem: FilterProblem) -> Program:
    sweeps, dtype, device = _sweeps(problem), problem.acc_dtype, problem.device.torch_device
    batches = [problem.sources]
    for sweep in sweeps[:-1]:  # each writes to scratch, which the next reads
        shapes = batches[-1].shapes.copy()
        shapes[:, sweep.filtered] = problem.targets.shapes[:, sweep.filtered]
        batches.append(problem.targets.packed(dtype, shapes=shapes))
    between = [batch.buffer_size for batch in batches[1:]]
    pairs = itertools.pairwise([*batches, problem.targets])
    launches = [_launch(problem, sweep, *pair) for sweep, pair in zip(sweeps, pairs, strict=True)]
    tables = [each.table for each in launches]

    def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
        tensors = [sources[problem.sources.anchor], targets[problem.targets.anchor]]
        if between:
            scratch = torch.empty(sum(between), dtype=dtype, device=device)
            tensors[1:1] = scratch.split_with_sizes(between)
        taps, spans, *uploaded = _upload(taps, spans, tables, dtype, device)
        for each, ends, table in zip(launches, itertools.pairwise(tensors), uploaded, strict=True):
            each.recorder.queue(*ends, table, spans, taps, ctas=each.ctas)

    builds = tuple([build for each in launches for build in each.recorder.builds])
    return Program(fill, sum(between) * dtype.itemsize, builds)


def _upload(
    taps: Tensor, spans: Tensor, tables: list[Table], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Taps, spans and tables on the device. What the host holds goes in one copy, with no wait."""
    width = round_up(taps.shape[-1], STEP_TAPS.value)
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


def _sweeps(problem: FilterProblem) -> tuple[Sweep, ...]:
    sources, longest = problem.sources, problem.longest
    strides = sources.strides[0].tolist()
    sizes = sources.largest
    order = sorted(range(AXES), key=lambda axis: (sizes[axis] == 1, strides[axis], -axis))
    # Only these thresholds matter, so that batches of many sizes share an answer.
    rough = tuple(min(size, _WARP) for size in sizes)
    bands = kernel.allows_bands(sources.dtype, problem.targets.dtype, len(longest))
    is_channels_first = order[0] >= AXES - len(longest)
    resources = _SMALL if bands or is_channels_first else _LARGE
    most = resources.warps * _WARP * 3 // 4  # with more taps, a tile is nearly all halo
    fits = tuple(taps <= most for taps in longest)
    return _assign_roles(tuple(order), rough, fits, problem.shares_taps, resources)


@functools.lru_cache(maxsize=256)
def _assign_roles(
    order: tuple[int, ...],
    sizes: tuple[int, ...],
    fits: tuple[bool, ...],
    shares_taps: bool,
    resources: Resources,
) -> tuple[Sweep, ...]:
    """`order` has the innermost axis first. The innermost window that fits a tile goes across."""
    first = AXES - len(fits)
    filtered = [axis for axis in order if axis >= first]
    across = next((axis for axis in filtered if fits[axis - first]), None)
    if len(fits) == 1 and math.prod(sizes[a] for a in order[: order.index(first)]) >= _WARP:
        across = None  # the axes inside it can fill the lanes
    downs: list[int | None] = [axis for axis in filtered if axis != across] or [None]

    def sweep(down: int | None, across: int | None) -> Sweep:
        outer = [] if shares_taps else [SAMPLE]
        free = [axis for axis in order if axis not in (down, across, *outer)]
        rows = max(reversed(free), key=sizes.__getitem__) if down is None else down
        free = [axis for axis in free if axis != rows]
        pixels = max(free, key=sizes.__getitem__) if across is None else across
        free = [axis for axis in free if axis != pixels]
        roles, has_halo = (rows, pixels, *free, *outer), across is not None
        return Sweep(roles, down is not None, has_halo, resources if has_halo else _SMALL)

    return (sweep(downs[0], across), *(sweep(down, None) for down in downs[1:]))


def _launch(problem: FilterProblem, sweep: Sweep, sources: Batch, targets: Batch) -> _Launch:
    """Choose the tiles, and fill the table as `kernel` lays it out."""
    longest, count, resources = problem.longest, len(sources.shapes), sweep.resources
    down, across = (axis - (AXES - len(longest)) for axis in sweep.roles[:2])
    table = np.empty(kernel.COMMON_FIELDS.value + kernel.ENTRY_FIELDS.value * count, np.int64)
    by_field = table[kernel.COMMON_FIELDS.value :].reshape(-1, count)
    geometry = by_field[kernel.SOURCE_SIZES.value :].reshape(4, AXES, count)
    tables = (sources.shapes, targets.shapes, sources.strides, targets.strides)
    np.array([given.T for given in tables]).take(sweep.roles, 1, geometry, "clip")
    by_field[kernel.SOURCE_START.value] = sources.offsets
    by_field[kernel.TARGET_START.value] = targets.offsets

    largest = (sources if targets.shapes is sources.shapes else targets).largest
    written = [largest[axis] for axis in sweep.roles]
    height, width, depth = written[:3]
    strip, lanes = STRIP_BYTES.value // problem.acc_dtype.itemsize, resources.warps * _WARP
    pixel_pitch, channel_pitch = geometry[2, 1:3, 0].tolist()
    interleaved = channel_pitch < pixel_pitch
    halo = longest[across] - 1 if sweep.across else 0
    channels, pixels, slots = _tile(width, depth, halo, strip, lanes, interleaved)
    heights, widths, depths, *outer = geometry[1]
    columns = _count(widths, pixels)
    # Each NumPy call counts, so factors that are all ones are left out.
    if depth > channels or max(written[3:]) > 1 or not targets.is_full:
        columns = math.prod(outer, start=columns * _count(depths, channels))

    # Long runs share their set-up and their first halo, but leave SMs idle at the end.
    share = int(columns @ heights) // (resources.blocks_per_sm * problem.device.sm_count)
    lead = _SET_UP_ROWS + (longest[down] if sweep.down else 0)
    run = max(math.isqrt(min(2 * lead, share) * share), 1)
    run = round_up(ceil_div(height, ceil_div(height, run)), strip)
    ends = (columns * _count(heights, run)).cumsum(out=by_field[kernel.CTAS_END.value])
    own_axes = 0 if problem.shares_taps else len(longest)
    axis_taps = round_up(max(longest), STEP_TAPS.value)
    common = (count, channels, pixels, run, interleaved, slots, down, across, own_axes, axis_taps)
    table[: kernel.COMMON_FIELDS.value] = common

    down_mode = problem.modes[down] if sweep.down else None
    across_mode = problem.modes[across] if sweep.across else None
    dtypes = sources.dtype, targets.dtype, problem.acc_dtype
    is_wide = max(sources.largest + written) >= _NARROW_LIMIT
    recorder = kernel.recorded_launch(
        problem.device, *dtypes, down_mode, across_mode, resources, is_wide
    )
    return _Launch(recorder, int(ends[-1]), table)


def _count(sizes: Table, length: int) -> Table:
    return (sizes + (length - 1)) // length


@functools.lru_cache(maxsize=4096)
def _tile(
    width: int, depth: int, halo: int, strip: int, lanes: int, interleaved: bool
) -> tuple[int, int, int]:
    """A tile's channels and pixels, and the slots that a channel takes in a row of the stage.

    The fewest tiles win. Interleaved channels stay together until half of a tile is halo.
    """

    def most_pixels(channels: int) -> int:
        share = lanes // channels
        most = min(share - halo, share // strip * strip)
        # Tiles of a plane end where sectors do, or two CTAs would each write half of one.
        return most if interleaved or most >= width else most - most % min(most, _SECTOR_ELEMENTS)

    def count(channels: int) -> int:
        return ceil_div(depth, channels) * ceil_div(width, most_pixels(channels))

    most = min(depth, max(lanes // max(min(2 * halo, width + halo), strip), 1))
    fewest = min(most, _SECTOR_ELEMENTS) if interleaved else 1
    channels = min(range(fewest, most + 1), key=count)
    even = ceil_div(width, ceil_div(width, most_pixels(channels)))
    pixels = min(round_up(even, strip), most_pixels(channels))
    slots = max(pixels + halo, round_up(pixels, strip))
    # Channels that start this many banks apart give each lane of a warp a bank of its own.
    spread = slots + (ceil_div(_WARP, channels) - slots) % _WARP
    overhang = strip + STEP_TAPS.value  # that a strip reads, and never uses
    has_room = (channels - 1) * spread + slots + overhang <= lanes + SPARE_SLOTS.value
    return channels, pixels, spread if interleaved and has_room else slots
