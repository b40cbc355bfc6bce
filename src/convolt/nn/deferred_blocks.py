"""Norms, upsampling and convolutions as placeholders, which take in the calls that follow them.

Between two of them a tensor passes channels-last, and in the dtype that the reader wants. Each
function here returns None for a call that it cannot defer, and that torch then runs.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from convolt.convolution.upsampled import upsampled_conv
from convolt.core import arguments
from convolt.core.dispatch import any_subclass, autocast_dtype, records_derivatives
from convolt.core.views import lies_last
from convolt.memory_order.api import reorder
from convolt.nn import calls, norm_calls
from convolt.nn.calls import PRECISION, SHARED_DTYPES, Call
from convolt.nn.deferred_frames import Cut
from convolt.nn.deferred_padding import Padded, with_own_padding
from convolt.nn.patterns import (
    NEAREST_MODES,
    drops_nothing,
    read_activation_call,
    scales_by_one,
    whole_factors,
)
from convolt.nn.placeholders import ByTorch, Deferred, Placeholders
from convolt.norm.api import normalize
from convolt.norm.problem import Normalization, Output, Over, Terms

_ADDITIONS = {torch.add: False, Tensor.add: False, Tensor.add_: True}  # whether in place


@dataclass(frozen=True)
class Normalized(Deferred):
    norm: Normalization
    terms: Terms[Tensor]
    dtype: torch.dtype

    @property
    def sources(self) -> Iterable[Tensor | None]:
        return self.terms

    def compute(self) -> Tensor:
        return self.compute_as(Output(self.dtype, self.channels_last))

    def compute_as(self, output: Output) -> Tensor:
        return normalize(self.norm, output, self.terms)

    def after(self, computed: Tensor) -> Deferred:
        return _reordered(computed, self.channels_last) if computed.dtype is self.dtype else self

    def activated(self, activation: str) -> Deferred | None:
        if self.norm.activation is not None:
            return None
        return replace(self, norm=self.norm._replace(activation=activation))


@dataclass(frozen=True)
class Convolved(Deferred):
    layer: Module
    call: Call
    history: Tensor | None = None
    residual: Tensor | None = None
    activation: str | None = None

    @property
    def sources(self) -> Iterable[Tensor | None]:
        return *self.call[:3], self.history, self.residual

    def compute(self) -> Tensor:
        terms = {"history": self.history, "residual": self.residual, "activation": self.activation}
        return calls.convolve_batch(self.layer, self.call, self.channels_last, **terms)  # type: ignore[arg-type]

    def compute_as(self, output: Output) -> Tensor:
        return replace(self, channels_last=output.channels_last).compute()

    def after(self, computed: Tensor) -> Deferred:
        return _reordered(computed, self.channels_last)

    def activated(self, activation: str) -> Deferred | None:
        return replace(self, activation=activation) if self.activation is None else None


@dataclass(frozen=True)
class Resampled(ByTorch):
    """The source upsampled by nearest neighbour, in a dtype that holds its values exactly."""

    factors: tuple[int, ...]


def _reordered(tensor: Tensor, channels_last: bool) -> Deferred:
    return ByTorch(channels_last, tensor, functools.partial(reorder, tensor, channels_last))


def convolve(
    placeholders: Placeholders, fuses: bool, layer: Module, rank: int, call: Call
) -> Tensor | None:
    """Unless it `fuses`, only deferred padding is taken in, and the result is computed at once."""
    input, weight, bias = call[:3]
    deferred = placeholders.look_up(input)
    if not (isinstance(deferred, Padded) or (fuses and placeholders.can_defer(input))):
        return None
    if not isinstance(weight, Tensor) or not rank + 2 == input.dim() == weight.dim():
        return None
    if any_subclass(weight, bias) or input.dtype not in SHARED_DTYPES:
        return None
    if records_derivatives(weight, bias):  # as in a replica, which lists no parameters
        return None
    placeholders.filled(weight)
    is_last = calls.result_is_channels_last(layer, call, placeholders.is_last(input))
    history = None
    if isinstance(deferred, Resampled) and (padding := _foldable_padding(deferred, layer, call)):
        settings = deferred.factors, padding, call.groups, is_last
        return upsampled_conv(deferred.source, weight, bias, *settings)
    if isinstance(deferred, Padded) and (merged := with_own_padding(deferred, call, rank)):
        call = call._replace(input=deferred.source, padding=merged[0], padding_mode=merged[1])
        history = deferred.history
        if history is not None and lies_last(call.input) and not lies_last(history):
            history = reorder(history, True)  # or the kernel would need a copy of both
    elif fuses:
        is_pointwise = weight.shape[2:].numel() == 1  # which is a matrix product in either order
        wanted = Output(autocast_dtype(input), placeholders.is_last(input) or not is_pointwise)
        call = call._replace(input=placeholders.read_as(input, wanted))
    else:
        return None
    convolved = Convolved(is_last, layer, call, history)
    if not fuses:
        return convolved.compute()
    return placeholders.new(convolved, call.input, calls.result_shape(call), autocast_dtype(input))


def _foldable_padding(resampled: Resampled, layer: Module, call: Call) -> tuple[int, ...] | None:
    """If the convolution can read the source, by way of folded weights."""
    rank, source = len(resampled.factors), resampled.source
    steps = (arguments.integers("stride", each, rank, 1) for each in (call.stride, call.dilation))
    if max(resampled.factors) == 1 or any(max(each) > 1 for each in steps):
        return None
    if call.padding_mode != "zeros" or isinstance(call.padding, str) or PRECISION in vars(layer):
        return None
    before, after = arguments.fixed_padding(call.padding, rank)
    if before != after or autocast_dtype(source) is not autocast_dtype(call.input):
        return None
    return before


def take_in(
    placeholders: Placeholders, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Any call but a convolution or its padding."""
    if func is norm_calls.call_norm:
        return _normalize(placeholders, *args[:2])
    if not (args and isinstance(args[0], Tensor)):
        return None
    input, deferred = args[0], placeholders.look_up(args[0])
    if func is functional.interpolate:
        return _upsample(placeholders, input, kwargs) if len(args) == 1 else None
    if func in _ADDITIONS and len(args) == 2 and not kwargs:
        return _add(placeholders, input, args[1], _ADDITIONS[func])
    if func is Tensor.float and len(args) == 1 and not kwargs:
        return _cast(placeholders, input, torch.float32)
    if deferred is None:
        return None
    if func is Tensor.type_as and len(args) == 2 and placeholders.can_defer(args[1]):
        return _cast(placeholders, input, args[1].dtype) if args[1].device == input.device else None
    if len(args) == 1 and drops_nothing(func, kwargs):
        return input
    if scales_by_one(func, args):
        is_copy = not (kwargs or isinstance(deferred, Cut))
        return placeholders.new(deferred, input, input.shape, input.dtype) if is_copy else None
    if len(args) == 1 and (activation := read_activation_call(func, kwargs)):
        return _replaced(placeholders, input, deferred.activated(activation.name), activation[1])
    return None


