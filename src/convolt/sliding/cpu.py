"""How the CPU kernels of patches and pooling are cut into tiles and launched."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core.geometry import Slide, ceil_div
from convolt.device.cpu.launch import launch
from convolt.device.cpu.tiles import Axis, Job, accumulator_pitch
from convolt.memory_order.algorithms import copy_into
from convolt.runtime.threads import prefer_huge_pages, threads_for
from convolt.sliding.problem import Sliding, SlidingProblem

_TILE_CELLS = 1 << 14  # so that a tile's sums stay in the second-level cache
_CLAIM_CELLS = 1 << 19  # a huge page of float32, which two threads would wait for together
_CLAIMS_PER_THREAD = 8
_CELL_COST = 8  # of a tap of a window, in multiply-adds


class Schedule(NamedTuple):
    sliding: Sliding
    planes: int
    axes: tuple[Axis, ...]
    macs: int  # that would take as long

    @classmethod
    def of(cls, problem: SlidingProblem) -> "Schedule":
        sliding = problem.sliding
        planes, slides = math.prod(sliding.image[:2]), list(sliding.slides)
        slides[:0] = [Slide(1, 1)] * (3 - len(slides))
        if sliding.window.rank < 3 and not sliding.keeps_taps:  # so that a tile may span planes
            planes, slides[0] = 1, Slide(planes, planes)
        return cls(sliding, planes, _axes(slides, problem.is_adjoint), sliding.visits * _CELL_COST)


def run_tiles(
    function: Callable[..., None],
    schedule: Schedule,
    scratch_cells: int,
    image: Tensor,
    *rest: Any,
) -> None:
    threads = threads_for(schedule.macs)
    job = _job(schedule.axes, schedule.planes, threads)
    sum_dtype = torch.float64 if image.dtype is torch.float64 else torch.float32
    scratch = [(scratch_cells, sum_dtype)] if scratch_cells else []
    launch(function, min(threads, job.tiles), job, image, *rest, scratch=scratch)


def contiguous_target(result: Tensor) -> Tensor:
    target = result if result.is_contiguous() else result.new_empty(result.shape)
    prefer_huge_pages(target, target.nbytes)
    return target


def contiguous_source(source: Tensor) -> Tensor:
    if source.is_contiguous():
        return source
    copy = source.new_empty(source.shape)
    deliver(source, copy)
    return copy


def deliver(source: Tensor, target: Tensor) -> None:
    if source is not target:
        prefer_huge_pages(target, target.nbytes)
        copy_into(source, target)


def _axes(slides: list[Slide], writes_image: bool) -> tuple[Axis, ...]:
    """A tile takes the inner axes whole, as far as they fit."""
    axes, room = [], _TILE_CELLS
    if writes_image and slides[-1].stride > 4:  # or each tap would meet too few windows
        room *= 4
    for slide in reversed(slides):
        written = slide.size if writes_image else slide.output_size
        tile = ceil_div(written, ceil_div(written, room))
        room = room // written if tile == written else 1
        window = slide.taps, slide.stride, slide.dilation, slide.before
        axes.append(Axis(*map(int, (slide.size, slide.output_size, *window, written, tile))))
    return tuple(axes[::-1])


@functools.lru_cache(maxsize=256)
def _job(axes: tuple[Axis, Axis, Axis], planes: int, threads: int) -> Job:
    tiles = planes * math.prod(ceil_div(axis.written, axis.tile) for axis in axes)
    per_claim = _CLAIM_CELLS // math.prod(axis.tile for axis in axes)
    per_claim = min(per_claim, ceil_div(tiles, threads * _CLAIMS_PER_THREAD))
    return Job(*axes, planes, tiles, per_claim)


def accumulator_size(schedule: Schedule) -> int:
    depth, height, width = schedule.axes
    return depth.tile * height.tile * accumulator_pitch(width.tile)
