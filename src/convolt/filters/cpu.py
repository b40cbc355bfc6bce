"""One pass of a filter on the CPU: a thread claims tiles of the batch until none is left.

`cpu_tiles` filters each. Pixels are read and written by callbacks, so that the kernel is compiled
once for all dtypes.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64
from numpy.typing import NDArray
from torch import Tensor

from convolt.core.algorithm import Program
from convolt.core.devices import CPU_LINE_BYTES
from convolt.core.geometry import PADDING_MODES, Shape, ceil_div, round_up
from convolt.device.cpu.compiler import callback, subroutine
from convolt.device.cpu.launch import claims, launch
from convolt.device.cpu.pointers import Pointer, address_of, by_reference, clear, pointer_to
from convolt.device.cpu.vectors import lanes, load, store, zeros
from convolt.filters.cpu_tiles import ROWS_AT_ONCE, Axis, Memory, Ring, Tile, filter_tile
from convolt.filters.problem import (
    AXES,
    CHANNEL,
    DEPTH,
    FRAME,
    SAMPLE,
    Batch,
    FilterProblem,
    Table,
    Tensors,
)
from convolt.runtime.threads import prefer_huge_pages, threads_for

_RING_BYTES = 256 << 10  # so that the rings stay in the L2 cache
_MOST_ROW_BYTES = 32 << 10
_LEAST_ROW_BYTES = 1 << 10  # shorter rows cost more in calls than they save in misses
_MOST_CHANNELS = 64  # leaves a row enough pixels to outweigh its padding
_MOST_ROWS = 4096  # bounds the rings' tables
_TILES_PER_THREAD = 8  # so that threads finish together
_CLAIMED_ELEMENTS = 1 << 14  # so that threads seldom meet at the counter
_INDEX_BYTES = 8
_MOST_FLOAT32_TAPS = 4096  # beyond this, even a sum in parts could drift by a 16-bit level

_FRAMES, _DEPTH, _HEIGHT, _WIDTH, _CHANNELS = range(5)  # the fields of a `Box`
_ceil_div = subroutine(ceil_div)


class Box(NamedTuple):
    """A number for each axis of a sample, from the outermost in memory to the innermost."""

    frames: int
    depth: int
    height: int
    width: int
    channels: int


class RingLayout(NamedTuple):
    """A `Ring`, with an offset into scratch memory for each pointer."""

    slots: int
    capacity: int
    pitch: int
    offsets: int
    pixels: int


class Tiling(NamedTuple):
    tile: Box  # the largest; a sample is cut into equal tiles
    tiles_per_claim: int
    # Offsets in bytes, into a thread's scratch memory, of the parts of a `Tile`.
    line: int
    shifts: int
    results: int
    rows: RingLayout
    planes: RingLayout
    scratch_bytes: int

    @classmethod
    def of(
        cls, source: Box, target: Box, window: Box, itemsize: int, elements: int, threads: int
    ) -> "Tiling":
        """For samples and windows up to these sizes, with `elements` results in all.

        An absent axis has a window of length 0. `itemsize` is that of the accumulator.
        """
        row_slots = window.height and min(window.height + ROWS_AT_ONCE - 1, source.height)
        plane_slots = window.depth and min(window.depth + ROWS_AT_ONCE - 1, source.depth)
        share = elements if threads == 1 else ceil_div(elements, threads * _TILES_PER_THREAD)
        tile = _fit_cache(target, window, row_slots, plane_slots, itemsize)
        tile = _fit_share(tile, window, itemsize, share)
        end = 0

        def reserve(size: int) -> int:
            nonlocal end
            start, end = end, end + round_up(size, CPU_LINE_BYTES)
            return start

        def ring(capacity: int, slot_bytes: int, positions: int) -> RingLayout:
            slots = capacity and capacity + 1  # with one of zeros
            return RingLayout(
                reserve(slots * slot_bytes),
                capacity,
                slot_bytes // itemsize,
                reserve(positions * _INDEX_BYTES),
                reserve(slots * _INDEX_BYTES),
            )

        # With an odd number of cache lines in each, a ring's slots do not compete for a cache set.
        row_bytes = (
            ceil_div(tile.width * tile.channels * itemsize, CPU_LINE_BYTES) | 1
        ) * CPU_LINE_BYTES
        return cls(
            tile,
            ceil_div(min(_CLAIMED_ELEMENTS, share), math.prod(tile)),
            reserve((tile.width + window.width - 1) * tile.channels * itemsize),
            reserve(window.width * _INDEX_BYTES),
            reserve(ROWS_AT_ONCE * row_bytes),
            ring(row_slots, row_bytes, tile.height + window.height - 1),
            ring(plane_slots, (tile.height | 1) * row_bytes, tile.depth + window.depth - 1),
            end,
        )


def _fit_cache(target: Box, window: Box, row_slots: int, plane_slots: int, itemsize: int) -> Box:
    channels = min(target.channels, _MOST_CHANNELS)
    # Neighbouring bands of a volume both filter the rows between them, so a band is not thin.
    least_height = min(target.height, 2 * window.height)
    least_rows = max(row_slots + plane_slots * least_height, 1)
    row_bytes = min(max(_RING_BYTES // least_rows, _LEAST_ROW_BYTES), _MOST_ROW_BYTES)
    width = min(target.width, ceil_div(row_bytes, channels * itemsize))
    height = _MOST_ROWS
    if plane_slots:
        height = max(least_height, _RING_BYTES // (plane_slots * width * channels * itemsize))
    return Box(1, min(target.depth, _MOST_ROWS), min(target.height, height), width, channels)


def _fit_share(tile: Box, window: Box, itemsize: int, elements: int) -> Box:
    """Halve the tile down to `elements`, each time along the axis where that wastes least."""
    least_width = ceil_div(_LEAST_ROW_BYTES, tile.channels * itemsize)
    least = {"depth": window.depth or 1, "height": window.height or 1, "width": least_width}
    while math.prod(tile) > elements:
        room, axis = max((getattr(tile, axis) / size, axis) for axis, size in least.items())
        if room < 2:
            break
        tile = tile._replace(**{axis: ceil_div(getattr(tile, axis), 2)})
    return tile


class Tables(NamedTuple):
    """A batch. It has a row for each sample, or one row whose first axis counts the samples."""

    shapes: Table
    strides: Table
    addresses: Table
    itemsize: int
    has_acc_dtype: bool
    copy: int  # the address of `read_pixels` or `write_pixels`


class Job(NamedTuple):
    source: Tables
    target: Tables
    samples: int
    places: Box  # of the axes in the tables, where the filtered ones come last
    modes: Box
    taps: NDArray[Any]  # (1 or samples, rank, longest), in the accumulator's dtype
    spans: NDArray[np.int32]  # (1 or samples, rank, 2): length and `before`
    tiling: Tiling


def prepare(problem: FilterProblem) -> Program:
    is_long = max(problem.longest) > _MOST_FLOAT32_TAPS
    dtype, shapes = torch.float64 if is_long else problem.acc_dtype, problem.targets.shapes
    samples, elements = len(shapes) * int(shapes[0, SAMPLE]), int(shapes.prod(1).sum())
    threads = min(problem.threads, threads_for(elements * sum(problem.longest)))
    target = source = tuple(shapes.max(0).tolist())
    if problem.sources.shapes is not shapes:
        source = tuple(problem.sources.shapes.max(0).tolist())
    geometry = source, target, tuple(problem.targets.strides[0].tolist()), problem.longest
    places, modes, tiling = _arrange(*geometry, problem.modes, dtype.itemsize, elements, threads)
    threads = min(threads, ceil_div(elements, math.prod(tiling.tile)))
    scratch = [(tiling.scratch_bytes // dtype.itemsize, dtype)]
    read = _locator(problem.sources, read_pixels, dtype)
    written = _locator(problem.targets, write_pixels, dtype)

    def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
        arrays = taps.to(dtype, copy=True).numpy(force=True)[0], spans.numpy()[0]
        job = Job(read(sources), written(targets), samples, places, modes, *arrays, tiling)
        prefer_huge_pages(targets[0], elements * problem.targets.dtype.itemsize)
        launch(filter_batch, threads, job, scratch=scratch, owner=(sources, targets))

    return Program(fill, threads * tiling.scratch_bytes)


@functools.lru_cache(maxsize=256)  # a list of samples is planned at each call
def _arrange(
    source: Shape,
    target: Shape,
    strides: Shape,
    longest: Shape,
    modes: tuple[str, ...],
    itemsize: int,
    elements: int,
    threads: int,
) -> tuple[Box, Box, Tiling]:
    """(places, modes, tiling). Axes follow the target's memory, so transposing costs nothing."""

    def spacing(place: int) -> float:
        return strides[place] if target[place] > 1 else math.inf

    def box(numbers: Sequence[int]) -> Box:
        """From numbers for the last places."""
        padded = [0] * (AXES - len(numbers)) + list(numbers)
        return Box(*[padded[place] for place in places])

    first_filtered = AXES - len(modes)
    filtered = sorted(range(first_filtered, AXES), key=spacing, reverse=True)
    frames, channels = sorted((FRAME, CHANNEL), key=spacing, reverse=True)
    places = Box._make([frames, *range(DEPTH, first_filtered), *filtered, channels])
    largest = box(target)
    if spacing(channels) > spacing(places.width):
        largest = largest._replace(channels=1)  # channels-first, so a tile holds one channel
    tiling = Tiling.of(box(source), largest, box(longest), itemsize, elements, threads)
    return places, box([*map(PADDING_MODES.index, modes)]), tiling


