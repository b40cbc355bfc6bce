"""Implicit GEMM for the forward pass and the input gradient: the kernel and its launches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.compat.triton import INT8_CAN_POSE_AS_FP8
from convolt.convolution.gemm import loads, staging
from convolt.convolution.gemm.loads import Source, Weights, load_pixels, load_weights
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.stores import Target, store_tile, target_descriptor
from convolt.convolution.gemm.tiles import GemmConfig, Interleave, estimates
from convolt.convolution.layer import (
    LayerViews,
    channels_last_scratch,
    is_channels_first,
    ungrouped,
)
from convolt.convolution.problem import Pass
from convolt.convolution.repair import raise_unless_finite
from convolt.core.dtypes import FLOATS, FP8, sum_dtype
from convolt.core.epilogue import Epilogue, channel_numbers
from convolt.core.geometry import Slide, ceil_div
from convolt.core.views import BATCH, CHANNEL, View
from convolt.device.gpu import walks
from convolt.device.gpu.copy import fold
from convolt.device.gpu.epilogue import (
    KernelEpilogue,
    accumulator_type,
    apply_epilogue,
    epilogue_arguments,
)
from convolt.device.gpu.indexing import Divisor, admit_next, divide
from convolt.device.gpu.walks import BoxAxis, Boxes, Walk, WalkAxis
from convolt.pooling.gpu import spread
from convolt.runtime.arguments import Const, Descriptor
from convolt.runtime.recorder import Recorder
from convolt.sliding.gpu import Windowed

_SMALL_BUFFER_BYTES = 2**22  # not worth further launches
_LONGEST_SPREAD_ROW_BYTES = 256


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
    extra_operand: "tl.tensor_descriptor",  # the filters or the activations, in the extra's tiles
    bias: tl.tensor,
    scale: tl.tensor,
    residual: "tl.tensor | tl.tensor_descriptor",
    result: "tl.tensor | tl.tensor_descriptor",
    alarm: tl.tensor,  # None unless the weights hold zeros that the layer's do not
    source: Source,
    weights: Weights,
    epilogue: KernelEpilogue,
    target: Target,
    residual_target: Target,
    walk: "tuple[WalkAxis, ...]",
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    BLOCK_M: tl.constexpr,  # rows: the result's channels, WIDTH rows for each
    BLOCK_N: tl.constexpr,  # columns: the result's pixels, in one box
    BLOCK_K: tl.constexpr,  # channels that one step sums
    EXTRA_M: tl.constexpr,  # rows of a second accumulator tile, or else 0
    EXTRA_N: tl.constexpr,  # its columns, where it has no EXTRA_M
    WIDTH: tl.constexpr,  # pixels of the last axis that each channel has a row for
    PAIRED: tl.constexpr,  # whether a tile takes two neighbouring phases of the last axis
    PERSISTENT: tl.constexpr,  # whether one pipeline runs through all of a CTA's tiles
    PARTS: tl.constexpr,  # of a tile, that pass through shared memory in turn on their way out
    PRECISION: tl.constexpr,
    POSES_AS_FP8: tl.constexpr,  # see `compat.int8_products`
    CHAINED: tl.constexpr,
) -> None:
    """Compute [BLOCK_M, BLOCK_N] tiles of the result, over each tap and block of channels.

    Layout: activations and result (group, channel, batch, *size); filters (group, tap, m, k).
    Tiles: weights [BLOCK_M, BLOCK_K] @ pixels [BLOCK_K, BLOCK_N]. Triton's tiles are powers of
    two, so an extra, smaller accumulator can share one operand with the first. A tile can then
    have 192 channels, or the size that fills a last wave.
    Fast because: no column buffer exists; TMA fetches each tap's box straight into shared memory
    and fills in the padding; and with weights on the left, the accumulator is channels by pixels,
    which either memory order stores in whole vectors. A strided input gradient keeps its vectors
    by interleaving phases, as WIDTH rows or PAIRED, before it stores them.
    """
    element: tl.constexpr = result.dtype.element_ty if target.storer == "scatter" else result.dtype
    gathers: tl.constexpr = weights.loader == "gather"
    operand_type: tl.constexpr = filters.dtype.element_ty if gathers else filters.dtype
    acc_type: tl.constexpr = accumulator_type(operand_type)
    tile_phases: tl.constexpr = 2 if PAIRED else 1
    jobs = tl.cdiv(schedule.tiles - tl.program_id(0), tl.num_programs(0)) * tile_phases
    partner = tl.zeros((BLOCK_M, BLOCK_N), element if residual is None else acc_type)
    if alarm is not None:
        admit_next(CHAINED)
        checksums = tl.zeros((BLOCK_M // 2,), acc_type)
    for job in tl.range(jobs, flatten=PERSISTENT):
        tile = tl.program_id(0) + job // tile_phases * tl.num_programs(0)
        tile = tl.where(schedule.backwards == 1, schedule.tiles - 1 - tile, tile)
        rest, row_block = divide(tile, schedule.row_blocks)
        group, box = divide(rest // schedule.phases, schedule.boxes)
        if not schedule.has_groups:
            group = 0
        row = row_block * (BLOCK_M + EXTRA_M)
        origin = walks.box_origin(box, boxes)
        first_phase = rest % schedule.phases * tile_phases
        phase = walks.split_phase(first_phase + job % tile_phases, walk)

        ranges, taps, counters = walks.tap_ranges(phase, origin, walk, boxes)
        steps = taps * schedule.depth.value
        if source.loader == "flat":
            steps = tl.cdiv(steps, BLOCK_K)
        if PERSISTENT:
            tl.assume(steps > 0)
        acc = tl.zeros((BLOCK_M, BLOCK_N), acc_type)
        if EXTRA_M:
            extra = tl.zeros((EXTRA_M, BLOCK_N), acc_type)
            extra_row, extra_origin = row + BLOCK_M, origin
        elif EXTRA_N:
            extra = tl.zeros((BLOCK_M, EXTRA_N), acc_type)
            extra_row, extra_origin = row, _extra_origin(box, boxes, schedule, BLOCK_N, EXTRA_N)
        block = 0
        for step in range(steps):
            if source.loader == "flat":
                index, depth = divide(step * BLOCK_K + tl.arange(0, BLOCK_K), schedule.depth)
                depth = tl.where(index < taps, depth, schedule.depth.value)
                tap = walks.nth_tap(index, ranges, phase, walk)[0]
                shifts = walks.nth_tap(index[:, None], ranges, phase, walk)[1]
                channel = depth[:, None]
            else:
                # Taps change fastest, so that a box's channels are reread while still cached.
                tap, shifts = walks.locate_tap(counters, ranges, phase, walk)
                depth = block * BLOCK_K
                channel = depth
                counters, wrapped = walks.next_tap(counters, ranges, walk)
                block += wrapped
            left = load_weights(filters, weights, group, tap, row, depth, BLOCK_M, BLOCK_K)
            right = load_pixels(
                activations, source, walk, boxes, origin, shifts, group, channel, BLOCK_K, BLOCK_N,
                history,
            )  # fmt: skip
            acc = tl.dot(left, right, acc, PRECISION, out_dtype=acc.dtype)
            if EXTRA_M:
                lower = load_weights(
                    extra_operand, weights, group, tap, extra_row, depth, EXTRA_M, BLOCK_K
                )
                extra = tl.dot(lower, right, extra, PRECISION, out_dtype=extra.dtype)
            elif EXTRA_N:
                further = load_pixels(
                    extra_operand, source, walk, boxes, extra_origin, shifts, group, channel,
                    BLOCK_K, EXTRA_N,
                )  # fmt: skip
                extra = tl.dot(left, further, extra, PRECISION, out_dtype=extra.dtype)

        if alarm is not None:
            checksums += _checksums(acc)
            if EXTRA_N:
                checksums += _checksums(extra)
        blocks = ((acc, row, origin),)
        if extra_operand is not None:
            blocks += ((extra, extra_row, extra_origin),)
        for i in tl.static_range(len(blocks)):
            values, first_row, start = blocks[i]
            if POSES_AS_FP8:
                values = values.to(tl.int32, bitcast=True)
            if residual is None:  # rounded first, there is half as much to interleave
                channels = ((first_row + tl.arange(0, values.shape[0])) // WIDTH)[:, None]
                number, live = group * target.channels + channels, channels < target.channels
                values = apply_epilogue(values, bias, scale, None, epilogue, number, live, element)
            if PAIRED:
                values, partner = tl.join(partner, values).reshape(BLOCK_M, 2 * BLOCK_N), values
                phase = walks.split_phase(first_phase, walk)
            elif WIDTH > 1:
                values = values.reshape(values.shape[0] // WIDTH, WIDTH, values.shape[1])
                values = values.permute(0, 2, 1).reshape(values.shape[0], values.shape[2] * WIDTH)
            if not PAIRED or job % tile_phases == 1:
                store_tile(
                    result, bias, scale, residual, epilogue, target, residual_target, boxes, start,
                    phase, group, first_row // WIDTH, values, PARTS, WIDTH * tile_phases, element,
                )  # fmt: skip
    if alarm is not None:
        raise_unless_finite(alarm, checksums)


@triton.jit
def _checksums(tile: tl.tensor) -> tl.tensor:
    """Non-finite if some accumulator is, for one instruction in every four of them.

    A NaN or Inf in a pixel reaches all rows, so one of each thread's two will do; and an FMA
    takes in two columns. One that overflows raises a false alarm, which costs only time.
    """
    upper, _ = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 3, 1).split()
    even, odd = upper.reshape(tile.shape[0] // 2, tile.shape[1] // 2, 2).split()
    return tl.sum(even * odd, 1)


@triton.jit
def _extra_origin(
    box: tl.tensor,
    boxes: "tuple[BoxAxis, ...]",
    schedule: Schedule,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
) -> tl.tuple:
    """The boxes that no tile has for its own are shared out. Any further one lies outside."""
    per_box: tl.constexpr = BLOCK_N // EXTRA_N
    shared = schedule.boxes.value + box // per_box
    origin = walks.box_pixels(walks.box_origin(shared, boxes), box % per_box * EXTRA_N, boxes)
    outside = boxes[0].box.radix.value << boxes[0].bits
    return (tl.where(shared < schedule.all_boxes, origin[0], outside),) + origin[1:]


def launch(recorder: Recorder, product: Product, config: GemmConfig) -> None:
    """Record `conv_gemm`, after any copy that packs the weights."""
    if config.interleave is Interleave.MERGED:
        product = product.merged()
    boxes = config.boxes(product)
    operands = _operands(recorder, product, config, boxes)
    tiles = config.count_tiles(product, boxes)
    depth = product.depth if product.loader == "flat" else ceil_div(product.depth, config.block_k)
    schedule = Schedule(
        tiles,
        Divisor.of(config.row_blocks(product)),
        Const(product.phases // config.tile_phases),
        Divisor.of(config.own_boxes(boxes)),
        boxes.total,
        int(recorder.is_scratch(product.source)),
        Const(product.groups > 1),
        Divisor.of(depth),
    )
    capacity = config.resources.blocks_per_sm * recorder.device.sm_count
    if tiles > capacity and not product.has_equal_tiles:
        capacity = _prime_up_to(capacity)  # so that no CTA keeps drawing the longest tiles
    # Extra columns have the taps of the tile's own box, so none may be skipped for that box alone.
    trimmed = (None,) * len(product.walks) if config.extra_n else product.trimmed_sizes
    recorder.launch(
        conv_gemm,
        min(tiles, capacity) if config.persistent else tiles,
        config.resources,
        alarm=recorder.alarm and recorder.alarm.words,
        walk=tuple(map(Walk.axis, product.walks, trimmed)),
        boxes=boxes.axes(),
        schedule=schedule,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        EXTRA_M=config.extra_m,
        EXTRA_N=config.extra_n,
        WIDTH=product.width,
        PAIRED=config.interleave is Interleave.PAIRED,
        PARTS=config.store_parts,
        PERSISTENT=config.persistent,
        PRECISION="tf32" if product.tf32 else "ieee",
        **operands,
        **_results(product, config, boxes),
    )


def _operands(
    recorder: Recorder, product: Product, config: GemmConfig, boxes: Boxes
) -> dict[str, Any]:
    """The arguments for the main loop's loads."""
    weight, weight_loader = staging.readable_weights(recorder, product.weight, product.loader)
    source, history, loader, tf32 = product.source, product.history, product.loader, product.tf32
    is_plain = product.uses_tma and config.interleave is not Interleave.PAIRED
    is_hopper = recorder.device.capability == 90 and not recorder.device.interpreted
    poses_as_fp8 = source.dtype is torch.int8 and is_plain and is_hopper and INT8_CAN_POSE_AS_FP8
    if poses_as_fp8:
        weight, source = replace(weight, dtype=FP8), replace(source, dtype=FP8)
        history = history and replace(history, dtype=FP8)

    def weights(block_m: int) -> View | Descriptor:
        return loads.weights_operand(weight, weight_loader, block_m, config.block_k, tf32=tf32)

    def pixels(view: View, boxes: Boxes) -> View | Descriptor:
        return loads.pixels_operand(view, loader, product.walks, boxes, config.block_k, tf32=tf32)

    described = Source.of(source, loader, product.walks, tf32=tf32)
    for index, mode in product.borders:
        size = (history if history and mode == "zeros" else source).shape[BATCH + index]
        described = described.with_border(index, size, mode)
    extra = None
    if config.extra_m:
        extra = weights(config.extra_m)
    elif config.extra_n:
        extra = pixels(source, boxes.part(config.block_n // config.extra_n))
    return {
        "activations": pixels(source, boxes),
        "filters": weights(config.block_m),
        "history": history and pixels(history, boxes),
        "extra_operand": extra,
        "source": described,
        "weights": Weights.of(weight, weight_loader, tf32=tf32),
        "POSES_AS_FP8": poses_as_fp8,
    }


def _results(product: Product, config: GemmConfig, boxes: Boxes) -> dict[str, Any]:
    """The arguments for the epilogue. A residual comes by TMA if the result goes so."""
    spreads, part = product.spreads, boxes.part(config.store_parts)
    width = product.width * config.tile_phases

    def reached(view: View | None) -> tuple[Any, Any]:
        if view is None:
            return None, None
        if config.tma_store and (by_tma := target_descriptor(view, spreads, part, config.block_m)):
            return by_tma, Target.by_tma(view, spreads)
        return view, Target.by_pointers(view, spreads, boxes, width, product.skipped)

    arguments = epilogue_arguments(product.epilogue)
    arguments["result"], arguments["target"] = reached(product.target)
    arguments["residual"], arguments["residual_target"] = reached(product.epilogue.residual)
    return arguments


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))


