"""What a file holds, whatever its format: pictures, their axes, and their blur.

Pictures of any sizes, dtypes and layouts are blurred in as few ragged batches as they allow. Alpha
and missing pixels are weights: the result is `blur(pixels * weights) / blur(weights)`.
"""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import convolt

Pixels = NDArray[Any]

SPATIAL_AXES = "DHW"

# By the orientation of EXIF and TIFF: whether height and width swap, and the axes then reversed.
_ORIENTATIONS = {
    2: (False, "W"),
    3: (False, "HW"),
    4: (False, "H"),
    5: (True, ""),
    6: (True, "W"),
    7: (True, "HW"),
    8: (True, "H"),
}


class Picture(NamedTuple):
    """An image, a volume, or a stack of either."""

    pixels: Pixels
    layout: str  # a letter for each axis; only `SPATIAL_AXES` are blurred
    alpha: int | None = None  # the place along C of an opacity that has not multiplied the colours
    no_data: np.generic | None = None  # the value that marks a missing pixel
    missing: Pixels | None = None  # booleans that do the same, in the shape of the pixels
    scale: float = 1.0  # of a reduced copy, such as a pyramid's level: its width over the full one

    @property
    def spatial_axes(self) -> str:
        return "".join(axis for axis in self.layout if axis in SPATIAL_AXES)


class Document(NamedTuple):
    """A decoded file."""

    pictures: list[Picture]
    encode: Callable[[Sequence[Pixels]], bytes]  # the file, with other pixels in each picture


class Header(NamedTuple):
    """What is known of a picture before it is decoded."""

    values: int
    dtype: np.dtype[Any]
    is_weighted: bool = False  # it has alpha or missing pixels

    @property
    def working_bytes(self) -> int:
        """The picture's size while it is blurred."""
        return self.values * _working_dtype(self.dtype, self.is_weighted).itemsize


class Format(NamedTuple):
    headers: Callable[[Path], list[Header]]
    read: Callable[[Path, str | None], Document]  # also takes `--layout`, for stacks and arrays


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


def blur_pictures(
    pictures: Sequence[Picture], sigma: Sequence[float], device: torch.device
) -> list[Pixels]:
    """Each picture's pixels, blurred. `sigma` has one value, or one for each spatial axis."""
    masks = list(map(_missing, pictures))
    terms = list(map(_terms, pictures, masks))
    batches: dict[object, list[tuple[int, int]]] = {}
    for index, samples in enumerate(terms):
        for place, sample in enumerate(samples):
            key = sample.dtype, sample.ndim, sample.shape[-1]
            batches.setdefault(key, []).append((index, place))
    for members in batches.values():
        batch = [torch.from_numpy(terms[index][place]).to(device) for index, place in members]
        sigmas = [_sigmas(pictures[index], sigma) for index, _ in members]
        layout = f"F{SPATIAL_AXES[-len(sigmas[0]) :]}C"
        blurred = convolt.gaussian_blur(batch, sigma=sigmas, layout=layout)
        for (index, place), result in zip(members, blurred, strict=True):
            terms[index][place] = result.cpu().numpy()
    return list(map(_step_off_no_data, map(_result, pictures, masks, terms), pictures))


def _sigmas(picture: Picture, sigma: Sequence[float]) -> list[float]:
    axes = picture.spatial_axes
    return [
        each if axis == "D" else each * picture.scale
        for axis, each in zip(axes, np.broadcast_to(sigma, len(axes)).tolist(), strict=True)
    ]


def _missing(picture: Picture) -> Pixels | None:
    """As a sample, the pixels that hold no value to average, if there are any."""
    pixels = picture.pixels
    masks = [] if picture.missing is None else [picture.missing]
    if picture.no_data is not None:
        masks.append(pixels == picture.no_data)
    if pixels.dtype.kind == "f":
        masks.append(~np.isfinite(pixels))
    masks = [mask for mask in masks if mask.any()]
    return _as_sample(np.logical_or.reduce(masks), picture) if masks else None


