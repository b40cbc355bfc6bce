"""Algorithms that rewrite a layer's views until the implicit GEMM's kernels suit it."""

from collections.abc import Mapping
from typing import Any

from convolt.convolution.gemm import ImplicitGemm
from convolt.convolution.layer import LayerViews, why_not_padded
from convolt.convolution.problem import ConvProblem, Pass
from convolt.runtime.recorder import Recorder

_MERGED_CHANNELS = 64  # the rows of one tensor-core instruction, and a cache line of halves


_MOST_CHANNELS = 128  # on the narrower side; wider layers fill the tensor cores as they are
_LONGEST_SPAN = 512  # since the band holds a weight for every cell that a block reads
_LONGEST_STRIDE = 64  # since a block holds whole strides, in the rows of one tile
_FEWEST_SUMMED = 16  # channels; fewer are read as windows, which phases would have to share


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

    def candidates(self, recorder: Recorder, layer: LayerViews) -> Mapping[Any, float]:
        from convolt.convolution.rewrites.channels import taps_as_channels

        with taps_as_channels(recorder, layer) as product:
            return super().candidates(recorder, product)

    def lower(self, recorder: Recorder, layer: LayerViews, config: Any) -> None:
        from convolt.convolution.rewrites.channels import taps_as_channels

        with taps_as_channels(recorder, layer) as product:
            super().lower(recorder, product, config)


class BlockDiagonal(ImplicitGemm):
    """Neighbouring groups count as one, whose weight is zero between them."""

    name = "block_diagonal"

    def why_not(self, problem: ConvProblem) -> str | None:
        channels = max(problem.group_in_channels, problem.group_out_channels)
        if _members(problem.groups, channels) == 1:
            return f"needs several groups that fit {_MERGED_CHANNELS} channels together"
        return super().why_not(problem)

    def candidates(self, recorder: Recorder, layer: LayerViews) -> Mapping[Any, float]:
        from convolt.convolution.rewrites.channels import merged_groups

        with merged_groups(recorder, layer, _layer_members(layer)) as merged:
            return super().candidates(recorder, merged)

    def lower(self, recorder: Recorder, layer: LayerViews, config: Any) -> None:
        from convolt.convolution.rewrites.channels import merged_groups

        with merged_groups(recorder, layer, _layer_members(layer)) as merged:
            super().lower(recorder, merged, config)


def _layer_members(layer: LayerViews) -> int:
    return _members(layer.groups, max(layer.in_channels, layer.out_channels))


def _members(groups: int, channels: int) -> int:
    """How many groups become one."""
    return next(n for n in range(max(_MERGED_CHANNELS // channels, 1), 0, -1) if groups % n == 0)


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

    def candidates(self, recorder: Recorder, layer: LayerViews) -> Mapping[Any, float]:
        from convolt.convolution.rewrites import bands

        return bands.candidates(recorder, layer)

    def lower(self, recorder: Recorder, layer: LayerViews, config: Any) -> None:
        from convolt.convolution.rewrites import bands

        bands.lower(recorder, layer, config)
