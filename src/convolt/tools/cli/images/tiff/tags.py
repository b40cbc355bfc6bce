"""Copying a page's tags to the result, byte for byte unless the blur makes them untrue."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL.ExifTags import IFD
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import DATATYPE, TIFF, TiffFormat, TiffTag, TiffWriter

from convolt.tools.cli.images.exif import EXIF_DAMAGE, clean_exif, clean_xmp
from convolt.tools.cli.images.tiff.blocks import Block
from convolt.tools.cli.images.tiff.samples import is_translated, no_data_of

Tag = tuple[int | str, int, int | None, Any, bool]  # code, type, count, value, first page only


def _codes(*names: str) -> set[int]:
    return {TIFF.TAGS[name] for name in names}


_NOT_COPIED = {
    # How the pixels are stored, which tifffile writes anew.
    *TIFF.TAG_FILTERED,
    *_codes("NewSubfileType", "XResolution", "YResolution", "ResolutionUnit", "LercParameters"),
    *_codes("FreeOffsets", "FreeByteCounts", "T4Options", "T6Options", "JPEGTables"),
    *range(TIFF.TAGS["JPEGProc"], TIFF.TAGS["ReferenceBlackWhite"] + 1),  # JPEG's and YCbCr's
    # Photoshop's thumbnail and layers, which would show the sharp image.
    *_codes("ImageResources", "ImageSourceData"),
    # Offsets into the input; see `RELABELLED_KINDS`.
    *_codes("CZ_LSMINFO", "OlympusSIS", "OlympusINI", "UIC1tag", "UIC2tag", "UIC3tag", "UIC4tag"),
}
_OF_STORED_VALUES = _codes("MinSampleValue", "MaxSampleValue", "SMinSampleValue", "SMaxSampleValue")
_OF_THE_SERIES = _codes("ImageDescription", "Software", "IJMetadata", "IJMetadataByteCounts")

_GDAL_STATISTICS = re.compile(rb'\s*<Item name="STATISTICS_[^<]*</Item>')


def copied_tags(block: Block) -> Iterator[Tag]:
    for tag in block.page.tags:
        is_offset = tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8)
        if tag.code not in _NOT_COPIED and not is_offset and (value := _value(tag, block)):
            # By its name, tifffile lets a tag occur twice, as Micro-Manager's description does.
            code = tag.name if tag.name == "ImageDescription" else tag.code
            yield code, tag.dtype, tag.count, value, tag.code in _OF_THE_SERIES
    if block.array_metadata is not None:
        yield "ImageDescription", DATATYPE.ASCII, None, _array_description(block), True


def _value(tag: TiffTag, block: Block) -> Any:
    """The value for the result, or None to leave the tag out."""
    if tag.dtype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        return tuple(np.ravel(tag.value).tolist())  # tifffile miscounts these if they are bytes
    file = tag.parent.filehandle
    file.seek(tag.valueoffset)
    content = file.read(tag.valuebytecount)
    match tag.name:
        case "ImageDescription" if block.array_metadata is not None:
            return None if tag.value == block.page.shaped_description else content
        case "ImageDescription" if block.kind == "ome" and is_translated(block):
            return re.sub(rb"(<(\w+:)?Pixels\s[^>]*\bType=.)bit", rb"\1uint8", content)
        case "Orientation" if block.orientation != 1:
            return None
        case "XMP":
            return clean_xmp(content, block.orientation)
        case "GDAL_METADATA":
            return _GDAL_STATISTICS.sub(b"", content)
        case "GDAL_NODATA" if is_translated(block):
            no_data = no_data_of(block)
            return None if no_data is None else str(no_data)
    is_stale = tag.code in _OF_STORED_VALUES or tag.name == "ColorMap"
    return None if is_stale and is_translated(block) else content


def _array_description(block: Block) -> str:
    shape, axes = block.decoded(block.series.shape, block.series.axes)
    metadata = {"shape": shape} | (block.array_metadata or {}) | {"shape": shape}
    metadata.pop("truncated", None)  # the result has a page for each plane
    if "axes" in metadata:
        metadata["axes"] = axes
    return json.dumps(metadata, default=lambda each: getattr(each, "tolist", each.__str__)())


def exif_directories(block: Block) -> dict[int, ImageFileDirectory_v2]:
    """The EXIF and GPS tags. They lie in IFDs of their own, which only Pillow can write."""
    file = block.page.parent
    directories = {}
    for code in (IFD.Exif, IFD.GPSInfo):
        if tag := block.page.tags.get(code):
            with contextlib.suppress(*EXIF_DAMAGE):
                directory = _directory(file.tiff, code)
                file.filehandle.seek(tag.valueoffset)
                directory.load(file.filehandle)  # type: ignore[arg-type]
                directory.pop(IFD.Interop, None)  # an offset
                clean_exif(directory, block.orientation)
                directories[int(code)] = directory
    return directories


def write_directory(file: TiffWriter, code: int, source: ImageFileDirectory_v2) -> Tag:
    """Append an IFD to the file, and give the tag that points to it."""
    directory = _directory(file.tiff, code)
    directory.tagtype.update(source.tagtype)
    directory.update(source)
    handle = file.filehandle
    handle.write(bytes(handle.tell() % 2))
    offset = handle.tell()
    handle.write(directory.tobytes(offset))
    offset_type = DATATYPE.IFD8 if file.tiff.is_bigtiff else DATATYPE.LONG
    return TIFF.TAGS[code], offset_type, 1, offset, True


def _directory(tiff: TiffFormat, code: int) -> ImageFileDirectory_v2:
    header = b"II+\0" + bytes(12) if tiff.is_bigtiff else b"II*\0" + bytes(4)
    return ImageFileDirectory_v2(header, b"II" if tiff.byteorder == "<" else b"MM", code)
