"""What has to be written out of an upsampled layer's input, by torch's operators.

Torch's own padding and indexing would sum their gradients with atomics.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from convolt.core.geometry import Shape
from convolt.core.views import lies_last


class Border(NamedTuple):
    """Padding that repeats an axis at most once."""

    axis: int
    before: int
    after: int
    mode: str


@dataclass(frozen=True)
class Enlarging:
    """Borders around the small input if the weight is folded, and otherwise the upsampling."""

    borders: tuple[Border, ...] = ()
    factors: Shape = ()

    def apply(self, input: Tensor) -> Tensor:
        """The result keeps the input's memory order."""
        shift = 1 if lies_last(input) else 0
        pixels = input.movedim(1, -1) if shift else input
        for axis, before, after, mode in self.borders:
            pixels = _padded(pixels, axis - shift, before, after, mode)
        if self.factors:
            pixels = _repeated(pixels, 2 - shift, self.factors)
        return pixels.movedim(-1, 1) if shift else pixels


def _padded(pixels: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    length = pixels.shape[axis]

    def side(width: int, at_end: bool) -> Tensor:
        shape = (*pixels.shape[:axis], width, *pixels.shape[axis + 1 :])
        if mode == "zeros":
            return pixels.new_zeros(shape)
        if mode == "replicate":
            return pixels.narrow(axis, length - 1 if at_end else 0, 1).expand(shape)
        if mode == "circular":
            return pixels.narrow(axis, 0 if at_end else length - width, width)
        skipped = 1 if mode == "reflect" else 0
        return pixels.narrow(axis, length - width - skipped if at_end else skipped, width).flip(
            axis
        )

    head = [side(before, False)] if before else []
    tail = [side(after, True)] if after else []
    return torch.cat([*head, pixels, *tail], axis)


def _repeated(pixels: Tensor, first_axis: int, factors: Shape) -> Tensor:
    shape, copies = list(pixels.shape), list(pixels.shape)
    for index in reversed(range(len(factors))):
        axis = first_axis + index
        pixels = pixels.unsqueeze(axis + 1)
        copies.insert(axis + 1, factors[index])
        shape[axis] = shape[axis] * factors[index]
    return pixels.expand(copies).reshape(shape)
