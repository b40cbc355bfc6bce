"""Weighted sums of rows: the arithmetic of a filter along any axis.

Row `r` of the target is the sum over `t` of `taps[t]` times the row at `rows + offsets[r + t]`.
Every path adds the taps in order, so a cell's bits do not depend on how the work was cut. In each,
the last vector overlaps the one before it rather than run past the end.
"""

from typing import NamedTuple

from convolt.kernels.cpu.compiler import REGISTERS, subroutine
from convolt.kernels.cpu.pointers import Pointer, prefetch
from convolt.kernels.cpu.tiling import CACHE_LINE, ROWS_AT_ONCE
from convolt.kernels.cpu.vectors import Vector, add, lanes, load, multiply_add, store, zeros

# Eight independent sums hide the latency of two multiply-add units.
_ONE_ROW_REGISTERS = 8
# Four sums and three rows are live at a time.
_FOUR_ROW_REGISTERS = REGISTERS // 8
# A long window is summed in parts: over 300 equal taps, one float32 sum drifts by a 16-bit level.
_TAPS_AT_ONCE = 96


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
