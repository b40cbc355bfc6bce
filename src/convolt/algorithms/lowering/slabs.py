"""Cutting a forward pass or an input gradient into slabs, whose copies share their scratch."""

import itertools
from dataclasses import replace

from convolt.algorithms.layer import Layer
from convolt.problems.conv import Pass
from convolt.problems.slide import Slide
from convolt.runtime.view import BATCH

_SLABS = 4
_FEWEST_SPANS = 8  # of a slab, since each copies its neighbours' edges again


def slabs(layer: Layer) -> list[Layer]:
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


def _slab(layer: Layer, index: int, own: range) -> Layer:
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
