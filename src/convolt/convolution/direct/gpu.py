"""Convolution by its definition: any geometry, any strides, and no workspace.

A tile's rows are channels, and its columns the pixels of one box of `device.gpu.walks`.
`convolution.repair` builds its kernels from the same parts.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.convolution.layer import KERNEL, TIME, LayerViews, is_channels_first, ungrouped
from convolt.convolution.problem import Pass
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH, LONGEST_AXIS, View
from convolt.device.gpu import indexing
from convolt.device.gpu.epilogue import (
    KernelEpilogue,
    accumulator_type,
    apply_epilogue,
    epilogue_arguments,
)
from convolt.device.gpu.indexing import Divisor, Repeats, divide, tile_offsets
from convolt.device.gpu.walks import BoxAxis, box_origin, box_pixels, cover
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

# (channels, pixels) of a tile, by whether memory is channels-first
_TILES = {True: (4, 256), False: (32, 32)}
# The weight gradient has one CTA for each tile of weights, so few channels and many pixels.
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
    """Rows are the channels of all groups on one side; `k` counts a group's on the other."""

    rows: int
    group_rows: Divisor
    summed: int  # values of k
    row_pitch: Scalar
    k_pitch: Scalar
    weight_group_pitch: Scalar
    weight_row_pitch: Scalar
    weight_k_pitch: Scalar


class OptionalInputs(NamedTuple):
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
    """The input pixels that one tap of some output pixels reads."""
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        pixel = pixels[i] * axes[i].stride - axes[i].before + taps[i] * axes[i].dilation
        pixel = indexing.repeated_pixel(pixel, axes[i].input_size, axes[i].mode)
        inside &= (pixels[i] < axes[i].output_size) & (pixel >= 0) & (pixel < axes[i].input_size)
        offsets += pixel * axes[i].input_pitch
    return offsets, inside


@triton.jit
def _output_offsets(
    pixels: tl.tuple, taps: tl.tuple, repeat: tl.tensor, axes: "tuple[DirectAxis, ...]"
) -> tl.tuple:
    """The output pixels that read, through one tap, one repeat of some input pixels."""
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        copy = axes[i].repeats.first + repeat % axes[i].repeats.copies
        repeat //= axes[i].repeats.copies
        pixel, held = indexing.repeat_of(pixels[i], axes[i].input_size, copy, axes[i].mode)
        reach = pixel + axes[i].before - taps[i] * axes[i].dilation
        pixel = reach // axes[i].stride
        inside &= held & (reach >= 0) & (pixel * axes[i].stride == reach)
        inside &= pixel < axes[i].output_size
        offsets += pixel * axes[i].output_pitch
    return offsets, inside


@triton.jit
def own_offsets(
    pixels: tl.tuple, axes: "tuple[DirectAxis, ...]", OF_INPUT: tl.constexpr
) -> tl.tuple:
    """The offsets of some pixels of the output or the input, and whether they exist."""
    offsets = 0
    inside = pixels[0] >= 0
    for i in tl.static_range(len(axes)):
        inside &= pixels[i] < (axes[i].input_size if OF_INPUT else axes[i].output_size)
        offsets += pixels[i] * (axes[i].input_pitch if OF_INPUT else axes[i].output_pitch)
    return offsets, inside


