"""Picks the public function that serves a layer."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Module
from torch.overrides import handle_torch_function

from convolt.compat.private import traced_only_inline
from convolt.convolution import api
from convolt.memory_order.api import to_channels_last

# Set on a layer by `accelerate(channels_last=True)`. Pickles hold this name.
CHANNELS_LAST = "_convolt_channels_last"

# In others torch's rules are not ours: it truncates a mean of integers, and sums int8 in int8.
SHARED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_DROP_INS = (api.conv1d, api.conv2d, api.conv3d)
_TRANSPOSED_DROP_INS = (
    api.conv_transpose1d,
    api.conv_transpose2d,
    api.conv_transpose3d,
)


def wants_channels_last(layer: Module) -> bool:
    return CHANNELS_LAST in layer.__dict__  # a `getattr` that misses is slow on a module


@traced_only_inline
def convolve(
    rank: int, transposed: bool, channels_last: bool, /, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Convolve; `input` and the arguments after it are those of torch's function of that kind."""
    if is_dynamo_compiling():
        from convolt.convolution import compiled as compiled_layers
        from convolt.core.tracing import may_use_inductor

        if may_use_inductor(input, rank, *args[:2]):
            compiled: Any = compiled_layers.conv_transpose if transposed else compiled_layers.conv
            result: Tensor = compiled(channels_last, input, *args, **kwargs)
            return result
    if channels_last and isinstance(input, Proxy):  # `torch.fx` cannot tell if it is a batch
        kind = (rank, transposed, channels_last)
        return handle_torch_function(convolve, (input,), *kind, input, *args, **kwargs)
    if channels_last and input.dim() == rank + 2:
        # The drop-ins keep to torch's memory order, which has no channels-last in 1-D.
        general = api.conv_transpose if transposed else api.conv
        return general(to_channels_last(input), *args, **kwargs)
    return (_TRANSPOSED_DROP_INS if transposed else _DROP_INS)[rank - 1](input, *args, **kwargs)
