"""The default choice of algorithm, fitted to `convolt bench` and `benchmarks/sweep.py`."""

import math

import torch

from convolt.convolution.cpu import runs_on_cpu
from convolt.convolution.problem import (
    STEP_CHANNELS,
    TILE_CHANNELS,
    ConvProblem,
    Geometry,
    Pass,
    has_channels_first,
    has_channels_last,
    is_depthwise,
    is_one_window,
)
from convolt.convolution.rewrites import Banded, BlockDiagonal
from convolt.convolution.steps import WrittenPadding
from convolt.convolution.strip_gemm import StripGemm
from convolt.convolution.winograd import Winograd
from convolt.core.devices import MEASURED_CAPABILITIES
from convolt.core.dtypes import HALVES, LARGEST
from convolt.core.geometry import Shape
from convolt.runtime.threads import threads_for

PLAIN = ("pointwise", "implicit_gemm")

_FREE_TAPS = 9  # whose arithmetic hides behind a depthwise layer's loads
_MOST_REGISTER_TAPS = 64  # larger depthwise kernels repay even a transpose to reach tensor cores
_LONG_ROW = 9  # taps, from which a band is mostly weights and not zeros
_LONGEST_STRIP_ROW = 20  # taps; with more, strips are no faster than bands, and compile slowly
_LONGEST_STRIP_STRIDE = 4
_MOST_SHALLOW_LINES = 384
_FEWEST_DEEP_PIXELS = 2**17  # that give every SM its fill of warps
_SHORT_ROW = 32  # pixels, below which the lanes of `depthwise` load mostly their neighbours' pixels
_FEWEST_PAIRED_MACS = 2**33  # beside which the launches that make a band hardly count
_FEWEST_PAIRED_RESULTS = 2**23  # which give each SM two of the larger tiles
_FEWEST_BANDED_ELEMENTS = 2**24  # of a stem, which a plain GEMM can gather without any copy

# On a CPU, against oneDNN.
_FEWEST_MACS = 2**22  # below which the gain could never repay a compile
_ONEDNN_LONG_ROW = 16  # taps, from which oneDNN has no channels-first forward kernel of its own
_MOST_TAPS = 81  # beyond which transposes hardly count in oneDNN's forward pass
_WIDEST_STRIDE = 2  # beyond it, our kernels copy pixel by pixel
_FEW_CHANNELS = 8  # oneDNN fills its vectors with channels, and we fill ours with a row's pixels
_FULL_ROW = 28  # pixels
_MOST_PHASES = 64  # of a stride; each takes time to plan
_MOST_THREADS_A_PLANE = 2  # that oneDNN could use, where we use one
_PLANE_MACS = 2**10, 2**12  # that repay copying a plane: channels-first, and in other orders

# Below these, launches outweigh the work, or some SMs get no tile.
_FEWEST_DEPTHWISE_MACS = 2**26
_FEWEST_NARROW_MACS = 2**28
_FEWEST_DENSE_MACS = 2**31
_FEWEST_FUSED_MACS = 2**29
_MOST_HIDDEN_TERMS = 5 * 2**10  # that one CTA sums while the host would launch torch's epilogue
_FEWEST_DENSE_RESULTS = 2**21
_FEWEST_STREAMED_ELEMENTS = 2**25  # which take as long as those MACs, however few their own
_FEWEST_TF32_MACS = 2**34  # of a dense float32 layer
_FEWEST_WINOGRAD_MACS = 2**36
_WINOGRAD_HOST_CLOCKS = 85_000  # 60 µs, which its further launches cost the host

# From these on, torch's extra passes over memory cost less than our partly filled waves of tiles.
_TERMS_THAT_HIDE_A_BIAS = 3 * 2**12  # of each sum
_REUSE_THAT_HIDES_A_COPY = 2**12
_REUSE_THAT_HIDES_PARTIAL_SUMS = 1200  # below it, cuDNN's 2-D weight gradients trail ours
_MACS_THAT_HIDE_PARTIAL_SUMS = 2**35  # of a 2-D weight gradient that has one tile

