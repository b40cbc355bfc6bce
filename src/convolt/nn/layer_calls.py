"""Runs a layer's convolution with what `accelerate` and streams add to it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from convolt.convolution.call import layer_conv, layer_is_last
from convolt.convolution.quantize import quantized, quantizing_pays
from convolt.core import arguments
from convolt.core.dispatch import any_subclass, autocast_dtype, records_derivatives
from convolt.core.epilogue import Norm
from convolt.core.views import is_channels_last
from convolt.nn.routing import convolve, wants_channels_last

# Set on a layer by `accelerate(precision=...)`, to a key of `PRECISIONS`. Pickles hold this name.
PRECISION = "_convolt_precision"
PRECISIONS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

_QUANTIZABLE = (torch.float32, torch.bfloat16, torch.float16)


class Call(NamedTuple):
    """The arguments of torch's convolution functions, by their names, and the padding mode."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    padding_mode: Any = "zeros"


def convolve_layer(layer: Module, rank: int, call: Call) -> Tensor:
    """The layer's convolution of an input as it stands, batched or not."""
    input = call.input
    if PRECISION in layer.__dict__ and is_batch(input, rank) and _quantizes(layer, call, None):
        channels_last = result_is_channels_last(layer, call, lies_channels_last(input))
        return _convolve_quantized(layer, call, channels_last, None, None, None, None)
    channels_last = wants_channels_last(layer)
    return convolve(rank, False, channels_last, *call[:-1], padding_mode=call.padding_mode)


def convolve_batch(
    layer: Module,
    call: Call,
    channels_last: bool,
    *,
    history: Tensor | None = None,
    norm: Norm[Tensor] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """The layer's convolution of a batch, and what follows it. `history` needs padding in pairs."""
    if PRECISION in layer.__dict__ and _quantizes(layer, call, history):
        return _convolve_quantized(layer, call, channels_last, history, norm, residual, activation)
    return layer_conv(
        call.input,
        call.weight,
        call.bias,
        call.stride,
        call.padding,
        call.dilation,
        call.groups,
        padding_mode=call.padding_mode,
        channels_last=channels_last,
        history=history,
        norm=norm,
        residual=residual,
        activation=activation,
    )


def is_batch(input: object, rank: int) -> bool:
    return isinstance(input, Tensor) and input.dim() == rank + 2


def lies_channels_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor.shape, tensor.stride())


def result_is_channels_last(layer: Module, call: Call, input_is_channels_last: bool) -> bool:
    """The order that the layer gives a batch: torch's, unless `accelerate` was told otherwise."""
    return wants_channels_last(layer) or layer_is_last(input_is_channels_last, *call)


def _quantizes(layer: Module, call: Call, history: Tensor | None) -> bool:
    input, weight = call.input, call.weight
    # A subclass may also convolve with something else, such as a fixed blur.
    if layer.training or weight is not layer._parameters.get("weight"):
        return False
    if any_subclass(input, weight):
        return False
    if records_derivatives(input, weight, call.bias) or (
        history is not None and records_derivatives(history)
    ):
        return False
    dtype = autocast_dtype(input)
    if dtype not in _QUANTIZABLE or dtype != autocast_dtype(weight):
        return False
    stride = arguments.integers("stride", call.stride, weight.dim() - 2, 1)
    return quantizing_pays(input, weight.shape, stride, call.groups)


def _convolve_quantized(
    layer: Module,
    call: Call,
    channels_last: bool,
    history: Tensor | None,
    norm: Norm[Tensor] | None,
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    dtype = PRECISIONS[getattr(layer, PRECISION)]
    weight, weight_scale = quantized(call.weight, None, None, dtype)
    cells, scale = quantized(call.input, history, weight_scale, dtype)
    padding = call.padding
    if history is not None:  # which is now part of the cells
        padding = ((padding[0][0] - history.shape[2], padding[0][1]), *padding[1:])
    return layer_conv(
        cells,
        weight,
        call.bias,
        call.stride,
        padding,
        call.dilation,
        call.groups,
        padding_mode=call.padding_mode,
        channels_last=channels_last,
        scale=scale,
        norm=norm,
        residual=residual,
        activation=activation,
        out_dtype=autocast_dtype(call.input),
    )
