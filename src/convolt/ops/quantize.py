"""Quantising an activation by its own peak."""

import torch
from torch import Tensor

from convolt.algorithms.torch_epilogue import rounded
from convolt.ops.routing import runs_directly
from convolt.planning.quantize import quantize_by_kernels
from convolt.problems.epilogue import LARGEST, SMALLEST_PEAK
from convolt.runtime.devices import describe


def quantized(
    input: Tensor, history: Tensor | None, weight_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """History and input as one channels-last tensor of `dtype`, and its step times `weight_scale`.

    A NaN or Inf makes that scale NaN, since int8 could not carry it.
    """
    if runs_directly(input, history, weight_scale) and describe(input.device).capability:
        return quantize_by_kernels(input, history, weight_scale, dtype)
    # A compiler can fuse these with the operators that produce the input.
    values = (input if history is None else torch.cat([history, input], 2)).float()
    peak = values.abs().amax().clamp(min=SMALLEST_PEAK)
    step = torch.where(peak.isinf(), torch.nan, peak / LARGEST[dtype])
    levels = rounded(values * (LARGEST[dtype] / peak), dtype)
    return levels.movedim(1, -1).contiguous().movedim(-1, 1), step * weight_scale
