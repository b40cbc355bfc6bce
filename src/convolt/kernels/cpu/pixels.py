"""Copying runs of pixels between a tensor, of any dtype and strides, and dense sums.

These are callbacks, so that a kernel is compiled once for all the dtypes that it reads and writes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from numba import int64

from convolt.kernels.cpu.compiler import callback, subroutine
from convolt.kernels.cpu.pointers import Pointer
from convolt.kernels.cpu.vectors import lanes, load, store, zeros


@functools.cache
def compiled(copy: Callable[..., None], dtype: torch.dtype, sum_dtype: torch.dtype) -> Any:
    """`read_pixels` or `write_pixels`, for a tensor of this dtype."""
    return callback(copy, Pointer(sum_dtype), Pointer(dtype), *[int64] * 5)


def read_pixels(
    sums: Pointer,
    tensor: Pointer,
    start: int,
    pixels: int,
    pixel_stride: int,
    channels: int,
    channel_stride: int,
) -> None:
    dense, strides = (channels, 1), (pixel_stride, channel_stride)
    _copy(sums, dense, tensor + start, strides, pixels, channels, sums)


def write_pixels(
    sums: Pointer,
    tensor: Pointer,
    start: int,
    pixels: int,
    pixel_stride: int,
    channels: int,
    channel_stride: int,
) -> None:
    dense, strides = (channels, 1), (pixel_stride, channel_stride)
    _copy(tensor + start, strides, sums, dense, pixels, channels, sums)


@subroutine
def _copy(
    target: Pointer,
    target_strides: tuple[int, int],
    source: Pointer,
    source_strides: tuple[int, int],
    pixels: int,
    channels: int,
    sums: Pointer,
) -> None:
    """Strides are (pixel, channel). One side is `sums`, which is dense."""
    vector, scalar = zeros(sums, 2), zeros(sums, 0)
    is_packed = target_strides[1] == source_strides[1] or channels == 1
    if is_packed and target_strides[0] == source_strides[0]:
        pixels, channels = 1, pixels * channels
        target_strides = source_strides = 0, 1
    for pixel in range(pixels):
        into, out_of = target + pixel * target_strides[0], source + pixel * source_strides[0]
        if is_packed and channels >= lanes(vector):
            for cell in range(0, channels, lanes(vector)):
                cell = min(cell, channels - lanes(vector))  # the last overlaps the one before
                store(into + cell, load(out_of + cell, vector))
        else:
            for cell in range(channels):
                value = load(out_of + cell * source_strides[1], scalar)
                store(into + cell * target_strides[1], value)
