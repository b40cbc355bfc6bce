"""Loading the GEMM's tiles of activations and of weights, by TMA or by pointers.

Activations are views of (group, channel, batch, *size). Their tiles are [channels, pixels],
shifted by a tap, with zeros outside the tensor. There are four loaders:

    box             TMA from channels-last memory
    channels_first  TMA from channels-first memory, if no tap moves along the contiguous axis
    gather          pointers, any layout; a tile's channels share one tap
    flat            pointers; each row has its own tap and channel, so few channels fill a tile

Weights are views of (group, tap, m, k): m runs over the result's channels, and k over those that
are summed. There are three loaders:

    k_major         TMA, from memory that is contiguous along k
    m_major         TMA, from memory that is contiguous along m, as an input gradient finds it
    gather          pointers, any layout
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, GROUP, View
from convolt.device.gpu.epilogue import round_to_tf32
from convolt.device.gpu.indexing import is_within, mode_argument, repeated_pixel
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, WalkAxis, box_pixels
from convolt.runtime.arguments import Const, Descriptor, Int, Scalar, pitches

TMA_LOADERS = ("box", "channels_first")
TAP, M_AXIS, K_AXIS = 1, 2, 3
UNUSED = Const(0)  # for a field that the loader does not read


class SourceAxis(NamedTuple):
    size: Scalar = UNUSED  # with a history, that of the history
    pitch: Scalar = UNUSED
    period: Const = UNUSED  # box: shifts below it move the channel coordinate, not this axis's
    mode: Const = mode_argument("zeros")  # box: of the padding; others need a box one pixel long


class Source(NamedTuple):
    """How `load_pixels` reads an activation."""

    loader: Const
    round_to_tf32: Const = UNUSED
    channels: Scalar = UNUSED  # in a group
    channel_pitch: Scalar = UNUSED
    group_pitch: Scalar = UNUSED
    axes: tuple[SourceAxis, ...] = ()

    @classmethod
    def of(cls, view: View, loader: str, walks: Sequence[Walk], *, tf32: bool) -> "Source":
        if loader == "box":
            axes = tuple(map(_box_axis, view.shape[BATCH:], view.strides[BATCH:], walks))
            group_pitch = view.strides[GROUP] if view.shape[GROUP] > 1 else UNUSED
            return cls(Const(loader), group_pitch=group_pitch, axes=axes)
        if loader == "channels_first":
            return cls(Const(loader), channels=view.shape[CHANNEL])
        vector = view.vector(CHANNEL) if loader == "gather" else 1
        group_pitch, channel_pitch, *pixel_pitches = pitches(view, CHANNEL, vector)
        axes = tuple(map(SourceAxis, view.shape[BATCH:], pixel_pitches))
        channels = Int(view.shape[CHANNEL], vector)
        return cls(Const(loader), Const(tf32), channels, channel_pitch, group_pitch, axes)

    def with_border(self, index: int, size: int, mode: str) -> "Source":
        """For the box loader: following the padding of one axis, which has `size` pixels."""
        axis = self.axes[index]._replace(size=size, mode=mode_argument(mode))
        return self._replace(axes=(*self.axes[:index], axis, *self.axes[index + 1 :]))


def _box_axis(size: int, pitch: int, walk: Walk) -> SourceAxis:
    if walk.stride == 1:
        return SourceAxis(period=Const(1))
    # No shift reaches this period, so all of each one moves the channel coordinate.
    whole = walk.stride + (walk.taps - 1) * walk.dilation
    period = whole if walk.stays_inside(size) else walk.stride
    return SourceAxis(pitch=pitch if size > 1 else 0, period=Const(period))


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
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    history: "tl.tensor_descriptor" = None,  # box: the frames before the first spatial axis
) -> tl.tensor:
    """The tile from `channel` on. The flat loader takes a column of channels, and of shifts."""
    if source.loader == "box":
        index = ()
        inner = group * source.group_pitch + channel
        for i in tl.static_range(len(walk)):
            pixel = origin[i] + walk[i].base + shifts[i] // source.axes[i].period
            if i == 1 and history is not None:
                # A branch with arithmetic in it would keep Triton from pipelining the loop.
                if pixel < 0:
                    data = history
                pixel += tl.where(pixel < 0, source.axes[i].size, 0)
            index += (repeated_pixel(pixel, source.axes[i].size, source.axes[i].mode),)
            inner += shifts[i] % source.axes[i].period * source.axes[i].pitch
        tile = data.load(index + (inner,)).reshape(BLOCK_PIXELS, BLOCK_CHANNELS).T
    elif source.loader == "channels_first":
        index = ()
        for i in tl.static_range(len(walk) - 1):
            index += (origin[i] + walk[i].base + shifts[i],)
        index += (group * source.channels + channel, origin[len(walk) - 1])
        tile = data.load(index).reshape(BLOCK_CHANNELS, BLOCK_PIXELS)
    else:
        if source.loader == "gather":
            channel += tl.arange(0, BLOCK_CHANNELS)[:, None]
        pixels = box_pixels(origin, tl.arange(0, BLOCK_PIXELS)[None, :], boxes)
        # The pixels' part is summed apart from the tap's, so that it leaves the caller's loop.
        pixel_offsets = group * source.group_pitch
        tap_offsets = channel * source.channel_pitch
        inside = channel < source.channels
        for i in tl.static_range(len(walk)):
            start = (pixels[i] + walk[i].base) * walk[i].stride
            pixel_offsets += start * source.axes[i].pitch
            tap_offsets += shifts[i] * source.axes[i].pitch
            inside &= is_within(start + shifts[i], source.axes[i].size)
        tile = tl.load(data + (pixel_offsets + tap_offsets), inside, 0.0)
        if source.round_to_tf32:
            tile = round_to_tf32(tile)
    return tile


def pixels_operand(
    view: View, loader: str, walks: Sequence[Walk], boxes: Boxes, channels: int, *, tf32: bool
) -> View | Descriptor:
    """`load_pixels`' data, for tiles of `channels` by one box."""
    if loader not in TMA_LOADERS:
        return view
    described = (box_view if loader == "box" else channels_first_view)(view, walks)
    assert described is not None
    pixels = math.prod(boxes.shape)
    if loader == "box":
        return Descriptor(described, (*boxes.shape, channels), (pixels, channels), tf32)
    return Descriptor(described, (*boxes.shape[:-1], channels, pixels), (channels, pixels), tf32)


