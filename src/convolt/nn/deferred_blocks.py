"""Norms and convolutions as placeholders, which take in the calls that follow them.

Between two of them a tensor passes channels-last, and in the dtype that the reader wants. Each
function here returns None for a call that it cannot defer, and that torch then runs.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from convolt.core.dispatch import autocast_dtype, records_derivatives
from convolt.core.views import lies_last
from convolt.memory_order.api import reorder
from convolt.nn import calls, norm_calls
from convolt.nn.calls import Call
from convolt.nn.deferred_frames import Cut
from convolt.nn.deferred_padding import Padded, with_own_padding
from convolt.nn.patterns import drops_nothing, read_activation_call, scales_by_one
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
    if not calls.has_plain_operands(call, rank):
        return None
    if records_derivatives(weight, bias):  # as in a replica, which lists no parameters
        return None
    placeholders.filled(weight)
    is_last = calls.result_is_channels_last(layer, call, placeholders.is_last(input))
    history = None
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


def take_in(
    placeholders: Placeholders, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Any call but a convolution, its padding or its upsampling."""
    if func is norm_calls.call_norm:
        return _normalize(placeholders, *args[:2])
    if not (args and isinstance(args[0], Tensor)):
        return None
    input, deferred = args[0], placeholders.look_up(args[0])
    if func in _ADDITIONS and len(args) == 2 and not kwargs:
        return _add(placeholders, input, args[1], _ADDITIONS[func])
    if deferred is None:
        return None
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
