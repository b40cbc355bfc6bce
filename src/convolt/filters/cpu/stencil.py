"""Filtering a tile by a stencil: a sum of short terms, multiplied out into one list of taps.

Layout: source -> ring of padded planes -> target.
Fast because: the source is read once for all the terms, and no axis is a pass of its own.
"""

from convolt.device.cpu.compiler import subroutine
from convolt.device.cpu.pointers import Pointer
from convolt.filters.cpu.rows import (
    NO_PIXEL,
    NOTHING_AHEAD,
    AllWindows,
    Axis,
    Tile,
    Windows,
    admit,
    read_rows,
    row_at,
    slide,
    span_of,
)


@subroutine
def filter_by_stencil(tile: Tile, windows: AllWindows, origin: int, start: int) -> None:
    depth, height, ring, halo = tile.depth, tile.height, tile.planes, tile.height.length - 1
    admitted = 0
    for plane in range(depth.extent):
        # The newest plane is read a row at a time, so that reading and writing memory overlap.
        pixel, source, slot = NO_PIXEL, origin, ring.slots.base
        while admitted < plane + depth.length:
            if pixel != NO_PIXEL:
                read_rows(tile, source, slot, halo, halo + height.extent)
            pixel = admit(ring, depth, admitted)
            source, slot = (
                origin + pixel * depth.source_stride,
                ring.slots.base + ring.offsets[admitted],
            )
            if pixel != NO_PIXEL:
                read_rows(tile, source, slot, 0, halo)
            admitted += 1
        window = tile.weights, _multiply_out(tile, windows, ring.offsets + plane)
        for row in range(height.extent):
            following = NOTHING_AHEAD[0]
            if pixel != NO_PIXEL:
                following = read_rows(tile, source, slot, halo + row, halo + row + 1)
            first = start + plane * depth.target_stride + row * height.target_stride
            ahead = following, row_at(tile.target, first + height.target_stride)
            rows = ring.slots.base + row * tile.pitch
            slide(tile, window, rows, tile.shifts, tile.target, first, 0, 1, ahead)


@subroutine
def _multiply_out(tile: Tile, windows: AllWindows, planes: Pointer) -> int:
    """Fill the tile's weights and shifts, for planes at these offsets. Returns their number."""
    deep, down, across = windows
    count = 0
    for term in range(across.terms):
        for z in range(span_of(deep, term)[0]):
            plane, outer = _tap(deep, tile.depth, term, z)
            for y in range(span_of(down, term)[0]):
                row, middle = _tap(down, tile.height, term, y)
                for x in range(span_of(across, term)[0]):
                    pixel, inner = _tap(across, tile.width, term, x)
                    shift = planes[plane] + row * tile.pitch + pixel * tile.channels.extent
                    tile.shifts[count], tile.weights[count] = shift, outer * middle * inner
                    count += 1
    return count


@subroutine
def _tap(windows: Windows, axis: Axis, term: int, tap: int) -> tuple[int, float]:
    """Its place in the span of all the terms, and its weight."""
    if not windows.longest:
        return 0, 1.0
    weight = windows.taps[term * windows.pitch * windows.longest + tap]
    return axis.before - span_of(windows, term)[1] + tap, float(weight)
