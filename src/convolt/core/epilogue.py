"""What follows a kernel's arithmetic: `activation(norm(x * scale + bias) + residual)`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core.activations import activated
from convolt.core.dtypes import FLOATS, FP8, rounded
from convolt.core.views import View

Term = TypeVar("Term")
Other = TypeVar("Other")

TERMS = ("bias", "scale", "residual", "mean", "variance", "norm_weight", "norm_bias")


class Norm(NamedTuple, Generic[Term]):
    """A batch norm in inference. Each term is contiguous, with one value per channel."""

    mean: Term
    variance: Term
    weight: Term | None
    bias: Term | None
    eps: float

    @property
    def terms(self) -> tuple[Term | None, ...]:
        return self[:4]

    def map(self, convert: Callable[[Term], Other]) -> "Norm[Other]":
        weight, bias = (None if term is None else convert(term) for term in self[2:4])
        return Norm(convert(self.mean), convert(self.variance), weight, bias, self.eps)


class Epilogue(NamedTuple, Generic[Term]):
    """Its terms are tensors in a call, operands in a problem, and views in a launch."""

    bias: Term | None = None  # one axis, over the channels of all groups, as is the next
    scale: Term | None = None  # a call may bring one value for all
    residual: Term | None = None  # the result's axes, with strides of its own
    activation: str | None = None
    norm: Norm[Term] | None = None  # only in eager inference, so no operator takes one
    out_dtype: torch.dtype | None = None  # what a call asks for; later, the result says
    # If a launch's result holds each group's channels several times: (how often, their number)
    repeats: tuple[int, int] | None = None

    @property
    def terms(self) -> tuple[Term | None, ...]:
        """In the order of TERMS. Those of an absent norm are left away."""
        return self[:3] if self.norm is None else (*self[:3], *self.norm.terms)

    @property
    def has_channel_terms(self) -> bool:
        return not (self.bias is None and self.scale is None and self.norm is None)

    def with_terms(self, terms: Sequence[Other | None]) -> "Epilogue[Other]":
        """The same operations on other terms, which may end after the last that is present."""
        bias, scale, residual, *others = (*terms, None, None)
        norm: Any = None if self.norm is None else Norm._make((*others[:4], self.norm.eps))
        return Epilogue(bias, scale, residual, self.activation, norm, *self[5:])

    def map(self, convert: Callable[[Term], Other]) -> "Epilogue[Other]":
        return self.with_terms([None if term is None else convert(term) for term in self.terms])

    def reshaped(self, change: Callable[[Term], Term]) -> "Epilogue[Term]":
        """For a result that has been through the same change."""
        return self if self.residual is None else self._replace(residual=change(self.residual))

    def result_dtype(self: "Epilogue[Any]", operands: torch.dtype) -> torch.dtype:
        if self.out_dtype is not None:
            return self.out_dtype
        if operands is not torch.int8:
            return torch.bfloat16 if operands is FP8 else operands
        return torch.int32 if self.keeps_integers() else torch.float32

    def keeps_integers(self: "Epilogue[Any]") -> bool:
        """Whether it takes integer accumulators to integers."""
        added = [term for term in (self.bias, self.residual) if term is not None]
        is_scaled = self.scale is not None or self.norm is not None
        adds_floats = any(term.dtype.is_floating_point for term in added)
        return not (is_scaled or adds_floats) and self.activation in (None, "relu", "relu6")


def channel_numbers(activation: View) -> View:
    """No memory: each element's offset is its channel among all groups, however the view is cut."""
    strides = (activation.shape[1], 1) + (0,) * (activation.rank - 2)
    return replace(activation, dtype=torch.int8, strides=strides, offset=0)


def working_dtype(operands: torch.dtype, result: torch.dtype, *, scaled: bool) -> torch.dtype:
    """In which torch has to convolve, so that the sums are as good as the result needs."""
    if operands is torch.int8:
        return torch.float64  # holds every int32
    if operands is FP8:
        return torch.float32
    if result not in FLOATS or (scaled and operands is torch.float16):  # which may overflow first
        result = torch.float32
    return torch.promote_types(operands, result)


def epilogue_by_torch(x: Tensor, epilogue: Epilogue[Tensor], dtype: torch.dtype) -> Tensor:
    """For the vendor and for derivatives. `x` holds floats."""
    bias, scale, residual, activation, norm = epilogue[:5]
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    wide = torch.promote_types(x.dtype, torch.float32)
    if scale is not None:
        x = x * scale.to(wide).reshape(per_channel)
    elif any(term is not None and term.dtype != x.dtype for term in (bias, residual)):
        x = x.to(wide)  # 16 bits may not hold the term
    if bias is not None:
        x = x + bias.to(x.dtype).reshape(per_channel)
    if norm is not None:
        if any(term is not None and term.dtype != x.dtype for term in norm.terms):
            norm = norm.map(lambda term: term.to(wide))
        x = F.batch_norm(x, norm.mean, norm.variance, norm.weight, norm.bias, eps=norm.eps)
    if residual is not None:
        x = x + residual.to(x.dtype)
    return rounded(activated(x, activation), dtype)
