"""Settling a picture's axes between what its file says and `--layout`."""

import re

from convolt.tools.cli.images.pictures import Picture, Pixels


def parse_layout(text: str) -> str:
    layout = text.upper()
    axes = layout.replace("A", "C")
    if not re.fullmatch("[NFCDHW]*[DHW][NFC]*", axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"--layout {text} must name each axis once, as in HWC, DHW or FCHW. D, H and W are "
            "blurred; N (samples), F (frames) and C (channels; A if the last is alpha) are not."
        )
    return layout


def with_unnamed_axes(pixels: Pixels, given: str | None) -> Picture:
    """An array whose file does not say what its axes are."""
    if given is None or len(given) != pixels.ndim:
        raise ValueError(
            f"its shape {pixels.shape} is ambiguous, and needs a --layout that names each of its "
            f"{pixels.ndim} axes, such as HWC for an image (HWA with alpha), FHW for frames or DHW "
            "for a volume."
        )
    return _renamed(Picture(pixels, given), given)


def with_layout(picture: Picture, given: str | None, *, has_colours: bool = False) -> Picture:
    """The user's layout wins over the file's own, and may leave out the channels of a pixel.

    `has_colours` says that the last axis surely holds channels, so that a layout for volumes
    does not mix the colours of the photos beside them.
    """
    if given is None:
        return picture
    own = picture.layout
    names_channels = "C" in given or "A" in given
    if len(given) == len(own) and (given[-1] in "CA" or not has_colours):
        return _renamed(picture, given)
    if "C" in own and not names_channels and len(given) == len(own) - 1:
        channels = own.index("C")
        return picture._replace(layout=f"{given[:channels]}C{given[channels:]}")
    if len(own.replace("C", "")) <= 2:
        return picture  # a single image among the stacks that the layout is for
    raise ValueError(f"--layout {given} does not fit its axes, {own}.")


def _renamed(picture: Picture, layout: str) -> Picture:
    alpha = picture.pixels.shape[layout.index("A")] - 1 if "A" in layout else None
    return picture._replace(layout=layout.replace("A", "C"), alpha=alpha)
