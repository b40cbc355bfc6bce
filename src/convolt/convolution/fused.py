"""A convolution with an epilogue, a stream's history or 8-bit operands, as one operator.

It has no derivatives of its own. Where they are recorded, an eager call fuses as much as backward
can do without. The rest is the linear operator followed by torch's, whose rules hold to any order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convolt.compat.private import in_forward_mode
from convolt.convolution import op
from convolt.convolution.bound import as_convolution, gradients_needed
from convolt.convolution.problem import Pass, Task
from convolt.core import library
from convolt.core.activations import (
    activated,
    input_gradient,
    read_activation,
    result_gives_derivative,
)
from convolt.core.arguments import check_alike, check_device
from convolt.core.dispatch import (
    any_records_derivatives,
    autocast,
    is_differentiated,
    tensors_among,
)
from convolt.core.dtypes import FLOATS, LARGEST, MOST_INT8_TERMS, RESULT_DTYPES
from convolt.core.epilogue import Epilogue, epilogue_by_torch, working_dtype
from convolt.core.geometry import ceil_div
from convolt.core.plans import find, run

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "fused_convolution(Tensor first, Tensor second, Tensor? bias, Tensor? scale, Tensor? residual,"
    f" Tensor? history, str? activation, ScalarType? out_dtype, {op.SETTINGS_SCHEMA}) -> Tensor"
)

# The two that a pass reads, a stream's history, and the epilogue
Tensors = tuple[Tensor, Tensor, Tensor | None, Epilogue[Tensor]]

_OPERAND_DTYPES = (*FLOATS, *LARGEST)


def fused_settings(task: Task, epilogue: Epilogue[Tensor]) -> tuple[Any, ...]:
    """What a plan depends on apart from the tensors."""
    return task, epilogue.activation, epilogue.norm and epilogue.norm.eps, epilogue.out_dtype


def run_fused(task: Task, options: str, tensors: Tensors, out: Tensor | None = None) -> Tensor:
    """On plain tensors that have been checked."""
    first, second, history, epilogue = tensors
    operands = first, second, out, history, *epilogue.terms
    plan = find(op.plan_fused, fused_settings(task, epilogue), options, operands)
    result: Tensor = run(plan, operands)
    return result


def convolve_fused(task: Task, options: str, tensors: Tensors, direct: bool) -> Any:
    """Run a task whose tensors have been checked. `direct`: none of them needs the dispatcher."""
    first, second, history, epilogue = tensors
    if not direct and epilogue.norm is None:
        settings = op.settings_of(task, options, first, second)
        return op.call_operator(OPERATOR, *schema_arguments(tensors), *settings)
    present = tensors_among((first, second, history, *epilogue.terms))
    if direct and not any_records_derivatives(present):
        return run_fused(task, options, tensors)
    if in_forward_mode() or history is not None or not _only_adds(first, epilogue):
        return _composed(task, options, tensors)
    if not result_gives_derivative(epilogue.activation):  # so its input has to be written
        sums = first, second, None, epilogue._replace(activation=None)
        return activated(convolve_fused(task, options, sums, direct), epilogue.activation)
    if epilogue.residual is None and epilogue.activation is None:
        return op.convolve(task, options, first, second, epilogue.bias)

    # The first node takes the fused result for the bare convolution; the second makes up for that.
    operands = first, second, epilogue.bias
    wanted = op.Wanted(
        task, options, gradients_needed(*operands), (first.stride(), second.stride())
    )
    result = as_convolution(lambda: run_fused(task, options, tensors), wanted, *operands)
    return _FusedDerivatives.apply(result, epilogue.residual, epilogue.activation)


def _only_adds(first: Tensor, epilogue: Epilogue[Tensor]) -> bool:
    """Whether the activation's input has the same gradient as the bare convolution."""
    dtypes = {tensor.dtype for tensor in tensors_among((first, *epilogue.terms))}
    return (
        epilogue.scale is None
        and epilogue.norm is None
        and dtypes == {epilogue.result_dtype(first.dtype)}
        and first.dtype in FLOATS
    )


class _FusedDerivatives(library.Derivatives):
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
        if ctx.activation is not None:
            grad = input_gradient(ctx.activation, grad, ctx.saved_tensors[0], is_result=True)
        return grad, grad if ctx.needs_input_grad[1] else None, None


def _composed(task: Task, options: str, tensors: Tensors) -> Tensor:
    first, second, history, epilogue = tensors
    result_dtype = epilogue.result_dtype(first.dtype)
    dtype = working_dtype(first.dtype, result_dtype, scaled=epilogue.scale is not None)
    input, bias = first.to(dtype), None
    if history is not None:
        task = _on_joined_input(task, history.shape[2])
        input = torch.cat([history.to(dtype), input], 2)
    if epilogue.scale is None and epilogue.bias is not None:
        bias, epilogue = epilogue.bias.to(dtype), epilogue._replace(bias=None)
    result = op.convolve(task, options, input, second.to(dtype), bias)
    return epilogue_by_torch(result, epilogue, result_dtype)


def _on_joined_input(task: Task, frames: int) -> Task:
    """The same task, with so many frames of its padding as part of its input."""
    geometry = task.geometry
    batch, channels, length, *size = geometry.input
    before, *others = geometry.window.before
    window = replace(geometry.window, before=(before - frames, *others))
    joined = replace(geometry, window=window, input=(batch, channels, frames + length, *size))
    return task._replace(geometry=joined)


