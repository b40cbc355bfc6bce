"""From the parameters of a blur, a Laplacian or `separable_filter` to their terms.

Taps are made by torch operations on whole tables, so the work does not grow with the samples,
gradients reach the parameters, and a parameter on a GPU is never read.

Torch makes the taps when they need a derivative, lie on a GPU or are traced. Otherwise NumPy does,
from the same formulas, in half the host time.
"""

import math
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from convolt.compat.private import in_forward_mode
from convolt.core.foreign import is_foreign
from convolt.filters import parameters
from convolt.filters.parameters import SEQUENCES, Columns, Extent, as_tensor, longest, or_default
from convolt.filters.problem import Terms

_LONGEST_STENCIL = 23
_WINDOW_FORMS = "one 1-D window per axis, or one such sequence per sample"


_Table = TypeVar("_Table", Tensor, NDArray[Any])

# Below this sigma, every tap but the middle one is 0 even in float64.
_LEAST_SIGMA = 0.01
_GREATEST_SIGMA = 10**18  # no float, which `torch.compile` would make a symbol of
# Taps further out are under 1e-21 and become 0, as CPUs are slow to multiply denormal numbers.
_MOST_SIGMAS = 10
# A mistaken sigma must not fill the memory with taps. Short windows may be as many as the samples.
_MOST_TAPS, _SHORT_WINDOW = 2**24, 2**12


def separable(extent: Extent, windows: Any, scale: Any) -> Terms:
    taps, table = _read_windows(windows, extent)
    if any(0 in column for column in table):
        raise ValueError("windows holds an empty window; pass at least one tap for each axis.")

    taps = taps.to(extent.dtype).expand(1, -1, extent.axes, -1)
    if not isinstance(scale, (int, float)) or scale != 1:
        taps = _scaled(taps, _factors(scale, extent._replace(axes=1)), extent)
    return _terms(taps, as_tensor(table, torch.int32, taps.device), table, extent)


