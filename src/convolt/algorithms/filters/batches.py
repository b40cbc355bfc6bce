"""A batch of samples as arrays of numbers, so that hundreds cost little host time."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Table = NDArray[np.int64]

# Where a caller's axis lies among a batch's six. With fewer than three filtered axes, those
# present take the last places, in their order.
SAMPLE, FRAME, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
AXES = 6


class Batch(NamedTuple):
    """One tensor, whose SAMPLE axis counts the samples, or a tensor for each sample.

    The tensors are plain, of one dtype and on one device. Absent axes have size 1.
    """

    tensors: Sequence[Tensor]
    places: tuple[int, ...]  # of each axis of the tensors
    shapes: Table  # (tensors, AXES)
    strides: Table
    addresses: Table  # (tensors,)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], places: tuple[int, ...]) -> "Batch":
        """The tensors must have an axis for each place."""
        count = len(tensors)
        shapes = _table(map(Tensor.size, tensors), count, places)
        strides = _table(map(Tensor.stride, tensors), count, places)
        addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, count)
        return cls(tensors, places, shapes, strides, addresses)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def empty_like(self, dtype: torch.dtype) -> "Batch":
        """Dense tensors in the first one's memory order. Several are views of one buffer."""
        if len(self.tensors) == 1:
            return Batch.of([torch.empty_like(self.tensors[0], dtype=dtype)], self.places)
        strides, starts, total = self.packing()
        buffer = torch.empty(total, dtype=dtype, device=self.device)
        columns = list(self.places)
        views = self.shapes[:, columns].tolist(), strides[:, columns].tolist(), starts.tolist()
        tensors = list(map(buffer.as_strided, *views))
        addresses = buffer.data_ptr() + starts * dtype.itemsize
        return Batch(tensors, self.places, self.shapes, strides, addresses)

    def packing(self, shapes: Table | None = None) -> tuple[Table, Table, int]:
        """(strides, starts, total) that lay these or other `shapes` end to end, in this order."""
        shapes = self.shapes if shapes is None else shapes
        innermost_first = _memory_order(self.places, tuple(self.strides[0].tolist()))
        extents = np.maximum(shapes[:, innermost_first], 1).cumprod(1)
        strides = np.ones_like(shapes)
        strides[:, innermost_first[1:]] = extents[:, :-1]
        ends = extents[:, -1].cumsum()
        return strides, ends - extents[:, -1], int(ends[-1])


def _table(rows: Iterable[Sequence[int]], count: int, places: tuple[int, ...]) -> Table:
    table = np.ones((count, AXES), np.int64)
    numbers = np.fromiter(itertools.chain.from_iterable(rows), np.int64, count * len(places))
    table[:, places] = numbers.reshape(count, len(places))
    return table


@functools.lru_cache(maxsize=256)
def _memory_order(places: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Innermost first. Ties keep the caller's order; expanded and absent axes go outermost."""
    present = sorted(reversed(places), key=lambda place: strides[place] or np.inf)
    return present + [place for place in range(AXES) if place not in places]
