"""Filtering a tile by a box, in a time that does not grow with its size.

An axis is cut into blocks as long as the box, so each window is the end of one block and the start
of the next. Both are running sums from the edge of a block. Nothing is ever
subtracted, so a NaN or a huge value leaves no trace outside the windows that hold it.
"""

import numpy as np

from convolt.device.cpu.compiler import REGISTER_BYTES, subroutine
from convolt.device.cpu.pointers import Pointer, distance, pointer_to
from convolt.device.cpu.vectors import add, lanes, load, multiply_add, store, zeros
from convolt.filters.cpu.rows import (
    NOTHING_AHEAD,
    Ahead,
    AllWindows,
    Tile,
    read_rows,
    row_at,
    slide,
    sum_rows,
)

# Along the width, the running sums step by so many pixels, and thus fill a vector.
GROUP = REGISTER_BYTES // 4
_PART = 4  # pixels, of which a group has a whole number


@subroutine
def filter_by_box(tile: Tile, _: AllWindows, origin: int, start: int) -> None:
    height, width, plane = tile.height, tile.width, tile.planes.slots.base + tile.planes.pitch
    if height.length > 1:
        read_rows(tile, origin, plane, 0, height.extent + height.length - 1)
        elements = (width.extent + width.length - 1) * tile.channels.extent
        _run(plane, tile.pitch, elements, height.extent, height.length, height.taps[0])
    for row in range(height.extent):
        line, following = plane + row * tile.pitch, NOTHING_AHEAD[0]
        if height.length == 1:
            line = plane  # which stays in the L1 cache
            following = read_rows(tile, origin, line + -row * tile.pitch, row, row + 1)
        first = start + row * height.target_stride
        ahead = following, row_at(tile.target, first + height.target_stride)
        window = tile.weights, _across(tile, line, ahead)
        slide(tile, window, line, tile.shifts, tile.target, first, 0, 1, ahead)


@subroutine
def _across(tile: Tile, line: Pointer, ahead: Ahead) -> int:
    """Sum the box's whole groups of pixels, and list the taps that add the rest to them."""
    axis, channels, sums = tile.width, tile.channels.extent, tile.line
    groups, rest = divmod(axis.length, GROUP)
    if groups:
        elements, pitch = (axis.extent + (groups - 1) * GROUP) * channels, GROUP * channels
        # Sums of a few, and then of those, take half the loads.
        parts, spanned = tile.results, elements + (GROUP - _PART) * channels
        for tap in range(_PART):
            tile.shifts[tap] = tap * channels
        sum_rows(parts, 0, 1, spanned, line, tile.shifts, axis.taps, _PART, ahead)
        for tap in range(GROUP // _PART):
            tile.weights[tap], tile.shifts[tap] = 1, tap * _PART * channels
        sum_rows(
            sums, 0, 1, elements, parts, tile.shifts, tile.weights, GROUP // _PART, NOTHING_AHEAD
        )
        _run(sums, pitch, pitch, (axis.extent + GROUP - 1) // GROUP, groups, 1.0)
    for tap in range(rest):
        tile.weights[tap], tile.shifts[tap] = axis.taps[0], (groups * GROUP + tap) * channels
    tile.weights[rest], tile.shifts[rest] = 1, distance(line, sums)
    return rest + (groups > 0)


@subroutine
def _run(rows: Pointer, pitch: int, elements: int, count: int, length: int, weight: float) -> None:
    """Replace `count` rows by the weighted sum of `length` rows from each. Writes whole vectors.

    The sums are in float64, since a long one in float32 would drift.
    """
    zero, factor = zeros(pointer_to(0, np.float64), 2), np.float64(weight)
    for element in range(0, elements, lanes(zero)):
        for first in range(0, count, length):
            block, acc = rows + element + first * pitch, zero
            for row in range(length - 1, -1, -1):
                acc = multiply_add(load(block + row * pitch, zero), factor, acc)
                store(block + row * pitch, acc)
            acc = zero
            for row in range(1, min(length, count - first)):
                acc = multiply_add(load(block + (length + row - 1) * pitch, zero), factor, acc)
                store(block + row * pitch, add(load(block + row * pitch, zero), acc))
