"""The calls in a fused parent's graph. Each names a child by its parent and its key there."""

import operator
from typing import Any

from torch import Tensor
from torch.nn import functional

from convolt.convolution.call import is_like_result, layer_conv_transpose
from convolt.core.dispatch import is_subclass
from convolt.core.dtypes import FLOATS
from convolt.core.epilogue import Norm
from convolt.core.views import lies_last
from convolt.nn.eager import is_plain_tensor
from convolt.nn.layer_calls import (
    Call,
    convolve_batch,
    is_batch,
    lies_channels_last,
    result_is_channels_last,
)
from convolt.nn.routing import wants_channels_last


def run_fused(
    parent: Any,
    name: str,
    input: Tensor,
    norm_parent: Any,
    norm_name: str | None,
    activation: str | None,
) -> Any:
    """`activation(norm(layer(input)))`."""
    layer, module = parent._modules[name], _child(norm_parent, norm_name)
    norm = _terms(module, layer)
    if not _can_fuse(layer, input) or (norm is None and module is not None):
        return _activated(layer(input) if module is None else module(layer(input)), activation)
    if not layer.transposed:
        return convolve_batch(layer, *_call(layer, input), norm=norm, activation=activation)
    return layer_conv_transpose(
        input,
        layer._parameters["weight"],
        layer._parameters["bias"],
        layer.stride,
        layer.padding,
        layer.output_padding,
        layer.groups,
        layer.dilation,
        padding_mode=layer.padding_mode,
        channels_last=wants_channels_last(layer),
        norm=norm,
        activation=activation,
    )


def run_fused_sum(
    parent: Any,
    name: str,
    input: Tensor,
    norm_parent: Any,
    norm_name: str | None,
    activation: str | None,
    other: Any,
    other_is_left: bool,
    in_place: bool,
) -> Any:
    """`activation(norm(layer(input)) + other)`."""
    layer, module = parent._modules[name], _child(norm_parent, norm_name)
    norm = _terms(module, layer)
    if _can_fuse(layer, input) and not layer.transposed and (module is None or norm is not None):
        call, channels_last = _call(layer, input)
        if is_like_result(other, *call, channels_last):
            return convolve_batch(
                layer, call, channels_last, norm=norm, residual=other, activation=activation
            )
    # Torch broadcasts, promotes and picks a memory order by rules of its own.
    output = run_fused(parent, name, input, norm_parent, norm_name, None)
    add: Any = operator.iadd if in_place else operator.add
    return _activated(add(other, output) if other_is_left else add(output, other), activation)


def _can_fuse(layer: Any, input: Tensor) -> bool:
    # Without a batch axis, a norm would take another axis for the channels.
    if is_subclass(input) or not is_batch(input, layer._rank):
        return False
    if layer._rank > 1 or wants_channels_last(layer):
        return True
    # Few 1-D results are channels-last, and only some of torch's norms keep them so.
    return not (
        lies_last(layer._parameters["weight"]) or (lies_last(input) and input.is_contiguous())
    )


def _child(parent: Any, name: str | None) -> Any:
    return None if name is None else parent._modules[name]


def _terms(module: Any, layer: Any) -> Norm[Tensor] | None:
    """A batch norm's own tensors, if a kernel can read them as they are."""
    if module is None:
        return None
    weight, buffers, parameters = layer._parameters["weight"], module._buffers, module._parameters
    mean, variance = buffers["running_mean"], buffers["running_var"]
    norm = Norm(mean, variance, parameters["weight"], parameters["bias"], module.eps)
    shape = (weight.shape[1] * layer.groups if layer.transposed else weight.shape[0],)
    device = weight.device
    for term in norm.terms:
        if term is not None and not (
            is_plain_tensor(term)
            and term.shape == shape
            and term.device == device
            and term.dtype in FLOATS
            and term.is_contiguous()
        ):
            return None
    return norm


def _call(layer: Any, input: Tensor) -> tuple[Call, bool]:
    """The layer's call, and whether its result is channels-last."""
    parameters = layer._parameters
    call = layer._layer_call(input, parameters["weight"], parameters["bias"])
    return call, result_is_channels_last(layer, call, lies_channels_last(input))


def _activated(output: Any, activation: str | None) -> Any:
    return output if activation is None else getattr(functional, activation)(output)
