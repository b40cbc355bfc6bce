"""Keeping NaN and Inf to the results that they reach by the definition.

Fast kernels multiply by zeros that the definition lacks: those of a band or a block-diagonal
weight, and those of a tile that overhangs the output. Such a term can only turn a result into NaN.

A launcher that inserts zeros *arms* the program's *alarm*, a flag in scratch memory, which its
kernel raises on a non-finite accumulator. `layer.record_layer` then ends the program with one of
the kernels here, which returns at once unless the alarm is raised. A sum that is non-finite stays
so, which lets a tile stop early: a gradient that has overflowed everywhere costs a few terms.

The alarm is raised if one of its words holds a signature. So it needs no launch to initialise it:
leftover data that matches would only start a needless repair, which changes no result.
"""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution.direct import gpu as direct
from convolt.convolution.direct.gpu import Channels, DirectAxis, OptionalInputs
from convolt.convolution.layer import LayerViews, is_channels_first
from convolt.convolution.problem import Pass
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH
from convolt.device.gpu import indexing
from convolt.device.gpu.epilogue import KernelEpilogue, accumulator_type
from convolt.device.gpu.indexing import Digit, Divisor, digit, digits, divide, tile_offsets
from convolt.device.gpu.walks import BoxAxis, box_origin, box_pixels
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Alarm, Recorder

# The alarm's int64 words each have a cache line, since every warp of a kernel may store to one.
_WORDS, _PITCH = tl.constexpr(32), tl.constexpr(16)
_SIGNATURE = tl.constexpr(0x5AC3_91E7_6D2B_0000)
_COUNT = tl.constexpr(0xFFFF)  # the bits below it count the CTAs that have read the alarm

_RESOURCES = Resources(warps=8, blocks_per_sm=2)
_LONG_TILE, _TALL_TILE = (8, 256), (32, 64)  # (channels, pixels)
# (side, pixels) of a weight gradient's tile. Nothing splits a tile's pixels, so a small weight
# takes small tiles and long steps.
_SMALL_WEIGHT_TILE, _LARGE_WEIGHT_TILE = (16, 128), (64, 32)
_GOLDEN_SECTION = 0.618  # steps of this fraction of a ring fall far from all earlier ones


def arm(recorder: Recorder, layer: LayerViews, **traits: bool) -> None:
    """Call it outside `temporary_scratch`, and before the launch that inserts the zeros."""
    if recorder.alarm is None and layer.weight.dtype.is_floating_point:
        words = recorder.scratch((_WORDS.value * _PITCH.value,), torch.int64)
        recorder.alarm = Alarm(words, **traits)


def swapped(recorder: Recorder, layer: LayerViews) -> LayerViews:
    """The layer for a weight gradient that slides the output's gradient over the input.

    That pads the gradient with zeros, and drops its products with the input's padding.
    """
    if not all(slide.is_identity for slide in layer.slides):
        arm(recorder, layer, doubts_finite=True)
    return layer.swapped()


def arm_for_overhang(recorder: Recorder, layer: LayerViews, *lengths: int) -> None:
    """For a weight gradient that sums blocks of these `lengths` on the output's last axes."""
    slides = zip(layer.slides[-len(lengths) :], lengths, strict=True)
    if any(slide.output_size % length and slide.has_input_past_end for slide, length in slides):
        arm(recorder, layer)


def weight_grad_alarm(recorder: Recorder, layer: LayerViews) -> dict[str, Any]:
    """The kernel's two arguments. Sizes decide whether it is armed, so that is not compiled in."""
    words = recorder.alarm.words if recorder.alarm else layer.output  # which is then not touched
    pointer = replace(words, dtype=torch.int64, aligned=False)
    return {"alarm": pointer, "is_armed": int(recorder.alarm is not None)}


@triton.jit
def _is_finite(values: tl.tensor) -> tl.tensor:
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
    tl.store(alarm + word, _SIGNATURE, ~_is_finite(checksums))


