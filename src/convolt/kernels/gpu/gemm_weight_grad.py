"""Implicit GEMM for the weight gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import raise_unless_finite
from convolt.kernels.gpu.boxes import BoxAxis, box_origin
from convolt.kernels.gpu.digits import Digit, Divisor, digit, divide
from convolt.kernels.gpu.hardware import admit_next, sum_type
from convolt.kernels.gpu.sources import Source, load_pixels
from convolt.kernels.gpu.walks import WalkAxis, nth_tap, split_phase, tap_ranges
from convolt.runtime.arguments import Const, Scalar


class Shares(NamedTuple):
    """What each program sums. Those of one split run together, and so share its pixels in L2."""

    split: Digit
    group: Digit
    row_block: Digit
    panel_set: Digit
    boxes: int
    steps: int  # the most boxes of one split
    split_pitch: int  # in boxes, as is the next
    step_pitch: int
    last_row: Scalar  # at which a tile may start, and the same for a panel
    last_column: Scalar


class Partials(NamedTuple):
    """A view of (split, group, tap, row, channel)."""

    taps: Const
    rows: Scalar
    channels: Scalar
    channel_divisor: Divisor
    pitches: tuple[Scalar, ...]


@triton.jit
def weight_grad_gemm(
    inputs: "tl.tensor | tl.tensor_descriptor",
    gradients: "tl.tensor | tl.tensor_descriptor",
    result: tl.tensor,
    bias_partials: tl.tensor,  # of (split, group, row)
    alarm: tl.tensor,
    is_armed: tl.tensor,
    input_source: Source,
    gradient_source: Source,
    partials: Partials,
    walk: "tuple[WalkAxis, ...]",
    still: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    shares: Shares,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
    PANELS: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum PANELS tiles of ROWS output channels by COLUMNS input channels over a share of the boxes.

    Tiles: gradient [ROWS, PIXELS] @ input [PIXELS, COLUMNS], with the input shifted by the panel's
    tap. Each split of the pixels has its own partial sums, so no atomics are needed.
    Fast because: the panels share one load of the gradient, so narrow layers still do enough
    arithmetic for each byte.
    """
    admit_next(CHAINED)
    program = tl.program_id(0)
    split = digit(program, shares.split)
    group = digit(program, shares.group)
    row = tl.minimum(digit(program, shares.row_block) * ROWS, shares.last_row)
    first_panel = digit(program, shares.panel_set) * PANELS
    zeros = split_phase(tl.zeros((), tl.int32), walk)
    ranges = tap_ranges(zeros, zeros, walk, boxes)[0]

    taps = ()
    channels = ()
    shifts = ()
    sums = ()
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            column = (first_panel + panel) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
            index, channel = divide(column, partials.channel_divisor)
            channel = tl.where(index < partials.taps, channel, partials.channels)
            tap, shift, _ = nth_tap(index, ranges, zeros, walk)
        else:
            tap, shift, block = nth_tap(first_panel + panel, ranges, zeros, walk)
            channel = tl.minimum(block * COLUMNS, shares.last_column)
        taps += (tap,)
        channels += (channel,)
        shifts += (shift,)
        sums += (tl.zeros((ROWS, COLUMNS), sum_type(result.dtype.element_ty)),)
    totals = tl.zeros((ROWS, 16), sums[0].dtype)

    # From the end of memory, which a copy has left in the L2 cache.
    remaining = shares.boxes - split * shares.split_pitch
    for step in range(tl.minimum(tl.cdiv(remaining, shares.step_pitch), shares.steps)):
        origin = box_origin(remaining - 1 - step * shares.step_pitch, boxes)
        left = load_pixels(
            gradients, gradient_source, still, boxes, origin, zeros, group, row, ROWS, PIXELS
        )
        updated = ()
        for panel in tl.static_range(PANELS):
            right = load_pixels(
                inputs,
                input_source,
                walk,
                boxes,
                origin,
                shifts[panel],
                group,
                channels[panel],
                COLUMNS,
                PIXELS,
            )
            updated += (tl.dot(left, right.T, sums[panel], PRECISION, out_dtype=sums[panel].dtype),)
        sums = updated
        if bias_partials is not None:
            ones = tl.full((PIXELS, 16), 1, left.dtype)
            totals = tl.dot(left, ones, totals, PRECISION, out_dtype=totals.dtype)

    if is_armed == 1:
        checksums = tl.sum(sums[0], 1)
        for panel in tl.static_range(1, PANELS):
            checksums += tl.sum(sums[panel], 1)
        raise_unless_finite(alarm, checksums)
    rows = (row + tl.arange(0, ROWS))[:, None]
    start = split * partials.pitches[0] + group * partials.pitches[1] + rows * partials.pitches[3]
    for panel in tl.static_range(PANELS):
        if input_source.loader == "flat":
            columns = channels[panel].T
            offsets = taps[panel].T * partials.pitches[2]
        else:
            columns = (channels[panel] + tl.arange(0, COLUMNS))[None, :]
            offsets = taps[panel] * partials.pitches[2]
        offsets += start + columns * partials.pitches[4]
        inside = (rows < partials.rows) & (columns < partials.channels)
        tl.store(result + offsets, sums[panel], inside)
    if bias_partials is not None:
        bias_partials += (split * shares.group.radix.value + group) * partials.rows + rows
        copies = tl.arange(0, 16)[None, :]
        is_first = (first_panel == 0) & (copies == 0)
        tl.store(bias_partials + copies, totals, is_first & (rows < partials.rows))