def box_view(view: View, walks: Sequence[Walk]) -> View | None:
    """The activation as the box loader's descriptor sees it, if TMA can read it in place.

    A descriptor cannot skip pixels, so a strided axis counts whole strides, and the pixel within a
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
    return _describable(replace(view, shape=shape, strides=strides))


def channels_first_view(view: View, walks: Sequence[Walk]) -> View | None:
    """The same for the channels-first loader. TMA starts only at aligned addresses."""
    if not walks[-1].is_still or any(walk.stride > 1 for walk in walks):
        return None
    merged = view.merge(GROUP, CHANNEL + 1)
    return merged and _describable(merged.move(0, -2))


def needs_whole_blocks(view: View, walks: Sequence[Walk]) -> bool:
    """Whether a TMA tile that overhangs the channels would meet other data, and not zeros."""
    return view.shape[GROUP] > 1 or any(walk.stride > 1 for walk in walks)


class Weights(NamedTuple):
    """How `load_weights` reads them."""

    loader: Const
    round_to_tf32: Const = UNUSED
    last_tap: Const = Const(0)  # where memory holds the taps in reverse; otherwise 0
    size_m: Scalar = UNUSED
    size_k: Scalar = UNUSED
    pitches: tuple[Scalar, ...] = ()

    @classmethod
    def of(cls, view: View, loader: str, *, tf32: bool) -> "Weights":
        if loader != "gather":
            last_tap = view.shape[TAP] - 1 if view.strides[TAP] < 0 else 0
            return cls(Const(loader), last_tap=Const(last_tap))
        unit = M_AXIS if view.strides[M_AXIS] == 1 and view.strides[K_AXIS] != 1 else K_AXIS
        vector = view.vector(unit)
        m, k = (Int(view.shape[axis], vector if axis == unit else 1) for axis in (M_AXIS, K_AXIS))
        return cls(Const(loader), Const(tf32), Const(0), m, k, pitches(view, unit, vector))


@triton.jit
def load_weights(
    data: "tl.tensor | tl.tensor_descriptor",
    weights: Weights,
    group: tl.tensor,
    tap: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The tile from `m` and `k` on. A gather also takes a vector of `k`, and of taps."""
    if weights.last_tap > 0:
        tap = weights.last_tap - tap
    if weights.loader == "k_major":
        tile = data.load([group, tap, m, k]).reshape(BLOCK_M, BLOCK_K)
    elif weights.loader == "m_major":
        tile = data.load([group, tap, k, m]).reshape(BLOCK_K, BLOCK_M).T
    else:
        if len(k.shape) == 0:
            k += tl.arange(0, BLOCK_K)
        rows = m + tl.arange(0, BLOCK_M)
        m_offsets = group * weights.pitches[0] + rows * weights.pitches[2]
        k_offsets = tap * weights.pitches[1] + k * weights.pitches[3]
        inside = (rows < weights.size_m)[:, None] & (k < weights.size_k)[None, :]
        tile = tl.load(data + (m_offsets[:, None] + k_offsets[None, :]), inside, 0.0)
        if weights.round_to_tf32:
            tile = round_to_tf32(tile)
    return tile


def weights_operand(
    view: View, loader: str, block_m: int, block_k: int, *, tf32: bool
) -> View | Descriptor:
    """`load_weights`' data."""
    if loader == "gather":
        return view
    described = weight_view(view, loader)
    assert described is not None
    tile = (block_m, block_k) if loader == "k_major" else (block_k, block_m)
    return Descriptor(described, (1, 1, *tile), tile, tf32)


def weight_view(view: View, loader: str) -> View | None:
    """The weights as a TMA loader's descriptor sees them, if it can read them in place."""
    if view.strides[TAP] < 0:
        view = view.flip([TAP])
    return _describable(view if loader == "k_major" else view.move(M_AXIS, K_AXIS))


def _describable(view: View) -> View | None:
    """The view, in the form that TMA takes, if there is one."""
    unit = ALIGNMENT // view.dtype.itemsize
    if view.run_alignment(-1) < unit or max(view.shape) >= 2**31 - 2**16:
        return None
    outer = [s if n > 1 else unit for n, s in zip(view.shape[:-1], view.strides, strict=False)]
    return replace(view, strides=(*outer, 1)) if min(outer) > 0 else None
