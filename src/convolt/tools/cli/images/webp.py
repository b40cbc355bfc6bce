"""WebP files. Results are lossless, since a lossy encoder leaves bands in a smooth image."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL.WebPImagePlugin import WebPImageFile

from convolt.tools.cli.images.photos import photo_header, read_photo, refuse_animation
from convolt.tools.cli.images.pictures import Document, Header, Pixels


def headers(path: Path) -> list[Header]:
    with WebPImageFile(path) as image:
        refuse_animation(image)
        return [photo_header(image)]


def read(path: Path, layout: str | None) -> Document:
    with WebPImageFile(path) as image:
        photo = read_photo(image)

    def encode(blurred: Sequence[Pixels]) -> bytes:
        file = io.BytesIO()
        # `exact` keeps the colours of clear pixels.
        photo.image(blurred[0]).save(file, "WEBP", lossless=True, exact=True, **photo.metadata)
        return file.getvalue()

    return Document([photo.picture], encode)
