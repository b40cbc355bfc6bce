"""A model's layers under `torch.compile`: quick to trace, and in the form that suits Inductor.

It is imported only while Dynamo traces. Results keep their eager strides: Inductor drops a change
of memory order that nothing can see, or makes it within a neighbouring kernel.

Inductor adds a bias in the next pointwise kernel, and moves a 2-D network to channels-last at no
cost. Those are the two passes over memory by which our dense kernels lead in eager mode.

Dynamo traces these functions, with sizes that may be symbolic. They add no guard on such a size.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from convolt.compat import private
from convolt.convolution.call import FORMS
from convolt.convolution.onnx import convolution
from convolt.convolution.op import OPERATOR, settings_of
from convolt.convolution.problem import Geometry, Pass, Task
from convolt.convolution.request import Settings, read_request
from convolt.convolution.rules import TILE_CHANNELS, is_small, saving_us
from convolt.convolution.to_torch import GPU_TIME_PER_HOST_TIME, convolves_last
from convolt.core.arguments import Padding, PaddingMode, PerAxis, check_alike
from convolt.core.devices import is_measured
from convolt.core.dispatch import (
    any_subclass,
    autocast,
    autocast_dtype,
    is_transformed,
    records_derivatives,
)
from convolt.core.dtypes import FLOATS
from convolt.core.geometry import Window
from convolt.core.options import current_options
from convolt.core.tracing import are_constants, constant_result, is_free_to_choose, may_use_inductor
from convolt.core.views import is_channels_last, lies_last
from convolt.memory_order.api import copied_by_torch, in_order

# How a layer is run. Dynamo's constants cannot be objects, so it is a bare tuple of:
# - whether torch convolves
# - the dtype to cast to, if any
# - whether the input is made channels-last
# - the operator's arguments after the tensors, or for torch the fields of the task
# - whether the bias is added apart
# - whether the result is made channels-last or channels-first, if it may be neither
Route = tuple[bool, torch.dtype | None, bool, tuple[Any, ...], bool, bool | None]

ORIGINAL = "original"  # in place of a route, where a layer's own code does the same

_OPERATOR_HOST_US = 12  # for each pass, beyond what Inductor's call of cuDNN takes


def conv(
    rank: int,
    channels_last: bool,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
) -> Tensor | None:
    """The drop-in, or with `channels_last` a result in that order. None if it has no route."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, 0)
    return _convolve("conv", rank, channels_last, input, weight, bias, settings)


def conv_transpose(
    rank: int,
    channels_last: bool,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
) -> Tensor | None:
    """The drop-in, or with `channels_last` a result in that order. None if it has no route."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, output_padding)
    return _convolve("conv_transpose", rank, channels_last, input, weight, bias, settings)


def _convolve(
    name: str,
    rank: int,
    channels_last: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
) -> Tensor | None:
    are_tensors = isinstance(input, Tensor) and isinstance(weight, Tensor)
    if not are_tensors or any_subclass(input, weight, bias):
        return None
    call = f"{name}{rank}d", channels_last, input, weight, bias, settings
    if are_constants(settings) and (route := static_route(*call)):
        return follow(route, input, weight, bias, True)
    if may_use_inductor(input, rank):
        return follow(_route(*call), input, weight, bias, False)
    return None


def static_route(
    name: str,
    channels_last: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    has_original: bool = False,
) -> Any:
    """None if a size is symbolic, or if the call has to be traced for another reason.

    Tracing is a thousand times slower than running, and this is all that most layers trace.
    """
    sizes = input.shape, input.stride(), weight.shape, weight.stride()
    if not has_static_value(input.numel() + weight.numel() + sum(sizes[1])):
        return None
    added = (
        None if bias is None else (bias.shape, (1,), bias.dtype, bias.device, bias.requires_grad)
    )
    return _constant_route(
        (name, channels_last, settings, has_original, current_options()),
        (sizes[0], sizes[1], input.dtype, input.device, input.requires_grad),
        (sizes[2], sizes[3], weight.dtype, weight.device, weight.requires_grad),
        added,
    )


@torch.compiler.assume_constant_result
def _constant_route(call: tuple[Any, ...], *described: Any) -> Route | str | None:
    """Dynamo runs this, on tensors without memory. The options are there for its guards."""
    name, channels_last, settings, has_original, _ = call
    if private.is_exporting() or is_transformed():
        return None
    with private.FakeTensorMode():
        input, weight, bias = (each and _fake(*each) for each in described)
        if input.dtype not in FLOATS or input.dim() != weight.dim():
            return None
        try:
            route = _route(name, channels_last, input, weight, bias, settings)
            by_torch, _, reorders, *_ = route
            if has_original and by_torch and not reorders:
                if _is_torchs_own(name, channels_last, input, weight, settings):
                    return ORIGINAL
        except (TypeError, ValueError):  # which is then traced, to come out as in eager mode
            return None
    return route


def _is_torchs_own(
    name: str, channels_last: bool, input: Tensor, weight: Tensor, settings: tuple[Any, ...]
) -> bool:
    """Whether torch's function takes the settings, and gives the memory order that is asked for."""
    padding = Settings(*settings).padding
    if not isinstance(padding, tuple) or {*map(type, padding)} != {int}:
        return False
    task = read_request(FORMS[name], input.shape, weight.shape, None, settings).task
    return not channels_last or convolves_last(task, input, weight, True, autocast_dtype(input))


