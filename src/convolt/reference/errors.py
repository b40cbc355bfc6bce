"""How far a result is from the right one."""

import math

import torch
from torch import Tensor

from convolt.problems.epilogue import FP8

# The largest `worst_error` of a right result: twice its rounding, or what long sums gather.
TOLERANCES = {
    FP8: 2**-3,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-9,
    torch.float32: 2**-14,
    torch.float64: 2**-40,
}
TF32_TOLERANCE, FP8_SUM_TOLERANCE = 2**-7, 2**-5  # of sums of such operands
VENDOR_ALLOWANCE = 8  # it rounds between partial sums, and may go by way of a transform


def worst_error(result: Tensor, expected: Tensor, *, slack: float = 0, typical: float = 0) -> float:
    """The worst element's error beyond `slack`, over its expected size plus the typical one.

    That is the root mean square of them all, or `typical` if more, since a few sums may all cancel.
    A norm over the whole tensor would average one wrong tile away. A NaN counts as infinite.
    """
    if result.shape != expected.shape:
        return math.inf
    mean = torch.linalg.vector_norm(expected) / math.sqrt(expected.numel())
    scale = expected.abs().add_(mean.clamp(min=max(typical, torch.finfo(expected.dtype).tiny)))
    worst = (result.to(expected.dtype) - expected).abs_().sub_(slack).div_(scale).max().item()
    return math.inf if math.isnan(worst) else max(worst, 0.0)
