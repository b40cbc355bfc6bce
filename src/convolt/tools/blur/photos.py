"""Photos: PNG, JPEG, WebP and BMP files, and their EXIF and XMP.

A result is upright. It keeps all metadata but thumbnails, which would show the sharp image, and a
camera maker's private notes, which may too, and whose offsets break when they move.
"""

import contextlib
import io
import logging
import re
import struct
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import IFD, Base
from PIL.JpegImagePlugin import jpeg_factory
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile, PngStream, putchunk
from PIL.WebPImagePlugin import WebPImageFile

from convolt.tools.blur import pictures
from convolt.tools.blur.pictures import Document, Format, Header, Picture, Pixels

# Pillow's errors for EXIF that it cannot parse, or write again.
EXIF_DAMAGE = (AttributeError, SyntaxError, TypeError, ValueError, struct.error)

_ALONG_X_AND_Y = (
    (Base.XResolution, Base.YResolution),
    (Base.ImageWidth, Base.ImageLength),
    (Base.ExifImageWidth, Base.ExifImageHeight),
    (Base.FocalPlaneXResolution, Base.FocalPlaneYResolution),
)

_XMP_IMAGE = rb"(?:[xX][ma]pGImg:image|GImage:Data)"
_XMP_IMAGES = re.compile(
    rb"""\s%b=(?:"[^"]*"|'[^']*')|<%b>[^<]*</%b>""" % (_XMP_IMAGE, _XMP_IMAGE, _XMP_IMAGE)
)
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))\d""")

_Chunk = tuple[bytes, bytes]  # of a PNG: its type and its content

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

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

# Not the input's own settings: coarse ones would show as bands in the smooth result.
_JPEG_QUALITY = {"quality": 95, "subsampling": "4:4:4"}

_MP_ENTRIES = 0xB002
_IPTC = 0x0404  # among Photoshop's resources, the rest of which include a thumbnail

_INCHES_PER_METRE = 39.3701

Image.MAX_IMAGE_PIXELS = None  # `--max-mb` is the limit
# Printers' profiles and Photoshop's notes outgrow the megabyte that Pillow allows a chunk.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# libpng warns of flaws in chunks that are only copied, and names no file.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


class _PhotoTags(NamedTuple):
    orientation: int  # of the input; `exif` and `xmp` are for the upright image
    exif: bytes
    xmp: bytes


def _photo_tags(info: dict[Any, Any]) -> _PhotoTags:
    """From the `info` of a Pillow image. Like a viewer, pass over EXIF that is damaged."""
    holder = Image.Image()
    holder.info = info
    orientation, content = 1, b""
    with contextlib.suppress(*EXIF_DAMAGE):
        exif = holder.getexif()
        orientation = exif.pop(Base.Orientation, 1)
        clean_exif(exif, orientation)
        if IFD.Exif in exif:
            clean_exif(exif.get_ifd(IFD.Exif), orientation)
        content = exif.tobytes() if exif else b""  # without the thumbnail's IFD
    return _PhotoTags(orientation, content, clean_xmp(info.get("xmp", b""), orientation))


def clean_exif(ifd: MutableMapping[int, Any], orientation: int) -> None:
    ifd.pop(Base.MakerNote, None)
    for x, y in _ALONG_X_AND_Y:
        if pictures.swaps_axes(orientation) and x in ifd and y in ifd:
            ifd[x], ifd[y] = ifd[y], ifd[x]


def clean_xmp(xmp: bytes, orientation: int) -> bytes:
    xmp = _XMP_IMAGES.sub(b"", xmp)
    return xmp if orientation == 1 else _XMP_ORIENTATION.sub(rb"\g<1>1", xmp)


class _Photo(NamedTuple):
    picture: Picture
    mode: str
    orientation: int
    metadata: dict[str, Any]  # as arguments of `Image.save`

    def image(self, pixels: Pixels) -> Image.Image:
        height, width, _ = pixels.shape
        return Image.frombytes(self.mode, (width, height), pixels.tobytes())


def _photo_header(image: Image.Image) -> Header:
    mode = _mode(image)
    return Header(image.height * image.width * len(mode), np.dtype(np.uint8), mode.endswith("A"))


def _read_photo(image: Image.Image, orientation: int | None = None) -> _Photo:
    """The current frame, turned by its own orientation unless one is given."""
    mode, tags = _mode(image), _photo_tags(image.info)
    orientation = tags.orientation if orientation is None else orientation
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    pixels = pictures.upright(np.atleast_3d(pixels), "HWC", orientation)
    metadata = {
        "exif": tags.exif,
        "xmp": tags.xmp,
        "icc_profile": image.info.get("icc_profile"),
        "comment": image.info.get("comment"),
        "dpi": image.info.get("dpi", (0, 0))[:: -1 if pictures.swaps_axes(orientation) else 1],
    }
    alpha = len(mode) - 1 if mode.endswith("A") else None
    return _Photo(Picture(pixels, "HWC", alpha), mode, orientation, metadata)


def _refuse_animation(image: Image.Image) -> None:
    if getattr(image, "is_animated", False):
        raise ValueError("it is animated; save its frames as single images or as a TIFF stack.")


def _mode(image: Image.Image) -> str:
    """A blur needs true colours in place of a palette's, and alpha in place of a clear colour."""
    if image.mode == "CMYK":
        return image.mode
    colours = "RGB" if image.mode in ("P", "RGB", "RGBA") else "L"
    return f"{colours}A" if image.has_transparency_data else colours


