"""The weight gradient of narrow layers, from registers to tensor cores.

Both operands are read as *lines*: one channel in one row of a small window. The gradient's window
is a block of neighbouring rows, often just one, and the input's is all the rows that those read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import raise_unless_finite, sum_of
from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.fragments import by_lane, lane_columns, operand, roles, sum_roles
from convolt.kernels.gpu.hardware import admit_next
from convolt.kernels.gpu.interleave import tile_of
from convolt.kernels.gpu.strips import Field, load_strip, place_of, shifted
from convolt.kernels.gpu.walks import WalkAxis, every_tap


class Shares(NamedTuple):
    """What each warp sums, as digits of its index."""

    group: Digit
    split: Digit
    row_block: Digit
    column_block: Digit
    warps: int


class Sums(NamedTuple):
    """The sizes of the partial sums, which lie as (split, group, tap, row, column)."""

    rows: int
    columns: int


@triton.jit
def _share(
    warp: tl.tensor, shares: Shares, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple, tl.tensor]:
    """A warp's group, its split, its blocks of rows and of columns, and whether it has any."""
    warp += tl.program_id(0) * WARPS
    blocks = digit(warp, shares.row_block), digit(warp, shares.column_block)
    return digit(warp, shares.group), digit(warp, shares.split), blocks, warp < shares.warps


@triton.jit
def _load_lines(
    data: tl.tensor,
    field: Field,
    channels: tl.tensor,
    walk: "tuple[WalkAxis, ...]",
    shares: Shares,
    places: "tuple[Digit, ...]",
    first: tl.tensor,
    strips: tl.tensor,
    SIDE: tl.constexpr,  # 0 for rows, 1 for columns
    LINES: tl.constexpr,
    PLANAR: tl.constexpr,
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    """Each quad's lines, in a strip for each of its lanes. Much of it leaves the caller's loop."""
    value, warp, quad, member = roles(LINES // 8 if PLANAR else 1, WARPS)
    line = _line_of(value * 8 + quad, LINES, PLANAR)
    group, split, blocks, has_share = _share(warp, shares, WARPS)
    _, shifts, channel = every_tap(blocks[SIDE] * LINES + line, walk)
    index = first + (split * 4 + member)
    pixels, strip = place_of(index, places)
    row = shifted(pixels, shifts, walk)
    live = has_share & (channel < channels) & (index < strips)
    channel += group * channels
    if not PLANAR:
        channel = (
            tl.multiple_of(channel, [LINES // 8, LINES // 8]) + tl.arange(0, LINES // 8)[None, :]
        )
    values = load_strip(data, field, channel, row, strip, live, CHUNKS, data.dtype.element_ty)
    columns = ()
    for i in tl.static_range(len(values)):
        columns += (values[i].T.reshape(LINES * WARPS * 4, 1),)
    return columns


@triton.jit
def _line_of(row: tl.tensor, LINES: tl.constexpr, PLANAR: tl.constexpr) -> tl.tensor:
    """The line in a row of the tile. A quad holds every eighth row, and may load neighbours."""
    return row if PLANAR else row % 8 * (LINES // 8) + row // 8


@triton.jit
def weight_grad_strip_gemm(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,  # of (split, group, row)
    alarm: tl.tensor,
    is_armed: tl.tensor,
    source: Field,
    gradient: Field,
    in_channels: tl.tensor,  # of a group
    out_channels: tl.tensor,
    layout: Sums,
    walk: "tuple[WalkAxis, ...]",
    block: "tuple[WalkAxis, ...]",
    shares: Shares,
    places: "tuple[Digit, ...]",  # of a strip's index: each outer axis, and the last
    strips: tl.tensor,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANAR: tl.constexpr,  # whether the gradient's cells are contiguous, and not its channels
    CHUNKS: tl.constexpr,
    GRADIENT_CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum a tile for each tap of a row, over one warp's share of the strips.

    Tiles: gradient [ROWS, 4 strips] @ input [4 strips, COLUMNS]. Each warp stores its own partial
    sums, so no atomics are needed.
    Fast because: both operands are read in place, as whole vectors; a loaded cell serves every tap
    of its row; and a program's warps read the same strips, which stay in the L1 cache.
    """
    admit_next(CHAINED)
    sums = ()
    for _tap in tl.static_range(len(TERMS)):
        sums += (tl.zeros((WARPS, ROWS, COLUMNS), tl.float32),)
    totals = tl.zeros((WARPS, ROWS, 8), tl.float32)
    tl.assume(strips > 0)
    for first in range(0, strips, 4 * shares.split.radix.value):
        cells = _load_lines(
            gradients,
            gradient,
            out_channels,
            block,
            shares,
            places,
            first,
            strips,
            0,
            ROWS,
            PLANAR,
            WARPS,
            GRADIENT_CHUNKS,
        )
        values = _load_lines(
            inputs,
            source,
            in_channels,
            walk,
            shares,
            places,
            first,
            strips,
            1,
            COLUMNS,
            True,
            WARPS,
            CHUNKS,
        )
        left = operand(tile_of(cells), WARPS, True)
        updated = ()
        for tap in tl.static_range(len(TERMS)):
            read = ()
            for cell in tl.static_range(len(TERMS[tap])):
                read += (values[TERMS[tap][cell][1]],)
            right = operand(tile_of(read), WARPS, True).permute(0, 2, 1)
            updated += (tl.dot(left, right, sums[tap]),)
        sums = updated
        if bias_partials is not None:
            totals = tl.dot(left, tl.full((WARPS, left.shape[2], 8), 1, left.dtype), totals)

    warp, row, column = sum_roles(ROWS, COLUMNS, 1, WARPS)
    group, split, blocks, has_share = _share(warp, shares, WARPS)
    row = blocks[0] * ROWS + _line_of(row, ROWS, PLANAR)
    column += blocks[1] * COLUMNS
    inside = has_share & (row < layout.rows) & (column < layout.columns)
    matrix = (split * shares.group.radix.value + group).to(tl.int64) * len(TERMS)
    partials += (matrix * layout.rows + row) * layout.columns + column
    for tap in tl.static_range(len(TERMS)):
        tl.store(partials + tap * layout.rows * layout.columns, by_lane(sums[tap], 1), inside)
    if is_armed == 1:
        raise_unless_finite(alarm, sum_of(lane_columns(sum_of(sums))))
    if bias_partials is not None:
        warp, row, column = sum_roles(ROWS, 8, 1, WARPS)
        group, split, blocks, has_share = _share(warp, shares, WARPS)
        row = blocks[0] * ROWS + _line_of(row, ROWS, PLANAR)
        bias_partials += (split * shares.group.radix.value + group) * layout.rows + row
        is_first = has_share & (row < layout.rows) & (blocks[1] == 0) & (column == 0)
        tl.store(bias_partials, by_lane(totals, 1), is_first)