def candidates(recorder: Recorder, layer: LayerViews) -> dict[GemmConfig, float]:
    return estimates(Product.of(recorder, next(_launched(recorder, layer))), recorder.device)


def lower(recorder: Recorder, layer: LayerViews, config: GemmConfig) -> None:
    for each in _launched(recorder, layer):
        launch(recorder, Product.of(recorder, each), config)


def lower_with_best_config(recorder: Recorder, layer: LayerViews) -> None:
    clocks = candidates(Recorder(recorder.device), layer)
    lower(recorder, layer, min(clocks, key=clocks.__getitem__))


def _launched(recorder: Recorder, layer: LayerViews) -> Iterator[LayerViews]:
    """The layers that `conv_gemm` computes. After each, this records whatever has to follow it."""
    if layer.computes is Pass.INPUT_GRAD and layer.borders:
        yield from _folded_pieces(recorder, layer)
    elif inner := staging.without_edges(recorder.device, layer):
        yield inner
        lower_with_best_config(recorder, staging.edges(recorder, layer))
    elif compact := _compact(recorder, layer):
        yield compact
        image, windows = ungrouped(layer.input), ungrouped(compact.input)
        spread(recorder, Windowed(image, windows, layer.slides, divisor=1))
    else:
        yield layer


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
    sizes = layer.output.shape[BATCH:]
    # With channels outermost, all pixels make one axis, whose runs are aligned.
    dense = recorder.scratch((*result.shape[:BATCH], *sizes), result.dtype)
    return replace(layer, input=dense, slides=tuple(map(Slide, sizes, sizes)))


def _folded_pieces(recorder: Recorder, layer: LayerViews) -> Iterator[LayerViews]:
    """An input gradient whose padding repeats pixels goes, unrounded, through a padded buffer.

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
    whole = staging.readable_output(recorder, bare)[0]
    for start in range(0, result.shape[axis], count):
        start = min(start, result.shape[axis] - count)  # the last piece overlaps, and so is alike
        if axis == CHANNEL:
            yield replace(whole, weight=whole.weight.slice(2, start, count))
        else:
            slide = slides[axis - BATCH]
            part = replace(slide, size=count, before=slide.before + start)
            yield whole.with_slides(axis - BATCH, 1, part)
        cut = methodcaller("slice", axis, start, count)
        epilogue, channels = layer.epilogue.reshaped(cut), cut(channel_numbers(result))
        fold(recorder, buffer, cut(result), layer.borders, epilogue, channels)
