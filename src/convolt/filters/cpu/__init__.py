"""One pass of a filter on the CPU: its tiles, and the job that the kernel's threads share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import int64
from torch import Tensor

from convolt.core.algorithm import Program
from convolt.core.geometry import PADDING_MODES, Shape, ceil_div
from convolt.device.cpu.compiler import callback
from convolt.device.cpu.launch import launch
from convolt.device.cpu.pointers import Pointer
from convolt.filters.cpu.kernel import KERNELS, Job, Tables, read_pixels, write_pixels
from convolt.filters.cpu.tiling import Box, Tiling
from convolt.filters.problem import (
    AXES,
    CHANNEL,
    DEPTH,
    FRAME,
    SAMPLE,
    Batch,
    FilterProblem,
    Shortcut,
    Tensors,
)
from convolt.runtime.threads import prefer_huge_pages, threads_for

_MOST_FLOAT32_TAPS = 4096  # beyond this, even a sum in parts could drift by a 16-bit level
_NARROW = 8  # pixels, such as the colours of an image
_BOX_MACS = 32  # that take as long as a pixel of a box


def prepare(problem: FilterProblem) -> Program:
    shortcut = problem.shortcut
    is_long = (
        shortcut.stencil_taps or max(problem.longest)
    ) > _MOST_FLOAT32_TAPS and not shortcut.is_box
    dtype, shapes = torch.float64 if is_long else problem.acc_dtype, problem.targets.shapes
    samples, elements = len(shapes) * int(shapes[0, SAMPLE]), int(shapes.prod(1).sum())
    macs = _BOX_MACS if shortcut.is_box else shortcut.stencil_taps or sum(problem.longest)
    threads = min(problem.threads, threads_for(elements * macs))
    target = source = tuple(shapes.max(0).tolist())
    if problem.sources.shapes is not shapes:
        source = tuple(problem.sources.shapes.max(0).tolist())
    geometry = source, target, tuple(problem.targets.strides[0].tolist()), problem.longest
    places, modes, tiling = _arrange(
        *geometry, problem.modes, shortcut, dtype.itemsize, elements, threads
    )
    threads = min(threads, ceil_div(elements, math.prod(tiling.tile)))
    scratch = [(tiling.scratch_bytes // dtype.itemsize, dtype)]
    read, written, job = problem.sources, problem.targets, None
    taps_shape: Any = problem.taps.shape

    def fill(sources: Tensors, targets: Tensors, taps: Tensor, spans: Tensor) -> None:
        nonlocal job
        if job is None:  # it compiles, which planning must not
            tables = _tables(read, read_pixels, dtype), _tables(written, write_pixels, dtype)
            job = Job(*tables, samples, places, modes, taps_shape, tiling)
        prefer_huge_pages(targets[0], elements * written.dtype.itemsize)
        anchors = sources[read.anchor].data_ptr(), targets[written.anchor].data_ptr()
        taps = taps if taps.dtype is dtype else taps.to(dtype)
        launch(
            KERNELS[tiling.way],
            threads,
            job,
            anchors,
            taps,
            spans,
            scratch=scratch,
            owner=(sources, targets),
        )

    return Program(fill, threads * tiling.scratch_bytes)


@functools.lru_cache(maxsize=256)  # a list of samples is planned at each call
def _arrange(
    source: Shape,
    target: Shape,
    strides: Shape,
    longest: Shape,
    modes: tuple[str, ...],
    shortcut: Shortcut,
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
    if len(filtered) > 1 and target[filtered[-1]] <= _NARROW < target[filtered[-2]] // 4:
        filtered.insert(0, filtered.pop())  # strided rows cost less than so short ones
    frames, channels = sorted((FRAME, CHANNEL), key=spacing, reverse=True)
    places = Box._make([frames, *range(DEPTH, first_filtered), *filtered, channels])
    largest = box(target)
    if spacing(channels) > spacing(places.width):
        largest = largest._replace(channels=1)  # channels-first, so a tile holds one channel
    tiling = Tiling.of(box(source), largest, box(longest), shortcut, itemsize, elements, threads)
    return places, box([*map(PADDING_MODES.index, modes)]), tiling


def _tables(batch: Batch, copy: Callable[..., None], acc_dtype: torch.dtype) -> Tables:
    # Copies are dense and writable, so that Numba always sees the same types.
    tables, dtype = (batch.shapes.copy(), batch.strides.copy(), batch.offsets.copy()), batch.dtype
    return Tables(
        *tables, dtype.itemsize, dtype == acc_dtype, _compiled(copy, dtype, acc_dtype).address
    )


@functools.cache
def _compiled(copy: Callable[..., None], dtype: torch.dtype, acc_dtype: torch.dtype) -> Any:
    """`read_pixels` or `write_pixels`, for a tensor of this dtype."""
    return callback(copy, Pointer(acc_dtype), Pointer(dtype), *[int64] * 5)
