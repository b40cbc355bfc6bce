"""Launching the weight gradient of a narrow layer, strip by strip."""

import math
from dataclasses import dataclass, replace

import torch

from convolt.algorithms.layer import Layer
from convolt.algorithms.lowering.copies import sum_axes
from convolt.algorithms.lowering.planes import channel_vector, in_planes, widest_load
from convolt.algorithms.lowering.repair import arm_for_overhang, swapped, weight_grad_alarm
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.strip_weight_grad import Shares, Sums, weight_grad_strip_gemm
from convolt.kernels.gpu.strips import Field, chunks_of, tables
from convolt.kernels.gpu.walks import Walk
from convolt.problems.device import Device
from convolt.problems.integers import ceil_div
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, View

WARP_STRIPS = 4


@dataclass(frozen=True)
class StripPanels:
    cells: int  # of a strip of the output
    rows: int  # lines of the gradient, in a warp
    columns: int  # lines of the input
    block: tuple[int, ...]  # rows of the gradient, on each outer axis, that count as channels
    swapped: bool  # whether the gradient slides over the input, and not the reverse
    resources: Resources


def block_walks(outer: list[Walk], block: tuple[int, ...]) -> list[Walk]:
    return [walk.in_blocks(cells, walk.pixels) for walk, cells in zip(outer, block, strict=True)]


def loaded_channels(layer: Layer, block: tuple[int, ...], rows: int) -> int:
    """Of the gradient, that a lane loads at once, or 0 if it loads from planes."""
    return rows // 8 if math.prod(block) == 1 and channel_vector(layer.output) >= rows // 8 else 0


def count_lines(layer: Layer, windows: list[Walk], block: tuple[int, ...]) -> tuple[int, int]:
    """Of one group's gradient, and of its input."""
    rows = math.prod(each.taps for each in windows)
    return layer.out_channels * math.prod(block), layer.in_channels * rows


def count_splits(tiles: int, strips: int, resources: Resources, device: Device) -> int:
    """As many as give every warp that the GPU can hold one tile."""
    warps = resources.warps * resources.resident * device.processors
    return min(max(warps // tiles, 1), ceil_div(strips, WARP_STRIPS))


def lower(program: Program, layer: Layer, panels: StripPanels) -> None:
    layer = swapped(program, layer) if panels.swapped else layer
    source = in_planes(program, layer.input.flatten(0, BATCH))
    gradient = layer.output.flatten(0, BATCH)
    loaded = loaded_channels(layer, panels.block, panels.rows)
    if not loaded:
        gradient = in_planes(program, gradient)
    *outer, walk = map(Walk.forward, layer.slides)
    windows = block_walks(outer, panels.block)
    block = [Walk(w.pixels, n, stride=n) for w, n in zip(windows, panels.block, strict=True)]
    cells, step = panels.cells, panels.cells * walk.stride
    counts = (*(each.pixels for each in windows), ceil_div(walk.pixels, cells))

    arm_for_overhang(program, layer, (*panels.block, cells))
    window = [each.taps for each in windows]
    rows, columns = count_lines(layer, windows, panels.block)
    groups = layer.groups
    blocks = (ceil_div(rows, panels.rows), ceil_div(columns, panels.columns))
    warps = panels.resources.warps
    tiles = groups * math.prod(blocks)
    splits = count_splits(tiles, math.prod(counts), panels.resources, program.device)
    shares = (groups, splits, *blocks)

    by_row = (layer.out_channels, *panels.block)
    shape = (splits, groups, walk.taps, *by_row, layer.in_channels, *window)
    partials = program.scratch(shape, torch.float32)
    bias = None if layer.tf32 else layer.bias_grad  # TF32 would round the terms
    bias_partials = bias and program.scratch((splits, groups, *by_row), torch.float32)
    reads = zip(*map(walk.cells_read, range(cells)), strict=True)
    chunks, terms = tables([list(enumerate(r)) for r in reads], widest_load(source, step))
    widest = widest_load(gradient, cells, planar=not loaded)
    group, split, row_block, column_block = digits(shares)
    program.launch(
        weight_grad_strip_gemm,
        ceil_div(math.prod(shares), warps),
        panels.resources,
        inputs=source,
        gradients=gradient,
        partials=partials,
        bias_partials=bias_partials,
        source=Field.of(source, step),
        gradient=Field.of(gradient, cells, loaded),
        in_channels=layer.in_channels,
        out_channels=layer.out_channels,
        layout=Sums(rows, columns),
        walk=tuple(each.axis() for each in windows),
        block=tuple(each.axis() for each in block),
        shares=Shares(group, split, row_block, column_block, math.prod(shares)),
        places=digits(counts),
        strips=math.prod(counts),
        WARPS=warps,
        ROWS=panels.rows,
        COLUMNS=panels.columns,
        PLANAR=not loaded,
        CHUNKS=chunks,
        GRADIENT_CHUNKS=chunks_of(range(cells), widest)[0],
        TERMS=terms,
        **weight_grad_alarm(program, layer),
    )
    summed = 1 + len(block)
    sum_axes(program, _diagonals(partials, outer, panels.block), layer.weight, summed)
    if bias and bias_partials:
        sum_axes(program, bias_partials.flatten(1, 3).move(1, -1), bias, summed)


def _diagonals(partials: View, outer: list[Walk], block: tuple[int, ...]) -> View:
    """As (split, *block, *weight): each row of a block meets the taps one stride further on."""
    view = partials.move(2, -1)  # (split, group, out, *block, in, *window, tap)
    for index, (walk, cells) in enumerate(zip(outer, block, strict=True)):
        row, window = 3 + index, 4 + len(block) + index
        if cells > 1:
            strides = list(view.strides)
            strides[row] += walk.stride * strides[window]
            view = replace(view, strides=tuple(strides)).slice(window, 0, walk.taps, walk.dilation)
    return view.move(1, 2 + len(block)).move(1, 2 + len(block))
