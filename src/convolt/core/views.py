"""Tensors without their memory: what a plan depends on, and the views that a program records."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import torch
from torch import Tensor

from convolt.core.geometry import Shape

# Bytes in the widest load or store, and the unit of TMA's addresses.
ALIGNMENT = 16
LINE_BYTES = 128  # of a cache line, and of the widest swizzle in shared memory
BLOCK_BYTES = 512  # the alignment of torch's allocator, and so of each piece of scratch memory

INT32_LIMIT = 2**31
LONGEST_AXIS = 2**30  # padding included, that 32-bit coordinates are sure to cover

# Kernels see an activation as (group, channel, batch, *size): the batch is one more spatial axis.
GROUP, CHANNEL, BATCH = 0, 1, 2


@final
@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # whether the first element's address is a multiple of ALIGNMENT

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        is_aligned = tensor.data_ptr() % ALIGNMENT == 0
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, is_aligned)

    @classmethod
    def dense(cls, shape: Shape, dtype: torch.dtype, channels_last: bool = False) -> "Operand":
        """A fresh tensor."""
        return cls(shape, dense_strides(shape, channels_last), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """Elements from the first to the last."""
        return sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        """Gaps included."""
        return (self.reach + 1) * self.dtype.itemsize if self.numel else 0


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> Shape:
    """Channels are axis 1. No size is compared, since it may be symbolic."""
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides: list[Any] = [0] * len(shape)
    step: Any = 1
    for axis in reversed(order):
        strides[axis] = step
        length = shape[axis]
        step = step * (max(length, 1) if type(length) is int else torch.sym_max(length, 1))  # type: ignore[no-untyped-call]
    return tuple(strides)


def same_addresses(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))


@final
@dataclass(frozen=True)
class View:
    """Like a torch view, but of the operand that is named `tensor`; strides may be negative."""

    tensor: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # bytes from the tensor's first element
    aligned: bool = True  # whether that element's address is a multiple of ALIGNMENT

    @classmethod
    def of(cls, tensor: str, operand: Operand) -> "View":
        return cls(tensor, operand.dtype, operand.shape, operand.strides, 0, operand.aligned)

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


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Torch's test for 4-D and 5-D tensors, in every rank: gaps are allowed, doubt means no."""
    if strides[1] == 0:
        return False
    extent = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        length, stride = shape[axis], strides[axis]
        is_empty = type(length) is int and length == 0  # a mask's count cannot be asked
        if stride < extent or is_empty or (axis == 0 and extent == strides[1]):
            return False
        extent = stride * length
    return True


def lies_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return bool(strides[1] <= strides[-1]) and is_channels_last(tensor.shape, strides)
