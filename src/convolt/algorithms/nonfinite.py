"""Keeping a NaN or Inf of the output's gradient from the taps that read only padding under it."""

import math
from collections.abc import Callable

from torch import Tensor


def exact_weight_grad(
    grad_output: Tensor, correlate: Callable[[Tensor], Tensor], reach: Callable[[Tensor], Tensor]
) -> Tensor:
    """`correlate(grad_output)`, for a CPU kernel that multiplies by the zeros of the padding.

    `reach` is the same kernel on an input of ones. It runs only if the result holds a NaN.
    """
    result = correlate(grad_output)
    if not math.isnan(result.sum()):
        return result
    is_nonfinite = ~grad_output.isfinite()
    is_reached = reach(is_nonfinite.to(grad_output.dtype)) != 0
    if is_reached.all():  # as when every gradient has overflowed
        return result
    return result.where(is_reached, correlate(grad_output.masked_fill(is_nonfinite, 0)))