def laplacian(
    extent: Extent, window_size: Any, smoothing_size: Any, normalized: Any, scale: Any
) -> Terms:
    if not isinstance(normalized, bool):
        raise TypeError(f"normalized={normalized!r} must be True or False.")
    if normalized and scale is not None:
        raise ValueError(f"scale={scale!r} conflicts with normalized=True; pass only one of them.")
    own = parameters.odd_sizes("window_size", window_size, extent, 3, _LONGEST_STENCIL)
    others = parameters.odd_sizes("smoothing_size", smoothing_size, extent, 1, _LONGEST_STENCIL)
    own, others = parameters.broadcast(or_default(own, 3), or_default(others, 0))

    # Term `a` differentiates axis `a`, and smooths the others: by default, with its own size.
    derivative = as_tensor(own, torch.int32, extent.home).expand(-1, extent.axes).T[..., None]
    smoothing = as_tensor(others, torch.int32, extent.home)
    differentiated = torch.eye(extent.axes, dtype=torch.bool, device=extent.home)[:, None]
    lengths = torch.where(differentiated | (smoothing == 0), derivative, smoothing)
    count = max(longest(own, extent) + longest(others, extent))
    stencils = [[taps[:count] for taps in kind[: count // 2 + 1]] for kind in _STENCILS]
    bank = torch.tensor(stencils, dtype=extent.dtype, device=extent.home)
    taps = bank[differentiated.long(), lengths >> 1]

    if normalized:
        taps = _scaled(taps, 2 ** (extent.axes + 2 - lengths.sum(2)).to(extent.dtype), extent)
    elif scale is not None:
        taps = _scaled(taps, _factors(scale, extent), extent)
    return _terms(taps, lengths.to(taps.device, non_blocking=True), [[count]], extent)


def _terms(taps: Tensor, lengths: Tensor, sizes: Columns, extent: Extent) -> Terms:
    shape = (*taps.shape[:2], extent.axes)
    return Terms(taps.expand(*shape, -1), lengths.expand(shape), longest(sizes, extent))


def _factors(scale: Any, extent: Extent) -> Tensor:
    """(terms, rows), where each axis has its term."""
    table = parameters.read("scale", scale, extent)
    table = table if isinstance(table, Tensor) else or_default(table, 1)
    return as_tensor(table, extent.dtype, extent.home).T


def _scaled(taps: Tensor, factors: Tensor, extent: Extent) -> Tensor:
    """A term's factor goes into the taps of its outermost axis."""
    taps, factors = parameters.together([taps, factors], extent)
    by_axis = pad(factors[..., None], (0, extent.axes - 1), value=1.0)
    return taps * by_axis[..., None]


def _read_windows(windows: Any, extent: Extent) -> tuple[Tensor, Columns]:
    """The taps as (rows, axes, taps), and the windows' lengths."""
    depth = _depth(windows)
    if not 1 <= depth <= 3:
        raise ValueError(f"windows has {depth} levels; pass {_WINDOW_FORMS}.")
    if not isinstance(windows, SEQUENCES):
        taps = parameters.to_tensor("windows", windows, extent)[(None,) * (3 - depth)]
        parameters.check_shape("windows", taps.shape[0], taps.shape[1], extent)
        return taps, [[taps.shape[2]]]
    rows = windows if depth == 3 else [windows] if depth == 2 else [[windows]]
    try:
        table: Columns = list(zip(*[list(map(len, row)) for row in rows], strict=True))
    except (TypeError, ValueError):
        raise ValueError(f"windows has entries of unlike forms; pass {_WINDOW_FORMS}.") from None
    parameters.check_shape("windows", len(rows), len(table), extent)
    flat, count = _end_to_end(rows, extent), max(longest(table, extent))
    shape = (len(rows), len(table), count)
    if flat.shape[0] == math.prod(shape):
        return flat.view(shape), table
    lengths = as_tensor(table, torch.int64, flat.device).reshape(-1, 1)
    index = torch.arange(count, device=flat.device)
    is_tap = index < lengths
    cells = (lengths.cumsum(0) - lengths + index + 1) * is_tap  # cell 0 holds a zero
    return pad(flat, (1, 0)).gather(0, cells.flatten()).view(shape), table


def _depth(value: Any) -> int:
    if isinstance(value, SEQUENCES):
        return 1 + _depth(value[0]) if value else 1
    if isinstance(value, (Tensor, numbers.Real)) or is_foreign(value):
        return getattr(value, "ndim", 0)
    raise TypeError(f"windows holds {value!r}; pass tensors, arrays, or lists of numbers.")


def _end_to_end(rows: Sequence[Sequence[Any]], extent: Extent) -> Tensor:
    windows = [window for row in rows for window in row]
    if parameters.all_are(SEQUENCES, windows):
        windows = [[tap for window in windows for tap in window]]
    if not parameters.all_are((Tensor,), windows):
        windows = [parameters.stacked("windows", window, extent) for window in windows]
    if {window.ndim for window in windows} != {1}:
        raise ValueError(f"windows holds a window that is not 1-D; pass {_WINDOW_FORMS}.")
    if len({(window.device, window.dtype) for window in windows}) > 1:
        windows = [parameters.to_tensor("windows", window, extent) for window in windows]
        windows = parameters.together(windows, extent)
    return parameters.to_tensor("windows", torch.cat(windows), extent).to(extent.dtype)


def _binomial(size: int) -> list[int]:
    return [math.comb(size - 1, tap) if size > 0 else 0 for tap in range(_LONGEST_STENCIL)]


def _second_derivative(size: int) -> list[int]:
    smooth = [0, 0, *_binomial(size - 2)]
    return [smooth[tap] - 2 * smooth[tap + 1] + smooth[tap + 2] for tap in range(_LONGEST_STENCIL)]


# Indexed by whether the axis is differentiated, and by half of the size.
_STENCILS = [
    [stencil(size) for size in range(1, _LONGEST_STENCIL + 1, 2)]
    for stencil in (_binomial, _second_derivative)
]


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
