"""Tile shapes for the strip GEMMs, ranked by a model of their time.

The counts of instructions and registers are estimates of what the compiled kernels hold. Their
weights are fitted to `benchmarks/sweep.py` on an H100 and an H200.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convolt.convolution.gemm.product import Product
from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.strip_gemm import forward, wgrad
from convolt.convolution.strip_gemm.forward import StripTiles
from convolt.convolution.strip_gemm.wgrad import StripPanels
from convolt.convolution.strips import channel_vector, channels_first_vector, chunks_of, has_planes
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div, next_power_of_2
from convolt.core.views import BATCH, LINE_BYTES, View
from convolt.device.gpu.walks import Walk
from convolt.runtime.compiler import Resources

_WARPS = 4
_WIDEST_BLOCK = 32  # columns that a block's rows may fill
_MOST_SUMS = 128  # of a lane
_MOST_UPDATES = 1024  # of them in a step; with more, the weights crowd them out of registers
_MOST_PRODUCTS = 128  # that a step unrolls; more compile slowly
_MOST_REGISTERS = 255
_MOST_RESIDENT = 5
_STRIP_BYTES = 32  # at most


class _Weights(NamedTuple):
    product: float  # clocks of a processor for one tensor-core instruction
    line: float  # and to look one line up in the L1 cache
    instruction: float  # and to issue any instruction
    wait: float  # clocks of a warp, for a step's loads
    alone: float  # and for one instruction, while it has a scheduler to itself
    scratch_byte: float  # clocks of the whole GPU


_FORWARD = _Weights(1.0, 0.75, 0.14, 1400, 2.8, 0.003)
_WEIGHT_GRAD = _Weights(1.1, 0.7, 0.25, 500, 4.0, 0.003)
_MEMORY_BYTES = 13  # that one processor moves in a clock


class _Work(NamedTuple):
    """Of each warp."""

    warps: int
    steps: int
    products: float  # in a step, as are the next two
    lines: float
    instructions: float
    stored_lines: float  # once, as is the next
    end_instructions: float
    registers: float
    scratch_bytes: int  # of all warps


class _Loads(NamedTuple):
    """Those of one line of one strip."""

    total: float
    registers: float
    cells: int

    @classmethod
    def of(cls, view: View, walk: Walk, cells: int, channels: int = 0) -> "_Loads":
        """From planes, or as a share of the loads of so many `channels`."""
        read = {cell for pixel in range(cells) for cell in walk.pixels_read(pixel)}
        itemsize = view.dtype.itemsize
        if channels:
            return cls(len(read) / channels, len(read) * itemsize / 4, len(read))
        chunks = chunks_of(read, math.gcd(channels_first_vector(view), cells * walk.stride))[0].rows
        return cls(len(chunks), sum(ceil_div(n * itemsize, 4) for _, n in chunks), len(read))


def timed_shapes(
    layer: LayerViews, device: Device
) -> Iterator[tuple[StripTiles | StripPanels, float]]:
    """Every shape that suits the layer, with its likely time in clocks."""
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    moved = (layer.input.numel + layer.output.numel) * layer.input.dtype.itemsize
    for shape, work in _panels(layer, device) if sums_pixels else _tiles(layer):
        yield shape, _clocks(work, moved, _WEIGHT_GRAD if sums_pixels else _FORWARD, device)


def _clocks(work: _Work, moved_bytes: int, weights: _Weights, device: Device) -> float:
    """The limits partly overlap, so they add as squares."""
    warps = work.warps / device.sm_count
    instructions = work.steps * work.instructions + work.end_instructions
    waves = math.ceil(warps / (_WARPS * _resources(work.registers).blocks_per_sm))
    limits = (
        moved_bytes / device.sm_count / _MEMORY_BYTES,
        warps * work.steps * work.products * weights.product,
        warps * (work.steps * work.lines + work.stored_lines) * weights.line,
        warps * instructions * weights.instruction,
        waves * (work.steps * weights.wait + instructions * weights.alone),
    )
    spilling = max(work.registers / _MOST_REGISTERS, 1) ** 2
    return math.hypot(*limits) * spilling + work.scratch_bytes * weights.scratch_byte


def _resources(registers: float) -> Resources:
    fitting = int(2**16 // (32 * _WARPS * min(registers, _MOST_REGISTERS)))
    return Resources(_WARPS, blocks_per_sm=min(fitting, _MOST_RESIDENT))


def _blocks(walks: Sequence[Walk], channels: int) -> list[tuple[int, ...]]:
    """Blocks hold whole strides, and more of them only where rows share their taps."""
    lengths = [
        [walk.phases << bits for bits in range(6) if 1 << bits < 2 * walk.pixels]
        if walk.taps > 1 and walk.dilation == 1
        else [walk.phases]
        for walk in walks
    ]
    most = max(_WIDEST_BLOCK // channels, math.prod(walk.phases for walk in walks))
    return [block for block in itertools.product(*lengths) if math.prod(block) <= most]


def _staged_bytes(view: View) -> int:
    return 0 if has_planes(view.flatten(0, BATCH)) else view.numel * view.dtype.itemsize


def _widths(needed: int, least: int) -> list[int]:
    widest = max(next_power_of_2(needed), least)
    return [width for width in (8, 16, 32, 64) if least <= width <= widest]


def _strip_lengths(cell_bytes: int, least: int) -> list[int]:
    return [n for n in (1, 2, 4, 8, 16) if n == least or least < n <= _STRIP_BYTES // cell_bytes]


def _tiles(layer: LayerViews) -> Iterator[tuple[StripTiles, _Work]]:
    product = Product.unstaged(layer)
    phases = product.walks[-1].phases
    for outer_block in _blocks(product.walks[:-1], product.rows * phases):
        block = (*outer_block, phases)
        walks = forward.block_walks(product, block)
        widths = _widths(product.rows * math.prod(block), max(8, 4 * phases))
        for cells in _strip_lengths(phases * layer.input.dtype.itemsize, 1):
            products = cells * walks[-1].taps
            loads = _Loads.of(
                product.source, walks[-1], cells, min(channel_vector(product.source), 4)
            )
            for columns in widths if products <= _MOST_PRODUCTS else ():
                if cells * columns <= 2 * _MOST_SUMS and products * columns <= 2 * _MOST_UPDATES:
                    work = _tile_work(product, walks, loads, cells, columns, block)
                    yield StripTiles(cells, columns, block, _resources(work.registers)), work


def _tile_work(
    product: Product,
    walks: Sequence[Walk],
    loads: _Loads,
    cells: int,
    columns: int,
    block: tuple[int, ...],
) -> _Work:
    *outer, walk = walks
    itemsize, sums = product.source.dtype.itemsize, cells * columns // 2
    steps = forward.run_and_steps(product, outer)[1]
    matrices = product.groups * ceil_div(product.rows * math.prod(block), columns)
    strips = math.prod(each.pixels for each in outer) * ceil_div(walk.pixels, cells)
    products = cells * walk.taps * columns * itemsize / 16
    spread = max(8 * cells * walk.stride * itemsize / LINE_BYTES, 1)
    spread = 2 if channel_vector(product.source) else spread

    if channels := forward.stored_channels(product, block, columns):
        stores = sums // channels
        stored_lines, dealt, staged = 8 * stores, 0, 0
    else:
        pieces = ceil_div(cells * block[-1], channels_first_vector(product.target))
        stores = columns // 2 // block[-1] * pieces
        stored_lines, staged = 4 * stores, _staged_bytes(product.target)
        dealt = stores if pieces > 1 else 0  # Triton deals such a strip's cells out to lanes anew
    summing = sums * (1.05 if steps > 1 else 0.4) + 5.5 * loads.registers + columns / 3 + 58
    return _Work(
        warps=matrices * ceil_div(strips, forward.WARP_STRIPS),
        steps=steps,
        products=products,
        lines=32 * loads.total * spread + walk.taps * columns * itemsize / 8,
        instructions=products + 32 * loads.total + loads.cells * itemsize**2 + 60,
        stored_lines=stored_lines,
        end_instructions=250 + 2 * sums + 12 * stores + 15 * dealt,
        registers=max(summing, 0.6 * sums + 2 * dealt + 40),
        scratch_bytes=matrices * steps * walk.taps * 16 * columns * itemsize + staged,
    )


def _panels(layer: LayerViews, device: Device) -> Iterator[tuple[StripPanels, _Work]]:
    may_gain = layer.can_swap and layer.out_channels < layer.in_channels
    for swaps in (False, True) if may_gain else (False,):
        turned = layer.swapped() if swaps else layer
        *outer, walk = map(Walk.forward, turned.slides)
        for block in _blocks(outer, turned.out_channels):
            walks = [*wgrad.block_walks(outer, block), walk]
            outputs, inputs = wgrad.count_lines(turned, walks[:-1], block)
            for cells in _strip_lengths(layer.input.dtype.itemsize, 4):
                loads = _Loads.of(turned.input, walk, cells)
                for tile in itertools.product(_widths(outputs, 16), _widths(inputs, 8)):
                    if math.prod(tile) * walk.taps <= 32 * _MOST_SUMS:
                        work = _panel_work(turned, walks, loads, cells, tile, block, device)
                        yield (
                            StripPanels(cells, *tile, block, swaps, _resources(work.registers)),
                            work,
                        )


def _panel_work(
    layer: LayerViews,
    walks: Sequence[Walk],
    right: _Loads,
    cells: int,
    tile: tuple[int, int],
    block: tuple[int, ...],
    device: Device,
) -> _Work:
    (*windows, walk), (rows, columns) = walks, tile
    loaded = wgrad.loaded_channels(layer, block, rows)
    left = _Loads.of(layer.output, Walk(1), cells, loaded)
    sums = rows * columns * walk.taps // 32
    products = sums * cells * layer.input.dtype.itemsize / 32
    loads = (rows * left.total + columns * right.total) / 8
    held = (rows * left.registers + columns * right.registers) / 8
    registers = 1.15 * sums + 0.7 * held + (rows + columns) / 2 + 27

    outputs, inputs = wgrad.count_lines(layer, windows, block)
    tiles = layer.groups * ceil_div(outputs, rows) * ceil_div(inputs, columns)
    strips = math.prod(each.pixels for each in windows) * ceil_div(walk.pixels, cells)
    splits = wgrad.count_splits(tiles, strips, _resources(registers), device)
    staged = _staged_bytes(layer.input) + (0 if loaded else _staged_bytes(layer.output))
    return _Work(
        warps=tiles * splits,
        steps=ceil_div(strips, splits * wgrad.WARP_STRIPS),
        products=products,
        lines=8 * loads - (4 * cells if loaded else 0),
        instructions=products * 3 + 4 * loads + rows + columns + 50,
        stored_lines=8 * sums,
        end_instructions=200 + 6 * sums,
        registers=registers,
        scratch_bytes=splits * layer.groups * outputs * inputs * walk.taps * 4 + staged,
    )
