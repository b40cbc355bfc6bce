"""The default choice of algorithm, fitted to `convolt bench` and `benchmarks/sweep.py`."""

import math

import torch

from convolt.problems.conv import ConvProblem, Pass

# The GPUs on which the rules below were measured. Elsewhere the vendor is the safer guess.
_MEASURED_CAPABILITIES = (90,)

_PLAIN = ("pointwise", "implicit_gemm")
_FALLBACKS = ("block_diagonal", *_PLAIN, "direct", "depthwise", "banded")

_TILE_CHANNELS = 64  # with fewer on either side, a plain GEMM leaves the tensor cores idle
_STEP_CHANNELS = 16  # the depth of one tensor-core instruction
_MOST_REGISTER_TAPS = 64  # in a plane; larger depthwise kernels are faster on tensor cores
_LONG_ROW = 9  # taps, from which a band is mostly weights and not zeros

# Below these, launches outweigh the work, or some processors get no tile.
_FEWEST_DEPTHWISE_PRODUCTS = 2**26
_FEWEST_NARROW_PRODUCTS = 2**28
_FEWEST_BANDED_ELEMENTS = 2**24  # of a stem, which a plain GEMM can gather without any copy
_FEWEST_DENSE_PRODUCTS = 2**31
_FEWEST_DENSE_RESULTS = 2**21
_FEWEST_STREAMED_ELEMENTS = 2**25  # which take as long as those products, however few their own


def preference(problem: ConvProblem) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    suited = _suited(problem)
    leaders = suited or _PLAIN
    order = (*leaders, "vendor") if _beats_vendor(problem, suited) else ("vendor", *leaders)
    return tuple(dict.fromkeys((*order, *_FALLBACKS)))


def _suited(problem: ConvProblem) -> tuple[str, ...]:
    """The algorithms made for this kind of layer; none where a plain GEMM is best."""
    inputs, outputs = problem.group_in_channels, problem.group_out_channels
    if inputs == 1 and (problem.groups > 1 or outputs < _STEP_CHANNELS):
        return _for_depthwise(problem)
    if min(inputs, outputs) >= _TILE_CHANNELS:
        return ()
    return _for_narrow_groups(problem) if problem.groups > 1 else _for_thin(problem)


def _for_depthwise(problem: ConvProblem) -> tuple[str, ...]:
    kernel = problem.window.kernel
    long_row = 2 * _LONG_ROW if problem.computes is Pass.WEIGHT_GRAD else _LONG_ROW
    if kernel[-1] >= long_row and math.prod(kernel[-2:]) > _MOST_REGISTER_TAPS:
        return "banded", "depthwise"
    return ("depthwise",)


def _for_narrow_groups(problem: ConvProblem) -> tuple[str, ...]:
    row = problem.window.kernel[-1]
    if row >= _LONG_ROW:
        return "banded", "block_diagonal"
    if 2 * max(problem.group_in_channels, problem.group_out_channels) <= _TILE_CHANNELS:
        return ("block_diagonal",)
    # Bands need a copy of the operands, which only channels-first ones get in any case.
    return ("banded",) if row > 1 and not _is_channels_last(problem) else ()


def _for_thin(problem: ConvProblem) -> tuple[str, ...]:
    summed, produced = problem.group_in_channels, problem.group_out_channels
    if problem.computes is Pass.INPUT_GRAD:
        summed, produced = produced, summed
        if produced == 1 and summed < _TILE_CHANNELS:
            return ("depthwise",)
    is_one_window = math.prod(problem.output.shape[2:]) == 1
    overlaps = problem.window.kernel[-1] > problem.window.stride[-1]
    needs_no_band = not overlaps and min(summed, produced) >= _STEP_CHANNELS
    fills_tiles = produced >= _TILE_CHANNELS and summed >= 2 * _STEP_CHANNELS
    fills_tiles &= problem.computes is not Pass.WEIGHT_GRAD
    if is_one_window or needs_no_band or fills_tiles:
        return ()
    is_small = problem.input.numel + problem.output.numel < _FEWEST_BANDED_ELEMENTS
    if is_small and problem.group_in_channels < _STEP_CHANNELS <= problem.group_out_channels:
        return ("banded",) if problem.computes is Pass.INPUT_GRAD else _PLAIN
    return ("banded",)


def _beats_vendor(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    device = problem.device
    if device.interpreted or device.capability not in _MEASURED_CAPABILITIES:
        return False
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return False
    products = problem.output.numel * math.prod(problem.weight.shape[1:])
    is_tied = problem.computes is not Pass.WEIGHT_GRAD and _is_bare_cudnn(problem)
    if suited:
        fewest = _FEWEST_DEPTHWISE_PRODUCTS if "depthwise" in suited else _FEWEST_NARROW_PRODUCTS
        return products >= fewest and not (suited == ("block_diagonal",) and is_tied)
    if problem.computes is Pass.WEIGHT_GRAD:
        return products >= _FEWEST_DENSE_PRODUCTS
    elements = problem.input.numel + problem.output.numel
    if products < _FEWEST_DENSE_PRODUCTS and elements < _FEWEST_STREAMED_ELEMENTS:
        return False
    return problem.result.numel >= _FEWEST_DENSE_RESULTS and not is_tied


def _is_channels_last(problem: ConvProblem) -> bool:
    return all(tensor.strides[1] == 1 for tensor in (problem.input, problem.output))


def _is_bare_cudnn(problem: ConvProblem) -> bool:
    """Whether torch would launch one of cuDNN's best kernels and nothing else. Those tie ours."""
    window = problem.window
    channels = problem.group_in_channels
    if window.rank == 1 or channels % 8 or (problem.groups > 1 and channels not in (16, 32)):
        return False
    if not _is_channels_last(problem) or problem.weight.strides[1] != 1:
        return False
    padded_alike = window.pads_with_zeros and window.before == window.after
    if problem.bias or window.flip or not padded_alike or max(window.dilation) > 1:
        return False
    # Ours skip the zeros that a stride inserts, and the frames that an unpadded clip lacks.
    is_short = 3 * problem.output.shape[2] <= 2 * problem.input.shape[2]
    return problem.computes is Pass.FORWARD or not (max(window.stride) > 1 or is_short)
