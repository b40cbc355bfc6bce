"""Implicit GEMM for the forward pass and the input gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.boxes import BoxAxis, box_origin
from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.sources import Source, load_pixels
from convolt.kernels.gpu.targets import Target, store_pixels
from convolt.kernels.gpu.walks import WalkAxis, count_taps, nth_tap, split_phase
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


@triton.constexpr_function
def sum_type(element: tl.dtype) -> tl.dtype:
    return tl.float64 if element == tl.float64 else tl.float32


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
    for tile in tl.range(tl.program_id(0), schedule.tiles, tl.num_programs(0), flatten=PERSISTENT):
        rest, row_block = divide(tile, schedule.row_blocks)
        group, box = divide(rest // schedule.phases, schedule.boxes)
        if not schedule.has_groups:
            group = 0
        row = row_block * ROWS
        origin = box_origin(box, boxes)
        first_phase = rest % schedule.phases * (2 if PAIRED else 1)

        sums = ()
        for member in tl.static_range(2 if PAIRED else 1):
            phase = split_phase(first_phase + member, walk)
            taps = count_taps(phase, walk)
            steps = taps * schedule.depth.value
            if source.loader == "flat":
                steps = tl.cdiv(steps, DEPTH)
            if PERSISTENT:
                tl.assume(steps > 0)
            total = tl.zeros((ROWS, PIXELS), sum_type(element))
            for step in range(steps):
                if source.loader == "flat":
                    index, depth = divide(step * DEPTH + tl.arange(0, DEPTH), schedule.depth)
                    depth = tl.where(index < taps, depth, schedule.depth.value)
                    tap = nth_tap(index, phase, walk)[0]
                    shifts = nth_tap(index[:, None], phase, walk)[1]
                    channel = depth[:, None]
                else:
                    # Taps change fastest, so that a box's channels are reread while still cached.
                    tap, shifts, block = nth_tap(step, phase, walk)
                    depth = block * DEPTH
                    channel = depth
                left = load_weights(filters, weights, group, tap, row, depth, ROWS, DEPTH)
                right = load_pixels(
                    activations, source, walk, boxes, origin, shifts, group, channel, DEPTH, PIXELS
                )
                total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
            if bias is not None:
                channels = (row + tl.arange(0, ROWS)) // MERGED
                offsets = (group * target.channels + channels) * bias_pitch
                total += tl.load(bias + offsets, channels < target.channels)[:, None]
            sums += (total.to(element),)

        if PAIRED:
            cells = tl.join(sums[0], sums[1]).reshape(ROWS, 2 * PIXELS)
        elif MERGED > 1:
            cells = sums[0].reshape(ROWS // MERGED, MERGED, PIXELS).permute(0, 2, 1)
            cells = cells.reshape(ROWS // MERGED, PIXELS * MERGED)
        else:
            cells = sums[0]
        phase = split_phase(first_phase, walk)
        store_pixels(
            result, target, boxes, origin, phase, group, row // MERGED, cells, MERGED + PAIRED
        )
