"""Depthwise convolution in registers, one strip of the last axis for each lane.

A lane holds a vector of channels if they are contiguous, and else one channel, whose cells it loads
as vectors. Either way a strip has a [LANES, VECTOR] tensor for each cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from convolt.convolution.gemm.staging import written_out
from convolt.convolution.layer import KERNEL, LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.repair import (
    arm_for_overhang,
    raise_unless_finite,
    sum_of,
    weight_grad_alarm,
)
from convolt.convolution.strips import (
    Field,
    chunks_of,
    dense_copy,
    finished_strip,
    has_planes,
    in_planes,
    load_strip,
    place_of,
    shifted,
    store_strip,
    strip_epilogue,
    tables,
    widest_load,
)
from convolt.core.algorithm import config_name
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import BATCH, View
from convolt.device.gpu.copy import sum_axes
from convolt.device.gpu.epilogue import KernelEpilogue
from convolt.device.gpu.indexing import (
    Digit,
    admit_next,
    await_previous,
    digit,
    digits,
    dot_accumulator_type,
)
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap, locate_tap, tap_ranges
from convolt.runtime.arguments import pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_WARP = 32
_MOST_UNROLLED = 100  # loads or sums of a lane; with more, compiling is slow and registers run out
_MOST_IDLE = 1.3  # lanes for each strip, where programs keep to one row


@triton.jit
def _accumulate(sums: tl.tuple, left: tl.tuple, right: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(TERMS)):
        total = sums[i]
        for j in tl.static_range(len(TERMS[i])):
            one, other = left[TERMS[i][j][0]], right[TERMS[i][j][1]]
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
    source: Field,
    past: Field,
    residual_cells: Field,
    target: Field,
    weight_pitches: tl.tuple,  # of channels, rows of taps, and taps
    epilogue: KernelEpilogue,
    walk: "tuple[WalkAxis, ...]",
    places: "tuple[Digit, ...]",  # of a lane: its channels, each outer axis, and its strip
    lanes: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    ONE_ROW: tl.constexpr,  # whether all of a program's strips lie in one row
    ROWS: tl.constexpr,  # of taps, that one phase has at most
    UNROLL: tl.constexpr,
    TAPS: tl.constexpr,  # in a row
    CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    PAST_CHUNKS: tl.constexpr,
    PAST_TERMS: tl.constexpr,
    RESIDUAL_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute a forward pass or an input gradient, one row of taps after another.

    Fast because: a loaded cell serves every tap of the row, and lanes are numbered through all the
    axes, so that none idles whatever the number of channels.
    """
    await_previous(CHAINED)
    lane = tl.program_id(0) * LANES
    within = tl.arange(0, LANES)[:, None]
    live = lane + within < lanes
    if ONE_ROW:  # an unaligned store deals lanes out anew, and works their places out again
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

    start = tl.zeros((LANES, VECTOR), dot_accumulator_type(filters.dtype.element_ty))
    starts_with_bias: tl.constexpr = scale is None and start.dtype.is_floating()
    if starts_with_bias and bias is not None:  # which saves an addition for each result
        start += tl.load(bias + channel * epilogue.bias_pitch).to(start.dtype)
    sums = ()
    for _ in tl.static_range(len(TERMS)):
        sums += (start,)
    for row in tl.range(ROWS, loop_unroll_factor=UNROLL):
        counters = ()
        rest = row
        wanted = live
        for i in tl.static_range(len(walk) - 1, -1, -1):
            counters = (rest % triton.cdiv(walk[i].taps, walk[i].tap_step),) + counters
            rest //= triton.cdiv(walk[i].taps, walk[i].tap_step)
            if not walk[i].is_even:
                wanted &= counters[0] < ranges[i][1]
        taps, shifts = locate_tap(counters, ranges, phase, walk)
        cells = shifted(pixels, shifts, walk)
        values = load_strip(activations, source, channel, cells, strip, wanted, CHUNKS, start.dtype)
        pointers = filters + (channel * weight_pitches[0] + taps * weight_pitches[1])
        weights = ()
        for tap in tl.static_range(TAPS):
            weights += (tl.load(pointers + tap * weight_pitches[2], wanted, 0.0).to(start.dtype),)
        sums = _accumulate(sums, weights, values, TERMS)
        if history is not None:  # it has zeros wherever the source has cells
            if len(walk) > 1:
                cells = (cells[0], cells[1] + past.sizes[1]) + cells[2:]
            earlier = load_strip(
                history, past, channel, cells, strip, wanted, PAST_CHUNKS, start.dtype
            )
            sums = _accumulate(sums, weights, earlier, PAST_TERMS)

    sums = finished_strip(
        sums, None if starts_with_bias else bias, scale, residual, epilogue, residual_cells,
        channel, own, strip, live, RESIDUAL_CHUNKS, result.dtype.element_ty,
    )  # fmt: skip
    store_strip(result, target, channel, own, strip, live, sums, CHANNELS_FIRST)


