"""Warm calls: one look-up gives what an earlier call of the same kind was bound to.

A call that has been checked and planned is remembered with a guard on its tensors and on torch's
state. The next that passes the guard skips the checks, since they would find the same.
"""

import marshal
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import repeat
from operator import call, is_, itemgetter, mod, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import cudnn_enabled, in_function_mode, saving_hooks
from convolt.core.dispatch import PLAIN_TYPES
from convolt.core.options import current_options
from convolt.core.views import ALIGNMENT

# Of marshal. Later ones also encode which objects are shared, so equal settings could differ.
FORMAT = 2

_MOST_KEYS = 8192
_MOST_VARIANTS = 32  # of one key: other weights, memory orders, dtypes and switches

_grad_enabled, _address = torch.is_grad_enabled, Tensor.data_ptr


class Bound(NamedTuple):
    """A call whose checks and choices have all been made."""

    run: Callable[..., Any]  # takes the call's tensors
    is_torchs: bool = False  # whether a layer had better run its original code
    plan: Any = None  # of the result
    is_stateless: bool = False  # whether `run` is torch's, and right whatever the switches say
    stage: Any = None  # the `Stage` by which `run` can share its autograd node


Guard = Callable[..., bool]  # takes a call's tensors, less those that are None

_variants: dict[tuple[Any, ...], tuple[tuple[Guard, Bound], ...]] = {}


def choosing_state() -> tuple[object, ...]:
    """What decides between torch and our kernels, besides the tensors."""
    return current_options(), _grad_enabled(), cudnn_enabled(), saving_hooks(True) is None


def picking(places: Sequence[int]) -> Callable[[Any], Any]:
    """`itemgetter`, which also gives a sequence for one place or none."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


def guard_of_plans(tensors: Sequence[Tensor]) -> Guard:
    """For all that a call's checks and plans depend on, if its tensors run directly."""
    first, fits = tensors[0], _guard_of(tensors)
    questions: list[Callable[[], object]] = [
        choosing_state,
        in_function_mode,
        private.forward_mode_level,
        private.deterministic,
        private.cudnn_deterministic,
    ]
    if private.autocast_enabled():
        questions.append(partial(torch.get_autocast_dtype, "cuda" if first.is_cuda else "cpu"))
    if first.is_cpu and first.dim() == 5:  # they decide which of torch's kernels sets the order
        questions += private.onednn_enabled, torch.get_num_threads
    if first.is_cuda and any(each.dtype is torch.float32 for each in tensors):
        questions.append(partial(private.float32_precision, "cuda", "conv"))
    if first.is_cuda and "tune=True" in current_options():
        questions.append(torch.cuda.is_current_stream_capturing)
    answers, offsets = [*map(call, questions)], [each.data_ptr() % ALIGNMENT for each in tensors]
    is_aligned = not any(offsets)

    def guard(*tensors: Any) -> bool:
        if not fits(*tensors) or [*map(call, questions)] != answers:
            return False
        if is_aligned:
            return not reduce(or_, map(_address, tensors)) % ALIGNMENT
        return offsets == [*map(mod, map(_address, tensors), repeat(ALIGNMENT))]

    return guard


def _guard_of_choice(tensors: Sequence[Tensor]) -> Guard:
    """For a call that goes to torch. The options are in its key."""
    fits, records = _guard_of(tensors), _grad_enabled()
    return lambda *given: fits(*given) and _grad_enabled() is records and cudnn_enabled()


def _guard_of(tensors: Sequence[Tensor]) -> Guard:
    """Torch's guard takes each tensor once, and in `conv(x) + x` one has two places."""
    firsts: dict[int, int] = {}
    places = [firsts.setdefault(id(each), place) for place, each in enumerate(tensors)]
    distinct = [*firsts.values()]
    fits = private.guard_of([tensors[place] for place in distinct])
    if distinct == places:
        return fits

    def guard(*given: Any) -> bool:
        is_alike = all(map(is_, given, map(given.__getitem__, places)))
        return is_alike and fits(*map(given.__getitem__, distinct))

    return guard


def recall(settings: Any, tensors: Sequence[Any]) -> Bound | None:
    """`settings` must tell which function is called, and which of its tensors are present.

    They are encoded, since a list may change, and 2.0 and True equal ints but may be invalid.
    """
    if type(tensors[0]) not in PLAIN_TYPES or in_function_mode():
        return None
    try:
        key = marshal.dumps(settings, FORMAT), tensors[0].shape, len(tensors), current_options()
    except (ValueError, RuntimeError):  # a setting is not built in, or a nested tensor has no shape
        return None
    for guard, bound in _variants.get(key, ()):
        if guard(*tensors):
            return bound
    return None


def remember(settings: Any, tensors: Sequence[Tensor], bound: Bound) -> None:
    """For tensors that run directly."""
    guard = _guard_of_choice(tensors) if bound.is_stateless else guard_of_plans(tensors)
    if not (is_built_in(settings) and guard(*tensors)):
        return
    if len(_variants) >= _MOST_KEYS:
        forget()
    key = marshal.dumps(settings, FORMAT), tensors[0].shape, len(tensors), current_options()
    _variants[key] = (guard, bound), *_variants.get(key, ())[: _MOST_VARIANTS - 1]


def forget() -> None:
    _variants.clear()


def is_built_in(value: object) -> bool:
    """Whether marshal's encoding identifies it. That of NumPy's numbers is just their bytes."""
    if type(value) is tuple or type(value) is list:
        return all(map(is_built_in, value))
    return value is None or type(value) in (int, bool, str, float)
