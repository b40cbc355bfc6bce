"""Traces a parent's `forward` into a `torch.fx` graph whose nodes are labelled for fusion.

Each child is one call in it, but a child block is inlined if it is a unit of one convolution, or
stands beside a norm or before an addition. A trace is looked up by all that it depends on, so no
edit to the model makes it stale.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, map_arg
from torch.nn import Module

from convolt.compat.private import is_hooked
from convolt.nn import patterns
from convolt.nn.bytecode import attribute_values, read_forward
from convolt.nn.conv import CALL, is_plain_convolution
from convolt.nn.guards import MODULE_CALL, Stock, read_call, read_names, read_stock, unwrapped
from convolt.nn.proxies import Inputs, Path, apply_operator, call_child, module_at, record, truth_of
from convolt.nn.readings import summary_of_norm


class Role(NamedTuple):
    """The part that a child module, or a node, can play in a fused call."""

    # "convolution", "norm", "activation", "identity", "linear", "unit", "parent" or "other"
    kind: str
    detail: Any = None  # the `Activation`, whether a norm has no effect, or a module's truth value


class Addition(NamedTuple):
    left: Node
    right: Node
    in_place: bool  # in `left`


@dataclass(frozen=True, eq=False)
class Trace:
    """One module's `forward`, in which every node has its role."""

    graph: Graph
    # The calls to inline, in order: if the module is the outermost, and if it is itself inlined.
    inlined: tuple[dict[Node, Path], dict[Node, Path]]


ONE_TENSOR: Inputs = (Tensor,), ()
CAPACITY = 1024  # an attribute that changes at each step makes a new graph each time

# The classes whose `forward` may become part of their parent's graph, with the class that has it.
PARENTS: dict[type[Module], type[Module]] = {nn.Sequential: nn.Sequential}

_IDENTITY = Role("identity")
_OTHER = {truth: Role("other", truth) for truth in (False, True, None)}
_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")
_CHAINED = frozenset(["convolution", "norm", "activation", "identity"])
_CONVOLUTION, _LINEAR = Role("convolution"), Role("linear")
_STOCK = {cls: read_call(cls) for cls in (nn.Identity, nn.Dropout, nn.Linear, *patterns.LAYERS)}
_STOCK[nn.ModuleList] = read_stock(nn.ModuleList, "__iter__", "__getitem__", "__len__")
# What a fused call skips that no `forward` names: tensor methods, and what `functional` calls.
SKIPPED = (
    *read_names(torch.Tensor, "relu", "relu_", "add", "add_", "__add__", "__iadd__"),
    *read_names(torch, "relu", "relu_", "batch_norm"),
)

_TRACES: dict[object, Trace | None] = {}
_UNSEEN: Any = object()


def lists_in(parent: Module) -> list[str]:
    """The names of its `ModuleList`s of layers that may join. Larger blocks would not gain."""
    return [name for name, child in parent._modules.items() if _lists_layers(child)]


def _lists_layers(child: Any) -> bool:
    if type(child) is not nn.ModuleList or not is_as_shipped(child):
        return False
    roles = map(_role_of_child, child._modules.values())
    is_numbered = [*child._modules] == [*map(str, range(len(child._modules)))]
    return is_numbered and all(role and role.kind in (*_CHAINED, "unit") for role in roles)


def collect_traces(
    module: Module,
    original: Any,
    inputs: Inputs,
    path: Path,
    traces: list[tuple[Path, Trace | None]],
) -> None:
    """Append the module's path and its trace, and then the same for each child to inline.

    A module whose trace is None is called as it is.
    """
    is_inner = bool(path)
    trace = _cached_trace(module, original, inputs, is_inner)
    traces.append((path, trace))
    if trace is not None:
        for inner in trace.inlined[is_inner].values():
            child = module_at(module, inner)
            collect_traces(child, unwrapped(type(child)), ONE_TENSOR, (*path, *inner), traces)


def join_traces(traces: Sequence[Trace | None], inputs: Inputs) -> Graph:
    """One new graph of the collected traces. It takes their modules, and then the inputs."""
    graph = Graph()
    modules = [graph.placeholder(f"m{i}") for i in range(len(traces))]
    arguments = [graph.placeholder(f"a{i}") for i in range(len(inputs[0]))]
    inner = zip(traces[1:], modules[1:], strict=True)

    def copy(trace: Trace, given: Sequence[Any], is_inner: bool) -> Any:
        *nodes, output = trace.graph.nodes
        values = dict(zip(nodes, given, strict=False))
        for node in nodes[len(given) :]:
            callee, child = next(inner) if node in trace.inlined[is_inner] else (None, None)
            if callee is None:
                values[node] = graph.node_copy(node, values.__getitem__)
            else:
                values[node] = copy(callee, (child, values[node.args[2]]), True)
        return map_arg(output.args[0], values.__getitem__)

    if traces[0] is not None:
        graph.output(copy(traces[0], [modules[0], *arguments], False))
    return graph


