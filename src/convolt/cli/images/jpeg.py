"""JPEG files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from convolt.cli.images.pictures import (
    Document,
    Header,
    Picture,
    Pixels,
    orientation_of,
    swaps_axes,
    upright,
)

# Not the input's own settings: coarse ones would show as bands in the smooth result.
_QUALITY = {"quality": 95, "subsampling": "4:4:4"}


def headers(path: Path) -> list[Header]:
    with JpegImageFile(path) as image:
        return [Header(image.height * image.width * len(image.getbands()), np.dtype(np.uint8))]


def read(path: Path, layout: str | None) -> Document:
    with JpegImageFile(path) as image:
        orientation = orientation_of(image)
        pixels = upright(np.atleast_3d(np.array(image)), "HWC", orientation)
        mode = image.mode
        kept = {key: image.info[key] for key in ("icc_profile", "dpi") if key in image.info}
    if "dpi" in kept and swaps_axes(orientation):
        kept["dpi"] = kept["dpi"][::-1]

    def encode(blurred: Sequence[Pixels]) -> bytes:
        height, width, _ = blurred[0].shape
        file = io.BytesIO()
        image = Image.frombytes(mode, (width, height), blurred[0].tobytes())
        image.save(file, "JPEG", **_QUALITY, **kept)
        return file.getvalue()

    return Document([Picture(pixels, "HWC")], encode)
