"""A sum of separable filters, and its adjoint, as one differentiable operator.

The two are each other's derivative for the samples. The gradient for the taps is made of this
operator and torch's own, so derivatives of any order follow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.filters.batches import AXES, SAMPLE, Batch
from convolt.algorithms.filters.terms import Terms
from convolt.compat.private import is_exporting
from convolt.ops import library
from convolt.ops.filter_operator import OPERATOR, Settings, empty_results, fake, kernel, vmap
from convolt.ops.routing import all_run_directly, any_records_derivatives
from convolt.planning.filters import FilterTask, execute


def filter_samples(
    task: FilterTask, terms: Terms, options: str, samples: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Run a task whose tensors have been checked, by whichever route the context needs."""
    if all_run_directly([terms.taps, terms.lengths, *samples]):
        return filter_directly(task, terms, options, samples)
    return filter_by_operator(task, terms, options, samples)


def filter_directly(
    task: FilterTask, terms: Terms, options: str, samples: Sequence[Tensor]
) -> Sequence[Tensor]:
    if task.dtype.is_floating_point and any_records_derivatives([terms.taps, *samples]):
        return list(_Filter.apply(task, terms, options, _compute, terms.taps, *samples))
    return _compute(task, terms, options, samples)


def filter_by_operator(
    task: FilterTask, terms: Terms, options: str, samples: Sequence[Tensor]
) -> Sequence[Tensor]:
    settings = Settings(
        longest=terms.longest,
        places=task.places,
        padding_mode=",".join(task.modes),
        dtype=task.dtype,
        channels_last=task.channels_last,
        growth=task.growth,
        adjoint=task.adjoint,
        options=None if is_exporting() else options,
    )
    operator: Callable[..., list[Tensor]] = OPERATOR
    return operator(list(samples), terms.taps, terms.lengths, *settings)


def _compute(
    task: FilterTask, terms: Terms, options: str, samples: Sequence[Tensor]
) -> Sequence[Tensor]:
    sources = Batch.of(samples, task.places)
    if any(task.growth):
        targets = Batch.of(empty_results(task, samples), task.places)
    else:
        targets = sources.empty_like(task.dtype, task.order)
    execute(task, terms, options, sources, targets)
    return targets.tensors


class _Filter(library.Derivatives):
    """The result is linear in the samples, and in the taps of each axis."""

    apply: Callable[..., Any]

    @staticmethod
    def forward(
        ctx: Any,
        task: FilterTask,
        terms: Terms,
        options: str,
        compute: Callable[..., Sequence[Tensor]],
        taps: Tensor,
        *samples: Tensor,
    ) -> tuple[Tensor, ...]:
        # Only the gradient for the taps needs the samples: a fixed blur keeps no images.
        ctx.save_for_backward(taps, terms.lengths, *(samples if ctx.needs_input_grad[4] else ()))
        ctx.save_for_forward(taps, terms.lengths, *samples)  # released when `apply` returns
        ctx.set_materialize_grads(False)
        results = tuple(compute(task, terms, options, samples))
        ctx.call = task, terms.longest, options, samples[0].dtype, [r.shape for r in results]
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        task, longest, options, dtype, shapes = ctx.call
        taps, lengths, *samples = ctx.saved_tensors
        terms, grads = Terms(taps, lengths, longest), _with_zeros(given, shapes)
        taps_grad = None
        sample_grads: Sequence[Tensor | None] = [None] * len(given)
        if grads and ctx.needs_input_grad[4]:
            inner, outer = (grads, samples) if task.adjoint else (samples, grads)
            taps_grad = _taps_grad(task._replace(adjoint=False), terms, options, inner, outer)
        if grads and any(ctx.needs_input_grad[5:]):
            opposite = task._replace(dtype=dtype, adjoint=not task.adjoint)
            sample_grads = filter_samples(opposite, terms, options, grads)
        return None, None, None, None, taps_grad, *sample_grads

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        task, longest, options = ctx.call[:3]
        d_taps = tangents[4]
        with library.primals(*ctx.saved_tensors) as (taps, lengths, *samples):
            parts = []
            if d_samples := _with_zeros(tangents[5:], [sample.shape for sample in samples]):
                terms = Terms(taps, lengths, longest)
                parts.append(filter_samples(task, terms, options, d_samples))
            if d_taps is not None:  # the product rule gives a term for each axis
                axes = range(len(longest))
                varied = [taps.select_scatter(d_taps[:, :, axis], 2, axis) for axis in axes]
                terms = Terms(torch.cat(varied), lengths.repeat(len(axes), 1, 1), longest)
                parts.append(filter_samples(task, terms, options, samples))
            return tuple(parts[0] if len(parts) == 1 else map(torch.add, *parts))


