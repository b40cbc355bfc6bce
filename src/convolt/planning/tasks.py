"""A convolution pass as a caller states it, before strides, dtype and device are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.problems.conv import Pass
from convolt.problems.epilogue import FP8, Norm, keeps_integers
from convolt.problems.window import Window

Shape = tuple[int, ...]

NO_ALGORITHM = "none"  # there is nothing to sum: a tensor is empty, or on the meta device

# A pass is named by the tensor that it computes; these are the two that it reads, in call order.
READS = {
    Pass.FORWARD: (Pass.INPUT_GRAD, Pass.WEIGHT_GRAD),
    Pass.INPUT_GRAD: (Pass.FORWARD, Pass.WEIGHT_GRAD),
    Pass.WEIGHT_GRAD: (Pass.INPUT_GRAD, Pass.FORWARD),
}


@dataclass(frozen=True, eq=False)
class Geometry:
    """What the three passes of one convolution share. Sizes are symbolic while torch traces.

    It hashes by identity, which keeps plan look-ups cheap, so whoever makes one caches it.
    """

    window: Window
    groups: int
    input: Shape
    weight: Shape
    output: Shape

    @property
    def output_padding(self) -> Shape:
        """The cells that torch's transposed convolution, padded by `before`, would have to add."""
        window, sizes = self.window, (self.input[2:], self.output[2:])
        axes = zip(*sizes, window.before, window.span, window.stride, strict=True)
        return tuple([n + 2 * pad - span - (m - 1) * step for n, m, pad, span, step in axes])

    def shape(self, computed_by: Pass) -> Shape:
        if computed_by is Pass.FORWARD:
            return self.output
        return self.input if computed_by is Pass.INPUT_GRAD else self.weight


class Task(NamedTuple):
    geometry: Geometry
    computes: Pass
    channels_last: bool | None  # of the result; None: if either operand is


class Fused(NamedTuple):
    """What a call brings beyond two operands and a bias; see `ConvProblem`."""

    scale: Tensor | None = None  # of one element, or one per channel
    residual: Tensor | None = None
    history: Tensor | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    norm: Norm[Tensor] | None = None  # only in eager inference, so no operator takes one

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of the operator `fused_convolution`."""
        return self[:-1]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.scale, self.residual, self.history, *(self.norm.terms if self.norm else ())

    def result_dtype(self, first: Tensor, bias: Tensor | None) -> torch.dtype:
        if self.out_dtype is not None:
            return self.out_dtype
        if first.dtype is not torch.int8:
            return torch.bfloat16 if first.dtype is FP8 else first.dtype
        added = [None if tensor is None else tensor.dtype for tensor in (bias, self.residual)]
        return torch.int32 if keeps_integers(self.scale, added, self.activation) else torch.float32


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Torch's test for 4-D and 5-D tensors, in every rank: gaps are allowed, doubt means no."""
    if strides[1] == 0:
        return False
    extent = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        is_empty = type(shape[axis]) is int and shape[axis] == 0  # a mask's count cannot be asked
        if strides[axis] < extent or is_empty or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


def check_alike(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    """Kernels read every tensor of a call as one dtype on one device."""
    if tensor.dtype != first.dtype:
        raise TypeError(
            f"{name} is {tensor.dtype} but {first_name} is {first.dtype}; "
            f"convert one of them, as in {name}.to({first.dtype})."
        )
    check_device(name, tensor, first_name, first)


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on {tensor.device} but {first_name} is on {first.device}; "
            f"move one of them, as in {name}.to('{first.device}')."
        )
