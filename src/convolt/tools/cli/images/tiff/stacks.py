"""Finding which of a TIFF's pages are blurred together."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tifffile import TiffFile, TiffPage, TiffPages, TiffPageSeries

from convolt.tools.cli.images.pictures import Pixels
from convolt.tools.cli.images.tiff.blocks import RELABELLED_KINDS, Block


class Stack(NamedTuple):
    blocks: list[Block]
    shape: tuple[int, ...]  # once decoded
    axes: str  # in tifffile's letters

    def join(self, planes: Sequence[Pixels]) -> Pixels:
        return (planes[0] if len(planes) == 1 else np.stack(planes)).reshape(self.shape)

    def split(self, pixels: Pixels) -> Pixels:
        return pixels.reshape(len(self.blocks), *self.blocks[0].planes_shape)


class Contents(NamedTuple):
    blocks: list[Block]  # every page, in the order of the file
    stacks: list[Stack]  # every block but the masks


def contents_of(file: TiffFile, *, is_volume: bool = False) -> Contents:
    """`is_volume` says that the pages which the file does not label are planes of one volume."""
    if not file.series:
        raise ValueError("it holds no image.")
    if any(series.is_multifile for series in file.series):
        raise ValueError("it is part of a stack that spans several files; join them first.")
    kind = file.series[0].kind
    pages = {page.offset: page for page in _pages(file)}
    blocks: list[Block] = []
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
            members = [Block(part, kind, full) for part in parts]
            blocks += members
            # Pages that tifffile wrote one by one are a series each, and yet one stack.
            if kind != "shaped" or level.shape != level.keyframe.shape:
                stacks.append(Stack(members, *members[0].decoded(level.shape, level.axes)))
    blocks += [Block(TiffPageSeries([page]), kind) for page in pages.values()]
    blocks.sort(key=lambda block: block.page.treeindex)

    stacked = {block for stack in stacks for block in stack.blocks}
    _link_copies_and_masks(blocks, stacked)
    loose = [block for block in blocks if block not in stacked and not block.is_mask]
    runs = list(_runs(loose))
    if is_volume and sum(run.blocks[0].full is None for run in runs) > 1:
        raise ValueError("its pages differ in size or type, so --layout cannot make them a volume.")
    return Contents(blocks, [*stacks, *runs])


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


def _link_copies_and_masks(blocks: Sequence[Block], stacked: set[Block]) -> None:
    """A reduced copy follows its image, and a mask the image or copy of its size."""
    full = None
    latest: dict[tuple[int, int], Block] = {}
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


def _runs(blocks: Sequence[Block]) -> Iterator[Stack]:
    """Each run of like pages is a stack, whatever reduced copies lie between them."""

    def likeness(block: Block) -> tuple[object, ...]:
        page = block.page
        storage = page.dtype, page.bitspersample, page.photometric, block.series.axes
        return *storage, block.planes_shape, block.alpha, block.no_data_text, block.scale

    for _, like in itertools.groupby(sorted(blocks, key=lambda block: block.scale), likeness):
        run = list(like)
        shape, axes = run[0].decoded(run[0].series.shape, run[0].series.axes)
        yield Stack(run, (len(run), *shape), f"I{axes}") if run[1:] else Stack(run, shape, axes)
