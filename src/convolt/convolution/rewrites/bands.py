"""Narrow layers, widened along the last axis until they fill the tensor cores.

A block of `width` neighbouring pixels of the result counts as further channels, under a banded
weight. A source with few channels likewise gives each block its window as one run of channels. With
one channel a group, that is a Toeplitz matrix for each row of taps.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from convolt.convolution.gemm import forward, tiles, wgrad
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.staging import FEWEST_CHANNELS, readable, step_channels
from convolt.convolution.layer import KERNEL, LayerViews, is_channels_first
from convolt.convolution.problem import Pass
from convolt.convolution.repair import arm, arm_for_overhang
from convolt.core.algorithm import config_name
from convolt.core.dtypes import sum_dtype
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Slide, ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.copy import copy, staged, sum_axes
from convolt.device.gpu.walks import Walk
from convolt.runtime.recorder import Recorder

_ROWS = 64  # of one tensor-core instruction
_STEPS = (64, 32, 16)  # channels that the GEMM sums at a time
_COPY_CLOCKS = 0.001  # for the whole GPU to fill one byte of scratch memory
_MOST_WHOLE_BYTES = 250_000_000  # of scratch; beside more, further launches hardly count
_SLABS = 4
_FEWEST_SPANS = 8  # of a slab, since each copies its neighbours' edges again


@dataclass(frozen=True)
class BandedConfig:
    width: int  # pixels of a block
    gemm: tiles.GemmConfig | wgrad.WgradConfig

    @property
    def name(self) -> str:
        return f"{config_name(band=self.width)} {self.gemm.name}"


def candidates(recorder: Recorder, layer: LayerViews) -> dict[BandedConfig, float]:
    found: dict[BandedConfig, float] = {}
    for width in _widths(layer):
        trial, waiting = Recorder(recorder.device), 0.0
        gemms: Mapping[Any, float]
        if layer.computes is Pass.WEIGHT_GRAD:
            gemms = wgrad.candidates(trial, _banded_layer(trial, layer, width)[0])
        else:
            product = _banded_product(trial, layer, width)[0]
            gemms = tiles.estimates(product, trial.device)
            best = min(gemms, key=gemms.__getitem__)
            waiting = max(tiles.fetch_clocks(product, best, trial.device) - gemms[best], 0)
        overhead = waiting + trial.scratch_bytes * _COPY_CLOCKS
        found |= {BandedConfig(width, gemm): clocks + overhead for gemm, clocks in gemms.items()}
    return found


def lower(recorder: Recorder, layer: LayerViews, config: BandedConfig) -> None:
    if isinstance(config.gemm, wgrad.WgradConfig):
        arm_for_overhang(recorder, layer, config.width)
        banded, diagonals, bias_by_pixel = _banded_layer(recorder, layer, config.width)
        has_bias = wgrad.lower(recorder, banded, config.gemm)
        sum_axes(recorder, diagonals, layer.weight)
        if has_bias and layer.bias_grad and bias_by_pixel:
            sum_axes(recorder, bias_by_pixel, layer.bias_grad.split(0, layer.out_channels))
        return
    arm(recorder, layer)
    trial = Recorder(recorder.device)
    _banded_product(trial, layer, config.width)
    for part in slabs(layer) if trial.scratch_bytes > _MOST_WHOLE_BYTES else [layer]:
        with recorder.temporary_scratch():
            product, result = _banded_product(recorder, part, config.width)
            forward.launch(recorder, product, config.gemm)
            if recorder.is_scratch(result):
                copy(recorder, result, part.target)


def _widths(layer: LayerViews) -> list[int]:
    """Around those that fill a tile's rows. An input gradient's block holds whole strides."""
    unit = layer.slides[-1].stride if layer.computes is Pass.INPUT_GRAD else 1
    most = max(min(next_power_of_2(layer.target.shape[-1]), _ROWS) // next_power_of_2(unit), 1)
    filling = _ROWS / next_power_of_2(layer.target.shape[CHANNEL] * unit)
    counts = [int(filling * factor) for factor in (1, 2, 4, 0.5)] + [1, 2]
    return list(dict.fromkeys(unit * min(max(count, 1), most) for count in counts))


def _banded_product(recorder: Recorder, layer: LayerViews, width: int) -> tuple[Product, View]:
    """The product of blocks, and its result in the shape of the layer's."""
    plain = Product.unstaged(layer)
    source, target, walk = plain.source, plain.target, plain.walks[-1]
    blocks = walk.spanned(width, target.shape[-1]).trimmed(source.shape[-1])

    weight = plain.weight.flatten(1, 3).move(2, -1)  # (group, row, *taps, depth)
    walks = (*plain.walks[:-1], blocks)
    if walk.phases == 1 and _wants_windows(source):
        source, pitch = _windows(recorder, source, blocks)
        depth = source.shape[CHANNEL]
        whole = replace(blocks, taps=ceil_div(depth, pitch))
        band = _band(recorder, weight, walk, whole, width, pitch)
        band = band.flatten(band.rank - 2, band.rank).slice(-1, 0, depth).expand(band.rank - 2)
        walks = (*walks[:-1], Walk(blocks.pixels))
    else:
        band = _band(recorder, weight, walk, blocks, width, weight.shape[-1])
    reuse = layer.taps * target.shape[CHANNEL]
    source, loader = readable(recorder, layer, source, walks, reuse, source.shape[BATCH:], {})
    result, in_blocks = _writable(recorder, target, width)
    epilogue, residual = layer.epilogue, layer.epilogue.residual
    if in_blocks:
        band = staged(recorder, band.move(2, 1)).flatten(1, 3).expand(2)  # rows by (pixel, row)
        epilogue = _epilogue_in_blocks(recorder, epilogue, target.shape[CHANNEL], width)
    elif residual and is_channels_first(result) and not is_channels_first(residual):
        epilogue = epilogue._replace(residual=staged(recorder, residual))
    weight, target = band.move(-1, 3), in_blocks or result
    return Product(source, weight, target, walks, epilogue, layer.tf32, loader), result


