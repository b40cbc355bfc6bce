"""Depthwise convolution in registers, one strip of the last axis for each lane.

A lane holds a vector of channels if they are contiguous, and else one channel, whose cells it loads
as vectors. Either way a strip is a tuple with a [LANES, VECTOR] tensor for each cell, and the last
axis's geometry is a table that the host has worked out:

    CHUNKS  (first cell, cells) of each load, counted from the strip's origin
    TERMS   for each result, its pairs of factors, as places in the two tuples

The batch and the other axes follow `walks`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.hardware import admit_next, await_previous, sum_type
from convolt.kernels.gpu.interleave import columns_of, tile_of
from convolt.kernels.gpu.walks import WalkAxis, locate_tap, nth_tap, tap_ranges
from convolt.runtime.arguments import Const, Scalar


class Field(NamedTuple):
    """An activation, as (channel, *outer axes, last axis)."""

    fanout: Const  # lanes' channels that share one of its own
    step: Const  # cells from one strip to the next
    channel_pitch: Scalar
    sizes: tuple[Scalar, ...]
    pitches: tuple[Scalar, ...]


@triton.jit
def _locate(
    field: Field, channel: tl.tensor, cells: tl.tuple, strip: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The offset of a strip's origin, and whether its row exists."""
    offsets = channel // field.fanout * field.channel_pitch
    for i in tl.static_range(len(cells)):
        offsets += cells[i] * field.pitches[i]
        live &= cells[i].to(tl.uint32) < field.sizes[i].to(tl.uint32)
    return offsets + strip * field.step * field.pitches[len(cells)], live


@triton.jit
def _load_strip(
    data: tl.tensor,
    field: Field,
    channel: tl.tensor,
    cells: tl.tuple,
    strip: tl.tensor,
    live: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    offsets, live = _locate(field, channel, cells, strip, live)
    size = field.sizes[len(cells)].to(tl.uint32)
    values = ()
    for i in tl.static_range(len(CHUNKS)):
        pointers = data + offsets + CHUNKS[i][0] * field.pitches[len(cells)]
        inside = live & ((strip * field.step + CHUNKS[i][0]).to(tl.uint32) < size)
        if CHUNKS[i][1] > 1:
            pointers += tl.arange(0, CHUNKS[i][1])[None, :]
        chunk = tl.load(pointers, inside, 0.0).to(sum_type(data.dtype.element_ty))
        values += columns_of(chunk) if CHUNKS[i][1] > 1 else (chunk,)
    return values


@triton.jit
def _shifted(pixels: tl.tuple, shifts: tl.tuple, walk: "tuple[WalkAxis, ...]") -> tl.tuple:
    cells = ()
    for i in tl.static_range(len(walk)):
        cells += ((pixels[i] + walk[i].base) * walk[i].stride + shifts[i],)
    return cells


@triton.jit
def _accumulate(sums: tl.tuple, left: tl.tuple, right: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(TERMS)):
        total = sums[i]
        for j in tl.static_range(len(TERMS[i])):
            total = tl.fma(left[TERMS[i][j][0]], right[TERMS[i][j][1]], total)
        updated += (total,)
    return updated


@triton.jit
def conv_strips(
    activations: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    source: Field,
    target: Field,
    weight_pitches: tl.tuple,  # of channels, rows of taps, and taps
    bias_pitch: tl.tensor,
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

    start = tl.zeros((LANES, VECTOR), sum_type(result.dtype.element_ty))
    if bias is not None:
        start += tl.load(bias + channel * bias_pitch)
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
        cells = _shifted(pixels, shifts, walk)
        values = _load_strip(activations, source, channel, cells, strip, wanted, CHUNKS)
        pointers = filters + (channel * weight_pitches[0] + taps * weight_pitches[1])
        weights = ()
        for tap in tl.static_range(TAPS):
            weights += (tl.load(pointers + tap * weight_pitches[2], wanted, 0.0).to(start.dtype),)
        sums = _accumulate(sums, weights, values, TERMS)

    offsets, live = _locate(target, channel, own, strip, live)
    room = target.sizes[len(walk)] - strip * target.step
    if PLANAR:
        width: tl.constexpr = triton.next_power_of_2(len(TERMS))
        rounded = ()
        for i in tl.static_range(width):
            rounded += (sums[i % len(TERMS)].to(result.dtype.element_ty),)
        cell = tl.arange(0, width)[None, :]
        live &= (cell < room) & (cell < len(TERMS))
        tl.store(result + offsets + cell * target.pitches[len(walk)], tile_of(rounded), live)
    else:
        for i in tl.static_range(len(TERMS)):
            tl.store(result + offsets + i * target.pitches[len(walk)], sums[i], live & (i < room))


@triton.jit
def weight_grad_strips(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,
    source: Field,
    gradient: Field,
    partial_pitches: tl.tuple,  # of splits, channels, rows of taps, and taps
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
    zeros = ()
    for _ in tl.static_range(len(walk)):
        zeros += (tl.zeros((), tl.int32),)
    ranges = tap_ranges(zeros, zeros, walk, ())[0]

    row_sums = ()
    for _ in tl.static_range(len(TERMS)):
        row_sums += (tl.zeros((LANES, VECTOR), partials.dtype.element_ty),)
    sums = ()
    shifts = ()
    for row in tl.static_range(ROWS):
        sums += (row_sums,)
        shifts += (nth_tap(first_row + row, ranges, zeros, walk)[1],)

    for first in range(0, strips, splits):
        index = first + split
        live = (lane < lanes) & (index < strips)
        strip = digit(index, places[len(walk)])
        pixels = ()
        for i in tl.static_range(len(walk)):
            pixels += (digit(index, places[i]),)
        left = _load_strip(gradients, gradient, channel, pixels, strip, live, GRADIENT_CHUNKS)
        updated = ()
        for row in tl.static_range(ROWS):
            cells = _shifted(pixels, shifts[row], walk)
            right = _load_strip(inputs, source, channel, cells, strip, live, CHUNKS)
            updated += (_accumulate(sums[row], left, right, TERMS),)
        sums = updated

    partials += split * partial_pitches[0] + channel * partial_pitches[1]
    for row in tl.static_range(ROWS):
        for tap in tl.static_range(len(TERMS)):
            offset = (first_row + row) * partial_pitches[2] + tap * partial_pitches[3]
            tl.store(partials + offset, sums[row][tap], lane < lanes)
