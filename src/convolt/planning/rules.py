"""The default choice of algorithm, fitted to `convolt bench` and `benchmarks/sweep.py`."""

import math

import torch

from convolt.algorithms.planes import runs_on_cpu
from convolt.planning.cpu_rules import depthwise_beats_onednn
from convolt.planning.suited import PLAIN, TILE_CHANNELS, suited_algorithms
from convolt.planning.tasks import Geometry
from convolt.planning.traits import (
    STEP_CHANNELS,
    is_channels_first,
    is_channels_last,
    is_depthwise,
    is_one_window,
)
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.device import MEASURED_CAPABILITIES
from convolt.problems.epilogue import LARGEST

_FALLBACKS = ("block_diagonal", *PLAIN, "direct", "depthwise", "banded", "strip_gemm")
_COLUMNS = ("im2col", "col2im")  # never faster, but their workspace shrinks to fit

# Below these, launches outweigh the work, or some processors get no tile.
_FEWEST_DEPTHWISE_PRODUCTS = 2**26
_FEWEST_NARROW_PRODUCTS = 2**28
_FEWEST_DENSE_PRODUCTS = 2**31
_FEWEST_FUSED_PRODUCTS = 2**29
_FEWEST_DENSE_RESULTS = 2**21
_FEWEST_STREAMED_ELEMENTS = 2**25  # which take as long as those products, however few their own

# From these on, torch's extra passes over memory cost less than our partly filled waves of tiles.
_TERMS_THAT_HIDE_A_BIAS = 3 * 2**12  # of each sum
_REUSE_THAT_HIDES_A_COPY = 2**12
_REUSE_THAT_HIDES_PARTIAL_SUMS = 1200  # below it, cuDNN's 2-D weight gradients trail ours
_PRODUCTS_THAT_HIDE_PARTIAL_SUMS = 2**35  # of a 2-D weight gradient that has one tile

_CUDNN_TILE_CHANNELS = 128


def preference(problem: ConvProblem) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    suited = suited_algorithms(problem)
    leaders = suited or PLAIN
    order = (*leaders, "vendor") if _beats_vendor(problem, suited) else ("vendor", *leaders)
    return tuple(dict.fromkeys((*order, *_FALLBACKS, *_COLUMNS)))


