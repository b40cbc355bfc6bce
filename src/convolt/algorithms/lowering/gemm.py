"""A forward pass or an input gradient as one or several implicit GEMMs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import methodcaller

from convolt.algorithms.epilogue import Epilogue, channel_numbers
from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering import padding
from convolt.algorithms.lowering.copies import fold
from convolt.algorithms.lowering.gemm_launch import launch
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import readable_output, reads_boxes_in_place
from convolt.algorithms.lowering.tiles import Tiles, timed_tiles
from convolt.algorithms.lowering.windowed import Windowed
from convolt.algorithms.lowering.windows import spread
from convolt.kernels.gpu.targets import is_planar
from convolt.problems.conv import Pass
from convolt.problems.epilogue import FLOATS, sum_dtype
from convolt.problems.integers import ceil_div
from convolt.problems.slide import Slide
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_SMALL_BUFFER_BYTES = 2**22  # not worth further launches
_LONGEST_SPREAD_ROW_BYTES = 256

_Cut = Callable[[View], View]


def candidates(program: Program, layer: Layer) -> dict[Tiles, float]:
    if _folds(layer):
        layer = next(_unfolded_pieces(program, layer))[0]
    layer = _without_edges(program, layer) or _compact(program, layer) or layer
    return dict(timed_tiles(Product.of(program, layer), program.device, tf32=layer.tf32))


def lower(program: Program, layer: Layer, tiles: Tiles) -> None:
    if _folds(layer):
        for piece, cut in _unfolded_pieces(program, layer):
            launch(program, Product.of(program, piece), tiles, tf32=layer.tf32)
            epilogue, channels = layer.epilogue.reshaped(cut), cut(channel_numbers(layer.input))
            fold(program, piece.input, cut(layer.input), layer.borders, epilogue, channels)
    elif inner := _without_edges(program, layer):
        launch(program, Product.of(program, inner), tiles, tf32=layer.tf32)
        lower_with_best_tiles(program, padding.edges(program, layer))
    elif compact := _compact(program, layer):
        launch(program, Product.of(program, compact), tiles, tf32=layer.tf32)
        image, cells = (each.input.flatten(0, BATCH) for each in (layer, compact))
        spread(program, Windowed(image, cells, layer.slides, divisor=1))
    else:
        launch(program, Product.of(program, layer), tiles, tf32=layer.tf32)


def lower_with_best_tiles(program: Program, layer: Layer) -> None:
    clocks = candidates(Program(program.device), layer)
    lower(program, layer, min(clocks, key=clocks.__getitem__))


def _without_edges(program: Program, layer: Layer) -> Layer | None:
    inner = padding.without_edges(layer) if layer.computes is Pass.FORWARD else None
    return inner if inner and reads_boxes_in_place(program.device, inner.simplified()) else None


def _compact(program: Program, layer: Layer) -> Layer | None:
    """A strided 1x1 input gradient without its zeros, which a second kernel then puts between.

    Tiles of one phase each would write short channels-first rows in parts of sectors.
    """
    result, slides = layer.input, layer.slides
    if (
        layer.computes is not Pass.INPUT_GRAD
        or layer.taps > 1
        or all(slide.stride == 1 for slide in slides)
        or any(slide.before or slide.after for slide in slides)
        or layer.epilogue != Epilogue()
        or not {result.dtype, layer.output.dtype} <= set(FLOATS)
        or not is_planar(result)
        or result.shape[-1] * result.dtype.itemsize > _LONGEST_SPREAD_ROW_BYTES
    ):
        return None
    batch, *size = (slide.output_size for slide in slides)
    # With channels outermost, all pixels make one axis, whose runs are aligned.
    cells = program.scratch((*result.shape[:BATCH], batch, *size), result.dtype)
    return replace(layer, input=cells, slides=tuple(Slide(n, n) for n in (batch, *size)))


def _folds(layer: Layer) -> bool:
    """An input gradient whose padding repeats cells first goes, unrounded, to a padded buffer."""
    return layer.computes is Pass.INPUT_GRAD and bool(layer.borders)


def _unfolded_pieces(program: Program, layer: Layer) -> Iterator[tuple[Layer, _Cut]]:
    """Layers that fill that buffer in turn, each with what cuts its part from the result.

    The buffer is no larger than the result, if some axis without borders is long enough to cut.
    """
    result, slides = layer.input, layer.with_borders_inside()
    shape = [*result.shape[:BATCH], *(slide.size for slide in slides)]
    dtype = sum_dtype(layer.output.dtype)
    allowed = max(result.numel * result.dtype.itemsize, _SMALL_BUFFER_BYTES)
    pieces = ceil_div(math.prod(shape) * dtype.itemsize, allowed)
    lengths = {axis: shape[axis] for axis in range(BATCH, len(shape)) if axis not in layer.borders}
    axis = max(lengths, key=lengths.__getitem__)
    if lengths[axis] < pieces:
        axis = CHANNEL
    count = shape[axis] = ceil_div(shape[axis], pieces)
    buffer = channels_last_scratch(program, tuple(shape), dtype)
    bare = replace(layer, input=buffer, slides=slides, epilogue=Epilogue())
    whole = readable_output(program, bare)[0]
    for start in range(0, result.shape[axis], count):
        start = min(start, result.shape[axis] - count)  # the last piece overlaps, and so is alike
        if axis == CHANNEL:
            piece = replace(whole, weight=whole.weight.slice(2, start, count))
        else:
            slide = slides[axis - BATCH]
            part = replace(slide, size=count, before=slide.before + start)
            piece = whole.with_slides(axis - BATCH, 1, part)
        yield piece, methodcaller("slice", axis, start, count)
