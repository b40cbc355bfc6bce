"""Steering round inputs on which torch's CPU convolutions crash or return garbage.

`convolt check` found these in torch 2.13, and `tests/api/test_hard_cases.py` keeps examples.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.operand import Operand

_Step = Callable[..., Tensor]

_SHORTEST_SAFE_ROW = 5


def with_safe_operands(step: _Step, problem: ConvProblem, padded: Sequence[int]) -> _Step:
    """`step` calls torch, on an input of the `padded` shape."""
    if problem.device.torch_device.type != "cpu":
        return step
    window = problem.window
    if problem.computes is Pass.FORWARD:
        # oneDNN's channels-last kernel overruns on some strided rows of a few cells.
        if window.stride[-1] > 1 and min(padded[-1], problem.output.shape[-1]) < _SHORTEST_SAFE_ROW:
            return lambda a, b, bias: step(_channels_first(a), _channels_first(b), bias)
    elif problem.computes is Pass.WEIGHT_GRAD and problem.dtype is torch.bfloat16:
        # It also overruns with some dilations, and on some axes shorter than the window.
        is_short = any(cells < span for cells, span in zip(padded[2:], window.span, strict=True))
        if is_short or max(window.dilation) > 1:
            return lambda a, b, bias: step(a.float(), b.float(), bias).to(a.dtype)
    return step


def _channels_first(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the stride of a lone channel."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def with_usual_strides(step: _Step, problem: ConvProblem) -> _Step:
    """An odd stride on an axis of one cell can make torch and oneDNN disagree on the order."""
    if problem.device.torch_device.type != "cpu":
        return step
    first, second = map(_made_usual, problem.operands)

    def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        return step(first(a) if first else a, second(b) if second else b, *rest)

    return run if first or second else step


def _made_usual(operand: Operand) -> Callable[[Tensor], Tensor] | None:
    """Gives it a fresh tensor's strides. That takes a copy only where torch would make one."""
    shape = operand.shape
    usual = [Operand.dense(shape, channels_last=last).strides for last in (False, True)]
    if operand.strides in usual or 1 not in shape:
        return None
    for strides in usual:
        if same_cells(shape, operand.strides, strides):
            return lambda tensor: tensor.as_strided(shape, strides)
    strides = usual[operand.strides[1] < operand.strides[-1]]
    return lambda tensor: tensor.new_empty_strided(shape, strides).copy_(tensor)


def same_cells(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))
