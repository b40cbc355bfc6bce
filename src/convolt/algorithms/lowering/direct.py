"""Launching the direct kernels."""

import math
from dataclasses import replace
from typing import Any

from convolt.algorithms.layer import KERNEL, LONGEST_AXIS, TIME, Layer
from convolt.kernels.gpu.borders import Repeats, mode_argument
from convolt.kernels.gpu.boxes import Boxes, cover
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.direct import (
    Channels,
    DirectAxis,
    Operands,
    conv_direct,
    weight_grad_direct,
)
from convolt.kernels.gpu.epilogue import epilogue_arguments
from convolt.kernels.gpu.targets import is_planar
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

# (rows, pixels) of a tile, by whether memory is contiguous along the pixels
TileShapes = dict[bool, tuple[int, int]]

_TILES = {True: (4, 256), False: (32, 32)}
# The weight gradient has one program for each tile of weights, so few rows and many pixels.
_WEIGHT_GRAD_TILES = {True: (1, 2048), False: (8, 256)}


def lower(program: Program, layer: Layer) -> None:
    if layer.computes is not Pass.WEIGHT_GRAD:
        arguments, tiles = conv_arguments(layer, _TILES)
        program.launch(conv_direct, tiles, Resources(), **arguments)
        return
    arguments, _ = weight_grad_arguments(layer, _WEIGHT_GRAD_TILES)
    programs = arguments["row_blocks"].value * layer.taps * layer.in_channels
    program.launch(weight_grad_direct, programs, Resources(warps=8), **arguments)


def conv_arguments(layer: Layer, shapes: TileShapes) -> tuple[dict[str, Any], int]:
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
    arguments |= epilogue_arguments(**vars(layer.epilogue)) | {
        "activations": other,
        "filters": weight,
        "history": history,
        "result": own,
        "operands": operands,
        "taps": Divisor.of(layer.taps * math.prod(n for n in copies if isinstance(n, int))),
        "TRANSPOSED": transposed,
    }
    return arguments, arguments["row_blocks"].value * boxes.total


def weight_grad_arguments(layer: Layer, shapes: TileShapes) -> tuple[dict[str, Any], int]:
    """Those of `weight_grad_direct`, and its number of boxes."""
    arguments, boxes = _tile_arguments(layer, shapes)
    tensors = {"inputs": layer.input, "gradients": layer.output, "result": layer.weight}
    return arguments | tensors | {"box_count": boxes.total}, boxes.total


def _tile_arguments(layer: Layer, shapes: TileShapes) -> tuple[dict[str, Any], Boxes]:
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
    planar, wide = is_planar(own), _is_wide(layer)
    rows, pixels = shapes[planar]
    boxes = cover(own.shape[BATCH:], pixels, run=32 if planar else 1)
    return {
        "channels": channels,
        "axes": _axes(layer, wide=wide),
        "boxes": boxes.axes(wide=wide),
        "row_blocks": Divisor.of(ceil_div(channels.rows, rows)),
        "ROWS": rows,
        "PIXELS": pixels,
        "PLANAR": planar,
    }, boxes


def _sides(layer: Layer) -> tuple[View, View, View]:
    """The activation whose channels are the rows, the other one, and the weight with those rows."""
    if layer.computes is Pass.INPUT_GRAD:
        return layer.input, layer.output, layer.weight.move(1, 2)
    return layer.output, layer.input, layer.weight


def _is_wide(layer: Layer) -> bool:
    return any(slide.before + slide.size + slide.after >= LONGEST_AXIS for slide in layer.slides)


def _on_history(layer: Layer, history: View) -> Layer:
    """The same windows, over the frames that precede the input."""
    frames, slide = history.shape[TIME], layer.slides[TIME - BATCH]
    earlier = replace(slide, size=frames, before=slide.before - frames)
    return replace(layer, input=history).with_slides(TIME - BATCH, 1, earlier)


def _pitches(activation: View) -> tuple[Scalar, ...]:
    """Of (channel over all groups, batch, *size)."""
    return pitches(activation.flatten(0, CHANNEL + 1), None if is_planar(activation) else 0)


def _axes(layer: Layer, *, wide: bool) -> tuple[DirectAxis, ...]:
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