_CUDNN_TILE_CHANNELS = 128

_BYTES_PER_US, _MACS_PER_US = 3e6, 4e8
_CUDNN_DEPTHWISE_KERNELS = ((3, 3), (5, 5), (7, 7))  # for which it is quick in channels-last order
# For each microsecond that torch takes longer.
_USUAL_DEPTHWISE_MACS_PER_US, _DEPTHWISE_MACS_PER_US, _NARROW_MACS_PER_US = 7e6, 2.5e6, 2e7


def suited_algorithms(problem: ConvProblem) -> tuple[str, ...]:
    """The algorithms made for this kind of layer; none where a plain GEMM is best."""
    if is_depthwise(problem):
        if problem.dtype.itemsize > 2:
            return ("depthwise",)  # torch's own kernel never rounds to TF32, and filters rely on it
        wants_strips, others = _depthwise_wants_strips(problem), _for_depthwise(problem)
    elif _pairs_of_pixels_fill_tiles(problem):
        return ("banded", *PLAIN)
    elif problem.fewest_channels >= TILE_CHANNELS:
        return ()
    elif problem.groups > 1:
        wants_strips, others = _groups_want_strips(problem), _for_narrow_groups(problem)
    else:
        wants_strips, others = _thin_wants_strips(problem), _for_thin(problem)
    return ("strip_gemm", *others) if wants_strips and _fits_strips(problem) else others


def _pairs_of_pixels_fill_tiles(problem: ConvProblem) -> bool:
    """A band multiplies a third more, but in tiles of 128 or 192 rows, with aligned stores."""
    window, summed, produced = problem.window, problem.group_in_channels, problem.group_out_channels
    if problem.computes is Pass.INPUT_GRAD:
        summed, produced = produced, summed
    if (
        problem.computes is Pass.WEIGHT_GRAD
        or problem.macs < _FEWEST_PAIRED_MACS
        or problem.result.numel < _FEWEST_PAIRED_RESULTS
        or summed < 2 * STEP_CHANNELS
        or problem.groups > 1
        or window.kernel[-1] < 3
        or window.dilation[-1] > 1
        or problem.dtype.itemsize > 2
        or problem.history
        or not window.pads_with_zeros
        or Banded().why_not(problem)
    ):
        return False
    is_first = has_channels_first(problem)  # whose input is copied in any case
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
    if StripGemm().why_not(problem) or window.stride[-1] > _LONGEST_STRIP_STRIDE:
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return True
    lines = problem.inputs[0].shape[1] // problem.groups * math.prod(window.kernel[:-1])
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
    if not has_channels_first(problem):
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
    cannot_merge = BlockDiagonal().why_not(problem) is not None
    return has_channels_first(problem) or (cannot_merge and _fits_twice(problem))


def _for_narrow_groups(problem: ConvProblem) -> tuple[str, ...]:
    row = problem.window.kernel[-1]
    if row >= _LONG_ROW:
        return "banded", "block_diagonal"
    if _fits_twice(problem):
        return ("block_diagonal",)
    # Bands need a copy of the operands, which only channels-first ones get in any case.
    return ("banded",) if row > 1 and not has_channels_last(problem) else ()


def _thin_wants_strips(problem: ConvProblem) -> bool:
    window, is_input_grad = problem.window, problem.computes is Pass.INPUT_GRAD
    if is_one_window(problem) or window.kernel[-1] > _LONGEST_STRIP_ROW:
        return False
    is_1x1 = math.prod(window.kernel) == 1
    if problem.fewest_channels < STEP_CHANNELS:
        # Only rows of taps can make up for few channels, and one axis has none.
        most = max(problem.group_in_channels, problem.group_out_channels)
        has_a_wide_side = most >= STEP_CHANNELS and not is_1x1
        return window.rank > 1 and (has_channels_first(problem) or has_a_wide_side)
    # With this many channels TMA is close, and wins wherever strips lose their vectors.
    is_odd = problem.input.shape[-1] % 2 or problem.output.shape[-1] % 2
    if is_odd or (is_input_grad and max(window.stride) > 1):
        return False
    is_product = problem.computes is Pass.WEIGHT_GRAD and is_1x1
    return has_channels_first(problem) and window.kernel[-1] < _LONG_ROW and not is_product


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


