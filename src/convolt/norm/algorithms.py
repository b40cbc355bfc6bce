"""The algorithms of a norm's two passes."""

import functools
import math
from typing import Any

from torch import Tensor

from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.devices import why_no_triton
from convolt.core.views import LONGEST_AXIS
from convolt.norm import torch_ops
from convolt.norm.problem import Backward, Normalization, NormProblem, Over, Terms


class Triton(Algorithm[NormProblem]):
    name = "triton"

    def why_not(self, problem: NormProblem) -> str | None:
        batch, channels, *size = problem.input.shape
        positions = math.prod(size)
        if problem.norm.over is Over.GROUP:  # each sample's channels have partial sums of their own
            channels *= batch
        else:
            positions *= batch
        if max(positions, channels) > LONGEST_AXIS:
            return "needs at most 2^30 channels, and as many elements in each"
        dtypes = (each.dtype for each in problem.operands.values() if each)
        return why_no_triton(problem.device, *dtypes)

    def prepare(self, problem: NormProblem, config: None) -> Program:
        from convolt.norm.gpu import backward, forward
        from convolt.runtime.recorder import record

        lower: Any = backward.lower if isinstance(problem, Backward) else forward.lower
        return record(problem, lower)


class Torch(Algorithm[NormProblem]):
    """For a kernel that fails to compile. Other calls go to `torch_ops` without a plan."""

    name = "torch"

    def prepare(self, problem: NormProblem, config: None) -> Program:
        fill: Any = _backward if isinstance(problem, Backward) else _forward
        return Program(allocating(problem, functools.partial(fill, problem.norm)))


ALGORITHMS = (Triton(), Torch())


def _forward(norm: Normalization, *tensors: Any) -> None:
    *given, output, statistics = tensors
    output.copy_(torch_ops.normalized(norm, Terms(*given), output.dtype))
    if statistics is not None:
        statistics.copy_(torch_ops.statistics(norm, given[0]))


def _backward(norm: Normalization, input: Tensor, grad: Tensor, *tensors: Any) -> None:
    weight, bias, residual, rectified, _, running_mean, running_var, *results = tensors
    terms = Terms(input, weight, bias, residual, running_mean, running_var)
    needs = [each is not None for each in results]
    grads = torch_ops.gradients(norm, needs, grad, terms, rectified)
    for result, found in zip(results, grads, strict=True):
        if result is not None:
            result.copy_(found)
