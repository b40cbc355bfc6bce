"""Rewrites a block's graph: layers join into chains, and chains that feed each other into groups.

Where both terms of an addition end chains, the later one adds the earlier's. No call moves, but for
those without any effect that compute such a term, as from a diffusion model's time step.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from convolt.nn import tracing
from convolt.nn.chains import Chain
from convolt.nn.patterns import scales_by_one
from convolt.nn.proxies import Inputs, Path
from convolt.nn.tapes import spans_of
from convolt.nn.tracing import Trace, role_of

_ROW = ("convolution", "norm", "activation")


class Group(NamedTuple):
    """Chains in a row, of whose results only the last is read by other code."""

    chains: tuple[int, ...]  # their places in `Rewritten.chains`
    operands: tuple[tuple[int, ...], ...]  # of each, among the group's inputs and then the results


class Rewritten(NamedTuple):
    # Takes the holders and the block's inputs, after a function of a group's place and inputs.
    forward: Callable[..., Any]
    chains: list[Chain]
    groups: list[Group]  # first each chain on its own


@functools.lru_cache(maxsize=tracing.CAPACITY)
def rewrite(
    traces: tuple[Trace | None, ...], holders: tuple[Path, ...], inputs: Inputs
) -> Rewritten | None:
    """None if there is nothing to fuse."""
    graph = tracing.join_traces(traces, inputs)
    paths = dict(zip(graph.nodes, holders, strict=False))
    with graph.inserting_before():
        run = graph.placeholder("run")
    for node in [*graph.nodes]:
        if role_of(node).kind == "convolution" and len(node.users) == 1:
            _hoist_term(node)
    chains = {
        node: _fuse(graph, node, paths)
        for node in graph.nodes
        if role_of(node).kind in ("convolution", "norm")
    }
    if not any(map(_is_fused, chains.values())):
        return None
    leading = (node for node in graph.nodes if _leads_a_layer(node, chains))
    chains = dict(sorted([*chains.items(), *map(_as_chain, leading)], key=operator.itemgetter(0)))
    places = {node: place for place, node in enumerate(chains)}
    groups = [Group((p,), (tuple(range(len(node.args))),)) for node, p in places.items()]
    for members in _groups_among(graph, chains):
        own = [chains[node] for node in members]
        if any(chain.layer for chain in own) and sum(len(chain.paths) for chain in own) > 1:
            chains |= {node: chains[node]._replace(is_joined=True) for node in members}
        *hidden, last = members
        inner = {*hidden} - {node.args[1] for node in members if chains[node].overwrites_other}
        for node in inner:
            (user,) = node.users
            reader = chains[user].layer if user.args[0] is node else None
            chains[node] = chains[node]._replace(is_inner=True, reader=reader)
            if user.args[0] is node and chains[node].addition == "add":
                chains[user] = chains[user]._replace(is_private=True)
        place, given = places[last], last.args
        if hidden:
            given = tuple(dict.fromkeys(a for n in members for a in n.args if a not in hidden))
            known = [*given, *members]
            operands = tuple(tuple(map(known.index, node.args)) for node in members)
            place = len(groups)
            groups.append(Group(tuple(places[node] for node in members), operands))
        last.target, last.args = _call, (run, place, *given)
        for node in reversed(hidden):
            graph.erase_node(node)
    return Rewritten(GraphModule(Module(), graph).forward, [*chains.values()], groups)


def _call(run: Callable[..., Any], *args: Any) -> Any:
    return run(*args)


def _hoist_term(layer: Node) -> None:
    """Compute what is added to the layer's result before the row of layers that ends in it."""
    (user,) = layer.users
    between, row = list[Node](), [layer]
    while (node := (between or row)[-1].next) is not user and _may_be_hoisted(node):
        between.append(node)
    while [*(before := row[0].prev).users] == row[:1] and role_of(before).kind in _ROW:
        row.insert(0, before)
    if node is user and tracing.read_addition(user) and all(map(_has_no_effect, row)):
        for each in between:
            row[0].prepend(each)


def _may_be_hoisted(node: Node) -> bool:
    return role_of(node).kind not in ("convolution", "norm") and _has_no_effect(node)


def _has_no_effect(node: Node) -> bool:
    kind, detail = role_of(node)
    if kind in ("norm", "activation"):
        return bool(detail if kind == "norm" else not detail.in_place)
    is_view = node.target in (operator.getitem, "unsqueeze") and len(node.all_input_nodes) == 1
    return is_view or kind in ("linear", "convolution")


