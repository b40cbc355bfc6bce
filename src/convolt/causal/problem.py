"""The problems of a short causal convolution: its two passes, and a step of decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, NamedTuple, TypeVar

from convolt.core.algorithm import Problem
from convolt.core.views import Operand

Term = TypeVar("Term")

WIDEST = 64  # taps that the kernels unroll


class Terms(NamedTuple, Generic[Term]):
    """The tensors of a call on whole sequences. At most one of the last two is present."""

    x: Term  # (batch, channels, tokens)
    weight: Term  # (channels, width), or (channels, 1, width)
    bias: Term | None = None
    initial_states: Term | None = None  # (sequences, channels, width - 1)
    seq_idx: Term | None = None
    cu_seqlens: Term | None = None


class StepTerms(NamedTuple, Generic[Term]):
    """The tensors of a step of decoding."""

    x: Term  # (batch, channels), or with tokens
    conv_state: Term
    weight: Term
    bias: Term | None = None
    cache_seqlens: Term | None = None
    conv_state_indices: Term | None = None


def has_channels_last(strides: Sequence[int]) -> bool:
    """From the strides alone, so that a call keeps its kernels at any length."""
    return bool(0 < strides[1] < strides[-1])


@dataclass(frozen=True)
class CausalProblem(Problem):
    """Every field that is no keyword is an operand."""

    x: Operand
    activation: str | None = field(kw_only=True)

    @property
    def operands(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if not each.kw_only}


@dataclass(frozen=True)
class Pass(CausalProblem):
    """Over whole sequences.

    Torch's padding is the same on both sides, so its output is the causal one without the first
    few, and may go on past the last token.
    """

    weight: Operand
    bias: Operand | None
    initial_states: Operand | None
    seq_idx: Operand | None
    cu_seqlens: Operand | None
    skipped: int = field(default=0, kw_only=True)  # outputs; packed sequences skip none


@dataclass(frozen=True)
class Forward(Pass):
    output: Operand
    final_states: Operand | None

    name = "causal_conv1d"
    results = ("output", "final_states")


@dataclass(frozen=True)
class Backward(Pass):
    grad: Operand
    final_grad: Operand | None
    x_grad: Operand
    weight_grad: Operand
    bias_grad: Operand | None
    initial_grad: Operand | None

    name = "causal_conv1d_backward"
    results = ("x_grad", "weight_grad", "bias_grad", "initial_grad")


@dataclass(frozen=True)
class Update(CausalProblem):
    conv_state: Operand
    weight: Operand
    bias: Operand | None
    cache_seqlens: Operand | None
    conv_state_indices: Operand | None
    output: Operand

    name = "causal_conv1d_update"
    results = ("output",)
