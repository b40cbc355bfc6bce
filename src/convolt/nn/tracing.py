"""Traces a parent's `forward` into a `torch.fx` graph whose nodes are labelled for fusion.

`torch.fx.Tracer` would patch `Module` for every thread while it traced. Here the code runs on a
shallow copy of the module, whose children and tensors are proxies. The graph takes the module as
its first argument, so it serves any module of the same structure.

Each child is one call in it, but a child block is inlined if it is a unit of one convolution, or
stands beside a norm or before an addition. A trace is looked up by all that it depends on, so no
edit to the model makes it stale.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy, map_arg
from torch.nn import Module

from convolt.compat import private
from convolt.compat.private import is_hooked
from convolt.nn import patterns
from convolt.nn.bytecode import Summary, attribute_values, read_forward, with_globals
from convolt.nn.conv import CALL, is_plain_convolution
from convolt.nn.guards import (
    MODULE_CALL,
    Stock,
    read_call,
    read_names,
    unwrapped,
)
from convolt.nn.readings import summary_of_norm

Path = tuple[str, ...]  # the names that lead from a block to a module in it
# The types of a call's arguments, and the names of the last ones, which it gives by keyword.
Inputs = tuple[tuple[type, ...], tuple[str, ...]]


class Role(NamedTuple):
    """The part that a child module, or a node, can play in a fused call."""

    kind: str  # "convolution", "norm", "activation", "identity", "unit", "parent" or "other"
    detail: Any = None  # the `Activation`, or the module's truth value


class Addition(NamedTuple):
    left: Node
    right: Node
    in_place: bool  # in `left`


@dataclass(frozen=True, eq=False)
class Trace:
    """One module's `forward`, in which every node has its role."""

    graph: Graph
    # The calls to inline, in order: if the module is the outermost, and if it is itself inlined.
    inlined: tuple[dict[Node, str], dict[Node, str]]


ONE_TENSOR: Inputs = (Tensor,), ()
CAPACITY = 1024  # an attribute that changes at each step makes a new graph each time

# The classes whose `forward` may become part of their parent's graph, with the class that has it.
PARENTS: dict[type[Module], type[Module]] = {nn.Sequential: nn.Sequential}

_IDENTITY = Role("identity")
_OTHER = {truth: Role("other", truth) for truth in (False, True, None)}
_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")
_CHAINED = frozenset(["convolution", "norm", "activation", "identity"])
_CONVOLUTION, _NORM = Role("convolution"), Role("norm")
_STOCK = {cls: read_call(cls) for cls in (nn.Identity, nn.Dropout, *patterns.LAYERS)}
# What a fused call skips that no `forward` names: tensor methods, and what `functional` calls.
SKIPPED = (
    *read_names(torch.Tensor, "relu", "relu_", "add", "add_", "__add__", "__iadd__"),
    *read_names(torch, "relu", "relu_", "batch_norm"),
)

_TRACES: dict[object, Trace | None] = {}
_UNSEEN: Any = object()


def module_at(block: Module, path: Path) -> Any:
    return functools.reduce(getattr, path, block)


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
        for name in trace.inlined[is_inner].values():
            child: Any = module._modules[name]
            collect_traces(child, unwrapped(type(child)), ONE_TENSOR, (*path, name), traces)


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
    children = module._modules
    names, roles = tuple(children), tuple(map(_role_of_child, children.values()))
    key = (summary, inputs, names, roles, values, is_inner)
    trace = _TRACES.get(key, _UNSEEN)
    if trace is not _UNSEEN:
        return trace
    try:
        graph = _record(module, original, summary, inputs)
    except Exception:  # such as a branch on a tensor; the original raises any real fault
        trace = None
    else:
        trace = _label(graph, dict(zip(names, roles, strict=True)), is_inner)
    if len(_TRACES) >= CAPACITY:
        _TRACES.clear()
    _TRACES[key] = trace
    return trace


# Roles


def _label(graph: Graph, roles: dict[str, Role | None], is_inner: bool) -> Trace | None:
    *nodes, output = graph.nodes
    for node in nodes:
        if node.target is not _call_child:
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
    return any(map(read_addition, call.users)) or any(role_of(n) == _NORM for n in neighbours)


def role_of(node: Node) -> Role:
    return node.meta.get("role") or _OTHER[None]


def read_addition(node: Node) -> Addition | None:
    """The node as a plain addition of two values, if it is one."""
    terms, in_place = node.args, node.target in ("add_", operator.iadd)
    if node.target is _apply_operator and terms[0] == "iadd":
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
    return is_plain and all(map(is_as_shipped, parent.children()))


def is_as_shipped(child: Module) -> bool:
    if is_hooked(child) or ("weight" in vars(child) or "bias" in vars(child)):
        return False
    return stock_of(type(child)).is_intact(child)


def stock_of(cls: type[Module]) -> Stock:
    return _STOCK.get(cls) or getattr(cls, CALL, MODULE_CALL)


