"""The forward pass and the input gradient of a narrow layer, as a GEMM for each tap of a row.

    M  the strips of the result
    N  the result's channels, and within each the pixels of a *pixel block*
    K  the summed channels under each row of taps

A pixel block holds the phases of a strided input gradient, or neighbouring rows where there are too
few channels to fill a tile. Its pixels count as further channels, as in space-to-depth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.convolution import strips
from convolt.convolution.gemm.product import Product
from convolt.convolution.layer import LayerViews, ungrouped
from convolt.convolution.repair import arm, raise_unless_finite, sum_of
from convolt.convolution.strips import Layout
from convolt.core.algorithm import config_name
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import BATCH, View
from convolt.device.gpu import registers
from convolt.device.gpu.copy import copy
from convolt.device.gpu.epilogue import KernelEpilogue
from convolt.device.gpu.indexing import Digit, admit_next, await_previous, digit, digits
from convolt.device.gpu.walks import Walk, WalkAxis, every_tap
from convolt.runtime.arguments import Const, Int, Scalar, Table, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

BLOCK_M = BLOCK_K = 16  # of a warp's tile, as in one `mma.sync`; the kernels spell them out

_MOST_UNROLLED_STEPS = 2
_PACKED_ELEMENTS = 1024  # of a CTA


@dataclass(frozen=True)
class StripTiles:
    strip_length: int  # in pixel blocks
    block_n: int
    pixel_block: tuple[int, ...]  # its length on each axis
    resources: Resources

    @property
    def name(self) -> str:
        shape = {"strip": self.strip_length, "columns": self.block_n, "block": self.pixel_block}
        return config_name(**shape, **self.resources.settings)


class Grid(NamedTuple):
    """A CTA's work, as digits of its index."""

    group: Digit
    m_tile: Digit
    n_tile: Digit
    k_steps: Scalar


