"""Implicit GEMM for the forward pass and the input gradient."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.compat.triton import INT8_CAN_POSE_AS_FP8
from convolt.convolution.gemm import staging
from convolt.convolution.gemm.loads import (
    Source,
    Weights,
    load_pixels,
    load_weights,
    source_arguments,
    weight_arguments,
)
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.staging import readable_output, readable_weights, reads_boxes_in_place
from convolt.convolution.gemm.stores import (
    Target,
    fetch_pixels,
    is_channels_first,
    store_pixels,
    target_argument,
    target_descriptor,
)
from convolt.convolution.gemm.tiles import Interleave, Tiles, timed_tiles
from convolt.convolution.layer import LayerViews, channels_last_scratch
from convolt.convolution.problem import Pass
from convolt.convolution.repair import raise_unless_finite
from convolt.core.dtypes import FLOATS, FP8, sum_dtype
from convolt.core.epilogue import Epilogue, channel_numbers
from convolt.core.geometry import Slide, ceil_div
from convolt.core.views import BATCH, CHANNEL, View
from convolt.device.gpu.copy import fold
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import Divisor, admit_next, divide, dot_accumulator_type
from convolt.device.gpu.walks import (
    BoxAxis,
    Boxes,
    Walk,
    WalkAxis,
    box_origin,
    lane_pixels,
    locate_tap,
    next_tap,
    nth_tap,
    split_phase,
    tap_ranges,
)
from convolt.pooling.gpu import spread
from convolt.runtime.arguments import Const
from convolt.runtime.recorder import Recorder
from convolt.sliding.gpu import Windowed

_SMALL_BUFFER_BYTES = 2**22  # not worth further launches
_LONGEST_SPREAD_ROW_BYTES = 256

_Cut = Callable[[View], View]


class Schedule(NamedTuple):
    """A tile's index counts row blocks fastest, then phases, boxes and groups.

    Tiles that run together thus read the same pixels, which stay in the L2 cache.
    """

    tiles: int
    row_blocks: Divisor
    phases: Const  # a pair counts as one
    boxes: Divisor  # that are some tile's own
    all_boxes: int
    backwards: int  # 1 to begin with the last tile, whose pixels a copy has left in the cache
    has_groups: Const
    depth: Divisor  # blocks of channels to sum over, or for the flat loader channels


@triton.jit
def conv_gemm(
    activations: "tl.tensor | tl.tensor_descriptor",
    filters: "tl.tensor | tl.tensor_descriptor",
    history: "tl.tensor_descriptor",
    annex_operand: "tl.tensor_descriptor",  # the filters or the activations, in the annex's blocks
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    result: "tl.tensor | tl.tensor_descriptor",
    alarm: tl.tensor,  # None unless the weights hold zeros that the layer's do not
    source: Source,
    weights: Weights,
    epilogue: KernelEpilogue,
    target: Target,
    residual_cells: Target,
    walk: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ANNEX_ROWS: tl.constexpr,  # at most one of these two is not zero
    ANNEX_PIXELS: tl.constexpr,
    MERGED: tl.constexpr,  # cells of the last axis that each channel has a row for
    PAIRED: tl.constexpr,  # whether a tile takes two neighbouring phases of the last axis
    PERSISTENT: tl.constexpr,  # whether one pipeline runs through all of a program's tiles
    PARTS: tl.constexpr,  # of a tile, that pass through shared memory in turn on their way out
    PRECISION: tl.constexpr,
    POSES_AS_FP8: tl.constexpr,  # see `runtime.int8_products`
    CHAINED: tl.constexpr,
) -> None:
    """Compute tiles of ROWS channels by one box of PIXELS.

    Tiles: weights [ROWS, DEPTH] @ pixels [DEPTH, PIXELS], over each tap and block of channels.
    Fast because: no column buffer exists; TMA fetches each tap's box straight into shared memory
    and fills in the padding; and with weights on the left, the sum is channels by pixels, which
    either memory order stores in whole vectors. A strided input gradient keeps its vectors by
    interleaving phases, MERGED or PAIRED, before it stores them.
    Triton's blocks are powers of two. An annex is a second, smaller block of sums that shares one
    operand with the first, so a tile can have 192 channels, or the size that fills a last wave.
    """
    element: tl.constexpr = result.dtype.element_ty if target.storer == "scatter" else result.dtype
    gathers: tl.constexpr = weights.loader == "gather"
    wide: tl.constexpr = dot_accumulator_type(
        filters.dtype.element_ty if gathers else filters.dtype
    )
    members: tl.constexpr = 2 if PAIRED else 1
    jobs = tl.cdiv(schedule.tiles - tl.program_id(0), tl.num_programs(0)) * members
    partner = tl.zeros((ROWS, PIXELS), element if residual is None else wide)
    if alarm is not None:
        admit_next(CHAINED)
        checksums = tl.zeros((ROWS // 2,), wide)
    for job in tl.range(jobs, flatten=PERSISTENT):
        tile = tl.program_id(0) + job // members * tl.num_programs(0)
        tile = tl.where(schedule.backwards == 1, schedule.tiles - 1 - tile, tile)
        rest, row_block = divide(tile, schedule.row_blocks)
        group, box = divide(rest // schedule.phases, schedule.boxes)
        if not schedule.has_groups:
            group = 0
        row = row_block * (ROWS + ANNEX_ROWS)
        origin = box_origin(box, boxes)
        first_phase = rest % schedule.phases * members
        phase = split_phase(first_phase + job % members, walk)

        ranges, taps, counters = tap_ranges(phase, origin, walk, boxes)
        steps = taps * schedule.depth.value
        if source.loader == "flat":
            steps = tl.cdiv(steps, DEPTH)
        if PERSISTENT:
            tl.assume(steps > 0)
        total = tl.zeros((ROWS, PIXELS), wide)
        if ANNEX_ROWS:
            annex = tl.zeros((ANNEX_ROWS, PIXELS), wide)
            annex_row, annex_origin = row + ROWS, origin
        elif ANNEX_PIXELS:
            annex = tl.zeros((ROWS, ANNEX_PIXELS), wide)
            annex_row, annex_origin = row, _annex_origin(box, boxes, schedule, PIXELS, ANNEX_PIXELS)
        block = 0
        for step in range(steps):
            if source.loader == "flat":
                index, depth = divide(step * DEPTH + tl.arange(0, DEPTH), schedule.depth)
                depth = tl.where(index < taps, depth, schedule.depth.value)
                tap = nth_tap(index, ranges, phase, walk)[0]
                shifts = nth_tap(index[:, None], ranges, phase, walk)[1]
                channel = depth[:, None]
            else:
                # Taps change fastest, so that a box's channels are reread while still cached.
                tap, shifts = locate_tap(counters, ranges, phase, walk)
                depth = block * DEPTH
                channel = depth
                counters, wrapped = next_tap(counters, ranges, walk)
                block += wrapped
            left = load_weights(filters, weights, group, tap, row, depth, ROWS, DEPTH)
            right = load_pixels(
                activations, source, walk, boxes, origin, shifts, group, channel, DEPTH, PIXELS,
                history,
            )  # fmt: skip
            total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
            if ANNEX_ROWS:
                lower = load_weights(
                    annex_operand, weights, group, tap, annex_row, depth, ANNEX_ROWS, DEPTH
                )
                annex = tl.dot(lower, right, annex, PRECISION, out_dtype=annex.dtype)
            elif ANNEX_PIXELS:
                further = load_pixels(
                    annex_operand, source, walk, boxes, annex_origin, shifts, group, channel, DEPTH,
                    ANNEX_PIXELS,
                )  # fmt: skip
                annex = tl.dot(left, further, annex, PRECISION, out_dtype=annex.dtype)

        if alarm is not None:
            checksums += _checksums(total)
            if ANNEX_PIXELS:
                checksums += _checksums(annex)
        blocks = ((total, row, origin),)
        if annex_operand is not None:
            blocks += ((annex, annex_row, annex_origin),)
        for i in tl.static_range(len(blocks)):
            cells, first_row, start = blocks[i]
            if POSES_AS_FP8:
                cells = cells.to(tl.int32, bitcast=True)
            if residual is None:  # rounded first, there is half as much to interleave
                channels = ((first_row + tl.arange(0, cells.shape[0])) // MERGED)[:, None]
                number, live = group * target.channels + channels, channels < target.channels
                cells = apply_epilogue(cells, bias, scale, None, epilogue, number, live, element)
            if PAIRED:
                cells, partner = tl.join(partner, cells).reshape(ROWS, 2 * PIXELS), cells
                phase = split_phase(first_phase, walk)
            elif MERGED > 1:
                cells = cells.reshape(cells.shape[0] // MERGED, MERGED, cells.shape[1])
                cells = cells.permute(0, 2, 1).reshape(cells.shape[0], cells.shape[2] * MERGED)
            if not PAIRED or job % members == 1:
                _store_parts(
                    result, bias, scale, residual, epilogue, target, residual_cells, boxes, start,
                    phase, group, first_row // MERGED, cells, PARTS, MERGED * members, element,
                )  # fmt: skip
    if alarm is not None:
        raise_unless_finite(alarm, checksums)


@triton.jit
def _checksums(tile: tl.tensor) -> tl.tensor:
    """Non-finite if some accumulator is, for one instruction in every four of them.

    A NaN or Inf in a pixel reaches all rows, so one of each lane's two will do; and a multiply-add
    takes in two columns. One that overflows raises a false alarm, which costs only time.
    """
    upper, _ = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 3, 1).split()
    even, odd = upper.reshape(tile.shape[0] // 2, tile.shape[1] // 2, 2).split()
    return tl.sum(even * odd, 1)


@triton.jit
def _annex_origin(
    box: tl.tensor,
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    PIXELS: tl.constexpr,
    ANNEX_PIXELS: tl.constexpr,
) -> tl.tuple:
    """The boxes that no tile has for its own are shared out. Any further annex lies outside."""
    sharers: tl.constexpr = PIXELS // ANNEX_PIXELS
    shared = schedule.boxes.value + box // sharers
    origin = lane_pixels(box_origin(shared, boxes), box % sharers * ANNEX_PIXELS, boxes)
    outside = boxes[0].box.radix.value << boxes[0].bits
    return (tl.where(shared < schedule.all_boxes, origin[0], outside),) + origin[1:]


@triton.jit
def _store_parts(
    result: "tl.tensor | tl.tensor_descriptor",
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    epilogue: KernelEpilogue,
    target: Target,
    residual_cells: Target,
    boxes: "tuple[BoxAxis, ...]",
    origin: tl.tuple,
    phase: tl.tuple,
    group: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    PARTS: tl.constexpr,
    CELLS: tl.constexpr,  # of a pixel
    ELEMENT: tl.constexpr,
) -> None:
    """With a residual, the tile still holds bare sums, and each part is finished here."""
    own = (channel + tl.arange(0, tile.shape[0]))[:, None]
    number, live = group * target.channels + own, own < target.channels
    parts = _in_parts(tile, PARTS)
    for i in tl.static_range(PARTS):
        start = lane_pixels(origin, i * tile.shape[1] // (PARTS * CELLS), boxes) if i else origin
        part = parts[i]
        if residual is not None:
            added = fetch_pixels(
                residual, residual_cells, boxes, start, phase, group, channel,
                part.shape[0], part.shape[1], CELLS,
            )  # fmt: skip
            part = apply_epilogue(part, bias, scale, added, epilogue, number, live, ELEMENT)
        store_pixels(result, target, boxes, start, phase, group, channel, part, CELLS)


@triton.jit
def _in_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Runs of its columns. Each lane keeps its own registers."""
    parts = (tile,)
    for _ in tl.static_range(int(PARTS).bit_length() - 1):
        halves = ()
        for i in tl.static_range(len(parts)):
            pair = parts[i].reshape(tile.shape[0], 2, parts[i].shape[1] // 2).permute(0, 2, 1)
            low, high = pair.split()
            halves += (low, high)
        parts = halves
    return parts


def launch(recorder: Recorder, product: Product, tiles: Tiles, *, tf32: bool) -> None:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    paired = tiles.interleave is Interleave.PAIRED
    boxes = product.boxes(tiles.pixels, product.cells + paired)
    operands = _operands(recorder, product, tiles, boxes, tf32=tf32)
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
        int(recorder.is_scratch(product.source)),
        Const(product.groups > 1),
        Divisor.of(depth if product.loader == "flat" else ceil_div(depth, tiles.depth)),
    )
    capacity = tiles.resources.blocks_per_sm * recorder.device.sm_count
    if count > capacity and not product.has_equal_tiles:
        capacity = _prime_up_to(capacity)  # so that no program keeps drawing the longest tiles
    # An annex has the taps of its tile's own box, so none may be skipped for that box alone.
    trimmed = (None,) * len(product.walks) if tiles.annex_pixels else product.trimmed_sizes
    recorder.launch(
        conv_gemm,
        min(count, capacity) if tiles.persistent else count,
        tiles.resources,
        alarm=recorder.alarm and recorder.alarm.words,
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
    recorder: Recorder, product: Product, tiles: Tiles, boxes: Boxes, *, tf32: bool
) -> dict[str, Any]:
    weight, weight_loader = readable_weights(recorder, product.weight, 2, product.loader)
    source, past = product.source, product.history
    is_plain = product.uses_tma and tiles.interleave is not Interleave.PAIRED
    is_hopper = recorder.device.capability == 90 and not recorder.device.interpreted
    poses_as_fp8 = source.dtype is torch.int8 and is_plain and is_hopper and INT8_CAN_POSE_AS_FP8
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

    residual, arguments = product.epilogue.residual, epilogue_arguments(product.epilogue)
    arguments["result"], arguments["target"] = reached(product.target)
    arguments["residual"], arguments["residual_cells"] = reached(residual)
    return arguments


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))


