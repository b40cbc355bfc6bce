"""Storing [channels, pixels] tiles into an activation of any layout."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.boxes import BoxAxis, Boxes, lane_cells
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.view import BATCH, CHANNEL, View


class TargetAxis(NamedTuple):
    size: Scalar
    pitch: Scalar
    spread: Const  # cells from one pixel to the next


class Target(NamedTuple):
    channels: Scalar  # in a group
    channel_pitch: Scalar
    group_pitch: Scalar
    axes: tuple[TargetAxis, ...]
    skipped: Scalar  # cells of the last axis's first pixel that lie before the target
    vector: Const  # lanes that are known to be neighbours in memory


@triton.jit
def store_pixels(
    data: tl.tensor,
    target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """Store a box in which each pixel holds CELLS neighbouring cells of the last axis."""
    lane = tl.arange(0, tile.shape[1])
    pixels = lane_cells(origin, lane // CELLS, boxes)
    offsets = group * target.group_pitch
    inside = lane >= 0
    for i in tl.static_range(len(boxes)):
        cell = pixels[i] * target.axes[i].spread + phase[i]
        if i == len(boxes) - 1:
            cell += lane % CELLS - target.skipped
        offsets += cell * target.axes[i].pitch
        inside &= cell.to(tl.uint32) < target.axes[i].size.to(tl.uint32)
    if target.vector > 1:  # the box's run-time shape hides this from the compiler
        offsets = tl.max_contiguous(tl.multiple_of(offsets, target.vector), target.vector)
        inside = tl.max_constancy(inside, target.vector)
    channels = channel + tl.arange(0, tile.shape[0])
    pointers = data + ((channels * target.channel_pitch)[:, None] + offsets[None, :])
    tl.store(pointers, tile, (channels < target.channels)[:, None] & inside[None, :])


def is_planar(view: View) -> bool:
    """Whether the last axis, not the channels, is contiguous."""
    return view.strides[-1] == 1 and (view.strides[CHANNEL] != 1 or view.shape[CHANNEL] == 1)


def target_argument(
    view: View, spreads: Sequence[int], boxes: Boxes, cells: int, skipped: int
) -> Target:
    planar = is_planar(view)
    if planar:
        run = cells * boxes.shape[-1] if cells == spreads[-1] else cells
        apart = 0 if cells == spreads[-1] else spreads[-1]
        vector = math.gcd(view.vector(-1), run, apart, skipped)
    else:
        vector = view.vector(CHANNEL)
    group_pitch, channel_pitch, *cell_pitches = pitches(view, -1 if planar else CHANNEL, vector)
    axes = zip(view.shape[BATCH:], cell_pitches, spreads, strict=True)
    return Target(
        Int(view.shape[CHANNEL], 1 if planar else vector),
        channel_pitch,
        group_pitch,
        tuple(TargetAxis(size, pitch, Const(spread)) for size, pitch, spread in axes),
        skipped or Const(0),
        Const(vector if planar else 1),
    )
