"""Windows that do not overlap, seen as longer runs of channels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import copy
from convolt.algorithms.lowering.staging import FEWEST_CHANNELS
from convolt.problems.conv import Pass
from convolt.problems.operand import LINE_BYTES
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View


@contextmanager
def taps_as_channels(program: Program, layer: Layer) -> Iterator[Layer]:
    """The layer with its taps, or those of its last axis, moved into its input channels."""
    layer, order = _mergeable_axes(program, layer)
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
        ordered = program.scratch(weight.shape, weight.dtype)
        if layer.computes is not Pass.WEIGHT_GRAD:
            copy(program, weight, ordered)
    merged = ordered.flatten(start, ordered.rank).move(-1, 2)
    for axis in sorted(set(order) - {CHANNEL}):
        merged = merged.expand(axis + 1)

    yield replace(layer, input=input, weight=merged, slides=tuple(slides))
    if layer.computes is Pass.WEIGHT_GRAD and ordered is not weight:
        copy(program, ordered, weight)


def _mergeable_axes(program: Program, layer: Layer) -> tuple[Layer, Sequence[int]]:
    """Axes on which a window is contiguous, slowest first. May copy the input to make them so."""
    input = layer.input
    tapped = {axis: slide for axis, slide in enumerate(layer.slides, BATCH) if slide.taps > 1}
    whole = sorted([CHANNEL, *tapped], key=lambda axis: -input.strides[axis])
    if layer.computes is Pass.INPUT_GRAD:
        # Its rows meet in `Interleave.MERGED`, which also fills any cells that no window covers.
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
        staged = channels_last_scratch(program, input.shape, input.dtype)
        copy(program, input, staged)
        layer = replace(layer, input=staged)
    return layer, row if _is_run(layer, row) else ()


def _window(layer: Layer, order: Sequence[int]) -> View:
    """The first window, on these axes of the input."""
    taps = layer.weight.shape[1:]
    strides = tuple(layer.input.strides[axis] for axis in order)
    return replace(layer.input, shape=tuple(taps[axis] for axis in order), strides=strides)


def _is_run(layer: Layer, order: Sequence[int]) -> bool:
    run = _window(layer, order).merge(0, len(order))
    return run is not None and run.strides == (1,)
