"""Launching `conv_gemm` on one product."""

import math
from dataclasses import replace
from typing import Any

import torch

from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import readable_weights
from convolt.algorithms.lowering.tiles import Interleave, Tiles
from convolt.kernels.gpu.boxes import Boxes
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.epilogue import epilogue_arguments
from convolt.kernels.gpu.gemm import Schedule, conv_gemm
from convolt.kernels.gpu.sources import source_arguments
from convolt.kernels.gpu.targets import target_argument, target_descriptor
from convolt.kernels.gpu.walks import Walk
from convolt.kernels.gpu.weights import weight_arguments
from convolt.problems.epilogue import FP8
from convolt.problems.integers import ceil_div
from convolt.runtime.arguments import Const
from convolt.runtime.int8_products import can_pose_as_fp8
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View


def launch(program: Program, product: Product, tiles: Tiles, *, tf32: bool) -> None:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    paired = tiles.interleave is Interleave.PAIRED
    boxes = product.boxes(tiles.pixels, product.cells + paired)
    operands = _operands(program, product, tiles, boxes, tf32=tf32)
    row_blocks, own_boxes = tiles.row_blocks(product), tiles.own_boxes(boxes)
    phases = product.phases // (1 + paired)
    count = tiles.count(product, boxes)
    depth = product.source.shape[CHANNEL]
    schedule = Schedule(
        count,
        Divisor.of(row_blocks),
        Const(phases),
        Divisor.of(own_boxes),
        boxes.total,
        int(program.is_scratch(product.source)),
        Const(product.groups > 1),
        Divisor.of(depth if product.loader == "flat" else ceil_div(depth, tiles.depth)),
    )
    capacity = tiles.resources.resident * program.device.processors
    if count > capacity and not product.has_equal_tiles:
        capacity = _prime_up_to(capacity)  # so that no program keeps drawing the longest tiles
    # An annex has the taps of its tile's own box, so none may be skipped for that box alone.
    trimmed = (None,) * len(product.walks) if tiles.annex_pixels else product.trimmed_sizes
    program.launch(
        conv_gemm,
        min(count, capacity) if tiles.persistent else count,
        tiles.resources,
        alarm=program.alarm and program.alarm.words,
        walk=tuple(map(Walk.axis, product.walks, trimmed)),
        boxes=boxes.axes(),
        schedule=schedule,
        ROWS=tiles.rows,
        PIXELS=tiles.pixels,
        DEPTH=tiles.depth,
        ANNEX_ROWS=tiles.annex_rows,
        ANNEX_PIXELS=tiles.annex_pixels,
        MERGED=product.cells,
        PAIRED=paired,
        PARTS=tiles.parts,
        PERSISTENT=tiles.persistent,
        PRECISION="tf32" if tf32 else "ieee",
        **operands,
        **_results(product, tiles, boxes, product.cells + paired),
    )


def _operands(
    program: Program, product: Product, tiles: Tiles, boxes: Boxes, *, tf32: bool
) -> dict[str, Any]:
    weight, weight_loader = readable_weights(program, product.weight, 2, product.loader)
    source, past = product.source, product.history
    is_plain = product.uses_tma and tiles.interleave is not Interleave.PAIRED
    poses_as_fp8 = source.dtype is torch.int8 and is_plain and can_pose_as_fp8(program.device)
    if poses_as_fp8:
        weight, source = replace(weight, dtype=FP8), replace(source, dtype=FP8)
        past = past and replace(past, dtype=FP8)
    filters, weights = weight_arguments(weight, weight_loader, tiles.rows, tiles.depth, tf32=tf32)
    reading = (product.loader, product.walks, boxes, tiles.depth)
    borders = {
        index: ((past if past and mode == "zeros" else source).shape[BATCH + index], mode)
        for index, mode in product.borders
    }
    activations, described = source_arguments(source, *reading, tf32=tf32, borders=borders)
    annex = None
    if tiles.annex_rows:
        annex = weight_arguments(weight, weight_loader, tiles.annex_rows, tiles.depth, tf32=tf32)[0]
    elif tiles.annex_pixels:
        part = boxes.part(tiles.pixels // tiles.annex_pixels)
        annex = source_arguments(source, *reading[:2], part, tiles.depth, tf32=tf32)[0]
    return {
        "annex_operand": annex,
        "activations": activations,
        "source": described,
        "history": past and source_arguments(past, *reading, tf32=tf32)[0],
        "filters": filters,
        "weights": weights,
        "POSES_AS_FP8": poses_as_fp8,
    }


def _results(product: Product, tiles: Tiles, boxes: Boxes, cells: int) -> dict[str, Any]:
    """The arguments for what follows the sums. A residual comes by TMA if the result goes so."""
    spreads = [walk.phases for walk in product.walks]
    spreads[-1] *= product.cells

    def reached(view: View | None) -> tuple[Any, Any]:
        if view is None:
            return None, None
        part = boxes.part(tiles.parts)
        descriptor = target_descriptor(view, spreads, part, tiles.rows) if tiles.tma_store else None
        where = target_argument(view, spreads, boxes, cells, product.skipped, tma=bool(descriptor))
        return descriptor or view, where

    residual, arguments = product.epilogue.residual, epilogue_arguments(**vars(product.epilogue))
    arguments["result"], arguments["target"] = reached(product.target)
    arguments["residual"], arguments["residual_cells"] = reached(residual)
    return arguments


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))
