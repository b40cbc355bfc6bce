"""An Inductor pass: a convolution reads a zero-padded or concatenated input where its parts lie.

Causal video layers join cached frames to their input and pad the result. With dynamic sizes,
Inductor's kernel for that copy can take longer than the convolution.
"""

import operator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from convolt.compat import inductor
from convolt.convolution import compiled, fused, op, quantize
from convolt.convolution.op import PACKED, SchemaArguments, unpacked
from convolt.convolution.problem import Pass
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Shape

OPERATORS = op.OPERATOR, PACKED, fused.OPERATOR

_aten = torch.ops.aten


class _Parts(NamedTuple):
    """What an input was made of."""

    source: Node
    history: Node | None
    before: list[Any]  # zeros, before the history if there is one
    after: list[Any]
    copies: list[Node]  # that made it, the last one first


def register(post_grad: ModuleType) -> None:
    # The operators' derivatives shape a compiled graph too.
    inductor.add_to_cache_key(sorted(Path(__file__).parents[1].rglob("*.py")))
    inductor.add_pattern(post_grad.pass_patterns[1], OPERATORS, _rewrite)


def _rewrite(match: Any, input: Node, weight: Node, bias: Node | None, *args: Any) -> None:
    node = match.output_node()
    history: Any = None
    epilogue = Epilogue[Any](bias)
    if node.target is fused.OPERATOR:
        (_, _, history, epilogue), settings = fused.read_schema((input, weight, bias, *args))
    else:
        settings = unpacked(*args) if node.target is PACKED else SchemaArguments(*args)
    quantizer = _quantizer(node, input)
    reader, shapes = quantizer or node, (_traced_shape(weight), _traced_shape(node))
    if (
        settings.computes != Pass.FORWARD.value
        or set(settings.padding_mode.split(",")) != {"zeros"}
        or history is not None
        or not compiled.reads_padding_in_place(_value(reader.args[0]), *shapes, settings)
        or (parts := _parts(reader)) is None
    ):
        return
    before = list(map(operator.add, _value(settings.before), parts.before))
    after = list(map(operator.add, _value(settings.after), parts.after))
    if parts.history is not None and quantizer is None:  # which would join it to the input
        before[0] += _value(parts.history).shape[2]
    if not all(map(has_static_value, (*before, *after))):
        return

    settings = settings._replace(before=list(map(int, before)), after=list(map(int, after)))
    if quantizer is None:
        input, history = parts.source, parts.history
    else:
        _call(quantizer, quantize.OPERATOR, parts.source, parts.history, *quantizer.args[2:])
        input.meta["val"] = _value(quantizer)[0]
    tensors: Any = input, weight, history, epilogue
    _call(node, fused.OPERATOR, *fused.schema_arguments(tensors), *settings)
    for copy in parts.copies:
        match.graph.erase_node(copy)


def _traced_shape(node: Node) -> Shape:
    """Only speed rests on it, so it needs no guard. A size that depends on data counts as 1."""
    return tuple(size or 1 for size in inductor.hinted(_value(node).shape))


def _quantizer(convolution: Node, input: Node) -> Node | None:
    """The call that quantises this input, for the convolution alone and with no history yet."""
    if not _is_made_for(convolution, input, operator.getitem):
        return None
    maker: Any = input.args[0]
    return maker if maker.target is quantize.OPERATOR and maker.args[1] is None else None


def _parts(reader: Node) -> _Parts | None:
    """Those of its first argument, if that is a copy with zeros around its spatial axes."""
    source: Any = reader.args[0]
    rank, copies = _value(source).dim() - 2, list[Node]()

    def peel(target: Any) -> tuple[Any, ...]:
        """The arguments that made `source`, if this operator did."""
        if not _is_made_for(copies[-1] if copies else reader, source, target):
            return ()
        copies.append(source)
        return *source.args, *source.kwargs.values()

    # A change of memory order. In 2-D it spares our kernel a transpose.
    if rank != 2 and (reordered := peel(_aten.clone.default)):
        source = reordered[0]
    if not (padding := peel(_aten.constant_pad_nd.default)):
        return None
    source, widths = padding[0], list(_value(padding[1]))
    if padding[2:] not in ((), (0,)) or len(widths) > 2 * rank:
        return None
    if not all(guard_or_false(width >= 0) for width in widths):  # torch would crop
        return None
    widths += [0] * (2 * rank - len(widths))
    history = None
    if _prepends_frames(source) and (joined := peel(_aten.cat.default)):
        history, source = joined[0]
    return _Parts(source, history, widths[-2::-2], widths[::-2], copies)


def _is_made_for(reader: Node, node: Node, target: Any) -> bool:
    """Whether the target made this for one use, and its operands still hold the same values."""
    regions = {inductor.get_mutation_region_id(node.graph, n) for n in (node, reader)}
    return (
        node.target is target
        and list(node.users) == [reader]
        and reader.args.count(node) == len(regions) == 1
    )


def _prepends_frames(node: Node) -> bool:
    if node.target is not _aten.cat.default:
        return False
    (parts, *axis), joined = _value(node.args), _value(node)
    return (
        axis in ([2], [2 - joined.dim()])
        and len(parts) == 2
        and all(part.dtype == joined.dtype and guard_or_false(part.numel() > 0) for part in parts)
    )


def _call(node: Node, target: Any, *args: Any) -> None:
    """Make the node another call."""
    values = _value(args)
    node.target, node.args = target, args
    node.meta["eager_input_vals"] = values, {}  # whose strides Inductor keeps to
    with values[0].fake_mode:
        node.meta["val"] = target(*values)


def _value(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta["val"])
