"""Turning a TIFF's stored samples into values that can be averaged."""

import operator
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

from convolt.tools.cli.images.orientation import upright
from convolt.tools.cli.images.pictures import Header, Pixels
from convolt.tools.cli.images.tiff.blocks import Block
from convolt.tools.cli.images.tiff.stacks import Stack

# Colour models in which neighbouring values may be averaged, and the samples that each needs.
COLOUR_SAMPLES = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,  # of intensities; see `Block.has_palette`
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.MASK: 1,
}

# The mean step between a false-colour table's entries is well under this, and a photo's well over.
_RAMP_STEP = 0xFFFF / 20


def header_of(block: Block) -> Header:
    dtype = _translated_dtype(block.page) if is_translated(block) else block.series.dtype
    is_weighted = block.alpha is not None or bool(block.no_data_text or block.mask)
    return Header(int(np.prod(block.planes_shape)), dtype, is_weighted)


def colour_model(block: Block) -> int:
    """The photometric interpretation of the decoded pixels."""
    page = block.page
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    decodes_to_rgb = is_jpeg and page.planarconfig == PLANARCONFIG.CONTIG and not page.extrasamples
    if page.photometric == PHOTOMETRIC.PALETTE and page.extrasamples:
        raise ValueError("a TIFF with both a palette and alpha is not supported; save it as RGBA.")
    if page.photometric == PHOTOMETRIC.PALETTE and not (block.has_palette or _is_ramp(page)):
        raise ValueError(
            "its palette is no ramp, so its values may be colours or labels as well as "
            "intensities; save it as RGB or grey."
        )
    if block.has_palette or (page.photometric == PHOTOMETRIC.YCBCR and decodes_to_rgb):
        return PHOTOMETRIC.RGB
    if page.photometric not in COLOUR_SAMPLES:
        raise ValueError(f"its colour model, {page.photometric!r}, is not grey, RGB or CMYK.")
    return page.photometric


def is_translated(block: Block) -> bool:
    """Whether the result has other values than those stored: a blur needs the shades in between."""
    return block.has_palette or (_bits(block.page) < 8 and not block.is_mask)


def decode(block: Block) -> Pixels:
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
    return _shades(page).take(pixels) if is_translated(block) else pixels


def no_data_of(block: Block) -> np.generic | None:
    """The decoded value that marks missing pixels. A palette marks them with alpha."""
    stored = _stored_no_data(block)
    if stored is None or block.has_palette:
        return None
    shade: np.generic = _shades(block.page)[stored.item()] if is_translated(block) else stored
    return shade


def missing_pixels(stack: Stack, pixels: Pixels, masks: Mapping[Block, Pixels]) -> Pixels | None:
    """The missing pixels that do not equal `no_data_of` the stack."""
    first = stack.blocks[0]
    no_data = no_data_of(first)
    # Many programs print the extreme float with too few digits for it to be read back.
    limit = np.finfo(pixels.dtype).max if pixels.dtype.kind == "f" else None
    is_extreme = limit is not None and no_data is not None and abs(no_data.item()) > limit * 0.9999
    has_clear_index = first.has_palette and first.alpha is not None
    if not (is_extreme or has_clear_index or any(block.mask for block in stack.blocks)):
        return None
    missing = np.zeros(pixels.shape, bool)
    if is_extreme:
        missing |= np.abs(pixels) == limit
    if has_clear_index:
        missing |= pixels[..., 3:] == 0
    for block, planes in zip(stack.blocks, stack.split(missing), strict=True):
        if block.mask:
            valid = masks[block.mask][0]
            planes |= (valid[..., None] if block.planes_axes[-1] == "S" else valid) == 0
    return missing


def _bits(page: TiffPage) -> int:
    """tifffile itself widens RGB of unequal depths, such as 5, 6 and 5 bits."""
    bits: Any = page.bitspersample
    return 8 if isinstance(bits, tuple) else int(bits)


def _shades(page: TiffPage) -> Pixels:
    return np.linspace(0, 255, 2 ** _bits(page)).round().astype(np.uint8)


def _palette(block: Block, no_data: np.generic | None) -> Pixels:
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


def _stored_no_data(block: Block) -> np.generic | None:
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


def _refuse_truncation(block: Block) -> None:
    """A JPEG decoder fills in grey where its data ends."""
    size = block.page.parent.filehandle.size
    for page in filter(None, block.series):
        if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > size:
            raise OSError("it is damaged or incomplete: its pixels run past the end of the file.")


def _refuse_lerc_masks(block: Block) -> None:
    """tifffile decodes the pixels that LERC marks as missing to zeros."""
    from imagecodecs import lerc_decode

    file = block.page.parent.filehandle
    for page in filter(None, block.series):
        for segment, _ in file.read_segments(page.dataoffsets, page.databytecounts):
            if segment and lerc_decode(segment, masks=True)[1] is not None:
                raise ValueError("its LERC compression hides missing pixels; save it with Deflate.")
