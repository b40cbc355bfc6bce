"""The three passes of a convolution as one differentiable operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.ops import library
from convolt.ops.conv_compiled import packed_call, written_once
from convolt.ops.conv_settings import (
    SETTINGS_SCHEMA,
    Settings,
    check_and_execute,
    read_settings,
    settings_of,
    task_of,
)
from convolt.ops.routing import (
    autocast_dtype,
    records_derivatives,
    runs_directly,
)
from convolt.planning.bias_grad import bias_grad_of, sum_bias_grad
from convolt.planning.cache import execute
from convolt.planning.tasks import READS, Task, is_channels_last
from convolt.problems.conv import Pass

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    f"convolution(Tensor first, Tensor second, Tensor? bias, {SETTINGS_SCHEMA}) -> Tensor"
)


def convolve(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    """Run a task whose tensors have been checked, by whichever route the context needs."""
    if runs_directly(first, second, bias):
        return convolve_directly(task, options, first, second, bias)
    return convolve_by_operator(task, options, first, second, bias)


def convolve_directly(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    if records_derivatives(first, second, bias):
        return Convolution.apply(first, second, bias, task, options, execute)
    return execute(task, options, first, second, bias)


def convolve_by_operator(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    return call_operator(OPERATOR, first, second, bias, *settings_of(task, options, first, second))


def call_operator(operator: Callable[..., Tensor], first: Tensor, *args: Any) -> Tensor:
    if autocast_dtype(first) == first.dtype:
        return operator(first, *args)
    # The caller has passed over autocast, as backward and `out=` do.
    with torch.autocast(first.device.type, enabled=False):
        return operator(first, *args)


def _is_plain_call(first: Tensor, second: Tensor) -> bool:
    return runs_directly(first, second) and not records_derivatives(first, second)


class Convolution(library.Derivatives):
    """Each pass is linear in both operands, and its derivatives are the other two passes."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        task: Task,
        options: str,
        compute: Callable[..., Tensor],
    ) -> Tensor:
        # An operand's gradient needs only the other operand: a frozen layer keeps no activations.
        needs = ctx.needs_input_grad
        # A trained weight is kept as torch keeps it: a checkpoint may be recomputed by torch.
        keeps_second = needs[0] or (needs[1] and task.computes is not Pass.WEIGHT_GRAD)
        ctx.save_for_backward(first if needs[1] else None, second if keeps_second else None)
        ctx.save_for_forward(first, second)  # released when `apply` returns
        ctx.set_materialize_grads(False)
        ctx.call = task, options, first.stride(), second.stride()
        result = compute(task, options, first, second, bias)
        # Autograd would forbid changing a view in place, as `ReLU(inplace=True)` does.
        return result.detach() if private.is_view(result) else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * 6
        if grad is None:
            return tuple(grads)
        (geometry, computes, result_is_last), options, *strides = ctx.call
        if isinstance(grad, private.FunctionalTensor):
            grad = written_once(grad, result_is_last)
        needs, saved, roles = ctx.needs_input_grad, ctx.saved_tensors, READS[computes]
        for index, role in enumerate(roles):
            if needs[index]:
                other = saved[1 - index].conj()
                first, second = (grad, other) if READS[role][0] is computes else (other, grad)
                channels_last = is_channels_last(geometry.shape(role), strides[index])
                task = Task(geometry, role, channels_last)
                with_bias = needs[2] and computes is Pass.FORWARD and role is Pass.WEIGHT_GRAD
                if with_bias and _is_plain_call(first, second):  # one pass reads `grad` for both
                    grads[2] = grad.new_empty(grad.shape[1])
                    grads[index] = execute(task, options, first, second, grads[2])
                else:
                    grads[index] = convolve(task, options, first, second, None)
        if needs[2] and grads[2] is None:
            if _is_plain_call(grad, grad):
                grads[2] = sum_bias_grad(grad, grad.new_empty(grad.shape[1]))
            else:
                grads[2] = bias_grad_of(grad)
        return tuple(grads)

    @staticmethod
    def jvp(
        ctx: Any, d_first: Tensor | None, d_second: Tensor | None, d_bias: Tensor | None, *_: None
    ) -> Tensor:
        task, options = ctx.call[:2]
        with library.primals(*ctx.saved_tensors) as (first, second):
            if d_first is None and d_second is None:
                assert d_bias is not None
                shape = task.geometry.shape(task.computes)
                return d_bias.view(shape[1], *[1] * (len(shape) - 2)).expand(shape).clone()
            if d_second is None:
                assert d_first is not None
                return convolve(task, options, d_first, second, d_bias)
            tangent = convolve(task, options, first, d_second, d_bias)
            if d_first is None:
                return tangent
            return tangent + convolve(task, options, d_first, second, None)


def _kernel(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    return check_and_execute(first, second, bias, read_settings(args))


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    settings = Settings(*args)
    return library.empty(first, settings.shape, settings.channels_last)


def _differentiate(
    compute: Callable[..., Tensor], first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> Tensor:
    settings = Settings(*args)
    task = task_of(first.shape, second.shape, settings)
    options = settings.resolved_options()
    return Convolution.apply(first, second, bias, task, options, compute)


def _vmap(
    info: Any, dims: Sequence[Any], first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> tuple[Tensor, int]:
    """The mapped axis joins the batch if all share one weight and bias, and the groups if not."""
    settings = Settings(*args)
    computes, count = Pass(settings.computes), info.batch_size

    if count == 0:
        return first.new_empty((0, *settings.shape)), 0

    def merged(tensor: Tensor, dim: int | None, axis: int) -> Tensor:
        stack = tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        return stack.movedim(0, axis).flatten(axis, axis + 1)

    def grouped_axis(role: Pass) -> int:
        return 0 if role is Pass.WEIGHT_GRAD else 1

    if computes is not Pass.WEIGHT_GRAD and dims[1] is None and dims[2] is None:
        axis, groups = 0, settings.groups
        first = merged(first, dims[0], 0)
    else:
        axis, groups = grouped_axis(computes), settings.groups * count
        first = merged(first, dims[0], 1)
        second = merged(second, dims[1], grouped_axis(READS[computes][1]))
        bias = None if bias is None else merged(bias, dims[2], 0)
    shape = list(settings.shape)
    shape[axis] = shape[axis] * count
    result = OPERATOR(first, second, bias, *settings._replace(shape=shape, groups=groups))
    return result.unflatten(axis, (count, settings.shape[axis])), axis


def _autocast(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Any:
    """For stored programs. The public functions have cast already."""
    tensors = [None if t is None else t.to(autocast_dtype(t)) for t in (first, second, bias)]
    with private.without_autocast():
        return OPERATOR(*tensors, *args)


def _standard(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    from convolt.ops.standard.conv import convolution

    return convolution(task_of(first.shape, second.shape, Settings(*args)), first, second, bias)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    standard=_standard,
    compiled=packed_call,
)
for _key in ("AutocastCPU", "AutocastCUDA"):
    library.LIBRARY.impl(OPERATOR, _autocast, _key)
