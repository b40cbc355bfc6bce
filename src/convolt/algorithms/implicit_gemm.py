"""Convolution as a matrix product whose patches are never written out."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from convolt.algorithms.base import Prepared
from convolt.algorithms.layer import LONGEST_AXIS, Layer, record, why_no_kernels
from convolt.problems.conv import ConvProblem, Pass
from convolt.runtime.program import Program


class ImplicitGemm:
    """Runs on tensor cores. Its workspace holds operands that the kernel cannot read in place."""

    name = "implicit_gemm"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        padded = map(sum, zip(problem.input.shape[2:], window.before, window.after, strict=True))
        longest = max(*padded, *problem.input.shape, math.prod(problem.weight.shape[1:]))
        if longest >= LONGEST_AXIS:
            return f"needs axes shorter than {LONGEST_AXIS}, got {longest}"
        return why_no_kernels(problem)

    def configs(self, problem: ConvProblem) -> Sequence[Hashable]:
        clocks = self.candidates(Program(problem.device), Layer.of(problem))
        return sorted(clocks, key=clocks.__getitem__)

    def prepare(self, problem: ConvProblem, config: Any) -> Prepared:
        return record(problem, lambda program, layer: self.lower(program, layer, config))

    def candidates(self, program: Program, layer: Layer) -> Mapping[Any, float]:
        """Each configuration, with its likely time in clocks."""
        from convolt.algorithms.lowering import gemm, gemm_weight_grad

        if layer.computes is Pass.WEIGHT_GRAD:
            layer = gemm_weight_grad.with_wide_side_as_rows(program, layer)
            return gemm_weight_grad.candidates(program, layer)
        return gemm.candidates(program, layer)

    def lower(self, program: Program, layer: Layer, config: Any) -> None:
        from convolt.algorithms.lowering import gemm, gemm_weight_grad

        if layer.computes is Pass.WEIGHT_GRAD:
            layer = gemm_weight_grad.with_wide_side_as_rows(program, layer)
            gemm_weight_grad.lower(program, layer, config)
        else:
            gemm.lower(program, layer, config)
