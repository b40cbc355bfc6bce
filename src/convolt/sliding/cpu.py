"""How the Numba kernels of patches and pooling are cut into tiles and launched."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import Slide, ceil_div
from convolt.device.cpu.launch import launch, tiles_per_claim
from convolt.device.cpu.tiles import Axis, Job, accumulator_pitch
from convolt.memory_order.algorithms import copy_into
from convolt.runtime.threads import prefer_huge_pages, threads_for
from convolt.sliding.problem import WIDEST_VECTOR_STRIDE, Sliding, SlidingProblem

_TILE_ELEMENTS = 1 << 14  # so that a tile's accumulators stay in the L2 cache
_VISIT_MACS = 8  # that take as long as one tap of one window


class Schedule(NamedTuple):
    """A problem as planes of three axes, in tiles of its result."""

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
        return cls(sliding, planes, _axes(slides, problem.is_adjoint), sliding.visits * _VISIT_MACS)

    @property
    def accumulators(self) -> int:
        """Of one tile, with the gaps between its rows."""
        depth, height, width = self.axes
        return depth.tile * height.tile * accumulator_pitch(width.tile)

    def run(
        self,
        kernel: Callable[..., None],
        scratch_size: int,
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        *others: object,
    ) -> None:
        """Each thread calls `kernel(job, unclaimed, [scratch,] *sources, *results, *others)`.

        The kernel gets contiguous tensors, so any other takes a copy. Its scratch has the dtype in
        which the first source is added.
        """
        threads = threads_for(self.macs)
        job = _job(self.axes, self.planes, threads)
        scratch = [(scratch_size, sum_dtype(sources[0].dtype))] if scratch_size else []
        sources = [t if t.is_contiguous() else copied(t, t.new_empty(t.shape)) for t in sources]
        targets = [t if t.is_contiguous() else t.new_empty(t.shape) for t in results]
        for target in targets:
            prefer_huge_pages(target, target.nbytes)
        launch(kernel, min(threads, job.tiles), job, *sources, *targets, *others, scratch=scratch)
        for target, result in zip(targets, results, strict=True):
            if target is not result:
                copied(target, result)


def copied(source: Tensor, target: Tensor) -> Tensor:
    """Fill a fresh tensor, and return it."""
    prefer_huge_pages(target, target.nbytes)
    return copy_into(source, target)


def _axes(slides: list[Slide], writes_image: bool) -> tuple[Axis, ...]:
    """A tile takes the inner axes whole, as far as they fit."""
    axes, room = [], _TILE_ELEMENTS
    if writes_image and slides[-1].stride > WIDEST_VECTOR_STRIDE:
        room *= 4  # or each tap would reach too few windows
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
    tile_bytes = 4 * math.prod(axis.tile for axis in axes)  # as if of float32
    return Job(*axes, planes, tiles, tiles_per_claim(tiles, tile_bytes, threads))
