"""A window without learnt weights, as a linear map from an image; and how its settings are checked.

Nothing here sees a tensor, so eager calls look the outcome up in a cache.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from convolt.core.algorithm import Problem
from convolt.core.geometry import Shape, Slide, Window, check_limits
from convolt.core.layouts import Layout
from convolt.core.views import Operand

WIDEST_VECTOR_STRIDE = 4  # beyond it, the CPU's kernels load pixels one by one
FEWEST_CPU_VISITS = 1 << 15  # below it, a call saves too little to be worth importing Numba
_WIDEST_ROW, _WIDEST_STRIDE = 1 << 30, 1 << 24  # for which a vector's positions fit int32


class Kind(enum.Enum):
    """What a window makes of its pixels. Exported programs store these values."""

    PATCHES = "patches"  # it keeps them all; the adjoint is `fold`
    MEAN_PATCHES = "mean_patches"  # each over the number of windows that hold it
    AVERAGE = "average"
    PICK = "pick"  # it keeps the pixel under the tap that an argmax names
    TENT = "tent"  # it weighs them so that the adjoint is linear upsampling
    CORNER_TENT = "corner_tent"  # the same, with `align_corners`


# In the profiler: of the map, and of its adjoint
_NAMES = {
    Kind.PATCHES: ("unfold", "fold"),
    Kind.MEAN_PATCHES: ("unfold", "fold"),
    Kind.AVERAGE: ("avg_pool", "avg_pool_backward"),
    Kind.PICK: ("max_pool", "max_pool_backward"),
    Kind.TENT: ("upsample_backward", "upsample"),
    Kind.CORNER_TENT: ("upsample_backward", "upsample"),
}


@dataclass(frozen=True, eq=False)
class Sliding:
    """What a map and its adjoint share. It hashes by identity, so its maker caches it."""

    kind: Kind
    window: Window
    image: tuple[int, ...]  # (batch, channels, *size)
    # An average divides by `divisor`, or if that is 0 by the window's pixels within the image and
    # this much of its padding: before and after on the first axis, and so on.
    counted: tuple[int, ...] = ()
    divisor: int = 0

    @property
    def keeps_taps(self) -> bool:
        return self.kind in (Kind.PATCHES, Kind.MEAN_PATCHES)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def visits(self) -> int:
        """Taps times windows."""
        return math.prod(self.image[:2] + self.positions) * self.taps

    @property
    def positions(self) -> tuple[int, ...]:
        return self.window.output_size(self.image[2:])

    @property
    def windows(self) -> tuple[int, ...]:
        """The shape of the map's result."""
        batch, channels = self.image[:2]
        if self.keeps_taps:
            return batch, channels * self.taps, math.prod(self.positions)
        return (batch, channels, *self.positions)

    @property
    def slides(self) -> tuple[Slide, ...]:
        window = self.window
        geometry = (window.kernel, window.stride, window.dilation, window.before, window.mode)
        return tuple(map(Slide, self.image[2:], self.positions, *geometry))

    @property
    def suits_cpu_kernels(self) -> bool:
        """They pad only with zeros, and mask a row's ends in int32."""
        row = self.slides[-1]
        fits = row.before + row.size + row.after <= _WIDEST_ROW and row.stride <= _WIDEST_STRIDE
        return fits and not any(slide.repeats_pixels for slide in self.slides)

    @property
    def argmax_dtype(self) -> torch.dtype:
        """The smallest that numbers a window's taps."""
        if self.taps <= 2**8:
            return torch.uint8
        return torch.int16 if self.taps <= 2**15 else torch.int32


@dataclass(frozen=True)
class SlidingProblem(Problem):
    sliding: Sliding
    is_adjoint: bool
    image: Operand
    windows: Operand
    argmax: Operand | None  # a tap's number for each window, with the last axis fastest

    @property
    def name(self) -> str:
        return _NAMES[self.sliding.kind][self.is_adjoint]

    @property
    def operands(self) -> dict[str, Operand | None]:
        ends = ("windows", "image") if self.is_adjoint else ("image", "windows")
        return {name: getattr(self, name) for name in (*ends, "argmax")}

    @property
    def results(self) -> tuple[str, ...]:
        return ("image",) if self.is_adjoint else ("windows",)


@dataclass(frozen=True)
class WindowRequest:
    """A call's settings, once they are checked against its input's shape."""

    sliding: Sliding
    layout: Layout | None  # of the image; None if it has torch's axes
    shape: Shape  # of the result, in the caller's axes

    @classmethod
    def checked(cls, sliding: Sliding, layout: Layout, shape: Shape, *others: Any) -> Self:
        """`others` are a subclass's fields."""
        check_limits(sliding.window, sliding.image, sliding.windows)
        return cls(sliding, None if layout.is_torch else layout, shape, *others)


def rank_of(*settings: Any) -> int:
    """From the first setting that is given per axis. As in torch, numbers alone mean 2-D."""
    lengths = [len(setting) for setting in settings if isinstance(setting, (tuple, list))]
    return lengths[0] if lengths else 2
