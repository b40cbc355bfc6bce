"""Interpolating one tap of a block into columns, and its adjoint. Vectors lie along channels.

Ever narrower vectors take the channels of an offset group, so none is padded or masked.
"""

from typing import NamedTuple

from convolt.kernels.cpu.arithmetic import add_lanes, add_product, half_zeros
from convolt.kernels.cpu.compiler import inlined, subroutine
from convolt.kernels.cpu.deform_blocks import (
    BLOCK,
    Block,
    Layer,
    Scratch,
    groups_over,
    within_group,
)
from convolt.kernels.cpu.deform_corners import find_corners
from convolt.kernels.cpu.pointers import Pointer, clear
from convolt.kernels.cpu.vectors import Vector, lanes, load, multiply_add, store, zeros
from convolt.kernels.cpu.window_tiles import Span, length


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
