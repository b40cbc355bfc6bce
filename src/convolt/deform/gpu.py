"""The GPU's kernels for deformable convolution and its gradients, each after its launcher.

They are implicit GEMMs that make one operand, the samples, as they go. `gpu_operands` gives the
layout of every tensor.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.deform import gpu_operands
from convolt.deform.algorithms import DeformProblem
from convolt.deform.gpu_operands import (
    DeformViews,
    Points,
    Sampling,
    Tile,
    block_of,
    flat_index,
    has_share,
    load_gradients,
    load_samples,
    load_shifts,
    load_weights,
    locate_corner,
    multiply_add,
    pixel_indices,
    pixels_of,
    points_of,
    times_share,
)
from convolt.device.gpu.copy import copy, sum_axes
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Digit, Divisor, digit, digits, divide, tile_offsets
from convolt.runtime.arguments import Int, pitches
from convolt.runtime.recorder import Recorder

_FEWEST_SPLIT_STEPS = 4  # that repay the storing and adding of partial sums
_STORED_PIXELS = tl.constexpr(32)


class Schedule(NamedTuple):
    """A CTA's part of the output, or of the weight's gradient, under split-K."""

    split: Digit
    group: Digit
    tile: Digit  # of pixels; for the weight gradient, a block within the group
    row_block: Digit
    steps: int  # blocks in a group; for the weight gradient, tiles of pixels
    split_steps: int


class DataSchedule(NamedTuple):
    """A CTA's positions. It takes all channels that use them, and so sums without atomics."""

    tile: Digit
    offset_group: Digit
    tap_block: Digit
    channel_blocks: int  # in an offset group
    segments: Divisor  # in a weight group


def lower(recorder: Recorder, problem: DeformProblem) -> None:
    views = DeformViews(problem)
    inputs = gpu_operands.stage_input(recorder, views)
    if not problem.is_backward:
        return _launch_forward(recorder, views, inputs)
    gradients = gpu_operands.stage_gradient(recorder, views)
    if problem.weight_grad:
        weight_grad = View.of("weight_grad", problem.weight_grad)
        _launch_weight_grad(recorder, views, inputs, gradients, views.as_weight(weight_grad))
    if problem.input_grad or problem.offset_grad or problem.mask_grad:
        _launch_data_grad(recorder, views, inputs, gradients)


def _group_blocks(views: DeformViews, tile: Tile) -> int:
    channel_blocks = views.segments // views.groups * views.padded_channels // tile.channels
    return channel_blocks * ceil_div(views.problem.taps, tile.taps)


def _split_k(
    recorder: Recorder, tile: Tile, counts: tuple[int, int, int], steps: int
) -> tuple[Schedule, int]:
    """Split the steps among as many CTAs as the GPU runs at once. Also gives their number.

    `counts` are those of groups, tiles and blocks of rows.
    """
    room = recorder.device.sm_count * tile.resources.blocks_per_sm // math.prod(counts)
    split_steps = max(ceil_div(steps, max(room, 1)), _FEWEST_SPLIT_STEPS)
    splits = ceil_div(steps, split_steps)
    split, group, own_tile, row_block = digits((splits, *counts))
    schedule = Schedule(split, group, own_tile, row_block, steps, split_steps)
    return schedule, splits * math.prod(counts)


@triton.jit
def _own_steps(schedule: Schedule) -> tuple[tl.tensor, tl.tensor]:
    first = digit(tl.program_id(0), schedule.split) * schedule.split_steps
    return first, tl.minimum(first + schedule.split_steps, schedule.steps)


def _accumulators(recorder: Recorder, view: View, count: int) -> View:
    """Scratch for a stack of them, each laid out as a view that has no gaps."""
    memory = recorder.scratch((count, view.numel), sum_dtype(view.dtype))
    return replace(memory, shape=(count, *view.shape), strides=(view.numel, *view.strides))


