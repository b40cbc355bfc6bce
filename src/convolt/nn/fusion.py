"""Runs a convolution, and the batch norm, addition and activation that follow it, as one call.

The children are left as they are. Their parent runs a rewritten graph of its `forward`. No call
moves: where both terms of an addition come from convolutions, the later one adds the earlier's.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module, functional

from convolt.convolution.call import call as call_conv
from convolt.core.dispatch import PLAIN_TYPES, any_subclass
from convolt.core.dtypes import FLOATS
from convolt.core.epilogue import Epilogue, Norm
from convolt.core.views import lies_last
from convolt.nn import tracing
from convolt.nn.calls import (
    PRECISION,
    convolve_batch,
    is_batch,
    is_like_result,
    own_call,
    result_is_channels_last,
    wants_channels_last,
)
from convolt.nn.guards import all_hold, is_inference
from convolt.nn.memory import (
    bind_layer,
    is_left,
    is_unfused,
    last_bound,
    leave,
    may_leave,
    note_unfused,
)
from convolt.nn.tracing import SKIPPED, Trace, collect_traces, is_settled, role_of

_PLAIN_TYPES = frozenset(PLAIN_TYPES)

# Taking in fewer activations and additions saves the host less than a parent's checks cost it,
# which only an input of so many elements makes up for.
_FEWEST_TAKEN_CALLS, _FEWEST_ELEMENTS = 4, 2**23

_weight_and_bias_in = operator.itemgetter("weight", "bias")
_statistics_in = operator.itemgetter("running_mean", "running_var")


def fused_forward(original: Any) -> Callable[..., Any]:
    """The `forward` of the subclass that takes the place of a parent's class, `original`."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            not (self.training or kwargs or is_dynamo_compiling() or is_unfused(self))
            and not (len(args) == 1 and is_left(self, args[0]))
            and is_inference(self, args)
            and _PLAIN_TYPES.issuperset(map(type, args))
            and all_hold(SKIPPED)
        ):
            modules: list[Module] = []
            traces: list[Trace | None] = []
            collect_traces(self, original, len(args), modules, traces)
            if rewritten := _rewrite(tuple(traces), len(args)):
                run = _Run(rewritten.is_slight)
                result = rewritten.forward(run, *modules, *args)
                if run.declined == rewritten.sites and len(args) == 1:
                    if all(map(is_settled, modules)):
                        leave(self, args[0])
                return result
            if all(map(is_settled, modules)):
                note_unfused(self)
        return original.forward(self, *args, **kwargs)

    return forward


class _Rewritten(NamedTuple):
    forward: Callable[..., Any]  # takes a `_Run`, the modules and the inputs
    sites: int  # the convolutions that have taken something in
    is_slight: bool  # whether that saves the host less than the parent's checks cost it


@dataclass(slots=True)
class _Run:
    """One call of a rewritten graph."""

    is_slight: bool
    declined: int = 0  # sites at which fusing would not have paid


@functools.lru_cache(maxsize=tracing.CAPACITY)
def _rewrite(traces: tuple[Trace | None, ...], inputs: int) -> _Rewritten | None:
    """None if there is nothing to fuse."""
    graph = tracing.join_traces(traces, inputs)
    with graph.inserting_before():
        run = graph.placeholder("run")
    taken = [_fuse(graph, n, run) for n in list(graph.nodes) if role_of(n).kind == "convolution"]
    if not any(taken):
        return None
    kinds = [kind for each in taken for kind in each]
    is_slight = "norm" not in kinds and len(kinds) < _FEWEST_TAKEN_CALLS
    return _Rewritten(GraphModule(Module(), graph).forward, sum(map(bool, taken)), is_slight)


def _fuse(graph: Graph, node: Node, run: Node) -> list[str]:
    """Merge the nodes after a convolution into its call, and give their kinds."""
    chain = [node]
    norm: tuple[Any, ...] = (None, None)  # its parent and its name
    added: tuple[Any, ...] = ()
    activation = None
    while len(chain[-1].users) == 1 and activation is None:
        (user,) = chain[-1].users
        kind, detail = role_of(user)
        if kind == "norm" and len(chain) == 1 and detail == role_of(node).detail:
            norm = user.args[:2]
        elif kind == "activation":
            activation = detail
        elif added or not (added := _addition_arguments(chain, user)):
            break
        chain.append(user)
    if len(chain) == 1:
        return []
    # The call stays where the convolution was, since a later node may overwrite its input.
    node.target = _fused_conv_add if added else _fused_conv
    node.args = (run, *node.args, *norm, activation, *added)
    chain[-1].replace_all_uses_with(node)
    for each in reversed(chain[1:]):
        graph.erase_node(each)
    return [role_of(each).kind for each in chain[1:]]