def is_stock_layer(module: Module) -> bool:
    """Whether it is an activation, identity or dropout of torch's, which a graph may skip."""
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
    if cls in _STOCK:
        return _activation_role(cls, state)
    if summary_of_norm(child):
        return _NORM
    is_computed = hasattr(cls, "weight") or hasattr(cls, "bias")  # by a parametrization
    is_plain = is_plain_convolution(child) and not is_computed
    return _CONVOLUTION if is_plain else None


def _is_unit(parent: Module) -> bool:
    """Whether it holds one convolution, and nothing that a chain could not take in."""
    kinds = [role.kind for role in map(_role_of_child, parent._modules.values()) if role]
    return kinds.count("convolution") == 1 and _CHAINED.issuperset(kinds)


def truth_of(child: Module) -> bool | None:
    try:
        return bool(child)
    except TypeError:  # a compiled module has a `__len__`, even around one that lacks it
        return None


# Recording


def _record(module: Module, original: type[Module], summary: Summary, inputs: Inputs) -> Graph:
    """The graph of `original.forward` on such tensors or None. Raises if there is no such graph."""
    tracer = _Tracer(Graph())
    kinds, keywords = inputs
    this, *given = [tracer.proxy(tracer.graph.placeholder(f"a{i}")) for i in range(len(kinds) + 1)]
    values = [None if kind is NoneType else each for kind, each in zip(kinds, given, strict=True)]
    count = len(values) - len(keywords)
    args, kwargs = values[:count], dict(zip(keywords, values[count:], strict=True))
    shallow = object.__new__(original)
    state = vars(shallow)
    state.update(vars(module))
    state["_modules"] = {
        name: None if child is None else _Child(this, name, truth_of(child))
        for name, child in module._modules.items()
    }
    lists = {}
    for name in summary.attributes:
        value = getattr(module, name, None)
        if isinstance(value, Tensor):
            state[name] = tracer.create_proxy("call_function", getattr, (this, name), {})
        elif not _is_literal(value):
            raise ValueError(f"a graph cannot hold {name}")
        elif isinstance(value, list):
            lists[name], state[name] = value, value.copy()
    result = _without(summary.foreign, original.forward)(shallow, *args, **kwargs)
    tracer.graph.output(tracer.create_arg(result))
    if any(state[name] != value for name, value in lists.items()):
        raise ValueError("the code changes a list, which the graph would not")
    return tracer.graph


def _without(names: set[str], function: Any) -> Any:
    """The function, such that a call of one of these globals raises."""
    if not names:
        return function
    return with_globals(function, function.__globals__ | dict.fromkeys(names))


def _is_literal(value: object) -> bool:
    """A graph would freeze a tensor, and turn a `torch.Size` into a tuple."""
    if isinstance(value, (tuple, list)):
        return type(value) in (tuple, list) and all(map(_is_literal, value))
    return not isinstance(value, Tensor)


class _Child:
    """Records each call of a child as one node."""

    def __init__(self, parent: Proxy, name: str, truth: bool | None) -> None:
        self._parent, self._name, self._truth = parent, name, truth

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (self._parent, self._name, *args)
        return self._parent.tracer.create_proxy("call_function", _call_child, args, kwargs)

    def __bool__(self) -> bool:
        if self._truth is None:
            raise ValueError(f"{self._name} has no truth value")
        return self._truth


class _Value(Proxy):
    """A `Proxy`, less the places where its graph would differ from the code."""

    def __getattr__(self, name: str) -> Any:
        if inspect.isdatadescriptor(getattr(Tensor, name, None)):  # read now, not at its first use
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Attribute(self, name)

    def __iter__(self) -> Iterator[Any]:
        """`Proxy` would index for `a, b = x`, and so overlook a third item."""
        frame = sys._getframe(1)
        ops = dis.get_instructions(frame.f_code)
        op = next(each for each in ops if each.offset == frame.f_lasti)
        if op.opname != "UNPACK_SEQUENCE":
            raise ValueError("the code loops over a traced value")
        items: Any = self.tracer.create_proxy("call_function", _unpacked, (self, op.argval), {})
        return iter([items[index] for index in range(op.argval)])

    def __rpow__(self, base: Any) -> Any:  # fx would write `-2 ** x`
        return self.tracer.create_proxy("call_function", _apply_operator, ("pow", base, self), {})

    def __repr__(self) -> str:
        raise ValueError("the code turns a traced value into text")

    def _in_place(self, name: str, other: Any) -> Any:
        """`Proxy` records `a += b` as `a + b`, which other names for `a` would not see."""
        return self.tracer.create_proxy("call_function", _apply_operator, (name, self, other), {})


class _Attribute(_Value, private.ProxyAttribute):
    pass


class _Tracer(private.GraphAppendingTracer):
    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)


def _call_child(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return module._modules[name](*args, **kwargs)


def _unpacked(value: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(value)) != count:
        amount = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{amount} values to unpack (expected {count}, got {len(items)})")
    return items


def _apply_operator(name: str, target: Any, other: Any) -> Any:
    # Given the operator itself, fx would write `a += b`, and so change a number's other names.
    return getattr(operator, name)(target, other)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, f"i{_name}"))
