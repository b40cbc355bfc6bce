"""Quantising an activation or a weight by its own peak."""

import torch
from torch import Tensor

from convolt.algorithms.torch_epilogue import rounded
from convolt.compat.private import is_exporting
from convolt.ops import library
from convolt.ops.routing import is_transformed, runs_directly
from convolt.planning.fallback import fallback
from convolt.planning.quantize import quantize_input, quantize_weight
from convolt.problems.epilogue import LARGEST, SMALLEST_PEAK
from convolt.runtime.devices import describe

# Only for `torch.compile`, whose cache holds this schema: it must not change.
OPERATOR = library.define(
    "_quantize(Tensor input, Tensor? history, Tensor weight_scale, ScalarType dtype)"
    " -> (Tensor, Tensor)"
)


def quantized(
    input: Tensor, history: Tensor | None, weight_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """History and input as one channels-last tensor of `dtype`, and its step times `weight_scale`.

    A NaN or Inf makes that scale NaN, since int8 could not carry it.
    """
    if torch.compiler.is_dynamo_compiling() and not is_exporting() and not is_transformed():
        result: tuple[Tensor, Tensor] = OPERATOR(input, history, weight_scale, dtype)
        return result
    if runs_directly(input, history, weight_scale) and describe(input.device).capability:
        with fallback:
            return quantize_input(input, history, weight_scale, dtype)
    values = input if history is None else torch.cat([history, input], 2)
    levels, step = _by_torch(values, 0, dtype)
    return levels, step * weight_scale


def quantized_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weight as a channels-last tensor of `dtype`, and each output channel's step."""
    if runs_directly(weight) and describe(weight.device).capability:
        with fallback:
            return quantize_weight(weight, dtype)
    return _by_torch(weight, 1, dtype)


def _by_torch(values: Tensor, kept_axes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The levels, and a step for each index of the first `kept_axes`."""
    values = values.float()
    axes = list(range(kept_axes, values.dim()))
    peak = values.abs().amax(axes, keepdim=True).clamp(min=SMALLEST_PEAK)
    step = torch.where(peak.isinf(), torch.nan, peak / LARGEST[dtype])
    levels = rounded(values * (LARGEST[dtype] / peak), dtype)
    return levels.movedim(1, -1).contiguous().movedim(-1, 1), step.flatten()


def _fake(
    input: Tensor, history: Tensor | None, weight_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = list(input.shape)
    if history is not None:
        shape[2] += history.shape[2]
    levels = library.empty(input.new_empty(0, dtype=dtype), shape, True)
    return levels, weight_scale.new_empty(weight_scale.shape)


library.LIBRARY.impl(OPERATOR, quantized, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _fake, lib=library.LIBRARY)
