"""Where our CPU kernels beat oneDNN, fitted on x86 processors with AVX2 and AVX-512."""

import math

import torch

from convolt.algorithms.vendor_padding import WrittenPadding
from convolt.planning.traits import is_channels_first
from convolt.problems.conv import ConvProblem, Pass
from convolt.runtime.threads import threads_for

_FEWEST_PRODUCTS = 2**22  # below which the gain could never repay a compile
_LONG_ROW = 16  # taps, from which oneDNN has no channels-first forward kernel of its own
_MOST_TAPS = 81  # beyond which transposes hardly count in oneDNN's forward pass
_WIDEST_STRIDE = 2  # beyond it, our kernels copy cell by cell
_FEW_CHANNELS = 8  # oneDNN fills its vectors with channels, and we fill ours with a row's cells
_FULL_ROW = 28  # cells
_MOST_PHASES = 64  # of a stride; each takes time to plan
_MOST_THREADS_A_PLANE = 2  # that oneDNN could use, where we use one
_PLANE_PRODUCTS = 2**10, 2**12  # that repay copying a plane: channels-first, and in other orders


def depthwise_beats_onednn(problem: ConvProblem) -> bool:
    if problem.group_in_channels != 1 or problem.group_out_channels != 1:
        return False
    if problem.dtype not in (torch.float32, torch.float64) or problem.products < _FEWEST_PRODUCTS:
        return False
    window, row = problem.window, problem.output.shape[-1]
    taps, is_first = math.prod(window.kernel), is_channels_first(problem)
    if math.prod(window.stride) > _MOST_PHASES:
        return False
    if problem.dtype is torch.float64:  # which torch convolves one group at a time
        return True
    samples = 1 if problem.computes is Pass.WEIGHT_GRAD else problem.input.shape[0]
    if samples * problem.groups * _MOST_THREADS_A_PLANE < threads_for(problem.products):
        return False
    if problem.groups < _FEW_CHANNELS and row >= _FULL_ROW and window.rank > 1:
        return True
    if is_first and window.rank < 3 and _beats_transposing(problem):
        return True
    if problem.computes is Pass.WEIGHT_GRAD:  # oneDNN's kernel ends at 3 taps, and at 2-D
        is_worth_a_copy = (
            taps * math.prod(problem.output.shape[2:]) >= _PLANE_PRODUCTS[not is_first]
        )
        return is_worth_a_copy and (window.kernel[-1] > 3 or window.rank == 3)
    has_long_rows = window.kernel[-1] >= _LONG_ROW
    if problem.computes is Pass.FORWARD:
        is_volume = window.rank == 3 and max(window.stride) == 1 and 2 * row >= _FULL_ROW
        return is_first and (is_volume or has_long_rows)
    if window.rank == 3:
        return is_first or window.kernel[-1] > 3
    return window.rank == 2 and has_long_rows and row >= _FULL_ROW


def _beats_transposing(problem: ConvProblem) -> bool:
    """oneDNN's own kernels are faster than ours, but it transposes both channels-first tensors."""
    window, row = problem.window, problem.output.shape[-1]
    stride = max(window.stride)
    if stride > _WIDEST_STRIDE or 2 * row < _FULL_ROW:
        return False
    if max(window.dilation) > 1:  # it has a kernel only for the forward pass
        return problem.computes is not Pass.FORWARD
    if window.pads_with_zeros and WrittenPadding(problem).is_needed:  # which costs it a third copy
        return True
    if problem.computes is Pass.WEIGHT_GRAD:
        return row >= stride * _FULL_ROW
    if (stride > 1 or window.kernel[-1] >= _LONG_ROW) and not _has_avx512():
        return False  # splitting phases, or a load for each tap, then costs more than transposing
    if problem.computes is Pass.FORWARD:
        return row >= _FULL_ROW and math.prod(window.kernel) <= _MOST_TAPS
    return row >= _FULL_ROW or (stride == 1 and window.rank == 2 and window.kernel[-1] < _LONG_ROW)


def _has_avx512() -> bool:
    """Asked of torch, since `kernels.cpu.compiler` needs Numba, which may not be installed."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
