"""One pass of one convolution."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from convolt.core.algorithm import Problem
from convolt.core.dtypes import LARGEST
from convolt.core.epilogue import TERMS, Epilogue
from convolt.core.geometry import Shape, Window
from convolt.core.views import Operand

STEP_CHANNELS = 16  # the depth of one tensor-core instruction
TILE_CHANNELS = 64  # with fewer on either side, a plain GEMM leaves the tensor cores idle


class Pass(enum.Enum):
    """Which of a convolution's three tensors is computed from the other two.

    The passes are each other's derivatives. A transposed convolution is INPUT_GRAD.
    """

    FORWARD = "forward"  # (input, weight) -> output
    INPUT_GRAD = "input_grad"  # (output, weight) -> input
    WEIGHT_GRAD = "weight_grad"  # (input, output) -> weight

    __hash__ = object.__hash__  # an enum's own runs in Python, at each look-up of a plan


# A pass is named by the tensor that it computes; these are the two that it reads, in call order.
READS = {
    Pass.FORWARD: (Pass.INPUT_GRAD, Pass.WEIGHT_GRAD),
    Pass.INPUT_GRAD: (Pass.FORWARD, Pass.WEIGHT_GRAD),
    Pass.WEIGHT_GRAD: (Pass.INPUT_GRAD, Pass.FORWARD),
}
ROLES = {Pass.FORWARD: "output", Pass.INPUT_GRAD: "input", Pass.WEIGHT_GRAD: "weight"}

_NO_EPILOGUE = Epilogue[Operand]()


@dataclass(frozen=True)
class ConvProblem(Problem):
    """`input`, `weight` and `output` are named for their roles in the forward pass.

    They have torch's axes whatever their strides: (batch, in, *size), (out, in / groups, *kernel)
    and (batch, out, *window.output_size(size)).
    """

    computes: Pass
    window: Window
    groups: int
    input: Operand
    weight: Operand
    output: Operand
    # WEIGHT_GRAD has at most a bias, into which it writes the bias's gradient.
    epilogue: Epilogue[Operand] = _NO_EPILOGUE
    # For FORWARD: the last frames of the zero padding before the first spatial axis.
    history: Operand | None = None
    tf32: bool = False  # float32 operands may be rounded to TF32
    workspace_limit: int | None = None  # for the algorithms that can make do with less

    @property
    def name(self) -> str:
        return f"conv_{self.computes.value}"

    @property
    def operands(self) -> dict[str, Operand | None]:
        names = (*[ROLES[role] for role in READS[self.computes]], *self.results, "history")
        terms = zip(TERMS, self.epilogue.terms, strict=False)
        return {name: getattr(self, name) for name in names} | dict(terms)

    @property
    def results(self) -> tuple[str, ...]:
        return (ROLES[self.computes],)

    def reads(self, operand: str) -> bool:
        return any(ROLES[role] == operand for role in READS[self.computes])

    def map(self, convert: Callable[[Operand], Operand]) -> "ConvProblem":
        input, weight, output = map(convert, (self.input, self.weight, self.output))
        others: Any = {
            "epilogue": self.epilogue.map(convert),
            "history": self.history and convert(self.history),
        }
        return replace(self, input=input, weight=weight, output=output, **others)

    @property
    def inputs(self) -> tuple[Operand, Operand]:
        """The two tensors that are read, in the order in which a call passes them."""
        if self.computes is Pass.FORWARD:
            return self.input, self.weight
        if self.computes is Pass.INPUT_GRAD:
            return self.output, self.weight
        return self.input, self.output

    @property
    def dtype(self) -> torch.dtype:
        return self.inputs[0].dtype

    @property
    def bias(self) -> Operand | None:
        return self.epilogue.bias

    @property
    def result(self) -> Operand:
        if self.computes is Pass.FORWARD:
            return self.output
        return self.input if self.computes is Pass.INPUT_GRAD else self.weight

    @property
    def has_epilogue(self) -> bool:
        """Whether there is more to do than add a bias of the operands' dtype, and round to it."""
        is_alike = all(each.dtype is self.dtype for each in (self.result, self.bias) if each)
        return self.dtype in LARGEST or not is_alike or self.epilogue != Epilogue(self.bias)

    @property
    def macs(self) -> int:
        """The multiply-accumulates of the definition, which are the same for the three passes."""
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
        """The pixels that torch's transposed convolution, padded by `before`, would have to add."""
        window, sizes = self.window, (self.input[2:], self.output[2:])
        axes = zip(*sizes, window.before, window.span, window.stride, strict=True)
        return tuple([n + 2 * pad - span - (m - 1) * step for n, m, pad, span, step in axes])

    @property
    def macs(self) -> int:
        return math.prod((*self.output, *self.weight[1:]))

    def shape(self, computed_by: Pass) -> Shape:
        if computed_by is Pass.FORWARD:
            return self.output
        return self.input if computed_by is Pass.INPUT_GRAD else self.weight


class Task(NamedTuple):
    geometry: Geometry
    computes: Pass
    channels_last: bool | None  # of the result; None: if either operand is


def is_depthwise(problem: ConvProblem) -> bool:
    is_thin = problem.groups == 1 and problem.group_out_channels >= STEP_CHANNELS
    return problem.group_in_channels == 1 and not is_thin


def is_one_window(problem: ConvProblem) -> bool:
    return math.prod(problem.output.shape[2:]) == 1


def has_channels_first(problem: ConvProblem) -> bool:
    tensors = (problem.input, problem.output)
    return all(each.strides[-1] == 1 and each.shape[-1] > 1 for each in tensors)


def has_channels_last(problem: ConvProblem) -> bool:
    return all(tensor.strides[1] == 1 for tensor in (problem.input, problem.output))
