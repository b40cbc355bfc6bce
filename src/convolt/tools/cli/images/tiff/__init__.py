"""TIFF files.

The result has the input's pages in their order, each with its own tags. So whatever describes
them, such as OME-XML or GeoTIFF's keys, stays true and is copied without being parsed.
"""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

from tifffile import TiffFile, TiffWriter

from convolt.tools.cli.images.pictures import Document, Header, Pixels
from convolt.tools.cli.images.tiff.axes import picture_of
from convolt.tools.cli.images.tiff.samples import decode, header_of, missing_pixels
from convolt.tools.cli.images.tiff.stacks import contents_of
from convolt.tools.cli.images.tiff.writing import writer_of

_MOST_CLASSIC_BYTES = 2**32 - 2**27  # with room for the tags


def _refuse_damage(record: logging.LogRecord) -> bool:
    """tifffile only logs that pages are lost, and goes on with fewer or with zeros."""
    message = record.getMessage()
    if record.levelno >= logging.ERROR or any(word in message for word in ("corrupt", "zeroed")):
        raise OSError(f"it is damaged or incomplete: {message}")
    return False


logging.getLogger("tifffile").addFilter(_refuse_damage)


def _open(path: Path) -> TiffFile:
    # Micro-Manager's own indices point into the input alone; its OME-XML holds for the result too.
    return TiffFile(path, is_mmstack=False, is_ndtiff=False)


def headers(path: Path) -> list[Header]:
    with _open(path) as file:
        return [header_of(block) for block in contents_of(file).blocks]


def read(path: Path, layout: str | None) -> Document:
    with _open(path) as file:
        blocks, stacks = contents_of(file, is_volume="D" in (layout or ""))
        byteorder, was_big = file.byteorder, file.is_bigtiff
        masks = {block: decode(block) for block in blocks if block.is_mask}
        writers = {block: writer_of(block) for block in blocks}
        pictures = []
        for stack in stacks:
            pixels = stack.join([decode(block) for block in stack.blocks])
            picture = picture_of(stack, pixels, layout)
            pictures.append(picture._replace(missing=missing_pixels(stack, pixels, masks)))

    def encode(blurred: Sequence[Pixels]) -> bytes:
        planes = dict(masks)
        for stack, pixels in zip(stacks, blurred, strict=True):
            planes.update(zip(stack.blocks, stack.split(pixels), strict=True))
        is_big = was_big or sum(each.nbytes for each in blurred) > _MOST_CLASSIC_BYTES
        target = io.BytesIO()
        with TiffWriter(target, bigtiff=is_big, byteorder=byteorder, shaped=False) as file:
            for block in blocks:
                writers[block](file, planes[block])
        return target.getvalue()

    return Document(pictures, encode)
