"""From the tensors of patches and pooling to calls of their Numba kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.algorithms.windows import Runner, numba_reorder
from convolt.algorithms.windows.torch_route import coverage, patches_of
from convolt.kernels.cpu import patches, pooling
from convolt.kernels.cpu.lanes import LANES
from convolt.kernels.cpu.launch import launch
from convolt.kernels.cpu.window_tiles import Axis, Job, sums_pitch
from convolt.problems.integers import ceil_div
from convolt.problems.operand import BITS
from convolt.problems.slide import Slide
from convolt.problems.sliding import Direction, Kind, Sliding, SlidingProblem
from convolt.runtime.pages import prefer_huge_pages
from convolt.runtime.threads import threads_for

_TILE_CELLS = 1 << 14  # so that a tile's sums stay in the second-level cache
_CLAIM_CELLS = 1 << 19  # a huge page of float32, which two threads would wait for together
_CLAIMS_PER_THREAD = 8
_CELL_COST = 8  # of a tap of a window, in multiply-adds


class _Schedule(NamedTuple):
    sliding: Sliding
    planes: int
    axes: tuple[Axis, ...]
    work: int  # in multiply-adds
    reaches: Tensor | None


def runner(problem: SlidingProblem) -> Runner:
    sliding, is_adjoint = problem.sliding, problem.direction is Direction.ADJOINT
    planes, slides = math.prod(sliding.image[:2]), list(sliding.slides)
    slides[:0] = [Slide(1, 1)] * (3 - len(slides))
    if sliding.window.rank < 3 and not sliding.keeps_taps:  # so that a tile may span small planes
        planes, slides[0] = 1, Slide(planes, planes)
    axes = _axes(slides, is_adjoint)
    work = math.prod(sliding.image[:2] + sliding.positions) * sliding.taps * _CELL_COST
    if sliding.keeps_taps:
        schedule = _Schedule(sliding, planes, axes, work, None)
        return functools.partial(_fold if is_adjoint else _unfold, schedule)
    schedule = _Schedule(sliding, planes, axes, work, _reaches(axes))
    return functools.partial(_scatter if is_adjoint else _search, schedule)


def block_runner(problem: SlidingProblem) -> Runner:
    """For patches that partition the image: copies, which run along the rows of each patch."""
    sliding, rank = problem.sliding, problem.sliding.window.rank

    def fold(image: Tensor, columns: Tensor, *_: Tensor | None) -> None:
        blocks = patches_of(image, sliding)
        blocks.copy_(columns.reshape(blocks.shape))

    def unfold(image: Tensor, columns: Tensor, *_: Tensor | None) -> None:
        blocks = patches_of(image, sliding).flatten(0, 1)
        by_window = blocks.permute(0, *range(-rank, 0), *range(1, 1 + rank))
        rows = by_window.reshape(len(blocks), -1, sliding.taps)
        _deliver(rows.mT, columns.view(rows.mT.shape))

    return fold if problem.direction is Direction.ADJOINT else unfold


def _unfold(schedule: _Schedule, image: Tensor, columns: Tensor, *_: Tensor | None) -> None:
    bits, flip = BITS[image.itemsize], bool(schedule.sliding.window.flip)
    source, target = _contiguous_source(image.view(bits)), _contiguous_target(columns)
    _run(patches.unfold, schedule, 0, source, target.view(bits), flip)
    _deliver(target, columns)


def _fold(schedule: _Schedule, image: Tensor, columns: Tensor, *_: Tensor | None) -> None:
    sliding, target = schedule.sliding, _contiguous_target(image)
    settings = patches.fold, schedule, _sums_cells(schedule)
    flip = bool(sliding.window.flip)
    _run(*settings, target, _contiguous_source(columns), flip)
    if sliding.kind is Kind.MEAN_PATCHES:
        target.div_(coverage(sliding, image.device))
    _deliver(target, image)


def _search(
    schedule: _Schedule,
    image: Tensor,
    maxima: Tensor,
    winners: Tensor | None,
    indices: Tensor | None,
) -> None:
    results = {image.dtype: maxima, torch.uint8: winners, torch.int64: indices}
    targets = [
        image.new_empty(0, dtype=dtype) if result is None else _contiguous_target(result)
        for dtype, result in results.items()
    ]
    flags = (winners is not None, indices is not None), schedule.sliding.window.rank == 3
    _run(
        pooling.search,
        schedule,
        LANES,
        _contiguous_source(image),
        *targets,
        schedule.reaches,
        *flags,
    )
    for target, result in zip(targets, results.values(), strict=True):
        if result is not None:
            _deliver(target, result)


def _scatter(
    schedule: _Schedule, image: Tensor, grads: Tensor, winners: Tensor | None, _: Tensor | None
) -> None:
    assert winners is not None
    target, sources = _contiguous_target(image), map(_contiguous_source, (grads, winners))
    _run(pooling.scatter, schedule, _sums_cells(schedule), target, *sources, schedule.reaches)
    _deliver(target, image)


def _run(
    function: Callable[..., None],
    schedule: _Schedule,
    scratch_cells: int,
    image: Tensor,
    *rest: Any,
) -> None:
    threads = threads_for(schedule.work)
    job = _job(schedule.axes, schedule.planes, threads)
    sum_dtype = torch.float64 if image.dtype is torch.float64 else torch.float32
    scratch = [(scratch_cells, sum_dtype)] if scratch_cells else []
    launch(function, min(threads, job.tiles), job, image, *rest, scratch=scratch)


def _contiguous_target(result: Tensor) -> Tensor:
    target = result if result.is_contiguous() else result.new_empty(result.shape)
    prefer_huge_pages(target, target.nbytes)
    return target


def _contiguous_source(source: Tensor) -> Tensor:
    if source.is_contiguous():
        return source
    copy = source.new_empty(source.shape)
    _deliver(source, copy)
    return copy


def _deliver(source: Tensor, target: Tensor) -> None:
    if source is target:
        return
    if numba_reorder.applies(source, target):
        numba_reorder.reorder(source, target)
    else:
        prefer_huge_pages(target, target.nbytes)
        target.copy_(source)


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


def _sums_cells(schedule: _Schedule) -> int:
    depth, height, width = schedule.axes
    return depth.tile * height.tile * sums_pitch(width.tile)


def _reaches(axes: tuple[Axis, ...]) -> Tensor:
    """The cells from a window's corner to each tap. Any byte may index it."""
    reaches = [0]
    for axis in axes:
        steps = range(0, axis.taps * axis.dilation, axis.dilation)
        reaches = [outer * axis.size + step for outer in reaches for step in steps]
    return torch.tensor(reaches + [0] * (256 - len(reaches)), device="cpu")