def _launch_forward(recorder: Recorder, views: DeformViews, inputs: View) -> None:
    problem, result, tile = views.problem, views.output, gpu_operands.sampling_tile(views)
    weight = gpu_operands.pack_weight(recorder, views, tile)
    bias = problem.bias and View.of("bias", problem.bias).split(0, views.rows)
    if problem.is_depthwise:  # a tile's rows are its channels
        tile, steps = tile._replace(rows=tile.channels), problem.taps
    else:
        steps = _group_blocks(views, tile)
    counts = (views.groups, ceil_div(problem.pixels, tile.pixels), ceil_div(views.rows, tile.rows))
    schedule, ctas = _split_k(recorder, tile, counts, steps)
    splits = schedule.split.radix.value
    partials = _accumulators(recorder, result, splits if splits > 1 else 0)
    is_channels_first = views.rows == 1 or result.strides[-1] != 1
    vector = 1 if is_channels_first else result.vector(-1)
    recorder.launch(
        deform_gemm,
        ctas,
        tile.resources,
        **gpu_operands.sampling_arguments(views, tile, inputs),
        weight=weight,
        bias=bias,
        result=result,
        partials=partials,
        weight_pitches=gpu_operands.vector_pitches(weight, tile),
        bias_pitches=bias and pitches(bias, None),
        result_pitches=pitches(result, None if is_channels_first else -1, vector),
        partial_pitch=Int(result.numel if splits > 1 else 0, vector),
        row_count=Int(views.rows, vector),
        schedule=schedule,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.pixels,
        CHANNELS_FIRST=is_channels_first,
    )
    if splits > 1:
        sum_axes(recorder, partials, result)


@triton.jit
def deform_gemm(
    inputs: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,  # (batch, *pixel, group, row)
    partials: tl.tensor,  # for each split, if there are several, a tensor laid out as `result`
    input_pitches: tl.tuple,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    weight_pitches: tl.tuple,
    bias_pitches: tl.tuple,
    result_pitches: tl.tuple,
    partial_pitch: tl.tensor,
    row_count: tl.tensor,
    sampling: Sampling,
    schedule: Schedule,
    BLOCK_M: tl.constexpr,  # output channels per CTA
    BLOCK_N: tl.constexpr,  # output pixels per CTA
    BLOCK_TAPS: tl.constexpr,  # taps per step
    BLOCK_C: tl.constexpr,  # input channels per step
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,  # whether the result's pixels lie closer than its rows
) -> None:
    """Compute one [BLOCK_M, BLOCK_N] tile of the output, over one split of a group's blocks.

    Tiles: weight [BLOCK_M, K] @ samples [K, BLOCK_N], where K = BLOCK_TAPS * BLOCK_C.
    Fast because: samples go from registers to the tensor cores, and serve all rows; each corner is
    read as whole vectors; and taps change fastest, so they find each other's pixels in the cache.
    """
    element: tl.constexpr = inputs.dtype.element_ty
    cta = tl.program_id(0)
    group = digit(cta, schedule.group)
    tile = digit(cta, schedule.tile)
    pixels = pixels_of(tile, sampling, BLOCK_N)
    row_block = digit(cta, schedule.row_block)
    rows = (row_block * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    run = group * sampling.channel_blocks.value + row_block if DEPTHWISE else group  # of blocks

    acc = tl.zeros((BLOCK_M, BLOCK_N), accumulator_type(element))
    first, last = _own_steps(schedule)
    ahead = block_of(run * schedule.steps + first, sampling, BLOCK_TAPS, BLOCK_C)
    shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, pixels, ahead)
    for step in range(first, last):
        block = block_of(run * schedule.steps + step, sampling, BLOCK_TAPS, BLOCK_C)
        points = points_of(shifts, sampling, pixels, block, acc.dtype)
        samples = load_samples(inputs, input_pitches, sampling, pixels, block, points)
        following = run * schedule.steps + tl.minimum(step + 1, last - 1)
        ahead = block_of(following, sampling, BLOCK_TAPS, BLOCK_C)
        shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, pixels, ahead)
        weights = load_weights(weight, weight_pitches, None if DEPTHWISE else rows, block)
        if DEPTHWISE:
            acc += (samples * weights).T
        else:
            acc = multiply_add(weights, samples.to(element).T, acc, PRECISION)

    is_row = rows < row_count
    if bias is not None:
        bias += flat_index((group, rows), bias_pitches)
        acc += tl.load(bias, is_row & (first == 0), 0)
    starts = group * result_pitches[len(pixels.indices)]
    starts += rows * result_pitches[len(pixels.indices) + 1]
    if schedule.split.radix.value == 1:
        rounded = acc.to(element)
        _store(result, result_pitches, sampling, starts, is_row, tile, rounded, CHANNELS_FIRST)
    else:
        partials += digit(cta, schedule.split) * partial_pitch
        _store(partials, result_pitches, sampling, starts, is_row, tile, acc, CHANNELS_FIRST)


