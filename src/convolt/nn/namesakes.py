"""Runs a model's own `causal_conv1d_fn` or `causal_conv1d_update` as one launch.

Models carry functions of those names for when the package is absent. Each takes up to a dozen of
torch's calls, in steps that often wait for the host. The name only makes it a candidate: like a
norm, it is run once on a tiny input, and taken if it computes what ours does.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.causal import checks, op, reference
from convolt.causal.algorithms import Output
from convolt.causal.api import SHORT, is_wanted
from convolt.causal.problem import StepTerms, Terms
from convolt.compat import private
from convolt.core import arguments, warm
from convolt.core.dispatch import (
    all_run_directly,
    any_records_derivatives,
    autocast_dtype,
)
from convolt.core.warm import Bound

_CONV1D = torch.conv1d
_REQUIRED = inspect.Parameter.empty
_FILTER = {"weight": _REQUIRED, "bias": None, "activation": None}
# With their defaults, after the input, which models rename.
_PARAMETERS = {
    "causal_conv1d_fn": _FILTER,
    "causal_conv1d_update": {"conv_state": _REQUIRED, **_FILTER},
}
_SEQUENCES, _CHANNELS = 2, 3  # of a trial
_MOST_CALLS = 4  # that a function remembers, for layers of several widths

_Function = Callable[..., Any]


class _Call(NamedTuple):
    activation: str | None
    tensors: int
    fits: warm.Guard
    run: _Function


def in_one_launch(function: FunctionType, twin: _Function, channels_last: bool) -> _Function:
    """The twin, unless the function has one of the package's names, and its first parameters.

    Within a model, Python runs from a cold cache and takes several times as long as in a loop. So
    this keeps its own last calls, which saves the steps of `warm.recall`.
    """
    if (defaults := _PARAMETERS.get(function.__name__)) is None:
        return twin
    later = [*inspect.signature(function).parameters.values()][1 : 1 + len(defaults)]
    named = [(each.name, each.default) for each in later if each.kind is each.POSITIONAL_OR_KEYWORD]
    if named != [*defaults.items()]:
        return twin
    names, updates = ("", *defaults), "conv_state" in defaults
    bind = _bind_update if updates else functools.partial(_bind, channels_last=channels_last)
    absent, known = (None,) * (len(Terms._fields) - len(defaults)), tuple[_Call, ...]()

    @functools.wraps(function)
    def namesake(*args: Any, **kwargs: Any) -> Any:
        nonlocal known
        others = names[len(args) :]
        if len(args) > len(names) or kwargs.keys() - others or F.conv1d is not _CONV1D:
            return twin(*args, **kwargs)
        operands: list[Any] = [*args, *map(kwargs.get, others)]
        activation = operands.pop()
        tensors = operands[:-1] if operands[-1] is None else operands
        for call in known:
            if (
                call.activation is activation
                and call.tensors == len(tensors)
                and call.fits(*tensors)
            ):
                break
        else:
            if not (bound := bind(function, tensors, activation)):
                return twin(*args, **kwargs)
            call = _Call(activation, len(tensors), warm.guard_of_plans(tensors), bound.run)
            known = call, *known[: _MOST_CALLS - 1]
        result = call.run(*operands, *absent)
        return result if updates else result[0]

    return namesake


def _bind(
    function: FunctionType, tensors: list[Any], activation: Any, channels_last: bool
) -> Bound | None:
    """Where the input has the dtype to compute in, so that no cast of the function's can matter."""
    if not _may_take(tensors, activation):
        return None
    terms = Terms(*tensors)
    try:
        name = checks.activation_of(activation)
        checks.count_states(terms, None, False)
    except (TypeError, ValueError):  # the function has its own answer
        return None
    dtype, width = terms.x.dtype, terms.weight.shape[1]
    if width > SHORT or any(autocast_dtype(each) is not dtype for each in tensors):
        return None
    if not _convolves_alike(function, activation, width, *(each.dtype for each in tensors)):
        return None
    return op.bind(Output(name, dtype, channels_last), terms)


