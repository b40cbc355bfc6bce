"""The weight gradient of a narrow layer, as a split-K GEMM for each tap of a row.

The gradient's rows go in pixel blocks, as in `forward`; a block is often one row.

    M  the gradient's channels, and within each the rows of a block
    N  the input's channels, and within each all the rows that a block reads
    K  the gradient's pixels, a strip at a time
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convolt.convolution import repair, strips
from convolt.convolution.layer import LayerViews, ungrouped
from convolt.convolution.repair import sum_of
from convolt.convolution.strips import Layout
from convolt.core.algorithm import config_name
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.device.gpu import registers
from convolt.device.gpu.copy import sum_axes
from convolt.device.gpu.indexing import Digit, admit_next, digit, digits
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

STEP_STRIPS = 4  # that a warp sums in one step along K: one for each lane of a quad


@dataclass(frozen=True)
class StripWgradTiles:
    strip_length: int  # in pixels of the gradient
    block_m: int
    block_n: int
    pixel_block: tuple[int, ...]  # its length on each outer axis
    swapped: bool  # whether the gradient slides over the input, and not the reverse
    resources: Resources

    @property
    def name(self) -> str:
        shape = {"strip": self.strip_length, "rows": self.block_m, "columns": self.block_n}
        settings = self.resources.settings
        return config_name(**shape, block=self.pixel_block, swapped=self.swapped, **settings)


class Grid(NamedTuple):
    """Each warp's work, and the strips that the splits divide."""

    group: Digit  # of a warp's index, as are the next three
    split: Digit
    m_tile: Digit
    n_tile: Digit
    warps: int
    places: tuple[Digit, ...]  # of a strip's index: each outer axis, and the last
    strip_count: int


