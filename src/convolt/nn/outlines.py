"""The graph of a parent's `forward`, opened into those children that end in a term of a sum.

An outline is looked up at each call by all that it depends on, so an edit to the model cannot make
it stale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node, map_arg
from torch.nn import Module

from convolt.nn.plain_code import Reading, attribute_values, read_forward
from convolt.nn.roles import PARENTS, Role, read_sum, role_of, role_of_child, role_of_function
from convolt.nn.tracing import call_child, trace

CAPACITY = 1024  # an attribute that changes at each step makes a new graph each time


@dataclass(frozen=True, eq=False)
class Outline:
    """One module's `forward`, in which every step has its role."""

    graph: Graph
    # The calls to open, in the graph's order: if the module is the outermost, and if it is opened.
    openings: tuple[dict[Node, str], dict[Node, str]]


Part = Outline | None  # None: the module is called as it is

_OUTLINES: dict[object, Part] = {}


def survey(
    module: Module, original: type[Module], inputs: int, modules: list[Module], parts: list[Part]
) -> None:
    """Append the module and its outline, and then the same for each child to open."""
    is_inner = bool(modules)
    outline = _look_up(module, original, inputs, is_inner)
    modules.append(module)
    parts.append(outline)
    if outline is not None:
        for name in outline.openings[is_inner].values():
            child: Any = module._modules[name]
            survey(child, PARENTS[type(child)], 1, modules, parts)


def joined(parts: Sequence[Part], inputs: int) -> Graph:
    """One new graph of a survey's outlines. It takes the survey's modules, and then the inputs."""
    graph = Graph()
    modules = [graph.placeholder(f"m{i}") for i in range(len(parts))]
    arguments = [graph.placeholder(f"a{i}") for i in range(inputs)]
    if parts[0] is not None:
        inner = zip(parts[1:], modules[1:], strict=True)
        graph.output(_copy(graph, parts[0], [modules[0], *arguments], inner, False))
    return graph


def _copy(
    graph: Graph,
    outline: Outline,
    arguments: Sequence[Any],
    inner: Iterator[tuple[Part, Node]],
    is_inner: bool,
) -> Any:
    *steps, output = outline.graph.nodes
    values = dict(zip(steps, arguments, strict=False))
    for node in steps[len(arguments) :]:
        part, child = next(inner) if node in outline.openings[is_inner] else (None, None)
        if part is None:
            values[node] = graph.node_copy(node, values.__getitem__)
        else:
            values[node] = _copy(graph, part, (child, values[node.args[2]]), inner, True)
    return map_arg(output.args[0], values.__getitem__)


def _look_up(module: Module, original: Any, inputs: int, is_inner: bool) -> Part:
    reading = read_forward(original)
    # Nothing checks that an opened child is given a tensor.
    if reading is None or not reading.traceable or (is_inner and reading.expects_none):
        return None
    values = attribute_values(module, reading)
    if values is None:
        return None
    children = module._modules
    names, roles = tuple(children), tuple(map(role_of_child, children.values()))
    key = (reading, inputs, names, roles, values, is_inner)
    try:
        return _OUTLINES[key]
    except KeyError:
        pass
    outline = _outline(module, original, reading, inputs, dict(zip(names, roles, strict=True)))
    if outline and is_inner and not isinstance(outline.graph.output_node().args[0], Node):
        outline = None  # each use of a returned list would get its own copy
    if len(_OUTLINES) >= CAPACITY:
        _OUTLINES.clear()
    _OUTLINES[key] = outline
    return outline


def _outline(
    module: Module,
    original: type[Module],
    reading: Reading,
    inputs: int,
    roles: dict[str, Role | None],
) -> Part:
    try:
        graph = trace(module, original, reading, inputs)
    except Exception:  # such as a branch on a tensor; the original raises any real fault
        return None
    for node in list(graph.nodes):
        if node.target is not call_child:
            node.meta["role"] = role_of_function(node) if node.op != "output" else None
        elif len(node.args) == 3 and isinstance(node.args[2], Node) and not node.kwargs:
            node.meta["role"] = roles[node.args[1]]
        if role_of(node).kind == "identity":
            node.replace_all_uses_with(node.args[2])
            graph.erase_node(node)
    parents = [node for node in graph.nodes if role_of(node).kind == "parent"]
    added = [node for node in parents if any(map(read_sum, node.users))]
    ends = [n for n in parents if n in added or any(user.op == "output" for user in n.users)]
    return Outline(graph, ({n: n.args[1] for n in added}, {n: n.args[1] for n in ends}))
