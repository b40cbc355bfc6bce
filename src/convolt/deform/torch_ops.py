"""Deformable convolution from torch's operations, for any device.

It takes one tap of a few samples at a time, so no column buffer exists. Autograd can differentiate
both passes, in either mode and to any order, which the kernels leave to them.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.core.geometry import Window
from convolt.deform.problem import Gradients, Operands

_FARTHEST = 2.0**40  # an offset that leaves every image


_PIECE_ELEMENTS = 2**19  # of an activation, unless one sample has more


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


def forward(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, *, differentiable: bool = False
) -> Tensor:
    """The result, with any strides."""
    results, bias = [], None if bias is None else _widened(bias)
    with private.without_autocast():
        for _, piece in _pieces(window, operands):
            total = _sum(
                piece.by_group(_samples(piece, tap, corners, differentiable))
                @ piece.filters[tap].mT
                for tap, corners in enumerate(piece.corners())
            )
            total = total.transpose(0, 1).flatten(1)
            total = total if bias is None else total + bias
            results.append(piece.with_torch_axes(total, piece.output_size).to(operands.input.dtype))
        return _joined(results)


def backward(
    window: Window,
    operands: Operands[Tensor],
    grad_output: Tensor,
    wanted: Sequence[bool],
    *,
    differentiable: bool = False,
) -> Gradients[Tensor]:
    """The gradients of the `wanted` operands, with any strides."""
    inputs, offsets, masks, weight = [], [], [], None
    # Guarding takes further passes, which only a look at the values can spare.
    guards = differentiable or not grad_output.is_cpu or not _are_finite(grad_output, *operands)
    with private.without_autocast():
        for samples, piece in _pieces(window, operands):
            gradient = piece.by_group(piece.by_pixel(grad_output[samples]))
            grads = _piece_backward(piece, gradient, wanted, differentiable, guards)
            if grads.input is not None:
                inputs.append(grads.input.to(operands.input.dtype))
            if grads.offset is not None:
                offsets.append(grads.offset.to(operands.offset.dtype))
            if grads.mask is not None and operands.mask is not None:
                masks.append(grads.mask.to(operands.mask.dtype))
            if grads.weight is not None:
                weight = _add(weight, grads.weight)
        return Gradients(
            _joined(inputs) if inputs else None,
            _joined(offsets) if offsets else None,
            None if weight is None else weight.to(operands.weight.dtype),
            _joined(masks) if masks else None,
        )


def _are_finite(*tensors: Tensor | None) -> bool:
    return all(math.isfinite(each.detach().sum()) for each in tensors if each is not None)


def _piece_backward(
    piece: Piece, gradient: Tensor, wanted: Sequence[bool], differentiable: bool, guards: bool
) -> Gradients[Tensor]:
    """If it `guards`, no NaN or Inf passes a corner that lies outside or has no share."""

    def counted(values: Tensor, corner: Corner, factor: Tensor) -> Tensor:
        if not guards:
            return values
        return _counted(values, (factor != 0) & (corner.rows != piece.outside))

    def weighted(products: list[tuple[Corner, Tensor]], axis: int | None) -> Iterator[Tensor]:
        for corner, product in products:
            factor = corner.share() if axis is None else corner.slope(axis)
            yield counted(product, corner, factor) * factor

    wants_input, wants_offset, wants_weight, wants_mask = wanted
    table, offsets, weights, masks = None, [], [], []
    for tap, corners in enumerate(piece.corners()):
        if wants_weight:
            samples = _samples(piece, tap, corners, differentiable)
            weights.append(gradient.mT @ piece.by_group(samples))
        if not (wants_input or wants_offset or wants_mask):
            continue
        sample_grads = piece.by_offset_group((gradient @ piece.filters[tap]).transpose(0, 1))
        if wants_input:
            for corner in corners:
                share = corner.share()
                terms = counted(sample_grads * piece.masked(share, tap), corner, share)
                if table is None:
                    table = terms.new_zeros(piece.table.shape)
                table.index_add_(0, corner.rows.flatten(), terms.flatten(0, 1))
        if wants_offset or wants_mask:
            products = [(c, (sample_grads * piece.read(c.rows)).sum(2, True)) for c in corners]
            if wants_mask:
                masks.append(_sum(weighted(products, None)))
            for axis in range(piece.window.rank) if wants_offset else ():
                offsets.append(piece.masked(_sum(weighted(products, axis)), tap))

    input = offset = weight = mask = None
    if table is not None:
        input = piece.with_torch_axes(
            torch.unflatten(table[:-1], 0, (-1, piece.offset_groups)), piece.size
        )
    if offsets:
        offset = piece.with_torch_axes(torch.cat(offsets, 2), piece.output_size)
    if weights:
        weight = torch.unflatten(torch.stack(weights, -1).flatten(0, 1), -1, piece.window.kernel)
    if masks:
        mask = piece.with_torch_axes(torch.cat(masks, 2), piece.output_size)
    return Gradients(input, offset, weight, mask)


def _samples(piece: Piece, tap: int, corners: list[Corner], differentiable: bool) -> Tensor:
    """A corner with no share gives no NaN. It is read at all only for the sake of the slope."""

    def term(corner: Corner) -> Tensor:
        share = corner.share()
        if differentiable:
            values = _counted(piece.read(corner.rows), share != 0)
        else:
            values = piece.read(corner.rows.where(share != 0, piece.outside))
        return values * piece.masked(share, tap)

    return _sum(map(term, corners))


def _counted(values: Tensor, counts: Tensor) -> Tensor:
    """Without the non-finite ones that do not count. Finite ones stay, for derivatives."""
    return values.where(counts | values.isfinite(), 0)


def _widened(tensor: Tensor) -> Tensor:
    """Once for all pieces, or autograd would add their gradients in 16 bits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _pieces(window: Window, operands: Operands[Tensor]) -> Iterator[tuple[slice, Piece]]:
    """An empty batch is one piece, which gives the results their shapes."""
    input, offset, weight, mask = operands._replace(weight=_widened(operands.weight))
    channels = max(input.shape[1], offset.shape[1], weight.shape[0])
    cells = max(math.prod(input.shape[2:]), math.prod(offset.shape[2:]))
    count = max(_PIECE_ELEMENTS // (channels * cells), 1)
    for first in range(0, max(input.shape[0], 1), count):
        samples = slice(first, first + count)
        some = Operands(
            input[samples], offset[samples], weight, None if mask is None else mask[samples]
        )
        yield samples, Piece(window, some)


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Takes over the first term's memory."""
    return term if total is None else total.add_(term)


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(_add, terms)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
