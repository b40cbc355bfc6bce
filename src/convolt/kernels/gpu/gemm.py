"""Implicit GEMM for the forward pass and the input gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import raise_unless_finite
from convolt.kernels.gpu.boxes import BoxAxis, box_origin, lane_cells
from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.epilogue import Finish, finished
from convolt.kernels.gpu.hardware import admit_next, product_sum_type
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
    boxes: Divisor  # that are some tile's own
    all_boxes: int
    backwards: int  # 1 to begin with the last tile, whose pixels a copy has left in the cache
    has_groups: Const
    depth: Divisor  # blocks of channels to sum over, or for the flat loader channels


@triton.jit
def conv_gemm(
    activations: "tl.tensor | tl.tensor_descriptor",
    filters: "tl.tensor | tl.tensor_descriptor",
    history: "tl.tensor_descriptor",
    annex_operand: "tl.tensor_descriptor",  # the filters or the activations, in the annex's blocks
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    result: "tl.tensor | tl.tensor_descriptor",
    alarm: tl.tensor,  # None unless the weights hold zeros that the layer's do not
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
    ANNEX_ROWS: tl.constexpr,  # at most one of these two is not zero
    ANNEX_PIXELS: tl.constexpr,
    MERGED: tl.constexpr,  # cells of the last axis that each channel has a row for
    PAIRED: tl.constexpr,  # whether a tile takes two neighbouring phases of the last axis
    PERSISTENT: tl.constexpr,  # whether one pipeline runs through all of a program's tiles
    PARTS: tl.constexpr,  # of a tile, that pass through shared memory in turn on their way out
    PRECISION: tl.constexpr,
    POSES_AS_FP8: tl.constexpr,  # see `runtime.int8_products`
    CHAINED: tl.constexpr,
) -> None:
    """Compute tiles of ROWS channels by one box of PIXELS.

    Tiles: weights [ROWS, DEPTH] @ pixels [DEPTH, PIXELS], over each tap and block of channels.
    Fast because: no column buffer exists; TMA fetches each tap's box straight into shared memory
    and fills in the padding; and with weights on the left, the sum is channels by pixels, which
    either memory order stores in whole vectors. A strided input gradient keeps its vectors by
    interleaving phases, MERGED or PAIRED, before it stores them.
    Triton's blocks are powers of two. An annex is a second, smaller block of sums that shares one
    operand with the first, so a tile can have 192 channels, or the size that fills a last wave.
    """
    element: tl.constexpr = result.dtype.element_ty if target.storer == "scatter" else result.dtype
    gathers: tl.constexpr = weights.loader == "gather"
    wide: tl.constexpr = product_sum_type(filters.dtype.element_ty if gathers else filters.dtype)
    members: tl.constexpr = 2 if PAIRED else 1
    jobs = tl.cdiv(schedule.tiles - tl.program_id(0), tl.num_programs(0)) * members
    partner = tl.zeros((ROWS, PIXELS), element if residual is None else wide)
    if alarm is not None:
        admit_next(CHAINED)
        checksums = tl.zeros((ROWS // 2,), wide)
    for job in tl.range(jobs, flatten=PERSISTENT):
        tile = tl.program_id(0) + job // members * tl.num_programs(0)
        tile = tl.where(schedule.backwards == 1, schedule.tiles - 1 - tile, tile)
        rest, row_block = divide(tile, schedule.row_blocks)
        group, box = divide(rest // schedule.phases, schedule.boxes)
        if not schedule.has_groups:
            group = 0
        row = row_block * (ROWS + ANNEX_ROWS)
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
        if ANNEX_ROWS:
            annex = tl.zeros((ANNEX_ROWS, PIXELS), wide)
            annex_row, annex_origin = row + ROWS, origin
        elif ANNEX_PIXELS:
            annex = tl.zeros((ROWS, ANNEX_PIXELS), wide)
            annex_row, annex_origin = row, _annex_origin(box, boxes, schedule, PIXELS, ANNEX_PIXELS)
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
            if ANNEX_ROWS:
                lower = load_weights(
                    annex_operand, weights, group, tap, annex_row, depth, ANNEX_ROWS, DEPTH
                )
                annex = tl.dot(lower, right, annex, PRECISION, out_dtype=annex.dtype)
            elif ANNEX_PIXELS:
                further = load_pixels(
                    annex_operand, source, walk, boxes, annex_origin, shifts, group, channel, DEPTH,
                    ANNEX_PIXELS,
                )  # fmt: skip
                annex = tl.dot(left, further, annex, PRECISION, out_dtype=annex.dtype)

        if alarm is not None:
            checksums += _checksums(total)
            if ANNEX_PIXELS:
                checksums += _checksums(annex)
        blocks = ((total, row, origin),)
        if annex_operand is not None:
            blocks += ((annex, annex_row, annex_origin),)
        for i in tl.static_range(len(blocks)):
            cells, first_row, start = blocks[i]
            if POSES_AS_FP8:
                cells = cells.to(tl.int32, bitcast=True)
            if residual is None:  # rounded first, there is half as much to interleave
                channels = ((first_row + tl.arange(0, cells.shape[0])) // MERGED)[:, None]
                number, live = group * target.channels + channels, channels < target.channels
                cells = finished(cells, bias, scale, None, finish, number, live, element)
            if PAIRED:
                cells, partner = tl.join(partner, cells).reshape(ROWS, 2 * PIXELS), cells
                phase = split_phase(first_phase, walk)
            elif MERGED > 1:
                cells = cells.reshape(cells.shape[0] // MERGED, MERGED, cells.shape[1])
                cells = cells.permute(0, 2, 1).reshape(cells.shape[0], cells.shape[2] * MERGED)
            if not PAIRED or job % members == 1:
                _store_parts(
                    result, bias, scale, residual, finish, target, residual_cells, boxes, start,
                    phase, group, first_row // MERGED, cells, PARTS, MERGED * members, element,
                )  # fmt: skip
    if alarm is not None:
        raise_unless_finite(alarm, checksums)


@triton.jit
def _checksums(tile: tl.tensor) -> tl.tensor:
    """Non-finite if some accumulator is, for one instruction in every four of them.

    A NaN or Inf in a pixel reaches all rows, so one of each lane's two will do; and a multiply-add
    takes in two columns. One that overflows raises a false alarm, which costs only time.
    """
    upper, _ = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 3, 1).split()
    even, odd = upper.reshape(tile.shape[0] // 2, tile.shape[1] // 2, 2).split()
    return tl.sum(even * odd, 1)


@triton.jit
def _annex_origin(
    box: tl.tensor,
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    PIXELS: tl.constexpr,
    ANNEX_PIXELS: tl.constexpr,
) -> tl.tuple:
    """The boxes that no tile has for its own are shared out. Any further annex lies outside."""
    sharers: tl.constexpr = PIXELS // ANNEX_PIXELS
    shared = schedule.boxes.value + box // sharers
    origin = lane_cells(box_origin(shared, boxes), box % sharers * ANNEX_PIXELS, boxes)
    outside = boxes[0].box.radix.value << boxes[0].bits
    return (tl.where(shared < schedule.all_boxes, origin[0], outside),) + origin[1:]


@triton.jit
def _store_parts(
    result: "tl.tensor | tl.tensor_descriptor",
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    finish: Finish,
    target: Target,
    residual_cells: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    PARTS: tl.constexpr,
    CELLS: tl.constexpr,  # of a pixel
    ELEMENT: tl.constexpr,
) -> None:
    """With a residual, the tile still holds bare sums, and each part is finished here."""
    own = (channel + tl.arange(0, tile.shape[0]))[:, None]
    number, live = group * target.channels + own, own < target.channels
    parts = _in_parts(tile, PARTS)
    for i in tl.static_range(PARTS):
        start = lane_cells(origin, i * tile.shape[1] // (PARTS * CELLS), boxes) if i else origin
        part = parts[i]
        if residual is not None:
            added = fetch_pixels(
                residual, residual_cells, boxes, start, phase, group, channel,
                part.shape[0], part.shape[1], CELLS,
            )  # fmt: skip
            part = finished(part, bias, scale, added, finish, number, live, ELEMENT)
        store_pixels(result, target, boxes, start, phase, group, channel, part, CELLS)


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
