"""Finds chains in a graph of Dynamo's, which shows what an accelerated model's code really ran.

That graph is not functional, so no call may move. A chain is a row of nodes with nothing in
between, of which each feeds only the next. Where both terms of a sum end chains, the later adds.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from convolt.compat import inductor, private
from convolt.convolution.compiled import LAYER, Layer
from convolt.convolution.problem import Pass, Task
from convolt.core.dtypes import FLOATS
from convolt.core.views import dense_strides, is_channels_last, same_addresses
from convolt.nn import patterns
from convolt.nn.norm_calls import NORM_CLASSES
from convolt.nn.probing import Kind, form_of
from convolt.nn.tracing import read_addition
from convolt.norm.problem import Normalization, Over, Terms

_CASTS = ("float", "to", "type_as")


@dataclass
class Chain:
    """`activation(norm(layer(upsample(input))) + residual)`, less the absent parts."""

    nodes: list[Node]
    input: Node
    layer: Node | None = None
    upsample: tuple[int, ...] = ()
    norm: Normalization | None = None  # after a layer, only one with running statistics
    terms: Terms[Any] = field(default_factory=lambda: Terms(None))  # the norm's own
    residual: Node | None = None
    activation: str | None = None

    @property
    def result(self) -> Node:
        return self.nodes[-1]


def value_of(node: Any) -> Any:
    """The fake tensor, unless the node gives something else or a transform has wrapped it."""
    value = node.meta.get(inductor.TRACED_VALUE) if isinstance(node, Node) else None
    return value if type(value) is private.FakeTensor else None


def shape_of(node: Node) -> tuple[int, ...]:
    return inductor.hinted(value_of(node).shape)


def order_of(node: Node) -> bool | None:
    """Whether a dense batch of floats is channels-last. None for other values, and in doubt."""
    value = value_of(node)
    if value is None or value.dtype not in FLOATS or not 3 <= value.dim() <= 5:
        return None
    shape, strides = shape_of(node), inductor.hinted(value.stride())
    if not all(shape):
        return None
    orders = [is_last for is_last in (False, True) if _lies(shape, strides, is_last)]
    if math.prod(shape[2:]) == 1 < shape[1]:  # a pooled batch, whose strides alone tell
        orders = [is_last for is_last in orders if is_channels_last(shape, strides) is is_last]
    return orders[0] if len(orders) == 1 else None


def _lies(shape: tuple[int, ...], strides: tuple[int, ...], channels_last: bool) -> bool:
    return same_addresses(shape, strides, dense_strides(shape, channels_last))


def layer_of(node: Any) -> Layer | None:
    """Of a call that `fuse=True` has taken."""
    if node.target is not LAYER or order_of(node) is None or value_of(node.args[0]) is None:
        return None
    layer = Layer.read(node.args[3])
    return layer if layer.fuses and all(shape_of(node.args[0])) else None


def task_of(layer: Any) -> Task:
    return Layer.read(layer.args[3]).task(*map(shape_of, layer.args[:2]))


def find_chains(graph: Graph) -> list[Chain]:
    # The fake tensors would not show how they were shaped at their nodes, or their tangents.
    if any(inductor.reshapes_in_place(n) or inductor.enters_forward_mode(n) for n in graph.nodes):
        return []
    chains: dict[Node, Chain] = {}  # by their results
    read_norm = functools.cache(_read_norm)  # a layer looks at the norm after it, and may leave it
    for node in graph.nodes:
        if chains and node <= next(reversed(chains)):
            continue
        chain = _with_upsampling(node, chains) if layer_of(node) else read_norm(node)
        if chain is not None:
            while _extend(chain, chains, read_norm):
                pass
            chains[chain.result] = chain
    return [*chains.values()]


def _feeds_only(node: Node, reader: Node) -> bool:
    return node.next is reader and [*node.users] == [reader]


def _is_like(node: Any, other: Node) -> bool:
    """Whether both give such batches of one shape, dtype and device."""
    one, two = value_of(node), value_of(other)
    is_alike = one is not None and (one.dtype, one.device) == (two.dtype, two.device)
    return is_alike and inductor.same_sizes(one.shape, two.shape)


def _keywords(node: Any) -> dict[str, Any] | None:
    """The arguments after the first, by name. None unless they are constants with known names."""
    if node.op not in ("call_function", "call_method") or node.all_input_nodes != [*node.args[:1]]:
        return None
    if len(node.args) == 1:
        return {**node.kwargs}
    if type(node.target) is not FunctionType:
        return None
    _, *named = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.items()
    return dict(named)


def _extend(chain: Chain, earlier: dict[Node, Chain], read_norm: Callable[[Node], Any]) -> bool:
    """Take in the next node, or after a layer the next norm."""
    last, node = chain.result, chain.result.next
    takes_more = chain.activation is None
    if chain.layer is last and (norm := read_norm(node)) and _is_frozen_after(norm, last):
        chain.norm, chain.terms, chain.activation = norm.norm, norm.terms, norm.activation
        chain.nodes += norm.nodes
        return True
    if not (_feeds_only(last, node) and _is_like(node, last)) or order_of(node) is None:
        return False
    # A layer's epilogue has no derivatives, and Inductor's pointwise kernels do.
    if chain.layer is not None and value_of(node).requires_grad:
        return False
    keywords = _keywords(node)
    if keywords is not None and (found := patterns.read_activation_call(node.target, keywords)):
        if not takes_more:
            return False
        chain.activation = found.name
    elif takes_more and chain.residual is None and (other := _other_term(node, last, earlier)):
        chain.residual = other
    elif not _changes_nothing(node, keywords):
        return False
    chain.nodes.append(node)
    return True


def _changes_nothing(node: Node, keywords: dict[str, Any] | None) -> bool:
    is_unscaled = not node.kwargs and patterns.scales_by_one(node.target, node.args)
    return is_unscaled or patterns.drops_nothing(node.target, keywords or {})


def _other_term(node: Node, term: Node, earlier: dict[Node, Chain]) -> Node | None:
    if (found := read_addition(node)) is None or found.left is found.right:
        return None
    other = found.right if found.left is term else found.left
    if found.in_place and other is found.left:
        # The chain writes a new tensor, so nothing else may know the one that the code overwrites.
        is_private = other in earlier and len(other.users) == 1
        # Under `no_grad`, that one would keep its history.
        if not is_private or value_of(other).requires_grad > value_of(term).requires_grad:
            return None
    return other if _is_like(other, term) else None


# Norms


def _is_frozen_after(norm: Chain, layer: Node) -> bool:
    is_frozen = norm.norm is not None and norm.norm.over is Over.NOTHING
    is_only_reader = norm.input is layer and {*layer.users} <= {*norm.nodes}
    infers = not value_of(norm.result).requires_grad
    return is_frozen and is_only_reader and infers and _is_like(norm.result, layer)


def _norm_call(node: Node) -> object:
    """Tells apart the calls of accelerated norms within which nodes were traced."""
    calls = inductor.module_calls(node)
    return next((call for call, cls in calls if NORM_CLASSES.get(cls) is cls), None)


def _read_norm(first: Node) -> Chain | None:
    """The call that starts at this node, if it computes one of our norms over axis 1."""
    call = None if first.op == "placeholder" else _norm_call(first)
    if call is None or (first.prev.op != "placeholder" and _norm_call(first.prev) == call):
        return None
    nodes = [each for each in _within(first, call) if not _counts_batch(each)]
    if not nodes or order_of(nodes[-1]) is None:
        return None
    *inner, result = nodes
    if not all(each.users and {*each.users} <= {*nodes} for each in inner):
        return None
    leaves = {leaf: None for node in nodes for leaf in node.all_input_nodes if leaf not in nodes}
    if any(value_of(leaf) is None for leaf in leaves):
        return None
    shape = shape_of(result)
    if not inductor.same_sizes(value_of(result).shape[1:2], shape[1:2]):  # a reading fixes it
        return None
    vectors = {leaf.name: leaf for leaf in leaves if shape_of(leaf) != shape}
    inputs = [leaf for leaf in leaves if leaf.name not in vectors]
    if len(inputs) != 1 or not all(map(_is_vector, vectors.values(), [shape[1]] * len(vectors))):
        return None

    def compute(input: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        values = {inputs[0]: input} | {vectors[name]: each for name, each in tensors.items()}
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*args, **kwargs)
        return values[result]

    given = value_of(inputs[0])
    tensors = {name: _ones_like(leaf) for name, leaf in vectors.items()}
    kind = Kind(1, shape[1], len(shape), False, given.dtype, given.device)
    if given.dtype not in FLOATS or (form := form_of(compute, tensors, kind)) is None:
        return None
    terms = Terms[Any]._make([name and vectors.get(name) for name in form.names])
    norm = form.norm._replace(activation=None)
    return Chain(nodes, inputs[0], norm=norm, terms=terms, activation=form.norm.activation)


def _within(node: Node, call: object) -> Iterator[Node]:
    while node.op != "output" and _norm_call(node) == call:
        yield node
        node = node.next


def _counts_batch(node: Node) -> bool:
    """Such a node stays in the graph."""
    value = value_of(node)
    return node.target == "add_" and value is not None and value.dtype is torch.int64


def _is_vector(node: Node, channels: int) -> bool:
    value = value_of(node)
    return value.dtype in FLOATS and inductor.same_sizes([value.numel()], [channels])


def _ones_like(node: Node) -> Tensor:
    value = value_of(node)
    return torch.ones(shape_of(node), dtype=value.dtype, device=value.device)


# Upsampling


def _with_upsampling(layer: Any, earlier: dict[Node, Chain]) -> Chain:
    """Models widen a tensor for its upsampling, and narrow the result again."""
    nodes, factors, source = [layer], None, layer.args[0]
    while _feeds_only(source, nodes[0]) and source not in earlier and source.args:
        before = source.args[0]
        if value_of(before) is None or value_of(before).device != value_of(layer).device:
            break
        if factors is None and source.target is functional.interpolate:
            if (factors := _factors_of(source)) is None:
                break
        elif not (source.op == "call_method" and source.target in _CASTS):
            break
        nodes.insert(0, source)
        source = before
    dtype, last = value_of(source).dtype, value_of(layer).dtype
    held = (value_of(each).dtype for each in nodes)
    is_exact = all(each is last or torch.promote_types(dtype, each) is each for each in held)
    if factors is None or max(factors) == 1 or not (is_exact and _can_fold(layer)):
        return Chain([layer], layer.args[0], layer)
    return Chain(nodes, source, layer, factors)


def _factors_of(node: Any) -> tuple[int, ...] | None:
    keywords, old, new = _keywords(node), shape_of(node.args[0]), shape_of(node)
    if keywords is None or keywords.get("mode", "nearest") not in patterns.NEAREST_MODES:
        return None
    factors = patterns.nearest_factors(keywords, old[2:], new[2:])
    # A fixed size for the result is a multiple of a symbolic one only by chance.
    is_fixed = keywords.get("size") is None or inductor.same_sizes(
        value_of(node.args[0]).shape, old
    )
    return factors if is_fixed else None


def _can_fold(layer: Node) -> bool:
    task = task_of(layer)
    window = task.geometry.window
    is_plain = max(*window.stride, *window.dilation) == 1 and window.pads_with_zeros
    return is_plain and task.computes is Pass.FORWARD