def _fake(shape: Any, strides: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return tensor.requires_grad_(requires_grad)


def _route(
    name: str,
    channels_last: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
) -> Route:
    given = input.dtype, weight.dtype, None if bias is None else bias.dtype
    if private.autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    check_alike("weight", weight, "input", input)
    if bias is not None:
        check_alike("bias", bias, "input", input)
    rank, dtype, trains = input.dim() - 2, input.dtype, records_derivatives(input, weight, bias)
    cast = None if all(each in (dtype, None) for each in given) else dtype
    shapes = input.shape, weight.shape, None if bias is None else bias.shape
    task = read_request(FORMS[name], shapes[0], shapes[1], shapes[2], settings).task
    is_last = lies_last(input)
    order = channels_last or convolves_last(task, input, weight, is_last, dtype)

    for_inductor = may_use_inductor(input, rank)
    by_torch = for_inductor and torch_keeps_up(task, dtype, input.device)
    # Inductor's own 2-D convolutions around this one are channels-last, if their sizes are static.
    follows = for_inductor and not by_torch and rank == 2 and are_constants((shapes, settings))
    task = Task(task.geometry, task.computes, order or follows)
    arguments: tuple[Any, ...] = tuple(settings_of(task, current_options(), input, weight))
    if by_torch:
        g, w = task.geometry, task.geometry.window
        window = w.kernel, w.stride, w.dilation, w.before, w.after, w.mode
        arguments = name, window, g.groups, g.input, g.weight, g.output
    # Apart, the bias is free in the next kernel, and costs no pass where the rules choose cuDNN.
    # But its gradient can share the weight's.
    is_apart = for_inductor and not (by_torch or trains or bias is None)
    reorders = (channels_last or follows) and not is_last
    return by_torch, cast, reorders, arguments, is_apart, order if for_inductor else None


def follow(
    route: Route, input: Tensor, weight: Tensor, bias: Tensor | None, is_static: bool
) -> Tensor:
    by_torch, dtype, reorders, arguments, is_apart, order = route
    if dtype is not None:
        input, weight, bias = (
            input.to(dtype),
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
        )
    if reorders:
        input = copied_by_torch(input, True)
    if by_torch:
        name, window, *sizes = arguments
        task = Task(Geometry(Window(*window), *sizes), FORMS[name].computes, None)
        result = convolution(task, input, weight, bias)
    elif is_apart and bias is not None:
        result = OPERATOR(input, weight, None, *arguments)
        result = result + bias.view(-1, *[1] * (input.dim() - 2))
    else:
        result = OPERATOR(input, weight, bias, *arguments)
    if order is None:
        return result
    if not is_static:
        return in_order(result, order)
    is_last = constant_result(is_channels_last, result.shape, result.stride())
    return result if is_last is order else copied_by_torch(result, order)


def torch_keeps_up(task: Task, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the layer's compiled passes gain too little to pay for an opaque operator."""
    geometry = task.geometry
    window, groups = geometry.window, geometry.groups
    if not is_measured(device) or (are_constants(geometry.input) and _is_short(task, dtype)):
        return True
    if window.rank != 2:  # Inductor keeps the memory order, so our own rules hold
        return False
    outputs, inputs = geometry.weight[0] // groups, geometry.weight[1]
    if dtype is torch.float32:
        return not outputs == inputs == 1
    if max(window.dilation) > 1 or (task.computes is Pass.INPUT_GRAD and max(window.stride) > 1):
        return False
    return min(inputs, outputs) >= TILE_CHANNELS or groups == math.prod(window.kernel) == 1


def _is_short(task: Task, dtype: torch.dtype) -> bool:
    """Whether the operator's host time would outweigh what it saves the GPU."""
    saving = saving_us(task.geometry, dtype, channels_last=task.geometry.window.rank == 2)
    return is_small(task.geometry) or saving < GPU_TIME_PER_HOST_TIME * _OPERATOR_HOST_US


def reads_padding_in_place(input: torch.Tensor, options: str) -> bool:
    """Whether our kernels would. The vendor makes the copy itself, and with nothing fused."""
    is_narrow = input.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and is_free_to_choose(input.device, options) and is_measured(input.device)
