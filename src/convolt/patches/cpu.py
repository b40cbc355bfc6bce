"""`unfold` and `fold` in Numba. Both pass through the columns in memory order, tap after tap."""

import functools
from collections.abc import Callable

from torch import Tensor

from convolt.core.dtypes import BITS
from convolt.device.cpu.compiler import inlined
from convolt.device.cpu.lanes import LANES, filled, load_spaced, select, store_up_to, within
from convolt.device.cpu.launch import claims
from convolt.device.cpu.pointers import Pointer, address_of, clear, prefetch
from convolt.device.cpu.tiles import (
    PREFETCHED_BYTES,
    Job,
    Tile,
    accumulator_pitch,
    length,
    move_accumulators,
    numbered_tile,
    pixel_under,
    windows_over,
)
from convolt.device.cpu.vectors import add, load, store, zeros
from convolt.sliding.cpu import Schedule, copied
from convolt.sliding.problem import WIDEST_VECTOR_STRIDE, Kind, SlidingProblem
from convolt.sliding.torch_ops import coverage, patches_of

Tap = tuple[int, int, int]


def unfold_tiles(
    job: Job, unclaimed: Pointer, image: Pointer, columns: Pointer, flip: bool
) -> None:
    """Tiles are of windows. The elements are integers, since only their bits matter."""
    depth, height, width = job.depth, job.height, job.width
    taps = depth.taps * height.taps * width.taps
    windows = depth.windows * height.windows * width.windows
    for number in claims(unclaimed, job.tiles, job.tiles_per_claim):
        tile = numbered_tile(job, number)
        tap = _first_tap(job, flip)
        for row in range(taps):
            # In a whole plane, the rows that follow are ours to overwrite too.
            room = (taps - row) * windows if tile.numel == windows else tile.numel
            target = columns + ((tile.plane * taps + row) * windows + tile.first)
            _copy_tap(job, tile, tap, image, target, room)
            tap = _next_tap(job, tap, flip)


def fold_tiles(
    job: Job, unclaimed: Pointer, acc: Pointer, columns: Pointer, image: Pointer, flip: bool
) -> None:
    """Tiles are of the image. `acc` is this thread's, with room for one tile."""
    depth, height, width = job.depth, job.height, job.width
    taps = depth.taps * height.taps * width.taps
    windows = depth.windows * height.windows * width.windows
    pixels = depth.size * height.size * width.size
    clear(acc, depth.tile * height.tile * accumulator_pitch(width.tile))
    for number in claims(unclaimed, job.tiles, job.tiles_per_claim):
        tile = numbered_tile(job, number)
        tap = _first_tap(job, flip)
        for row in range(taps):
            first = (tile.plane * taps + row) * windows
            room = job.planes * taps * windows - first
            _add_tap(job, tile, tap, columns + first, room, acc)
            tap = _next_tap(job, tap, flip)
        target = image + (tile.plane * pixels + tile.first)
        move_accumulators(acc, target, length(tile.depth) * length(tile.height), length(tile.width))


@inlined
def _first_tap(job: Job, flip: bool) -> Tap:
    return (job.depth.taps - 1, job.height.taps - 1, job.width.taps - 1) if flip else (0, 0, 0)


@inlined
def _next_tap(job: Job, tap: Tap, flip: bool) -> Tap:
    """Without a division, which would cost more than a tap of a few windows."""
    step, first = -1 if flip else 1, _first_tap(job, flip)
    if 0 <= tap[2] + step < job.width.taps:
        return tap[0], tap[1], tap[2] + step
    if 0 <= tap[1] + step < job.height.taps:
        return tap[0], tap[1] + step, first[2]
    return tap[0] + step, first[1], first[2]


