"""Separable filters on the CPU, by Numba kernels."""

import functools
import importlib.util
import math
from typing import NamedTuple

import numpy as np

from convolt.algorithms.filters.base import Filtering
from convolt.algorithms.filters.batches import AXES, CHANNEL, DEPTH, FRAME, SAMPLE
from convolt.kernels.cpu.tiling import CACHE_LINE, Box, Tiling, most_cells_in_tile
from convolt.problems.device import Device
from convolt.problems.window import PADDING_MODES
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.pages import prefer_huge_pages
from convolt.runtime.threads import share, threads_for


class NumbaRoute:
    name = "numba"

    def why_not(self, device: Device) -> str | None:
        if device.torch_device.type != "cpu":
            return f"needs the CPU, got {device.torch_device}"
        if not _has_numba():
            return "needs Numba: pip install 'convolt[cpu]'"
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        schedule = _Schedule.of(filtering)
        return schedule.threads * schedule.scratch_bytes

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        return ()

    def run(self, filtering: Filtering) -> None:
        from convolt.kernels.cpu import pixels, separable

        sources, targets, windows, _ = filtering
        sum_dtype, schedule = filtering.sum_dtype, _Schedule.of(filtering)
        source, target = (
            separable.Operand(
                *map(np.ascontiguousarray, (batch.shapes, batch.strides, batch.addresses)),
                pixels.compiled(copy, batch.dtype, sum_dtype).address,
            )
            for batch, copy in ((sources, pixels.read_pixels), (targets, pixels.write_pixels))
        )
        job = separable.Job(
            source,
            target,
            is_target_sums=targets.dtype == sum_dtype,
            samples=int(targets.shapes[:, SAMPLE].sum()),
            places=schedule.places,
            modes=schedule.modes,
            taps=windows.taps.detach().to(sum_dtype).numpy(),
            spans=windows.spans.numpy(),
            tiling=schedule.tiling,
            next_tile=np.zeros(1, np.int64),
        )
        kernel = separable.compiled(sum_dtype)

        def work() -> None:
            scratch = np.zeros(schedule.scratch_bytes, np.uint8)
            address = scratch.ctypes.data
            kernel(job, address + -address % CACHE_LINE)

        prefer_huge_pages(targets.tensors[0], schedule.cells * targets.dtype.itemsize)
        share(work, schedule.threads)


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


class _Schedule(NamedTuple):
    places: Box
    modes: Box
    tiling: Tiling
    cells: int
    threads: int

    @property
    def scratch_bytes(self) -> int:
        return self.tiling.scratch.end + CACHE_LINE

    @classmethod
    def of(cls, filtering: Filtering) -> "_Schedule":
        sources, targets, windows, modes = filtering
        rank = len(modes)
        cells = int(targets.shapes.prod(1).sum())
        threads = threads_for(cells * sum(windows.longest))
        source, target = sources.shapes.max(0).tolist(), targets.shapes.max(0).tolist()
        strides = targets.strides[0].tolist()

        def spacing(place: int) -> float:
            return strides[place] if target[place] > 1 else math.inf

        filtered = sorted(range(AXES - rank, AXES), key=spacing, reverse=True)
        frames, channels = sorted((FRAME, CHANNEL), key=spacing, reverse=True)
        places = Box(frames, *range(DEPTH, AXES - rank), *filtered, channels)
        if spacing(channels) > spacing(places.width):
            target[channels] = 1  # planar: a tile holds one channel

        def box(numbers: list[int]) -> Box:
            return Box(*[numbers[place] for place in places])

        unfiltered = [1] * (AXES - rank)
        tiling = Tiling.of(
            box(source),
            box(target),
            box([*unfiltered, *windows.longest]),
            rank,
            filtering.sum_dtype.itemsize,
            most_cells_in_tile(cells, threads),
        )
        return cls(
            places, box([*unfiltered, *map(PADDING_MODES.index, modes)]), tiling, cells, threads
        )
