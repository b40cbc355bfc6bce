"""A TIFF's pages: decoding samples into values that can be averaged, and writing them back.

A page is stored as the input stored it. Its tags are copied byte for byte, unless the blur makes
them untrue.
"""

import contextlib
import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

import numpy as np
import tifffile
from PIL.ExifTags import IFD
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffPage

from convolt.tools.blur.photos import EXIF_DAMAGE, clean_exif, clean_xmp
from convolt.tools.blur.pictures import Header, Pixels, swaps_axes, upright

# Microscopes' formats that describe the axes with offsets into the file, which no copy can keep.
RELABELLED_KINDS = ("lsm", "sis", "stk")

# Their readers take a palette as a way to show intensities, and ignore the orientation.
_MICROSCOPY_KINDS = ("imagej", "ome")

# Colour models in which neighbouring values may be averaged, and the samples that each needs.
_COLOUR_SAMPLES = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,  # of intensities; see `PageBlock.has_palette`
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.MASK: 1,
}

# The mean step between a false-colour table's entries is well under this, and a photo's well over.
_RAMP_STEP = 0xFFFF / 20

_Tag = tuple[int | str, int, int | None, Any, bool]  # code, type, count, value, first page only
_NOT_COPIED = {
    # How the pixels are stored, which tifffile writes anew.
    *TIFF.TAG_FILTERED,
    *range(TIFF.TAGS["JPEGProc"], TIFF.TAGS["ReferenceBlackWhite"] + 1),  # JPEG's and YCbCr's
} | {
    TIFF.TAGS[name]
    for name in (
        *("NewSubfileType", "XResolution", "YResolution", "ResolutionUnit", "LercParameters"),
        *("FreeOffsets", "FreeByteCounts", "T4Options", "T6Options", "JPEGTables"),
        # Photoshop's thumbnail and layers, which would show the sharp image.
        *("ImageResources", "ImageSourceData"),
        # Offsets into the input; see `RELABELLED_KINDS`.
        *("CZ_LSMINFO", "OlympusSIS", "OlympusINI", "UIC1tag", "UIC2tag", "UIC3tag", "UIC4tag"),
    )
}
_OF_STORED_VALUES = ("MinSampleValue", "MaxSampleValue", "SMinSampleValue", "SMaxSampleValue")
_OF_THE_SERIES = ("ImageDescription", "Software", "IJMetadata", "IJMetadataByteCounts")

_GDAL_STATISTICS = re.compile(rb'\s*<Item name="STATISTICS_[^<]*</Item>')


@dataclass(eq=False)
class PageBlock:
    """One page, or a series of pages that the first one describes and that are written together."""

    series: tifffile.TiffPageSeries
    kind: str  # tifffile's name for the file's flavour
    full: TiffPage | None = None  # the page that this is a reduced copy of
    mask: "PageBlock | None" = None  # the page that says which pixels hold data

    @property
    def page(self) -> TiffPage:
        return self.series.keyframe

    @property
    def is_mask(self) -> bool:
        return self.page.is_mask or self.page.photometric == PHOTOMETRIC.MASK

    @property
    def has_palette(self) -> bool:
        """Whether the values are indices, which become the colours that they stand for."""
        return self.page.photometric == PHOTOMETRIC.PALETTE and self.kind not in _MICROSCOPY_KINDS

    @property
    def scale(self) -> float:
        return min(1, self.page.imagewidth / self.full.imagewidth) if self.full else 1.0

    @property
    def alpha(self) -> int | None:
        """The place of unassociated alpha among the decoded samples."""
        page = self.page
        if self.has_palette:
            return None if self.no_data_text is None else 3
        if EXTRASAMPLE.UNASSALPHA not in page.extrasamples:
            return None
        colours = page.samplesperpixel - len(page.extrasamples)
        return colours + page.extrasamples.index(EXTRASAMPLE.UNASSALPHA)

    @property
    def no_data_text(self) -> str | None:
        """A reduced copy may leave it to its image, and a stack to its first page."""
        first = self.page.parent.pages.first
        owner = self.full or (first if first.hash == self.page.hash else self.page)
        inherited = owner.tags.valueof("GDAL_NODATA")
        return self.page.tags.valueof("GDAL_NODATA", inherited) or None

    @cached_property
    def orientation(self) -> int:
        """What turns the pixels upright; 1 where other metadata describes them as stored."""
        tags = (self.full or self.page).tags
        is_located = any(
            name in tags
            for name in ("ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag")
        )
        is_plain = self.kind in ("generic", "uniform", "shaped")
        if is_located or not is_plain or not self.series.axes.endswith(self.page.axes):
            return 1
        return int(self.page.tags.valueof("Orientation", 1))

    @cached_property
    def array_metadata(self) -> dict[str, Any] | None:
        """The JSON with which tifffile describes an array, if the result is to have it."""
        if self.series.kind in RELABELLED_KINDS:
            parsed = getattr(self.page.parent, f"{self.series.kind}_metadata")
            return {"axes": self.series.axes, self.series.kind: parsed}
        if self.series.kind != "shaped":
            return None
        text = self.page.shaped_description or ""
        metadata: dict[str, Any] = json.loads(text) if text.startswith("{") else {}
        return metadata

    def decoded(self, shape: tuple[int, ...], axes: str) -> tuple[tuple[int, ...], str]:
        """What becomes of a stored shape and its axes."""
        sizes = list(shape)
        if swaps_axes(self.orientation):
            y, x = axes.rindex("Y"), axes.rindex("X")
            sizes[y], sizes[x] = sizes[x], sizes[y]
        if self.has_palette:
            return (*sizes, 3 if self.alpha is None else 4), f"{axes}S"
        return tuple(sizes), axes

    @property
    def planes_shape(self) -> tuple[int, ...]:
        """Of the decoded pixels, with one leading axis for the pages."""
        pages = self.series.size // max(1, math.prod(self.page.shape))
        return pages, *self.decoded(self.page.shape, self.page.axes)[0]

    @property
    def planes_axes(self) -> str:
        return f"I{self.decoded(self.page.shape, self.page.axes)[1]}"


