"""NumPy's `.npy` files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convolt.tools.cli.images.layouts import with_layout, with_unnamed_axes
from convolt.tools.cli.images.pictures import Document, Header, Picture, Pixels

_PLAIN_LAYOUTS = {1: "W", 2: "HW"}


def headers(path: Path) -> list[Header]:
    array = np.load(path, mmap_mode="r")  # reads no values, and refuses a file that lacks some
    return [Header(array.size, array.dtype)]


def read(path: Path, layout: str | None) -> Document:
    array = np.load(path)
    in_input_order = np.asfortranarray if np.isfortran(array) else np.ascontiguousarray
    if array.dtype == bool:
        array = array.astype(np.float32)  # a blurred mask holds fractions
    if array.ndim in _PLAIN_LAYOUTS:
        picture = with_layout(Picture(array, _PLAIN_LAYOUTS[array.ndim]), layout)
    else:
        picture = with_unnamed_axes(array, layout)

    def encode(blurred: Sequence[Pixels]) -> bytes:
        file = io.BytesIO()
        np.save(file, in_input_order(blurred[0]))
        return file.getvalue()

    return Document([picture], encode)
