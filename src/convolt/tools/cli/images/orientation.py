"""The orientations of EXIF and TIFF."""

import numpy as np

from convolt.tools.cli.images.pictures import Pixels

# Whether height and width swap, and the axes that are then reversed.
_ORIENTATIONS = {
    2: (False, "W"),
    3: (False, "HW"),
    4: (False, "H"),
    5: (True, ""),
    6: (True, "W"),
    7: (True, "HW"),
    8: (True, "H"),
}


def swaps_axes(orientation: int) -> bool:
    return _ORIENTATIONS.get(orientation, (False, ""))[0]


def upright(pixels: Pixels, layout: str, orientation: int) -> Pixels:
    """The pixels as a viewer shows them under this orientation."""
    if orientation not in _ORIENTATIONS:
        return pixels
    swaps, reversed_axes = _ORIENTATIONS[orientation]
    if swaps:
        pixels = pixels.swapaxes(layout.index("H"), layout.index("W"))
    return np.flip(pixels, [layout.index(axis) for axis in reversed_axes]).copy()
