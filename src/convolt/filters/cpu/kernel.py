"""The kernel: a thread claims tiles of the batch until none is left.

Pixels are read and written by callbacks, so that it is compiled once for all dtypes.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from convolt.core.geometry import ceil_div
from convolt.device.cpu.compiler import subroutine
from convolt.device.cpu.launch import claims
from convolt.device.cpu.pointers import Pointer, address_of, by_reference, clear, pointer_to
from convolt.device.cpu.vectors import lanes, load, store, zeros
from convolt.filters.cpu.boxes import filter_by_box
from convolt.filters.cpu.rows import Axis, Memory, Ring, Tile, Windows, span_of
from convolt.filters.cpu.separable import filter_in_turn
from convolt.filters.cpu.stencil import filter_by_stencil
from convolt.filters.cpu.tiling import BOX, IN_TURN, STENCIL, Box, RingLayout, Tiling
from convolt.filters.problem import AXES, Table

_FRAMES, _DEPTH, _HEIGHT, _WIDTH, _CHANNELS = range(5)  # the fields of a `Box`
_ceil_div = subroutine(ceil_div)


Anchors = tuple[int, int]  # the addresses of those of the sources and of the targets


class Tables(NamedTuple):
    """A batch. It has a row for each sample, or one row whose first axis counts the samples."""

    shapes: Table
    strides: Table
    offsets: Table  # in bytes, from the anchor
    itemsize: int
    has_acc_dtype: bool
    copy: int  # the address of `read_pixels` or `write_pixels`


class Job(NamedTuple):
    source: Tables
    target: Tables
    samples: int
    places: Box  # of the axes in the tables, where the filtered ones come last
    modes: Box
    taps_shape: tuple[int, int, int, int]  # of a `PackedTaps`
    tiling: Tiling


class Operands(NamedTuple):
    """What each call brings."""

    anchors: Anchors
    taps: Pointer  # in the accumulator's dtype
    spans: Pointer


# A kernel for each way, so that a call compiles only its own.


def in_turn(
    job: Job, unclaimed: Pointer, memory: Pointer, anchors: Anchors, taps: Pointer, spans: Pointer
) -> None:
    _filter_batch(
        by_reference(job), unclaimed, memory, Operands(anchors, taps, spans), filter_in_turn
    )


def by_stencil(
    job: Job, unclaimed: Pointer, memory: Pointer, anchors: Anchors, taps: Pointer, spans: Pointer
) -> None:
    _filter_batch(
        by_reference(job), unclaimed, memory, Operands(anchors, taps, spans), filter_by_stencil
    )


def by_box(
    job: Job, unclaimed: Pointer, memory: Pointer, anchors: Anchors, taps: Pointer, spans: Pointer
) -> None:
    _filter_batch(
        by_reference(job), unclaimed, memory, Operands(anchors, taps, spans), filter_by_box
    )


KERNELS = {IN_TURN: in_turn, STENCIL: by_stencil, BOX: by_box}


@subroutine
def _filter_batch(job: Job, unclaimed: Pointer, memory: Pointer, given: Operands, way: Any) -> None:
    """`memory` is this thread's own. It has the accumulator's dtype, and starts a cache line."""
    tiling, operands, scratch = job.tiling, by_reference(given), address_of(memory)
    clear(pointer_to(scratch, np.uint8), tiling.scratch_bytes)
    sample, first, end = -1, 0, 0  # its tiles, which are numbered through the batch
    for number in claims(unclaimed, sys.maxsize, tiling.tiles_per_claim):
        while number >= end:
            sample, tiles = sample + 1, 1
            if sample == job.samples:
                return
            for axis in range(_CHANNELS + 1):
                tiles *= _cut(job, sample, axis)[0]
            first, end = end, end + tiles
        _filter_numbered_tile(job, operands, scratch, sample, number - first, way)


@subroutine
def _filter_numbered_tile(
    job: Job, operands: Operands, scratch: int, sample: int, number: int, way: Any
) -> None:
    # Strips of the same rows get distant numbers, so threads do not fault the same pages at once.
    height, number = _axis(job, operands, sample, _HEIGHT, number)
    depth, number = _axis(job, operands, sample, _DEPTH, number)
    channels, number = _axis(job, operands, sample, _CHANNELS, number)
    frames, number = _axis(job, operands, sample, _FRAMES, number)
    width, number = _axis(job, operands, sample, _WIDTH, number)
    origin = frames.first * frames.source_stride + channels.first * channels.source_stride
    start = 0
    for axis in (frames, depth, height, width, channels):
        start += axis.first * axis.target_stride

    tiling, acc = job.tiling, operands.taps
    source_strides = width.source_stride, channels.source_stride
    target_strides = width.target_stride, channels.target_stride
    tile = Tile(
        _memory(job.source, operands.anchors[0], sample, channels.extent, source_strides, acc),
        _memory(job.target, operands.anchors[1], sample, channels.extent, target_strides, acc),
        depth,
        height,
        width,
        channels,
        tiling.pitch,
        pointer_to(scratch + tiling.line, acc),
        pointer_to(scratch + tiling.shifts, np.int64),
        pointer_to(scratch + tiling.weights, acc),
        pointer_to(scratch + tiling.results, acc),
        _ring(scratch, tiling.rows, acc),
        _ring(scratch, tiling.planes, acc),
    )
    deep, down = _windows(job, operands, sample, _DEPTH), _windows(job, operands, sample, _HEIGHT)
    way(by_reference(tile), (deep, down, _windows(job, operands, sample, _WIDTH)), origin, start)


@subroutine
def _cut(job: Job, sample: int, axis: int) -> tuple[int, int]:
    """Into how many pieces the target's axis is cut, and its size."""
    size = job.target.shapes[_row(job.target, sample), job.places[axis]]
    return _ceil_div(size, job.tiling.tile[axis]), size


