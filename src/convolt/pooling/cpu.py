"""Max pooling and its gradient, for windows that all meet the image, of up to 256 taps.

`reaches` holds, for each tap, the number of cells from a window's corner to it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from convolt.device.cpu.compiler import inlined
from convolt.device.cpu.lanes import LANES, filled, load_spaced, rivals, select, store_up_to, within
from convolt.device.cpu.pointers import Pointer, address_of, clear, prefetch
from convolt.device.cpu.tiles import (
    PREFETCHED_BYTES,
    Axis,
    Job,
    Span,
    Tile,
    length,
    move_accumulators,
    next_tile,
    numbered_tile,
    pixel_under,
    windows_over,
)
from convolt.device.cpu.vectors import Vector, add, load, store, zeros
from convolt.sliding.cpu import (
    Schedule,
    accumulator_size,
    contiguous_source,
    contiguous_target,
    deliver,
    run_tiles,
)
from convolt.sliding.problem import SlidingProblem

_TURNS = 4


def search(
    job: Job,
    unclaimed: Pointer,
    scratch: Pointer,
    image: Pointer,
    maxima: Pointer,
    argmax: Pointer,
    indices: Pointer,
    reaches: Pointer,
    wanted: tuple[bool, bool],
    is_volume: bool,
) -> None:
    """Tiles are of windows. `wanted` says whether to write `argmax` and `indices`.

    `scratch` is this thread's, in the dtype to compare in. Indices count the depth only if
    `is_volume`.
    """
    depth, height, width = job.depth, job.height, job.width
    windows = depth.windows * height.windows * width.windows
    number = next_tile(job, unclaimed, -1)
    while number < job.tiles:
        tile = numbered_tile(job, number)
        row = tile.plane * windows + tile.first
        end, count = row + tile.cells, length(tile.width)
        for slab in range(tile.depth.start, tile.depth.stop):
            for line in range(tile.height.start, tile.height.stop):
                z, y = pixel_under(depth, slab, 0), pixel_under(height, line, 0)
                for window in range(0, count, LANES):
                    x, place = pixel_under(width, tile.width.start + window, 0), row + window
                    best, taps = _search_lanes(job, image, scratch, tile.plane, z, y, x)
                    store_up_to(maxima + place, best, end - place)
                    if wanted[0]:
                        store_up_to(argmax + place, taps, end - place)
                    if wanted[1]:
                        store(scratch, taps)
                        for lane in range(min(count - window, LANES)):
                            corner = _cell_number(job, z * is_volume, y, x + lane * width.stride)
                            indices[place + lane] = corner + reaches[int(scratch[lane])]
                row += count
        number = next_tile(job, unclaimed, number)


@inlined
def _search_lanes(
    job: Job, image: Pointer, like: Pointer, plane: int, front: int, top: int, left: int
) -> tuple[Vector, Vector]:
    """The maxima of neighbouring windows, and their taps as floats.

    Taps run backwards, so that one test finds the last NaN or else the first maximum, even -inf.
    """
    depth, height, width = job.depth, job.height, job.width
    cells = job.planes * depth.size * height.size * width.size
    best, argmax, minus_one = filled(like, -math.inf), filled(like, 0), filled(like, -1)
    for deep in range(depth.taps - 1, -1, -1):
        z = front + deep * depth.dilation
        for down in range(height.taps - 1, -1, -1):
            y = top + down * height.dilation
            if not (0 <= z < depth.size and 0 <= y < height.size):
                continue
            row = ((plane * depth.size + z) * height.size + y) * width.size
            prefetch(address_of(image + (row + left)) + PREFETCHED_BYTES)
            tap = filled(like, (deep * height.taps + down + 1) * width.taps)
            for across in range(width.taps - 1, -1, -1):
                x, tap = left + across * width.dilation, add(tap, minus_one)
                found = load_spaced(image, row + x, width.stride, cells, best)
                wins = rivals(within(x, width.stride, width.size), found, best)
                best, argmax = select(wins, found, best), select(wins, tap, argmax)
    return best, argmax


def scatter(
    job: Job,
    unclaimed: Pointer,
    scratch: Pointer,
    image: Pointer,
    grads: Pointer,
    argmax: Pointer,
    reaches: Pointer,
) -> None:
    """Add each window's gradient to its winner. Tiles are of the image.

    `scratch` is this thread's, and holds the sums if the image's dtype is too narrow for them.
    """
    depth, height, width = job.depth, job.height, job.width
    cells = depth.size * height.size * width.size
    windows = depth.windows * height.windows * width.windows
    number = next_tile(job, unclaimed, -1)
    while number < job.tiles:
        tile = numbered_tile(job, number)
        first, target = tile.plane * windows, image + (tile.plane * cells + tile.first)
        sums, is_in_place = _place_for_sums(target, scratch)
        clear(sums, tile.cells)
        _add_windows(job, tile, grads + first, argmax + first, reaches, sums)
        if not is_in_place:
            move_accumulators(sums, target, 1, tile.cells)
        number = next_tile(job, unclaimed, number)


@intrinsic
def _place_for_sums(_: Any, target: Any, scratch: Any) -> Any:
    """The target if it has the scratch's dtype, or else the scratch; and whether it has."""
    is_in_place = target == scratch
    result = types.Tuple([scratch, types.boolean])

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        flag = context.get_constant(types.boolean, is_in_place)
        return context.make_tuple(builder, result, [values[0 if is_in_place else 1], flag])

    return result(target, scratch), emit


