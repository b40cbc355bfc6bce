"""A few samples of a deformable convolution, as tables that torch's operations can index."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convolt.algorithms.deform.operands import Operands
from convolt.problems.window import Window

_FARTHEST = 2.0**40  # an offset that leaves every image


class _Side(NamedTuple):
    """The cells on one side of some positions, along one axis."""

    is_upper: bool
    rows: Tensor  # what they add to a row of the table
    inside: Tensor
    share: Tensor


class Corner(NamedTuple):
    """One corner of the positions of one tap. Tensors are (pixels, offset groups, 1)."""

    rows: Tensor  # of the table
    sides: tuple[_Side, ...]

    def share(self) -> Tensor:
        """Its weight in the interpolation."""
        return _product([side.share for side in self.sides])

    def slope(self, axis: int) -> Tensor:
        """The share's derivative along an axis."""
        others = _product([side.share for i, side in enumerate(self.sides) if i != axis])
        return others if self.sides[axis].is_upper else -others


class Piece:
    """Tensors are float32 or wider, and start with one axis over the pixels of all samples."""

    def __init__(self, window: Window, operands: Operands[Tensor]) -> None:
        input, offset, weight, mask = operands
        self.window, self.dtype = window, torch.promote_types(input.dtype, torch.float32)
        self.batch, channels, *self.size = input.shape
        self.output_size = offset.shape[2:]
        self.groups, taps = channels // weight.shape[1], math.prod(window.kernel)
        self.offset_groups = offset.shape[1] // (taps * window.rank)
        self.offsets = torch.unflatten(self.by_pixel(offset), 1, (-1, taps, window.rank))
        self.masks = None if mask is None else self.by_offset_group(self.by_pixel(mask))
        filters = torch.unflatten(weight.to(self.dtype).flatten(2), 0, (self.groups, -1))
        self.filters = filters.movedim(-1, 0).contiguous()  # (tap, group, out, in)
        # A row for each cell and offset group, then one of zeros for all that lies outside.
        cells = self.by_offset_group(self.by_pixel(input)).flatten(0, 1)
        self.table = torch.nn.functional.pad(cells, (0, 0, 0, 1))
        self.outside = cells.shape[0]

    def by_pixel(self, tensor: Tensor) -> Tensor:
        """(pixels, channels), from torch's axes."""
        return tensor.movedim(1, -1).flatten(0, -2).to(self.dtype)

    def with_torch_axes(self, tensor: Tensor, size: Sequence[int]) -> Tensor:
        return torch.unflatten(tensor.flatten(1), 0, (self.batch, *size)).movedim(-1, 1)

    def by_offset_group(self, tensor: Tensor) -> Tensor:
        """(pixels, offset groups, channels in one)"""
        return torch.unflatten(tensor.flatten(1), 1, (self.offset_groups, -1))

    def by_group(self, tensor: Tensor) -> Tensor:
        """(weight groups, pixels, channels in one)"""
        return torch.unflatten(tensor.flatten(1), 1, (self.groups, -1)).transpose(0, 1)

    def masked(self, tensor: Tensor, tap: int) -> Tensor:
        return tensor if self.masks is None else tensor * self.masks[:, :, tap, None]

    def read(self, rows: Tensor) -> Tensor:
        """(pixels, offset groups, channels in one)"""
        return torch.unflatten(self.table.index_select(0, rows.flatten()), 0, rows.shape[:2])

    def corners(self) -> Iterator[list[Corner]]:
        """Those of each tap in turn."""
        window, device = self.window, self.table.device
        ranges = [torch.arange(count, device=device) for count in (self.batch, *self.output_size)]
        sample, *pixel = torch.cartesian_prod(*ranges)[:, :, None, None].unbind(1)
        first_rows = sample * (math.prod(self.size) * self.offset_groups)
        first_rows = first_rows + torch.arange(self.offset_groups, device=device)[:, None]
        for index, tap in enumerate(itertools.product(*map(range, window.kernel))):
            sides = []
            for axis in range(window.rank):
                reach = tap[axis] * window.dilation[axis] - window.before[axis]
                cell = pixel[axis] * window.stride[axis] + reach
                sides.append(self._sides(axis, cell, self.offsets[:, :, index, axis, None]))
            yield [self._corner(first_rows, chosen) for chosen in itertools.product(*sides)]

    def _sides(self, axis: int, cell: Tensor, shift: Tensor) -> list[_Side]:
        """An offset is split before it is added, so no image is too large for its fraction."""
        shift = shift.clamp(-_FARTHEST, _FARTHEST)
        whole = shift.detach().nan_to_num(-_FARTHEST).floor()
        lower, fraction = cell + whole.long(), shift - whole
        pitch = math.prod(self.size[axis + 1 :]) * self.offset_groups
        return [
            _Side(is_upper, side * pitch, (side >= 0) & (side < self.size[axis]), share)
            for is_upper, side, share in ((False, lower, 1 - fraction), (True, lower + 1, fraction))
        ]

    def _corner(self, first_rows: Tensor, sides: tuple[_Side, ...]) -> Corner:
        inside = functools.reduce(operator.and_, [side.inside for side in sides])
        rows = sum([side.rows for side in sides], first_rows)
        return Corner(rows.where(inside, self.outside), sides)


def _product(factors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.mul, factors)
