"""From a filter's parameters, which broadcast against (samples, axes), to the taps of its terms.

Numbers stay in Python lists: `torch.compile` can trace those, and built-ins such as `zip` and `max`
pass over hundreds in microseconds. Tensors stay tensors, so that gradients reach them and one on a
GPU is never read. Taps are then made by operations on whole tables, however many the samples.
"""

import math
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from convolt.compat.private import in_forward_mode
from convolt.core.dispatch import can_read
from convolt.core.foreign import is_foreign, to_tensors
from convolt.filters.problem import Terms

# A column for each axis or one for all. Each has an entry for each sample or one for all.
Columns = list[Sequence[Any]]
_Table = TypeVar("_Table", Tensor, NDArray[Any])

CPU = torch.device("cpu")
SEQUENCES = (list, tuple)

_LONGEST_STENCIL = 23
_WINDOW_FORMS = "one 1-D window per axis, or one such sequence per sample"

# Below this sigma, every tap but the middle one is 0 even in float64.
_LEAST_SIGMA = 0.01
_GREATEST_SIGMA = 10**18  # no float, which `torch.compile` would make a symbol of
# Taps further out are under 1e-21 and become 0, as CPUs are slow to multiply denormal numbers.
_MOST_SIGMAS = 10
# A mistaken sigma must not fill the memory with taps. Short windows may be as many as the samples.
_MOST_TAPS, _SHORT_WINDOW = 2**24, 2**12


class Extent(NamedTuple):
    """What the parameters must suit."""

    samples: int
    axes: int
    dtype: torch.dtype  # of the accumulator, and so of the taps
    device: torch.device  # of the samples
    direct: bool  # whether they are plain tensors, in a plain eager call

    @property
    def home(self) -> torch.device:
        """Where numbers become taps. The CPU saves launches, but a compiler fuses those, and work
        on the CPU would keep its program out of a CUDA graph."""
        return self.device if is_compiling() and self.device.type == "cuda" else CPU


def separable(extent: Extent, windows: Any, scale: Any) -> Terms:
    taps, table = _read_windows(windows, extent)
    if any(0 in column for column in table):
        raise ValueError("windows holds an empty window; pass at least one tap for each axis.")

    taps = taps.to(extent.dtype).expand(1, -1, extent.axes, -1)
    if not isinstance(scale, (int, float)) or scale != 1:
        taps = _scaled(taps, _factors(scale, extent._replace(axes=1)), extent)
    return _terms(taps, _as_tensor(table, torch.int32, taps.device), table, extent)


def _read_windows(windows: Any, extent: Extent) -> tuple[Tensor, Columns]:
    """The taps as (rows, axes, taps), and the windows' lengths."""
    depth = _depth(windows)
    if not 1 <= depth <= 3:
        raise ValueError(f"windows has {depth} levels; pass {_WINDOW_FORMS}.")
    if not isinstance(windows, SEQUENCES):
        taps = _to_tensor("windows", windows, extent)[(None,) * (3 - depth)]
        _check_shape("windows", taps.shape[0], taps.shape[1], extent)
        return taps, [[taps.shape[2]]]
    rows = windows if depth == 3 else [windows] if depth == 2 else [[windows]]
    try:
        table: Columns = list(zip(*[list(map(len, row)) for row in rows], strict=True))
    except (TypeError, ValueError):
        raise ValueError(f"windows has entries of unlike forms; pass {_WINDOW_FORMS}.") from None
    _check_shape("windows", len(rows), len(table), extent)
    flat, count = _end_to_end(rows, extent), max(_longest(table, extent))
    shape = (len(rows), len(table), count)
    if flat.shape[0] == math.prod(shape):
        return flat.view(shape), table
    lengths = _as_tensor(table, torch.int64, flat.device).reshape(-1, 1)
    index = torch.arange(count, device=flat.device)
    is_tap = index < lengths
    places = (lengths.cumsum(0) - lengths + index + 1) * is_tap  # place 0 holds a zero
    return pad(flat, (1, 0)).gather(0, places.flatten()).view(shape), table


