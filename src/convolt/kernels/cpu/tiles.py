"""Filtering one tile of a sample along all its axes, in one pass over memory.

Layout: a row is a strip of pixels with their channels interleaved, as dense sums.
    source -> padded line -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.

An `origin` is the offset of a source row, plane or volume, and a `start` that of the tile's part
of it in a target.
"""

from typing import NamedTuple

from convolt.kernels.cpu.borders import NO_CELL, repeated_run
from convolt.kernels.cpu.compiler import subroutine
from convolt.kernels.cpu.pointers import Pointer, call
from convolt.kernels.cpu.sums import Ahead, sum_rows
from convolt.kernels.cpu.tiling import ROWS_AT_ONCE


class Memory(NamedTuple):
    base: Pointer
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
        _filter_row(tile, origin, tile.target, start)
    elif rank == 2:
        _filter_plane(tile, origin, tile.target, start, tile.height.target_stride)
    else:
        _filter_volume(tile, origin, start)


@subroutine
def _filter_volume(tile: Tile, origin: int, start: int) -> None:
    axis, ring, target = tile.depth, tile.planes, tile.target
    plane_pitch, row_pitch = axis.target_stride, tile.height.target_stride
    admitted = 0
    for plane in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - plane, ROWS_AT_ONCE)
        while admitted < plane + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source = origin + cell * axis.source_stride
                _filter_plane(tile, source, ring.slots, ring.offsets[admitted], tile.rows.pitch)
            admitted += 1
        for row in range(tile.height.extent):
            first = start + plane * plane_pitch + row * row_pitch
            rows = ring.slots.base + row * tile.rows.pitch
            ahead = Ahead(target.base, first + row_pitch, plane_pitch, target.cell_bytes)
            _slide(tile, axis, rows, ring.offsets + plane, target, first, plane_pitch, count, ahead)


@subroutine
def _filter_plane(tile: Tile, origin: int, target: Memory, start: int, pitch: int) -> None:
    axis, ring = tile.height, tile.rows
    admitted = 0
    for row in range(0, axis.extent, ROWS_AT_ONCE):
        count = min(axis.extent - row, ROWS_AT_ONCE)
        while admitted < row + count + axis.length - 1:
            cell = _admit(ring, axis, admitted)
            if cell != NO_CELL:
                source = origin + cell * axis.source_stride
                _filter_row(tile, source, ring.slots, ring.offsets[admitted])
            admitted += 1
        first = start + row * pitch
        ahead = Ahead(target.base, first + count * pitch, pitch, target.cell_bytes)
        _slide(tile, axis, ring.slots.base, ring.offsets + row, target, first, pitch, count, ahead)


@subroutine
def _filter_row(tile: Tile, origin: int, target: Memory, start: int) -> None:
    axis, channels, source = tile.width, tile.channels, tile.source
    line, position = tile.line, axis.first - axis.before
    next_row = origin + tile.height.source_stride + position * axis.source_stride
    end = position + axis.extent + axis.length - 1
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
    ahead = Ahead(source.base, next_row, 0, source.cell_bytes)
    _slide(tile, axis, tile.line, tile.shifts, target, start, 0, 1, ahead)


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
