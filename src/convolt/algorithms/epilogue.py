"""What follows a layer's sums, as views."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from convolt.problems.epilogue import Norm
from convolt.runtime.view import View


@dataclass(frozen=True)
class Epilogue:
    """The result is `activation(norm(sums * scale + bias) + residual)`."""

    bias: View | None = None  # one axis, over the channels of all groups, as is the next
    scale: View | None = None
    residual: View | None = None  # the result's axes, with strides of its own
    activation: str | None = None
    norm: Norm[View] | None = None
    # If the result holds each group's channels several times over: (how often, their number)
    repeats: tuple[int, int] | None = None

    @property
    def has_channel_terms(self) -> bool:
        return bool(self.bias or self.scale or self.norm)

    def from_channel(self, first: int) -> "Epilogue":
        """For a part of the result, whose channels are numbered from there."""

        def rest(term: View) -> View:
            return term.slice(0, first, term.numel)

        bias, scale = (term and rest(term) for term in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale, norm=self.norm and self.norm.map(rest))

    def reshaped(self, change: Callable[[View], View]) -> "Epilogue":
        """For a result that has been through the same change."""
        return replace(self, residual=self.residual and change(self.residual))


def channel_numbers(activation: View) -> View:
    """No memory: each cell's offset is its channel among all groups, however the view is cut."""
    strides = (activation.shape[1], 1) + (0,) * (activation.rank - 2)
    return replace(activation, dtype=torch.int8, strides=strides, offset=0)