def _cached_trace(module: Module, original: Any, inputs: Inputs, is_inner: bool) -> Trace | None:
    summary = read_forward(original)
    # Nothing checks that an inlined child is given a tensor.
    if summary is None or not summary.traceable or (is_inner and summary.expects_none):
        return None
    values = attribute_values(module, summary)
    if values is None:
        return None
    lists = lists_in(module)
    paths: list[Path] = [(name,) for name in module._modules]
    paths += [(name, index) for name in lists for index in module_at(module, (name,))._modules]
    roles = {path: _role_of_child(module_at(module, path)) for path in paths}
    key = (summary, inputs, tuple(lists), tuple(roles.items()), values, is_inner)
    trace = _TRACES.get(key, _UNSEEN)
    if trace is not _UNSEEN:
        return trace
    try:
        graph = record(module, original, summary, inputs, lists)
    except Exception:  # such as a branch on a tensor; the original raises any real fault
        trace = None
    else:
        trace = _label(graph, roles, is_inner)
    if len(_TRACES) >= CAPACITY:
        _TRACES.clear()
    _TRACES[key] = trace
    return trace


# Roles


def _label(graph: Graph, roles: dict[Path, Role | None], is_inner: bool) -> Trace | None:
    *nodes, output = graph.nodes
    for node in nodes:
        if node.target is not call_child:
            node.meta["role"] = _role_of_function(node)
        elif len(node.args) == 3 and isinstance(node.args[2], Node) and not node.kwargs:
            node.meta["role"] = roles[node.args[1]]
        if role_of(node).kind == "identity":
            node.replace_all_uses_with(node.args[2])
            graph.erase_node(node)
    if is_inner and not isinstance(output.args[0], Node):
        return None  # each use of a returned list would get its own copy
    parents = [node for node in graph.nodes if role_of(node).kind in ("parent", "unit")]
    added = [node for node in parents if role_of(node).kind == "unit" or _may_join(node)]
    ends = [node for node in parents if node in added or output in node.users]
    return Trace(graph, ({n: n.args[1] for n in added}, {n: n.args[1] for n in ends}))


def _may_join(call: Node) -> bool:
    """Whether the first or the last layer of a child might be fused with its neighbour here."""
    source: Any = call.args[2]
    if role_of(source).kind == "activation":
        source = source.args[-1]
    neighbours = (source, *call.users)
    return any(map(read_addition, call.users)) or "norm" in (role_of(n).kind for n in neighbours)


def role_of(node: Node) -> Role:
    return node.meta.get("role") or _OTHER[None]


def read_addition(node: Node) -> Addition | None:
    """The node as a plain addition of two values, if it is one."""
    terms, in_place = node.args, node.target in ("add_", operator.iadd)
    if node.target is apply_operator and terms[0] == "iadd":
        terms, in_place = terms[1:], True
    elif node.target not in _ADDITIONS or node.kwargs:
        return None
    match terms:
        case (Node() as left, Node() as right):
            return Addition(left, right, in_place)
    return None


def _role_of_function(node: Node) -> Role | None:
    """That of a function or tensor method which takes one value."""
    if len(node.args) == len(node.all_input_nodes) == 1:
        return _activation_role(node.target, node.kwargs)
    return None


def _activation_role(form: object, settings: Mapping[str, Any]) -> Role | None:
    activation = patterns.read_activation_call(form, settings)
    return activation and Role("activation", activation)


def is_settled(parent: Module) -> bool:
    """Whether no patch or hook, either of which may pass, hides a child's role."""
    is_plain = read_forward(PARENTS.get(type(parent), type(parent))) is not None
    return is_plain and all(map(is_as_shipped, children_and_listed(parent)))


def children_and_listed(parent: Module) -> list[Module]:
    lists = (child for child in parent.children() if type(child) is nn.ModuleList)
    return [*parent.children(), *(each for child in lists for each in child.children())]


def is_as_shipped(child: Module) -> bool:
    if is_hooked(child) or ("weight" in vars(child) or "bias" in vars(child)):
        return False
    return stock_of(type(child)).is_intact(child)


def stock_of(cls: type[Module]) -> Stock:
    return _STOCK.get(cls) or getattr(cls, CALL, MODULE_CALL)


def is_stock_layer(module: Module) -> bool:
    """Whether it is a layer or a list of torch's, whose code a graph may skip or move."""
    return type(module) in _STOCK


def _role_of_child(child: Module | None) -> Role | None:
    if child is None:
        return None
    role = _role_as_shipped(child) if is_as_shipped(child) else None
    return role or _OTHER[truth_of(child)]


def _role_as_shipped(child: Any) -> Role | None:
    """A fused call checks the tensors."""
    cls, state = type(child), child.__dict__
    if unwrapped(cls) is PARENTS.get(cls):
        return Role("unit" if _is_unit(child) else "parent", truth_of(child))
    if cls is nn.Identity or (
        cls is nn.Dropout and patterns.drops_nothing(nn.functional.dropout, state)
    ):
        return _IDENTITY
    if cls is nn.Linear:
        return _LINEAR
    if cls in _STOCK:
        return _activation_role(cls, state)
    if summary := summary_of_norm(child):  # any other may write to its input or its statistics
        return Role("norm", summary.methods == {nn.GroupNorm.forward})
    is_computed = hasattr(cls, "weight") or hasattr(cls, "bias")  # by a parametrization
    is_plain = is_plain_convolution(child) and not is_computed
    return _CONVOLUTION if is_plain else None


def _is_unit(parent: Module) -> bool:
    """Whether it holds one convolution, and nothing that a chain could not take in."""
    kinds = [role.kind for role in map(_role_of_child, parent._modules.values()) if role]
    return kinds.count("convolution") == 1 and _CHAINED.issuperset(kinds)
