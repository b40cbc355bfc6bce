"""Deformable convolution as a differentiable operator.

In forward mode, a call is composed of torch's operations, whose rules then apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from convolt.algorithms.deform import torch_route
from convolt.algorithms.deform.operands import Operands
from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.ops import deform_tensors, library
from convolt.ops.deform_backward import gradients
from convolt.ops.routing import any_records_derivatives, has_tangent
from convolt.planning import deform as planning
from convolt.planning.bias_grad import bias_grad_of
from convolt.problems.window import Window

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "deform_conv(Tensor input, Tensor offset, Tensor weight, Tensor? mask, Tensor? bias,"
    " SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after, bool channels_last)"
    " -> Tensor"
)

_Call = tuple[Window, Operands[Tensor], Tensor | None, bool]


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
    result: Tensor = OPERATOR(*operands, bias, *deform_tensors.settings_of(window), channels_last)
    return result


def _compute(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, channels_last: bool
) -> Tensor:
    output = deform_tensors.empty_output(operands, channels_last)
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
        result = torch_route.forward(window, operands, bias, differentiable=True)
        return deform_tensors.in_order(result, channels_last)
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
    return deform_tensors.window_of(operands.weight, args[5:9]), operands, args[4], args[9]


def _kernel(*args: Any) -> Tensor:
    window, operands, bias, channels_last = _read(args)
    deform_tensors.check_kinds(operands, bias=bias)
    deform_tensors.check_shapes(window, operands, bias, None)
    return _compute(window, operands, bias, channels_last)


def _fake(*args: Any) -> Tensor:
    _, operands, _, channels_last = _read(args)
    return deform_tensors.empty_output(operands, channels_last)


def _differentiate(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    return _record(compute, *_read(args))


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    """The mapped axis joins the batch if all share one weight and bias, and the groups if not."""
    count = info.batch_size
    input, offset, weight, mask, bias = deform_tensors.stacked(args[:5], dims[:5], count)
    assert input is not None and offset is not None and weight is not None
    shape = (input.shape[1], weight.shape[1], *offset.shape[3:])
    if count == 0:
        return input.new_empty((0, *shape)), 0
    if dims[2] is None and dims[4] is None:
        axis, weight, bias = 0, args[2], args[4]
    else:
        axis, weight, bias = 1, deform_tensors.merged(weight, 0), deform_tensors.merged(bias, 0)
    input, offset, mask = (deform_tensors.merged(stack, axis) for stack in (input, offset, mask))
    result = OPERATOR(input, offset, weight, mask, bias, *args[5:])
    return result.unflatten(axis, (count, shape[axis])), axis


def _autocast(*args: Any) -> Any:
    """For stored programs. The public function has cast already."""
    operands, bias = deform_tensors.autocast(Operands(*args[:4]), args[4])
    with private.without_autocast():
        return OPERATOR(*operands, bias, *args[5:])


def _standard(*args: Any) -> Tensor:
    from convolt.ops.standard.deform import deform_conv

    return deform_conv(*_read(args)[:3])


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    standard=_standard,
)
for _key in ("AutocastCPU", "AutocastCUDA"):
    library.LIBRARY.impl(OPERATOR, _autocast, _key)
