"""Warm calls: one look-up gives what an earlier call of the same kind was bound to.

A call that has been checked and planned is remembered with a guard on its tensors. The next that
passes the guard skips the checks, since they would find the same.
"""

import marshal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import autocast_enabled, cudnn_enabled, in_function_mode
from convolt.core.dispatch import PLAIN_TYPES, switches
from convolt.core.options import current_options
from convolt.core.views import ALIGNMENT

# Of marshal. Later ones also encode which objects are shared, so equal settings could differ.
FORMAT = 2

_MOST_KEYS = 8192
_MOST_VARIANTS = 32  # of one key: other weights, memory orders and dtypes

_grad_enabled = torch.is_grad_enabled


class Bound(NamedTuple):
    """A call whose checks and choices have all been made."""

    run: Callable[..., Any]  # takes the call's tensors
    is_torchs: bool = False  # whether a layer had better run its original code
    plan: Any = None  # of the result


class _Variant(NamedTuple):
    fits: Callable[..., bool]
    state: list[Any]
    bound: Bound


_variants: dict[tuple[Any, ...], tuple[_Variant, ...]] = {}


def recall(settings: Any, tensors: Sequence[Any], has_original: bool = False) -> Bound | None:
    """`settings` must tell which function is called, and which of its tensors are present.

    A layer's original code is right in any state, so one that `has_original` skips some checks.
    """
    if type(tensors[0]) not in PLAIN_TYPES or in_function_mode():
        return None
    try:
        key = _key(settings, tensors)
    except (ValueError, RuntimeError):  # a setting is not built in, or a nested tensor has no shape
        return None
    for fits, state, bound in _variants.get(key, ()):
        if fits(*tensors) and ((has_original and bound.is_torchs) or state == _state(tensors)):
            return bound
    return None


def remember(settings: Any, tensors: Sequence[Tensor], bound: Bound) -> None:
    """For tensors that run directly."""
    if not is_built_in(settings) or not (fits := private.guard_of(tensors))(*tensors):
        return
    if len(_variants) >= _MOST_KEYS:
        forget()
    key = _key(settings, tensors)
    others = _variants.get(key, ())[1 - _MOST_VARIANTS :]
    _variants[key] = (*others, _Variant(fits, _state(tensors), bound))


def forget() -> None:
    _variants.clear()


def is_built_in(value: object) -> bool:
    """Whether marshal's encoding identifies it. That of NumPy's numbers is just their bytes."""
    if type(value) is tuple or type(value) is list:
        return all(map(is_built_in, value))
    return value is None or type(value) in (int, bool, str, float)


def _key(settings: Any, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Encoded, since a list may change, and 2.0 and True equal ints but may be invalid."""
    return (
        marshal.dumps(settings, FORMAT),
        tensors[0].shape,
        len(tensors),
        current_options(),
        private.may_recompute() if _grad_enabled() else None,
        cudnn_enabled(),
    )


def _state(tensors: Sequence[Tensor]) -> list[Any]:
    """What the guard does not see."""
    first = tensors[0]
    state: list[Any] = switches(first, current_options())
    state.append(private.in_forward_mode())
    if autocast_enabled():
        state.append(torch.get_autocast_dtype("cuda" if first.is_cuda else "cpu"))
    for tensor in tensors:
        state.append(tensor.data_ptr() % ALIGNMENT)
    return state
