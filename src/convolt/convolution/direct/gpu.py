"""Convolution by its definition: any geometry, any strides, and no workspace."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.convolution.gemm.stores import is_channels_first
from convolt.convolution.layer import KERNEL, TIME, LayerViews
from convolt.convolution.problem import Pass
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH, CHANNEL, LONGEST_AXIS, View
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import (
    Divisor,
    Repeats,
    accumulator_type,
    divide,
    dot_accumulator_type,
    mode_argument,
    repeat_of,
    repeated_pixel,
    tile_offsets,
)
from convolt.device.gpu.walks import BoxAxis, Boxes, box_origin, cover, lane_pixels
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

# (rows, pixels) of a tile, by whether memory is contiguous along the pixels
TileShapes = dict[bool, tuple[int, int]]

_TILES = {True: (4, 256), False: (32, 32)}
# The weight gradient has one program for each tile of weights, so few rows and many pixels.
_WEIGHT_GRAD_TILES = {True: (1, 2048), False: (8, 256)}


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
        cell = repeated_pixel(cell, axes[i].input_size, axes[i].mode)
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
    pixels = lane_pixels(box_origin(box, boxes), tl.arange(0, PIXELS), boxes)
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
    CHANNELS_FIRST: tl.constexpr,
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
    offsets = tile_offsets(channel * channels.depth_pitch, offsets, CHANNELS_FIRST)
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
    epilogue: KernelEpilogue,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    total: tl.tensor,
    wanted: tl.tensor,
    CHANNELS_FIRST: tl.constexpr,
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
        places = tile_offsets(rows * operands.residual_pitches[0], places, CHANNELS_FIRST)
        added = tl.load(residual + places, wanted)
    total = apply_epilogue(
        total, bias, scale, added, epilogue, rows, is_row, result.dtype.element_ty
    )
    tl.store(
        result + tile_offsets(rows * channels.row_pitch, offsets, CHANNELS_FIRST), total, wanted
    )


@triton.jit
def conv_direct(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    epilogue: KernelEpilogue,
    operands: Operands,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    row_blocks: Divisor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Compute ROWS channels of one box of the output, or if TRANSPOSED of the input's gradient."""
    rows, pixels = tile_at(tl.program_id(0), row_blocks, boxes, ROWS, PIXELS)
    total = tl.zeros((ROWS, PIXELS), dot_accumulator_type(filters.dtype.element_ty))
    for tap in range(taps.value):
        for depth in range(channels.depth):  # the compiler lifts the tap's offsets out of it
            total += term_products(
                activations, filters, history, operands, channels, axes, rows, pixels,
                tap, depth, total.dtype, CHANNELS_FIRST, TRANSPOSED,
            )  # fmt: skip
    store_tile(
        result, bias, scale, residual, epilogue, operands, channels, axes, rows, pixels,
        total, rows >= 0, CHANNELS_FIRST, TRANSPOSED,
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
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """Sum the weights of ROWS output channels, one input channel and one tap over all pixels."""
    term, row_block = divide(tl.program_id(0), row_blocks)
    taps, tap_offset, depth = split_tap(term, axes)
    rows = (row_block * ROWS + tl.arange(0, ROWS))[:, None]
    is_row = rows < channels.rows
    group, row = divide(rows, channels.group_rows)
    input_rows = (group * channels.depth + depth) * channels.depth_pitch
    gradient_rows = rows * channels.row_pitch

    total = tl.zeros((ROWS, PIXELS), accumulator_type(result.dtype.element_ty))
    for box in range(box_count):
        pixels = lane_pixels(box_origin(box, boxes), tl.arange(0, PIXELS), boxes)
        offsets, inside = input_offsets(pixels, taps, axes)
        value = tl.load(
            inputs + tile_offsets(input_rows, offsets, CHANNELS_FIRST), is_row & inside, 0.0
        )
        offsets, inside = own_offsets(pixels, axes, False)
        gradient = tl.load(
            gradients + tile_offsets(gradient_rows, offsets, CHANNELS_FIRST), is_row & inside, 0.0
        )
        total += value.to(total.dtype) * gradient.to(total.dtype)
    result += group * channels.weight_group_pitch + row * channels.weight_row_pitch
    result += tap_offset + depth * channels.weight_depth_pitch
    tl.store(result, tl.sum(total, 1, keep_dims=True), is_row)


def lower(recorder: Recorder, layer: LayerViews) -> None:
    if layer.computes is not Pass.WEIGHT_GRAD:
        arguments, tiles = conv_arguments(layer, _TILES)
        recorder.launch(conv_direct, tiles, Resources(), **arguments)
        return
    arguments, _ = weight_grad_arguments(layer, _WEIGHT_GRAD_TILES)
    programs = arguments["row_blocks"].value * layer.taps * layer.in_channels
    recorder.launch(weight_grad_direct, programs, Resources(warps=8), **arguments)


def conv_arguments(layer: LayerViews, shapes: TileShapes) -> tuple[dict[str, Any], int]:
    """Those of `conv_direct`, and its number of tiles."""
    own, other, weight = _sides(layer)
    transposed, history = layer.computes is Pass.INPUT_GRAD, layer.history
    arguments, boxes = _tile_arguments(layer, shapes)
    copies = [axis.repeats.copies for axis in arguments["axes"]] if transposed else []
    operands = Operands(
        Const(history is not None),
        _pitches(history)[0] if history else Const(0),
        _axes(_on_history(layer, history), wide=_is_wide(layer)) if history else (),
        _pitches(layer.epilogue.residual) if layer.epilogue.residual else (),
    )
    arguments |= epilogue_arguments(layer.epilogue) | {
        "activations": other,
        "filters": weight,
        "history": history,
        "result": own,
        "operands": operands,
        "taps": Divisor.of(layer.taps * math.prod(n for n in copies if isinstance(n, int))),
        "TRANSPOSED": transposed,
    }
    return arguments, arguments["row_blocks"].value * boxes.total


def weight_grad_arguments(layer: LayerViews, shapes: TileShapes) -> tuple[dict[str, Any], int]:
    """Those of `weight_grad_direct`, and its number of boxes."""
    arguments, boxes = _tile_arguments(layer, shapes)
    tensors = {"inputs": layer.input, "gradients": layer.output, "result": layer.weight}
    return arguments | tensors | {"box_count": boxes.total}, boxes.total


def _tile_arguments(layer: LayerViews, shapes: TileShapes) -> tuple[dict[str, Any], Boxes]:
    own, other, weight = _sides(layer)
    group_rows, depth = weight.shape[1:KERNEL]
    channels = Channels(
        layer.groups * group_rows,
        Divisor.of(group_rows),
        depth,
        _pitches(own)[0],
        _pitches(other)[0],
        *pitches(weight, None)[:KERNEL],
    )
    channels_first, wide = is_channels_first(own), _is_wide(layer)
    rows, pixels = shapes[channels_first]
    boxes = cover(own.shape[BATCH:], pixels, run=32 if channels_first else 1)
    return {
        "channels": channels,
        "axes": _axes(layer, wide=wide),
        "boxes": boxes.axes(wide=wide),
        "row_blocks": Divisor.of(ceil_div(channels.rows, rows)),
        "ROWS": rows,
        "PIXELS": pixels,
        "CHANNELS_FIRST": channels_first,
    }, boxes


def _sides(layer: LayerViews) -> tuple[View, View, View]:
    """The activation whose channels are the rows, the other one, and the weight with those rows."""
    if layer.computes is Pass.INPUT_GRAD:
        return layer.input, layer.output, layer.weight.move(1, 2)
    return layer.output, layer.input, layer.weight


def _is_wide(layer: LayerViews) -> bool:
    return any(slide.before + slide.size + slide.after >= LONGEST_AXIS for slide in layer.slides)


def _on_history(layer: LayerViews, history: View) -> LayerViews:
    """The same windows, over the frames that precede the input."""
    frames, slide = history.shape[TIME], layer.slides[TIME - BATCH]
    earlier = replace(slide, size=frames, before=slide.before - frames)
    return replace(layer, input=history).with_slides(TIME - BATCH, 1, earlier)


def _pitches(activation: View) -> tuple[Scalar, ...]:
    """Of (channel over all groups, batch, *size)."""
    return pitches(activation.flatten(0, CHANNEL + 1), None if is_channels_first(activation) else 0)


def _axes(layer: LayerViews, *, wide: bool) -> tuple[DirectAxis, ...]:
    all_pitches = zip(
        _pitches(layer.input)[1:],
        _pitches(layer.output)[1:],
        pitches(layer.weight, None)[KERNEL:],
        strict=True,
    )
    axes = []
    for axis, (slide, pitch) in enumerate(zip(layer.slides, all_pitches, strict=True), BATCH):
        mode = slide.mode if axis in layer.borders else "zeros"
        axes.append(
            DirectAxis(
                Divisor.of(slide.taps),
                Const(1) if slide.stride == 1 else slide.stride,
                Int(slide.dilation, wide=wide),
                slide.before,
                mode_argument(mode),
                Repeats.of(mode, slide.size, slide.before, slide.after),
                Int(slide.size, wide=wide),
                slide.output_size,
                *pitch,
            )
        )
    return tuple(axes)
