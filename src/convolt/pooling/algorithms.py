"""The algorithms of pooling and its gradients, and their forms in torch's operators."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.devices import why_no_numba, why_no_triton
from convolt.core.dtypes import FLOATS, INTEGERS
from convolt.core.views import Operand
from convolt.sliding import torch_ops
from convolt.sliding.problem import FEWEST_CPU_VISITS, Kind, Sliding, SlidingProblem


@dataclass(frozen=True)
class SearchProblem(SlidingProblem):
    """Max pooling, which writes the argmax that its linear map reads, if that is wanted."""

    indices: Operand | None  # of the pixels under those taps

    results = ("windows", "argmax", "indices")

    @property
    def operands(self) -> dict[str, Operand | None]:
        return super().operands | {"indices": self.indices}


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
        is_gradient = problem.is_adjoint and problem.sliding.kind is Kind.PICK
        if not (isinstance(problem, SearchProblem) or is_gradient):
            return "has kernels only for max pooling and its gradient"
        if not has_cpu_kernel(problem.sliding, problem.dtype):
            return "needs floats, and windows of up to 256 taps that all read the image"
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
        fill = _search if isinstance(problem, SearchProblem) else fill
        return Program(allocating(problem, functools.partial(fill, problem.sliding)))


ALGORITHMS = (Triton(), Numba(), Torch())


def has_cpu_kernel(sliding: Sliding, dtype: torch.dtype) -> bool:
    fits = dtype in FLOATS and sliding.argmax_dtype is torch.uint8 and sliding.suits_cpu_kernels
    return fits and all(slide.reads_input_in_every_window for slide in sliding.slides)


def _forward(sliding: Sliding, image: Tensor, windows: Tensor, argmax: Tensor | None) -> None:
    padded = torch_ops.with_padding(torch_ops.widened(image), sliding)
    if argmax is not None:
        for number, values in enumerate(_taps(padded, sliding)):
            windows.copy_(values.where(argmax == number, windows) if number else values)
        return
    add_up = functools.partial(_window_sums, sliding=sliding)
    counts = _window_counts(sliding, image.device)
    torch_ops.store_saturated(windows, torch_ops.mean_of(add_up, padded, counts, image.dtype))


def _adjoint(sliding: Sliding, windows: Tensor, image: Tensor, argmax: Tensor | None) -> None:
    values, rank = torch_ops.widened(windows), sliding.window.rank
    shape = (*sliding.image[:2], *sliding.window.kernel, *sliding.positions)
    if argmax is None:
        values = values / _window_counts(sliding, image.device)
        values = values[:, :, *[None] * rank].expand(shape)
    else:
        numbers = torch.arange(sliding.taps, device=image.device).view(-1, *[1] * rank)
        values = values[:, :, None].where(argmax[:, :, None] == numbers, 0).reshape(shape)
    torch_ops.store_saturated(image, torch_ops.folded(values, sliding))


def _search(
    sliding: Sliding, image: Tensor, windows: Tensor, argmax: Tensor | None, indices: Tensor | None
) -> None:
    image, size = torch_ops.widened(image), image.shape[2:]
    places = torch.arange(size.numel(), device=image.device).view(1, 1, *size)
    lowest = -torch.inf if image.is_floating_point() else torch.iinfo(windows.dtype).min
    best = image.new_full(windows.shape, lowest)
    best_tap, index = (places.new_full(windows.shape, start) for start in (0, -1))
    pixels = _taps(torch_ops.with_padding(image, sliding), sliding)
    sources = _taps(torch_ops.with_padding(places + 1, sliding) - 1, sliding)  # -1 in the padding
    for number, (values, place) in enumerate(zip(pixels, sources, strict=True)):
        is_better = (place >= 0) & ((values > best) | values.isnan() | (index < 0))
        best, index = values.where(is_better, best), place.where(is_better, index)
        best_tap.masked_fill_(is_better, number)
    for target, found in ((windows, best), (argmax, best_tap), (indices, index)):
        if target is not None:
            target.copy_(found)


def _taps(padded: Tensor, sliding: Sliding) -> Iterator[Tensor]:
    patches, rank = torch_ops.patches_of(padded, sliding), sliding.window.rank
    taps = itertools.product(*map(range, sliding.window.kernel))
    return (patches.movedim((0, 1), (-rank - 2, -rank - 1))[tap] for tap in taps)


def _window_sums(padded: Tensor, sliding: Sliding) -> Tensor:
    for axis, slide in enumerate(sliding.slides, 2):
        padded = padded.unfold(axis, slide.taps, slide.stride).sum(-1)
    return padded


def _window_counts(sliding: Sliding, device: torch.device) -> Tensor:
    """What each window's sum is divided by."""
    counts = torch.full((), sliding.divisor or 1, device=device)
    for axis, slide in enumerate(() if sliding.divisor else sliding.slides):
        before, after = sliding.counted[2 * axis : 2 * axis + 2]
        start = torch.arange(slide.output_size, device=device) * slide.stride - slide.before
        stop = (start + slide.taps).clamp(max=slide.size + after)
        counts = counts[..., None] * (stop - start.clamp(min=-before))
    return counts