@triton.jit
def weight_grad_strip_gemm(
    inputs: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,  # (split, group, tap, M, N)
    bias_partials: tl.tensor,  # (split, group, M)
    alarm: tl.tensor,
    is_armed: tl.tensor,
    source: Layout,
    gradient: Layout,
    in_channels: tl.tensor,  # of a group
    out_channels: tl.tensor,
    m_size: tl.tensor,
    n_size: tl.tensor,
    walk: "tuple[WalkAxis, ...]",  # from a pixel block to the input's rows
    block: "tuple[WalkAxis, ...]",  # and to the gradient's
    grid: Grid,
    WARPS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # of the gradient's channels and rows, in a warp
    BLOCK_N: tl.constexpr,  # of the input's
    CHANNELS_FIRST: tl.constexpr,  # of the gradient
    CHUNKS: tl.constexpr,
    GRADIENT_CHUNKS: tl.constexpr,
    MACS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Accumulate a tile for each tap of a row, over one warp's split of the strips.

    Layout: the input is channels-first, the gradient in either order.
    Tiles: gradient [BLOCK_M, 4 strips] @ input [4 strips, BLOCK_N]. Each warp stores its own
    partial sums, so no atomics are needed.
    Fast because: both operands are read in place, as whole vectors; a loaded pixel serves every tap
    of its row; and a CTA's warps read the same strips, which stay in the L1 cache.
    """
    admit_next(CHAINED)
    acc = (tl.zeros((WARPS, BLOCK_M, BLOCK_N), tl.float32),) * len(MACS)
    bias_acc = tl.zeros((WARPS, BLOCK_M, 8), tl.float32)
    tl.assume(grid.strip_count > 0)
    for first in range(0, grid.strip_count, 4 * grid.split.radix.value):
        grads = _load_tile(
            gradients,
            gradient,
            out_channels,
            block,
            grid,
            first,
            0,
            BLOCK_M,
            CHANNELS_FIRST,
            WARPS,
            GRADIENT_CHUNKS,
        )
        values = _load_tile(
            inputs, source, in_channels, walk, grid, first, 1, BLOCK_N, True, WARPS, CHUNKS
        )
        left = registers.operand(registers.tile_of(grads), WARPS, True)
        updated = ()
        for tap in tl.static_range(len(MACS)):
            read = ()
            for pixel in tl.static_range(len(MACS[tap])):
                read += (values[MACS[tap][pixel][1]],)
            right = registers.operand(registers.tile_of(read), WARPS, True).permute(0, 2, 1)
            updated += (tl.dot(left, right, acc[tap]),)
        acc = updated
        if bias_partials is not None:
            bias_acc = tl.dot(left, tl.full((WARPS, left.shape[2], 8), 1, left.dtype), bias_acc)

    warp, m, n = registers.accumulator_roles(BLOCK_M, BLOCK_N, 1, WARPS)
    group, split, tile, has_work = _work_of(warp, grid, WARPS)
    m = tile[0] * BLOCK_M + _loaded_order(m, BLOCK_M, CHANNELS_FIRST)
    n += tile[1] * BLOCK_N
    inside = has_work & (m < m_size) & (n < n_size)
    matrix = (split * grid.group.radix.value + group).to(tl.int64) * len(MACS)
    partials += (matrix * m_size + m) * n_size + n
    for tap in tl.static_range(len(MACS)):
        tl.store(partials + tap * m_size * n_size, registers.by_lane(acc[tap], 1), inside)
    if is_armed == 1:
        repair.raise_unless_finite(alarm, sum_of(registers.lane_columns(sum_of(acc))))
    if bias_partials is not None:
        warp, m, n = registers.accumulator_roles(BLOCK_M, 8, 1, WARPS)
        group, split, tile, has_work = _work_of(warp, grid, WARPS)
        m = tile[0] * BLOCK_M + _loaded_order(m, BLOCK_M, CHANNELS_FIRST)
        bias_partials += (split * grid.group.radix.value + group) * m_size + m
        is_first = has_work & (m < m_size) & (tile[1] == 0) & (n == 0)
        tl.store(bias_partials, registers.by_lane(bias_acc, 1), is_first)


@triton.jit
def _work_of(warp: tl.tensor, grid: Grid, WARPS: tl.constexpr) -> tl.tuple:
    """A warp's group, its split, its tile along M and N, and whether it has any."""
    warp += tl.program_id(0) * WARPS
    tile = digit(warp, grid.m_tile), digit(warp, grid.n_tile)
    return digit(warp, grid.group), digit(warp, grid.split), tile, warp < grid.warps


@triton.jit
def _loaded_order(row: tl.tensor, BLOCK: tl.constexpr, CHANNELS_FIRST: tl.constexpr) -> tl.tensor:
    """What a row of the tile holds. A quad has every eighth row, and may load neighbours."""
    return row if CHANNELS_FIRST else row % 8 * (BLOCK // 8) + row // 8


@triton.jit
def _load_tile(
    data: tl.tensor,
    layout: Layout,
    channels: tl.tensor,
    walk: "tuple[WalkAxis, ...]",
    grid: Grid,
    first: tl.tensor,
    SIDE: tl.constexpr,  # 0 for M, 1 for N
    BLOCK: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    """Each quad's rows, in a strip for each of its lanes. Much of it leaves the caller's loop."""
    value, warp, quad, member = registers.roles(BLOCK // 8 if CHANNELS_FIRST else 1, WARPS)
    within = _loaded_order(value * 8 + quad, BLOCK, CHANNELS_FIRST)
    group, split, tile, has_work = _work_of(warp, grid, WARPS)
    _, shifts, channel = every_tap(tile[SIDE] * BLOCK + within, walk)
    index = first + (split * 4 + member)
    pixels, strip = strips.split_index(index, grid.places)
    row = strips.shifted(pixels, shifts, walk)
    live = has_work & (channel < channels) & (index < grid.strip_count)
    channel += group * channels
    if not CHANNELS_FIRST:
        vector: tl.constexpr = BLOCK // 8
        channel = tl.multiple_of(channel, [vector, vector]) + tl.arange(0, vector)[None, :]
    values = strips.load(data, layout, (channel, row, strip, live), CHUNKS, data.dtype.element_ty)
    columns = ()
    for i in tl.static_range(len(values)):
        columns += (values[i].T.reshape(BLOCK * WARPS * 4, 1),)
    return columns


def block_walks(outer: list[Walk], block: tuple[int, ...]) -> list[Walk]:
    """From pixel blocks to the input."""
    return [walk.in_blocks(rows, walk.pixels) for walk, rows in zip(outer, block, strict=True)]


def loaded_channels(layer: LayerViews, block: tuple[int, ...], block_m: int) -> int:
    """Of the gradient, that a lane loads at once, or 0 if it loads channels-first."""
    vector = block_m // 8
    return vector if math.prod(block) == 1 and strips.channel_vector(layer.output) >= vector else 0


def gemm_size(layer: LayerViews, outer: Sequence[Walk], block: tuple[int, ...]) -> tuple[int, int]:
    """M and N of one group, given the `block_walks`."""
    rows = math.prod(walk.taps for walk in outer)
    return layer.out_channels * math.prod(block), layer.in_channels * rows


def count_splits(tiles: int, strip_count: int, resources: Resources, device: Device) -> int:
    """As many as give every warp that the GPU can hold one tile."""
    warps = resources.warps * resources.blocks_per_sm * device.sm_count
    return min(max(warps // tiles, 1), ceil_div(strip_count, STEP_STRIPS))


def lower(recorder: Recorder, layer: LayerViews, tiles: StripWgradTiles) -> None:
    layer = repair.swapped(recorder, layer) if tiles.swapped else layer
    length, block, groups = tiles.strip_length, tiles.pixel_block, layer.groups
    source = strips.in_order(recorder, ungrouped(layer.input), channels_first=True)
    gradient = ungrouped(layer.output)
    loaded = loaded_channels(layer, block, tiles.block_m)
    if not loaded:
        gradient = strips.in_order(recorder, gradient, channels_first=True)
    *outer, walk = map(Walk.forward, layer.slides)
    to_input = block_walks(outer, block)
    to_gradient = [Walk(w.pixels, n, stride=n) for w, n in zip(to_input, block, strict=True)]
    counts = strips.count_strips([*to_input, walk], length)

    repair.arm_for_overhang(recorder, layer, *block, length)
    m_size, n_size = gemm_size(layer, to_input, block)
    m_tiles, n_tiles = ceil_div(m_size, tiles.block_m), ceil_div(n_size, tiles.block_n)
    total = math.prod(counts)
    splits = count_splits(groups * m_tiles * n_tiles, total, tiles.resources, recorder.device)
    grid = (groups, splits, m_tiles, n_tiles)

    m_axes, n_axes = (layer.out_channels, *block), (layer.in_channels, *(w.taps for w in to_input))
    partials = recorder.scratch((splits, groups, walk.taps, *m_axes, *n_axes), torch.float32)
    bias = None if layer.tf32 else layer.bias_grad  # TF32 would round the terms
    bias_partials = bias and recorder.scratch((splits, groups, *m_axes), torch.float32)
    layouts = Layout.of(source, length * walk.stride), Layout.of(gradient, length, loaded)
    recorder.launch(
        weight_grad_strip_gemm,
        ceil_div(math.prod(grid), tiles.resources.warps),
        tiles.resources,
        inputs=source,
        gradients=gradient,
        partials=partials,
        bias_partials=bias_partials,
        in_channels=layer.in_channels,
        out_channels=layer.out_channels,
        m_size=m_size,
        n_size=n_size,
        walk=tuple(each.axis() for each in to_input),
        block=tuple(each.axis() for each in to_gradient),
        grid=Grid._make((*digits(grid), math.prod(grid), digits(counts), total)),
        WARPS=tiles.resources.warps,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        CHANNELS_FIRST=not loaded,
        **strips.wgrad_arguments(*layouts, walk, length),
        **repair.weight_grad_alarm(recorder, layer),
    )
    summed_axes = 1 + len(block)
    sum_axes(recorder, _diagonals(partials, outer, block), layer.weight, summed_axes)
    if bias and bias_partials:
        sum_axes(recorder, bias_partials.flatten(1, 3).move(1, -1), bias, summed_axes)


def _diagonals(partials: View, outer: list[Walk], block: tuple[int, ...]) -> View:
    """As (split, *block, *weight): each row of a block meets the taps one stride further on."""
    view = partials.move(2, -1)  # (split, group, out, *block, in, *rows read, tap)
    for index, (walk, rows) in enumerate(zip(outer, block, strict=True)):
        row, read = 3 + index, 4 + len(block) + index
        if rows > 1:
            strides = list(view.strides)
            strides[row] += walk.stride * strides[read]
            view = replace(view, strides=tuple(strides)).slice(read, 0, walk.taps, walk.dilation)
    return view.move(1, 2 + len(block)).move(1, 2 + len(block))
