"""A sum of separable filters, and its adjoint, as one differentiable operator.

The two are each other's derivative for the samples. The gradient for the taps is made of this
operator and torch's own, so derivatives of any order follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat.private import is_exporting
from convolt.core import library
from convolt.core.arguments import check_alike
from convolt.core.dispatch import all_run_directly, any_records_derivatives
from convolt.core.geometry import PADDING_MODES
from convolt.core.options import current_options
from convolt.filters.problem import ALL_DTYPES, AXES, SAMPLE, Tensors, Terms
from convolt.filters.select import FilterTask, execute

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    "separable_filter(Tensor[] samples, Tensor taps, Tensor lengths, int[] longest, int[] places,"
    " str padding_mode, ScalarType dtype, bool channels_last, int[] growth, bool adjoint,"
    " str? options) -> Tensor[]"
)


class SchemaArguments(NamedTuple):
    """The schema's arguments after the tensors: the fields of `Terms` and `FilterTask`."""

    longest: Sequence[int]
    places: Sequence[int]
    padding_mode: str  # one per axis, with commas between
    dtype: torch.dtype
    channels_last: bool
    growth: Sequence[int]
    adjoint: bool
    options: str | None  # None: those in force when the operator runs

    def task(self) -> FilterTask:
        modes, growth = tuple(self.padding_mode.split(",")), tuple(self.growth)
        places = tuple(self.places)
        return FilterTask(places, modes, self.dtype, self.channels_last, growth, self.adjoint)

    def resolved_options(self) -> str:
        return current_options() if self.options is None else self.options


def filter_samples(task: FilterTask, terms: Terms, options: str, samples: Tensors) -> Tensors:
    """Run a task whose tensors have been checked, by whichever path the context needs."""
    if all_run_directly([terms.taps, terms.lengths, *samples]):
        return filter_directly(task, terms, options, samples)
    return filter_by_operator(task, terms, options, samples)


def filter_directly(task: FilterTask, terms: Terms, options: str, samples: Tensors) -> Tensors:
    if task.dtype.is_floating_point and any_records_derivatives([terms.taps, *samples]):
        return list(_Filter.apply(task, terms, options, execute, terms.taps, *samples))
    return execute(task, terms, options, samples)


def filter_by_operator(task: FilterTask, terms: Terms, options: str, samples: Tensors) -> Tensors:
    settings = SchemaArguments(
        longest=terms.longest,
        places=task.places,
        padding_mode=",".join(task.modes),
        dtype=task.dtype,
        channels_last=task.channels_last,
        growth=task.growth,
        adjoint=task.adjoint,
        options=None if is_exporting() else options,
    )
    results: Tensors = OPERATOR(list(samples), terms.taps, terms.lengths, *settings)
    return results


def _kernel(samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any) -> list[Tensor]:
    settings = SchemaArguments(*args)
    _check(samples, taps, lengths, settings)
    task, terms = settings.task(), Terms(taps, lengths, tuple(settings.longest))
    results = _empty_results(task, samples)
    execute(task, terms, settings.resolved_options(), samples, results, fresh=True)
    return results


def _check(samples: list[Tensor], taps: Tensor, lengths: Tensor, settings: SchemaArguments) -> None:
    """A traced program may be run on tensors that it was not traced for."""
    first, modes = samples[0], settings.padding_mode.split(",")
    for sample in samples:
        check_alike("a sample", sample, "the first", first)
    fits = (
        {sample.dim() for sample in samples} == {len(settings.places)}
        and {first.dtype, settings.dtype} <= set(ALL_DTYPES)
        and set(modes) <= set(PADDING_MODES)
        and (taps.dim(), lengths.shape, lengths.dtype) == (4, taps.shape[:3], torch.int32)
        and taps.dtype in (torch.float32, torch.float64)
        and taps.device == lengths.device
        and (taps.is_cpu or taps.device == first.device)
        and taps.shape[1] in (1, _sample_count(settings.places, samples))
        and taps.shape[2] == len(modes) == len(settings.longest) == len(settings.growth)
        and taps.shape[3] >= max(settings.longest)
    )
    if not fits:
        raise ValueError(
            f"convolt::separable_filter got tensors that do not fit its arguments: samples like "
            f"{tuple(first.shape)} in {first.dtype}, taps {tuple(taps.shape)}, {settings}. "
            "Trace the program again for these tensors."
        )