def depthwise_beats_onednn(problem: ConvProblem) -> bool:
    if problem.group_in_channels != 1 or problem.group_out_channels != 1:
        return False
    if problem.dtype not in (torch.float32, torch.float64) or problem.macs < _FEWEST_MACS:
        return False
    window, row = problem.window, problem.output.shape[-1]
    taps, is_first = math.prod(window.kernel), has_channels_first(problem)
    if math.prod(window.stride) > _MOST_PHASES:
        return False
    if problem.dtype is torch.float64:  # which torch convolves one group at a time
        return True
    samples = 1 if problem.computes is Pass.WEIGHT_GRAD else problem.input.shape[0]
    if samples * problem.groups * _MOST_THREADS_A_PLANE < threads_for(problem.macs):
        return False
    if problem.groups < _FEW_CHANNELS and row >= _FULL_ROW and window.rank > 1:
        return True
    if is_first and window.rank < 3 and _beats_transposing(problem):
        return True
    if problem.computes is Pass.WEIGHT_GRAD:  # oneDNN's kernel ends at 3 taps, and at 2-D
        is_worth_a_copy = taps * math.prod(problem.output.shape[2:]) >= _PLANE_MACS[not is_first]
        return is_worth_a_copy and (window.kernel[-1] > 3 or window.rank == 3)
    has_long_rows = window.kernel[-1] >= _ONEDNN_LONG_ROW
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
    if (stride > 1 or window.kernel[-1] >= _ONEDNN_LONG_ROW) and not _has_avx512():
        return False  # splitting phases, or a load for each tap, then costs more than transposing
    if problem.computes is Pass.FORWARD:
        return row >= _FULL_ROW and math.prod(window.kernel) <= _MOST_TAPS
    return row >= _FULL_ROW or (
        stride == 1 and window.rank == 2 and window.kernel[-1] < _ONEDNN_LONG_ROW
    )


