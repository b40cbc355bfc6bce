"""Convolution by its definition: any geometry, any strides, and no workspace."""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.borders import Repeats, repeat_of, repeated_cell
from convolt.kernels.gpu.boxes import BoxAxis, box_origin, lane_cells
from convolt.kernels.gpu.digits import Divisor, divide
from convolt.kernels.gpu.epilogue import Finish, finished
from convolt.kernels.gpu.hardware import product_sum_type, sum_type, tile_offsets
from convolt.runtime.arguments import Const, Scalar


class DirectAxis(NamedTuple):
    """The batch, or a spatial axis."""

    taps: Divisor
    stride: Scalar
    dilation: Scalar
    before: Scalar
    mode: Const
    repeats: Repeats
    input_size: Scalar
    output_size: Scalar
    input_pitch: Scalar
    output_pitch: Scalar
    weight_pitch: Scalar


class Channels(NamedTuple):
    """Rows are the channels of all groups on one side; each sums over `depth` on the other."""

    rows: int
    group_rows: Divisor
    depth: int
    row_pitch: Scalar
    depth_pitch: Scalar
    weight_group_pitch: Scalar
    weight_row_pitch: Scalar
    weight_depth_pitch: Scalar


class Operands(NamedTuple):
    """Where the history and the residual lie, if there are any."""

    has_history: Const
    history_pitch: Scalar  # of its channels
    history_axes: tuple[DirectAxis, ...]
    residual_pitches: tuple[Scalar, ...]  # of the channels, and of each axis


@triton.jit
def split_tap(index: tl.tensor, axes: "tuple[DirectAxis, ...]") -> tl.tuple:
    """The tap on each axis, its offset in the weight, and what is left of `index`."""
    taps = ()
    offset = 0
    for i in tl.static_range(len(axes)):
        index, tap = divide(index, axes[i].taps)
        taps += (tap,)
        offset += tap * axes[i].weight_pitch
    return taps, offset, index


@triton.jit
def input_offsets(pixels: tl.tuple, taps: tl.tuple, axes: "tuple[DirectAxis, ...]") -> tl.tuple:
    """The input cells that one tap of some output pixels reads."""
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        cell = pixels[i] * axes[i].stride - axes[i].before + taps[i] * axes[i].dilation
        cell = repeated_cell(cell, axes[i].input_size, axes[i].mode)
        inside &= (pixels[i] < axes[i].output_size) & (cell >= 0) & (cell < axes[i].input_size)
        offsets += cell * axes[i].input_pitch
    return offsets, inside


@triton.jit
def _output_offsets(
    pixels: tl.tuple, taps: tl.tuple, repeat: tl.tensor, axes: "tuple[DirectAxis, ...]"
) -> tl.tuple:
    """The output cells that read, through one tap, one repeat of some input pixels."""
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        copy = axes[i].repeats.first + repeat % axes[i].repeats.copies
        repeat //= axes[i].repeats.copies
        cell, held = repeat_of(pixels[i], axes[i].input_size, copy, axes[i].mode)
        reach = cell + axes[i].before - taps[i] * axes[i].dilation
        cell = reach // axes[i].stride
        inside &= held & (reach >= 0) & (cell * axes[i].stride == reach)
        inside &= cell < axes[i].output_size
        offsets += cell * axes[i].output_pitch
    return offsets, inside


@triton.jit
def own_offsets(
    pixels: tl.tuple, axes: "tuple[DirectAxis, ...]", OF_INPUT: tl.constexpr
) -> tl.tuple:
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        inside &= pixels[i] < (axes[i].input_size if OF_INPUT else axes[i].output_size)
        offsets += pixels[i] * (axes[i].input_pitch if OF_INPUT else axes[i].output_pitch)
    return offsets, inside


