"""Runs a chain of convolution, norm, addition and activation in fewer calls.

The children are left as they are. Their parent runs a rewritten graph of its `forward`. No call
moves: where both terms of an addition end such chains, the later one adds the earlier's.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from convolt.compat.private import autocast_enabled, in_forward_mode, in_function_mode
from convolt.convolution.call import call as call_conv
from convolt.core.dispatch import PLAIN_TYPES, any_subclass
from convolt.core.epilogue import Epilogue
from convolt.core.views import lies_last
from convolt.nn import norm_calls, tracing
from convolt.nn.blocks import fuses_by_placeholders
from convolt.nn.calls import (
    PRECISION,
    convolve_batch,
    is_batch,
    is_like_result,
    own_call,
    result_is_channels_last,
    wants_channels_last,
)
from convolt.nn.guards import all_hold, is_checkpointed, is_eager, is_inference
from convolt.nn.memory import (
    EPILOGUES,
    bind_layer,
    is_left,
    is_unfused,
    last_bound,
    leave,
    may_leave,
    note,
    note_unfused,
)
from convolt.nn.patterns import Activation
from convolt.nn.readings import Reading
from convolt.nn.redirect import Defer, deferring_mode
from convolt.nn.tracing import SKIPPED, Trace, collect_traces, is_settled, role_of

_PLAIN_TYPES = frozenset(PLAIN_TYPES)

# Taking in fewer activations and additions saves the host less than a parent's checks cost it,
# which only an input of so many elements makes up for.
_FEWEST_TAKEN_CALLS, _FEWEST_ELEMENTS = 4, 2**23

_weight_and_bias_in = operator.itemgetter("weight", "bias")


def fused_forward(original: Any) -> Callable[..., Any]:
    """The `forward` of the subclass that takes the place of a parent's class, `original`."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or not args
            or (len(args) == 1 and is_left(self, args[0]))
            or (in_function_mode() and deferring_mode())
        ):
            return original.forward(self, *args, **kwargs)
        if fuses_by_placeholders(self, original, (*args, *kwargs.values())):
            with Defer(self, fuses=True):
                return original.forward(self, *args, **kwargs)
        if (
            not (kwargs or is_unfused(self, len(args)) or in_forward_mode() or is_checkpointed())
            and _PLAIN_TYPES.issuperset(map(type, args))
            and is_eager()
            and all_hold(SKIPPED)
        ):
            modules: list[Module] = []
            traces: list[Trace | None] = []
            collect_traces(self, original, len(args), modules, traces)
            rewritten = _rewrite(tuple(traces), len(args))
            if rewritten is None:
                if all(map(is_settled, modules)):
                    note_unfused(self, len(args))
                return original.forward(self, *args)
            run = _Run(is_inference(self, args), rewritten.is_slight)
            result = rewritten.forward(run, *modules, *args)
            is_idle = run.declined == rewritten.sites if run.infers else not run.has_fused
            if is_idle and len(args) == 1 and all(map(is_settled, modules)):
                leave(self, args[0])
            return result
        return original.forward(self, *args, **kwargs)

    return forward


class _Rewritten(NamedTuple):
    forward: Callable[..., Any]  # takes a `_Run`, the modules and the inputs
    sites: int  # the chains that have become one call
    is_slight: bool  # whether that saves the host less than the parent's checks cost it


@dataclass(slots=True)
class _Run:
    """One call of a rewritten graph."""

    infers: bool  # otherwise a convolution takes nothing in
    is_slight: bool
    declined: int = 0  # sites at which fusing would not have paid
    has_fused: bool = False  # a norm with anything after it


@functools.lru_cache(maxsize=tracing.CAPACITY)
def _rewrite(traces: tuple[Trace | None, ...], inputs: int) -> _Rewritten | None:
    """None if there is nothing to fuse."""
    graph = tracing.join_traces(traces, inputs)
    with graph.inserting_before():
        run = graph.placeholder("run")
    chains: list[list[str]] = []
    for node in graph.nodes:
        if role_of(node).kind in ("convolution", "norm") and (kinds := _fuse(graph, node, run)):
            chains.append(kinds)
    if not chains:
        return None
    has_norm = any("norm" in kinds for kinds in chains)
    is_slight = not has_norm and sum(len(kinds) - 1 for kinds in chains) < _FEWEST_TAKEN_CALLS
    return _Rewritten(GraphModule(Module(), graph).forward, len(chains), is_slight)


