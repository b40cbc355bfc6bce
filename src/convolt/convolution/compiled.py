"""A model's layers under `torch.compile`: quick to trace, and in the form that suits Inductor.

Dynamo traces code a thousand times slower than it runs. So it sees a layer as one operator, which
AOTAutograd then decomposes by running it, with sizes that may be symbolic. That adds no guard.

Results keep their eager strides: Inductor drops a change of memory order that nothing can see, or
makes it within a neighbouring kernel. It also adds a bias in the next pointwise kernel, and moves a
2-D network to channels-last at no cost. Those are the two passes over memory by which our dense
kernels lead in eager mode.
"""

import ast
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.convolution.call import FORMS
from convolt.convolution.onnx import convolution
from convolt.convolution.op import OPERATOR, SchemaArguments, settings_of
from convolt.convolution.problem import TILE_CHANNELS, Pass, Task
from convolt.convolution.request import read_request
from convolt.convolution.rules import is_large_gemm, is_small, saving_us
from convolt.convolution.to_torch import GPU_TIME_PER_HOST_TIME, convolves_last
from convolt.core import library
from convolt.core.arguments import Padding, PaddingMode, PerAxis, check_alike
from convolt.core.devices import is_measured
from convolt.core.dispatch import (
    PLAIN_TYPES,
    any_subclass,
    autocast,
    is_transformed,
    records_derivatives,
)
from convolt.core.dtypes import FLOATS, HALVES
from convolt.core.geometry import Shape
from convolt.core.options import current_options
from convolt.core.plans import CAPACITY
from convolt.core.tracing import are_constants, is_free_to_choose, may_use_inductor
from convolt.core.views import lies_last
from convolt.core.warm import is_built_in
from convolt.memory_order.api import copied_by_torch, in_order

# Only Dynamo's graph holds it. It gives None for a call that has to be traced, such as a bad one.
LAYER = library.define("_layer(Tensor input, Tensor weight, Tensor? bias, str layer) -> Tensor?")

_OPERATOR_HOST_US = 12  # for each pass, beyond what Inductor's call of cuDNN takes


class Layer(NamedTuple):
    """All of a layer's call but its tensors. `LAYER` takes it spelt out, as a bare tuple."""

    name: str  # of the drop-in
    settings: tuple[Any, ...]  # the fields of `Settings`, up to `output_padding`
    channels_last: bool  # these two are the options of `accelerate`
    fuses: bool
    options: str
    cudnn_enabled: bool  # on which the decomposition depends, and so a cached graph

    @classmethod
    @functools.lru_cache(maxsize=CAPACITY)
    def read(cls, text: str) -> "Layer":
        return cls(*ast.literal_eval(text))

    def task(self, input: Shape, weight: Shape, bias: Shape | None = None) -> Task:
        return read_request(FORMS[self.name], input, weight, bias, self.settings).task


def conv(
    kind: tuple[int, bool, bool],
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
    """The drop-in, for a layer's rank, `channels_last` and `fuses`. None if it must be traced."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, 0)
    return _called("conv", kind, input, weight, bias, settings)


def conv_transpose(
    kind: tuple[int, bool, bool],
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
    """Likewise."""
    settings = (stride, padding, dilation, groups, padding_mode, False, None, output_padding)
    return _called("conv_transpose", kind, input, weight, bias, settings)


def _called(
    name: str,
    kind: tuple[int, bool, bool],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
) -> Tensor | None:
    are_tensors = isinstance(input, Tensor) and isinstance(weight, Tensor)
    if not are_tensors or any_subclass(input, weight, bias):
        return None
    name, options = f"{name}{kind[0]}d", current_options()
    if are_constants((*settings[:4], settings[-1])):
        text = spelt(name, settings, kind[1], kind[2], options)
        return LAYER(input, weight, bias, text) if text else None
    if may_use_inductor(input, kind[0], options):
        return _convolve(Layer(name, settings, kind[1], False, options, True), input, weight, bias)
    return None


@torch.compiler.assume_constant_result
def spelt(*fields: Any) -> str:
    """Those of `Layer` but the last, for `LAYER`. Empty if the call has to be traced."""
    if private.is_exporting() or is_transformed() or not is_built_in(fields):
        return ""
    return repr((*fields, private.cudnn_enabled()))


def _decomposed(input: Tensor, weight: Tensor, bias: Tensor | None, text: str) -> Tensor | None:
    if input.dtype not in FLOATS or input.dim() != weight.dim():
        return None
    try:
        return _convolve(Layer.read(text), input, weight, bias)
    except (TypeError, ValueError):
        if type(input) in PLAIN_TYPES:  # a backend runs Dynamo's graph as it is
            raise
        return None


library.LIBRARY.impl(LAYER, private.traced_only_inline(_decomposed), "CompositeImplicitAutograd")


def _convolve(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if private.autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    check_alike("weight", weight, "input", input)
    if bias is not None:
        check_alike("bias", bias, "input", input)
    rank, dtype, is_last = input.dim() - 2, input.dtype, lies_last(input)
    task = layer.task(input.shape, weight.shape, None if bias is None else bias.shape)
    order = layer.channels_last or convolves_last(task, input, weight, is_last, dtype)

    for_inductor = may_use_inductor(input, rank, layer.options)
    by_torch = for_inductor and torch_keeps_up(task, dtype, input.device)
    # Inductor's own 2-D convolutions around this one are channels-last, if their sizes are static.
    follows = for_inductor and not by_torch and rank == 2
    follows = follows and are_constants((input.shape, weight.shape, layer.settings))
    task = Task(task.geometry, task.computes, order or follows)
    if (layer.channels_last or follows) and not is_last:
        input = copied_by_torch(input, True)
    if by_torch:
        return in_order(convolution(task, input, weight, bias), order)

    settings = settings_of(task, layer.options, input, weight)
    # Apart, the bias is free in the next kernel, and costs no pass where the rules choose cuDNN.
    # But its gradient can share the weight's.
    if for_inductor and bias is not None and not records_derivatives(input, weight, bias):
        result: Tensor = OPERATOR(input, weight, None, *settings) + bias.view(-1, *[1] * rank)
    else:
        result = OPERATOR(input, weight, bias, *settings)
    return in_order(result, order) if for_inductor else result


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


def reads_padding_in_place(
    input: Tensor, weight: Shape, output: Shape, settings: SchemaArguments
) -> bool:
    """Whether our kernels would. The vendor makes the copy itself, and with nothing fused."""
    device = input.device
    if not (is_free_to_choose(device, settings.resolved_options()) and is_measured(device)):
        return False
    if input.dtype is torch.float32 and private.float32_precision("cuda", "conv") == "tf32":
        return is_large_gemm(weight, output, settings.groups)
    return input.dtype in HALVES