def _has_avx512() -> bool:
    """Asked of torch, since `device.cpu.compiler` needs Numba, which may not be installed."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def favourites(problem: ConvProblem, host_bound: bool) -> tuple[str, ...]:
    """The algorithms to try before all others, the likely fastest first. They may not apply."""
    suited = suited_algorithms(problem)
    leaders = suited or PLAIN
    is_ours = _beats_vendor(problem, suited) or (host_bound and _is_hidden(problem, suited))
    found = (*leaders, "vendor") if is_ours else ("vendor", *leaders)
    return ("winograd", *found) if _gains_by_winograd(problem) else found


def is_safe_for_winograd(problem: ConvProblem) -> bool:
    """Whether it errs little more than rounding does, and mends the pixels where it would not.

    Its test of a pixel needs many channels, and only a dense forward pass has a quick repair.
    """
    is_wide = problem.fewest_channels >= TILE_CHANNELS and problem.groups == 1
    return (
        problem.computes is Pass.FORWARD
        and problem.dtype is problem.result.dtype is torch.bfloat16
        and is_wide
        and problem.group_out_channels % STEP_CHANNELS == 0
        and problem.macs >= _FEWEST_WINOGRAD_MACS
    )


def _gains_by_winograd(problem: ConvProblem) -> bool:
    winograd, is_measured = Winograd(), problem.device.capability in MEASURED_CAPABILITIES
    if not (is_measured and is_safe_for_winograd(problem)) or winograd.why_not(problem):
        return False
    return winograd.saved_clocks(problem) >= _WINOGRAD_HOST_CLOCKS


def is_small(geometry: Geometry) -> bool:
    """Whether the vendor gets every plain pass of the layer, in any float dtype and order."""
    outputs, inputs, *_ = geometry.weight
    elements = math.prod(geometry.input) + math.prod(geometry.output)
    fewest = _FEWEST_DENSE_MACS
    if min(inputs, outputs // geometry.groups) < TILE_CHANNELS:
        fewest = _FEWEST_DEPTHWISE_MACS if inputs == 1 else _FEWEST_NARROW_MACS
    is_short = 0 < geometry.macs < fewest and elements < _FEWEST_STREAMED_ELEMENTS
    return is_short and all(geometry.input)


def copy_us(elements: int, dtype: torch.dtype) -> float:
    """That an H100 takes to read them and write them."""
    return 2 * elements * dtype.itemsize / _BYTES_PER_US


def _moving_us(geometry: Geometry, dtype: torch.dtype) -> float:
    shapes = geometry.input, geometry.weight, geometry.output
    return copy_us(sum(map(math.prod, shapes)), dtype) / 2


def floor_us(geometry: Geometry, dtype: torch.dtype) -> float:
    """That an H100 needs for a pass: for its bytes or for its arithmetic."""
    return max(_moving_us(geometry, dtype), geometry.macs / _MACS_PER_US)


def saving_us(geometry: Geometry, dtype: torch.dtype, *, channels_last: bool) -> float:
    """A low guess of the GPU time that our kernels save on a pass that the rules give them."""
    outputs, inputs, *kernel = geometry.weight
    moving, floor = _moving_us(geometry, dtype), floor_us(geometry, dtype)
    is_usual = channels_last and len(kernel) == 2  # as are the layers that cuDNN is tuned for
    if inputs == 1 < geometry.groups:
        if not (is_usual and tuple(kernel) in _CUDNN_DEPTHWISE_KERNELS):
            return max(6 * floor, geometry.macs / _DEPTHWISE_MACS_PER_US)
        stride = max(geometry.window.stride)  # which slows its input gradient
        return max(stride * floor, geometry.macs / _USUAL_DEPTHWISE_MACS_PER_US)
    if min(inputs, outputs // geometry.groups) >= TILE_CHANNELS or math.prod(kernel) == 1:
        lead = floor / (4 if len(kernel) == 2 else 2)
        return lead if is_usual else max(lead, 1.5 * moving)  # torch also transposes
    if is_usual and geometry.groups > 1:
        return floor / 2
    if is_usual and inputs % 8 == 0:
        return 2 * floor
    return max(4 * floor, geometry.macs / _NARROW_MACS_PER_US)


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
    macs = problem.macs
    if problem.has_epilogue or problem.history:
        if suited or problem.result.dtype != problem.dtype:
            return True  # one launch against several
        terms = macs // problem.result.numel
        return macs >= _FEWEST_FUSED_MACS or terms <= _MOST_HIDDEN_TERMS
    if "depthwise" in suited:
        return macs >= _FEWEST_DEPTHWISE_MACS and not _cudnn_ties_depthwise(problem)
    is_tied, is_weight_grad = _cudnn_ties_gemm(problem), problem.computes is Pass.WEIGHT_GRAD
    if suited:
        is_tied &= suited[0] == "block_diagonal" and not is_weight_grad
        return macs >= _FEWEST_NARROW_MACS and not is_tied
    if is_weight_grad:
        return macs >= _FEWEST_DENSE_MACS and not is_tied
    elements = problem.input.numel + problem.output.numel
    if macs < _FEWEST_DENSE_MACS and elements < _FEWEST_STREAMED_ELEMENTS:
        return False
    return problem.result.numel >= _FEWEST_DENSE_RESULTS and not is_tied


def _is_hidden(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    """Whether our kernels end a short pass before the host would have got through cuDNN's call."""
    is_shallow = problem.macs <= _MOST_HIDDEN_TERMS * problem.result.numel
    is_split = problem.computes is Pass.WEIGHT_GRAD
    return _suits_dtype(problem, suited) and (is_shallow or is_split)