@triton.jit
def tile_at(
    tile: tl.tensor,
    row_blocks: Divisor,
    boxes: "tuple[BoxAxis, ...]",
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """A column of a tile's channels, and its pixels."""
    box, row_block = divide(tile, row_blocks)
    pixels = lane_cells(box_origin(box, boxes), tl.arange(0, PIXELS), boxes)
    return (row_block * ROWS + tl.arange(0, ROWS))[:, None], pixels


@triton.jit
def term_products(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    tap: tl.tensor,
    depth: tl.tensor,
    DTYPE: tl.constexpr,
    PLANAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """What one tap of one summed channel adds to a tile."""
    is_row = rows < channels.rows
    group, row = divide(rows, channels.group_rows)
    taps, tap_offset, repeat = split_tap(tap, axes)
    filters += group * channels.weight_group_pitch + row * channels.weight_row_pitch
    weight = tl.load(filters + (tap_offset + depth * channels.weight_depth_pitch), is_row)
    if TRANSPOSED:
        offsets, inside = _output_offsets(pixels, taps, repeat, axes)
    else:
        offsets, inside = input_offsets(pixels, taps, axes)
    channel = group * channels.depth + depth
    offsets = tile_offsets(channel * channels.depth_pitch, offsets, PLANAR)
    value = tl.load(activations + offsets, is_row & inside, 0.0).to(DTYPE)
    if operands.has_history:
        places, is_past = input_offsets(pixels, taps, operands.history_axes)
        past = tl.load(history + (places + channel * operands.history_pitch), is_row & is_past, 0.0)
        value = tl.where(is_past, past.to(DTYPE), value)
    products = weight.to(DTYPE) * value
    return tl.where(inside, products, 0) if TRANSPOSED else products


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    finish: Finish,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    total: tl.tensor,
    wanted: tl.tensor,
    PLANAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Apply the epilogue, and store the `wanted` results that exist."""
    offsets, inside = own_offsets(pixels, axes, TRANSPOSED)
    is_row = rows < channels.rows
    wanted &= is_row & inside
    added = None
    if residual is not None:
        places = 0
        for i in tl.static_range(len(axes)):
            places += pixels[i] * operands.residual_pitches[i + 1]
        places = tile_offsets(rows * operands.residual_pitches[0], places, PLANAR)
        added = tl.load(residual + places, wanted)
    total = finished(total, bias, scale, added, finish, rows, is_row, result.dtype.element_ty)
    tl.store(result + tile_offsets(rows * channels.row_pitch, offsets, PLANAR), total, wanted)


@triton.jit
def conv_direct(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    finish: Finish,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    row_blocks: Divisor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    PLANAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Compute ROWS channels of one box of the output, or if TRANSPOSED of the input's gradient."""
    rows, pixels = tile_at(tl.program_id(0), row_blocks, boxes, ROWS, PIXELS)
    total = tl.zeros((ROWS, PIXELS), product_sum_type(filters.dtype.element_ty))
    for tap in range(taps.value):
        for depth in range(channels.depth):  # the compiler lifts the tap's offsets out of it
            total += term_products(
                activations, filters, history, operands, channels, axes, rows, pixels,
                tap, depth, total.dtype, PLANAR, TRANSPOSED,
            )  # fmt: skip
    store_tile(
        result, bias, scale, residual, finish, operands, channels, axes, rows, pixels,
        total, rows >= 0, PLANAR, TRANSPOSED,
    )  # fmt: skip


@triton.jit
def weight_grad_direct(
    inputs: tl.tensor,
    gradients: tl.tensor,
    result: tl.tensor,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    row_blocks: Divisor,
    box_count: tl.tensor,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    """Sum the weights of ROWS output channels, one input channel and one tap over all pixels."""
    term, row_block = divide(tl.program_id(0), row_blocks)
    taps, tap_offset, depth = split_tap(term, axes)
    rows = (row_block * ROWS + tl.arange(0, ROWS))[:, None]
    is_row = rows < channels.rows
    group, row = divide(rows, channels.group_rows)
    input_rows = (group * channels.depth + depth) * channels.depth_pitch
    gradient_rows = rows * channels.row_pitch

    total = tl.zeros((ROWS, PIXELS), sum_type(result.dtype.element_ty))
    for box in range(box_count):
        pixels = lane_cells(box_origin(box, boxes), tl.arange(0, PIXELS), boxes)
        offsets, inside = input_offsets(pixels, taps, axes)
        value = tl.load(inputs + tile_offsets(input_rows, offsets, PLANAR), is_row & inside, 0.0)
        offsets, inside = own_offsets(pixels, axes, False)
        gradient = tl.load(
            gradients + tile_offsets(gradient_rows, offsets, PLANAR), is_row & inside, 0.0
        )
        total += value.to(total.dtype) * gradient.to(total.dtype)
    result += group * channels.weight_group_pitch + row * channels.weight_row_pitch
    result += tap_offset + depth * channels.weight_depth_pitch
    tl.store(result, tl.sum(total, 1, keep_dims=True), is_row)
