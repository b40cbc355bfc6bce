"""What follows a layer's sums, as views."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from convolt.runtime.view import View


@dataclass(frozen=True)
class Epilogue:
    """The result is `activation(sums * scale + bias + residual)`."""

    bias: View | None = None  # one axis, over the channels of all groups, as is the next
    scale: View | None = None
    residual: View | None = None  # the result's axes, with strides of its own
    activation: str | None = None

    @property
    def has_channel_terms(self) -> bool:
        return bool(self.bias or self.scale)

    def reshaped(self, change: Callable[[View], View]) -> "Epilogue":
        """For a result that has been through the same change."""
        return replace(self, residual=self.residual and change(self.residual))


def channel_numbers(activation: View) -> View:
    """No memory: each cell's offset is its channel among all groups, however the view is cut."""
    strides = (activation.shape[1], 1) + (0,) * (activation.rank - 2)
    return replace(activation, dtype=torch.int8, strides=strides, offset=0)
