"""Depthwise convolution in registers, with one strip for each lane; see `convolution.strips`.

Channels-last, a lane holds a vector of channels. Channels-first, it holds one channel and loads
vectors of its pixels. Either way a strip has a [LANES, VECTOR] tensor for each pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from convolt.convolution import repair, strips
from convolt.convolution.gemm.staging import written_out
from convolt.convolution.layer import KERNEL, LayerViews, ungrouped
from convolt.convolution.problem import Pass
from convolt.convolution.repair import raise_unless_finite, sum_of
from convolt.convolution.strips import Layout
from convolt.core.algorithm import config_name
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import View
from convolt.device.gpu.copy import sum_axes
from convolt.device.gpu.epilogue import KernelEpilogue, accumulator_type
from convolt.device.gpu.indexing import Digit, admit_next, await_previous, digit, digits
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap, locate_tap, tap_ranges
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_WARP = 32
_MOST_UNROLLED = 100  # loads or accumulators of a lane; more compile slowly, and spill
_MOST_IDLE = 1.3  # lanes for each strip, where CTAs keep to one row


@dataclass(frozen=True)
class DepthwiseConfig:
    strip_length: int  # in pixels of the result, or for a weight gradient of the output
    vector: int  # channels of a lane, at most
    warps: int
    tap_rows: int  # that are unrolled, or for a weight gradient that one lane accumulates
    lanes_per_sm: int = 0  # that a weight gradient's split-K aims for

    @property
    def name(self) -> str:
        lane = {"strip": self.strip_length, "vector": self.vector, "rows": self.tap_rows}
        return config_name(**lane, warps=self.warps, lanes_per_sm=self.lanes_per_sm)


def candidates(layer: LayerViews) -> list[DepthwiseConfig]:
    """The likely fastest first, as fitted to `benchmarks/sweep.py` on an H100."""
    layer = layer.simplified()
    *outer, slide = layer.slides
    rows, is_wgrad = outer[-1].taps if outer else 1, layer.computes is Pass.WEIGHT_GRAD
    channels_first = strips.pixels_are_inner(_leader(layer))
    width = layer.input.vector(-1) if channels_first else 1

    def config(length: int, vector: int, lanes_per_sm: int = 0) -> DepthwiseConfig:
        loads = rows * ((length - 1) * slide.stride + slide.span) // width
        accumulators = rows * slide.taps * (vector if is_wgrad else 4)
        tap_rows = rows if max(loads, accumulators) <= _MOST_UNROLLED else 1
        is_one_row = channels_first and layer.taps == slide.taps and not is_wgrad
        return DepthwiseConfig(length, vector, 2 if is_one_row else 4, tap_rows, lanes_per_sm)

    # Longer strips share more of their loads, which pays where arithmetic is the limit.
    if channels_first and is_wgrad:
        configs = [config(8, 1, 1024), config(16, 1, 2048)]
        is_second = layer.taps > rows * slide.taps and slide.stride == 1
    elif channels_first:
        configs = [config(8, 1), config(16, 1)]
        is_second = min(rows, slide.taps) > 4
        if slide.stride > 1:
            is_second = layer.computes is Pass.INPUT_GRAD
    elif is_wgrad:
        configs = [config(8, 2, 512), config(4, 4, 512)]
        fits = rows * slide.taps * 4 <= _MOST_UNROLLED and _leader(layer).vector(0) >= 4
        is_second = fits and slide.taps <= 4 * slide.stride
    else:
        skips_pixels = slide.stride > 1 and layer.computes is Pass.FORWARD
        configs = [config(4 if skips_pixels else 8, 4), config(14, 2)]
        is_second = slide.taps > 16
    return configs[::-1] if is_second else configs


def lower(recorder: Recorder, layer: LayerViews, config: DepthwiseConfig) -> None:
    layer = layer.simplified()
    if layer.slides[-1].repeats_pixels and strips.pixels_are_inner(_leader(layer)):
        layer = written_out(recorder, layer)  # a vector of pixels cannot follow such padding
    (_lower_wgrad if layer.computes is Pass.WEIGHT_GRAD else _lower_conv)(recorder, layer, config)


@triton.jit
def _accumulate(acc: tl.tuple, left: tl.tuple, right: tl.tuple, MACS: tl.constexpr) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(MACS)):
        total = acc[i]
        for j in tl.static_range(len(MACS[i])):
            one, other = left[MACS[i][j][0]], right[MACS[i][j][1]]
            total = total + one * other if total.dtype.is_int() else tl.fma(one, other, total)
        updated += (total,)
    return updated


@triton.jit
def conv_strips(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    source: Layout,
    past: Layout,  # of the history
    residual_layout: Layout,
    target: Layout,
    weight_pitches: tl.tuple,  # of channels, rows of taps, and taps
    epilogue: KernelEpilogue,
    walk: "tuple[WalkAxis, ...]",
    places: "tuple[Digit, ...]",  # of a lane: its channels, each outer axis, and its strip
    lanes: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    ONE_ROW: tl.constexpr,  # whether all of a CTA's strips lie in one row
    TAP_ROWS: tl.constexpr,  # that one phase has at most
    UNROLL: tl.constexpr,
    TAPS: tl.constexpr,  # in a row
    CHUNKS: tl.constexpr,
    MACS: tl.constexpr,
    PAST_CHUNKS: tl.constexpr,
    PAST_MACS: tl.constexpr,
    RESIDUAL_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute LANES strips of a forward pass or an input gradient, one row of taps after another.

    Layout: the source and the weight have the result's memory order, whichever that is.
    Fast because: a loaded pixel serves every tap of the row, and lanes are numbered through all the
    axes, so that none idles whatever the number of channels.
    """
    await_previous(CHAINED)
    lane = tl.program_id(0) * LANES
    within = tl.arange(0, LANES)[:, None]
    live = lane + within < lanes
    if ONE_ROW:  # an unaligned store moves values between lanes, and works their places out again
        strip = digit(lane, places[len(walk) + 1]) + within
    else:
        lane += within
        strip = digit(lane, places[len(walk) + 1])
    channel = digit(lane, places[0]) * VECTOR + tl.arange(0, VECTOR)[None, :]
    own = ()
    pixels = ()
    phase = ()
    for i in tl.static_range(len(walk)):
        own += (digit(lane, places[i + 1]),)
        pixels += (own[i] // walk[i].phases,)
        phase += (own[i] % walk[i].phases,)
    ranges = tap_ranges(phase, pixels, walk, ())[0]

    start = tl.zeros((LANES, VECTOR), accumulator_type(filters.dtype.element_ty))
    starts_with_bias: tl.constexpr = scale is None and start.dtype.is_floating()
    if starts_with_bias and bias is not None:  # which saves an addition for each result
        start += tl.load(bias + channel * epilogue.bias_pitch).to(start.dtype)
    acc = (start,) * len(MACS)
    for tap_row in tl.range(TAP_ROWS, loop_unroll_factor=UNROLL):
        counters = ()
        rest = tap_row
        wanted = live
        for i in tl.static_range(len(walk) - 1, -1, -1):
            counters = (rest % triton.cdiv(walk[i].taps, walk[i].tap_step),) + counters
            rest //= triton.cdiv(walk[i].taps, walk[i].tap_step)
            if not walk[i].is_even:
                wanted &= counters[0] < ranges[i][1]
        taps, shifts = locate_tap(counters, ranges, phase, walk)
        row = strips.shifted(pixels, shifts, walk)
        where = (channel, row, strip, wanted)
        values = strips.load(activations, source, where, CHUNKS, start.dtype)
        pointers = filters + (channel * weight_pitches[0] + taps * weight_pitches[1])
        weights = ()
        for tap in tl.static_range(TAPS):
            weights += (tl.load(pointers + tap * weight_pitches[2], wanted, 0.0).to(start.dtype),)
        acc = _accumulate(acc, weights, values, MACS)
        if history is not None:  # it has zeros wherever the source has pixels
            if len(walk) > 1:
                row = (row[0], row[1] + past.sizes[1]) + row[2:]
            where = (channel, row, strip, wanted)
            earlier = strips.load(history, past, where, PAST_CHUNKS, start.dtype)
            acc = _accumulate(acc, weights, earlier, PAST_MACS)

    where = (channel, own, strip, live)
    results = strips.with_epilogue(
        acc, None if starts_with_bias else bias, scale, residual, epilogue, residual_layout,
        where, RESIDUAL_CHUNKS, result.dtype.element_ty,
    )  # fmt: skip
    strips.store(result, target, where, results, CHANNELS_FIRST)


def _lower_conv(recorder: Recorder, layer: LayerViews, config: DepthwiseConfig) -> None:
    multiplier = layer.out_channels
    source, target = ungrouped(layer.source), ungrouped(layer.target)
    weight = ungrouped(layer.weight).flatten(1, KERNEL)
    walks = [Walk.forward(slide) for slide in layer.slides]
    fanout, epilogue = multiplier, layer.epilogue.reshaped(ungrouped)
    modes = [slide.effective_mode for slide in layer.slides]
    if layer.computes is Pass.INPUT_GRAD:
        fanout, weight = 1, weight.flip(range(1, weight.rank))
        walks = [Walk.backward(slide) for slide in layer.slides]
    channels_first = strips.pixels_are_inner(target)
    source = strips.in_order(recorder, source, channels_first=channels_first)
    if (layer.computes is Pass.INPUT_GRAD and multiplier > 1) or len(walks) == 1:
        # The outputs that one input channel feeds are summed like the taps of a further axis.
        members = multiplier // fanout
        source, weight = source.split(0, members), weight.split(0, members)
        target, epilogue = target.expand(1), epilogue.reshaped(lambda view: view.expand(1))
        walks, modes = [Walk(1, members), *walks], ["zeros", *modes]
    *outer, walk = walks
    widest = math.gcd(config.vector, weight.shape[0])
    is_in_order = channels_first or (weight.strides[0] == 1 and weight.vector(0) >= widest)
    if not (is_in_order and weight.merge(1, weight.rank - 1)):
        weight = strips.dense_copy(recorder, weight, channels_first=channels_first)
    weight = weight.flatten(1, weight.rank - 1)  # (channel, row of taps, tap)

    length = round_up(config.strip_length, walk.phases)
    step, history = length * walk.stride // walk.phases, layer.history and ungrouped(layer.history)
    vector = 0 if channels_first else _vector(config, layer, (source, target, history or source))
    reads = [  # a pixel of an input gradient has only the taps of its phase
        [(tap, at // walk.phases) for tap, at in enumerate(reaches) if at % walk.phases == 0]
        for reaches in map(walk.pixels_read, range(length))
    ]
    layout = Layout.of(source, step, vector, fanout, modes)
    chunks, macs = layout.tables(reads)
    past = past_chunks = past_macs = None
    if history:
        past = Layout.of(history, step, vector, fanout, modes)
        if len(outer) == 1:  # it lies before the last axis, where few of a strip's taps reach
            frames = history.shape[-1]
            reads = [[(tap, pixel + frames) for tap, pixel in own if pixel < 0] for own in reads]
        past_chunks, past_macs = past.tables(reads)
    lanes, row_strips = config.warps * _WARP, ceil_div(target.shape[-1], length)
    one_row = channels_first and round_up(row_strips, lanes) <= _MOST_IDLE * row_strips
    row_lanes = round_up(row_strips, lanes) if one_row else row_strips
    counts = (target.shape[0] // (vector or 1), *target.shape[1:-1], row_lanes)
    phase_taps = [ceil_div(each.taps, each.tap_step) for each in outer]  # at most
    recorder.launch(
        conv_strips,
        ceil_div(math.prod(counts), lanes),
        Resources(config.warps),
        early=True,
        activations=source,
        filters=weight,
        history=history,
        result=target,
        source=layout,
        past=past,
        target=Layout.of(target, length, vector),
        weight_pitches=pitches(weight, 2 if channels_first else 0, vector or 1),
        walk=tuple(each.axis() for each in outer),
        places=digits(counts, _fastest_first(target, channels_first)),
        lanes=math.prod(counts),
        LANES=lanes,
        VECTOR=vector or 1,
        CHANNELS_FIRST=channels_first,
        ONE_ROW=one_row,
        TAP_ROWS=math.prod(phase_taps),
        UNROLL=min(config.tap_rows, phase_taps[-1]),
        TAPS=walk.taps,
        CHUNKS=chunks,
        MACS=macs,
        PAST_CHUNKS=past_chunks,
        PAST_MACS=past_macs,
        **strips.arguments_of_epilogue(recorder, epilogue, length, vector),
    )


@triton.jit
def weight_grad_strips(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    alarm: tl.tensor,
    is_armed: tl.tensor,
    source: Layout,
    gradient: Layout,
    partial_pitches: tl.tuple,  # of splits, channels, rows of taps, and taps
    bias_pitches: tl.tuple,  # of splits and channels
    walk: "tuple[WalkAxis, ...]",
    grid: "tuple[Digit, ...]",  # of a lane: its split, its channels, and its rows of taps
    places: "tuple[Digit, ...]",  # of a strip's index: each outer axis, and the last
    lanes: tl.tensor,
    strip_count: tl.tensor,
    splits: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    TAP_ROWS: tl.constexpr,  # that a lane accumulates
    CHUNKS: tl.constexpr,
    GRADIENT_CHUNKS: tl.constexpr,
    MACS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Accumulate some taps of a lane's channels over every `splits`-th strip, as a split-K.

    Layout: the gradient has the input's memory order, whichever that is.
    Fast because: the accumulators stay in the lane's registers throughout, and no lane waits for
    another. Each stores its own partial sums, so no atomics are needed.
    """
    admit_next(CHAINED)
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None]
    split = digit(lane, grid[0])
    channel = digit(lane, grid[1]) * VECTOR + tl.arange(0, VECTOR)[None, :]
    first_row = digit(lane, grid[2]) * TAP_ROWS

    wide: tl.constexpr = partials.dtype.element_ty
    bias_acc = tl.zeros((LANES, VECTOR), wide)
    acc = ()
    shifts = ()
    for row in tl.static_range(TAP_ROWS):
        acc += ((bias_acc,) * len(MACS),)
        shifts += (every_tap(first_row + row, walk)[1],)

    for first in range(0, strip_count, splits):
        index = first + split
        live = (lane < lanes) & (index < strip_count)
        pixels, strip = strips.split_index(index, places)
        where = (channel, pixels, strip, live)
        grads = strips.load(gradients, gradient, where, GRADIENT_CHUNKS, wide)
        if bias_partials is not None:
            for pixel in tl.static_range(len(grads)):
                bias_acc += grads[pixel]
        updated = ()
        for row in tl.static_range(TAP_ROWS):
            where = (channel, strips.shifted(pixels, shifts[row], walk), strip, live)
            values = strips.load(inputs, source, where, CHUNKS, wide)
            updated += (_accumulate(acc[row], grads, values, MACS),)
        acc = updated

    partials += split * partial_pitches[0] + channel * partial_pitches[1]
    for row in tl.static_range(TAP_ROWS):
        for tap in tl.static_range(len(MACS)):
            offset = (first_row + row) * partial_pitches[2] + tap * partial_pitches[3]
            tl.store(partials + offset, acc[row][tap], lane < lanes)
    if is_armed == 1:
        checksums = tl.zeros((LANES, VECTOR), wide)
        for row in tl.static_range(TAP_ROWS):
            checksums += sum_of(acc[row])
        raise_unless_finite(alarm, checksums)
    if bias_partials is not None:
        bias_partials += split * bias_pitches[0] + channel * bias_pitches[1]
        tl.store(bias_partials, bias_acc, (lane < lanes) & (first_row == 0))


def _lower_wgrad(recorder: Recorder, layer: LayerViews, config: DepthwiseConfig) -> None:
    source, length = ungrouped(layer.input), config.strip_length
    channels_first = strips.pixels_are_inner(source)
    gradient = strips.in_order(recorder, ungrouped(layer.output), channels_first=channels_first)
    walks = [Walk.forward(slide) for slide in layer.slides]
    modes = [slide.effective_mode for slide in layer.slides]
    if len(walks) == 1:
        source, gradient = source.expand(1), gradient.expand(1)
        walks, modes = [Walk(1), *walks], ["zeros", *modes]
    *outer, walk = walks

    vector = 0 if channels_first else _vector(config, layer, (source, gradient))
    layout = Layout.of(source, length * walk.stride, vector, layer.out_channels, modes)
    counts = strips.count_strips(walks, length)
    owners = (gradient.shape[0] // (vector or 1), layer.taps // walk.taps // config.tap_rows)
    splits = max(config.lanes_per_sm * recorder.device.sm_count // math.prod(owners), 1)
    splits = min(round_up(splits, _WARP if channels_first else 1), math.prod(counts))
    grid = (splits, *owners)

    def partial_sums(result: View) -> View:
        """As (split, channel, ...), with those of neighbouring lanes together."""
        dtype = sum_dtype(result.dtype)
        if channels_first:
            return recorder.scratch((*result.shape, splits), dtype).move(-1, 0)
        return recorder.scratch((splits, *result.move(0, -1).shape), dtype).move(-1, 1)

    repair.arm_for_overhang(recorder, layer, length)
    weight, bias = ungrouped(layer.weight), layer.bias_grad
    partials, bias_partials = partial_sums(weight), bias and partial_sums(bias)
    matrix = partials.flatten(2, partials.rank - 1)
    order = [axis - 1 for axis in _fastest_first(gradient, channels_first) if axis > 0]
    recorder.launch(
        weight_grad_strips,
        ceil_div(math.prod(grid), config.warps * _WARP),
        Resources(config.warps),
        inputs=source,
        gradients=gradient,
        partials=matrix,
        bias_partials=bias_partials,
        partial_pitches=pitches(matrix, 0 if channels_first else 1, vector or 1),
        bias_pitches=bias_partials and pitches(bias_partials, None),
        walk=tuple(each.axis() for each in outer),
        grid=digits(grid, (0, 2, 1) if channels_first else (1, 2, 0)),
        places=digits(counts, order),
        lanes=math.prod(grid),
        strip_count=math.prod(counts),
        splits=splits,
        LANES=config.warps * _WARP,
        VECTOR=vector or 1,
        TAP_ROWS=config.tap_rows,
        **strips.wgrad_arguments(layout, Layout.of(gradient, length, vector), walk, length),
        **repair.weight_grad_alarm(recorder, layer),
    )
    sum_axes(recorder, partials, weight)
    if bias and bias_partials:
        sum_axes(recorder, bias_partials, bias)


def _leader(layer: LayerViews) -> View:
    """The activation whose memory order the kernel takes."""
    return ungrouped(layer.output if layer.computes is Pass.FORWARD else layer.input)


def _vector(config: DepthwiseConfig, layer: LayerViews, views: Sequence[View]) -> int:
    """The channels that a lane holds of channels-last views."""
    widest = config.vector if layer.out_channels == 1 else 1
    return math.gcd(widest, *(view.vector(0) for view in views))


def _fastest_first(view: View, channels_first: bool) -> list[int]:
    """The order of the lanes. A CTA should hold neighbouring rows, which share their loads."""
    last = view.rank - 1
    if channels_first:
        return [*range(last, 1, -1), 0, 1]
    return [0, last - 1, last, *range(last - 2, 0, -1)] if last > 2 else [0, 2, 1]
