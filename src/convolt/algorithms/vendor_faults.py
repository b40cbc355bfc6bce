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


class CpuDetours:
    """The wrappers that one problem needs, and the bytes of the copies that they make."""

    def __init__(self, problem: ConvProblem, padded: Sequence[int]) -> None:
        """Torch gets an input of the `padded` shape."""
        self._problem = problem
        self._transposes = self._widens = False
        self._usual: list[tuple[int, ...] | None] = [None, None]
        if problem.device.torch_device.type != "cpu":
            return
        window, self._usual = problem.window, [_usual_strides(each) for each in problem.operands]
        if problem.computes is Pass.FORWARD and window.stride[-1] > 1:
            # oneDNN's channels-last kernel overruns on some strided rows of a few cells.
            self._transposes = min(padded[-1], problem.output.shape[-1]) < _SHORTEST_SAFE_ROW
        elif problem.computes is Pass.WEIGHT_GRAD and problem.dtype.itemsize == 2:
            # It also overruns with some dilations, and on some axes shorter than the window.
            is_short = any(n < span for n, span in zip(padded[2:], window.span, strict=True))
            self._widens = is_short or max(window.dilation) > 1

    @property
    def copied_bytes(self) -> int:
        problem, size = self._problem, self._problem.dtype.itemsize
        total = problem.result.numel * torch.float32.itemsize * self._widens
        for operand, usual in zip(problem.operands, self._usual, strict=True):
            moves = usual is not None and not same_cells(operand.shape, operand.strides, usual)
            first = Operand.dense(operand.shape, channels_last=False).strides
            turns = self._transposes and not same_cells(operand.shape, operand.strides, first)
            total += operand.numel * (
                (moves + turns) * size + self._widens * torch.float32.itemsize
            )
        return total

    def around_torch(self, step: _Step) -> _Step:
        if self._transposes:
            return lambda a, b, bias: step(_channels_first(a), _channels_first(b), bias)
        if self._widens:
            return lambda a, b, bias: step(a.float(), b.float(), bias).to(a.dtype)
        return step

    def around_all(self, step: _Step) -> _Step:
        first, second = self._usual

        def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
            return step(_restrided(a, first), _restrided(b, second), *rest)

        return run if first or second else step


def _channels_first(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the stride of a lone channel."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _usual_strides(operand: Operand) -> tuple[int, ...] | None:
    """An odd stride on an axis of one cell can make torch and oneDNN disagree on the order."""
    shape = operand.shape
    usual = [Operand.dense(shape, channels_last=last).strides for last in (False, True)]
    if operand.strides in usual or 1 not in shape:
        return None
    free = (strides for strides in usual if same_cells(shape, operand.strides, strides))
    return next(free, usual[operand.strides[1] < operand.strides[-1]])


def _restrided(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """It takes a copy only where torch would make one."""
    if strides is None:
        return tensor
    if same_cells(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def same_cells(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))
