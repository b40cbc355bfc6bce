"""Checking a filter's layout, padding mode and dtypes, and turning them into a task."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.algorithms.filters.base import ALL_DTYPES
from convolt.algorithms.filters.batches import AXES, CHANNEL, DEPTH, FRAME, SAMPLE
from convolt.functional import arguments
from convolt.functional.layouts import Layout
from convolt.planning.filters import FilterTask
from convolt.planning.tasks import is_channels_last

_UNFILTERED = {"N": SAMPLE, "F": FRAME, "C": CHANNEL}


def read_task(
    layout: Any, padding_mode: Any, out_dtype: Any, axes: int, dtype: torch.dtype, is_list: bool
) -> FilterTask:
    letters = _read_layout(layout, axes, is_list)
    filtered = [letter for letter in letters if letter not in _UNFILTERED]
    first = AXES - len(filtered)
    places = [_UNFILTERED[a] if a in _UNFILTERED else first + filtered.index(a) for a in letters]
    result_dtype = dtype if out_dtype is None else _torch_dtype(out_dtype)
    for name, given in (("input is ", dtype), ("out_dtype=", result_dtype)):
        if given not in ALL_DTYPES:
            names = ", ".join([str(known).removeprefix("torch.") for known in ALL_DTYPES])
            raise TypeError(f"{name}{given!r}, which filters do not take; use one of {names}.")
    modes = arguments.padding_modes(padding_mode, len(filtered))
    return FilterTask(tuple(places), modes, result_dtype, False, (0,) * len(filtered))


def in_order_of(sample: Tensor, task: FilterTask) -> FilterTask:
    """Results are channels-last if the first sample is, and contiguous otherwise."""
    places = task.places
    if CHANNEL not in places[:-1]:
        return task
    axes = [places.index(place) for place in (CHANNEL, *range(DEPTH, AXES)) if place in places]
    shape, strides = [sample.shape[axis] for axis in axes], [sample.stride(axis) for axis in axes]
    if is_channels_last([1, *shape], [shape[1] * strides[1], *strides]):
        return task._replace(channels_last=True)
    return task


def _read_layout(layout: Any, axes: int, is_list: bool) -> str:
    if layout is None:
        if axes in (1, 2):
            return "HW"[-axes:]
        raise ValueError(
            f"input has {axes} axes, and only 1 or 2 can go unnamed; "
            "pass a layout such as 'HWC', 'CHW', 'DHW' or 'NCHW'."
        )
    letters = Layout.parse(layout).letters
    if len(letters) != axes:
        raise ValueError(
            f"layout={layout!r} does not suit {'a sample' if is_list else 'input'} with {axes} "
            "axes; pass one letter for each axis."
        )
    if all(letter in _UNFILTERED for letter in letters):
        raise ValueError(f"layout={layout!r} has no axis to filter; name some with D, H or W.")
    if is_list and "N" in letters:
        raise ValueError(
            f"layout={layout!r} has N, but a list's layout names the axes of one sample; "
            "use F for an axis whose images share their parameters."
        )
    return letters


def _torch_dtype(dtype: Any) -> Any:
    """NumPy, CuPy and JAX all name their dtypes as NumPy does."""
    if isinstance(dtype, (np.dtype, type)):
        return getattr(torch, np.dtype(dtype).name, dtype)
    return dtype
