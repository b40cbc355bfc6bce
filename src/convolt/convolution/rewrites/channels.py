"""Rewrites of a GEMM's channels: longer runs from taps or neighbouring groups, or shorter sums."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from convolt.convolution.gemm.staging import FEWEST_CHANNELS
from convolt.convolution.layer import LayerViews, channels_last_scratch, is_channels_first
from convolt.convolution.problem import Pass
from convolt.convolution.repair import arm
from convolt.core.dtypes import sum_dtype
from convolt.core.epilogue import Epilogue, channel_numbers
from convolt.core.geometry import Slide
from convolt.core.views import BATCH, CHANNEL, GROUP, LINE_BYTES, View
from convolt.device.gpu.copy import copy, fold, staged
from convolt.runtime.recorder import Recorder


@contextmanager
def taps_as_channels(recorder: Recorder, layer: LayerViews) -> Iterator[LayerViews]:
    """The layer with its taps, or those of its last axis, moved into its input channels."""
    layer, order = _mergeable_axes(recorder, layer)
    if len(order) < 2:
        yield layer
        return

    slides = list(layer.slides)
    input = layer.input
    for axis in order:
        if axis != CHANNEL:
            slide = slides[axis - BATCH]
            input = input.slice(axis, 0, slide.output_size, slide.taps)
            slides[axis - BATCH] = Slide(slide.output_size, slide.output_size)
    run = _window(layer, order).flatten(0, len(order))
    shape = (input.shape[0], *run.shape, *input.shape[BATCH:])
    input = replace(input, shape=shape, strides=(input.strides[0], 1, *input.strides[BATCH:]))

    # After its axis of outputs, a weight has the input's axes.
    others = [axis for axis in range(BATCH, input.rank) if axis not in order]
    weight = layer.weight.permute([0, 1, *(axis + 1 for axis in (*others, *order))])
    start, ordered = weight.rank - len(order), weight
    if weight.merge(start, weight.rank) is None:
        ordered = recorder.scratch(weight.shape, weight.dtype)
        if layer.computes is not Pass.WEIGHT_GRAD:
            copy(recorder, weight, ordered)
    merged = ordered.flatten(start, ordered.rank).move(-1, 2)
    for axis in sorted(set(order) - {CHANNEL}):
        merged = merged.expand(axis + 1)

    yield replace(layer, input=input, weight=merged, slides=tuple(slides))
    if layer.computes is Pass.WEIGHT_GRAD and ordered is not weight:
        copy(recorder, ordered, weight)


def _mergeable_axes(recorder: Recorder, layer: LayerViews) -> tuple[LayerViews, Sequence[int]]:
    """Axes on which a window is contiguous, slowest first. May copy the input to make them so."""
    input = layer.input
    tapped = {axis: slide for axis, slide in enumerate(layer.slides, BATCH) if slide.taps > 1}
    whole = sorted([CHANNEL, *tapped], key=lambda axis: -input.strides[axis])
    if layer.computes is Pass.INPUT_GRAD:
        # Its rows meet in `Interleave.MERGED`, which also fills any pixels that no window covers.
        covers = all(slide.size == slide.output_size * slide.taps for slide in tapped.values())
        is_bare = not (layer.epilogue.has_channel_terms or layer.epilogue.residual)
        return layer, whole if covers and is_bare and _is_run(layer, whole) else ()
    if _is_run(layer, whole):
        return layer, whole

    # Channels-last, a window's row is contiguous, so a narrow layer can fetch it as one whole line.
    row = (input.rank - 1, CHANNEL)
    is_narrow = layer.in_channels * input.dtype.itemsize < LINE_BYTES
    if row[0] not in tapped or layer.groups > 1 or not is_narrow:
        return layer, ()
    if not _is_run(layer, row) and layer.in_channels >= FEWEST_CHANNELS:
        transposed = channels_last_scratch(recorder, input.shape, input.dtype)
        copy(recorder, input, transposed)
        layer = replace(layer, input=transposed)
    return layer, row if _is_run(layer, row) else ()


def _window(layer: LayerViews, order: Sequence[int]) -> View:
    """The first window, on these axes of the input."""
    taps = layer.weight.shape[1:]
    strides = tuple(layer.input.strides[axis] for axis in order)
    return replace(layer.input, shape=tuple(taps[axis] for axis in order), strides=strides)


def _is_run(layer: LayerViews, order: Sequence[int]) -> bool:
    run = _window(layer, order).merge(0, len(order))
    return run is not None and run.strides == (1,)


@contextmanager
def merged_groups(recorder: Recorder, layer: LayerViews, members: int) -> Iterator[LayerViews]:
    """The layer with every `members` groups as one. A weight gradient is then cut back to size."""
    weight = layer.weight.split(0, members).move(3, -1)  # (group, member, out, *taps, in)
    blocks = recorder.scratch((*weight.shape[:-1], members, layer.in_channels), weight.dtype)
    if layer.computes is not Pass.WEIGHT_GRAD:
        arm(recorder, layer)
        # Each member sees the same blocks of zeros around its own, shifted by one.
        last, tail = weight.rank - 1, (2 * members - 1, layer.in_channels)
        padded = staged(recorder, weight.expand(last), tail, {last: (members - 1, "zeros")})
        copy(recorder, _sheared(padded.slice(-2, members - 1, members), -1), blocks)
    merged = blocks.flatten(blocks.rank - 2, blocks.rank).flatten(1, 3).move(-1, 2)
    yield layer.reshaped(lambda view: view.split(0, members).flatten(1, 3), merged)
    if layer.computes is Pass.WEIGHT_GRAD:
        diagonal = _sheared(blocks.slice(-2, 0, 1), 1)
        copy(recorder, diagonal.flatten(diagonal.rank - 2, diagonal.rank), weight)


def _sheared(blocks: View, shift: int) -> View:
    """Move each member `shift` blocks further than the one before."""
    group_pitch, member_pitch, *rest = blocks.strides
    return replace(blocks, strides=(group_pitch, member_pitch + shift * rest[-2], *rest))


@contextmanager
def split_sums(recorder: Recorder, layer: LayerViews, parts: int) -> Iterator[LayerViews]:
    """A dense layer with each part of its summed channels as a group. Their sum follows it."""
    result, depth = layer.target, layer.source.shape[CHANNEL] // parts

    def by_part(view: View, axis: int = CHANNEL) -> View:
        return view.split(axis, depth).move(axis, GROUP).flatten(GROUP, GROUP + 2)

    shape, dtype = (parts, *result.shape[CHANNEL:]), sum_dtype(layer.source.dtype)
    if is_channels_first(result):
        partials = recorder.scratch(shape, dtype)
    else:
        partials = channels_last_scratch(recorder, shape, dtype)
    source, bare = by_part(layer.source), replace(layer, epilogue=Epilogue())
    if layer.computes is Pass.FORWARD:
        weight, history = by_part(layer.weight, 2), layer.history and by_part(layer.history)
        yield replace(bare, input=source, weight=weight, output=partials, history=history)
    else:
        yield replace(bare, output=source, weight=by_part(layer.weight), input=partials)
    summed = {GROUP: (0, "circular")}
    fold(recorder, partials, result, summed, layer.epilogue, channel_numbers(result))
