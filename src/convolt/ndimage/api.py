"""The public functions. Each hands its own arguments to its reader."""

from collections.abc import Sequence
from typing import Any

from convolt.ndimage import readers
from convolt.ndimage.arguments import as_weights
from convolt.ndimage.call import apply

Modes = str | Sequence[str]
Numbers = float | Sequence[float]
Ints = int | Sequence[int]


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
    return apply(
        readers.weighted1d, (axis, mode, origin, False), input, output, cval, as_weights(weights)
    )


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
    return apply(
        readers.weighted1d, (axis, mode, origin, True), input, output, cval, as_weights(weights)
    )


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
    return apply(
        readers.weighted, (axes, mode, origin, False), input, output, cval, as_weights(weights)
    )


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
    return apply(
        readers.weighted, (axes, mode, origin, True), input, output, cval, as_weights(weights)
    )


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
    return apply(
        readers.gaussian1d, (axis, mode, sigma, order, truncate, radius), input, output, cval
    )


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
    return apply(
        readers.gaussian, (axes, sigma, order, mode, truncate, radius), input, output, cval
    )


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
    return apply(
        readers.gaussian_laplace, (axes, sigma, mode, (*kwargs.items(),)), input, output, cval
    )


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
    return apply(
        readers.gradient_magnitude, (axes, sigma, mode, (*kwargs.items(),)), input, output, cval
    )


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
    return apply(readers.uniform1d, (axis, size, mode, origin), input, output, cval)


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
    return apply(readers.uniform, (axes, size, mode, origin), input, output, cval)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Any:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 2, 1] along all the others."""
    return apply(readers.edges, (axis, mode, (1, 2, 1)), input, output, cval)


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Any:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 1, 1] along all the others."""
    return apply(readers.edges, (axis, mode, (1, 1, 1)), input, output, cval)


def laplace(
    input: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The sum of the second differences [1, -2, 1] along `axes`."""
    return apply(readers.laplace, (axes, mode), input, output, cval)
