"""What `convolt.nn` needs beyond the public functions."""

import functools
from typing import Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.functional.arguments import Padding, PaddingMode, PerAxis
from convolt.functional.calls import FORMS, call, read_cached
from convolt.ops.quantize import quantized, quantized_weight
from convolt.ops.routing import autocast_dtype, runs_directly
from convolt.planning.cache import CAPACITY, execute
from convolt.planning.options import current_options
from convolt.planning.quantize import quantizing_pays
from convolt.planning.tasks import Fused, Shape, Task
from convolt.problems.epilogue import ACTIVATIONS, FLOATS, Norm
from convolt.problems.operand import Operand
from convolt.runtime.devices import check_precision

__all__ = [
    "check_precision",
    "is_like_result",
    "layer_conv",
    "layer_conv_transpose",
    "quantized",
    "quantized_weight",
    "quantizing_pays",
]

_CONV = FORMS["conv"]


def layer_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    *,
    padding_mode: PaddingMode = "zeros",
    channels_last: bool,
    history: Tensor | None = None,
    scale: Tensor | None = None,
    norm: Norm[Tensor] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`conv`, with the result's memory order stated.

    `history` holds the frames that precede a batched input. They take the place of the last cells
    of the zero padding before the first spatial axis. The caller has checked `norm`.
    """
    settings = _settings(stride, padding, dilation, groups, padding_mode, channels_last)
    given: Fused | None = Fused(scale, residual, history, activation, out_dtype, norm)
    if history is None and scale is None and out_dtype is None:
        if norm is None and residual is None and activation is None:
            given = None
        if task := _plain_task(input, weight, bias, settings, residual, activation):
            return execute(task, current_options(), input, weight, bias, None, given)
    result: Tensor = call("conv", input, weight, bias, settings, None, None, given)
    return result


def layer_conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
    *,
    padding_mode: PaddingMode,
    channels_last: bool,
    norm: Norm[Tensor] | None,
    activation: str | None,
) -> Tensor:
    """The drop-in for a batch, and what follows it. Unless `channels_last`, in torch's order."""
    order = channels_last or None
    settings = _settings(stride, padding, dilation, groups, padding_mode, order, output_padding)
    name, given = f"conv_transpose{weight.dim() - 2}d", Fused(activation=activation, norm=norm)
    result: Tensor = call(name, input, weight, bias, settings, None, None, given)
    return result


def is_like_result(
    other: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: PaddingMode,
    channels_last: bool,
) -> bool:
    """Whether `other` has the shape, strides, dtype and device of `layer_conv`'s result.

    Then so has their sum, in either order and in place or not.
    """
    if other is None or not runs_directly(input, other):
        return False
    settings = _settings(stride, padding, dilation, groups, padding_mode, channels_last)
    shape = read_cached(_CONV, input.shape, weight.shape, None, settings).shape
    return bool(
        other.shape == shape
        and other.stride() == _dense_strides(shape, channels_last)
        and not (channels_last and other.is_contiguous())  # torch's sum would say contiguous
        and other.dtype is (autocast_dtype(input) if private.autocast_enabled() else input.dtype)
        and other.device == input.device
    )


def _settings(
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    mode: Any,
    last: bool | None,
    output_padding: PerAxis = 0,
) -> tuple[Any, ...]:
    return stride, padding, dilation, groups, mode, False, None, output_padding, None, last


@functools.lru_cache(maxsize=CAPACITY)
def _dense_strides(shape: Shape, channels_last: bool) -> Shape:
    return Operand.dense(shape, channels_last=channels_last).strides


def _plain_task(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    residual: Tensor | None,
    activation: str | None,
) -> Task | None:
    """That of an inference call whose tensors are all alike, which needs few of `call`'s checks.

    A fused model is quick enough on the GPU to wait for those.
    """
    if not runs_directly(input, weight, bias) or torch.is_grad_enabled():
        return None
    if private.autocast_enabled() or in_forward_mode():
        return None
    dtype, device = input.dtype, input.device
    if dtype not in FLOATS or not (activation is None or activation in ACTIVATIONS):
        return None
    if residual is not None and not runs_directly(residual):
        return None
    for tensor in (weight, bias, residual):
        if tensor is not None and (tensor.dtype is not dtype or tensor.device != device):
            return None
    bias_shape = None if bias is None else bias.shape
    request = read_cached(_CONV, input.shape, weight.shape, bias_shape, settings)
    return request.task if residual is None or residual.shape == request.shape else None
