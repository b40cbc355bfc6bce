"""Separable filters on the CPU, by Numba kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from convolt.algorithms.filters.base import Filtering
from convolt.algorithms.filters.batches import AXES, CHANNEL, DEPTH, FRAME, SAMPLE, Batch
from convolt.kernels.cpu.tiling import Box, Tiling
from convolt.problems.device import Device
from convolt.problems.integers import ceil_div
from convolt.problems.window import PADDING_MODES
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.devices import has_numba
from convolt.runtime.pages import prefer_huge_pages
from convolt.runtime.threads import threads_for

# Beyond this, even a sum in parts could drift by a 16-bit level.
_MOST_FLOAT32_TAPS = 4096


class NumbaRoute:
    name = "numba"

    def why_not(self, device: Device) -> str | None:
        if device.torch_device.type != "cpu":
            return f"needs the CPU, got {device.torch_device}"
        if not has_numba():
            return "needs Numba: pip install 'convolt[cpu]'"
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        schedule = _schedule(filtering)
        return schedule.threads * schedule.tiling.scratch_bytes

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        return ()

    def run(self, filtering: Filtering) -> None:
        from convolt.kernels.cpu import pixels, separable
        from convolt.kernels.cpu.launch import launch

        sources, targets, windows, _ = filtering
        sum_dtype, schedule = _sum_dtype(filtering), _schedule(filtering)

        def operand(batch: Batch, copy: Callable[..., None]) -> separable.Operand:
            # Copies are dense and writable, so that Numba always sees the same types.
            tables = batch.shapes.copy(), batch.strides.copy(), batch.addresses.copy()
            address = pixels.compiled(copy, batch.dtype, sum_dtype).address
            return separable.Operand(
                *tables, batch.dtype.itemsize, batch.dtype == sum_dtype, address
            )

        job = separable.Job(
            source=operand(sources, pixels.read_pixels),
            target=operand(targets, pixels.write_pixels),
            samples=len(targets.shapes) * int(targets.shapes[0, SAMPLE]),
            places=schedule.places,
            modes=schedule.modes,
            taps=windows.taps.to(sum_dtype, copy=True).numpy(force=True),
            spans=windows.spans.numpy(),
            tiling=schedule.tiling,
        )
        scratch = [(schedule.tiling.scratch_bytes // sum_dtype.itemsize, sum_dtype)]
        prefer_huge_pages(targets.tensors[0], schedule.cells * targets.dtype.itemsize)
        launch(separable.filter_batch, schedule.threads, job, scratch=scratch, owner=filtering)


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
