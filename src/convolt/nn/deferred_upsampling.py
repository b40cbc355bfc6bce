"""Nearest upsampling as a placeholder, which a convolution folds into its weights, in training too.

Each function here returns None for a call that it cannot defer, and that torch then runs.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from convolt.convolution.call import call as call_conv
from convolt.core import arguments
from convolt.core.dispatch import autocast_dtype, records_derivatives
from convolt.core.views import lies_last
from convolt.memory_order.api import reorder
from convolt.nn.calls import (
    PRECISION,
    Call,
    convolve_layer,
    has_plain_operands,
    result_is_channels_last,
    result_shape,
)
from convolt.nn.patterns import NEAREST_MODES, nearest_factors
from convolt.nn.placeholders import ByTorch, Placeholders

FUNCTIONS = (functional.interpolate, Tensor.float, Tensor.type_as)  # that `take_in` knows


@dataclass(frozen=True)
class Resampled(ByTorch):
    """The source upsampled by nearest neighbour, in a dtype that holds its values exactly."""

    factors: tuple[int, ...]


def take_in(
    placeholders: Placeholders, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Models widen a tensor for its upsampling, and narrow the result again."""
    if func is functional.interpolate and len(args) == 1:
        return _upsample(placeholders, args[0], kwargs)
    if placeholders.trains:  # a cast's gradient may be asked for, so it must lead to the next call
        return None
    if func is Tensor.float and len(args) == 1 and not kwargs:
        return _cast(placeholders, args[0], torch.float32)
    if func is Tensor.type_as and len(args) == 2 and placeholders.look_up(args[0]):
        is_beside = placeholders.can_defer(args[1]) and args[1].device == args[0].device
        return _cast(placeholders, args[0], args[1].dtype) if is_beside else None
    return None


def convolve(placeholders: Placeholders, layer: Module, rank: int, call: Call) -> Tensor | None:
    """From the source: at once in inference, and in training unless the model keeps the input."""
    input, weight, bias = call[:3]
    resampled = placeholders.look_up(input)
    if not (isinstance(resampled, Resampled) and has_plain_operands(call, rank)):
        return None
    if (padding := _foldable_padding(resampled, layer, call)) is None:
        return None
    is_last, rest = result_is_channels_last(layer, call, resampled.channels_last), call[1:]
    window = 1, padding, 1, call.groups, "zeros", False, None, 0
    placeholders.filled(weight)

    def folded() -> Tensor:
        source, settings = resampled.source, (*window, None, is_last, resampled.factors)
        if records_derivatives(source, weight, bias):
            # Torch would not save the source, so the model may overwrite it.
            source = reorder(source, lies_last(source))
        result: Tensor = call_conv("conv", source, weight, bias, settings, None)
        return result

    if not placeholders.trains:
        return folded()
    reference = weakref.ref(input)

    def compute() -> Tensor:
        if (kept := reference()) is None:
            return folded()
        # Whoever still has it may hook it, or ask for its gradient.
        return convolve_layer(layer, rank, Call._make((placeholders.filled(kept), *rest)))

    deferred = ByTorch(is_last, resampled.source, compute)
    return placeholders.new(deferred, input, result_shape(call), autocast_dtype(input))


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


def _resampled(placeholders: Placeholders, input: Tensor) -> Resampled:
    deferred = placeholders.look_up(input)
    if isinstance(deferred, Resampled) and not placeholders.trains:
        return deferred
    source = placeholders.filled(input)
    return Resampled(placeholders.is_last(source), source, lambda: source, (1,) * (input.dim() - 2))


def _cast(placeholders: Placeholders, input: Tensor, dtype: torch.dtype) -> Tensor | None:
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
    if (factors := nearest_factors(settings, input.shape[2:], empty.shape[2:])) is None:
        return None
    inner = _resampled(placeholders, input)
    total = tuple([a * b for a, b in zip(inner.factors, factors, strict=True)])
    is_last = inner.channels_last and input.dim() > 3
    upsampled = Resampled(is_last, inner.source, lambda: interpolate(inner.compute()), total)
    return placeholders.new(upsampled, input, (len(input), *empty.shape[1:]), empty.dtype)
