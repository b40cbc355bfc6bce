"""What a filter's algorithms are given: batches of samples, and the windows of each term."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.compat import private
from convolt.core.algorithm import Problem
from convolt.core.views import Operand

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild


Table = NDArray[np.int64]

# Where a caller's axis lies among a batch's six. With fewer than three filtered axes, those
# present take the last places, in their order.
SAMPLE, FRAME, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
AXES = 6


# Those that every route reads and writes itself.
DTYPES = (
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
# Those that `conversions` adds.
CONVERTED_DTYPES = (torch.bool, torch.uint32, torch.int64, torch.uint64)
ALL_DTYPES = (*DTYPES, *CONVERTED_DTYPES)

_WIDE = frozenset((torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64))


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
    def of(cls, tensors: Sequence[Tensor], places: tuple[int, ...]) -> Batch:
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
    ) -> Batch:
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


def sum_dtype(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Float32 cannot tell the levels of an int32 apart."""
    return torch.float64 if source in _WIDE or target in _WIDE else torch.float32


class Windows(NamedTuple):
    """A window for each filtered axis, outermost first: in one row for all, or one a sample.

    Cell `i` of a result is the sum over `t < length` of `taps[t] * source[i + t - before]`. The
    two tensors are contiguous, and lie both on the CPU or both on the samples' device.
    """

    taps: Tensor  # (rows, axes, max(longest)), float32 or float64
    spans: Tensor  # (rows, axes, 2), int32: each window's length, at least 1, and its `before`
    longest: tuple[int, ...]  # on each axis, no less than any length


class Filtering(NamedTuple):
    """One call. Targets overlap neither the sources nor each other, and hold some cell.

    A target's filtered axes may differ in size from its source's. A sample whose source is empty
    has an empty target. Sums are kept in `sum_dtype` between the axes, and are rounded once:
    integers to nearest, with ties to even; they saturate, and NaN becomes 0.
    """

    sources: Batch
    targets: Batch
    windows: Windows
    modes: tuple[str, ...]  # of padding, on each filtered axis

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.sources.dtype, self.targets.dtype)


@dataclass(frozen=True)
class FilterProblem(Problem):
    samples: Operand

    name = "separable_filter"

    @property
    def operands(self) -> dict[str, Operand | None]:
        return {"samples": self.samples}


class Route(Protocol):
    name: str

    def why_not(self, problem: FilterProblem) -> str | None:
        """The reason that this route cannot run on the device, if there is one."""

    def workspace_bytes(self, filtering: Filtering) -> int:
        """The scratch memory that `run` takes."""

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        """The GPU kernels that `run` launches, for compiling ahead of time."""

    def run(self, filtering: Filtering) -> None:
        """Fill the targets."""


@dataclass(frozen=True, eq=False)
class Terms:
    """A window's tap `length // 2` lies on the cell that it computes.

    Taps past its length are ignored. The tensors lie both on the CPU or both with the samples.
    """

    taps: Tensor  # (terms, rows, axes, at least max(longest)); one row for all, or one a sample
    lengths: Tensor  # (terms, rows, axes), int32
    longest: tuple[int, ...]  # on each axis, no less than any length

    @classmethod
    def of_arrays(
        cls, taps: NDArray[np.floating], lengths: NDArray[np.int32], longest: tuple[int, ...]
    ) -> Terms:
        """One term, from contiguous arrays. NumPy makes its windows in less time than torch."""
        spans = np.empty((*lengths.shape, 2), np.int32)
        spans[..., 0], spans[..., 1] = lengths, lengths >> 1
        terms = cls(torch.from_numpy(taps[None]), torch.from_numpy(lengths[None]), longest)
        windows = Windows(torch.from_numpy(taps), torch.from_numpy(spans), longest)
        vars(terms)["windows"] = (windows,)
        return terms

    @functools.cached_property
    def windows(self) -> tuple[Windows, ...]:
        return self._windows(self.taps, self.lengths >> 1)

    def along(self, kept: int) -> Terms:
        """The same on one axis, while the others are left as they are."""
        taps, lengths, longest = self.taps.clone(), self.lengths.clone(), list(self.longest)
        for axis in range(len(longest)):
            if axis != kept:
                taps[:, :, axis], lengths[:, :, axis], longest[axis] = 1, 1, 1
        return Terms(taps, lengths, tuple(longest))

    def shifted(self, cells: tuple[int, ...]) -> tuple[Windows, ...]:
        """The windows for a target that starts this many cells before its source."""
        return self._windows(self.taps, _added(self.lengths >> 1, cells))

    def flipped(self, cells: tuple[int, ...]) -> tuple[Windows, ...]:
        """The adjoint's windows, likewise."""
        last = self.lengths - 1
        backwards = last[..., None] - torch.arange(self.taps.shape[-1], device=last.device)
        return self._windows(self.taps.gather(-1, backwards.clamp(min=0)), _added(last >> 1, cells))

    def _windows(self, taps: Tensor, before: Tensor) -> tuple[Windows, ...]:
        if taps.shape[-1] != max(self.longest):
            taps = taps[..., : max(self.longest)]
        taps, spans = taps.detach().contiguous(), torch.stack((self.lengths, before), -1)
        return tuple([Windows(taps[i], spans[i], self.longest) for i in range(taps.shape[0])])


@functools.cache
def identity(axes: int) -> Windows:
    """Windows that only copy, and cast."""
    taps = torch.ones((1, 1, axes, 1), dtype=torch.float32, device="cpu")
    return Terms(taps, taps[..., 0].int(), (1,) * axes).windows[0]


def _added(table: Tensor, cells: tuple[int, ...]) -> Tensor:
    """One axis at a time, since sending `cells` to a GPU would cost more."""
    return torch.stack([table[..., axis] + count for axis, count in enumerate(cells)], -1)
