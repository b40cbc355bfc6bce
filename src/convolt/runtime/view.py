"""Strided views of tensors that a call has yet to bring."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import final

import torch

from convolt.problems.operand import ALIGNMENT, Operand

INT32_LIMIT = 2**31

# Kernels see an activation as (group, channel, batch, *size): the batch is one more spatial axis.
GROUP, CHANNEL, BATCH = 0, 1, 2


@final
@dataclass(frozen=True)
class View:
    """Like a torch view, but of whichever tensor fills `slot`; strides may be negative."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # bytes from the tensor's first element
    aligned: bool = True  # whether that element's address is a multiple of ALIGNMENT

    @classmethod
    def of(cls, slot: int, operand: Operand, dtype: torch.dtype) -> "View":
        return cls(slot, operand.dtype or dtype, operand.shape, operand.strides, 0, operand.aligned)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        """Bytes that the view's address is known to be a multiple of."""
        return math.gcd(ALIGNMENT, self.offset) if self.aligned else self.dtype.itemsize

    @property
    def reach(self) -> int:
        """Elements from the lowest address to the highest."""
        return sum((n - 1) * abs(step) for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_wide(self) -> bool:
        """Whether offsets need 64 bits. The margin leaves room for a tile's overhang."""
        return max(self.reach, *self.shape) >= INT32_LIMIT - 2**16

    def run_alignment(self, axis: int) -> int:
        """Elements, up to ALIGNMENT bytes, that every run along `axis` starts at a multiple of."""
        if self.strides[axis] != 1:
            return 1
        others = (a for a in range(self.rank) if a != axis % self.rank and self.shape[a] > 1)
        start = max(self.alignment // self.dtype.itemsize, 1)
        return math.gcd(start, *(self.strides[a] for a in others))

    def vector(self, axis: int) -> int:
        """Elements in the widest access that can cover `axis`."""
        return math.gcd(self.run_alignment(axis), self.shape[axis])

    def permute(self, order: Iterable[int]) -> "View":
        axes = [(self.shape[axis], self.strides[axis]) for axis in order]
        return self._with_axes(0, self.rank, axes)

    def move(self, axis: int, place: int) -> "View":
        order = list(range(self.rank))
        order.insert(place % self.rank, order.pop(axis))
        return self.permute(order)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        axis %= self.rank
        view = self._with_axes(axis, axis + 1, [(count, self.strides[axis] * step)])
        return replace(view, offset=self.offset + start * self.strides[axis] * self.dtype.itemsize)

    def flip(self, axes: Iterable[int]) -> "View":
        view = self
        for axis in axes:
            if view.shape[axis] > 1:
                view = view.slice(axis, view.shape[axis] - 1, view.shape[axis], -1)
        return view

    def expand(self, axis: int, count: int = 1) -> "View":
        """Insert an axis that repeats the view."""
        return self._with_axes(axis, axis, [(count, 0)])

    def split(self, axis: int, inner: int) -> "View":
        """Make two axes of one; a remainder is left out."""
        axis %= self.rank
        size, stride = self.shape[axis], self.strides[axis]
        return self._with_axes(axis, axis + 1, [(size // inner, stride * inner), (inner, stride)])

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "View":
        axis %= self.rank
        return self.unfold(axis, 0, *((n, math.prod(sizes[i + 1 :])) for i, n in enumerate(sizes)))

    def unfold(self, axis: int, start: int, *axes: tuple[int, int]) -> "View":
        """Walk one axis from `start` by several (count, step), which may overlap."""
        axis %= self.rank
        pitch = self.strides[axis]
        moved = self.slice(axis, start, 1)
        return moved._with_axes(axis, axis + 1, [(count, step * pitch) for count, step in axes])

    def merge(self, start: int, stop: int) -> "View | None":
        """Make one axis of several, if one stride can walk them."""
        size, stride = 1, self.strides[stop - 1]
        for axis in reversed(range(start, stop)):
            if self.shape[axis] == 1:
                continue
            if size == 1:
                stride = self.strides[axis]
            elif self.strides[axis] != size * stride:
                return None
            size *= self.shape[axis]
        return self._with_axes(start, stop, [(size, stride)])

    def flatten(self, start: int, stop: int) -> "View":
        """`merge`, for axes that are known to allow it."""
        merged = self.merge(start, stop)
        assert merged is not None, f"axes {start}:{stop} of {self} do not merge"
        return merged

    def _with_axes(self, start: int, stop: int, axes: list[tuple[int, int]]) -> "View":
        return replace(
            self,
            shape=(*self.shape[:start], *(size for size, _ in axes), *self.shape[stop:]),
            strides=(*self.strides[:start], *(step for _, step in axes), *self.strides[stop:]),
        )
