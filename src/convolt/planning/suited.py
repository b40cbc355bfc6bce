"""Which of our own algorithms suit each kind of layer."""

import math

from convolt.algorithms.registry import ALGORITHMS
from convolt.planning.traits import (
    STEP_CHANNELS,
    is_channels_first,
    is_channels_last,
    is_depthwise,
    is_one_window,
)
from convolt.problems.conv import ConvProblem, Pass

PLAIN = ("pointwise", "implicit_gemm")

TILE_CHANNELS = 64  # with fewer on either side, a plain GEMM leaves the tensor cores idle
_FREE_TAPS = 9  # whose arithmetic hides behind a depthwise layer's loads
_MOST_REGISTER_TAPS = 64  # larger depthwise kernels repay even a transpose to reach tensor cores
_LONG_ROW = 9  # taps, from which a band is mostly weights and not zeros
_LONGEST_STRIP_ROW = 20  # taps; with more, strips are no faster than bands, and compile slowly
_LONGEST_STRIP_STRIDE = 4
_MOST_SHALLOW_LINES = 384
_FEWEST_DEEP_PIXELS = 2**17  # that give every processor its fill of warps
_SHORT_ROW = 32  # cells, below which the lanes of `depthwise` load mostly their neighbours' cells
_FEWEST_PAIRED_PRODUCTS = 2**33  # beside which the launches that make a band hardly count
_FEWEST_PAIRED_RESULTS = 2**23  # which give each processor two of the larger tiles
_FEWEST_BANDED_ELEMENTS = 2**24  # of a stem, which a plain GEMM can gather without any copy


def suited_algorithms(problem: ConvProblem) -> tuple[str, ...]:
    """The algorithms made for this kind of layer; none where a plain GEMM is best."""
    if is_depthwise(problem):
        if problem.dtype.itemsize > 2:
            return ("depthwise",)  # torch's own kernel never rounds to TF32, and filters rely on it
        wants_strips, others = _depthwise_wants_strips(problem), _for_depthwise(problem)
    elif _pairs_of_cells_fill_tiles(problem):
        return ("banded", *PLAIN)
    elif problem.fewest_channels >= TILE_CHANNELS:
        return ()
    elif problem.groups > 1:
        wants_strips, others = _groups_want_strips(problem), _for_narrow_groups(problem)
    else:
        wants_strips, others = _thin_wants_strips(problem), _for_thin(problem)
    return ("strip_gemm", *others) if wants_strips and _fits_strips(problem) else others


def _pairs_of_cells_fill_tiles(problem: ConvProblem) -> bool:
    """A band multiplies a third more, but in tiles of 128 or 192 rows, with aligned stores."""
    window, summed, produced = problem.window, problem.group_in_channels, problem.group_out_channels
    if problem.computes is Pass.INPUT_GRAD:
        summed, produced = produced, summed
    if (
        problem.computes is Pass.WEIGHT_GRAD
        or problem.products < _FEWEST_PAIRED_PRODUCTS
        or problem.result.numel < _FEWEST_PAIRED_RESULTS
        or summed < 2 * STEP_CHANNELS
        or problem.groups > 1
        or window.kernel[-1] < 3
        or window.dilation[-1] > 1
        or problem.dtype.itemsize > 2
        or problem.history
        or not window.pads_with_zeros
        or ALGORITHMS["banded"].why_not(problem)
    ):
        return False
    is_first = is_channels_first(problem)  # whose input is copied in any case
    if window.stride[-1] == 1:
        gains_by_a_copy = is_first or problem.dtype.itemsize == 1
        return produced == TILE_CHANNELS or (produced == summed == 96 and gains_by_a_copy)
    has_uneven_phases = window.stride[-1] == 2 and window.kernel[-1] % 2 == 1
    most = 2 * TILE_CHANNELS if is_first else TILE_CHANNELS
    is_input_grad = problem.computes is Pass.INPUT_GRAD
    return is_input_grad and has_uneven_phases and TILE_CHANNELS <= produced <= most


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
    if not is_channels_first(problem):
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
    return is_channels_first(problem) or (cannot_merge and _fits_twice(problem))


def _for_narrow_groups(problem: ConvProblem) -> tuple[str, ...]:
    row = problem.window.kernel[-1]
    if row >= _LONG_ROW:
        return "banded", "block_diagonal"
    if _fits_twice(problem):
        return ("block_diagonal",)
    # Bands need a copy of the operands, which only channels-first ones get in any case.
    return ("banded",) if row > 1 and not is_channels_last(problem) else ()


def _thin_wants_strips(problem: ConvProblem) -> bool:
    window, is_input_grad = problem.window, problem.computes is Pass.INPUT_GRAD
    if is_one_window(problem) or window.kernel[-1] > _LONGEST_STRIP_ROW:
        return False
    is_1x1 = math.prod(window.kernel) == 1
    if problem.fewest_channels < STEP_CHANNELS:
        # Only rows of taps can make up for few channels, and one axis has none.
        most = max(problem.group_in_channels, problem.group_out_channels)
        has_a_wide_side = most >= STEP_CHANNELS and not is_1x1
        return window.rank > 1 and (is_channels_first(problem) or has_a_wide_side)
    # With this many channels TMA is close, and wins wherever strips lose their vectors.
    is_odd = problem.input.shape[-1] % 2 or problem.output.shape[-1] % 2
    if is_odd or (is_input_grad and max(window.stride) > 1):
        return False
    is_product = problem.computes is Pass.WEIGHT_GRAD and is_1x1
    return is_channels_first(problem) and window.kernel[-1] < _LONG_ROW and not is_product


def _for_thin(problem: ConvProblem) -> tuple[str, ...]:
    summed, produced = problem.group_in_channels, problem.group_out_channels
    if problem.computes is Pass.INPUT_GRAD:
        summed, produced = produced, summed
        if produced == 1 and summed < TILE_CHANNELS:
            return ("depthwise",)
    overlaps = problem.window.kernel[-1] > problem.window.stride[-1]
    needs_no_band = not overlaps and min(summed, produced) >= STEP_CHANNELS
    fills_tiles = produced >= TILE_CHANNELS and summed >= 2 * STEP_CHANNELS
    fills_tiles &= problem.computes is not Pass.WEIGHT_GRAD
    if is_one_window(problem) or needs_no_band or fills_tiles:
        return ()
    is_small = problem.input.numel + problem.output.numel < _FEWEST_BANDED_ELEMENTS
    if is_small and problem.group_in_channels < STEP_CHANNELS <= problem.group_out_channels:
        return ("banded",) if problem.computes is Pass.INPUT_GRAD else PLAIN
    return ("banded",)


def _fits_twice(problem: ConvProblem) -> bool:
    """Whether two groups fit one tile."""
    return 2 * max(problem.group_in_channels, problem.group_out_channels) <= TILE_CHANNELS
