"""Narrow layers, widened along the last axis until they fill the tensor cores.

A block of neighbouring cells of the result counts as further channels, under a banded weight. A
source with few channels likewise gives each block its window of cells as one run of channels. With
one channel a group, that is a Toeplitz matrix for each row of taps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from convolt.algorithms.epilogue import Epilogue
from convolt.algorithms.layer import KERNEL, Layer
from convolt.algorithms.lowering import gemm_launch, gemm_weight_grad
from convolt.algorithms.lowering.copies import copy, sum_axes
from convolt.algorithms.lowering.padding import written_out
from convolt.algorithms.lowering.panels import Panels
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.repair import arm, arm_for_overhang
from convolt.algorithms.lowering.slabs import slabs
from convolt.algorithms.lowering.staging import FEWEST_CHANNELS, readable, step_channels
from convolt.algorithms.lowering.tiles import STEP_CHANNELS, Tiles, fetch_clocks, timed_tiles
from convolt.kernels.gpu.targets import is_planar
from convolt.kernels.gpu.walks import Walk
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div, next_power_of_2, round_up
from convolt.problems.operand import ALIGNMENT
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_ROWS = 64  # of one tensor-core instruction
_STEPS = (64, 32, 16)  # channels that the GEMM sums at a time
_COPY_CLOCKS = 0.001  # for the whole GPU to fill one byte of scratch memory
_MOST_WHOLE_BYTES = 250_000_000  # of scratch; beside more, further launches hardly count


@dataclass(frozen=True)
class Bands:
    cells: int  # of a block
    tiling: Tiles | Panels


def candidates(program: Program, layer: Layer) -> dict[Bands, float]:
    layer = _readable(program, layer)
    clocks: dict[Bands, float] = {}
    for cells in _block_lengths(layer):
        trial = Program(program.device)
        tilings: Mapping[Any, float]
        if layer.computes is Pass.WEIGHT_GRAD:
            tilings = gemm_weight_grad.candidates(trial, _banded_layer(trial, layer, cells)[0])
            waiting = 0.0
        else:
            product = _banded_product(trial, layer, cells)[0]
            tilings = dict(timed_tiles(product, trial.device, tf32=layer.tf32))
            best = min(tilings, key=tilings.__getitem__)
            waiting = max(fetch_clocks(product, best, trial.device) - tilings[best], 0)
        extra = waiting + trial.scratch_bytes * _COPY_CLOCKS
        clocks |= {Bands(cells, tiling): time + extra for tiling, time in tilings.items()}
    return clocks


def lower(program: Program, layer: Layer, bands: Bands) -> None:
    layer = _readable(program, layer)
    if isinstance(bands.tiling, Panels):
        arm_for_overhang(program, layer, (1,) * (len(layer.slides) - 1) + (bands.cells,))
        banded, diagonals, bias_by_cell = _banded_layer(program, layer, bands.cells)
        has_bias = gemm_weight_grad.lower(program, banded, bands.tiling)
        sum_axes(program, diagonals, layer.weight)
        if has_bias and layer.bias_grad and bias_by_cell:
            sum_axes(program, bias_by_cell, layer.bias_grad.split(0, layer.out_channels))
        return
    arm(program, layer)
    trial = Program(program.device)
    _banded_product(trial, layer, bands.cells)
    for part in slabs(layer) if trial.scratch_bytes > _MOST_WHOLE_BYTES else [layer]:
        with program.temporary_scratch():
            product, result = _banded_product(program, part, bands.cells)
            gemm_launch.launch(program, product, bands.tiling, tf32=layer.tf32)
            if program.is_scratch(result):
                copy(program, result, Product.unstaged(part).target)


def _readable(program: Program, layer: Layer) -> Layer:
    return written_out(program, layer.simplified(keep_batch=True))


def _block_lengths(layer: Layer) -> list[int]:
    """Around those that fill a tile's rows. An input gradient's block holds whole strides."""
    transposed = layer.computes is Pass.INPUT_GRAD
    own = layer.input if transposed else layer.output
    unit = layer.slides[-1].stride if transposed else 1
    most = max(min(next_power_of_2(own.shape[-1]), _ROWS) // next_power_of_2(unit), 1)
    filling = _ROWS / next_power_of_2(own.shape[CHANNEL] * unit)
    counts = [int(filling * factor) for factor in (1, 2, 4, 0.5)] + [1, 2]
    return list(dict.fromkeys(unit * min(max(count, 1), most) for count in counts))


def _banded_product(program: Program, layer: Layer, cells: int) -> tuple[Product, View]:
    """The product of blocks, and its result in the shape of the layer's."""
    plain = Product.unstaged(layer)
    source, target, walk = plain.source, plain.target, plain.walks[-1]
    blocks = walk.spanned(cells, target.shape[-1]).trimmed(source.shape[-1])

    weight = plain.weight.flatten(1, 3).move(2, -1)  # (group, row, *taps, depth)
    walks = (*plain.walks[:-1], blocks)
    if walk.phases == 1 and _wants_windows(source):
        source, pitch = _windows(program, source, blocks)
        depth = source.shape[CHANNEL]
        band = _band(
            program, weight, walk, replace(blocks, taps=ceil_div(depth, pitch)), cells, pitch
        )
        band = band.flatten(band.rank - 2, band.rank).slice(-1, 0, depth).expand(band.rank - 2)
        walks = (*walks[:-1], Walk(blocks.pixels))
    else:
        band = _band(program, weight, walk, blocks, cells, weight.shape[-1])
    reuse = layer.taps * target.shape[CHANNEL]
    source, loader = readable(program, layer, source, walks, reuse, source.shape[BATCH:], {})
    result, in_blocks = _writable(program, target, cells)
    epilogue = layer.epilogue
    if in_blocks:
        band = _by_cell(program, band)
        epilogue = _epilogue_in_blocks(program, epilogue, target.shape[CHANNEL], cells)
    elif epilogue.residual and is_planar(result) and not is_planar(epilogue.residual):
        planes = program.scratch(result.shape, epilogue.residual.dtype)
        copy(program, epilogue.residual, planes)
        epilogue = replace(epilogue, residual=planes)
    return Product(source, loader, band.move(-1, 3), in_blocks or result, walks, epilogue), result