def _fuse(graph: Graph, node: Node, run: Node) -> list[str]:
    """Merge the nodes after a convolution or a norm into its call, and give the chain's kinds."""
    chain, absent = [node], (None, None)
    # Each as its parent and its name.
    layer, norm = (
        (absent, node.args[:2]) if role_of(node).kind == "norm" else (node.args[:2], absent)
    )
    added: tuple[Any, ...] = ()
    activation = None
    while len(chain[-1].users) == 1 and activation is None:
        (user,) = chain[-1].users
        kind, detail = role_of(user)
        # The norm's call moves up, so nothing in between may touch its statistics.
        if kind == "norm" and len(chain) == 1 and norm is absent and node.next is user:
            norm = user.args[:2]
        elif kind == "activation":
            if norm is not absent and chain[-1].next is not user:  # it may return its input
                break
            activation = tuple(detail)  # a graph holds no named tuple
        elif added or not (added := _addition_arguments(chain, user)):
            break
        chain.append(user)
    kinds = [role_of(each).kind for each in chain]
    readers = [role_of(user).kind for user in chain[-1].users]
    is_convolved = norm is not absent and readers == ["convolution"]
    if len(chain) == 1 and not is_convolved:
        return []
    # The call stays where the chain began, since a later node may overwrite its input.
    node.target = _run_chain
    node.args = (run, node.args[2], *layer, *norm, activation, is_convolved, *added)
    if len(chain) > 1:
        chain[-1].replace_all_uses_with(node)
    for each in reversed(chain[1:]):
        graph.erase_node(each)
    return kinds


def _addition_arguments(chain: list[Node], user: Node) -> tuple[Any, ...]:
    """The last arguments of `_run_chain`, if the call can take over `user`, an addition."""
    found = tracing.read_addition(user)
    # A node in between might compute the other term, or change it.
    if found is None or [each.next for each in chain] != [*chain[1:], user]:
        return ()
    comes_first = found.left is chain[-1]
    other = found.right if comes_first else found.left
    if other is chain[-1]:
        return ()
    # The call writes a new tensor, so nothing else may know the one that the code overwrites.
    is_private = role_of(other).kind == "convolution" and len(other.users) == 1
    if found.in_place and not (comes_first or is_private):
        return ()
    return other, "iadd" if found.in_place else "add", not comes_first


def _run_chain(
    run: _Run,
    input: Tensor,
    parent: Any,
    name: str | None,
    norm_parent: Any,
    norm_name: str | None,
    last: tuple[str, bool] | None,  # the `Activation`
    is_convolved: bool,
    other: Any = None,
    addition: str | None = None,
    other_is_left: bool = False,
) -> Any:
    """`activation(norm(layer(input)) + other)`, less the absent parts. A rewritten graph calls it.

    What one call cannot take in is left to the next, and in the end to torch, which broadcasts,
    promotes and picks a memory order by rules of its own.
    """
    layer, module = _child(parent, name), _child(norm_parent, norm_name)
    fits = addition is None or isinstance(other, Tensor)
    activation, declined = last and last[0], run.declined
    is_private = layer is not None
    if layer is not None:
        output = None
        if run.infers and fits:
            output = with_epilogue(run, layer, input, module, other, activation)
            if output is not None:
                return output
        if run.infers and addition and module is not None and run.declined == declined:
            output = with_epilogue(run, layer, input, module, None, None)
        input, module = (layer(input), module) if output is None else (output, None)
    if module is not None:
        output = (
            norm_calls.normalize(module, input, other, activation, is_convolved, is_private)
            if fits
            else None
        )
        if output is not None:
            if activation or addition or (is_convolved and autocast_enabled()):
                run.declined, run.has_fused = declined, True
            return output
        input = module(input)
    if addition is not None:
        input = getattr(operator, addition)(*((other, input) if other_is_left else (input, other)))
    return input if last is None else Activation(*last).apply(input)


