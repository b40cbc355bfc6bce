"""The three passes of a convolution, one tap at a time.

Tensors have torch's axes, any strides and any device. Results are contiguous and float64
(complex128 for complex operands). Nothing here calls torch's convolution or padding.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from convolt.problems.window import Window


def forward(input: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """output[n, o, cell] = sum over i and taps of weight[o, i, tap] * input[n, i, cell's tap]."""
    size = tuple(input.shape[2:])
    cells = with_zero_cell(_split_channels(input, groups))
    filters = _split_filters(weight, groups)
    shape = (input.shape[0], weight.shape[0], *window.output_size(size))
    output = _split_channels(cells.new_zeros(shape), groups)
    for tap, sources in tap_cells(window, size, input.device):
        output += torch.einsum("goi,ngip->ngop", filters[..., tap], cells[..., sources])
    return output.reshape(shape)


def input_grad(
    output: Tensor, weight: Tensor, window: Window, groups: int, input_shape: Sequence[int]
) -> Tensor:
    """The adjoint of `forward` in its input, which is also transposed convolution."""
    values = _split_channels(output, groups)
    filters = _split_filters(weight, groups)
    cells = with_zero_cell(_split_channels(values.new_zeros(tuple(input_shape)), groups))
    for tap, sources in tap_cells(window, tuple(input_shape[2:]), output.device):
        cells.index_add_(3, sources, torch.einsum("goi,ngop->ngip", filters[..., tap], values))
    return cells[..., :-1].reshape(tuple(input_shape)).contiguous()


def weight_grad(
    input: Tensor, output: Tensor, window: Window, groups: int, weight_shape: Sequence[int]
) -> Tensor:
    """The adjoint of `forward` in its weight."""
    cells = with_zero_cell(_split_channels(input, groups))
    values = _split_channels(output, groups)
    filters = _split_filters(values.new_zeros(tuple(weight_shape)), groups)
    for tap, sources in tap_cells(window, tuple(input.shape[2:]), input.device):
        # One product per sample: a single one would have a tiny result and so leave a GPU idle.
        filters[..., tap] = torch.einsum("ngop,ngip->ngoi", values, cells[..., sources]).sum(0)
    return filters.reshape(tuple(weight_shape))


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)).contiguous()


def _split_channels(tensor: Tensor, groups: int) -> Tensor:
    """(batch, groups, channels in a group, cells)"""
    return torch.unflatten(widen(tensor).flatten(2), 1, (groups, tensor.shape[1] // groups))


def _split_filters(weight: Tensor, groups: int) -> Tensor:
    """(groups, outputs in a group, inputs in a group, taps)"""
    return torch.unflatten(widen(weight).flatten(2), 0, (groups, weight.shape[0] // groups))


def with_zero_cell(cells: Tensor) -> Tensor:
    """Append the one cell that stands for all zero padding."""
    return torch.cat([cells, cells.new_zeros((*cells.shape[:-1], 1))], dim=-1)


def tap_cells(
    window: Window, size: tuple[int, ...], device: torch.device
) -> Iterator[tuple[int, Tensor]]:
    """Each tap's flat index in the weight, and the flat input cell that each output reads there."""
    output_size = window.output_size(size)
    zero_cell = torch.Size(size).numel()
    taps = list(itertools.product(*map(range, window.kernel)))
    for index, tap in enumerate(reversed(taps) if window.flip else taps):
        flat = torch.zeros((), dtype=torch.int64, device=device)
        inside = torch.ones((), dtype=torch.bool, device=device)
        for axis, length in enumerate(size):
            position = torch.arange(output_size[axis], device=device) * window.stride[axis]
            position += tap[axis] * window.dilation[axis] - window.before[axis]
            position = fold_inside(position, length, window.mode[axis])
            flat = flat[..., None] * length + position
            inside = inside[..., None] & (position >= 0) & (position < length)
        yield index, torch.where(inside, flat, zero_cell).flatten()


def fold_inside(position: Tensor, length: int, mode: str) -> Tensor:
    """The cell whose value a position takes; with zero padding, positions stay outside."""
    if mode == "zeros" or length == 0:
        return position
    if mode == "replicate" or length == 1:
        return position.clamp(0, length - 1)
    if mode == "circular":
        return position % length
    if mode == "reflect":
        phase = position % (2 * length - 2)
        return torch.minimum(phase, 2 * length - 2 - phase)
    phase = position % (2 * length)
    return torch.minimum(phase, 2 * length - 1 - phase)
