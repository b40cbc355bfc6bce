"""The default choice of algorithm, fitted to `convolt bench` and `benchmarks/sweep.py`."""

import math

import torch

from convolt.algorithms import ALGORITHMS
from convolt.problems.conv import ConvProblem, Pass

# The GPUs on which the rules below were measured. Elsewhere the vendor is the safer guess.
_MEASURED_CAPABILITIES = (90,)

_PLAIN = ("pointwise", "implicit_gemm")
_FALLBACKS = ("block_diagonal", *_PLAIN, "direct", "depthwise", "banded", "strip_gemm")

_TILE_CHANNELS = 64  # with fewer on either side, a plain GEMM leaves the tensor cores idle
_STEP_CHANNELS = 16  # the depth of one tensor-core instruction
_FREE_TAPS = 9  # whose arithmetic hides behind a depthwise layer's loads
_MOST_REGISTER_TAPS = 64  # larger depthwise kernels repay even a transpose to reach tensor cores
_LONG_ROW = 9  # taps, from which a band is mostly weights and not zeros
_LONGEST_STRIP_ROW = 20  # taps; with more, strips are no faster than bands, and compile slowly
_LONGEST_STRIP_STRIDE = 4
_MOST_SHALLOW_LINES = 384
_FEWEST_DEEP_PIXELS = 2**17  # that give every processor its fill of warps
_SHORT_ROW = 32  # cells, below which the lanes of `depthwise` load mostly their neighbours' cells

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
    if _is_depthwise(problem):
        if problem.dtype.itemsize > 2:
            return ("depthwise",)  # torch's own kernel never rounds to TF32, and filters rely on it
        wants_strips, others = _depthwise_wants_strips(problem), _for_depthwise(problem)
    elif _fewest_channels(problem) >= _TILE_CHANNELS:
        return ()
    elif problem.groups > 1:
        wants_strips, others = _groups_want_strips(problem), _for_narrow_groups(problem)
    else:
        wants_strips, others = _thin_wants_strips(problem), _for_thin(problem)
    return ("strip_gemm", *others) if wants_strips and _fits_strips(problem) else others


def _fits_strips(problem: ConvProblem) -> bool:
    """A warp takes its lines one step after another, so a deep sum needs many other warps."""
    window = problem.window
    if ALGORITHMS["strip_gemm"].why_not(problem) or window.stride[-1] > _LONGEST_STRIP_STRIDE:
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return True
    lines = problem.operands[0].shape[1] // problem.groups * math.prod(window.kernel[:-1])
    pixels = problem.groups * problem.output.numel // problem.output.shape[1]
    return lines <= _MOST_SHALLOW_LINES or pixels >= _FEWEST_DEEP_PIXELS


def _depthwise_wants_strips(problem: ConvProblem) -> bool:
    """Blocks of neighbouring rows fill the tensor cores, if those rows share their taps."""
    window = problem.window
    if all(k == 1 or d > 1 for k, d in zip(window.kernel[:-1], window.dilation, strict=False)):
        return False
    if window.kernel[-1] > _LONGEST_STRIP_ROW and problem.computes is not Pass.WEIGHT_GRAD:
        return False
    taps, stride = math.prod(window.kernel), math.prod(window.stride)
    if not _is_channels_first(problem):
        return taps > _MOST_REGISTER_TAPS * stride
    has_short_rows = stride == 1 and window.kernel[-1] > 1 and problem.input.shape[-1] < _SHORT_ROW
    return taps * problem.group_out_channels > _FREE_TAPS or has_short_rows


def _for_depthwise(problem: ConvProblem) -> tuple[str, ...]:
    kernel = problem.window.kernel
    long_row = 2 * _LONG_ROW if problem.computes is Pass.WEIGHT_GRAD else _LONG_ROW
    if kernel[-1] >= long_row and math.prod(kernel[-2:]) > _MOST_REGISTER_TAPS:
        return "banded", "depthwise"
    return ("depthwise",)


def _groups_want_strips(problem: ConvProblem) -> bool:
    if math.prod(problem.window.kernel) == 1 or problem.window.kernel[-1] >= _LONG_ROW:
        return False
    # Channels-last, strips take only the groups that cannot merge to fill a plain GEMM.
    cannot_merge = ALGORITHMS["block_diagonal"].why_not(problem) is not None
    return _is_channels_first(problem) or (cannot_merge and _fits_twice(problem))


def _for_narrow_groups(problem: ConvProblem) -> tuple[str, ...]:
    row = problem.window.kernel[-1]
    if row >= _LONG_ROW:
        return "banded", "block_diagonal"
    if _fits_twice(problem):
        return ("block_diagonal",)
    # Bands need a copy of the operands, which only channels-first ones get in any case.
    return ("banded",) if row > 1 and not _is_channels_last(problem) else ()


def _thin_wants_strips(problem: ConvProblem) -> bool:
    window, is_input_grad = problem.window, problem.computes is Pass.INPUT_GRAD
    if _is_one_window(problem) or window.kernel[-1] > _LONGEST_STRIP_ROW:
        return False
    is_1x1 = math.prod(window.kernel) == 1
    if _fewest_channels(problem) < _STEP_CHANNELS:
        # Only rows of taps can make up for few channels, and one axis has none.
        most = max(problem.group_in_channels, problem.group_out_channels)
        needs_one_small_copy = most >= _STEP_CHANNELS and most % 8 == 0 and not is_1x1
        return window.rank > 1 and (_is_channels_first(problem) or needs_one_small_copy)
    # With this many channels TMA is close, and wins wherever strips lose their vectors.
    is_odd = problem.input.shape[-1] % 2 or problem.output.shape[-1] % 2
    if is_odd or (is_input_grad and max(window.stride) > 1):
        return False
    is_product = problem.computes is Pass.WEIGHT_GRAD and is_1x1
    return _is_channels_first(problem) and window.kernel[-1] < _LONG_ROW and not is_product