def _leads_a_layer(node: Node, chains: dict[Node, Chain]) -> bool:
    """Whether it is an activation that only the next layer reads. A group holds its own inputs."""
    is_read = [*node.users] == [node.next] and node.next in chains and node.next.args[0] is node
    is_convolved = (
        is_read and chains[node.next].layer is not None and node not in node.next.args[1:]
    )
    return is_convolved and role_of(node).kind == "activation" and _has_no_effect(node)


def _as_chain(activation: Node) -> tuple[Node, Chain]:
    activation.args, activation.kwargs = activation.args[-1:], {}
    return activation, Chain(activation=role_of(activation).detail)


def _is_fused(chain: Chain) -> bool:
    return chain.is_convolved or len(chain.paths) > 1 or bool(chain.addition or chain.activation)


def _groups_among(graph: Graph, chains: dict[Node, Chain]) -> list[Sequence[Node]]:
    nodes = [*graph.nodes]
    places = {node: place for place, node in enumerate(nodes)}

    def reader_of(node: Node) -> int | None:
        if node not in chains or len(node.users) != 1:
            return None
        (user,) = node.users
        return places[user] if user in chains and user.args.count(node) == 1 else None

    spans = spans_of([*map(reader_of, nodes)])
    return [nodes[span.start : span.stop] for span in spans if nodes[span.start] in chains]


def _fuse(graph: Graph, node: Node, paths: dict[Node, Path]) -> Chain:
    """Merge the nodes after a convolution or a norm into it. Its arguments become the chain's."""

    def path_of(call: Any) -> Path:
        return *paths[call.args[0]], *call.args[1]

    is_norm = role_of(node).kind == "norm"
    nodes, operands = [node], [node.args[2]]
    chain = Chain(layer=path_of(node), is_private=True)
    if is_norm:
        chain = Chain(norm=path_of(node), is_private=_is_private_sum(operands[0]))
    while len(nodes[-1].users) == 1 and chain.activation is None and not chain.divides:
        (user,) = nodes[-1].users
        kind, detail = role_of(user)
        # The norm's call moves up, so nothing in between may touch its statistics.
        if kind == "norm" and len(nodes) == 1 and not is_norm and node.next is user:
            chain = chain._replace(norm=path_of(user))
        elif kind == "activation":
            if chain.norm and nodes[-1].next is not user:  # it may return its input
                break
            chain = chain._replace(activation=detail)
        elif not chain.addition and (found := _read_addition(nodes, user)):
            operands.append(found[0])
            chain = chain._replace(addition=found[1], other_is_left=found[2])
        elif chain.addition == "add" and _divides_by_one(user):
            chain = chain._replace(divides=True)
        else:
            break
        nodes.append(user)
    readers = [role_of(user).kind for user in nodes[-1].users]
    # The call stays where the chain began, since a later node may overwrite its input.
    node.args = tuple(operands)
    if len(nodes) > 1:
        nodes[-1].replace_all_uses_with(node)
    for each in reversed(nodes[1:]):
        graph.erase_node(each)
    return chain._replace(is_convolved=bool(chain.norm) and readers == ["convolution"])


def _divides_by_one(node: Node) -> bool:
    return node.target is operator.truediv and scales_by_one(node.target, node.args)


def _is_private_sum(node: Any) -> bool:
    """Whether it is a new tensor that only one call reads."""
    found = tracing.read_addition(node)
    return found is not None and not found.in_place and len(node.users) == 1


def _read_addition(nodes: list[Node], user: Node) -> tuple[Node, str, bool] | None:
    """The other term, the operator and whether that term is its left, if the chain can add it."""
    found = tracing.read_addition(user)
    # A node in between might compute the other term, or change it.
    if found is None or [each.next for each in nodes] != [*nodes[1:], user]:
        return None
    comes_first = found.left is nodes[-1]
    other = found.right if comes_first else found.left
    if other is nodes[-1]:
        return None
    # The call writes a new tensor, so nothing else may know the one that the code overwrites.
    is_private = role_of(other).kind == "convolution" and len(other.users) == 1
    if found.in_place and not (comes_first or is_private):
        return None
    return other, "iadd" if found.in_place else "add", not comes_first
