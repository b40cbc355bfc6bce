"""Deformable convolution and its backward pass as operators.

The kernels give first derivatives in reverse mode. In forward mode, and where gradients are
differentiated in their turn, a pass is composed of torch's operators, whose rules then apply.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.compat.private import in_forward_mode
from convolt.core import dispatch, library
from convolt.core.arguments import check_alike, check_device
from convolt.core.dispatch import any_records_derivatives, autocast, tensors_among
from convolt.core.dtypes import FLOATS
from convolt.core.geometry import Shape, Window
from convolt.core.options import current_options, run_under
from convolt.core.plans import execute
from convolt.core.torch_ops import bias_grad_of
from convolt.core.views import lies_last
from convolt.deform import torch_ops
from convolt.deform.algorithms import output_shape, plan_backward, plan_forward
from convolt.deform.torch_ops import Gradients, Tensors

# Exported programs store these names and schemas: add arguments only at the end, with defaults.
FORWARD = library.define(
    "deform_conv(Tensor input, Tensor offset, Tensor weight, Tensor? mask, Tensor? bias,"
    " SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after, bool channels_last)"
    " -> Tensor"
)
# It returns the gradients of the first four tensors, and an empty one for each that is not wanted.
BACKWARD = library.define(
    "deform_conv_backward(Tensor input, Tensor offset, Tensor weight, Tensor? mask,"
    " Tensor grad_output, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
)


def deform(window: Window, tensors: Tensors, channels_last: bool, direct: bool) -> Tensor:
    """For checked tensors. `direct` says that the call may skip the dispatcher."""
    if not direct:
        result: Tensor = FORWARD(*tensors, *_schema_settings(window), channels_last)
        return result
    if any_records_derivatives(tensors_among(tensors)):
        return _record(_forward, window, tensors, channels_last)
    return _forward(window, tensors, channels_last)


def autocast_arguments(*args: Any) -> tuple[Any, ...]:
    """Offset and mask stay as they are: they never reach the tensor cores."""
    input, offset, weight, mask, bias, *settings = args
    return autocast(input), offset, autocast(weight), mask, autocast(bias), *settings


def check_kinds(tensors: Tensors, last_name: str) -> None:
    """Check dtypes and devices. Offset and mask may each have a dtype of their own."""
    input, offset, weight, mask, last = tensors
    for name, tensor in (("input", input), ("offset", offset), ("mask", mask)):
        if tensor is None:
            continue
        if tensor.dtype not in FLOATS:
            raise TypeError(
                f"{name} is {tensor.dtype}; pass float16, bfloat16, float32 or float64, "
                f"as in {name}.float()."
            )
        check_device(name, tensor, "input", input)
    check_alike("weight", weight, "input", input)
    if last is not None:
        check_alike(last_name, last, "input", input)


def _forward(window: Window, tensors: Tensors, channels_last: bool) -> Tensor:
    settings = window, channels_last
    output: Tensor = execute(plan_forward, settings, current_options(), *tensors, None)
    return output


def _backward(window: Window, tensors: Tensors, wanted: Sequence[bool]) -> Gradients:
    settings, fresh = (window, tuple(wanted)), (None,) * 4
    grads: Gradients = execute(plan_backward, settings, current_options(), *tensors, *fresh)
    return grads


def _record(
    compute: Callable[..., Tensor], window: Window, tensors: Tensors, channels_last: bool
) -> Tensor:
    if not (in_forward_mode() or any(map(dispatch.has_tangent, tensors_among(tensors)))):
        return _Deformation.apply(window, channels_last, compute, *tensors)
    result = torch_ops.forward(window, tensors, differentiable=True)
    if channels_last:  # by operators that every transform knows
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result.contiguous()


class _Deformation(library.Derivatives):
    @staticmethod
    def forward(
        ctx: Any, window: Window, channels_last: bool, compute: Callable[..., Tensor], *tensors: Any
    ) -> Tensor:
        ctx.save_for_backward(*tensors[:4])  # no gradient reads the bias
        ctx.window, ctx.options = window, current_options()
        return compute(window, tensors, channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *wanted, wants_bias = ctx.needs_input_grad[3:]
        grads: Gradients = [None] * 4
        if any(wanted):
            tensors = (*ctx.saved_tensors, grad)
            grads = run_under(ctx.options, _gradients, ctx.window, tensors, wanted)
        return None, None, None, *grads, bias_grad_of(grad) if wants_bias else None


def _gradients(window: Window, tensors: Tensors, wanted: Sequence[bool]) -> Gradients:
    """Through the dispatcher only if something has to see the call."""
    present = tensors_among(tensors)
    if dispatch.all_run_directly(present) and not any_records_derivatives(present):
        return _backward(window, tensors, wanted)
    found = BACKWARD(*tensors, *_schema_settings(window), wanted)
    return [grad if is_wanted else None for grad, is_wanted in zip(found, wanted, strict=True)]


# What the two operators share. Each takes five tensors, a window's settings, and one more argument.


def _schema_settings(window: Window) -> tuple[Shape, ...]:
    return window.stride, window.dilation, window.before, window.after


def _read(args: tuple[Any, ...]) -> tuple[Window, Tensors, Any]:
    stride, dilation, before, after = map(tuple, args[5:9])
    kernel, modes = tuple(args[2].shape[2:]), ("zeros",) * len(stride)
    return Window(kernel, stride, dilation, before, after, modes), args[:5], args[9]


def _read_checked(args: tuple[Any, ...], last_name: str) -> tuple[Window, Tensors, Any]:
    """A traced program may be run on tensors that it was not traced for."""
    window, tensors, _ = call = _read(args)
    check_kinds(tensors, last_name)
    if not _shapes_fit(window, tensors, last_name):
        shapes = [None if tensor is None else tuple(tensor.shape) for tensor in tensors]
        raise ValueError(
            f"convolt::deform_conv got tensors that do not fit its arguments: {shapes}, {window}. "
            "Trace the program again for these shapes."
        )
    return call


def _shapes_fit(window: Window, tensors: Tensors, last_name: str) -> bool:
    (input, offset, weight, mask, last), rank = tensors, window.rank
    if not (
        rank in (2, 3)
        and input.dim() == offset.dim() == rank + 2
        and all(len(setting) == rank for setting in _schema_settings(window))
        and min(input.shape[1], *weight.shape[1:], *window.stride, *window.dilation) > 0
        and min(*window.before, *window.after) >= 0
    ):
        return False
    (batch, channels, *size), outputs = input.shape, weight.shape[0]
    output_size, taps = window.output_size(tuple(size)), math.prod(window.kernel)
    offset_groups = max(offset.shape[1] // (taps * rank), 1)
    last_shape = (outputs,) if last_name == "bias" else (batch, outputs, *output_size)
    return (
        min(output_size) > 0
        and channels % weight.shape[1] == channels % offset_groups == 0
        and outputs % (channels // weight.shape[1]) == 0
        and offset.shape == (batch, offset_groups * taps * rank, *output_size)
        and (mask is None or mask.shape == (batch, offset_groups * taps, *output_size))
        and (last is None or last.shape == last_shape)
    )


def _entry_shape(tensor: Tensor, dim: int | None) -> Shape:
    """For a `vmap` rule: without the mapped axis."""
    return tuple([length for axis, length in enumerate(tensor.shape) if axis != dim])


def _stacked(
    args: Sequence[Any], dims: Sequence[Any], count: int, axes: Sequence[Any]
) -> list[Any]:
    """The arguments, with the mapped axis joined to each tensor's axis, unless that is None."""
    tensors = [
        tensor if tensor is None or axis is None else library.stacked(tensor, dim, count, axis)
        for tensor, dim, axis in zip(args[:5], dims[:5], axes, strict=True)
    ]
    return [*tensors, *args[5:]]


