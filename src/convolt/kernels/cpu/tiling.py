"""How a separable filter is cut into tiles, and the scratch memory in which a thread filters one."""

import itertools
import math
from typing import NamedTuple

from convolt.problems.integers import ceil_div, round_up

ROWS_AT_ONCE = 4
CACHE_LINE = 64

_ROW_BYTES = 8 << 10  # a row is read once for each tap, so it must stay in the first-level cache
_RING_BYTES = 512 << 10  # and a ring in the second
_LEAST_ROW_BYTES = 1 << 10  # shorter rows cost more in calls than they save in misses
_MOST_CHANNELS = 64  # leaves a row enough pixels to outweigh its padding
_MOST_ROWS = 4096  # bounds the rings' tables
_TILES_PER_THREAD = 4  # so that threads finish together
_CLAIMED_CELLS = 1 << 14  # so that threads seldom meet at the counter


class Box(NamedTuple):
    """A number for each axis of a sample, from the outermost in memory to the innermost."""

    frames: int
    depth: int
    height: int
    width: int
    channels: int


class Scratch(NamedTuple):
    """Where the parts of a thread's scratch memory start, in bytes."""

    line: int
    shifts: int
    results: int
    rows: int
    row_offsets: int
    row_cells: int
    planes: int
    plane_offsets: int
    plane_cells: int
    end: int


class Tiling(NamedTuple):
    tile: Box  # the largest; a sample is cut into equal tiles
    tiles_per_claim: int
    pitch: int  # cells from one row of scratch to the next
    row_slots: int
    plane_slots: int
    scratch: Scratch

    @classmethod
    def of(
        cls, source: Box, target: Box, window: Box, rank: int, itemsize: int, most_cells: int
    ) -> "Tiling":
        """For samples and windows up to these sizes, and sums of this `itemsize`."""
        row_slots = min(window.height + ROWS_AT_ONCE - 1, source.height) if rank > 1 else 0
        plane_slots = min(window.depth + ROWS_AT_ONCE - 1, source.depth) if rank > 2 else 0
        tile = _fit_caches(target, window, row_slots, plane_slots, itemsize)
        tile = _share_out(tile, window, itemsize, most_cells)
        # With an odd number of lines in each, the rows of a ring do not compete for a cache set.
        pitch = (ceil_div(tile.width * tile.channels * itemsize, CACHE_LINE) | 1) * CACHE_LINE
        parts = (
            (tile.width + window.width - 1) * tile.channels * itemsize,
            8 * window.width,
            ROWS_AT_ONCE * pitch,
            *_ring_bytes(row_slots, pitch, tile.height + window.height - 1),
            *_ring_bytes(plane_slots, (tile.height | 1) * pitch, tile.depth + window.depth - 1),
        )
        starts = itertools.accumulate((round_up(part, CACHE_LINE) for part in parts), initial=0)
        tiles_per_claim = ceil_div(_CLAIMED_CELLS, math.prod(tile))
        scratch = Scratch(*starts)
        return cls(tile, tiles_per_claim, pitch // itemsize, row_slots, plane_slots, scratch)


def most_cells_in_tile(cells: int, threads: int) -> int:
    return cells if threads == 1 else cells // (threads * _TILES_PER_THREAD)


def _fit_caches(target: Box, window: Box, row_slots: int, plane_slots: int, itemsize: int) -> Box:
    channels = min(target.channels, _MOST_CHANNELS)
    # Neighbouring bands both filter the rows between them, so a band is some windows high.
    least_height = min(target.height, 2 * window.height)
    least_rows = max(row_slots + plane_slots * least_height, 1)
    row_bytes = min(max(_RING_BYTES // least_rows, _LEAST_ROW_BYTES), _ROW_BYTES)
    width = min(target.width, ceil_div(row_bytes, channels * itemsize))
    height = _MOST_ROWS
    if plane_slots:
        height = max(least_height, _RING_BYTES // (plane_slots * width * channels * itemsize))
    return Box(1, min(target.depth, _MOST_ROWS), min(target.height, height), width, channels)


def _share_out(tile: Box, window: Box, itemsize: int, most_cells: int) -> Box:
    """Halve the tile, each time along the axis on which its neighbours repeat the least work."""
    least_width = ceil_div(_LEAST_ROW_BYTES, tile.channels * itemsize)
    least = {"depth": window.depth, "height": window.height, "width": least_width}
    while math.prod(tile) > most_cells:
        room, axis = max((getattr(tile, axis) / size, axis) for axis, size in least.items())
        if room < 2:
            break
        tile = tile._replace(**{axis: ceil_div(getattr(tile, axis), 2)})
    return tile


def _ring_bytes(slots: int, slot_bytes: int, positions: int) -> tuple[int, int, int]:
    """Of a `Ring`'s slots, offsets and cells. It has a further slot, of zeros."""
    return ((slots + 1) * slot_bytes, 8 * positions, 8 * (slots + 1)) if slots else (0, 0, 0)
