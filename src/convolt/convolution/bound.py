"""Plain eager calls, bound to their plans. A layer is one autograd node, autocast included."""

import enum
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from convolt.convolution import op, to_torch
from convolt.convolution.op import Wanted
from convolt.convolution.problem import Task
from convolt.convolution.subpixel.geometry import Folding
from convolt.convolution.subpixel.weights import folded, plan_fold
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import Shape
from convolt.core.options import HOST_BOUND, Options
from convolt.core.plans import Context, Plan, find, find_ahead
from convolt.core.scripts import AT_ONCE, Calls, Linked, Script, calling
from convolt.core.stages import BY_PRODUCT, Needs, Stage, alone
from convolt.core.torch_ops import sum_bias_grad
from convolt.core.views import Operand, is_channels_last
from convolt.core.warm import Bound
from convolt.memory_order.algorithms import plan_copy
from convolt.memory_order.api import copied_by_torch

if TYPE_CHECKING:
    from convolt.convolution.select import ConvPlan


class Leaving(enum.Enum):
    """How torch could take a call whole, and give its result the right memory order."""

    NEVER = enum.auto()
    AS_IT_IS = enum.auto()
    REORDERED = enum.auto()  # once the input has been made channels-last


class Binding(NamedTuple):
    """What a bound call depends on, apart from its tensors."""

    settings: tuple[Any, ...]  # from `fused_settings`
    options: str
    needs: tuple[bool, ...]  # whether first, second and bias get a gradient; empty if none does
    leaving: Leaving
    may_recompute: bool  # if so perhaps under other options, and torch has to save what we would
    folding: Folding | None  # that makes the task's weight of the second operand
    is_joined: bool  # to other layers of a block, with which it shares its guard and autograd node
    copy: Shape | None = None  # the strides of autocast's copy of the weight, if they are fixed


def gradients_needed(first: Tensor, second: Tensor, bias: Tensor | None) -> tuple[bool, ...]:
    return first.requires_grad, second.requires_grad, bias is not None and bias.requires_grad


def bind(
    binding: Binding,
    context: Context,
    first: Operand,
    second: Operand,
    bias: Operand | None,
    *others: Operand | None,
) -> Bound:
    """A planner. Under autocast, the second operand and the bias may be yet to be cast."""
    from convolt.convolution import planner

    settings, options, needs, leaving, may_recompute, folding, is_joined, copy = binding
    task, history, terms = settings[0], others[0] if others else None, others[1:]
    if is_joined and to_torch.is_host_bound(task, context, first.dtype):
        for_host = binding._replace(options=options + HOST_BOUND)
        stated = context._replace(options=Options.parse(for_host.options))
        bound = bind(for_host, stated, first, second, bias, *others)
        if bound.plan is not None and not bound.is_torchs:
            return bound
    is_uncast = second.dtype is not first.dtype
    weight, added = second, bias
    is_copied = is_uncast or folding is not None
    if is_uncast:
        added = bias and Operand.dense(bias.shape, first.dtype)
    if is_copied:
        task = planner.with_order(task, first, second)  # which the copy's layout must not change
        if folding is not None:
            weight = Operand.dense(task.geometry.weight, second.dtype, bool(task.channels_last))
        weight = planner.cast_weight(task, context, first, weight, needs)
        weight = replace(weight, strides=copy or weight.strides)

    def plan_of(task: Task, *operands: Operand | None) -> "ConvPlan":
        return find_ahead(op.plan_fused, (task, *settings[1:]), options, context, operands)

    is_torchs = leaving is not Leaving.NEVER and to_torch.is_cheaper(
        task, context, (first, weight, added), needs, is_uncast, is_joined, plan_of
    )
    if is_torchs and (by_torch := to_torch.convolving(task, first, second, needs, is_joined)):
        if leaving is Leaving.REORDERED:
            return Bound(lambda input, *rest: by_torch.run(copied_by_torch(input, True), *rest))
        return by_torch
    is_torchs &= leaving is Leaving.AS_IT_IS and not may_recompute

    plan = plan_of(task, first, weight, None, history, added, *terms)
    cast: Plan[Any] | None = None
    if folding is not None:
        cast = find_ahead(plan_fold, (folding, False, weight), options, context, (second, None))
    elif is_uncast:
        cast = find_ahead(plan_copy, weight, options, context, (second, None))
    forward = _forward(plan, cast, bias if is_uncast else None)
    if not needs:
        return Bound(Linked(lambda *given: forward(*given)[0], 3 + len(others)), is_torchs, plan)
    if folding is None:
        wanted = Wanted(task, options, needs, (first.strides, second.strides))
        stage = _stage(forward, wanted, second.dtype, is_copied)
    else:  # the folded gradient stays wide, so that the weight's is rounded once
        wanted = Wanted(task, options, needs, (first.strides, weight.strides))
        unfolding = folding, second.dtype, is_channels_last(second.shape, second.strides), True
        stage = _stage(forward, wanted, sum_dtype(second.dtype), True)
        stage = stage._replace(uncopy=lambda grad: folded(grad, *unfolding))
    return Bound(alone(stage, 3), is_torchs, plan, stage=stage)


