"""Narrow layers on tensor cores, straight from the registers that load them.

A product sums over *lines*, each one channel under one row of taps, 16 at a step. Its *columns*
are the result's channels, and within each the cells of a small *block*: the phases of a strided
input gradient, or neighbouring rows where there are too few channels to fill a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import raise_unless_finite, sum_of
from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.epilogue import Finish
from convolt.kernels.gpu.fragments import (
    by_lane,
    lane_columns,
    operand,
    place_in_runs,
    roles,
    sum_roles,
    vector_width,
)
from convolt.kernels.gpu.hardware import admit_next, await_previous
from convolt.kernels.gpu.interleave import columns_of
from convolt.kernels.gpu.strips import (
    Field,
    finished_strip,
    load_strip,
    place_of,
    shifted,
    store_strip,
)
from convolt.kernels.gpu.walks import WalkAxis, every_tap
from convolt.runtime.arguments import Const, Scalar


class Spread(NamedTuple):
    """A program's share, as digits of its index."""

    group: Digit
    tile: Digit
    column_block: Digit
    steps: Scalar


class BlockAxis(NamedTuple):
    """Cell `b` of a block meets its row `r` at tap `(start + r * ahead - b * back) / dilation`."""

    cells: Const
    rows: Const
    start: int
    ahead: int
    back: int
    dilation: Const
    taps: Const
    pitch: Scalar


