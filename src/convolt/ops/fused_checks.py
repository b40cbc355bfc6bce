"""What a fused convolution asks of its tensors, which here have torch's axes."""

import math

import torch
from torch import Tensor

from convolt.planning.tasks import Fused, Task, check_alike, check_device
from convolt.problems.conv import Pass
from convolt.problems.epilogue import (
    ACTIVATIONS,
    FLOATS,
    LARGEST,
    MOST_INT8_TERMS,
    RESULT_DTYPES,
)
from convolt.problems.integers import ceil_div

_OPERAND_DTYPES = (*FLOATS, *LARGEST)


def check_fused(task: Task, first: Tensor, bias: Tensor | None, fused: Fused) -> None:
    scale, residual, history, activation, out_dtype = fused.arguments
    shape = task.geometry.shape(task.computes)
    if task.computes is Pass.WEIGHT_GRAD or first.dtype not in _OPERAND_DTYPES:
        raise TypeError(
            f"input is {first.dtype}, but scale, residual, activation and out_dtype are for "
            f"convolutions of {_names(_OPERAND_DTYPES)}; convert it, or leave them away."
        )
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(
            f"activation={activation!r} is unknown; pass None or one of {', '.join(ACTIVATIONS)}."
        )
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
            f"weight of shape {task.geometry.weight} sums up to {terms} int8 products for one "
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
    """The most products that one result sums."""
    geometry, window = task.geometry, task.geometry.window
    if task.computes is Pass.FORWARD:
        return math.prod(geometry.weight[1:])
    terms = geometry.weight[0] // geometry.groups
    for axis, mode in enumerate(window.mode):
        stride, padding = window.stride[axis], window.before[axis] + max(window.after[axis], 0)
        terms *= ceil_div(window.kernel[axis], stride // math.gcd(stride, window.dilation[axis]))
        if mode != "zeros":  # a cell also gets the sums of the padding cells that repeat it
            terms *= 1 + padding
    return terms
