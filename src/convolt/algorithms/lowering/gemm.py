"""Launching the implicit GEMM of a forward pass or an input gradient."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import methodcaller

from convolt.algorithms.epilogue import Epilogue, channel_numbers
from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering import padding
from convolt.algorithms.lowering.copies import fold
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import (
    readable_output,
    readable_weights,
    reads_boxes_in_place,
)
from convolt.algorithms.lowering.tiles import Interleave, Tiles, timed_tiles
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.epilogue import epilogue_arguments
from convolt.kernels.gpu.gemm import Schedule, conv_gemm
from convolt.kernels.gpu.sources import source_arguments
from convolt.kernels.gpu.targets import target_argument
from convolt.kernels.gpu.walks import Walk
from convolt.kernels.gpu.weights import weight_arguments
from convolt.problems.conv import Pass
from convolt.problems.epilogue import sum_dtype
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_SMALL_BUFFER_BYTES = 2**22  # not worth further launches
PREFETCH = True

_Cut = Callable[[View], View]


def candidates(program: Program, layer: Layer) -> dict[Tiles, float]:
    if _folds(layer):
        layer = next(_unfolded_pieces(program, layer))[0]
    layer = _without_edges(program, layer) or layer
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
    else:
        launch(program, Product.of(program, layer), tiles, tf32=layer.tf32)


def lower_with_best_tiles(program: Program, layer: Layer) -> None:
    clocks = candidates(Program(program.device), layer)
    lower(program, layer, min(clocks, key=clocks.__getitem__))


def _without_edges(program: Program, layer: Layer) -> Layer | None:
    inner = padding.without_edges(layer) if layer.computes is Pass.FORWARD else None
    return inner if inner and reads_boxes_in_place(program.device, inner.simplified()) else None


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


def launch(program: Program, product: Product, tiles: Tiles, *, tf32: bool) -> None:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    spreads = [walk.phases for walk in product.walks]
    spreads[-1] *= product.cells
    paired = tiles.interleave is Interleave.PAIRED
    cells = product.cells + paired
    boxes = product.boxes(tiles.pixels, cells)

    weight, weight_loader = readable_weights(program, product.weight, 2, product.loader)
    filters, weights = weight_arguments(weight, weight_loader, tiles.rows, tiles.depth, tf32=tf32)
    past, epilogue = product.history, product.epilogue
    reading = (product.loader, product.walks, boxes, tiles.depth)
    borders = {
        index: ((past if past and mode == "zeros" else product.source).shape[BATCH + index], mode)
        for index, mode in product.borders
    }
    activations, source = source_arguments(product.source, *reading, tf32=tf32, borders=borders)
    storing = (spreads, boxes, cells, product.skipped)
    part = boxes.part(tiles.parts)
    described = product.residual_descriptor(tiles.rows, part) if tiles.tma_store else None
    row_blocks = ceil_div(product.rows, tiles.rows)
    phases = product.phases // (1 + paired)
    count = product.count_tiles(tiles.rows, boxes) // (1 + paired)
    depth = product.source.shape[CHANNEL]
    schedule = Schedule(
        count,
        Divisor.of(row_blocks),
        Const(phases),
        Divisor.of(boxes.total),
        Const(product.groups > 1),
        Divisor.of(depth if product.loader == "flat" else ceil_div(depth, tiles.depth)),
    )
    capacity = tiles.resources.resident * program.device.processors
    if count > capacity and not product.has_equal_tiles:
        capacity = _prime_up_to(capacity)  # so that no program keeps drawing the longest tiles
    program.launch(
        conv_gemm,
        min(count, capacity) if tiles.persistent else count,
        tiles.resources,
        activations=activations,
        filters=filters,
        history=past and source_arguments(past, *reading, tf32=tf32)[0],
        result=product.descriptor(tiles.rows, part) if tiles.tma_store else product.target,
        source=source,
        weights=weights,
        target=target_argument(product.target, *storing, tma=tiles.tma_store),
        residual_cells=epilogue.residual
        and target_argument(epilogue.residual, *storing, tma=False),
        walk=tuple(map(Walk.axis, product.walks, product.trimmed_sizes)),
        boxes=boxes.axes(),
        schedule=schedule,
        ROWS=tiles.rows,
        PIXELS=tiles.pixels,
        DEPTH=tiles.depth,
        MERGED=product.cells,
        PAIRED=paired,
        PARTS=tiles.parts,
        PERSISTENT=tiles.persistent,
        PRECISION="tf32" if tf32 else "ieee",
        PREFETCH=PREFETCH,
        residual_boxes=described,
        residual_corner=described and target_argument(epilogue.residual, *storing, tma=True),
        **epilogue_arguments(**vars(epilogue)),
    )


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))