def is_small(geometry: Geometry) -> bool:
    """Whether the vendor gets every plain pass of the layer, in any float dtype and order."""
    outputs, inputs, *kernel = geometry.weight
    products = math.prod((*geometry.output, inputs, *kernel))
    elements = math.prod(geometry.input) + math.prod(geometry.output)
    fewest = _FEWEST_DENSE_PRODUCTS
    if min(inputs, outputs // geometry.groups) < TILE_CHANNELS:
        fewest = _FEWEST_DEPTHWISE_PRODUCTS if inputs == 1 else _FEWEST_NARROW_PRODUCTS
    return 0 < products < fewest and elements < _FEWEST_STREAMED_ELEMENTS and all(geometry.input)


def _beats_vendor(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    device = problem.device
    if runs_on_cpu(problem):
        return depthwise_beats_onednn(problem)
    if problem.dtype in LARGEST:
        return True  # the vendor has to widen them, and int8 to float64
    if device.interpreted or device.capability not in MEASURED_CAPABILITIES:
        return False
    if not _suits_dtype(problem, suited):
        return False
    products = problem.products
    if problem.has_epilogue or problem.history:
        if suited or problem.result_dtype != problem.dtype:
            return True  # one launch against several
        return products >= _FEWEST_FUSED_PRODUCTS
    if "depthwise" in suited:
        return products >= _FEWEST_DEPTHWISE_PRODUCTS and not _cudnn_ties_depthwise(problem)
    is_tied, is_weight_grad = _cudnn_ties_gemm(problem), problem.computes is Pass.WEIGHT_GRAD
    if suited:
        is_tied &= suited[0] == "block_diagonal" and not is_weight_grad
        return products >= _FEWEST_NARROW_PRODUCTS and not is_tied
    if is_weight_grad:
        return products >= _FEWEST_DENSE_PRODUCTS and not is_tied
    elements = problem.input.numel + problem.output.numel
    if products < _FEWEST_DENSE_PRODUCTS and elements < _FEWEST_STREAMED_ELEMENTS:
        return False
    return problem.result.numel >= _FEWEST_DENSE_RESULTS and not is_tied


def _suits_dtype(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    """In float32, only the layers that memory and not arithmetic limits."""
    if problem.dtype is not torch.float32:
        return problem.dtype in (torch.float16, torch.bfloat16)
    if is_depthwise(problem):
        return problem.group_out_channels == 1
    is_narrow = problem.fewest_channels < STEP_CHANNELS and is_channels_first(problem)
    return is_narrow and "strip_gemm" in suited


def _reuse(problem: ConvProblem) -> float:
    """The products for each element of the three tensors."""
    return problem.products / (problem.input.numel + problem.weight.numel + problem.output.numel)


def _runs_cudnn_alone(problem: ConvProblem) -> bool:
    """Whether torch would launch one of cuDNN's kernels, and nothing else that counts."""
    window = problem.window
    if window.rank == 1 or window.flip or max(window.dilation) > 1:
        return False
    if not window.pads_with_zeros or window.before != window.after:
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return is_channels_last(problem) and not problem.bias
    if _reuse(problem) >= _REUSE_THAT_HIDES_A_COPY:
        return True
    hides_bias = problem.products >= _TERMS_THAT_HIDE_A_BIAS * problem.result.numel
    is_in_order = is_channels_last(problem) and problem.weight.strides[1] == 1
    return is_in_order and (hides_bias or not problem.bias)


def _cudnn_ties_gemm(problem: ConvProblem) -> bool:
    """Whether it is one of cuDNN's best kernels, which tie ours."""
    window, channels = problem.window, problem.group_in_channels
    if not _runs_cudnn_alone(problem):
        return False
    if is_one_window(problem):
        return problem.computes is Pass.INPUT_GRAD  # a plain product
    if channels % 8 or (problem.groups > 1 and channels not in (8, 16, 32)):
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return _cudnn_ties_weight_grad(problem)
    if problem.computes is Pass.FORWARD:
        return not _overhangs_cudnns_tiles(problem)
    # Ours skip the zeros that a stride inserts, and the frames that an unpadded clip lacks.
    is_short = 3 * problem.output.shape[2] <= 2 * problem.input.shape[2]
    return not (max(window.stride) > 1 or is_short)


def _cudnn_ties_weight_grad(problem: ConvProblem) -> bool:
    if problem.window.rank == 3:
        return max(problem.window.stride) > 1
    if max(problem.group_in_channels, problem.group_out_channels) <= TILE_CHANNELS:
        return problem.products >= _PRODUCTS_THAT_HIDE_PARTIAL_SUMS  # so small a tile is slower
    is_hidden = _reuse(problem) >= _REUSE_THAT_HIDES_PARTIAL_SUMS
    return is_hidden and not _overhangs_cudnns_tiles(problem)


def _overhangs_cudnns_tiles(problem: ConvProblem) -> bool:
    """Whether a last tile of outputs is half empty, which ours add to another as an annex."""
    tiles, rest = divmod(problem.group_out_channels, _CUDNN_TILE_CHANNELS)
    return tiles in (1, 2) and rest == TILE_CHANNELS and max(problem.window.stride) == 1


def _cudnn_ties_depthwise(problem: ConvProblem) -> bool:
    """Whether it is one of the two weight gradients at which cuDNN is as fast as ours."""
    window = problem.window
    kernel = (3, 3) if problem.dtype is torch.float32 else (7, 7)
    is_plain = max(window.stride) == problem.group_out_channels == 1 and _runs_cudnn_alone(problem)
    return problem.computes is Pass.WEIGHT_GRAD and window.kernel == kernel and is_plain
