"""PNG files. The pixels go through imagecodecs, since Pillow cuts 16-bit colours to 8 bits."""

import contextlib
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import PngImagePlugin
from PIL.PngImagePlugin import PngImageFile, PngStream, putchunk

from convolt.tools.cli.images.exif import PhotoTags, photo_tags
from convolt.tools.cli.images.orientation import swaps_axes, upright
from convolt.tools.cli.images.photos import photo_header, refuse_animation
from convolt.tools.cli.images.pictures import Document, Header, Picture, Pixels

Chunk = tuple[bytes, bytes]  # its type and its content

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEADER_END = 33  # the signature and the IHDR chunk
_BIT_DEPTH, _COLOUR_TYPE = 24, 25  # places in the file

# The standard marks these as unsafe to copy to other pixels, but a blur leaves them true.
_STILL_TRUE = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"cLLI", b"pCAL", b"sCAL")
_STILL_TRUE_IN_ONE_PIXEL_FORMAT = (b"bKGD", b"sBIT")

_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_XMP = b"XML:com.adobe.xmp\0"
# ImageMagick's hexadecimal copies of a JPEG's segments. 8bim has Photoshop's resources.
_RAW = "Raw profile type "
_WITH_THUMBNAILS = (_XMP, *(f"{_RAW}{kind}\0".encode() for kind in ("exif", "APP1", "xmp", "8bim")))

# Printers' profiles and Photoshop's notes outgrow the megabyte that Pillow allows a chunk.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

# libpng warns of flaws in chunks that are only copied, and names no file.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


def headers(path: Path) -> list[Header]:
    with path.open("rb") as file:
        image = PngImageFile(file)
        refuse_animation(image)
        file.seek(_BIT_DEPTH)
        dtype = np.dtype(np.uint16 if file.read(1)[0] == 16 else np.uint8)
        return [photo_header(image)._replace(dtype=dtype)]


def read(path: Path, layout: str | None) -> Document:
    from imagecodecs import png_decode, png_encode

    content = path.read_bytes()
    pixel_format = content[_BIT_DEPTH : _COLOUR_TYPE + 1]
    chunks, tags = _metadata(content)
    # libpng widens palettes and few bits to 8, and makes alpha of a transparent colour.
    pixels = upright(np.atleast_3d(png_decode(content)), "HWC", tags.orientation)
    channels = pixels.shape[-1]

    def encode(blurred: Sequence[Pixels]) -> bytes:
        bare = png_encode(np.ascontiguousarray(blurred[0]))
        is_alike = bare[_BIT_DEPTH : _COLOUR_TYPE + 1] == pixel_format
        file = io.BytesIO()
        file.write(bare[:_HEADER_END])
        for name, data in chunks:
            if is_alike or name not in _STILL_TRUE_IN_ONE_PIXEL_FORMAT:
                putchunk(file, name, data)
        file.write(bare[_HEADER_END:])
        return file.getvalue()

    return Document([Picture(pixels, "HWC", channels - 1 if channels in (2, 4) else None)], encode)


def _metadata(content: bytes) -> tuple[list[Chunk], PhotoTags]:
    """The result's ancillary chunks, from before and after the pixels."""
    file = io.BytesIO(content)
    file.seek(len(SIGNATURE))
    stream = PngStream(file)
    chunks = []
    while (chunk := stream.read())[0] != b"IEND":
        name, start, length = chunk
        data = content[start : start + length]
        is_safe_to_copy = name[:1].islower() and name[3:].islower()
        if name == b"eXIf" or (name in _TEXTS and data.startswith(_WITH_THUMBNAILS)):
            with contextlib.suppress(SyntaxError):  # damaged, and so passed over
                stream.call(name, start, length)
        elif is_safe_to_copy or name in (*_STILL_TRUE, *_STILL_TRUE_IN_ONE_PIXEL_FORMAT, b"tIME"):
            chunks.append((name, data))
        file.seek(start + length + 4)  # past the checksum

    tags = photo_tags(_raw_profiles(stream.im_info) | stream.im_info)
    if swaps_axes(tags.orientation):
        chunks = [(name, _swapped(name, data)) for name, data in chunks]
    if tags.exif:
        chunks.append((b"eXIf", tags.exif.removeprefix(b"Exif\0\0")))
    if tags.xmp:
        chunks.append((b"iTXt", _XMP + bytes(4) + tags.xmp))  # not compressed, in no language
    return chunks, tags


def _raw_profiles(info: dict[Any, Any]) -> dict[str, bytes]:
    """Those that Pillow does not look for. Each has a name and a length before its digits."""
    found = {}
    for kind, key in (("APP1", "exif"), ("xmp", "xmp")):
        with contextlib.suppress(KeyError, ValueError):  # absent or damaged
            found[key] = bytes.fromhex("".join(info[_RAW + kind].split()[2:]))
    return found


def _swapped(name: bytes, data: bytes) -> bytes:
    """A pixel's width and height trade places."""
    if name == b"pHYs":
        return data[4:8] + data[:4] + data[8:]
    if name == b"sCAL":
        return data[:1] + b"\0".join(data[1:].split(b"\0")[::-1])
    return data
