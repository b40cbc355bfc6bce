"""Deformable convolution and its weight gradient: GEMMs that make one operand as they go.

Tensors are indexed as in `deform_samples` and `deform_products`.

All three follow from the gradient of the samples, which exists only a tile at a time. Tensors are
indexed as in `deform_samples` and `deform_products`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.deform.gpu_samples import (
    Points,
    Sampling,
    block_of,
    has_share,
    load_gradients,
    load_samples,
    load_shifts,
    load_weights,
    locate_corner,
    multiply_add,
    offsets_of,
    pixel_indices,
    pixels_of,
    points_of,
    times_share,
)
from convolt.device.gpu.indexing import (
    Digit,
    Divisor,
    accumulator_type,
    digit,
    divide,
    tile_offsets,
)

_STORED_PIXELS = tl.constexpr(32)


class Shares(NamedTuple):
    """A program's part of the work. The terms of each sum may be split among several."""

    split: Digit
    group: Digit
    tile: Digit  # of pixels; for the weight gradient, a block within the group
    row_block: Digit
    terms: int  # blocks in a group; for the weight gradient, tiles of pixels
    split_terms: int


@triton.jit
def _own_terms(shares: Shares) -> tuple[tl.tensor, tl.tensor]:
    first = digit(tl.program_id(0), shares.split) * shares.split_terms
    return first, tl.minimum(first + shares.split_terms, shares.terms)