# The forward operator.


def _fake(input: Tensor, offset: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return library.empty(input, output_shape(input.shape, offset.shape, weight.shape), others[6])


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    """The mapped axis joins the batch if all share one weight and bias, and the groups if not."""
    count, shape = info.batch_size, output_shape(*map(_entry_shape, args[:3], dims))
    if count == 0:
        return args[0].new_empty((0, *shape)), 0
    shares_weight = dims[2] is None and dims[4] is None
    axis, axes = (0, (0, 0, None, 0, None)) if shares_weight else (1, (1, 1, 0, 1, 0))
    return FORWARD(*_stacked(args, dims, count, axes)).unflatten(axis, (count, shape[axis])), axis


def _as_onnx(*args: Any) -> Tensor:
    window, (input, offset, weight, mask, bias), _ = _read(args)
    pads = [*window.before, *window.after]
    if window.rank != 2 or not all(type(width) is int for width in pads):
        raise NotImplementedError(
            "deform_conv can be exported to ONNX only in 2-D, with padding that does not depend "
            f"on a dynamic size; got {window}."
        )
    taps = int(window.kernel[0] * window.kernel[1])
    attributes: dict[str, Any] = {
        "strides": list(window.stride),
        "dilations": list(window.dilation),
        "pads": pads,
        "group": int(input.shape[1] // weight.shape[1]),
        "offset_group": int(offset.shape[1] // (2 * taps)),
    }
    return torch.onnx.ops.symbolic(
        "DeformConv",
        (input, weight, offset, bias, mask),
        attributes,
        dtype=input.dtype,
        shape=output_shape(input.shape, offset.shape, weight.shape),
        version=19,
    )


library.register(
    FORWARD,
    kernel=lambda *args: _forward(*_read_checked(args, "bias")),
    fake=_fake,
    differentiate=lambda compute, *args: _record(compute, *_read(args)),
    vmap=_vmap,
    onnx=_as_onnx,
    autocast=autocast_arguments,
)
library.count_macs(FORWARD, lambda *args, out_shape: math.prod(out_shape) * math.prod(args[2][1:]))


# The backward operator.


def _schema_results(grads: Gradients, like: Tensor) -> Any:
    return tuple([like.new_empty(0) if grad is None else grad for grad in grads])


def _backward_kernel(*args: Any) -> Any:
    return _schema_results(_backward(*_read_checked(args, "grad_output")), args[4])


def _backward_fake(*args: Any) -> Any:
    grads = [
        library.empty(each, each.shape, lies_last(each)) if is_wanted and each is not None else None
        for each, is_wanted in zip(args[:4], args[9], strict=True)
    ]
    return _schema_results(grads, args[4])


def _differentiate_backward(compute: Callable[..., Any], *args: Any) -> Any:
    if dispatch.is_differentiated(tensors_among(args)):
        return _schema_results(torch_ops.backward(*_read(args), differentiable=True), args[4])
    return compute()


def _backward_vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, tuple[int, ...]]:
    """The mapped axis joins both kinds of groups, since each entry has its own weight gradient."""
    count, axes = info.batch_size, (1, 1, 0, 1, 1)
    if count == 0:
        shapes = [() if t is None else _entry_shape(t, dims[i]) for i, t in enumerate(args[:4])]
        return tuple(args[4].new_empty((0, *shape)) for shape in shapes), (0,) * 4
    grads = BACKWARD(*_stacked(args, dims, count, axes))
    places = tuple(axis if keep else 0 for axis, keep in zip(axes[:4], args[9], strict=True))
    split = (g.unflatten(place, (count, -1)) for g, place in zip(grads, places, strict=True))
    return tuple(split), places


def _backward_macs(*args: Any, **_: Any) -> int:
    weight, grad_output = args[2], args[4]
    wants_input, wants_offset, wants_weight, wants_mask = args[9]
    gemms: int = (wants_input or wants_offset or wants_mask) + wants_weight
    return gemms * math.prod(grad_output) * math.prod(weight[1:])


library.register(
    BACKWARD,
    kernel=_backward_kernel,
    fake=_backward_fake,
    differentiate=_differentiate_backward,
    vmap=_backward_vmap,
)
library.count_macs(BACKWARD, _backward_macs)
