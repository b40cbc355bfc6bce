"""What a file holds, whatever its format."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

Pixels = NDArray[Any]

SPATIAL_AXES = "DHW"

# For each EXIF orientation: whether height and width swap, and the axes that are then reversed.
_ORIENTATIONS = {
    2: (False, "W"),
    3: (False, "HW"),
    4: (False, "H"),
    5: (True, ""),
    6: (True, "W"),
    7: (True, "HW"),
    8: (True, "H"),
}


class Picture(NamedTuple):
    """An image, a volume, or a stack of either."""

    pixels: Pixels
    layout: str  # a letter for each axis; only `SPATIAL_AXES` are blurred
    alpha: int | None = None  # the place along C of an opacity that has not multiplied the colours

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
    has_alpha: bool = False


class Format(Protocol):
    """The module of a file format."""

    def headers(self, path: Path) -> list[Header]: ...

    def read(self, path: Path, layout: str | None) -> Document:
        """`layout` is the user's name for the axes of stacks and arrays."""


def orientation_of(image: Image.Image) -> int:
    """Like a viewer, pass over EXIF that is damaged."""
    try:
        orientation: int = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation


def swaps_axes(orientation: int) -> bool:
    return _ORIENTATIONS.get(orientation, (False, ""))[0]


def upright(pixels: Pixels, layout: str, orientation: int) -> Pixels:
    """The pixels as a viewer shows them under this EXIF orientation."""
    if orientation not in _ORIENTATIONS:
        return pixels
    swaps, reversed_axes = _ORIENTATIONS[orientation]
    if swaps:
        pixels = pixels.swapaxes(layout.index("H"), layout.index("W"))
    return np.flip(pixels, [layout.index(axis) for axis in reversed_axes]).copy()
