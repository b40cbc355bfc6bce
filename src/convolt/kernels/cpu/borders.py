"""Padding modes: which cell a padding cell repeats."""

from convolt.kernels.cpu.compiler import subroutine
from convolt.problems.window import PADDING_MODES

ZEROS, REFLECT, REPLICATE, CIRCULAR = map(
    PADDING_MODES.index, ("zeros", "reflect", "replicate", "circular")
)
NO_CELL = -1


@subroutine
def repeated_cell(cell: int, size: int, mode: int) -> int:
    """The cell whose value `cell` holds, or NO_CELL if that is zero."""
    if 0 <= cell < size:
        return cell
    if mode == ZEROS:
        return NO_CELL
    if mode == REPLICATE or size == 1:
        return 0 if cell < 0 else size - 1
    if mode == CIRCULAR:
        return cell % size
    period, mirror = (2 * size - 2, 2 * size - 2) if mode == REFLECT else (2 * size, 2 * size - 1)
    cell %= period
    return cell if cell < size else mirror - cell
