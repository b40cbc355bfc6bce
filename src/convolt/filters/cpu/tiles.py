"""Filtering one tile of a sample along all its axes, in one pass over memory.

Row `r` of the target is the sum over `t` of `taps[t]` times the row at `rows + offsets[r + t]`.
Every path adds the taps in order, so a cell's bits do not depend on how the work was cut. In each,
the last vector overlaps the one before it rather than run past the end.

Layout: a row is a strip of pixels with their channels interleaved, as dense sums.
    source -> padded line -> along the width -> ring of rows -> along the height
           -> ring of planes -> along the depth -> target
Fast because: all that lies between source and target stays in cache, and every axis is the same
sum of shifted rows, whatever the number of channels.

An `origin` is the offset of a source row, plane or volume, and a `start` that of the tile's part
of it in a target. `upcoming` is the start of the next part of the tensor to be written.
"""

from typing import NamedTuple

from convolt.core.geometry import PADDING_MODES
from convolt.device.cpu.compiler import REGISTERS, subroutine
from convolt.device.cpu.pointers import Pointer, call, prefetch
from convolt.device.cpu.vectors import Vector, add, lanes, load, multiply_add, store, zeros
from convolt.filters.cpu import CACHE_LINE, ROWS_AT_ONCE

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR = map(
    PADDING_MODES.index, ("zeros", "reflect", "replicate", "circular")
)
NO_CELL = -1
_ENDLESS = 1 << 62


# Eight independent sums hide the latency of two multiply-add units.
_ONE_ROW_REGISTERS = 8
# Four sums and three rows are live at a time.
_FOUR_ROW_REGISTERS = REGISTERS // 8
# A long window is summed in parts: over 300 equal taps, one float32 sum drifts by a 16-bit level.
_TAPS_AT_ONCE = 96


@subroutine
def repeated_run(position: int, size: int, mode: int) -> tuple[int, int, int]:
    """(cell, step, count): `count` positions from this one hold `cell`, `cell + step` and so on.

    Zeros are NO_CELL.
    """
    if 0 <= position < size:
        return position, 1, size - position
    if mode in (_ZEROS, _REPLICATE) or size == 1:
        cell, count = (0, -position) if position < 0 else (size - 1, _ENDLESS)
        return NO_CELL if mode == _ZEROS else cell, 0, count
    period = size if mode == _CIRCULAR else 2 * size - 2 if mode == _REFLECT else 2 * size
    phase = position % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (mode != _REFLECT), -1, period - phase


class Upcoming(NamedTuple):
    """A dense row of a tensor that is needed soon.

    It is fetched a little at each vector of sums, so that waiting for memory overlaps arithmetic.
    """

    address: int
    cell_bytes: int  # 0 fetches nothing


Ahead = tuple[Upcoming, Upcoming]  # a row to read, and one to write

NOTHING_AHEAD = Upcoming(0, 0), Upcoming(0, 0)


@subroutine
def sum_rows(
    target: Pointer,
    pitch: int,
    count: int,
    cells: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    ahead: Ahead,
) -> None:
    """Fill `count` rows of `cells` cells, which start `pitch` apart."""
    block, wide = zeros(taps, _FOUR_ROW_REGISTERS), zeros(taps, _ONE_ROW_REGISTERS)
    narrow, scalar = zeros(taps, 1), zeros(taps, 0)
    if count == ROWS_AT_ONCE and cells >= lanes(block):
        _sum_four_rows(target, pitch, cells, rows, offsets, taps, length, block)
    elif count == ROWS_AT_ONCE and cells >= lanes(narrow):
        _sum_four_rows(target, pitch, cells, rows, offsets, taps, length, narrow)
    else:
        for row in range(count):
            sums = target + row * pitch
            if cells >= lanes(wide):
                _sum_row(sums, cells, rows, offsets + row, taps, length, ahead, wide)
            elif cells >= lanes(narrow):
                _sum_row(sums, cells, rows, offsets + row, taps, length, ahead, narrow)
            else:
                _sum_row(sums, cells, rows, offsets + row, taps, length, ahead, scalar)


@subroutine
def _sum_row(
    target: Pointer,
    cells: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    ahead: Ahead,
    zero: Vector,
) -> None:
    for cell in range(0, cells, lanes(zero)):
        cell = min(cell, cells - lanes(zero))
        _fetch(ahead[0], cell, lanes(zero))
        _fetch(ahead[1], cell, lanes(zero))
        for first in range(0, length, _TAPS_AT_ONCE):
            total = zero
            for tap in range(first, min(first + _TAPS_AT_ONCE, length)):
                total = multiply_add(load(rows + cell + offsets[tap], zero), taps[tap], total)
            _store_part(target + cell, total, first)


@subroutine
def _sum_four_rows(
    target: Pointer,
    pitch: int,
    cells: int,
    rows: Pointer,
    offsets: Pointer,
    taps: Pointer,
    length: int,
    zero: Vector,
) -> None:
    """Each row is loaded once for four sums, which lets the rows lie in the second-level cache."""
    for cell in range(0, cells, lanes(zero)):
        cell = min(cell, cells - lanes(zero))
        column = rows + cell
        row0 = load(column + offsets[0], zero)
        row1 = load(column + offsets[1], zero)
        row2 = load(column + offsets[2], zero)
        for first in range(0, length, _TAPS_AT_ONCE):
            total0 = total1 = total2 = total3 = zero
            for tap in range(first, min(first + _TAPS_AT_ONCE, length)):
                weight = taps[tap]
                total0 = multiply_add(row0, weight, total0)
                total1 = multiply_add(row1, weight, total1)
                total2 = multiply_add(row2, weight, total2)
                row0, row1, row2 = row1, row2, load(column + offsets[tap + 3], zero)
                total3 = multiply_add(row2, weight, total3)
            _store_part(target + cell, total0, first)
            _store_part(target + cell + pitch, total1, first)
            _store_part(target + cell + 2 * pitch, total2, first)
            _store_part(target + cell + 3 * pitch, total3, first)


@subroutine
def _store_part(target: Pointer, part: Vector, first_tap: int) -> None:
    store(target, add(load(target, part), part) if first_tap else part)


@subroutine
def _fetch(row: Upcoming, cell: int, cells: int) -> None:
    address = row.address + cell * row.cell_bytes
    end = address + cells * row.cell_bytes
    while address < end:
        prefetch(address)
        address += CACHE_LINE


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
    sums, accumulator_pitch = (
        (target.base + start, pitch) if target.holds_sums else (tile.results, tile.rows.pitch)
    )
    sum_rows(sums, accumulator_pitch, count, cells, rows, offsets, axis.taps, axis.length, ahead)
    if not target.holds_sums:
        run = width.extent, width.target_stride, channels.extent, channels.target_stride
        for row in range(count):
            call(
                target.copy,
                (sums + row * accumulator_pitch, target.base, start + row * pitch, *run),
            )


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