@triton.jit
def _take_alarm(alarm: tl.tensor) -> tl.tensor:
    """Whether it is raised. Every CTA must ask once, and the last to do so clears it."""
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
    optional: OptionalInputs,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    m_tiles: Divisor,
    tiles: tl.tensor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    BLOCK_M: tl.constexpr,  # channels of the result
    BLOCK_N: tl.constexpr,  # its pixels
    BLOCK_K: tl.constexpr,  # summed channels of a term
    CHANNELS_FIRST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Redo the NaNs of a forward pass or an input gradient, in the tiles of `conv_direct`."""
    indexing.await_previous(CHAINED)
    count = tl.where(_take_alarm(alarm), tiles, 0)
    wide: tl.constexpr = accumulator_type(filters.dtype.element_ty)
    terms = taps.value * tl.cdiv(channels.summed, BLOCK_K)
    # An activation may turn an Inf, but not a NaN, into a finite result.
    keeps_inf: tl.constexpr = epilogue.activation.kind < 0 and result.dtype.element_ty.is_floating()
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        rows, pixels = direct.tile_at(tile, m_tiles, boxes, BLOCK_M, BLOCK_N)
        probed = rows if GROUPED else tl.zeros((1, 1), tl.int32)
        if _may_be_finite(
            activations, channels, axes, probed, pixels, keeps_inf, CHANNELS_FIRST, TRANSPOSED
        ):
            offsets, inside = direct.own_offsets(pixels, axes, TRANSPOSED)
            inside &= rows < channels.rows
            offsets = tile_offsets(rows * channels.row_pitch, offsets, CHANNELS_FIRST)
            stored = tl.load(result + offsets, inside)
            if stored.dtype.is_int():
                is_suspect = inside & (stored == 0)  # what NaN rounds to
            else:  # by way of float32, since Triton cannot convert fp8 to float64
                is_suspect = inside & (stored.to(tl.float32) != stored.to(tl.float32))

            acc = tl.zeros((BLOCK_M, BLOCK_N), wide)
            first = 0
            is_open = _any(is_suspect)
            while is_open & (first < terms):
                stop = first + tl.minimum(first + 1, terms - first)
                for term in range(first, stop):
                    # From the middle tap on, which reads no padding.
                    k, tap = divide(term + taps.value // 2, taps)
                    k = tl.where(k * BLOCK_K < channels.summed, k * BLOCK_K, 0)
                    acc += direct.tap_products(
                        activations, filters, history, optional, channels, axes, rows, pixels,
                        tap, k, wide, CHANNELS_FIRST, TRANSPOSED, BLOCK_K,
                    )  # fmt: skip
                first = stop
                is_suspect &= acc == acc
                is_open = _any(is_suspect)
            if is_open:
                direct.store_tile(
                    result, bias, scale, residual, epilogue, optional, channels, axes, rows, pixels,
                    acc, is_suspect, CHANNELS_FIRST, TRANSPOSED,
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
        offsets, is_term = direct.input_offsets(pixels, middle, axes)
    exists = (rows < channels.rows) & direct.own_offsets(pixels, axes, TRANSPOSED)[1]
    channel = divide(rows, channels.group_rows)[0] * channels.summed
    pointers = activations + tile_offsets(channel * channels.k_pitch, offsets, CHANNELS_FIRST)
    wide: tl.constexpr = accumulator_type(activations.dtype.element_ty)
    first = tl.load(pointers, exists & is_term, 0.0).to(wide)
    is_open = first == first
    if KEEPS_INF:
        pointers += (channels.summed - 1) * channels.k_pitch
        is_open &= _is_finite(first) | _is_finite(tl.load(pointers, exists & is_term, 0.0).to(wide))
    return _any(exists & is_open)


@triton.jit
def _middle_windows(pixels: tl.tuple, axes: "tuple[DirectAxis, ...]") -> tl.tuple:
    """The output pixels whose windows are centred on these input pixels, and which read them."""
    offsets = 0
    reads = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        middle = tl.maximum(axes[i].taps.value - axes[i].stride, 0) // 2 * axes[i].dilation
        padded = pixels[i] + axes[i].before
        output = tl.maximum(padded - middle, 0) // axes[i].stride
        output = tl.minimum(output, axes[i].output_size - 1)
        reach = padded - output * axes[i].stride
        is_tap = (axes[i].dilation == 1) & (reach >= 0) & (reach < axes[i].taps.value)
        reads &= is_tap | (reach == middle)
        offsets += output * axes[i].output_pitch
    return offsets, reads


class WeightTiles(NamedTuple):
    """A group's weights as a matrix: output channels by input channels and taps."""

    total: int
    group: Digit
    m_tile: Digit
    n_tile: Digit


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
    BLOCK_M: tl.constexpr,  # output channels
    BLOCK_N: tl.constexpr,  # input channels and taps
    BLOCK_K: tl.constexpr,  # pixels of a step
    CHANNELS_FIRST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Correct the weight gradients that are finite and should not be, or the reverse.

    Tiles: gradient [BLOCK_M, BLOCK_K] @ input [BLOCK_K, BLOCK_N], masked to the windows that exist.
    Boxes come in a scattered order, which soon meets a sample that has overflowed.
    """
    indexing.await_previous(CHAINED)
    count = tl.where(_take_alarm(alarm), tiles.total, 0)
    wide: tl.constexpr = accumulator_type(inputs.dtype.element_ty)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        group = digit(tile, tiles.group)
        rows = (digit(tile, tiles.m_tile) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        columns = (digit(tile, tiles.n_tile) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
        taps, tap_offsets, k = direct.split_tap(columns, axes)
        is_row, is_column = rows < channels.group_rows.value, k < channels.summed
        weights = result + (group * channels.weight_group_pitch + rows * channels.weight_row_pitch)
        weights += (tap_offsets + k * channels.weight_k_pitch).T
        exists = is_row & is_column.T
        was_finite = _is_finite(tl.load(weights, exists, 0.0).to(wide))
        is_suspect = exists & (~was_finite | (doubts_finite == 1))

        input_rows = (group * channels.summed + k) * channels.k_pitch
        gradient_rows = (group * channels.group_rows.value + rows) * channels.row_pitch
        acc = tl.zeros((BLOCK_M, BLOCK_N), wide)
        box = box_count // 2
        first = 0
        is_open = _any(is_suspect)
        while is_open & (first < box_count):
            stop = first + tl.minimum(first + 1, box_count - first)
            for _ in range(first, stop):
                pixels = box_pixels(box_origin(box, boxes), tl.arange(0, BLOCK_K)[None, :], boxes)
                offsets, inside = direct.own_offsets(pixels, axes, False)
                offsets = tile_offsets(gradient_rows, offsets, CHANNELS_FIRST)
                left = tl.load(gradients + offsets, is_row & inside, 0.0)
                offsets, inside = direct.input_offsets(pixels, taps, axes)
                offsets = tile_offsets(input_rows, offsets, CHANNELS_FIRST)
                right = tl.load(inputs + offsets, is_column & inside, 0.0)
                acc = tl.dot(left, right.T, acc, "ieee", out_dtype=wide)
                box += tl.where(box < box_count - box_step, box_step, box_step - box_count)
            first = stop
            is_open = _any(is_suspect & _is_finite(acc))
        tl.store(weights, acc, is_suspect & (_is_finite(acc) != was_finite))


# For an alarm that finite operands may raise: a tile for the tensor cores, and the summed channels
# of a term. Its CTA takes a whole SM, and so cannot start while the kernel before it still runs.
_GEMM_TILE, _GEMM_TERM, _GEMM_RESOURCES = (128, 64), 32, Resources(warps=8)


def repair(recorder: Recorder, layer: LayerViews, alarm: Alarm) -> None:
    """Record the launch that reads and clears the alarm, and mends the result if it was raised."""
    is_gemm = alarm.is_likely and layer.groups == 1 and layer.weight.dtype.itemsize == 2
    resources = _GEMM_RESOURCES if is_gemm else _RESOURCES
    most = resources.blocks_per_sm * recorder.device.sm_count
    if layer.computes is Pass.WEIGHT_GRAD:
        kernel, arguments = repair_weight_grad, _weight_grad_arguments(layer, most)
        tiles, own = arguments["tiles"].total, {"doubts_finite": int(alarm.doubts_finite)}
    else:
        is_thin = math.prod(layer.target.shape[:BATCH]) <= _LONG_TILE[0]
        tile = _LONG_TILE if is_thin or is_channels_first(layer.target) else _TALL_TILE
        tile, term = (_GEMM_TILE, _GEMM_TERM) if is_gemm else (tile, 1)
        kernel, arguments = repair_conv, direct.arguments_of(layer, *tile)
        tiles, own = arguments["tiles"], {"GROUPED": layer.groups > 1, "BLOCK_K": term}
    ctas = min(tiles, most)
    recorder.launch(kernel, ctas, resources, early=True, alarm=alarm.words, **arguments, **own)


def _weight_grad_arguments(layer: LayerViews, most_ctas: int) -> dict[str, Any]:
    def counts(side: int) -> tuple[int, ...]:
        columns = layer.in_channels * layer.taps
        return layer.groups, ceil_div(layer.out_channels, side), ceil_div(columns, side)

    side, pixels = _SMALL_WEIGHT_TILE
    if math.prod(counts(side)) > most_ctas and layer.out_channels > side:
        side, pixels = _LARGE_WEIGHT_TILE
    arguments = direct.arguments_of(layer, side, pixels)
    boxes, grid = arguments["box_count"], counts(side)
    tiles = WeightTiles(math.prod(grid), *digits(grid))
    steps = itertools.count(int(boxes * _GOLDEN_SECTION))
    box_step = next(step for step in steps if math.gcd(step, boxes) == 1)
    return arguments | {"tiles": tiles, "box_step": box_step, "BLOCK_N": side}


def raised_alarm(like: torch.Tensor) -> torch.Tensor:
    """Words for a repair that follows torch's operators, and so has to look for itself."""
    return like.new_full((_WORDS.value * _PITCH.value,), _SIGNATURE.value, dtype=torch.int64)