def _for_thin(problem: ConvProblem) -> tuple[str, ...]:
    summed, produced = problem.group_in_channels, problem.group_out_channels
    if problem.computes is Pass.INPUT_GRAD:
        summed, produced = produced, summed
        if produced == 1 and summed < _TILE_CHANNELS:
            return ("depthwise",)
    overlaps = problem.window.kernel[-1] > problem.window.stride[-1]
    needs_no_band = not overlaps and min(summed, produced) >= _STEP_CHANNELS
    fills_tiles = produced >= _TILE_CHANNELS and summed >= 2 * _STEP_CHANNELS
    fills_tiles &= problem.computes is not Pass.WEIGHT_GRAD
    if _is_one_window(problem) or needs_no_band or fills_tiles:
        return ()
    is_small = problem.input.numel + problem.output.numel < _FEWEST_BANDED_ELEMENTS
    if is_small and problem.group_in_channels < _STEP_CHANNELS <= problem.group_out_channels:
        return ("banded",) if problem.computes is Pass.INPUT_GRAD else _PLAIN
    return ("banded",)


def _beats_vendor(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    device = problem.device
    if device.interpreted or device.capability not in _MEASURED_CAPABILITIES:
        return False
    if not _suits_dtype(problem, suited):
        return False
    products = problem.output.numel * math.prod(problem.weight.shape[1:])
    if "depthwise" in suited:
        return products >= _FEWEST_DEPTHWISE_PRODUCTS and not _is_cudnns_depthwise(problem)
    is_tied = problem.computes is not Pass.WEIGHT_GRAD and _is_bare_cudnn(problem)
    if suited:
        return products >= _FEWEST_NARROW_PRODUCTS and not (
            suited[0] == "block_diagonal" and is_tied
        )
    if problem.computes is Pass.WEIGHT_GRAD:
        return products >= _FEWEST_DENSE_PRODUCTS
    elements = problem.input.numel + problem.output.numel
    if products < _FEWEST_DENSE_PRODUCTS and elements < _FEWEST_STREAMED_ELEMENTS:
        return False
    return problem.result.numel >= _FEWEST_DENSE_RESULTS and not is_tied


def _suits_dtype(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    """In float32, only the layers that memory and not arithmetic limits."""
    if problem.dtype is not torch.float32:
        return problem.dtype in (torch.float16, torch.bfloat16)
    if _is_depthwise(problem):
        return problem.group_out_channels == 1
    is_narrow = _fewest_channels(problem) < _STEP_CHANNELS and _is_channels_first(problem)
    return is_narrow and "strip_gemm" in suited


def _is_depthwise(problem: ConvProblem) -> bool:
    is_thin = problem.groups == 1 and problem.group_out_channels >= _STEP_CHANNELS
    return problem.group_in_channels == 1 and not is_thin


def _fewest_channels(problem: ConvProblem) -> int:
    return min(problem.group_in_channels, problem.group_out_channels)


def _fits_twice(problem: ConvProblem) -> bool:
    """Whether two groups fit one tile."""
    return 2 * max(problem.group_in_channels, problem.group_out_channels) <= _TILE_CHANNELS


def _is_one_window(problem: ConvProblem) -> bool:
    return math.prod(problem.output.shape[2:]) == 1


def _is_channels_first(problem: ConvProblem) -> bool:
    tensors = (problem.input, problem.output)
    return all(each.strides[-1] == 1 and each.shape[-1] > 1 for each in tensors)


def _is_channels_last(problem: ConvProblem) -> bool:
    return all(tensor.strides[1] == 1 for tensor in (problem.input, problem.output))


def _is_bare(problem: ConvProblem) -> bool:
    """Whether torch would launch one of cuDNN's kernels and nothing else."""
    window = problem.window
    if window.rank == 1 or not _is_channels_last(problem) or problem.bias or window.flip:
        return False
    return window.pads_with_zeros and window.before == window.after and max(window.dilation) == 1


def _is_bare_cudnn(problem: ConvProblem) -> bool:
    """Whether that is one of its best forward passes or input gradients, which tie ours."""
    window, channels = problem.window, problem.group_in_channels
    if not _is_bare(problem) or problem.weight.strides[1] != 1:
        return False
    if _is_one_window(problem):
        return problem.computes is Pass.INPUT_GRAD  # a plain product
    if channels % 8 or (problem.groups > 1 and channels not in (8, 16, 32)):
        return False
    # Ours skip the zeros that a stride inserts, and the frames that an unpadded clip lacks.
    is_short = 3 * problem.output.shape[2] <= 2 * problem.input.shape[2]
    return problem.computes is Pass.FORWARD or not (max(window.stride) > 1 or is_short)


def _is_cudnns_depthwise(problem: ConvProblem) -> bool:
    """Whether it is one of the two weight gradients at which cuDNN is as fast as ours."""
    window = problem.window
    kernel = (3, 3) if problem.dtype is torch.float32 else (7, 7)
    is_plain = max(window.stride) == problem.group_out_channels == 1 and _is_bare(problem)
    return problem.computes is Pass.WEIGHT_GRAD and window.kernel == kernel and is_plain
