"""Loading [channels, pixels] tiles of an activation, shifted by a tap; outside it lie zeros.

Activations are views of (group, channel, batch, *size). There are four loaders:

    box      TMA from channels-last memory
    planar   TMA from channels-first memory, if no tap moves along the contiguous axis
    gather   pointers, any layout; a tile's channels share one tap
    flat     pointers; each row of a tile has its own tap and channel, so few channels fill it

Weights are views of (group, tap, row, depth): rows are the result's channels, and depth is the
channels that are summed over. There are three loaders:

    depth    TMA, from memory that is contiguous along the depth
    row      TMA, from memory that is contiguous along the rows, as an input gradient finds it
    gather   pointers, any layout
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, GROUP, View
from convolt.device.gpu.epilogue import round_to_tf32
from convolt.device.gpu.indexing import mode_argument, repeated_pixel
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, WalkAxis, lane_pixels
from convolt.runtime.arguments import Const, Descriptor, Int, Scalar, pitches

TAP, ROW, DEPTH = 1, 2, 3


class SourceAxis(NamedTuple):
    size: Scalar  # with a history, that of the history
    pitch: Scalar
    period: Const  # box: shifts below it move the channel coordinate, not this axis's
    mode: Const  # box: of the padding; other than zeros only where a box is one cell long


class Source(NamedTuple):
    loader: Const
    round_to_tf32: Const
    channels: Scalar  # in a group
    channel_pitch: Scalar
    group_pitch: Scalar
    axes: tuple[SourceAxis, ...]


@triton.jit
def load_pixels(
    data: "tl.tensor | tl.tensor_descriptor",
    source: Source,
    walk: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    shifts: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    history: "tl.tensor_descriptor" = None,  # box: the frames before the first spatial axis
) -> tl.tensor:
    """The tile from `channel` on. The flat loader takes a column of channels, and of shifts."""
    if source.loader == "box":
        index = ()
        inner = group * source.group_pitch + channel
        for i in tl.static_range(len(walk)):
            cell = origin[i] + walk[i].base + shifts[i] // source.axes[i].period
            if i == 1 and history is not None:
                # A branch with arithmetic in it would keep Triton from pipelining the loop.
                if cell < 0:
                    data = history
                cell += tl.where(cell < 0, source.axes[i].size, 0)
            index += (repeated_pixel(cell, source.axes[i].size, source.axes[i].mode),)
            inner += shifts[i] % source.axes[i].period * source.axes[i].pitch
        tile = data.load(index + (inner,)).reshape(PIXELS, CHANNELS).T
    elif source.loader == "planar":
        index = ()
        for i in tl.static_range(len(walk) - 1):
            index += (origin[i] + walk[i].base + shifts[i],)
        index += (group * source.channels + channel, origin[len(walk) - 1])
        tile = data.load(index).reshape(CHANNELS, PIXELS)
    else:
        if source.loader == "gather":
            channel += tl.arange(0, CHANNELS)[:, None]
        pixels = lane_pixels(origin, tl.arange(0, PIXELS)[None, :], boxes)
        # The pixels' part is summed apart from the tap's, so that it leaves the caller's loop.
        pixel_offsets = group * source.group_pitch
        tap_offsets = channel * source.channel_pitch
        inside = channel < source.channels
        for i in tl.static_range(len(walk)):
            start = (pixels[i] + walk[i].base) * walk[i].stride
            pixel_offsets += start * source.axes[i].pitch
            tap_offsets += shifts[i] * source.axes[i].pitch
            inside &= (start + shifts[i]).to(tl.uint32) < source.axes[i].size.to(tl.uint32)
        tile = tl.load(data + (pixel_offsets + tap_offsets), inside, 0.0)
        if source.round_to_tf32:
            tile = round_to_tf32(tile)
    return tile


def box_view(view: View, walks: Sequence[Walk]) -> View | None:
    """The activation as the box loader's descriptor sees it, if TMA can read it in place.

    A descriptor cannot skip cells, so a strided axis counts whole strides, and the cell within a
    stride becomes a distant channel. On an axis without padding the whole shift does, and so its
    size need not be a multiple of the stride.
    """
    if view.run_alignment(CHANNEL) * view.dtype.itemsize < ALIGNMENT:
        return None
    inner = (view.shape[GROUP] - 1) * view.strides[GROUP] + view.shape[CHANNEL]
    for axis, walk in enumerate(walks, BATCH):
        size = view.shape[axis]
        if walk.stride > 1 and walk.stays_inside(size):
            inner += walk.last_shift * view.strides[axis]
            view = view.slice(axis, 0, walk.pixels, walk.stride)
        elif size % walk.stride == 0:
            inner += (walk.stride - 1) * view.strides[axis]
            view = view.slice(axis, 0, size // walk.stride, walk.stride)
        else:
            return None
    shape, strides = (*view.shape[BATCH:], inner), (*view.strides[BATCH:], 1)
    return describable(replace(view, shape=shape, strides=strides))


def channels_first_view(view: View, walks: Sequence[Walk]) -> View | None:
    """The same for the planar loader. TMA takes only aligned starts on the contiguous axis."""
    if not walks[-1].is_still or any(walk.stride > 1 for walk in walks):
        return None
    merged = view.merge(GROUP, CHANNEL + 1)
    return merged and describable(merged.move(0, -2))


def needs_whole_blocks(view: View, walks: Sequence[Walk]) -> bool:
    """Whether a TMA tile that overhangs the channels would meet other data, and not zeros."""
    return view.shape[GROUP] > 1 or any(walk.stride > 1 for walk in walks)


def describable(view: View) -> View | None:
    """The view, in the form that TMA takes, if there is one."""
    unit = ALIGNMENT // view.dtype.itemsize
    if view.run_alignment(-1) < unit or max(view.shape) >= 2**31 - 2**16:
        return None
    outer = [s if n > 1 else unit for n, s in zip(view.shape[:-1], view.strides, strict=False)]
    return replace(view, strides=(*outer, 1)) if min(outer) > 0 else None


def source_arguments(
    view: View,
    loader: str,
    walks: Sequence[Walk],
    boxes: Boxes,
    channels: int,
    *,
    tf32: bool,
    borders: Mapping[int, tuple[int, str]] | None = None,
) -> tuple[View | Descriptor, Source]:
    """`load_pixels`' first two arguments, for tiles of `channels` rows.

    `borders` has the size and the mode of each axis whose padding the box loader has to follow.
    """
    unused, zeros = Const(0), mode_argument("zeros")
    pixels = math.prod(boxes.shape)
    if loader == "box":
        described = box_view(view, walks)
        assert described is not None
        axes = []
        for size, pitch, walk in zip(view.shape[BATCH:], view.strides[BATCH:], walks, strict=True):
            if walk.stride == 1:
                axes.append(SourceAxis(unused, unused, Const(1), zeros))
            else:
                # No shift reaches this period, so all of each one moves the channel coordinate.
                whole = walk.stride + (walk.taps - 1) * walk.dilation
                period = whole if walk.stays_inside(size) else walk.stride
                axes.append(SourceAxis(unused, pitch if size > 1 else 0, Const(period), zeros))
        for index, (size, mode) in (borders or {}).items():
            axes[index] = axes[index]._replace(size=size, mode=mode_argument(mode))
        group_pitch = view.strides[GROUP] if view.shape[GROUP] > 1 else unused
        source = Source(Const(loader), unused, unused, unused, group_pitch, tuple(axes))
        return Descriptor(described, (*boxes.shape, channels), (pixels, channels), tf32), source
    if loader == "planar":
        described = channels_first_view(view, walks)
        assert described is not None
        source = Source(Const(loader), unused, view.shape[CHANNEL], unused, unused, ())
        box = (*boxes.shape[:-1], channels, pixels)
        return Descriptor(described, box, (channels, pixels), tf32), source

    vector = view.vector(CHANNEL) if loader == "gather" else 1
    group_pitch, channel_pitch, *cell_pitches = pitches(view, CHANNEL, vector)
    sizes = zip(view.shape[BATCH:], cell_pitches, strict=True)
    return view, Source(
        Const(loader),
        Const(tf32),
        Int(view.shape[CHANNEL], vector),
        channel_pitch,
        group_pitch,
        tuple(SourceAxis(size, pitch, unused, zeros) for size, pitch in sizes),
    )


class Weights(NamedTuple):
    loader: Const
    round_to_tf32: Const
    last_tap: Const  # where memory holds the taps in reverse; otherwise 0
    rows: Scalar
    depth: Scalar
    pitches: tuple[Scalar, ...]


@triton.jit
def load_weights(
    data: "tl.tensor | tl.tensor_descriptor",
    weights: Weights,
    group: tl.tensor,
    tap: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The tile from `row` and `depth` on. A gather also takes a vector of depths, and of taps."""
    if weights.last_tap > 0:
        tap = weights.last_tap - tap
    if weights.loader == "depth":
        tile = data.load([group, tap, row, depth]).reshape(ROWS, DEPTH)
    elif weights.loader == "row":
        tile = data.load([group, tap, depth, row]).reshape(DEPTH, ROWS).T
    else:
        if len(depth.shape) == 0:
            depth += tl.arange(0, DEPTH)
        rows = row + tl.arange(0, ROWS)
        row_offsets = group * weights.pitches[0] + rows * weights.pitches[2]
        depth_offsets = tap * weights.pitches[1] + depth * weights.pitches[3]
        inside = (rows < weights.rows)[:, None] & (depth < weights.depth)[None, :]
        tile = tl.load(data + (row_offsets[:, None] + depth_offsets[None, :]), inside, 0.0)
        if weights.round_to_tf32:
            tile = round_to_tf32(tile)
    return tile


