"""The separable filter's kernel: a thread claims tiles of a batch until none is left."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from convolt.kernels.cpu.compiler import compile_kernel, subroutine
from convolt.kernels.cpu.pointers import claim, pointer_to, scalar_type
from convolt.kernels.cpu.tiles import IN_PLACE, Axis, Cells, Ring, Tile, filter_tile
from convolt.kernels.cpu.tiling import Box, Scratch, Tiling

Table = NDArray[np.int64]
_SAMPLE = 0


class Operand(NamedTuple):
    """A row for each sample, or one whose first axis counts the samples."""

    shapes: Table
    strides: Table
    addresses: Table
    copy: int  # the address of the callback that reads or writes its pixels


class Job(NamedTuple):
    source: Operand
    target: Operand
    is_target_sums: bool  # whether it has their dtype
    samples: int
    places: Box  # of the axes in the operands' tables; the filtered ones are last there
    modes: Box
    taps: NDArray[Any]  # (1 or samples, rank, longest)
    spans: NDArray[np.int32]  # (1 or samples, rank, 2): length and `before`
    tiling: Tiling
    next_tile: Table  # (1,), shared by the threads


@functools.cache
def compiled(sum_dtype: torch.dtype) -> Callable[[Job, int], None]:
    def array(dtype: Any, axes: int) -> Any:
        return numba.types.Array(dtype, axes, "C")

    def record(kind: Any, *fields: Any) -> Any:
        return numba.types.BaseTuple.from_types(fields, kind)

    number = numba.int64
    box, scratch = (record(kind, *[number] * len(kind._fields)) for kind in (Box, Scratch))
    operand = record(Operand, array(number, 2), array(number, 2), array(number, 1), number)
    tiling = record(Tiling, box, number, number, number, number, scratch)
    windows = array(scalar_type(sum_dtype), 3), array(numba.int32, 3)
    fields = operand, operand, numba.boolean, number, box, box, *windows, tiling, array(number, 1)
    return compile_kernel(filter_batch, record(Job, *fields), number)


def filter_batch(job: Job, scratch: int) -> None:
    """`scratch` is the address of this thread's memory, which is zeroed and starts a cache line."""
    counter = pointer_to(job.next_tile.ctypes.data, job.next_tile)
    tile = claimed = first = 0
    for sample in range(job.samples):
        row = min(sample, len(job.target.shapes) - 1)
        tiles = 1
        for axis in range(len(job.places)):
            tiles *= -(-job.target.shapes[row, job.places[axis]] // job.tiling.tile[axis])
        while True:
            if tile == claimed:
                tile = claim(counter, job.tiling.tiles_per_claim)
                claimed = tile + job.tiling.tiles_per_claim
            if tile >= first + tiles:
                break
            _filter_numbered_tile(job, scratch, sample, tile - first)
            tile += 1
        first += tiles


@subroutine
def _filter_numbered_tile(job: Job, scratch: int, sample: int, number: int) -> None:
    source, target, tiling, parts = job.source, job.target, job.tiling, job.tiling.scratch
    source_row, target_row = (
        min(sample, len(source.shapes) - 1),
        min(sample, len(target.shapes) - 1),
    )
    origin = (sample - source_row) * source.strides[source_row, _SAMPLE]
    start = (sample - target_row) * target.strides[target_row, _SAMPLE]
    place = number, origin, start
    channels, place = _axis(job, sample, 4, place)
    width, place = _axis(job, sample, 3, place)
    height, place = _axis(job, sample, 2, place)
    depth, place = _axis(job, sample, 1, place)
    _, (_, origin, start) = _axis(job, sample, 0, place)

    is_dense = width.target_stride == channels.extent and (
        channels.extent == 1 or channels.target_stride == 1
    )
    write = IN_PLACE if job.is_target_sums and is_dense else target.copy
    sums, table = job.taps, job.next_tile
    tile = Tile(
        Cells(pointer_to(source.addresses[source_row], sums), source.copy),
        depth,
        height,
        width,
        channels,
        pointer_to(scratch + parts.line, sums),
        pointer_to(scratch + parts.shifts, table),
        pointer_to(scratch + parts.results, sums),
        Ring(
            pointer_to(scratch + parts.rows, sums),
            tiling.row_slots,
            tiling.pitch,
            pointer_to(scratch + parts.row_offsets, table),
            pointer_to(scratch + parts.row_cells, table),
        ),
        Ring(
            pointer_to(scratch + parts.planes, sums),
            tiling.plane_slots,
            tiling.pitch * (tiling.tile.height | 1),
            pointer_to(scratch + parts.plane_offsets, table),
            pointer_to(scratch + parts.plane_cells, table),
        ),
    )
    cells = Cells(pointer_to(target.addresses[target_row], sums), write)
    filter_tile(tile, job.taps.shape[1], origin, cells, start)


@subroutine
def _axis(job: Job, sample: int, axis: int, at: tuple[int, int, int]) -> Any:
    source, target, place = job.source, job.target, job.places[axis]
    source_row, target_row = (
        min(sample, len(source.shapes) - 1),
        min(sample, len(target.shapes) - 1),
    )
    number, origin, start = at
    size = target.shapes[target_row, place]
    pieces = -(-size // job.tiling.tile[axis])
    number, piece = divmod(number, pieces)
    step = -(-size // pieces)
    first = piece * step
    extent = min(step, size - first)
    source_stride, target_stride = (
        source.strides[source_row, place],
        target.strides[target_row, place],
    )
    start += first * target_stride
    rows, rank, longest = job.taps.shape
    row, window = min(sample, rows - 1), place + rank - source.shapes.shape[1]
    taps, length = pointer_to(job.taps.ctypes.data, job.taps), 1
    if window < 0:
        origin += first * source_stride
    else:
        taps = taps + (row * rank + window) * longest
        length = job.spans[row, window, 0]
        first -= job.spans[row, window, 1]
    cut = Axis(
        extent,
        first,
        source.shapes[source_row, place],
        source_stride,
        target_stride,
        job.modes[axis],
        taps,
        length,
    )
    return cut, (number, origin, start)
