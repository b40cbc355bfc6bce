"""Max pooling. Its derivatives are the linear map that picks each window's winning tap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.dispatch import has_tangent, records_derivatives, runs_directly
from convolt.core.options import current_options
from convolt.core.plans import execute
from convolt.core.views import lies_last
from convolt.pooling.algorithms import ALGORITHMS
from convolt.sliding.op import (
    FAMILIES,
    SLIDING_SCHEMA,
    Family,
    SchemaArguments,
    plan_map,
    settings_of,
    slide,
)
from convolt.sliding.problem import Direction, Kind, Sliding

# Exported programs store this name and schema: add arguments only at the end, with defaults.
# It returns the maxima, then the indices if asked, then the winning taps if asked.
OPERATOR = library.define(
    f"max_pool(Tensor input, bool channels_last, bool indices, bool winners, {SLIDING_SCHEMA})"
    " -> Tensor[]"
)


def max_pool(
    sliding: Sliding, channels_last: bool, with_indices: bool, input: Tensor
) -> Sequence[Tensor]:
    """The maxima of a checked tensor, and the indices if asked."""
    results: Sequence[Tensor]
    if not runs_directly(input):
        results = OPERATOR(input, channels_last, with_indices, False, *settings_of(sliding))
    elif input.is_floating_point() and records_derivatives(input):
        results = _MaxPool.apply(input, sliding, channels_last, with_indices, True, _search)[:-1]
    else:
        results = _search(input, sliding, channels_last, with_indices, False)
    return results


def _search(
    input: Tensor, sliding: Sliding, channels_last: bool, with_indices: bool, with_argmax: bool
) -> list[Tensor]:
    """The maxima, then the indices if asked, then the argmax if asked."""
    is_bool = input.dtype is torch.bool
    settings = sliding, Direction.SEARCH, channels_last, with_argmax, with_indices
    tensors = input.view(torch.uint8) if is_bool else input, None, None, None
    maxima, argmax, indices = execute(plan_map, settings, current_options(), *tensors)
    maxima = maxima.view(torch.bool) if is_bool else maxima
    return [tensor for tensor in (maxima, indices, argmax) if tensor is not None]


class _MaxPool(library.Derivatives):
    """It keeps the argmax, and neither the input nor the indices."""

    apply: Callable[..., Any]

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, sliding: Sliding, channels_last: bool, *rest: Any
    ) -> tuple[Tensor, ...]:
        *flags, compute = rest
        maxima, *places = compute(input, sliding, channels_last, *flags)
        ctx.mark_non_differentiable(*places)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(places[-1])
        ctx.save_for_forward(places[-1])
        ctx.call = sliding, channels_last, lies_last(input), len(places)
        return (maxima, *places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        sliding, _, input_is_last, _ = ctx.call
        if grad is not None:
            grad = slide(sliding, True, input_is_last, grad, *ctx.saved_tensors)
        return grad, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        sliding, channels_last, _, places = ctx.call
        with library.primals():
            picked = slide(sliding, False, channels_last, tangent, *ctx.saved_tensors)
        return (picked, *[None] * places)


def _kernel(
    input: Tensor, channels_last: bool, indices: bool, argmax: bool, *args: Any
) -> list[Tensor]:
    return _search(
        input, SchemaArguments(*args).checked(False, input), channels_last, indices, argmax
    )


def _fake(
    input: Tensor, channels_last: bool, indices: bool, argmax: bool, *args: Any
) -> list[Tensor]:
    sliding = SchemaArguments(*args).sliding()
    maxima = library.empty(input, sliding.windows, channels_last)
    dtypes = [torch.int64] * indices + [sliding.argmax_dtype] * argmax
    return [maxima, *[torch.empty_like(maxima, dtype=dtype) for dtype in dtypes]]


def _differentiate(
    compute: Callable[..., list[Tensor]],
    input: Tensor,
    channels_last: bool,
    indices: bool,
    argmax: bool,
    *args: Any,
) -> list[Tensor]:
    if not input.is_floating_point() or not (records_derivatives(input) or has_tangent(input)):
        return compute()
    if not argmax:  # so that a program need not know whether it will be differentiated
        return list(OPERATOR(input, channels_last, indices, True, *args)[:-1])
    sliding = SchemaArguments(*args).sliding()
    return list(_MaxPool.apply(input, sliding, channels_last, indices, argmax, compute))


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, *args: Any
) -> tuple[list[Tensor], list[int]]:
    count, settings = info.batch_size, SchemaArguments(*args[3:])
    results = OPERATOR(
        library.stacked(input, dims[0], count), *args[:3], *settings.for_stack(count)
    )
    return [each.unflatten(0, (count, settings.image[0])) for each in results], [0] * len(results)


def _onnx(
    input: Tensor, channels_last: bool, indices: bool, argmax: bool, *args: Any
) -> list[Tensor]:
    from convolt.pooling import onnx

    return onnx.max_pool(SchemaArguments(*args).sliding(), input, indices)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    onnx=_onnx,
)


def _average_as_onnx(sliding: Sliding, adjoint: bool, input: Tensor) -> Tensor:
    from convolt.pooling import onnx

    return onnx.average(sliding, adjoint, input)


FAMILIES[Kind.AVERAGE] = FAMILIES[Kind.PICK] = Family(ALGORITHMS, _average_as_onnx)
