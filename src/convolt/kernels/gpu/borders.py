"""Padding modes: which cell a padding cell repeats, and the reverse."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.problems.window import PADDING_MODES
from convolt.runtime.arguments import Const, Scalar

# Kernels know the modes by number, since Triton cannot take the length of a tuple that holds text.
UNPADDED = tl.constexpr(-1)
ZEROS = tl.constexpr(PADDING_MODES.index("zeros"))
REFLECT = tl.constexpr(PADDING_MODES.index("reflect"))
SYMMETRIC = tl.constexpr(PADDING_MODES.index("symmetric"))
REPLICATE = tl.constexpr(PADDING_MODES.index("replicate"))
CIRCULAR = tl.constexpr(PADDING_MODES.index("circular"))


def mode_argument(mode: str | None) -> Const:
    return Const(PADDING_MODES.index(mode) if mode else UNPADDED.value)


class Repeats(NamedTuple):
    """The copies of an axis that its padding overlaps. Copy 0 is the axis itself."""

    first: Scalar
    copies: Scalar

    @classmethod
    def of(cls, mode: str, size: int, before: int, after: int) -> "Repeats":
        if mode == "zeros":
            return cls(Const(0), Const(1))
        if mode == "replicate":
            return cls(-before, before + 1 + max(after, 0))
        length = max(size - 1, 1) if mode == "reflect" else size
        first = -before // length
        return cls(first, (size - 1 + max(after, 0)) // length - first + 1)


@triton.jit
def repeated_cell(cell: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """The cell whose value `cell` holds; with zeros, padding cells stay outside [0, size)."""
    if MODE == REPLICATE:
        cell = tl.minimum(tl.maximum(cell, 0), size - 1)
    elif MODE == CIRCULAR:
        cell = cell % size
        cell = tl.where(cell < 0, cell + size, cell)
    elif MODE == SYMMETRIC:
        cell = tl.where(cell < 0, -1 - cell, cell)
        cell = tl.where(cell // size % 2 == 0, cell % size, size - 1 - cell % size)
    elif MODE == REFLECT:
        length = tl.maximum(size - 1, 1)
        cell = tl.abs(cell)
        cell = tl.where(cell // length % 2 == 0, cell % length, size - 1 - cell % length)
    return cell


@triton.jit
def repeat_of(
    cell: tl.tensor, size: tl.tensor, copy: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where one of `Repeats`' copies holds `cell`, and whether it holds it at all."""
    held = cell < size
    if MODE == REPLICATE:
        held &= ((copy >= 0) | (cell == 0)) & ((copy <= 0) | (cell == size - 1))
        cell += copy
    elif MODE == CIRCULAR:
        cell += copy * size
    elif MODE == SYMMETRIC:
        cell = copy * size + tl.where(copy % 2 == 0, cell, size - 1 - cell)
    elif MODE == REFLECT:
        # Neighbouring copies share an edge cell, which counts for the later one.
        length = tl.maximum(size - 1, 1)
        cell = tl.where(copy % 2 == 0, cell, size - 1 - cell)
        held &= cell < length
        cell += copy * length
    return cell, held
