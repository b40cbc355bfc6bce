"""Tile shapes for the strip GEMMs, ranked by a model of their time, and their lowering.

The counts of instructions and registers are estimates of what the compiled kernels hold. Their
costs are fitted to `benchmarks/sweep.py` on an H100 and an H200.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from convolt.convolution.gemm.product import Product
from convolt.convolution.layer import LayerViews, ungrouped
from convolt.convolution.problem import Pass
from convolt.convolution.strip_gemm import forward, wgrad
from convolt.convolution.strip_gemm.forward import StripTiles
from convolt.convolution.strip_gemm.wgrad import StripWgradTiles
from convolt.convolution.strips import channel_vector, chunks_of, count_strips, pixels_are_inner
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div, next_power_of_2
from convolt.core.views import ALIGNMENT, LINE_BYTES, View
from convolt.device.gpu.walks import Walk
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

_WARPS = 4
_MOST_BLOCK_CHANNELS = 32  # that a pixel block's rows may make
_MOST_ACCUMULATORS = 128  # of a lane
_MOST_UPDATES = 1024  # of them in a step; with more, the weights crowd them out of registers
_MOST_DOTS = 128  # that a step unrolls; more compile slowly
_MOST_REGISTERS = 255
_MOST_BLOCKS_PER_SM = 5
_MOST_STRIP_BYTES = 32
_BYTES_PER_CLOCK = 13  # that one SM moves to or from memory


class _Costs(NamedTuple):
    mma: float  # clocks of an SM for one tensor-core instruction
    line: float  # and to look one line up in the L1 cache
    instruction: float  # and to issue any instruction
    wait: float  # clocks of a warp, for a step's loads
    alone: float  # and for one instruction, while it has a scheduler to itself
    scratch_byte: float  # clocks of the whole GPU


_FORWARD = _Costs(1.0, 0.75, 0.14, 1400, 2.8, 0.003)
_WGRAD = _Costs(1.1, 0.7, 0.25, 500, 4.0, 0.003)


class _Work(NamedTuple):
    """Of each warp."""

    warps: int
    steps: int
    mmas: float  # in a step, as are the next two
    lines: float
    instructions: float
    stored_lines: float  # once, as is the next
    end_instructions: float
    registers: float
    scratch_bytes: int  # of all warps


class _Loads(NamedTuple):
    """Those of one channel of one strip."""

    total: float
    registers: float
    pixels: int

    @classmethod
    def of(cls, view: View, walk: Walk, length: int, channels: int = 0) -> "_Loads":
        """Channels-first, or as a fraction of the loads of so many `channels`."""
        read = {pixel for each in range(length) for pixel in walk.pixels_read(each)}
        itemsize = view.dtype.itemsize
        if channels:
            return cls(len(read) / channels, len(read) * itemsize / 4, len(read))
        chunks = chunks_of(read, math.gcd(_pixel_vector(view), length * walk.stride)).rows
        return cls(len(chunks), sum(ceil_div(n * itemsize, 4) for _, n in chunks), len(read))


def candidates(recorder: Recorder, layer: LayerViews) -> dict[StripTiles | StripWgradTiles, float]:
    """Every shape that suits the layer, with its likely time in clocks."""
    layer, device = layer.nominal(), recorder.device
    moved = (layer.input.numel + layer.output.numel) * layer.input.dtype.itemsize
    is_wgrad = layer.computes is Pass.WEIGHT_GRAD
    found, costs = (_wgrad_tiles(layer, device), _WGRAD) if is_wgrad else (_tiles(layer), _FORWARD)
    return {tiles: _clocks(work, moved, costs, device) for tiles, work in found}


def lower(recorder: Recorder, layer: LayerViews, tiles: Any) -> None:
    (wgrad if layer.computes is Pass.WEIGHT_GRAD else forward).lower(recorder, layer, tiles)


def _clocks(work: _Work, moved_bytes: int, costs: _Costs, device: Device) -> float:
    """The limits partly overlap, so they add as squares."""
    warps = work.warps / device.sm_count
    instructions = work.steps * work.instructions + work.end_instructions
    waves = math.ceil(warps / (_WARPS * _resources(work.registers).blocks_per_sm))
    limits = (
        moved_bytes / device.sm_count / _BYTES_PER_CLOCK,
        warps * work.steps * work.mmas * costs.mma,
        warps * (work.steps * work.lines + work.stored_lines) * costs.line,
        warps * instructions * costs.instruction,
        waves * (work.steps * costs.wait + instructions * costs.alone),
    )
    spilling = max(work.registers / _MOST_REGISTERS, 1) ** 2
    return math.hypot(*limits) * spilling + work.scratch_bytes * costs.scratch_byte


def _tiles(layer: LayerViews) -> Iterator[tuple[StripTiles, _Work]]:
    product = Product.unstaged(layer)
    phases, vector = product.walks[-1].phases, min(channel_vector(product.source), 4)
    for outer_block in _pixel_blocks(product.walks[:-1], product.rows * phases):
        block = (*outer_block, phases)
        walks = forward.block_walks(product, block)
        widths = _widths(product.rows * math.prod(block), max(8, 4 * phases))
        for length in _strip_lengths(phases * layer.input.dtype.itemsize, 1):
            dots = length * walks[-1].taps
            loads = _Loads.of(product.source, walks[-1], length, vector)
            for block_n in widths if dots <= _MOST_DOTS else ():
                per_pixel = block_n // 2  # accumulators of a lane
                if length * per_pixel <= _MOST_ACCUMULATORS and dots * per_pixel <= _MOST_UPDATES:
                    work = _work(product, walks, loads, length, block_n, block)
                    yield StripTiles(length, block_n, block, _resources(work.registers)), work


def _work(
    product: Product,
    walks: Sequence[Walk],
    loads: _Loads,
    length: int,
    block_n: int,
    block: tuple[int, ...],
) -> _Work:
    *outer, walk = walks
    itemsize, acc = product.source.dtype.itemsize, length * block_n // 2
    steps = forward.k_run_and_steps(product, outer)[1]
    matrices = product.groups * ceil_div(product.rows * math.prod(block), block_n)
    strips = math.prod(count_strips(walks, length))
    mmas = length * walk.taps * block_n * itemsize / 16
    spread = max(8 * length * walk.stride * itemsize / LINE_BYTES, 1)
    spread = 2 if channel_vector(product.source) else spread

    if channels := forward.stored_channels(product, block, block_n):
        stores = acc // channels
        stored_lines, shuffled, staged = 8 * stores, 0, 0
    else:
        pieces = ceil_div(length * block[-1], _pixel_vector(product.target))
        stores = block_n // 2 // block[-1] * pieces
        stored_lines, staged = 4 * stores, _staged_bytes(product.target)
        shuffled = stores if pieces > 1 else 0  # Triton moves such a strip's pixels between lanes
    in_loop = acc * (1.05 if steps > 1 else 0.4) + 5.5 * loads.registers + block_n / 3 + 58
    return _Work(
        warps=matrices * ceil_div(strips, forward.BLOCK_M),
        steps=steps,
        mmas=mmas,
        lines=32 * loads.total * spread + walk.taps * block_n * itemsize / 8,
        instructions=mmas + 32 * loads.total + loads.pixels * itemsize**2 + 60,
        stored_lines=stored_lines,
        end_instructions=250 + 2 * acc + 12 * stores + 15 * shuffled,
        registers=max(in_loop, 0.6 * acc + 2 * shuffled + 40),
        scratch_bytes=matrices * steps * walk.taps * forward.BLOCK_K * block_n * itemsize + staged,
    )


def _wgrad_tiles(layer: LayerViews, device: Device) -> Iterator[tuple[StripWgradTiles, _Work]]:
    may_gain = layer.can_swap and layer.out_channels < layer.in_channels
    for swaps in (False, True) if may_gain else (False,):
        turned = layer.swapped() if swaps else layer
        *outer, walk = map(Walk.forward, turned.slides)
        for block in _pixel_blocks(outer, turned.out_channels):
            walks = [*wgrad.block_walks(outer, block), walk]
            m_size, n_size = wgrad.gemm_size(turned, walks[:-1], block)
            for length in _strip_lengths(layer.input.dtype.itemsize, 4):
                loads = _Loads.of(turned.input, walk, length)
                for tile in itertools.product(_widths(m_size, 16), _widths(n_size, 8)):
                    if math.prod(tile) * walk.taps <= 32 * _MOST_ACCUMULATORS:
                        work = _wgrad_work(turned, walks, loads, length, tile, block, device)
                        resources = _resources(work.registers)
                        yield StripWgradTiles(length, *tile, block, swaps, resources), work


def _wgrad_work(
    layer: LayerViews,
    walks: Sequence[Walk],
    right: _Loads,
    length: int,
    tile: tuple[int, int],
    block: tuple[int, ...],
    device: Device,
) -> _Work:
    (*outer, walk), (block_m, block_n) = walks, tile
    loaded = wgrad.loaded_channels(layer, block, block_m)
    left = _Loads.of(layer.output, Walk(1), length, loaded)
    acc = block_m * block_n * walk.taps // 32
    mmas = acc * length * layer.input.dtype.itemsize / 32
    loads = (block_m * left.total + block_n * right.total) / 8
    held = (block_m * left.registers + block_n * right.registers) / 8
    registers = 1.15 * acc + 0.7 * held + (block_m + block_n) / 2 + 27

    m_size, n_size = wgrad.gemm_size(layer, outer, block)
    tiles = layer.groups * ceil_div(m_size, block_m) * ceil_div(n_size, block_n)
    strips = math.prod(count_strips(walks, length))
    splits = wgrad.count_splits(tiles, strips, _resources(registers), device)
    staged = _staged_bytes(layer.input) + (0 if loaded else _staged_bytes(layer.output))
    return _Work(
        warps=tiles * splits,
        steps=ceil_div(strips, splits * wgrad.STEP_STRIPS),
        mmas=mmas,
        lines=8 * loads - (4 * length if loaded else 0),
        instructions=mmas * 3 + 4 * loads + block_m + block_n + 50,
        stored_lines=8 * acc,
        end_instructions=200 + 6 * acc,
        registers=registers,
        scratch_bytes=splits * layer.groups * m_size * n_size * walk.taps * 4 + staged,
    )


def _resources(registers: float) -> Resources:
    fitting = int(2**16 // (32 * _WARPS * min(registers, _MOST_REGISTERS)))
    return Resources(_WARPS, blocks_per_sm=min(fitting, _MOST_BLOCKS_PER_SM))


def _pixel_blocks(walks: Sequence[Walk], channels: int) -> list[tuple[int, ...]]:
    """They hold whole strides, and more of those only where rows share their taps."""
    lengths = [
        [walk.phases << bits for bits in range(6) if 1 << bits < 2 * walk.pixels]
        if walk.taps > 1 and walk.dilation == 1
        else [walk.phases]
        for walk in walks
    ]
    most = max(_MOST_BLOCK_CHANNELS // channels, math.prod(walk.phases for walk in walks))
    return [block for block in itertools.product(*lengths) if math.prod(block) <= most]


def _widths(needed: int, least: int) -> list[int]:
    widest = max(next_power_of_2(needed), least)
    return [width for width in (8, 16, 32, 64) if least <= width <= widest]


def _strip_lengths(pixel_bytes: int, least: int) -> list[int]:
    most = max(_MOST_STRIP_BYTES // pixel_bytes, least)
    return [length for length in (1, 2, 4, 8, 16) if least <= length <= most]


def _staged_bytes(view: View) -> int:
    """Of the copy that makes an activation of (group, channel, ...) channels-first."""
    return 0 if pixels_are_inner(ungrouped(view)) else view.numel * view.dtype.itemsize


def _pixel_vector(view: View) -> int:
    """Pixels in the widest access to it after that."""
    if pixels_are_inner(ungrouped(view)):
        return view.vector(-1)
    return math.gcd(view.shape[-1], ALIGNMENT // view.dtype.itemsize)
