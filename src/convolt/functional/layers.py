"""What `convolt.nn` needs beyond the public functions."""

import torch
from torch import Tensor

from convolt.functional.arguments import Padding, PaddingMode, PerAxis
from convolt.functional.calls import call
from convolt.functional.epilogues import extras
from convolt.ops.quantize import quantized
from convolt.planning.quantize import quantizing_pays
from convolt.runtime.devices import check_precision

__all__ = ["check_precision", "layer_conv", "quantized", "quantizing_pays"]


def layer_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    *,
    padding_mode: PaddingMode = "zeros",
    channels_last: bool,
    history: Tensor | None = None,
    scale: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`conv`, with the result's memory order stated.

    `history` holds the frames that precede a batched input. They take the place of the last cells
    of the zero padding before the first spatial axis.
    """
    settings = (
        stride,
        padding,
        dilation,
        groups,
        padding_mode,
        False,
        None,
        0,
        None,
        channels_last,
    )
    if history is None:
        given = extras(scale, None, activation, out_dtype)
    else:
        given = (scale, None, history, activation, out_dtype)
    result: Tensor = call("conv", input, weight, bias, settings, None, None, given)
    return result
