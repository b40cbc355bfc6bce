"""Runs a convolution, and the batch norm, addition and activation that follow it, as one call.

The children are left as they are. Their parent runs a rewritten graph of its `forward`. No call
moves: where both terms of a sum come from convolutions, the later one adds the earlier's result.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from convolt.nn.eager import is_inference, is_plain_tensor
from convolt.nn.fused_calls import run_fused, run_fused_sum
from convolt.nn.outlines import CAPACITY, Part, joined, survey
from convolt.nn.roles import SKIPPED, read_sum, role_of
from convolt.nn.stock_code import all_hold

Forward = Callable[..., Any]

_FORWARDS: dict[tuple[Part, ...], Forward | None] = {}


def fused_forward(original: Any) -> Forward:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            not (self.training or kwargs)
            and is_inference(self, args)
            and all(map(is_plain_tensor, args))
            and all_hold(SKIPPED)
        ):
            modules: list[Module] = []
            parts: list[Part] = []
            survey(self, original, len(args), modules, parts)
            if rewritten := _look_up(tuple(parts), len(args)):
                return rewritten(*modules, *args)
        return original.forward(self, *args, **kwargs)

    return forward


def _look_up(parts: tuple[Part, ...], inputs: int) -> Forward | None:
    try:
        return _FORWARDS[parts]
    except KeyError:
        pass
    graph = joined(parts, inputs)
    fused = [_fuse(graph, n) for n in list(graph.nodes) if role_of(n).kind == "convolution"]
    forward = GraphModule(Module(), graph).forward if any(fused) else None
    if len(_FORWARDS) >= CAPACITY:
        _FORWARDS.clear()
    _FORWARDS[parts] = forward
    return forward


def _fuse(graph: Graph, node: Node) -> bool:
    """Merge the steps after a convolution into its call, and say whether there were any."""
    steps = [node]
    norm: tuple[Any, ...] = (None, None)  # its parent and its name
    added: tuple[Any, ...] = ()
    activation = None
    while len(steps[-1].users) == 1 and activation is None:
        (user,) = steps[-1].users
        kind, detail = role_of(user)
        if kind == "norm" and len(steps) == 1 and detail == role_of(node).detail:
            norm = user.args[:2]
        elif kind == "activation":
            activation = detail
        elif added or not (added := _addition(steps, user)):
            break
        steps.append(user)
    if len(steps) == 1:
        return False
    # The call stays where the convolution was, since a later step may overwrite its input.
    node.target = run_fused_sum if added else run_fused
    node.args = (*node.args, *norm, activation, *added)
    steps[-1].replace_all_uses_with(node)
    for step in reversed(steps[1:]):
        graph.erase_node(step)
    return True


def _addition(steps: list[Node], user: Node) -> tuple[Any, ...]:
    """The last arguments of `run_fused_sum`, if `user` is a sum that the call can take over."""
    found = read_sum(user)
    # A step in between might compute the other term, or change it.
    if found is None or [step.next for step in steps] != [*steps[1:], user]:
        return ()
    is_left = found.left is steps[-1]
    other = found.right if is_left else found.left
    if other is steps[-1]:
        return ()
    # The call writes a new tensor, so nothing else may know the one that the code overwrites.
    is_private = role_of(other).kind == "convolution" and len(other.users) == 1
    if found.in_place and not (is_left or is_private):
        return ()
    return other, not is_left, found.in_place
