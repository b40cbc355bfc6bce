"""Tensors that show when a kernel strays outside them."""

import torch
from torch import Tensor

from convolt.problems.operand import BITS, Operand

_BAND_BYTES = 4096
_POISON = -1  # all bits set, which is NaN in every floating-point dtype


class Guarded:
    """A tensor with an operand's strides and alignment. It starts as poison, as does all around."""

    def __init__(self, operand: Operand, dtype: torch.dtype, device: torch.device) -> None:
        band = _BAND_BYTES // dtype.itemsize
        reach = sum((n - 1) * step for n, step in zip(operand.shape, operand.strides, strict=True))
        start = band + (not operand.aligned)
        length = start + max(reach, 0) + 1 + band
        self._memory = torch.full((length,), _POISON, dtype=BITS[dtype.itemsize], device=device)
        self.tensor = self._memory.view(dtype).as_strided(operand.shape, operand.strides, start)

    @property
    def cells(self) -> Tensor:
        """The tensor without the repeats of its expanded axes, which torch refuses to write."""
        return self.tensor[tuple(slice(None if step else 1) for step in self.tensor.stride())]

    def wipe(self) -> bool:
        """Poison the tensor again, and say whether everything around it still was."""
        self.cells.view(self._memory.dtype).fill_(_POISON)
        is_intact = bool(self._memory.eq(_POISON).all())
        self._memory.fill_(_POISON)
        return is_intact
