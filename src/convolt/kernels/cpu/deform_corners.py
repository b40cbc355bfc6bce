"""From offsets to the corners around each position, and back. Vectors lie along pixels."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.kernels.cpu.arithmetic import add_product, multiply, subtract
from convolt.kernels.cpu.casts import call_llvm
from convolt.kernels.cpu.compiler import inlined, subroutine
from convolt.kernels.cpu.deform_blocks import BLOCK, Block, Layer, Scratch
from convolt.kernels.cpu.lanes import LANES, filled, load_spaced, store_up_to
from convolt.kernels.cpu.pointers import Pointer, address_of, prefetch
from convolt.kernels.cpu.vectors import Vector, broadcast, load, store

_FARTHEST = 2.0**30  # leaves every image, and overflows no int32 once a cell is added
_CELLS = ir.VectorType(ir.IntType(32), LANES)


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