def _depth(value: Any) -> int:
    if isinstance(value, SEQUENCES):
        return 1 + _depth(value[0]) if value else 1
    if isinstance(value, (Tensor, numbers.Real)) or is_foreign(value):
        return getattr(value, "ndim", 0)
    raise TypeError(f"windows holds {value!r}; pass tensors, arrays, or lists of numbers.")


def _end_to_end(rows: Sequence[Sequence[Any]], extent: Extent) -> Tensor:
    windows = [window for row in rows for window in row]
    if _all_are(SEQUENCES, windows):
        windows = [[tap for window in windows for tap in window]]
    if not _all_are((Tensor,), windows):
        windows = [_stacked("windows", window, extent) for window in windows]
    if {window.ndim for window in windows} != {1}:
        raise ValueError(f"windows holds a window that is not 1-D; pass {_WINDOW_FORMS}.")
    if len({(window.device, window.dtype) for window in windows}) > 1:
        windows = [_to_tensor("windows", window, extent) for window in windows]
        windows = _together(windows, extent)
    return _to_tensor("windows", torch.cat(windows), extent).to(extent.dtype)


def laplacian(
    extent: Extent, window_size: Any, smoothing_size: Any, normalized: Any, scale: Any
) -> Terms:
    if not isinstance(normalized, bool):
        raise TypeError(f"normalized={normalized!r} must be True or False.")
    if normalized and scale is not None:
        raise ValueError(f"scale={scale!r} conflicts with normalized=True; pass only one of them.")
    own = _odd_sizes("window_size", window_size, extent, 3, _LONGEST_STENCIL)
    others = _odd_sizes("smoothing_size", smoothing_size, extent, 1, _LONGEST_STENCIL)
    own, others = _broadcast(_or_default(own, 3), _or_default(others, 0))

    # Term `a` differentiates axis `a`, and smooths the others: by default, with its own size.
    derivative = _as_tensor(own, torch.int32, extent.home).expand(-1, extent.axes).T[..., None]
    smoothing = _as_tensor(others, torch.int32, extent.home)
    differentiated = torch.eye(extent.axes, dtype=torch.bool, device=extent.home)[:, None]
    lengths = torch.where(differentiated | (smoothing == 0), derivative, smoothing)
    count = max(_longest(own, extent) + _longest(others, extent))
    stencils = [[taps[:count] for taps in kind[: count // 2 + 1]] for kind in _STENCILS]
    bank = torch.tensor(stencils, dtype=extent.dtype, device=extent.home)
    taps = bank[differentiated.long(), lengths >> 1]

    if normalized:
        taps = _scaled(taps, 2 ** (extent.axes + 2 - lengths.sum(2)).to(extent.dtype), extent)
    elif scale is not None:
        taps = _scaled(taps, _factors(scale, extent), extent)
    return _terms(taps, lengths.to(taps.device, non_blocking=True), [[count]], extent)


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


def _terms(taps: Tensor, lengths: Tensor, sizes: Columns, extent: Extent) -> Terms:
    shape = (*taps.shape[:2], extent.axes)
    return Terms(taps.expand(*shape, -1), lengths.expand(shape), _longest(sizes, extent))


def _factors(scale: Any, extent: Extent) -> Tensor:
    """(terms, rows), where each axis has its term."""
    table = _read("scale", scale, extent)
    table = table if isinstance(table, Tensor) else _or_default(table, 1)
    return _as_tensor(table, extent.dtype, extent.home).T


def _scaled(taps: Tensor, factors: Tensor, extent: Extent) -> Tensor:
    """A term's factor goes into the taps of its outermost axis."""
    taps, factors = _together([taps, factors], extent)
    by_axis = pad(factors[..., None], (0, extent.axes - 1), value=1.0)
    return taps * by_axis[..., None]


def gaussian(extent: Extent, kernel_size: Any, sigma: Any) -> Terms:
    sizes = _odd_sizes("kernel_size", kernel_size, extent, 1, _MOST_TAPS - 1)
    given = _read("sigma", sigma, extent)
    sigmas = _on_host(given)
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
        sigmas, bounds = _checked_sigmas(*_broadcast(sizes, sigmas))
        windows = len(sigmas) * len(sigmas[0])
    most = _longest(bounds, extent)
    if max(most) > _SHORT_WINDOW and max(most) * windows > _MOST_TAPS:
        raise ValueError(
            f"sigma and kernel_size ask for {windows} windows of up to {max(most):,} taps, but "
            f"long windows may have {_MOST_TAPS:,} in all; pass smaller values, or fewer samples."
        )
    if sigmas is None or (isinstance(given, Tensor) and (given.requires_grad or in_forward_mode())):
        return _by_torch(sizes, given, most, extent)
    return (_by_numpy if extent.direct else _by_torch)(sizes, sigmas, most, extent)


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


def _by_numpy(sizes: Columns, sigmas: Columns, most: tuple[int, ...], extent: Extent) -> Terms:
    """For taps that need no derivative, GPU or tracer: it takes half of torch's host time."""
    dtype = np.float64 if extent.dtype is torch.float64 else np.float32
    deviations = np.array(sigmas, np.float64).T
    radius = _radius(np, np.array(_or_default(sizes, -1)).T, deviations).astype(dtype)
    widths = np.maximum(deviations, _LEAST_SIGMA, dtype=dtype)
    bells = _bells(np, np.arange(max(most), dtype=dtype), radius, widths)
    taps = np.empty((1, len(deviations), extent.axes, max(most)), dtype)
    lengths = np.empty(taps.shape[:3], np.int32)
    # Down the rows of an array, NumPy adds one number at a time, so float32 would drift.
    totals = bells.sum(0, np.float64).astype(dtype)
    taps[:], lengths[:] = (bells / totals).transpose(1, 2, 0), 2 * radius + 1
    return Terms.of_arrays(taps, lengths, most)


def _by_torch(
    sizes: Columns, sigmas: Columns | Tensor, most: tuple[int, ...], extent: Extent
) -> Terms:
    has_sizes = all(None not in column for column in sizes)
    # Float64 rounds `3 * sigma` as Python did for the bounds.
    deviations = _as_tensor(sigmas, extent.dtype if has_sizes else torch.float64, extent.home)
    given = _as_tensor(_or_default(sizes, -1), torch.int32, deviations.device)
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


# Reading parameters.


def _read(name: str, value: Any, extent: Extent) -> Columns | Tensor:
    """A table of numbers and `None`s, or a 2-D tensor if `value` holds any tensor or array."""
    if isinstance(value, Tensor) or is_foreign(value):
        table = _to_tensor(name, value, extent)
        if table.dim() > 2:
            raise _shape_error(name, tuple(table.shape), extent)
        table = table if table.dim() == 2 else table.reshape(1, table.numel())
        _check_shape(name, table.shape[0], table.shape[1], extent)
        return table

    entries = value if isinstance(value, SEQUENCES) else [value]
    columns: Columns
    if not _all_are(SEQUENCES, entries):
        columns = [[entry] for entry in entries]
    elif len(set(map(len, entries))) > 1:
        raise ValueError(f"{name} has rows of different lengths; {_forms(extent)}.")
    else:
        columns = list(zip(*entries, strict=True))
    if not all(_all_are((int, float, type(None)), column) for column in columns):
        if not all(_all_are((numbers.Real, type(None)), column) for column in columns):
            return _read(name, _stacked(name, value, extent), extent)
        # NumPy's scalars would overflow in their own narrow types.
        columns = [[e.item() if isinstance(e, np.generic) else e for e in c] for c in columns]
    _check_shape(name, len(columns[0]) if columns else 1, len(columns), extent)
    return columns


def _on_host(table: Columns | Tensor) -> Columns | None:
    """The numbers, unless reading them would wait for a GPU or break a trace."""
    if not isinstance(table, Tensor):
        return table
    return table.T.tolist() if can_read(table) else None


def _odd_sizes(name: str, value: Any, extent: Extent, least: int, most: int) -> Columns:
    columns = _on_host(_read(name, value, extent))
    if columns is None:
        raise ValueError(f"{name} is on a GPU or being traced; pass Python ints.")
    for kind, size in {(type(size), size) for column in columns for size in column}:
        if size is not None and (kind is bool or not issubclass(kind, numbers.Integral)):
            raise TypeError(f"{name} holds {size!r}; pass whole numbers.")
        if size is not None and (size % 2 == 0 or not least <= int(size) <= most):
            raise ValueError(f"{name} holds {size}; pass odd sizes from {least} to {most:,}.")
    return columns


def _broadcast(*tables: Columns) -> list[Columns]:
    axes = max([len(table) for table in tables])
    counts = [len(table[0]) for table in tables if len(table[0]) != 1]
    rows = counts[0] if counts else 1
    tall = [[list(c) if len(c) == rows else [c[0]] * rows for c in table] for table in tables]
    return [[*table] * (axes // len(table)) for table in tall]


def _or_default(table: Columns, default: float) -> Columns:
    return [[default if entry is None else entry for entry in column] for column in table]


def _longest(sizes: Columns, extent: Extent) -> tuple[int, ...]:
    """On each axis."""
    return tuple([int(max([1, *column])) for column in sizes]) * (extent.axes // len(sizes))


def _as_tensor(table: Columns | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(rows, columns), on `device` unless it is on a GPU already. The host never waits."""
    if isinstance(table, Tensor):
        return table.to(device if table.is_cpu else table.device, dtype, non_blocking=True)
    if device.type != "cpu" and len(table[0]) == 1:  # a CUDA graph could not capture a copy
        entries = [torch.full((1,), column[0], dtype=dtype, device=device) for column in table]
        return torch.stack(entries, 1)
    made = torch.tensor(table, dtype=dtype, device=device if is_compiling() else CPU)
    return made.T.to(device, non_blocking=True)


def _to_tensor(name: str, value: Any, extent: Extent) -> Tensor:
    """A real tensor from a tensor or an array, which is on the CPU or with the samples."""
    tensor: Tensor = value if isinstance(value, Tensor) else to_tensors(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} is {tensor.dtype}; pass real numbers.")
    if not tensor.is_cpu and tensor.device != extent.device:
        raise ValueError(
            f"{name} is on {tensor.device} but input is on {extent.device}; "
            f"move it there, as in {name}.to('{extent.device}')."
        )
    return tensor


def _together(tensors: list[Tensor], extent: Extent) -> list[Tensor]:
    """On one device, a GPU if any of them is, and in a dtype that is no coarser than the taps'."""
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1:
        return tensors
    device = CPU if all(tensor.is_cpu for tensor in tensors) else extent.device
    dtype = extent.dtype if any(tensor.is_floating_point() for tensor in tensors) else torch.int64
    return [tensor.to(device, dtype, non_blocking=True) for tensor in tensors]


def _stacked(name: str, value: Any, extent: Extent) -> Tensor:
    """One tensor from nested lists of tensors, arrays and numbers."""
    if isinstance(value, Tensor) or is_foreign(value):
        return _to_tensor(name, value, extent)
    entries = value if isinstance(value, SEQUENCES) else [value]
    if _all_are((numbers.Real,), entries):
        dtype = torch.int64 if _all_are((numbers.Integral,), entries) else extent.dtype
        return torch.tensor(value, dtype=dtype, device=extent.home)
    if not isinstance(value, SEQUENCES):
        raise TypeError(f"{name} holds {value!r}; pass numbers, tensors, or lists of them.")
    parts = [_stacked(name, entry, extent) for entry in value]
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"{name} has rows of different lengths; {_forms(extent)}.")
    return torch.stack(_together(parts, extent))


def _check_shape(name: str, rows: int, columns: int, extent: Extent) -> None:
    if (rows != 1 and rows != extent.samples) or columns not in (1, extent.axes):
        raise _shape_error(name, (columns,) if rows == 1 else (rows, columns), extent)


def _all_are(bases: tuple[type, ...], values: Sequence[Any]) -> bool:
    return all(issubclass(kind, bases) for kind in set(map(type, values)))


def _shape_error(name: str, shape: tuple[int, ...], extent: Extent) -> ValueError:
    return ValueError(f"{name} has entries of shape {shape}; {_forms(extent)}.")


def _forms(extent: Extent) -> str:
    samples, axes = extent.samples, extent.axes
    if axes == 1:
        return f"pass one entry, or shape ({samples}, 1) for one per sample"
    return (
        f"pass one entry, {axes} for one per axis, "
        f"or shape ({samples}, 1) or ({samples}, {axes}) for one per sample"
    )
