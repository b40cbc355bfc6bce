"""Deformable convolution and its gradients as operators.

In forward mode, a call is composed of torch's operations, whose rules then apply.

To be differentiated in their turn, they are composed of torch's operations, whose rules then apply.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.core import library
from convolt.core.arguments import check_alike
from convolt.core.dispatch import (
    all_run_directly,
    any_records_derivatives,
    autocast_dtype,
    has_tangent,
)
from convolt.core.geometry import Window
from convolt.core.torch_ops import bias_grad_of
from convolt.core.views import is_channels_last
from convolt.deform import select as planning
from convolt.deform import torch_ops
from convolt.deform.problem import Gradients, Operands

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "deform_conv(Tensor input, Tensor offset, Tensor weight, Tensor? mask, Tensor? bias,"
    " SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after, bool channels_last)"
    " -> Tensor"
)

_Call = tuple[Window, Operands[Tensor], Tensor | None, bool]


# Exported programs store this name and schema: add arguments only at the end, with defaults.
# It returns the gradients of the first four tensors, and an empty one for each that is not wanted.
BACKWARD = library.define(
    "deform_conv_backward(Tensor input, Tensor offset, Tensor weight, Tensor? mask,"
    " Tensor grad_output, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
)


def window_of(weight: Tensor, settings: Sequence[Sequence[int]]) -> Window:
    """From an operator's stride, dilation, before and after."""
    stride, dilation, before, after = map(tuple, settings)
    return Window(
        tuple(weight.shape[2:]), stride, dilation, before, after, ("zeros",) * len(stride)
    )


def settings_of(window: Window) -> tuple[tuple[int, ...], ...]:
    return window.stride, window.dilation, window.before, window.after


def autocast(
    operands: Operands[Tensor], bias: Tensor | None
) -> tuple[Operands[Tensor], Tensor | None]:
    """Offsets and mask stay as they are: they enter no product on the tensor cores."""
    input, offset, weight, mask = operands
    input, weight = input.to(autocast_dtype(input)), weight.to(autocast_dtype(weight))
    bias = None if bias is None else bias.to(autocast_dtype(bias))
    return Operands(input, offset, weight, mask), bias


def check_kinds(operands: Operands[Tensor], **alike: Tensor | None) -> None:
    """Check dtypes and devices. Offsets and mask may each have a dtype of their own."""
    input, offset, weight, mask = operands
    for name, tensor in (("input", input), ("offset", offset), ("mask", mask)):
        if tensor is None:
            continue
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}; pass float16, bfloat16, float32 or float64, "
                f"as in {name}.float()."
            )
        if tensor.device != input.device:
            raise ValueError(
                f"{name} is on {tensor.device} but input is on {input.device}; "
                f"move one of them, as in {name}.to('{input.device}')."
            )
    for name, tensor in (("weight", weight), *alike.items()):
        if tensor is not None:
            check_alike(name, tensor, "input", input)


def check_shapes(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, grad_output: Tensor | None
) -> None:
    """A traced program may be run on tensors that it was not traced for."""
    if not _shapes_fit(window, operands, bias, grad_output):
        shapes = [None if t is None else tuple(t.shape) for t in (*operands, bias, grad_output)]
        raise ValueError(
            f"convolt::deform_conv got tensors that do not fit its arguments: {shapes}, {window}. "
            "Trace the program again for these shapes."
        )


