"""Launching the implicit GEMM of a forward pass or an input gradient."""

import math
from dataclasses import replace

import torch

from convolt.algorithms.layer import Layer, channels_last_scratch
from convolt.algorithms.lowering.copies import fold
from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import readable_weights
from convolt.algorithms.lowering.tiles import Interleave, Tiles, ranked_tiles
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


def candidates(program: Program, layer: Layer) -> list[Tiles]:
    product = Product.of(program, _unfolded(program, layer))
    return ranked_tiles(product, program.device, tf32=layer.tf32)


def lower(program: Program, layer: Layer, tiles: Tiles) -> None:
    unfolded = _unfolded(program, layer)
    launch(program, Product.of(program, unfolded), tiles, unfolded.bias, tf32=layer.tf32)
    if unfolded is not layer:
        bias = layer.bias and layer.bias.split(0, layer.in_channels)
        for size in layer.input.shape[BATCH:]:
            bias = bias and bias.expand(bias.rank, size)
        fold(program, unfolded.input, layer.input, layer.borders, bias)


def _unfolded(program: Program, layer: Layer) -> Layer:
    """An input gradient whose padding repeats cells first goes, unrounded, to a padded buffer."""
    if layer.computes is not Pass.INPUT_GRAD or not layer.borders:
        return layer
    slides = layer.with_borders_inside()
    shape = (*layer.input.shape[:BATCH], *(slide.size for slide in slides))
    dtype = torch.promote_types(layer.input.dtype, torch.float32)
    input = channels_last_scratch(program, shape, dtype)
    return replace(layer, input=input, slides=slides, bias=None)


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