@inlined
def _add_windows(
    job: Job, tile: Tile, grads: Pointer, argmax: Pointer, reaches: Pointer, sums: Pointer
) -> None:
    """Neighbouring windows often share a winner, and each sum would wait for the one before. So
    several slabs take turns."""
    slabs = _windows_touching(job.depth, tile.depth)
    rest = slabs.stop - length(slabs) % _TURNS
    for slab in range(slabs.start, rest, _TURNS):
        _add_slabs(job, tile, slab, _TURNS, grads, argmax, reaches, sums)
    for slab in range(rest, slabs.stop):
        _add_slabs(job, tile, slab, 1, grads, argmax, reaches, sums)


@inlined
def _add_slabs(
    job: Job,
    tile: Tile,
    slab: int,
    count: int,
    grads: Pointer,
    argmax: Pointer,
    reaches: Pointer,
    sums: Pointer,
) -> None:
    depth, height, width = job.depth, job.height, job.width
    lines, across = _windows_touching(height, tile.height), _windows_touching(width, tile.width)
    slab_windows, slab_cells = height.windows * width.windows, _cell_number(job, depth.stride, 0, 0)
    one_lane = zeros(sums, 0)
    for line in range(lines.start, lines.stop):
        z, y = pixel_under(depth, slab, 0), pixel_under(height, line, 0)
        corner = _cell_number(job, z, y, pixel_under(width, across.start, 0)) - tile.first
        row = slab * slab_windows + line * width.windows
        for first in range(row + across.start, row + across.stop):
            for turn in range(count):
                window = first + turn * slab_windows
                tap = argmax[window] & 0xFF  # as an index, a byte has a sign
                cell = corner + turn * slab_cells + reaches[tap]
                if np.uint64(cell) < np.uint64(tile.cells):  # one comparison for both ends
                    term = load(grads + window, one_lane)
                    store(sums + cell, add(load(sums + cell, one_lane), term))
            corner += width.stride


@inlined
def _cell_number(job: Job, z: int, y: int, x: int) -> int:
    return (z * job.height.size + y) * job.width.size + x


@inlined
def _windows_touching(axis: Axis, cells: Span) -> Span:
    return Span(windows_over(axis, cells, axis.taps - 1).start, windows_over(axis, cells, 0).stop)


def by_tiles(problem: SlidingProblem) -> Callable[..., None]:
    schedule = Schedule.of(problem)
    return functools.partial(
        _scatter if problem.is_adjoint else _search, schedule, _reaches(schedule.axes)
    )


def _search(
    schedule: Schedule,
    reaches: Tensor,
    image: Tensor,
    maxima: Tensor,
    argmax: Tensor | None,
    indices: Tensor | None,
) -> None:
    results = {image.dtype: maxima, torch.uint8: argmax, torch.int64: indices}
    targets = [
        image.new_empty(0, dtype=dtype) if result is None else contiguous_target(result)
        for dtype, result in results.items()
    ]
    flags = (argmax is not None, indices is not None), schedule.sliding.window.rank == 3
    run_tiles(
        search,
        schedule,
        LANES,
        contiguous_source(image),
        *targets,
        reaches,
        *flags,
    )
    for target, result in zip(targets, results.values(), strict=True):
        if result is not None:
            deliver(target, result)


def _scatter(
    schedule: Schedule,
    reaches: Tensor,
    grads: Tensor,
    image: Tensor,
    argmax: Tensor | None,
    _: Tensor | None,
) -> None:
    assert argmax is not None
    target, sources = contiguous_target(image), map(contiguous_source, (grads, argmax))
    run_tiles(scatter, schedule, accumulator_size(schedule), target, *sources, reaches)
    deliver(target, image)


def _reaches(axes: tuple[Axis, ...]) -> Tensor:
    """The cells from a window's corner to each tap. Any byte may index it."""
    reaches = [0]
    for axis in axes:
        steps = range(0, axis.taps * axis.dilation, axis.dilation)
        reaches = [outer * axis.size + step for outer in reaches for step in steps]
    return torch.tensor(reaches + [0] * (256 - len(reaches)), device="cpu")
