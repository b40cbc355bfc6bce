"""Max pooling. Its derivatives are the linear map that picks each window's winning tap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.ops import library
from convolt.ops.routing import has_tangent, records_derivatives, runs_directly
from convolt.ops.windows import SLIDING_SCHEMA, Settings, lies_last, settings_of, slide, stacked
from convolt.planning import windows as planning
from convolt.problems.sliding import Sliding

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
    input: Tensor, sliding: Sliding, channels_last: bool, with_indices: bool, with_winners: bool
) -> list[Tensor]:
    maxima, winners, indices = planning.search(
        sliding, channels_last, input, with_winners, with_indices
    )
    return [tensor for tensor in (maxima, indices, winners) if tensor is not None]


class _MaxPool(library.Derivatives):
    """It keeps the winners, and neither the input nor the indices."""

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
    input: Tensor, channels_last: bool, indices: bool, winners: bool, *args: Any
) -> list[Tensor]:
    return _search(input, Settings(*args).checked(False, input), channels_last, indices, winners)


def _fake(
    input: Tensor, channels_last: bool, indices: bool, winners: bool, *args: Any
) -> list[Tensor]:
    sliding = Settings(*args).sliding()
    maxima = library.empty(input, sliding.windows, channels_last)
    dtypes = [torch.int64] * indices + [sliding.winner_dtype] * winners
    return [maxima, *[torch.empty_like(maxima, dtype=dtype) for dtype in dtypes]]


def _differentiate(
    compute: Callable[..., list[Tensor]],
    input: Tensor,
    channels_last: bool,
    indices: bool,
    winners: bool,
    *args: Any,
) -> list[Tensor]:
    if not input.is_floating_point() or not (records_derivatives(input) or has_tangent(input)):
        return compute()
    if not winners:  # so that a program need not know whether it will be differentiated
        return list(OPERATOR(input, channels_last, indices, True, *args)[:-1])
    sliding = Settings(*args).sliding()
    return list(_MaxPool.apply(input, sliding, channels_last, indices, winners, compute))


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, *args: Any
) -> tuple[list[Tensor], list[int]]:
    count, settings = info.batch_size, Settings(*args[3:])
    results = OPERATOR(stacked(input, dims[0], count), *args[:3], *settings.for_stack(count))
    return [each.unflatten(0, (count, settings.image[0])) for each in results], [0] * len(results)


def _standard(
    input: Tensor, channels_last: bool, indices: bool, winners: bool, *args: Any
) -> list[Tensor]:
    from convolt.ops.standard import windows

    return windows.max_pool(Settings(*args).sliding(), input, indices)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    standard=_standard,
)
