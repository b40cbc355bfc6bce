"""From each public filter's parameters to its terms.

Taps are made by torch operations on whole tables, so the work does not grow with the samples,
gradients reach the parameters, and a parameter on a GPU is never read.
"""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.filters.terms import Terms
from convolt.functional import filter_parameters as parameters
from convolt.functional.filter_parameters import CPU, SEQUENCES, Columns, Extent, as_tensor
from convolt.runtime.foreign import is_foreign

# Below this sigma, every tap but the middle one is 0 even in float64.
_LEAST_SIGMA = 0.01
# Taps further out are under 1e-21 and become 0, as CPUs are slow to multiply denormal numbers.
_MOST_SIGMAS = 10

_LONGEST_STENCIL = 23


def separable(extent: Extent, windows: Any, scale: Any) -> Terms:
    rows = _window_rows(windows, extent)
    if isinstance(rows, Tensor):
        table: Columns = [[rows.shape[2]]]
        taps = rows
    else:
        table = list(zip(*[list(map(len, row)) for row in rows], strict=True))
        taps = _side_by_side(rows, table, extent)
    if any(0 in column for column in table):
        raise ValueError("windows holds an empty window; pass at least one tap for each axis.")

    taps = taps.to(extent.dtype).expand(1, -1, extent.axes, -1)
    if not isinstance(scale, (int, float)) or scale != 1:
        taps = _scaled(taps, _factors(scale, extent._replace(axes=1)), extent)
    return _terms(taps, as_tensor(table, torch.int32, taps.device), table, extent)


def gaussian(extent: Extent, kernel_size: Any, sigma: Any) -> Terms:
    sizes = parameters.odd_sizes("kernel_size", kernel_size, extent, 1)
    given = parameters.read("sigma", sigma, extent)
    sigmas = parameters.on_host(given)
    if sigmas is not None:
        sizes, sigmas = _completed(*parameters.broadcast(sizes, sigmas))
    elif any(None in column for column in sizes):
        raise ValueError(
            "sigma is a tensor on a GPU or being traced, so its values cannot set the window's "
            "length; pass kernel_size too."
        )
    deviations = as_tensor(given if isinstance(given, Tensor) else sigmas or [], extent.dtype)
    lengths = as_tensor(sizes, torch.int32, deviations.device)
    if sigmas is None:
        lengths = torch.where(deviations > 0, lengths, 1)

    count = max(_longest(sizes, extent))
    radius = (lengths >> 1)[..., None]
    distance = (torch.arange(count, dtype=extent.dtype, device=radius.device) - radius).abs()
    spread = distance / deviations.clamp(min=_LEAST_SIGMA)[..., None]
    outside = (distance > radius) | (spread > _MOST_SIGMAS)
    taps = (spread * spread * -0.5).masked_fill(outside, -math.inf).softmax(-1)
    return _terms(taps[None], lengths, sizes, extent)


