"""The weight gradient of narrow layers, from registers to tensor cores.

Both operands are read as *lines*: one channel in one row of a small window. The gradient's window
is a block of neighbouring rows, often just one, and the input's is all the rows that those read.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution.layer import LayerViews
from convolt.convolution.repair import (
    arm_for_overhang,
    raise_unless_finite,
    sum_of,
    swapped,
    weight_grad_alarm,
)
from convolt.convolution.strips import (
    Field,
    channel_vector,
    chunks_of,
    in_planes,
    load_strip,
    place_of,
    shifted,
    tables,
    widest_load,
)
from convolt.core.algorithm import config_name
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH, View
from convolt.device.gpu.copy import sum_axes
from convolt.device.gpu.indexing import Digit, admit_next, digit, digits
from convolt.device.gpu.registers import by_lane, lane_columns, operand, roles, sum_roles, tile_of
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

WARP_STRIPS = 4


class Shares(NamedTuple):
    """What each warp sums, as digits of its index."""

    group: Digit
    split: Digit
    row_block: Digit
    column_block: Digit
    warps: int


class Sums(NamedTuple):
    """The sizes of the partial sums, which lie as (split, group, tap, row, column)."""

    rows: int
    columns: int


@triton.jit
def _share(
    warp: tl.tensor, shares: Shares, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple, tl.tensor]:
    """A warp's group, its split, its blocks of rows and of columns, and whether it has any."""
    warp += tl.program_id(0) * WARPS
    blocks = digit(warp, shares.row_block), digit(warp, shares.column_block)
    return digit(warp, shares.group), digit(warp, shares.split), blocks, warp < shares.warps


