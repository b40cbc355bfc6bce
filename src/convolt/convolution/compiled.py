"""A model's layers under `torch.compile` on a GPU, in the form that suits Inductor.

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

from convolt.compat import private
from convolt.convolution.call import FORMS
from convolt.convolution.onnx import convolution
from convolt.convolution.op import convolve_by_operator
from convolt.convolution.problem import Geometry, Pass, Task
from convolt.convolution.request import read_request
from convolt.convolution.rules import TILE_CHANNELS, is_small
from convolt.convolution.to_torch import convolves_last
from convolt.core.arguments import Padding, PaddingMode, PerAxis, check_alike
from convolt.core.devices import is_measured
from convolt.core.dispatch import autocast, records_derivatives
from convolt.core.geometry import Window
from convolt.core.options import current_options
from convolt.core.tracing import are_constants, is_free_to_choose
from convolt.core.views import lies_last
from convolt.memory_order.api import in_order

_Decision = tuple[bool, tuple[Any, ...], tuple[Any, ...]]  # Dynamo's constants cannot be objects


def conv(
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
) -> Tensor:
    """The drop-in, or with `channels_last` a result in that order."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, 0)
    return _convolve("conv", channels_last, input, weight, bias, settings)


def conv_transpose(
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
) -> Tensor:
    """The drop-in, or with `channels_last` a result in that order."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, output_padding)
    return _convolve("conv_transpose", channels_last, input, weight, bias, settings)


def _convolve(
    name: str,
    channels_last: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
) -> Tensor:
    if private.autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    check_alike("weight", weight, "input", input)
    if bias is not None:
        check_alike("bias", bias, "input", input)
    rank = input.dim() - 2
    shapes = input.shape, weight.shape, None if bias is None else bias.shape
    is_static = are_constants((shapes, settings))
    layer = (f"{name}{rank}d", shapes, settings, input.dtype, input.device)
    by_torch, window, sizes = (_static_decision(*layer) if is_static else None) or _decide(*layer)
    geometry, computes = Geometry(Window(*window), *sizes), FORMS[name].computes

    if channels_last:
        input = in_order(input, True)
    else:
        task = Task(geometry, computes, None)
        channels_last = convolves_last(task, input, weight, lies_last(input), input.dtype)
    if by_torch:
        return in_order(
            convolution(Task(geometry, computes, None), input, weight, bias), channels_last
        )

    # Inductor's own 2-D convolutions around this one are channels-last, if their sizes are static.
    follows_inductor = rank == 2 and is_static
    if follows_inductor:
        input = in_order(input, True)
    task = Task(geometry, computes, channels_last or follows_inductor)
    options = current_options()
    if bias is None or records_derivatives(input, weight, bias):  # whose sum shares the gradient
        return in_order(convolve_by_operator(task, options, input, weight, bias), channels_last)
    # Apart, the bias is free in the next kernel, and costs no pass where the rules choose cuDNN.
    result = convolve_by_operator(task, options, input, weight, None)
    return in_order(result + bias.view(-1, *[1] * rank), channels_last)


def _decide(
    name: str, shapes: Any, settings: tuple[Any, ...], dtype: torch.dtype, device: torch.device
) -> _Decision:
    """Whether the layer goes to torch, and its window and geometry as bare tuples of fields."""
    task = read_request(FORMS[name], shapes[0], shapes[1], shapes[2], settings).task
    g, w = task.geometry, task.geometry.window
    return (
        torch_keeps_up(task, dtype, device),
        (w.kernel, w.stride, w.dilation, w.before, w.after, w.mode),
        (g.groups, g.input, g.weight, g.output),
    )


@torch.compiler.assume_constant_result
def _static_decision(*layer: Any) -> _Decision | None:
    """Dynamo runs this, which takes a fraction of the time to trace it. It traces any error."""
    try:
        return _decide(*layer)
    except (TypeError, ValueError):
        return None


def torch_keeps_up(task: Task, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the layer's compiled passes gain too little to pay for an opaque operator."""
    geometry = task.geometry
    window, groups = geometry.window, geometry.groups
    if not is_measured(device) or (are_constants(geometry.input) and is_small(geometry)):
        return True
    if window.rank != 2:  # Inductor keeps the memory order, so our own rules hold
        return False
    outputs, inputs = geometry.weight[0] // groups, geometry.weight[1]
    if dtype is torch.float32:
        return not outputs == inputs == 1
    if max(window.dilation) > 1 or (task.computes is Pass.INPUT_GRAD and max(window.stride) > 1):
        return False
    return min(inputs, outputs) >= TILE_CHANNELS or groups == math.prod(window.kernel) == 1


def reads_padding_in_place(input: torch.Tensor, options: str) -> bool:
    """Whether our kernels would. The vendor makes the copy itself, and with nothing fused."""
    is_narrow = input.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and is_free_to_choose(input.device, options) and is_measured(input.device)
