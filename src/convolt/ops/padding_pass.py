"""An Inductor pass: a convolution reads a zero-padded or concatenated input where its parts lie.

Causal video layers join cached frames to their input and pad the result. With dynamic sizes,
Inductor's kernel for that copy can take longer than the convolution.
"""

from types import ModuleType
from typing import Any

import torch
from torch._inductor import pattern_matcher
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from convolt.ops import conv, fused
from convolt.ops.conv_compiled import PACKED, unpacked
from convolt.ops.conv_settings import Settings
from convolt.planning import compiling
from convolt.planning.tasks import Fused
from convolt.problems.conv import Pass

_aten = torch.ops.aten


def register(post_grad: ModuleType) -> None:
    pattern = pattern_matcher.CallFunctionVarArgs([conv.OPERATOR, PACKED])
    pattern_matcher.register_graph_pattern(pattern, pass_dict=post_grad.pass_patterns[1])(_rewrite)


def _rewrite(match: Any, padded: Node, weight: Node, bias: Node | None, *args: Any) -> None:
    node, value = match.output_node(), _value(padded)
    settings = unpacked(*args) if node.target is PACKED else Settings(*args)
    if not (
        _is_made_for(node, padded, _aten.constant_pad_nd.default)
        and settings.computes == Pass.FORWARD.value
        and set(settings.padding_mode.split(",")) == {"zeros"}
        and compiling.reads_padding_in_place(value, settings.resolved_options())
    ):
        return
    source: Any
    source, widths, *fill = _arguments(padded)
    rank, widths = value.dim() - 2, list(_value(widths))
    if fill not in ([], [0]) or len(widths) > 2 * rank:
        return
    widths += [0] * (2 * rank - len(widths))
    if not all(guard_or_false(width >= 0) for width in widths):  # torch would crop
        return

    copies, history = [padded], None
    if _is_made_for(padded, source, _aten.cat.default) and _prepends_frames(source):
        copies.append(source)
        history, source = _arguments(source)[0]
        widths[-2] += _value(history).shape[2]
    before = [a + b for a, b in zip(_value(settings.before), widths[-2::-2], strict=True)]
    after = [a + b for a, b in zip(_value(settings.after), widths[::-2], strict=True)]
    if not all(map(has_static_value, (*before, *after))):
        return

    settings = settings._replace(before=list(map(int, before)), after=list(map(int, after)))
    node.target = fused.OPERATOR
    node.args = (source, weight, bias, *Fused(history=history), *settings)
    node.meta["eager_input_vals"] = _value(node.args), {}  # whose strides Inductor keeps to
    for copy in copies:
        match.graph.erase_node(copy)


def _value(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta["val"])


def _arguments(node: Node) -> tuple[Any, ...]:
    return (*node.args, *node.kwargs.values())


def _is_made_for(reader: Node, node: Node, operator: Any) -> bool:
    """Whether the operator made this for one use, and its operands still hold the same values."""
    regions = {pattern_matcher.get_mutation_region_id(node.graph, n) for n in (node, reader)}
    return (
        node.target is operator
        and list(node.users) == [reader]
        and reader.args.count(node) == len(regions) == 1
    )


def _prepends_frames(cat: Node) -> bool:
    parts, *axis = _value(_arguments(cat))
    joined = _value(cat)
    return (
        axis in ([2], [2 - joined.dim()])
        and len(parts) == 2
        and all(part.dtype == joined.dtype for part in parts)
        and all(guard_or_false(part.numel() > 0) for part in parts)
    )
