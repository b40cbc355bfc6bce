"""Cutting a separable filter into GPU passes, and each pass into tiles."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from convolt.core.geometry import ceil_div, round_up
from convolt.filters.gpu import table as fields
from convolt.filters.gpu.strips import SPARE_SLOTS, STEP_TAPS, STRIP_BYTES
from convolt.filters.problem import AXES, SAMPLE, Batch, Filtering, Table, Windows
from convolt.runtime.compiler import Resources

# Small programs wait less at their barriers. But a window's halo takes lanes for every interleaved
# channel, which calls for large ones unless bands need the shared memory.
_SMALL = Resources(warps=8, blocks_per_sm=4)
_LARGE = Resources(warps=16, blocks_per_sm=2)

_WARP = 32  # lanes, and banks of shared memory
_SECTOR_CELLS = 16  # that make a sector of 16-bit cells
_SET_UP_ROWS = 32  # that take a program as long as its set-up
_NARROW_LIMIT = 2**30


class Sweep(NamedTuple):
    """One pass: a batch's axes in the kernel's roles, and which of the first two it filters."""

    roles: tuple[int, ...]
    down: bool
    across: bool
    resources: Resources

    @property
    def filtered(self) -> list[int]:
        return [
            axis for axis, has in zip(self.roles, (self.down, self.across), strict=False) if has
        ]


def allows_bands(source: torch.dtype, target: torch.dtype, axes: int) -> bool:
    return source == target == torch.uint8 and axes == 2


def sweeps(filtering: Filtering) -> tuple[Sweep, ...]:
    sources, windows = filtering.sources, filtering.windows
    strides = sources.strides[0].tolist()
    sizes = sources.shapes.max(0).tolist()
    order = sorted(range(AXES), key=lambda axis: (sizes[axis] == 1, strides[axis], -axis))
    # Only these thresholds matter, so that batches of many sizes share an answer.
    rough = tuple(min(size, _WARP) for size in sizes)
    bands = allows_bands(sources.dtype, filtering.targets.dtype, len(windows.longest))
    is_channels_first = order[0] >= AXES - len(windows.longest)
    resources = _SMALL if bands or is_channels_first else _LARGE
    most = resources.warps * _WARP * 3 // 4  # with more taps, a tile is nearly all halo
    fits = tuple(taps <= most for taps in windows.longest)
    return _sweeps(tuple(order), rough, fits, windows.taps.shape[0] == 1, resources)


@functools.lru_cache(maxsize=256)
def _sweeps(
    order: tuple[int, ...],
    sizes: tuple[int, ...],
    fits: tuple[bool, ...],
    shares_windows: bool,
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
        outer = [] if shares_windows else [SAMPLE]
        free = [axis for axis in order if axis not in (down, across, *outer)]
        rows = max(reversed(free), key=sizes.__getitem__) if down is None else down
        free = [axis for axis in free if axis != rows]
        pixels = max(free, key=sizes.__getitem__) if across is None else across
        free = [axis for axis in free if axis != pixels]
        roles, has_halo = (rows, pixels, *free, *outer), across is not None
        return Sweep(roles, down is not None, has_halo, resources if has_halo else _SMALL)

    return (sweep(downs[0], across), *(sweep(down, None) for down in downs[1:]))


class Tiling(NamedTuple):
    table: Table
    programs: int
    is_wide: bool


def tiling(
    sweep: Sweep,
    sources: Batch,
    targets: Batch,
    windows: Windows,
    sum_dtype: torch.dtype,
    sm_count: int,
) -> Tiling:
    """The kernel's table, as `kernels.gpu.filter_table` lays it out."""
    longest, count, resources = windows.longest, len(sources.shapes), sweep.resources
    down, across = (axis - (AXES - len(longest)) for axis in sweep.roles[:2])
    table = np.empty(fields.COMMON_FIELDS.value + fields.ENTRY_FIELDS.value * count, np.int64)
    by_field = table[fields.COMMON_FIELDS.value :].reshape(-1, count)
    geometry = by_field[fields.SOURCE_SIZES.value :].reshape(4, AXES, count)
    tables = (sources.shapes, targets.shapes, sources.strides, targets.strides)
    np.array([given.T for given in tables]).take(sweep.roles, 1, geometry, "clip")
    for field, batch in ((fields.SOURCE_START, sources), (fields.TARGET_START, targets)):
        np.subtract(batch.addresses, batch.tensors[0].data_ptr(), by_field[field.value])

    read, written = geometry[:2].max(2).tolist()
    height, width, depth = written[:3]
    cells, lanes = STRIP_BYTES.value // sum_dtype.itemsize, resources.warps * _WARP
    pixel_pitch, channel_pitch = geometry[2, 1:3, 0].tolist()
    interleaved = channel_pitch < pixel_pitch
    halo = longest[across] - 1 if sweep.across else 0
    channels, pixels, slots = _tile(width, depth, halo, cells, lanes, interleaved)
    heights, widths, depths, *outer = geometry[1]
    columns = math.prod(outer, start=_count(widths, pixels) * _count(depths, channels))

    # Long runs share their set-up and their first halo, but leave processors idle at the end.
    share = int(columns @ heights) // (resources.blocks_per_sm * sm_count)
    lead = _SET_UP_ROWS + (longest[down] if sweep.down else 0)
    run = max(math.isqrt(min(2 * lead, share) * share), 1)
    run = round_up(ceil_div(height, ceil_div(height, run)), cells)
    ends = (columns * _count(heights, run)).cumsum(out=by_field[fields.PROGRAMS_END.value])
    own_windows = len(longest) if windows.taps.shape[0] > 1 else 0
    common = (count, channels, pixels, run, interleaved, slots, down, across, own_windows)
    table[: fields.COMMON_FIELDS.value] = (*common, window_taps(windows))
    return Tiling(table, int(ends[-1]), max(read + written) >= _NARROW_LIMIT)


def _count(sizes: Table, length: int) -> Table:
    return (sizes + (length - 1)) // length


def window_taps(windows: Windows) -> int:
    return round_up(windows.taps.shape[-1], STEP_TAPS.value)


@functools.lru_cache(maxsize=4096)
def _tile(
    width: int, depth: int, halo: int, cells: int, lanes: int, interleaved: bool
) -> tuple[int, int, int]:
    """A tile's channels and pixels, and the slots that a channel takes in a row of the stage.

    The fewest tiles win. Interleaved channels stay together until half of a tile is halo.
    """

    def most_pixels(channels: int) -> int:
        share = lanes // channels
        most = min(share - halo, share // cells * cells)
        # Tiles of a plane end where sectors do, or two programs would each write half of one.
        return most if interleaved or most >= width else most - most % min(most, _SECTOR_CELLS)

    def count(channels: int) -> int:
        return ceil_div(depth, channels) * ceil_div(width, most_pixels(channels))

    most = min(depth, max(lanes // max(min(2 * halo, width + halo), cells), 1))
    fewest = min(most, _SECTOR_CELLS) if interleaved else 1
    channels = min(range(fewest, most + 1), key=count)
    even = ceil_div(width, ceil_div(width, most_pixels(channels)))
    pixels = min(round_up(even, cells), most_pixels(channels))
    slots = max(pixels + halo, round_up(pixels, cells))
    # Channels that start this many banks apart give each lane of a warp a bank of its own.
    spread = slots + (ceil_div(_WARP, channels) - slots) % _WARP
    overhang = cells + STEP_TAPS.value  # that a strip reads, and never uses
    has_room = (channels - 1) * spread + slots + overhang <= lanes + SPARE_SLOTS.value
    return channels, pixels, spread if interleaved and has_room else slots
