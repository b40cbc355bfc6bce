"""Plain eager calls, bound to their plans. A norm with all that follows it is one autograd node."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.core.dtypes import sum_dtype
from convolt.core.options import current_options
from convolt.core.plans import Context, Plan, find, first_that_applies
from convolt.core.scripts import Calls, Linked, Script
from convolt.core.stages import BY_PRODUCT, RESULT, Needs, Stage, alone
from convolt.core.views import Operand, is_channels_last
from convolt.core.warm import Bound
from convolt.norm import torch_ops
from convolt.norm.algorithms import ALGORITHMS
from convolt.norm.problem import Backward, Forward, Normalization, Output, Over, Terms


class _Binding(NamedTuple):
    norm: Normalization
    output: Output
    options: str
    needs: tuple[bool, ...]  # whether input, weight, bias and residual get a gradient


def bind(norm: Normalization, output: Output, terms: Terms[Tensor]) -> Bound:
    """For checked tensors that run directly. `Bound.run` takes all of `Terms`.

    If `is_torchs`, no kernel of ours applies, and `torch_ops` serves better than `run`.
    """
    records, options = torch.is_grad_enabled(), current_options()
    needs = tuple([records and each is not None and each.requires_grad for each in terms[:4]])
    return find(_bind, _Binding(norm, output, options, needs), options, terms)


def plan_forward(
    norm: Normalization, output: Output, terms: Terms[Any], context: Context, keeps_statistics: bool
) -> Plan[Any]:
    shape, statistics = terms.input.shape, None
    if keeps_statistics and norm.over is not Over.NOTHING:
        statistics = Operand.dense((2, norm.statistics_in(shape)), sum_dtype(terms.input.dtype))
    result = Operand.dense(shape, *output)
    problem = Forward(norm, *terms, result, statistics, device=context.device)
    return first_that_applies(problem, ALGORITHMS, context.options)


def _bind(binding: _Binding, context: Context, *operands: Any) -> Bound:
    norm, output, _, needs = binding
    terms = Terms[Operand](*operands)
    plan = plan_forward(norm, output, terms, context, keeps_statistics=any(needs))
    is_torchs = plan.algorithm != "triton"

    def forward(calls: Calls, *tensors: Any) -> Any:
        return calls.run(plan, *tensors, None, None)

    if not any(needs):
        return Bound(Linked(lambda *given: forward(*given)[0], len(terms)), is_torchs, plan)
    stage = _stage(binding, plan.problem, forward)
    return Bound(alone(stage, len(terms)), is_torchs, plan, stage=stage)


def needs_input(norm: Normalization, trains_weight: bool) -> bool:
    """Whether the backward pass reads it. A frozen norm's needs at most the output of its ReLU."""
    return norm.over is not Over.NOTHING or trains_weight or norm.activation not in (None, "relu")


def needs_residual(norm: Normalization) -> bool:
    """Whether the backward pass reads it. A ReLU's slope shows in the result."""
    return norm.activation not in (None, "relu")


def passes_grad_on(norm: Normalization, needs: Needs) -> bool:
    """Whether the residual's gradient is wanted, and is the result's own."""
    return needs[3] and norm.activation is None


def _stage(binding: _Binding, problem: Forward, forward: Script) -> Stage:
    norm, _, options, needs = binding
    has_residual, keeps_input = problem.residual is not None, needs_input(norm, needs[1])
    is_frozen = norm.over is Over.NOTHING
    wanted = {  # by place, in the order of `Backward`'s operands
        0: keeps_input,
        1: problem.weight,
        2: problem.bias,
        3: has_residual and needs_residual(norm),
        RESULT: (has_residual or not keeps_input) and norm.activation == "relu",
        BY_PRODUCT: problem.statistics,
        4: is_frozen,
        5: is_frozen,
    }

    def bind_backward(needs: Needs, grad: Tensor, input: Any, *kept: Any) -> Script:
        settings = norm, needs, problem.input, problem.residual
        return find(backward_script, settings, options, (_or_grad(input, grad), grad, *kept))

    def unbound_backward(needs: Needs, grad: Tensor, input: Any, *kept: Any) -> Any:
        weight, bias, residual, rectified, _, *running = kept
        terms = Terms(_or_grad(input, grad), weight, bias, residual, *running)
        with private.without_autocast():
            return torch_ops.gradients(norm, needs, grad, terms, rectified)

    keeps = tuple([place if is_kept else None for place, is_kept in wanted.items()])
    return Stage(forward, needs, keeps, bind_backward, unbound_backward)


def _or_grad(input: Tensor | None, grad: Tensor) -> Tensor:
    """A stand-in for an input that was not kept, and has no effect."""
    return grad if input is None else input


def backward_script(
    settings: tuple[Normalization, Needs, Operand, Operand | None], context: Context, *operands: Any
) -> Script:
    """The settings end in the two operands whose layouts the large gradients take."""
    norm, needs, input, residual = settings
    weight, bias = operands[2:4]
    shares_grad = passes_grad_on(norm, needs)
    sources = input, weight, bias, None if shares_grad else residual
    results = [
        each and _like(each) if need else None for need, each in zip(needs, sources, strict=True)
    ]
    problem = Backward(norm, *operands, *results, device=context.device)
    plan = first_that_applies(problem, ALGORITHMS, context.options)

    def backward(calls: Calls, grad: Any, input: Any, *kept: Any) -> Any:
        grads = calls.run(plan, _or_grad(input, grad), grad, *kept, None, None, None, None)
        return (*grads[:3], grad) if shares_grad else grads

    return backward


def _like(operand: Operand) -> Operand:
    is_last = len(operand.shape) > 2 and is_channels_last(operand.shape, operand.strides)
    return Operand.dense(operand.shape, operand.dtype, is_last)
