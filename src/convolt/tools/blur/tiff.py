"""TIFF files: which pages are blurred together, and what the axes of such a stack mean.

The result has the input's pages in their order, each with its own tags. So whatever describes
them, such as OME-XML or GeoTIFF's keys, stays true and is copied without being parsed.
"""

import io
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPages, TiffPageSeries, TiffWriter

from convolt.tools.blur import pictures, tiff_pages
from convolt.tools.blur.pictures import Document, Format, Header, Picture, Pixels
from convolt.tools.blur.tiff_pages import RELABELLED_KINDS, PageBlock

_MOST_CLASSIC_BYTES = 2**32 - 2**27  # with room for the tags

# Our names for tifffile's axes. The rest, such as time, channels and unnamed pages, are frames.
_AXES = {"Z": "D", "Y": "H", "X": "W", "S": "C"}


class _Stack(NamedTuple):
    """Blocks that make one picture."""

    blocks: list[PageBlock]
    shape: tuple[int, ...]  # once decoded
    axes: str  # in tifffile's letters

    def join(self, planes: Sequence[Pixels]) -> Pixels:
        return (planes[0] if len(planes) == 1 else np.stack(planes)).reshape(self.shape)

    def split(self, pixels: Pixels) -> Pixels:
        return pixels.reshape(len(self.blocks), *self.blocks[0].planes_shape)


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


def _headers(path: Path) -> list[Header]:
    with _open(path) as file:
        return [tiff_pages.header_of(block) for block in _blocks_and_stacks(file)[0]]


def _read(path: Path, layout: str | None) -> Document:
    with _open(path) as file:
        blocks, stacks = _blocks_and_stacks(file, is_volume="D" in (layout or ""))
        byteorder, was_big = file.byteorder, file.is_bigtiff
        masks = {block: tiff_pages.decode(block) for block in blocks if block.is_mask}
        writers = {block: tiff_pages.writer_of(block) for block in blocks}
        decoded = []
        for stack in stacks:
            pixels = stack.join([tiff_pages.decode(block) for block in stack.blocks])
            picture, first = _with_axes(stack, pixels, layout), stack.blocks[0]
            no_data, missing = tiff_pages.no_data_of(first), _missing_pixels(stack, pixels, masks)
            decoded.append(picture._replace(no_data=no_data, missing=missing, scale=first.scale))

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

    return Document(decoded, encode)


def _blocks_and_stacks(
    file: TiffFile, *, is_volume: bool = False
) -> tuple[list[PageBlock], list[_Stack]]:
    """Every page, in the file's order; and the stacks, which hold every block but the masks.

    `is_volume` says that the pages which the file does not label are planes of one volume.
    """
    if not file.series:
        raise ValueError("it holds no image.")
    if any(series.is_multifile for series in file.series):
        raise ValueError("it is part of a stack that spans several files; join them first.")
    kind = file.series[0].kind
    pages = {page.offset: page for page in _pages(file)}
    blocks: list[PageBlock] = []
    stacks = []
    # Without labels, tifffile sorts pages by size and takes any smaller one for a reduced copy.
    labelled = [] if kind in ("generic", "uniform") else file.series
    for series in (each for each in labelled if each.keyframe.parent is file):
        for level in series.levels:
            offsets = [page.offset for page in level if page is not None]
            if len(pages.keys() & offsets) < len(offsets):
                raise ValueError("its metadata uses one page for several planes.")
            own = [pages.pop(offset) for offset in offsets]
            parts = [level] if _is_one_block(level) else [TiffPageSeries([page]) for page in own]
            full = None if level is series else series.keyframe
            members = [PageBlock(part, kind, full) for part in parts]
            blocks += members
            # Pages that tifffile wrote one by one are a series each, and yet one stack.
            if kind != "shaped" or level.shape != level.keyframe.shape:
                stacks.append(_Stack(members, *members[0].decoded(level.shape, level.axes)))
    blocks += [PageBlock(TiffPageSeries([page]), kind) for page in pages.values()]
    blocks.sort(key=lambda block: block.page.treeindex)

    stacked = {block for stack in stacks for block in stack.blocks}
    _link_copies_and_masks(blocks, stacked)
    loose = [block for block in blocks if block not in stacked and not block.is_mask]
    runs = list(_runs(loose))
    if is_volume and sum(run.blocks[0].full is None for run in runs) > 1:
        raise ValueError("its pages differ in size or type, so --layout cannot make them a volume.")
    return blocks, [*stacks, *runs]


