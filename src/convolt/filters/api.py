"""Separable filters: any windows, a Gaussian blur, and a Laplacian."""

# The kind of array that comes back is known only at run time.
# mypy: warn-return-any=False

import functools
import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter, countOf
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from convolt.compat.private import in_forward_mode
from convolt.core import arguments
from convolt.core.algorithm import Problem, Program
from convolt.core.arguments import Array, PaddingMode, check_out, check_writable
from convolt.core.devices import describe
from convolt.core.dispatch import all_run_directly, any_records_derivatives, runs_directly
from convolt.core.foreign import run_on_others
from convolt.core.layouts import Layout
from convolt.core.options import Options, current_options
from convolt.core.plans import NO_ALGORITHM, Plan
from convolt.core.views import is_channels_last
from convolt.filters import taps
from convolt.filters.op import filter_by_operator, filter_directly
from convolt.filters.problem import (
    ALL_DTYPES,
    AXES,
    CHANNEL,
    DEPTH,
    FRAME,
    SAMPLE,
    Tensors,
    Terms,
    acc_dtype,
)
from convolt.filters.select import FilterTask, bind, execute
from convolt.filters.taps import SEQUENCES, Extent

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


# Each takes an `Extent`, and then the public function's parameters of the same names.
FILTERS: dict[str, Callable[..., Terms]] = {
    "separable_filter": taps.separable,
    "gaussian_blur": taps.gaussian,
    "laplacian": taps.laplacian,
}

_UNFILTERED = {"N": SAMPLE, "F": FRAME, "C": CHANNEL}
_CONSTANTS = {int, float, bool, type(None)}


class FilterCall(NamedTuple):
    """A call's arguments other than `input` and `out`, unchecked."""

    name: str
    parameters: tuple[Any, ...]
    layout: Any
    padding_mode: Any
    out_dtype: Any


def call_filter(input: Any, out: Any, call: FilterCall) -> Any:
    samples, outs, is_list = _listed(input, out)
    if not samples:
        return [] if out is None else out
    direct = _are_plain(samples, outs)
    result = None if direct else run_on_others(call_filter, ("input", "out"), (input, out), call)
    if result is not None:
        return result

    task, terms = stage_filter(call, samples, is_list, outs, direct)
    direct = direct and runs_directly(terms.taps, intercepted=False)
    options = current_options()
    if outs is not None and direct and not in_forward_mode():
        execute(task, terms, options, samples, outs)
        torch.autograd.graph.increment_version(outs)  # our kernels write behind autograd's back
        return out
    results = (filter_directly if direct else filter_by_operator)(task, terms, options, samples)
    if outs is None:
        return list(results) if is_list else results[0]
    for target, result in zip(outs, results, strict=True):
        target.copy_(result)
    return out


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Any]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    parameters = tuple(map(given.get, list(inspect.signature(FILTERS[name]).parameters)[1:]))
    call = FilterCall(name, parameters, *map(given.get, FilterCall._fields[2:]))
    samples, outs, is_list = _listed(given["input"], given["out"])
    if not samples:
        nothing = Problem(device=describe(torch.device("cpu")))
        return Plan(nothing, Options(), (), NO_ALGORITHM, Program(list)), []
    task, terms = stage_filter(call, samples, is_list, outs, _are_plain(samples, outs))
    plan, _ = bind(task, terms, current_options(), samples, outs, fresh=False)
    shapes = [tuple(sample.shape) for sample in samples]
    return plan, shapes if is_list else shapes[0]


def stage_filter(
    call: FilterCall, samples: Tensors, is_list: bool, outs: Tensors | None, direct: bool
) -> tuple[FilterTask, Terms]:
    """Check everything, and make the taps."""
    first = samples[0]
    if not direct or len(samples) > 1:
        _check_samples(samples, is_list, direct)
    dtype, read = result_dtype(first.dtype, call.out_dtype), _cached_task if direct else _read_task
    task = _in_order_of(first, read(dtype, first.dim(), is_list, (call.layout, call.padding_mode)))

    count = first.shape[task.places.index(SAMPLE)] if SAMPLE in task.places else len(samples)
    extent = Extent(count, len(task.modes), acc_dtype(first.dtype, dtype), first.device, direct)
    if direct and (types := _constant_types(call.parameters)):
        terms = _cached_terms(call.name, extent, call.parameters, types)
    else:
        terms = FILTERS[call.name](extent, *call.parameters)
    if outs is not None:
        _check_outs(outs, samples, dtype, terms, direct)
    return task, terms


