"""From a filter and its samples to the route that runs it."""

import functools
from typing import NamedTuple

import torch

from convolt.algorithms.filters import passes
from convolt.algorithms.filters.base import CONVERTED_DTYPES, Route, sum_dtype
from convolt.algorithms.filters.batches import CHANNEL, Batch
from convolt.algorithms.filters.terms import Terms
from convolt.compat.private import profiled
from convolt.planning.fallback import Fallback
from convolt.planning.options import Options
from convolt.runtime.devices import describe


class FilterTask(NamedTuple):
    """What a filter does to its samples, apart from its taps."""

    places: tuple[int, ...]  # of each axis of the samples
    modes: tuple[str, ...]
    dtype: torch.dtype  # of the results
    channels_last: bool  # whether their channels lie innermost in memory, wherever they are named
    # Derivatives alone use the rest.
    growth: tuple[int, ...]  # results have this many more cells on each side of a filtered axis
    adjoint: bool = False

    @property
    def order(self) -> tuple[int, ...]:
        """The places as they lie in a result's memory, outermost first."""
        if not self.channels_last:
            return self.places
        return (*[place for place in self.places if place != CHANNEL], CHANNEL)


def choose_route(device: torch.device) -> Route:
    from convolt.algorithms.filters.registry import ROUTES

    facts = describe(device)
    return next(route for route in ROUTES if route.why_not(facts) is None)


def execute(
    task: FilterTask,
    terms: Terms,
    options: str,
    sources: Batch,
    targets: Batch,
    overlapping: bool = False,
) -> None:
    """Fill the targets; `overlapping` says that they may overlap the sources, or each other."""
    is_plain_adjoint = task.adjoint and len(terms.taps) == 1 and not any(task.growth)
    if is_plain_adjoint and passes.borders_dwarf(sources, terms, task.modes):
        *earlier, last = map(terms.along, range(len(task.modes)))
        dtype = sum_dtype(sources.dtype, targets.dtype)
        for one_axis in earlier:
            between = targets.empty_like(dtype)
            execute(task, one_axis, options, sources, between)
            sources = between
        terms = last
    chosen = choose(task, terms, options, sources, targets, overlapping)
    if chosen is not None:
        route, work = chosen
        with profiled("convolt.separable_filter", sources.tensors[:1]):
            with Fallback(options):
                return work.run(route)
            from convolt.algorithms.filters.torch_route import TorchRoute

            work.run(_for_dtypes(TorchRoute(), sources, targets))


def choose(
    task: FilterTask, terms: Terms, options: str, sources: Batch, targets: Batch, overlapping: bool
) -> tuple[Route, passes.Passes] | None:
    """None if there is nothing to compute."""
    first = targets.tensors[0]
    if first.is_meta or not (first.numel() or targets.shapes.all(1).any()):
        return None
    if task.adjoint:
        work = passes.adjoint(sources, targets, terms, task.modes, task.growth)
    else:
        windows = terms.shifted(task.growth) if any(task.growth) else terms.windows
        work = passes.forward(sources, targets, windows, task.modes, overlapping)
    route = _for_dtypes(choose_route(first.device), sources, targets)
    limit = _workspace_limit(options)
    if limit is not None and (needed := work.workspace_bytes(route)) > limit:
        raise ValueError(
            f"workspace_limit={limit} is too small for this filter; it needs {needed} bytes. "
            "Raise the limit, or filter fewer samples at a time."
        )
    return route, work


def _for_dtypes(route: Route, sources: Batch, targets: Batch) -> Route:
    if sources.dtype in CONVERTED_DTYPES or targets.dtype in CONVERTED_DTYPES:
        from convolt.algorithms.filters.conversions import Converting

        return Converting(route)
    return route


@functools.lru_cache(maxsize=256)
def _workspace_limit(options: str) -> int | None:
    return Options.parse(options).workspace_limit
