"""One piece of a convolution, as a plain product with its patches written out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from convolt.convolution.gemm import forward as gemm
from convolt.convolution.gemm import wgrad
from convolt.convolution.gemm.wgrad import WgradConfig
from convolt.convolution.layer import KERNEL, LayerViews, channels_last_scratch
from convolt.core.dtypes import sum_dtype
from convolt.core.epilogue import Epilogue, channel_numbers
from convolt.core.geometry import Slide, ceil_div, round_up
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.copy import convert, copy, sum_axes
from convolt.patches.gpu import fold, unfold
from convolt.runtime.recorder import Recorder
from convolt.sliding.gpu import Windowed

# Of a layer's target: on the channels, the batch and each spatial axis.
Piece = Sequence[range]


def forward(recorder: Recorder, layer: LayerViews, piece: Piece) -> None:
    columns = _unfolded(recorder, layer, piece)
    output = _part(layer.output, piece)
    product = _product(layer, columns, _packed(recorder, layer.weight), output)
    epilogue = layer.epilogue.reshaped(lambda view: _part(view, piece))
    gemm.lower_with_best_config(recorder, replace(product, epilogue=epilogue))


def input_grad(recorder: Recorder, layer: LayerViews, piece: Piece) -> None:
    """A piece makes the columns of every window that it meets, so no two write the same pixel."""
    channels, *pixels = piece
    reached = list(map(_windows_over, layer.slides, pixels))
    output = _staged(recorder, layer.output, [range(layer.out_channels), *reached])
    weight = _packed(recorder, layer.weight.slice(2, channels.start, len(channels)))
    dtype = sum_dtype(output.dtype)  # so that the result is rounded once
    shape = (layer.groups, weight.shape[2], *output.shape[BATCH:])
    columns = channels_last_scratch(recorder, shape, dtype, aligned=True)
    product = _product(layer, columns, weight, output)
    gemm.lower_with_best_config(recorder, replace(product, epilogue=Epilogue()))

    held = list(map(_pixels_folded, layer.slides, pixels, reached))
    slides = [
        replace(
            slide,
            size=len(own),
            output_size=len(windows),
            before=slide.before + own.start - windows.start * slide.stride,
            mode=slide.effective_mode,
        )
        for slide, own, windows in zip(layer.slides, held, reached, strict=True)
    ]
    image = result = _part(layer.input, piece)
    is_staged = held != pixels or layer.epilogue != Epilogue() or result.dtype != output.dtype
    if is_staged:
        room = map(_most_pixels_folded, layer.slides, pixels, reached)
        image = channels_last_scratch(recorder, (*result.shape[:BATCH], *room), dtype, aligned=True)
        image = _part(image, [range(len(own)) for own in (channels, *held)])
    fold(recorder, _windowed(image, columns, slides))
    if is_staged:
        pairs = zip(pixels, held, strict=True)
        inner = [range(own.start - wide.start, own.stop - wide.start) for own, wide in pairs]
        unrounded = _part(image, [range(len(channels)), *inner])
        epilogue = layer.epilogue.reshaped(lambda view: _part(view, piece))
        convert(recorder, unrounded, result, epilogue, _part(channel_numbers(layer.input), piece))


def weight_grad(
    recorder: Recorder, layer: LayerViews, piece: Piece, partials: View, config: WgradConfig | None
) -> WgradConfig:
    """Add to `partials[0]`, by way of `partials[1]`. The first piece picks the config for all."""
    is_first = config is None
    columns = _unfolded(recorder, layer, piece)
    output = _staged(recorder, layer.output, piece)
    total, latest = (partials.slice(0, index, 1).flatten(0, 2) for index in (0, 1))
    target = (total if is_first else latest).flatten(2, total.rank)
    product = _product(layer, columns, target, output)
    if config is None:
        clocks = wgrad.candidates(Recorder(recorder.device), product)
        config = min(clocks, key=clocks.__getitem__)
    wgrad.lower(recorder, product, config)

    terms = partials.slice(0, 0, 1 if is_first else 2)
    if tuple(own.stop for own in piece) == layer.output.shape[CHANNEL:]:
        sum_axes(recorder, terms, layer.weight.move(2, -1))
    elif not is_first:
        sum_axes(recorder, terms, total)
    return config


def _windows_over(slide: Slide, pixels: range) -> range:
    """As many for every piece of this length, so that all take the same scratch."""
    if len(pixels) == slide.size:
        return range(slide.output_size)
    if slide.repeats_pixels:  # a pixel's mirror image lies up to twice the padding away
        start, stop = pixels.start - 2 * slide.before, pixels.stop + 2 * slide.after
        pixels = range(start - slide.stride, stop + slide.stride)
    count = min((len(pixels) + slide.span - 2) // slide.stride + 1, slide.output_size)
    first = ceil_div(pixels.start + slide.before - slide.span + 1, slide.stride)
    first = min(max(first, 0), slide.output_size - count)
    return range(first, first + count)


def _pixels_folded(slide: Slide, pixels: range, windows: range) -> range:
    """Where padding repeats pixels, all under the windows: only an image's own edges may do so."""
    if not slide.repeats_pixels:
        return pixels
    start = windows.start * slide.stride - slide.before
    stop = start + (len(windows) - 1) * slide.stride + slide.span
    is_last = windows.stop == slide.output_size
    return range(max(start, 0), slide.size if is_last else min(stop, slide.size))


