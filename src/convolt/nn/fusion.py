"""Runs a convolution, and the batch norm and activation that follow it, as one call.

The children are left as they are. Their parent runs a rewritten graph of its `forward`, which is
looked up at each call by all that it depends on, so an edit to the model cannot make it stale.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module, functional

from convolt.nn.derived_weights import Norm, folded_weights
from convolt.nn.eager import is_inference, is_plain_tensor
from convolt.nn.layer_calls import (
    convolve_batch,
    is_batch,
    lies_channels_last,
    result_is_channels_last,
)
from convolt.nn.plain_code import Reading, attribute_values, read_forward
from convolt.nn.roles import Role, role_of_child, role_of_function
from convolt.nn.tracing import call_child, trace

Forward = Callable[..., Any]

_CAPACITY = 1024  # an attribute that changes at each step makes a new graph each time
_FORWARDS: dict[object, Forward] = {}


def fused_forward(original: Any) -> Forward:
    reading = read_forward(original)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            not (self.training or kwargs)
            and is_inference(self, args)
            and all(map(is_plain_tensor, args))
            and reading is not None
            and reading.traceable
        ):
            return _look_up(self, original, reading, len(args))(self, *args)
        return original.forward(self, *args, **kwargs)

    return forward


def _look_up(parent: Module, original: type[Module], reading: Reading, inputs: int) -> Forward:
    values = attribute_values(parent, reading)
    if values is None:
        return original.forward
    names, roles = tuple(parent._modules), tuple(map(role_of_child, parent._modules.values()))
    key = (original, inputs, names, roles, values)
    forward = _FORWARDS.get(key)
    if forward is None:
        try:
            graph = trace(parent, original, reading, inputs)
        except Exception:  # such as a branch on a tensor; the original raises any real fault
            graph = Graph()
        fused = _rewrite(graph, dict(zip(names, roles, strict=True)))
        forward = GraphModule(Module(), graph).forward if fused else original.forward
        if len(_FORWARDS) >= _CAPACITY:
            _FORWARDS.clear()
        _FORWARDS[key] = forward
    return forward


def _rewrite(graph: Graph, children: dict[str, Role | None]) -> bool:
    """Fuse what can be fused, and say whether there was any."""

    def role(node: Node) -> Role:
        found = None
        if node.target is not call_child:
            found = role_of_function(node) if node.op != "output" else None
        elif len(node.args) == 3 and isinstance(node.args[2], Node) and not node.kwargs:
            found = children[str(node.args[1])]
        return found or Role("other")

    fused = False
    for node in [node for node in graph.nodes if role(node).kind == "convolution"]:
        last, passed, norm, activation = node, [], None, None
        while len(last.users) == 1 and activation is None:
            (user,) = last.users
            kind, detail = role(user)
            if kind == "norm" and norm is None and detail == role(node).detail:
                norm = user.args[1]
            elif kind == "activation":
                activation = detail
            elif kind != "identity":
                break
            passed.append(user)
            last = user
        if norm is None and activation is None:
            continue
        # The call stays where the convolution was, since a later step may overwrite its input.
        node.target, node.args = _run_fused, (*node.args, norm, activation)
        last.replace_all_uses_with(node)
        for step in reversed(passed):
            graph.erase_node(step)
        fused = True
    return fused


def _run_fused(
    parent: Any, name: str, input: Tensor, norm_name: str | None, activation: str | None
) -> Any:
    layer = parent._modules[name]
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    norm = None if norm_name is None else Norm(norm_name, parent._modules[norm_name])
    if not is_batch(input, layer._rank):  # a norm would take another axis for the channels
        output = layer(input) if norm is None else norm.module(layer(input))
        return output if activation is None else getattr(functional, activation)(output)
    if layer.transposed:
        if norm is not None:
            weight, bias = folded_weights(layer, weight, bias, norm)
        return layer._convolve_transposed(input, weight, bias, layer.output_padding, activation)
    call = layer._layer_call(input, weight, bias)
    channels_last = result_is_channels_last(layer, call, lies_channels_last(input))
    return convolve_batch(layer, call, channels_last, norm=norm, activation=activation)