@subroutine
def _axis(job: Job, operands: Operands, sample: int, axis: int, number: int) -> tuple[Axis, int]:
    """The piece that the last digit of a tile's number names, and the digits before that."""
    pieces, size = _cut(job, sample, axis)
    number, piece = divmod(number, pieces)
    extent = _ceil_div(size, pieces)

    source, target, place = job.source, job.target, job.places[axis]
    windows, before, beyond = _windows(job, operands, sample, axis), -sys.maxsize, -sys.maxsize
    for term in range(windows.terms):
        length, own = span_of(windows, term)
        before, beyond = max(before, own), max(beyond, length - own)
    return Axis(
        piece * extent,
        min(extent, size - piece * extent),
        target.strides[_row(target, sample), place],
        source.shapes[_row(source, sample), place],
        source.strides[_row(source, sample), place],
        windows.taps,
        before + beyond,
        before,
        job.modes[axis],
    ), number


@subroutine
def _windows(job: Job, operands: Operands, sample: int, axis: int) -> Windows:
    terms, rows, rank, longest = job.taps_shape
    filtered = job.places[axis] + rank - AXES
    first = min(sample, rows - 1) * rank + max(filtered, 0)
    taps, spans = operands.taps + first * longest, operands.spans + 2 * first
    return Windows(taps, spans, terms, rows * rank, longest * (filtered >= 0))


@subroutine
def _memory(
    tables: Tables, anchor: int, sample: int, channels: int, strides: tuple[int, int], acc: Pointer
) -> Memory:
    row = _row(tables, sample)
    address = anchor + tables.offsets[row]
    address += (sample - row) * tables.strides[row, 0] * tables.itemsize
    is_dense = strides[0] == channels and (strides[1] == 1 or channels == 1)
    holds_acc, element_bytes = is_dense and tables.has_acc_dtype, is_dense * tables.itemsize
    return Memory(address, pointer_to(address, acc), tables.copy, holds_acc, element_bytes)


@subroutine
def _ring(scratch: int, layout: RingLayout, acc: Pointer) -> Ring:
    address = scratch + layout.slots
    return Ring(
        Memory(address, pointer_to(address, acc), copy=0, holds_acc=True, element_bytes=0),
        layout.capacity,
        layout.pitch,
        pointer_to(scratch + layout.offsets, np.int64),
        pointer_to(scratch + layout.pixels, np.int64),
    )


@subroutine
def _row(tables: Tables, sample: int) -> int:
    return min(sample, len(tables.offsets) - 1)


def read_pixels(
    acc: Pointer,
    tensor: Pointer,
    start: int,
    pixels: int,
    pixel_stride: int,
    channels: int,
    channel_stride: int,
) -> None:
    dense, strides = (channels, 1), (pixel_stride, channel_stride)
    _copy(acc, dense, tensor + start, strides, pixels, channels, acc)


def write_pixels(
    acc: Pointer,
    tensor: Pointer,
    start: int,
    pixels: int,
    pixel_stride: int,
    channels: int,
    channel_stride: int,
) -> None:
    dense, strides = (channels, 1), (pixel_stride, channel_stride)
    _copy(tensor + start, strides, acc, dense, pixels, channels, acc)


@subroutine
def _copy(
    target: Pointer,
    target_strides: tuple[int, int],
    source: Pointer,
    source_strides: tuple[int, int],
    pixels: int,
    channels: int,
    acc: Pointer,
) -> None:
    """Strides are (pixel, channel). One side is `acc`, which is dense."""
    vector, scalar = zeros(acc, 2), zeros(acc, 0)
    is_packed = target_strides[1] == source_strides[1] or channels == 1
    if is_packed and target_strides[0] == source_strides[0]:
        pixels, channels = 1, pixels * channels
        target_strides = source_strides = 0, 1
    for pixel in range(pixels):
        into, out_of = target + pixel * target_strides[0], source + pixel * source_strides[0]
        if is_packed and channels >= lanes(vector):
            for element in range(0, channels, lanes(vector)):
                element = min(element, channels - lanes(vector))  # the last overlaps the one before
                store(into + element, load(out_of + element, vector))
        else:
            for element in range(channels):
                value = load(out_of + element * source_strides[1], scalar)
                store(into + element * target_strides[1], value)
