"""Narrow groups, merged into groups that fill the tensor cores."""

from collections.abc import Mapping
from typing import Any

from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.layer import Layer
from convolt.problems.conv import ConvProblem
from convolt.runtime.program import Program

_MERGED_CHANNELS = 64  # the rows of one tensor-core instruction, and a cache line of halves


class BlockDiagonal(ImplicitGemm):
    """Neighbouring groups count as one, whose weight is zero between them."""

    name = "block_diagonal"

    def why_not(self, problem: ConvProblem) -> str | None:
        channels = max(problem.group_in_channels, problem.group_out_channels)
        if _members(problem.groups, channels) == 1:
            return f"needs several groups that fit {_MERGED_CHANNELS} channels together"
        return super().why_not(problem)

    def candidates(self, program: Program, layer: Layer) -> Mapping[Any, float]:
        from convolt.algorithms.lowering.groups import merged_groups

        with merged_groups(program, layer, _layer_members(layer)) as merged:
            return super().candidates(program, merged)

    def lower(self, program: Program, layer: Layer, config: Any) -> None:
        from convolt.algorithms.lowering.groups import merged_groups

        with merged_groups(program, layer, _layer_members(layer)) as merged:
            super().lower(program, merged, config)


def _layer_members(layer: Layer) -> int:
    return _members(layer.groups, max(layer.in_channels, layer.out_channels))


def _members(groups: int, channels: int) -> int:
    """How many groups become one."""
    return next(n for n in range(max(_MERGED_CHANNELS // channels, 1), 0, -1) if groups % n == 0)
