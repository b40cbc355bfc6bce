"""Narrow layers, widened along the last axis until they fill the tensor cores.

A block of neighbouring cells of the result counts as further channels, under a banded weight. A
source with few channels likewise gives each block its window of cells as one run of channels. With
one channel a group, that is a Toeplitz matrix for each row of taps.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from convolt.convolution.gemm import forward, wgrad
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.staging import FEWEST_CHANNELS, readable, step_channels, written_out
from convolt.convolution.gemm.stores import is_channels_first
from convolt.convolution.gemm.tiles import STEP_CHANNELS, Tiles, fetch_clocks, timed_tiles
from convolt.convolution.gemm.wgrad import Panels
from convolt.convolution.layer import KERNEL, LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.repair import arm, arm_for_overhang
from convolt.core.algorithm import config_name
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Slide, ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.copy import copy, sum_axes
from convolt.device.gpu.walks import Walk
from convolt.runtime.recorder import Recorder

_ROWS = 64  # of one tensor-core instruction
_STEPS = (64, 32, 16)  # channels that the GEMM sums at a time
_COPY_CLOCKS = 0.001  # for the whole GPU to fill one byte of scratch memory
_MOST_WHOLE_BYTES = 250_000_000  # of scratch; beside more, further launches hardly count


_SLABS = 4
_FEWEST_SPANS = 8  # of a slab, since each copies its neighbours' edges again


@dataclass(frozen=True)
class Bands:
    cells: int  # of a block
    tiling: Tiles | Panels

    @property
    def name(self) -> str:
        return f"{config_name(band=self.cells)} {self.tiling.name}"


def candidates(recorder: Recorder, layer: LayerViews) -> dict[Bands, float]:
    layer = _readable(recorder, layer)
    clocks: dict[Bands, float] = {}
    for cells in _block_lengths(layer):
        trial = Recorder(recorder.device)
        tilings: Mapping[Any, float]
        if layer.computes is Pass.WEIGHT_GRAD:
            tilings = wgrad.candidates(trial, _banded_layer(trial, layer, cells)[0])
            waiting = 0.0
        else:
            product = _banded_product(trial, layer, cells)[0]
            tilings = dict(timed_tiles(product, trial.device, tf32=layer.tf32))
            best = min(tilings, key=tilings.__getitem__)
            waiting = max(fetch_clocks(product, best, trial.device) - tilings[best], 0)
        extra = waiting + trial.scratch_bytes * _COPY_CLOCKS
        clocks |= {Bands(cells, tiling): time + extra for tiling, time in tilings.items()}
    return clocks


def lower(recorder: Recorder, layer: LayerViews, bands: Bands) -> None:
    layer = _readable(recorder, layer)
    if isinstance(bands.tiling, Panels):
        arm_for_overhang(recorder, layer, (1,) * (len(layer.slides) - 1) + (bands.cells,))
        banded, diagonals, bias_by_cell = _banded_layer(recorder, layer, bands.cells)
        has_bias = wgrad.lower(recorder, banded, bands.tiling)
        sum_axes(recorder, diagonals, layer.weight)
        if has_bias and layer.bias_grad and bias_by_cell:
            sum_axes(recorder, bias_by_cell, layer.bias_grad.split(0, layer.out_channels))
        return
    arm(recorder, layer)
    trial = Recorder(recorder.device)
    _banded_product(trial, layer, bands.cells)
    for part in slabs(layer) if trial.scratch_bytes > _MOST_WHOLE_BYTES else [layer]:
        with recorder.temporary_scratch():
            product, result = _banded_product(recorder, part, bands.cells)
            forward.launch(recorder, product, bands.tiling, tf32=layer.tf32)
            if recorder.is_scratch(result):
                copy(recorder, result, Product.unstaged(part).target)


def _readable(recorder: Recorder, layer: LayerViews) -> LayerViews:
    return written_out(recorder, layer.simplified(keep_batch=True))


def _block_lengths(layer: LayerViews) -> list[int]:
    """Around those that fill a tile's rows. An input gradient's block holds whole strides."""
    transposed = layer.computes is Pass.INPUT_GRAD
    own = layer.input if transposed else layer.output
    unit = layer.slides[-1].stride if transposed else 1
    most = max(min(next_power_of_2(own.shape[-1]), _ROWS) // next_power_of_2(unit), 1)
    filling = _ROWS / next_power_of_2(own.shape[CHANNEL] * unit)
    counts = [int(filling * factor) for factor in (1, 2, 4, 0.5)] + [1, 2]
    return list(dict.fromkeys(unit * min(max(count, 1), most) for count in counts))


def _banded_product(recorder: Recorder, layer: LayerViews, cells: int) -> tuple[Product, View]:
    """The product of blocks, and its result in the shape of the layer's."""
    plain = Product.unstaged(layer)
    source, target, walk = plain.source, plain.target, plain.walks[-1]
    blocks = walk.spanned(cells, target.shape[-1]).trimmed(source.shape[-1])

    weight = plain.weight.flatten(1, 3).move(2, -1)  # (group, row, *taps, depth)
    walks = (*plain.walks[:-1], blocks)
    if walk.phases == 1 and _wants_windows(source):
        source, pitch = _windows(recorder, source, blocks)
        depth = source.shape[CHANNEL]
        band = _band(
            recorder, weight, walk, replace(blocks, taps=ceil_div(depth, pitch)), cells, pitch
        )
        band = band.flatten(band.rank - 2, band.rank).slice(-1, 0, depth).expand(band.rank - 2)
        walks = (*walks[:-1], Walk(blocks.pixels))
    else:
        band = _band(recorder, weight, walk, blocks, cells, weight.shape[-1])
    reuse = layer.taps * target.shape[CHANNEL]
    source, loader = readable(recorder, layer, source, walks, reuse, source.shape[BATCH:], {})
    result, in_blocks = _writable(recorder, target, cells)
    epilogue = layer.epilogue
    if in_blocks:
        band = _by_cell(recorder, band)
        epilogue = _epilogue_in_blocks(recorder, epilogue, target.shape[CHANNEL], cells)
    elif (
        epilogue.residual and is_channels_first(result) and not is_channels_first(epilogue.residual)
    ):
        planes = recorder.scratch(result.shape, epilogue.residual.dtype)
        copy(recorder, epilogue.residual, planes)
        epilogue = epilogue._replace(residual=planes)
    return Product(source, loader, band.move(-1, 3), in_blocks or result, walks, epilogue), result


