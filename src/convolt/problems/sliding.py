"""Operators without weights: patches and pooling."""

import enum
import math
from dataclasses import dataclass

import torch

from convolt.problems.device import Device
from convolt.problems.operand import Operand
from convolt.problems.slide import Slide
from convolt.problems.window import Window

# The real dtypes that can be summed and compared.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)


class Kind(enum.Enum):
    """What a window makes of its cells. Each is a linear map from an image, and has an adjoint."""

    PATCHES = "patches"  # it keeps them all; the adjoint is `fold`
    MEAN_PATCHES = "mean_patches"  # each over the number of windows that hold it
    AVERAGE = "average"
    PICK = "pick"  # it keeps the cell under its winning tap; max pooling finds those taps


@dataclass(frozen=True, eq=False)
class Sliding:
    """What such a map and its adjoint share. It hashes by identity, so its maker caches it."""

    kind: Kind
    window: Window
    image: tuple[int, ...]  # (batch, channels, *size)
    # An average divides by `divisor`, or if that is 0 by the window's cells within the image and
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
    def winner_dtype(self) -> torch.dtype:
        """The smallest that numbers a window's taps."""
        if self.taps <= 2**8:
            return torch.uint8
        return torch.int16 if self.taps <= 2**15 else torch.int32


class Direction(enum.Enum):
    FORWARD = "forward"
    ADJOINT = "adjoint"
    SEARCH = "search"  # forward, while writing the winners instead of reading them


@dataclass(frozen=True)
class SlidingProblem:
    """Everything that decides how a map runs. Neither `image` nor `windows` is empty."""

    sliding: Sliding
    direction: Direction
    image: Operand
    windows: Operand
    winners: Operand | None  # a tap's number for each window, with the last axis fastest
    has_indices: bool  # whether a search also writes the winning cells, strided as `windows`
    dtype: torch.dtype
    device: Device
