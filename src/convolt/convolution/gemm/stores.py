"""Storing [channels, pixels] tiles into an activation of any layout, and loading such tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution.gemm.loads import box_view, channels_first_view, needs_whole_blocks
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH, CHANNEL, GROUP, View
from convolt.device.gpu.indexing import tile_offsets
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, lane_pixels
from convolt.runtime.arguments import Const, Descriptor, Int, Scalar, pitches


class TargetAxis(NamedTuple):
    size: Scalar
    pitch: Scalar
    spread: Const  # cells from one pixel to the next


class Target(NamedTuple):
    storer: Const  # "box" and "planar" are TMA, as for loads; "scatter" is pointers
    channels: Scalar  # in a group
    channel_pitch: Scalar
    group_pitch: Scalar
    axes: tuple[TargetAxis, ...]
    skipped: Scalar  # cells of the last axis's first pixel that lie before the target
    vector: Const  # pixels that a lane stores at once; 0 where lanes lie along the channels


@triton.jit
def store_pixels(
    data: "tl.tensor | tl.tensor_descriptor",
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
    if target.storer == "scatter":
        channels = channel + tl.arange(0, tile.shape[0])
        lanes = tl.arange(0, tile.shape[1])
        offsets, inside = _locate(target, boxes, origin, phase, group, channels, lanes, CELLS)
        tl.store(data + offsets, tile, inside)
    else:
        if target.storer == "box":
            tile = tile.T
        data.store(_corner(target, origin, phase, group, channel), tile.reshape(data.block_shape))


@triton.jit
def fetch_pixels(
    data: "tl.tensor | tl.tensor_descriptor",
    target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    CELLS: tl.constexpr,
) -> tl.tensor:
    """Load the cells that `store_pixels` would store.

    Prefetching them into the L2 cache before the tile's sums makes it slower, not faster.
    """
    if target.storer == "scatter":
        channels, lanes = channel + tl.arange(0, CHANNELS), tl.arange(0, LANES)
        offsets, inside = _locate(target, boxes, origin, phase, group, channels, lanes, CELLS)
        tile = tl.load(data + offsets, inside)
    else:
        tile = data.load(_corner(target, origin, phase, group, channel))
        if target.storer == "box":
            tile = tile.reshape(LANES, CHANNELS).T
        else:
            tile = tile.reshape(CHANNELS, LANES)
    return tile


@triton.jit
def _corner(
    target: Target, origin: tl.tuple, phase: tl.tuple, group: tl.tensor, channel: tl.tensor
) -> tl.tuple:
    """For TMA: the coordinates of a tile."""
    if target.storer == "box":
        inner = group * target.group_pitch + channel
        for i in tl.static_range(len(origin)):
            inner += phase[i] * target.axes[i].pitch
        index = origin + (inner,)
    else:
        index = origin[: len(origin) - 1]
        index += (group * target.channels + channel, origin[len(origin) - 1])
    return index


@triton.jit
def _locate(
    target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channels: tl.tensor,
    lane: tl.tensor,
    CELLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For pointers: the offsets of a [channels, lanes] tile, and where it lies inside."""
    pixels = lane_pixels(origin, lane // CELLS, boxes)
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
    offsets = tile_offsets((channels * target.channel_pitch)[:, None], offsets, target.vector == 1)
    return offsets, (channels < target.channels)[:, None] & inside[None, :]


def is_channels_first(view: View) -> bool:
    """Whether the last axis, not the channels, is contiguous."""
    return view.strides[-1] == 1 and (view.strides[CHANNEL] != 1 or view.shape[CHANNEL] == 1)


def target_descriptor(
    view: View, spreads: Sequence[int], boxes: Boxes, channels: int
) -> Descriptor | None:
    """A descriptor that stores tiles of one cell a pixel, if TMA can."""
    sizes = zip(view.shape[BATCH:], spreads, strict=True)
    walks = [Walk(ceil_div(size, spread), taps=spread, stride=spread) for size, spread in sizes]
    if needs_whole_blocks(view, walks) and view.shape[CHANNEL] % channels:
        return None
    if view.vector(-1 if is_channels_first(view) else CHANNEL) * view.dtype.itemsize < 16:
        return None  # TMA writes 16 bytes at a time, even past the end of a run
    pixels = math.prod(boxes.shape)
    if described := box_view(view, walks):
        return Descriptor(described, (*boxes.shape, channels), (pixels, channels))
    if boxes.shape[-1] == pixels and (described := channels_first_view(view, walks)):
        return Descriptor(described, (*boxes.shape[:-1], channels, pixels), (channels, pixels))
    return None


def target_argument(
    view: View, spreads: Sequence[int], boxes: Boxes, cells: int, skipped: int, *, tma: bool
) -> Target:
    channels_first = is_channels_first(view)
    if tma:
        unused = Const(0)
        strided = zip(view.shape[BATCH:], view.strides[BATCH:], spreads, strict=True)
        tma_axes = (
            TargetAxis(unused, p if min(n, s) > 1 else unused, unused) for n, p, s in strided
        )
        return Target(
            Const("planar" if channels_first else "box"),
            view.shape[CHANNEL],
            unused,
            view.strides[GROUP] if view.shape[GROUP] > 1 else unused,
            tuple(tma_axes),
            unused,
            unused,
        )
    if channels_first:
        run = cells * boxes.shape[-1] if cells == spreads[-1] else cells
        apart = 0 if cells == spreads[-1] else spreads[-1]
        vector = math.gcd(view.vector(-1), run, apart, skipped)
    else:
        vector = view.vector(CHANNEL)
    group_pitch, channel_pitch, *cell_pitches = pitches(
        view, -1 if channels_first else CHANNEL, vector
    )
    axes = zip(view.shape[BATCH:], cell_pitches, spreads, strict=True)
    return Target(
        Const("scatter"),
        Int(view.shape[CHANNEL], 1 if channels_first else vector),
        channel_pitch,
        group_pitch,
        tuple(TargetAxis(size, pitch, Const(spread)) for size, pitch, spread in axes),
        skipped or Const(0),
        Const(vector if channels_first else 0),
    )
