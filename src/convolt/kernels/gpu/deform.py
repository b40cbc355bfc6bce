"""Deformable convolution and its weight gradient: GEMMs that make one operand as they go.

Tensors are indexed as in `deform_samples` and `deform_products`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.deform_products import load_gradients, load_weights, multiply_add
from convolt.kernels.gpu.deform_samples import (
    Sampling,
    block_of,
    load_samples,
    load_shifts,
    offsets_of,
    pixel_indices,
    pixels_of,
    points_of,
)
from convolt.kernels.gpu.digits import Digit, digit
from convolt.kernels.gpu.hardware import sum_type, tile_offsets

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
    PLANAR: tl.constexpr,
) -> None:
    """In narrow parts: the shared memory that turns a tile for storing is lost to the L1 cache."""
    half: tl.constexpr = sums.shape[1] // 2
    if half >= _STORED_PIXELS:
        left, right = sums.reshape(sums.shape[0], 2, half).permute(0, 2, 1).split()
        _store(result, pitches, sampling, row_offsets, is_row, 2 * tile, left, PLANAR)
        _store(result, pitches, sampling, row_offsets, is_row, 2 * tile + 1, right, PLANAR)
    else:
        flat = (tile * sums.shape[1] + tl.arange(0, sums.shape[1]))[None, :]
        pixel_offsets = offsets_of(pixel_indices(flat, sampling), pitches)
        cells = tile_offsets(row_offsets, pixel_offsets, PLANAR)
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
    PLANAR: tl.constexpr,  # whether the result's pixels lie closer than its rows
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

    total = tl.zeros((ROWS, PIXELS), sum_type(element))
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
        _store(result, result_pitches, sampling, starts, is_row, tile, total.to(element), PLANAR)
    else:
        partials += digit(program, shares.split) * partial_pitch
        _store(partials, result_pitches, sampling, starts, is_row, tile, total, PLANAR)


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

    total = tl.zeros((PIXELS if DEPTHWISE else ROWS, TAPS * WIDTH), sum_type(element))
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