def weight_view(view: View, loader: str) -> View | None:
    """The weights as a TMA loader's descriptor sees them, if it can read them in place."""
    if view.strides[TAP] < 0:
        view = view.flip([TAP])
    return describable(view if loader == "depth" else view.move(ROW, DEPTH))


def weight_arguments(
    view: View, loader: str, rows: int, depth: int, *, tf32: bool
) -> tuple[View | Descriptor, Weights]:
    """`load_weights`' first two arguments, for [rows, depth] tiles."""
    unused = Const(0)
    if loader == "gather":
        unit = ROW if view.strides[ROW] == 1 and view.strides[DEPTH] != 1 else DEPTH
        vector = view.vector(unit)
        sizes = [Int(view.shape[axis], vector if axis == unit else 1) for axis in (ROW, DEPTH)]
        strides = pitches(view, unit, vector)
        return view, Weights(Const(loader), Const(tf32), unused, sizes[0], sizes[1], strides)
    described = weight_view(view, loader)
    assert described is not None
    tile = (rows, depth) if loader == "depth" else (depth, rows)
    last_tap = Const(view.shape[TAP] - 1 if view.strides[TAP] < 0 else 0)
    weights = Weights(Const(loader), unused, last_tap, unused, unused, ())
    return Descriptor(described, (1, 1, *tile), tile, tf32), weights
