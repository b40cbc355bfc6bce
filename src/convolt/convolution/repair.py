"""Keeping NaN and Inf to their footprint, for kernels that multiply by zeros of their own.

An alarm is a few words of scratch memory, and is raised if one of them holds a signature. So it
needs no launch to initialise it: leftover data that matches would only start a needless repair,
which changes no result. The launch that reads the alarm clears it.

Fast kernels multiply by zeros that the definition lacks: those of a band or a block-diagonal
weight, and those of a tile that overhangs the output. Such a term can only turn a result into NaN.
These kernels follow them, and return at once unless the alarm is raised. A sum that is non-finite
stays so, which lets a tile stop early: a gradient that has overflowed everywhere costs a few terms.

Such a lowering arms the program's alarm, which its kernels raise on a non-finite accumulator.
`algorithms.layer.record` then ends the program with one launch that repairs the layer's result.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution.direct.gpu import (
    Channels,
    DirectAxis,
    Operands,
    TileShapes,
    conv_arguments,
    input_offsets,
    own_offsets,
    split_tap,
    store_tile,
    term_products,
    tile_at,
    weight_grad_arguments,
)
from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import Pass
from convolt.core.geometry import ceil_div
from convolt.device.gpu.epilogue import KernelEpilogue
from convolt.device.gpu.indexing import (
    Digit,
    Divisor,
    accumulator_type,
    await_previous,
    digit,
    digits,
    divide,
    tile_offsets,
)
from convolt.device.gpu.walks import BoxAxis, box_origin, lane_pixels
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Alarm, Recorder

# Each word has a cache line to itself, since every warp of a kernel may store to one.
_WORDS, _PITCH = tl.constexpr(32), tl.constexpr(16)
ALARM_LENGTH = _WORDS.value * _PITCH.value  # in int64

_SIGNATURE = tl.constexpr(0x5AC3_91E7_6D2B_0000)
_COUNT = tl.constexpr(0xFFFF)  # the bits below it count the programs that have read the alarm


_RESOURCES = Resources(warps=8, blocks_per_sm=2)
_LONG_TILE, _TALL_TILE = (8, 256), (32, 64)  # (rows, pixels)
# (side, pixels) of a weight gradient's tile. Nothing splits a tile's pixels, so a small weight
# takes small tiles and long steps.
_SMALL_WEIGHT_TILE, _LARGE_WEIGHT_TILE = (16, 128), (64, 32)
_GOLDEN_SECTION = 0.618  # steps of this share of a ring fall far from all earlier ones


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@triton.jit
def sum_of(tiles: tl.tuple) -> tl.tensor:
    total = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i]
    return total


@triton.jit
def raise_unless_finite(alarm: tl.tensor, checksums: tl.tensor) -> None:
    """Each checksum is a sum of accumulators. With one in each lane, no warp waits for another."""
    word = tl.full(checksums.shape, _PITCH, tl.int32) * (tl.program_id(0) % _WORDS)
    tl.store(alarm + word, _SIGNATURE, ~is_finite(checksums))


@triton.jit
def take_alarm(alarm: tl.tensor) -> tl.tensor:
    """Whether it is raised. Every program must ask once, and the last to do so clears it."""
    words = tl.arange(0, _WORDS) * _PITCH
    found = tl.load(alarm + words, cache_modifier=".cg")
    counter = tl.max(tl.where(found - (found & _COUNT) == _SIGNATURE, words, -1))
    if counter >= 0:
        tl.debug_barrier()  # each warp has loaded the words for itself
        readers = tl.atomic_add(alarm + counter, 1) & _COUNT
        tl.store(alarm + words, 0, readers == tl.num_programs(0) - 1)
    return counter >= 0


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
    epilogue: KernelEpilogue,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    row_blocks: Divisor,
    tiles: tl.tensor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Redo the NaNs of a forward pass or an input gradient, in the tiles of `conv_direct`."""
    await_previous(CHAINED)
    count = tl.where(take_alarm(alarm), tiles, 0)
    wide: tl.constexpr = accumulator_type(filters.dtype.element_ty)
    terms = taps.value * channels.depth
    # An activation may turn an Inf, but not a NaN, into a finite result.
    keeps_inf: tl.constexpr = epilogue.activation < 0 and result.dtype.element_ty.is_floating()
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        rows, pixels = tile_at(tile, row_blocks, boxes, ROWS, PIXELS)
        probed = rows if GROUPED else tl.zeros((1, 1), tl.int32)
        if _may_be_finite(
            activations, channels, axes, probed, pixels, keeps_inf, CHANNELS_FIRST, TRANSPOSED
        ):
            offsets, inside = own_offsets(pixels, axes, TRANSPOSED)
            inside &= rows < channels.rows
            stored = tl.load(
                result + tile_offsets(rows * channels.row_pitch, offsets, CHANNELS_FIRST), inside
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
                        tap, tl.where(depth < channels.depth, depth, 0), wide, CHANNELS_FIRST,
                        TRANSPOSED,
                    )  # fmt: skip
                first = stop
                is_suspect &= total == total
                is_open = _any(is_suspect)
            if is_open:
                store_tile(
                    result, bias, scale, residual, epilogue, operands, channels, axes, rows, pixels,
                    total, is_suspect, CHANNELS_FIRST, TRANSPOSED,
                )  # fmt: skip


