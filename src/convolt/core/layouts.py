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
        """`rank` is the number of spatial axes that a weight or a drop-in asks for."""
        if not isinstance(layout, str):
            raise TypeError(f"layout={layout!r} is not a string; pass one such as 'NHWC', or None.")
        for letter in layout:
            if letter not in "NFCDHW" or layout.count(letter) > 1:
                raise ValueError(
                    f"layout={layout!r} has an unknown or repeated {letter!r}; "
                    "name each axis once, from N, F, C, D, H and W."
                )
        named = cls.of(layout)
        if named.rank == 0 or rank not in (None, named.rank):
            raise ValueError(
                f"layout={layout!r} names {named.rank} spatial axes; name {rank or '1 to 3'} of "
                f"D, H and W, as in 'N{_SPATIAL[-(rank or 2) :]}C'."
            )
        return named

    @classmethod
    def read(cls, layout: object, name: str, shape: Shape, rank: int | None = None) -> "Layout":
        """That of the argument `name`. None means torch's axes; given a `rank`, N is optional."""
        axes = len(shape)
        if layout is not None:
            named = cls.parse(layout, rank)
            if len(named.letters) != axes:
                raise ValueError(
                    f"layout={layout!r} does not suit {name} of shape {shape}; "
                    "pass one letter for each axis."
                )
            return named
        if rank is None:
            if not 3 <= axes <= 5:
                raise ValueError(
                    f"{name} of shape {shape} must have a batch, channels and 1 to 3 spatial axes; "
                    "or name its axes with layout=."
                )
            rank = axes - 2
        elif axes not in (rank + 1, rank + 2):
            raise ValueError(
                f"{name} of shape {shape} does not suit a {rank}-D window; pass {rank + 2} axes, "
                f"or {rank + 1} without a batch, or name the axes with layout=."
            )
        return cls.torch_axes(rank, batched=axes == rank + 2)

    @classmethod
    def torch_axes(cls, rank: int, batched: bool = True) -> "Layout":
        return cls.of(("NC" if batched else "C") + _SPATIAL[-rank:])

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len([letter for letter in self.letters if letter in _SPATIAL])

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
        spatial = _SPATIAL[-self.rank :]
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

    def result(self, tensor: Tensor, shape: Shape, channels_last: bool) -> Tensor:
        """`from_torch` for a fresh result: contiguous, unless only its memory is channels-last."""
        tensor = self.from_torch(tensor, shape)
        if channels_last and not self.has_channels_last:
            return tensor
        return tensor.contiguous()  # copies only for layouts such as "NCFHW"
