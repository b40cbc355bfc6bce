"""A convolution with an epilogue, a stream's history or 8-bit operands, as one operator.

It has no derivatives of its own. Where they are recorded, it is the linear operator followed by
torch's, whose rules then hold to any order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.torch_epilogue import finish, working_dtype
from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.ops import library
from convolt.ops.conv import Convolution, call_operator, convolve
from convolt.ops.conv_settings import (
    SETTINGS_SCHEMA,
    Settings,
    checked_task,
    read_settings,
    settings_of,
    task_of,
)
from convolt.ops.fused_checks import check_fused
from convolt.ops.routing import any_records_derivatives, autocast_dtype, has_tangent
from convolt.planning.cache import execute
from convolt.planning.tasks import Fused, Task, check_alike
from convolt.problems.epilogue import FLOATS, LEAKY_SLOPE

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "fused_convolution(Tensor first, Tensor second, Tensor? bias, Tensor? scale, Tensor? residual,"
    f" Tensor? history, str? activation, ScalarType? out_dtype, {SETTINGS_SCHEMA}) -> Tensor"
)

_FUSED_ARGUMENTS = len(Fused().arguments)
_SLOPE_SHOWS_IN_RESULT = (None, "relu", "relu6", "leaky_relu")


def convolve_fused(
    task: Task,
    options: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    fused: Fused,
    direct: bool,
) -> Tensor:
    """Run a task whose tensors have been checked. `direct`: none of them needs the dispatcher."""
    if not direct and fused.norm is None:
        settings = settings_of(task, options, first, second)
        return call_operator(OPERATOR, first, second, bias, *fused.arguments, *settings)
    if direct and not any_records_derivatives(_present(first, second, bias, *fused.tensors)):
        return execute(task, options, first, second, bias, None, fused)
    if in_forward_mode() or not _result_gives_derivatives(first, bias, fused):
        return _composed(task, options, first, second, bias, fused)

    def compute(*_: object) -> Tensor:
        return execute(task, options, first, second, bias, None, fused)

    # The first node takes the finished values for the bare sums; the second makes up for that.
    result = Convolution.apply(first, second, bias, task, options, compute)
    return _Finished.apply(result, fused.residual, fused.activation)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _result_gives_derivatives(first: Tensor, bias: Tensor | None, fused: Fused) -> bool:
    """Whether backward needs no value from within the epilogue."""
    dtypes = {tensor.dtype for tensor in _present(first, bias, fused.residual)}
    return (
        fused.scale is None
        and fused.history is None
        and fused.norm is None
        and fused.activation in _SLOPE_SHOWS_IN_RESULT
        and dtypes == {fused.result_dtype(first, bias)}
        and first.dtype in FLOATS
    )


class _Finished(library.Derivatives):
    """The derivatives of a residual and an activation that `result` already holds."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, residual: Tensor | None, activation: str | None
    ) -> Tensor:
        ctx.activation = activation
        ctx.mark_dirty(result)
        if activation is not None:
            ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        aten = torch.ops.aten
        if ctx.activation == "relu":
            grad = aten.threshold_backward(grad, *ctx.saved_tensors, 0)
        elif ctx.activation == "relu6":
            grad = aten.hardtanh_backward(grad, *ctx.saved_tensors, 0, 6)
        elif ctx.activation == "leaky_relu":
            grad = aten.leaky_relu_backward(grad, *ctx.saved_tensors, LEAKY_SLOPE, True)
        return grad, grad if ctx.needs_input_grad[1] else None, None


def _composed(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None, fused: Fused
) -> Tensor:
    scale, residual, history, activation, _, norm = fused
    result_dtype = fused.result_dtype(first, bias)
    dtype = working_dtype(first.dtype, result_dtype, scaled=scale is not None)
    input = first.to(dtype)
    if history is not None:
        task = _on_joined_input(task, history.shape[2])
        input = torch.cat([history.to(dtype), input], 2)
    inner, outer = (bias, None) if scale is None else (None, bias)
    inner = None if inner is None else inner.to(dtype)
    sums = convolve(task, options, input, second.to(dtype), inner)
    return finish(sums, outer, scale, residual, activation, result_dtype, norm)


def _on_joined_input(task: Task, frames: int) -> Task:
    """The same task, with so many frames of its padding as part of its input."""
    geometry = task.geometry
    batch, channels, length, *size = geometry.input
    before, *others = geometry.window.before
    window = replace(geometry.window, before=(before - frames, *others))
    joined = replace(geometry, window=window, input=(batch, channels, frames + length, *size))
    return task._replace(geometry=joined)


def split(args: Sequence[Any]) -> tuple[Fused, Settings]:
    return Fused(*args[:_FUSED_ARGUMENTS]), read_settings(args[_FUSED_ARGUMENTS:])


def _kernel(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    fused, settings = split(args)
    check_alike("second", second, "first", first)
    task = checked_task(first.shape, second.shape, None if bias is None else bias.shape, *settings)
    check_fused(task, first, bias, fused)
    result = execute(task, settings.resolved_options(), first, second, bias, None, fused)
    return result.detach() if private.is_view(result) else result


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    fused, settings = split(args)
    like = first.new_empty(0, dtype=fused.result_dtype(first, bias))
    return library.empty(like, settings.shape, settings.channels_last)


def _decomposed(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    fused, settings = split(args)
    task = task_of(first.shape, second.shape, settings)
    return _composed(task, settings.resolved_options(), first, second, bias, fused)


def _differentiate(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if any_records_derivatives(tensors) or any(map(has_tangent, tensors)):
        return _decomposed(*args)
    return compute()


def _autocast(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Any:
    """For stored programs. The public functions have cast already."""
    fused, settings = split(args)
    if fused.history is not None:
        fused = fused._replace(history=fused.history.to(autocast_dtype(fused.history)))
    first, second = first.to(autocast_dtype(first)), second.to(autocast_dtype(second))
    with private.without_autocast():
        return OPERATOR(first, second, bias, *fused.arguments, *settings)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=None,
    standard=_decomposed,
)
library.LIBRARY.impl(OPERATOR, _decomposed, "FuncTorchBatched")
for _key in ("AutocastCPU", "AutocastCUDA"):
    library.LIBRARY.impl(OPERATOR, _autocast, _key)
