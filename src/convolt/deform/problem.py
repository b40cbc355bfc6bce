"""The tensors of a deformable convolution."""

from typing import Generic, NamedTuple, TypeVar

Held = TypeVar("Held")


class Operands(NamedTuple, Generic[Held]):
    """Tensors with torch's axes, or views of them. The bias is apart: no gradient reads it."""

    input: Held
    offset: Held
    weight: Held
    mask: Held | None


class Gradients(NamedTuple, Generic[Held]):
    """Of the `Operands`; None for those that are not wanted."""

    input: Held | None = None
    offset: Held | None = None
    weight: Held | None = None
    mask: Held | None = None
