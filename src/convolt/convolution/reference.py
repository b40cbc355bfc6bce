"""The three passes of a convolution, one tap at a time.

Tensors have torch's axes, any strides and any device. Results are contiguous and float64
(complex128 for complex operands). Nothing here calls torch's convolution or padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.core.geometry import Window
from convolt.core.reference import tap_pixels, widen, with_zero_pixel


def forward(input: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """output[n, o, pixel] = sum over i and taps of weight[o, i, tap] * input[n, i, pixel's tap]."""
    size = tuple(input.shape[2:])
    pixels = with_zero_pixel(_split_channels(input, groups))
    filters = _split_filters(weight, groups)
    shape = (input.shape[0], weight.shape[0], *window.output_size(size))
    output = _split_channels(pixels.new_zeros(shape), groups)
    for tap, sources in tap_pixels(window, size, input.device):
        output += torch.einsum("goi,ngip->ngop", filters[..., tap], pixels[..., sources])
    return output.reshape(shape)


def input_grad(
    output: Tensor, weight: Tensor, window: Window, groups: int, input_shape: Sequence[int]
) -> Tensor:
    """The adjoint of `forward` in its input, which is also transposed convolution."""
    values = _split_channels(output, groups)
    filters = _split_filters(weight, groups)
    pixels = with_zero_pixel(_split_channels(values.new_zeros(tuple(input_shape)), groups))
    for tap, sources in tap_pixels(window, tuple(input_shape[2:]), output.device):
        pixels.index_add_(3, sources, torch.einsum("goi,ngop->ngip", filters[..., tap], values))
    return pixels[..., :-1].reshape(tuple(input_shape)).contiguous()


def weight_grad(
    input: Tensor, output: Tensor, window: Window, groups: int, weight_shape: Sequence[int]
) -> Tensor:
    """The adjoint of `forward` in its weight."""
    pixels = with_zero_pixel(_split_channels(input, groups))
    values = _split_channels(output, groups)
    filters = _split_filters(values.new_zeros(tuple(weight_shape)), groups)
    for tap, sources in tap_pixels(window, tuple(input.shape[2:]), input.device):
        # One product per sample: a single one would have a tiny result and so leave a GPU idle.
        filters[..., tap] = torch.einsum("ngop,ngip->ngoi", values, pixels[..., sources]).sum(0)
    return filters.reshape(tuple(weight_shape))


def _split_channels(tensor: Tensor, groups: int) -> Tensor:
    """(batch, groups, channels in a group, pixels)"""
    return torch.unflatten(widen(tensor).flatten(2), 1, (groups, tensor.shape[1] // groups))


def _split_filters(weight: Tensor, groups: int) -> Tensor:
    """(groups, outputs in a group, inputs in a group, taps)"""
    return torch.unflatten(widen(weight).flatten(2), 0, (groups, weight.shape[0] // groups))
