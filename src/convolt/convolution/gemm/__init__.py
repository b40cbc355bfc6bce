"""Convolution as a matrix product whose patches are never written out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from convolt.convolution.layer import LayerViews, record_layer, why_no_kernels
from convolt.convolution.problem import ConvProblem, Pass
from convolt.core.algorithm import Algorithm, Config, Program
from convolt.core.views import LONGEST_AXIS
from convolt.runtime.recorder import Recorder


class ImplicitGemm(Algorithm[ConvProblem]):
    """Runs on tensor cores. Its workspace holds operands that the kernel cannot read in place."""

    name = "implicit_gemm"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        padded = map(sum, zip(problem.input.shape[2:], window.before, window.after, strict=True))
        longest = max(*padded, *problem.input.shape, math.prod(problem.weight.shape[1:]))
        if longest >= LONGEST_AXIS:
            return f"needs axes shorter than {LONGEST_AXIS}, got {longest}"
        return why_no_kernels(problem)

    def configs(self, problem: ConvProblem) -> Sequence[Config | None]:
        clocks = self.candidates(Recorder(problem.device), LayerViews.of(problem))
        return sorted(clocks, key=clocks.__getitem__)

    def prepare(self, problem: ConvProblem, config: Any) -> Program:
        return record_layer(problem, lambda recorder, layer: self.lower(recorder, layer, config))

    def candidates(self, recorder: Recorder, layer: LayerViews) -> Mapping[Any, float]:
        """Each configuration, with its likely time in clocks."""
        from convolt.convolution.gemm import forward, wgrad

        if layer.computes is Pass.WEIGHT_GRAD:
            layer = wgrad.with_wide_side_as_rows(recorder, layer)
            return wgrad.candidates(recorder, layer)
        return forward.candidates(recorder, layer)

    def lower(self, recorder: Recorder, layer: LayerViews, config: Any) -> None:
        from convolt.convolution.gemm import forward, wgrad

        if layer.computes is Pass.WEIGHT_GRAD:
            layer = wgrad.with_wide_side_as_rows(recorder, layer)
            wgrad.lower(recorder, layer, config)
        else:
            forward.lower(recorder, layer, config)