def _addition_arguments(chain: list[Node], user: Node) -> tuple[Any, ...]:
    """The last arguments of `_fused_conv_add`, if the call can take over `user`, an addition."""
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
    return other, not comes_first, found.in_place


# The calls in a rewritten graph. Each names a child by its parent and its key there.


def _fused_conv(
    run: _Run,
    parent: Any,
    name: str,
    input: Tensor,
    norm_parent: Any,
    norm_name: str | None,
    activation: str | None,
) -> Any:
    """`activation(norm(layer(input)))`."""
    layer, module = parent._modules[name], _child(norm_parent, norm_name)
    result = with_epilogue(run, layer, input, module, None, activation)
    if result is not None:
        return result
    return _activated(layer(input) if module is None else module(layer(input)), activation)


def _fused_conv_add(
    run: _Run,
    parent: Any,
    name: str,
    input: Tensor,
    norm_parent: Any,
    norm_name: str | None,
    activation: str | None,
    other: Any,
    other_is_left: bool,
    in_place: bool,
) -> Any:
    """`activation(norm(layer(input)) + other)`."""
    layer, module = parent._modules[name], _child(norm_parent, norm_name)
    declined = run.declined
    if isinstance(other, Tensor):
        result = with_epilogue(run, layer, input, module, other, activation)
        if result is not None:
            return result
    # Torch broadcasts, promotes and picks a memory order by rules of its own.
    if run.declined > declined:
        output = layer(input) if module is None else module(layer(input))
    else:
        output = _fused_conv(run, parent, name, input, norm_parent, norm_name, None)
    add: Any = operator.iadd if in_place else operator.add
    return _activated(add(other, output) if other_is_left else add(output, other), activation)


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
        if module is not None:
            given += _statistics_in(module._buffers) + _weight_and_bias_in(module._parameters)
    except KeyError:  # one is computed, or hidden
        return None
    eps = None if module is None else module.eps
    bound = last_bound(layer, given, (activation, eps))
    if bound is None:
        weight, bias = given[1:3]
        norm: Any = None if module is None else Norm._make((*given[-4:], eps))
        if run.is_slight and _may_decline(layer, input) and input.numel() < _FEWEST_ELEMENTS:
            run.declined += 1
            return None
        if not _can_fuse(layer, input, weight, bias, norm, residual):
            return None
        epilogue = Epilogue(bias, None, residual, activation, norm)
        bound = bind_layer(layer, given, epilogue, (activation, eps))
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


def _can_fuse(
    layer: Any, input: Tensor, weight: Any, bias: Any, norm: Norm[Any] | None, other: Tensor | None
) -> bool:
    # Without a batch axis, a norm would take another axis for the channels.
    if any_subclass(input, weight, bias) or not is_batch(input, layer._rank):
        return False
    if weight is None or not weight.is_floating_point():
        return False
    # Few 1-D results are channels-last, and only some of torch's norms keep them so.
    if layer._rank == 1 and not wants_channels_last(layer):
        if lies_last(weight) or (lies_last(input) and input.is_contiguous()):
            return False
    if norm is not None and not _can_read(norm, layer, weight):
        return False
    if other is None or layer.transposed:
        return other is None
    call = layer._layer_call(input, weight, bias)
    return is_like_result(other, call, result_is_channels_last(layer, call, lies_last(input)))


def _child(parent: Any, name: str | None) -> Any:
    return None if name is None else parent._modules[name]


def _can_read(norm: Norm[Tensor], layer: Any, weight: Tensor) -> bool:
    """Whether a kernel can read a batch norm's own tensors as they are."""
    shape = (weight.shape[1] * layer.groups if layer.transposed else weight.shape[0],)
    if norm.mean is None or norm.variance is None:  # it takes the batch's own
        return False
    return all(
        type(term) in PLAIN_TYPES
        and term.shape == shape
        and term.device == weight.device
        and term.dtype in FLOATS
        and term.is_contiguous()
        for term in norm.terms
        if term is not None
    )


def _activated(output: Any, activation: str | None) -> Any:
    return output if activation is None else getattr(functional, activation)(output)
