"""A model's layers under `torch.compile` on a GPU, in the form that suits Inductor.

It is imported only while Dynamo traces. Results keep their eager strides: Inductor drops a change
of memory order that nothing can see, or makes it within a neighbouring kernel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import is_exporting
from convolt.functional import arguments, torch_pooling
from convolt.functional.arguments import Padding, PaddingMode, PerAxis
from convolt.functional.calls import FORMS
from convolt.functional.requests import read_request
from convolt.functional.torch_orders import convolves_last, lies_last
from convolt.ops.conv import convolve_by_operator
from convolt.ops.reorder import in_order
from convolt.ops.routing import any_subclass, autocast_dtype, is_transformed, records_derivatives
from convolt.ops.standard.conv import convolution
from convolt.planning import compiling
from convolt.planning.options import current_options
from convolt.planning.tasks import Geometry, Task, check_alike
from convolt.problems.window import Window

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_Route = tuple[bool, tuple[Any, ...], tuple[Any, ...]]  # Dynamo's constants cannot be objects


def applies(input: Any, rank: int, *others: Any) -> bool:
    """An exported program keeps our operators, since it may run elsewhere."""
    return (
        isinstance(input, Tensor)
        and not any_subclass(input, *others)
        and input.dim() == rank + 2
        and input.dtype in _DTYPES
        and not is_exporting()
        and not is_transformed()  # `vmap` has no channels-last copy
        and compiling.is_free_to_choose(input.device, current_options())
    )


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
        input, weight = input.to(autocast_dtype(input)), weight.to(autocast_dtype(weight))
        bias = None if bias is None else bias.to(autocast_dtype(bias))
    check_alike("weight", weight, "input", input)
    if bias is not None:
        check_alike("bias", bias, "input", input)
    rank = input.dim() - 2
    shapes = input.shape, weight.shape, None if bias is None else bias.shape
    is_static = compiling.is_static((shapes, settings))
    layer = (f"{name}{rank}d", shapes, settings, input.dtype, input.device)
    by_torch, window, sizes = (_static_route(*layer) if is_static else None) or _route(*layer)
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


def _route(
    name: str, shapes: Any, settings: tuple[Any, ...], dtype: torch.dtype, device: torch.device
) -> _Route:
    """Whether the layer goes to torch, and its window and geometry as bare tuples of fields."""
    task = read_request(FORMS[name], shapes[0], shapes[1], shapes[2], settings).task
    g, w = task.geometry, task.geometry.window
    return (
        compiling.torch_keeps_up(task, dtype, device),
        (w.kernel, w.stride, w.dilation, w.before, w.after, w.mode),
        (g.groups, g.input, g.weight, g.output),
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _static_route(*layer: Any) -> _Route | None:
    """Dynamo runs this, which takes a fraction of the time to trace it. It traces any error."""
    try:
        return _route(*layer)
    except (TypeError, ValueError):
        return None


def pool_by_torch(is_max: bool, input: Tensor, *settings: Any) -> Any:
    """None if our operator should run. `settings` are those of torch's 2-D function."""
    kernel, padding = arguments.integers("kernel_size", settings[0], 2, 1), settings[2]
    dilation = arguments.integers("dilation", settings[3] if is_max else 1, 2, 1)
    if arguments.depends_on_size(padding) or not compiling.inductor_pools_well(kernel, dilation):
        return None
    before, after = arguments.fixed_padding(padding, 2)
    if before != after or 2 * before[0] > kernel[0] or 2 * before[1] > kernel[1]:
        return None
    if is_max:
        return F.max_pool2d(input, kernel, settings[1], before, *settings[3:])
    stride = kernel if settings[1] in (None, (), []) else settings[1]
    stride = arguments.integers("stride", stride, 2, 1)
    return torch_pooling.average(input, kernel, stride, before, *settings[3:])
