"""Algorithms that rewrite a layer's views until the implicit GEMM's kernels suit it."""

from collections.abc import Iterator
from contextlib import contextmanager

from convolt.convolution.gemm import ImplicitGemm, Lowering
from convolt.convolution.layer import LayerViews, why_not_padded
from convolt.convolution.problem import ConvProblem, Pass
from convolt.core.geometry import ceil_div
from convolt.runtime.recorder import Recorder

_MERGED_CHANNELS = 64  # the rows of one tensor-core instruction, and a cache line of halves
_MOST_CHANNELS = 128  # on the narrower side; wider layers fill the tensor cores as they are
_LONGEST_SPAN = 512  # since the band holds a weight for every pixel that a block reads
_LONGEST_STRIDE = 64  # since a block holds whole strides, in the rows of one tile
_FEWEST_SUMMED = 16  # channels; fewer are read as windows, which phases would have to share
_SPLIT_CHANNELS = 64  # a part of a sum is a multiple of one full step
_SPLIT_TILE = 128  # results a side


class Pointwise(ImplicitGemm):
    """Each input pixel meets at most one tap, so the input is already the product's operand.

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

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        from convolt.convolution.rewrites.channels import taps_as_channels

        with taps_as_channels(recorder, layer) as wide, super().lowering(recorder, wide) as found:
            yield found


class BlockDiagonal(ImplicitGemm):
    """Neighbouring groups count as one, whose weight is zero between them."""

    name = "block_diagonal"

    def why_not(self, problem: ConvProblem) -> str | None:
        channels = max(problem.group_in_channels, problem.group_out_channels)
        if _members(problem.groups, channels) == 1:
            return f"needs several groups that fit {_MERGED_CHANNELS} channels together"
        return super().why_not(problem)

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        from convolt.convolution.rewrites.channels import merged_groups

        members = _members(layer.groups, max(layer.in_channels, layer.out_channels))
        with (
            merged_groups(recorder, layer, members) as wide,
            super().lowering(recorder, wide) as found,
        ):
            yield found


def _members(groups: int, channels: int) -> int:
    """How many groups become one."""
    return next(n for n in range(max(_MERGED_CHANNELS // channels, 1), 0, -1) if groups % n == 0)


class SplitK(ImplicitGemm):
    """For a layer with fewer tiles than SMs: parts of its summed channels count as groups.

    Its workspace holds their unrounded sums. A weight gradient is split over pixels in any case.
    """

    name = "split_k"

    def why_not(self, problem: ConvProblem) -> str | None:
        if problem.groups > 1:
            return f"needs one group, got {problem.groups}"
        if problem.computes is not Pass.WEIGHT_GRAD:
            summed = problem.inputs[0].shape[1]
            if summed % _SPLIT_CHANNELS or summed == _SPLIT_CHANNELS:
                return (
                    f"needs to sum two or more blocks of {_SPLIT_CHANNELS} channels, got {summed}"
                )
        return super().why_not(problem)

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        from convolt.convolution.rewrites.channels import split_sums

        if layer.computes is Pass.WEIGHT_GRAD:
            with super().lowering(recorder, layer) as found:
                yield found
            return
        parts = _parts(layer, recorder.device.sm_count)
        with (
            split_sums(recorder, layer, parts) as split,
            super().lowering(recorder, split) as found,
        ):
            yield found


def _parts(layer: LayerViews, sm_count: int) -> int:
    """The most that leave each tile an SM of its own, or else the fewest."""
    blocks, rows = layer.source.shape[1] // _SPLIT_CHANNELS, layer.target.shape[1]
    tiles = ceil_div(rows, _SPLIT_TILE) * ceil_div(layer.target.numel // rows, _SPLIT_TILE)
    counts = [n for n in range(2, blocks + 1) if blocks % n == 0]
    return max((n for n in counts if n * tiles <= sm_count), default=counts[0])


class Banded(ImplicitGemm):
    """Its workspace holds the banded weights, and padded copies of operands with few channels."""

    name = "banded"

    def why_not(self, problem: ConvProblem) -> str | None:
        window, channels = problem.window, problem.fewest_channels
        if channels > _MOST_CHANNELS:
            return f"needs up to {_MOST_CHANNELS} channels a group on one side, got {channels}"
        if window.span[-1] > _LONGEST_SPAN or window.stride[-1] > _LONGEST_STRIDE:
            return (
                f"needs a window of up to {_LONGEST_SPAN} pixels and a stride of up to "
                f"{_LONGEST_STRIDE} on the last axis"
            )
        is_strided = problem.computes is Pass.INPUT_GRAD and window.stride[-1] > 1
        if is_strided and problem.group_out_channels < _FEWEST_SUMMED:
            return f"needs {_FEWEST_SUMMED} output channels a group for a strided input gradient"
        return why_not_padded(problem) or super().why_not(problem)

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        from convolt.convolution.gemm.staging import written_out
        from convolt.convolution.rewrites import bands

        yield bands, written_out(recorder, layer.simplified(keep_batch=True))
