"""Separable filters: any windows, a Gaussian blur, and a Laplacian."""

# The kind of array that comes back is known only at run time.
# mypy: warn-return-any=False

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import DTypeLike

from convolt.core.arguments import Array, PaddingMode
from convolt.filters.call import FilterCall, call_filter

# One array, or a list of samples of different sizes.
Samples = TypeVar("Samples", bound=Array | Sequence[Array])
# One value, one per axis, or shape (samples, 1) or (samples, axes).
Values = float | Array | Sequence[Any]


def separable_filter(
    input: Samples,
    windows: Array | Sequence[Any],
    *,
    layout: str | None = None,
    padding_mode: PaddingMode = "reflect",
    scale: Values = 1.0,
    out_dtype: torch.dtype | DTypeLike | None = None,
    out: Samples | None = None,
) -> Samples:
    """Correlate each of 1 to 3 axes with a window of its own. The result has the input's shape.

    It accumulates in float32 or wider and rounds once; integers round to nearest and saturate.

    Args:
        input: An array with any strides, or a list of samples of different sizes.
        windows: One 1-D window per filtered axis, outermost first, or one such sequence per
            sample. Tap `len(window) // 2` lies on the pixel that is computed.
        layout: Names the axes of the input, or of one sample of a list. D, H and W are filtered;
            N (samples), F (frames) and C are not. It defaults to `"W"` or `"HW"`.
        padding_mode: `"zeros"`, `"reflect"`, `"symmetric"`, `"replicate"` or `"circular"`, or one
            of them per axis.
        scale: Multiplies the result before it is rounded. A number, or shape `(samples, 1)`.
        out_dtype: The result's dtype; the input's by default. Values are not rescaled.
        out: Where to write the result. It may have any strides, and may overlap the input.
    """
    call = FilterCall("separable_filter", (windows, scale), layout, padding_mode, out_dtype)
    return call_filter(input, out, call)


def gaussian_blur(
    input: Samples,
    kernel_size: Values | None = None,
    sigma: Values | None = None,
    *,
    layout: str | None = None,
    padding_mode: PaddingMode = "reflect",
    out_dtype: torch.dtype | DTypeLike | None = None,
    out: Samples | None = None,
) -> Samples:
    """Blur with a Gaussian window that sums to 1. The keywords are those of `separable_filter`.

    Both parameters are one value, one per axis (outermost first), or of shape `(samples, 1)` or
    `(samples, axes)`. At least one must be given.

    Args:
        kernel_size: The odd number of taps; by default `2 * ceil(3 * sigma) + 1`.
        sigma: In pixels; by default `0.3 * (kernel_size // 2 - 1) + 0.8`. Zero leaves an axis as it
            is. A tensor may require gradients; one on a GPU needs `kernel_size`.
    """
    call = FilterCall("gaussian_blur", (kernel_size, sigma), layout, padding_mode, out_dtype)
    return call_filter(input, out, call)


def laplacian(
    input: Samples,
    window_size: Values = 3,
    smoothing_size: Values | None = None,
    *,
    normalized: bool = False,
    scale: Values | None = None,
    layout: str | None = None,
    padding_mode: PaddingMode = "reflect",
    out_dtype: torch.dtype | DTypeLike | None = None,
    out: Samples | None = None,
) -> Samples:
    """The sum over the axes of the second derivative along one, smoothed along the others.

    Parameters may differ by axis and sample as in `gaussian_blur`; the last four keywords are
    those of `separable_filter`. An unsigned result loses the negative values, so pass `out_dtype`.

    Args:
        window_size: The taps of each axis's derivative: odd, from 3 to 23.
        smoothing_size: The taps that smooth each axis in the other axes' terms: odd, from 1 to 23.
            By default a term smooths with the size of its derivative.
        normalized: Scale each term to be a true second derivative, with pixels one unit apart.
        scale: Otherwise, a factor for each axis's term.
    """
    parameters = (window_size, smoothing_size, normalized, scale)
    call = FilterCall("laplacian", parameters, layout, padding_mode, out_dtype)
    return call_filter(input, out, call)
