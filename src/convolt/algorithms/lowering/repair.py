"""Keeping NaN and Inf to their footprint, for lowerings that multiply by zeros of their own.

Such a lowering arms the program's alarm, which its kernels raise on a non-finite accumulator.
`algorithms.layer.record` then ends the program with one launch that repairs the layer's result.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from convolt.algorithms.layer import Layer
from convolt.algorithms.lowering.direct import TileShapes, conv_arguments, weight_grad_arguments
from convolt.kernels.gpu.alarms import ALARM_LENGTH
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.repair import WeightTiles, repair_conv, repair_weight_grad
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Alarm, Program

_RESOURCES = Resources(warps=8, resident=2)
_LONG_TILE, _TALL_TILE = (8, 256), (32, 64)  # (rows, pixels)
# (side, pixels) of a weight gradient's tile. Nothing splits a tile's pixels, so a small weight
# takes small tiles and long steps.
_SMALL_WEIGHT_TILE, _LARGE_WEIGHT_TILE = (16, 128), (64, 32)
_GOLDEN_SECTION = 0.618  # steps of this share of a ring fall far from all earlier ones


def arm(program: Program, layer: Layer, *, doubts_finite: bool = False) -> None:
    """Call it outside `temporary_scratch`, and before the launch that inserts the zeros."""
    if program.alarm is None and layer.weight.dtype.is_floating_point:
        program.alarm = Alarm(program.scratch((ALARM_LENGTH,), torch.int64), doubts_finite)


def swapped(program: Program, layer: Layer) -> Layer:
    """The layer for a weight gradient that slides the output's gradient over the input.

    That pads the gradient with zeros, and drops its products with the input's padding.
    """
    if not all(slide.is_identity for slide in layer.slides):
        arm(program, layer, doubts_finite=True)
    return layer.swapped()


def arm_for_overhang(program: Program, layer: Layer, lengths: Iterable[int]) -> None:
    """For a weight gradient that sums blocks of these `lengths` of the output, zeros included."""
    slides = zip(layer.slides, lengths, strict=True)
    if any(slide.output_size % length and slide.has_input_past_end for slide, length in slides):
        arm(program, layer)


def weight_grad_alarm(program: Program, layer: Layer) -> dict[str, Any]:
    """The kernel's two arguments. Sizes decide whether it is armed, so that is not compiled in."""
    words = program.alarm.words if program.alarm else layer.output  # which is then not touched
    pointer = replace(words, dtype=torch.int64, aligned=False)
    return {"alarm": pointer, "is_armed": int(program.alarm is not None)}


def repair(program: Program, layer: Layer, alarm: Alarm) -> None:
    most = _RESOURCES.resident * program.device.processors
    if layer.computes is Pass.WEIGHT_GRAD:
        kernel, (arguments, tiles) = repair_weight_grad, _weight_grad_arguments(layer, most)
        arguments["doubts_finite"] = int(alarm.doubts_finite)
    else:
        kernel, (arguments, tiles) = repair_conv, conv_arguments(layer, _tile_shapes(layer))
        arguments |= {"tiles": tiles, "GROUPED": layer.groups > 1}
    program.launch(kernel, min(tiles, most), _RESOURCES, early=True, alarm=alarm.words, **arguments)


def _tile_shapes(layer: Layer) -> TileShapes:
    rows = layer.out_channels if layer.computes is Pass.FORWARD else layer.in_channels
    is_thin = layer.groups * rows <= _LONG_TILE[0]
    return {True: _LONG_TILE, False: _LONG_TILE if is_thin else _TALL_TILE}


def _weight_grad_arguments(layer: Layer, programs: int) -> tuple[dict[str, Any], int]:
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
