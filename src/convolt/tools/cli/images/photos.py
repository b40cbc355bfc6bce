"""What the formats that Pillow decodes have in common."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from convolt.tools.cli.images.exif import photo_tags
from convolt.tools.cli.images.orientation import swaps_axes, upright
from convolt.tools.cli.images.pictures import Header, Picture, Pixels

Image.MAX_IMAGE_PIXELS = None  # `--max-mb` is the limit


class Photo(NamedTuple):
    picture: Picture
    mode: str
    orientation: int
    metadata: dict[str, Any]  # as arguments of `Image.save`

    def image(self, pixels: Pixels) -> Image.Image:
        height, width, _ = pixels.shape
        return Image.frombytes(self.mode, (width, height), pixels.tobytes())


def photo_header(image: Image.Image) -> Header:
    mode = _mode(image)
    return Header(image.height * image.width * len(mode), np.dtype(np.uint8), mode.endswith("A"))


def read_photo(image: Image.Image, orientation: int | None = None) -> Photo:
    """The current frame, turned by its own orientation unless one is given."""
    mode, tags = _mode(image), photo_tags(image.info)
    orientation = tags.orientation if orientation is None else orientation
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    pixels = upright(np.atleast_3d(pixels), "HWC", orientation)
    metadata = {
        "exif": tags.exif,
        "xmp": tags.xmp,
        "icc_profile": image.info.get("icc_profile"),
        "comment": image.info.get("comment"),
        "dpi": image.info.get("dpi", (0, 0))[:: -1 if swaps_axes(orientation) else 1],
    }
    alpha = len(mode) - 1 if mode.endswith("A") else None
    return Photo(Picture(pixels, "HWC", alpha), mode, orientation, metadata)


def refuse_animation(image: Image.Image) -> None:
    if getattr(image, "is_animated", False):
        raise ValueError("it is animated; save its frames as single images or as a TIFF stack.")


def _mode(image: Image.Image) -> str:
    """A blur needs true colours in place of a palette's, and alpha in place of a clear colour."""
    if image.mode == "CMYK":
        return image.mode
    colours = "RGB" if image.mode in ("P", "RGB", "RGBA") else "L"
    return f"{colours}A" if image.has_transparency_data else colours
