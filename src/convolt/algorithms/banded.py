"""Thin layers and large depthwise kernels as banded matrix products."""

from collections.abc import Mapping
from typing import Any

from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.layer import Layer, why_not_padded
from convolt.problems.conv import ConvProblem, Pass
from convolt.runtime.program import Program

_MOST_CHANNELS = 128  # on the narrower side; wider layers fill the tensor cores as they are
_LONGEST_SPAN = 512  # since the band holds a weight for every cell that a block reads
_LONGEST_STRIDE = 64  # since a block holds whole strides, in the rows of one tile
_FEWEST_SUMMED = 16  # channels; fewer are read as windows, which phases would have to share


class Banded(ImplicitGemm):
    """Its workspace holds the banded weights, and padded copies of operands with few channels."""

    name = "banded"

    def why_not(self, problem: ConvProblem) -> str | None:
        window, channels = problem.window, problem.fewest_channels
        if channels > _MOST_CHANNELS:
            return f"needs up to {_MOST_CHANNELS} channels a group on one side, got {channels}"
        if window.span[-1] > _LONGEST_SPAN or window.stride[-1] > _LONGEST_STRIDE:
            return (
                f"needs a window of up to {_LONGEST_SPAN} cells and a stride of up to "
                f"{_LONGEST_STRIDE} on the last axis"
            )
        is_strided = problem.computes is Pass.INPUT_GRAD and window.stride[-1] > 1
        if is_strided and problem.group_out_channels < _FEWEST_SUMMED:
            return f"needs {_FEWEST_SUMMED} output channels a group for a strided input gradient"
        return why_not_padded(problem) or super().why_not(problem)

    def candidates(self, program: Program, layer: Layer) -> Mapping[Any, float]:
        from convolt.algorithms.lowering import bands

        return bands.candidates(program, layer)

    def lower(self, program: Program, layer: Layer, config: Any) -> None:
        from convolt.algorithms.lowering import bands

        bands.lower(program, layer, config)
