"""How a sample is cut into tiles, and where their parts lie in a thread's scratch memory."""

import math
from typing import NamedTuple

from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import ceil_div, round_up
from convolt.device.cpu.launch import tiles_per_claim
from convolt.filters.cpu.boxes import GROUP
from convolt.filters.cpu.rows import ROWS_AT_ONCE
from convolt.filters.problem import Shortcut

_RING_BYTES = 256 << 10  # so that the rings stay in the L2 cache
_L1_BYTES = 16 << 10  # of that cache, beside the rows that pass through it
_MOST_PLANE_BYTES = 16 << 20  # beyond which a tall window gets shorter rows
_MOST_ROW_BYTES = 32 << 10
_LEAST_ROW_BYTES = 1 << 10  # shorter rows cost more in calls than they save in misses
_MOST_CHANNELS = 64  # leaves a row enough pixels to outweigh its padding
_MOST_ROWS = 4096  # bounds the rings' tables
_TILES_PER_THREAD = 8  # so that threads finish together
_CLAIMED_ELEMENTS = 1 << 14  # so that threads seldom meet at the counter
_INDEX_BYTES = 8
_HALOS = 4  # that a tile of padded planes is at least as long as

IN_TURN, STENCIL, BOX = range(3)  # the ways to filter a tile


class Box(NamedTuple):
    """A number for each axis of a sample, from the outermost in memory to the innermost."""

    frames: int
    depth: int
    height: int
    width: int
    channels: int


class RingLayout(NamedTuple):
    """A `Ring`, with an offset into scratch memory for each pointer."""

    slots: int
    capacity: int
    pitch: int
    offsets: int
    pixels: int


class Tiling(NamedTuple):
    tile: Box  # the largest; a sample is cut into equal tiles
    tiles_per_claim: int
    way: int
    pitch: int  # of a row in scratch memory
    # Offsets in bytes, into a thread's scratch memory, of the parts of a `Tile`.
    line: int
    shifts: int
    weights: int
    results: int
    rows: RingLayout
    planes: RingLayout
    scratch_bytes: int

    @classmethod
    def of(
        cls,
        source: Box,
        target: Box,
        window: Box,
        shortcut: Shortcut,
        itemsize: int,
        elements: int,
        threads: int,
    ) -> "Tiling":
        """For samples and windows up to these sizes, with `elements` results in all.

        An absent axis has a window of length 0. `itemsize` is that of the accumulator.
        """
        way = BOX if shortcut.is_box else STENCIL if shortcut.stencil_taps else IN_TURN
        share = elements if threads == 1 else ceil_div(elements, threads * _TILES_PER_THREAD)
        is_flat = not window.depth  # so that no plane is padding
        if way == IN_TURN:
            row_slots = window.height and min(window.height + ROWS_AT_ONCE - 1, source.height)
            plane_slots = window.depth and min(window.depth + ROWS_AT_ONCE - 1, source.depth)
            tile = _fit_cache(target, window, row_slots, plane_slots, itemsize)
        else:
            window = Box._make(max(length, 1) for length in window)
            row_slots, plane_slots = 0, min(window.depth, source.depth)
            tile = _fit_padded(target, window, plane_slots, itemsize)
        if way != BOX:  # whose bits follow the cuts, and must not follow the threads
            tile = _fit_share(tile, window, itemsize, share)
        line = (tile.width + window.width - 1) * tile.channels
        rows, row = tile.height + window.height - 1, line
        if way == IN_TURN:
            rows, row = tile.height, tile.width * tile.channels
        elif way == BOX:  # running sums write whole groups
            row, line = round_up(row, GROUP), line + GROUP * tile.channels
        taps = {IN_TURN: window.width, STENCIL: shortcut.stencil_taps, BOX: GROUP}[way]
        claimed = ceil_div(min(_CLAIMED_ELEMENTS, share), size := math.prod(tile))
        if way != IN_TURN:  # such tiles are far smaller than a huge page
            claimed = max(
                claimed, tiles_per_claim(ceil_div(elements, size), size * itemsize, threads)
            )
        end = 0

        def reserve(size: int) -> int:
            nonlocal end
            start, end = end, end + round_up(size, CPU_LINE_BYTES)
            return start

        def ring(capacity: int, slot_bytes: int, positions: int) -> RingLayout:
            slots = capacity and capacity + 1  # with one of zeros
            unread = slot_bytes * (way != IN_TURN and is_flat and slots > 0)
            return RingLayout(
                reserve(slots * slot_bytes - unread) - unread,
                capacity,
                slot_bytes // itemsize,
                reserve(positions * _INDEX_BYTES),
                reserve(slots * _INDEX_BYTES),
            )

        # With an odd number of cache lines in each, a ring's slots do not compete for a cache set.
        row_bytes = (ceil_div(row * itemsize, CPU_LINE_BYTES) | 1) * CPU_LINE_BYTES
        return cls(
            tile,
            claimed,
            way,
            row_bytes // itemsize,
            reserve(line * itemsize),
            reserve(taps * _INDEX_BYTES),
            reserve(taps * itemsize),
            reserve(ROWS_AT_ONCE * row_bytes),
            ring(row_slots, row_bytes, tile.height + window.height - 1),
            ring(plane_slots, (rows | 1) * row_bytes, tile.depth + window.depth - 1),
            end,
        )


