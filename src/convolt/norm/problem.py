"""What a norm computes, and the problems of its two passes."""

import enum
import math
from dataclasses import dataclass, fields
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from convolt.core.algorithm import Problem
from convolt.core.geometry import Shape
from convolt.core.views import Operand

Term = TypeVar("Term")


class Over(enum.Enum):
    """The elements from which one mean and one variance are taken."""

    BATCH = enum.auto()  # a channel, in all samples
    GROUP = enum.auto()  # neighbouring channels of one sample; a single one in an instance norm
    CHANNELS = enum.auto()  # one pixel
    NOTHING = enum.auto()  # the running statistics are read, as by a batch norm in inference


class Normalization(NamedTuple):
    """`activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)`."""

    over: Over
    eps: float
    groups: int = 1  # for Over.GROUP
    momentum: float = 0.0  # with which Over.BATCH updates running statistics
    center: bool = True  # False for Over.CHANNELS: the mean counts as 0, which is an RMS norm
    eps_is_floor: bool = False  # then also `max(variance, eps)`, as `F.normalize` has it
    activation: str | None = None

    def statistics_in(self, shape: Shape) -> int:
        """How many means an input has."""
        if self.over is Over.CHANNELS:
            return shape[0] * math.prod(shape[2:])
        return shape[0] * self.groups if self.over is Over.GROUP else shape[1]


class Terms(NamedTuple, Generic[Term]):
    """A call's tensors. Those of one value per channel are contiguous, in any shape."""

    input: Term
    weight: Term | None = None
    bias: Term | None = None
    residual: Term | None = None
    running_mean: Term | None = None
    running_var: Term | None = None
    batches: Term | None = None  # a layer's count of them, to which the call adds 1


class Output(NamedTuple):
    dtype: torch.dtype
    channels_last: bool


@dataclass(frozen=True)
class NormProblem(Problem):
    """Every field after the first is an operand."""

    norm: Normalization
    input: Operand

    @property
    def operands(self) -> dict[str, Any]:
        names = (each.name for each in fields(self) if each.name not in ("device", "norm"))
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Forward(NormProblem):
    weight: Operand | None
    bias: Operand | None
    residual: Operand | None
    running_mean: Operand | None
    running_var: Operand | None
    batches: Operand | None
    output: Operand
    statistics: Operand | None  # the means and then the variances, if a backward pass needs them

    name = "norm"
    results = ("output", "statistics")


@dataclass(frozen=True)
class Backward(NormProblem):
    """The activation's input is computed again, so little has to be saved for it."""

    grad: Operand
    weight: Operand | None
    bias: Operand | None
    residual: Operand | None  # if an activation followed it
    rectified: Operand | None  # in its place, the output of a ReLU, which the next layer keeps too
    statistics: Operand | None
    running_mean: Operand | None  # for Over.NOTHING
    running_var: Operand | None
    input_grad: Operand | None
    weight_grad: Operand | None
    bias_grad: Operand | None
    residual_grad: Operand | None  # only with an activation; without one, it is `grad`

    name = "norm_backward"
    results = ("input_grad", "weight_grad", "bias_grad", "residual_grad")
