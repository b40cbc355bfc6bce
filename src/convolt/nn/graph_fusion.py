"""Inductor's passes for an accelerated model: large chains become single calls of our operators.

Inductor cannot give a convolution an epilogue or fold an upsampling, and its norms take longer than
ours. But it launches for less, so chains are joined only while the GPU keeps the host waiting.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convolt.compat import inductor, private
from convolt.convolution import inductor_pass, rules
from convolt.convolution.compiled import LAYER, Layer, convolve_joined
from convolt.core.dispatch import has_tangent, tensors_among
from convolt.core.dtypes import sum_dtype
from convolt.core.epilogue import Epilogue
from convolt.core.options import Options, run_under
from convolt.core.views import lies_last
from convolt.memory_order.api import copied_by_torch
from convolt.nn.graph_chains import Chain, find_chains, layer_of, order_of, shape_of, value_of
from convolt.nn.norm_calls import takes_norms
from convolt.norm import op as norm_op
from convolt.norm.api import by_torch
from convolt.norm.problem import Normalization, Output, Over, Terms

_aten = torch.ops.aten

# Host time in microseconds, without gradients and with: what a compiled graph takes for each layer
# with its neighbours, and what a chain of ours adds.
_HOST_US, _JOINED_US = (50, 220), (20, 110)
_NORM_COPIES = 1.5, 4  # the traffic of a norm's passes, in copies of its input
_TIME_OVER_FLOOR = 1.4
_FEWEST_ELEMENTS = 2**20  # below which a pass takes no longer than its launch

_SEEN = "convolt_seen"  # in a node's `meta`


def join_chains(pre_grad: ModuleType) -> None:
    inductor.add_pattern(inductor.patterns_before_autograd(pre_grad), [LAYER], _join)


def drop_copies(joint_graph: ModuleType) -> None:
    operators = [*inductor_pass.OPERATORS, norm_op.FORWARD, norm_op.BACKWARD]
    inductor.add_pattern(joint_graph.pass_patterns[1], operators, _read_originals)


def _join(match: Any, *_: Any) -> None:
    """The first layer to be met stands for the whole graph."""
    graph: Graph = match.graph
    if _SEEN in match.output_node().meta:
        return
    nodes = graph.find_nodes(op="call_function", target=LAYER)
    for node in nodes:
        node.meta[_SEEN] = True
    kinds = {(layer.options, value_of(n).device) for n in nodes if (layer := layer_of(n))}
    if len(kinds) != 1:
        return
    ((options, device),) = kinds
    if not run_under(options, takes_norms, device):
        return
    chains = [each for each in find_chains(graph) if value_of(each.result).device == device]
    chosen = _chosen(chains) if Options.parse(options).vendor else [*filter(_gains, chains)]
    results = {each.result for each in chosen}
    operands = {node for each in chosen for node in (each.input, each.residual)}
    # A layer of Inductor's between ours would cost a pass for its bias or its memory order.
    joined = [
        each
        for each in chains
        if each.result in results
        or (each.layer and (each.result in operands or each.input in results))
    ]
    calls = [(each, _call_of(each, options)) for each in joined]
    for chain, (function, args) in reversed(calls):  # so that no later call holds an erased node
        with graph.inserting_after(chain.result):
            node = graph.call_function(function, args)
        node.meta = chain.result.meta
        chain.result.replace_all_uses_with(node)
        for each in reversed(chain.nodes):
            graph.erase_node(each)


def _gains(chain: Chain) -> bool:
    """Whether our call would spare the GPU anything."""
    if chain.layer is None:
        return chain.norm is not None and chain.norm.over is not Over.NOTHING
    return bool(chain.upsample or chain.norm or chain.residual or chain.activation)


def _chosen(chains: Sequence[Chain]) -> list[Chain]:
    """The largest, for as long as the host has time to spare."""
    spare = sum(map(_gpu_us, chains)) - sum(_HOST_US[_trains(c)] for c in chains if c.layer)
    chosen = []
    for chain in sorted(filter(_gains, chains), key=_elements, reverse=True):
        spare -= _JOINED_US[_trains(chain)]
        if spare < 0 or _elements(chain) < _FEWEST_ELEMENTS:
            break
        chosen.append(chain)
    return chosen


def _trains(chain: Chain) -> bool:
    return bool(value_of(chain.result).requires_grad)


def _elements(chain: Chain) -> int:
    return math.prod(shape_of(chain.result))


def _gpu_us(chain: Chain) -> float:
    """As Inductor would run it."""
    node: Any = chain.layer
    trains, dtype = _trains(chain), value_of(node or chain.input).dtype
    copy = rules.copy_us(_elements(chain), dtype)
    if node is None:
        return _TIME_OVER_FLOOR * copy * _NORM_COPIES[trains]
    task = Layer.read(node.args[3]).task(*map(shape_of, node.args[:2]))
    floor = rules.floor_us(task.geometry, dtype) * (3 if trains else 1)
    return _TIME_OVER_FLOOR * (floor + copy * _gains(chain))


# The calls, which AOTAutograd traces


def _call_of(chain: Chain, options: str) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The function, and its arguments: the input, `Terms` from the weight on, and a layer's own."""
    _, weight, bias, _, mean, variance, _ = chain.terms
    args = chain.input, weight, bias, chain.residual, mean, variance
    output = Output(value_of(chain.result).dtype, bool(order_of(chain.result)))
    if chain.layer is not None:
        return _convolving(chain, output), (*args, *chain.layer.args[1:3])
    assert chain.norm is not None
    norm = chain.norm._replace(activation=chain.activation)
    return _normalizing(norm, output._replace(dtype=_dtype_as_read(chain)), options), args


