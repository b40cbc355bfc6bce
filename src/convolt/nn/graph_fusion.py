"""Inductor's pass before autograd: an accelerated model's chains become steps of our scripts.

Inductor cannot give a convolution an epilogue or fold an upsampling. Its norms take the GPU longer
than ours, and each of its launches takes the host longer.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convolt.compat import inductor
from convolt.convolution import compiled, joined
from convolt.convolution.call import call
from convolt.convolution.compiled import LAYER, Layer
from convolt.convolution.to_torch import is_brief
from convolt.core.epilogue import Epilogue, Norm
from convolt.core.options import HOST_BOUND, Options, run_under
from convolt.core.views import lies_last
from convolt.memory_order.api import copied_by_torch, in_order
from convolt.nn.graph_chains import (
    Chain,
    find_chains,
    layer_of,
    order_of,
    shape_of,
    task_of,
    value_of,
)
from convolt.nn.norm_calls import takes_norms
from convolt.norm import joined as joined_norm
from convolt.norm.problem import Normalization, Output, Over, Terms

# In a CUDA graph the host's time does not count, and Inductor trains a smaller norm as fast.
_FEWEST_CAPTURED_ELEMENTS = 2**22
# Most float32 layers stay on cuDNN, whose call costs the host more in our script than in Inductor.
# So large a result keeps the GPU busy for longer than that, without gradients and with.
_FEWEST_WIDE_ELEMENTS = 2**23, 2**25


def join_chains(pre_grad: ModuleType) -> None:
    inductor.add_graph_pass(inductor.patterns_before_autograd(pre_grad), LAYER, _join_all)


def _join_all(graph: Graph, nodes: list[Node]) -> None:
    if inductor.has_checkpoint_policy(graph):
        return
    kinds = {(layer.options, value_of(n).device) for n in nodes if (layer := layer_of(n))}
    if len(kinds) != 1:
        return
    ((options, device),) = kinds
    if not run_under(options, takes_norms, device):
        return
    chains = [each for each in find_chains(graph) if value_of(each.result).device == device]
    calls = [(each, _call_of(each, options)) for each in _chosen(chains, Options.parse(options))]
    for chain, (function, args) in reversed(calls):  # so that no later call holds an erased node
        with graph.inserting_after(chain.result):
            node = graph.call_function(function, args)
        node.meta = chain.result.meta
        chain.result.replace_all_uses_with(node)
        for each in reversed(chain.nodes):
            graph.erase_node(each)


def _chosen(chains: Sequence[Chain], options: Options) -> list[Chain]:
    gaining = leading = [each for each in chains if _gains(each, options)]
    if options.vendor and all(value_of(each.layer).itemsize > 2 for each in chains if each.layer):
        leading = [each for each in gaining if _repays_cudnns_calls(each)]
        gaining = leading + [each for each in gaining if each.layer and not each.upsample]
    chosen, results = ({each.result for each in some} for some in (gaining, leading))
    operands = {node for each in leading for node in (each.input, each.residual)}
    # A layer of Inductor's between ours would cost a pass for its bias or its memory order.
    return [
        each
        for each in chains
        if each.result in chosen
        or (each.layer and (each.result in operands or each.input in results))
    ]


def _gains(chain: Chain, options: Options) -> bool:
    value = value_of(chain.result)
    if chain.layer is not None:
        task = task_of(chain.layer)
        # After cuDNN, which gets the others, an epilogue is no faster than Inductor's kernel.
        is_ours = value.itemsize == 2 or task.geometry.weight[1] == 1 or not options.vendor
        has_epilogue = chain.norm or chain.residual or chain.activation
        # Inductor takes a launch for each of autocast's casts, forward and backward.
        saves_casts = value_of(chain.layer.args[1]).dtype is not value.dtype
        is_ahead = has_epilogue or (saves_casts and _is_host_bound(chain.layer, options))
        is_ahead = is_ahead or not compiled.torch_keeps_up(task, value.dtype, value.device)
        return bool(chain.upsample or (is_ours and is_ahead))
    is_small = math.prod(shape_of(chain.result)) < _FEWEST_CAPTURED_ELEMENTS
    if is_small and value.requires_grad and inductor.makes_cuda_graphs():
        return False
    return chain.norm is not None and chain.norm.over is not Over.NOTHING


def _is_host_bound(layer: Node, options: Options) -> bool:
    """Whether the default choice for the layer should count host time alone."""
    is_free = options == Options() and not inductor.makes_cuda_graphs()
    return is_free and is_brief(task_of(layer), value_of(layer).dtype)


def _repays_cudnns_calls(chain: Chain) -> bool:
    """Whether a norm or an upsampling is worth moving the float32 layers around it."""
    fewest = _FEWEST_WIDE_ELEMENTS[value_of(chain.result).requires_grad]
    is_large = math.prod(shape_of(chain.result)) >= fewest
    return is_large and (chain.layer is None or bool(chain.upsample))


# The calls, which AOTAutograd traces


def _call_of(chain: Chain, options: str) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The function, and its arguments: the first six of `Terms`, and then a layer's own."""
    _, weight, bias, _, mean, variance, _ = chain.terms
    args = chain.input, weight, bias, chain.residual, mean, variance
    output = Output(value_of(chain.result).dtype, bool(order_of(chain.result)))
    if chain.layer is not None:
        return _convolving(chain, output, options), (*args, *chain.layer.args[1:3])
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
        is_last = terms.input.dim() == 4 or lies_last(terms.input)  # as the layers around it
        result = joined_norm.normalize(norm, Output(output.dtype, is_last), terms, options)
        return copied_by_torch(result, output.channels_last)

    return normalize


def _convolving(chain: Any, output: Output, options: str) -> Callable[..., Tensor]:
    name, own = Layer.read(chain.layer.args[3])[:2]
    norm, upsample, activation = chain.norm, chain.upsample or 1, chain.activation
    # The later pass that reads padding in place knows only the public operators.
    is_padded = getattr(chain.input.target, "__name__", None) == "pad" and norm is None
    trains = value_of(chain.result).requires_grad
    bound_by = options + HOST_BOUND * _is_host_bound(chain.layer, Options.parse(options))

    def convolve(*tensors: Any) -> Tensor:
        (input, *affine, residual, mean, variance), (weight, bias) = tensors[:-2], tensors[-2:]
        is_last = output.channels_last or input.dim() == 4
        # Torch would not save what it upsamples, so the model may overwrite that.
        ordered = in_order if upsample == 1 else copied_by_torch
        input = ordered(input.to(output.dtype), is_last or lies_last(input))
        residual = None if residual is None else in_order(residual, is_last)
        frozen = norm and Norm._make((mean, variance, *affine, norm.eps))
        epilogue = Epilogue(bias, None, residual, activation, frozen)
        settings, result = (*own, None, is_last, upsample), None
        if trains or not is_padded:
            result = joined.convolve(name, settings, bound_by, input, weight, epilogue)
        if result is None:
            given = None if residual is None and not (activation or norm) else epilogue
            result = run_under(options, call, name, input, weight, bias, settings, None, given)
        return in_order(result, output.channels_last)

    return convolve