def candidates(recorder: Recorder, layer: LayerViews) -> dict[Tiles, float]:
    if _folds(layer):
        layer = next(_unfolded_pieces(recorder, layer))[0]
    layer = _without_edges(recorder, layer) or _compact(recorder, layer) or layer
    return dict(timed_tiles(Product.of(recorder, layer), recorder.device, tf32=layer.tf32))


def lower(recorder: Recorder, layer: LayerViews, tiles: Tiles) -> None:
    if _folds(layer):
        for piece, cut in _unfolded_pieces(recorder, layer):
            launch(recorder, Product.of(recorder, piece), tiles, tf32=layer.tf32)
            epilogue, channels = layer.epilogue.reshaped(cut), cut(channel_numbers(layer.input))
            fold(recorder, piece.input, cut(layer.input), layer.borders, epilogue, channels)
    elif inner := _without_edges(recorder, layer):
        launch(recorder, Product.of(recorder, inner), tiles, tf32=layer.tf32)
        lower_with_best_tiles(recorder, staging.edges(recorder, layer))
    elif compact := _compact(recorder, layer):
        launch(recorder, Product.of(recorder, compact), tiles, tf32=layer.tf32)
        image, cells = (each.input.flatten(0, BATCH) for each in (layer, compact))
        spread(recorder, Windowed(image, cells, layer.slides, divisor=1))
    else:
        launch(recorder, Product.of(recorder, layer), tiles, tf32=layer.tf32)


