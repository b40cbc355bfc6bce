"""Implicit GEMM for the forward pass and the input gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.boxes import BoxAxis, box_origin
from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.hardware import sum_type
from convolt.kernels.gpu.sources import Source, load_pixels
from convolt.kernels.gpu.targets import Target, store_pixels
from convolt.kernels.gpu.walks import (
    WalkAxis,
    locate_tap,
    next_tap,
    nth_tap,
    split_phase,
    tap_ranges,
)
from convolt.kernels.gpu.weights import Weights, load_weights
from convolt.runtime.arguments import Const


class Schedule(NamedTuple):
    """A tile's index counts row blocks fastest, then phases, boxes and groups.

    Tiles that run together thus read the same pixels, which stay in the L2 cache.
    """

    tiles: int
    row_blocks: Divisor
    phases: Const  # a pair counts as one
    boxes: Divisor
    has_groups: Const
    depth: Divisor  # blocks of channels to sum over, or for the flat loader channels


@triton.jit
def conv_gemm(
    activations: "tl.tensor | tl.tensor_descriptor",
    filters: "tl.tensor | tl.tensor_descriptor",
    bias: tl.tensor,
    result: "tl.tensor | tl.tensor_descriptor",
    source: Source,
    weights: Weights,
    bias_pitch: tl.tensor,
    target: Target,
    walk: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MERGED: tl.constexpr,  # cells of the last axis that each channel has a row for
    PAIRED: tl.constexpr,  # whether a tile takes two neighbouring phases of the last axis
    PERSISTENT: tl.constexpr,  # whether one pipeline runs through all of a program's tiles
    PRECISION: tl.constexpr,
) -> None:
    """Compute tiles of ROWS channels by one box of PIXELS.

    Tiles: weights [ROWS, DEPTH] @ pixels [DEPTH, PIXELS], over each tap and block of channels.
    Fast because: no column buffer exists; TMA fetches each tap's box straight into shared memory
    and fills in the padding; and with weights on the left, the sum is channels by pixels, which
    either memory order stores in whole vectors. A strided input gradient keeps its vectors by
    interleaving phases, MERGED or PAIRED, before it stores them.
    """
    element: tl.constexpr = result.dtype.element_ty if target.storer == "scatter" else result.dtype
    members: tl.constexpr = 2 if PAIRED else 1
    jobs = tl.cdiv(schedule.tiles - tl.program_id(0), tl.num_programs(0)) * members
    partner = tl.zeros((ROWS, PIXELS), element)
    for job in tl.range(jobs, flatten=PERSISTENT):
        tile = tl.program_id(0) + job // members * tl.num_programs(0)
        rest, row_block = divide(tile, schedule.row_blocks)
        group, box = divide(rest // schedule.phases, schedule.boxes)
        if not schedule.has_groups:
            group = 0
        row = row_block * ROWS
        origin = box_origin(box, boxes)
        first_phase = rest % schedule.phases * members
        phase = split_phase(first_phase + job % members, walk)

        ranges, taps, counters = tap_ranges(phase, origin, walk, boxes)
        steps = taps * schedule.depth.value
        if source.loader == "flat":
            steps = tl.cdiv(steps, DEPTH)
        if PERSISTENT:
            tl.assume(steps > 0)
        total = tl.zeros((ROWS, PIXELS), sum_type(element))
        block = 0
        for step in range(steps):
            if source.loader == "flat":
                index, depth = divide(step * DEPTH + tl.arange(0, DEPTH), schedule.depth)
                depth = tl.where(index < taps, depth, schedule.depth.value)
                tap = nth_tap(index, ranges, phase, walk)[0]
                shifts = nth_tap(index[:, None], ranges, phase, walk)[1]
                channel = depth[:, None]
            else:
                # Taps change fastest, so that a box's channels are reread while still cached.
                tap, shifts = locate_tap(counters, ranges, phase, walk)
                depth = block * DEPTH
                channel = depth
                counters, wrapped = next_tap(counters, ranges, walk)
                block += wrapped
            left = load_weights(filters, weights, group, tap, row, depth, ROWS, DEPTH)
            right = load_pixels(
                activations, source, walk, boxes, origin, shifts, group, channel, DEPTH, PIXELS
            )
            total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
        if bias is not None:
            channels = (row + tl.arange(0, ROWS)) // MERGED
            offsets = (group * target.channels + channels) * bias_pitch
            total += tl.load(bias + offsets, channels < target.channels)[:, None]

        cells = total.to(element)
        if PAIRED:
            if job % members == 1:
                pairs = tl.join(partner, cells).reshape(ROWS, 2 * PIXELS)
                start = split_phase(first_phase, walk)
                store_pixels(result, target, boxes, origin, start, group, row, pairs, members)
            partner = cells
        else:
            if MERGED > 1:
                cells = cells.reshape(ROWS // MERGED, MERGED, PIXELS).permute(0, 2, 1)
                cells = cells.reshape(ROWS // MERGED, PIXELS * MERGED)
            store_pixels(result, target, boxes, origin, phase, group, row // MERGED, cells, MERGED)
