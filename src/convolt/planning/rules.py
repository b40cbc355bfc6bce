"""The default choice of algorithm, fitted to `convolt bench` and `benchmarks/sweep.py`."""

import math

import torch

from convolt.problems.conv import ConvProblem, Pass

# The GPUs on which the rules below were measured. Elsewhere the vendor is the safer guess.
_MEASURED_CAPABILITIES = (90,)

_FEWEST_DENSE_CHANNELS = 32
# Below these, launches outweigh the work, or some processors get no tile.
_FEWEST_PRODUCTS = 2**31
_FEWEST_RESULTS = 2**21


def preference(problem: ConvProblem) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    ours = ("depthwise", "pointwise", "implicit_gemm", "banded", "block_diagonal", "direct")
    return (*ours, "vendor") if _beats_vendor(problem) else ("vendor", *ours)


def _beats_vendor(problem: ConvProblem) -> bool:
    device = problem.device
    if device.interpreted or device.capability not in _MEASURED_CAPABILITIES:
        return False
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return False
    if min(problem.group_in_channels, problem.group_out_channels) < _FEWEST_DENSE_CHANNELS:
        return False
    if problem.output.numel * math.prod(problem.weight.shape[1:]) < _FEWEST_PRODUCTS:
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return True
    return problem.result.numel >= _FEWEST_RESULTS and not _is_bare_cudnn(problem)


def _is_bare_cudnn(problem: ConvProblem) -> bool:
    """Whether torch would launch one of cuDNN's best kernels and nothing else. Those tie ours."""
    window = problem.window
    tensors = (problem.input, problem.weight, problem.output)
    if window.rank == 1 or problem.groups > 1 or any(t.strides[1] != 1 for t in tensors):
        return False
    padded_alike = window.pads_with_zeros and window.before == window.after
    if problem.bias or window.flip or not padded_alike or max(window.dilation) > 1:
        return False
    # Ours skip the zeros that a stride inserts, and the frames that an unpadded clip lacks.
    is_short = 3 * problem.output.shape[2] <= 2 * problem.input.shape[2]
    return problem.computes is Pass.FORWARD or not (max(window.stride) > 1 or is_short)