@triton.jit
def conv_strip_gemm(
    activations: tl.tensor,
    filters: tl.tensor,  # as `pack_fragments` leaves them
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,  # None unless a block puts zeros among the weights
    source: Field,
    residual_cells: Field,
    target: Field,
    summed: tl.tensor,  # channels of a group
    produced: tl.tensor,
    finish: Finish,
    walk: "tuple[WalkAxis, ...]",
    spread: Spread,
    places: "tuple[Digit, ...]",
    strips: tl.tensor,
    WARPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,  # neighbouring lines that share a row of taps
    BLOCK: tl.constexpr,  # cells on each axis
    PLANAR: tl.constexpr,  # whether the source's cells are contiguous, and not its channels
    VECTOR: tl.constexpr,  # channels that a lane stores at once; 0 if it stores its cells so
    UNROLL: tl.constexpr,
    TAPS: tl.constexpr,  # in a row
    CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    RESIDUAL_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute COLUMNS of 16 strips in each warp.

    Tiles: one cell of each strip [16, lines] @ weights [lines, COLUMNS], for each cell and tap.
    Fast because: both activations move as whole vectors of their own memory order, with no copy; a
    loaded cell serves every tap of its row; and no warp ever waits for another.
    """
    element: tl.constexpr = activations.dtype.element_ty
    group = digit(tl.program_id(0), spread.group)
    first_strip = digit(tl.program_id(0), spread.tile) * (WARPS * 16)
    column_block = digit(tl.program_id(0), spread.column_block)
    matrix = group * spread.column_block.radix.value + column_block
    filters += matrix.to(tl.int64) * spread.steps * (TAPS * 16 * COLUMNS)

    # A lane loads four of a step's lines, in each of two strips.
    apart: tl.constexpr = 4 if PLANAR else 1
    value, warp, quad, member = roles(2 * apart, WARPS)
    index = first_strip + warp * 16 + value // apart * 8 + quad
    pixels, strip = place_of(index, places)
    line = member * 4 + value % apart

    sums = ()
    for _cell in tl.static_range(len(TERMS)):
        sums += (tl.zeros((WARPS, 16, COLUMNS), tl.float32),)
    await_previous(CHAINED)
    if alarm is not None:
        admit_next(CHAINED)
    tl.assume(spread.steps > 0)
    for step in tl.range(spread.steps, loop_unroll_factor=UNROLL):
        shifts, runs = every_tap(step * 16 // RUN + line // RUN, walk)[1:]
        channel = runs * RUN + step * 16 % RUN + line % RUN
        live = (index < strips) & (channel < summed)
        channel += group * summed
        if not PLANAR:
            channel = tl.multiple_of(channel, [4, 4]) + tl.arange(0, 4)[None, :]
        row = shifted(pixels, shifts, walk)
        values = load_strip(activations, source, channel, row, strip, live, CHUNKS, element)
        cells = ()
        for i in tl.static_range(len(values)):
            lines = values[i]
            if PLANAR:
                lines = lines.reshape(2, 4, WARPS * 32).permute(0, 2, 1).reshape(WARPS * 64, 4)
            cells += (operand(lines, WARPS, False),)
        weights = ()
        for tap in tl.static_range(TAPS):
            start = filters + (step * TAPS + tap) * (16 * COLUMNS)
            weights += (_load_weights(start, COLUMNS, WARPS),)
        updated = ()
        for i in tl.static_range(len(TERMS)):
            total = sums[i]
            for j in tl.static_range(len(TERMS[i])):
                total = tl.dot(cells[TERMS[i][j][1]], weights[TERMS[i][j][0]], total)
            updated += (total,)
        sums = updated

    if alarm is not None:  # a NaN or Inf in a strip reaches all columns, so one will do
        raise_unless_finite(alarm, sum_of(lane_columns(sum_of(sums))[:2]))

    stored: tl.constexpr = VECTOR if VECTOR else BLOCK[len(walk)]
    warp, row, channel = sum_roles(16, COLUMNS, stored, WARPS)
    index = first_strip + warp * 16 + row
    pixels, strip = place_of(index, places)
    channel = (column_block * (COLUMNS // stored) + channel) * max(VECTOR, 1)
    own = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        own = (pixels[i] * BLOCK[i] + channel % BLOCK[i],) + own
        channel //= BLOCK[i]
    live = (index < strips) & (channel < produced)
    channel += group * produced
    if VECTOR:
        channel += tl.arange(0, VECTOR)[None, :]
    totals = ()
    for i in tl.static_range(len(TERMS)):
        total = by_lane(sums[i], stored)
        totals += (total,) if VECTOR else columns_of(total)
    rounded = finished_strip(
        totals, bias, scale, residual, finish, residual_cells,
        channel, own, strip, live, RESIDUAL_CHUNKS, result.dtype.element_ty,
    )  # fmt: skip
    store_strip(result, target, channel, own, strip, live, rounded, not VECTOR)


@triton.jit
def _load_weights(start: tl.tensor, COLUMNS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """One tap's [16, COLUMNS] tile for each warp. A lane holds four lines of each eighth column."""
    width: tl.constexpr = vector_width(COLUMNS // 2, start.dtype.element_ty)
    value, _, quad, member = roles(COLUMNS // 2 // width, WARPS)
    packed = tl.load(
        start + (value * 32 + quad * 4 + member) * width + tl.arange(0, width)[None, :]
    )
    packed = packed.reshape(COLUMNS // 2 // width, WARPS * 32, width // 4, 4).permute(0, 2, 1, 3)
    return operand(packed.reshape(COLUMNS * WARPS * 4, 4), WARPS, False).permute(0, 2, 1)


@triton.jit
def pack_fragments(
    filters: tl.tensor,
    packed: tl.tensor,
    pitches: tl.tuple,  # of groups, produced channels and summed channels
    axes: "tuple[BlockAxis, ...]",
    places: "tuple[Digit, ...]",  # of a tile: its group, block of columns, step and tap
    tiles: tl.tensor,
    produced: tl.tensor,  # channels of a group
    summed: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    STORED: tl.constexpr,  # neighbouring columns that one lane should end up with
    CHAINED: tl.constexpr,
) -> None:
    """Write TILES tiles of [16, COLUMNS] weights, zeros included, as `_load_weights` reads them."""
    admit_next(CHAINED)
    index = tl.arange(0, TILES * 16 * COLUMNS)
    tile = tl.program_id(0) * TILES + index // (16 * COLUMNS)
    width: tl.constexpr = vector_width(COLUMNS // 2, packed.dtype.element_ty)
    lane = index // width % 32
    held = index % (16 * COLUMNS) // (32 * width) * width + index % width
    line = digit(tile, places[2]) * 16 + lane % 4 * 4 + held % 4
    column = digit(tile, places[1]) * COLUMNS + place_in_runs(held // 4 * 8 + lane // 4, STORED)

    rest = line // RUN * axes[len(axes) - 1].rows + digit(tile, places[3])
    offsets = digit(tile, places[0]) * pitches[0]
    inside = tile < tiles
    for i in tl.static_range(len(axes) - 1, -1, -1):
        reach = axes[i].start + rest % axes[i].rows * axes[i].ahead
        reach -= column % axes[i].cells * axes[i].back
        tap = reach // axes[i].dilation
        inside &= (reach >= 0) & (tap * axes[i].dilation == reach) & (tap < axes[i].taps)
        offsets += tap * axes[i].pitch
        rest //= axes[i].rows
        column //= axes[i].cells
    depth = rest * RUN + line % RUN
    inside &= (column < produced) & (depth < summed)
    weights = tl.load(filters + (offsets + column * pitches[1] + depth * pitches[2]), inside, 0.0)
    packed += tl.program_id(0).to(tl.int64) * (TILES * 16 * COLUMNS)
    tl.store(packed + index, weights, tile < tiles)
