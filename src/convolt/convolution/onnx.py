"""`convolt::convolution` as Conv and ConvTranspose."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from convolt.convolution.problem import Geometry, Pass, Task
from convolt.core.tracing import padded, pads_as_torch_does, unpadded

Convolve = Callable[..., Tensor]  # with the arguments of `torch.convolution`


def convolution(
    task: Task, first: Tensor, second: Tensor, bias: Tensor | None, by: Convolve = torch.convolution
) -> Tensor:
    if task.computes is Pass.WEIGHT_GRAD:
        raise NotImplementedError("convolt.grad.conv_weight cannot be exported to ONNX.")
    window = task.geometry.window
    weight = second.flip(tuple(range(2, second.dim()))) if window.flip else second
    compute = _forward if task.computes is Pass.FORWARD else _transposed
    return compute(task.geometry, first, weight, bias, by)


def _forward(
    geometry: Geometry, input: Tensor, weight: Tensor, bias: Tensor | None, by: Convolve
) -> Tensor:
    window = geometry.window
    padding = none = (0,) * window.rank
    if pads_as_torch_does(window):
        padding = window.before
    else:
        input = padded(input, window)
    settings = window.stride, padding, window.dilation, False, none, geometry.groups
    return by(input, weight, bias, *settings)


def _transposed(
    geometry: Geometry, input: Tensor, weight: Tensor, bias: Tensor | None, by: Convolve
) -> Tensor:
    window = geometry.window

    def convolve(bias: Tensor | None, padding: tuple[int, ...], added: tuple[int, ...]) -> Tensor:
        settings = window.stride, padding, window.dilation, True, added, geometry.groups
        return by(input, weight, bias, *settings)

    added = _output_padding(geometry)
    if added is not None:
        return convolve(bias, window.before, added)
    none = (0,) * window.rank
    result = unpadded(convolve(None, none, none), window, geometry.input[2:])
    # The bias comes last, or a border pixel would get it once for each of its images.
    return result if bias is None else result + bias.view(-1, *[1] * window.rank)


def _output_padding(geometry: Geometry) -> tuple[int, ...] | None:
    """Torch's, if its transposed convolution can state the whole pass."""
    window = geometry.window
    if set(window.mode) != {"zeros"} or not all(isinstance(n, int) for n in window.before):
        return None
    added: list[int] = []
    for missing, step in zip(geometry.output_padding, window.stride, strict=True):
        added += [pixels for pixels in range(step) if statically_known_true(missing == pixels)]
    return tuple(added) if len(added) == window.rank else None