def with_epilogue(
    run: _Run,
    layer: Any,
    input: Tensor,
    module: Any,
    residual: Tensor | None,
    activation: str | None,
) -> Any:
    """The layer's call with an epilogue, whose norm is `module`. None if that cannot be, or pay."""
    try:
        given = input, *_weight_and_bias_in(layer._parameters), None, None, residual
    except KeyError:  # one is computed, or hidden
        return None
    bound = None
    if module is None:
        bound = last_bound(layer, given, (activation,))
    else:
        for reading in module.__dict__.get(EPILOGUES, ()):
            if own := reading.tensors_of(module):
                whole = (*given, own[2], own[3], own[0], own[1])
                if bound := last_bound(layer, whole, (activation, reading)):
                    given = whole
                    break
    if bound is None:
        weight, bias = given[1:3]
        if run.is_slight and _may_decline(layer, input) and input.numel() < _FEWEST_ELEMENTS:
            run.declined += 1
            return None
        if not _can_fuse(layer, input, weight, bias, residual):
            return None
        extras: object = (activation,)
        epilogue = Epilogue(bias, None, residual, activation)
        if module is not None:
            if (found := _with_norm(epilogue, module, layer, input)) is None:
                return None
            epilogue, extras = found[0], (activation, found[1])
            given = (*given, *epilogue.terms[3:])
        bound = bind_layer(layer, given, epilogue, extras)
        if bound is None:
            return _convolve_unbound(layer, input, weight, epilogue)
    if bound.plan.algorithm == "vendor" and _may_decline(layer, input):  # which fuses nothing
        run.declined += 1
        return None
    return bound.run(*given)


def _may_decline(layer: Module, input: Tensor) -> bool:
    return may_leave(input) and PRECISION not in layer.__dict__


def _convolve_unbound(layer: Any, input: Tensor, weight: Any, epilogue: Epilogue[Tensor]) -> Any:
    bias, _, residual, activation, norm = epilogue[:5]
    if layer.transposed:
        return call_conv(*own_call(layer, input, weight, bias), None, epilogue)
    call = layer._layer_call(input, weight, bias)
    order = result_is_channels_last(layer, call, lies_last(input))
    return convolve_batch(layer, call, order, norm=norm, residual=residual, activation=activation)


def _can_fuse(layer: Any, input: Tensor, weight: Any, bias: Any, other: Tensor | None) -> bool:
    # Without a batch axis, a norm would take another axis for the channels.
    if any_subclass(input, weight, bias) or not is_batch(input, layer._rank):
        return False
    if weight is None or not weight.is_floating_point():
        return False
    # Few 1-D results are channels-last, and only some of torch's norms keep them so.
    if layer._rank == 1 and not wants_channels_last(layer):
        if lies_last(weight) or (lies_last(input) and input.is_contiguous()):
            return False
    if other is None or layer.transposed:
        return other is None
    call = layer._layer_call(input, weight, bias)
    return is_like_result(other, call, result_is_channels_last(layer, call, lies_last(input)))


def _child(parent: Any, name: str | None) -> Any:
    return None if name is None else parent._modules[name]


def _with_norm(
    epilogue: Epilogue[Tensor], module: Module, layer: Module, input: Tensor
) -> tuple[Epilogue[Tensor], Reading] | None:
    """With the module's norm and its own activation, if the layer's kernel can apply them."""
    if (found := norm_calls.epilogue_reading(module, layer, input)) is None:
        return None
    reading, norm, activation = found
    if activation and (epilogue.activation or epilogue.residual is not None):
        return None
    if reading not in module.__dict__.get(EPILOGUES, ()):
        note(module, EPILOGUES, reading)
    return epilogue._replace(norm=norm, activation=activation or epilogue.activation), reading
