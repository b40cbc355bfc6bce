"""Redoing by the definition the results that a NaN or Inf may have reached through a zero.

Fast kernels multiply by zeros that the definition lacks: those of a band or a block-diagonal
weight, and those of a tile that overhangs the output. Such a term can only turn a result into NaN.
These kernels follow them, and return at once unless the alarm is raised. A sum that is non-finite
stays so, which lets a tile stop early: a gradient that has overflowed everywhere costs a few terms.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.alarms import is_finite, take_alarm
from convolt.kernels.gpu.boxes import BoxAxis, box_origin, lane_cells
from convolt.kernels.gpu.digits import Digit, Divisor, digit, divide
from convolt.kernels.gpu.direct import (
    Channels,
    DirectAxis,
    Operands,
    input_offsets,
    own_offsets,
    split_tap,
    store_tile,
    term_products,
    tile_at,
)
from convolt.kernels.gpu.epilogue import Finish
from convolt.kernels.gpu.hardware import await_previous, sum_type, tile_offsets


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) == 1


@triton.jit
def repair_conv(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,
    finish: Finish,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    row_blocks: Divisor,
    tiles: tl.tensor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    PLANAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Redo the NaNs of a forward pass or an input gradient, in the tiles of `conv_direct`."""
    await_previous(CHAINED)
    count = tl.where(take_alarm(alarm), tiles, 0)
    wide: tl.constexpr = sum_type(filters.dtype.element_ty)
    terms = taps.value * channels.depth
    # An activation may turn an Inf, but not a NaN, into a finite result.
    keeps_inf: tl.constexpr = finish.activation < 0 and result.dtype.element_ty.is_floating()
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        rows, pixels = tile_at(tile, row_blocks, boxes, ROWS, PIXELS)
        probed = rows if GROUPED else tl.zeros((1, 1), tl.int32)
        if _may_be_finite(
            activations, channels, axes, probed, pixels, keeps_inf, PLANAR, TRANSPOSED
        ):
            offsets, inside = own_offsets(pixels, axes, TRANSPOSED)
            inside &= rows < channels.rows
            stored = tl.load(
                result + tile_offsets(rows * channels.row_pitch, offsets, PLANAR), inside
            )
            if stored.dtype.is_int():
                is_suspect = inside & (stored == 0)  # what NaN rounds to
            else:
                is_suspect = inside & (stored.to(wide) != stored.to(wide))

            total = tl.zeros((ROWS, PIXELS), wide)
            first = 0
            is_open = _any(is_suspect)
            while is_open & (first < terms):
                stop = first + tl.minimum(first + 1, terms - first)
                for term in range(first, stop):
                    # From the middle tap on, which reads no padding.
                    depth, tap = divide(term + taps.value // 2, taps)
                    total += term_products(
                        activations, filters, history, operands, channels, axes, rows, pixels,
                        tap, tl.where(depth < channels.depth, depth, 0), wide, PLANAR, TRANSPOSED,
                    )  # fmt: skip
                first = stop
                is_suspect &= total == total
                is_open = _any(is_suspect)
            if is_open:
                store_tile(
                    result, bias, scale, residual, finish, operands, channels, axes, rows, pixels,
                    total, is_suspect, PLANAR, TRANSPOSED,
                )  # fmt: skip


@triton.jit
def _may_be_finite(
    activations: tl.tensor,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    KEEPS_INF: tl.constexpr,
    PLANAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """False if every result has a NaN among its terms, judging by one tap and two channels.

    Inf in both counts too, so a tile that has overflowed all over may keep NaN where Inf is due.
    """
    if TRANSPOSED:
        offsets, is_term = _middle_windows(pixels, axes)
    else:
        middle = ()
        for i in tl.static_range(len(axes)):
            middle += (axes[i].taps.value // 2,)
        offsets, is_term = input_offsets(pixels, middle, axes)
    exists = (rows < channels.rows) & own_offsets(pixels, axes, TRANSPOSED)[1]
    channel = divide(rows, channels.group_rows)[0] * channels.depth
    cells = activations + tile_offsets(channel * channels.depth_pitch, offsets, PLANAR)
    wide: tl.constexpr = sum_type(activations.dtype.element_ty)
    first = tl.load(cells, exists & is_term, 0.0).to(wide)
    is_open = first == first
    if KEEPS_INF:
        cells += (channels.depth - 1) * channels.depth_pitch
        is_open &= is_finite(first) | is_finite(tl.load(cells, exists & is_term, 0.0).to(wide))
    return _any(exists & is_open)


@triton.jit
def _middle_windows(pixels: tl.tuple, axes: "tuple[DirectAxis, ...]") -> tl.tuple:
    """The output cells whose windows are centred on these input pixels, and which read them."""
    offsets = 0
    reads = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        middle = tl.maximum(axes[i].taps.value - axes[i].stride, 0) // 2 * axes[i].dilation
        padded = pixels[i] + axes[i].before
        cell = tl.minimum(tl.maximum(padded - middle, 0) // axes[i].stride, axes[i].output_size - 1)
        reach = padded - cell * axes[i].stride
        is_tap = (axes[i].dilation == 1) & (reach >= 0) & (reach < axes[i].taps.value)
        reads &= is_tap | (reach == middle)
        offsets += cell * axes[i].output_pitch
    return offsets, reads


class WeightTiles(NamedTuple):
    """A group's weights as a matrix: output channels by input channels and taps."""

    total: int
    group: Digit
    row_block: Digit
    column_block: Digit


@triton.jit
def repair_weight_grad(
    inputs: tl.tensor,
    gradients: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,
    channels: Channels,
    tiles: WeightTiles,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    box_count: tl.tensor,
    box_step: tl.tensor,  # has no factor in common with their number
    doubts_finite: tl.tensor,  # 1 if the kernel before left out the products with zero padding
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
    PLANAR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Correct the weight gradients that are finite and should not be, or the reverse.

    Tiles: gradient [ROWS, PIXELS] @ input [PIXELS, COLUMNS], both masked to the windows that exist.
    Boxes come in a scattered order, which soon meets a sample that has overflowed.
    """
    await_previous(CHAINED)
    count = tl.where(take_alarm(alarm), tiles.total, 0)
    wide: tl.constexpr = sum_type(inputs.dtype.element_ty)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        group = digit(tile, tiles.group)
        rows = (digit(tile, tiles.row_block) * ROWS + tl.arange(0, ROWS))[:, None]
        columns = (digit(tile, tiles.column_block) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        taps, tap_offsets, depth = split_tap(columns, axes)
        is_row, is_column = rows < channels.group_rows.value, depth < channels.depth
        weights = result + (group * channels.weight_group_pitch + rows * channels.weight_row_pitch)
        weights += (tap_offsets + depth * channels.weight_depth_pitch).T
        exists = is_row & is_column.T
        was_finite = is_finite(tl.load(weights, exists, 0.0).to(wide))
        is_suspect = exists & (~was_finite | (doubts_finite == 1))

        input_rows = (group * channels.depth + depth) * channels.depth_pitch
        gradient_rows = (group * channels.group_rows.value + rows) * channels.row_pitch
        total = tl.zeros((ROWS, COLUMNS), wide)
        box = box_count // 2
        first = 0
        is_open = _any(is_suspect)
        while is_open & (first < box_count):
            stop = first + tl.minimum(first + 1, box_count - first)
            for _ in range(first, stop):
                pixels = lane_cells(box_origin(box, boxes), tl.arange(0, PIXELS)[None, :], boxes)
                offsets, inside = own_offsets(pixels, axes, False)
                left = tl.load(
                    gradients + tile_offsets(gradient_rows, offsets, PLANAR), is_row & inside, 0.0
                )
                offsets, inside = input_offsets(pixels, taps, axes)
                right = tl.load(
                    inputs + tile_offsets(input_rows, offsets, PLANAR), is_column & inside, 0.0
                )
                total = tl.dot(left, right.T, total, "ieee", out_dtype=wide)
                box += tl.where(box < box_count - box_step, box_step, box_step - box_count)
            first = stop
            is_open = _any(is_suspect & is_finite(total))
        tl.store(weights, total, is_suspect & (is_finite(total) != was_finite))
