"""Tiles of pixels as boxes: a power of two of cells along the batch and each spatial axis.

A box's shape is a run-time argument, so it can fit each image size without a compile.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.digits import Digit, digit, digits
from convolt.problems.integers import ceil_div, next_power_of_2
from convolt.runtime.arguments import Int


class BoxAxis(NamedTuple):
    box: Digit  # of a box's index
    bits: Int  # log2 of the box's length
    lane_shift: int  # log2 of the lanes that lie between its neighbouring cells


class Boxes(NamedTuple):
    """A cover of some extent by boxes of one shape."""

    shape: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def part(self, parts: int) -> "Boxes":
        """Of the shape that the first `1 / parts` of a box's lanes fill."""
        shape = []
        for length in self.shape:
            shape.append(max(length // parts, 1))
            parts = max(parts // length, 1)
        return self._replace(shape=tuple(shape))

    def axes(self, *, wide: bool = False) -> tuple[BoxAxis, ...]:
        # A video's frames can each outgrow the L2 cache, so neighbours in time run together.
        order = [1, 3, 2, 0] if len(self.shape) == 4 else None
        bits = [length.bit_length() - 1 for length in self.shape]
        return tuple(
            BoxAxis(box, Int(bits[axis], wide=wide), sum(bits[axis + 1 :]))
            for axis, box in enumerate(digits(self.counts, order))
        )


@functools.lru_cache(maxsize=4096)
def cover(
    extent: tuple[int, ...],
    pixels: int,
    run: int = 1,
    costs: tuple[tuple[int, ...], ...] | None = None,
    thin: frozenset[int] = frozenset(),
) -> Boxes:
    """The boxes of `pixels` cells that are fewest, or have the least product of `costs`.

    `costs[axis][bits]` is for a length of `2**bits`. Memory that is contiguous along the last axis
    wants `run` cells or more of it in a box. On the `thin` axes, a box is one cell long.
    """
    total = pixels.bit_length() - 1
    run = 1 if len(extent) - 1 in thin else run
    least = min(run, next_power_of_2(extent[-1]), pixels).bit_length() - 1
    counts = [[ceil_div(size, 1 << bits) for bits in range(total + 1)] for size in extent]
    # Of equal covers the first wins, and that has the longest inner axes.
    inner = itertools.product(range(total, -1, -1), repeat=len(extent) - 1)
    shapes = [(total - sum(bits), *reversed(bits)) for bits in inner if sum(bits) <= total]
    best = min(
        (bits for bits in shapes if bits[-1] >= least and not any(bits[axis] for axis in thin)),
        key=lambda bits: math.prod(of[b] for of, b in zip(costs or counts, bits, strict=True)),
    )
    return Boxes(tuple(1 << bits for bits in best), tuple(map(operator.getitem, counts, best)))


def rows(extent: tuple[int, ...], pixels: int) -> Boxes:
    """Boxes that lie along the last axis alone."""
    shape = (1,) * (len(extent) - 1) + (pixels,)
    return Boxes(shape, (*extent[:-1], ceil_div(extent[-1], pixels)))


@triton.jit
def box_origin(box: tl.tensor, axes: "tuple[BoxAxis, ...]") -> tl.tuple:
    origin = ()
    for i in tl.static_range(len(axes)):
        origin += (digit(box, axes[i].box) << axes[i].bits,)
    return origin


@triton.jit
def lane_cells(origin: tl.tuple, lane: tl.tensor, axes: "tuple[BoxAxis, ...]") -> tl.tuple:
    """The cell that each lane of a box stands for, by axis."""
    cells = ()
    for i in tl.static_range(len(axes)):
        cells += (origin[i] + ((lane >> axes[i].lane_shift) & ((1 << axes[i].bits) - 1)),)
    return cells