def laplacian(
    extent: Extent, window_size: Any, smoothing_size: Any, normalized: Any, scale: Any
) -> Terms:
    if not isinstance(normalized, bool):
        raise TypeError(f"normalized={normalized!r} must be True or False.")
    if normalized and scale is not None:
        raise ValueError(f"scale={scale!r} conflicts with normalized=True; pass only one of them.")
    own = parameters.odd_sizes("window_size", window_size, extent, 3, _LONGEST_STENCIL)
    others = parameters.odd_sizes("smoothing_size", smoothing_size, extent, 1, _LONGEST_STENCIL)
    own, others = parameters.broadcast(_or(own, 3), _or(others, 0))

    # Term `a` differentiates axis `a`, and smooths the others: by default, with its own size.
    derivative = as_tensor(own, torch.int32).expand(-1, extent.axes).T[..., None]
    smoothing = as_tensor(others, torch.int32)
    differentiated = torch.eye(extent.axes, dtype=torch.bool, device=CPU)[:, None]
    lengths = torch.where(differentiated | (smoothing == 0), derivative, smoothing)
    count = max(_longest(own, extent) + _longest(others, extent))
    stencils = [[taps[:count] for taps in kind[: count // 2 + 1]] for kind in _STENCILS]
    bank = torch.tensor(stencils, dtype=extent.dtype, device=CPU)
    taps = bank[differentiated.long(), lengths >> 1]

    if normalized:
        taps = _scaled(taps, 2 ** (extent.axes + 2 - lengths.sum(2)).to(extent.dtype), extent)
    elif scale is not None:
        taps = _scaled(taps, _factors(scale, extent), extent)
    return _terms(taps, lengths.to(taps.device, non_blocking=True), [[count]], extent)


def _terms(taps: Tensor, lengths: Tensor, sizes: Columns, extent: Extent) -> Terms:
    shape = (*taps.shape[:2], extent.axes)
    return Terms(taps.expand(*shape, -1), lengths.expand(shape), _longest(sizes, extent))


def _longest(sizes: Columns, extent: Extent) -> tuple[int, ...]:
    return tuple([int(max([1, *column])) for column in sizes]) * (extent.axes // len(sizes))


def _or(table: Columns, default: float) -> Columns:
    return [[default if entry is None else entry for entry in column] for column in table]


def _factors(scale: Any, extent: Extent) -> Tensor:
    """(terms, rows), where each axis has its term."""
    table = parameters.read("scale", scale, extent)
    return as_tensor(table if isinstance(table, Tensor) else _or(table, 1), extent.dtype).T


def _scaled(taps: Tensor, factors: Tensor, extent: Extent) -> Tensor:
    """A term's factor goes into the taps of its outermost axis."""
    taps, factors = parameters.together([taps, factors], extent)
    by_axis = torch.nn.functional.pad(factors[..., None], (0, extent.axes - 1), value=1.0)
    return taps * by_axis[..., None]


def _completed(sizes: Columns, sigmas: Columns) -> tuple[Columns, Columns]:
    """Each of a Gaussian's two parameters has a default that follows from the other."""
    all_sizes: Columns = []
    all_sigmas: Columns = []
    for given, deviations in zip(sizes, sigmas, strict=True):
        if None in deviations:
            pairs = list(zip(given, deviations, strict=True))
            if any(k is None and s is None for k, s in pairs):
                raise ValueError("kernel_size and sigma are both None; pass one or both per axis.")
            deviations = [0.3 * (k // 2 - 1) + 0.8 if s is None else s for k, s in pairs]
        if wrong := [s for s in deviations if not 0 <= s < math.inf]:
            raise ValueError(f"sigma holds {wrong[0]}; pass finite values of 0 or more.")
        pairs = list(zip(given, deviations, strict=True))
        all_sizes.append([1 if s == 0 else k or 2 * math.ceil(3 * s) + 1 for k, s in pairs])
        all_sigmas.append(deviations)
    return all_sizes, all_sigmas


def _window_rows(windows: Any, extent: Extent) -> Tensor | Sequence[Sequence[Any]]:
    """The windows of each sample or of all, or a tensor (rows, axes, taps) if they came as one."""
    depth = _depth(windows)
    if not 1 <= depth <= 3:
        raise ValueError(
            f"windows has {depth} levels; pass one 1-D window per axis, "
            "or one such sequence per sample."
        )
    if not isinstance(windows, SEQUENCES):
        table = parameters.to_tensor("windows", windows, extent)[(None,) * (3 - depth)]
        parameters.check_shape("windows", table.shape[0], table.shape[1], extent)
        return table
    rows = windows if depth == 3 else [windows] if depth == 2 else [[windows]]
    try:
        counts = set(map(len, rows))
        all(map(len, itertools.chain.from_iterable(rows)))
    except TypeError:
        raise TypeError("windows mixes numbers and windows; pass a 1-D window per axis.") from None
    if len(counts) > 1:
        raise ValueError("windows has rows of different lengths; pass one window per axis in each.")
    parameters.check_shape("windows", len(rows), len(rows[0]), extent)
    return rows


def _depth(value: Any) -> int:
    if isinstance(value, SEQUENCES):
        return 1 + _depth(value[0]) if value else 1
    if isinstance(value, (Tensor, numbers.Real)) or is_foreign(value):
        return getattr(value, "ndim", 0)
    raise TypeError(f"windows holds {value!r}; pass tensors, arrays, or lists of numbers.")


def _side_by_side(rows: Sequence[Sequence[Any]], table: Columns, extent: Extent) -> Tensor:
    """(rows, axes, taps), with zeros after the shorter windows."""
    windows = [window for row in rows for window in row]
    if all(isinstance(window, SEQUENCES) for window in windows):
        entries = [tap for window in windows for tap in window]
        if {type(tap) for tap in entries} <= {int, float}:
            windows = [torch.tensor(entries, dtype=extent.dtype, device=CPU)]
    parts = [parameters.stacked("windows", window, extent) for window in windows]
    if any(part.dim() != 1 for part in parts):
        raise ValueError("windows holds a window that is not 1-D; pass a 1-D window per axis.")
    flat = torch.cat(list(parameters.together(parts, extent)))
    count = max(_longest(table, extent))
    if len(flat) == len(rows) * len(table) * count:
        return flat.view(len(rows), len(table), count)
    lengths = as_tensor(table, torch.int64, flat.device).reshape(-1, 1)
    index = torch.arange(count, device=flat.device)
    cells = (lengths.cumsum(0) - lengths + index).clamp(max=len(flat) - 1)
    return torch.where(index < lengths, flat[cells], 0).view(len(rows), len(table), count)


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
