"""Narrow layers on tensor cores, straight from the registers that load them.

A product sums over *lines*, each one channel under one row of taps, 16 at a step. Its *columns*
are the result's channels, and within each the cells of a small *block*: the phases of a strided
input gradient, or neighbouring rows where there are too few channels to fill a tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution.gemm.product import Product
from convolt.convolution.layer import LayerViews
from convolt.convolution.repair import arm, raise_unless_finite, sum_of
from convolt.convolution.strips import (
    Field,
    channel_vector,
    finished_strip,
    has_planes,
    in_planes,
    load_strip,
    place_of,
    shifted,
    store_strip,
    strip_epilogue,
    tables,
    widest_load,
)
from convolt.core.algorithm import config_name
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import BATCH, View
from convolt.device.gpu.copy import copy
from convolt.device.gpu.epilogue import KernelEpilogue
from convolt.device.gpu.indexing import Digit, admit_next, await_previous, digit, digits
from convolt.device.gpu.registers import (
    by_lane,
    columns_of,
    lane_columns,
    operand,
    place_in_runs,
    roles,
    sum_roles,
    vector_width,
)
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

WARP_STRIPS = 16
STEP_LINES = 16

_MOST_UNROLLED_STEPS = 2
_PACKED_ELEMENTS = 1024  # of a program


class Spread(NamedTuple):
    """A program's share, as digits of its index."""

    group: Digit
    tile: Digit
    column_block: Digit
    steps: Scalar


class BlockAxis(NamedTuple):
    """Cell `b` of a block meets its row `r` at tap `(start + r * ahead - b * back) / dilation`."""

    cells: Const
    rows: Const
    start: int
    ahead: int
    back: int
    dilation: Const
    taps: Const
    pitch: Scalar


