"""Layers with one input channel a group, summed in registers."""

from collections.abc import Sequence
from typing import Any

from convolt.convolution import cpu
from convolt.convolution.layer import LayerViews, record_layer, why_no_kernels, why_not_padded
from convolt.convolution.problem import ConvProblem
from convolt.core.algorithm import Algorithm, Config, Program
from convolt.core.views import LONGEST_AXIS

_LONGEST_ROW = 64  # taps, or pixels of a stride, that the kernels unroll
_MOST_ELEMENTS = 2**32  # keeps the number of lanes within 31 bits


class Depthwise(Algorithm[ConvProblem]):
    """Needs no tensor cores. Its workspace holds weights, partial sums, or a transposed operand."""

    name = "depthwise"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        if problem.group_in_channels != 1:
            return f"needs one input channel a group, got {problem.group_in_channels}"
        if cpu.runs_on_cpu(problem):
            return cpu.why_not(problem)
        if max(window.kernel[-1], window.stride[-1]) > _LONGEST_ROW:
            return f"needs a kernel and a stride of up to {_LONGEST_ROW} on the last axis"
        for operand in (problem.input, problem.output):
            rows = operand.numel // operand.shape[-1]
            longest = max(*operand.shape, *window.before, *window.span)
            if rows * (operand.shape[-1] + 3) >= _MOST_ELEMENTS or longest >= LONGEST_AXIS // 2:
                return f"cannot index a tensor of shape {operand.shape}"
        return why_not_padded(problem) or why_no_kernels(problem)

    def configs(self, problem: ConvProblem) -> Sequence[Config | None]:
        if cpu.runs_on_cpu(problem):
            return (None,)
        from convolt.convolution.depthwise import gpu

        return gpu.candidates(LayerViews.of(problem))

    def prepare(self, problem: ConvProblem, config: Any) -> Program:
        if cpu.runs_on_cpu(problem):
            return cpu.prepare(problem)
        from convolt.convolution.depthwise import gpu

        return record_layer(problem, lambda recorder, layer: gpu.lower(recorder, layer, config))
