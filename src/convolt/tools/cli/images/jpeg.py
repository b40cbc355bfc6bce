"""JPEG files, with the further images that some hold: a stereo pair, or an HDR gain map."""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image
from PIL.JpegImagePlugin import jpeg_factory
from PIL.MpoImagePlugin import MpoImageFile

from convolt.tools.cli.images.photos import photo_header, read_photo
from convolt.tools.cli.images.pictures import Document, Header, Pixels

# Not the input's own settings: coarse ones would show as bands in the smooth result.
_QUALITY = {"quality": 95, "subsampling": "4:4:4"}

_MP_ENTRIES = 0xB002
_IPTC = 0x0404  # among Photoshop's resources, the rest of which include a thumbnail


def headers(path: Path) -> list[Header]:
    return [photo_header(frame) for frame in _frames(path)]


def read(path: Path, layout: str | None) -> Document:
    frames = _frames(path)
    main = next(frames)
    iptc = _iptc_segment(main)
    first = read_photo(main)
    photos = [first, *(read_photo(frame, first.orientation) for frame in frames)]

    def encode(blurred: Sequence[Pixels]) -> bytes:
        images = [photo.image(pixels) for photo, pixels in zip(photos, blurred, strict=True)]
        for image, photo in zip(images[1:], photos[1:], strict=True):
            image.encoderinfo = _QUALITY | photo.metadata | {"extra": b""}
        file = io.BytesIO()
        # With one image, this is a plain JPEG.
        options = _QUALITY | first.metadata | {"extra": iptc}
        images[0].save(file, "MPO", save_all=True, append_images=images[1:], **options)
        return file.getvalue()

    width = first.picture.pixels.shape[1]
    pictures = [photo.picture for photo in photos]
    return Document(
        [each._replace(scale=each.pixels.shape[1] / width) for each in pictures], encode
    )


def _frames(path: Path) -> Iterator[Image.Image]:
    """Every image but the thumbnails."""
    with path.open("rb") as file:
        image = jpeg_factory(file)
        # Pillow opens an Ultra HDR file as one image unless it is told otherwise.
        if "mp" in image.info and b"hdrgm:Version" in image.info.get("xmp", b""):
            file.seek(0)
            image = MpoImageFile(file)
        yield image
        if isinstance(image, MpoImageFile) and image.mpinfo:
            for index, entry in enumerate(image.mpinfo[_MP_ENTRIES]):
                if index and "Thumbnail" not in entry["Attribute"]["MPType"]:
                    image.info = {}  # or the last image's metadata would pass for this one's
                    image.seek(index)
                    yield image


def _iptc_segment(image: Image.Image) -> bytes:
    """Captions, keywords and credits, which Pillow reads but has no argument for."""
    iptc: bytes = image.info.get("photoshop", {}).get(_IPTC, b"")
    if not iptc:
        return b""
    content = b"Photoshop 3.0\08BIM" + struct.pack(">HxxI", _IPTC, len(iptc)) + iptc
    content += bytes(len(iptc) % 2)
    return b"\xff\xed" + struct.pack(">H", len(content) + 2) + content
