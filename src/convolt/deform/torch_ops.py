"""Deformable convolution from torch's operators, for any device.

It takes one tap of a few images at a time, so no column buffer exists. Unlike the kernels, both
passes can be differentiated, in either mode and to any order.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import Window

# The input, offset, weight and mask; then the bias or None, or the output's gradient.
Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None, Any]
Gradients = Sequence[Tensor | None]  # of the first four; None for those that are not wanted

_FARTHEST = 2.0**40  # an offset that leaves every image
_PIECE_ELEMENTS = 2**19  # of an activation, unless one image has more


class _Side(NamedTuple):
    """The input pixels on one side of some positions, along one axis."""

    is_upper: bool
    rows: Tensor  # what they add to a row of the table
    inside: Tensor
    share: Tensor


class _Corner(NamedTuple):
    """One corner of the positions of one tap. Tensors are (pixels, offset groups, 1)."""

    rows: Tensor  # of the table
    sides: tuple[_Side, ...]

    def share(self) -> Tensor:
        """Its weight in the interpolation."""
        return functools.reduce(torch.mul, [side.share for side in self.sides])

    def slope(self, axis: int) -> Tensor:
        """The share's derivative along an axis."""
        shares = [side.share for i, side in enumerate(self.sides) if i != axis]
        others = functools.reduce(torch.mul, shares)
        return others if self.sides[axis].is_upper else -others


class _Piece:
    """Some images of a batch. Tensors are float32 or wider, and start with an axis of pixels."""

    def __init__(
        self, window: Window, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None
    ) -> None:
        self.window, self.dtype = window, weight.dtype
        self.batch, channels, *self.size = input.shape
        self.output_size = offset.shape[2:]
        self.groups, taps = channels // weight.shape[1], math.prod(window.kernel)
        self.offset_groups = offset.shape[1] // (taps * window.rank)
        self.offsets = torch.unflatten(self.by_pixel(offset), 1, (-1, taps, window.rank))
        self.masks = None if mask is None else self.by_offset_group(self.by_pixel(mask))
        weights = torch.unflatten(weight.flatten(2), 0, (self.groups, -1))
        self.weights = weights.movedim(-1, 0).contiguous()  # (tap, group, out, in)
        # A row for each input pixel and offset group, then one of zeros for all that lies outside.
        rows = self.by_offset_group(self.by_pixel(input)).flatten(0, 1)
        self.table = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        self.outside = rows.shape[0]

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

    def corners(self) -> Iterator[list[_Corner]]:
        """Those of each tap in turn."""
        window, device = self.window, self.table.device
        ranges = [torch.arange(count, device=device) for count in (self.batch, *self.output_size)]
        image, *pixel = torch.cartesian_prod(*ranges)[:, :, None, None].unbind(1)
        first_rows = image * (math.prod(self.size) * self.offset_groups)
        first_rows = first_rows + torch.arange(self.offset_groups, device=device)[:, None]
        for index, tap in enumerate(itertools.product(*map(range, window.kernel))):
            sides = []
            for axis in range(window.rank):
                reach = tap[axis] * window.dilation[axis] - window.before[axis]
                origin = pixel[axis] * window.stride[axis] + reach
                sides.append(self._sides(axis, origin, self.offsets[:, :, index, axis, None]))
            yield [self._corner(first_rows, chosen) for chosen in itertools.product(*sides)]

    def _sides(self, axis: int, origin: Tensor, shift: Tensor) -> list[_Side]:
        """An offset is split before it is added, so no image is too large for its fraction."""
        shift = shift.clamp(-_FARTHEST, _FARTHEST)
        whole = shift.detach().nan_to_num(-_FARTHEST).floor()
        lower, fraction = origin + whole.long(), shift - whole
        pitch = math.prod(self.size[axis + 1 :]) * self.offset_groups
        return [
            _Side(is_upper, side * pitch, (side >= 0) & (side < self.size[axis]), share)
            for is_upper, side, share in ((False, lower, 1 - fraction), (True, lower + 1, fraction))
        ]

    def _corner(self, first_rows: Tensor, sides: tuple[_Side, ...]) -> _Corner:
        inside = functools.reduce(operator.and_, [side.inside for side in sides])
        rows = sum([side.rows for side in sides], first_rows)
        return _Corner(rows.where(inside, self.outside), sides)


def forward(window: Window, tensors: Tensors, *, differentiable: bool = False) -> Tensor:
    """The output, with any strides."""
    results, bias = [], None if tensors[4] is None else _widened(tensors[4])
    with private.without_autocast():
        for _, piece in _pieces(window, tensors):
            total = _sum(
                piece.by_group(_samples(piece, tap, corners, differentiable))
                @ piece.weights[tap].mT
                for tap, corners in enumerate(piece.corners())
            )
            total = total.transpose(0, 1).flatten(1)
            total = total if bias is None else total + bias
            results.append(piece.with_torch_axes(total, piece.output_size).to(tensors[0].dtype))
        return _joined(results)


