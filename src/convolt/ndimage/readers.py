"""From each function's own arguments, and the input's number of axes, to its `Filter`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.ndimage import arguments, dense
from convolt.ndimage.arguments import by_axis, one_axis, padding_mode, per_axis, several_axes
from convolt.ndimage.call import Filter
from convolt.ndimage.passes import Line
from convolt.ndimage.real import Separable, Together, sum_of

Values = Sequence[float] | None  # of the weights, in C order; None if each call brings a tensor

_LEAST_SIGMA = 1e-15  # of an axis that SciPy filters


def gaussian1d(rank: int, axis: Any, mode: Any, *window: Any) -> Filter:
    taps = arguments.gaussian(*window)
    return Filter([Separable([Line.centred(one_axis(axis, rank), taps, padding_mode(mode))])])


def gaussian(rank: int, axes: Any, *settings: Any) -> Filter:
    return Filter([Separable(_gaussian_lines(several_axes(axes, rank), *settings))])


def gaussian_laplace(rank: int, axes: Any, sigma: Any, mode: Any, keywords: Any) -> Filter:
    axes = several_axes(axes, rank)
    given = by_axis("sigma", sigma, axes, rank)
    sigmas = [given.get(axis, 0) for axis in range(rank)]
    return Filter([sum_of(_derivatives(rank, axes, sigmas, 2, mode, dict(keywords)))])


def gradient_magnitude(rank: int, axes: Any, sigma: Any, mode: Any, keywords: Any) -> Filter:
    products = _derivatives(rank, several_axes(axes, rank), sigma, 1, mode, dict(keywords))
    together = Together(lambda _: products, is_magnitude=True) if len(products) > 1 else None
    terms = [*map(Separable, products or [[]])]
    return Filter(terms, is_magnitude=bool(products), together=together)


def uniform1d(rank: int, axis: Any, *settings: Any) -> Filter:
    return Filter([Separable([_box_line(one_axis(axis, rank), *settings)])])


def uniform(rank: int, axes: Any, size: Any, mode: Any, origin: Any) -> Filter:
    rows = _rows(several_axes(axes, rank), size=size, mode=mode, origin=origin)
    lines = [_box_line(axis, int(size), *rest) for axis, size, *rest in rows if size > 1]
    return Filter([Separable(lines)])


def edges(rank: int, axis: Any, mode: Any, smoothing: tuple[int, ...]) -> Filter:
    axis, rows = one_axis(axis, rank), _rows(range(rank), mode=mode)
    lines = [Line.centred(each, smoothing, padding_mode(own)) for each, own in rows]
    difference = lines.pop(axis)._replace(window=(-1, 0, 1))
    return Filter([Separable([difference, *lines])])


def laplace(rank: int, axes: Any, mode: Any) -> Filter:
    rows = _rows(several_axes(axes, rank), mode=mode)
    products = [[Line.centred(axis, (1, -2, 1), padding_mode(own))] for axis, own in rows]
    return Filter([sum_of(products, is_stencil=True)])


def weighted1d(
    rank: int, shape: Sequence[int], values: Values, axis: Any, mode: Any, origin: Any, flips: bool
) -> Filter:
    if len(shape) != 1 or not shape[0]:
        raise RuntimeError(f"weights has shape {shape}; pass a row of taps.")
    axis, centre = one_axis(axis, rank), arguments.centre_of(shape[0], origin)
    line = Line(axis, None, padding_mode(mode), shape[0] - 1 - centre if flips else centre)
    if values is not None:
        return Filter(
            [Separable([line._replace(window=tuple(map(float, values[:: -1 if flips else 1])))])]
        )

    def term(x: Tensor, window: Tensor, cval: float, dtype: torch.dtype) -> Tensor:
        window = (window.flip(0) if flips else window).double()
        return Separable([line._replace(window=window)])(x, None, cval, dtype)

    return Filter([term], conjugates=not flips)


def weighted(
    rank: int, given: Sequence[int], values: Values, axes: Any, mode: Any, origin: Any, flips: bool
) -> Filter:
    axes, mode = several_axes(axes, rank), padding_mode(mode)
    if len(given) != len(axes) or 0 in given:
        raise RuntimeError(
            f"weights has shape {given}; pass taps on {len(axes)} axes, one for each filtered axis."
        )
    lengths = dict(zip(sorted(axes), given, strict=True))  # as SciPy orders them
    origins = by_axis("origin", origin, axes, rank)
    shape = [lengths.get(axis, 1) for axis in range(rank)]
    centres = [arguments.centre_of(taps, origins.get(axis, 0)) for axis, taps in enumerate(shape)]
    if flips:
        centres = [taps - 1 - centre for taps, centre in zip(shape, centres, strict=True)]

    def term(x: Tensor, weights: Tensor, cval: float, dtype: torch.dtype) -> Tensor:
        taps = weights.double().flatten()
        taps = taps.flip(0) if flips else taps
        return dense.correlated(x, taps.reshape(shape), centres, mode, cval, dtype)

    if values is None:
        return Filter([term], conjugates=not flips)
    known = np.array(values[:: -1 if flips else 1], np.float64).reshape(shape)

    def known_term(x: Tensor, _: None, cval: float, dtype: torch.dtype) -> Tensor:
        return dense.correlated(x, torch.from_numpy(known), centres, mode, cval, dtype)

    runs = functools.partial(dense.runs_of, known, centres, mode)
    return Filter([Together(runs, is_stencil=True).or_else(known_term)])


def _rows(axes: Sequence[int], **values: Any) -> list[tuple[Any, ...]]:
    """Each axis with its own entry of each value."""
    return [*zip(axes, *[per_axis(*each, len(axes)) for each in values.items()], strict=True)]


def _box_line(axis: int, size: int, mode: str, origin: int) -> Line:
    return Line(axis, arguments.box(size), padding_mode(mode), arguments.centre_of(size, origin))


def _gaussian_lines(
    axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: Any = 4.0, radius: Any = None
) -> list[Line]:
    rows = _rows(axes, sigma=sigma, order=order, mode=mode, radius=radius)
    return [
        Line.centred(axis, arguments.gaussian(sigma, order, truncate, radius), padding_mode(mode))
        for axis, sigma, order, mode, radius in rows
        if sigma > _LEAST_SIGMA
    ]


def _derivatives(
    rank: int, axes: list[int], sigma: Any, order: int, mode: Any, settings: dict[str, Any]
) -> list[list[Line]]:
    """A term for each axis, whose mode holds on all of that term's axes."""
    if unknown := settings.keys() - {"truncate", "radius"}:
        raise TypeError(f"{min(unknown)} is not an argument; the others are truncate and radius.")
    every = range(rank)
    return [
        _gaussian_lines(every, sigma, [order * (a == axis) for a in every], own, **settings)
        for axis, own in _rows(axes, mode=mode)
    ]
