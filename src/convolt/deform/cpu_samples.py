"""The blocks of pixels that the deformable kernels work on, and a thread's memory for one.

Ever narrower vectors take the channels of an offset group, so none is padded or masked.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.device.cpu.casts import call_llvm
from convolt.device.cpu.compiler import inlined, subroutine
from convolt.device.cpu.lanes import LANES, filled, load_spaced, store_up_to
from convolt.device.cpu.pointers import Pointer, address_of, clear, prefetch
from convolt.device.cpu.tiles import Axis, Span, length, pixel_under
from convolt.device.cpu.vectors import (
    Vector,
    add_lanes,
    add_product,
    broadcast,
    half_zeros,
    lanes,
    load,
    multiply,
    multiply_add,
    store,
    subtract,
    zeros,
)

BLOCK = 96  # pixels: whole vectors, and whole tiles of a product
_MOST_AXES, _MOST_CORNERS = 3, 8
INDEX_CELLS = (_MOST_AXES + 2 * _MOST_CORNERS) * BLOCK
_TABLE_CELLS = (2 * _MOST_AXES + 2 * _MOST_CORNERS + 1) * BLOCK


_FARTHEST = 2.0**30  # leaves every image, and overflows no int32 once a cell is added
_CELLS = ir.VectorType(ir.IntType(32), LANES)


class Layer(NamedTuple):
    axes: tuple[Axis, Axis, Axis]  # the first `rank` count
    rank: int
    batch: int
    cells: int  # of one input
    pixels: int  # of one output
    taps: int
    channels: int
    outputs: int
    group_channels: int
    group_outputs: int
    offset_channels: int  # in an offset group
    is_depthwise: bool
    has_mask: bool


class Block(NamedTuple):
    """Up to `BLOCK` neighbouring pixels of one output."""

    sample: int
    first: int
    pixels: int


class Scratch(NamedTuple):
    """The tables have rows of `BLOCK` pixels, and describe one tap of one offset group.

    A corner's number has a bit for each axis, the first highest, that is set on the upper side.
    """

    origins: Pointer  # int32 [axis]: the cell under the first tap
    cells: Pointer  # int32 [corner]: within the sample, or -1 outside it
    sharing: Pointer  # the same, with -1 also where the corner has no share
    sides: Pointer  # [axis, side]: the shares of the lower and the upper cell
    shares: Pointer  # [corner], times the mask
    dots: Pointer  # [corner]: its channels times the gradient of the samples
    masks: Pointer
    blank: Pointer  # the channels of a cell outside the input
    discard: Pointer  # their gradient
    columns: Pointer  # [pixel, channel]: the samples of one tap, or their gradient
    pitch: int  # of the columns


@inlined
def _columns_pitch(channels: int) -> int:
    """An odd number of vectors, so that rows spread over the cache's sets."""
    return ((channels + LANES - 1) // LANES | 1) * LANES


def float_cells(channels: int) -> int:
    """Of the scratch memory, for a task of so many channels."""
    return _TABLE_CELLS + (2 + BLOCK) * _columns_pitch(channels)


@subroutine
def divide_scratch(indices: Pointer, floats: Pointer, channels: int) -> Scratch:
    pitch = _columns_pitch(channels)
    shares = floats + 2 * _MOST_AXES * BLOCK
    dots = shares + _MOST_CORNERS * BLOCK
    masks = dots + _MOST_CORNERS * BLOCK
    blank = masks + BLOCK
    discard, columns = blank + pitch, blank + 2 * pitch
    clear(blank, 2 * pitch)
    cells = indices + _MOST_AXES * BLOCK
    tables = indices, cells, cells + _MOST_CORNERS * BLOCK, floats, shares, dots, masks
    return Scratch(*tables, blank, discard, columns, pitch)


@inlined
def blocks_per_sample(layer: Layer) -> int:
    return (layer.pixels + BLOCK - 1) // BLOCK


@subroutine
def enter_block(layer: Layer, origins: Pointer, number: int) -> Block:
    """Blocks are numbered through the batch. Fills in the origins."""
    sample, index = divmod(number, blocks_per_sample(layer))
    first, pitch = index * BLOCK, layer.pixels
    for row in range(layer.rank):
        axis = layer.axes[row]
        pitch //= axis.windows
        window, inner = first // pitch % axis.windows, first % pitch
        for pixel in range(BLOCK):
            origins[row * BLOCK + pixel] = pixel_under(axis, window, 0)
            inner += 1
            if inner == pitch:
                window, inner = (window + 1 if window + 1 < axis.windows else 0), 0
    return Block(sample, first, min(BLOCK, layer.pixels - first))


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
    layer: Layer,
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
    plane = _plane(layer, block, group, tap)
    one, origin = filled(scratch.shares, 1), filled(scratch.cells, 0)
    taps_inside = layer.taps
    for number in range(layer.rank):
        axis, own_plane = layer.axes[number], plane * layer.rank + number
        taps_inside //= axis.taps
        reach = tap // taps_inside % axis.taps * axis.dilation
        for pixel in range(0, block.pixels, LANES):
            shifts = _read(layer, offsets, own_plane, layer.rank, block.first + pixel, one)
            origins = load(scratch.origins + (number * BLOCK + pixel), origin)
            lower, fraction = _split(shifts, origins)
            rest = subtract(one, fraction)
            store(scratch.sides + (2 * number * BLOCK + pixel), rest)
            store(scratch.sides + ((2 * number + 1) * BLOCK + pixel), fraction)
            # Each corner of the outer axes becomes two. Going down, none is overwritten unread.
            for corner in range((1 << number) - 1, -1, -1):
                old, new = corner * BLOCK + pixel, 2 * corner * BLOCK + pixel
                outer = load(scratch.cells + old, origin) if number else origin
                share = load(scratch.shares + old, one) if number else one
                store(scratch.cells + new, _descend(outer, lower, reach, axis.size))
                store(scratch.cells + (new + BLOCK), _descend(outer, lower, reach + 1, axis.size))
                store(scratch.shares + new, multiply(share, rest))
                store(scratch.shares + (new + BLOCK), multiply(share, fraction))
    for pixel in range(0, block.pixels, LANES):
        mask = _read(layer, masks, plane, 1, block.first + pixel, one) if layer.has_mask else one
        store(scratch.masks + pixel, mask)
        for corner in range(1 << layer.rank):
            place = corner * BLOCK + pixel
            share = load(scratch.shares + place, one)
            store(scratch.shares + place, multiply(share, mask))
            store(scratch.sharing + place, _if_shared(load(scratch.cells + place, origin), share))


@subroutine
def store_slopes(
    layer: Layer, scratch: Scratch, block: Block, grads: Pointer, group: int, tap: int, along: int
) -> None:
    """From the dots, the offsets' gradient along an axis; or the mask's, if `along` is -1."""
    plane = _plane(layer, block, group, tap)
    target = grads + (plane if along < 0 else plane * layer.rank + along) * layer.pixels
    zero, origin = filled(grads, 0), filled(scratch.cells, 0)
    for pixel in range(0, block.pixels, LANES):
        total = zero
        for corner in range(1 << layer.rank):
            factor = filled(grads, 1)
            for axis in range(layer.rank):
                side = corner >> (layer.rank - 1 - axis) & 1
                share = load(scratch.sides + ((2 * axis + side) * BLOCK + pixel), zero)
                factor = multiply(factor, filled(grads, 2 * side - 1) if axis == along else share)
            place = corner * BLOCK + pixel
            counted = _if_shared(load(scratch.cells + place, origin), factor)
            dots = _if_inside(load(scratch.dots + place, zero), counted)
            total = add_product(dots, factor, total)
        if along >= 0:
            total = multiply(total, load(scratch.masks + pixel, zero))
        store_up_to(target + (block.first + pixel), total, block.pixels - pixel)


@inlined
def _plane(layer: Layer, block: Block, group: int, tap: int) -> int:
    """Its number in the whole mask."""
    return (block.sample * (layer.channels // layer.offset_channels) + group) * layer.taps + tap


@inlined
def _read(layer: Layer, planes: Pointer, plane: int, step: int, pixel: int, like: Vector) -> Any:
    """The next tap's plane is a `step` on. There are more of them than the processor follows."""
    prefetch(address_of(planes + ((plane + step) * layer.pixels + pixel)))
    return load_spaced(planes + plane * layer.pixels, pixel, 1, layer.pixels, like)


@intrinsic
def _split(_: Any, shifts: Any, origins: Any) -> Any:
    """The cells at or below `origins + shifts`, and the fractions beyond them.

    A shift is split before it is added, so no image is too large for its fraction. A NaN gives a
    cell far outside, and stays in the fraction.
    """
    result = types.Tuple((Vector(torch.int32, LANES), shifts))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        shifts, origins = values
        least, most = (shifts.type([limit] * LANES) for limit in (-_FARTHEST, _FARTHEST))
        shifts = builder.select(builder.fcmp_ordered(">", shifts, most), most, shifts)
        shifts = builder.select(builder.fcmp_ordered("<", shifts, least), least, shifts)
        numbers = builder.select(builder.fcmp_ordered("ord", shifts, shifts), shifts, least)
        whole = call_llvm(builder, "floor", numbers)
        cells = builder.add(origins, builder.fptosi(whole, _CELLS))
        return context.make_tuple(builder, result, (cells, builder.fsub(shifts, whole)))

    return result(shifts, origins), emit


@intrinsic
def _descend(_: Any, outer: Any, cells: Any, step: Any, size: Any) -> Any:
    """`outer * size + cells + step`; or -1 where either the outer axes or this one are left."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        outer = values[0]
        steps, sizes = (
            broadcast(builder, builder.trunc(each, _CELLS.element), LANES) for each in values[2:]
        )
        cells = builder.add(values[1], steps)
        inside = builder.and_(
            builder.icmp_signed(">=", outer, _CELLS(None)), builder.icmp_unsigned("<", cells, sizes)
        )
        flat = builder.add(builder.mul(outer, sizes), cells)
        return builder.select(inside, flat, _CELLS([-1] * LANES))

    return outer(outer, cells, types.int64, types.int64), emit


@intrinsic
def _if_shared(_: Any, cells: Any, shares: Any) -> Any:
    """The cells, with -1 where the share is zero."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        cells, shares = values
        is_unshared = builder.fcmp_ordered("==", shares, shares.type(None))
        return builder.select(is_unshared, _CELLS([-1] * LANES), cells)

    return cells(cells, shares), emit


@intrinsic
def _if_inside(_: Any, values: Any, cells: Any) -> Any:
    """The values, with zero where the cell is -1."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, arguments: Any) -> ir.Value:
        values, cells = arguments
        is_inside = builder.icmp_signed(">=", cells, _CELLS(None))
        return builder.select(is_inside, values, values.type(None))

    return values(values, cells), emit


class _Run(NamedTuple):
    """Channels that share their positions. Pointers lead to the first of them."""

    image: Pointer
    columns: Pointer
    channels: int
    cell_pitch: int
    pixels: int
    corners: int


@subroutine
def fill_columns(
    layer: Layer,
    scratch: Scratch,
    block: Block,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    channels: Span,
    tap: int,
) -> None:
    register = zeros(input, 1)
    groups = groups_over(channels, layer.offset_channels)
    for group in range(groups.start, groups.stop):
        find_corners(layer, scratch, block, offsets, masks, group, tap)
        run = _run(layer, scratch, block, input, channels, group)
        done = _gather(scratch, run, 0, register)
        done = _gather(scratch, run, done, half_zeros(register))
        done = _gather(scratch, run, done, half_zeros(half_zeros(register)))
        _gather(scratch, run, done, zeros(input, 0))


@subroutine
def scatter_columns(
    layer: Layer, scratch: Scratch, block: Block, grad: Pointer, channels: Span, group: int
) -> None:
    """Add the columns of the offset group in the tables to the input's gradient."""
    run, register = _run(layer, scratch, block, grad, channels, group), zeros(grad, 1)
    done = _scatter(scratch, run, 0, register)
    done = _scatter(scratch, run, done, half_zeros(register))
    done = _scatter(scratch, run, done, half_zeros(half_zeros(register)))
    _scatter(scratch, run, done, zeros(grad, 0))


@subroutine
def fill_dots(
    layer: Layer, scratch: Scratch, block: Block, input: Pointer, channels: Span, group: int
) -> None:
    """Multiply the columns of the offset group in the tables with each of its corners."""
    run, register = _run(layer, scratch, block, input, channels, group), zeros(input, 1)
    clear(scratch.dots, run.corners * BLOCK)
    done = _add_dots(scratch, run, 0, register)
    done = _add_dots(scratch, run, done, half_zeros(register))
    done = _add_dots(scratch, run, done, half_zeros(half_zeros(register)))
    _add_dots(scratch, run, done, zeros(input, 0))


@inlined
def _run(
    layer: Layer, scratch: Scratch, block: Block, images: Pointer, channels: Span, group: int
) -> _Run:
    own = within_group(channels, group, layer.offset_channels)
    image = images + (block.sample * layer.cells * layer.channels + own.start)
    columns = scratch.columns + (own.start - channels.start)
    return _Run(image, columns, length(own), layer.channels, block.pixels, 1 << layer.rank)


@inlined
def _four_cells(
    cells: Pointer, run: _Run, outside: Pointer
) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """The corners in one plane, from the first one's entry in a table."""
    image, pitch = run.image, run.cell_pitch
    cell0, cell1, cell2, cell3 = cells[0], cells[BLOCK], cells[2 * BLOCK], cells[3 * BLOCK]
    return (
        outside if cell0 < 0 else image + cell0 * pitch,
        outside if cell1 < 0 else image + cell1 * pitch,
        outside if cell2 < 0 else image + cell2 * pitch,
        outside if cell3 < 0 else image + cell3 * pitch,
    )


@inlined
def _four_shares(scratch: Scratch, place: int) -> tuple[float, float, float, float]:
    shares = scratch.shares + place
    return shares[0], shares[BLOCK], shares[2 * BLOCK], shares[3 * BLOCK]


@inlined
def _gather(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    """Like the two below, it takes the channels that whole vectors cover, and returns the next."""
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            cell0, cell1, cell2, cell3 = _four_cells(scratch.sharing + place, run, scratch.blank)
            share0, share1, share2, share3 = _four_shares(scratch, place)
            channel = start
            while channel < stop:
                total = load(row + channel, zero) if corner else zero
                total = multiply_add(load(cell0 + channel, zero), share0, total)
                total = multiply_add(load(cell1 + channel, zero), share1, total)
                total = multiply_add(load(cell2 + channel, zero), share2, total)
                store(row + channel, multiply_add(load(cell3 + channel, zero), share3, total))
                channel += lanes(zero)
    return int(stop)


@inlined
def _scatter(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            cell0, cell1, cell2, cell3 = _four_cells(scratch.sharing + place, run, scratch.discard)
            share0, share1, share2, share3 = _four_shares(scratch, place)
            channel = start
            while channel < stop:
                grad = load(row + channel, zero)
                store(cell0 + channel, multiply_add(grad, share0, load(cell0 + channel, zero)))
                store(cell1 + channel, multiply_add(grad, share1, load(cell1 + channel, zero)))
                store(cell2 + channel, multiply_add(grad, share2, load(cell2 + channel, zero)))
                store(cell3 + channel, multiply_add(grad, share3, load(cell3 + channel, zero)))
                channel += lanes(zero)
    return int(stop)


@inlined
def _add_dots(scratch: Scratch, run: _Run, start: int, zero: Vector) -> int:
    stop = run.channels & -lanes(zero)
    for corner in range(0, run.corners if start < stop else 0, 4):
        for pixel in range(run.pixels):
            place, row = corner * BLOCK + pixel, run.columns + pixel * scratch.pitch
            cell0, cell1, cell2, cell3 = _four_cells(scratch.cells + place, run, scratch.blank)
            dot0 = dot1 = dot2 = dot3 = zero
            channel = start
            while channel < stop:
                grad = load(row + channel, zero)
                dot0 = add_product(grad, load(cell0 + channel, zero), dot0)
                dot1 = add_product(grad, load(cell1 + channel, zero), dot1)
                dot2 = add_product(grad, load(cell2 + channel, zero), dot2)
                dot3 = add_product(grad, load(cell3 + channel, zero), dot3)
                channel += lanes(zero)
            add_lanes(scratch.dots + place, dot0)
            add_lanes(scratch.dots + (place + BLOCK), dot1)
            add_lanes(scratch.dots + (place + 2 * BLOCK), dot2)
            add_lanes(scratch.dots + (place + 3 * BLOCK), dot3)
    return int(stop)
