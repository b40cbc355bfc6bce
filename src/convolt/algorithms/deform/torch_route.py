"""Deformable convolution from torch's operations, for any device.

It takes one tap of a few samples at a time, so no column buffer exists. Autograd can differentiate
both passes, in either mode and to any order, which the kernels leave to them.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from convolt.algorithms.deform.operands import Gradients, Operands
from convolt.algorithms.deform.pieces import Corner, Piece
from convolt.compat import private
from convolt.problems.window import Window

_PIECE_ELEMENTS = 2**19  # of an activation, unless one sample has more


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
