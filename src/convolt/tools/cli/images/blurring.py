"""Blurring pictures of any sizes, dtypes and layouts in as few ragged batches as they allow.

Alpha and missing pixels are weights: the result is `blur(pixels * weights) / blur(weights)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import convolt
from convolt.tools.cli.images.pictures import SPATIAL_AXES, Header, Picture, Pixels


def working_bytes(header: Header) -> int:
    """A picture's size while it is blurred."""
    return header.values * _working_dtype(header.dtype, header.is_weighted).itemsize


def _working_dtype(dtype: np.dtype[Any], is_weighted: bool) -> np.dtype[Any]:
    native = dtype.newbyteorder("=")
    if native.kind not in "biuf" or native.itemsize > 8:
        raise ValueError(f"its values are {dtype}, not integers or floats of up to 64 bits.")
    # A blurred mask holds fractions, and wide integers are summed in float64 in any case.
    if is_weighted or native.kind == "b" or (native.kind != "f" and native.itemsize > 2):
        return np.promote_types(native, np.float32)
    return native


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