def _most_pixels_folded(slide: Slide, pixels: range, windows: range) -> int:
    most = min(len(windows) * slide.stride + slide.span, slide.size)
    return most if slide.repeats_pixels else len(pixels)


def _part(activation: View, piece: Piece) -> View:
    for axis, own in enumerate(piece, CHANNEL):
        activation = activation.slice(axis, own.start, len(own))
    return activation


def _staged(recorder: Recorder, activation: View, piece: Piece) -> View:
    """A copy, since a piece's own alignment would decide whether the product makes one."""
    part = _part(activation, piece)
    staged = channels_last_scratch(recorder, part.shape, part.dtype, aligned=True)
    copy(recorder, part, staged)
    return staged


def _packed(recorder: Recorder, weight: View) -> View:
    """(group, out, taps and in), with aligned rows."""
    weight = weight.move(2, -1)
    depth, unit = math.prod(weight.shape[2:]), ALIGNMENT // weight.dtype.itemsize
    rows = recorder.scratch((*weight.shape[:2], round_up(depth, unit)), weight.dtype)
    packed = rows.slice(2, 0, depth)
    copy(recorder, weight, packed.unflatten(2, weight.shape[2:]))
    return packed


def _unfolded(recorder: Recorder, layer: LayerViews, piece: Piece) -> View:
    slides = [
        replace(slide, output_size=len(own), before=slide.before - own.start * slide.stride)
        for slide, own in zip(layer.slides, piece[1:], strict=True)
    ]
    shape = (layer.groups, layer.taps * layer.in_channels, *map(len, piece[1:]))
    columns = channels_last_scratch(recorder, shape, layer.input.dtype, aligned=True)
    unfold(recorder, _windowed(layer.input, columns, slides))
    return columns


def _windowed(image: View, columns: View, slides: Sequence[Slide]) -> Windowed:
    """The groups are one more axis without taps."""
    groups, channels = image.shape[:BATCH]
    slides = (Slide(groups, groups), *slides)
    patches = columns.split(CHANNEL, channels).move(CHANNEL, -1).move(CHANNEL, 0)
    patches = patches.unflatten(-1, [slide.taps for slide in slides])
    return Windowed(image.move(CHANNEL, 0), patches, slides)


def _product(layer: LayerViews, columns: View, weight: View, output: View) -> LayerViews:
    for _ in layer.slides:
        weight = weight.expand(KERNEL)
    slides = tuple(Slide(size, size) for size in output.shape[BATCH:])
    return replace(layer, input=columns, weight=weight, output=output, slides=slides)