def _suits_dtype(problem: ConvProblem, suited: tuple[str, ...]) -> bool:
    """In float32, only the layers that memory limits, and large GEMMs in TF32."""
    if problem.dtype is not torch.float32:
        return problem.dtype in HALVES
    if is_depthwise(problem):
        return problem.group_out_channels == 1
    if is_large_gemm(problem.weight.shape, problem.output.shape, problem.groups):
        return problem.tf32 and not _trails_in_tf32(problem)
    is_narrow = problem.fewest_channels < STEP_CHANNELS and has_channels_first(problem)
    return is_narrow and "strip_gemm" in suited


def is_large_gemm(weight: Shape, output: Shape, groups: int) -> bool:
    """Whether it is wide and long enough for our TF32 kernels to keep up with cuDNN's."""
    is_dense = groups == 1 and min(weight[:2]) >= TILE_CHANNELS
    return is_dense and math.prod(output) * math.prod(weight[1:]) >= _FEWEST_TF32_MACS


def _trails_in_tf32(problem: ConvProblem) -> bool:
    if problem.computes is Pass.WEIGHT_GRAD:
        return True  # the tensor cores transpose only 16-bit operands
    is_bare = not (problem.has_epilogue or problem.history)
    is_bare &= problem.window.before == problem.window.after
    has_partial_tile = problem.group_out_channels % TILE_CHANNELS > 0
    return problem.computes is Pass.FORWARD and is_bare and has_partial_tile


def _reuse(problem: ConvProblem) -> float:
    """The MACs for each element of the three tensors."""
    return problem.macs / (problem.input.numel + problem.weight.numel + problem.output.numel)


def _runs_cudnn_alone(problem: ConvProblem) -> bool:
    """Whether torch would launch one of cuDNN's kernels, and nothing else that counts."""
    window = problem.window
    if window.rank == 1 or window.flip or max(window.dilation) > 1:
        return False
    if not window.pads_with_zeros or window.before != window.after:
        return False
    if problem.computes is Pass.WEIGHT_GRAD:
        return has_channels_last(problem) and not problem.bias
    if _reuse(problem) >= _REUSE_THAT_HIDES_A_COPY:
        return True
    hides_bias = problem.macs >= _TERMS_THAT_HIDE_A_BIAS * problem.result.numel
    is_in_order = has_channels_last(problem) and problem.weight.strides[1] == 1
    return is_in_order and (hides_bias or not problem.bias)


def _cudnn_ties_gemm(problem: ConvProblem) -> bool:
    """Whether it is one of cuDNN's best kernels, which tie ours."""
    window, channels = problem.window, problem.group_in_channels
    if not _runs_cudnn_alone(problem):
        return False
    if is_one_window(problem):
        return problem.computes is Pass.INPUT_GRAD  # a plain GEMM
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
        return problem.macs >= _MACS_THAT_HIDE_PARTIAL_SUMS  # so small a tile is slower
    is_hidden = _reuse(problem) >= _REUSE_THAT_HIDES_PARTIAL_SUMS
    return is_hidden and not _overhangs_cudnns_tiles(problem)


def _overhangs_cudnns_tiles(problem: ConvProblem) -> bool:
    """Whether a last tile of outputs is half empty, which ours join to the one before."""
    tiles, rest = divmod(problem.group_out_channels, _CUDNN_TILE_CHANNELS)
    return tiles in (1, 2) and rest == TILE_CHANNELS and max(problem.window.stride) == 1


def _cudnn_ties_depthwise(problem: ConvProblem) -> bool:
    """Whether it is one of the two weight gradients at which cuDNN is as fast as ours."""
    window = problem.window
    kernel = (3, 3) if problem.dtype is torch.float32 else (7, 7)
    is_plain = max(window.stride) == problem.group_out_channels == 1 and _runs_cudnn_alone(problem)
    return problem.computes is Pass.WEIGHT_GRAD and window.kernel == kernel and is_plain
