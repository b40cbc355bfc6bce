"""Storing [channels, pixels] tiles into an activation of any layout, and fetching their residual.

Each position of a tile's box stands for WIDTH neighbouring pixels of the last axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution.gemm import loads
from convolt.convolution.gemm.loads import UNUSED
from convolt.convolution.layer import is_channels_first
from convolt.core.geometry import ceil_div
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, GROUP, View
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue
from convolt.device.gpu.indexing import tile_offsets
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, box_pixels
from convolt.runtime.arguments import Const, Descriptor, Int, Scalar, pitches


class TargetAxis(NamedTuple):
    size: Scalar = UNUSED
    pitch: Scalar = UNUSED
    spread: Const = UNUSED  # pixels from one position of a box to the next


class Target(NamedTuple):
    """How `store_tile` reaches a result or a residual."""

    storer: Const  # "box" and "channels_first" are TMA, as for loads; "scatter" is pointers
    channels: Scalar  # in a group
    channel_pitch: Scalar
    group_pitch: Scalar
    axes: tuple[TargetAxis, ...]
    skipped: Scalar = UNUSED  # pixels of the last axis's first position that lie before the target
    vector: Const = UNUSED  # pixels that a thread stores at once; 0 where vectors hold channels

    @classmethod
    def by_tma(cls, view: View, spreads: Sequence[int]) -> "Target":
        storer = Const("channels_first" if is_channels_first(view) else "box")
        strided = zip(view.shape[BATCH:], view.strides[BATCH:], spreads, strict=True)
        axes = tuple(TargetAxis(pitch=p if min(n, s) > 1 else UNUSED) for n, p, s in strided)
        group_pitch = view.strides[GROUP] if view.shape[GROUP] > 1 else UNUSED
        return cls(storer, view.shape[CHANNEL], UNUSED, group_pitch, axes)

    @classmethod
    def by_pointers(
        cls, view: View, spreads: Sequence[int], boxes: Boxes, width: int, skipped: int
    ) -> "Target":
        if channels_first := is_channels_first(view):
            run = width * boxes.shape[-1] if width == spreads[-1] else width
            apart = 0 if width == spreads[-1] else spreads[-1]
            unit, vector = -1, math.gcd(view.vector(-1), run, apart, skipped)
        else:
            unit, vector = CHANNEL, view.vector(CHANNEL)
        group_pitch, channel_pitch, *pixel_pitches = pitches(view, unit, vector)
        return cls(
            Const("scatter"),
            Int(view.shape[CHANNEL], 1 if channels_first else vector),
            channel_pitch,
            group_pitch,
            tuple(map(TargetAxis, view.shape[BATCH:], pixel_pitches, map(Const, spreads))),
            skipped or Const(0),
            Const(vector if channels_first else 0),
        )


@triton.jit
def store_tile(
    result: "tl.tensor | tl.tensor_descriptor",
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    epilogue: KernelEpilogue,
    target: Target,
    residual_target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """With a residual, the tile is still the bare accumulator, and its epilogue runs here."""
    own = (channel + tl.arange(0, tile.shape[0]))[:, None]
    number, live = group * target.channels + own, own < target.channels
    parts = _in_parts(tile, PARTS)
    for i in tl.static_range(PARTS):
        start = box_pixels(origin, i * tile.shape[1] // (PARTS * WIDTH), boxes) if i else origin
        part = parts[i]
        if residual is not None:
            added = _fetch(
                residual, residual_target, boxes, start, phase, group, channel,
                part.shape[0], part.shape[1], WIDTH,
            )  # fmt: skip
            part = apply_epilogue(part, bias, scale, added, epilogue, number, live, ELEMENT)
        _store(result, target, boxes, start, phase, group, channel, part, WIDTH)


@triton.jit
def _in_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Runs of its columns. Each thread keeps its own registers."""
    parts = (tile,)
    for _ in tl.static_range(int(PARTS).bit_length() - 1):
        halves = ()
        for i in tl.static_range(len(parts)):
            pair = parts[i].reshape(tile.shape[0], 2, parts[i].shape[1] // 2).permute(0, 2, 1)
            low, high = pair.split()
            halves += (low, high)
        parts = halves
    return parts


@triton.jit
def _store(
    data: "tl.tensor | tl.tensor_descriptor",
    target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if target.storer == "scatter":
        channels, lanes = channel + tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
        offsets, inside = _locate(target, boxes, origin, phase, group, channels, lanes, WIDTH)
        tl.store(data + offsets, tile, inside)
    else:
        if target.storer == "box":
            tile = tile.T
        data.store(_corner(target, origin, phase, group, channel), tile.reshape(data.block_shape))


@triton.jit
def _fetch(
    data: "tl.tensor | tl.tensor_descriptor",
    target: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load what `_store` would store. A prefetch into L2 before the main loop only slows it."""
    if target.storer == "scatter":
        channels, lanes = channel + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
        offsets, inside = _locate(target, boxes, origin, phase, group, channels, lanes, WIDTH)
        tile = tl.load(data + offsets, inside)
    else:
        tile = data.load(_corner(target, origin, phase, group, channel))
        if target.storer == "box":
            tile = tile.reshape(BLOCK_N, BLOCK_M).T
        else:
            tile = tile.reshape(BLOCK_M, BLOCK_N)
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
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For pointers: the offsets of a [channels, lanes] tile, and where it lies inside."""
    positions = box_pixels(origin, lane // WIDTH, boxes)
    offsets = group * target.group_pitch
    inside = lane >= 0
    for i in tl.static_range(len(boxes)):
        pixel = positions[i] * target.axes[i].spread + phase[i]
        if i == len(boxes) - 1:
            pixel += lane % WIDTH - target.skipped
        offsets += pixel * target.axes[i].pitch
        inside &= pixel.to(tl.uint32) < target.axes[i].size.to(tl.uint32)
    if target.vector > 1:  # the box's run-time shape hides this from the compiler
        offsets = tl.max_contiguous(tl.multiple_of(offsets, target.vector), target.vector)
        inside = tl.max_constancy(inside, target.vector)
    offsets = tile_offsets((channels * target.channel_pitch)[:, None], offsets, target.vector == 1)
    return offsets, (channels < target.channels)[:, None] & inside[None, :]


def target_descriptor(
    view: View, spreads: Sequence[int], boxes: Boxes, channels: int
) -> View | Descriptor | None:
    """A descriptor that stores tiles with a WIDTH of 1, if TMA can."""
    sizes = zip(view.shape[BATCH:], spreads, strict=True)
    walks = [Walk(ceil_div(size, spread), taps=spread, stride=spread) for size, spread in sizes]
    if loads.needs_whole_blocks(view, walks) and view.shape[CHANNEL] % channels:
        return None
    if view.vector(-1 if is_channels_first(view) else CHANNEL) * view.dtype.itemsize < ALIGNMENT:
        return None  # TMA writes 16 bytes at a time, even past the end of a run
    if loads.box_view(view, walks):
        return loads.pixels_operand(view, "box", walks, boxes, channels, tf32=False)
    if boxes.shape[-1] == math.prod(boxes.shape) and loads.channels_first_view(view, walks):
        return loads.pixels_operand(view, "channels_first", walks, boxes, channels, tf32=False)
    return None