def _fit_cache(target: Box, window: Box, row_slots: int, plane_slots: int, itemsize: int) -> Box:
    channels = min(target.channels, _MOST_CHANNELS)
    # Neighbouring bands of a volume both filter the rows between them, so a band is not thin.
    least_height = min(target.height, 2 * window.height)
    least_rows = max(row_slots + plane_slots * least_height, 1)
    row_bytes = min(max(_RING_BYTES // least_rows, _LEAST_ROW_BYTES), _MOST_ROW_BYTES)
    width = min(target.width, ceil_div(row_bytes, channels * itemsize))
    height = _MOST_ROWS
    if plane_slots:
        height = max(least_height, _RING_BYTES // (plane_slots * width * channels * itemsize))
    return Box(1, min(target.depth, _MOST_ROWS), min(target.height, height), width, channels)


def _fit_padded(target: Box, window: Box, plane_slots: int, itemsize: int) -> Box:
    """For a ring of planes that hold their padding."""
    channels = min(target.channels, _MOST_CHANNELS)
    plane_bytes, halo = _RING_BYTES // plane_slots, window.height - 1
    least_height = min(target.height, max(_HALOS * halo, 1))
    row_bytes = min(max(plane_bytes // (least_height + halo), _LEAST_ROW_BYTES), _MOST_ROW_BYTES)
    row_bytes = min(row_bytes, max(_MOST_PLANE_BYTES // (least_height + halo), CPU_LINE_BYTES))
    width = max(ceil_div(row_bytes, channels * itemsize), _HALOS * (window.width - 1))
    width = min(target.width, width)
    if window.depth == window.height == 1:  # no row is read twice, so short tiles lose nothing
        plane_bytes = _L1_BYTES
    rows = plane_bytes // ((width + window.width - 1) * channels * itemsize)
    height = min(target.height, max(least_height, rows - halo))
    return Box(1, min(target.depth, _MOST_ROWS), height, width, channels)


def _fit_share(tile: Box, window: Box, itemsize: int, elements: int) -> Box:
    """Halve the tile down to `elements`, each time along the axis where that wastes least."""
    least_width = ceil_div(_LEAST_ROW_BYTES, tile.channels * itemsize)
    least = {"depth": window.depth or 1, "height": window.height or 1, "width": least_width}
    while math.prod(tile) > elements:
        room, axis = max((getattr(tile, axis) / size, axis) for axis, size in least.items())
        if room < 2:
            break
        tile = tile._replace(**{axis: ceil_div(getattr(tile, axis), 2)})
    return tile
