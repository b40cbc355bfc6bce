"""Launching the implicit GEMM of a weight gradient."""

import math
from dataclasses import replace

import torch

from convolt.algorithms.layer import KERNEL, LONGEST_AXIS, Layer
from convolt.algorithms.lowering.copies import copy, sum_axes
from convolt.algorithms.lowering.correlation import Correlation
from convolt.algorithms.lowering.panels import Panels, timed_panels
from convolt.algorithms.lowering.repair import arm_for_overhang, swapped, weight_grad_alarm
from convolt.kernels.gpu.digits import Divisor, digits
from convolt.kernels.gpu.gemm_weight_grad import Partials, Shares, weight_grad_gemm
from convolt.kernels.gpu.sources import source_arguments
from convolt.kernels.gpu.walks import Walk
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const, Int, pitches
from convolt.runtime.program import Program
from convolt.runtime.view import View

_BLOCK_ALIGNMENT = 16
_NARROW_ROWS = 64  # tiles of which wait for shared memory
_MOST_TILES_WITH_BIAS = 8
_LARGEST_TILE_WITH_BIAS = 128 * 128  # beside which registers hold further sums


def with_wide_side_as_rows(program: Program, layer: Layer) -> Layer:
    """At stride 1 the gradient may as well slide over the input, which swaps a tile's sides."""
    gains = _NARROW_ROWS == layer.out_channels <= layer.in_channels // 2 and layer.taps > 1
    return swapped(program, layer) if gains and layer.can_swap and not layer.borders else layer


def candidates(program: Program, layer: Layer) -> dict[Panels, float]:
    return dict(timed_panels(Correlation.of(program, layer), program.device))


def lower(program: Program, layer: Layer, panels: Panels) -> bool:
    """Returns whether it fills the bias's gradient too."""
    correlation = Correlation.of(program, layer)
    if not _has_room_for_bias(correlation, panels):
        correlation = replace(correlation, layer=replace(correlation.layer, bias_grad=None))
    weight = correlation.layer.weight.move(2, -1)  # (group, out, *taps, in), as the kernel writes
    if panels.splits > 1:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        partials = program.scratch((panels.splits, *weight.shape), dtype)
        _launch(program, correlation, panels, partials)
        sum_axes(program, partials, weight)
    elif correlation.writes_in_place:
        _launch(program, correlation, panels, weight.expand(0))
    else:
        ordered = program.scratch(weight.shape, weight.dtype)
        _launch(program, correlation, panels, ordered.expand(0))
        copy(program, ordered, weight)
    return correlation.layer.bias_grad is not None


def _has_room_for_bias(correlation: Correlation, panels: Panels) -> bool:
    """Every tile that reads a gradient sums it. With many, a pass of its own is cheaper."""
    tiles = ceil_div(correlation.count_panels(panels.columns), panels.panels)
    area = panels.rows * panels.columns * panels.panels
    is_exact = correlation.layer.output.dtype.itemsize == 2  # TF32 would round the terms
    return is_exact and tiles <= _MOST_TILES_WITH_BIAS and area <= _LARGEST_TILE_WITH_BIAS


def _last_start(channels: int, length: int) -> Int:
    """The last block overlaps its neighbour if it can. One that overhangs costs up to 45%."""
    overlaps = channels >= length and channels % _BLOCK_ALIGNMENT == 0
    return Int(channels - length if overlaps else LONGEST_AXIS, _BLOCK_ALIGNMENT)


def _launch(program: Program, correlation: Correlation, panels: Panels, result: View) -> None:
    layer, walks = correlation.layer, correlation.walks
    still = [Walk(walk.pixels) for walk in walks]
    boxes = correlation.boxes(panels.pixels)
    arm_for_overhang(program, layer, boxes.shape)
    inputs, input_source = source_arguments(
        layer.input, correlation.input_loader, walks, boxes, panels.columns, tf32=layer.tf32
    )
    gradients, gradient_source = source_arguments(
        layer.output, correlation.gradient_loader, still, boxes, panels.rows, tf32=layer.tf32
    )

    result = result.flatten(KERNEL, result.rank - 1).move(KERNEL, 2)
    vector = result.vector(-1)
    bias_partials = layer.bias_grad and program.scratch(
        (panels.splits, *layer.bias_grad.shape), torch.float32
    )
    partials = Partials(
        Const(layer.taps),
        layer.out_channels,
        Int(layer.in_channels, vector),
        Divisor.of(layer.in_channels),
        pitches(result, -1, vector),
    )
    counts = (
        panels.splits,
        layer.groups,
        ceil_div(layer.out_channels, panels.rows),
        ceil_div(correlation.count_panels(panels.columns), panels.panels),
    )
    steps = ceil_div(boxes.total, panels.splits)
    # Splits take turns along the memory. Narrow tiles are up to 25% faster on runs of their own.
    box_pitches = (steps, 1) if panels.rows <= _NARROW_ROWS else (1, panels.splits)
    last_row = _last_start(layer.out_channels, panels.rows)
    last_column = _last_start(layer.in_channels, panels.columns)
    split, group, row_block, panel_set = digits(counts)
    shares = Shares(
        split, group, row_block, panel_set, boxes.total, steps, *box_pitches, last_row, last_column
    )
    program.launch(
        weight_grad_gemm,
        math.prod(counts),
        panels.resources,
        inputs=inputs,
        gradients=gradients,
        result=result,
        bias_partials=bias_partials,
        input_source=input_source,
        gradient_source=gradient_source,
        partials=partials,
        walk=tuple(walk.axis() for walk in walks),
        still=tuple(walk.axis() for walk in still),
        boxes=boxes.axes(),
        shares=shares,
        ROWS=panels.rows,
        COLUMNS=panels.columns,
        PIXELS=panels.pixels,
        PANELS=panels.panels,
        PRECISION="tf32" if layer.tf32 else "ieee",
        **weight_grad_alarm(program, layer),
    )
    if layer.bias_grad and bias_partials:
        sum_axes(program, bias_partials, layer.bias_grad)
