"""Windows that do not overlap, seen as longer runs of channels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import copy
from convolt.algorithms.lowering.staging import FEWEST_CHANNELS, LINE_BYTES
from convolt.problems.conv import Pass
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import CHANNEL, View


@contextmanager
def rows_as_channels(program: Program, layer: Layer) -> Iterator[Layer]:
    """The layer with the taps of its last axis moved into its input channels, where that helps.

    Channels-last, a window's row is contiguous, so a narrow layer can fetch it as one whole line.
    An input gradient gets the same effect from `Interleave.MERGED`.
    """
    slide = layer.slides[-1]
    is_narrow = layer.in_channels * layer.input.dtype.itemsize < LINE_BYTES
    if layer.computes is Pass.INPUT_GRAD or slide.taps == 1 or layer.groups > 1 or not is_narrow:
        yield layer
        return

    input = layer.input.slice(-1, 0, slide.output_size * slide.taps)
    if _rows(input, slide.taps) is None and layer.in_channels >= FEWEST_CHANNELS:
        staged = channels_last_scratch(program, input.shape, input.dtype)
        copy(program, input, staged)
        input = staged
    rows = _rows(input, slide.taps)
    if rows is None:
        yield layer
        return

    weight = layer.weight.move(-1, 2)  # (group, out, tap, in, *other taps)
    ordered = weight
    if weight.merge(2, 4) is None:
        shape = (*weight.shape[:2], *weight.shape[4:], *weight.shape[2:4])
        ordered = program.scratch(shape, weight.dtype).move(-1, 2).move(-1, 2)
        if layer.computes is Pass.FORWARD:
            copy(program, weight, ordered)
    merged = ordered.flatten(2, 4)
    product = replace(layer, input=rows, weight=merged.expand(merged.rank))
    yield product.with_slides(len(layer.slides) - 1, 1, Slide(slide.output_size, slide.output_size))
    if layer.computes is Pass.WEIGHT_GRAD and ordered is not weight:
        copy(program, ordered, weight)


def _rows(input: View, taps: int) -> View | None:
    return input.split(-1, taps).move(-1, CHANNEL).merge(CHANNEL, CHANNEL + 2)
