"""Separable filters on the CPU, by Numba kernels. Only a run imports Numba."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from convolt.core.devices import has_numba
from convolt.core.geometry import PADDING_MODES, ceil_div, round_up
from convolt.filters.problem import (
    AXES,
    CHANNEL,
    DEPTH,
    FRAME,
    SAMPLE,
    Batch,
    Filtering,
    FilterProblem,
)
from convolt.runtime.threads import prefer_huge_pages, threads_for

ROWS_AT_ONCE = 4
CACHE_LINE = 64

_RING_BYTES = 256 << 10  # so that the rings stay in the second-level cache
_MOST_ROW_BYTES = 32 << 10
_LEAST_ROW_BYTES = 1 << 10  # shorter rows cost more in calls than they save in misses
_MOST_CHANNELS = 64  # leaves a row enough pixels to outweigh its padding
_MOST_ROWS = 4096  # bounds the rings' tables
_TILES_PER_THREAD = 8  # so that threads finish together
_CLAIMED_CELLS = 1 << 14  # so that threads seldom meet at the counter
_INDEX_BYTES = 8


# Beyond this, even a sum in parts could drift by a 16-bit level.
_MOST_FLOAT32_TAPS = 4096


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
    cells: int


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
        cls, source: Box, target: Box, window: Box, itemsize: int, cells: int, threads: int
    ) -> "Tiling":
        """For samples and windows up to these sizes, with `cells` results in all.

        An absent axis has a window of length 0. `itemsize` is that of the sums.
        """
        row_slots = window.height and min(window.height + ROWS_AT_ONCE - 1, source.height)
        plane_slots = window.depth and min(window.depth + ROWS_AT_ONCE - 1, source.depth)
        share = cells if threads == 1 else ceil_div(cells, threads * _TILES_PER_THREAD)
        tile = _fit_cache(target, window, row_slots, plane_slots, itemsize)
        tile = _fit_share(tile, window, itemsize, share)
        end = 0

        def reserve(size: int) -> int:
            nonlocal end
            start, end = end, end + round_up(size, CACHE_LINE)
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
        row_bytes = (ceil_div(tile.width * tile.channels * itemsize, CACHE_LINE) | 1) * CACHE_LINE
        return cls(
            tile,
            ceil_div(min(_CLAIMED_CELLS, share), math.prod(tile)),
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


def _fit_share(tile: Box, window: Box, itemsize: int, cells: int) -> Box:
    """Halve the tile down to `cells`, each time along the axis where that wastes least."""
    least_width = ceil_div(_LEAST_ROW_BYTES, tile.channels * itemsize)
    least = {"depth": window.depth or 1, "height": window.height or 1, "width": least_width}
    while math.prod(tile) > cells:
        room, axis = max((getattr(tile, axis) / size, axis) for axis, size in least.items())
        if room < 2:
            break
        tile = tile._replace(**{axis: ceil_div(getattr(tile, axis), 2)})
    return tile


class NumbaRoute:
    name = "numba"

    def why_not(self, problem: FilterProblem) -> str | None:
        if problem.device.torch_device.type != "cpu":
            return f"needs the CPU, got {problem.device.torch_device}"
        if not has_numba():
            return "needs Numba: pip install 'convolt[cpu]'"
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        schedule = _schedule(filtering)
        return schedule.threads * schedule.tiling.scratch_bytes

    def builds(self, filtering: Filtering) -> tuple[Any, ...]:
        return ()

    def run(self, filtering: Filtering) -> None:
        from convolt.device.cpu.launch import launch
        from convolt.filters.cpu import kernel

        sources, targets, windows, _ = filtering
        sum_dtype, schedule = _sum_dtype(filtering), _schedule(filtering)

        def operand(batch: Batch, copy: Callable[..., None]) -> kernel.Operand:
            # Copies are dense and writable, so that Numba always sees the same types.
            tables = batch.shapes.copy(), batch.strides.copy(), batch.addresses.copy()
            address = kernel.compiled(copy, batch.dtype, sum_dtype).address
            return kernel.Operand(*tables, batch.dtype.itemsize, batch.dtype == sum_dtype, address)

        job = kernel.Job(
            source=operand(sources, kernel.read_pixels),
            target=operand(targets, kernel.write_pixels),
            samples=len(targets.shapes) * int(targets.shapes[0, SAMPLE]),
            places=schedule.places,
            modes=schedule.modes,
            taps=windows.taps.to(sum_dtype, copy=True).numpy(force=True),
            spans=windows.spans.numpy(),
            tiling=schedule.tiling,
        )
        scratch = [(schedule.tiling.scratch_bytes // sum_dtype.itemsize, sum_dtype)]
        prefer_huge_pages(targets.tensors[0], schedule.cells * targets.dtype.itemsize)
        launch(kernel.filter_batch, schedule.threads, job, scratch=scratch, owner=filtering)


def _sum_dtype(filtering: Filtering) -> torch.dtype:
    is_long = max(filtering.windows.longest) > _MOST_FLOAT32_TAPS
    return torch.float64 if is_long else filtering.sum_dtype


class _Schedule(NamedTuple):
    places: Box
    modes: Box
    tiling: Tiling
    cells: int
    threads: int


def _schedule(filtering: Filtering) -> _Schedule:
    sources, targets, windows, modes = filtering
    cells = int(targets.shapes.prod(1).sum())
    rows = sources.shapes.max(0), targets.shapes.max(0), targets.strides[0]
    return _schedule_for(
        *[tuple(row.tolist()) for row in rows],
        windows.longest,
        modes,
        _sum_dtype(filtering).itemsize,
        cells,
        threads_for(cells * sum(windows.longest)),
    )


@functools.lru_cache(maxsize=256)
def _schedule_for(
    source: tuple[int, ...],
    target: tuple[int, ...],
    strides: tuple[int, ...],
    longest: tuple[int, ...],
    modes: tuple[str, ...],
    itemsize: int,
    cells: int,
    threads: int,
) -> _Schedule:
    """The kernel's axes follow the target's memory order, so a transposed image is as fast."""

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
        largest = largest._replace(channels=1)  # planar, so a tile holds one channel
    tiling = Tiling.of(box(source), largest, box(longest), itemsize, cells, threads)
    threads = min(threads, ceil_div(cells, math.prod(tiling.tile)))
    return _Schedule(places, box([*map(PADDING_MODES.index, modes)]), tiling, cells, threads)