def _epilogue_in_blocks(program: Program, plain: Epilogue, channels: int, cells: int) -> Epilogue:
    residual = plain.residual and _in_blocks(plain.residual, cells)
    if plain.residual and not residual:
        buffer = _block_buffer(program, plain.residual, cells)
        copy(program, plain.residual, buffer)
        residual = _in_blocks(buffer, cells)
    return replace(plain, residual=residual, repeats=(cells, channels))


def _writable(program: Program, target: View, cells: int) -> tuple[View, View | None]:
    """The target or a buffer for it, and the same in blocks, if the GEMM should store it so.

    Blocks store as whole vectors. Otherwise a tile interleaves its cells, a power of two of them.
    """
    groups, *_, length = target.shape
    interleaves = cells.bit_count() == 1
    if cells == 1 or (interleaves and is_planar(target)):
        return target, None
    if in_blocks := _in_blocks(target, cells):
        return target, in_blocks
    if interleaves:  # with groups, the cells of one lie far apart
        return program.scratch(target.shape, target.dtype) if groups > 1 else target, None
    buffer = _block_buffer(program, target, cells)
    return buffer.slice(-1, 0, length), _in_blocks(buffer, cells)


def _block_buffer(program: Program, like: View, cells: int) -> View:
    groups, channels, *outer, length = like.shape
    shape = (groups, *outer, round_up(length, cells), channels)
    return program.scratch(shape, like.dtype).move(-1, CHANNEL)


def _by_cell(program: Program, band: View) -> View:
    """A band with one axis of rows, in the order (cell, row)."""
    source = band.move(2, 1)
    packed = program.scratch(source.shape, band.dtype)
    copy(program, source, packed)
    return packed.flatten(1, 3).expand(2)


def _band(program: Program, weight: View, walk: Walk, blocks: Walk, cells: int, depth: int) -> View:
    """Weights of (group, row, *taps, depth) as (group, row, cell, *taps of `blocks`, depth).

    Every cell has the same row of taps, shifted, so one copy between zeros serves them all.
    """
    first = blocks.offset * walk.phases - walk.offset
    before = ceil_div(max((cells - 1) * walk.stride - first, 0), walk.dilation)
    after = max(first + (blocks.taps - 1) * walk.phases, 0) // walk.dilation
    last = weight.rank - 2
    shape = (*weight.shape[:last], before + 1 + after, walk.dilation, depth)
    padded = program.scratch(shape, weight.dtype)
    copy(program, weight.expand(last + 1), padded, {last: (before, "zeros")})
    axes = ((cells, -walk.stride), (blocks.taps, walk.phases))
    band = padded.flatten(last, last + 2).unfold(last, before * walk.dilation + first, *axes)
    return band.move(last, 2)


