"""Filtering one tile of a sample along all its axes, in one pass over memory.

Layout: a row is a strip of pixels with their channels interleaved, as dense sums.
    source -> padded line -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.

An `origin` is the offset of a source row, plane or volume, and a `start` that of the tile's part
of it in a target. `upcoming` is the start of the next part of the tensor to be written.
"""

from typing import NamedTuple

from convolt.kernels.cpu.borders import NO_CELL, repeated_run
from convolt.kernels.cpu.compiler import subroutine
from convolt.kernels.cpu.pointers import Pointer, call
from convolt.kernels.cpu.sums import NOTHING_AHEAD, Ahead, Upcoming, sum_rows
from convolt.kernels.cpu.tiling import ROWS_AT_ONCE


class Memory(NamedTuple):
    address: int
    base: Pointer  # the same, as a pointer to sums
    copy: int  # the address of a callback from `pixels`
    holds_sums: bool  # in dense rows, so that they need no copy
    cell_bytes: int  # 0 unless its rows are dense, and worth fetching ahead


class Axis(NamedTuple):
    """A tile's part of one axis, and the window that slides along it."""

    first: int  # of its target cells
    extent: int
    target_stride: int
    source_size: int
    source_stride: int
    taps: Pointer
    length: int
    before: int
    mode: int


class Ring(NamedTuple):
    """The filtered rows, or planes, that lie under a window. Slot 0 holds zeros."""

    slots: Memory
    capacity: int
    pitch: int
    offsets: Pointer  # of the slot for each position along the padded axis
    cells: Pointer  # the source cell that each slot holds


class Tile(NamedTuple):
    source: Memory
    target: Memory
    depth: Axis
    height: Axis
    width: Axis
    channels: Axis
    line: Pointer
    shifts: Pointer  # of each tap along the line
    results: Pointer  # sums on their way to the target
    rows: Ring
    planes: Ring


@subroutine
def filter_tile(tile: Tile, rank: int, origin: int, start: int) -> None:
    for tap in range(tile.width.length):
        tile.shifts[tap] = tap * tile.channels.extent
    if rank == 1:
        _filter_row(tile, origin, tile.target, start, start)
    elif rank == 2:
        _filter_plane(tile, origin, tile.target, start, tile.height.target_stride, start)
    else:
        _filter_volume(tile, origin, start)


@subroutine
def _filter_volume(tile: Tile, origin: int, start: int) -> None:
    axis, ring, pitch = tile.depth, tile.planes, tile.depth.target_stride
    admitted = 0
    for plane in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - plane, ROWS_AT_ONCE)
        while admitted < plane + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source, slot = origin + cell * axis.source_stride, ring.offsets[admitted]
                upcoming = start + _completed(axis, admitted) * pitch
                _filter_plane(tile, source, ring.slots, slot, tile.rows.pitch, upcoming)
            admitted += 1
        for row in range(tile.height.extent):
            rows, offsets = ring.slots.base + row * tile.rows.pitch, ring.offsets + plane
            first = start + plane * pitch + row * tile.height.target_stride
            _slide(tile, axis, rows, offsets, tile.target, first, pitch, count, NOTHING_AHEAD)


@subroutine
def _filter_plane(
    tile: Tile, origin: int, target: Memory, start: int, pitch: int, upcoming: int
) -> None:
    axis, ring = tile.height, tile.rows
    admitted = 0
    for row in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - row, ROWS_AT_ONCE)
        while admitted < row + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source, slot = origin + cell * axis.source_stride, ring.offsets[admitted]
                upcoming_row = upcoming + _completed(axis, admitted) * axis.target_stride
                _filter_row(tile, source, ring.slots, slot, upcoming_row)
            admitted += 1
        offsets, first = ring.offsets + row, start + row * pitch
        _slide(tile, axis, ring.slots.base, offsets, target, first, pitch, count, NOTHING_AHEAD)


@subroutine
def _filter_row(tile: Tile, origin: int, target: Memory, start: int, upcoming: int) -> None:
    axis = tile.width
    position = axis.first - axis.before
    _read_line(tile, origin, position, position + axis.extent + axis.length - 1)
    next_row = origin + tile.height.source_stride + position * axis.source_stride
    ahead = _row_at(tile.source, next_row), _row_at(tile.target, upcoming)
    _slide(tile, axis, tile.line, tile.shifts, target, start, 0, 1, ahead)


@subroutine
def _read_line(tile: Tile, origin: int, position: int, end: int) -> None:
    axis, channels, source, line = tile.width, tile.channels, tile.source, tile.line
    while position < end:
        cell, step, pixels = repeated_run(position, axis.source_size, axis.mode)
        pixels = min(pixels, end - position)
        if cell == NO_CELL:
            for zero in range(pixels * channels.extent):
                line[zero] = 0
        else:
            run = pixels, step * axis.source_stride, channels.extent, channels.source_stride
            call(source.copy, (line, source.base, origin + cell * axis.source_stride, *run))
        position += pixels
        line = line + pixels * channels.extent


@subroutine
def _slide(
    tile: Tile,
    axis: Axis,
    rows: Pointer,
    offsets: Pointer,
    target: Memory,
    start: int,
    pitch: int,
    count: int,
    ahead: Ahead,
) -> None:
    """Slide the axis's window over `rows`, for `count` rows of the target."""
    width, channels = tile.width, tile.channels
    cells = width.extent * channels.extent
    sums, sums_pitch = (
        (target.base + start, pitch) if target.holds_sums else (tile.results, tile.rows.pitch)
    )
    sum_rows(sums, sums_pitch, count, cells, rows, offsets, axis.taps, axis.length, ahead)
    if not target.holds_sums:
        run = width.extent, width.target_stride, channels.extent, channels.target_stride
        for row in range(count):
            call(target.copy, (sums + row * sums_pitch, target.base, start + row * pitch, *run))


@subroutine
def _admit(ring: Ring, axis: Axis, position: int) -> int:
    """Give the next position a slot. Returns the source cell to filter into it, if any."""
    if position == 0:
        for slot in range(ring.capacity + 1):
            ring.cells[slot] = NO_CELL
    cell, _, _ = repeated_run(axis.first - axis.before + position, axis.source_size, axis.mode)
    # A ring that can hold the whole axis filters each cell once, however long the window.
    is_by_cell = cell == NO_CELL or axis.source_size <= ring.capacity
    slot = 1 + (cell if is_by_cell else position % ring.capacity)
    ring.offsets[position] = slot * ring.pitch
    is_held = ring.cells[slot] == cell
    ring.cells[slot] = cell
    return NO_CELL if is_held else cell


@subroutine
def _completed(axis: Axis, position: int) -> int:
    """The target cell whose window ends at this position, or else the first."""
    return max(position - axis.length + 1, 0)


@subroutine
def _row_at(memory: Memory, offset: int) -> Upcoming:
    return Upcoming(memory.address + offset * memory.cell_bytes, memory.cell_bytes)
