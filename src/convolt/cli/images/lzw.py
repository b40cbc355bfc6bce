"""LZW for tifffile, which has no decoder without imagecodecs.

Pillow has one, but misreads many kinds of page, such as 16-bit RGB. So it is shown each strip or
tile as an image of plain bytes, and tifffile makes the pixels from those.
"""

import copy
import io
import math
import struct
from typing import Any

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, FILLORDER, PHOTOMETRIC, TIFF, TiffPage

Image.MAX_IMAGE_PIXELS = None  # `--max-mb` is the limit

_HEADER = struct.Struct("<4sI")
_TAG = struct.Struct("<HHII")
_LONG = 4  # the type of a tag's value


def lend_decoder(page: TiffPage) -> None:
    """Let tifffile read an LZW page, and the frames that it is the key to."""
    plain = copy.copy(page)
    plain.compression, plain.fillorder = COMPRESSION.NONE, FILLORDER.MSB2LSB
    unpack = TiffPage.decode.func(plain)  # type: ignore[attr-defined]

    def decode(segment: bytes | None, index: int, /, **options: Any) -> Any:
        if segment is not None:
            *rows, width, samples = unpack(None, index)[2]
            row_bytes = math.ceil(width * samples * page.bitspersample / 8)
            segment = _decompress(segment, math.prod(rows), row_bytes, page.fillorder)
        return unpack(segment, index, **options)

    page.decode = decode


def _decompress(segment: bytes, rows: int, row_bytes: int, fill_order: int) -> bytes:
    tags = {
        "ImageWidth": row_bytes,
        "ImageLength": rows,
        "BitsPerSample": 8,
        "Compression": COMPRESSION.LZW,
        "PhotometricInterpretation": PHOTOMETRIC.MINISBLACK,
        "FillOrder": fill_order,
        "StripOffsets": _HEADER.size,
        "StripByteCounts": len(segment),
    }
    parts = [_HEADER.pack(b"II*\0", _HEADER.size + len(segment)), segment]
    parts.append(struct.pack("<H", len(tags)))
    parts += [_TAG.pack(TIFF.TAGS[name], _LONG, 1, value) for name, value in tags.items()]
    parts.append(bytes(4))  # no further page
    try:
        return TiffImageFile(io.BytesIO(b"".join(parts))).tobytes()
    except OSError as fault:
        raise ValueError("its pixels are damaged or incomplete.") from fault
