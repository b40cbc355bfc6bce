"""Cutting a separable filter into GPU passes, and each pass into tiles."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from convolt.algorithms.filters.base import Windows
from convolt.algorithms.filters.batches import AXES, SAMPLE, Batch, Table
from convolt.kernels.gpu import separable
from convolt.problems.integers import ceil_div, round_up

LANES = 512
RESIDENT = 2
_STRIP_BYTES = 64
_LONGEST_ACROSS = LANES * 3 // 4  # taps; with more, a tile is nearly all halo
_WARP = 32  # lanes, and banks of shared memory
_SECTOR_CELLS = 16  # that make a sector of 16-bit cells
_MOST_TILES = 16  # of a run, which share a program's set-up and their halos in the L1 cache
_FEWEST_WAVES = 6
_NARROW_LIMIT = 2**30


class Sweep(NamedTuple):
    """One pass: the axes of a batch in the kernel's roles, and which of the first two it filters."""

    roles: tuple[int, ...]
    down: bool
    across: bool

    @property
    def filtered(self) -> list[int]:
        return [
            axis for axis, has in zip(self.roles, (self.down, self.across), strict=False) if has
        ]


def strip_cells(sum_dtype: torch.dtype) -> int:
    return _STRIP_BYTES // sum_dtype.itemsize


def sweeps(sources: Batch, longest: Sequence[int], *, shares_windows: bool) -> tuple[Sweep, ...]:
    strides = sources.strides[0].tolist()
    sizes = sources.shapes.max(0).tolist()
    order = sorted(range(AXES), key=lambda axis: (sizes[axis] == 1, strides[axis], -axis))
    # Only these thresholds matter, so that batches of many sizes share an answer.
    rough = tuple(min(size, _WARP) for size in sizes)
    fits = tuple(taps <= _LONGEST_ACROSS for taps in longest)
    return _sweeps(tuple(order), rough, fits, shares_windows)


@functools.lru_cache(maxsize=256)
def _sweeps(
    order: tuple[int, ...], sizes: tuple[int, ...], fits: tuple[bool, ...], shares_windows: bool
) -> tuple[Sweep, ...]:
    """`order` has the innermost axis first. The innermost window that fits a tile goes across."""
    first = AXES - len(fits)
    filtered = [axis for axis in order if axis >= first]
    across = next((axis for axis in filtered if fits[axis - first]), None)
    if len(fits) == 1 and math.prod(sizes[a] for a in order[: order.index(first)]) >= _WARP:
        across = None  # the axes inside it can fill the lanes
    downs = [axis for axis in filtered if axis != across] or [None]

    def sweep(down: int | None, across: int | None) -> Sweep:
        outer = [] if shares_windows else [SAMPLE]
        free = [axis for axis in order if axis not in (down, across, *outer)]
        rows = max(reversed(free), key=sizes.__getitem__) if down is None else down
        free = [axis for axis in free if axis != rows]
        pixels = max(free, key=sizes.__getitem__) if across is None else across
        free = [axis for axis in free if axis != pixels]
        return Sweep((rows, pixels, *free, *outer), down is not None, across is not None)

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
    processors: int,
) -> Tiling:
    """The kernel's table, as `kernels.gpu.separable` lays it out."""
    longest = windows.longest
    count, first = len(sources.shapes), AXES - len(longest)
    rows, pixels, channels = sweep.roles[:3]
    table = np.empty(separable.COMMON_FIELDS.value + count * separable.ENTRY_FIELDS.value, np.int64)
    entries = table[separable.COMMON_FIELDS.value :].reshape(count, -1)
    geometry = np.stack((sources.shapes, targets.shapes, sources.strides, targets.strides), 1)
    geometry = geometry[:, :, sweep.roles]
    entries[:, separable.SOURCE_SIZES.value :] = geometry.reshape(count, -1)
    for field, batch in ((separable.SOURCE_START, sources), (separable.TARGET_START, targets)):
        offsets = batch.addresses - batch.tensors[0].data_ptr()
        entries[:, field.value] = offsets // batch.dtype.itemsize

    largest = geometry.max(0).tolist()
    cells, halo = strip_cells(sum_dtype), longest[pixels - first] - 1 if sweep.across else 0
    interleaved = bool(sources.strides[0, channels] < sources.strides[0, pixels])
    tile_channels, tile_pixels, slots = _tile(*largest[1][1:3], halo, cells, interleaved)
    sizes = geometry[:, 1]
    columns = ceil_div(sizes[:, 1], tile_pixels) * ceil_div(sizes[:, 2], tile_channels)
    columns *= sizes[:, 3:].prod(1)
    tiles = int(columns @ sizes[:, 0]) // cells
    run = min(max(tiles // (_FEWEST_WAVES * RESIDENT * processors), 1), _MOST_TILES) * cells
    run = round_up(ceil_div(largest[1][0], ceil_div(largest[1][0], run)), cells)
    programs = columns * ceil_div(sizes[:, 0], run)
    ends = programs.cumsum()
    entries[:, separable.FIRST_PROGRAM.value] = ends - programs
    table[: separable.COMMON_FIELDS.value] = (
        count,
        tile_channels,
        tile_pixels,
        run,
        interleaved,
        slots,
        rows - first,
        pixels - first,
        len(longest) if len(windows.taps) > 1 else 0,
        window_taps(windows),
    )
    return Tiling(table, int(ends[-1]), max(*largest[0], *largest[1]) >= _NARROW_LIMIT)


def window_taps(windows: Windows) -> int:
    return round_up(windows.taps.shape[-1], separable.STEP_TAPS.value)


@functools.lru_cache(maxsize=4096)
def _tile(width: int, depth: int, halo: int, cells: int, interleaved: bool) -> tuple[int, int, int]:
    """A tile's channels and pixels, and the slots that a channel takes in a row of the stage.

    The fewest tiles win. Interleaved channels stay together until half of a tile is halo.
    """

    def most_pixels(channels: int) -> int:
        share = LANES // channels
        return min(share - halo, share // cells * cells)

    def count(channels: int) -> int:
        return ceil_div(depth, channels) * ceil_div(width, most_pixels(channels))

    most = min(depth, max(LANES // max(min(2 * halo, width + halo), cells), 1))
    fewest = min(most, _SECTOR_CELLS) if interleaved else 1
    channels = min(range(fewest, most + 1), key=count)
    even = ceil_div(width, ceil_div(width, most_pixels(channels)))
    pixels = min(round_up(even, cells), most_pixels(channels))
    slots = max(pixels + halo, round_up(pixels, cells))
    # Channels that start this many banks apart give each lane of a warp a bank of its own.
    spread = slots + (ceil_div(_WARP, channels) - slots) % _WARP
    overhang = cells + separable.STEP_TAPS.value  # that a strip reads, and never uses
    has_room = (channels - 1) * spread + slots + overhang <= LANES + separable.SPARE_SLOTS.value
    return channels, pixels, spread if interleaved and has_room else slots