def _epilogue_in_blocks(
    recorder: Recorder, plain: Epilogue[View], channels: int, cells: int
) -> Epilogue[View]:
    residual = plain.residual and _in_blocks(plain.residual, cells)
    if plain.residual and not residual:
        buffer = _block_buffer(recorder, plain.residual, cells)
        copy(recorder, plain.residual, buffer)
        residual = _in_blocks(buffer, cells)
    return plain._replace(residual=residual, repeats=(cells, channels))


def _writable(recorder: Recorder, target: View, cells: int) -> tuple[View, View | None]:
    """The target or a buffer for it, and the same in blocks, if the GEMM should store it so.

    Blocks store as whole vectors. Otherwise a tile interleaves its cells, a power of two of them.
    """
    groups, *_, length = target.shape
    interleaves = cells.bit_count() == 1
    if cells == 1 or (interleaves and is_channels_first(target)):
        return target, None
    if in_blocks := _in_blocks(target, cells):
        return target, in_blocks
    if interleaves:  # with groups, the cells of one lie far apart
        return recorder.scratch(target.shape, target.dtype) if groups > 1 else target, None
    buffer = _block_buffer(recorder, target, cells)
    return buffer.slice(-1, 0, length), _in_blocks(buffer, cells)


def _block_buffer(recorder: Recorder, like: View, cells: int) -> View:
    groups, channels, *outer, length = like.shape
    shape = (groups, *outer, round_up(length, cells), channels)
    return recorder.scratch(shape, like.dtype).move(-1, CHANNEL)


def _by_cell(recorder: Recorder, band: View) -> View:
    """A band with one axis of rows, in the order (cell, row)."""
    source = band.move(2, 1)
    packed = recorder.scratch(source.shape, band.dtype)
    copy(recorder, source, packed)
    return packed.flatten(1, 3).expand(2)


def _band(
    recorder: Recorder, weight: View, walk: Walk, blocks: Walk, cells: int, depth: int
) -> View:
    """Weights of (group, row, *taps, depth) as (group, row, cell, *taps of `blocks`, depth).

    Every cell has the same row of taps, shifted, so one copy between zeros serves them all.
    """
    first = blocks.offset * walk.phases - walk.offset
    before = ceil_div(max((cells - 1) * walk.stride - first, 0), walk.dilation)
    after = max(first + (blocks.taps - 1) * walk.phases, 0) // walk.dilation
    last = weight.rank - 2
    shape = (*weight.shape[:last], before + 1 + after, walk.dilation, depth)
    padded = recorder.scratch(shape, weight.dtype)
    copy(recorder, weight.expand(last + 1), padded, {last: (before, "zeros")})
    axes = ((cells, -walk.stride), (blocks.taps, walk.phases))
    band = padded.flatten(last, last + 2).unfold(last, before * walk.dilation + first, *axes)
    return band.move(last, 2)


def _wants_windows(source: View) -> bool:
    """Whether a cell's channels make short steps, or shortish ones and need a copy in any case."""
    step = (
        _STEPS[0 if is_channels_first(source) else 1]
        * step_channels(source.dtype)
        // FEWEST_CHANNELS
    )
    return source.shape[CHANNEL] % step != 0


