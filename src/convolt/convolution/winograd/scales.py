"""Keeping points within the range of float16. In bfloat16 they would err eight times as much.

Each tile is divided by a power of two that follows from an amax: its sample's or, in a causal
layer, that of its own *frames*, which are its places on the first spatial axis.

A result's error follows the values around it, and not its own terms. The tests at the end find
those that are too small beside their neighbours, or beside their scale, to be trusted.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution.winograd.matrices import TAPS
from convolt.convolution.winograd.tiles import FRAME, TileAxis
from convolt.core.views import View
from convolt.runtime.arguments import Const, Scalar

_TAPS = tl.constexpr(TAPS)
_MANTISSA = tl.constexpr(23)
# Powers of two by which a later frame may exceed a causal window's own, and still cancel.
_MOST_GROWTH = tl.constexpr(2)
# The least that a pixel's largest result may be: of its tile's, and of the product of the amaxes.
_LEAST_OF_TILE, _LEAST_OF_SCALE = tl.constexpr(2**-5), tl.constexpr(2**-9)


class Scaling(NamedTuple):
    """Tiles whose amax has an exponent outside these bounds are moved to the highest."""

    amaxes: View  # (group, batch, frame), as the bits of float32
    group_pitch: int
    batch_pitch: Scalar
    by_frame: Const
    lowest: int
    highest: int

    @classmethod
    def of(cls, amaxes: View, lowest: int, highest: int) -> "Scaling":
        group_pitch, batch_pitch, _ = amaxes.strides
        known = Const(batch_pitch) if batch_pitch <= 1 else batch_pitch
        return cls(amaxes, group_pitch, known, Const(amaxes.shape[-1] > 1), lowest, highest)


@triton.jit
def _first_amax(scaling: Scaling, tiles: tl.tuple, axes: "tuple[TileAxis, ...]") -> tl.tensor:
    """A pointer to that of a tile's first frame. Tiles past the end take the last one's."""
    first = scaling.amaxes + (tiles[0] * scaling.group_pitch + tiles[1] * scaling.batch_pitch)
    if scaling.by_frame:
        first += tl.minimum(tiles[FRAME], axes[FRAME].tiles - 1) * axes[FRAME].step
    return first


@triton.jit
def load_amaxes(
    scaling: Scaling, tiles: tl.tuple, axes: "tuple[TileAxis, ...]", FRAMES: tl.constexpr
) -> tl.tuple:
    first = _first_amax(scaling, tiles, axes)
    found = ()
    for frame in tl.static_range(FRAMES if scaling.by_frame else 1):
        found += (tl.load(first + frame),)
    return found


@triton.jit
def measure(
    scaling: Scaling,
    tiles: tl.tuple,
    axes: "tuple[TileAxis, ...]",
    values: tl.tuple,
    seen: tl.tuple,
) -> None:
    """Raise each amax to the block's own, of finite values. Few blocks exceed what was `seen`.

    The maximum of integers is the same in any order, so these atomics keep results repeatable.
    """
    first = _first_amax(scaling, tiles, axes)
    each: tl.constexpr = len(values) // len(seen)
    for frame in tl.static_range(len(seen)):
        sizes = ()
        for i in tl.static_range(each):
            size = tl.abs(values[frame * each + i])
            sizes += (tl.where(size < float("inf"), size, 0.0),)
        bits = largest(sizes).to(tl.int32, bitcast=True)
        amax = tl.max(bits, 1, keep_dims=True) if len(first.shape) > 0 else tl.max(bits)
        tl.atomic_max(first + frame, amax, amax > seen[frame], sem="relaxed")


@triton.jit
def largest(values: tl.tuple) -> tl.tensor:
    most = values[0]
    for i in tl.static_range(1, len(values)):
        most = tl.maximum(most, values[i])
    return most


@triton.jit
def exponent_of(scaling: Scaling, amax: tl.tensor) -> tl.tensor:
    """Of the power of two by which a tile is divided."""
    own = (amax >> _MANTISSA) - 127
    fits = (amax == 0) | ((own >= scaling.lowest) & (own <= scaling.highest))
    return tl.where(fits, 0, tl.minimum(tl.maximum(own - scaling.highest, -126), 126))


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << _MANTISSA).to(tl.float32, bitcast=True)


@triton.jit
def later_frames_cancel(amaxes: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """Whether a tile's frames after the window that starts at FIRST are small enough."""
    window = largest(amaxes[FIRST : FIRST + _TAPS])
    return largest(amaxes[FIRST:]) - (_MOST_GROWTH << _MANTISSA) <= window


@triton.jit
def large_pixels(results: tl.tuple, amax: tl.tensor) -> tl.tensor:
    """Bit `i` tells whether a tile's pixel `i` stands clear of its errors, in some channel.

    Both arguments are scaled. One reduction of bits spares the CTA one for each pixel.
    """
    sizes = ()
    for i in tl.static_range(len(results)):
        sizes += (tl.abs(results[i]),)
    of_tile = tl.max(largest(sizes), 1, keep_dims=True)
    least = tl.maximum(of_tile * _LEAST_OF_TILE, amax * _LEAST_OF_SCALE)
    bits = 0
    for i in tl.static_range(len(sizes)):
        bits |= tl.where(sizes[i] >= least, 1 << i, 0)
    return tl.reduce_or(bits, 1, keep_dims=True)
