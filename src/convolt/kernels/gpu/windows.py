"""What the kernels of patches and pooling share.

A program takes a tile whose rows are channels, and whose columns are numbered through all the other
axes. No lane then idles at the end of a short axis, and the rows share each column's arithmetic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.borders import UNPADDED
from convolt.kernels.gpu.digits import Digit, Divisor, digit, divide
from convolt.runtime.arguments import Const, Scalar


class Pitches(NamedTuple):
    """Of one axis, in each tensor."""

    image: Scalar
    position: Scalar
    tap: Scalar
    winner: Scalar


class WindowAxis(NamedTuple):
    """A spatial axis, or one such as the batch, which has a single tap."""

    columns: Divisor  # that it adds to the tiles
    size: Scalar
    positions: Scalar
    taps: Scalar
    stride: Scalar
    dilation: Scalar
    before: Scalar
    mode: Const
    counted: tuple[Scalar, Scalar]  # the cells, from and up to, that an average counts
    pitches: Pitches


class Tiling(NamedTuple):
    row: Digit  # of the program's index
    column: Digit
    rows: Scalar
    columns: Scalar  # its width is that of all indices
    has_whole_rows: Const  # in every tile, so that they share their masks
    pitches: Pitches  # of the channels


@triton.constexpr_function
def total_type(element: tl.dtype) -> tl.dtype:
    return tl.int64 if element.is_int() else tl.float64 if element == tl.float64 else tl.float32


@triton.jit
def divide_any(index: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    if index.dtype == tl.int64:
        quotient, remainder = index // divisor.value, index % divisor.value
    else:
        quotient, remainder = divide(index, divisor)
    return quotient, remainder


@triton.jit
def own_tile(
    tiling: Tiling, axes: "tuple[WindowAxis, ...]", ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """The rows, each column's place on every axis, and where both exist."""
    rows = digit(tl.program_id(0), tiling.row).to(tiling.columns.dtype) * ROWS
    rows += tl.arange(0, ROWS)[:, None]
    index = digit(tl.program_id(0), tiling.column).to(tiling.columns.dtype) * COLUMNS
    index += tl.arange(0, COLUMNS)[None, :]
    live = tl.broadcast_to(index < tiling.columns, (ROWS, COLUMNS))
    if not tiling.has_whole_rows:
        live &= rows < tiling.rows
    places = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        index, place = divide_any(index, axes[i].columns)
        places = (place,) + places
    return rows, (index,) + places, live


@triton.jit
def split_tap(tap: tl.tensor, axes: "tuple[WindowAxis, ...]") -> tuple[tl.tuple, tl.tensor]:
    """The tap on each axis, and what is left of its number."""
    taps = ()
    for i in tl.static_range(len(axes) - 1, -1, -1):
        taps = (tap % axes[i].taps,) + taps
        tap //= axes[i].taps
    return taps, tap


@triton.jit
def is_within(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    unsigned: tl.constexpr = tl.uint64 if cell.dtype == tl.int64 else tl.uint32
    return cell.to(unsigned) < size.to(unsigned)


@triton.jit
def count_cells(
    positions: tl.tuple, axes: "tuple[WindowAxis, ...]", divisor: tl.tensor
) -> tl.tensor:
    """What the average of the windows at these positions divides by."""
    count = tl.full(positions[0].shape, 1, positions[0].dtype)
    for i in tl.static_range(len(axes)):
        if axes[i].mode == UNPADDED:
            count *= axes[i].taps
        else:
            start = positions[i] * axes[i].stride - axes[i].before
            stop = tl.minimum(start + axes[i].taps, axes[i].counted[1])
            count *= stop - tl.maximum(start, axes[i].counted[0])
    return tl.where(divisor == 0, count, divisor)


@triton.jit
def mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Integers round to nearest, with ties to even."""
    if total.dtype.is_int():
        quotient = tl.abs(total) // tl.abs(count)
        twice_rest = 2 * (tl.abs(total) - quotient * tl.abs(count))
        quotient += (twice_rest + quotient % 2 > tl.abs(count)).to(total.dtype)
        quotient = tl.where((total < 0) == (count < 0), quotient, -quotient)
    elif total.dtype == tl.float32:
        quotient = tl.div_rn(total, count.to(total.dtype))  # so that equal cells give their value
    else:
        quotient = total / count
    return quotient


@triton.jit
def saturated(total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT.is_int() and ELEMENT.primitive_bitwidth < 64:
        total = tl.maximum(total, ELEMENT.get_int_min_value())
        total = tl.minimum(total, ELEMENT.get_int_max_value())
    return total.to(ELEMENT)