def _bind_update(function: FunctionType, tensors: list[Any], activation: Any) -> Bound | None:
    """For one token in one dtype, where the function's casts and memory order cannot differ."""
    if not _may_take(tensors, activation):
        return None
    if private.autocast_enabled() or any_records_derivatives(tensors):
        return None
    terms = StepTerms(*tensors)
    try:
        name = checks.activation_of(activation)
        checks.check_step(terms)
        arguments.check_writable(terms.conv_state)
    except (TypeError, ValueError):
        return None
    if terms.x.shape[2:] != (1,) or any(each.dtype != terms.x.dtype for each in tensors):
        return None
    sizes = terms.conv_state.shape[2], terms.weight.shape[1]
    if not _updates_alike(function, activation, *sizes, *(each.dtype for each in tensors)):
        return None
    return op.bind_update(name, terms)


def _may_take(tensors: list[Any], activation: Any) -> bool:
    return (
        isinstance(activation, str | None)
        and all(isinstance(each, Tensor) for each in tensors)
        and is_wanted(tensors[0].device, tensors[0].dtype)
        and all_run_directly(tensors)
        and all(each.numel() for each in tensors)
    )


# The trials


@functools.lru_cache(maxsize=256)
def _convolves_alike(
    function: FunctionType, activation: str | None, width: int, *dtypes: torch.dtype
) -> bool:
    """In its gradients too."""

    def results(compute: Callable[[Terms[Tensor]], Tensor]) -> list[Tensor]:
        shapes = (_SEQUENCES, _CHANNELS, width + 2), (_CHANNELS, width), (_CHANNELS,)
        leaves = [each.requires_grad_() for each in _quarters(shapes, dtypes)]
        output = compute(Terms(*leaves))
        return [output, *torch.autograd.grad(output, leaves, leaves[0].detach().flip(2) / 4)]

    def exact(terms: Terms[Tensor]) -> Tensor:
        return reference.convolved(terms, checks.activation_of(activation))[0].to(dtypes[0])

    return _agree(lambda: results(lambda t: function(*t[:3], activation)), lambda: results(exact))


@functools.lru_cache(maxsize=256)
def _updates_alike(
    function: FunctionType, activation: str | None, held: int, width: int, *dtypes: torch.dtype
) -> bool:
    lead = _SEQUENCES, _CHANNELS
    shapes = (*lead, 1), (*lead, held), (_CHANNELS, width), (_CHANNELS,)

    def found() -> list[Tensor]:
        terms = StepTerms(*_quarters(shapes, dtypes))
        return [function(*terms[:4], activation), terms.conv_state]

    def exact() -> list[Tensor]:
        terms, name = StepTerms(*_quarters(shapes, dtypes)), checks.activation_of(activation)
        return [each.to(dtypes[0]) for each in reference.updated(terms, name)]

    return _agree(found, exact)


def _quarters(shapes: tuple[tuple[int, ...], ...], dtypes: tuple[torch.dtype, ...]) -> list[Any]:
    """One for each dtype, on the CPU. Their sums are exact, so only the activation rounds."""
    seeded = torch.Generator().manual_seed(0)
    return [
        ((torch.randint(6, shape, generator=seeded, device="cpu") - 2.5) / 2).to(dtype)
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]


def _agree(found: Callable[[], list[Tensor]], exact: Callable[[], list[Tensor]]) -> bool:
    # A checkpoint would count what a trial saves, and miss it when it recomputes.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), private.without_autocast(), unseen:
            wanted = exact()
            rounding = max(4 * torch.finfo(wanted[0].dtype).eps, 1e-5)
            torch.testing.assert_close(found(), wanted, rtol=rounding, atol=rounding)
    except Exception:  # it may need a GPU, or the model's own sizes
        return False
    return True
