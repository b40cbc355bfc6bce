"""Takes a layer's convolution to the function that serves it, under the options of `accelerate`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Module
from torch.overrides import handle_torch_function

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.convolution import api
from convolt.convolution.call import (
    FORMS,
    layer_conv,
    read_cached,
)
from convolt.convolution.quantize import quantized, quantizing_pays
from convolt.convolution.request import read_request
from convolt.convolution.to_torch import convolves_last
from convolt.core import arguments
from convolt.core.dispatch import any_subclass, autocast_dtype, records_derivatives, runs_directly
from convolt.core.epilogue import Norm
from convolt.core.options import current_options
from convolt.core.plans import CAPACITY
from convolt.core.views import dense_strides, lies_last
from convolt.memory_order.api import to_channels_last

# The attributes in which `accelerate` leaves its options on a layer. Pickles hold these names.
CHANNELS_LAST = "_convolt_channels_last"
FUSES = "_convolt_fuses"
PRECISION = "_convolt_precision"  # a key of `PRECISIONS`
SPARES_MEMORY = "_convolt_spares_memory"  # of a max pool, which then trains on ours at any size

PRECISIONS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_QUANTIZABLE = (torch.float32, torch.bfloat16, torch.float16)
# In other dtypes torch's rules are not ours: it truncates a mean of integers, and int8 overflows.
SHARED_DTYPES = (*_QUANTIZABLE, torch.float64)

_DROP_INS = (api.conv1d, api.conv2d, api.conv3d)
_TRANSPOSED_DROP_INS = (api.conv_transpose1d, api.conv_transpose2d, api.conv_transpose3d)

_cached_strides = functools.lru_cache(maxsize=CAPACITY)(dense_strides)


class Call(NamedTuple):
    """The arguments of torch's convolution functions, by their names, and the padding mode."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    padding_mode: Any = "zeros"


def is_batch(input: object, rank: int) -> bool:
    return isinstance(input, Tensor) and input.dim() == rank + 2


def has_plain_operands(call: Call, rank: int) -> bool:
    """Whether it convolves a batch, in a dtype and by weights for which torch's rules are ours."""
    input, weight, bias = call[:3]
    are_batches = is_batch(input, rank) and is_batch(weight, rank)
    return are_batches and not any_subclass(weight, bias) and input.dtype in SHARED_DTYPES


def wants_channels_last(layer: Module) -> bool:
    return CHANNELS_LAST in layer.__dict__  # a `getattr` that misses is slow on a module


def result_is_channels_last(layer: Module, call: Call, input_is_last: bool) -> bool:
    """The order that the layer gives a batch: torch's, unless `accelerate` was told otherwise."""
    if wants_channels_last(layer):
        return True
    input, weight = call[:2]
    if not (input_is_last or lies_last(weight)):
        return False
    read = read_cached if runs_directly(input, weight) else read_request
    task = read(FORMS["conv"], input.shape, weight.shape, None, (*call[3:], False, None)).task
    return convolves_last(task, input, weight, input_is_last, _result_dtype(input))


def result_shape(call: Call) -> tuple[int, ...]:
    """For tensors that run directly."""
    settings = (*call[3:], False, None)
    return read_cached(FORMS["conv"], call.input.shape, call.weight.shape, None, settings).shape


def is_like_result(other: Any, call: Call, channels_last: bool) -> bool:
    """Whether `other` has the shape, strides, dtype and device of `convolve_batch`'s result.

    Then so has their sum, in either order and in place or not.
    """
    input = call.input
    if other is None or not runs_directly(input, other):
        return False
    shape = result_shape(call)
    return bool(
        other.shape == shape
        and other.stride() == _cached_strides(shape, channels_last)
        and not (channels_last and other.is_contiguous())  # torch's sum would say contiguous
        and other.dtype is _result_dtype(input)
        and other.device == input.device
    )


def _result_dtype(input: Tensor) -> torch.dtype:
    return autocast_dtype(input) if private.autocast_enabled() else input.dtype