def _with_zeros(tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Zeros in place of the derivatives that are missing; nothing if all are."""
    some = next((tensor for tensor in tensors if tensor is not None), None)
    if some is None:
        return []
    return [some.new_zeros(s) if t is None else t for t, s in zip(tensors, shapes, strict=True)]


def _taps_grad(
    task: FilterTask, terms: Terms, options: str, samples: Sequence[Tensor], grads: Sequence[Tensor]
) -> Tensor:
    """On each axis, `grads` times shifted copies of the samples, filtered on the other axes."""
    taps, lengths, rank = terms.taps, terms.lengths, len(terms.longest)
    index = torch.arange(taps.shape[-1], device=taps.device)
    columns = []
    for axis, longest in enumerate(terms.longest):
        # This axis is only padded, by enough for every tap.
        reach, here = longest // 2, torch.arange(rank, device=taps.device) == axis
        other_taps, other_lengths = taps.masked_fill(here[:, None], 1), lengths.masked_fill(here, 1)
        others = tuple([1 if a == axis else k for a, k in enumerate(terms.longest)])
        growth = tuple([cells + reach * (a == axis) for a, cells in enumerate(task.growth)])
        padding = task._replace(dtype=taps.dtype, growth=growth)
        by_term = []
        for term in zip(other_taps[:, None], other_lengths[:, None], strict=True):
            padded = filter_samples(padding, Terms(*term, others), options, samples)
            pairs = zip(padded, grads, strict=True)
            products = [_lags(task.places, AXES - rank + axis, reach, *pair) for pair in pairs]
            by_term.append(torch.cat(products).sum_to_size(taps.shape[1], 2 * reach + 1))
        length = lengths[:, :, axis, None]
        lag = (index + reach - (length >> 1)).clamp(max=2 * reach)
        by_tap = torch.stack(by_term).to(taps.device).gather(-1, lag)
        columns.append(torch.where(index < length, by_tap, 0))
    return torch.stack(columns, 2)


def _lags(places: tuple[int, ...], place: int, reach: int, padded: Tensor, grad: Tensor) -> Tensor:
    """(samples, 2 * reach + 1): the dot product of `grad` with each of its shifts in `padded`."""
    if SAMPLE not in places:
        places, padded, grad = (SAMPLE, *places), padded[None], grad[None]
    padded, grad = padded.movedim(places.index(place), -1), grad.movedim(places.index(place), -1)
    rest = [other for other in places if other != place]
    summed = [axis for axis in range(len(places)) if axis != rest.index(SAMPLE)]
    shifts = [padded[..., lag : lag + grad.shape[-1]] for lag in range(2 * reach + 1)]
    return torch.stack([(grad * shifted).sum(summed) for shifted in shifts], 1)


def _differentiate(
    compute: Callable[..., list[Tensor]],
    samples: list[Tensor],
    taps: Tensor,
    lengths: Tensor,
    *args: Any,
) -> list[Tensor]:
    settings = Settings(*args)
    if not settings.dtype.is_floating_point:
        return compute()
    terms, options = Terms(taps, lengths, tuple(settings.longest)), settings.resolved_options()
    return list(_Filter.apply(settings.task(), terms, options, compute, taps, *samples))


library.register(OPERATOR, kernel=kernel, fake=fake, differentiate=_differentiate, vmap=vmap)
