"""The separable filters that add up to a sum of terms, or to its adjoint."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from convolt.algorithms.filters.base import Filtering, Route, Windows, sum_dtype
from convolt.algorithms.filters.batches import AXES, Batch, Table
from convolt.algorithms.filters.terms import Terms, identity
from convolt.algorithms.vendor_padding import border_runs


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


def forward(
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


def adjoint(
    sources: Batch, targets: Batch, terms: Terms, modes: tuple[str, ...], growth: tuple[int, ...]
) -> Passes:
    """The adjoint of a filter whose results have `growth` more cells on each side.

    It computes the gradient of the padded samples, and folds their borders.
    """
    reach = _reach(terms, modes)
    windows, zeros = terms.flipped(tuple(reach)), ("zeros",) * len(modes)
    if not any(reach) and not any(growth):
        return forward(sources, targets, windows, zeros)
    dtype = sum_dtype(sources.dtype, targets.dtype)
    padded = targets.empty_like(dtype, shapes=_grown(sources.shapes, reach))
    passes = forward(sources, padded, windows, zeros)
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
