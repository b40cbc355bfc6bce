"""The default choice of algorithm."""

import torch

from convolt.problems.conv import ConvProblem

# The GPUs on which the rules below were measured. Elsewhere the vendor is the safer guess.
_MEASURED_CAPABILITIES = (90,)

# Weights in a group and tap below which tensor cores would multiply little but padding.
_FEWEST_GEMM_WEIGHTS = 8
_FEWEST_DENSE_CHANNELS = 32


def preference(problem: ConvProblem) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    gemms = ("pointwise", "implicit_gemm")
    weights = problem.group_in_channels * problem.group_out_channels
    ours = (*gemms, "direct") if weights >= _FEWEST_GEMM_WEIGHTS else ("direct", *gemms)
    return (*ours, "vendor") if _beats_vendor(problem) else ("vendor", *ours)


def _beats_vendor(problem: ConvProblem) -> bool:
    device = problem.device
    if device.interpreted or device.capability not in _MEASURED_CAPABILITIES:
        return False
    channels = min(problem.group_in_channels, problem.group_out_channels)
    return problem.dtype in (torch.float16, torch.bfloat16) and channels >= _FEWEST_DENSE_CHANNELS
