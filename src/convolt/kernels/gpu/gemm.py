"""Implicit GEMM for the forward pass and the input gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.boxes import BoxAxis, box_origin, lane_cells
from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.epilogue import Finish, finished
from convolt.kernels.gpu.hardware import product_sum_type
from convolt.kernels.gpu.sources import Source, load_pixels
from convolt.kernels.gpu.targets import Target, fetch_pixels, store_pixels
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
    history: "tl.tensor_descriptor",
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    result: "tl.tensor | tl.tensor_descriptor",
    source: Source,
    weights: Weights,
    finish: Finish,
    target: Target,
    residual_cells: Target,
    walk: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MERGED: tl.constexpr,  # cells of the last axis that each channel has a row for
    PAIRED: tl.constexpr,  # whether a tile takes two neighbouring phases of the last axis
    PERSISTENT: tl.constexpr,  # whether one pipeline runs through all of a program's tiles
    PARTS: tl.constexpr,  # of a tile, that pass through shared memory in turn on their way out
    PRECISION: tl.constexpr,
    POSES_AS_FP8: tl.constexpr,  # see `runtime.int8_products`
) -> None:
    """Compute tiles of ROWS channels by one box of PIXELS.

    Tiles: weights [ROWS, DEPTH] @ pixels [DEPTH, PIXELS], over each tap and block of channels.
    Fast because: no column buffer exists; TMA fetches each tap's box straight into shared memory
    and fills in the padding; and with weights on the left, the sum is channels by pixels, which
    either memory order stores in whole vectors. A strided input gradient keeps its vectors by
    interleaving phases, MERGED or PAIRED, before it stores them.
    """
    element: tl.constexpr = result.dtype.element_ty if target.storer == "scatter" else result.dtype
    gathers: tl.constexpr = weights.loader == "gather"
    wide: tl.constexpr = product_sum_type(filters.dtype.element_ty if gathers else filters.dtype)
    members: tl.constexpr = 2 if PAIRED else 1
    jobs = tl.cdiv(schedule.tiles - tl.program_id(0), tl.num_programs(0)) * members
    partner = tl.zeros((ROWS, PIXELS), element if residual is None else wide)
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
        total = tl.zeros((ROWS, PIXELS), wide)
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
                activations, source, walk, boxes, origin, shifts, group, channel, DEPTH, PIXELS,
                history,
            )  # fmt: skip
            total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)

        cells = total.to(tl.int32, bitcast=True) if POSES_AS_FP8 else total
        if residual is None:  # rounded first, there is half as much to interleave
            channels = ((row + tl.arange(0, ROWS)) // MERGED)[:, None]
            number, live = group * target.channels + channels, channels < target.channels
            cells = finished(cells, bias, scale, None, finish, number, live, element)
        if PAIRED:
            tile_cells = tl.join(partner, cells).reshape(ROWS, 2 * PIXELS)
            phase = split_phase(first_phase, walk)
            partner = cells
        elif MERGED > 1:
            tile_cells = cells.reshape(ROWS // MERGED, MERGED, PIXELS).permute(0, 2, 1)
            tile_cells = tile_cells.reshape(ROWS // MERGED, PIXELS * MERGED)
        else:
            tile_cells = cells
        if not PAIRED or job % members == 1:
            run: tl.constexpr = MERGED * members
            first = row // MERGED
            own = (first + tl.arange(0, ROWS // MERGED))[:, None]
            index, exists = group * target.channels + own, own < target.channels
            parts = _in_parts(tile_cells, PARTS)
            for i in tl.static_range(PARTS):
                start = lane_cells(origin, i * PIXELS // PARTS, boxes) if i else origin
                part = parts[i]
                if residual is not None:
                    added = fetch_pixels(
                        residual, residual_cells, boxes, start, phase, group, first,
                        part.shape[0], part.shape[1], run,
                    )  # fmt: skip
                    part = finished(part, bias, scale, added, finish, index, exists, element)
                store_pixels(result, target, boxes, start, phase, group, first, part, run)


@triton.jit
def _in_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Runs of its columns. Each lane keeps its own registers."""
    parts = (tile,)
    for _ in tl.static_range(int(PARTS).bit_length() - 1):
        halves = ()
        for i in tl.static_range(len(parts)):
            pair = parts[i].reshape(tile.shape[0], 2, parts[i].shape[1] // 2).permute(0, 2, 1)
            low, high = pair.split()
            halves += (low, high)
        parts = halves
    return parts