@inlined
def _copy_tap(job: Job, tile: Tile, tap: Tap, image: Pointer, target: Pointer, room: int) -> None:
    depth, height, width = job.depth, job.height, job.width
    numel = job.planes * depth.size * height.size * width.size
    zero, count, written = filled(image, 0), length(tile.width), 0
    left = pixel_under(width, tile.width.start, tap[2])
    for slab in range(tile.depth.start, tile.depth.stop):
        z = pixel_under(depth, slab, tap[0])
        for line in range(tile.height.start, tile.height.stop):
            y = pixel_under(height, line, tap[1])
            size = width.size if 0 <= z < depth.size and 0 <= y < height.size else 0
            row = ((tile.plane * depth.size + z) * height.size + y) * width.size
            if width.stride > WIDEST_VECTOR_STRIDE or count < 3:  # a vector would be mostly waste
                for window in range(count):
                    x = left + window * width.stride
                    target[written + window] = image[row + x] if 0 <= x < size else 0
            else:
                for window in range(0, count, LANES):
                    x = left + window * width.stride
                    found = load_spaced(image, row + x, width.stride, numel, zero)
                    found = select(within(x, width.stride, size), found, zero)
                    store_up_to(target + (written + window), found, room - written - window)
            written += count


@inlined
def _add_tap(job: Job, tile: Tile, tap: Tap, source: Pointer, room: int, acc: Pointer) -> None:
    depth, height, width = job.depth, job.height, job.width
    slabs = windows_over(depth, tile.depth, tap[0])
    lines = windows_over(height, tile.height, tap[1])
    across = windows_over(width, tile.width, tap[2])
    left = pixel_under(width, across.start, tap[2]) - tile.width.start
    zero, one_lane = filled(acc, 0), zeros(acc, 0)
    count, pitch = length(across), accumulator_pitch(length(tile.width))
    for slab in range(slabs.start, slabs.stop):
        z = pixel_under(depth, slab, tap[0]) - tile.depth.start
        for line in range(lines.start, lines.stop):
            y = pixel_under(height, line, tap[1]) - tile.height.start
            row = acc + ((z * length(tile.height) + y) * pitch + left)
            first = (slab * height.windows + line) * width.windows + across.start
            if width.stride > 1:
                for window in range(0, count, LANES):
                    prefetch(address_of(source + (first + window)) + PREFETCHED_BYTES)
                for window in range(count):
                    place, term = row + window * width.stride, source + (first + window)
                    store(place, add(load(place, one_lane), load(term, one_lane)))
            else:
                for window in range(0, count, LANES):
                    prefetch(address_of(source + (first + window)) + PREFETCHED_BYTES)
                    terms = load_spaced(source, first + window, 1, room, zero)
                    terms = select(within(window, 1, count), terms, zero)
                    store(row + window, add(load(row + window, zero), terms))


def by_tiles(problem: SlidingProblem) -> Callable[..., None]:
    return functools.partial(_fold if problem.is_adjoint else _unfold, Schedule.of(problem))


def _unfold(schedule: Schedule, image: Tensor, columns: Tensor, _: None) -> None:
    bits, flip = BITS[image.itemsize], bool(schedule.sliding.window.flip)
    schedule.run(unfold_tiles, 0, [image.view(bits)], [columns.view(bits)], flip)


def _fold(schedule: Schedule, columns: Tensor, image: Tensor, _: None) -> None:
    sliding = schedule.sliding
    schedule.run(fold_tiles, schedule.accumulators, [columns], [image], bool(sliding.window.flip))
    if sliding.kind is Kind.MEAN_PATCHES:
        image.div_(coverage(sliding, image.device))


def by_blocks(problem: SlidingProblem) -> Callable[..., None]:
    """For patches that partition the image: copies, which run along the rows of each patch."""
    sliding, rank = problem.sliding, problem.sliding.window.rank

    def fold(columns: Tensor, image: Tensor, _: None) -> None:
        blocks = patches_of(image, sliding)
        blocks.copy_(columns.reshape(blocks.shape))

    def unfold(image: Tensor, columns: Tensor, _: None) -> None:
        blocks = patches_of(image, sliding).flatten(0, 1)
        by_window = blocks.permute(0, *range(-rank, 0), *range(1, 1 + rank))
        rows = by_window.reshape(len(blocks), -1, sliding.taps)
        copied(rows.mT, columns.view(rows.mT.shape))

    return fold if problem.is_adjoint else unfold
