"""A batch of samples as arrays of numbers, so that hundreds cost little host time."""

import functools
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.compat import private

Table = NDArray[np.int64]

# Where a caller's axis lies among a batch's six. With fewer than three filtered axes, those
# present take the last places, in their order.
SAMPLE, FRAME, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
AXES = 6


class Batch(NamedTuple):
    """One tensor, whose SAMPLE axis counts the samples, or a tensor for each sample.

    The tensors are plain, of one dtype and on one device. Absent axes have size 1. Batches may
    share their tables, so nothing writes to those.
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
        if count == 1:
            first = tensors[0]
            shapes, strides = _row(first.shape, places), _row(first.stride(), places)
            return cls(tensors, places, shapes, strides, np.array([first.data_ptr()]))
        shapes = _table(map(Tensor.size, tensors), count, places)
        if all(map(Tensor.is_contiguous, tensors)):  # quicker than asking each for its strides
            strides = _dense(shapes, places)[0]
        else:
            strides = _table(map(Tensor.stride, tensors), count, places)
        addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, count)
        return cls(tensors, places, shapes, strides, addresses)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def order(self) -> tuple[int, ...]:
        """The places as they lie in the first tensor's memory, outermost first."""
        return _memory_order(self.places, tuple(self.strides[0].tolist()))

    def empty_like(
        self, dtype: torch.dtype, order: tuple[int, ...] | None = None, shapes: Table | None = None
    ) -> "Batch":
        """Dense tensors that lie end to end in one buffer, by default in this order and shape."""
        order = order or self.order
        columns = list(self.places)
        if len(self.tensors) == 1:
            shape = self.tensors[0].shape if shapes is None else shapes[0, columns].tolist()
            axes = list(map(columns.index, order))
            tensor = torch.empty_permuted(shape, axes, dtype=dtype, device=self.device)
            return Batch.of([tensor], self.places)

        like_sources = shapes is None and order == self.places and self.shapes.all()
        shapes = self.shapes if shapes is None else shapes
        strides, starts, total = self.packing(shapes, order)
        buffer = torch.empty(total, dtype=dtype, device=self.device)
        # Hidden from autograd, views cost less, and each may be changed in place on its own.
        with private.below_views():
            if like_sources:  # in half the time of the general way
                tensors = private.unflatten_like(buffer, list(self.tensors))
            else:
                views = shapes[:, columns].tolist(), strides[:, columns].tolist(), starts.tolist()
                tensors = list(map(buffer.as_strided, *views))
        addresses = buffer.data_ptr() + starts * dtype.itemsize
        return Batch(tensors, self.places, shapes, strides, addresses)

    def packing(
        self, shapes: Table | None = None, order: tuple[int, ...] | None = None
    ) -> tuple[Table, Table, int]:
        """(strides, starts, total) that lay these or other `shapes` end to end."""
        strides, cells = _dense(self.shapes if shapes is None else shapes, order or self.order)
        ends = cells.cumsum()
        return strides, ends - cells, int(ends[-1])

    def view(self, index: int) -> Tensor:
        """One of the tensors, with all six axes."""
        shape, strides = self.shapes[index].tolist(), self.strides[index].tolist()
        return self.tensors[index].as_strided(shape, strides)


def _dense(shapes: Table, order: tuple[int, ...]) -> tuple[Table, Table]:
    """The strides and the cells of dense tensors whose places lie in this order."""
    strides, sizes = np.ones_like(shapes), np.maximum(shapes, 1)
    cells = strides[:, 0].copy()
    for place in reversed(order):
        strides[:, place] = cells
        cells *= sizes[:, place]
    return strides, cells


def _table(rows: Iterable[Sequence[int]], count: int, places: tuple[int, ...]) -> Table:
    table = np.ones((count, AXES), np.int64, order="F")  # NumPy then loops over the samples
    packed = struct.pack(f"{count * len(places)}q", *itertools.chain.from_iterable(rows))
    table[:, places] = np.frombuffer(packed, np.int64).reshape(count, len(places))
    return table


@functools.lru_cache(maxsize=1024)
def _row(numbers: tuple[int, ...], places: tuple[int, ...]) -> Table:
    return _table([numbers], 1, places)


@functools.lru_cache(maxsize=256)
def _memory_order(places: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Ties keep the caller's order, and expanded axes go outermost."""
    return tuple(sorted(places, key=lambda place: -(strides[place] or np.inf)))