def _locator(
    batch: Batch, copy: Callable[..., None], acc_dtype: torch.dtype
) -> Callable[[Tensors], Tables]:
    # Copies are dense and writable, so that Numba always sees the same types.
    shapes, strides, dtype = batch.shapes.copy(), batch.strides.copy(), batch.dtype

    def locate(tensors: Tensors) -> Tables:
        addresses, code = batch.addresses(tensors), _compiled(copy, dtype, acc_dtype)
        return Tables(shapes, strides, addresses, dtype.itemsize, dtype == acc_dtype, code.address)

    return locate


def filter_batch(job: Job, unclaimed: Pointer, memory: Pointer) -> None:
    """`memory` is this thread's own. It has the accumulator's dtype, and starts a cache line."""
    tiling, shared = job.tiling, by_reference(job)
    clear(memory, tiling.scratch_bytes // job.taps.itemsize)
    scratch = address_of(memory)
    sample, first, end = -1, 0, 0  # its tiles, which are numbered through the batch
    for tile in claims(unclaimed, sys.maxsize, tiling.tiles_per_claim):
        while tile >= end:
            sample, tiles = sample + 1, 1
            if sample == job.samples:
                return
            for axis in range(len(job.places)):
                tiles *= _cut(shared, sample, axis)[0]
            first, end = end, end + tiles
        _filter_numbered_tile(shared, scratch, sample, tile - first)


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

    tiling, acc = job.tiling, job.taps.dtype
    source_strides = width.source_stride, channels.source_stride
    target_strides = width.target_stride, channels.target_stride
    tile = Tile(
        _memory(job.source, sample, channels.extent, source_strides, acc),
        _memory(job.target, sample, channels.extent, target_strides, acc),
        depth,
        height,
        width,
        channels,
        pointer_to(scratch + tiling.line, acc),
        pointer_to(scratch + tiling.shifts, np.int64),
        pointer_to(scratch + tiling.results, acc),
        _ring(scratch, tiling.rows, acc),
        _ring(scratch, tiling.planes, acc),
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
    # An axis that is not filtered gets the first axis's taps, which nothing reads.
    row, filtered = min(sample, rows - 1), max(place + rank - source.shapes.shape[1], 0)
    return Axis(
        piece * extent,
        min(extent, size - piece * extent),
        target.strides[_row(target, sample), place],
        source.shapes[_row(source, sample), place],
        source.strides[_row(source, sample), place],
        pointer_to(job.taps.ctypes.data, job.taps.dtype) + (row * rank + filtered) * longest,
        int(job.spans[row, filtered, 0]),
        int(job.spans[row, filtered, 1]),
        job.modes[axis],
    ), number


@subroutine
def _memory(
    tables: Tables, sample: int, channels: int, strides: tuple[int, int], acc: Any
) -> Memory:
    row = _row(tables, sample)
    address = tables.addresses[row] + (sample - row) * tables.strides[row, 0] * tables.itemsize
    is_dense = strides[0] == channels and (strides[1] == 1 or channels == 1)
    holds_acc, element_bytes = is_dense and tables.has_acc_dtype, is_dense * tables.itemsize
    return Memory(address, pointer_to(address, acc), tables.copy, holds_acc, element_bytes)


@subroutine
def _ring(scratch: int, layout: RingLayout, acc: Any) -> Ring:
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
    return min(sample, len(tables.addresses) - 1)


@functools.cache
def _compiled(copy: Callable[..., None], dtype: torch.dtype, acc_dtype: torch.dtype) -> Any:
    """`read_pixels` or `write_pixels`, for a tensor of this dtype."""
    return callback(copy, Pointer(acc_dtype), Pointer(dtype), *[int64] * 5)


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
