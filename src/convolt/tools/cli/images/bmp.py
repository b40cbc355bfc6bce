"""BMP files."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL.BmpImagePlugin import BmpImageFile

from convolt.tools.cli.images.photos import photo_header, read_photo
from convolt.tools.cli.images.pictures import Document, Header, Pixels

_INCHES_PER_METRE = 39.3701


def headers(path: Path) -> list[Header]:
    with BmpImageFile(path) as image:
        return [photo_header(image)]


def read(path: Path, layout: str | None) -> Document:
    with BmpImageFile(path) as image:
        photo = read_photo(image)

    def encode(blurred: Sequence[Pixels]) -> bytes:
        dpi = photo.metadata["dpi"]
        if photo.picture.alpha is not None:
            # Pillow writes a header in which the fourth byte is padding.
            from imagecodecs import bmp_encode

            return bytes(bmp_encode(blurred[0], ppm=round(dpi[0] * _INCHES_PER_METRE)))
        file = io.BytesIO()
        photo.image(blurred[0]).save(file, "BMP", dpi=dpi)
        return file.getvalue()

    return Document([photo.picture], encode)
