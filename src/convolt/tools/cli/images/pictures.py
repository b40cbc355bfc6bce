"""What a file holds, whatever its format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]

SPATIAL_AXES = "DHW"


class Picture(NamedTuple):
    """An image, a volume, or a stack of either."""

    pixels: Pixels
    layout: str  # a letter for each axis; only `SPATIAL_AXES` are blurred
    alpha: int | None = None  # the place along C of an opacity that has not multiplied the colours
    no_data: np.generic | None = None  # the value that marks a missing pixel
    missing: Pixels | None = None  # booleans that do the same, in the shape of the pixels
    scale: float = 1.0  # of a reduced copy, such as a pyramid's level: its width over the full one

    @property
    def spatial_axes(self) -> str:
        return "".join(axis for axis in self.layout if axis in SPATIAL_AXES)


class Document(NamedTuple):
    pictures: list[Picture]
    encode: Callable[[Sequence[Pixels]], bytes]  # the file, with other pixels in each picture


class Header(NamedTuple):
    """What is known of a picture before it is decoded."""

    values: int
    dtype: np.dtype[Any]
    is_weighted: bool = False  # it has alpha or missing pixels


class Format(Protocol):
    """The module of a file format."""

    def headers(self, path: Path) -> list[Header]: ...

    def read(self, path: Path, layout: str | None) -> Document:
        """`layout` is the user's name for the axes of stacks and arrays."""
