"""Weights with several axes, on real tensors: as calls of `conv`, or as a sum of runs of taps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.convolution.api import conv
from convolt.core.devices import describe
from convolt.core.options import options
from convolt.filters.problem import acc_dtype
from convolt.ndimage.passes import MOST_AXES, Form, Line, Product
from convolt.ndimage.real import extended, rounded

# A GPU's depthwise kernels never round to TF32. They unroll their taps, and index with 32 bits.
_MOST_UNROLLED_TAPS, _LONGEST_ROW, _MOST_ELEMENTS = 343, 15, 2**29
_LONGEST_RUN = 64  # since every run gets room for the longest


def runs_of(
    weights: NDArray[np.float64], centres: Sequence[int], mode: str, form: Form
) -> list[Product]:
    """A product for each run of taps. Those of zero are left out, and so pass no NaN on.

    A CPU slides a run along a row, and a GPU down a column.
    """
    axes = [axis for axis, taps in enumerate(weights.shape) if taps > 1]
    if not axes:
        return []
    inner = axes[-1 if form.is_cpu or len(axes) == 1 else -2]
    outer, rows = (
        [axis for axis in axes if axis != inner],
        np.moveaxis(weights, inner, -1).squeeze(),
    )
    products: list[Product] = []
    for place in np.ndindex(*[weights.shape[axis] for axis in outer]):
        shifts = [
            Line(a, (1,), mode, centres[a] - tap) for a, tap in zip(outer, place, strict=True)
        ]
        row, centre = rows[place].tolist(), centres[inner]
        for is_read, run in itertools.groupby(row, bool):
            while window := tuple(itertools.islice(run, _LONGEST_RUN)):
                if is_read:
                    products.append([*shifts, Line(inner, window, mode, centre)])
                centre -= len(window)
    return products


def correlated(
    x: Tensor, weights: Tensor, centres: Sequence[int], mode: str, cval: float, dtype: torch.dtype
) -> Tensor:
    """Correlate with weights that have as many axes as `x`."""
    wide = acc_dtype(x.dtype, dtype)
    if x.is_cuda and not _suits_depthwise(x, weights):  # torch's switch may allow TF32
        wide = torch.float64
    x, weights = x.to(wide), weights.to(wide)
    axes = [axis for axis, taps in enumerate(weights.shape) if taps > 1]
    # SciPy's taps of zero read nothing, and so pass no NaN on.
    has_zeros = not (x.is_meta or weights.all())
    has_holes = has_zeros and not (math.isfinite(cval) and x.isfinite().all())
    weights_here = weights.to(x.device, non_blocking=x.is_cuda)
    if 0 < len(axes) <= MOST_AXES and not has_holes and (mode != "zeros" or cval == 0):
        padding = [(centres[axis], weights.shape[axis] - 1 - centres[axis]) for axis in axes]
        return rounded(_convolved(x, weights_here, axes, padding, mode), dtype)

    total, inner = torch.zeros_like(x), [] if has_holes else axes[-MOST_AXES:]
    for axis in axes:
        x = extended(x, axis, weights.shape[axis], centres[axis], mode, cval)
    outer = [axis for axis in axes if axis not in inner]
    for taps in itertools.product(*[range(weights.shape[axis]) for axis in outer]):
        pixels, factor = x, weights_here
        for axis, tap in zip(outer, taps, strict=True):
            pixels, factor = (
                pixels.narrow(axis, tap, total.shape[axis]),
                factor.narrow(axis, tap, 1),
            )
        if inner:
            total = total + _convolved(pixels, factor, inner, 0, "zeros")
        elif factor or not has_holes:
            total = total + factor * pixels
    return rounded(total, dtype)


def _suits_depthwise(x: Tensor, weights: Tensor) -> bool:
    is_short = (
        weights.numel() <= _MOST_UNROLLED_TAPS and max(weights.shape, default=1) <= _LONGEST_ROW
    )
    padded = math.prod(map(sum, zip(x.shape, weights.shape, strict=True)))
    return is_short and padded <= _MOST_ELEMENTS and bool(describe(x.device).capability)


def _convolved(x: Tensor, weights: Tensor, axes: list[int], padding: Any, mode: Any) -> Tensor:
    """The other axes become the batch."""
    last = [*range(-len(axes), 0)]
    x = x.movedim(axes, last)
    batch, kernel = x.shape[: last[0]], [weights.shape[axis] for axis in axes]
    images = x.reshape(-1, 1, *x.shape[last[0] :])
    has_kernels = bool(describe(x.device).capability)  # cuDNN may spread a NaN
    algorithm = "depthwise" if x.is_cuda and x.dtype is torch.float32 else None
    with (
        options(algorithm=algorithm, exact_nonfinite=has_kernels),
        torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False),
    ):
        result = conv(images, weights.reshape(1, 1, *kernel), padding=padding, padding_mode=mode)
    return result.reshape(*batch, *result.shape[2:]).movedim(last, axes)
