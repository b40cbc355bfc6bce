"""TIFF files: images, plain stacks, and ImageJ's and OME's stacks with their named axes."""

import io
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    TiffFile,
    TiffPage,
    TiffPageSeries,
    TiffWriter,
)

from convolt.cli.images import lzw
from convolt.cli.images.pictures import Document, Header, Picture, Pixels, swaps_axes, upright

# Our names for tifffile's axes. The rest, such as time, channels and unnamed pages, are frames.
_AXES = {"Z": "D", "Y": "H", "X": "W", "S": "C"}

# Colour models in which neighbouring values may be averaged.
_BLURRABLE = (
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.SEPARATED,
)

_MOST_CLASSIC_BYTES = 2**32 - 2**27  # with room for the tags


def _refuse_damage(record: logging.LogRecord) -> bool:
    """tifffile only logs that pages are lost, and goes on with fewer or with zeros."""
    message = record.getMessage()
    if record.levelno >= logging.ERROR or any(word in message for word in ("corrupt", "zeroed")):
        raise OSError(f"it is damaged or incomplete: {message}")
    return False


logging.getLogger("tifffile").addFilter(_refuse_damage)


def headers(path: Path) -> list[Header]:
    with TiffFile(path) as file:
        return [
            Header(
                series.size * (3 if _has_palette(series) else 1),
                series.dtype,
                _alpha(series.keyframe) is not None,
            )
            for series in file.series
        ]


def read(path: Path, layout: str | None) -> Document:
    with TiffFile(path) as file:
        if not file.series:
            raise ValueError("it holds no image.")
        if any(series.is_multifile for series in file.series):
            raise ValueError("it is part of a stack that spans several files; join them first.")
        kind = file.series[0].kind
        metadata = _metadata(file, kind)
        all_series = _runs_of_pages(file) if _has_loose_pages(file) else file.series
        parts = [_read_series(series, layout, metadata) for series in all_series]

    def encode(blurred: Sequence[Pixels]) -> bytes:
        target = io.BytesIO()
        is_big = sum(pixels.nbytes for pixels in blurred) > _MOST_CLASSIC_BYTES
        with TiffWriter(target, bigtiff=is_big, imagej=kind == "imagej", ome=kind == "ome") as file:
            for pixels, (_, tags) in zip(blurred, parts, strict=True):
                file.write(pixels, **tags)
        return target.getvalue()

    return Document([picture for picture, _ in parts], encode)


def _has_loose_pages(file: TiffFile) -> bool:
    """tifffile sorts unlabelled pages by size, and keeps apart those that it wrote one by one."""
    return len(file.series) > 1 and all(
        series.kind == "generic"
        or (series.kind == "shaped" and series.shape == series.keyframe.shape)
        for series in file.series
    )


def _runs_of_pages(file: TiffFile) -> list[TiffPageSeries]:
    """The pages in their order, with each run of like ones as a stack."""
    pages = (page.aspage() for page in file.pages)
    runs = [list(run) for _, run in itertools.groupby(pages, lambda page: page.hash)]
    return [
        TiffPageSeries(run, (len(run), *run[0].shape), axes=f"I{run[0].axes}")
        if len(run) > 1
        else TiffPageSeries(run)
        for run in runs
    ]


def _read_series(
    series: TiffPageSeries, layout: str | None, metadata: dict[str, Any]
) -> tuple[Picture, dict[str, Any]]:
    """The picture, and the arguments with which tifffile writes it back."""
    page, axes = series.keyframe, series.axes
    photometric, colormap = _colour_model(series), None
    pixels = _decode(series)
    if _has_palette(series):
        pixels, axes = _palette(page)[pixels], f"{axes}S"
    elif page.photometric == PHOTOMETRIC.PALETTE:
        colormap = page.colormap
    elif page.bitspersample < 8:
        pixels = pixels * np.uint8(255 // (2**page.bitspersample - 1))

    own_layout = "".join(_AXES.get(axis, "F") for axis in axes)
    orientation = page.tags.valueof("Orientation", 1)
    pixels = upright(pixels, own_layout, orientation)
    resolution = page.tags.valueof("XResolution"), page.tags.valueof("YResolution")
    tags = {
        "photometric": photometric,
        "planarconfig": None if "S" not in axes else "contig" if axes[-1] == "S" else "separate",
        "extrasamples": page.extrasamples or None,
        "colormap": colormap,
        "iccprofile": page.iccprofile,
        # Deflate is lossless, and is the one compression that tifffile can always write.
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
        "metadata": metadata | {"axes": axes},
    }
    if all(resolution):
        tags["resolution"] = resolution[::-1] if swaps_axes(orientation) else resolution
        tags["resolutionunit"] = page.resolutionunit
    return Picture(pixels, _chosen_layout(own_layout, layout), _alpha(page)), tags


def _decode(series: TiffPageSeries) -> Pixels:
    if series.keyframe.compression == COMPRESSION.LZW:
        for page in series.pages:
            if page is not None and page.keyframe is not None:
                lzw.lend_decoder(page.keyframe)
    try:
        return series.asarray()
    except (ImportError, NotImplementedError, ValueError) as fault:
        if isinstance(fault, ImportError) or "imagecodecs" in str(fault):
            raise ValueError("its encoding needs `pip install imagecodecs`.") from fault
        raise


def _colour_model(series: TiffPageSeries) -> int:
    """The photometric interpretation of the decoded pixels."""
    page = series.keyframe
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric == PHOTOMETRIC.PALETTE and page.extrasamples:
        raise ValueError("a TIFF with both a palette and alpha is not supported; save it as RGBA.")
    if is_jpeg or _has_palette(series):
        return PHOTOMETRIC.RGB
    if page.photometric not in (*_BLURRABLE, PHOTOMETRIC.PALETTE):
        raise ValueError(f"its colour model, {page.photometric!r}, is not grey, RGB or CMYK.")
    return page.photometric


def _has_palette(series: TiffPageSeries) -> bool:
    """ImageJ's palettes are only a way to show intensities, which a blur keeps."""
    return series.keyframe.photometric == PHOTOMETRIC.PALETTE and series.kind != "imagej"


def _palette(page: TiffPage) -> Pixels:
    """The 8-bit colour of each index. Some programs store those where 16 bits belong."""
    colours = np.asarray(page.colormap).T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _alpha(page: TiffPage) -> int | None:
    if EXTRASAMPLE.UNASSALPHA not in page.extrasamples:
        return None
    colours = page.samplesperpixel - len(page.extrasamples)
    return colours + page.extrasamples.index(EXTRASAMPLE.UNASSALPHA)


def _metadata(file: TiffFile, kind: str) -> dict[str, Any]:
    """Voxel sizes, channel names and the like."""
    if kind == "imagej" and file.imagej_metadata:
        return file.imagej_metadata
    if kind == "ome" and file.ome_metadata:
        return {"Image": tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]}
    return {}


def _chosen_layout(own: str, given: str | None) -> str:
    """The user's layout applies to stacks alone, and need not name their colours."""
    if given is None or len(own.replace("C", "")) <= 2:
        return own
    colours = own.find("C")
    named = f"{given[:colours]}C{given[colours:]}" if "C" in own and "C" not in given else given
    if len(named) != len(own) or ("C" in own and named[colours] != "C"):
        raise ValueError(f"--layout {given} does not fit its axes, {own}.")
    return named