def backward(
    window: Window, tensors: Tensors, wanted: Sequence[bool], *, differentiable: bool = False
) -> Gradients:
    """The gradients, with any strides."""
    input, offset, weight, mask, grad_output = tensors
    inputs, offsets, masks, weight_grad = [], [], [], None
    # Guarding takes further passes, which only a look at the values can spare.
    guards = differentiable or not grad_output.is_cpu or not _are_finite(*tensors)
    with private.without_autocast():
        for images, piece in _pieces(window, tensors):
            gradient = piece.by_group(piece.by_pixel(grad_output[images]))
            grads = _piece_backward(piece, gradient, wanted, differentiable, guards)
            input_grad, offset_grad, weight_term, mask_grad = grads
            if input_grad is not None:
                inputs.append(input_grad.to(input.dtype))
            if offset_grad is not None:
                offsets.append(offset_grad.to(offset.dtype))
            if mask_grad is not None and mask is not None:
                masks.append(mask_grad.to(mask.dtype))
            if weight_term is not None:
                weight_grad = _add(weight_grad, weight_term)
        return (
            _joined(inputs) if inputs else None,
            _joined(offsets) if offsets else None,
            None if weight_grad is None else weight_grad.to(weight.dtype),
            _joined(masks) if masks else None,
        )


def _pieces(window: Window, tensors: Tensors) -> Iterator[tuple[slice, _Piece]]:
    """An empty batch is one piece, which gives the results their shapes."""
    input, offset, weight, mask = tensors[0], tensors[1], _widened(tensors[2]), tensors[3]
    channels = max(input.shape[1], offset.shape[1], weight.shape[0])
    pixels = max(math.prod(input.shape[2:]), math.prod(offset.shape[2:]))
    count = max(_PIECE_ELEMENTS // (channels * pixels), 1)
    for first in range(0, max(input.shape[0], 1), count):
        images = slice(first, first + count)
        own_mask = None if mask is None else mask[images]
        yield images, _Piece(window, input[images], offset[images], weight, own_mask)


def _are_finite(*tensors: Tensor | None) -> bool:
    return all(math.isfinite(each.detach().sum()) for each in tensors if each is not None)


def _piece_backward(
    piece: _Piece, gradient: Tensor, wanted: Sequence[bool], differentiable: bool, guards: bool
) -> Gradients:
    """If it `guards`, no NaN or Inf passes a corner that lies outside or has no share."""

    def counted(values: Tensor, corner: _Corner, factor: Tensor) -> Tensor:
        if not guards:
            return values
        return _counted(values, (factor != 0) & (corner.rows != piece.outside))

    def weighted(dots: list[tuple[_Corner, Tensor]], axis: int | None) -> Iterator[Tensor]:
        for corner, dot in dots:
            factor = corner.share() if axis is None else corner.slope(axis)
            yield counted(dot, corner, factor) * factor

    wants_input, wants_offset, wants_weight, wants_mask = wanted
    table, offsets, weights, masks = None, [], [], []
    for tap, corners in enumerate(piece.corners()):
        if wants_weight:
            samples = _samples(piece, tap, corners, differentiable)
            weights.append(gradient.mT @ piece.by_group(samples))
        if not (wants_input or wants_offset or wants_mask):
            continue
        sample_grads = piece.by_offset_group((gradient @ piece.weights[tap]).transpose(0, 1))
        if wants_input:
            for corner in corners:
                share = corner.share()
                terms = counted(sample_grads * piece.masked(share, tap), corner, share)
                if table is None:
                    table = terms.new_zeros(piece.table.shape)
                table.index_add_(0, corner.rows.flatten(), terms.flatten(0, 1))
        if wants_offset or wants_mask:
            dots = [(c, (sample_grads * piece.read(c.rows)).sum(2, True)) for c in corners]
            if wants_mask:
                masks.append(_sum(weighted(dots, None)))
            for axis in range(piece.window.rank) if wants_offset else ():
                offsets.append(piece.masked(_sum(weighted(dots, axis)), tap))

    input = offset = weight = mask = None
    if table is not None:
        by_pixel = torch.unflatten(table[:-1], 0, (-1, piece.offset_groups))
        input = piece.with_torch_axes(by_pixel, piece.size)
    if offsets:
        offset = piece.with_torch_axes(torch.cat(offsets, 2), piece.output_size)
    if weights:
        weight = torch.unflatten(torch.stack(weights, -1).flatten(0, 1), -1, piece.window.kernel)
    if masks:
        mask = piece.with_torch_axes(torch.cat(masks, 2), piece.output_size)
    return input, offset, weight, mask


def _samples(piece: _Piece, tap: int, corners: list[_Corner], differentiable: bool) -> Tensor:
    """A corner with no share gives no NaN. It is read at all only for the sake of the slope."""

    def term(corner: _Corner) -> Tensor:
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
    return tensor.to(sum_dtype(tensor.dtype))


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Takes over the first term's memory."""
    return term if total is None else total.add_(term)


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(_add, terms)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
