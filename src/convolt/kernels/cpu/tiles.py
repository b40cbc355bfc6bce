"""Filtering one tile of a sample along all its axes, in one pass over memory.

Layout: a row is a strip of pixels with their channels interleaved, as dense sums.
    source -> line, padded -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.
"""

from typing import NamedTuple

from convolt.kernels.cpu.borders import NO_CELL, repeated_cell
from convolt.kernels.cpu.compiler import subroutine
from convolt.kernels.cpu.pointers import Pointer, call
from convolt.kernels.cpu.sums import sum_rows
from convolt.kernels.cpu.tiling import ROWS_AT_ONCE
from convolt.kernels.cpu.vectors import store, zeros

IN_PLACE = 0


class Cells(NamedTuple):
    """Memory that is read or written by the callback `copy`, or IN_PLACE if its rows are sums."""

    base: Pointer
    copy: int


class Axis(NamedTuple):
    """A tile's extent along one axis, and the window that slides along it."""

    extent: int  # target cells
    first: int  # the source cell under the first tap of the first of them; it may be padding
    size: int  # source cells
    source_stride: int
    target_stride: int
    mode: int
    taps: Pointer
    length: int


class Ring(NamedTuple):
    """The filtered rows, or planes, that lie under a window. Slot 0 holds zeros."""

    slots: Pointer
    capacity: int
    pitch: int
    offsets: Pointer  # of the slot for each position along the padded axis
    cells: Pointer  # the source cell that each slot holds


class Tile(NamedTuple):
    source: Cells
    depth: Axis
    height: Axis
    width: Axis
    channels: Axis
    line: Pointer
    shifts: Pointer  # of each tap along the line
    results: Pointer  # sums on their way to the target's dtype
    rows: Ring
    planes: Ring


@subroutine
def filter_tile(tile: Tile, rank: int, origin: int, target: Cells, start: int) -> None:
    """`origin` is the source's first cell on the filtered axes, and `start` the tile's."""
    for tap in range(tile.width.length):
        tile.shifts[tap] = tap * tile.channels.extent
    if rank == 1:
        _filter_row(tile, origin, target, start)
    elif rank == 2:
        _filter_plane(tile, origin, target, start, tile.height.target_stride)
    else:
        _filter_volume(tile, origin, target, start)


@subroutine
def _filter_volume(tile: Tile, origin: int, target: Cells, start: int) -> None:
    axis, ring, pitch = tile.depth, tile.planes, tile.rows.pitch
    admitted = _clear(ring)
    for plane in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - plane, ROWS_AT_ONCE)
        while admitted < plane + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source = origin + cell * axis.source_stride
                _filter_plane(tile, source, _sums(ring), ring.offsets[admitted], pitch)
            admitted += 1
        for row in range(tile.height.extent):
            first = start + plane * axis.target_stride + row * tile.height.target_stride
            rows, offsets = ring.slots + row * pitch, ring.offsets + plane
            _sum_into(tile, target, first, axis.target_stride, count, rows, offsets, axis)


@subroutine
def _filter_plane(tile: Tile, origin: int, target: Cells, start: int, pitch: int) -> None:
    axis, ring = tile.height, tile.rows
    admitted = _clear(ring)
    for row in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - row, ROWS_AT_ONCE)
        while admitted < row + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source = origin + cell * axis.source_stride
                _filter_row(tile, source, _sums(ring), ring.offsets[admitted])
            admitted += 1
        first = start + row * pitch
        _sum_into(tile, target, first, pitch, count, ring.slots, ring.offsets + row, axis)


@subroutine
def _filter_row(tile: Tile, origin: int, target: Cells, start: int) -> None:
    axis, channels, source = tile.width, tile.channels, tile.source
    position, end = axis.first, axis.first + axis.extent + axis.length - 1
    while position < end:
        line = tile.line + (position - axis.first) * channels.extent
        cell = repeated_cell(position, axis.size, axis.mode)
        pixels = min(end, axis.size) - position if 0 <= position < axis.size else 1
        if cell == NO_CELL:
            for channel in range(channels.extent):
                store(line + channel, zeros(line, 0))
        else:
            first = origin + cell * axis.source_stride
            shape = pixels, axis.source_stride, channels.extent, channels.source_stride
            call(source.copy, (line, source.base, first, *shape))
        position += pixels
    _sum_into(tile, target, start, 0, 1, tile.line, tile.shifts, axis)


@subroutine
def _sum_into(
    tile: Tile,
    target: Cells,
    start: int,
    pitch: int,
    count: int,
    rows: Pointer,
    offsets: Pointer,
    axis: Axis,
) -> None:
    """Slide the axis's window over `rows`, for `count` rows of the target."""
    width, channels = tile.width, tile.channels
    cells = width.extent * channels.extent
    if target.copy == IN_PLACE:
        sum_rows(target.base + start, pitch, count, cells, rows, offsets, axis.taps, axis.length)
        return
    sum_rows(tile.results, tile.rows.pitch, count, cells, rows, offsets, axis.taps, axis.length)
    shape = width.extent, width.target_stride, channels.extent, channels.target_stride
    for row in range(count):
        sums = tile.results + row * tile.rows.pitch
        call(target.copy, (sums, target.base, start + row * pitch, *shape))


@subroutine
def _sums(ring: Ring) -> Cells:
    return Cells(ring.slots, IN_PLACE)


@subroutine
def _clear(ring: Ring) -> int:
    for slot in range(ring.capacity):
        ring.cells[slot + 1] = NO_CELL
    return 0


@subroutine
def _admit(ring: Ring, axis: Axis, position: int) -> int:
    """Give a position a slot. Returns the source cell to filter into it, unless it is there."""
    cell = repeated_cell(axis.first + position, axis.size, axis.mode)
    if cell == NO_CELL:
        ring.offsets[position] = 0
        return NO_CELL
    # A ring that can hold the whole axis filters each cell once, however long the window.
    slot = 1 + (cell if axis.size <= ring.capacity else position % ring.capacity)
    ring.offsets[position] = slot * ring.pitch
    is_held = ring.cells[slot] == cell
    ring.cells[slot] = cell
    return NO_CELL if is_held else cell
