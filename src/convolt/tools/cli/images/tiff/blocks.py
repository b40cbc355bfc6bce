"""The unit in which a TIFF is read and written."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage, TiffPageSeries

from convolt.tools.cli.images.orientation import swaps_axes

# Microscopes' formats that describe the axes with offsets into the file, which no copy can keep.
RELABELLED_KINDS = ("lsm", "sis", "stk")

# Their readers take a palette as a way to show intensities, and ignore the orientation.
_MICROSCOPY_KINDS = ("imagej", "ome")


@dataclass(eq=False)
class Block:
    """One page, or a series of pages that the first one describes and that are written together."""

    series: TiffPageSeries
    kind: str  # tifffile's name for the file's flavour
    full: TiffPage | None = None  # the page that this is a reduced copy of
    mask: "Block | None" = None  # the page that says which pixels hold data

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
