"""Deformable convolution by its definition. Autograd gives its gradients.

Tensors have torch's axes, any strides and any device. The result is contiguous and float64.
"""

import itertools
import math

import torch
from torch import Tensor

from convolt.core.geometry import Window


def forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> Tensor:
    """A convolution whose taps read, times the mask, between the pixels that offsets lead to."""
    batch, channels = input.shape[:2]
    output_size, taps = offset.shape[2:], math.prod(window.kernel)
    groups = channels // weight.shape[1]

    def for_each_channel(tensor: Tensor, *shape: int) -> Tensor:
        """(batch, channels, *shape, pixels), from a tensor that has offset groups."""
        grouped = torch.unflatten(tensor.double().flatten(2), 1, (-1, *shape))
        return grouped.repeat_interleave(channels // grouped.shape[1], 1)

    positions = _regular_positions(window, output_size).to(input.device)
    samples = _interpolate(input.double(), positions + for_each_channel(offset, taps, window.rank))
    if mask is not None:
        samples = samples * for_each_channel(mask, taps)
    weights = torch.unflatten(weight.double().flatten(2), 0, (groups, -1))
    output = torch.einsum("goit,ngitp->ngop", weights, torch.unflatten(samples, 1, (groups, -1)))
    output = output.flatten(1, 2)
    if bias is not None:
        output = output + bias.double()[:, None]
    return output.reshape(batch, weight.shape[0], *output_size).contiguous()


def _regular_positions(window: Window, output_size: tuple[int, ...]) -> Tensor:
    """(taps, axes, pixels): the input pixels that a plain convolution reads."""
    taps = torch.cartesian_prod(*map(torch.arange, window.kernel)) * torch.tensor(window.dilation)
    pixels = torch.cartesian_prod(*map(torch.arange, output_size)) * torch.tensor(window.stride)
    return (taps - torch.tensor(window.before))[:, :, None] + pixels.T


def _interpolate(input: Tensor, positions: Tensor) -> Tensor:
    """(batch, channels, taps, pixels), at finite positions. Pixels outside the input are zero.

    At a whole position, the derivative is the one towards the next pixel.
    """
    lower = positions.detach().floor()
    fraction = positions - lower
    total = torch.zeros_like(positions[:, :, :, 0])
    for corner in itertools.product((0, 1), repeat=input.dim() - 2):
        share, flat = torch.ones_like(total), torch.zeros_like(total, dtype=torch.int64)
        for axis, (step, length) in enumerate(zip(corner, input.shape[2:], strict=True)):
            index = lower[:, :, :, axis] + step
            share = share * (fraction[:, :, :, axis] if step else 1 - fraction[:, :, :, axis])
            share = share * ((index >= 0) & (index < length))
            flat = flat * length + index.clamp(0, length - 1).long()
        total = total + share * input.flatten(2).gather(2, flat.flatten(2)).view_as(flat)
    return total
