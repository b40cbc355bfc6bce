"""A layer's weights with a batch norm folded in, or quantised, or both.

They are derived at each call: a write through `.data` or NumPy leaves no trace on a tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from convolt.problems.epilogue import LARGEST


def folded_weights(
    layer: Module, weight: Tensor, bias: Tensor | None, norm: Module
) -> tuple[Tensor, Tensor]:
    """The weight and bias with which the layer alone gives an eval-mode batch norm's result."""
    wide_weight, wide_bias = _fold(layer, weight, bias, norm)
    # The weight's memory order decides the result's.
    return torch.empty_like(weight).copy_(wide_weight), wide_bias.to(weight.dtype)


def quantized_weights(
    layer: Module, weight: Tensor, bias: Tensor | None, norm: Module | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The channels-last 8-bit weight, its scale for each output channel, and the bias."""
    if norm is None:
        return *_quantize(weight.float(), dtype), bias
    wide_weight, wide_bias = _fold(layer, weight, bias, norm)
    return *_quantize(wide_weight, dtype), wide_bias


def _fold(layer: Any, weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(weight.dtype, torch.float32)
    factor = (norm.running_var.to(wide) + norm.eps).rsqrt()
    if norm.weight is not None:
        factor = factor * norm.weight
    shift = -norm.running_mean.to(wide)
    shift = (shift if bias is None else shift + bias) * factor
    if norm.bias is not None:
        shift = shift + norm.bias
    if layer.transposed:  # the weight is (in, out / groups, *kernel)
        factor = factor.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    return weight * _broadcastable(factor, weight), shift


def _quantize(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = LARGEST[dtype]
    scale = weight.flatten(1).abs().amax(1) / largest
    scale = torch.where(scale == 0, 1.0, scale)
    cells = (weight / _broadcastable(scale, weight)).clamp(-largest, largest)
    if dtype is torch.int8:
        cells = cells.round()
    cells = cells.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format)
    return cells.movedim(-1, 1), scale


def _broadcastable(leading: Tensor, weight: Tensor) -> Tensor:
    return leading.reshape(*leading.shape, *(1,) * (weight.dim() - leading.dim()))
