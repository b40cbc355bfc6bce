"""EXIF and XMP for a blurred, upright copy of a photo.

Thumbnails would show the sharp image, and so may a camera maker's private notes, whose offsets
also break when they move. Everything else is kept.
"""

import contextlib
import re
import struct
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import IFD, Base

from convolt.tools.cli.images.orientation import swaps_axes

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


class PhotoTags(NamedTuple):
    orientation: int  # of the input; `exif` and `xmp` are for the upright image
    exif: bytes
    xmp: bytes


def photo_tags(info: dict[Any, Any]) -> PhotoTags:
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
    return PhotoTags(orientation, content, clean_xmp(info.get("xmp", b""), orientation))


def clean_exif(ifd: MutableMapping[int, Any], orientation: int) -> None:
    ifd.pop(Base.MakerNote, None)
    for x, y in _ALONG_X_AND_Y:
        if swaps_axes(orientation) and x in ifd and y in ifd:
            ifd[x], ifd[y] = ifd[y], ifd[x]


def clean_xmp(xmp: bytes, orientation: int) -> bytes:
    xmp = _XMP_IMAGES.sub(b"", xmp)
    return xmp if orientation == 1 else _XMP_ORIENTATION.sub(rb"\g<1>1", xmp)
