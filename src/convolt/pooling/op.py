"""`convolt::max_pool`, and pooling in ONNX.

Average pooling is a linear map, and so is `convolt::slide`. So are max pooling's derivatives, once
the argmax is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core import library
from convolt.core.dispatch import is_differentiated, records_derivatives
from convolt.core.geometry import Window
from convolt.core.options import current_options, run_under
from convolt.core.plans import Context, Plan, execute, find, first_that_applies
from convolt.core.views import Operand, lies_last
from convolt.pooling.algorithms import ALGORITHMS, SearchProblem
from convolt.sliding.op import (
    FAMILIES,
    SLIDING_SCHEMA,
    Family,
    SchemaArguments,
    schema_arguments,
    slide,
)
from convolt.sliding.problem import Kind, Sliding

# Torch's functions, by rank
MAX_POOLS: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
AVG_POOLS: tuple[Callable[..., Tensor], ...] = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)

# Exported programs store this name and schema: add arguments only at the end, with defaults.
# It returns the maxima, then the indices if asked, then the argmax if `winners`.
OPERATOR = library.define(
    f"max_pool(Tensor input, bool channels_last, bool indices, bool winners, {SLIDING_SCHEMA})"
    " -> Tensor[]"
)


def pool_maxima(
    sliding: Sliding, channels_last: bool, with_indices: bool, input: Tensor, direct: bool
) -> Sequence[Tensor]:
    """The maxima of a checked tensor, and the indices if asked. `direct`: it runs directly."""
    results: Sequence[Tensor]
    if not direct:
        results = OPERATOR(input, channels_last, with_indices, False, *schema_arguments(sliding))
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
    key = sliding, channels_last, with_indices, with_argmax
    tensors = input.view(torch.uint8) if is_bool else input, None, None, None
    maxima, argmax, indices = execute(_plan, key, current_options(), *tensors)
    maxima = maxima.view(torch.bool) if is_bool else maxima
    return [tensor for tensor in (maxima, indices, argmax) if tensor is not None]


def _plan(key: tuple[Any, ...], context: Context, image: Operand, *_: None) -> Plan[Any]:
    sliding, channels_last, with_indices, with_argmax = key
    maxima = Operand.dense(sliding.windows, image.dtype, channels_last)
    argmax = replace(maxima, dtype=sliding.argmax_dtype) if with_argmax else None
    indices = replace(maxima, dtype=torch.int64) if with_indices else None
    problem = SearchProblem(sliding, False, image, maxima, argmax, indices, device=context.device)
    return first_that_applies(problem, FAMILIES[Kind.PICK].algorithms, context.options)


def plan_max_pool(
    sliding: Sliding, channels_last: bool, with_indices: bool, input: Tensor
) -> Plan[Any]:
    """The plan that `pool_maxima` would run."""
    with_argmax = input.is_floating_point() and records_derivatives(input)
    tensors = input.view(torch.uint8) if input.dtype is torch.bool else input, None, None, None
    key = sliding, channels_last, with_indices, with_argmax
    return find(_plan, key, current_options(), tensors)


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
        ctx.options = current_options()
        return (maxima, *places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        sliding, _, input_is_last, _ = ctx.call
        if grad is not None:
            grad = run_under(
                ctx.options, slide, sliding, True, input_is_last, grad, *ctx.saved_tensors
            )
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
    sliding = SchemaArguments(*args).checked(False, input)
    return _search(input, sliding, channels_last, indices, argmax)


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
    if not input.is_floating_point() or not is_differentiated([input]):
        return compute()
    if not argmax:  # so that a program need not know whether it will be differentiated
        return list(OPERATOR(input, channels_last, indices, True, *args)[:-1])
    sliding = SchemaArguments(*args).sliding()
    return list(_MaxPool.apply(input, sliding, channels_last, indices, argmax, compute))


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, *args: Any
) -> tuple[list[Tensor], list[int]]:
    channels_last, indices, argmax, *rest = args
    count, settings = info.batch_size, SchemaArguments(*rest)
    input = library.stacked(input, dims[0], count)
    results = OPERATOR(input, channels_last, indices, argmax, *settings.for_stack(count))
    return [each.unflatten(0, (count, settings.image[0])) for each in results], [0] * len(results)


def _onnx(
    input: Tensor, channels_last: bool, indices: bool, argmax: bool, *args: Any
) -> list[Tensor]:
    from convolt.core.tracing import padded

    window = SchemaArguments(*args).sliding().window
    padding, ceil_mode = window.before, _ceil_mode(window)
    if ceil_mode is None:
        if indices:
            raise NotImplementedError(
                "return_indices=True can be exported to ONNX only with a padding that torch takes."
            )
        lowest = -torch.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
        input, padding, ceil_mode = padded(input, window, lowest), (0,) * window.rank, False
    settings = window.kernel, window.stride, padding, window.dilation, ceil_mode, indices
    found = MAX_POOLS[window.rank - 1](input, *settings)
    return list(found) if indices else [found]


def _average_as_onnx(sliding: Sliding, adjoint: bool, input: Tensor) -> Tensor:
    from convolt.core.tracing import padded

    if sliding.kind is not Kind.AVERAGE or adjoint or not input.is_floating_point():
        raise NotImplementedError(
            f"ONNX export takes avg_pool of floats, and no pooling gradient; got {input.dtype}."
        )
    window, counted = sliding.window, sliding.counted
    pool, settings = AVG_POOLS[window.rank - 1], (window.kernel, window.stride)
    ceil_mode = _ceil_mode(window)
    if ceil_mode is not None and not sliding.divisor:
        if not any(counted):
            return pool(input, *settings, window.before, ceil_mode, False)
        if counted[::2] == counted[1::2] and not ceil_mode:  # runtimes differ over an overhang
            return pool(input, *settings, window.before, False, True)
    means = pool(padded(input, window), *settings)
    if sliding.divisor:
        return means * (sliding.taps / sliding.divisor)
    before, after = counted[::2], counted[1::2]
    ones = padded(torch.ones_like(input[:1, :1]), replace(window, before=before, after=after), 1)
    rest_before = tuple([a - b for a, b in zip(window.before, before, strict=True)])
    rest_after = tuple([a - b for a, b in zip(window.after, after, strict=True)])
    ones = padded(ones, replace(window, before=rest_before, after=rest_after))
    return means / pool(ones, *settings)  # by the part of each window that counts


def _ceil_mode(window: Window) -> bool | None:
    """That with which torch's pooling, padded by `before`, has these windows; None if neither."""
    if not all(type(width) is int for width in (*window.before, *window.after)):
        return None
    if any(2 * width > taps for width, taps in zip(window.before, window.kernel, strict=True)):
        return None
    if window.before == window.after:
        return False
    axes = zip(window.before, window.stride, window.span, strict=True)
    overhang = tuple([min(width + step - 1, span - 1) for width, step, span in axes])
    return True if window.after == overhang else None


library.register(
    OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap, onnx=_onnx
)
FAMILIES[Kind.AVERAGE] = FAMILIES[Kind.PICK] = Family(ALGORITHMS, _average_as_onnx)
