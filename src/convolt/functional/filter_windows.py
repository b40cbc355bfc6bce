"""From the parameters of `separable_filter` and `laplacian` to their terms.

Taps are made by torch operations on whole tables, so the work does not grow with the samples,
gradients reach the parameters, and a parameter on a GPU is never read.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from convolt.algorithms.filters.terms import Terms
from convolt.functional import filter_parameters as parameters
from convolt.functional.filter_parameters import (
    SEQUENCES,
    Columns,
    Extent,
    as_tensor,
    longest,
    or_default,
)
from convolt.runtime.foreign import is_foreign

_LONGEST_STENCIL = 23
_WINDOW_FORMS = "one 1-D window per axis, or one such sequence per sample"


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
