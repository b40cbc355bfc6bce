"""Max pooling and its gradient in Numba, for windows of up to 256 taps that all read the image.

`tap_offsets` holds, for each tap, the distance in memory from a window's corner to it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from convolt.device.cpu.compiler import inlined, operation
from convolt.device.cpu.lanes import LANES, filled, load_spaced, select, store_up_to, within
from convolt.device.cpu.launch import claims
from convolt.device.cpu.pointers import Pointer, address_of, clear, prefetch
from convolt.device.cpu.tiles import (
    PREFETCHED_BYTES,
    Axis,
    Job,
    Span,
    Tile,
    length,
    move_accumulators,
    numbered_tile,
    pixel_under,
    windows_over,
)
from convolt.device.cpu.vectors import Vector, add, load, store, zeros
from convolt.sliding.cpu import Schedule
from convolt.sliding.problem import SlidingProblem

_INTERLEAVED_SLABS = 4  # see `_add_windows`


def search(
    job: Job,
    unclaimed: Pointer,
    scratch: Pointer,
    image: Pointer,
    maxima: Pointer,
    argmax: Pointer,
    indices: Pointer,
    tap_offsets: Pointer,
    wanted: tuple[bool, bool],
    is_volume: bool,
) -> None:
    """Tiles are of windows. `wanted` says whether to write `argmax` and `indices`.

    `scratch` is this thread's, in the dtype to compare in. Indices count the depth only if
    `is_volume`.
    """
    depth, height, width = job.depth, job.height, job.width
    windows = depth.windows * height.windows * width.windows
    for number in claims(unclaimed, job.tiles, job.tiles_per_claim):
        tile = numbered_tile(job, number)
        row = tile.plane * windows + tile.first
        end, count = row + tile.numel, length(tile.width)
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
                            corner = _offset(job, z * is_volume, y, x + lane * width.stride)
                            indices[place + lane] = corner + tap_offsets[int(scratch[lane])]
                row += count


@inlined
def _search_lanes(
    job: Job, image: Pointer, like: Pointer, plane: int, front: int, top: int, left: int
) -> tuple[Vector, Vector]:
    """The maxima of neighbouring windows, and their taps as floats.

    Taps run backwards, so that one test finds the last NaN or else the first maximum, even -inf.
    """
    depth, height, width = job.depth, job.height, job.width
    numel = job.planes * depth.size * height.size * width.size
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
                found = load_spaced(image, row + x, width.stride, numel, best)
                is_better = _replaces_best(within(x, width.stride, width.size), found, best)
                best, argmax = select(is_better, found, best), select(is_better, tap, argmax)
    return best, argmax


@operation(returns="inside")
def _replaces_best(
    builder: ir.IRBuilder, inside: ir.Value, found: ir.Value, best: ir.Value
) -> ir.Value:
    """The lanes inside whose element is NaN or at least the best, unless that is NaN already."""
    is_open = builder.and_(inside, builder.fcmp_ordered("ord", best, best))
    return builder.and_(is_open, builder.fcmp_unordered(">=", found, best))


def scatter(
    job: Job,
    unclaimed: Pointer,
    scratch: Pointer,
    grads: Pointer,
    argmax: Pointer,
    image: Pointer,
    tap_offsets: Pointer,
) -> None:
    """Add each window's gradient to its argmax. Tiles are of the image.

    `scratch` is this thread's, and holds the accumulators if the image's dtype is too narrow.
    """
    depth, height, width = job.depth, job.height, job.width
    pixels = depth.size * height.size * width.size
    windows = depth.windows * height.windows * width.windows
    for number in claims(unclaimed, job.tiles, job.tiles_per_claim):
        tile = numbered_tile(job, number)
        first, target = tile.plane * windows, image + (tile.plane * pixels + tile.first)
        acc, is_in_place = _accumulators(target, scratch)
        clear(acc, tile.numel)
        _add_windows(job, tile, grads + first, argmax + first, tap_offsets, acc)
        if not is_in_place:
            move_accumulators(acc, target, 1, tile.numel)


@intrinsic
def _accumulators(_: Any, target: Any, scratch: Any) -> Any:
    """The target if it has the scratch's dtype, or else the scratch; and whether it has."""
    is_in_place = target == scratch
    result = types.Tuple([scratch, types.boolean])

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        flag = context.get_constant(types.boolean, is_in_place)
        return context.make_tuple(builder, result, [values[0 if is_in_place else 1], flag])

    return result(target, scratch), emit