@triton.jit
def weight_grad_strips(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    alarm: tl.tensor,
    is_armed: tl.tensor,
    source: Field,
    gradient: Field,
    partial_pitches: tl.tuple,  # of splits, channels, rows of taps, and taps
    bias_pitches: tl.tuple,  # of splits and channels
    walk: "tuple[WalkAxis, ...]",
    shares: "tuple[Digit, ...]",  # of a lane: its split, its channels, and its rows of taps
    places: "tuple[Digit, ...]",  # of a strip's index: each outer axis, and the last
    lanes: tl.tensor,
    strips: tl.tensor,
    splits: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,  # of taps, that a lane sums
    CHUNKS: tl.constexpr,
    GRADIENT_CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum some taps of a lane's channels over every `splits`-th strip.

    Fast because: the sums stay in the lane's registers throughout, and no lane waits for another.
    Each stores its own partial sums, so no atomics are needed.
    """
    admit_next(CHAINED)
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None]
    split = digit(lane, shares[0])
    channel = digit(lane, shares[1]) * VECTOR + tl.arange(0, VECTOR)[None, :]
    first_row = digit(lane, shares[2]) * ROWS

    wide: tl.constexpr = partials.dtype.element_ty
    total = tl.zeros((LANES, VECTOR), wide)
    row_sums = ()
    for _ in tl.static_range(len(TERMS)):
        row_sums += (total,)
    sums = ()
    shifts = ()
    for row in tl.static_range(ROWS):
        sums += (row_sums,)
        shifts += (every_tap(first_row + row, walk)[1],)

    for first in range(0, strips, splits):
        index = first + split
        live = (lane < lanes) & (index < strips)
        pixels, strip = place_of(index, places)
        left = load_strip(gradients, gradient, channel, pixels, strip, live, GRADIENT_CHUNKS, wide)
        if bias_partials is not None:
            for cell in tl.static_range(len(left)):
                total += left[cell]
        updated = ()
        for row in tl.static_range(ROWS):
            cells = shifted(pixels, shifts[row], walk)
            right = load_strip(inputs, source, channel, cells, strip, live, CHUNKS, wide)
            updated += (_accumulate(sums[row], left, right, TERMS),)
        sums = updated

    partials += split * partial_pitches[0] + channel * partial_pitches[1]
    for row in tl.static_range(ROWS):
        for tap in tl.static_range(len(TERMS)):
            offset = (first_row + row) * partial_pitches[2] + tap * partial_pitches[3]
            tl.store(partials + offset, sums[row][tap], lane < lanes)
    if is_armed == 1:
        checksums = tl.zeros((LANES, VECTOR), wide)
        for row in tl.static_range(ROWS):
            checksums += sum_of(sums[row])
        raise_unless_finite(alarm, checksums)
    if bias_partials is not None:
        bias_partials += split * bias_pitches[0] + channel * bias_pitches[1]
        tl.store(bias_partials, total, (lane < lanes) & (first_row == 0))


@dataclass(frozen=True)
class Strips:
    cells: int  # of a strip of the result, or for a weight gradient of the output
    vector: int  # channels of a lane, at most
    warps: int
    rows: int  # of taps that are unrolled, or for a weight gradient that one lane sums
    lanes_per_sm: int = 0  # that share a weight gradient's pixels

    @property
    def name(self) -> str:
        return config_name(
            strip=self.cells,
            vector=self.vector,
            warps=self.warps,
            rows=self.rows,
            lanes_per_sm=self.lanes_per_sm,
        )


def candidates(layer: LayerViews) -> list[Strips]:
    """The likely fastest first, as fitted to `benchmarks/sweep.py` on an H100."""
    layer = layer.simplified()
    *outer, slide = layer.slides
    row_taps = outer[-1].taps if outer else 1
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    leader = _channels(layer.output if layer.computes is Pass.FORWARD else layer.input)
    channels_first = has_planes(leader)
    width = layer.input.vector(-1) if channels_first else 1

    def strips(cells: int, vector: int, lanes: int = 0) -> Strips:
        loads = row_taps * ((cells - 1) * slide.stride + slide.span) // width
        sums = row_taps * slide.taps * (vector if sums_pixels else 4)
        rows = row_taps if max(loads, sums) <= _MOST_UNROLLED else 1
        is_one_row = channels_first and layer.taps == slide.taps and not sums_pixels
        return Strips(cells, vector, 2 if is_one_row else 4, rows, lanes)

    # Longer strips share more of their loads, which pays where arithmetic is the limit.
    if channels_first and sums_pixels:
        shapes = [strips(8, 1, 1024), strips(16, 1, 2048)]
        is_second = layer.taps > row_taps * slide.taps and slide.stride == 1
    elif channels_first:
        shapes = [strips(8, 1), strips(16, 1)]
        is_second = min(row_taps, slide.taps) > 4
        if slide.stride > 1:
            is_second = layer.computes is Pass.INPUT_GRAD
    elif sums_pixels:
        shapes = [strips(8, 2, 512), strips(4, 4, 512)]
        fits = row_taps * slide.taps * 4 <= _MOST_UNROLLED and leader.vector(0) >= 4
        is_second = fits and slide.taps <= 4 * slide.stride
    else:
        skips_cells = slide.stride > 1 and layer.computes is Pass.FORWARD
        shapes = [strips(4 if skips_cells else 8, 4), strips(14, 2)]
        is_second = slide.taps > 16
    return shapes[::-1] if is_second else shapes


def lower(recorder: Recorder, layer: LayerViews, strips: Strips) -> None:
    layer = layer.simplified()
    leader = layer.output if layer.computes is Pass.FORWARD else layer.input
    if layer.slides[-1].repeats_pixels and has_planes(_channels(leader)):
        layer = written_out(recorder, layer)  # a vector of cells cannot follow such padding
    if layer.computes is Pass.WEIGHT_GRAD:
        _weight_grad(recorder, layer, strips)
    else:
        _convolve(recorder, layer, strips)


def _convolve(recorder: Recorder, layer: LayerViews, strips: Strips) -> None:
    multiplier = layer.out_channels
    source, target = _channels(layer.input), _channels(layer.output)
    weight = _channels(layer.weight).flatten(1, KERNEL)
    walks = [Walk.forward(slide) for slide in layer.slides]
    fanout, epilogue = multiplier, layer.epilogue.reshaped(_channels)
    modes = [slide.effective_mode for slide in layer.slides]
    if layer.computes is Pass.INPUT_GRAD:
        source, target, fanout = target, source, 1
        weight = weight.flip(range(1, weight.rank))
        walks = [Walk.backward(slide) for slide in layer.slides]
    channels_first = has_planes(target)
    source = in_planes(recorder, source, channels_first=channels_first)
    if (layer.computes is Pass.INPUT_GRAD and multiplier > 1) or len(walks) == 1:
        # The outputs that one input channel feeds are summed like the taps of a further axis.
        members = multiplier // fanout
        source, weight = source.split(0, members), weight.split(0, members)
        target, epilogue = target.expand(1), epilogue.reshaped(lambda view: view.expand(1))
        walks.insert(0, Walk(1, members))
        modes.insert(0, "zeros")
    *outer, walk = walks
    weight = _packed(recorder, weight, channels_first=channels_first)

    cells = round_up(strips.cells, walk.phases)
    step = cells * walk.stride // walk.phases
    reads = [
        [
            (tap, reach // walk.phases)
            for tap in range(walk.taps)
            if (reach := cell * walk.stride + walk.offset + tap * walk.dilation) % walk.phases == 0
        ]
        for cell in range(cells)
    ]
    chunks, terms = tables(reads, widest_load(source, step, channels_first=channels_first))
    history = layer.history and _channels(layer.history)
    vector = _vector(strips, (source, target, history or source), channels_first or multiplier > 1)
    past = past_chunks = past_terms = None
    if history:
        past = Field.of(history, step, 0 if channels_first else vector, fanout, modes)
        if len(outer) == 1:  # it lies before the last axis, where few of a strip's taps reach
            frames = history.shape[-1]
            reads = [[(tap, cell + frames) for tap, cell in own if cell < 0] for own in reads]
        past_chunks, past_terms = tables(
            reads, widest_load(history, step, channels_first=channels_first)
        )
    lanes, row = strips.warps * _WARP, ceil_div(target.shape[-1], cells)
    one_row = channels_first and round_up(row, lanes) <= _MOST_IDLE * row
    counts = (
        target.shape[0] // vector,
        *target.shape[1:-1],
        round_up(row, lanes if one_row else 1),
    )
    recorder.launch(
        conv_strips,
        ceil_div(math.prod(counts), lanes),
        Resources(strips.warps),
        early=True,
        activations=source,
        filters=weight,
        history=history,
        result=target,
        source=Field.of(source, step, 0 if channels_first else vector, fanout, modes),
        past=past,
        target=Field.of(target, cells, 0 if channels_first else vector),
        weight_pitches=pitches(weight, 2 if channels_first else 0, vector),
        walk=tuple(each.axis() for each in outer),
        places=digits(counts, _fastest_first(target, channels_first)),
        lanes=math.prod(counts),
        LANES=lanes,
        VECTOR=vector,
        CHANNELS_FIRST=channels_first,
        ONE_ROW=one_row,
        ROWS=math.prod(_most_taps(each) for each in outer),
        UNROLL=min(strips.rows, _most_taps(outer[-1])),
        TAPS=walk.taps,
        CHUNKS=chunks,
        TERMS=terms,
        PAST_CHUNKS=past_chunks,
        PAST_TERMS=past_terms,
        **strip_epilogue(recorder, epilogue, cells, 0 if channels_first else vector),
    )


def _weight_grad(recorder: Recorder, layer: LayerViews, strips: Strips) -> None:
    source = _channels(layer.input)
    channels_first = has_planes(source)
    gradient = in_planes(recorder, _channels(layer.output), channels_first=channels_first)
    walks = [Walk.forward(slide) for slide in layer.slides]
    modes = [slide.effective_mode for slide in layer.slides]
    if len(walks) == 1:
        source, gradient = source.expand(1), gradient.expand(1)
        walks, modes = [Walk(1), *walks], ["zeros", *modes]
    *outer, walk = walks

    cells, step = strips.cells, strips.cells * walk.stride
    reads = [
        [(cell, cell * walk.stride + walk.offset + tap * walk.dilation) for cell in range(cells)]
        for tap in range(walk.taps)
    ]
    chunks, terms = tables(reads, widest_load(source, step, channels_first=channels_first))
    vector = _vector(strips, (source, gradient), channels_first or layer.out_channels > 1)
    channels, rows = gradient.shape[0], layer.taps // walk.taps
    counts = (*gradient.shape[1:-1], ceil_div(gradient.shape[-1], cells))
    owners = channels // vector * (rows // strips.rows)
    splits = max(strips.lanes_per_sm * recorder.device.sm_count // owners, 1)
    splits = min(round_up(splits, _WARP if channels_first else 1), math.prod(counts))

    arm_for_overhang(recorder, layer, (1,) * (len(layer.slides) - 1) + (cells,))
    weight = _channels(layer.weight)
    partials = _partial_sums(recorder, weight, splits, channels_first)
    bias_partials = layer.bias_grad and _partial_sums(
        recorder, layer.bias_grad, splits, channels_first
    )
    matrix = partials.flatten(2, partials.rank - 1)
    lanes = strips.warps * _WARP
    order = [axis - 1 for axis in _fastest_first(gradient, channels_first) if axis > 0]
    recorder.launch(
        weight_grad_strips,
        ceil_div(owners * splits, lanes),
        Resources(strips.warps),
        inputs=source,
        gradients=gradient,
        partials=matrix,
        bias_partials=bias_partials,
        source=Field.of(source, step, 0 if channels_first else vector, layer.out_channels, modes),
        gradient=Field.of(gradient, cells, 0 if channels_first else vector),
        partial_pitches=pitches(matrix, 0 if channels_first else 1, vector),
        bias_pitches=pitches(bias_partials, None) if bias_partials else None,
        walk=tuple(each.axis() for each in outer),
        shares=digits(
            (splits, channels // vector, rows // strips.rows),
            (0, 2, 1) if channels_first else (1, 2, 0),
        ),
        places=digits(counts, order),
        lanes=owners * splits,
        strips=math.prod(counts),
        splits=splits,
        LANES=lanes,
        VECTOR=vector,
        ROWS=strips.rows,
        CHUNKS=chunks,
        GRADIENT_CHUNKS=chunks_of(
            range(cells), widest_load(gradient, cells, channels_first=channels_first)
        )[0],
        TERMS=terms,
        **weight_grad_alarm(recorder, layer),
    )
    sum_axes(recorder, partials, weight)
    if layer.bias_grad and bias_partials:
        sum_axes(recorder, bias_partials, layer.bias_grad)


def _partial_sums(recorder: Recorder, result: View, splits: int, channels_first: bool) -> View:
    """As (split, channel, ...), with neighbouring lanes' sums together."""
    dtype = torch.promote_types(result.dtype, torch.float32)
    if channels_first:
        return recorder.scratch((*result.shape, splits), dtype).move(-1, 0)
    return recorder.scratch((splits, *result.move(0, -1).shape), dtype).move(-1, 1)


def _channels(view: View) -> View:
    """With one axis for the channels of all groups."""
    return view.flatten(0, BATCH)


def _packed(recorder: Recorder, weight: View, *, channels_first: bool) -> View:
    """As (channel, row of taps, tap), with the channels contiguous if the lanes' are."""
    matrix = weight.merge(1, weight.rank - 1)
    if matrix and channels_first:
        return matrix
    return dense_copy(recorder, weight, channels_first=channels_first).flatten(1, weight.rank - 1)


def _vector(strips: Strips, views: Sequence[View], single: bool) -> int:
    return 1 if single else math.gcd(strips.vector, *(view.vector(0) for view in views))


def _fastest_first(view: View, channels_first: bool) -> list[int]:
    """The order of the lanes. A program should hold neighbouring rows, which share their loads."""
    last = view.rank - 1
    if channels_first:
        return [*range(last, 1, -1), 0, 1]
    return [0, last - 1, last, *range(last - 2, 0, -1)] if last > 2 else [0, 2, 1]


def _most_taps(walk: Walk) -> int:
    """Of any one phase."""
    return ceil_div(walk.taps, walk.tap_step)
