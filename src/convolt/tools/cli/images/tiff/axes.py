"""What a TIFF stack's axes mean, and when its file does not say."""

import numpy as np
from tifffile import PHOTOMETRIC

from convolt.tools.cli.images.layouts import with_layout, with_unnamed_axes
from convolt.tools.cli.images.pictures import Picture, Pixels
from convolt.tools.cli.images.tiff.samples import colour_model, no_data_of
from convolt.tools.cli.images.tiff.stacks import Stack

# Our names for tifffile's axes. The rest, such as time, channels and unnamed pages, are frames.
_AXES = {"Z": "D", "Y": "H", "X": "W", "S": "C"}


def picture_of(stack: Stack, pixels: Pixels, layout: str | None) -> Picture:
    block = stack.blocks[0]
    return _with_axes(stack, pixels, layout)._replace(no_data=no_data_of(block), scale=block.scale)


def _with_axes(stack: Stack, pixels: Pixels, layout: str | None) -> Picture:
    block = stack.blocks[0]
    own = "".join(_AXES.get(axis, "F") for axis in stack.axes.upper())
    if "W" not in own:
        return with_unnamed_axes(pixels, layout)
    alpha = block.alpha if "C" in own else None
    has_colours = own[-1] == "C" and colour_model(block) in (PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)

    # Given a bare array, tifffile picks tags by its shape: 3 or 4 entries along an axis become
    # RGB, the fourth alpha, and otherwise the last two axes become pages.
    is_bare_array = block.array_metadata is not None and "axes" not in block.array_metadata
    if is_bare_array and "C" not in own and sum(size > 1 for size in block.series.shape) > 2:
        return with_unnamed_axes(pixels, layout)
    # It makes alpha of the fourth under any other metadata too.
    is_by_tifffile = is_bare_array or block.page.parent.pages.first.software.startswith("tifffile")
    if alpha is not None and is_by_tifffile and not block.has_palette:
        if has_colours and pixels.dtype != np.uint8:
            return with_unnamed_axes(pixels, layout)  # RGBA, or as likely four measurements
        if own[-1] != "C":
            alpha = None
    return with_layout(Picture(pixels, own, alpha), layout, has_colours=has_colours)
