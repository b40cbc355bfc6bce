"""The public functions. Each reads its arguments into a `Filter`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.ndimage import arguments, real
from convolt.ndimage.arguments import as_array, by_axis, one_axis, padding_mode, per_axis
from convolt.ndimage.call import Filter, along, apply
from convolt.ndimage.real import Line

Modes = str | Sequence[str]
Numbers = float | Sequence[float]
Ints = int | Sequence[int]

_LEAST_SIGMA = 1e-15  # of an axis that SciPy filters


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Correlate one axis with `weights`, whose tap `len(weights) // 2 + origin` is the centre.

    Args:
        input: A tensor, or a NumPy, CuPy or JAX array, with any number of axes. The result is of
            the same kind.
        weights: The taps. Complex ones are conjugated.
        axis: The one to filter.
        output: The result's dtype, or an array to write it to. By default the input's dtype.
        mode: What lies outside: `"reflect"` (c b a | a b c), `"mirror"` (c b | a b c),
            `"nearest"`, `"wrap"` or `"constant"`.
        cval: That constant.
        origin: A positive one shifts the window towards the start.
    """
    return _weighted_line(input, weights, axis, output, mode, cval, origin, flips=False)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """`correlate1d` with the window reversed about its centre, and not conjugated."""
    return _weighted_line(input, weights, axis, output, mode, cval, origin, flips=True)


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """`correlate1d` for weights with an axis for each of `axes`, which by default are all."""
    return _weighted(input, weights, output, mode, cval, origin, axes, flips=False)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """`correlate` with the weights reversed about their centre, and not conjugated."""
    return _weighted(input, weights, output, mode, cval, origin, axes, flips=True)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """Convolve one axis with a Gaussian, or with its derivative of this `order`.

    The window reaches `radius` pixels each way, or by default `truncate` times `sigma`.
    """
    input, window = as_array(input), arguments.gaussian(sigma, order, truncate, radius)
    line = Line.centred(one_axis(axis, input.ndim), window, padding_mode(mode))
    return apply(Filter([along([line])]), input, output, cval)


def gaussian_filter(
    input: Any,
    sigma: Numbers,
    order: Ints = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Ints | None = None,
) -> Any:
    """`gaussian_filter1d` along each of `axes`. A sigma of 0 leaves its axis as it is."""
    input = as_array(input)
    axes = arguments.several_axes(axes, input.ndim)
    lines = _gaussian_lines(axes, sigma, order, mode, truncate=truncate, radius=radius)
    return apply(Filter([along(lines)]), input, output, cval)


def gaussian_laplace(
    input: Any,
    sigma: Numbers,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Any:
    """The sum of the Gaussian second derivatives along `axes`. Takes `truncate` and `radius`."""
    input = as_array(input)
    axes = arguments.several_axes(axes, input.ndim)
    given = by_axis("sigma", sigma, axes, input.ndim)
    sigmas = [given.get(axis, 0) for axis in range(input.ndim)]
    terms = _derivatives(input.ndim, axes, sigmas, 2, mode, kwargs)
    return apply(Filter(terms or [along([])]), input, output, cval)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Numbers,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Any:
    """The length of the Gaussian gradient along `axes`. Takes `truncate` and `radius`.

    As in SciPy, `sigma` blurs the other axes too.
    """
    input = as_array(input)
    axes = arguments.several_axes(axes, input.ndim)
    terms = _derivatives(input.ndim, axes, sigma, 1, mode, kwargs)
    return apply(Filter(terms or [along([])], is_magnitude=bool(terms)), input, output, cval)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of `size` pixels along one axis."""
    input = as_array(input)
    line = _box_line(one_axis(axis, input.ndim), size, mode, origin)
    return apply(Filter([along([line])]), input, output, cval)


def uniform_filter(
    input: Any,
    size: Ints = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """`uniform_filter1d` along each of `axes`."""
    input = as_array(input)
    axes = arguments.several_axes(axes, input.ndim)
    rows = _rows(axes, size=size, mode=mode, origin=origin)
    lines = [_box_line(axis, int(size), *rest) for axis, size, *rest in rows if size > 1]
    return apply(Filter([along(lines)]), input, output, cval)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Any:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 2, 1] along all the others."""
    return _edges(input, axis, output, mode, cval, (1, 2, 1))


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Any:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 1, 1] along all the others."""
    return _edges(input, axis, output, mode, cval, (1, 1, 1))


def laplace(
    input: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The sum of the second differences [1, -2, 1] along `axes`."""
    input = as_array(input)
    rows = _rows(arguments.several_axes(axes, input.ndim), mode=mode)
    terms = [along([Line.centred(axis, (1, -2, 1), padding_mode(mode))]) for axis, mode in rows]
    return apply(Filter(terms or [along([])]), input, output, cval)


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
    rank: int, axes: list[int], sigma: Any, order: int, mode: Modes, settings: dict[str, Any]
) -> list[Any]:
    """A term for each axis, whose mode holds on all of that term's axes."""
    if unknown := settings.keys() - {"truncate", "radius"}:
        raise TypeError(f"{min(unknown)} is not an argument; the others are truncate and radius.")
    every = range(rank)
    return [
        along(_gaussian_lines(every, sigma, [order * (a == axis) for a in every], own, **settings))
        for axis, own in _rows(axes, mode=mode)
    ]