def _listed(input: Any, out: Any) -> tuple[Sequence[Any], Sequence[Any] | None, bool]:
    """(samples, outs, whether the caller gave lists)"""
    if not isinstance(input, SEQUENCES):
        return [input], None if out is None else [out], False
    if out is not None and not isinstance(out, SEQUENCES):
        raise TypeError(f"out is a {type(out).__name__} but input is a list; pass a list.")
    if out is not None and len(out) != len(input):
        raise ValueError(f"out has {len(out)} items; pass one for each sample, {len(input)}.")
    return input, out, True


def _are_plain(samples: Sequence[Any], outs: Sequence[Any] | None) -> bool:
    """Whether these are all plain tensors, in a plain eager call."""
    lists = [samples] if outs is None else [samples, outs]
    # Only among three or fewer does None pass for an absent operand.
    return all(
        all_run_directly(each, alike=True) and type(None) not in map(type, each[:3])
        for each in lists
    )


def _check_samples(samples: Tensors, is_list: bool, direct: bool) -> None:
    if direct and _all_alike(samples, "dtype", "device", "ndim"):
        return
    for index, sample in enumerate(samples):
        name = f"input[{index}]" if is_list else "input"
        arguments.check_tensor(name, sample)
        arguments.check_alike(name, sample, "input[0]", samples[0])
        if sample.dim() != samples[0].dim():
            raise ValueError(
                f"{name} has {sample.dim()} axes but input[0] has {samples[0].dim()}; "
                "pass samples of one layout."
            )


def _check_outs(
    outs: Tensors, samples: Tensors, dtype: torch.dtype, terms: Terms, direct: bool
) -> None:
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
        check_out(out, tuple(sample.shape), sample, terms.taps)
        arguments.check_result_dtype(out, dtype)
        arguments.check_device("out", out, "input", sample)
    for out in outs if direct else ():
        check_writable(out)


def _all_alike(tensors: Tensors, *attributes: str) -> bool:
    getters = map(attrgetter, attributes)
    return all(countOf(map(get, tensors), get(tensors[0])) == len(tensors) for get in getters)


def result_dtype(dtype: torch.dtype, out_dtype: Any) -> torch.dtype:
    if isinstance(out_dtype, (np.dtype, type)):  # CuPy and JAX name their dtypes as NumPy does
        out_dtype = getattr(torch, np.dtype(out_dtype).name, out_dtype)
    result = dtype if out_dtype is None else out_dtype
    for name, given in (("input is ", dtype), ("out_dtype=", result)):
        if given not in ALL_DTYPES:
            names = ", ".join([str(known).removeprefix("torch.") for known in ALL_DTYPES])
            raise TypeError(f"{name}{given!r}, which filters do not take; use one of {names}.")
    return result


def _read_task(dtype: torch.dtype, axes: int, is_list: bool, settings: Any) -> FilterTask:
    layout, padding_mode = settings
    letters = _read_layout(layout, axes, is_list)
    filtered = [letter for letter in letters if letter not in _UNFILTERED]
    first = AXES - len(filtered)
    places = [_UNFILTERED[a] if a in _UNFILTERED else first + filtered.index(a) for a in letters]
    modes = arguments.padding_modes(padding_mode, len(filtered))
    return FilterTask(tuple(places), modes, dtype, False, (0,) * len(filtered))


_cached_task = arguments.cached_by_settings(_read_task)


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
    if is_list and "N" in letters:
        raise ValueError(
            f"layout={layout!r} has N, but a list's layout names the axes of one sample; "
            "use F for an axis whose images share their parameters."
        )
    return letters


def _in_order_of(sample: Tensor, task: FilterTask) -> FilterTask:
    """Results are channels-last if the first sample is, and contiguous otherwise."""
    places = task.places
    if CHANNEL not in places[:-1]:
        return task
    axes = [places.index(place) for place in (CHANNEL, *range(DEPTH, AXES)) if place in places]
    shape, strides = [sample.shape[axis] for axis in axes], [sample.stride(axis) for axis in axes]
    if is_channels_last([1, *shape], [shape[1] * strides[1], *strides]):
        return task._replace(channels_last=True)
    return task


def _constant_types(values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None unless the values can key a cache; tensors cannot, since they change.

    The types complete such a key: 3.0 and True equal ints that are valid where they are not. Lists
    are left out, unlike in `cached_by_settings`, since their values tend to be new at each call.
    """
    types: tuple[Any, ...] = tuple(map(type, values))
    if _CONSTANTS.issuperset(types):
        return types
    types = tuple([_constant_types(v) if type(v) is tuple else type(v) for v in values])
    return types if all(type(each) is tuple or each in _CONSTANTS for each in types) else None


@functools.lru_cache(maxsize=256)
def _cached_terms(name: str, extent: Extent, parameters: tuple[Any, ...], _types: object) -> Terms:
    with torch.inference_mode(False):  # a later call may save the taps for backward
        return FILTERS[name](extent, *parameters)
