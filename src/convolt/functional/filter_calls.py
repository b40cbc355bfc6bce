"""The one route from a public filter to a result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.algorithms.filters.base import sum_dtype
from convolt.algorithms.filters.batches import SAMPLE
from convolt.algorithms.filters.terms import Terms
from convolt.compat.private import in_forward_mode
from convolt.functional import filter_gaussians, filter_windows
from convolt.functional.filter_parameters import Extent
from convolt.functional.filter_samples import are_plain, batches, check_outs, check_samples, listed
from convolt.functional.filter_tasks import in_order_of, read_task
from convolt.ops.filters import filter_by_operator, filter_directly
from convolt.ops.routing import runs_directly
from convolt.planning.cache import CAPACITY
from convolt.planning.filters import FilterTask, execute
from convolt.planning.options import current_options
from convolt.runtime.foreign import call_with_tensors, holds_foreign

# Each takes an `Extent`, and then the public function's parameters of the same names.
FILTERS: dict[str, Callable[..., Terms]] = {
    "separable_filter": filter_windows.separable,
    "gaussian_blur": filter_gaussians.gaussian,
    "laplacian": filter_windows.laplacian,
}

_CONSTANTS = {int, float, bool, str, torch.dtype, type(None)}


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
        check_samples(samples, is_list, direct)
    settings = (call.layout, call.padding_mode, call.out_dtype, first.dim(), first.dtype, is_list)
    is_hashable = direct and _constant_types(settings[:3])
    task = in_order_of(first, (_cached_task if is_hashable else read_task)(*settings))

    count = first.shape[task.places.index(SAMPLE)] if SAMPLE in task.places else len(samples)
    sums = sum_dtype(first.dtype, task.dtype)
    extent = Extent(count, len(task.modes), sums, first.device, direct)
    if direct and (types := _constant_types(call.parameters)):
        terms = _cached_terms(call.name, extent, call.parameters, types)
    else:
        terms = FILTERS[call.name](extent, *call.parameters)
    if outs is not None:
        check_outs(outs, samples, task.dtype, terms.taps, direct)
    return task, terms


def _constant_types(values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None unless the values can key a cache; tensors cannot, since they change.

    The types complete such a key: 3.0 and True equal ints that are valid where they are not.
    """
    types: tuple[Any, ...] = tuple(map(type, values))
    if _CONSTANTS.issuperset(types):
        return types
    types = tuple([_constant_types(v) if type(v) is tuple else type(v) for v in values])
    return types if all(type(each) is tuple or each in _CONSTANTS for each in types) else None


_cached_task = functools.lru_cache(maxsize=CAPACITY)(read_task)


@functools.lru_cache(maxsize=256)
def _cached_terms(name: str, extent: Extent, parameters: tuple[Any, ...], _types: object) -> Terms:
    with torch.inference_mode(False):  # a later call may save the taps for backward
        return FILTERS[name](extent, *parameters)