@triton.jit
def _store(
    result: tl.tensor,
    pitches: tl.tuple,
    sampling: Sampling,
    row_offsets: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    sums: tl.tensor,
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """In narrow parts: the shared memory that turns a tile for storing is lost to the L1 cache."""
    half: tl.constexpr = sums.shape[1] // 2
    if half >= _STORED_PIXELS:
        left, right = sums.reshape(sums.shape[0], 2, half).permute(0, 2, 1).split()
        _store(result, pitches, sampling, row_offsets, is_row, 2 * tile, left, CHANNELS_FIRST)
        _store(result, pitches, sampling, row_offsets, is_row, 2 * tile + 1, right, CHANNELS_FIRST)
    else:
        flat = (tile * sums.shape[1] + tl.arange(0, sums.shape[1]))[None, :]
        pixel_offsets = offsets_of(pixel_indices(flat, sampling), pitches)
        cells = tile_offsets(row_offsets, pixel_offsets, CHANNELS_FIRST)
        tl.store(result + cells, sums, is_row & (flat < sampling.pixels))


@triton.jit
def deform_gemm(
    inputs: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,  # (batch, *pixel, group, row)
    partials: tl.tensor,  # for each split, if there are several, a tensor laid out as `result`
    input_pitches: tl.tuple,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    filter_pitches: tl.tuple,
    bias_pitches: tl.tuple,
    result_pitches: tl.tuple,
    partial_pitch: tl.tensor,
    row_count: tl.tensor,
    sampling: Sampling,
    shares: Shares,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,  # whether the result's pixels lie closer than its rows
) -> None:
    """Compute ROWS output channels of PIXELS pixels.

    Tiles: filters [ROWS, TAPS * WIDTH] @ samples [TAPS * WIDTH, PIXELS], over a group's blocks.
    Fast because: samples go from registers to the tensor cores, and serve all ROWS; each corner is
    read as whole vectors; and taps change fastest, so they find each other's cells in the cache.
    """
    element: tl.constexpr = inputs.dtype.element_ty
    program = tl.program_id(0)
    group = digit(program, shares.group)
    tile = digit(program, shares.tile)
    pixels = pixels_of(tile, sampling, PIXELS)
    row_block = digit(program, shares.row_block)
    rows = (row_block * ROWS + tl.arange(0, ROWS))[:, None]
    run = group * sampling.channel_blocks.value + row_block if DEPTHWISE else group  # of blocks

    total = tl.zeros((ROWS, PIXELS), accumulator_type(element))
    first, last = _own_terms(shares)
    ahead = block_of(run * shares.terms + first, sampling, TAPS, WIDTH)
    shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, pixels, ahead)
    for term in range(first, last):
        block = block_of(run * shares.terms + term, sampling, TAPS, WIDTH)
        points = points_of(shifts, sampling, pixels, block, total.dtype)
        samples = load_samples(inputs, input_pitches, sampling, pixels, block, points)
        ahead = block_of(run * shares.terms + tl.minimum(term + 1, last - 1), sampling, TAPS, WIDTH)
        shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, pixels, ahead)
        weights = load_weights(filters, filter_pitches, None if DEPTHWISE else rows, block)
        if DEPTHWISE:
            total += (samples * weights).T
        else:
            total = multiply_add(weights, samples.to(element).T, total, PRECISION)

    is_row = rows < row_count
    if bias is not None:
        bias += offsets_of((group, rows), bias_pitches)
        total += tl.load(bias, is_row & (first == 0), 0)
    starts = group * result_pitches[len(pixels.indices)]
    starts += rows * result_pitches[len(pixels.indices) + 1]
    if shares.split.radix.value == 1:
        _store(
            result,
            result_pitches,
            sampling,
            starts,
            is_row,
            tile,
            total.to(element),
            CHANNELS_FIRST,
        )
    else:
        partials += digit(program, shares.split) * partial_pitch
        _store(partials, result_pitches, sampling, starts, is_row, tile, total, CHANNELS_FIRST)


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
    shares: Shares,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """Sum the gradient of ROWS filters' weights in one block, over one split's pixels.

    Tiles: gradients [ROWS, PIXELS] @ samples [PIXELS, TAPS * WIDTH].
    Fast because: making the samples again costs less than keeping them, and the programs of a split
    run side by side, so they read the same pixels from the L2 cache.
    """
    element: tl.constexpr = inputs.dtype.element_ty
    program = tl.program_id(0)
    group = digit(program, shares.group)
    block_index = group * shares.tile.radix.value + digit(program, shares.tile)
    block = block_of(block_index, sampling, TAPS, WIDTH)
    filter_rows = digit(program, shares.row_block) * ROWS + tl.arange(0, ROWS)
    rows = block.columns[1] if DEPTHWISE else filter_rows

    total = tl.zeros((PIXELS if DEPTHWISE else ROWS, TAPS * WIDTH), accumulator_type(element))
    first, last = _own_terms(shares)
    ahead = pixels_of(first, sampling, PIXELS)
    shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, ahead, block)
    for tile in range(first, last):
        pixels = pixels_of(tile, sampling, PIXELS)
        points = points_of(shifts, sampling, pixels, block, total.dtype)
        samples = load_samples(inputs, input_pitches, sampling, pixels, block, points)
        ahead = pixels_of(tile + 1, sampling, PIXELS)
        shifts = load_shifts(offsets, masks, offset_pitches, mask_pitches, sampling, ahead, block)
        gradient = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
        if DEPTHWISE:
            total += gradient * samples
        else:
            total = multiply_add(gradient.T, samples.to(element), total, PRECISION)

    if DEPTHWISE:
        total = tl.sum(total, 0, keep_dims=True)
    indices = (digit(program, shares.split), block.segment, filter_rows[:, None]) + block.columns
    tl.store(partials + offsets_of(indices, partial_pitches), total)


class PointShares(NamedTuple):
    """A program's positions. It takes all channels that use them, and so sums without atomics."""

    tile: Digit
    offset_group: Digit
    tap_block: Digit
    channel_blocks: int  # in an offset group
    segments: Divisor  # in a weight group


@triton.jit
def _interpolate(values: tl.tuple, points: Points, SLOPE: tl.constexpr = None) -> tl.tensor:
    """Blend one value for each corner, or take the blend's derivative along axis SLOPE.

    A corner with no share passes on no NaN.
    """
    total = 0
    for corner in tl.static_range(len(values)):
        share = times_share(
            tl.full(points.scale.shape, 1, points.scale.dtype), points, corner, SLOPE
        )
        total += tl.where(share == 0, 0, values[corner] * share)
    return total


