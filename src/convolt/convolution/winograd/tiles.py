"""Tiles of pixels in registers: where they lie, and their product with a matrix on each axis.

Tensors are (group, batch, *size, channel) here, and points have one more axis in front. A weight is
such a tensor too, whose batch is its output channels and whose pixels are its taps. A CTA takes one
*block*: some tiles along the last axis, by some channels.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.convolution.repair import sum_of
from convolt.convolution.winograd.matrices import IDENTITY, Matrix
from convolt.core.geometry import ceil_div, next_power_of_2
from convolt.core.views import View
from convolt.device.gpu.indexing import (
    ZEROS,
    Digit,
    digit,
    digits,
    is_within,
    mode_argument,
    repeated_pixel,
)
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
from convolt.runtime.compiler import Resources

FRAME = tl.constexpr(2)  # the first spatial axis
_UNIT = tl.constexpr(2**26)  # a kernel's constants are integers, so coefficients count in these

_WARPS = 2
_THREAD_VALUES = 96  # that a thread holds at most
_TRANSPOSING_BLOCK = 8, 16, 32  # warps; and tiles by channels, which fill a sector in either order
_FEWEST_CHANNELS = 32  # of a block, if there are so many


@dataclass(frozen=True)
class Tiling:
    """One axis of a transform: pixel `k` of tile `t` is the tensor's `t * step + k - before`."""

    tiles: int
    extent: int  # of `t * step + k`
    matrix: Matrix = IDENTITY
    step: int = 1
    before: int = 0
    mode: str = "zeros"


class TileAxis(NamedTuple):
    block: Digit  # of a block's index
    tiles: int
    step: Const  # pixels from one tile to the next
    pixels: Const  # of a tile
    points: Const
    pitch: Scalar  # from one tile's point to the next one's


class PixelAxis(NamedTuple):
    size: Scalar
    pitch: Scalar
    before: Scalar
    extent: Scalar  # of padding that repeats pixels; a last tile reads zeros beyond it
    mode: Const


class Channels(NamedTuple):
    block: Digit
    size: Int
    point_pitch: Scalar


@triton.jit
def block_at(
    block: tl.tensor,
    axes: "tuple[TileAxis, ...]",
    channels: Channels,
    BLOCK_N: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:
    """Its tiles on each axis, its channels, and where both exist."""
    last: tl.constexpr = len(axes) - 1
    tiles = ()
    for i in tl.static_range(last):
        tiles += (digit(block, axes[i].block),)
    tiles += (digit(block, axes[last].block) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None],)
    channel = digit(block, channels.block) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return tiles, channel, (tiles[last] < axes[last].tiles) & (channel < channels.size)


@triton.jit
def point_offsets(tiles: tl.tuple, axes: "tuple[TileAxis, ...]") -> tl.tensor:
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += tiles[i] * axes[i].pitch
    return offsets


