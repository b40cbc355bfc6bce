"""The one route from a public filter to a result."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.algorithms.filters.base import DTYPES, sum_dtype
from convolt.algorithms.filters.batches import AXES, CHANNEL, DEPTH, FRAME, SAMPLE, Batch
from convolt.algorithms.filters.terms import Terms
from convolt.functional import arguments, filter_windows
from convolt.functional.filter_parameters import SEQUENCES, Extent
from convolt.functional.layouts import Layout
from convolt.functional.outputs import check_out, check_writable, may_overlap
from convolt.ops.filters import filter_by_operator, filter_directly
from convolt.ops.routing import (
    all_run_directly,
    any_records_derivatives,
    in_forward_mode,
    runs_directly,
)
from convolt.planning.cache import CAPACITY
from convolt.planning.filters import FilterTask, execute
from convolt.planning.options import current_options
from convolt.planning.tasks import check_alike, is_channels_last
from convolt.runtime.foreign import call_with_tensors, holds_foreign

# Each takes an `Extent`, and then the public function's parameters of the same names.
FILTERS: dict[str, Callable[..., Terms]] = {
    "separable_filter": filter_windows.separable,
    "gaussian_blur": filter_windows.gaussian,
    "laplacian": filter_windows.laplacian,
}

_UNFILTERED = {"N": SAMPLE, "F": FRAME, "C": CHANNEL}
_CONSTANTS = {int, float, bool, str, type(None)}


class FilterCall(NamedTuple):
    """A call's arguments other than `input` and `out`, unchecked."""

    name: str
    parameters: tuple[Any, ...]
    layout: Any
    padding_mode: Any
    out_dtype: Any


def call_filter(call: FilterCall, input: Any, out: Any, options: str | None = None) -> Any:
    samples, outs, is_list = listed(input, out)
    if not samples:
        return [] if out is None else out
    direct = are_plain(samples, outs)
    if not direct and holds_foreign(input, out):

        def on_tensors(input: Any, out: Any) -> Any:
            return call_filter(call, input, out, options)

        return call_with_tensors(on_tensors, ["input"], [input], out)
    if not direct and (proxies := [item for item in samples if isinstance(item, Proxy)]):
        # `torch.fx.symbolic_trace` records the call as one node.
        return handle_torch_function(call_filter, proxies, call, input, out)

    task, terms = stage_filter(call, samples, is_list, outs, direct)
    direct = direct and runs_directly(terms.taps)
    if options is None:
        options = current_options()
    if outs is not None and direct and not in_forward_mode():
        execute(task, terms, options, *batches(task, samples, outs))
        torch.autograd.graph.increment_version(outs)  # our kernels write behind autograd's back
        return out
    results = (filter_directly if direct else filter_by_operator)(task, terms, options, samples)
    if outs is None:
        return list(results) if is_list else results[0]
    for target, result in zip(outs, results, strict=True):
        target.copy_(result)
    return out


def listed(input: Any, out: Any) -> tuple[Sequence[Any], Sequence[Any] | None, bool]:
    """(samples, outs, whether the caller gave lists)"""
    if not isinstance(input, SEQUENCES):
        return [input], None if out is None else [out], False
    if out is not None and not isinstance(out, SEQUENCES):
        raise TypeError(f"out is a {type(out).__name__} but input is a list; pass a list.")
    if out is not None and len(out) != len(input):
        raise ValueError(f"out has {len(out)} items; pass one for each sample, {len(input)}.")
    return input, out, True


def are_plain(samples: Sequence[Any], outs: Sequence[Any] | None) -> bool:
    """Whether these are all plain tensors, in a plain eager call."""
    tensors = samples if outs is None else [*samples, *outs]
    return all_run_directly(tensors) and type(None) not in map(type, tensors)


def stage_filter(
    call: FilterCall,
    samples: Sequence[Tensor],
    is_list: bool,
    outs: Sequence[Tensor] | None,
    direct: bool,
) -> tuple[FilterTask, Terms]:
    """Check everything, and make the taps."""
    first = samples[0]
    if not direct or len(samples) > 1:
        _check_samples(samples, is_list, direct)
    settings = (call.layout, call.padding_mode, call.out_dtype, first.dim(), first.dtype, is_list)
    is_hashable = direct and _is_constant(settings[:2]) and isinstance(call.out_dtype, _DTYPE)
    task = (_cached_task if is_hashable else _read_task)(*settings)
    if CHANNEL in task.places[:-1] and _is_channels_last(first, task.places):
        task = task._replace(channels_last=True)

    count = first.shape[task.places.index(SAMPLE)] if SAMPLE in task.places else len(samples)
    extent = Extent(count, len(task.modes), sum_dtype(first.dtype, task.dtype), first.device)
    if direct and _is_constant(call.parameters):
        terms = _cached_terms(call.name, extent, *call.parameters)
    else:
        terms = FILTERS[call.name](extent, *call.parameters)
    if outs is not None:
        _check_outs(outs, samples, task.dtype, terms.taps, direct)
    return task, terms