def _shapes_fit(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, grad_output: Tensor | None
) -> bool:
    input, offset, weight, mask = operands
    rank, settings = window.rank, settings_of(window)
    if not (
        rank in (2, 3)
        and input.dim() == offset.dim() == rank + 2
        and all(len(setting) == rank for setting in settings)
        and min(input.shape[1], *weight.shape[1:], *window.stride, *window.dilation) > 0
        and min(*window.before, *window.after) >= 0
    ):
        return False
    batch, channels, *size = input.shape
    output_size, taps = window.output_size(tuple(size)), math.prod(window.kernel)
    offset_groups = max(offset.shape[1] // (taps * rank), 1)
    return (
        min(output_size) > 0
        and channels % weight.shape[1] == channels % offset_groups == 0
        and weight.shape[0] % (channels // weight.shape[1]) == 0
        and offset.shape == (batch, offset_groups * taps * rank, *output_size)
        and (mask is None or mask.shape == (batch, offset_groups * taps, *output_size))
        and (bias is None or bias.shape == weight.shape[:1])
        and (grad_output is None or grad_output.shape == (batch, weight.shape[0], *output_size))
    )


def has_channels_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor.shape, tensor.stride())


def empty_output(operands: Operands[Tensor], channels_last: bool) -> Tensor:
    input, offset, weight, _ = operands
    return library.empty(input, (input.shape[0], weight.shape[0], *offset.shape[2:]), channels_last)


def empty_gradients(operands: Operands[Tensor], wanted: Sequence[bool]) -> Gradients[Tensor]:
    """Each in the memory order of its operand."""
    grads = [
        library.empty(t, t.shape, has_channels_last(t)) if is_wanted and t is not None else None
        for t, is_wanted in zip(operands, wanted, strict=True)
    ]
    return Gradients(*grads)


def in_order(tensor: Tensor, channels_last: bool) -> Tensor:
    """Dense in that memory order, by operations that every transform knows."""
    return (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()
    )


def stacked(
    tensors: Sequence[Tensor | None], dims: Sequence[int | None], count: int
) -> list[Tensor | None]:
    """The tensors of a `vmap` rule, each with the mapped axis first."""

    def stack(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    return [None if t is None else stack(t, dim) for t, dim in zip(tensors, dims, strict=True)]


def merged(stack: Tensor | None, axis: int) -> Tensor | None:
    """With the mapped axis as the outer part of another."""
    return None if stack is None else stack.movedim(0, axis).flatten(axis, axis + 1)


def deform_directly(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, channels_last: bool
) -> Tensor:
    """For plain eager tensors that have been checked."""
    if any_records_derivatives([t for t in (*operands, bias) if t is not None]):
        return _record(_compute, window, operands, bias, channels_last)
    return _compute(window, operands, bias, channels_last)


def deform_by_operator(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, channels_last: bool
) -> Tensor:
    result: Tensor = OPERATOR(*operands, bias, *settings_of(window), channels_last)
    return result


def _compute(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, channels_last: bool
) -> Tensor:
    output = empty_output(operands, channels_last)
    planning.forward(window, operands, bias, output)
    return output


def _record(
    compute: Callable[..., Tensor],
    window: Window,
    operands: Operands[Tensor],
    bias: Tensor | None,
    channels_last: bool,
) -> Tensor:
    if in_forward_mode() or any(has_tangent(t) for t in (*operands, bias) if t is not None):
        result = torch_ops.forward(window, operands, bias, differentiable=True)
        return in_order(result, channels_last)
    return _Deformation.apply(*operands, bias, window, channels_last, compute)


class _Deformation(library.Derivatives):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        window: Window,
        channels_last: bool,
        compute: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(input, offset, weight, mask)
        ctx.window = window
        return compute(window, Operands(input, offset, weight, mask), bias, channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        grads: Sequence[Tensor | None] = [None] * 4
        if any(needs[:4]):
            grads = gradients(ctx.window, Operands(*ctx.saved_tensors), grad, needs[:4])
        bias_grad = bias_grad_of(grad) if needs[4] else None
        return *grads, bias_grad, None, None, None


def _read(args: Sequence[Any]) -> _Call:
    operands = Operands(*args[:4])
    return window_of(operands.weight, args[5:9]), operands, args[4], args[9]


def _kernel(*args: Any) -> Tensor:
    window, operands, bias, channels_last = _read(args)
    check_kinds(operands, bias=bias)
    check_shapes(window, operands, bias, None)
    return _compute(window, operands, bias, channels_last)


def _fake(*args: Any) -> Tensor:
    _, operands, _, channels_last = _read(args)
    return empty_output(operands, channels_last)


def _differentiate(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    return _record(compute, *_read(args))


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    """The mapped axis joins the batch if all share one weight and bias, and the groups if not."""
    count = info.batch_size
    input, offset, weight, mask, bias = stacked(args[:5], dims[:5], count)
    assert input is not None and offset is not None and weight is not None
    shape = (input.shape[1], weight.shape[1], *offset.shape[3:])
    if count == 0:
        return input.new_empty((0, *shape)), 0
    if dims[2] is None and dims[4] is None:
        axis, weight, bias = 0, args[2], args[4]
    else:
        axis, weight, bias = 1, merged(weight, 0), merged(bias, 0)
    input, offset, mask = (merged(stack, axis) for stack in (input, offset, mask))
    result = OPERATOR(input, offset, weight, mask, bias, *args[5:])
    return result.unflatten(axis, (count, shape[axis])), axis


def _autocast(*args: Any) -> Any:
    """For stored programs. The public function has cast already."""
    operands, bias = autocast(Operands(*args[:4]), args[4])
    with private.without_autocast():
        return OPERATOR(*operands, bias, *args[5:])


def _onnx(*args: Any) -> Tensor:

    return deform_conv(*_read(args)[:3])


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    onnx=_onnx,
)

for _key in ("AutocastCPU", "AutocastCUDA"):
    library.LIBRARY.impl(OPERATOR, _autocast, _key)


def gradients(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    """By whichever route the context needs."""
    tensors = _present((*operands, grad_output))
    if all_run_directly(tensors) and not any_records_derivatives(tensors):
        return _compute_backward(window, operands, grad_output, wanted)
    found = BACKWARD(*operands, grad_output, *settings_of(window), wanted)
    return Gradients(*[grad if keep else None for grad, keep in zip(found, wanted, strict=True)])


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _results(grads: Gradients[Tensor], like: Tensor) -> Any:
    return tuple([like.new_empty(0) if grad is None else grad for grad in grads])


def _compute_backward(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    grads = empty_gradients(operands, wanted)
    planning.backward(window, operands, grad_output, grads)
    return grads


def _read_backward(args: Sequence[Any]) -> tuple[Window, Operands[Tensor], Tensor, Sequence[bool]]:
    operands = Operands(*args[:4])
    return window_of(operands.weight, args[5:9]), operands, args[4], args[9]


def _backward_kernel(*args: Any) -> Any:
    window, operands, grad_output, wanted = _read_backward(args)
    check_kinds(operands, grad_output=grad_output)
    check_shapes(window, operands, None, grad_output)
    return _results(_compute_backward(window, operands, grad_output, wanted), grad_output)


def _backward_fake(*args: Any) -> Any:
    _, operands, grad_output, wanted = _read_backward(args)
    return _results(empty_gradients(operands, wanted), grad_output)


def _differentiate_backward(compute: Callable[..., Any], *args: Any) -> Any:
    window, operands, grad_output, wanted = _read_backward(args)
    tensors = _present((*operands, grad_output))
    if any_records_derivatives(tensors) or any(map(has_tangent, tensors)):
        found = torch_ops.backward(window, operands, grad_output, wanted, differentiable=True)
        return _results(found, grad_output)
    return compute()


def _backward_vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, tuple[int, ...]]:
    """The mapped axis joins both kinds of groups, since each entry has its own weight gradient."""
    count, axes = info.batch_size, (1, 1, 0, 1, 1)
    stacks = stacked(args[:5], dims[:5], count)
    if count == 0:
        return tuple(args[4].new_empty(0 if s is None else s.shape) for s in stacks[:4]), (0,) * 4
    grads = BACKWARD(*map(merged, stacks, axes), *args[5:])
    places = tuple(axis if keep else 0 for axis, keep in zip(axes[:4], args[9], strict=True))
    split = (g.unflatten(place, (count, -1)) for g, place in zip(grads, places, strict=True))
    return tuple(split), places


library.register(
    BACKWARD,
    kernel=_backward_kernel,
    fake=_backward_fake,
    differentiate=_differentiate_backward,
    vmap=_backward_vmap,
)


def deform_conv(window: Window, operands: Operands[Tensor], bias: Tensor | None) -> Tensor:
    input, offset, weight, mask = operands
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
        shape=(input.shape[0], weight.shape[0], *offset.shape[2:]),
        version=19,
    )


def _backward_macs(*args: Any, **_: Any) -> int:
    weight, grad_output = args[2], args[4]
    input_wanted, offset_wanted, weight_wanted, mask_wanted = args[9]
    passes: int = (input_wanted or offset_wanted or mask_wanted) + weight_wanted
    return passes * math.prod(grad_output) * math.prod(weight[1:])


library.count_macs(OPERATOR, lambda *args, out_shape: math.prod(out_shape) * math.prod(args[2][1:]))
library.count_macs(BACKWARD, _backward_macs)
