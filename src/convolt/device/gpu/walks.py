"""Tiles of a result's pixels, called boxes, and the source's pixels that their taps read.

A box's shape is a run-time argument, so it can fit each image size without a compile. A `Walk`
describes one axis: position `q` of phase `p` reads, at tap `t`, the source's pixel

    (q + base) * stride + (p + lead + t * dilation) / phases

and skips the taps at which that division leaves a remainder. A forward pass has one phase. An input
gradient has stride 1 and a phase for each remainder of its result's pixels modulo the layer's
stride, so it never multiplies by the zeros that a stride would insert.
"""

import functools
import itertools
import math
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import Slide, ceil_div, next_power_of_2
from convolt.device.gpu.indexing import Digit, digit, digits
from convolt.runtime.arguments import Const, Int, Scalar


class BoxAxis(NamedTuple):
    box: Digit  # of a box's index
    bits: Int  # log2 of the box's length
    lane_shift: int  # log2 of the lanes that lie between its neighbouring pixels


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
    """The boxes of so many `pixels` that are fewest, or have the least product of `costs`.

    `costs[axis][bits]` is for a length of `2**bits`. Memory that is contiguous along the last axis
    wants `run` pixels or more of it in a box. On the `thin` axes, a box is one pixel long.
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
def box_pixels(origin: tl.tuple, lane: tl.tensor, axes: "tuple[BoxAxis, ...]") -> tl.tuple:
    """The pixel, by axis, that stands at each `lane` of a box's tile."""
    pixels = ()
    for i in tl.static_range(len(axes)):
        pixels += (origin[i] + ((lane >> axes[i].lane_shift) & ((1 << axes[i].bits) - 1)),)
    return pixels


