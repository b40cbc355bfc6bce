"""Implicit GEMM: convolution as a matrix product whose patches are never written out.

`forward` and `wgrad` each hold a kernel and its launcher. `product` states the GEMM that `forward`
computes, `tiles` ranks its configs, `staging` makes operands readable, and `loads` and `stores`
move tiles.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from convolt.convolution.layer import LayerViews, record_layer, why_no_kernels
from convolt.convolution.problem import ConvProblem, Pass
from convolt.core.algorithm import Algorithm, Config, Program
from convolt.core.views import LONGEST_AXIS
from convolt.runtime.recorder import Recorder

# A module and the layer to give it. Its `candidates` maps each config to a likely time in clocks,
# and its `lower` records the launches of one.
Lowering = tuple[ModuleType, LayerViews]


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
        clocks = self.clocks(problem)
        return sorted(clocks, key=clocks.__getitem__)

    def clocks(self, problem: ConvProblem) -> dict[Config | None, float]:
        """The likely time of each config's GEMM."""
        trial = Recorder(problem.device)
        with self.lowering(trial, LayerViews.of(problem)) as (module, layer):
            return dict(module.candidates(trial, layer))

    def prepare(self, problem: ConvProblem, config: Any) -> Program:
        return record_layer(problem, lambda recorder, layer: self.lower(recorder, layer, config))

    def lower(self, recorder: Recorder, layer: LayerViews, config: Any) -> None:
        with self.lowering(recorder, layer) as (module, rewritten):
            module.lower(recorder, rewritten, config)

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        """Where a subclass rewrites the layer. It may record copies before the block and after."""
        from convolt.convolution.gemm import forward, wgrad

        if layer.computes is Pass.WEIGHT_GRAD:
            yield wgrad, wgrad.with_wide_side_as_rows(recorder, layer)
        else:
            yield forward, layer
