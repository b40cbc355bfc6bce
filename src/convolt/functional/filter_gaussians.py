"""From a blur's sizes and sigmas to its terms.

Torch makes the taps when they need a derivative, lie on a GPU or are traced. Otherwise NumPy does,
from the same formulas, in half the host time.
"""

import math
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.algorithms.filters.terms import Terms
from convolt.compat.private import in_forward_mode
from convolt.functional import filter_parameters as parameters
from convolt.functional.filter_parameters import Columns, Extent, as_tensor, longest, or_default

_Table = TypeVar("_Table", Tensor, NDArray[Any])

# Below this sigma, every tap but the middle one is 0 even in float64.
_LEAST_SIGMA = 0.01
_GREATEST_SIGMA = 10**18  # no float, which `torch.compile` would make a symbol of
# Taps further out are under 1e-21 and become 0, as CPUs are slow to multiply denormal numbers.
_MOST_SIGMAS = 10
# A mistaken sigma must not fill the memory with taps. Short windows may be as many as the samples.
_MOST_TAPS, _SHORT_WINDOW = 2**24, 2**12


def gaussian(extent: Extent, kernel_size: Any, sigma: Any) -> Terms:
    sizes = parameters.odd_sizes("kernel_size", kernel_size, extent, 1, _MOST_TAPS - 1)
    given = parameters.read("sigma", sigma, extent)
    sigmas = parameters.on_host(given)
    if sigmas is None:
        if any(None in column for column in sizes):
            raise ValueError(
                "sigma is a tensor on a GPU or being traced, so its values cannot set the window's "
                "length; pass kernel_size too."
            )
        assert isinstance(given, Tensor)
        windows = max(len(sizes[0]), given.shape[0]) * max(len(sizes), given.shape[1])
        bounds = sizes
    else:
        sigmas, bounds = _checked_sigmas(*parameters.broadcast(sizes, sigmas))
        windows = len(sigmas) * len(sigmas[0])
    most = longest(bounds, extent)
    if max(most) > _SHORT_WINDOW and max(most) * windows > _MOST_TAPS:
        raise ValueError(
            f"sigma and kernel_size ask for {windows} windows of up to {max(most):,} taps, but "
            f"long windows may have {_MOST_TAPS:,} in all; pass smaller values, or fewer samples."
        )
    if sigmas is None or (isinstance(given, Tensor) and (given.requires_grad or in_forward_mode())):
        return _by_torch(sizes, given, most, extent)
    return (_by_numpy if extent.direct else _by_torch)(sizes, sigmas, most, extent)


def _by_numpy(sizes: Columns, sigmas: Columns, most: tuple[int, ...], extent: Extent) -> Terms:
    dtype = np.float64 if extent.dtype is torch.float64 else np.float32
    deviations = np.array(sigmas, np.float64).T
    radius = _radius(np, np.array(or_default(sizes, -1)).T, deviations).astype(dtype)
    widths = np.maximum(deviations, _LEAST_SIGMA, dtype=dtype)
    bells = _bells(np, np.arange(max(most), dtype=dtype), radius, widths)
    taps = np.empty((len(deviations), extent.axes, max(most)), dtype)
    lengths = np.empty(taps.shape[:2], np.int32)
    # Down the rows of an array, NumPy adds one number at a time, so float32 would drift.
    totals = bells.sum(0, np.float64).astype(dtype)
    taps[:], lengths[:] = (bells / totals).transpose(1, 2, 0), 2 * radius + 1
    return Terms.of_arrays(taps, lengths, most)


def _by_torch(
    sizes: Columns, sigmas: Columns | Tensor, most: tuple[int, ...], extent: Extent
) -> Terms:
    has_sizes = all(None not in column for column in sizes)
    # Float64 rounds `3 * sigma` as Python did for the bounds.
    deviations = as_tensor(sigmas, extent.dtype if has_sizes else torch.float64, extent.home)
    given = as_tensor(or_default(sizes, -1), torch.int32, deviations.device)
    radius = _radius(torch, given, deviations.detach()).int()
    index = torch.arange(max(most), dtype=extent.dtype, device=radius.device)
    widths = deviations.to(extent.dtype).clamp(min=_LEAST_SIGMA)
    bells = _bells(torch, index, radius, widths).permute(1, 2, 0).contiguous()
    taps, shape = bells / bells.sum(-1, keepdim=True), (1, radius.shape[0], extent.axes)
    return Terms(taps.expand(*shape, -1), (2 * radius + 1).expand(shape), most)


def _radius(library: ModuleType, sizes: _Table, deviations: _Table) -> _Table:
    """A negative size is unset."""
    reach = library.where(sizes < 0, library.ceil(3 * deviations), sizes >> 1)
    radius: _Table = reach * (deviations > 0)
    return radius


def _bells(library: ModuleType, index: _Table, radius: _Table, widths: _Table) -> _Table:
    """(taps, rows, columns), so that the inner loops run over the samples."""
    distance = abs(index[:, None, None] - radius)
    inside = distance <= library.minimum(radius, _MOST_SIGMAS * widths)
    spread = distance * inside / widths
    # On the CPU, `exp` and `softmax` would wake torch's threads for a few thousand numbers.
    bells: _Table = library.exp2(spread * spread * (-0.5 / math.log(2))) * inside
    return bells


def _checked_sigmas(sizes: Columns, sigmas: Columns) -> tuple[Columns, Columns]:
    """The sigmas with their defaults filled in, and a bound on the lengths in each column."""
    filled: Columns = []
    bounds: Columns = []
    for given, column in zip(sizes, sigmas, strict=True):
        if None in column:
            pairs = list(zip(given, column, strict=True))
            if any(k is None and s is None for k, s in pairs):
                raise ValueError("kernel_size and sigma are both None; pass one or both per axis.")
            column = [0.3 * (k // 2 - 1) + 0.8 if s is None else s for k, s in pairs]
        widest = max([0, *column])
        # Only the sum is sure to meet a NaN.
        if not (min([0, *column]) == 0 and widest <= _GREATEST_SIGMA and sum(column) < math.inf):
            wrong = next(s for s in column if not 0 <= s <= _GREATEST_SIGMA)
            raise ValueError(f"sigma holds {wrong}; pass values from 0 to {_GREATEST_SIGMA:g}.")
        filled.append(column)
        bounds.append([k or 2 * math.ceil(3 * float(widest)) + 1 for k in set(given) if widest > 0])
    return filled, bounds