@traced_only_inline
def convolve(
    layer: Module, rank: int, transposed: bool, /, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """As the layer would; `input` and all after it are the arguments of torch's function."""
    channels_last = wants_channels_last(layer)
    if is_dynamo_compiling():
        from convolt.convolution import compiled

        function: Any = compiled.conv_transpose if transposed else compiled.conv
        kind = rank, channels_last, FUSES in layer.__dict__
        result: Tensor | None = function(kind, input, *args, **kwargs)
        if result is not None:
            return result
    return convolve_in_order(rank, transposed, channels_last, input, *args, **kwargs)


@traced_only_inline
def convolve_in_order(
    rank: int, transposed: bool, channels_last: bool, /, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if channels_last and isinstance(input, Proxy):  # `torch.fx` cannot tell if it is a batch
        kind = (rank, transposed, channels_last)
        return handle_torch_function(convolve_in_order, (input,), *kind, input, *args, **kwargs)
    if channels_last and input.dim() == rank + 2:
        # The drop-ins keep to torch's memory order, which has no channels-last in 1-D.
        general = api.conv_transpose if transposed else api.conv
        return general(to_channels_last(input), *args, **kwargs)
    return (_TRANSPOSED_DROP_INS if transposed else _DROP_INS)[rank - 1](input, *args, **kwargs)


def own_call(
    layer: Any, input: Any, weight: Any, bias: Any, channels_last: bool | None = None
) -> tuple[str, Any, Any, Any, Any]:
    """The first arguments of `call` for a layer's convolution of a batch."""
    order = wants_channels_last(layer) or channels_last  # None leaves it to torch's rules
    if layer.transposed:
        name, added = f"conv_transpose{layer._rank}d", layer.output_padding
        window = layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    else:
        name, added = f"conv{layer._rank}d", 0
        window = layer._layer_call(input, weight, bias)[3:]
    return name, input, weight, bias, (*window, False, None, added, None, order)


def as_one_operator(
    name: str, layer: Module, input: Any, weight: Tensor, bias: Tensor | None, *window: Any
) -> Any:
    """All that Dynamo traces of most layers that are not transposed. None for the others.

    `window` holds the other arguments of torch's function, which are constants.
    """
    from convolt.convolution.compiled import LAYER, spelt

    state = layer.__dict__
    if PRECISION in state or type(input) is not Tensor or any_subclass(weight, bias):
        return None
    settings = *window, "zeros", False, None, 0
    options = CHANNELS_LAST in state, FUSES in state, current_options()
    text = spelt(name, settings, *options)
    return LAYER(input, weight, bias, text) if text else None


def convolve_layer(layer: Module, rank: int, call: Call) -> Tensor:
    """The layer's convolution of an input as it stands, batched or not."""
    input = call.input
    if PRECISION in layer.__dict__ and is_batch(input, rank) and _quantizes(layer, call, None):
        channels_last = result_is_channels_last(layer, call, lies_last(input))
        return _convolve_quantized(layer, call, channels_last, None)
    return convolve(layer, rank, False, *call[:-1], padding_mode=call.padding_mode)


def convolve_batch(
    layer: Module,
    call: Call,
    channels_last: bool,
    *,
    history: Tensor | None = None,
    norm: Norm[Tensor] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """The layer's convolution of a batch, with an epilogue. `history` needs padding in pairs."""
    if PRECISION in layer.__dict__ and _quantizes(layer, call, history):
        epilogue = {"norm": norm, "residual": residual, "activation": activation}
        return _convolve_quantized(layer, call, channels_last, history, **epilogue)
    return layer_conv(
        *call,
        channels_last=channels_last,
        history=history,
        norm=norm,
        residual=residual,
        activation=activation,
    )


def _quantizes(layer: Module, call: Call, history: Tensor | None) -> bool:
    input, weight = call.input, call.weight
    # A subclass may also convolve with something else, such as a fixed blur.
    if layer.training or weight is not layer._parameters.get("weight"):
        return False
    if any_subclass(input, weight) or records_derivatives(input, weight, call.bias):
        return False
    if history is not None and records_derivatives(history):
        return False
    dtype = autocast_dtype(input)
    if dtype not in _QUANTIZABLE or dtype != autocast_dtype(weight):
        return False
    stride = arguments.integers("stride", call.stride, weight.dim() - 2, 1)
    return quantizing_pays(input, weight.shape, stride, call.groups)


def _convolve_quantized(
    layer: Module, call: Call, channels_last: bool, history: Tensor | None, **epilogue: Any
) -> Tensor:
    dtype = PRECISIONS[getattr(layer, PRECISION)]
    weight, weight_scale = quantized(call.weight, None, None, dtype)
    input, scale = quantized(call.input, history, weight_scale, dtype)
    padding = call.padding
    if history is not None:  # which is now part of the input
        padding = ((padding[0][0] - history.shape[2], padding[0][1]), *padding[1:])
    epilogue = {**epilogue, "scale": scale, "out_dtype": autocast_dtype(call.input)}
    call = call._replace(input=input, weight=weight, padding=padding)
    return layer_conv(*call, channels_last=channels_last, **epilogue)
