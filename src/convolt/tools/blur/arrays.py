"""Arrays: NumPy's `.npy` files, and NIfTI-1 and NIfTI-2 volumes."""

import gzip
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from convolt.tools.blur import pictures
from convolt.tools.blur.pictures import Document, Format, Header, Picture, Pixels

_PLAIN_LAYOUTS = {1: "W", 2: "HW"}


def _npy_headers(path: Path) -> list[Header]:
    array = np.load(path, mmap_mode="r")  # reads no values, and refuses a file that lacks some
    return [Header(array.size, array.dtype)]


def _read_npy(path: Path, layout: str | None) -> Document:
    array = np.load(path)
    in_input_order = np.asfortranarray if np.isfortran(array) else np.ascontiguousarray
    if array.dtype == bool:
        array = array.astype(np.float32)  # a blurred mask holds fractions
    if array.ndim in _PLAIN_LAYOUTS:
        picture = pictures.with_layout(Picture(array, _PLAIN_LAYOUTS[array.ndim]), layout)
    else:
        picture = pictures.with_unnamed_axes(array, layout)

    def encode(blurred: Sequence[Pixels]) -> bytes:
        file = io.BytesIO()
        np.save(file, in_input_order(blurred[0]))
        return file.getvalue()

    return Document([picture], encode)


def _nifti_headers(path: Path) -> list[Header]:
    image = _open_nifti(path)
    values, dtype = math.prod(image.shape), image.get_data_dtype()
    if dtype.names:  # RGB or RGBA
        return [Header(values * len(dtype.names), dtype[0], "A" in dtype.names)]
    return [Header(values, dtype)]


def _read_nifti(path: Path, layout: str | None) -> Document:
    """The stored values are blurred, and their slope and intercept stay: the two commute."""
    is_compressed = path.suffix.lower() == ".gz"
    image_type = type(_open_nifti(path))
    # Only reading to the end verifies gzip's checksum.
    content = gzip.decompress(path.read_bytes()) if is_compressed else path.read_bytes()
    image = image_type.from_bytes(content)
    header, scaling = image.header, (image.dataobj.slope, image.dataobj.inter)
    pixels = np.require(image.dataobj.get_unscaled(), requirements="W")
    dtype = pixels.dtype

    # The first three axes are space, and any others are time or components.
    axes = "DHW"[-pixels.ndim :].ljust(pixels.ndim, "F")
    if dtype.names:
        alpha = dtype.names.index("A") if "A" in dtype.names else None
        picture = Picture(structured_to_unstructured(pixels), f"{axes}C", alpha)
    else:
        picture = Picture(pixels, axes)

    def encode(blurred: Sequence[Pixels]) -> bytes:
        voxels = unstructured_to_structured(blurred[0], dtype) if dtype.names else blurred[0]
        result = image_type(voxels, None, header)  # no affine, so the header's two stay as they are
        result.header.set_slope_inter(*scaling)
        content: bytes = result.to_bytes()
        return gzip.compress(content, compresslevel=6, mtime=0) if is_compressed else content

    return Document([pictures.with_layout(picture, layout, has_colours=bool(dtype.names))], encode)


def _open_nifti(path: Path) -> Any:
    """The image, with its voxels not yet read."""
    import nibabel

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):  # of which NIfTI-2 is a kind
        raise ValueError("it is a CIFTI file, whose rows are not a grid of voxels.")
    return image


NPY = Format(_npy_headers, _read_npy)
NIFTI = Format(_nifti_headers, _read_nifti)
