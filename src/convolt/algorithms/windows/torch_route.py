"""Patches and pooling from torch's operations, for any device and dtype."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from convolt.algorithms.vendor_padding import BorderRun, border_runs
from convolt.algorithms.windows import Runner
from convolt.problems.operand import BITS
from convolt.problems.slide import Slide
from convolt.problems.sliding import Direction, Kind, Sliding, SlidingProblem

_LOW_HALF = 2**32 - 1


def prepare(problem: SlidingProblem) -> Runner:
    if problem.direction is Direction.SEARCH:
        return functools.partial(_search, problem.sliding)
    return functools.partial(
        _adjoint if problem.direction is Direction.ADJOINT else _forward, problem.sliding
    )


def coverage(sliding: Sliding, device: torch.device) -> Tensor:
    """The number of taps that read each cell, or 1 if none does."""
    one = torch.ones((), dtype=torch.int64, device=device)
    ones = one.expand(1, 1, *sliding.window.kernel, *sliding.positions)
    return _folded(ones, sliding).clamp_(min=1)


def _forward(
    sliding: Sliding, image: Tensor, windows: Tensor, winners: Tensor | None, _: Tensor | None
) -> None:
    if sliding.keeps_taps:
        bits = BITS.get(image.itemsize, image.dtype)
        patches = patches_of(_padded(image.view(bits), sliding), sliding)
        windows.view(bits).view(patches.shape).copy_(_flipped(patches, sliding))
        return
    padded = _padded(_widened(image), sliding)
    if winners is not None:
        for number, cells in enumerate(_taps(padded, sliding)):
            windows.copy_(cells.where(winners == number, windows) if number else cells)
        return
    add_up = functools.partial(_window_sums, sliding=sliding)
    _store(windows, _mean(add_up, padded, _window_counts(sliding, image.device), image.dtype))


def _window_sums(padded: Tensor, sliding: Sliding) -> Tensor:
    for axis, slide in enumerate(sliding.slides, 2):
        padded = padded.unfold(axis, slide.taps, slide.stride).sum(-1)
    return padded


def _adjoint(
    sliding: Sliding, image: Tensor, windows: Tensor, winners: Tensor | None, _: Tensor | None
) -> None:
    values, shape = _widened(windows), (*sliding.window.kernel, *sliding.positions)
    if sliding.keeps_taps:
        values = _flipped(values.reshape(*sliding.image[:2], *shape), sliding)
    elif winners is None:
        values = values / _window_counts(sliding, image.device)
        values = values[:, :, *[None] * sliding.window.rank].expand(-1, -1, *shape)
    else:
        numbers = torch.arange(sliding.taps, device=image.device).view(
            -1, *[1] * sliding.window.rank
        )
        values = values[:, :, None].where(winners[:, :, None] == numbers, 0)
        values = values.reshape(*sliding.image[:2], *shape)
    add_up = functools.partial(_folded, sliding=sliding)
    if sliding.kind is Kind.MEAN_PATCHES:
        _store(image, _mean(add_up, values, coverage(sliding, image.device), image.dtype))
    else:
        _store(image, add_up(values))


def _search(
    sliding: Sliding, image: Tensor, windows: Tensor, winners: Tensor | None, indices: Tensor | None
) -> None:
    image, size = _widened(image), image.shape[2:]
    places = torch.arange(size.numel(), device=image.device).view(1, 1, *size)
    lowest = -torch.inf if image.is_floating_point() else torch.iinfo(windows.dtype).min
    best = image.new_full(windows.shape, lowest)
    winner, index = (places.new_full(windows.shape, start) for start in (0, -1))
    padded = _padded(image, sliding), _padded(places + 1, sliding) - 1
    for number, (cells, place) in enumerate(zip(*(_taps(p, sliding) for p in padded), strict=True)):
        is_better = (place >= 0) & ((cells > best) | cells.isnan() | (index < 0))
        best, index = cells.where(is_better, best), place.where(is_better, index)
        winner.masked_fill_(is_better, number)
    for target, found in ((windows, best), (winners, winner), (indices, index)):
        if target is not None:
            target.copy_(found)


def _borders(axis: int, slide: Slide) -> list[BorderRun]:
    if slide.mode == "zeros":
        return []
    runs = functools.partial(border_runs, axis, slide.mode, slide.size, slide.before)
    return [*runs(-slide.before, 0), *runs(slide.size, slide.size + slide.after)]


def _padded(image: Tensor, sliding: Sliding) -> Tensor:
    """With just the cells that some window reaches."""
    slides = sliding.slides
    if any(slide.is_padded for slide in slides):
        image = torch.constant_pad_nd(image, [n for s in slides[::-1] for n in (s.before, s.after)])
        for axis, slide in enumerate(slides, 2):
            for run in _borders(axis, slide):
                run.fill(image)
    return image[:, :, *[slice((s.output_size - 1) * s.stride + s.span) for s in slides]]


def patches_of(padded: Tensor, sliding: Sliding) -> Tensor:
    """A view of (batch, channels, *taps, *positions)."""
    rank = sliding.window.rank
    for axis, slide in enumerate(sliding.slides, 2):
        padded = padded.unfold(axis, slide.span, slide.stride)[..., :: slide.dilation]
    return padded.movedim(tuple(range(-rank, 0)), tuple(range(2, 2 + rank)))


def _flipped(patches: Tensor, sliding: Sliding) -> Tensor:
    return (
        patches.flip(tuple(range(2, 2 + sliding.window.rank))) if sliding.window.flip else patches
    )


def _taps(padded: Tensor, sliding: Sliding) -> Iterator[Tensor]:
    patches, rank = patches_of(padded, sliding), sliding.window.rank
    taps = itertools.product(*map(range, sliding.window.kernel))
    return (patches.movedim((0, 1), (-rank - 2, -rank - 1))[tap] for tap in taps)


def _folded(values: Tensor, sliding: Sliding) -> Tensor:
    """From (batch, channels, *taps, *positions), by one axis after another: that takes as many
    steps as the sum of their taps, and not the product."""
    axis = 1 + sliding.window.rank  # of the positions, once their taps are gone
    for slide in sliding.slides:
        shape = list(values[:, :, 0].shape)
        shape[axis] = slide.before + slide.size + slide.after
        padded = values.new_zeros(shape)
        windows = padded.unfold(axis, slide.span, slide.stride).narrow(axis, 0, slide.output_size)
        for tap in range(slide.taps):
            windows[..., tap * slide.dilation].add_(values[:, :, tap])
        for run in _borders(axis, slide):
            run.add_to_sources(padded)
        values = padded.narrow(axis, slide.before, slide.size)
    return values


def _window_counts(sliding: Sliding, device: torch.device) -> Tensor:
    counts = torch.full((), sliding.divisor or 1, device=device)
    for axis, slide in enumerate(() if sliding.divisor else sliding.slides):
        before, after = sliding.counted[2 * axis : 2 * axis + 2]
        start = torch.arange(slide.output_size, device=device) * slide.stride - slide.before
        stop = (start + slide.taps).clamp(max=slide.size + after)
        counts = counts[..., None] * (stop - start.clamp(min=-before))
    return counts


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128 if tensor.itemsize > 8 else torch.complex64)
    if tensor.is_floating_point():
        return tensor.to(torch.float64 if tensor.itemsize > 4 else torch.float32)
    return tensor.long()


def _mean(
    add_up: Callable[[Tensor], Tensor], values: Tensor, count: Tensor, dtype: torch.dtype
) -> Tensor:
    """`add_up(values) / count`, for values that were widened from `dtype`."""
    if values.dtype is not torch.int64:
        return add_up(values) / count
    if dtype.itemsize < 8:
        return _nearest_quotient(add_up(values), count)
    # A sum may overflow where its mean does not, so this is a long division of the two halves.
    high = add_up(values >> 32 if dtype.is_signed else values >> 32 & _LOW_HALF)
    quotient = high.div(count, rounding_mode="trunc")
    rest = (high - quotient * count) * 2**32 + add_up(values & _LOW_HALF)
    return quotient * 2**32 + _nearest_quotient(rest, count)


def _nearest_quotient(total: Tensor, count: Tensor) -> Tensor:
    """Ties go to even."""
    quotient, rest = total.abs() // count.abs(), total.abs() % count.abs()
    return (quotient + (2 * rest + quotient % 2 > count.abs())) * total.sign() * count.sign()


def _store(target: Tensor, total: Tensor) -> None:
    if total.dtype is torch.int64 and target.dtype not in (torch.bool, torch.int64, torch.uint64):
        limits = torch.iinfo(target.dtype)
        total = total.clamp(limits.min, limits.max)
    target.copy_(total)