@triton.jit
def _load_lines(
    data: tl.tensor,
    field: Field,
    channels: tl.tensor,
    walk: "tuple[WalkAxis, ...]",
    shares: Shares,
    places: "tuple[Digit, ...]",
    first: tl.tensor,
    strips: tl.tensor,
    SIDE: tl.constexpr,  # 0 for rows, 1 for columns
    LINES: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    """Each quad's lines, in a strip for each of its lanes. Much of it leaves the caller's loop."""
    value, warp, quad, member = roles(LINES // 8 if CHANNELS_FIRST else 1, WARPS)
    line = _line_of(value * 8 + quad, LINES, CHANNELS_FIRST)
    group, split, blocks, has_share = _share(warp, shares, WARPS)
    _, shifts, channel = every_tap(blocks[SIDE] * LINES + line, walk)
    index = first + (split * 4 + member)
    pixels, strip = place_of(index, places)
    row = shifted(pixels, shifts, walk)
    live = has_share & (channel < channels) & (index < strips)
    channel += group * channels
    if not CHANNELS_FIRST:
        channel = (
            tl.multiple_of(channel, [LINES // 8, LINES // 8]) + tl.arange(0, LINES // 8)[None, :]
        )
    values = load_strip(data, field, channel, row, strip, live, CHUNKS, data.dtype.element_ty)
    columns = ()
    for i in tl.static_range(len(values)):
        columns += (values[i].T.reshape(LINES * WARPS * 4, 1),)
    return columns


@triton.jit
def _line_of(row: tl.tensor, LINES: tl.constexpr, CHANNELS_FIRST: tl.constexpr) -> tl.tensor:
    """The line in a row of the tile. A quad holds every eighth row, and may load neighbours."""
    return row if CHANNELS_FIRST else row % 8 * (LINES // 8) + row // 8


@triton.jit
def weight_grad_strip_gemm(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,  # of (split, group, row)
    alarm: tl.tensor,
    is_armed: tl.tensor,
    source: Field,
    gradient: Field,
    in_channels: tl.tensor,  # of a group
    out_channels: tl.tensor,
    layout: Sums,
    walk: "tuple[WalkAxis, ...]",
    block: "tuple[WalkAxis, ...]",
    shares: Shares,
    places: "tuple[Digit, ...]",  # of a strip's index: each outer axis, and the last
    strips: tl.tensor,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,  # whether the gradient's pixels are contiguous
    CHUNKS: tl.constexpr,
    GRADIENT_CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Sum a tile for each tap of a row, over one warp's share of the strips.

    Tiles: gradient [ROWS, 4 strips] @ input [4 strips, COLUMNS]. Each warp stores its own partial
    sums, so no atomics are needed.
    Fast because: both operands are read in place, as whole vectors; a loaded cell serves every tap
    of its row; and a program's warps read the same strips, which stay in the L1 cache.
    """
    admit_next(CHAINED)
    sums = ()
    for _tap in tl.static_range(len(TERMS)):
        sums += (tl.zeros((WARPS, ROWS, COLUMNS), tl.float32),)
    totals = tl.zeros((WARPS, ROWS, 8), tl.float32)
    tl.assume(strips > 0)
    for first in range(0, strips, 4 * shares.split.radix.value):
        cells = _load_lines(
            gradients,
            gradient,
            out_channels,
            block,
            shares,
            places,
            first,
            strips,
            0,
            ROWS,
            CHANNELS_FIRST,
            WARPS,
            GRADIENT_CHUNKS,
        )
        values = _load_lines(
            inputs,
            source,
            in_channels,
            walk,
            shares,
            places,
            first,
            strips,
            1,
            COLUMNS,
            True,
            WARPS,
            CHUNKS,
        )
        left = operand(tile_of(cells), WARPS, True)
        updated = ()
        for tap in tl.static_range(len(TERMS)):
            read = ()
            for cell in tl.static_range(len(TERMS[tap])):
                read += (values[TERMS[tap][cell][1]],)
            right = operand(tile_of(read), WARPS, True).permute(0, 2, 1)
            updated += (tl.dot(left, right, sums[tap]),)
        sums = updated
        if bias_partials is not None:
            totals = tl.dot(left, tl.full((WARPS, left.shape[2], 8), 1, left.dtype), totals)

    warp, row, column = sum_roles(ROWS, COLUMNS, 1, WARPS)
    group, split, blocks, has_share = _share(warp, shares, WARPS)
    row = blocks[0] * ROWS + _line_of(row, ROWS, CHANNELS_FIRST)
    column += blocks[1] * COLUMNS
    inside = has_share & (row < layout.rows) & (column < layout.columns)
    matrix = (split * shares.group.radix.value + group).to(tl.int64) * len(TERMS)
    partials += (matrix * layout.rows + row) * layout.columns + column
    for tap in tl.static_range(len(TERMS)):
        tl.store(partials + tap * layout.rows * layout.columns, by_lane(sums[tap], 1), inside)
    if is_armed == 1:
        raise_unless_finite(alarm, sum_of(lane_columns(sum_of(sums))))
    if bias_partials is not None:
        warp, row, column = sum_roles(ROWS, 8, 1, WARPS)
        group, split, blocks, has_share = _share(warp, shares, WARPS)
        row = blocks[0] * ROWS + _line_of(row, ROWS, CHANNELS_FIRST)
        bias_partials += (split * shares.group.radix.value + group) * layout.rows + row
        is_first = has_share & (row < layout.rows) & (blocks[1] == 0) & (column == 0)
        tl.store(bias_partials, by_lane(totals, 1), is_first)


@dataclass(frozen=True)
class StripPanels:
    cells: int  # of a strip of the output
    rows: int  # lines of the gradient, in a warp
    columns: int  # lines of the input
    block: tuple[int, ...]  # rows of the gradient, on each outer axis, that count as channels
    swapped: bool  # whether the gradient slides over the input, and not the reverse
    resources: Resources

    @property
    def name(self) -> str:
        return config_name(
            strip=self.cells,
            rows=self.rows,
            columns=self.columns,
            block=self.block,
            swapped=self.swapped,
            **self.resources.settings,
        )


def block_walks(outer: list[Walk], block: tuple[int, ...]) -> list[Walk]:
    return [walk.in_blocks(cells, walk.pixels) for walk, cells in zip(outer, block, strict=True)]


def loaded_channels(layer: LayerViews, block: tuple[int, ...], rows: int) -> int:
    """Of the gradient, that a lane loads at once, or 0 if it loads from planes."""
    return rows // 8 if math.prod(block) == 1 and channel_vector(layer.output) >= rows // 8 else 0


def count_lines(layer: LayerViews, windows: list[Walk], block: tuple[int, ...]) -> tuple[int, int]:
    """Of one group's gradient, and of its input."""
    rows = math.prod(each.taps for each in windows)
    return layer.out_channels * math.prod(block), layer.in_channels * rows


def count_splits(tiles: int, strips: int, resources: Resources, device: Device) -> int:
    """As many as give every warp that the GPU can hold one tile."""
    warps = resources.warps * resources.blocks_per_sm * device.sm_count
    return min(max(warps // tiles, 1), ceil_div(strips, WARP_STRIPS))


def lower(recorder: Recorder, layer: LayerViews, panels: StripPanels) -> None:
    layer = swapped(recorder, layer) if panels.swapped else layer
    source = in_planes(recorder, layer.input.flatten(0, BATCH))
    gradient = layer.output.flatten(0, BATCH)
    loaded = loaded_channels(layer, panels.block, panels.rows)
    if not loaded:
        gradient = in_planes(recorder, gradient)
    *outer, walk = map(Walk.forward, layer.slides)
    windows = block_walks(outer, panels.block)
    block = [Walk(w.pixels, n, stride=n) for w, n in zip(windows, panels.block, strict=True)]
    cells, step = panels.cells, panels.cells * walk.stride
    counts = (*(each.pixels for each in windows), ceil_div(walk.pixels, cells))

    arm_for_overhang(recorder, layer, (*panels.block, cells))
    window = [each.taps for each in windows]
    rows, columns = count_lines(layer, windows, panels.block)
    groups = layer.groups
    blocks = (ceil_div(rows, panels.rows), ceil_div(columns, panels.columns))
    warps = panels.resources.warps
    tiles = groups * math.prod(blocks)
    splits = count_splits(tiles, math.prod(counts), panels.resources, recorder.device)
    shares = (groups, splits, *blocks)

    by_row = (layer.out_channels, *panels.block)
    shape = (splits, groups, walk.taps, *by_row, layer.in_channels, *window)
    partials = recorder.scratch(shape, torch.float32)
    bias = None if layer.tf32 else layer.bias_grad  # TF32 would round the terms
    bias_partials = bias and recorder.scratch((splits, groups, *by_row), torch.float32)
    reads = zip(*map(walk.pixels_read, range(cells)), strict=True)
    chunks, terms = tables([list(enumerate(r)) for r in reads], widest_load(source, step))
    widest = widest_load(gradient, cells, channels_first=not loaded)
    group, split, row_block, column_block = digits(shares)
    recorder.launch(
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
        CHANNELS_FIRST=not loaded,
        CHUNKS=chunks,
        GRADIENT_CHUNKS=chunks_of(range(cells), widest)[0],
        TERMS=terms,
        **weight_grad_alarm(recorder, layer),
    )
    summed = 1 + len(block)
    sum_axes(recorder, _diagonals(partials, outer, panels.block), layer.weight, summed)
    if bias and bias_partials:
        sum_axes(recorder, bias_partials.flatten(1, 3).move(1, -1), bias, summed)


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
