"""The part of a tensor that a plan depends on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch

# Bytes in the widest load or store, and the unit of TMA's addresses.
ALIGNMENT = 16
LINE_BYTES = 128  # of a cache line, and of the widest swizzle in shared memory

# By size in bytes: the dtype in which elements move when their values do not matter.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@final
@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # whether the first element's address is a multiple of ALIGNMENT
    dtype: torch.dtype | None = None  # None: that of the problem

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0)

    @classmethod
    def dense(cls, shape: tuple[int, ...], *, channels_last: bool = False) -> "Operand":
        """A fresh tensor; channels are axis 1."""
        order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
        strides = [0] * len(shape)
        step = 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def same_cells(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sets of strides put every cell in the same place."""
    return all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))