@triton.jit
def pixel_offsets(
    tensor: "tuple[PixelAxis, ...]",
    axes: "tuple[TileAxis, ...]",
    tiles: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tuple, tl.tuple]:
    """The offsets of a tile's pixels, the last axis fastest, and whether they are in the tensor."""
    offsets, masks = (channel * tensor[len(axes)].pitch,), (live,)
    for i in tl.static_range(len(axes)):
        shifts, insides = (), ()
        for k in tl.static_range(axes[i].pixels):
            place = tiles[i] * axes[i].step + k
            pixel = repeated_pixel(place - tensor[i].before, tensor[i].size, tensor[i].mode)
            is_inside = is_within(pixel, tensor[i].size)
            if tensor[i].mode > ZEROS:
                is_inside = place < tensor[i].extent
            shifts += (pixel * tensor[i].pitch,)
            insides += (is_inside,)
        more_offsets, more_masks = (), ()
        for j in tl.static_range(len(offsets) * len(shifts)):
            more_offsets += (offsets[j // len(shifts)] + shifts[j % len(shifts)],)
            more_masks += (masks[j // len(shifts)] & insides[j % len(shifts)],)
        offsets, masks = more_offsets, more_masks
    return offsets, masks


@triton.jit
def load_pixels(
    data: tl.tensor,
    tensor: "tuple[PixelAxis, ...]",
    axes: "tuple[TileAxis, ...]",
    tiles: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
    COUNT: tl.constexpr,  # of the first pixels; None for all
) -> tl.tuple:
    offsets, masks = pixel_offsets(tensor, axes, tiles, channel, live)
    values = ()
    for i in tl.static_range(len(offsets) if COUNT is None else COUNT):
        values += (tl.load(data + offsets[i], masks[i], 0.0).to(tl.float32),)
    return values


@triton.jit
def transformed(values: tl.tuple, MATRICES: tl.constexpr) -> tl.tuple:
    """Each axis's matrix in turn. That axis is the slowest before it, and the fastest after."""
    for axis in tl.static_range(len(MATRICES)):
        if len(MATRICES[axis]) > 1:
            values = _multiplied(values, MATRICES, axis)
    return values


@triton.jit
def _multiplied(values: tl.tuple, MATRICES: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    columns: tl.constexpr = len(MATRICES[AXIS][0])
    others: tl.constexpr = len(values) // columns
    results = ()
    for other in tl.static_range(others):
        for row in tl.static_range(len(MATRICES[AXIS])):
            terms = ()
            for k in tl.static_range(columns):
                if MATRICES[AXIS][row][k] != 0:
                    terms += (values[k * others + other] * (MATRICES[AXIS][row][k] / _UNIT),)
            results += (sum_of(terms),)
    return results


def pixel_axes(view: View, tilings: tuple[Tiling, ...]) -> tuple[PixelAxis, ...]:
    unit = view.rank - (1 if view.strides[-1] == 1 else 2)
    vector, axes = view.vector(unit), []
    for axis, pitch in enumerate(pitches(view, unit, vector)):
        tiling = tilings[axis] if axis < len(tilings) else Tiling(1, view.shape[axis])
        size, before = view.shape[axis], tiling.before
        if tiling.mode == "zeros":  # which may as well begin after the last pixel that is read
            size = max(min(size, tiling.extent - before), 0)
        start = Int(before, math.gcd(before, vector) if axis == unit else 1)
        whole = Int(size, math.gcd(size, vector) if axis == unit else 1)
        axes.append(PixelAxis(whole, pitch, start, tiling.extent, mode_argument(tiling.mode)))
    return tuple(axes)


def block_arguments(
    pixels: View, points: View, tilings: tuple[Tiling, ...], *, to_points: bool
) -> tuple[dict[str, Any], int, Resources]:
    """The arguments that both kernels take, the number of blocks, and a CTA's resources."""
    count, channels = points.shape[0], points.shape[-1]
    if pixels.strides[-1] == 1:
        per_thread = min(next_power_of_2(_THREAD_VALUES // count + 1) // 2, 8)
        warps, elements = _WARPS, 32 * _WARPS * per_thread
        whole = max(math.gcd(channels, elements), _FEWEST_CHANNELS)
        block_c = min(whole, next_power_of_2(channels))
        block_n = elements // block_c
    else:
        warps, block_n, block_c = _TRANSPOSING_BLOCK
    counts = [each.tiles for each in tilings] + [ceil_div(channels, block_c)]
    counts[-2] = ceil_div(counts[-2], block_n)
    # Tiles that overlap in time run together, since a frame can outgrow the L2 cache.
    order = [*range(len(counts) - 1, FRAME.value, -1), 1, 0]
    order.insert(len(order) - 3 if len(tilings) == 5 else len(order) - 2, FRAME.value)
    *tile_digits, channel_digit = digits(counts, order)
    vector = points.vector(-1)
    _, *tile_pitches, _ = pitches(points, -1, vector)
    point_pitch = Int(points.strides[0], vector, wide=True)
    axes, tables = [], []
    for each, block, pitch in zip(tilings, tile_digits, tile_pitches, strict=True):
        rows, columns = Const(len(each.matrix)), Const(len(each.matrix[0]))
        sides = (columns, rows) if to_points else (rows, columns)
        tables.append(tuple(tuple(round(n * _UNIT.value) for n in row) for row in each.matrix))
        axes.append(TileAxis(block, each.tiles, Const(each.step), *sides, pitch))
    arguments = {
        "axes": tuple(axes),
        "channels": Channels(channel_digit, Int(channels, vector), point_pitch),
        "MATRICES": Table(tuple(tables)),
        "BLOCK_N": block_n,
        "BLOCK_C": block_c,
    }
    return arguments, math.prod(counts), Resources(warps)
