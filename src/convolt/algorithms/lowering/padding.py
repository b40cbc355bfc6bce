"""Padding that is not zeros, and a stream's history: read in place by TMA, or written out.

TMA fills in only zeros. But on an axis where its boxes are one cell long, a box's coordinate can
name whichever cell the padding repeats, in whichever tensor holds it.
"""

from dataclasses import replace

from convolt.algorithms.layer import TIME, Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import Borders, copy
from convolt.algorithms.lowering.planes import has_planes
from convolt.kernels.gpu.boxes import cover
from convolt.kernels.gpu.sources import box_view
from convolt.kernels.gpu.walks import Walk
from convolt.problems.integers import round_up
from convolt.problems.operand import ALIGNMENT
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, GROUP, View

_PRODUCTS_PER_COPIED_BYTE = 250  # that the tensor cores finish while a copy moves it
_USUAL_PIXELS = 256  # of a tile
_FEWEST_PATCHED_BYTES = 2**25  # of an input; a smaller one is copied before `edges` has run
_FEWEST_PATCHED_CELLS = 64  # of a row


def boxes_follow_borders(layer: Layer) -> bool:
    """Whether boxes of one cell on each bordered axis can read it, for less than a copy costs."""
    thin = frozenset(axis - BATCH for axis in layer.borders)
    if len(thin) == len(layer.slides) - 1 and layer.slides[-1].output_size > 1:
        return False  # boxes along the batch alone have no two pixels near each other
    if any(layer.slides[index].stride > 1 for index in thin):
        return False
    walks = [Walk.forward(slide) for slide in layer.slides]
    if layer.history and not (box_view(layer.history, walks) and _has_same_pitches(layer)):
        return False
    extent = tuple(walk.pixels for walk in walks)
    excess = cover(extent, _USUAL_PIXELS, thin=thin).total / cover(extent, _USUAL_PIXELS).total - 1
    products = layer.output.numel * layer.in_channels * layer.taps
    copied = layer.input.numel * layer.input.dtype.itemsize
    return excess * products < _PRODUCTS_PER_COPIED_BYTE * copied


def _has_same_pitches(layer: Layer) -> bool:
    """On the axes that a descriptor reaches through its channel coordinate."""
    assert layer.history
    axes = [axis for axis, slide in enumerate(layer.slides, BATCH) if slide.stride > 1]
    axes += [GROUP] * (layer.groups > 1)
    return all(layer.history.strides[axis] == layer.input.strides[axis] for axis in axes)


def without_edges(layer: Layer) -> Layer | None:
    """With zeros beside the last axis, if it may pay to run that and then correct its `edges`."""
    slide, input = layer.slides[-1], layer.input
    if (
        not slide.repeats_cells
        or max(slide.before, slide.after) > slide.stride
        or slide.output_size < _FEWEST_PATCHED_CELLS
        or input.numel * input.dtype.itemsize < _FEWEST_PATCHED_BYTES
    ):
        return None
    return layer.with_slides(len(layer.slides) - 1, 1, replace(slide, mode="zeros"))


def edges(program: Program, layer: Layer) -> Layer:
    """The first and the last result of each row, from a copy of their two windows."""
    *outer, _ = layer.with_borders_inside()
    slide, input = layer.slides[-1], layer.input
    shape = (*input.shape[:BATCH], *(each.size for each in outer), 2 * slide.span)
    windows = channels_last_scratch(program, shape, input.dtype, ALIGNMENT // input.dtype.itemsize)
    last = slide.output_size - 1
    for side in range(2):
        border = {input.rank - 1: (slide.before - side * last * slide.stride, slide.mode)}
        window = windows.slice(-1, side * slide.span, slide.span)
        copy_padded(program, input, window, layer.borders | border, layer.history)

    def ends(view: View) -> View:
        return view.slice(-1, 0, 2, last)

    return replace(
        layer,
        input=windows,
        history=None,
        output=ends(layer.output),
        epilogue=layer.epilogue.reshaped(ends),
        slides=(*outer, Slide(2 * slide.span, 2, slide.taps, slide.span, slide.dilation)),
    )


def written_out(program: Program, layer: Layer) -> Layer:
    """The layer on a copy of its input, in the same memory order, that holds its borders."""
    if not layer.borders:
        return layer
    *outer, slide = layer.with_borders_inside()
    input = layer.input
    is_planar = has_planes(input.flatten(0, BATCH))
    if is_planar and input.rank - 1 in layer.borders:
        slide = replace(slide, size=round_up(slide.size, ALIGNMENT // input.dtype.itemsize))
    shape = (*input.shape[:BATCH], *(each.size for each in (*outer, slide)))
    if is_planar:
        staged = program.scratch(shape, input.dtype)
    else:
        staged = channels_last_scratch(program, shape, input.dtype)
    copy_padded(program, input, staged, layer.borders, layer.history)
    return replace(layer, input=staged, history=None, slides=(*outer, slide))


def copy_padded(
    program: Program, source: View, target: View, borders: Borders, history: View | None
) -> None:
    if history is None:
        copy(program, source, target, borders)
        return
    before = borders[TIME][0]
    start = {TIME: (before - history.shape[TIME], "zeros")}
    copy(program, history, target.slice(TIME, 0, before), {**borders, **start})
    rest = target.slice(TIME, before, target.shape[TIME] - before)
    copy(program, source, rest, {axis: each for axis, each in borders.items() if axis != TIME})
