"""How a filter reads and writes memory: each lane has one column of a tile, halo included.

A warp thus touches neighbouring cells of one row, at any alignment and with any strides.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.borders import ZEROS, repeated_cell
from convolt.kernels.gpu.cells import advanced, load_cell, store_cell
from convolt.kernels.gpu.rounding import rounded
from convolt.kernels.gpu.warps import of_lane


class Source(NamedTuple):
    columns: tl.tensor
    exists: tl.tensor  # false where a column is zero padding
    top: tl.tensor  # the first row that the program reads, which may be padding
    height: tl.tensor
    pitch: tl.tensor


class Target(NamedTuple):
    columns: tl.tensor  # at the program's first row
    exists: tl.tensor  # false in the halo
    rows: tl.tensor
    pitch: tl.tensor


@triton.jit
def load_rows(
    source: Source, first: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    top = source.top + first
    if (top >= 0) & (top + COUNT <= source.height):
        values = ()
        pointers = source.columns + top * source.pitch
        for _ in tl.static_range(COUNT):
            values += (load_cell(pointers, DTYPE),)
            pointers = advanced(pointers, source.pitch)
    else:
        values = ()
        # Padding modes divide, so the lanes of a warp each work out one row.
        rows = readable_cell(top + tl.arange(0, source.columns.numel) % 32, source.height, MODE)[0]
        for i in tl.static_range(COUNT):
            value = load_cell(source.columns + of_lane(rows, i) * source.pitch, DTYPE)
            values += (tl.where(readable_cell(top + i, source.height, MODE)[1], value, 0),)
    return values


@triton.jit
def store_rows(target: Target, first: tl.tensor, values: tl.tuple) -> None:
    if target.rows - first >= len(values):
        _store(target, first, values, len(values))
    else:
        _store(target, first, values, target.rows - first)


@triton.jit
def _store(target: Target, first: tl.tensor, values: tl.tuple, count: tl.tensor) -> None:
    pointers = target.columns + first * target.pitch
    for i in tl.static_range(len(values)):
        value = rounded(values[i], pointers.dtype.element_ty)
        store_cell(pointers, value, target.exists & (i < count))
        pointers = advanced(pointers, target.pitch)


@triton.jit
def readable_cell(
    cell: tl.tensor, size: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A cell that is safe to read, and whether it holds the padded axis's value."""
    if MODE is None or MODE == ZEROS:
        inside = tl.minimum(tl.maximum(cell, 0), size - 1)
        exists = inside == cell
    else:
        inside = repeated_cell(cell, size, MODE)
        exists = tl.full((), 1, tl.int1)
    return inside, exists


@triton.jit
def small_divmod(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of numbers up to a few thousand, which float32 divides in fewer instructions."""
    quotient = ((number + 0.5) / divisor).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def filled(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values