@triton.jit
def conv_strip_gemm(
    activations: tl.tensor,
    filters: tl.tensor,  # as `pack_fragments` leaves them
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    alarm: tl.tensor,  # None unless a pixel block puts zeros among the weights
    source: Layout,
    residual_layout: Layout,
    target: Layout,
    summed: tl.tensor,  # channels of a group
    produced: tl.tensor,
    epilogue: KernelEpilogue,
    walk: "tuple[WalkAxis, ...]",
    grid: Grid,
    places: "tuple[Digit, ...]",  # of a strip's index: each outer axis, and the last
    strip_count: tl.tensor,
    WARPS: tl.constexpr,
    BLOCK_N: tl.constexpr,  # produced channels, times the pixels of a block
    K_RUN: tl.constexpr,  # neighbours along K that share a row of taps
    PIXEL_BLOCK: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,  # of the source
    VECTOR: tl.constexpr,  # channels that a lane stores at once; 0 if it stores pixels so
    UNROLL: tl.constexpr,
    TAPS: tl.constexpr,  # in a row
    CHUNKS: tl.constexpr,
    MACS: tl.constexpr,
    RESIDUAL_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Compute BLOCK_N channels of 16 strips in each warp.

    Layout: each activation is channels-first or channels-last.
    Tiles: one pixel of each strip [16, 16] @ weights [16, BLOCK_N], for each pixel and tap.
    Fast because: both activations move as whole vectors of their own memory order, with no copy; a
    loaded pixel serves every tap of its row; and no warp ever waits for another.
    """
    group = digit(tl.program_id(0), grid.group)
    first_strip = digit(tl.program_id(0), grid.m_tile) * (WARPS * 16)
    n_tile = digit(tl.program_id(0), grid.n_tile)
    matrix = group * grid.n_tile.radix.value + n_tile
    filters += matrix.to(tl.int64) * grid.k_steps * (TAPS * 16 * BLOCK_N)

    # A lane loads four of a step's 16 values along K, in each of two strips.
    apart: tl.constexpr = 4 if CHANNELS_FIRST else 1
    value, warp, quad, member = registers.roles(2 * apart, WARPS)
    index = first_strip + warp * 16 + value // apart * 8 + quad
    pixels, strip = strips.split_index(index, places)
    k = member * 4 + value % apart

    acc = (tl.zeros((WARPS, 16, BLOCK_N), tl.float32),) * len(MACS)
    await_previous(CHAINED)
    if alarm is not None:
        admit_next(CHAINED)
    tl.assume(grid.k_steps > 0)
    for step in tl.range(grid.k_steps, loop_unroll_factor=UNROLL):
        shifts, runs = every_tap(step * 16 // K_RUN + k // K_RUN, walk)[1:]
        channel = runs * K_RUN + step * 16 % K_RUN + k % K_RUN
        live = (index < strip_count) & (channel < summed)
        channel += group * summed
        if not CHANNELS_FIRST:
            channel = tl.multiple_of(channel, [4, 4]) + tl.arange(0, 4)[None, :]
        where = (channel, strips.shifted(pixels, shifts, walk), strip, live)
        values = strips.load(activations, source, where, CHUNKS, activations.dtype.element_ty)
        inputs = ()
        for i in tl.static_range(len(values)):
            held = values[i]
            if CHANNELS_FIRST:
                held = held.reshape(2, 4, WARPS * 32).permute(0, 2, 1).reshape(WARPS * 64, 4)
            inputs += (registers.operand(held, WARPS, False),)
        weights = ()
        for tap in tl.static_range(TAPS):
            start = filters + (step * TAPS + tap) * (16 * BLOCK_N)
            weights += (_load_weights(start, BLOCK_N, WARPS),)
        updated = ()
        for i in tl.static_range(len(MACS)):
            total = acc[i]
            for j in tl.static_range(len(MACS[i])):
                total = tl.dot(inputs[MACS[i][j][1]], weights[MACS[i][j][0]], total)
            updated += (total,)
        acc = updated

    if alarm is not None:  # a NaN or Inf in a strip reaches all of N, so one column will do
        raise_unless_finite(alarm, sum_of(registers.lane_columns(sum_of(acc))[:2]))

    stored: tl.constexpr = VECTOR if VECTOR else PIXEL_BLOCK[len(walk)]
    warp, m, channel = registers.accumulator_roles(16, BLOCK_N, stored, WARPS)
    index = first_strip + warp * 16 + m
    pixels, strip = strips.split_index(index, places)
    channel = (n_tile * (BLOCK_N // stored) + channel) * max(VECTOR, 1)
    row = ()
    for i in tl.static_range(len(walk) - 1, -1, -1):
        row = (pixels[i] * PIXEL_BLOCK[i] + channel % PIXEL_BLOCK[i],) + row
        channel //= PIXEL_BLOCK[i]
    live = (index < strip_count) & (channel < produced)
    channel += group * produced
    if VECTOR:
        channel += tl.arange(0, VECTOR)[None, :]
    totals = ()
    for i in tl.static_range(len(MACS)):
        total = registers.by_lane(acc[i], stored)
        totals += (total,) if VECTOR else registers.columns_of(total)
    where = (channel, row, strip, live)
    dtype: tl.constexpr = result.dtype.element_ty
    results = strips.with_epilogue(
        totals, bias, scale, residual, epilogue, residual_layout, where, RESIDUAL_CHUNKS, dtype
    )
    strips.store(result, target, where, results, not VECTOR)


@triton.jit
def _load_weights(start: tl.tensor, BLOCK_N: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """One tap's [16, BLOCK_N] tile for each warp. A lane holds four rows of each eighth column."""
    width: tl.constexpr = registers.vector_width(BLOCK_N // 2, start.dtype.element_ty)
    value, _, quad, member = registers.roles(BLOCK_N // 2 // width, WARPS)
    start += (value * 32 + quad * 4 + member) * width
    packed = tl.load(start + tl.arange(0, width)[None, :])
    packed = packed.reshape(BLOCK_N // 2 // width, WARPS * 32, width // 4, 4).permute(0, 2, 1, 3)
    return registers.operand(packed.reshape(BLOCK_N * WARPS * 4, 4), WARPS, False).permute(0, 2, 1)


def block_walks(product: Product, pixel_block: tuple[int, ...]) -> list[Walk]:
    """From pixel blocks to the source. One that covers an outer axis skips that axis's padding."""
    walks = list(map(Walk.in_blocks, product.walks, pixel_block, product.target.shape[BATCH:]))
    for axis, size in enumerate(product.source.shape[BATCH:-1]):
        if pixel_block[axis] > 1:  # rounded, so that few sizes compile a kernel of their own
            walks[axis] = walks[axis].trimmed(round_up(size, 8))
    return walks


def k_run_and_steps(product: Product, outer: Sequence[Walk]) -> tuple[int, int]:
    """The kernel's K_RUN, and the steps that then cover K.

    A run shares its checks of the edges, so it is as long as adds no step. Channels-last, it fills
    a step at least: each further row in a step would double the cache lines that a load touches.
    """
    rows = math.prod(walk.taps for walk in outer)
    runs = (64, 32, 16) if strips.channel_vector(product.source) else (16, 8, 4, 2, 1)
    steps = {run: ceil_div(round_up(product.depth, run) * rows, BLOCK_K) for run in runs}
    return min(steps.items(), key=lambda option: option[1])


def stored_channels(product: Product, pixel_block: tuple[int, ...], block_n: int) -> int:
    """That a lane stores at once, or 0 if it stores channels-first."""
    vector = min(strips.channel_vector(product.target), block_n // 4)
    return vector if math.prod(pixel_block) == 1 else 0


def lower(recorder: Recorder, layer: LayerViews, tiles: StripTiles) -> None:
    product, length, block = Product.unstaged(layer), tiles.strip_length, tiles.pixel_block
    source, loaded = ungrouped(product.source), strips.channel_vector(product.source)
    if not loaded:
        source = strips.in_order(recorder, source, channels_first=True)
    target = result = ungrouped(product.target)
    stored = stored_channels(product, block, tiles.block_n)
    if not (stored or strips.pixels_are_inner(result)):
        target = recorder.scratch(result.shape, result.dtype)
    *outer, walk = walks = block_walks(product, block)
    epilogue = layer.epilogue.reshaped(ungrouped)
    terms = strips.arguments_of_epilogue(recorder, epilogue, length * block[-1], stored)

    if math.prod(block) > 1:  # each result has zeros for the rows that only others read
        arm(recorder, layer)
    k_run, steps = k_run_and_steps(product, outer)
    unrolls = steps <= _MOST_UNROLLED_STEPS
    n_tiles = ceil_div(product.rows * math.prod(block), tiles.block_n)
    filters = _packed(recorder, product, walks, tiles, (n_tiles, steps), k_run)

    counts = strips.count_strips(walks, length)
    grid = (product.groups, ceil_div(math.prod(counts), tiles.resources.warps * BLOCK_M), n_tiles)
    layout = Layout.of(source, length * walk.stride, loaded)
    chunks, macs = layout.tables([list(enumerate(walk.pixels_read(i))) for i in range(length)])
    recorder.launch(
        conv_strip_gemm,
        math.prod(grid),
        tiles.resources,
        early=True,
        activations=source,
        filters=filters,
        result=target,
        alarm=recorder.alarm and recorder.alarm.words,
        source=layout,
        target=Layout.of(target, length * block[-1], stored),
        summed=Int(product.depth, max(loaded, 1)),
        produced=Int(product.rows, max(stored, 1)),
        walk=tuple(each.axis() for each in outer),
        grid=Grid._make((*digits(grid), Const(steps) if unrolls else steps)),
        places=digits(counts),
        strip_count=math.prod(counts),
        WARPS=tiles.resources.warps,
        BLOCK_N=tiles.block_n,
        K_RUN=k_run,
        PIXEL_BLOCK=Table(block),
        CHANNELS_FIRST=not loaded,
        VECTOR=stored,
        UNROLL=steps if unrolls else 1,
        TAPS=walk.taps,
        CHUNKS=chunks,
        MACS=macs,
        **terms,
    )
    if target is not result:
        copy(recorder, target, result)


class BlockAxis(NamedTuple):
    """Pixel `b` of a block meets its row `r` at tap `(start + r * ahead - b * back) / dilation`."""

    pixels: Const
    rows: Const
    start: int
    ahead: int
    back: int
    dilation: Const
    taps: Const
    pitch: Scalar


@triton.jit
def pack_fragments(
    filters: tl.tensor,
    packed: tl.tensor,
    pitches: tl.tuple,  # of groups, produced channels and summed channels
    axes: "tuple[BlockAxis, ...]",
    places: "tuple[Digit, ...]",  # of a tile: its group, its place along N and along K, its tap
    tiles: tl.tensor,
    produced: tl.tensor,  # channels of a group
    summed: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,  # as in `conv_strip_gemm`, and so is the next
    K_RUN: tl.constexpr,
    STORED: tl.constexpr,  # neighbours along N that one lane should end up with
    CHAINED: tl.constexpr,
) -> None:
    """Write TILES tiles of [16, BLOCK_N] weights, zeros included, as `_load_weights` reads them."""
    admit_next(CHAINED)
    index = tl.arange(0, TILES * 16 * BLOCK_N)
    tile = tl.program_id(0) * TILES + index // (16 * BLOCK_N)
    width: tl.constexpr = registers.vector_width(BLOCK_N // 2, packed.dtype.element_ty)
    lane = index // width % 32
    held = index % (16 * BLOCK_N) // (32 * width) * width + index % width
    k = digit(tile, places[2]) * 16 + lane % 4 * 4 + held % 4
    n = digit(tile, places[1]) * BLOCK_N
    n += registers.place_in_runs(held // 4 * 8 + lane // 4, STORED)

    rest = k // K_RUN * axes[len(axes) - 1].rows + digit(tile, places[3])
    offsets = digit(tile, places[0]) * pitches[0]
    inside = tile < tiles
    for i in tl.static_range(len(axes) - 1, -1, -1):
        reach = axes[i].start + rest % axes[i].rows * axes[i].ahead
        reach -= n % axes[i].pixels * axes[i].back
        tap = reach // axes[i].dilation
        inside &= (reach >= 0) & (tap * axes[i].dilation == reach) & (tap < axes[i].taps)
        offsets += tap * axes[i].pitch
        rest //= axes[i].rows
        n //= axes[i].pixels
    channel = rest * K_RUN + k % K_RUN
    inside &= (n < produced) & (channel < summed)
    weights = tl.load(filters + (offsets + n * pitches[1] + channel * pitches[2]), inside, 0.0)
    packed += tl.program_id(0).to(tl.int64) * (TILES * 16 * BLOCK_N)
    tl.store(packed + index, weights, tile < tiles)


def _packed(
    recorder: Recorder,
    product: Product,
    walks: list[Walk],
    tiles: StripTiles,
    counts: tuple[int, int],
    k_run: int,
) -> View:
    """A tile of weights for each group, each of `counts` along N and K, and each tap."""
    weight = product.weight.flatten(1, 3)  # (group, produced, summed, *taps)
    shape = (product.groups, *counts, walks[-1].taps)
    packed = recorder.scratch((*shape, BLOCK_K * tiles.block_n), weight.dtype)
    weight_pitches = pitches(weight, None)
    axes = zip(product.walks, walks, tiles.pixel_block, weight_pitches[3:], strict=True)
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
                pixels=Const(pixels),
                rows=Const(blocks.taps),
                start=blocks.offset * walk.phases - walk.offset,
                ahead=blocks.dilation * walk.phases,
                back=walk.stride,
                dilation=Const(walk.dilation),
                taps=Const(walk.taps),
                pitch=pitch,
            )
            for walk, blocks, pixels, pitch in axes
        ),
        places=digits(shape),
        tiles=math.prod(shape),
        produced=product.rows,
        summed=product.depth,
        TILES=together,
        BLOCK_N=tiles.block_n,
        K_RUN=k_run,
        STORED=stored_channels(product, tiles.pixel_block, tiles.block_n) or tiles.pixel_block[-1],
    )
    return packed