@triton.jit
def deform_data_grad(
    inputs: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    filters: tl.tensor,
    gradients: tl.tensor,
    input_sums: tl.tensor,  # laid out as `inputs`, and zero at first
    offset_grads: tl.tensor,
    mask_grads: tl.tensor,
    input_pitches: tl.tuple,
    offset_pitches: tl.tuple,
    mask_pitches: tl.tuple,
    filter_pitches: tl.tuple,
    gradient_pitches: tl.tuple,
    offset_grad_pitches: tl.tuple,
    mask_grad_pitches: tl.tuple,
    row_count: tl.tensor,
    sampling: Sampling,
    shares: PointShares,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """Pass the gradients of TAPS taps of PIXELS pixels to each of the three that is not None.

    Tiles: gradients [PIXELS, ROWS] @ filters [ROWS, TAPS * WIDTH], over a group's rows.
    Fast because: positions are worked out once for all channels; the atomics add whole vectors and
    wait for no answer; and offsets and mask share one product with each corner.
    """
    real: tl.constexpr = accumulator_type(filters.dtype.element_ty)
    corners: tl.constexpr = 2 ** len(sampling.axes)
    program = tl.program_id(0)
    pixels = pixels_of(digit(program, shares.tile), sampling, PIXELS)
    first = digit(program, shares.offset_group) * shares.channel_blocks * sampling.tap_blocks.value
    first += digit(program, shares.tap_block)
    first_block = block_of(first, sampling, TAPS, WIDTH)
    shifts = load_shifts(
        offsets, masks, offset_pitches, mask_pitches, sampling, pixels, first_block
    )
    points = points_of(shifts, sampling, pixels, first_block, real)

    products = ()  # of the samples' gradients with each corner's values, over channels
    for _ in tl.static_range(corners):
        products += (tl.zeros_like(points.scale),)
    for step in range(shares.channel_blocks):
        block = block_of(first + step * sampling.tap_blocks.value, sampling, TAPS, WIDTH)
        group = divide(block.segment, shares.segments)[0]
        if DEPTHWISE:
            rows = block.columns[1]
            gradient = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
            total = gradient.to(real) * load_weights(filters, filter_pitches, None, block)
        else:
            total = tl.zeros((PIXELS, TAPS * WIDTH), real)
            for row in range(0, row_count, ROWS):
                rows = tl.multiple_of(row, ROWS) + tl.arange(0, ROWS)
                left = load_gradients(gradients, gradient_pitches, row_count, pixels, group, rows)
                right = load_weights(filters, filter_pitches, rows[:, None], block)
                total = multiply_add(left, right, total, PRECISION)
        sample_grads = total.reshape(PIXELS, TAPS, WIDTH)

        if inputs is not None:
            for corner in tl.static_range(corners):
                cells, inside = locate_corner(
                    input_pitches, sampling, pixels, block, points, corner
                )
                product = tl.sum(sample_grads * tl.load(inputs + cells, inside, 0), 2, True)
                products = products[1:] + (products[0] + tl.where(inside, product, 0),)
        if input_sums is not None:
            for corner in tl.static_range(corners):
                cells, inside = locate_corner(
                    input_pitches, sampling, pixels, block, points, corner
                )
                term = sample_grads * times_share(points.scale, points, corner)
                inside &= has_share(points, corner)
                tl.atomic_add(input_sums + cells, term, inside, sem="relaxed")

    indices = pixels.indices + (first_block.offset_group, first_block.taps)
    if mask_grads is not None:
        mask_grads += offsets_of(indices, mask_grad_pitches)
        tl.store(mask_grads, _interpolate(products, points), points.exists)
    if offset_grads is not None:
        offset_grads += offsets_of(indices, offset_grad_pitches)
        for axis in tl.static_range(len(sampling.axes)):
            slope = _interpolate(products, points, axis) * points.scale
            tl.store(offset_grads + axis * offset_grad_pitches[len(indices)], slope, points.exists)