def header_of(block: PageBlock) -> Header:
    dtype = _translated_dtype(block.page) if _is_translated(block) else block.series.dtype
    is_weighted = block.alpha is not None or bool(block.no_data_text or block.mask)
    return Header(int(np.prod(block.planes_shape)), dtype, is_weighted)


def colour_model(block: PageBlock) -> int:
    """The photometric interpretation of the decoded pixels."""
    page = block.page
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    is_interleaved = page.planarconfig == tifffile.PLANARCONFIG.CONTIG
    decodes_to_rgb = is_jpeg and is_interleaved and not page.extrasamples
    if page.photometric == PHOTOMETRIC.PALETTE and page.extrasamples:
        raise ValueError("a TIFF with both a palette and alpha is not supported; save it as RGBA.")
    if page.photometric == PHOTOMETRIC.PALETTE and not (block.has_palette or _is_ramp(page)):
        raise ValueError(
            "its palette is no ramp, so its values may be colours or labels as well as "
            "intensities; save it as RGB or grey."
        )
    if block.has_palette or (page.photometric == PHOTOMETRIC.YCBCR and decodes_to_rgb):
        return PHOTOMETRIC.RGB
    if page.photometric not in _COLOUR_SAMPLES:
        raise ValueError(f"its colour model, {page.photometric!r}, is not grey, RGB or CMYK.")
    return page.photometric


def _is_translated(block: PageBlock) -> bool:
    """Whether the result has other values than those stored: a blur needs the shades in between."""
    return block.has_palette or (_bits(block.page) < 8 and not block.is_mask)


def decode(block: PageBlock) -> Pixels:
    """The pixels, in `block.planes_shape`."""
    page, no_data = block.page, _stored_no_data(block)
    if page.bitspersample == 24 and block.series.dtype.kind != "f":
        # tifffile mistakes their byte order.
        raise ValueError("its integers have 24 bits; save it with 32.")
    if page.compression != COMPRESSION.NONE:
        _refuse_truncation(block)
    if page.compression == COMPRESSION.LERC:
        _refuse_lerc_masks(block)
    if no_data is not None:
        page.nodata = no_data.item()  # for the tiles that a sparse file leaves out
    stored = block.series.asarray().reshape(-1, *page.shape)
    layout = f"I{page.axes}".replace("Y", "H").replace("X", "W")
    pixels = upright(stored, layout, block.orientation)
    if block.has_palette:
        return _palette(block, no_data).take(pixels, axis=0)
    return _shades(page).take(pixels) if _is_translated(block) else pixels


def no_data_of(block: PageBlock) -> np.generic | None:
    """The decoded value that marks missing pixels. A palette marks them with alpha."""
    stored = _stored_no_data(block)
    if stored is None or block.has_palette:
        return None
    shade: np.generic = _shades(block.page)[stored.item()] if _is_translated(block) else stored
    return shade


def _bits(page: TiffPage) -> int:
    """tifffile itself widens RGB of unequal depths, such as 5, 6 and 5 bits."""
    bits: Any = page.bitspersample
    return 8 if isinstance(bits, tuple) else int(bits)