@dataclass(frozen=True)
class Walk:
    """One axis of the formula above, on the host."""

    pixels: int  # values of q
    taps: int = 1
    dilation: int = 1
    stride: int = 1
    phases: int = 1
    offset: int = 0  # base * stride * phases + lead

    @classmethod
    def forward(cls, slide: Slide) -> "Walk":
        return cls(slide.output_size, slide.taps, slide.dilation, slide.stride, 1, -slide.before)

    @classmethod
    def backward(cls, slide: Slide) -> "Walk":
        """From input pixels to the output pixels that read them, with the taps reversed."""
        pixels = ceil_div(slide.size, slide.stride)
        offset = slide.before - slide.span + 1
        return cls(pixels, slide.taps, slide.dilation, 1, slide.stride, offset)

    @property
    def is_still(self) -> bool:
        return self.taps == self.stride == self.phases == 1 and self.offset == 0

    @property
    def last_shift(self) -> int:
        return self.offset + (self.taps - 1) * self.dilation

    @property
    def tap_step(self) -> int:
        """From one of a phase's taps to the next."""
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def fills_phases(self) -> bool:
        """Whether every phase has a tap."""
        return math.gcd(self.phases, self.dilation) == 1 and self.taps >= self.phases

    @property
    def is_even(self) -> bool:
        """Whether every phase has the same number of taps."""
        return self.fills_phases and self.taps % self.phases == 0

    def pixels_read(self, pixel: int) -> range:
        """By each tap of a walk with one phase."""
        first = pixel * self.stride + self.offset
        return range(first, first + self.taps * self.dilation, self.dilation)

    def in_blocks(self, width: int, size: int) -> "Walk":
        """From blocks of `width` of the result's `size` pixels to the pixels that a block reads."""
        return self if width == 1 else self.spanned(width, size)

    def spanned(self, width: int, size: int) -> "Walk":
        """The same, with a tap for every pixel from the first that a block reads to the last."""
        first = ceil_div(self.offset, self.phases)
        last = ((width - 1) * self.stride + self.last_shift) // self.phases
        step = width * self.stride // self.phases
        return Walk(ceil_div(size, width), max(last - first + 1, 1), stride=step, offset=first)

    def trimmed(self, size: int) -> "Walk":
        """A `spanned` walk; if it has one block, without the taps outside `size` pixels."""
        if self.pixels > 1:
            return self
        first = max(self.offset, 0)
        return replace(self, offset=first, taps=max(min(self.last_shift + 1, size) - first, 1))

    def stays_inside(self, size: int) -> bool:
        """Whether the walk starts within the first stride of `size` pixels, and never leaves."""
        end = (self.pixels - 1) * self.stride + self.last_shift
        return 0 <= self.offset < self.stride and end < size

    def steps(self, length: int, size: int | None) -> int:
        """Over all phases, the pairs of a box and a tap, less those that miss a given `size`."""
        boxes, total = ceil_div(self.pixels, length), 0
        if size is None:
            return boxes * self.taps
        for tap in range(self.taps):
            shift = ceil_div(self.offset + tap * self.dilation, self.phases)
            start = ceil_div(-shift - (length - 1) * self.stride, length * self.stride)
            stop = ceil_div(size - shift, length * self.stride)
            total += max(min(stop, boxes) - max(start, 0), 0)
        return total

    def axis(self, trim_to: int | None = None) -> "WalkAxis":
        """With the source's size as `trim_to`, a box skips the taps that read only padding."""
        step = self.tap_step
        common = self.phases // step
        base, lead = divmod(self.offset, self.stride * self.phases)
        return WalkAxis(
            taps=Const(self.taps),
            dilation=Const(self.dilation),
            stride=Const(self.stride),
            phases=Const(self.phases),
            tap_step=Const(step),
            solver=Const(-pow(self.dilation // common, -1, step) % step),
            is_even=Const(self.is_even),
            trims=Const(trim_to is not None),
            size=Const(0) if trim_to is None else trim_to,
            base=Const(0) if self.is_still else base,
            lead=Const(0) if self.stride == self.phases == 1 else lead,
        )


class WalkAxis(NamedTuple):
    taps: Const
    dilation: Const
    stride: Const
    phases: Const
    tap_step: Const
    solver: Const  # the modular inverse that yields a phase's first tap
    is_even: Const
    trims: Const
    size: Scalar
    base: Scalar
    lead: Scalar


@triton.jit
def _phase_taps(phase: tl.tensor, axis: WalkAxis) -> tuple[tl.tensor, tl.tensor]:
    """A phase's first tap and its number of taps."""
    common: tl.constexpr = axis.phases // axis.tap_step
    first = (phase + axis.lead) // common * axis.solver % axis.tap_step
    if axis.is_even:
        count = axis.taps // axis.phases
    else:
        count = (axis.taps - first + axis.tap_step - 1) // axis.tap_step
        count = tl.where((phase + axis.lead) % common == 0, count, 0)
    return first, count


@triton.jit
def split_phase(index: tl.tensor, walk: "tuple[WalkAxis, ...]") -> tl.tuple:
    """The phase on each axis; the last axis changes fastest."""
    phase = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        phase = (index % walk[i].phases,) + phase
        index //= walk[i].phases
    return phase


@triton.jit
def _trimmed(
    first: tl.tensor,
    count: tl.tensor,
    phase: tl.tensor,
    origin: tl.tensor,
    axis: WalkAxis,
    box: BoxAxis,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of a phase's taps at which some pixel of a box reads more than padding.

    If there are none, one stays, since a pipeline through several tiles needs a step in each.
    """
    apart: tl.constexpr = axis.tap_step * axis.dilation // axis.phases  # pixels between two taps
    shift = (phase + axis.lead + first * axis.dilation) // axis.phases
    lowest = (origin + axis.base) * axis.stride + shift
    highest = lowest + ((1 << box.bits) - 1) * axis.stride
    start = tl.minimum(tl.cdiv(tl.maximum(-highest, 0), apart), count - 1)
    stop = tl.minimum(tl.cdiv(tl.maximum(axis.size - lowest, 0), apart), count)
    return first + start * axis.tap_step, tl.minimum(tl.maximum(stop - start, 1), count)


@triton.jit
def tap_ranges(
    phase: tl.tuple, origin: tl.tuple, walk: "tuple[WalkAxis, ...]", boxes: "tuple[BoxAxis, ...]"
) -> tuple[tl.tuple, tl.tensor, tl.tuple]:
    """A tile's (first tap, count) on each axis, their total, and counters for `next_tap`."""
    ranges = ()
    counters = ()
    total = 1
    for i in tl.static_range(len(walk)):
        first, count = _phase_taps(phase[i], walk[i])
        if walk[i].trims:
            first, count = _trimmed(first, count, phase[i], origin[i], walk[i], boxes[i])
        ranges += ((first, count),)
        counters += (tl.zeros((), tl.int32),)
        total *= count
    return ranges, total, counters


@triton.jit
def locate_tap(
    counters: tl.tuple, ranges: tl.tuple, phase: tl.tuple, walk: "tuple[WalkAxis, ...]"
) -> tuple[tl.tensor, tl.tuple]:
    """A tap's index among all the kernel's taps, and its shifts from `(q + base) * stride`."""
    flat = 0
    shifts = ()
    for i in tl.static_range(len(walk)):
        tap = ranges[i][0] + counters[i] * walk[i].tap_step
        flat = flat * walk[i].taps + tap
        shifts += ((phase[i] + walk[i].lead + tap * walk[i].dilation) // walk[i].phases,)
    return flat, shifts


@triton.jit
def next_tap(
    counters: tl.tuple, ranges: tl.tuple, walk: "tuple[WalkAxis, ...]"
) -> tuple[tl.tuple, tl.tensor]:
    """The counters of the next tap, with no division, and 1 where they have started again."""
    carry = tl.full((), 1, tl.int32)
    advanced = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        counter = counters[i]
        if walk[i].taps > walk[i].tap_step:
            counter += carry
            carry = (counter >= ranges[i][1]).to(tl.int32)
            counter = tl.where(carry == 1, 0, counter)
        advanced = (counter,) + advanced
    return advanced, carry


@triton.jit
def nth_tap(
    index: tl.tensor, ranges: tl.tuple, phase: tl.tuple, walk: "tuple[WalkAxis, ...]"
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """`locate_tap` for the tap, or vector of taps, at `index`; and how often that wraps."""
    counters = ()
    rest = tl.cast(index, tl.uint32)
    for i in tl.static_range(len(walk) - 1, -1, -1):
        # A pipelined loop works out steps that it never takes.
        count = tl.maximum(ranges[i][1], 1).to(tl.uint32)
        counters = ((rest % count).to(tl.int32),) + counters
        rest //= count
    flat, shifts = locate_tap(counters, ranges, phase, walk)
    return flat, shifts, rest.to(tl.int32)


@triton.jit
def every_tap(
    index: tl.tensor, walk: "tuple[WalkAxis, ...]"
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """`nth_tap` on a walk with one phase, none of whose taps are skipped."""
    ranges = ()
    phase = ()
    for i in tl.static_range(len(walk)):
        zero = tl.zeros((), tl.int32)
        ranges += ((zero, zero + walk[i].taps),)
        phase += (zero,)
    flat, shifts, wraps = nth_tap(index, ranges, phase, walk)
    return flat, shifts, wraps