def schema_arguments(tensors: Tensors) -> tuple[Any, ...]:
    first, second, history, epilogue = tensors
    return first, second, *epilogue.terms, history, epilogue.activation, epilogue.out_dtype


def read_schema(args: Sequence[Any]) -> tuple[Tensors, op.SchemaArguments]:
    first, second, bias, scale, residual, history, activation, out_dtype, *settings = args
    epilogue = Epilogue(bias, scale, residual, activation, None, out_dtype)
    return (first, second, history, epilogue), op.read_settings(settings)


def _kernel(*args: Any) -> Any:
    tensors, settings = read_schema(args)
    first, second, bias = args[:3]
    check_alike("second", second, "first", first)
    task = op.checked_task(
        first.shape, second.shape, None if bias is None else bias.shape, *settings
    )
    check_fused(task, tensors)
    return library.as_new(run_fused(task, settings.resolved_options(), tensors))


def _fake(*args: Any) -> Tensor:
    (first, _, _, epilogue), settings = read_schema(args)
    like = first.new_empty(0, dtype=epilogue.result_dtype(first.dtype))
    return library.empty(like, settings.shape, settings.channels_last)


def _decomposed(*args: Any) -> Tensor:
    tensors, settings = read_schema(args)
    task = op.task_of(args[0].shape, args[1].shape, settings)
    return _composed(task, settings.resolved_options(), tensors)


def _autocast(*args: Any) -> tuple[Any, ...]:
    """The two that the pass reads, and the history."""
    return *map(autocast, args[:2]), *args[2:5], autocast(args[5]), *args[6:]


def _differentiate(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    return _decomposed(*args) if is_differentiated(tensors_among(args)) else compute()


def check_fused(task: Task, tensors: Tensors) -> None:
    """They have torch's axes."""
    first, _, history, (bias, scale, residual, activation, _, out_dtype, _) = tensors
    shape = task.geometry.shape(task.computes)
    if task.computes is Pass.WEIGHT_GRAD or first.dtype not in _OPERAND_DTYPES:
        raise TypeError(
            f"input is {first.dtype}, but scale, residual, activation and out_dtype are for "
            f"convolutions of {_names(_OPERAND_DTYPES)}; convert it, or leave them away."
        )
    read_activation(activation)  # a direct call of the operator may bring any string
    if out_dtype is not None and out_dtype not in RESULT_DTYPES:
        raise TypeError(f"out_dtype={out_dtype!r} is not one of {_names(RESULT_DTYPES)}.")
    _check_term("bias", bias, first, (*FLOATS, torch.int32))
    _check_term("scale", scale, first, FLOATS)
    _check_term("residual", residual, first, (*FLOATS, torch.int8, torch.int32))
    if scale is not None and scale.numel() != 1 and tuple(scale.shape) != (shape[1],):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; pass one number, or one value per output "
            f"channel, ({shape[1]},)."
        )
    if residual is not None and tuple(residual.shape) != shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)}; pass one of shape {shape}.")
    if history is not None:
        _check_history(task, first, history)
    if first.dtype is torch.int8 and (terms := _count_terms(task)) > MOST_INT8_TERMS:
        raise ValueError(
            f"weight of shape {task.geometry.weight} sums up to {terms} int8 MACs for one "
            f"result, and more than {MOST_INT8_TERMS} could overflow int32; split the channels "
            "over several calls, or convert the tensors to a floating-point dtype."
        )


def _names(dtypes: tuple[torch.dtype, ...]) -> str:
    return ", ".join([str(dtype) for dtype in dtypes])


def _check_term(
    name: str, tensor: Tensor | None, first: Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; convert it to one of {_names(dtypes)}.")
    check_device(name, tensor, "input", first)


def _check_history(task: Task, first: Tensor, history: Tensor) -> None:
    check_alike("history", history, "input", first)
    window, input = task.geometry.window, task.geometry.input
    fits = (
        task.computes is Pass.FORWARD
        and history.dim() == len(input)
        and tuple(history.shape) == (*input[:2], history.shape[2], *input[3:])
        and 0 < history.shape[2] <= window.before[0]
        and window.mode[0] == "zeros"
    )
    if not fits:
        raise ValueError(
            f"history of shape {tuple(history.shape)} cannot precede an input of shape {input} "
            f"under {window}; it must fit the zero padding before the first spatial axis."
        )


def _count_terms(task: Task) -> int:
    """The most MACs in one result."""
    geometry, window = task.geometry, task.geometry.window
    if task.computes is Pass.FORWARD:
        return math.prod(geometry.weight[1:])
    terms = geometry.weight[0] // geometry.groups
    for axis, mode in enumerate(window.mode):
        stride, padding = window.stride[axis], window.before[axis] + max(window.after[axis], 0)
        terms *= ceil_div(window.kernel[axis], stride // math.gcd(stride, window.dilation[axis]))
        if mode != "zeros":  # a pixel also gets the sums of the padding pixels that repeat it
            terms *= 1 + padding
    return terms


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=None,
    onnx=_decomposed,
    autocast=_autocast,
)
library.LIBRARY.impl(OPERATOR, _decomposed, "FuncTorchBatched")
library.count_macs(OPERATOR, op.count_macs)
