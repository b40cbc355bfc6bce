"""Filtering one tile of a sample along all its axes, in one pass over memory.

Layout: a row is a strip of pixels with their channels interleaved, in the accumulator's dtype.
    source -> padded line -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.
`upcoming` is the start of the next part of the tensor to be written.
"""

from convolt.device.cpu.compiler import subroutine
from convolt.filters.cpu.rows import (
    NO_PIXEL,
    NOTHING_AHEAD,
    ROWS_AT_ONCE,
    AllWindows,
    Axis,
    Memory,
    Tile,
    admit,
    read_line,
    row_at,
    slide,
)


@subroutine
def filter_in_turn(tile: Tile, windows: AllWindows, origin: int, start: int) -> None:
    for tap in range(tile.width.length):
        tile.shifts[tap] = tap * tile.channels.extent
    if not windows[1].longest:
        _filter_row(tile, origin, tile.target, start, start)
    elif not windows[0].longest:
        _filter_plane(tile, origin, tile.target, start, tile.height.target_stride, start)
    else:
        _filter_volume(tile, origin, start)


@subroutine
def _filter_volume(tile: Tile, origin: int, start: int) -> None:
    axis, ring, pitch = tile.depth, tile.planes, tile.depth.target_stride
    window, admitted = (axis.taps, axis.length), 0
    for plane in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - plane, ROWS_AT_ONCE)
        while admitted < plane + count + axis.length - 1:
            pixel = admit(ring, axis, admitted)
            if pixel != NO_PIXEL:
                source, slot = origin + pixel * axis.source_stride, ring.offsets[admitted]
                upcoming = start + _completed(axis, admitted) * pitch
                _filter_plane(tile, source, ring.slots, slot, tile.pitch, upcoming)
            admitted += 1
        for row in range(tile.height.extent):
            rows, offsets = ring.slots.base + row * tile.pitch, ring.offsets + plane
            first = start + plane * pitch + row * tile.height.target_stride
            slide(tile, window, rows, offsets, tile.target, first, pitch, count, NOTHING_AHEAD)


@subroutine
def _filter_plane(
    tile: Tile, origin: int, target: Memory, start: int, pitch: int, upcoming: int
) -> None:
    axis, ring = tile.height, tile.rows
    window, admitted = (axis.taps, axis.length), 0
    for row in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - row, ROWS_AT_ONCE)
        while admitted < row + count + axis.length - 1:
            pixel = admit(ring, axis, admitted)
            if pixel != NO_PIXEL:
                source, slot = origin + pixel * axis.source_stride, ring.offsets[admitted]
                upcoming_row = upcoming + _completed(axis, admitted) * axis.target_stride
                _filter_row(tile, source, ring.slots, slot, upcoming_row)
            admitted += 1
        offsets, first = ring.offsets + row, start + row * pitch
        slide(tile, window, ring.slots.base, offsets, target, first, pitch, count, NOTHING_AHEAD)


@subroutine
def _filter_row(tile: Tile, origin: int, target: Memory, start: int, upcoming: int) -> None:
    axis = tile.width
    read_line(tile, origin, tile.line)
    next_row = origin + tile.height.source_stride + (axis.first - axis.before) * axis.source_stride
    ahead = row_at(tile.source, next_row), row_at(tile.target, upcoming)
    slide(tile, (axis.taps, axis.length), tile.line, tile.shifts, target, start, 0, 1, ahead)


@subroutine
def _completed(axis: Axis, position: int) -> int:
    """The target pixel whose window ends at this position, or else the first."""
    return max(position - axis.length + 1, 0)