def _epilogue_in_blocks(
    recorder: Recorder, plain: Epilogue[View], channels: int, width: int
) -> Epilogue[View]:
    residual = plain.residual and _in_blocks(plain.residual, width)
    if plain.residual and not residual:
        buffer = _block_buffer(recorder, plain.residual, width)
        copy(recorder, plain.residual, buffer)
        residual = _in_blocks(buffer, width)
    return plain._replace(residual=residual, repeats=(width, channels))


def _writable(recorder: Recorder, target: View, width: int) -> tuple[View, View | None]:
    """The target or a buffer for it, and the same in blocks, if the GEMM should store it so.

    Blocks store as whole vectors. Otherwise a tile interleaves its pixels, a power of two of them.
    """
    groups, *_, length = target.shape
    interleaves = width.bit_count() == 1
    if width == 1 or (interleaves and is_channels_first(target)):
        return target, None
    if in_blocks := _in_blocks(target, width):
        return target, in_blocks
    if interleaves:  # with groups, the pixels of one lie far apart
        return recorder.scratch(target.shape, target.dtype) if groups > 1 else target, None
    buffer = _block_buffer(recorder, target, width)
    return buffer.slice(-1, 0, length), _in_blocks(buffer, width)


def _block_buffer(recorder: Recorder, like: View, width: int) -> View:
    groups, channels, *outer, length = like.shape
    shape = (groups, *outer, round_up(length, width), channels)
    return recorder.scratch(shape, like.dtype).move(-1, CHANNEL)


def _band(
    recorder: Recorder, weight: View, walk: Walk, blocks: Walk, width: int, depth: int
) -> View:
    """Weights of (group, row, *taps, depth) as (group, row, pixel, *taps of `blocks`, depth).

    Every pixel has the same row of taps, shifted, so one copy between zeros serves them all.
    """
    first = blocks.offset * walk.phases - walk.offset
    before = ceil_div(max((width - 1) * walk.stride - first, 0), walk.dilation)
    after = max(first + (blocks.taps - 1) * walk.phases, 0) // walk.dilation
    last = weight.rank - 2
    tail = before + 1 + after, walk.dilation, depth
    padded = staged(recorder, weight.expand(last + 1), tail, {last: (before, "zeros")})
    axes = ((width, -walk.stride), (blocks.taps, walk.phases))
    band = padded.flatten(last, last + 2).unfold(last, before * walk.dilation + first, *axes)
    return band.move(last, 2)


