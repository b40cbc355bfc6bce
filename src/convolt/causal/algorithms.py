"""The algorithms of short causal convolution, and the plans of its calls."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convolt.causal import torch_ops
from convolt.causal.problem import (
    WIDEST,
    Backward,
    CausalProblem,
    Forward,
    StepTerms,
    Terms,
    Update,
    has_channels_last,
)
from convolt.core.algorithm import Algorithm, Config, Program, allocating
from convolt.core.devices import why_no_triton
from convolt.core.plans import Context, Plan, first_that_applies
from convolt.core.views import LONGEST_AXIS, Operand

_STATES = ("initial_states", "final_states", "final_grad")
_MOST_ELEMENTS = 2**32  # keeps the number of lanes within 31 bits


class Triton(Algorithm[CausalProblem]):
    name = "triton"

    def why_not(self, problem: CausalProblem) -> str | None:
        operands = {name: each for name, each in problem.operands.items() if each}
        if (width := operands["weight"].shape[-1]) > WIDEST:
            return f"needs a kernel of up to {WIDEST} taps, got {width}"
        batch, channels, *tokens = problem.x.shape
        length = math.prod(tokens) + 2 * width + 16  # with all that a row may be rounded up by
        counts = [batch * length, batch * channels, channels * width]
        counts += [operands[name].numel for name in _STATES if name in operands]
        if max(counts) > LONGEST_AXIS or problem.x.numel > _MOST_ELEMENTS:
            return f"cannot index a call on shape {problem.x.shape}"
        return why_no_triton(problem.device, *(each.dtype for each in operands.values()))

    def configs(self, problem: CausalProblem) -> Sequence[Config | None]:
        from convolt.causal.gpu import backward, forward

        if isinstance(problem, Forward):
            return (forward.config_for(problem),)
        return (backward.config_for(problem) if isinstance(problem, Backward) else None,)

    def prepare(self, problem: CausalProblem, config: Any) -> Program:
        from convolt.causal.gpu import backward, forward, update
        from convolt.runtime.recorder import record

        if isinstance(problem, Update):
            return record(problem, update.lower)
        lower: Any = forward.lower if isinstance(problem, Forward) else backward.lower
        return record(problem, functools.partial(lower, config=config))


class Torch(Algorithm[CausalProblem]):
    name = "torch"

    def prepare(self, problem: CausalProblem, config: None) -> Program:
        return Program(allocating(problem, functools.partial(_FILLS[type(problem)], problem)))


ALGORITHMS = (Triton(), Torch())


def _forward(problem: Forward, *tensors: Any) -> None:
    terms, (output, final) = Terms(*tensors[:-2]), tensors[-2:]
    with torch.no_grad():
        output.copy_(
            torch_ops.convolved(terms, problem.activation, problem.skipped, output.shape[2])
        )
        if final is not None:
            final.copy_(torch_ops.final_states(terms, len(final)))


def _backward(problem: Backward, *tensors: Any) -> None:
    terms, grads, results = Terms(*tensors[:6]), tensors[6:8], tensors[8:]
    found = torch_ops.gradients(terms, problem.activation, problem.skipped, *grads)
    for result, grad in zip(results, found, strict=True):
        if result is not None:
            result.copy_(grad)


def _update(problem: Update, *tensors: Any) -> None:
    tensors[-1].copy_(torch_ops.updated(StepTerms(*tensors[:-1]), problem.activation))


_FILLS: dict[type, Any] = {Forward: _forward, Backward: _backward, Update: _update}


class Output(NamedTuple):
    """What a forward pass gives."""

    activation: str | None
    dtype: torch.dtype
    channels_last: bool
    sequences: int = 0  # final states
    skipped: int = 0  # as in `Pass`
    added: int = 0  # tokens, beyond the input's


def forward_results(output: Output, terms: Terms[Any]) -> list[Any]:
    """The shape, dtype and order of each. The terms are operands, or fake tensors."""
    (batch, channels, length), held = terms.x.shape, terms.weight.shape[-1] - 1
    like = terms.x if terms.initial_states is None else terms.initial_states
    states = (output.sequences, channels, held), like.dtype, True
    tokens = (batch, channels, length + output.added), output.dtype, output.channels_last
    return [tokens, states if output.sequences else None]


def backward_results(terms: Terms[Any], channels_last: bool) -> list[Any]:
    """Likewise, for an input in this order."""
    pairs = zip(terms, (channels_last, False, False, True), strict=False)
    return [None if each is None else (each.shape, each.dtype, last) for each, last in pairs]


def _dense(results: list[Any]) -> list[Any]:
    return [each and Operand.dense(*each) for each in results]


def plan_forward(output: Output, context: Context, *operands: Any) -> Plan[Any]:
    terms = Terms(*operands[:6])
    settings: Any = {"activation": output.activation, "skipped": output.skipped}
    results = _dense(forward_results(output, terms))
    problem = Forward(*terms, *results, **settings, device=context.device)
    return first_that_applies(problem, ALGORITHMS, context.options)


def plan_backward(settings: tuple[Any, int], context: Context, *operands: Any) -> Plan[Any]:
    """The settings are the activation, and the outputs that were skipped."""
    named: Any = {"activation": settings[0], "skipped": settings[1], "device": context.device}
    results = backward_results(Terms(*operands[:6]), has_channels_last(operands[0].strides))
    problem = Backward(*operands[:8], *_dense(results), **named)
    return first_that_applies(problem, ALGORITHMS, context.options)


def plan_update(activation: str | None, context: Context, *operands: Any) -> Plan[Any]:
    x = operands[0]
    output = Operand.dense(x.shape, x.dtype, has_channels_last(x.strides))
    named: Any = {"output": output, "activation": activation, "device": context.device}
    return first_that_applies(Update(*operands[:6], **named), ALGORITHMS, context.options)
