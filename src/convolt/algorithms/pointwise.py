"""Layers whose windows do not overlap, as plain matrix products."""

from collections.abc import Mapping
from typing import Any

from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.layer import Layer
from convolt.problems.conv import ConvProblem
from convolt.runtime.program import Program


class Pointwise(ImplicitGemm):
    """Each input cell meets at most one tap, so the input is already the product's operand.

    The pixels of a 1x1 layer merge into one axis, and a window's contiguous part into one run of
    channels. What is left runs on the implicit GEMM's kernels, which compile to a plain product.
    """

    name = "pointwise"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        axes = zip(window.kernel, window.stride, window.span, strict=True)
        if any(kernel != 1 and not kernel == stride == span for kernel, stride, span in axes):
            return (
                f"needs a kernel of 1, or equal to the stride and not dilated; got kernel "
                f"{window.kernel}, stride {window.stride}, dilation {window.dilation}"
            )
        if max(*window.before, *window.after) > 0:
            return f"needs no padding, got {window.before} before and {window.after} after"
        return super().why_not(problem)

    def candidates(self, program: Program, layer: Layer) -> Mapping[Any, float]:
        from convolt.algorithms.lowering.patches import taps_as_channels

        with taps_as_channels(program, layer) as product:
            return super().candidates(program, product)

    def lower(self, program: Program, layer: Layer, config: Any) -> None:
        from convolt.algorithms.lowering.patches import taps_as_channels

        with taps_as_channels(program, layer) as product:
            super().lower(program, product, config)