def _pages(file: TiffFile) -> Iterator[TiffPage]:
    """Each with its own tags, and followed by its SubIFDs."""
    for frame in file.pages:
        page = frame.aspage()
        yield page
        if page.subifds:
            yield from (child.aspage() for child in TiffPages(page, index=page.index))


def _is_one_block(series: TiffPageSeries) -> bool:
    """ImageJ reads a stack from its first page's tags alone, so no tags may lie between planes."""
    is_contiguous_imagej = series.kind == "imagej" and series.dataoffset is not None
    return is_contiguous_imagej or series.kind in ("shaped", *RELABELLED_KINDS)


def _link_copies_and_masks(blocks: Sequence[PageBlock], stacked: set[PageBlock]) -> None:
    """A reduced copy follows its image, and a mask the image or copy of its size."""
    full = None
    latest: dict[tuple[int, int], PageBlock] = {}
    for block in blocks:
        size = block.page.imagelength, block.page.imagewidth
        if block.is_mask:
            if size in latest:
                latest[size].mask = block
            continue
        latest[size] = block
        if not block.page.is_reduced and block.full is None:
            full = block.page
        # A slide scanner marks its label as reduced, though it is a copy of nothing.
        elif block.full is None and (block not in stacked or block.kind == "shaped"):
            block.full = full


def _runs(blocks: Sequence[PageBlock]) -> Iterator[_Stack]:
    """Each run of like pages is a stack, whatever reduced copies lie between them."""

    def likeness(block: PageBlock) -> tuple[object, ...]:
        page = block.page
        storage = page.dtype, page.bitspersample, page.photometric, block.series.axes
        return *storage, block.planes_shape, block.alpha, block.no_data_text, block.scale

    for _, like in itertools.groupby(sorted(blocks, key=lambda block: block.scale), likeness):
        run = list(like)
        shape, axes = run[0].decoded(run[0].series.shape, run[0].series.axes)
        yield _Stack(run, (len(run), *shape), f"I{axes}") if run[1:] else _Stack(run, shape, axes)


def _with_axes(stack: _Stack, pixels: Pixels, layout: str | None) -> Picture:
    block = stack.blocks[0]
    own = "".join(_AXES.get(axis, "F") for axis in stack.axes.upper())
    if "W" not in own:
        return pictures.with_unnamed_axes(pixels, layout)
    alpha = block.alpha if "C" in own else None
    is_rgb_or_cmyk = tiff_pages.colour_model(block) in (PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)
    has_colours = own[-1] == "C" and is_rgb_or_cmyk

    # Given a bare array, tifffile picks tags by its shape: 3 or 4 entries along an axis become
    # RGB, the fourth alpha, and otherwise the last two axes become pages.
    is_bare_array = block.array_metadata is not None and "axes" not in block.array_metadata
    if is_bare_array and "C" not in own and sum(size > 1 for size in block.series.shape) > 2:
        return pictures.with_unnamed_axes(pixels, layout)
    # It makes alpha of the fourth under any other metadata too.
    is_by_tifffile = is_bare_array or block.page.parent.pages.first.software.startswith("tifffile")
    if alpha is not None and is_by_tifffile and not block.has_palette:
        if has_colours and pixels.dtype != np.uint8:  # RGBA, or as likely four measurements
            return pictures.with_unnamed_axes(pixels, layout)
        if own[-1] != "C":
            alpha = None
    return pictures.with_layout(Picture(pixels, own, alpha), layout, has_colours=has_colours)


def _missing_pixels(
    stack: _Stack, pixels: Pixels, masks: Mapping[PageBlock, Pixels]
) -> Pixels | None:
    """The missing pixels that do not equal `no_data_of` the stack."""
    first = stack.blocks[0]
    no_data = tiff_pages.no_data_of(first)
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


TIFF = Format(_headers, _read)
