"""NIfTI-1 and NIfTI-2 files.

The stored values are blurred, so their dtype, slope and intercept stay: a blur and a linear
scaling commute.
"""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from convolt.tools.cli.images.layouts import with_layout
from convolt.tools.cli.images.pictures import Document, Header, Picture, Pixels


def headers(path: Path) -> list[Header]:
    image = _open(path)
    values, dtype = math.prod(image.shape), image.get_data_dtype()
    if dtype.names:  # RGB or RGBA
        return [Header(values * len(dtype.names), dtype[0], "A" in dtype.names)]
    return [Header(values, dtype)]


def read(path: Path, layout: str | None) -> Document:
    is_compressed = path.suffix.lower() == ".gz"
    image_type = type(_open(path))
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

    return Document([with_layout(picture, layout, has_colours=bool(dtype.names))], encode)


def _open(path: Path) -> Any:
    """The image, with its voxels not yet read."""
    import nibabel

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):  # of which NIfTI-2 is a kind
        raise ValueError("it is a CIFTI file, whose rows are not a grid of voxels.")
    return image
