"""Launching the forward pass or the input gradient of a narrow layer, strip by strip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convolt.algorithms.layer import Layer
from convolt.algorithms.lowering.copies import copy
from convolt.algorithms.lowering.planes import (
    channel_vector,
    has_planes,
    in_planes,
    strip_epilogue,
    widest_load,
)
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.repair import arm
from convolt.kernels.gpu.digits import digits
from convolt.kernels.gpu.strip_gemm import BlockAxis, Spread, conv_strip_gemm, pack_fragments
from convolt.kernels.gpu.strips import Field, tables
from convolt.kernels.gpu.walks import Walk
from convolt.problems.integers import ceil_div, round_up
from convolt.runtime.arguments import Const, Int, Table, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, View

WARP_STRIPS = 16
STEP_LINES = 16

_MOST_UNROLLED_STEPS = 2
_PACKED_ELEMENTS = 1024  # of a program


@dataclass(frozen=True)
class StripTiles:
    cells: int  # of a strip, in blocks
    columns: int
    block: tuple[int, ...]  # cells of the result, on each axis, that count as channels
    resources: Resources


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


def lower(program: Program, layer: Layer, tiles: StripTiles) -> None:
    product = Product.unstaged(layer)
    source, loaded = product.source.flatten(0, BATCH), channel_vector(product.source)
    if not loaded:
        source = in_planes(program, source)
    target = result = product.target.flatten(0, BATCH)
    stored = stored_channels(product, tiles.block, tiles.columns)
    if not (stored or has_planes(result)):
        target = program.scratch(result.shape, result.dtype)
    *outer, walk = walks = block_walks(product, tiles.block)
    epilogue = layer.epilogue.reshaped(lambda view: view.flatten(0, BATCH))
    finishing = strip_epilogue(program, epilogue, tiles.cells * tiles.block[-1], stored)

    if math.prod(tiles.block) > 1:  # each result has zeros for the rows that only others read
        arm(program, layer)
    run, steps = run_and_steps(product, outer)
    unrolls = steps <= _MOST_UNROLLED_STEPS
    column_blocks = ceil_div(product.rows * math.prod(tiles.block), tiles.columns)
    filters = _packed(program, product, walks, tiles, (column_blocks, steps), run)

    counts = (*(each.pixels for each in outer), ceil_div(walk.pixels, tiles.cells))
    warps = tiles.resources.warps
    shares = (product.groups, ceil_div(math.prod(counts), warps * WARP_STRIPS), column_blocks)
    group, tile, column_block = digits(shares)
    step = tiles.cells * walk.stride
    reads = [list(enumerate(walk.cells_read(cell))) for cell in range(tiles.cells)]
    chunks, terms = tables(reads, widest_load(source, step, planar=not loaded))
    program.launch(
        conv_strip_gemm,
        math.prod(shares),
        tiles.resources,
        early=True,
        activations=source,
        filters=filters,
        result=target,
        alarm=program.alarm and program.alarm.words,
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
        PLANAR=not loaded,
        VECTOR=stored,
        UNROLL=steps if unrolls else 1,
        TAPS=walk.taps,
        CHUNKS=chunks,
        TERMS=terms,
        **finishing,
    )
    if target is not result:
        copy(program, target, result)


def _packed(
    program: Program,
    product: Product,
    walks: list[Walk],
    tiles: StripTiles,
    counts: tuple[int, int],
    run: int,
) -> View:
    """A tile of weights for each group, each of `counts` of columns and steps, and each tap."""
    weight = product.weight.flatten(1, 3)  # (group, produced, summed, *taps)
    shape = (product.groups, *counts, walks[-1].taps)
    packed = program.scratch((*shape, STEP_LINES * tiles.columns), weight.dtype)
    weight_pitches = pitches(weight, None)
    axes = zip(product.walks, walks, tiles.block, weight_pitches[3:], strict=True)
    together = _PACKED_ELEMENTS // packed.shape[-1]
    program.launch(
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