def _forward(plan: "ConvPlan", cast: Plan[Any] | None, wide_bias: Operand | None) -> Script:
    """It gives the result, and the second operand as it was read.

    Our kernels read a bias in any dtype, so only the vendor needs it cast.
    """
    reading = wide_bias and plan.with_operands(bias=wide_bias)
    casts_bias, plan = wide_bias is not None and reading is None, reading or plan

    def forward(
        calls: Calls, first: Any, second: Any, bias: Any, history: Any = None, *terms: Any
    ) -> Any:
        if cast is not None:
            second = calls.run(cast, second, None)
        if casts_bias:
            bias = calls.call(methodcaller("to", plan.problem.dtype), bias)
        return calls.run(plan, first, second, None, history, bias, *terms), second

    return forward


def _stage(forward: Script, wanted: Wanted, dtype: torch.dtype, is_copied: bool) -> Stage:
    """`dtype` is that of the gradients of the second operand and the bias.

    A cast weight is kept, as torch keeps it, so that an optimiser may step before `backward`.
    """

    def bind_backward(needs: Needs, *tensors: Any) -> Script:
        settings = wanted._replace(needs=needs), dtype
        return find(backward_script, settings, wanted.options, tensors)[0]

    def unbound_backward(needs: Needs, grad: Tensor, *kept: Any) -> Any:
        return op.gradients(wanted._replace(needs=needs), grad, kept)

    second = BY_PRODUCT if is_copied else 1
    keeps = 0 if wanted.needs[1] else None, second if wanted.keeps_second else None
    copies = 1 if is_copied else None
    return Stage(forward, wanted.needs, keeps, bind_backward, unbound_backward, copies)


def as_convolution(result: Callable[[], Tensor], wanted: Wanted, *tensors: Any) -> Tensor:
    """Another result, with the derivatives of the convolution of first, second and bias."""
    return find(_bind_as_convolution, wanted, wanted.options, tensors)(*tensors, result)


def _bind_as_convolution(
    wanted: Wanted, context: Context, first: Operand, second: Operand, bias: Operand | None
) -> Callable[..., Tensor]:
    forward = calling(lambda *given: (given[3](), given[1]), 2)
    return alone(_stage(forward, wanted, second.dtype, False), 4)


def backward_script(
    settings: tuple[Wanted, torch.dtype], context: Context, grad: Operand, *saved: Any
) -> tuple[Script, tuple[torch.dtype, ...]]:
    """A planner, of the passes and the bias's sum, with the dtypes of the three gradients.

    The vendor gives that of a parameter in the dtype of its cast, and autograd then widens it.
    """
    wanted, dtype = settings
    options, needs_bias = wanted.options, wanted.needs[2]
    bias = Operand.dense(grad.shape[1:2], grad.dtype) if needs_bias else None
    plans: dict[int, ConvPlan] = {}  # by the operand whose gradient each computes
    for index, task, first, second in wanted.passes(grad, saved):
        operands = first, second, None, None, bias if wanted.sums_bias(task) else None
        plans[index] = find_ahead(op.plan_pass, task, options, context, operands)
    if 1 in plans and dtype is not grad.dtype:
        plans[1] = _widened(plans[1], dtype)
    reorder = _shared_reorder(plans, grad, options, context)
    # Each plan, and the places of its operands among the gradient and the saved tensors.
    steps = [(index, plans[index], a, b) for index, _, a, b in wanted.passes(0, (1, 2))]
    summed = plans[1].problem.bias if 1 in plans else None

    def sum_bias(grad: Tensor) -> Tensor:
        assert bias is not None
        return sum_bias_grad(grad, AT_ONCE.empty(bias, grad))

    def backward(calls: Calls, *tensors: Any) -> list[Any]:
        grads = [None, None, calls.call(sum_bias, tensors[0]) if bias and not summed else None]
        if reorder is not None:
            tensors = (calls.run(reorder, tensors[0], None), *tensors[1:])
        for index, plan, one, other in steps:
            sums = None
            if index and summed:
                sums = grads[2] = calls.empty(summed, tensors[0])
            grads[index] = calls.run(plan, tensors[one], tensors[other], None, None, sums)
        return grads

    results = *(plans[i].problem.result if i in plans else grad for i in (0, 1)), summed or grad
    return backward, tuple([each.dtype for each in results])


def _widened(plan: "ConvPlan", dtype: torch.dtype) -> "ConvPlan":
    """A weight gradient that is written in the dtype of the parameters, if our kernels run it."""
    weight, bias = plan.problem.weight, plan.problem.bias
    wide = Operand(weight.shape, weight.strides, dtype), bias and Operand.dense(bias.shape, dtype)
    return plan.with_operands(weight=wide[0], bias=wide[1]) or plan


def _shared_reorder(
    plans: "dict[int, ConvPlan]", grad: Operand, options: str, context: Context
) -> Plan[Any] | None:
    """If both GEMMs would make the gradient channels-last: one copy, which `plans` then read."""
    from convolt.convolution.rules import PLAIN

    both = [plan for plan in plans.values() if plan.algorithm in PLAIN]
    if len(both) < 2 or is_channels_last(grad.shape, grad.strides):
        return None
    role = next(name for name in ("input", "output") if all(p.problem.reads(name) for p in both))
    last = Operand.dense(grad.shape, grad.dtype, True)
    sharing = {index: plan.with_operands(**{role: last}) for index, plan in plans.items()}
    for index, plan in sharing.items():
        if plan is None or plan.program.launches >= plans[index].program.launches:
            return None
    plans.update(sharing)  # type: ignore[arg-type]
    return find_ahead(plan_copy, True, options, context, (grad, None))
