"""A layer's weights with a batch norm folded in, or quantised, or both."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from convolt.nn.snapshots import Tensors, snapshot
from convolt.problems.epilogue import LARGEST


class Norm(NamedTuple):
    """An eval-mode batch norm that follows a layer."""

    name: str  # tells a shared layer's norms apart
    module: Any


def folded_weights(layer: Module, weight: Tensor, bias: Tensor | None, norm: Norm) -> Any:
    """The weight and bias with which the layer alone gives the norm's result."""

    def derive() -> Tensors:
        wide_weight, wide_bias = _fold(layer, weight, bias, norm.module)
        # The weight's memory order decides the result's.
        return torch.empty_like(weight).copy_(wide_weight), wide_bias.to(weight.dtype)

    sources = (weight, bias, *_tensors_of(norm.module))
    return snapshot(layer, f"folded_{norm.name}", sources, norm.module.eps, derive)


def quantized_weights(
    layer: Module, weight: Tensor, bias: Tensor | None, norm: Norm | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The channels-last 8-bit weight, its scale for each output channel, and the bias."""

    def derive() -> Tensors:
        if norm is None:
            return *_quantize(weight.float(), dtype), None
        wide_weight, wide_bias = _fold(layer, weight, bias, norm.module)
        return *_quantize(wide_weight, dtype), wide_bias

    kept: Any
    if norm is None:
        kept = snapshot(layer, "quantized", (weight,), dtype, derive)
    else:
        sources = (weight, bias, *_tensors_of(norm.module))
        kept = snapshot(layer, f"quantized_{norm.name}", sources, (dtype, norm.module.eps), derive)
        bias = kept[2]
    return kept[0], kept[1], bias


def _tensors_of(norm: Module) -> Tensors:
    # Training updates the statistics without changing their version, but it counts the batch.
    return *norm._parameters.values(), *norm._buffers.values()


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
