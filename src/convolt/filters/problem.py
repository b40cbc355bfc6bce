"""What a filter's algorithms are given: a problem, and the taps that each call brings.

Samples are described by NumPy tables, so that no Python loop passes over a list of hundreds.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.compat import private
from convolt.core.algorithm import Problem
from convolt.core.views import Operand

Table = NDArray[np.int64]
Tensors = Sequence[Tensor]

# Where a caller's axis lies among a batch's six. With fewer than three filtered axes, those
# present take the last places, in their order.
SAMPLE, FRAME, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
AXES = 6

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
# Kernels read and write the first kind. The second is copied to and from the accumulator's dtype.
DTYPES = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
CONVERTED_DTYPES = (torch.bool, torch.uint32, torch.int64, torch.uint64)
ALL_DTYPES = (*DTYPES, *CONVERTED_DTYPES)

_WIDE = frozenset((torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64))


def acc_dtype(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """The accumulator's dtype. Float32 cannot tell the levels of an int32 apart."""
    return torch.float64 if source in _WIDE or target in _WIDE else torch.float32


@dataclass(eq=False)  # never changed, but a frozen one would cost each call on a list more time
class Batch:
    """Describes one tensor, whose SAMPLE axis counts the samples, or a tensor for each sample.

    Absent axes have size 1. Batches may share their tables, so nothing writes to those.
    """

    dtype: torch.dtype
    places: tuple[int, ...]  # of each axis of the tensors
    shapes: Table  # (tensors, AXES)
    strides: Table
    anchor: int  # the tensor from whose address kernels find the others; an empty one has none
    offsets: Table  # (tensors,), in bytes from the anchor
    sizes: Table | None = None  # in elements, if `of` found each tensor contiguous
    # Only a `packed` batch has these.
    buffer_size: int = 0  # in elements
    is_full: bool = False  # whether no tensor is empty
    is_contiguous: bool = False  # whether it is full, and each tensor is
    _largest: list[int] | None = None

    @classmethod
    def of(cls, tensors: Tensors, places: tuple[int, ...]) -> Batch:
        """Of plain tensors of one dtype, which have an axis for each place."""
        count = len(tensors)
        shapes = table_of(map(Tensor.size, tensors), count, places)
        if all(map(Tensor.is_contiguous, tensors)):  # quicker than asking each for its strides
            strides, sizes = _dense(shapes, places)
        else:
            strides, sizes = table_of(map(Tensor.stride, tensors), count, places), None
        addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, count)
        anchor = 0 if tensors[0].numel() else _first_with_elements(shapes)
        offsets = addresses - addresses[anchor]
        return cls(tensors[0].dtype, places, shapes, strides, anchor, offsets, sizes)

    @classmethod
    def single(cls, operand: Operand, places: tuple[int, ...]) -> Batch:
        rows = table_of((operand.shape, operand.strides), 2, places)
        return cls(operand.dtype, places, rows[:1], rows[1:], 0, np.zeros(1, np.int64))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batch) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        tables = self.shapes, self.strides, self.offsets
        return self.dtype, self.places, *[table.tobytes() for table in tables]

    @functools.cached_property
    def first(self) -> Operand:
        rows = self.shapes[0].tolist(), self.strides[0].tolist()
        shape, strides = (tuple([row[place] for place in self.places]) for row in rows)
        return Operand(shape, strides, self.dtype, aligned=False)

    @property
    def largest(self) -> list[int]:
        """The size on each axis. A `cached_property` would take a lock."""
        if self._largest is None:
            self._largest = self.shapes.max(0).tolist()
        return self._largest

    @property
    def buffer_bytes(self) -> int:
        return self.buffer_size * self.dtype.itemsize

    def packed(
        self, dtype: torch.dtype, order: tuple[int, ...] | None = None, shapes: Table | None = None
    ) -> Batch:
        """Dense tensors that lie end to end in one buffer, with the places in this `order`.

        It defaults to the first tensor's, with expanded axes outermost, and `shapes` to these.
        """
        if order is None:
            first = self.strides[0].tolist()
            order = tuple(sorted(self.places, key=lambda place: -(first[place] or np.inf)))
        if shapes is None and order == self.places and self.sizes is not None:
            shapes, strides, sizes = self.shapes, self.strides, self.sizes
        else:
            shapes = self.shapes if shapes is None else shapes
            strides, sizes = _dense(shapes, order)
        ends = sizes.cumsum()
        offsets, anchor = (ends - sizes) * dtype.itemsize, 0
        if not (is_full := bool(shapes.all())):
            anchor = _first_with_elements(shapes)
            offsets -= offsets[anchor]
        is_contiguous = is_full and order == self.places
        packing = int(ends[-1]), is_full, is_contiguous
        return Batch(dtype, self.places, shapes, strides, anchor, offsets, None, *packing)

    def allocate(self, device: torch.device, like: Tensors | None = None) -> Tensors:
        """The tensors of a `packed` batch. Others of the same shapes, `like`, halve the time."""
        if len(self.shapes) == 1:
            first = self.first
            return [
                torch.empty_strided(first.shape, first.strides, dtype=self.dtype, device=device)
            ]
        buffer = torch.empty(self.buffer_size, dtype=self.dtype, device=device)
        # Hidden from autograd, views cost less, and each may be changed in place on its own.
        with private.below_views():
            if like is not None and self.is_contiguous:
                return private.unflatten_like(buffer, list(like))
            shapes, strides = (t[:, self.places].tolist() for t in (self.shapes, self.strides))
            starts = ((self.offsets - self.offsets[0]) // self.dtype.itemsize).tolist()
            return list(map(buffer.as_strided, shapes, strides, starts))

    def addresses(self, tensors: Tensors) -> Table:
        return self.offsets + tensors[self.anchor].data_ptr()

    def views(self, tensors: Tensors) -> Iterator[Tensor]:
        """The batch's tensors, with all six axes."""
        return map(Tensor.as_strided, tensors, self.shapes.tolist(), self.strides.tolist())


def table_of(rows: Iterable[Sequence[int]], count: int, places: tuple[int, ...]) -> Table:
    """(count, AXES), from a number for each place in each row."""
    table = np.ones((count, AXES), np.int64, order="F")  # NumPy then loops over the samples
    packed = struct.pack(f"{count * len(places)}q", *itertools.chain.from_iterable(rows))
    table[:, places] = np.frombuffer(packed, np.int64).reshape(count, len(places))
    return table


def grown(shapes: Table, margins: Sequence[int]) -> Table:
    """With these many more pixels on each side of the filtered axes, unless an axis is empty."""
    by_axis = [0] * (AXES - len(margins)) + list(margins)
    return shapes + 2 * (shapes > 0) * by_axis


def _first_with_elements(shapes: Table) -> int:
    return int(shapes.all(1).argmax())


def _dense(shapes: Table, order: tuple[int, ...]) -> tuple[Table, Table]:
    """The strides and the sizes in memory of dense tensors whose places lie in this order."""
    strides, lengths = np.ones_like(shapes), np.maximum(shapes, 1)
    sizes = strides[:, 0].copy()
    for place in reversed(order):
        strides[:, place] = sizes
        sizes *= lengths[:, place]
    return strides, sizes


class Shortcut(NamedTuple):
    """What the maker of some taps knows of them. An algorithm may use it, or pay it no heed."""

    # If the terms are best multiplied out and summed at once: the number of their products.
    stencil_taps: int = 0
    # Whether each window has equal taps that sum to 1. At most two axes are filtered then.
    is_box: bool = False
    is_constant: bool = False  # whether nothing ever writes to the tensors


NO_SHORTCUT = Shortcut()


@dataclass(frozen=True)
class FilterProblem(Problem):
    """A sum of separable filters. Its programs take sources and targets as lists of tensors.

    A target's filtered axes may differ in size from its source's, but an empty source has an empty
    target. Values stay in `acc_dtype` between axes and terms, and are rounded once: integers to
    nearest, with ties to even; they saturate, and NaN becomes 0.
    """

    sources: Batch
    targets: Batch
    taps: Operand  # of a `PackedTaps`
    longest: tuple[int, ...]  # on each filtered axis, no less than the terms and their centre span
    modes: tuple[str, ...]  # of padding, on each filtered axis
    threads: int  # the most that a CPU may use
    overlapping: bool = False  # whether the targets may overlap the sources, or each other
    # An adjoint pads with zeros, computes these many more pixels on each side than the sources
    # have, and adds those outside the targets to the pixels that they stand for under `modes`.
    margins: tuple[int, ...] | None = None
    shortcut: Shortcut = NO_SHORTCUT
    is_magnitude: bool = False  # the root of the sum of the squares of two terms or more

    name = "separable_filter"
    results = ("targets",)

    @property
    def operands(self) -> dict[str, Operand | None]:
        """A list's first tensor stands for all. The profiler shows no list's shapes, so the first
        source also comes alone."""
        first, spans = self.sources.first, Operand.dense((*self.taps.shape[:3], 2), torch.int32)
        lists = {"sources": first, "targets": self.targets.first}
        return {"first": first, **lists, "taps": self.taps, "spans": spans}

    @property
    def is_empty(self) -> bool:
        targets = self.targets
        is_meta = self.device.torch_device.type == "meta"
        return is_meta or 0 in targets.shapes[targets.anchor].tolist()

    @property
    def acc_dtype(self) -> torch.dtype:
        return acc_dtype(self.sources.dtype, self.targets.dtype)

    @property
    def terms(self) -> int:
        return self.taps.shape[0]

    @property
    def shares_taps(self) -> bool:
        """Whether all samples have the same."""
        return self.taps.shape[1] == 1


class PackedTaps(NamedTuple):
    """Pixel `i` of a term is the sum over `t < length` of `taps[t] * source[i + t - before]`.

    The tensors are contiguous, and lie both on the CPU or both on the samples' device.
    """

    taps: Tensor  # (terms, rows, axes, max(longest)), or as few as a stencil needs; float32 or 64
    spans: Tensor  # (terms, rows, axes, 2), int32: each length, at least 1, and its `before`


@dataclass(frozen=True, eq=False)
class Terms:
    """A call's taps, as autograd and the operator see them. The outermost axis comes first.

    Tap `length // 2` lies on the pixel that is computed, and taps past the length are ignored. The
    tensors lie both on the CPU or both with the samples.
    """

    taps: Tensor  # (terms, rows, axes, at least max(longest)); one row for all, or one a sample
    lengths: Tensor  # (terms, rows, axes), int32
    longest: tuple[int, ...]  # on each axis, no less than any length
    shortcut: Shortcut = NO_SHORTCUT

    @classmethod
    def of_arrays(
        cls,
        taps: NDArray[np.floating],
        lengths: NDArray[np.int32],
        longest: tuple[int, ...],
        shortcut: Shortcut = NO_SHORTCUT,
        centres: NDArray[np.int32] | None = None,
    ) -> Terms:
        """From contiguous arrays, which NumPy packs in less time than torch.

        Derivatives know nothing of other `centres` than the middle.
        """
        spans = np.empty((*lengths.shape, 2), np.int32)
        spans[..., 0], spans[..., 1] = lengths, lengths >> 1 if centres is None else centres
        terms = cls(torch.from_numpy(taps), torch.from_numpy(lengths), longest, shortcut)
        vars(terms)["packed"] = PackedTaps(terms.taps, torch.from_numpy(spans))
        return terms

    @functools.cached_property
    def packed(self) -> PackedTaps:
        return self._pack(self.taps, self.lengths >> 1)

    def shifted(self, pixels: tuple[int, ...]) -> PackedTaps:
        """For a target that starts this many pixels before its source."""
        return self._pack(self.taps, _added(self.lengths >> 1, pixels))

    def flipped(self, pixels: tuple[int, ...]) -> PackedTaps:
        """The adjoint's, likewise."""
        last = self.lengths - 1
        backwards = last[..., None] - torch.arange(self.taps.shape[-1], device=last.device)
        return self._pack(self.taps.gather(-1, backwards.clamp(min=0)), _added(last >> 1, pixels))

    def along(self, kept: int) -> Terms:
        """The same on one axis, while the others are left as they are."""
        taps, lengths, longest = self.taps.clone(), self.lengths.clone(), list(self.longest)
        for axis in range(len(longest)):
            if axis != kept:
                taps[:, :, axis], lengths[:, :, axis], longest[axis] = 1, 1, 1
        return Terms(taps, lengths, tuple(longest))

    def _pack(self, taps: Tensor, before: Tensor) -> PackedTaps:
        if taps.shape[-1] != max(self.longest):
            taps = taps[..., : max(self.longest)]
        spans = torch.stack((self.lengths, before), -1)
        return PackedTaps(taps.detach().contiguous(), spans.contiguous())


def _added(table: Tensor, pixels: tuple[int, ...]) -> Tensor:
    """One axis at a time, since sending `pixels` to a GPU would cost more."""
    return torch.stack([table[..., axis] + count for axis, count in enumerate(pixels)], -1)
