"""From checked samples and taps to a plan, and to their results.

A single tensor's plan comes from the cache. A list's is made for each call: its problem includes
where each sample lies, which seldom repeats.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.core import plans
from convolt.core.algorithm import Program
from convolt.core.arguments import may_overlap
from convolt.core.devices import Device, describe
from convolt.core.options import Options
from convolt.core.views import Operand
from convolt.filters.algorithms import Numba, Torch, Triton, with_results
from convolt.filters.problem import (
    CHANNEL,
    Batch,
    FilterProblem,
    Shortcut,
    Table,
    Tensors,
    Terms,
    acc_dtype,
    grown,
    table_of,
)

ALGORITHMS = (Triton(), Numba(), Torch())  # the first that applies runs


class FilterTask(NamedTuple):
    """What a filter does to its samples, apart from its taps."""

    places: tuple[int, ...]  # of each axis of the samples
    modes: tuple[str, ...]
    dtype: torch.dtype  # of the results
    channels_last: bool  # whether their channels lie innermost in memory, wherever they are named
    # Derivatives alone use the rest.
    growth: tuple[int, ...]  # results have this many more pixels on each side of a filtered axis
    adjoint: bool = False
    is_magnitude: bool = False  # as in `FilterProblem`; no derivative knows of it

    @property
    def order(self) -> tuple[int, ...]:
        """The places as they lie in a result's memory, outermost first."""
        if not self.channels_last:
            return self.places
        return (*[place for place in self.places if place != CHANNEL], CHANNEL)


class _Key(NamedTuple):
    """What a plan depends on, besides its tensors and the options."""

    task: FilterTask
    longest: tuple[int, ...]
    shortcut: Shortcut
    threads: int
    overlapping: bool


def execute(
    task: FilterTask,
    terms: Terms,
    options: str,
    samples: Tensors,
    outs: Tensors | None = None,
    *,
    fresh: bool = False,
) -> Tensors:
    """Filter plain tensors. Without `outs`, the results for a list share one allocation.

    `outs` may overlap the samples, or each other, unless they are known to be `fresh`.
    """
    if task.adjoint and _margins_dwarf(task, terms, samples):
        *earlier, terms = map(terms.along, range(len(task.modes)))
        between = task._replace(dtype=acc_dtype(samples[0].dtype, task.dtype))
        for one_axis in earlier:
            samples = execute(between, one_axis, options, samples)
    results: Tensors = plans.run(*bind(task, terms, options, samples, outs, fresh))
    return results


def bind(
    task: FilterTask,
    terms: Terms,
    options: str,
    samples: Tensors,
    outs: Tensors | None,
    fresh: bool,
) -> tuple[plans.Plan[FilterProblem], tuple[Any, ...]]:
    """The plan that `execute` runs, and its operands."""
    if task.adjoint:
        taps, spans = terms.flipped(_margins(task.modes, terms.longest))
    else:
        taps, spans = terms.shifted(task.growth) if any(task.growth) else terms.packed
    if len(samples) == 1:
        source, target = samples[0], outs[0] if outs else None
        overlapping = target is not None and not fresh and may_overlap(target, source)
        key = _Key(task, terms.longest, terms.shortcut, torch.get_num_threads(), overlapping)
        plan = plans.find(_plan_tensor, key, options, (source, target, taps))
    else:
        sources, targets, overlapping = Batch.of(samples, task.places), None, False
        if outs:
            targets = Batch.of(outs, task.places)
            overlapping = not fresh and _any_overlap(sources, samples, targets, outs)
        key = _Key(task, terms.longest, terms.shortcut, torch.get_num_threads(), overlapping)
        device = describe(samples[0].device)
        plan = _plan(key, device, Options.parse(options), sources, targets, Operand.of(taps))
    return plan, (samples[0], samples, outs, taps, spans)


def _plan_tensor(
    key: _Key, context: plans.Context, source: Operand, target: Operand | None, taps: Operand
) -> plans.Plan[FilterProblem]:
    places = key.task.places
    sources, targets = Batch.single(source, places), target and Batch.single(target, places)
    return _plan(key, context.device, context.options, sources, targets, taps)


def _plan(
    key: _Key,
    device: Device,
    options: Options,
    sources: Batch,
    targets: Batch | None,
    taps: Operand,
) -> plans.Plan[FilterProblem]:
    task, longest, shortcut, threads, overlapping = key
    if targets is None:
        growth = [-pixels if task.adjoint else pixels for pixels in task.growth]
        shapes = grown(sources.shapes, growth) if any(growth) else None
        targets = sources.packed(task.dtype, task.order, shapes)
    modes, margins = task.modes, _margins(task.modes, longest) if task.adjoint else None
    if margins is not None and not any(margins + task.growth):  # there is nothing to fold
        modes, margins = ("zeros",) * len(modes), None
    problem = FilterProblem(
        sources,
        targets,
        taps,
        longest,
        modes,
        threads,
        overlapping,
        margins,
        shortcut,
        task.is_magnitude,
        device=device,
    )
    plan = plans.first_that_applies(problem, ALGORITHMS, options)
    if plan.algorithm == plans.NO_ALGORITHM:
        return replace(plan, program=with_results(problem, Program(lambda *_: None)))
    limit, needed = options.workspace_limit, plan.program.workspace_bytes
    if limit is not None and needed > limit:
        raise ValueError(
            f"workspace_limit={limit} is too small for this filter; it needs {needed} bytes. "
            "Raise the limit, or filter fewer samples at a time."
        )
    return plan


def _margins(modes: tuple[str, ...], longest: tuple[int, ...]) -> tuple[int, ...]:
    """The padding on each side of an axis whose gradient goes to other pixels."""
    return tuple([0 if mode == "zeros" else k // 2 for mode, k in zip(modes, longest, strict=True)])


def _margins_dwarf(task: FilterTask, terms: Terms, samples: Tensors) -> bool:
    """Whether the adjoint's padded gradient is far smaller when padded on one axis at a time."""
    margins = _margins(task.modes, terms.longest)
    if len(terms.taps) > 1 or any(task.growth) or not any(margins):
        return False
    shapes = table_of(map(Tensor.size, samples), len(samples), task.places)
    factors, sizes = 1 + 2 / np.maximum(shapes[:, -len(margins) :], 1) * margins, shapes.prod(1)
    return bool(sizes @ factors.prod(1) > 2 * sizes @ factors.sum(1))


def _any_overlap(sources: Batch, samples: Tensors, targets: Batch, outs: Tensors) -> bool:
    """In the order of their addresses, no target may start before an earlier tensor stops, nor any
    tensor before an earlier target stops."""
    starts = np.concatenate([sources.addresses(samples), targets.addresses(outs)])
    stops = starts + np.concatenate([_spanned_bytes(sources), _spanned_bytes(targets)])
    order = starts.argsort()
    order = order[(stops > starts)[order]]
    starts, stops, is_target = starts[order], stops[order], order >= len(sources.shapes)
    any_stop, target_stop = np.maximum.accumulate([stops, stops * is_target], axis=1)[:, :-1]
    return bool((starts[1:] < np.where(is_target[1:], any_stop, target_stop)).any())


def _spanned_bytes(batch: Batch) -> Table:
    elements: Table = ((batch.shapes - 1) * batch.strides).sum(1) + 1
    return np.where(batch.shapes.all(1), elements * batch.dtype.itemsize, 0)
