"""Layers with few channels, on tensor cores that are fed from registers and not shared memory.

`convolution.strips` says what a strip and a lane are.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from convolt.convolution.gemm import ImplicitGemm, Lowering
from convolt.convolution.layer import LayerViews, why_not_padded
from convolt.convolution.problem import ConvProblem, Pass
from convolt.core.dtypes import HALVES
from convolt.core.views import LONGEST_AXIS
from convolt.runtime.recorder import Recorder

_MOST_CHANNELS = 64  # on the narrower side; wider layers need shared memory to reuse their loads
_LONGEST_ROW = 32  # pixels of a window, since a row's taps are unrolled
_LONGEST_SPAN = 64  # on the other axes
_LONGEST_STRIDE = 8
_MOST_WEIGHTS = 2**22  # with the gaps of a dilation, since packing adds zeros to each
_MOST_ELEMENTS = 2**33  # keeps the number of CTAs within 31 bits


class StripGemm(ImplicitGemm):
    """Its workspace holds weights or partial sums, and any activation that needs transposing."""

    name = "strip_gemm"

    def why_not(self, problem: ConvProblem) -> str | None:
        window, channels = problem.window, problem.fewest_channels
        if channels > _MOST_CHANNELS:
            return f"needs up to {_MOST_CHANNELS} channels a group on one side, got {channels}"
        if problem.dtype not in HALVES and not problem.tf32:
            return f"needs float16, bfloat16 or TF32, got {problem.dtype}"
        if window.span[-1] > _LONGEST_ROW or max(window.span) > _LONGEST_SPAN:
            return f"needs windows of up to {_LONGEST_SPAN} pixels, {_LONGEST_ROW} on the last axis"
        if max(window.stride) > _LONGEST_STRIDE:
            return f"needs strides of up to {_LONGEST_STRIDE}"
        if problem.computes is Pass.INPUT_GRAD and window.stride[-1].bit_count() > 1:
            return "needs a power of two as the last stride of an input gradient"
        if math.prod((*problem.weight.shape[:2], *window.span)) > _MOST_WEIGHTS:
            return f"needs up to {_MOST_WEIGHTS} weights"
        for operand in (problem.input, problem.output):
            longest = max(operand.numel // operand.shape[1], *window.before)
            if operand.numel >= _MOST_ELEMENTS or longest >= LONGEST_AXIS // 2:
                return f"cannot index a tensor of shape {operand.shape}"
        return why_not_padded(problem) or super().why_not(problem)

    @contextmanager
    def lowering(self, recorder: Recorder, layer: LayerViews) -> Iterator[Lowering]:
        from convolt.convolution.gemm.staging import written_out
        from convolt.convolution.strip_gemm import tiles

        yield tiles, written_out(recorder, layer.simplified(keep_batch=True))
