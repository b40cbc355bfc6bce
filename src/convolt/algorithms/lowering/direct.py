"""Launching the direct kernels."""

import math
from dataclasses import replace
from typing import Any

from convolt.algorithms.layer import KERNEL, LONGEST_AXIS, TIME, Layer
from convolt.kernels.gpu.borders import Repeats, mode_argument
from convolt.kernels.gpu.boxes import cover
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.direct import Channels, DirectAxis, conv_direct, weight_grad_direct
from convolt.kernels.gpu.epilogue import epilogue_arguments
from convolt.kernels.gpu.targets import is_planar
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

# (rows, pixels), by whether memory is contiguous along the pixels. The weight gradient has one
# program for each tile of weights, so it takes few rows and many pixels.
_TILES = {True: (4, 256), False: (32, 32)}
_WEIGHT_GRAD_TILES = {True: (1, 2048), False: (8, 256)}


def lower(program: Program, layer: Layer) -> None:
    transposed = layer.computes is Pass.INPUT_GRAD
    own, other = (layer.input, layer.output) if transposed else (layer.output, layer.input)
    weight = layer.weight.move(1, 2) if transposed else layer.weight
    group_rows, depth = weight.shape[1:KERNEL]
    channels = Channels(
        layer.groups * group_rows,
        Divisor.of(group_rows),
        depth,
        _pitches(own)[0],
        _pitches(other)[0],
        *pitches(weight, None)[:KERNEL],
    )
    wide = any(s.before + s.size + s.after >= LONGEST_AXIS for s in layer.slides)
    axes = _axes(layer, wide=wide)

    planar = is_planar(own)
    rows, pixels = (_WEIGHT_GRAD_TILES if layer.computes is Pass.WEIGHT_GRAD else _TILES)[planar]
    boxes = cover(own.shape[BATCH:], pixels, run=32 if planar else 1)
    row_blocks = ceil_div(channels.rows, rows)
    shared: dict[str, Any] = {
        "channels": channels,
        "axes": axes,
        "boxes": boxes.axes(wide=wide),
        "row_blocks": Divisor.of(row_blocks),
        "ROWS": rows,
        "PIXELS": pixels,
        "PLANAR": planar,
    }
    if layer.computes is Pass.WEIGHT_GRAD:
        program.launch(
            weight_grad_direct,
            row_blocks * layer.taps * depth,
            Resources(warps=8),
            inputs=layer.input,
            gradients=layer.output,
            result=weight,
            box_count=boxes.total,
            **shared,
        )
    else:
        repeats = math.prod(a.repeats.copies for a in axes if isinstance(a.repeats.copies, int))
        program.launch(
            conv_direct,
            row_blocks * boxes.total,
            Resources(),
            activations=other,
            filters=weight,
            history=layer.history,
            result=own,
            history_pitch=layer.history and _pitches(layer.history)[0],
            history_axes=layer.history and _axes(_on_history(layer, layer.history), wide=wide),
            residual_pitches=layer.epilogue.residual and _pitches(layer.epilogue.residual),
            terms=layer.taps * (repeats if transposed else 1),
            TRANSPOSED=transposed,
            **epilogue_arguments(**vars(layer.epilogue)),
            **shared,
        )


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
