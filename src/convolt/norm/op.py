"""A norm's two passes as operators, for the graphs that Inductor compiles.

Only a pass over such a graph puts them there, so no exported program holds them. They take a norm
that finds its own statistics, and tensors that have been checked.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.dispatch import tensors_among
from convolt.core.dtypes import sum_dtype
from convolt.core.plans import CAPACITY, Context, find
from convolt.core.scripts import Linked
from convolt.core.views import Operand, is_channels_last, lies_last
from convolt.core.warm import Bound, recall, remember
from convolt.memory_order.api import copied_by_torch, in_order
from convolt.norm import torch_ops
from convolt.norm.bound import backward_script, plan_forward
from convolt.norm.problem import Normalization, Output, Over, Terms

FORWARD = library.define(
    "_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, str settings)"
    " -> (Tensor, Tensor)"
)
BACKWARD = library.define(
    "_norm_backward(Tensor input, Tensor grad, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? rectified, Tensor statistics, str settings) -> Tensor[]"
)


class _Settings(NamedTuple):
    """The operators take them spelt out, which costs the dispatcher least."""

    norm: Normalization
    dtype: torch.dtype  # of the result, which has the input's memory order
    options: str
    needs: tuple[bool, ...] = ()  # which of input, weight, bias and residual `BACKWARD` serves

    def spelt(self) -> str:
        over, *others = self.norm
        return repr((over.name, others, str(self.dtype).removeprefix("torch."), *self[2:]))

    @classmethod
    @functools.lru_cache(maxsize=CAPACITY)
    def read(cls, text: str) -> "_Settings":
        over, others, dtype, *rest = ast.literal_eval(text)
        return cls(Normalization(Over[over], *others), getattr(torch, dtype), *rest)


def normalize(norm: Normalization, terms: Terms[Tensor], output: Output, options: str) -> Tensor:
    """While AOTAutograd traces. Running statistics are updated, but batches are not counted."""
    # The model may overwrite what torch would not have saved. A compiler drops a needless copy.
    input = copied_by_torch(terms.input, output.channels_last)
    residual = terms.residual
    if residual is not None:
        residual = copied_by_torch(residual, output.channels_last)
    weight, bias = (None if each is None else each.contiguous() for each in terms[1:3])
    settings = _Settings(norm, output.dtype, options)
    found: Any = _Norm.apply(input, weight, bias, residual, settings)
    result: Tensor = found[0]
    if terms.running_mean is not None and terms.running_var is not None:
        count = input.numel() // input.shape[1]
        mean, variance = found[1][0], found[1][1] * (count / (count - 1))
        for running, own in ((terms.running_mean, mean), (terms.running_var, variance)):
            running.copy_(running.to(own.dtype) * (1 - norm.momentum) + own * norm.momentum)
    return result


class _Norm(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, residual, settings = args
        result, statistics = FORWARD(input, weight, bias, residual, settings.spelt())
        ctx.settings, activation = settings, settings.norm.activation
        rectified = result if residual is not None and activation == "relu" else None
        kept = None if activation in (None, "relu") else residual
        ctx.save_for_backward(input, weight, bias, kept, rectified, statistics)
        ctx.mark_non_differentiable(statistics)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, residual, rectified, statistics = ctx.saved_tensors
        norm, needs = ctx.settings.norm, ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():  # for a higher derivative
            terms = Terms(input, weight, bias, residual)
            return *torch_ops.gradients(norm, needs, grad, terms, rectified), None
        grad = in_order(grad, lies_last(input))
        passes_grad_on = needs[3] and norm.activation is None
        computed = *needs[:3], needs[3] and not passes_grad_on
        text = ctx.settings._replace(needs=computed).spelt()
        kept = weight, bias, residual, rectified, statistics
        found = BACKWARD(input, grad, *kept, text) if any(computed) else []
        grads = [found.pop(0) if each else None for each in computed]
        return *grads[:3], grad if passes_grad_on else grads[3], None


def _kernel(bind: Callable[..., Bound], *args: Any) -> Any:
    *given, text = args
    key, present = (text, [each is None for each in given]), tensors_among(given)
    if (bound := recall(key, present)) is None:
        bound = find(bind, text, _Settings.read(text).options, given)
        remember(key, present, bound)
    return bound.run(*given)


def _bind_forward(text: str, context: Context, *operands: Any) -> Bound:
    norm, dtype, *_ = _Settings.read(text)
    output = Output(dtype, is_channels_last(operands[0].shape, operands[0].strides))
    plan = plan_forward(norm, output, Terms(*operands), context, keeps_statistics=True)
    return Bound(Linked(lambda calls, *given: calls.run(plan, *given, *[None] * 5), len(operands)))


def _bind_backward(text: str, context: Context, *operands: Operand) -> Bound:
    norm, _, _, needs = _Settings.read(text)
    whole = backward_script((norm, needs, operands[0], operands[1]), context, *operands, None, None)

    def script(calls: Any, input: Any, grad: Any, *kept: Any) -> list[Any]:
        grads = whole(calls, grad, input, *kept, None, None)
        return [each for each, need in zip(grads, needs, strict=True) if need]

    return Bound(Linked(script, len(operands)))


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_last = tensor.dim() > 2 and lies_last(tensor)
    return library.empty(tensor.new_empty(0, dtype=dtype), tensor.shape, is_last)


def _forward_fake(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    norm, dtype, *_ = _Settings.read(args[-1])
    shape = 2, norm.statistics_in(input.shape)
    return _like(input, dtype), input.new_empty(shape, dtype=sum_dtype(input.dtype))


def _backward_fake(input: Tensor, grad: Tensor, *args: Any) -> Sequence[Tensor]:
    sources = zip((input, *args[:2], grad), _Settings.read(args[-1]).needs, strict=True)
    return [_like(each, each.dtype) for each, need in sources if need]


for _operator, _bind, _fake in (
    (FORWARD, _bind_forward, _forward_fake),
    (BACKWARD, _bind_backward, _backward_fake),
):
    library.LIBRARY.impl(_operator, functools.partial(_kernel, _bind), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=library.LIBRARY)
