"""Runs checked calls, with their gradients. No exported program holds the three operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.causal import checks, torch_ops
from convolt.causal.algorithms import (
    Output,
    backward_results,
    forward_results,
    plan_backward,
    plan_forward,
    plan_update,
)
from convolt.causal.problem import StepTerms, Terms, has_channels_last
from convolt.compat import private
from convolt.compat.private import increment_versions
from convolt.core import library, plans
from convolt.core.dispatch import (
    all_run_directly,
    any_records_derivatives,
    is_transformed,
    tensors_among,
)
from convolt.core.options import current_options
from convolt.core.plans import Context, Plan
from convolt.core.scripts import Linked
from convolt.core.views import dense_strides
from convolt.core.warm import Bound

_TERMS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, "
    "Tensor? cu_seqlens"
)
FORWARD = library.define(f"_causal_conv1d({_TERMS}, str? activation, SymInt sequences) -> Tensor[]")
BACKWARD = library.define(
    f"_causal_conv1d_backward({_TERMS}, Tensor grad, Tensor? final_grad, str? activation, "
    "int skipped) -> Tensor[]"
)
UPDATE = library.define(
    "_causal_conv1d_update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, "
    "Tensor? cache_seqlens, Tensor? conv_state_indices, str? activation) -> Tensor"
)


def output_of(x: Tensor, activation: str | None, sequences: int) -> Output:
    return Output(activation, x.dtype, has_channels_last(x.stride()), sequences)


def bind(output: Output, terms: Terms[Tensor]) -> Bound:
    """For tensors that run directly. `Bound.run` takes them, and gives both results."""
    records = any_records_derivatives(tensors_among(terms))
    return plans.find(_bind, (output, records, options := current_options()), options, terms)


def _bind(settings: tuple[Output, bool, str], context: Context, *operands: Any) -> Bound:
    output, records, options = settings
    run = _linked(plan := plan_forward(output, context, *operands))
    if records:
        return Bound(functools.partial(_Derivatives.apply, (run, output, options)), plan=plan)
    return Bound(run, plan=plan)


def bind_update(activation: str | None, terms: StepTerms[Tensor]) -> Bound:
    return plans.find(_bind_update, activation, current_options(), terms)


def _bind_update(activation: str | None, context: Context, *operands: Any) -> Bound:
    consume = _linked(plan := plan_update(activation, context, *operands)).consume

    def run(*terms: Any) -> Any:
        increment_versions(terms[1:2])  # so that autograd refuses a saved state that has changed
        return consume([*terms])

    return Bound(run, plan=plan)


def _linked(plan: Plan[Any]) -> Linked:
    absent = [None] * len(plan.problem.results)
    return Linked(lambda calls, *terms: calls.run(plan, *terms, *absent), len(Terms._fields))


# Gradients


def _keep(ctx: Any, output: Output, options: str, terms: Sequence[Any]) -> None:
    ctx.output, ctx.options = output, options
    ctx.save_for_backward(*terms)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, final_grad: Tensor | None = None) -> Sequence[Any]:
    """Of all the terms."""
    terms, output = Terms[Tensor](*ctx.saved_tensors), ctx.output
    if grad is None:
        shape, dtype, _ = forward_results(output, terms)[0]
        grad = terms.x.new_zeros(shape, dtype=dtype)
    operands, settings = (*terms, grad, final_grad), (output.activation, output.skipped)
    tensors = tensors_among(operands)
    if any_records_derivatives(tensors) or is_transformed():
        with private.without_autocast():
            grads = torch_ops.gradients(terms, *settings, grad, final_grad)
    elif all_run_directly(tensors):
        grads = plans.execute(plan_backward, settings, ctx.options, *operands, *[None] * 4)
    else:
        present = iter(BACKWARD(*operands, *settings))
        grads = [each if each is None else next(present) for each in terms[:4]]
    return *grads, None, None


class _Derivatives(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, call: tuple[Callable[..., Any], Output, str], *terms: Any) -> Any:
        run, output, options = call
        _keep(ctx, output, options, terms)
        return tuple(run(*terms))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, final_grad: Tensor | None) -> Any:
        return None, *_gradients(ctx, grad, final_grad)


# The operators


def _forward(*arguments: Any) -> list[Tensor]:
    terms, (activation, sequences) = Terms(*arguments[:6]), arguments[6:]
    initial = terms.initial_states
    checks.check_boundaries(terms, sequences or (None if initial is None else len(initial)))
    output = output_of(terms.x, activation, sequences)
    return tensors_among(plans.execute(plan_forward, output, current_options(), *terms, None, None))


def _backward(*arguments: Any) -> list[Tensor]:
    operands = *arguments[:8], *[None] * 4
    return tensors_among(plans.execute(plan_backward, arguments[8:], current_options(), *operands))


def _update(*arguments: Any) -> Any:
    checks.check_slots(terms := StepTerms(*arguments[:6]))
    return bind_update(arguments[6], terms).run(*terms)


def _empty(like: Tensor, results: list[Any]) -> list[Tensor]:
    return [
        like.new_empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype)
        for shape, dtype, channels_last in filter(None, results)
    ]


def _fake_forward(x: Tensor, *rest: Any) -> list[Tensor]:
    return _empty(x, forward_results(output_of(x, *rest[5:]), Terms(x, *rest[:5])))


def _fake_backward(x: Tensor, *rest: Any) -> list[Tensor]:
    return _empty(x, backward_results(Terms(x, *rest[:5]), has_channels_last(x.stride())))


def _fake_update(x: Tensor, *_: Any) -> Tensor:
    return library.empty(x, x.shape, has_channels_last(x.stride()))


for _operator, _kernel, _fake in (
    (FORWARD, _forward, _fake_forward),
    (BACKWARD, _backward, _fake_backward),
    (UPDATE, _update, _fake_update),
):
    library.LIBRARY.impl(
        _operator, private.traced_only_inline(_kernel), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(_operator, _fake, lib=library.LIBRARY)

torch.library.register_autograd(
    FORWARD,
    lambda ctx, grads: (*_gradients(ctx, *grads), None, None),
    setup_context=lambda ctx, inputs, output: _keep(
        ctx, output_of(inputs[0], *inputs[6:]), current_options(), inputs[:6]
    ),
    lib=library.LIBRARY,
)