@triton.jit
def _store(
    result: tl.tensor,
    pitches: tl.tuple,
    sampling: Sampling,
    row_starts: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    acc: tl.tensor,
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """In narrow parts: the shared memory that turns a tile for storing is lost to the L1 cache."""
    half: tl.constexpr = acc.shape[1] // 2
    if half >= _STORED_PIXELS:
        left, right = acc.reshape(acc.shape[0], 2, half).permute(0, 2, 1).split()
        _store(result, pitches, sampling, row_starts, is_row, 2 * tile, left, CHANNELS_FIRST)
        _store(result, pitches, sampling, row_starts, is_row, 2 * tile + 1, right, CHANNELS_FIRST)
    else:
        flat = (tile * acc.shape[1] + tl.arange(0, acc.shape[1]))[None, :]
        pixel_starts = flat_index(pixel_indices(flat, sampling), pitches)
        index = tile_offsets(row_starts, pixel_starts, CHANNELS_FIRST)
        tl.store(result + index, acc, is_row & (flat < sampling.pixels))


def _launch_weight_grad(
    recorder: Recorder, views: DeformViews, inputs: View, gradients: View, target: View
) -> None:
    tile = gpu_operands.sampling_tile(views)
    counts = (views.groups, _group_blocks(views, tile), ceil_div(views.weight_rows, tile.rows))
    schedule, ctas = _split_k(recorder, tile, counts, ceil_div(views.problem.pixels, tile.pixels))
    shape = (schedule.split.radix.value, *gpu_operands.packed_shape(views, tile))
    partials = recorder.scratch(shape, sum_dtype(inputs.dtype))
    recorder.launch(
        deform_weight_grad,
        ctas,
        tile.resources,
        **gpu_operands.sampling_arguments(views, tile, inputs),
        **gpu_operands.gradient_arguments(gradients),
        partials=partials,
        partial_pitches=gpu_operands.vector_pitches(partials.flatten(1, 3), tile),
        schedule=schedule,
        BLOCK_M=tile.rows,
        BLOCK_K=tile.pixels,
    )
    for axis, size in enumerate(target.shape, 1):
        partials = partials.slice(axis, 0, size)
    sum_axes(recorder, partials, target)


@triton.jit
def deform_weight_grad(
    inputs: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    gradients: tl.tensor,
    partials: tl.tensor,  # (split, segment, row, tap, channel), in whole tiles
    input_pitches: tl.tuple,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    gradient_pitches: tl.tuple,
    partial_pitches: tl.tuple,
    row_count: tl.tensor,
    sampling: Sampling,
    schedule: Schedule,
    BLOCK_M: tl.constexpr,  # output channels per CTA
    BLOCK_K: tl.constexpr,  # output pixels per step
    BLOCK_TAPS: tl.constexpr,  # taps per CTA
    BLOCK_C: tl.constexpr,  # input channels per CTA
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """Sum the gradient of BLOCK_M rows of one block of the weight, over one split's pixels.

    Tiles: gradients [BLOCK_M, BLOCK_K] @ samples [BLOCK_K, BLOCK_TAPS * BLOCK_C].
    Fast because: making the samples again costs less than keeping them, and the CTAs of a split
    run side by side, so they read the same pixels from the L2 cache.
    """
    element: tl.constexpr = inputs.dtype.element_ty
    cta = tl.program_id(0)
    group = digit(cta, schedule.group)
    block_index = group * schedule.tile.radix.value + digit(cta, schedule.tile)
    block = block_of(block_index, sampling, BLOCK_TAPS, BLOCK_C)
    weight_rows = digit(cta, schedule.row_block) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = block.columns[1] if DEPTHWISE else weight_rows

    height: tl.constexpr = BLOCK_K if DEPTHWISE else BLOCK_M
    acc = tl.zeros((height, BLOCK_TAPS * BLOCK_C), accumulator_type(element))
    first, last = _own_steps(schedule)
    ahead = pixels_of(first, sampling, BLOCK_K)
    shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, ahead, block)
    for tile in range(first, last):
        pixels = pixels_of(tile, sampling, BLOCK_K)
        points = points_of(shifts, sampling, pixels, block, acc.dtype)
        samples = load_samples(inputs, input_pitches, sampling, pixels, block, points)
        ahead = pixels_of(tile + 1, sampling, BLOCK_K)
        shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, ahead, block)
        gradient = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
        if DEPTHWISE:
            acc += gradient * samples
        else:
            acc = multiply_add(gradient.T, samples.to(element), acc, PRECISION)

    if DEPTHWISE:
        acc = tl.sum(acc, 0, keep_dims=True)
    indices = (digit(cta, schedule.split), block.segment, weight_rows[:, None]) + block.columns
    tl.store(partials + flat_index(indices, partial_pitches), acc)