def _saved(image: Image.Image, file_format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def _png_headers(path: Path) -> list[Header]:
    with path.open("rb") as file:
        image = PngImageFile(file)
        _refuse_animation(image)
        file.seek(_BIT_DEPTH)
        dtype = np.dtype(np.uint16 if file.read(1)[0] == 16 else np.uint8)
        return [_photo_header(image)._replace(dtype=dtype)]


def _read_png(path: Path, layout: str | None) -> Document:
    """The pixels go through imagecodecs, since Pillow cuts 16-bit colours to 8 bits."""
    from imagecodecs import png_decode, png_encode

    content = path.read_bytes()
    pixel_format = content[_BIT_DEPTH : _COLOUR_TYPE + 1]
    chunks, tags = _png_metadata(content)
    # libpng widens palettes and few bits to 8, and makes alpha of a transparent colour.
    pixels = pictures.upright(np.atleast_3d(png_decode(content)), "HWC", tags.orientation)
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


def _png_metadata(content: bytes) -> tuple[list[_Chunk], _PhotoTags]:
    """The result's ancillary chunks, from before and after the pixels."""
    file = io.BytesIO(content)
    file.seek(len(PNG_SIGNATURE))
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

    tags = _photo_tags(_raw_profiles(stream.im_info) | stream.im_info)
    if pictures.swaps_axes(tags.orientation):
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


def _jpeg_headers(path: Path) -> list[Header]:
    return [_photo_header(frame) for frame in _jpeg_frames(path)]


def _read_jpeg(path: Path, layout: str | None) -> Document:
    frames = _jpeg_frames(path)
    main = next(frames)
    iptc = _iptc_segment(main)
    first = _read_photo(main)
    photos = [first, *(_read_photo(frame, first.orientation) for frame in frames)]

    def encode(blurred: Sequence[Pixels]) -> bytes:
        images = [photo.image(pixels) for photo, pixels in zip(photos, blurred, strict=True)]
        for image, photo in zip(images[1:], photos[1:], strict=True):
            image.encoderinfo = _JPEG_QUALITY | photo.metadata | {"extra": b""}
        options = _JPEG_QUALITY | first.metadata | {"extra": iptc}
        # With one image, this is a plain JPEG.
        return _saved(images[0], "MPO", save_all=True, append_images=images[1:], **options)

    width = first.picture.pixels.shape[1]
    scaled = [p.picture._replace(scale=p.picture.pixels.shape[1] / width) for p in photos]
    return Document(scaled, encode)


def _jpeg_frames(path: Path) -> Iterator[Image.Image]:
    """Some files hold further images, a stereo pair or an HDR gain map. Thumbnails are skipped."""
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


def _encode_webp(photo: _Photo, pixels: Pixels) -> bytes:
    """Lossless, since a lossy encoder leaves bands. `exact` keeps the colours of clear pixels."""
    return _saved(photo.image(pixels), "WEBP", lossless=True, exact=True, **photo.metadata)


def _encode_bmp(photo: _Photo, pixels: Pixels) -> bytes:
    dpi = photo.metadata["dpi"]
    if photo.picture.alpha is None:
        return _saved(photo.image(pixels), "BMP", dpi=dpi)
    from imagecodecs import bmp_encode  # Pillow writes a header in which the fourth byte is padding

    return bytes(bmp_encode(pixels, ppm=round(dpi[0] * _INCHES_PER_METRE)))


def _single_image(
    open_image: Callable[[Path], Image.Image], encode: Callable[[_Photo, Pixels], bytes]
) -> Format:
    def headers(path: Path) -> list[Header]:
        with open_image(path) as image:
            _refuse_animation(image)
            return [_photo_header(image)]

    def read(path: Path, layout: str | None) -> Document:
        with open_image(path) as image:
            photo = _read_photo(image)
        return Document([photo.picture], lambda blurred: encode(photo, blurred[0]))

    return Format(headers, read)


PNG = Format(_png_headers, _read_png)
JPEG = Format(_jpeg_headers, _read_jpeg)
WEBP = _single_image(WebPImageFile, _encode_webp)
BMP = _single_image(BmpImageFile, _encode_bmp)