def _wants_windows(source: View) -> bool:
    """Whether a cell's channels make short steps, or shortish ones and need a copy in any case."""
    step = _STEPS[0 if is_planar(source) else 1] * step_channels(source.dtype) // FEWEST_CHANNELS
    return source.shape[CHANNEL] % step != 0


def _in_blocks(view: View, cells: int) -> View | None:
    """With each block's (cell, channel) as its channels, if memory has them so."""
    blocks = view.split(-1, cells).move(-1, CHANNEL).merge(CHANNEL, CHANNEL + 2)
    return blocks if view.shape[-1] % cells == 0 else None


def _windows(program: Program, view: View, blocks: Walk) -> tuple[View, int]:
    """A copy in which each block's cells are one aligned run of channels, and a cell's pitch."""
    groups, channels, *outer, _ = view.shape
    unit = ALIGNMENT // view.dtype.itemsize
    pitch = channels
    while blocks.pixels > 1 and blocks.stride * pitch % unit:
        pitch += 1
    step = min(
        _STEPS, key=lambda step: ceil_div(blocks.taps * pitch, step) * (step + STEP_CHANNELS)
    )
    depth = round_up(blocks.taps * pitch, step)
    length = round_up((blocks.pixels - 1) * blocks.stride + ceil_div(depth, pitch), unit)
    staged = program.scratch((groups, *outer, length, pitch), view.dtype)
    copy(program, view, staged.move(-1, CHANNEL), {view.rank - 1: (-blocks.offset, "zeros")})
    rows = staged.flatten(staged.rank - 2, staged.rank)
    windows = rows.unfold(-1, 0, (blocks.pixels, blocks.stride * pitch), (depth, 1))
    return windows.move(-1, CHANNEL), pitch


def _banded_layer(program: Program, layer: Layer, cells: int) -> tuple[Layer, View, View | None]:
    """A layer whose weight is the whole band, and each cell's part of that and of its bias."""
    slide = layer.slides[-1]
    blocks = Walk.forward(slide).spanned(cells, slide.output_size)
    input, output = layer.input, layer.output
    in_pitch, out_pitch, taps = layer.in_channels, layer.out_channels, blocks.taps
    wide_slide = Slide(slide.size, blocks.pixels, taps, blocks.stride, 1, slide.before)
    if _wants_windows(input) or layer.in_channels < _STEPS[0]:  # as no panel is narrower
        input, in_pitch = _windows(program, input, blocks)
        wide_slide, taps = Slide(blocks.pixels, blocks.pixels), 1
    if in_blocks := _in_blocks(output, cells):
        output = in_blocks
    else:
        output, out_pitch = _windows(program, output, Walk(blocks.pixels, cells, stride=cells))

    kernel = layer.weight.shape[KERNEL:-1]
    shape = (layer.groups, output.shape[CHANNEL], *kernel, taps, input.shape[CHANNEL])
    band = program.scratch(shape, torch.promote_types(input.dtype, torch.float32))
    group_pitch, row_pitch, *tap_pitches, _, _ = band.strides
    cell_pitch = out_pitch * row_pitch + slide.stride * in_pitch
    strides = (cell_pitch, group_pitch, row_pitch, 1, *tap_pitches, slide.dilation * in_pitch)
    diagonals = replace(band, shape=(cells, *layer.weight.shape), strides=strides)
    bias = by_cell = None
    if layer.bias_grad:
        totals = program.scratch(shape[:2], band.dtype)
        bias = totals.flatten(0, 2)
        by_cell = totals.unfold(1, 0, (cells, out_pitch), (layer.out_channels, 1)).move(1, 0)
    banded = replace(layer, input=input, weight=band.move(-1, 2), output=output, bias_grad=bias)
    return banded.with_slides(len(layer.slides) - 1, 1, wide_slide), diagonals, by_cell