@triton.jit
def _may_be_finite(
    activations: tl.tensor,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    KEEPS_INF: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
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
    cells = activations + tile_offsets(channel * channels.depth_pitch, offsets, CHANNELS_FIRST)
    wide: tl.constexpr = accumulator_type(activations.dtype.element_ty)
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
    CHANNELS_FIRST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Correct the weight gradients that are finite and should not be, or the reverse.

    Tiles: gradient [ROWS, PIXELS] @ input [PIXELS, COLUMNS], both masked to the windows that exist.
    Boxes come in a scattered order, which soon meets a sample that has overflowed.
    """
    await_previous(CHAINED)
    count = tl.where(take_alarm(alarm), tiles.total, 0)
    wide: tl.constexpr = accumulator_type(inputs.dtype.element_ty)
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
                pixels = lane_pixels(box_origin(box, boxes), tl.arange(0, PIXELS)[None, :], boxes)
                offsets, inside = own_offsets(pixels, axes, False)
                left = tl.load(
                    gradients + tile_offsets(gradient_rows, offsets, CHANNELS_FIRST),
                    is_row & inside,
                    0.0,
                )
                offsets, inside = input_offsets(pixels, taps, axes)
                right = tl.load(
                    inputs + tile_offsets(input_rows, offsets, CHANNELS_FIRST),
                    is_column & inside,
                    0.0,
                )
                total = tl.dot(left, right.T, total, "ieee", out_dtype=wide)
                box += tl.where(box < box_count - box_step, box_step, box_step - box_count)
            first = stop
            is_open = _any(is_suspect & is_finite(total))
        tl.store(weights, total, is_suspect & (is_finite(total) != was_finite))


def arm(recorder: Recorder, layer: LayerViews, *, doubts_finite: bool = False) -> None:
    """Call it outside `temporary_scratch`, and before the launch that inserts the zeros."""
    if recorder.alarm is None and layer.weight.dtype.is_floating_point:
        recorder.alarm = Alarm(recorder.scratch((ALARM_LENGTH,), torch.int64), doubts_finite)


def swapped(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """The layer for a weight gradient that slides the output's gradient over the input.

    That pads the gradient with zeros, and drops its products with the input's padding.
    """
    if not all(slide.is_identity for slide in layer.slides):
        arm(recorder, layer, doubts_finite=True)
    return layer.swapped()


def arm_for_overhang(recorder: Recorder, layer: LayerViews, lengths: Iterable[int]) -> None:
    """For a weight gradient that sums blocks of these `lengths` of the output, zeros included."""
    slides = zip(layer.slides, lengths, strict=True)
    if any(slide.output_size % length and slide.has_input_past_end for slide, length in slides):
        arm(recorder, layer)


def weight_grad_alarm(recorder: Recorder, layer: LayerViews) -> dict[str, Any]:
    """The kernel's two arguments. Sizes decide whether it is armed, so that is not compiled in."""
    words = recorder.alarm.words if recorder.alarm else layer.output  # which is then not touched
    pointer = replace(words, dtype=torch.int64, aligned=False)
    return {"alarm": pointer, "is_armed": int(recorder.alarm is not None)}


def repair(recorder: Recorder, layer: LayerViews, alarm: Alarm) -> None:
    most = _RESOURCES.blocks_per_sm * recorder.device.sm_count
    if layer.computes is Pass.WEIGHT_GRAD:
        kernel, (arguments, tiles) = repair_weight_grad, _weight_grad_arguments(layer, most)
        arguments["doubts_finite"] = int(alarm.doubts_finite)
    else:
        kernel, (arguments, tiles) = repair_conv, conv_arguments(layer, _tile_shapes(layer))
        arguments |= {"tiles": tiles, "GROUPED": layer.groups > 1}
    recorder.launch(
        kernel, min(tiles, most), _RESOURCES, early=True, alarm=alarm.words, **arguments
    )


def _tile_shapes(layer: LayerViews) -> TileShapes:
    rows = layer.out_channels if layer.computes is Pass.FORWARD else layer.in_channels
    is_thin = layer.groups * rows <= _LONG_TILE[0]
    return {True: _LONG_TILE, False: _LONG_TILE if is_thin else _TALL_TILE}


def _weight_grad_arguments(layer: LayerViews, programs: int) -> tuple[dict[str, Any], int]:
    def counts(side: int) -> tuple[int, ...]:
        columns = layer.in_channels * layer.taps
        return layer.groups, ceil_div(layer.out_channels, side), ceil_div(columns, side)

    side, pixels = _SMALL_WEIGHT_TILE
    if math.prod(counts(side)) > programs and layer.out_channels > side:
        side, pixels = _LARGE_WEIGHT_TILE
    arguments, boxes = weight_grad_arguments(layer, dict.fromkeys((True, False), (side, pixels)))
    steps = itertools.count(int(boxes * _GOLDEN_SECTION))
    tiles = math.prod(counts(side))
    return arguments | {
        "tiles": WeightTiles(tiles, *digits(counts(side))),
        "box_step": next(step for step in steps if math.gcd(step, boxes) == 1),
        "COLUMNS": side,
    }, tiles
