"""Tile shapes for the strip GEMMs, ranked by a model of their time.

The model's figures are fitted to `benchmarks/sweep.py` on Hopper.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convolt.algorithms.layer import Layer
from convolt.algorithms.lowering import strip_gemm, strip_weight_grad
from convolt.algorithms.lowering.planes import channel_vector, has_planes, planar_vector
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import LINE_BYTES
from convolt.algorithms.lowering.strip_gemm import StripTiles
from convolt.algorithms.lowering.strip_weight_grad import StripPanels
from convolt.kernels.gpu.strips import chunks_of
from convolt.kernels.gpu.walks import Walk
from convolt.problems.conv import Pass
from convolt.problems.device import Device
from convolt.problems.integers import ceil_div, next_power_of_2
from convolt.runtime.compiler import Resources
from convolt.runtime.view import BATCH, View

_WARPS = 4
_WIDEST_BLOCK = 32  # columns that a block's rows may fill
_MOST_SUMS = 128  # of a lane
_MOST_UPDATES = 1024  # of them in a step; with more, the weights crowd them out of registers
_MOST_PRODUCTS = 128  # that a step unrolls; more compile slowly
_MOST_REGISTERS = 255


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

    @property
    def resources(self) -> Resources:
        fitting = 2**16 // (32 * _WARPS * min(self.registers, _MOST_REGISTERS))
        return Resources(_WARPS, 1, min(int(fitting), 5))


class _Loads(NamedTuple):
    """Those of one line of one strip."""

    total: float
    registers: float
    cells: int

    @classmethod
    def of(cls, view: View, walk: Walk, cells: int, channels: int = 0) -> "_Loads":
        """From planes, or as a share of the loads of so many `channels`."""
        read = {cell for pixel in range(cells) for cell in walk.cells_read(pixel)}
        itemsize = view.dtype.itemsize
        if channels:
            return cls(len(read) / channels, len(read) * itemsize / 4, len(read))
        chunks = chunks_of(read, math.gcd(planar_vector(view), cells * walk.stride))[0].rows
        return cls(len(chunks), sum(ceil_div(n * itemsize, 4) for _, n in chunks), len(read))


def timed_shapes(layer: Layer, device: Device) -> Iterator[tuple[StripTiles | StripPanels, float]]:
    """Every shape that suits the layer, with its likely time in clocks."""
    sums_pixels = layer.computes is Pass.WEIGHT_GRAD
    moved = (layer.input.numel + layer.output.numel) * layer.input.dtype.itemsize
    for shape, work in _panels(layer, device) if sums_pixels else _tiles(layer):
        yield shape, _clocks(work, moved, _WEIGHT_GRAD if sums_pixels else _FORWARD, device)


def _clocks(work: _Work, moved_bytes: int, weights: _Weights, device: Device) -> float:
    """The limits partly overlap, so they add as squares."""
    warps = work.warps / device.processors
    instructions = work.steps * work.instructions + work.end_instructions
    waves = math.ceil(warps / (_WARPS * work.resources.resident))
    limits = (
        moved_bytes / device.processors / _MEMORY_BYTES,
        warps * work.steps * work.products * weights.product,
        warps * (work.steps * work.lines + work.stored_lines) * weights.line,
        warps * instructions * weights.instruction,
        waves * (work.steps * weights.wait + instructions * weights.alone),
    )
    spilling = max(work.registers / _MOST_REGISTERS, 1) ** 2
    return math.hypot(*limits) * spilling + work.scratch_bytes * weights.scratch_byte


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


def _tiles(layer: Layer) -> Iterator[tuple[StripTiles, _Work]]:
    product, itemsize = Product.unstaged(layer), layer.input.dtype.itemsize
    phases = product.walks[-1].phases
    walk = product.walks[-1].in_blocks(phases, product.target.shape[-1])
    loaded = min(channel_vector(product.source), 4)
    strips = {
        cells: _Loads.of(product.source, walk, cells, loaded)
        for cells in (1, 2, 4, 8, 16)
        if cells == 1 or (cells * phases * itemsize <= 32 and cells * walk.taps <= _MOST_PRODUCTS)
    }
    vector = planar_vector(product.target)
    for block in _blocks(product.walks[:-1], product.rows * phases):
        outer = strip_gemm.block_walks(product, (*block, phases))[:-1]
        steps = strip_gemm.count_steps(product.depth, math.prod(each.taps for each in outer))
        needed = product.rows * math.prod(block) * phases
        for cells, columns in itertools.product(strips, _widths(needed, max(8, 4 * phases))):
            loads, sums, stored = strips[cells], cells * columns // 2, cells * phases
            if sums > _MOST_SUMS or sums * walk.taps > _MOST_UPDATES:
                continue
            matrices = product.groups * ceil_div(needed, columns)
            count = math.prod(each.pixels for each in outer) * ceil_div(walk.pixels, cells)
            products = cells * walk.taps * columns * itemsize / 16
            spread = 2 if loaded else max(8 * cells * walk.stride * itemsize / LINE_BYTES, 1)
            stores = columns // 2 // phases * ceil_div(stored, vector)
            # Where a strip takes several stores, Triton deals its cells out to lanes anew.
            dealt = stores if stored > vector else 0
            stored_lines, staged = 4 * stores, _staged_bytes(product.target)
            if channels := strip_gemm.stored_channels(product, (*block, phases), columns):
                stores = sums // channels
                stored_lines, dealt, staged = 8 * stores, 0, 0
            summing = sums * (1.05 if steps > 1 else 0.4) + 5.5 * loads.registers + columns / 3 + 58
            work = _Work(
                warps=matrices * ceil_div(count, strip_gemm.WARP_STRIPS),
                steps=steps,
                products=products,
                lines=32 * loads.total * spread + walk.taps * columns * itemsize / 8,
                instructions=products + 32 * loads.total + loads.cells * itemsize**2 + 60,
                stored_lines=stored_lines,
                end_instructions=250 + 2 * sums + 12 * stores + 15 * dealt,
                registers=max(summing, 0.6 * sums + 2 * dealt + 40),
                scratch_bytes=matrices * steps * walk.taps * 16 * columns * itemsize + staged,
            )
            yield StripTiles(cells, columns, (*block, phases), work.resources), work


def _panels(layer: Layer, device: Device) -> Iterator[tuple[StripPanels, _Work]]:
    itemsize = layer.input.dtype.itemsize
    can_swap = all(slide.stride == 1 for slide in layer.slides)
    for swaps in (False, True) if can_swap and layer.out_channels < layer.in_channels else (False,):
        turned = strip_weight_grad.swapped(layer) if swaps else layer
        *outer, walk = map(Walk.forward, turned.slides)
        strips = {
            cells: _Loads.of(turned.input, walk, cells)
            for cells in (4, 8, 16)
            if cells * itemsize <= 32
        }
        for block in _blocks(outer, turned.out_channels):
            windows = strip_weight_grad.block_walks(outer, block)
            outputs = turned.out_channels * math.prod(block)
            inputs = turned.in_channels * math.prod(each.taps for each in windows)
            shapes = itertools.product(strips, _widths(outputs, 16), _widths(inputs, 8))
            for cells, rows, columns in shapes:
                right, sums = strips[cells], rows * columns * walk.taps // 32
                if sums > _MOST_SUMS:
                    continue
                loaded = strip_weight_grad.loaded_channels(turned, block, rows)
                left = _Loads.of(turned.output, Walk(1), cells, loaded)
                staged = _staged_bytes(turned.input) + _staged_bytes(turned.output) * (not loaded)
                tiles = layer.groups * ceil_div(outputs, rows) * ceil_div(inputs, columns)
                count = math.prod(each.pixels for each in windows) * ceil_div(walk.pixels, cells)
                products = sums * cells * itemsize / 32
                loads = (rows * left.total + columns * right.total) / 8
                held = (rows * left.registers + columns * right.registers) / 8
                work = _Work(
                    warps=0,
                    steps=0,
                    products=products,
                    lines=8 * loads - 4 * cells * bool(loaded),
                    instructions=products * 3 + 4 * loads + rows + columns + 50,
                    stored_lines=8 * sums,
                    end_instructions=200 + 6 * sums,
                    registers=1.15 * sums + 0.7 * held + (rows + columns) / 2 + 27,
                    scratch_bytes=0,
                )
                splits = strip_weight_grad.count_splits(tiles, count, work.resources, device)
                work = work._replace(
                    warps=tiles * splits,
                    steps=ceil_div(count, splits * strip_weight_grad.WARP_STRIPS),
                    scratch_bytes=splits * layer.groups * outputs * inputs * walk.taps * 4 + staged,
                )
                yield StripPanels(cells, rows, columns, block, swaps, work.resources), work
