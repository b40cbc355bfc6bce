"""Plain eager calls, bound to their plans. A norm with all that follows it is one autograd node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.core import library
from convolt.core.dtypes import sum_dtype
from convolt.core.options import current_options
from convolt.core.plans import BoundLayer, Context, Plan, find, first_that_applies, run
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


def _bind(binding: _Binding, context: Context, *operands: Any) -> Bound:
    norm, output, _, needs = binding
    terms = Terms[Operand](*operands)
    shape, statistics = terms.input.shape, None
    if any(needs) and norm.over is not Over.NOTHING:
        statistics = Operand.dense((2, norm.statistics_in(shape)), sum_dtype(terms.input.dtype))
    result = Operand.dense(shape, *output)
    problem = Forward(norm, *terms, result, statistics, device=context.device)
    plan = first_that_applies(problem, ALGORITHMS, context.options)
    is_torchs = plan.algorithm != "triton"
    if not any(needs):
        return Bound(lambda *tensors: run(plan, (*tensors, None, None))[0], is_torchs, plan)
    apply: Any = _NormNode.apply
    layer = _Layer(binding, plan)

    def recording(input: Any, weight: Any, bias: Any, residual: Any, *buffers: Any) -> Any:
        return apply(input, weight, bias, residual, buffers, layer)

    return Bound(recording, is_torchs, plan)


def needs_input(norm: Normalization, trains_weight: bool) -> bool:
    """Whether the backward pass reads it. A frozen norm's needs at most the output of its ReLU."""
    return norm.over is not Over.NOTHING or trains_weight or norm.activation not in (None, "relu")


class _Layer(BoundLayer):
    def __init__(self, binding: _Binding, plan: Plan[Any]) -> None:
        self.binding, self.plan = binding, plan
        norm, problem = binding.norm, plan.problem
        super().__init__(
            _bind_backward, (binding, problem.input, problem.residual), binding.options
        )
        self.keeps_input = needs_input(norm, binding.needs[1])
        is_gated = problem.residual is not None or not self.keeps_input
        self.keeps_output = is_gated and norm.activation == "relu"
        self.keeps_residual = norm.activation not in (None, "relu")
        self.keeps_running = norm.over is Over.NOTHING

    def unbound_backward(self, *tensors: Any) -> Any:
        input, grad, weight, bias, residual, rectified, _, running_mean, running_var = tensors
        terms = Terms(input, weight, bias, residual, running_mean, running_var)
        with private.without_autocast():
            return torch_ops.gradients(
                self.binding.norm, self.binding.needs, grad, terms, rectified
            )


class _NormNode(library.Derivatives):
    @staticmethod
    def forward(
        ctx: Any, input: Any, weight: Any, bias: Any, residual: Any, buffers: Any, layer: _Layer
    ) -> Any:
        output, statistics = run(layer.plan, (input, weight, bias, residual, *buffers, None, None))
        ctx.layer = layer
        ctx.save_for_backward(
            input if layer.keeps_input else None,
            weight,
            bias,
            residual if layer.keeps_residual else None,
            output if layer.keeps_output else None,
            statistics,
            *(buffers[:2] if layer.keeps_running else (None, None)),
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, *saved = ctx.saved_tensors
        tensors = grad if input is None else input, grad, *saved  # a stand-in, with no effect
        return (*ctx.layer.backward_for(tensors)(*tensors), None, None)


def _bind_backward(
    settings: tuple[_Binding, Operand, Operand | None], context: Context, *operands: Any
) -> Callable[..., Any]:
    (norm, _, _, needs), input, residual = settings
    weight, bias = operands[2:4]
    passes_grad_on = needs[3] and norm.activation is None
    sources = input, weight, bias, None if passes_grad_on else residual
    results = [
        each and _like(each) if need else None for need, each in zip(needs, sources, strict=True)
    ]
    problem = Backward(norm, *operands, *results, device=context.device)
    plan = first_that_applies(problem, ALGORITHMS, context.options)

    def backward(*tensors: Any) -> Any:
        grads = run(plan, (*tensors, None, None, None, None))
        return (*grads[:3], tensors[1]) if passes_grad_on else grads

    return backward


def _like(operand: Operand) -> Operand:
    is_last = len(operand.shape) > 2 and is_channels_last(operand.shape, operand.strides)
    return Operand.dense(operand.shape, operand.dtype, is_last)
