"""PNG files. Pillow handles up to 8 bits a value; OpenCV handles 16, where Pillow drops half."""

import io
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, PngImagePlugin
from PIL.PngImagePlugin import ChunkStream, PngImageFile, putchunk

from convolt.cli.images.pictures import (
    Document,
    Header,
    Picture,
    Pixels,
    orientation_of,
    swaps_axes,
    upright,
)

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEADER_END = 33  # the signature and the IHDR chunk
_BIT_DEPTH, _COLOUR_TYPE = 8, 9  # places in IHDR
_HAS_COLOUR = 2  # a bit of the colour type

# The colour space and the resolution.
_KEPT_CHUNKS = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"pHYs")

# Printers' profiles and Photoshop's notes outgrow the megabyte that Pillow allows a chunk.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def headers(path: Path) -> list[Header]:
    chunks = _leading_chunks(path)
    with PngImageFile(path) as image:
        mode = _mode(image)
        dtype = np.dtype(np.uint16 if _is_deep(chunks) else np.uint8)
        return [Header(image.height * image.width * len(mode), dtype, mode.endswith("A"))]


def read(path: Path, layout: str | None) -> Document:
    chunks = _leading_chunks(path)
    with PngImageFile(path) as image:
        if image.is_animated:
            raise ValueError("animated PNGs are not supported; save the frames as a TIFF stack.")
        image.load()  # for 16 bits too: it explains damage, and finds EXIF after the pixels
        orientation = orientation_of(image)
        mode = _mode(image)
        if _is_deep(chunks):
            pixels = _decode_deep(path, image.info.get("transparency"))
        else:
            pixels = np.atleast_3d(np.array(image.convert(mode)))
    pixels = upright(pixels, "HWC", orientation)
    channels = pixels.shape[-1]

    kept = {name: chunks[name] for name in _KEPT_CHUNKS if name in chunks}
    if b"pHYs" in kept and swaps_axes(orientation):
        kept[b"pHYs"] = kept[b"pHYs"][4:8] + kept[b"pHYs"][:4] + kept[b"pHYs"][8:]
    if channels > 2 and not chunks[b"IHDR"][_COLOUR_TYPE] & _HAS_COLOUR:
        kept.pop(b"iCCP", None)  # OpenCV has no grey with alpha, and a grey profile fits no RGBA

    picture = Picture(pixels, "HWC", channels - 1 if mode.endswith("A") else None)
    return Document([picture], lambda blurred: _encode(blurred, kept))


def _leading_chunks(path: Path) -> dict[bytes, bytes]:
    chunks = {}
    with path.open("rb") as file:
        file.seek(len(SIGNATURE))
        stream = ChunkStream(file)
        while (chunk := stream.read())[0] != b"IDAT":
            name, _, length = chunk
            chunks[name] = file.read(length)
            stream.crc(name, chunks[name])
    return chunks


def _is_deep(chunks: dict[bytes, bytes]) -> bool:
    return chunks[b"IHDR"][_BIT_DEPTH] == 16


def _mode(image: Image.Image) -> str:
    """A blur needs true colours in place of a palette's, and alpha in place of a clear colour."""
    colours = "RGB" if image.mode in ("P", "RGB", "RGBA") else "L"
    return f"{colours}A" if image.has_transparency_data else colours


def _decode_deep(path: Path, clear_colour: object) -> Pixels:
    """The colours stay in OpenCV's order, which a blur does not mind."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels are damaged.")
    if pixels.ndim == 2 and clear_colour is not None:  # OpenCV heeds it in RGB only
        alpha = np.where(pixels == clear_colour, 0, 0xFFFF).astype(np.uint16)
        return np.dstack([pixels, pixels, pixels, alpha])
    return np.atleast_3d(pixels)


def _encode(blurred: Sequence[Pixels], chunks: dict[bytes, bytes]) -> bytes:
    (pixels,) = blurred
    bare = io.BytesIO()
    if pixels.dtype == np.uint16:
        bare.write(cv2.imencode(".png", pixels)[1].data)
    else:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(bare, "PNG")
    file = io.BytesIO()
    file.write(bare.getbuffer()[:_HEADER_END])
    for name, content in chunks.items():
        putchunk(file, name, content)
    file.write(bare.getbuffer()[_HEADER_END:])
    return file.getvalue()