@triton.jit
def tile_at(
    tile: tl.tensor,
    m_tiles: Divisor,
    boxes: "tuple[BoxAxis, ...]",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """A column of a tile's channels, and its pixels."""
    box, m_tile = divide(tile, m_tiles)
    pixels = box_pixels(box_origin(box, boxes), tl.arange(0, BLOCK_N), boxes)
    return (m_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None], pixels


@triton.jit
def tap_products(
    activations: tl.tensor,
    filters: tl.tensor,
    history: tl.tensor,
    optional: OptionalInputs,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    tap: tl.tensor,
    k: tl.tensor,
    DTYPE: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_K: tl.constexpr = 1,  # more only for a dense forward pass, which then uses tensor cores
) -> tl.tensor:
    """What one tap of the summed channels from `k` on adds to a tile."""
    is_row = rows < channels.rows
    group, row = divide(rows, channels.group_rows)
    taps, tap_offset, repeat = split_tap(tap, axes)
    row_offsets = group * channels.weight_group_pitch + row * channels.weight_row_pitch
    channel, is_weight, is_channel = group * channels.summed + k, is_row, is_row
    if BLOCK_K > 1:
        channel = k + tl.arange(0, BLOCK_K)[:, None]
        k += tl.arange(0, BLOCK_K)[None, :]
        is_weight, is_channel = is_row & (k < channels.summed), channel < channels.summed
    weight_offsets = tile_offsets(row_offsets, k * channels.weight_k_pitch, BLOCK_K > 1)
    weight = tl.load(filters + tap_offset + weight_offsets, is_weight, 0.0)
    if TRANSPOSED:
        offsets, inside = _output_offsets(pixels, taps, repeat, axes)
    else:
        offsets, inside = input_offsets(pixels, taps, axes)
    offsets = tile_offsets(channel * channels.k_pitch, offsets, CHANNELS_FIRST)
    value = tl.load(activations + offsets, is_channel & inside, 0.0)
    if optional.has_history:
        places, is_past = input_offsets(pixels, taps, optional.history_axes)
        places += channel * optional.history_pitch
        value = tl.where(is_past, tl.load(history + places, is_channel & is_past, 0.0), value)
    if BLOCK_K > 1:
        return tl.dot(weight, value)
    else:
        products = weight.to(DTYPE) * value.to(DTYPE)
        return tl.where(inside, products, 0) if TRANSPOSED else products


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,
    optional: OptionalInputs,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    rows: tl.tensor,
    pixels: tl.tuple,
    acc: tl.tensor,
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
            places += pixels[i] * optional.residual_pitches[i + 1]
        places = tile_offsets(rows * optional.residual_pitches[0], places, CHANNELS_FIRST)
        added = tl.load(residual + places, wanted)
    acc = apply_epilogue(acc, bias, scale, added, epilogue, rows, is_row, result.dtype.element_ty)
    tl.store(result + tile_offsets(rows * channels.row_pitch, offsets, CHANNELS_FIRST), acc, wanted)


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
    optional: OptionalInputs,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    m_tiles: Divisor,
    taps: Divisor,  # for an input gradient, times the padding's repeats
    BLOCK_M: tl.constexpr,  # channels of the result
    BLOCK_N: tl.constexpr,  # its pixels
    CHANNELS_FIRST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Compute a [BLOCK_M, BLOCK_N] tile of the output, or if TRANSPOSED of the input's gradient.

    Layout: any strides. It reloads both factors of every MAC, so it is general and not fast.
    """
    rows, pixels = tile_at(tl.program_id(0), m_tiles, boxes, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), accumulator_type(filters.dtype.element_ty))
    for tap in range(taps.value):
        for k in range(channels.summed):  # the compiler lifts the tap's offsets out of it
            acc += tap_products(
                activations, filters, history, optional, channels, axes, rows, pixels,
                tap, k, acc.dtype, CHANNELS_FIRST, TRANSPOSED,
            )  # fmt: skip
    store_tile(
        result, bias, scale, residual, epilogue, optional, channels, axes, rows, pixels,
        acc, rows >= 0, CHANNELS_FIRST, TRANSPOSED,
    )  # fmt: skip


@triton.jit
def weight_grad_direct(
    inputs: tl.tensor,
    gradients: tl.tensor,
    result: tl.tensor,
    channels: Channels,
    axes: "tuple[DirectAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    m_tiles: Divisor,
    box_count: tl.tensor,
    BLOCK_M: tl.constexpr,  # output channels
    BLOCK_K: tl.constexpr,  # pixels of a step
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """Compute the gradients of BLOCK_M weights that share an input channel and a tap."""
    term, m_tile = divide(tl.program_id(0), m_tiles)
    taps, tap_offset, k = split_tap(term, axes)
    rows = (m_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    is_row = rows < channels.rows
    group, row = divide(rows, channels.group_rows)
    input_rows = (group * channels.summed + k) * channels.k_pitch
    gradient_rows = rows * channels.row_pitch

    acc = tl.zeros((BLOCK_M, BLOCK_K), accumulator_type(result.dtype.element_ty))
    for box in range(box_count):
        pixels = box_pixels(box_origin(box, boxes), tl.arange(0, BLOCK_K), boxes)
        offsets, inside = input_offsets(pixels, taps, axes)
        offsets = tile_offsets(input_rows, offsets, CHANNELS_FIRST)
        value = tl.load(inputs + offsets, is_row & inside, 0.0)
        offsets, inside = own_offsets(pixels, axes, False)
        offsets = tile_offsets(gradient_rows, offsets, CHANNELS_FIRST)
        gradient = tl.load(gradients + offsets, is_row & inside, 0.0)
        acc += value.to(acc.dtype) * gradient.to(acc.dtype)
    result += group * channels.weight_group_pitch + row * channels.weight_row_pitch
    result += tap_offset + k * channels.weight_k_pitch
    tl.store(result, tl.sum(acc, 1, keep_dims=True), is_row)


def lower(recorder: Recorder, layer: LayerViews) -> None:
    channels_first = is_channels_first(layer.target)
    if layer.computes is Pass.WEIGHT_GRAD:
        arguments = arguments_of(layer, *_WEIGHT_GRAD_TILES[channels_first])
        ctas = arguments["m_tiles"].value * layer.taps * layer.in_channels
        recorder.launch(weight_grad_direct, ctas, Resources(warps=8), **arguments)
    else:
        arguments = arguments_of(layer, *_TILES[channels_first])
        recorder.launch(conv_direct, arguments["tiles"], Resources(), **arguments)


def arguments_of(layer: LayerViews, block_m: int, pixels: int) -> dict[str, Any]:
    """Those of the pass's kernel, for tiles of `block_m` of the target's channels by `pixels`."""
    source, target, history = layer.source, layer.target, layer.history
    transposed, channels_first = layer.computes is Pass.INPUT_GRAD, is_channels_first(target)
    weight = layer.weight.move(1, 2) if transposed else layer.weight
    groups, rows, summed = weight.shape[:KERNEL]
    steps = _pitches(target)[0], _pitches(source)[0], *pitches(weight, None)[:KERNEL]
    wide = any(slide.before + slide.size + slide.after >= LONGEST_AXIS for slide in layer.slides)
    boxes = cover(target.shape[BATCH:], pixels, run=32 if channels_first else 1)
    axes, m_tiles = _axes(layer, wide), ceil_div(groups * rows, block_m)
    shared = {
        "channels": Channels(groups * rows, Divisor.of(rows), summed, *steps),
        "axes": axes,
        "boxes": boxes.axes(wide=wide),
        "m_tiles": Divisor.of(m_tiles),
        "BLOCK_M": block_m,
        "CHANNELS_FIRST": channels_first,
    }
    if layer.computes is Pass.WEIGHT_GRAD:
        tensors = {"inputs": source, "gradients": target, "result": weight}
        return {**shared, **tensors, "box_count": boxes.total, "BLOCK_K": pixels}
    copies = indexing.count_copies(axis.repeats for axis in axes) if transposed else 1
    return {
        **shared,
        **epilogue_arguments(layer.epilogue),
        "activations": source,
        "filters": weight,
        "history": history,
        "result": target,
        "optional": OptionalInputs(
            Const(history is not None),
            _pitches(history)[0] if history else Const(0),
            _axes(_on_history(layer, history), wide) if history else (),
            _pitches(layer.epilogue.residual) if layer.epilogue.residual else (),
        ),
        "tiles": m_tiles * boxes.total,
        "taps": Divisor.of(layer.taps * copies),
        "BLOCK_N": pixels,
        "TRANSPOSED": transposed,
    }


def _on_history(layer: LayerViews, history: View) -> LayerViews:
    """The same windows, over the frames that precede the input."""
    frames, slide = history.shape[TIME], layer.slides[TIME - BATCH]
    earlier = replace(slide, size=frames, before=slide.before - frames)
    return replace(layer, input=history).with_slides(TIME - BATCH, 1, earlier)


def _pitches(activation: View) -> tuple[Scalar, ...]:
    """Of (channel over all groups, batch, *size)."""
    return pitches(ungrouped(activation), None if is_channels_first(activation) else 0)


def _axes(layer: LayerViews, wide: bool) -> tuple[DirectAxis, ...]:
    activations = _pitches(layer.input)[1:], _pitches(layer.output)[1:]
    all_pitches = zip(*activations, pitches(layer.weight, None)[KERNEL:], strict=True)
    axes = []
    for axis, (slide, pitch) in enumerate(zip(layer.slides, all_pitches, strict=True), BATCH):
        mode = slide.mode if axis in layer.borders else "zeros"
        axes.append(
            DirectAxis(
                Divisor.of(slide.taps),
                Const(1) if slide.stride == 1 else slide.stride,
                Int(slide.dilation, wide=wide),
                slide.before,
                indexing.mode_argument(mode),
                Repeats.of(mode, slide.size, slide.before, slide.after),
                Int(slide.size, wide=wide),
                slide.output_size,
                *pitch,
            )
        )
    return tuple(axes)
