"""Reads SciPy's arguments. A bad one raises the kind of error that it raises there."""

import functools
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.polynomial.hermite_e import hermeval
from torch import Tensor

from convolt.core.foreign import is_foreign

_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-wrap": "circular",
    "constant": "zeros",
    "grid-constant": "zeros",
}
_MOST_TAPS = 2**24  # so that a mistaken size cannot fill the memory


def as_array(value: Any) -> Any:
    """Lists, numbers and whatever else NumPy reads become its arrays."""
    return (
        value if isinstance(value, (np.ndarray, Tensor)) or is_foreign(value) else np.asarray(value)
    )


def as_weights(value: Any) -> Any:
    """NumPy reads text and other objects as floats, as it does for SciPy."""
    weights = as_array(value)
    is_other = isinstance(weights, np.ndarray) and weights.dtype.kind in "OSU"
    return weights.astype(np.float64) if is_other else weights


def split_output(output: Any) -> tuple[Any, torch.dtype | None]:
    """The array to write to, or the result's dtype."""
    if output is None or isinstance(output, torch.dtype):
        return None, output
    if isinstance(output, Tensor) or is_foreign(output):
        return output, None
    dtype = getattr(torch, np.dtype(output).name, None)
    if not isinstance(dtype, torch.dtype):
        raise RuntimeError(f"output={output!r} is a dtype that torch lacks; pass another.")
    return None, dtype


def padding_mode(mode: Any) -> str:
    """Our name for it."""
    if not (isinstance(mode, str) and mode in _MODES):
        raise RuntimeError(f"mode={mode!r} is not a mode; pass one of {', '.join(_MODES)}.")
    return _MODES[mode]


def one_axis(axis: Any, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(axis, rank)
    return operator.index(axis) % rank


def several_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return [*range(rank)]
    given = [*map(operator.index, axes if _is_sequence(axes) else [axes])]
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"axes={axes!r} is out of range for an input with {rank} axes.")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"axes={axes!r} names an axis twice; pass each once.")
    return [axis % rank for axis in given]


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = [*value] if _is_sequence(value) else [value] * count
    if len(values) != count:
        raise RuntimeError(
            f"{name}={value!r} has {len(values)} entries; pass one value, or {count}: "
            "one for each filtered axis."
        )
    return values


def by_axis(name: str, value: Any, axes: list[int], rank: int) -> dict[int, Any]:
    """For the arguments whose entries SciPy takes in the order of `axes` only if some are left."""
    order = axes if len(axes) < rank else range(rank)
    return dict(zip(order, per_axis(name, value, len(axes)), strict=True))


def _is_sequence(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def centre_of(length: int, origin: Any) -> int:
    """The tap that lies on the pixel which is computed."""
    if not 0 <= (centre := length // 2 + operator.index(origin)) < length:
        raise ValueError(
            f"origin={origin} lies outside a window of {length} taps; "
            f"pass one from {-(length // 2)} to {(length - 1) // 2}."
        )
    return centre


def box(size: Any) -> tuple[float, ...]:
    if not 1 <= operator.index(size) <= _MOST_TAPS:
        raise RuntimeError(f"size={size} is no window's length; pass one from 1 to {_MOST_TAPS}.")
    return (1 / int(size),) * int(size)


def gaussian(sigma: Any, order: Any, truncate: Any, radius: Any) -> tuple[float, ...]:
    """The window that correlates to a derivative of this order."""
    if isinstance(sigma, Tensor) and sigma.requires_grad:
        raise TypeError("sigma requires a gradient; to learn it, call convolt.gaussian_blur.")
    if not math.isfinite(sigma):
        raise (ValueError if math.isnan(sigma) else OverflowError)(f"sigma={sigma} is not finite.")
    reach = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(reach, numbers.Integral) or not 0 <= int(reach) < _MOST_TAPS // 2:
        source = f"sigma={sigma} with truncate={truncate}" if radius is None else "radius"
        raise ValueError(
            f"{source} reaches {reach!r} pixels; that must be a whole number from 0 to "
            f"{_MOST_TAPS // 2 - 1}."
        )
    if operator.index(order) < 0:
        raise ValueError(f"order={order} is negative; pass 0 to blur, or that of a derivative.")
    if sigma == 0:
        raise ZeroDivisionError("sigma is 0; pass a positive one, or call gaussian_filter.")
    return _gaussian(float(sigma), int(order), int(reach))


@functools.lru_cache(maxsize=64)
def _gaussian(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    """A Gaussian's derivatives are itself times the Hermite polynomials."""
    steps = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * steps**2)
    window = hermeval(steps, [0] * order + [sigma**-order]) * bell / bell.sum()
    return tuple(window.tolist())