def _shades(page: TiffPage) -> Pixels:
    return np.linspace(0, 255, 2 ** _bits(page)).round().astype(np.uint8)


def _palette(block: PageBlock, no_data: np.generic | None) -> Pixels:
    """The colour of each index, in the result's dtype."""
    colours, dtype = _colours(block.page), _translated_dtype(block.page)
    if block.alpha is not None:
        colours = np.column_stack([colours, 0xFFFF * (np.arange(len(colours)) != no_data)])
    return (colours >> 8 if dtype == np.uint8 else colours).astype(dtype)


def _translated_dtype(page: TiffPage) -> np.dtype[Any]:
    return np.dtype(np.uint16 if _bits(page) > 8 else np.uint8)


def _colours(page: TiffPage) -> Pixels:
    """The palette's 16-bit colours. Some programs store 8-bit ones there."""
    colours = np.asarray(page.colormap, np.int64).T
    return colours if colours.max() > 0xFF else colours * 0x101


def _is_ramp(page: TiffPage) -> bool:
    """Whether a value between two others has a colour between theirs, more or less."""
    steps = np.diff(_colours(page), axis=0)
    is_monotonic = ((steps >= 0).all(0) | (steps <= 0).all(0)).all()
    used = np.trim_zeros(np.abs(steps).max(1), "b")  # a short palette is filled up with one colour
    return bool(is_monotonic or used.mean() < _RAMP_STEP)


def _stored_no_data(block: PageBlock) -> np.generic | None:
    """GDAL's no-data value, if a sample can equal it. tifffile reads the extreme floats as 0."""
    text, page = block.no_data_text, block.page
    if text is None or block.is_mask:
        return None
    try:
        value = Decimal(text.replace(",", "."))
    except InvalidOperation:
        raise ValueError(f"its no-data value, {text!r}, is not a number.") from None
    dtype: np.dtype[Any] = np.dtype(np.uint8) if block.series.dtype == bool else block.series.dtype
    number = float(value)
    if dtype.kind != "f":
        lowest = np.iinfo(dtype).min
        if value != value.to_integral() or not lowest <= value < lowest + 2 ** _bits(page):
            return None
        number = int(value)
    elif value.is_finite():
        limit = float(np.finfo(dtype).max)
        number = max(-limit, min(number, limit))
    typed: np.generic = dtype.type(number)
    return typed


def _refuse_truncation(block: PageBlock) -> None:
    """A JPEG decoder fills in grey where its data ends."""
    size = block.page.parent.filehandle.size
    for page in filter(None, block.series):
        if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > size:
            raise OSError("it is damaged or incomplete: its pixels run past the end of the file.")


def _refuse_lerc_masks(block: PageBlock) -> None:
    """tifffile decodes the pixels that LERC marks as missing to zeros."""
    from imagecodecs import lerc_decode

    file = block.page.parent.filehandle
    for page in filter(None, block.series):
        for segment, _ in file.read_segments(page.dataoffsets, page.databytecounts):
            if segment and lerc_decode(segment, masks=True)[1] is not None:
                raise ValueError("its LERC compression hides missing pixels; save it with Deflate.")


def writer_of(block: PageBlock) -> Callable[[tifffile.TiffWriter, Pixels], None]:
    """Reads what it needs now, while the input is open."""
    options = _storage(block)
    tags, directories = list(_copied_tags(block)), _exif_directories(block)

    def write(file: tifffile.TiffWriter, planes: Pixels) -> None:
        pointers = [_write_directory(file, *each) for each in directories.items()]
        bits = options.get("bitspersample")
        data = _packed_strips(planes, block.planes_axes, bits) if bits else planes
        size: dict[str, Any] = {"shape": planes.shape, "dtype": planes.dtype} if bits else {}
        file.write(data, extratags=tags + pointers, **size, **options)

    return write


