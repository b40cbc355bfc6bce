"""Runs a model's own `causal_conv1d_update` as one launch.

Models carry a function of that name for when the package is absent. It takes a dozen of torch's
calls, and a step of decoding waits for the host. The name only makes it a candidate: like a norm,
it is run once on a tiny input, and taken if it computes what ours does.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.causal import checks, op, reference
from convolt.causal.api import is_wanted
from convolt.causal.problem import StepTerms
from convolt.compat import private
from convolt.core import arguments, warm
from convolt.core.dispatch import all_run_directly, any_records_derivatives, tensors_among
from convolt.core.warm import Bound

_CONV1D = torch.conv1d
_REQUIRED = inspect.Parameter.empty
_LATER_PARAMETERS = [
    ("conv_state", _REQUIRED),
    ("weight", _REQUIRED),
    ("bias", None),
    ("activation", None),
]
_PROBED = 2, 3  # sequences and channels
_numbers = itertools.count()


def may_update(function: FunctionType) -> bool:
    """Whether it has the package's name and first parameters. Models rename the input."""
    if function.__name__ != "causal_conv1d_update":
        return False
    later = [*inspect.signature(function, follow_wrapped=False).parameters.values()][1:]
    is_plain = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in later)
    return is_plain and [(each.name, each.default) for each in later] == _LATER_PARAMETERS


def in_one_launch(function: FunctionType, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    number = next(_numbers)  # an id could pass to another function

    def update(
        x: Any, conv_state: Any, weight: Any, bias: Any = None, activation: Any = None
    ) -> Any:
        terms: Any = StepTerms(x, conv_state, weight, bias)
        key, present = ("helper", number, activation), terms[: 3 if bias is None else 4]
        bound = warm.recall(key, present)
        if not bound and (bound := _bind(function, terms, activation)):
            warm.remember(key, present, bound)
        return bound.run(*terms) if bound else otherwise(x, conv_state, weight, bias, activation)

    @functools.wraps(function)
    def helper(*args: Any, **kwargs: Any) -> Any:
        return (update if args and F.conv1d is _CONV1D else otherwise)(*args, **kwargs)

    return helper


def _bind(function: FunctionType, terms: StepTerms[Any], activation: Any) -> Bound | None:
    """For one token in one dtype, where the function's casts and memory order cannot differ."""
    x, state, weight, bias = terms[:4]
    tensors = tensors_among(terms)
    if not (isinstance(x, Tensor) and all_run_directly(tensors) and is_wanted(x.device, x.dtype)):
        return None
    if private.autocast_enabled() or any_records_derivatives(tensors):
        return None
    try:
        name = checks.activation_of(activation)
        checks.check_step(terms)
        arguments.check_writable(state)
    except (TypeError, ValueError):  # the function has its own answer
        return None
    if x.shape[2:] != (1,) or any(each.dtype != x.dtype or not each.numel() for each in tensors):
        return None
    sizes = state.shape[2], weight.shape[1], bias is not None
    is_same = isinstance(activation, str | None) and _agrees(function, activation, x.dtype, *sizes)
    return op.bind_update(name, terms) if is_same else None


@functools.lru_cache(maxsize=256)
def _agrees(
    function: FunctionType,
    activation: str | None,
    dtype: torch.dtype,
    held: int,
    width: int,
    has_bias: bool,
) -> bool:
    """Tried on the CPU, with quarters whose sums are exact, so only the activation rounds."""
    seeded = torch.Generator().manual_seed(0)
    shapes = (*_PROBED, 1), (*_PROBED, held), (_PROBED[1], width), _PROBED[1:]
    x, state, weight, bias = (
        ((torch.randint(6, each, generator=seeded, device="cpu") - 2.5) / 2).to(dtype)
        for each in shapes
    )
    terms = StepTerms(x, state, weight, bias if has_bias else None)
    expected = reference.updated(terms, checks.activation_of(activation))
    try:
        found = function(*terms[:4], activation), state
        rounding = 4 * torch.finfo(dtype).eps
        wanted = [each.to(dtype) for each in expected]
        torch.testing.assert_close(found, wanted, rtol=rounding, atol=rounding)
    except Exception:  # it may need a GPU, or the model's own sizes
        return False
    return True