def _in_blocks(view: View, cells: int) -> View | None:
    """With each block's (cell, channel) as its channels, if memory has them so."""
    blocks = view.split(-1, cells).move(-1, CHANNEL).merge(CHANNEL, CHANNEL + 2)
    return blocks if view.shape[-1] % cells == 0 else None


def _windows(recorder: Recorder, view: View, blocks: Walk) -> tuple[View, int]:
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
    staged = recorder.scratch((groups, *outer, length, pitch), view.dtype)
    copy(recorder, view, staged.move(-1, CHANNEL), {view.rank - 1: (-blocks.offset, "zeros")})
    rows = staged.flatten(staged.rank - 2, staged.rank)
    windows = rows.unfold(-1, 0, (blocks.pixels, blocks.stride * pitch), (depth, 1))
    return windows.move(-1, CHANNEL), pitch


def _banded_layer(
    recorder: Recorder, layer: LayerViews, cells: int
) -> tuple[LayerViews, View, View | None]:
    """A layer whose weight is the whole band, and each cell's part of that and of its bias."""
    slide = layer.slides[-1]
    blocks = Walk.forward(slide).spanned(cells, slide.output_size)
    input, output = layer.input, layer.output
    in_pitch, out_pitch, taps = layer.in_channels, layer.out_channels, blocks.taps
    wide_slide = Slide(slide.size, blocks.pixels, taps, blocks.stride, 1, slide.before)
    if _wants_windows(input) or layer.in_channels < _STEPS[0]:  # as no panel is narrower
        input, in_pitch = _windows(recorder, input, blocks)
        wide_slide, taps = Slide(blocks.pixels, blocks.pixels), 1
    if in_blocks := _in_blocks(output, cells):
        output = in_blocks
    else:
        output, out_pitch = _windows(recorder, output, Walk(blocks.pixels, cells, stride=cells))

    kernel = layer.weight.shape[KERNEL:-1]
    shape = (layer.groups, output.shape[CHANNEL], *kernel, taps, input.shape[CHANNEL])
    band = recorder.scratch(shape, torch.promote_types(input.dtype, torch.float32))
    group_pitch, row_pitch, *tap_pitches, _, _ = band.strides
    cell_pitch = out_pitch * row_pitch + slide.stride * in_pitch
    strides = (cell_pitch, group_pitch, row_pitch, 1, *tap_pitches, slide.dilation * in_pitch)
    diagonals = replace(band, shape=(cells, *layer.weight.shape), strides=strides)
    bias = by_cell = None
    if layer.bias_grad:
        totals = recorder.scratch(shape[:2], band.dtype)
        bias = totals.flatten(0, 2)
        by_cell = totals.unfold(1, 0, (cells, out_pitch), (layer.out_channels, 1)).move(1, 0)
    banded = replace(layer, input=input, weight=band.move(-1, 2), output=output, bias_grad=bias)
    return banded.with_slides(len(layer.slides) - 1, 1, wide_slide), diagonals, by_cell


def slabs(layer: LayerViews) -> list[LayerViews]:
    """Along the outermost axis that allows it, never the last. Without one, the whole layer."""
    for index, slide in enumerate(layer.slides[:-1]):
        length = slide.output_size if layer.computes is Pass.FORWARD else slide.size
        if _can_cut(slide, length):
            ends = [length * slab // _SLABS for slab in range(_SLABS + 1)]
            return [_slab(layer, index, range(*pair)) for pair in itertools.pairwise(ends)]
    return [layer]


def _can_cut(slide: Slide, length: int) -> bool:
    is_long = length >= _SLABS * (1 if slide.span == 1 else _FEWEST_SPANS * slide.span)
    # So that every window meets a cell, and every cell a window.
    after = slide.output_size - 1 + slide.span - slide.before - slide.size
    return is_long and slide.stride == 1 and slide.before < slide.span and 0 <= after < slide.span


def _slab(layer: LayerViews, index: int, own: range) -> LayerViews:
    """The part that computes the result's `own` cells of one axis."""
    slide, axis = layer.slides[index], BATCH + index
    if layer.computes is Pass.FORWARD:
        start, stop = own.start - slide.before, own.stop - slide.before + slide.span - 1
        cells, windows = range(max(start, 0), min(stop, slide.size)), own
    else:
        start, stop = own.start + slide.before - slide.span + 1, own.stop + slide.before
        cells, windows = own, range(max(start, 0), min(stop, slide.output_size))
    before = slide.before + cells.start - windows.start
    part = replace(slide, size=len(cells), output_size=len(windows), before=before)
    return replace(
        layer.with_slides(index, 1, part),
        input=layer.input.slice(axis, cells.start, len(cells)),
        output=layer.output.slice(axis, windows.start, len(windows)),
        epilogue=layer.epilogue.reshaped(lambda view: view.slice(axis, own.start, len(own))),
    )