def _storage(block: PageBlock) -> dict[str, Any]:
    """Arguments of `TiffWriter.write`."""
    page, axes = block.page, block.planes_axes
    photometric = colour_model(block)
    options: dict[str, Any] = {
        "photometric": photometric,
        "volumetric": "Z" in axes,
        "subfiletype": page.subfiletype or None,
        "subifds": len(page.subifds or ()),
        "software": False,
        "metadata": None,
    }
    if "S" in axes:
        extra = block.planes_shape[axes.index("S")] - _COLOUR_SAMPLES[PHOTOMETRIC(photometric)]
        meaning = EXTRASAMPLE.UNASSALPHA if block.has_palette else EXTRASAMPLE.UNSPECIFIED
        options["extrasamples"] = page.extrasamples or [meaning] * extra or None
        options["planarconfig"] = "contig" if axes[-1] == "S" else "separate"

    resolution = page.tags.valueof("XResolution"), page.tags.valueof("YResolution")
    if all(isinstance(ratio, tuple) and all(ratio) for ratio in resolution):
        options["resolution"] = resolution[::-1] if swaps_axes(block.orientation) else resolution
        options["resolutionunit"] = page.resolutionunit

    dtype = block.series.dtype
    is_packed = dtype.kind == "u" and not _is_translated(block) and not block.is_mask
    if is_packed and page.bitspersample in range(9, 8 * dtype.itemsize):
        # Viewers take white from the depth, so it stays; tifffile cannot compress such samples.
        height = block.planes_shape[axes.index("Y")]
        return options | {"bitspersample": page.bitspersample, "rowsperstrip": height}
    if page.compression != COMPRESSION.NONE:
        options["compression"] = "zlib"  # lossless, and read everywhere
    if page.is_tiled and page.tilelength % 16 == page.tilewidth % 16 == 0:
        options["tile"] = page.tilelength, page.tilewidth
    return options


def _packed_strips(planes: Pixels, axes: str, bits: int) -> Iterator[bytes]:
    """tifffile swaps the bytes of a big-endian file before it packs them, which garbles them."""
    from imagecodecs import packints_encode

    for strip in planes.reshape(-1, *planes.shape[axes.index("Y") :]):
        yield bytes(packints_encode(strip.ravel(), bits, runlen=strip[0].size))


def _copied_tags(block: PageBlock) -> Iterator[_Tag]:
    for tag in block.page.tags:
        is_offset = tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8)
        if tag.code not in _NOT_COPIED and not is_offset and (value := _tag_value(tag, block)):
            # By its name, tifffile lets a tag occur twice, as Micro-Manager's description does.
            code = tag.name if tag.name == "ImageDescription" else tag.code
            yield code, tag.dtype, tag.count, value, tag.name in _OF_THE_SERIES
    if block.array_metadata is not None:
        yield "ImageDescription", DATATYPE.ASCII, None, _array_description(block), True


def _tag_value(tag: tifffile.TiffTag, block: PageBlock) -> Any:
    """The value for the result, or None to leave the tag out."""
    if tag.dtype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        return tuple(np.ravel(tag.value).tolist())  # tifffile miscounts these if they are bytes
    file = tag.parent.filehandle
    file.seek(tag.valueoffset)
    content = file.read(tag.valuebytecount)
    match tag.name:
        case "ImageDescription" if block.array_metadata is not None:
            return None if tag.value == block.page.shaped_description else content
        case "ImageDescription" if block.kind == "ome" and _is_translated(block):
            return re.sub(rb"(<(\w+:)?Pixels\s[^>]*\bType=.)bit", rb"\1uint8", content)
        case "Orientation" if block.orientation != 1:
            return None
        case "XMP":
            return clean_xmp(content, block.orientation)
        case "GDAL_METADATA":
            return _GDAL_STATISTICS.sub(b"", content)
        case "GDAL_NODATA" if _is_translated(block):
            no_data = no_data_of(block)
            return None if no_data is None else str(no_data)
    is_stale = tag.name in (*_OF_STORED_VALUES, "ColorMap")
    return None if is_stale and _is_translated(block) else content


def _array_description(block: PageBlock) -> str:
    shape, axes = block.decoded(block.series.shape, block.series.axes)
    metadata = {"shape": shape} | (block.array_metadata or {}) | {"shape": shape}
    metadata.pop("truncated", None)  # the result has a page for each plane
    if "axes" in metadata:
        metadata["axes"] = axes
    return json.dumps(metadata, default=lambda each: getattr(each, "tolist", each.__str__)())


def _exif_directories(block: PageBlock) -> dict[int, ImageFileDirectory_v2]:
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
                directory.update(dict(directory))  # Pillow 13 reads a value only when asked
                directories[int(code)] = directory
    return directories


def _write_directory(file: tifffile.TiffWriter, code: int, source: ImageFileDirectory_v2) -> _Tag:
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


def _directory(tiff: tifffile.TiffFormat, code: int) -> ImageFileDirectory_v2:
    header = b"II+\0" + bytes(12) if tiff.is_bigtiff else b"II*\0" + bytes(4)
    return ImageFileDirectory_v2(header, b"II" if tiff.byteorder == "<" else b"MM", code)