def _dtype_as_read(chain: Chain) -> torch.dtype:
    """Autocast widens some norms' results, only for a convolution to narrow them again."""
    result: Any = chain.result
    dtypes = {
        value_of(user if layer_of(user) and result not in user.args[1:] else result).dtype
        for user in result.users
    }
    is_narrowed = len(dtypes) == 1 and chain.residual is None
    return dtypes.pop() if is_narrowed else value_of(result).dtype  # type: ignore[no-any-return]


def _normalizing(norm: Normalization, output: Output, options: str) -> Callable[..., Tensor]:
    def normalize(*tensors: Tensor) -> Tensor:
        terms = Terms(*tensors)
        if private.in_transform() or any(map(has_tangent, tensors_among(terms))):
            return by_torch(norm, output, *terms)
        is_last = terms.input.dim() == 4 or lies_last(terms.input)  # as the layers around it
        result = norm_op.normalize(norm, terms, Output(output.dtype, is_last), options)
        return copied_by_torch(result, output.channels_last)

    return normalize


def _convolving(chain: Chain, output: Output) -> Callable[..., Tensor]:
    node: Any = chain.layer
    layer = Layer.read(node.args[3])
    norm, upsample, activation = chain.norm, chain.upsample, chain.activation

    def convolve(*tensors: Any) -> Tensor:
        terms, (weight, bias) = Terms(*tensors[:-2]), tensors[-2:]
        scale = None
        if norm is not None:
            scale, bias = _scale_and_bias(norm, terms, bias)
        epilogue = Epilogue(bias, scale, terms.residual, activation)
        input = terms.input.to(output.dtype)
        return convolve_joined(layer, input, weight, epilogue, upsample, output.channels_last)

    return convolve


def _scale_and_bias(norm: Normalization, terms: Terms[Any], bias: Any) -> tuple[Tensor, Tensor]:
    """Of a layer with a frozen norm. Inductor computes both in one small kernel, at each call."""
    wide = sum_dtype(terms.input.dtype)
    vectors = bias, *terms[1:3], *terms[4:6]
    widened: list[Any] = [each if each is None else each.flatten().to(wide) for each in vectors]
    bias, weight, shift, mean, variance = widened
    scale = (variance + norm.eps).rsqrt()
    scale = scale if weight is None else scale * weight
    bias = scale * (-mean if bias is None else bias - mean)
    return scale, bias if shift is None else bias + shift


# Between two of our operators, the model's own memory order is never seen


def _read_originals(match: Any, *_: Any) -> None:
    """Inductor would keep a copy into that order and back, if no other kernel took it in."""
    node = match.output_node()
    for operand in node.all_input_nodes:
        node.replace_input_with(operand, _original(operand))


def _original(copy: Any) -> Node:
    """The earliest node with the same values and strides."""
    original = source = copy
    if not isinstance(value := copy.meta.get("val"), Tensor):
        return original  # type: ignore[no-any-return]
    axes = same = [*range(value.dim())]
    while source.target in (_aten.clone.default, _aten.permute.default):
        if source.target is _aten.permute.default:
            axes = [source.args[1][axis] % len(axes) for axis in axes]
        source = source.args[0]
        if axes == same and inductor.same_sizes(source.meta["val"].stride(), value.stride()):
            original = source
    return original  # type: ignore[no-any-return]
