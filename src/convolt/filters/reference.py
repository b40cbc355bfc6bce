"""The definition of a separable filter, one axis and one tap at a time.

Tensors have any dtype, strides and device. Results are float64.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.core.reference import fold_inside, with_zero_pixel


def separable_filter(
    sample: Tensor,
    windows: Sequence[Tensor],
    modes: Sequence[str],
    before: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
) -> Tensor:
    """On each of the last axes, result[i] = sum over t of window[t] * sample[i + t - before].

    `before` defaults to half of each window's length, and `size`, the result's, to the sample's.
    """
    before = [len(window) // 2 for window in windows] if before is None else before
    size = sample.shape[-len(windows) :] if size is None else size
    result = sample.double()
    for axis in range(-len(windows), 0):
        values, length = with_zero_pixel(result.movedim(axis, -1)), result.shape[axis]
        acc = values.new_zeros((*values.shape[:-1], size[axis]))
        for tap, weight in enumerate(windows[axis].to(values)):
            position = torch.arange(size[axis], device=values.device) + tap - before[axis]
            position = fold_inside(position, length, modes[axis])
            inside = (position >= 0) & (position < length)
            acc = acc + weight * values[..., torch.where(inside, position, length)]
        result = acc.movedim(-1, axis)
    return result


def rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers round to nearest, with ties to even; they saturate, and NaN becomes 0."""
    if dtype.is_floating_point:
        return exact.to(dtype)
    if dtype is torch.bool:
        return exact > 0.5
    limits, whole = torch.iinfo(dtype), exact.nan_to_num(0.0).round_()
    if dtype.itemsize < 8:
        return whole.clamp_(limits.min, limits.max).to(dtype)
    # Float64 lacks the maximum of 64 bits, and torch cannot fill a uint64.
    beyond = float(limits.max + 1)
    result = whole.clamp(float(limits.min), math.nextafter(beyond, 0)).to(dtype)
    result.view(torch.int64).masked_fill_(whole >= beyond, limits.max if dtype.is_signed else -1)
    return result


def gaussian_window(sigma: float, length: int | None = None) -> Tensor:
    """It reaches three sigmas to each side by default. Sigma 0 gives the identity."""
    if sigma == 0:
        return torch.ones(1, dtype=torch.float64)
    length = 2 * math.ceil(3 * sigma) + 1 if length is None else length
    distance = torch.arange(length, dtype=torch.float64) - (length - 1) / 2
    bell = torch.exp(-(distance**2) / (2 * sigma**2))
    return bell / bell.sum()