def _fake(samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any) -> list[Tensor]:
    return _empty_results(SchemaArguments(*args).task(), samples)


def _empty_results(task: FilterTask, samples: Tensors) -> list[Tensor]:
    """Each has its own memory, as the results of an operator must."""
    axes, device = [task.places.index(place) for place in task.order], samples[0].device
    shapes = [_result_shape(task, sample.shape) for sample in samples]
    return [torch.empty_permuted(shape, axes, dtype=task.dtype, device=device) for shape in shapes]


def _result_shape(task: FilterTask, shape: Sequence[int]) -> list[int]:
    sizes = list(shape)
    for place, pixels in enumerate(task.growth, AXES - len(task.growth)):
        axis = task.places.index(place)
        if pixels and sizes[axis] != 0:
            sizes[axis] += -2 * pixels if task.adjoint else 2 * pixels
    return sizes


def _sample_count(places: Sequence[int], samples: Tensors) -> int:
    return samples[0].shape[places.index(SAMPLE)] if SAMPLE in places else len(samples)


def _vmap(
    info: Any, dims: Sequence[Any], samples: list[Tensor], taps: Tensor, lengths: Tensor, *args: Any
) -> tuple[list[Tensor], list[int]]:
    """The mapped axis joins the samples."""
    settings, count = SchemaArguments(*args), info.batch_size
    places = tuple(settings.places)
    stacks = [library.mapped_first(*each, count) for each in zip(samples, dims[0], strict=True)]
    if count == 0:
        shapes = [(0, *_result_shape(settings.task(), stack.shape[1:])) for stack in stacks]
        return [stacks[0].new_empty(s, dtype=settings.dtype) for s in shapes], [0] * len(stacks)
    rows = _sample_count(places, [stack[0] for stack in stacks])
    if dims[1] is not None or dims[2] is not None or taps.shape[1] != 1:

        def for_each_sample(table: Tensor, dim: int | None) -> Tensor:
            table = library.mapped_first(table, dim, count).transpose(0, 1)
            return table.expand(-1, -1, rows, *table.shape[3:]).flatten(1, 2)

        taps, lengths = for_each_sample(taps, dims[1]), for_each_sample(lengths, dims[2])

    if len(stacks) > 1:
        items = [stack[index] for index in range(count) for stack in stacks]
        results = OPERATOR(items, taps, lengths, *settings)
        return [torch.stack(results[index::rows]) for index in range(rows)], [0] * rows
    if SAMPLE not in places:
        return OPERATOR(stacks, taps, lengths, *settings._replace(places=(SAMPLE, *places))), [0]
    axis = places.index(SAMPLE)
    merged = library.stacked(stacks[0], 0, count, axis)
    (result,) = OPERATOR([merged], taps, lengths, *settings)
    return [result.unflatten(axis, (count, rows))], [axis]


def _differentiate(
    compute: Callable[..., list[Tensor]],
    samples: list[Tensor],
    taps: Tensor,
    lengths: Tensor,
    *args: Any,
) -> list[Tensor]:
    settings = SchemaArguments(*args)
    if not settings.dtype.is_floating_point:
        return compute()
    terms, options = Terms(taps, lengths, tuple(settings.longest)), settings.resolved_options()
    return list(_Filter.apply(settings.task(), terms, options, compute, taps, *samples))


class _Filter(library.Derivatives):
    """The result is linear in the samples, and in the taps of each axis."""

    apply: Callable[..., Any]

    @staticmethod
    def forward(
        ctx: Any,
        task: FilterTask,
        terms: Terms,
        options: str,
        compute: Callable[..., Tensors],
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
    task: FilterTask, terms: Terms, options: str, samples: Tensors, grads: Tensors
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
        growth = tuple([pixels + reach * (a == axis) for a, pixels in enumerate(task.growth)])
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


library.register(OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap)
