"""Steering round inputs on which torch's convolutions crash or return garbage.

`convolt check` found these in torch 2.11 and 2.13. `tests/api/test_hard_cases.py` keeps examples.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.algorithms.steps import Step, step_dtype
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.operand import Operand, same_cells

_SHORTEST_SAFE_ROW = 5
_HALVES = (torch.float16, torch.bfloat16)


class _Fix(NamedTuple):
    """What is done to an operand before anything else."""

    run: Callable[[Tensor], Tensor]
    copies: bool


_CLONE = _Fix(torch.clone, copies=True)


def has_16_bit_cpu_sums(problem: ConvProblem) -> bool:
    return problem.device.torch_device.type == "cpu" and step_dtype(problem) in _HALVES


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch gives it this 16-bit dtype, on this processor."""
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_supported is not None and bool(is_supported())


class Detours:
    """The wrappers that one problem needs, and the bytes of the copies that they make."""

    def __init__(self, problem: ConvProblem, padded: Sequence[int], *, widens: bool) -> None:
        """Torch gets an input of the `padded` shape; in float32 if the caller `widens` it."""
        self._problem = problem
        self._transposes = False
        self.dtype = torch.float32 if widens else step_dtype(problem)  # in which torch computes
        if problem.device.torch_device.type != "cpu":
            # Some of cuDNN's gradients load vectors wherever a tensor starts, and fault.
            self._fixes = [None if each.aligned else _CLONE for each in problem.operands]
            return
        window, self._fixes = problem.window, [_made_usual(each) for each in problem.operands]
        if problem.computes is Pass.FORWARD and window.stride[-1] > 1:
            # oneDNN's channels-last kernel overruns on some strided rows of a few cells.
            self._transposes = min(padded[-1], problem.output.shape[-1]) < _SHORTEST_SAFE_ROW
        if self.dtype in _HALVES and problem.computes is not Pass.INPUT_GRAD:
            # Its 16-bit kernels fail there in either order, on some axes shorter than the window,
            # and in some dilated weight gradients.
            is_short = any(n < span for n, span in zip(padded[2:], window.span, strict=True))
            is_dilated = problem.computes is Pass.WEIGHT_GRAD and max(window.dilation) > 1
            if self._transposes or is_short or is_dilated:
                self.dtype = torch.float32

    @property
    def copied_bytes(self) -> int:
        problem, total = self._problem, 0
        for operand, fix in zip(problem.operands, self._fixes, strict=True):
            moves = fix is not None and fix.copies
            first = Operand.dense(operand.shape, channels_last=False).strides
            turns = self._transposes and not same_cells(operand.shape, operand.strides, first)
            total += operand.numel * (moves * problem.dtype.itemsize + turns * self.dtype.itemsize)
        return total

    def around_torch(self, step: Step) -> Step:
        def transposing(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
            return step(_channels_first(a), _channels_first(b), bias)

        return transposing if self._transposes else step

    def around_all(self, step: Step) -> Step:
        first, second = self._fixes

        def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
            return step(first.run(a) if first else a, second.run(b) if second else b, *rest)

        return run if first or second else step


def _channels_first(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the stride of a lone channel."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _made_usual(operand: Operand) -> _Fix | None:
    """An odd stride on an axis of one cell can make torch and oneDNN disagree on the order."""
    shape = operand.shape
    usual = [Operand.dense(shape, channels_last=last).strides for last in (False, True)]
    if operand.strides in usual or 1 not in shape:
        return None
    if alike := [each for each in usual if same_cells(shape, operand.strides, each)]:
        return _Fix(lambda tensor: tensor.as_strided(shape, alike[0]), copies=False)
    strides = usual[operand.strides[1] < operand.strides[-1]]  # torch would copy it in any case
    return _Fix(lambda tensor: tensor.new_empty_strided(shape, strides).copy_(tensor), copies=True)