@triton.jit
def conv_strip_gemm(
    activations: tl.tensor,
    filters: tl.tensor,  # as `pack_fragments` leaves them
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,  # None unless a block puts zeros among the weights
    source: Field,
    residual_cells: Field,
    target: Field,
    summed: tl.tensor,  # channels of a group
    produced: tl.tensor,
    epilogue: KernelEpilogue,
    walk: "tuple[WalkAxis, ...]",
    spread: Spread,
    places: "tuple[Digit, ...]",
    strips: tl.tensor,
    WARPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,  # neighbouring lines that share a row of taps
    BLOCK: tl.constexpr,  # cells on each axis
    CHANNELS_FIRST: tl.constexpr,  # whether the source's cells are contiguous, and not its channels
    VECTOR: tl.constexpr,  # channels that a lane stores at once; 0 if it stores its cells so
    UNROLL: tl.constexpr,
    TAPS: tl.constexpr,  # in a row
    CHUNKS: tl.constexpr,
    TERMS: tl.constexpr,
    RESIDUAL_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute COLUMNS of 16 strips in each warp.

    Tiles: one cell of each strip [16, lines] @ weights [lines, COLUMNS], for each cell and tap.
    Fast because: both activations move as whole vectors of their own memory order, with no copy; a
    loaded cell serves every tap of its row; and no warp ever waits for another.
    """
    element: tl.constexpr = activations.dtype.element_ty
    group = digit(tl.program_id(0), spread.group)
    first_strip = digit(tl.program_id(0), spread.tile) * (WARPS * 16)
    column_block = digit(tl.program_id(0), spread.column_block)
    matrix = group * spread.column_block.radix.value + column_block
    filters += matrix.to(tl.int64) * spread.steps * (TAPS * 16 * COLUMNS)

    # A lane loads four of a step's lines, in each of two strips.
    apart: tl.constexpr = 4 if CHANNELS_FIRST else 1
    value, warp, quad, member = roles(2 * apart, WARPS)
    index = first_strip + warp * 16 + value // apart * 8 + quad
    pixels, strip = place_of(index, places)
    line = member * 4 + value % apart

    sums = ()
    for _cell in tl.static_range(len(TERMS)):
        sums += (tl.zeros((WARPS, 16, COLUMNS), tl.float32),)
    await_previous(CHAINED)
    if alarm is not None:
        admit_next(CHAINED)
    tl.assume(spread.steps > 0)
    for step in tl.range(spread.steps, loop_unroll_factor=UNROLL):
        shifts, runs = every_tap(step * 16 // RUN + line // RUN, walk)[1:]
        channel = runs * RUN + step * 16 % RUN + line % RUN
        live = (index < strips) & (channel < summed)
        channel += group * summed
        if not CHANNELS_FIRST:
            channel = tl.multiple_of(channel, [4, 4]) + tl.arange(0, 4)[None, :]
        row = shifted(pixels, shifts, walk)
        values = load_strip(activations, source, channel, row, strip, live, CHUNKS, element)
        cells = ()
        for i in tl.static_range(len(values)):
            lines = values[i]
            if CHANNELS_FIRST:
                lines = lines.reshape(2, 4, WARPS * 32).permute(0, 2, 1).reshape(WARPS * 64, 4)
            cells += (operand(lines, WARPS, False),)
        weights = ()
        for tap in tl.static_range(TAPS):
            start = filters + (step * TAPS + tap) * (16 * COLUMNS)
            weights += (_load_weights(start, COLUMNS, WARPS),)
        updated = ()
        for i in tl.static_range(len(TERMS)):
            total = sums[i]
            for j in tl.static_range(len(TERMS[i])):
                total = tl.dot(cells[TERMS[i][j][1]], weights[TERMS[i][j][0]], total)
            updated += (total,)
        sums = updated

    if alarm is not None:  # a NaN or Inf in a strip reaches all columns, so one will do
        raise_unless_finite(alarm, sum_of(lane_columns(sum_of(sums))[:2]))

    stored: tl.constexpr = VECTOR if VECTOR else BLOCK[len(walk)]
    warp, row, channel = sum_roles(16, COLUMNS, stored, WARPS)
    index = first_strip + warp * 16 + row
    pixels, strip = place_of(index, places)
    channel = (column_block * (COLUMNS // stored) + channel) * max(VECTOR, 1)
    own = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        own = (pixels[i] * BLOCK[i] + channel % BLOCK[i],) + own
        channel //= BLOCK[i]
    live = (index < strips) & (channel < produced)
    channel += group * produced
    if VECTOR:
        channel += tl.arange(0, VECTOR)[None, :]
    totals = ()
    for i in tl.static_range(len(TERMS)):
        total = by_lane(sums[i], stored)
        totals += (total,) if VECTOR else columns_of(total)
    rounded = finished_strip(
        totals, bias, scale, residual, epilogue, residual_cells,
        channel, own, strip, live, RESIDUAL_CHUNKS, result.dtype.element_ty,
    )  # fmt: skip
    store_strip(result, target, channel, own, strip, live, rounded, not VECTOR)


@triton.jit
def _load_weights(start: tl.tensor, COLUMNS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """One tap's [16, COLUMNS] tile for each warp. A lane holds four lines of each eighth column."""
    width: tl.constexpr = vector_width(COLUMNS // 2, start.dtype.element_ty)
    value, _, quad, member = roles(COLUMNS // 2 // width, WARPS)
    packed = tl.load(
        start + (value * 32 + quad * 4 + member) * width + tl.arange(0, width)[None, :]
    )
    packed = packed.reshape(COLUMNS // 2 // width, WARPS * 32, width // 4, 4).permute(0, 2, 1, 3)
    return operand(packed.reshape(COLUMNS * WARPS * 4, 4), WARPS, False).permute(0, 2, 1)


@triton.jit
def pack_fragments(
    filters: tl.tensor,
    packed: tl.tensor,
    pitches: tl.tuple,  # of groups, produced channels and summed channels
    axes: "tuple[BlockAxis, ...]",
    places: "tuple[Digit, ...]",  # of a tile: its group, block of columns, step and tap
    tiles: tl.tensor,
    produced: tl.tensor,  # channels of a group
    summed: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    STORED: tl.constexpr,  # neighbouring columns that one lane should end up with
    CHAINED: tl.constexpr,
) -> None:
    """Write TILES tiles of [16, COLUMNS] weights, zeros included, as `_load_weights` reads them."""
    admit_next(CHAINED)
    index = tl.arange(0, TILES * 16 * COLUMNS)
    tile = tl.program_id(0) * TILES + index // (16 * COLUMNS)
    width: tl.constexpr = vector_width(COLUMNS // 2, packed.dtype.element_ty)
    lane = index // width % 32
    held = index % (16 * COLUMNS) // (32 * width) * width + index % width
    line = digit(tile, places[2]) * 16 + lane % 4 * 4 + held % 4
    column = digit(tile, places[1]) * COLUMNS + place_in_runs(held // 4 * 8 + lane // 4, STORED)

    rest = line // RUN * axes[len(axes) - 1].rows + digit(tile, places[3])
    offsets = digit(tile, places[0]) * pitches[0]
    inside = tile < tiles
    for i in tl.static_range(len(axes) - 1, -1, -1):
        reach = axes[i].start + rest % axes[i].rows * axes[i].ahead
        reach -= column % axes[i].cells * axes[i].back
        tap = reach // axes[i].dilation
        inside &= (reach >= 0) & (tap * axes[i].dilation == reach) & (tap < axes[i].taps)
        offsets += tap * axes[i].pitch
        rest //= axes[i].rows
        column //= axes[i].cells
    depth = rest * RUN + line % RUN
    inside &= (column < produced) & (depth < summed)
    weights = tl.load(filters + (offsets + column * pitches[1] + depth * pitches[2]), inside, 0.0)
    packed += tl.program_id(0).to(tl.int64) * (TILES * 16 * COLUMNS)
    tl.store(packed + index, weights, tile < tiles)


@dataclass(frozen=True)
class StripTiles:
    cells: int  # of a strip, in blocks
    columns: int
    block: tuple[int, ...]  # cells of the result, on each axis, that count as channels
    resources: Resources

    @property
    def name(self) -> str:
        return config_name(
            strip=self.cells, columns=self.columns, block=self.block, **self.resources.settings
        )


def block_walks(product: Product, block: tuple[int, ...]) -> list[Walk]:
    """From blocks to the source. One that covers an outer axis needs no lines for the padding."""
    walks = list(map(Walk.in_blocks, product.walks, block, product.target.shape[BATCH:]))
    for axis, size in enumerate(product.source.shape[BATCH:-1]):
        if block[axis] > 1:  # rounded, so that few sizes compile a kernel of their own
            walks[axis] = walks[axis].trimmed(round_up(size, 8))
    return walks


def run_and_steps(product: Product, outer: Sequence[Walk]) -> tuple[int, int]:
    """The neighbouring lines that share a row of taps, and the steps that then cover all lines.

    A run shares its checks of the edges, so it is as long as adds no step. Channels-last, it fills
    a step at least: each further row in a step would double the cache lines that a load touches.
    """
    rows = math.prod(walk.taps for walk in outer)
    runs = (64, 32, 16) if channel_vector(product.source) else (16, 8, 4, 2, 1)
    steps = {run: ceil_div(round_up(product.depth, run) * rows, STEP_LINES) for run in runs}
    return min(steps.items(), key=lambda option: option[1])


def stored_channels(product: Product, block: tuple[int, ...], columns: int) -> int:
    """That a lane stores at once, or 0 if it stores planes."""
    return min(channel_vector(product.target), columns // 4) if math.prod(block) == 1 else 0


def lower(recorder: Recorder, layer: LayerViews, tiles: StripTiles) -> None:
    product = Product.unstaged(layer)
    source, loaded = product.source.flatten(0, BATCH), channel_vector(product.source)
    if not loaded:
        source = in_planes(recorder, source)
    target = result = product.target.flatten(0, BATCH)
    stored = stored_channels(product, tiles.block, tiles.columns)
    if not (stored or has_planes(result)):
        target = recorder.scratch(result.shape, result.dtype)
    *outer, walk = walks = block_walks(product, tiles.block)
    epilogue = layer.epilogue.reshaped(lambda view: view.flatten(0, BATCH))
    epilogue_args = strip_epilogue(recorder, epilogue, tiles.cells * tiles.block[-1], stored)

    if math.prod(tiles.block) > 1:  # each result has zeros for the rows that only others read
        arm(recorder, layer)
    run, steps = run_and_steps(product, outer)
    unrolls = steps <= _MOST_UNROLLED_STEPS
    column_blocks = ceil_div(product.rows * math.prod(tiles.block), tiles.columns)
    filters = _packed(recorder, product, walks, tiles, (column_blocks, steps), run)

    counts = (*(each.pixels for each in outer), ceil_div(walk.pixels, tiles.cells))
    warps = tiles.resources.warps
    shares = (product.groups, ceil_div(math.prod(counts), warps * WARP_STRIPS), column_blocks)
    group, tile, column_block = digits(shares)
    step = tiles.cells * walk.stride
    reads = [list(enumerate(walk.pixels_read(cell))) for cell in range(tiles.cells)]
    chunks, terms = tables(reads, widest_load(source, step, channels_first=not loaded))
    recorder.launch(
        conv_strip_gemm,
        math.prod(shares),
        tiles.resources,
        early=True,
        activations=source,
        filters=filters,
        result=target,
        alarm=recorder.alarm and recorder.alarm.words,
        source=Field.of(source, step, loaded),
        target=Field.of(target, tiles.cells * tiles.block[-1], stored),
        summed=Int(product.depth, max(loaded, 1)),
        produced=Int(product.rows, max(stored, 1)),
        walk=tuple(each.axis() for each in outer),
        spread=Spread(group, tile, column_block, Const(steps) if unrolls else steps),
        places=digits(counts),
        strips=math.prod(counts),
        WARPS=warps,
        COLUMNS=tiles.columns,
        RUN=run,
        BLOCK=Table(tiles.block),
        CHANNELS_FIRST=not loaded,
        VECTOR=stored,
        UNROLL=steps if unrolls else 1,
        TAPS=walk.taps,
        CHUNKS=chunks,
        TERMS=terms,
        **epilogue_args,
    )
    if target is not result:
        copy(recorder, target, result)


def _packed(
    recorder: Recorder,
    product: Product,
    walks: list[Walk],
    tiles: StripTiles,
    counts: tuple[int, int],
    run: int,
) -> View:
    """A tile of weights for each group, each of `counts` of columns and steps, and each tap."""
    weight = product.weight.flatten(1, 3)  # (group, produced, summed, *taps)
    shape = (product.groups, *counts, walks[-1].taps)
    packed = recorder.scratch((*shape, STEP_LINES * tiles.columns), weight.dtype)
    weight_pitches = pitches(weight, None)
    axes = zip(product.walks, walks, tiles.block, weight_pitches[3:], strict=True)
    together = _PACKED_ELEMENTS // packed.shape[-1]
    recorder.launch(
        pack_fragments,
        ceil_div(math.prod(shape), together),
        Resources(),
        filters=weight,
        packed=packed,
        pitches=weight_pitches[:3],
        axes=tuple(
            BlockAxis(
                cells=Const(cells),
                rows=Const(blocks.taps),
                start=blocks.offset * walk.phases - walk.offset,
                ahead=blocks.dilation * walk.phases,
                back=walk.stride,
                dilation=Const(walk.dilation),
                taps=Const(walk.taps),
                pitch=pitch,
            )
            for walk, blocks, cells, pitch in axes
        ),
        places=digits(shape),
        tiles=math.prod(shape),
        produced=product.rows,
        summed=product.depth,
        TILES=together,
        COLUMNS=tiles.columns,
        RUN=run,
        STORED=stored_channels(product, tiles.block, tiles.columns) or tiles.block[-1],
    )
    return packed
