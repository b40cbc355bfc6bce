"""Padding modes: which cells the padding repeats."""

from convolt.kernels.cpu.compiler import subroutine
from convolt.problems.window import PADDING_MODES

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR = map(
    PADDING_MODES.index, ("zeros", "reflect", "replicate", "circular")
)
NO_CELL = -1
_ENDLESS = 1 << 62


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
