"""How the CPU's kernels sample the input, for one tap of a block of output pixels.

A sample blends the input pixels at the corners around its position. A corner's *share* is its
weight in that blend. Corners and shares go into tables, which then serve a whole offset group.
Ever narrower vectors take its channels, so none is padded or masked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.device.cpu.casts import call_llvm
from convolt.device.cpu.compiler import inlined, operation, subroutine
from convolt.device.cpu.lanes import LANES, filled, load_spaced, store_up_to
from convolt.device.cpu.pointers import Pointer, address_of, clear, prefetch
from convolt.device.cpu.tiles import Axis, Span, length, pixel_under
from convolt.device.cpu.vectors import (
    Vector,
    add_lanes,
    broadcast_int32,
    half_zeros,
    lanes,
    load,
    multiply,
    multiply_add,
    store,
    subtract,
    zeros,
)

BLOCK = 96  # pixels: whole vectors, and whole tiles of a GEMM
_MOST_AXES, _MOST_CORNERS = 3, 8
INDEX_ELEMENTS = (_MOST_AXES + 2 * _MOST_CORNERS) * BLOCK
_TABLE_ELEMENTS = (2 * _MOST_AXES + 2 * _MOST_CORNERS + 1) * BLOCK
_FARTHEST = 2.0**30  # leaves every image, and overflows no int32 once a coordinate is added
_INDICES = ir.VectorType(ir.IntType(32), LANES)
_OUTSIDE = _INDICES([-1] * LANES)


class Dims(NamedTuple):
    axes: tuple[Axis, Axis, Axis]  # the first `rank` count
    rank: int
    batch: int
    input_pixels: int  # of one image
    pixels: int  # of one output image
    taps: int
    channels: int
    outputs: int
    group_channels: int
    group_outputs: int
    offset_channels: int  # in an offset group
    is_depthwise: bool
    has_mask: bool


class Block(NamedTuple):
    """Up to `BLOCK` neighbouring pixels of one output image."""

    image: int
    first: int
    pixels: int


class Scratch(NamedTuple):
    """The tables have rows of `BLOCK` pixels, and describe one tap of one offset group.

    A corner's number has a bit for each axis, the first highest, that is set on the upper side.
    """

    origins: Pointer  # int32 [axis]: the coordinate under the first tap
    corners: Pointer  # int32 [corner]: its pixel within the image, or -1 outside it
    sharing: Pointer  # the same, with -1 also where the corner has no share
    sides: Pointer  # [axis, side]: the shares of the lower and the upper side
    shares: Pointer  # [corner], times the mask
    dots: Pointer  # [corner]: its channels times the gradient of the samples
    masks: Pointer
    blank: Pointer  # the channels of a pixel outside the input
    discard: Pointer  # their gradient
    columns: Pointer  # [pixel, channel]: the samples of one tap, or their gradient
    pitch: int  # of the columns


@inlined
def _columns_pitch(channels: int) -> int:
    """An odd number of vectors, so that rows spread over the cache's sets."""
    return ((channels + LANES - 1) // LANES | 1) * LANES


def float_elements(channels: int) -> int:
    """Of the scratch memory, for a task of so many channels."""
    return _TABLE_ELEMENTS + (2 + BLOCK) * _columns_pitch(channels)


@subroutine
def divide_scratch(indices: Pointer, floats: Pointer, channels: int) -> Scratch:
    pitch = _columns_pitch(channels)
    shares = floats + 2 * _MOST_AXES * BLOCK
    dots = shares + _MOST_CORNERS * BLOCK
    masks = dots + _MOST_CORNERS * BLOCK
    blank = masks + BLOCK
    discard, columns = blank + pitch, blank + 2 * pitch
    clear(blank, 2 * pitch)
    corners = indices + _MOST_AXES * BLOCK
    tables = indices, corners, corners + _MOST_CORNERS * BLOCK, floats, shares, dots, masks
    return Scratch(*tables, blank, discard, columns, pitch)


@inlined
def blocks_per_image(dims: Dims) -> int:
    return (dims.pixels + BLOCK - 1) // BLOCK


@subroutine
def enter_block(dims: Dims, origins: Pointer, number: int) -> Block:
    """Blocks are numbered through the batch. Fills in the origins."""
    image, index = divmod(number, blocks_per_image(dims))
    first, pitch = index * BLOCK, dims.pixels
    for row in range(dims.rank):
        axis = dims.axes[row]
        pitch //= axis.windows
        window, inner = first // pitch % axis.windows, first % pitch
        for pixel in range(BLOCK):
            origins[row * BLOCK + pixel] = pixel_under(axis, window, 0)
            inner += 1
            if inner == pitch:
                window, inner = (window + 1 if window + 1 < axis.windows else 0), 0
    return Block(image, first, min(BLOCK, dims.pixels - first))


@inlined
def groups_over(channels: Span, group_channels: int) -> Span:
    """The groups that hold some of the channels."""
    return Span(channels.start // group_channels, (channels.stop - 1) // group_channels + 1)


@inlined
def within_group(channels: Span, group: int, group_channels: int) -> Span:
    first = group * group_channels
    return Span(max(channels.start, first), min(channels.stop, first + group_channels))


@subroutine
def find_corners(
    dims: Dims,
    scratch: Scratch,
    block: Block,
    offsets: Pointer,
    masks: Pointer,
    group: int,
    tap: int,
) -> None:
    """Fill the tables for one tap of one offset group.

    A corner with no share must neither give nor get a NaN, but an offset's slope needs its value.
    """
    plane = _plane(dims, block, group, tap)
    one, origin = filled(scratch.shares, 1), filled(scratch.corners, 0)
    taps_inside = dims.taps
    for number in range(dims.rank):
        axis, own_plane = dims.axes[number], plane * dims.rank + number
        taps_inside //= axis.taps
        reach = tap // taps_inside % axis.taps * axis.dilation
        for pixel in range(0, block.pixels, LANES):
            shifts = _read(dims, offsets, own_plane, dims.rank, block.first + pixel, one)
            origins = load(scratch.origins + (number * BLOCK + pixel), origin)
            lower, fraction = _split(shifts, origins)
            rest = subtract(one, fraction)
            store(scratch.sides + (2 * number * BLOCK + pixel), rest)
            store(scratch.sides + ((2 * number + 1) * BLOCK + pixel), fraction)
            # Each corner of the outer axes becomes two. Going down, none is overwritten unread.
            for corner in range((1 << number) - 1, -1, -1):
                old, new = corner * BLOCK + pixel, 2 * corner * BLOCK + pixel
                outer = load(scratch.corners + old, origin) if number else origin
                share = load(scratch.shares + old, one) if number else one
                store(scratch.corners + new, _descend(outer, lower, reach, axis.size))
                store(scratch.corners + (new + BLOCK), _descend(outer, lower, reach + 1, axis.size))
                store(scratch.shares + new, multiply(share, rest))
                store(scratch.shares + (new + BLOCK), multiply(share, fraction))
    for pixel in range(0, block.pixels, LANES):
        mask = _read(dims, masks, plane, 1, block.first + pixel, one) if dims.has_mask else one
        store(scratch.masks + pixel, mask)
        for corner in range(1 << dims.rank):
            place = corner * BLOCK + pixel
            share = load(scratch.shares + place, one)
            store(scratch.shares + place, multiply(share, mask))
            store(scratch.sharing + place, _if_shared(load(scratch.corners + place, origin), share))


@subroutine
def store_slopes(
    dims: Dims, scratch: Scratch, block: Block, grads: Pointer, group: int, tap: int, along: int
) -> None:
    """From the dots, the offsets' gradient along an axis; or the mask's, if `along` is -1."""
    plane = _plane(dims, block, group, tap)
    target = grads + (plane if along < 0 else plane * dims.rank + along) * dims.pixels
    zero, origin = filled(grads, 0), filled(scratch.corners, 0)
    for pixel in range(0, block.pixels, LANES):
        total = zero
        for corner in range(1 << dims.rank):
            factor = filled(grads, 1)
            for axis in range(dims.rank):
                side = corner >> (dims.rank - 1 - axis) & 1
                share = load(scratch.sides + ((2 * axis + side) * BLOCK + pixel), zero)
                factor = multiply(factor, filled(grads, 2 * side - 1) if axis == along else share)
            place = corner * BLOCK + pixel
            counted = _if_shared(load(scratch.corners + place, origin), factor)
            dots = _if_inside(load(scratch.dots + place, zero), counted)
            total = multiply_add(dots, factor, total)
        if along >= 0:
            total = multiply(total, load(scratch.masks + pixel, zero))
        store_up_to(target + (block.first + pixel), total, block.pixels - pixel)


@inlined
def _plane(dims: Dims, block: Block, group: int, tap: int) -> int:
    """Its number in the whole mask."""
    return (block.image * (dims.channels // dims.offset_channels) + group) * dims.taps + tap


@inlined
def _read(dims: Dims, planes: Pointer, plane: int, step: int, pixel: int, like: Vector) -> Any:
    """The next tap's plane is a `step` on. There are more of them than the CPU prefetches."""
    prefetch(address_of(planes + ((plane + step) * dims.pixels + pixel)))
    return load_spaced(planes + plane * dims.pixels, pixel, 1, dims.pixels, like)


@intrinsic
def _split(_: Any, shifts: Any, origins: Any) -> Any:
    """The coordinates at or below `origins + shifts`, and the fractions beyond them.

    A shift is split before it is added, so no image is too large for its fraction. A NaN gives a
    coordinate far outside, and stays in the fraction.
    """
    result = types.Tuple((Vector(torch.int32, LANES), shifts))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        shifts, origins = values
        least, most = (shifts.type([limit] * LANES) for limit in (-_FARTHEST, _FARTHEST))
        shifts = builder.select(builder.fcmp_ordered(">", shifts, most), most, shifts)
        shifts = builder.select(builder.fcmp_ordered("<", shifts, least), least, shifts)
        numbers = builder.select(builder.fcmp_ordered("ord", shifts, shifts), shifts, least)
        whole = call_llvm(builder, "floor", numbers)
        lower = builder.add(origins, builder.fptosi(whole, _INDICES))
        return context.make_tuple(builder, result, (lower, builder.fsub(shifts, whole)))

    return result(shifts, origins), emit


@operation(returns="outer")
def _descend(
    builder: ir.IRBuilder, outer: ir.Value, inner: ir.Value, step: ir.Value, size: ir.Value
) -> ir.Value:
    """`outer * size + inner + step`; or -1 where either the outer axes or this one are left."""
    steps, sizes = (broadcast_int32(builder, each, LANES) for each in (step, size))
    inner = builder.add(inner, steps)
    outer_inside = builder.icmp_signed(">=", outer, _INDICES(None))
    inside = builder.and_(outer_inside, builder.icmp_unsigned("<", inner, sizes))
    return builder.select(inside, builder.add(builder.mul(outer, sizes), inner), _OUTSIDE)


@operation(returns="corners")
def _if_shared(builder: ir.IRBuilder, corners: ir.Value, shares: ir.Value) -> ir.Value:
    """The corners, with -1 where the share is zero."""
    return builder.select(builder.fcmp_ordered("==", shares, shares.type(None)), _OUTSIDE, corners)


@operation(returns="values")
def _if_inside(builder: ir.IRBuilder, values: ir.Value, corners: ir.Value) -> ir.Value:
    """The values, with zero where the corner is -1."""
    is_inside = builder.icmp_signed(">=", corners, _INDICES(None))
    return builder.select(is_inside, values, values.type(None))


class _Run(NamedTuple):
    """Channels that share their positions. Pointers lead to the first of them."""

    image: Pointer
    columns: Pointer
    channels: int
    pixel_pitch: int
    pixels: int
    corners: int


@subroutine
def fill_columns(
    dims: Dims,
    scratch: Scratch,
    block: Block,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    channels: Span,
    tap: int,
) -> None:
    groups = groups_over(channels, dims.offset_channels)
    for group in range(groups.start, groups.stop):
        find_corners(dims, scratch, block, offsets, masks, group, tap)
        _by_vectors(_gather, scratch, _run(dims, scratch, block, input, channels, group))


@subroutine
def scatter_columns(
    dims: Dims, scratch: Scratch, block: Block, grad: Pointer, channels: Span, group: int
) -> None:
    """Add the columns of the offset group in the tables to the input's gradient."""
    _by_vectors(_scatter, scratch, _run(dims, scratch, block, grad, channels, group))


@subroutine
def fill_dots(
    dims: Dims, scratch: Scratch, block: Block, input: Pointer, channels: Span, group: int
) -> None:
    """Multiply the columns of the offset group in the tables with each of its corners."""
    clear(scratch.dots, BLOCK << dims.rank)
    _by_vectors(_add_dots, scratch, _run(dims, scratch, block, input, channels, group))


@inlined
def _by_vectors(step: Callable[..., int], scratch: Scratch, run: _Run) -> None:
    """Each step takes the channels that its whole vectors cover, and returns the next."""
    register = zeros(run.image, 1)
    done = step(scratch, run, 0, register)
    done = step(scratch, run, done, half_zeros(register))
    done = step(scratch, run, done, half_zeros(half_zeros(register)))
    step(scratch, run, done, zeros(run.image, 0))


@inlined
def _run(
    dims: Dims, scratch: Scratch, block: Block, images: Pointer, channels: Span, group: int
) -> _Run:
    own = within_group(channels, group, dims.offset_channels)
    image = images + (block.image * dims.input_pixels * dims.channels + own.start)
    columns = scratch.columns + (own.start - channels.start)
    return _Run(image, columns, length(own), dims.channels, block.pixels, 1 << dims.rank)


@inlined
def _four_corners(
    corners: Pointer, run: _Run, outside: Pointer
) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """The corners in one plane, from the first one's entry in a table."""
    image, pitch = run.image, run.pixel_pitch
    at0, at1, at2, at3 = corners[0], corners[BLOCK], corners[2 * BLOCK], corners[3 * BLOCK]
    return (
        outside if at0 < 0 else image + at0 * pitch,
        outside if at1 < 0 else image + at1 * pitch,
        outside if at2 < 0 else image + at2 * pitch,
        outside if at3 < 0 else image + at3 * pitch,
    )


@inlined
def _four_shares(scratch: Scratch, place: int) -> tuple[float, float, float, float]:
    shares = scratch.shares + place
    return shares[0], shares[BLOCK], shares[2 * BLOCK], shares[3 * BLOCK]


@inlined
def _gather(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            at0, at1, at2, at3 = _four_corners(scratch.sharing + place, run, scratch.blank)
            share0, share1, share2, share3 = _four_shares(scratch, place)
            channel = start
            while channel < stop:
                total = load(row + channel, zero) if corner else zero
                total = multiply_add(load(at0 + channel, zero), share0, total)
                total = multiply_add(load(at1 + channel, zero), share1, total)
                total = multiply_add(load(at2 + channel, zero), share2, total)
                store(row + channel, multiply_add(load(at3 + channel, zero), share3, total))
                channel += lanes(zero)
    return int(stop)


@inlined
def _scatter(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            at0, at1, at2, at3 = _four_corners(scratch.sharing + place, run, scratch.discard)
            share0, share1, share2, share3 = _four_shares(scratch, place)
            channel = start
            while channel < stop:
                grad = load(row + channel, zero)
                store(at0 + channel, multiply_add(grad, share0, load(at0 + channel, zero)))
                store(at1 + channel, multiply_add(grad, share1, load(at1 + channel, zero)))
                store(at2 + channel, multiply_add(grad, share2, load(at2 + channel, zero)))
                store(at3 + channel, multiply_add(grad, share3, load(at3 + channel, zero)))
                channel += lanes(zero)
    return int(stop)


@inlined
def _add_dots(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            at0, at1, at2, at3 = _four_corners(scratch.corners + place, run, scratch.blank)
            dot0 = dot1 = dot2 = dot3 = zero
            channel = start
            while channel < stop:
                grad = load(row + channel, zero)
                dot0 = multiply_add(grad, load(at0 + channel, zero), dot0)
                dot1 = multiply_add(grad, load(at1 + channel, zero), dot1)
                dot2 = multiply_add(grad, load(at2 + channel, zero), dot2)
                dot3 = multiply_add(grad, load(at3 + channel, zero), dot3)
                channel += lanes(zero)
            add_lanes(scratch.dots + place, dot0)
            add_lanes(scratch.dots + (place + BLOCK), dot1)
            add_lanes(scratch.dots + (place + 2 * BLOCK), dot2)
            add_lanes(scratch.dots + (place + 3 * BLOCK), dot3)
    return int(stop)
