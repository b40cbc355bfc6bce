"""The ways to run pooling and its gradients."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.devices import describe, why_no_numba, why_no_triton
from convolt.core.dtypes import FLOATS, INTEGERS
from convolt.core.plans import CAPACITY
from convolt.sliding.problem import (
    FEWEST_CPU_VISITS,
    WIDEST_VECTOR_STRIDE,
    Direction,
    Kind,
    Sliding,
    SlidingProblem,
)
from convolt.sliding.torch_ops import (
    folded,
    mean_of,
    patches_of,
    store_saturated,
    widened,
    with_padding,
)

_FEWEST_LANES = 4  # of a row of windows, for a vector to beat torch's loop over them
_FEWEST_POOLED_VISITS = 1 << 19  # below it, torch is done in the time that our call takes to start


class Triton(Algorithm[SlidingProblem]):
    """One launch, and no workspace."""

    name = "triton"

    def why_not(self, problem: SlidingProblem) -> str | None:
        if problem.dtype not in (*INTEGERS, *FLOATS):
            return f"has no kernel for {problem.dtype}"
        if problem.dtype is torch.int64 and problem.sliding.kind is Kind.AVERAGE:
            return "could overflow int64 where the mean does not"
        return why_no_triton(problem.device, problem.dtype)

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        from convolt.pooling.gpu import lower
        from convolt.runtime.recorder import record

        return record(problem, lower)


class Numba(Algorithm[SlidingProblem]):
    name = "numba"

    def why_not(self, problem: SlidingProblem) -> str | None:
        if problem.sliding.kind is not Kind.PICK or problem.direction is Direction.FORWARD:
            return "has kernels only for max pooling and its gradient"
        if not _has_cpu_kernel(problem.sliding, problem.dtype):
            return "needs floats, and windows of up to 256 taps that all meet the image"
        if problem.sliding.visits < FEWEST_CPU_VISITS:
            return "is no faster than torch here"
        return why_no_numba(problem.device)

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        from convolt.pooling import cpu

        return Program(allocating(problem, cpu.by_tiles(problem)))


class Torch(Algorithm[SlidingProblem]):
    """Composed of torch's operators, for any window and dtype."""

    name = "torch"

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        fill: Any = _adjoint if problem.is_adjoint else _forward
        fill = _search if problem.direction is Direction.SEARCH else fill
        return Program(allocating(problem, functools.partial(fill, problem.sliding)))


ALGORITHMS = (Triton(), Numba(), Torch())


@functools.lru_cache(maxsize=CAPACITY)
def beats_torch_on_cpu(sliding: Sliding, dtype: torch.dtype) -> bool:
    """Whether our search of a contiguous image beats torch's, which takes one window at a time."""
    row, cpu = sliding.slides[-1], describe(torch.device("cpu"))
    fills_vectors = row.stride <= WIDEST_VECTOR_STRIDE and row.output_size >= _FEWEST_LANES
    if cpu.interpreted or not fills_vectors or sliding.visits < _FEWEST_POOLED_VISITS:
        return False
    return _has_cpu_kernel(sliding, dtype) and not why_no_numba(cpu)


def _has_cpu_kernel(sliding: Sliding, dtype: torch.dtype) -> bool:
    meets = all(max(s.before, s.after) < s.span and s.dilation <= s.size for s in sliding.slides)
    fits = dtype in FLOATS and sliding.argmax_dtype is torch.uint8
    return meets and fits and sliding.suits_cpu_kernels


def _forward(sliding: Sliding, image: Tensor, windows: Tensor, argmax: Any, _: None) -> None:
    padded = with_padding(widened(image), sliding)
    if argmax is not None:
        for number, values in enumerate(_taps(padded, sliding)):
            windows.copy_(values.where(argmax == number, windows) if number else values)
        return
    add_up = functools.partial(_window_sums, sliding=sliding)
    counts = _window_counts(sliding, image.device)
    store_saturated(windows, mean_of(add_up, padded, counts, image.dtype))


def _adjoint(sliding: Sliding, windows: Tensor, image: Tensor, argmax: Any, _: None) -> None:
    values, rank = widened(windows), sliding.window.rank
    shape = (*sliding.image[:2], *sliding.window.kernel, *sliding.positions)
    if argmax is None:
        values = values / _window_counts(sliding, image.device)
        values = values[:, :, *[None] * rank].expand(shape)
    else:
        numbers = torch.arange(sliding.taps, device=image.device).view(-1, *[1] * rank)
        values = values[:, :, None].where(argmax[:, :, None] == numbers, 0).reshape(shape)
    store_saturated(image, folded(values, sliding))


def _search(
    sliding: Sliding, image: Tensor, windows: Tensor, argmax: Tensor | None, indices: Tensor | None
) -> None:
    image, size = widened(image), image.shape[2:]
    places = torch.arange(size.numel(), device=image.device).view(1, 1, *size)
    lowest = -torch.inf if image.is_floating_point() else torch.iinfo(windows.dtype).min
    best = image.new_full(windows.shape, lowest)
    winner, index = (places.new_full(windows.shape, start) for start in (0, -1))
    padded = with_padding(image, sliding), with_padding(places + 1, sliding) - 1
    for number, (cells, place) in enumerate(zip(*(_taps(p, sliding) for p in padded), strict=True)):
        is_better = (place >= 0) & ((cells > best) | cells.isnan() | (index < 0))
        best, index = cells.where(is_better, best), place.where(is_better, index)
        winner.masked_fill_(is_better, number)
    for target, found in ((windows, best), (argmax, winner), (indices, index)):
        if target is not None:
            target.copy_(found)


def _taps(padded: Tensor, sliding: Sliding) -> Iterator[Tensor]:
    patches, rank = patches_of(padded, sliding), sliding.window.rank
    taps = itertools.product(*map(range, sliding.window.kernel))
    return (patches.movedim((0, 1), (-rank - 2, -rank - 1))[tap] for tap in taps)


def _window_sums(padded: Tensor, sliding: Sliding) -> Tensor:
    for axis, slide in enumerate(sliding.slides, 2):
        padded = padded.unfold(axis, slide.taps, slide.stride).sum(-1)
    return padded


def _window_counts(sliding: Sliding, device: torch.device) -> Tensor:
    counts = torch.full((), sliding.divisor or 1, device=device)
    for axis, slide in enumerate(() if sliding.divisor else sliding.slides):
        before, after = sliding.counted[2 * axis : 2 * axis + 2]
        start = torch.arange(slide.output_size, device=device) * slide.stride - slide.before
        stop = (start + slide.taps).clamp(max=slide.size + after)
        counts = counts[..., None] * (stop - start.clamp(min=-before))
    return counts
