"""Blurring pictures of any sizes, dtypes and layouts in as few ragged batches as they allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import convolt
from convolt.algorithms.filters.base import DTYPES
from convolt.cli.images.pictures import SPATIAL_AXES, Header, Picture, Pixels

_FILTERED_DTYPES = [
    torch.empty(0, dtype=each).numpy().dtype for each in DTYPES if each != torch.bfloat16
]


def working_bytes(header: Header) -> int:
    """A picture's size while it is blurred."""
    return header.values * _working_dtype(header.dtype, header.has_alpha).itemsize


def _working_dtype(dtype: np.dtype[Any], has_alpha: bool) -> np.dtype[Any]:
    native = dtype.newbyteorder("=")
    if native.kind not in "biuf" or native.itemsize > 8:
        raise ValueError(f"its values are {dtype}, not integers or floats of up to 64 bits.")
    if has_alpha or native not in _FILTERED_DTYPES:
        return np.promote_types(native, np.float32)
    return native


def blur_pictures(
    pictures: Sequence[Picture], sigma: Sequence[float], device: torch.device
) -> list[Pixels]:
    """Each picture's pixels, blurred. `sigma` has one value, or one for each spatial axis."""
    samples = [_as_sample(picture) for picture in pictures]
    batches: dict[object, list[int]] = {}
    for index, sample in enumerate(samples):
        batches.setdefault((sample.dtype, sample.ndim, sample.shape[-1]), []).append(index)
    for indices in batches.values():
        batch = [torch.from_numpy(samples[index]).to(device) for index in indices]
        rank = batch[0].ndim - 2
        sigmas = sigma[0] if len(sigma) == 1 else sigma
        blurred = convolt.gaussian_blur(batch, sigma=sigmas, layout=f"F{SPATIAL_AXES[-rank:]}C")
        for index, result in zip(indices, blurred, strict=True):
            samples[index] = result.cpu().numpy()
    return list(map(_as_pixels, samples, pictures))


def _arrangement(picture: Picture) -> tuple[list[int], tuple[int, ...]]:
    """An order of the picture's axes, and the shape (frames, *size, channels) that it merges to.

    Channels that do not lie last are as good as frames, unless one of them is alpha.
    """
    layout, shape = picture.layout, picture.pixels.shape
    spatial = [axis for axis, name in enumerate(layout) if name in SPATIAL_AXES]
    channels = [layout.index("C")] if layout.endswith("C") or picture.alpha is not None else []
    frames = [axis for axis in range(len(layout)) if axis not in spatial + channels]
    merged = [frames, *([axis] for axis in spatial), channels]
    sizes = tuple(math.prod(shape[axis] for axis in axes) for axes in merged)
    return frames + spatial + channels, sizes


def _as_sample(picture: Picture) -> Pixels:
    order, shape = _arrangement(picture)
    pixels, alpha = picture.pixels, picture.alpha
    dtype = _working_dtype(pixels.dtype, alpha is not None)
    sample = pixels.transpose(order).astype(dtype, "C", copy=alpha is not None).reshape(shape)
    if alpha is not None:
        # Weighted by its opacity, a clear pixel lends its neighbours no colour.
        sample[..., :alpha] *= sample[..., alpha, None]
    return sample


def _as_pixels(sample: Pixels, picture: Picture) -> Pixels:
    """The inverse of `_as_sample`, which may overwrite the sample."""
    order, _ = _arrangement(picture)
    dtype, alpha = picture.pixels.dtype, picture.alpha
    if alpha is not None:
        colours, opacity = sample[..., :alpha], sample[..., alpha, None]
        np.divide(colours, opacity, out=colours, where=opacity != 0)
    if dtype.kind != "f" and sample.dtype.kind == "f":
        limits = np.iinfo(dtype)
        # As a float, the largest 64-bit integer rounds up out of its range.
        highest = float(limits.max) if dtype.itemsize < 8 else math.nextafter(limits.max, 0)
        sample.round(out=sample).clip(limits.min, highest, out=sample)
    arranged = sample.astype(dtype, copy=False).reshape(picture.pixels.transpose(order).shape)
    return arranged.transpose(np.argsort(order))