@inlined
def _add_windows(
    job: Job, tile: Tile, grads: Pointer, argmax: Pointer, tap_offsets: Pointer, acc: Pointer
) -> None:
    """Neighbouring windows often share a maximum, and each sum would wait for the one before. So
    several slabs take turns."""
    slabs = _windows_touching(job.depth, tile.depth)
    rest = slabs.stop - length(slabs) % _INTERLEAVED_SLABS
    for slab in range(slabs.start, rest, _INTERLEAVED_SLABS):
        _add_slabs(job, tile, slab, _INTERLEAVED_SLABS, grads, argmax, tap_offsets, acc)
    for slab in range(rest, slabs.stop):
        _add_slabs(job, tile, slab, 1, grads, argmax, tap_offsets, acc)


@inlined
def _add_slabs(
    job: Job,
    tile: Tile,
    slab: int,
    count: int,
    grads: Pointer,
    argmax: Pointer,
    tap_offsets: Pointer,
    acc: Pointer,
) -> None:
    depth, height, width = job.depth, job.height, job.width
    lines, across = _windows_touching(height, tile.height), _windows_touching(width, tile.width)
    slab_windows, slab_pitch = height.windows * width.windows, _offset(job, depth.stride, 0, 0)
    one_lane = zeros(acc, 0)
    for line in range(lines.start, lines.stop):
        z, y = pixel_under(depth, slab, 0), pixel_under(height, line, 0)
        corner = _offset(job, z, y, pixel_under(width, across.start, 0)) - tile.first
        row = slab * slab_windows + line * width.windows
        for first in range(row + across.start, row + across.stop):
            for turn in range(count):
                window = first + turn * slab_windows
                tap = argmax[window] & 0xFF  # as an index, a byte has a sign
                pixel = corner + turn * slab_pitch + tap_offsets[tap]
                if np.uint64(pixel) < np.uint64(tile.numel):  # one comparison for both ends
                    term = load(grads + window, one_lane)
                    store(acc + pixel, add(load(acc + pixel, one_lane), term))
            corner += width.stride


@inlined
def _offset(job: Job, z: int, y: int, x: int) -> int:
    return (z * job.height.size + y) * job.width.size + x


@inlined
def _windows_touching(axis: Axis, pixels: Span) -> Span:
    return Span(windows_over(axis, pixels, axis.taps - 1).start, windows_over(axis, pixels, 0).stop)


def by_tiles(problem: SlidingProblem) -> Callable[..., None]:
    schedule = Schedule.of(problem)
    fill: Any = _scatter if problem.is_adjoint else _search
    return functools.partial(fill, schedule, _tap_offsets(schedule.axes))


def _search(
    schedule: Schedule,
    tap_offsets: Tensor,
    image: Tensor,
    maxima: Tensor,
    argmax: Tensor | None,
    indices: Tensor | None,
) -> None:
    wanted, is_volume = (argmax is not None, indices is not None), schedule.sliding.window.rank == 3
    # Empty tensors stand in, so that one compiled kernel serves every call.
    argmax = image.new_empty(0, dtype=torch.uint8) if argmax is None else argmax
    indices = image.new_empty(0, dtype=torch.int64) if indices is None else indices
    schedule.run(search, LANES, [image], [maxima, argmax, indices], tap_offsets, wanted, is_volume)


def _scatter(
    schedule: Schedule, tap_offsets: Tensor, grads: Tensor, image: Tensor, argmax: Tensor
) -> None:
    schedule.run(scatter, schedule.accumulators, [grads, argmax], [image], tap_offsets)


def _tap_offsets(axes: tuple[Axis, ...]) -> Tensor:
    """Padded, so that any byte may index it."""
    offsets = [0]
    for axis in axes:
        steps = range(0, axis.taps * axis.dilation, axis.dilation)
        offsets = [outer * axis.size + step for outer in offsets for step in steps]
    return torch.tensor(offsets + [0] * (256 - len(offsets)), device="cpu")