def lower_with_best_tiles(recorder: Recorder, layer: LayerViews) -> None:
    clocks = candidates(Recorder(recorder.device), layer)
    lower(recorder, layer, min(clocks, key=clocks.__getitem__))


def _without_edges(recorder: Recorder, layer: LayerViews) -> LayerViews | None:
    inner = staging.without_edges(layer) if layer.computes is Pass.FORWARD else None
    return inner if inner and reads_boxes_in_place(recorder.device, inner.simplified()) else None


def _compact(recorder: Recorder, layer: LayerViews) -> LayerViews | None:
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
        or not is_channels_first(result)
        or result.shape[-1] * result.dtype.itemsize > _LONGEST_SPREAD_ROW_BYTES
    ):
        return None
    batch, *size = (slide.output_size for slide in slides)
    # With channels outermost, all pixels make one axis, whose runs are aligned.
    cells = recorder.scratch((*result.shape[:BATCH], batch, *size), result.dtype)
    return replace(layer, input=cells, slides=tuple(Slide(n, n) for n in (batch, *size)))


def _folds(layer: LayerViews) -> bool:
    """An input gradient whose padding repeats cells first goes, unrounded, to a padded buffer."""
    return layer.computes is Pass.INPUT_GRAD and bool(layer.borders)


def _unfolded_pieces(recorder: Recorder, layer: LayerViews) -> Iterator[tuple[LayerViews, _Cut]]:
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
    buffer = channels_last_scratch(recorder, tuple(shape), dtype)
    bare = replace(layer, input=buffer, slides=slides, epilogue=Epilogue())
    whole = readable_output(recorder, bare)[0]
    for start in range(0, result.shape[axis], count):
        start = min(start, result.shape[axis] - count)  # the last piece overlaps, and so is alike
        if axis == CHANNEL:
            piece = replace(whole, weight=whole.weight.slice(2, start, count))
        else:
            slide = slides[axis - BATCH]
            part = replace(slide, size=count, before=slide.before + start)
            piece = whole.with_slides(axis - BATCH, 1, part)
        yield piece, methodcaller("slice", axis, start, count)
