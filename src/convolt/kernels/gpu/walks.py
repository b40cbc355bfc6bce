"""Which cells a tile's taps read. One formula serves a convolution and its input gradient.

Pixel `q` of phase `p` reads, at tap `t`, the cell

    (q + base) * stride + (p + lead + t * dilation) / phases

on each axis, and skips the taps at which that division leaves a remainder. A forward pass has one
phase. An input gradient has stride 1 and a phase for each remainder of its result's cells modulo
the layer's stride, so it never multiplies by the zeros that a stride would insert.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.problems.slide import Slide
from convolt.runtime.arguments import Const, Scalar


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
        """From input cells to the output cells that read them, with the taps reversed."""
        pixels = triton.cdiv(slide.size, slide.stride)
        offset = slide.before - slide.span + 1
        return cls(pixels, slide.taps, slide.dilation, 1, slide.stride, offset)

    @property
    def is_still(self) -> bool:
        return self.taps == self.stride == self.phases == 1 and self.offset == 0

    @property
    def last_shift(self) -> int:
        return self.offset + (self.taps - 1) * self.dilation

    @property
    def is_even(self) -> bool:
        """Whether every phase has the same number of taps."""
        return math.gcd(self.phases, self.dilation) == 1 and self.taps % self.phases == 0

    def stays_inside(self, size: int) -> bool:
        return self.offset >= 0 and (self.pixels - 1) * self.stride + self.last_shift < size

    def axis(self) -> "WalkAxis":
        common = math.gcd(self.phases, self.dilation)
        step = self.phases // common
        base, lead = divmod(self.offset, self.stride * self.phases)
        return WalkAxis(
            taps=Const(self.taps),
            dilation=Const(self.dilation),
            stride=Const(self.stride),
            phases=Const(self.phases),
            tap_step=Const(step),
            solver=Const(-pow(self.dilation // common, -1, step) % step),
            is_even=Const(self.is_even),
            base=Const(0) if self.is_still else base,
            lead=Const(0) if self.stride == self.phases == 1 else lead,
        )


class WalkAxis(NamedTuple):
    taps: Const
    dilation: Const
    stride: Const
    phases: Const
    tap_step: Const  # from one of a phase's taps to the next
    solver: Const  # the modular inverse that yields a phase's first tap
    is_even: Const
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
def count_taps(phase: tl.tuple, walk: "tuple[WalkAxis, ...]") -> tl.tensor:
    total = 1
    for i in tl.static_range(len(walk)):
        total *= _phase_taps(phase[i], walk[i])[1]
    return total


@triton.jit
def nth_tap(
    index: tl.tensor, phase: tl.tuple, walk: "tuple[WalkAxis, ...]"
) -> tuple[tl.tensor, tuple, tl.tensor]:
    """Find one of a phase's taps, or a vector of them.

    Returns its index among all the kernel's taps, its shift in cells from `(q + base) * stride` on
    each axis, and `index // count_taps`.
    """
    flat = 0
    place = 1
    shifts = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        first, count = _phase_taps(phase[i], walk[i])
        count = tl.maximum(count, 1)  # a pipelined loop works out steps that it never takes
        tap = first + index % count * walk[i].tap_step
        index //= count
        shift = (phase[i] + walk[i].lead + tap * walk[i].dilation) // walk[i].phases
        shifts = (shift,) + shifts
        flat += tap * place
        place *= walk[i].taps
    return flat, shifts, index
