"""A norm that finds its own statistics, as steps of a compiled graph's scripts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.dtypes import sum_dtype
from convolt.core.plans import Context, find
from convolt.core.script_op import Kind, traced_step
from convolt.core.scripts import Calls, Script
from convolt.core.views import Operand
from convolt.memory_order.api import copied_by_torch, in_order
from convolt.norm import torch_ops
from convolt.norm.bound import backward_script, needs_residual, passes_grad_on, plan_forward
from convolt.norm.problem import Normalization, Output, Over, Terms


class _Settings(NamedTuple):
    norm: Normalization
    output: Output  # in whose order the input lies too
    options: str
    needs: tuple[bool, ...] = ()  # which of input, weight, bias and residual a backward step serves

    def built_in(self) -> tuple[Any, ...]:
        (over, *others), (dtype, is_last) = self[:2]
        return over.name, tuple(others), str(dtype).removeprefix("torch."), is_last, *self[2:]

    @classmethod
    def read(cls, built_in: tuple[Any, ...]) -> "_Settings":
        over, others, dtype, is_last, *rest = built_in
        return cls(
            Normalization(Over[over], *others), Output(getattr(torch, dtype), is_last), *rest
        )


def normalize(norm: Normalization, output: Output, terms: Terms[Tensor], options: str) -> Tensor:
    """While AOTAutograd traces. Running statistics are updated, but batches are not counted."""
    # The model may overwrite what torch would not have saved. A compiler drops a needless copy.
    input, residual = (
        each if each is None else copied_by_torch(each, output.channels_last)
        for each in (terms.input, terms.residual)
    )
    weight, bias = (each if each is None else each.flatten().contiguous() for each in terms[1:3])
    found: Any = _Norm.apply(input, weight, bias, residual, _Settings(norm, output, options))
    result: Tensor = found[0]
    if terms.running_mean is not None and terms.running_var is not None:
        count = result.numel() // result.shape[1]
        mean, variance = found[1][0], found[1][1] * (count / (count - 1))
        for running, own in ((terms.running_mean, mean), (terms.running_var, variance)):
            running.copy_(running.to(own.dtype) * (1 - norm.momentum) + own * norm.momentum)
    return result


class _Norm(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, residual, settings = args
        result, statistics = traced_step(f"{__name__}:FORWARD", settings.built_in(), *args[:4])
        ctx.settings, activation = settings, settings.norm.activation
        rectified = result if residual is not None and activation == "relu" else None
        kept = residual if needs_residual(settings.norm) else None
        ctx.save_for_backward(input, weight, bias, kept, rectified, statistics)
        ctx.mark_non_differentiable(statistics)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (input, *kept), settings, needs = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():  # for a higher derivative
            terms = Terms(input, *kept[:3])
            return *torch_ops.gradients(settings.norm, needs, grad, terms, kept[3]), None
        grad = in_order(grad, settings.output.channels_last)
        shares_grad = passes_grad_on(settings.norm, needs)
        computed = *needs[:3], needs[3] and not shares_grad
        step = f"{__name__}:BACKWARD", settings._replace(needs=computed).built_in()
        found = traced_step(*step, input, grad, *kept) if any(computed) else []
        grads = [found.pop(0) if each else None for each in computed]
        return *grads[:3], grad if shares_grad else grads[3], None


def _bind_forward(built_in: tuple[Any, ...], *tensors: Any) -> Script:
    settings = _Settings.read(built_in)
    plan = find(_plan_forward, settings, settings.options, tensors)
    return lambda calls, *given: calls.run(plan, *given, None, None, None, None, None)


def _plan_forward(settings: _Settings, context: Context, *operands: Any) -> Any:
    return plan_forward(*settings[:2], Terms(*operands), context, keeps_statistics=True)


def _bind_backward(built_in: tuple[Any, ...], *tensors: Any) -> Script:
    norm, output, options, needs = _Settings.read(built_in)
    layouts = [Operand.dense(tuple(t.shape), t.dtype, output.channels_last) for t in tensors[:2]]
    whole = find(backward_script, (norm, needs, *layouts), options, (*tensors, None, None))

    def script(calls: Calls, input: Any, grad: Any, *kept: Any) -> list[Any]:
        grads = whole(calls, grad, input, *kept, None, None)
        return [each for each, need in zip(grads, needs, strict=True) if need]

    return script


def _fake_forward(built_in: tuple[Any, ...], input: Tensor, *_: Any) -> list[Tensor]:
    norm, (dtype, is_last), *_others = _Settings.read(built_in)
    result = library.empty(input.new_empty(0, dtype=dtype), input.shape, is_last)
    shape = 2, norm.statistics_in(input.shape)
    return [result, input.new_empty(shape, dtype=sum_dtype(input.dtype))]


def _fake_backward(built_in: tuple[Any, ...], input: Tensor, grad: Tensor, *kept: Any) -> Any:
    _, (_, is_last), _, needs = _Settings.read(built_in)
    sources = (each for each, need in zip((input, *kept[:2], grad), needs, strict=True) if need)
    return [library.empty(each, each.shape, is_last and each.dim() > 1) for each in sources]


FORWARD = Kind(_bind_forward, _fake_forward)
BACKWARD = Kind(_bind_backward, _fake_backward)
