"""Deciding whether a blur is right."""

import math

import torch
from torch import Tensor

from convolt.filters.reference import gaussian_window, separable_filter
from convolt.tools.bench.blur_inputs import BlurInput

# The largest `error` of a right result, for values from 0 to 1. Integers may be one level out.
_TOLERANCES = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 1e-5,
    torch.float64: 2**-32,
}

# The reference takes a CPU seconds for one large image.
_CHECKED_SAMPLES = {"cuda": 16, "cpu": 2}


def error(source: BlurInput, result: Tensor | list[Tensor]) -> float:
    """The largest difference from float64, in samples spread from the first to the last.

    `result` has its axes in memory order, as convolt's call gives them. A NaN counts as infinite.
    """
    layer, samples = source.layer, list(source.batch)
    results = [source.logical(each) for each in result]
    if [each.shape for each in results] != [each.shape for each in samples]:
        return math.inf
    count = min(_CHECKED_SAMPLES[samples[0].device.type], len(samples))
    sigmas, errors = layer.sigmas, []
    for index in torch.linspace(0, len(samples) - 1, count).round().int().tolist():
        windows = [gaussian_window(sigmas[index], layer.kernel_size)] * layer.rank
        exact = separable_filter(samples[index], windows, ["reflect"] * layer.rank)
        expected = exact if samples[index].is_floating_point() else exact.round()
        errors.append((results[index].double() - expected).abs().max().item())
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1.0)
