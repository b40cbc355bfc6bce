"""The `layout` argument: between a caller's axes and torch's (batch, channels, *spatial)."""

import math
from dataclasses import dataclass

from torch import Tensor

from convolt.core.geometry import Shape

_BATCH, _SPATIAL = "NF", "DHW"


@dataclass(frozen=True)
class Layout:
    letters: str
    order: tuple[int, ...]  # the caller's axes: those of the batch, any C, then the spatial ones
    batch_axes: int

    @classmethod
    def of(cls, letters: str) -> "Layout":
        batch = [axis for axis, letter in enumerate(letters) if letter in _BATCH]
        channels = [axis for axis, letter in enumerate(letters) if letter == "C"]
        spatial = [axis for axis, letter in enumerate(letters) if letter in _SPATIAL]
        return cls(letters, tuple(batch + channels + spatial), len(batch))

    @classmethod
    def parse(cls, layout: object, rank: int | None = None) -> "Layout":
        """`rank` is the number of spatial axes that a weight asks for."""
        if not isinstance(layout, str):
            raise TypeError(f"layout={layout!r} is not a string; pass one such as 'NHWC', or None.")
        for letter in layout:
            if letter not in "NFCDHW" or layout.count(letter) > 1:
                raise ValueError(
                    f"layout={layout!r} has an unknown or repeated {letter!r}; "
                    "name each axis once, from N, F, C, D, H and W."
                )
        spatial = len([letter for letter in layout if letter in _SPATIAL])
        if rank is not None and spatial != rank:
            raise ValueError(
                f"layout={layout!r} names {spatial} spatial axes but the weight has {rank}; "
                f"pass one such as 'N{_SPATIAL[-rank:]}C'."
            )
        return cls.of(layout)

    @classmethod
    def torch_axes(cls, rank: int, batched: bool = True) -> "Layout":
        return cls.of(("NC" if batched else "C") + _SPATIAL[-rank:])

    @property
    def is_torch(self) -> bool:
        """Whether tensors need no rearranging."""
        in_order = self.order == tuple(range(len(self.order)))
        return in_order and self.batch_axes == 1 and "C" in self.letters

    @property
    def has_channels_last(self) -> bool:
        return self.letters[-1] == "C"

    def with_channels(self) -> "Layout":
        if "C" in self.letters:
            return self
        first_spatial = self.order[self.batch_axes]
        return Layout.of(self.letters[:first_spatial] + "C" + self.letters[first_spatial:])

    def of_weight(self) -> "Layout":
        spatial = _SPATIAL[-len([letter for letter in self.letters if letter in _SPATIAL]) :]
        return Layout.of("N" + spatial + "C" if self.has_channels_last else "NC" + spatial)

    def batch_shape(self, shape: Shape) -> Shape:
        return tuple([shape[axis] for axis in self.order[: self.batch_axes]])

    def shape_to_torch(self, shape: Shape) -> Shape:
        rest = [shape[axis] for axis in self.order[self.batch_axes :]]
        channels = [] if "C" in self.letters else [1]
        return (math.prod(self.batch_shape(shape)), *channels, *rest)

    def shape_from_torch(self, shape: Shape, batch_shape: Shape) -> Shape:
        ordered = (*batch_shape, *shape[1 if "C" in self.letters else 2 :])
        return tuple([ordered[self.order.index(axis)] for axis in range(len(ordered))])

    def to_torch(self, tensor: Tensor) -> Tensor:
        """A view, unless N and F cannot be merged without a copy."""
        if self.order != tuple(range(len(self.order))):
            tensor = tensor.permute(self.order)
        if "C" not in self.letters:
            tensor = tensor.unsqueeze(self.batch_axes)
        if self.batch_axes == 1:
            return tensor
        return tensor.flatten(0, 1) if self.batch_axes else tensor.unsqueeze(0)

    def from_torch(self, tensor: Tensor, shape: Shape) -> Tensor:
        """A view with the caller's axes, in which it has this shape."""
        if "C" not in self.letters:
            tensor = tensor.squeeze(1)
        if self.batch_axes == 0:
            tensor = tensor.squeeze(0)
        elif self.batch_axes == 2:
            tensor = tensor.view(*self.batch_shape(shape), *tensor.shape[1:])
        if self.order == tuple(range(len(self.order))):
            return tensor
        return tensor.permute([self.order.index(axis) for axis in range(len(self.order))])
