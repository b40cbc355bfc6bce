"""From a filter and its samples to the algorithm that runs it."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.compat.private import profiled
from convolt.core.devices import describe
from convolt.core.options import Options
from convolt.core.plans import Fallback
from convolt.core.torch_ops import border_runs
from convolt.core.views import Operand
from convolt.filters.cpu import NumbaRoute
from convolt.filters.problem import (
    AXES,
    CHANNEL,
    CONVERTED_DTYPES,
    Batch,
    Filtering,
    FilterProblem,
    Route,
    Table,
    Terms,
    Windows,
    identity,
    sum_dtype,
)
from convolt.filters.reference import rounded
from convolt.filters.torch_ops import TorchRoute

_ROUNDING_COPIES = 3  # of a target's sums, which `rounded` holds at once


class TritonRoute:
    name = "triton"

    def why_not(self, problem: FilterProblem) -> str | None:
        if not problem.device.capability:
            return f"needs Triton and an NVIDIA GPU from Ampere on, got {problem.device.name}"
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        from convolt.filters.gpu import launches

        return launches.workspace_bytes(filtering)

    def builds(self, filtering: Filtering) -> tuple[Any, ...]:
        from convolt.filters.gpu import launches

        return launches.builds(filtering)

    def run(self, filtering: Filtering) -> None:
        from convolt.filters.gpu import launches

        launches.run(filtering)


ROUTES: tuple[Route, ...] = (TritonRoute(), NumbaRoute(), TorchRoute())


class Converting:
    """Another route, with a copy before or after it."""

    def __init__(self, route: Route) -> None:
        self._route, self.name = route, route.name

    def why_not(self, problem: FilterProblem) -> str | None:
        return self._route.why_not(problem)

    def workspace_bytes(self, filtering: Filtering) -> int:
        inner, elements = _in_sum_dtype(filtering), 0
        if inner.sources is not filtering.sources:
            elements += inner.sources.packing()[2]
        if inner.targets is not filtering.targets:
            largest = int(inner.targets.shapes.prod(1).max())
            elements += inner.targets.packing()[2] + _ROUNDING_COPIES * largest
        return elements * filtering.sum_dtype.itemsize + self._route.workspace_bytes(inner)

    def builds(self, filtering: Filtering) -> tuple[Any, ...]:
        return self._route.builds(_in_sum_dtype(filtering))

    def run(self, filtering: Filtering) -> None:
        sources, targets, *_ = filtering
        inner = _in_sum_dtype(filtering)
        if inner.sources is not sources:
            for copy, source in zip(inner.sources.tensors, sources.tensors, strict=True):
                copy.copy_(source)
        self._route.run(inner)
        if inner.targets is not targets:
            for target, sums in zip(targets.tensors, inner.targets.tensors, strict=True):
                target.copy_(rounded(sums, target.dtype))


def _in_sum_dtype(filtering: Filtering) -> Filtering:
    """With empty stand-ins for the batches that need them."""

    def stand_in(batch: Batch) -> Batch:
        return batch.empty_like(filtering.sum_dtype) if batch.dtype in CONVERTED_DTYPES else batch

    sources, targets, *_ = filtering
    return filtering._replace(sources=stand_in(sources), targets=stand_in(targets))


class Passes(NamedTuple):
    """The first term fills a total. Each later one fills a second buffer, which is then added."""

    terms: list[Filtering]
    cast: Filtering | None  # from the total to the targets, unless those hold it themselves
    scratch: list[Batch]
    finish: Callable[[], None] | None = None

    @property
    def filterings(self) -> list[Filtering]:
        return self.terms if self.cast is None else [*self.terms, self.cast]

    def workspace_bytes(self, route: Route) -> int:
        held = sum([batch.tensors[0].untyped_storage().nbytes() for batch in self.scratch])
        return held + max(map(route.workspace_bytes, self.filterings))

    def run(self, route: Route) -> None:
        route.run(self.terms[0])
        for term in self.terms[1:]:
            route.run(term)
            _whole(self.terms[0].targets).add_(_whole(term.targets))
        if self.cast is not None:
            route.run(self.cast)
        if self.finish is not None:
            self.finish()


def forward_passes(
    sources: Batch,
    targets: Batch,
    terms: tuple[Windows, ...],
    modes: tuple[str, ...],
    overlapping: bool = False,
) -> Passes:
    """`overlapping` says that the targets may overlap the sources, or each other."""
    if len(terms) == 1 and not overlapping:
        return Passes([Filtering(sources, targets, terms[0], modes)], None, [])
    dtype = targets.dtype if len(terms) == 1 else sum_dtype(sources.dtype, targets.dtype)
    total, cast, scratch = targets, None, []
    if overlapping or dtype != targets.dtype or len(targets.tensors) > 1:
        total = targets.empty_like(dtype)
        cast, scratch = Filtering(total, targets, identity(len(modes)), modes), [total]
    if len(terms) > 1:
        scratch.append(targets.empty_like(dtype))
    filterings = [Filtering(sources, total, terms[0], modes)]
    filterings += [Filtering(sources, scratch[-1], windows, modes) for windows in terms[1:]]
    return Passes(filterings, cast, scratch)


def adjoint_passes(
    sources: Batch, targets: Batch, terms: Terms, modes: tuple[str, ...], growth: tuple[int, ...]
) -> Passes:
    """The adjoint of a filter whose results have `growth` more cells on each side.

    It computes the gradient of the padded samples, and folds their borders.
    """
    reach = _reach(terms, modes)
    windows, zeros = terms.flipped(tuple(reach)), ("zeros",) * len(modes)
    if not any(reach) and not any(growth):
        return forward_passes(sources, targets, windows, zeros)
    dtype = sum_dtype(sources.dtype, targets.dtype)
    padded = targets.empty_like(dtype, shapes=_grown(sources.shapes, reach))
    passes = forward_passes(sources, padded, windows, zeros)
    finish = partial(_fold, padded, targets, modes)
    return passes._replace(scratch=[*passes.scratch, padded], finish=finish)


def borders_dwarf(samples: Batch, terms: Terms, modes: tuple[str, ...]) -> bool:
    """Whether the adjoint's padded gradient is far smaller when padded on one axis at a time."""
    factors = 1 + 2 / np.maximum(samples.shapes[:, -len(modes) :], 1) * _reach(terms, modes)
    cells = samples.shapes.prod(1)
    return bool(cells @ factors.prod(1) > 2 * cells @ factors.sum(1))


