"""Thin layers and large depthwise kernels as banded matrix products."""

from collections.abc import Mapping
from typing import Any

from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.layer import Layer
from convolt.problems.conv import ConvProblem, Pass
from convolt.runtime.program import Program

_MOST_CHANNELS = 64  # on the narrower side; wider layers fill the tensor cores as they are
_LONGEST_SPAN = 512  # since the band holds a weight for every cell that a block reads
_STRIDES = (1, 2, 4, 8, 16)  # whose phases fill the rows of a tile


class Banded(ImplicitGemm):
    """Its workspace holds the banded weights, and padded copies of operands with few channels."""

    name = "banded"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        channels = min(problem.group_in_channels, problem.group_out_channels)
        if channels > _MOST_CHANNELS:
            return f"needs up to {_MOST_CHANNELS} channels a group on one side, got {channels}"
        if not window.pads_with_zeros:
            return f"needs zero padding, got {window.mode}"
        if max(window.span[-1], window.stride[-1]) > _LONGEST_SPAN:
            return f"needs a window and a stride of up to {_LONGEST_SPAN} cells on the last axis"
        stride = window.stride[-1]
        strides = _STRIDES if problem.group_out_channels >= 16 else (1,)
        if problem.computes is Pass.INPUT_GRAD and stride not in strides:
            return f"needs a last stride in {strides} for this input gradient, got {stride}"
        return super().why_not(problem)

    def widens_nonfinite(self, problem: ConvProblem) -> bool:
        return True  # along a block of the last axis

    def candidates(self, program: Program, layer: Layer) -> Mapping[Any, float]:
        from convolt.algorithms.lowering import bands

        return bands.candidates(program, layer)

    def lower(self, program: Program, layer: Layer, config: Any) -> None:
        from convolt.algorithms.lowering import bands

        bands.lower(program, layer, config)
