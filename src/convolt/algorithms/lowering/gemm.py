"""Launching the implicit GEMM of a forward pass or an input gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import fold
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import readable_output, readable_weights
from convolt.algorithms.lowering.tiles import Interleave, Tiles, timed_tiles
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.gemm import Schedule, conv_gemm
from convolt.kernels.gpu.sources import source_arguments
from convolt.kernels.gpu.targets import target_argument
from convolt.kernels.gpu.walks import Walk
from convolt.kernels.gpu.weights import weight_arguments
from convolt.problems.conv import Pass
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_SMALL_BUFFER_BYTES = 2**22  # not worth further launches


def candidates(program: Program, layer: Layer) -> dict[Tiles, float]:
    if _folds(layer):
        layer = next(_unfolded_pieces(program, layer))[0]
    return dict(timed_tiles(Product.of(program, layer), program.device, tf32=layer.tf32))


def lower(program: Program, layer: Layer, tiles: Tiles) -> None:
    if not _folds(layer):
        launch(program, Product.of(program, layer), tiles, layer.bias, tf32=layer.tf32)
        return
    for piece, result, bias in _unfolded_pieces(program, layer):
        launch(program, Product.of(program, piece), tiles, None, tf32=layer.tf32)
        fold(program, piece.input, result, layer.borders, bias)


def _folds(layer: Layer) -> bool:
    """An input gradient whose padding repeats cells first goes, unrounded, to a padded buffer."""
    return layer.computes is Pass.INPUT_GRAD and bool(layer.borders)


def _unfolded_pieces(program: Program, layer: Layer) -> Iterator[tuple[Layer, View, View | None]]:
    """Layers that fill that buffer in turn, each with its part of the result and of the bias.

    The buffer is no larger than the result, if some axis without borders is long enough to cut.
    """
    result, slides = layer.input, layer.with_borders_inside()
    bias = layer.bias and layer.bias.split(0, layer.in_channels)
    for size in result.shape[BATCH:]:
        bias = bias and bias.expand(bias.rank, size)
    shape = [*result.shape[:BATCH], *(slide.size for slide in slides)]
    dtype = torch.promote_types(result.dtype, torch.float32)
    allowed = max(result.numel * result.dtype.itemsize, _SMALL_BUFFER_BYTES)
    pieces = ceil_div(math.prod(shape) * dtype.itemsize, allowed)
    lengths = {axis: shape[axis] for axis in range(BATCH, len(shape)) if axis not in layer.borders}
    axis = max(lengths, key=lengths.__getitem__)
    if lengths[axis] < pieces:
        axis = CHANNEL
    count = shape[axis] = ceil_div(shape[axis], pieces)
    buffer = channels_last_scratch(program, tuple(shape), dtype)
    whole = readable_output(program, replace(layer, input=buffer, slides=slides, bias=None))[0]
    for start in range(0, result.shape[axis], count):
        start = min(start, result.shape[axis] - count)  # the last piece overlaps, and so is alike
        if axis == CHANNEL:
            piece = replace(whole, weight=whole.weight.slice(2, start, count))
        else:
            slide = slides[axis - BATCH]
            part = replace(slide, size=count, before=slide.before + start)
            piece = whole.with_slides(axis - BATCH, 1, part)
        yield piece, result.slice(axis, start, count), bias and bias.slice(axis, start, count)


def launch(
    program: Program, product: Product, tiles: Tiles, bias: View | None, *, tf32: bool
) -> None:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    spreads = [walk.phases for walk in product.walks]
    spreads[-1] *= product.cells
    paired = tiles.interleave is Interleave.PAIRED
    cells = product.cells + paired
    boxes = product.boxes(tiles.pixels, cells)

    weight, weight_loader = readable_weights(program, product.weight, 2, product.loader)
    filters, weights = weight_arguments(weight, weight_loader, tiles.rows, tiles.depth, tf32=tf32)
    activations, source = source_arguments(
        product.source, product.loader, product.walks, boxes, tiles.depth, tf32=tf32
    )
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
        bias=bias,
        result=product.descriptor(tiles.rows, boxes) if tiles.tma_store else product.target,
        source=source,
        weights=weights,
        bias_pitch=bias.strides[0] if bias else 0,
        target=target_argument(
            product.target, spreads, boxes, cells, product.skipped, tma=tiles.tma_store
        ),
        walk=tuple(map(Walk.axis, product.walks, product.trimmed_sizes)),
        boxes=boxes.axes(),
        schedule=schedule,
        ROWS=tiles.rows,
        PIXELS=tiles.pixels,
        DEPTH=tiles.depth,
        MERGED=product.cells,
        PAIRED=paired,
        PERSISTENT=tiles.persistent,
        PRECISION="tf32" if tf32 else "ieee",
    )


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))