def _reach(terms: Terms, modes: tuple[str, ...]) -> list[int]:
    """The cells on each side of an axis whose gradient goes to other cells."""
    return [0 if mode == "zeros" else k // 2 for mode, k in zip(modes, terms.longest, strict=True)]


def _fold(padded: Batch, targets: Batch, modes: tuple[str, ...]) -> None:
    """Add each border cell to the cell that it stands for. Overwrites `padded`."""
    for index in range(len(targets.tensors)):
        cells, target = padded.view(index), targets.view(index)
        if not target.numel():
            continue
        for axis, mode in enumerate(modes, AXES - len(modes)):
            size = target.shape[axis]
            margin = (cells.shape[axis] - size) // 2
            for border in () if mode == "zeros" else ((-margin, 0), (size, size + margin)):
                for run in border_runs(axis, mode, size, margin, *border):
                    run.add_to_sources(cells)
            cells = cells.narrow(axis, margin, size)
        target.copy_(cells)


def _grown(shapes: Table, margins: list[int]) -> Table:
    cells = [0] * (AXES - len(margins)) + margins
    return shapes + 2 * (shapes > 0) * cells


def _whole(batch: Batch) -> Tensor:
    """One tensor with all the cells of a batch that is a single tensor, or scratch."""
    first = batch.tensors[0]
    if len(batch.tensors) == 1:
        return first
    return first.as_strided((first.untyped_storage().nbytes() // first.itemsize,), (1,), 0)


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

    facts = FilterProblem(Operand((), (), torch.float32), device=describe(device))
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
    if is_plain_adjoint and borders_dwarf(sources, terms, task.modes):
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
            from convolt.filters.torch_ops import TorchRoute

            work.run(_for_dtypes(TorchRoute(), sources, targets))


def choose(
    task: FilterTask, terms: Terms, options: str, sources: Batch, targets: Batch, overlapping: bool
) -> tuple[Route, Passes] | None:
    """None if there is nothing to compute."""
    first = targets.tensors[0]
    if first.is_meta or not (first.numel() or targets.shapes.all(1).any()):
        return None
    if task.adjoint:
        work = adjoint_passes(sources, targets, terms, task.modes, task.growth)
    else:
        windows = terms.shifted(task.growth) if any(task.growth) else terms.windows
        work = forward_passes(sources, targets, windows, task.modes, overlapping)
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
        return Converting(route)
    return route


@functools.lru_cache(maxsize=256)
def _workspace_limit(options: str) -> int | None:
    return Options.parse(options).workspace_limit
