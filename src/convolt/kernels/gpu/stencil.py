"""Depthwise convolution in registers, one strip of the last axis for each lane.

A lane holds a vector of channels if they are contiguous, and else one channel, whose cells it loads
as vectors. Either way a strip has a [LANES, VECTOR] tensor for each cell.
"""

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import raise_unless_finite, sum_of
from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.epilogue import Finish
from convolt.kernels.gpu.hardware import admit_next, await_previous, product_sum_type
from convolt.kernels.gpu.strips import (
    Field,
    finished_strip,
    load_strip,
    place_of,
    shifted,
    store_strip,
)
from convolt.kernels.gpu.walks import WalkAxis, every_tap, locate_tap, tap_ranges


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
    finish: Finish,
    walk: "tuple[WalkAxis, ...]",
    places: "tuple[Digit, ...]",  # of a lane: its channels, each outer axis, and its strip
    lanes: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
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

    start = tl.zeros((LANES, VECTOR), product_sum_type(filters.dtype.element_ty))
    starts_with_bias: tl.constexpr = scale is None and start.dtype.is_floating()
    if starts_with_bias and bias is not None:  # which saves an addition for each result
        start += tl.load(bias + channel * finish.bias_pitch).to(start.dtype)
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
        sums, None if starts_with_bias else bias, scale, residual, finish, residual_cells,
        channel, own, strip, live, RESIDUAL_CHUNKS, result.dtype.element_ty,
    )  # fmt: skip
    store_strip(result, target, channel, own, strip, live, sums, PLANAR)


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
