"""Folding a weight, and the adjoint, which gives the weight's gradient from the folded one's.

Both sum in float32 or wider, and round once. In both, a NaN or Inf reaches all the taps between its
two channels. The definition asks that of a weight gradient, since its zero padding counts as input.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.compat.private import float32_precision, in_forward_mode
from convolt.convolution.subpixel.geometry import Folding
from convolt.core import library
from convolt.core.algorithm import Algorithm, Problem, Program, allocating
from convolt.core.devices import why_no_triton
from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.dtypes import sum_dtype
from convolt.core.options import current_options
from convolt.core.plans import Context, Plan, execute, first_that_applies
from convolt.core.views import Operand, View, lies_last
from convolt.memory_order.api import copied_by_torch

_MOST_TAPS = 128  # over which the kernel unrolls


@dataclass(frozen=True)
class FoldProblem(Problem):
    source: Operand
    target: Operand
    folding: Folding
    adjoint: bool  # whether the source is the folded one

    results = ("target",)

    @property
    def name(self) -> str:
        return "fold_weight_backward" if self.adjoint else "fold_weight"

    @property
    def operands(self) -> dict[str, Operand | None]:
        return {"source": self.source, "target": self.target}

    @property
    def taps(self) -> int:
        """Of both weights together."""
        return math.prod(self.folding.kernel) + math.prod(self.folding.folded_kernel)


class Triton(Algorithm[FoldProblem]):
    name = "triton"

    def why_not(self, problem: FoldProblem) -> str | None:
        if problem.taps > _MOST_TAPS:
            return f"needs at most {_MOST_TAPS} taps, folded ones included"
        if any(View.of("", each).is_wide for each in (problem.source, problem.target)):
            return "needs weights that 32-bit offsets cover"
        return why_no_triton(problem.device, problem.source.dtype, problem.target.dtype)

    def prepare(self, problem: FoldProblem, config: None) -> Program:
        from convolt.convolution.subpixel import gpu

        return gpu.prepare(problem)


class Torch(Algorithm[FoldProblem]):
    name = "torch"

    def prepare(self, problem: FoldProblem, config: None) -> Program:
        is_small = problem.taps <= _MOST_TAPS

        def fill(source: Tensor, target: Tensor) -> None:
            multiplies = is_small and source.is_cpu and _has_exact_cpu_matmul()
            compute = _by_matmul if multiplies else _by_torch
            target.copy_(compute(source, problem.folding, problem.adjoint))

        return Program(allocating(problem, fill))


def plan_fold(
    settings: tuple[Any, ...], context: Context, source: Operand, _: None
) -> Plan[FoldProblem]:
    """The settings are the folding, `adjoint`, and the target or else its dtype and order."""
    folding, adjoint, target = settings
    if not isinstance(target, Operand):
        target = Operand.dense(folding.shape(source.shape, adjoint=adjoint), *target)
    problem = FoldProblem(source, target, folding, adjoint, device=context.device)
    return first_that_applies(problem, (Triton(), Torch()), context.options)


def folded(
    weight: Tensor, folding: Folding, dtype: torch.dtype, channels_last: bool, adjoint: bool = False
) -> Tensor:
    """Differentiable, and traceable: a compiler fuses torch's operators into one kernel."""
    if not runs_directly(weight) or in_forward_mode():
        return copied_by_torch(_by_torch(weight, folding, adjoint).to(dtype), channels_last)
    settings = folding, adjoint, (dtype, channels_last)
    if records_derivatives(weight):
        return _Fold.apply(weight, settings)
    result: Tensor = execute(plan_fold, settings, current_options(), weight, None)
    return result


class _Fold(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, settings: tuple[Any, ...]) -> Any:
        folding, adjoint, _ = settings
        ctx.reverse = folding, weight.dtype, lies_last(weight), not adjoint
        return execute(plan_fold, settings, current_options(), weight, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return folded(grad, *ctx.reverse), None


def _by_torch(weight: Tensor, folding: Folding, adjoint: bool) -> Tensor:
    """One axis at a time. A matrix product would be subject to autocast and TF32."""
    rank, swapped = len(folding.kernel), _with_channels_swapped(weight, folding.groups)
    taps = swapped.movedim((0, 1), (-2, -1)).to(sum_dtype(weight.dtype)).contiguous()
    for axis in range(rank):
        matrix = _matrix(folding, axis, weight.device).to(taps.dtype)
        matrix = matrix.T if adjoint else matrix
        matrix = matrix.reshape(*matrix.shape, *[1] * (rank + 1 - axis))
        taps = (taps.unsqueeze(axis + 1) * matrix).sum(axis)
    return taps.movedim((-2, -1), (0, 1))


def _by_matmul(weight: Tensor, folding: Folding, adjoint: bool) -> Tensor:
    """Ten times as fast on a CPU."""
    taps = _with_channels_swapped(weight, folding.groups).flatten(2).contiguous()
    wide, axes = sum_dtype(weight.dtype), range(len(folding.kernel))
    matrix = functools.reduce(torch.kron, [_matrix(folding, a, taps.device).to(wide) for a in axes])
    sums = taps.to(wide) @ (matrix.T if adjoint else matrix)
    return sums.view(folding.shape(weight.shape, adjoint=adjoint))


def _has_exact_cpu_matmul() -> bool:
    return float32_precision("mkldnn", "matmul") in ("none", "ieee")


def _with_channels_swapped(weight: Tensor, groups: int) -> Tensor:
    outputs, inputs, *taps = weight.shape  # `is_grads_batched` knows no `flatten`
    grouped = weight.reshape(groups, outputs // groups, inputs, *taps)
    return grouped.transpose(1, 2).reshape(groups * inputs, outputs // groups, *taps)


def _matrix(folding: Folding, axis: int, device: torch.device) -> Tensor:
    """(taps, folded taps): whether the one is added to the other."""
    count = folding.kernel[axis]
    taps = torch.arange(count, device=device)
    starts = (taps if folding.flip else count - 1 - taps) * folding.steps[axis]
    places = torch.arange(folding.folded_kernel[axis], device=device) - starts[:, None]
    return (places >= 0) & (places < folding.factors[axis])
