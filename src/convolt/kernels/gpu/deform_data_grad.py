"""The gradients of a deformable convolution's input, offsets and mask.

All three follow from the gradient of the samples, which exists only a tile at a time. Tensors are
indexed as in `deform_samples` and `deform_products`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convolt.kernels.gpu.deform_products import load_gradients, load_weights, multiply_add
from convolt.kernels.gpu.deform_samples import (
    Points,
    Sampling,
    block_of,
    has_share,
    load_shifts,
    locate_corner,
    offsets_of,
    pixels_of,
    points_of,
    times_share,
)
from convolt.kernels.gpu.digits import Digit, Divisor, digit, divide
from convolt.kernels.gpu.hardware import sum_type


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
    real: tl.constexpr = sum_type(filters.dtype.element_ty)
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