def _edges(input: Any, axis: int, output: Any, mode: Modes, cval: complex, smoothing: Any) -> Any:
    input = as_array(input)
    axis, rows = one_axis(axis, input.ndim), _rows(range(input.ndim), mode=mode)
    lines = [Line.centred(each, smoothing, padding_mode(own)) for each, own in rows]
    difference = lines.pop(axis)._replace(window=(-1, 0, 1))
    return apply(Filter([along([difference, *lines])]), input, output, cval)


def _weighted_line(
    input: Any, weights: Any, axis: int, output: Any, mode: str, cval: Any, origin: int, flips: bool
) -> Any:
    input, weights = as_array(input), as_array(weights)
    if weights.ndim != 1 or not len(weights):
        raise RuntimeError(f"weights has shape {tuple(weights.shape)}; pass a row of taps.")
    axis, centre = one_axis(axis, input.ndim), arguments.centre_of(len(weights), origin)
    line = Line(axis, None, padding_mode(mode), len(weights) - 1 - centre if flips else centre)

    def term(x: Tensor, window: Tensor, cval: float, dtype: torch.dtype) -> Tensor:
        window = (window.flip(0) if flips else window).double()
        return real.separable(x, [line._replace(window=window)], cval, dtype)

    return apply(Filter([term], conjugates=not flips), input, output, cval, weights)


def _weighted(
    input: Any, weights: Any, output: Any, mode: str, cval: Any, origin: Any, axes: Any, flips: bool
) -> Any:
    input, weights = as_array(input), as_array(weights)
    axes, mode = arguments.several_axes(axes, input.ndim), padding_mode(mode)
    if weights.ndim != len(axes) or 0 in weights.shape:
        raise RuntimeError(
            f"weights has shape {tuple(weights.shape)}; pass taps on {len(axes)} axes, "
            "one for each filtered axis."
        )
    lengths = dict(zip(sorted(axes), weights.shape, strict=True))  # as SciPy orders them
    origins = by_axis("origin", origin, axes, input.ndim)
    shape = [lengths.get(axis, 1) for axis in range(input.ndim)]
    centres = [arguments.centre_of(taps, origins.get(axis, 0)) for axis, taps in enumerate(shape)]
    if flips:
        centres = [taps - 1 - centre for taps, centre in zip(shape, centres, strict=True)]

    def term(x: Tensor, weights: Tensor, cval: float, dtype: torch.dtype) -> Tensor:
        taps = weights.double().flatten()
        taps = taps.flip(0) if flips else taps
        return real.dense(x, taps.reshape(shape), centres, mode, cval, dtype)

    return apply(Filter([term], conjugates=not flips), input, output, cval, weights)
