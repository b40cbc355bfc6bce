"""One pass of one convolution."""

import enum
import math
from dataclasses import dataclass

import torch

from convolt.problems.device import Device
from convolt.problems.epilogue import LARGEST, Norm
from convolt.problems.operand import Operand
from convolt.problems.window import Window


class Pass(enum.Enum):
    """Which of a convolution's three tensors is computed from the other two.

    The passes are each other's derivatives. A transposed convolution is INPUT_GRAD.
    """

    FORWARD = "forward"  # (input, weight) -> output
    INPUT_GRAD = "input_grad"  # (output, weight) -> input
    WEIGHT_GRAD = "weight_grad"  # (input, output) -> weight


@dataclass(frozen=True)
class ConvProblem:
    """Everything that decides how a pass runs.

    `input`, `weight` and `output` are named for their roles in the forward pass, and have torch's
    axes whatever their strides: (batch, in, *size), (out, in / groups, *kernel) and
    (batch, out, *window.output_size(size)). The one that is computed does not overlap itself or
    the others.
    """

    computes: Pass
    window: Window
    groups: int
    input: Operand
    weight: Operand
    output: Operand
    bias: Operand | None  # one value per channel of the result; WEIGHT_GRAD writes its gradient
    dtype: torch.dtype
    device: Device
    tf32: bool = False  # float32 operands may be rounded to TF32
    workspace_limit: int | None = None  # for the algorithms that can make do with less
    # The result is activation(norm(sums * scale + bias) + residual), but not for WEIGHT_GRAD.
    scale: Operand | None = None  # one value per channel of the result
    residual: Operand | None = None
    activation: str | None = None
    # For FORWARD: the last frames of the zero padding before the first spatial axis.
    history: Operand | None = None
    norm: Norm[Operand] | None = None

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """The two tensors that are read, in the order in which a call passes them."""
        if self.computes is Pass.FORWARD:
            return self.input, self.weight
        if self.computes is Pass.INPUT_GRAD:
            return self.output, self.weight
        return self.input, self.output

    @property
    def result(self) -> Operand:
        if self.computes is Pass.FORWARD:
            return self.output
        return self.input if self.computes is Pass.INPUT_GRAD else self.weight

    @property
    def result_dtype(self) -> torch.dtype:
        return self.result.dtype or self.dtype

    @property
    def has_epilogue(self) -> bool:
        """Whether there is more to do than add a bias of the operands' dtype, and round to it."""
        others = (self.result_dtype, self.bias and self.bias.dtype)
        converts = self.dtype in LARGEST or any(each not in (None, self.dtype) for each in others)
        return converts or bool(self.scale or self.norm or self.residual or self.activation)

    @property
    def products(self) -> int:
        """The multiply-adds of the definition, which are the same for the three passes."""
        return self.output.numel * math.prod(self.weight.shape[1:])

    @property
    def group_in_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def group_out_channels(self) -> int:
        return self.weight.shape[0] // self.groups

    @property
    def fewest_channels(self) -> int:
        """Of a group, on its narrower side."""
        return min(self.group_in_channels, self.group_out_channels)
