"""The separable filter's kernel: a thread claims tiles of a batch until none is left.

These are callbacks, so that a kernel is compiled once for all the dtypes that it reads and writes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64
from numpy.typing import NDArray

from convolt.core.geometry import ceil_div
from convolt.device.cpu.compiler import callback, subroutine
from convolt.device.cpu.pointers import Pointer, address_of, by_reference, claim, clear, pointer_to
from convolt.device.cpu.vectors import lanes, load, store, zeros
from convolt.filters.cpu import Box, RingLayout, Tiling
from convolt.filters.cpu.tiles import Axis, Memory, Ring, Tile, filter_tile

_FRAMES, _DEPTH, _HEIGHT, _WIDTH, _CHANNELS = range(len(Box._fields))
_ceil_div = subroutine(ceil_div)


class Operand(NamedTuple):
    """The tables have a row for each sample, or one row whose first axis counts the samples."""

    shapes: NDArray[np.int64]
    strides: NDArray[np.int64]
    addresses: NDArray[np.int64]
    itemsize: int
    has_sum_dtype: bool
    copy: int  # the address of a callback from `pixels`


class Job(NamedTuple):
    source: Operand
    target: Operand
    samples: int
    places: Box  # of the axes in the operands' tables, where the filtered ones come last
    modes: Box
    taps: NDArray[Any]  # (1 or samples, rank, longest), in the dtype of the sums
    spans: NDArray[np.int32]  # (1 or samples, rank, 2): length and `before`
    tiling: Tiling


def filter_batch(job: Job, unclaimed: Pointer, memory: Pointer) -> None:
    """`memory` is this thread's own. It has the dtype of the sums, and starts a cache line."""
    tiling, shared = job.tiling, by_reference(job)
    clear(memory, tiling.scratch_bytes // job.taps.itemsize)
    scratch = address_of(memory)
    tile = claimed = first = 0  # tiles are numbered through the batch
    for sample in range(job.samples):
        tiles = 1
        for axis in range(len(job.places)):
            tiles *= _cut(shared, sample, axis)[0]
        while True:
            if tile == claimed:
                tile = claim(unclaimed, tiling.tiles_per_claim)
                claimed = tile + tiling.tiles_per_claim
            if tile >= first + tiles:
                break
            _filter_numbered_tile(shared, scratch, sample, tile - first)
            tile += 1
        first += tiles


@subroutine
def _filter_numbered_tile(job: Job, scratch: int, sample: int, number: int) -> None:
    # Strips of the same rows get distant numbers, so threads do not fault the same pages at once.
    height, number = _axis(job, sample, _HEIGHT, number)
    depth, number = _axis(job, sample, _DEPTH, number)
    channels, number = _axis(job, sample, _CHANNELS, number)
    frames, number = _axis(job, sample, _FRAMES, number)
    width, number = _axis(job, sample, _WIDTH, number)
    origin = frames.first * frames.source_stride + channels.first * channels.source_stride
    start = 0
    for axis in (frames, depth, height, width, channels):
        start += axis.first * axis.target_stride

    tiling, sums = job.tiling, job.taps.dtype
    source_strides = width.source_stride, channels.source_stride
    target_strides = width.target_stride, channels.target_stride
    tile = Tile(
        _memory(job.source, sample, channels.extent, source_strides, sums),
        _memory(job.target, sample, channels.extent, target_strides, sums),
        depth,
        height,
        width,
        channels,
        pointer_to(scratch + tiling.line, sums),
        pointer_to(scratch + tiling.shifts, np.int64),
        pointer_to(scratch + tiling.results, sums),
        _ring(scratch, tiling.rows, sums),
        _ring(scratch, tiling.planes, sums),
    )
    filter_tile(by_reference(tile), job.taps.shape[1], origin, start)


@subroutine
def _cut(job: Job, sample: int, axis: int) -> tuple[int, int]:
    """Into how many pieces the target's axis is cut, and its size."""
    size = job.target.shapes[_row(job.target, sample), job.places[axis]]
    return _ceil_div(size, job.tiling.tile[axis]), size


@subroutine
def _axis(job: Job, sample: int, axis: int, number: int) -> tuple[Axis, int]:
    """The piece that the last digit of a tile's number names, and the digits before that."""
    pieces, size = _cut(job, sample, axis)
    number, piece = divmod(number, pieces)
    extent = _ceil_div(size, pieces)

    source, target, place = job.source, job.target, job.places[axis]
    rows, rank, longest = job.taps.shape
    # An axis that is not filtered gets the first window, which nothing reads.
    row, window = min(sample, rows - 1), max(place + rank - source.shapes.shape[1], 0)
    return Axis(
        piece * extent,
        min(extent, size - piece * extent),
        target.strides[_row(target, sample), place],
        source.shapes[_row(source, sample), place],
        source.strides[_row(source, sample), place],
        pointer_to(job.taps.ctypes.data, job.taps.dtype) + (row * rank + window) * longest,
        int(job.spans[row, window, 0]),
        int(job.spans[row, window, 1]),
        job.modes[axis],
    ), number


@subroutine
def _memory(
    operand: Operand, sample: int, channels: int, strides: tuple[int, int], sums: Any
) -> Memory:
    row = _row(operand, sample)
    address = operand.addresses[row] + (sample - row) * operand.strides[row, 0] * operand.itemsize
    is_dense = strides[0] == channels and (strides[1] == 1 or channels == 1)
    holds_sums, cell_bytes = is_dense and operand.has_sum_dtype, is_dense * operand.itemsize
    return Memory(address, pointer_to(address, sums), operand.copy, holds_sums, cell_bytes)


@subroutine
def _ring(scratch: int, layout: RingLayout, sums: Any) -> Ring:
    address = scratch + layout.slots
    return Ring(
        Memory(address, pointer_to(address, sums), copy=0, holds_sums=True, cell_bytes=0),
        layout.capacity,
        layout.pitch,
        pointer_to(scratch + layout.offsets, np.int64),
        pointer_to(scratch + layout.cells, np.int64),
    )


@subroutine
def _row(operand: Operand, sample: int) -> int:
    return min(sample, len(operand.addresses) - 1)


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