def batches(
    task: FilterTask, samples: Sequence[Tensor], outs: Sequence[Tensor] | None
) -> tuple[Batch, Batch, bool]:
    """(sources, targets, whether a target may overlap any other tensor)"""
    sources = Batch.of(samples, task.places)
    if outs is None:
        return sources, sources.empty_like(task.dtype, task.order), False
    targets = Batch.of(outs, task.places)
    if len(samples) == 1:
        return sources, targets, may_overlap(outs[0], samples[0])
    # In the order of their addresses, no target may start before an earlier tensor stops, nor
    # any tensor before an earlier target stops.
    starts = np.concatenate([sources.addresses, targets.addresses])
    stops = starts + np.concatenate([_spanned_bytes(sources), _spanned_bytes(targets)])
    order = starts.argsort()
    order = order[(stops > starts)[order]]
    starts, stops, is_target = starts[order], stops[order], order >= len(samples)
    any_stop, target_stop = np.maximum.accumulate([stops, stops * is_target], axis=1)[:, :-1]
    return (
        sources,
        targets,
        bool((starts[1:] < np.where(is_target[1:], any_stop, target_stop)).any()),
    )


def _spanned_bytes(batch: Batch) -> Any:
    cells = ((batch.shapes - 1) * batch.strides).sum(1) + 1
    return cells * batch.shapes.all(1) * batch.dtype.itemsize


def _all_alike(tensors: Sequence[Tensor], *attributes: str) -> bool:
    return all(len(set(map(attrgetter(name), tensors))) == 1 for name in attributes)


def _check_samples(samples: Sequence[Tensor], is_list: bool, direct: bool) -> None:
    if direct and _all_alike(samples, "dtype", "device", "ndim"):
        return
    for index, sample in enumerate(samples):
        name = f"input[{index}]" if is_list else "input"
        arguments.check_tensor(name, sample)
        check_alike(name, sample, "input[0]", samples[0])
        if sample.dim() != samples[0].dim():
            raise ValueError(
                f"{name} has {sample.dim()} axes but input[0] has {samples[0].dim()}; "
                "pass samples of one layout."
            )


def _check_outs(
    outs: Sequence[Tensor],
    samples: Sequence[Tensor],
    dtype: torch.dtype,
    taps: Tensor,
    direct: bool,
) -> None:
    device = samples[0].device
    suspects = list(zip(outs, samples, strict=True))
    if (
        direct
        and len(outs) > 1
        and _all_alike(outs, "dtype", "device")
        and list(map(Tensor.size, outs)) == list(map(Tensor.size, samples))
        and not any_records_derivatives([*outs, *samples])
    ):
        suspects = suspects[:1]  # it stands for all
    for out, sample in suspects:
        check_out(out, tuple(sample.shape), sample, taps)
        if out.dtype != dtype:
            raise TypeError(
                f"out is {out.dtype} but the result is {dtype}; pass out_dtype={out.dtype} too."
            )
        if out.device != device:
            raise ValueError(f"out is on {out.device}; pass one on the input's device, {device}.")
    for out in outs if direct else ():
        check_writable(out)


def _read_task(
    layout: Any, padding_mode: Any, out_dtype: Any, axes: int, dtype: torch.dtype, is_list: bool
) -> FilterTask:
    letters = _read_layout(layout, axes, is_list)
    filtered = [letter for letter in letters if letter not in _UNFILTERED]
    first = AXES - len(filtered)
    places = [_UNFILTERED[a] if a in _UNFILTERED else first + filtered.index(a) for a in letters]
    result_dtype = dtype if out_dtype is None else _torch_dtype(out_dtype)
    for name, given in (("input is ", dtype), ("out_dtype=", result_dtype)):
        if given not in DTYPES:
            names = ", ".join([str(known).removeprefix("torch.") for known in DTYPES])
            raise TypeError(f"{name}{given!r}, which filters do not take; use one of {names}.")
    modes = arguments.padding_modes(padding_mode, len(filtered))
    return FilterTask(tuple(places), modes, result_dtype, False, (0,) * len(filtered))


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


def _is_channels_last(sample: Tensor, places: tuple[int, ...]) -> bool:
    axes = [places.index(place) for place in (CHANNEL, *range(DEPTH, AXES)) if place in places]
    shape, strides = [sample.shape[axis] for axis in axes], [sample.stride(axis) for axis in axes]
    return is_channels_last([1, *shape], [shape[1] * strides[1], *strides])


def _is_constant(values: tuple[Any, ...]) -> bool:
    """Whether they can key a cache; tensors cannot, since their values change."""
    return all(
        type(value) in _CONSTANTS or (type(value) is tuple and _is_constant(value))
        for value in values
    )


_DTYPE = (torch.dtype, type(None))
_cached_task = functools.lru_cache(maxsize=CAPACITY)(_read_task)


@functools.lru_cache(maxsize=256, typed=True)
def _cached_terms(name: str, extent: Extent, *parameters: Any) -> Terms:
    with torch.inference_mode(False):  # a later call may save the taps for backward
        return FILTERS[name](extent, *parameters)
