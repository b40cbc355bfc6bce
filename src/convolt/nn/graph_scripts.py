"""Inductor's passes after autograd: our calls lose the copies between them, and share scripts."""

import operator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from convolt.compat import inductor
from convolt.convolution import inductor_pass
from convolt.core.script_op import OPERATOR, Step, Steps

_aten = torch.ops.aten
_COPIES = _aten.clone.default, _aten.permute.default

# Of a script's results. Its inputs are held until it ends, and its call is cheap beside so many.
_MOST_BYTES = 2**28
_MOST_STEPS = 32


def drop_copies(joint_graph: ModuleType) -> None:
    operators = [OPERATOR, *inductor_pass.OPERATORS]
    inductor.add_pattern(joint_graph.pass_patterns[1], operators, _read_originals)


def merge_scripts(post_grad: ModuleType) -> None:
    inductor.add_graph_pass(post_grad.pass_patterns[2], OPERATOR, _merge_all)


def _read_originals(match: Any, *_: Any) -> None:
    """Inductor would keep a copy into the model's order and back, with no kernel to take it in."""
    node = match.output_node()
    for operand in node.all_input_nodes:
        node.replace_input_with(operand, _original(operand))
        _erase_unread(operand)


def _erase_unread(copy: Any) -> None:
    """Inductor would do so only later, and until then a script would have to return the source."""
    while copy.target in _COPIES and not copy.users and not inductor.is_erased(copy):
        source = copy.args[0]
        copy.graph.erase_node(copy)
        copy = source


def _original(copy: Any) -> Any:
    """The earliest node with the same values and strides."""
    original = source = copy
    if not isinstance(value := copy.meta.get("val"), Tensor):
        return copy
    axes = same = [*range(value.dim())]
    while source.target in _COPIES:
        if source.target is _aten.permute.default:
            axes = [source.args[1][axis] % len(axes) for axis in axes]
        source = source.args[0]
        if axes == same and inductor.same_sizes(source.meta["val"].stride(), value.stride()):
            original = source
    return original


def _merge_all(_: Graph, calls: list[Node]) -> None:
    for node in calls:
        if not inductor.is_erased(node):
            _merge(*_row_from(node))


def _row_from(first: Node) -> tuple[list[Node], list[Node]]:
    """The calls that can run as one, and the nodes in between that would have to wait for them."""
    calls, size, results = [first], _bytes_of(first), {first}
    waiting: dict[Node, None] = {}
    node = first.next
    while node.op != "output" and len(calls) < _MOST_STEPS and size < _MOST_BYTES:
        operands = node.all_input_nodes
        if node.target is OPERATOR:
            if any(each in waiting for each in operands) or _device_of(node) != _device_of(first):
                break
            calls.append(node)
            results.add(node)
            size += _bytes_of(node)
        elif node.target is operator.getitem and node.args[0] in calls:
            results.add(node)
        elif not _may_move(node, first):
            break
        elif any(each in results or each in waiting for each in operands):
            waiting[node] = None
        node = node.next
    return calls, [each for each in waiting if each < calls[-1]]


def _may_move(node: Any, beside: Node) -> bool:
    """Whether nothing tells if it runs before our calls or after them."""
    if node.op != "call_function" or node.target is operator.getitem:
        return True
    is_torchs = getattr(node.target, "namespace", None) in ("aten", "prims")
    is_size = isinstance(node.meta.get("val"), torch.SymInt)
    is_alike = node.meta.get("custom") == beside.meta.get("custom")  # which names the stream
    return (is_torchs or is_size) and is_alike and not node.is_impure()


def _device_of(call: Node) -> object:
    return call.meta["val"][0].device, call.meta.get("custom")


def _bytes_of(call: Node) -> int:
    values = call.meta["val"]
    return sum(inductor.hinted([each.numel()])[0] * each.itemsize for each in values)


def _merge(calls: list[Any], waiting: list[Node]) -> None:
    last = calls[-1]
    if len(calls) == 1:
        return
    results = [user for call in calls for user in call.users]
    inputs = [
        *dict.fromkeys(each for call in calls for each in call.args[0] if each not in results)
    ]
    places, steps, count = {each: at for at, each in enumerate(inputs)}, list[Step](), len(inputs)
    for call in calls:
        (step,) = Steps.read(call.args[1]).steps
        operands = [None if at is None else places[call.args[0][at]] for at in step.operands]
        steps.append(step._replace(operands=tuple(operands)))
        places |= {user: count + user.args[1] for user in call.users}
        count += len(call.meta["val"])
    outputs = [each for each in results if any(user not in calls for user in each.users)]
    text = Steps(tuple(steps), tuple([places[each] for each in outputs])).spelt()

    with last.graph.inserting_after(last):
        merged = last.graph.call_function(OPERATOR, (inputs, text))
    values = map_arg(merged.args, lambda node: node.meta["val"])
    found = [each.meta["val"] for each in outputs]
    merged.meta = last.meta | {"val": found, "eager_input_vals": (values, {})}
    for index, each in enumerate(outputs):
        each.args = merged, index
    for each in reversed([*outputs, *waiting]):
        merged.append(each)
    for call in reversed(calls):
        for each in (*call.users, call):
            call.graph.erase_node(each)