def _wants_windows(source: View) -> bool:
    """Whether a pixel's channels make short steps, or shortish ones and need a copy in any case."""
    step = _STEPS[0 if is_channels_first(source) else 1]
    return source.shape[CHANNEL] % (step * step_channels(source.dtype) // FEWEST_CHANNELS) != 0


def _in_blocks(view: View, width: int) -> View | None:
    """With each block's (pixel, channel) as its channels, if memory has them so."""
    blocks = view.split(-1, width).move(-1, CHANNEL).merge(CHANNEL, CHANNEL + 2)
    return blocks if view.shape[-1] % width == 0 else None


def _windows(recorder: Recorder, view: View, blocks: Walk) -> tuple[View, int]:
    """A copy in which each block's pixels are one aligned run of channels, and a pixel's pitch."""
    unit = ALIGNMENT // view.dtype.itemsize
    pitch = view.shape[CHANNEL]
    while blocks.pixels > 1 and blocks.stride * pitch % unit:
        pitch += 1
    run = blocks.taps * pitch
    step = min(_STEPS, key=lambda step: ceil_div(run, step) * (step + tiles.BARRIER_CHANNELS))
    depth = round_up(run, step)
    length = round_up((blocks.pixels - 1) * blocks.stride + ceil_div(depth, pitch), unit)
    border = {view.rank - 2: (-blocks.offset, "zeros")}
    padded = staged(recorder, view.move(CHANNEL, -1), (length, pitch), border)
    rows = padded.flatten(padded.rank - 2, padded.rank)
    windows = rows.unfold(-1, 0, (blocks.pixels, blocks.stride * pitch), (depth, 1))
    return windows.move(-1, CHANNEL), pitch


def _banded_layer(
    recorder: Recorder, layer: LayerViews, width: int
) -> tuple[LayerViews, View, View | None]:
    """A layer whose weight is the whole band, and each pixel's part of that and of its bias."""
    slide = layer.slides[-1]
    blocks = Walk.forward(slide).spanned(width, slide.output_size)
    input, output = layer.input, layer.output
    in_pitch, out_pitch, taps = layer.in_channels, layer.out_channels, blocks.taps
    wide_slide = Slide(slide.size, blocks.pixels, taps, blocks.stride, 1, slide.before)
    if _wants_windows(input) or layer.in_channels < _STEPS[0]:  # as no panel is narrower
        input, in_pitch = _windows(recorder, input, blocks)
        wide_slide, taps = Slide(blocks.pixels, blocks.pixels), 1
    if in_blocks := _in_blocks(output, width):
        output = in_blocks
    else:
        output, out_pitch = _windows(recorder, output, Walk(blocks.pixels, width, stride=width))

    kernel = layer.weight.shape[KERNEL:-1]
    shape = (layer.groups, output.shape[CHANNEL], *kernel, taps, input.shape[CHANNEL])
    band = recorder.scratch(shape, sum_dtype(input.dtype))
    group_pitch, row_pitch, *tap_pitches, _, _ = band.strides
    pixel_pitch = out_pitch * row_pitch + slide.stride * in_pitch
    strides = (pixel_pitch, group_pitch, row_pitch, 1, *tap_pitches, slide.dilation * in_pitch)
    diagonals = replace(band, shape=(width, *layer.weight.shape), strides=strides)
    bias = by_pixel = None
    if layer.bias_grad:
        bias_sums = recorder.scratch(shape[:2], band.dtype)
        bias = bias_sums.flatten(0, 2)
        by_pixel = bias_sums.unfold(1, 0, (width, out_pitch), (layer.out_channels, 1)).move(1, 0)
    banded = replace(layer, input=input, weight=band.move(-1, 2), output=output, bias_grad=bias)
    return banded.with_slides(len(layer.slides) - 1, 1, wide_slide), diagonals, by_pixel


def slabs(layer: LayerViews) -> list[LayerViews]:
    """Along the outermost axis that allows it, never the last. Without one, the whole layer."""
    for index, slide in enumerate(layer.slides[:-1]):
        length = layer.target.shape[BATCH + index]
        if _can_cut(slide, length):
            ends = [length * slab // _SLABS for slab in range(_SLABS + 1)]
            return [_slab(layer, index, range(*pair)) for pair in itertools.pairwise(ends)]
    return [layer]


def _can_cut(slide: Slide, length: int) -> bool:
    is_long = length >= _SLABS * (1 if slide.span == 1 else _FEWEST_SPANS * slide.span)
    # So that every window meets a pixel, and every pixel a window.
    after = slide.output_size - 1 + slide.span - slide.before - slide.size
    return is_long and slide.stride == 1 and slide.before < slide.span and 0 <= after < slide.span


def _slab(layer: LayerViews, index: int, own: range) -> LayerViews:
    """The part that computes the result's `own` pixels of one axis."""
    slide, axis = layer.slides[index], BATCH + index
    if layer.computes is Pass.FORWARD:
        start, stop = own.start - slide.before, own.stop - slide.before + slide.span - 1
        pixels, windows = range(max(start, 0), min(stop, slide.size)), own
    else:
        start, stop = own.start + slide.before - slide.span + 1, own.stop + slide.before
        pixels, windows = own, range(max(start, 0), min(stop, slide.output_size))
    before = slide.before + pixels.start - windows.start
    part = replace(slide, size=len(pixels), output_size=len(windows), before=before)
    return replace(
        layer.with_slides(index, 1, part),
        input=layer.input.slice(axis, pixels.start, len(pixels)),
        output=layer.output.slice(axis, windows.start, len(windows)),
        epilogue=layer.epilogue.reshaped(lambda view: view.slice(axis, own.start, len(own))),
    )