def _replaced(
    placeholders: Placeholders, tensor: Tensor, deferred: Deferred | None, in_place: bool
) -> Tensor | None:
    if deferred is None:
        return None
    if in_place:
        return placeholders.redefine(tensor, deferred)
    return placeholders.new(deferred, tensor, tensor.shape, tensor.dtype)


def _normalize(placeholders: Placeholders, module: Module, input: Any) -> Tensor | None:
    if not placeholders.can_defer(input):
        return None
    deferred = placeholders.look_up(input)
    if not isinstance(deferred, Convolved):
        input, deferred = placeholders.filled(input), None
    call = norm_calls.read_call(module, input, deferred.channels_last if deferred else None)
    if call is None or call.axis != 1 or call.form.norm.over is Over.BATCH:  # which writes
        return None
    if (terms := norm_calls.terms_of(call.reading, module, input)) is None:
        return None
    if records_derivatives(input, terms.weight, terms.bias):
        return None
    source = placeholders.read_as(input, Output(input.dtype, True))
    dtype, is_last = call.output
    normalized = Normalized(is_last, call.form.norm, terms._replace(input=source), dtype)
    return placeholders.new(normalized, input, input.shape, dtype)


def _add(placeholders: Placeholders, left: Tensor, right: Any, in_place: bool) -> Tensor | None:
    """The term that is a convolution adds the other. Of two, the larger one does."""

    def size_of(term: Any) -> int:
        deferred = placeholders.look_up(term)
        if not isinstance(deferred, Convolved):
            return 0
        is_open = deferred.residual is None and deferred.activation is None
        return deferred.call.weight.numel() if is_open else 0

    term, other = (left, right) if in_place or size_of(left) >= size_of(right) else (right, left)
    convolved = placeholders.look_up(term)
    if not (size_of(term) and isinstance(convolved, Convolved) and placeholders.can_defer(other)):
        return None
    if term is other or not calls.is_like_result(
        placeholders.filled(other), convolved.call, convolved.channels_last
    ):
        return None
    return _replaced(placeholders, term, replace(convolved, residual=other), in_place)


def _resampled(placeholders: Placeholders, input: Tensor) -> Resampled:
    deferred = placeholders.look_up(input)
    if isinstance(deferred, Resampled):
        return deferred
    source = placeholders.filled(input)
    return Resampled(placeholders.is_last(source), source, lambda: source, (1,) * (input.dim() - 2))


def _cast(placeholders: Placeholders, input: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Models widen a tensor for its upsampling, and narrow the result again."""
    if not placeholders.can_defer(input):
        return None
    if input.dtype is dtype:
        return input
    inner = _resampled(placeholders, input)
    if torch.promote_types(inner.source.dtype, dtype) is not dtype:
        return None
    cast = replace(inner, repeat=lambda: inner.compute().to(dtype))
    return placeholders.new(cast, input, input.shape, dtype)


def _upsample(placeholders: Placeholders, input: Tensor, settings: dict[str, Any]) -> Tensor | None:
    if not placeholders.can_defer(input) or settings.get("mode") not in NEAREST_MODES:
        return None
    interpolate: Callable[[Tensor], Tensor] = functools.partial(functional.interpolate, **settings)
    # An empty batch shows the result's size, its dtype under autocast, and any fault of the call.
    empty = interpolate(input.new_empty((0, *input.shape[1:])))
    if (factors := whole_factors(settings, input.shape[2:], empty.shape[2:])) is None:
        return None
    inner = _resampled(placeholders, input)
    total = tuple([a * b for a, b in zip(inner.factors, factors, strict=True)])
    is_last = inner.channels_last and input.dim() > 3
    upsampled = Resampled(is_last, inner.source, lambda: interpolate(inner.compute()), total)
    return placeholders.new(upsampled, input, (len(input), *empty.shape[1:]), empty.dtype)