def _launch_data_grad(
    recorder: Recorder, views: DeformViews, inputs: View, gradients: View
) -> None:
    problem, tile = views.problem, gpu_operands.data_grad_tile(views)
    weight = gpu_operands.pack_weight(recorder, views, tile)
    input_acc = views.input_grad and _accumulators(recorder, inputs, 1)
    if input_acc:
        flat = replace(input_acc, shape=(input_acc.numel,), strides=(1,))
        copy(recorder, flat.slice(0, 0, 0), flat)  # zeros, as the padding of nothing
    tap_blocks = ceil_div(problem.taps, tile.taps)
    counts = (ceil_div(problem.pixels, tile.pixels), problem.offset_groups, tap_blocks)
    blocks = views.segments // problem.offset_groups * views.padded_channels // tile.channels
    segments = Divisor.of(views.segments // views.groups)
    arguments = gpu_operands.sampling_arguments(views, tile, inputs)
    if not (views.offset_grad or views.mask_grad):
        arguments["inputs"] = None
    recorder.launch(
        deform_data_grad,
        math.prod(counts),
        tile.resources,
        **arguments,
        **gpu_operands.gradient_arguments(gradients),
        weight=weight,
        input_acc=input_acc,
        offset_grads=views.offset_grad,
        mask_grads=views.mask_grad,
        weight_pitches=gpu_operands.vector_pitches(weight, tile),
        offset_grad_pitches=views.offset_grad and pitches(views.offset_grad, None),
        mask_grad_pitches=views.mask_grad and pitches(views.mask_grad, None),
        schedule=DataSchedule._make((*digits(counts), blocks, segments)),
        BLOCK_M=tile.pixels,
        BLOCK_K=tile.rows,
    )
    if input_acc:
        sum_axes(recorder, input_acc.slice(-1, 0, views.channels), views.input_grad)


@triton.jit
def deform_data_grad(
    inputs: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    weight: tl.tensor,
    gradients: tl.tensor,
    input_acc: tl.tensor,  # laid out as `inputs`, and zero at first
    offset_grads: tl.tensor,
    mask_grads: tl.tensor,
    input_pitches: tl.tuple,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    weight_pitches: tl.tuple,
    gradient_pitches: tl.tuple,
    offset_grad_pitches: tl.tuple,
    mask_grad_pitches: tl.tuple,
    row_count: tl.tensor,
    sampling: Sampling,
    schedule: DataSchedule,
    BLOCK_K: tl.constexpr,  # output channels per step
    BLOCK_M: tl.constexpr,  # output pixels per CTA
    BLOCK_TAPS: tl.constexpr,  # taps per CTA
    BLOCK_C: tl.constexpr,  # input channels per step
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """Pass the gradient of some samples to each of input, offsets and masks that wants it.

    Tiles: gradients [BLOCK_M, BLOCK_K] @ weight [BLOCK_K, BLOCK_TAPS * BLOCK_C] is that gradient,
    which exists only a tile at a time.
    Fast because: positions are worked out once for all channels; the atomics add whole vectors and
    wait for no answer; and offsets and masks share one dot product with each corner.
    """
    real: tl.constexpr = accumulator_type(weight.dtype.element_ty)
    corners: tl.constexpr = 2 ** len(sampling.axes)
    cta = tl.program_id(0)
    pixels = pixels_of(digit(cta, schedule.tile), sampling, BLOCK_M)
    first = digit(cta, schedule.offset_group) * schedule.channel_blocks * sampling.tap_blocks.value
    first += digit(cta, schedule.tap_block)
    lead = block_of(first, sampling, BLOCK_TAPS, BLOCK_C)  # whose positions serve all blocks
    shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, pixels, lead)
    points = points_of(shifts, sampling, pixels, lead, real)

    # Of the samples' gradients with each corner's values, over channels.
    dots = (tl.zeros_like(points.scale),) * int(corners)
    for step in range(schedule.channel_blocks):
        block = block_of(first + step * sampling.tap_blocks.value, sampling, BLOCK_TAPS, BLOCK_C)
        group = divide(block.segment, schedule.segments)[0]
        if DEPTHWISE:
            rows = block.columns[1]
            gradient = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
            acc = gradient.to(real) * load_weights(weight, weight_pitches, None, block)
        else:
            acc = tl.zeros((BLOCK_M, BLOCK_TAPS * BLOCK_C), real)
            for row in range(0, row_count, BLOCK_K):
                rows = tl.multiple_of(row, BLOCK_K) + tl.arange(0, BLOCK_K)
                left = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
                right = load_weights(weight, weight_pitches, rows[:, None], block)
                acc = multiply_add(left, right, acc, PRECISION)
        sample_grads = acc.reshape(BLOCK_M, BLOCK_TAPS, BLOCK_C)

        if inputs is not None:
            for corner in tl.static_range(corners):
                at, inside = locate_corner(input_pitches, sampling, pixels, block, points, corner)
                dot = tl.sum(sample_grads * tl.load(inputs + at, inside, 0), 2, True)
                dots = dots[1:] + (dots[0] + tl.where(inside, dot, 0),)
        if input_acc is not None:
            for corner in tl.static_range(corners):
                at, inside = locate_corner(input_pitches, sampling, pixels, block, points, corner)
                term = sample_grads * times_share(points.scale, points, corner)
                inside &= has_share(points, corner)
                tl.atomic_add(input_acc + at, term, inside, sem="relaxed")

    indices = pixels.indices + (lead.offset_group, lead.taps)
    if mask_grads is not None:
        mask_grads += flat_index(indices, mask_grad_pitches)
        tl.store(mask_grads, _interpolate(dots, points), points.exists)
    if offset_grads is not None:
        offset_grads += flat_index(indices, offset_grad_pitches)
        for axis in tl.static_range(len(sampling.axes)):
            slope = _interpolate(dots, points, axis) * points.scale
            tl.store(offset_grads + axis * offset_grad_pitches[len(indices)], slope, points.exists)


@triton.jit
def _interpolate(values: tl.tuple, points: Points, SLOPE: tl.constexpr = None) -> tl.tensor:
    """Blend one value for each corner, or take the blend's derivative along axis SLOPE.

    A corner with no share passes on no NaN.
    """
    acc = 0
    for corner in tl.static_range(len(values)):
        one = tl.full(points.scale.shape, 1, points.scale.dtype)
        share = times_share(one, points, corner, SLOPE)
        acc += tl.where(share == 0, 0, values[corner] * share)
    return acc