def _working_dtype(dtype: np.dtype[Any], is_weighted: bool) -> np.dtype[Any]:
    native = dtype.newbyteorder("=")
    if native.kind not in "biuf" or native.itemsize > 8:
        raise ValueError(f"its values are {dtype}, not integers or floats of up to 64 bits.")
    # A blurred mask holds fractions, and wide integers are summed in float64 in any case.
    if is_weighted or native.kind == "b" or (native.kind != "f" and native.itemsize > 2):
        return np.promote_types(native, np.float32)
    return native


def _terms(picture: Picture, missing: Pixels | None) -> list[Pixels]:
    """The samples to blur: the weighted pixels, then the weights unless alpha is all of them."""
    alpha = picture.alpha
    is_weighted = alpha is not None or missing is not None
    dtype = _working_dtype(picture.pixels.dtype, is_weighted)
    values = _as_sample(picture.pixels, picture).astype(dtype, "C", copy=is_weighted)
    terms = [values]
    if missing is not None:
        values[missing] = 0
        terms.append((~missing).astype(dtype, "C"))
    if alpha is not None:
        for term in terms:
            term[..., :alpha] *= values[..., alpha, None]
    return terms


def _result(picture: Picture, missing: Pixels | None, terms: list[Pixels]) -> Pixels:
    """The pixels from the blurred `_terms`, which this overwrites."""
    values, alpha = terms[0], picture.alpha
    if missing is None and alpha is None:
        return _as_pixels(_rounded(values, picture.pixels.dtype), picture)
    if missing is None:
        weighted, weights = np.s_[..., :alpha], values[..., alpha, None]
    else:
        weighted, weights = np.s_[..., :None], terms[1]
    # With nothing to average, as deep inside a clear area, a pixel keeps its value.
    kept = weights == 0 if missing is None else (weights == 0) | missing
    np.divide(values[weighted], weights, out=values[weighted], where=~kept)
    source = _as_sample(picture.pixels, picture)
    if missing is not None and not missing.all():
        # Rounding in the quotient must not carry an average outside the range of the data.
        valid = source[~missing]
        values.clip(float(valid.min()), float(valid.max()), out=values)
    result = _rounded(values, picture.pixels.dtype)
    np.copyto(result[weighted], source[weighted], where=kept)
    return _as_pixels(result, picture)


def _rounded(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    if dtype.kind != "f" and values.dtype.kind == "f":
        limits = np.iinfo(dtype)
        # As a float, the largest 64-bit integer rounds up out of its range.
        highest = float(limits.max) if dtype.itemsize < 8 else math.nextafter(limits.max, 0)
        values.round(out=values).clip(limits.min, highest, out=values)
    return values.astype(dtype, copy=False)


def _order(picture: Picture) -> tuple[list[int], list[int], list[int]]:
    """The picture's axes as frames, space and channels.

    Channels that do not lie last are as good as frames, unless one of them is alpha.
    """
    layout = picture.layout
    spatial = [axis for axis, name in enumerate(layout) if name in SPATIAL_AXES]
    channels = [layout.index("C")] if layout.endswith("C") or picture.alpha is not None else []
    frames = [axis for axis in range(len(layout)) if axis not in spatial + channels]
    return frames, spatial, channels


def _as_sample(array: Pixels, picture: Picture) -> Pixels:
    """An array of the picture's shape, as (frames, *size, channels)."""
    frames, spatial, channels = _order(picture)
    merged = [frames, *([axis] for axis in spatial), channels]
    sizes = [math.prod(array.shape[axis] for axis in axes) for axes in merged]
    return array.transpose(frames + spatial + channels).reshape(sizes)


def _as_pixels(sample: Pixels, picture: Picture) -> Pixels:
    """The inverse of `_as_sample`."""
    order = [axis for axes in _order(picture) for axis in axes]
    return sample.reshape(picture.pixels.transpose(order).shape).transpose(np.argsort(order))


def _step_off_no_data(result: Pixels, picture: Picture) -> Pixels:
    """An average that lands on the no-data value would become a hole, so it moves one step back."""
    if picture.no_data is not None:
        hits = (result == picture.no_data) & (picture.pixels != picture.no_data)
        landed, before = result[hits], picture.pixels[hits]
        if result.dtype.kind == "f":
            result[hits] = np.nextafter(landed, before)
        else:
            result[hits] = np.where(before > landed, landed + 1, landed - 1)
    return result
