"""`convolt::deform_conv` as DeformConv, for which torch has no operator."""

from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.deform.operands import Operands
from convolt.problems.window import Window


def deform_conv(window: Window, operands: Operands[Tensor], bias: Tensor | None) -> Tensor:
    input, offset, weight, mask = operands
    pads = [*window.before, *window.after]
    if window.rank != 2 or not all(type(width) is int for width in pads):
        raise NotImplementedError(
            "deform_conv can be exported to ONNX only in 2-D, with padding that does not depend "
            f"on a dynamic size; got {window}."
        )
    taps = int(window.kernel[0] * window.kernel[1])
    attributes: dict[str, Any] = {
        "strides": list(window.stride),
        "dilations": list(window.dilation),
        "pads": pads,
        "group": int(input.shape[1] // weight.shape[1]),
        "offset_group": int(offset.shape[1] // (2 * taps)),
    }
    return torch.onnx.ops.symbolic(
        "DeformConv",
        (input, weight, offset, bias, mask),
        attributes,
        dtype=input.dtype,
        shape=(input.shape[0], weight.shape[0], *offset.shape[2:]),
        version=19,
    )
