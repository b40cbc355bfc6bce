"""The batches that a blur is timed on, made on the device from noise or from photos."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import convolt
from convolt.tools.bench.layers import BlurLayer
from convolt.tools.bench.operands import empty

# Gives float32 values from 0 to 1, in the shape (channels, *size).
Content = Callable[[tuple[int, ...]], Tensor]


def read_photos(paths: Sequence[str | Path]) -> list[Tensor]:
    """Each as (3, height, width), from 0 to 1. With no paths, the one that Matplotlib ships."""
    from matplotlib import get_data_path  # slow to import

    photos = []
    for path in paths or [Path(get_data_path(), "sample_data", "grace_hopper.jpg")]:
        try:
            with Image.open(path) as image:
                photos.append(torch.from_numpy(np.array(image.convert("RGB"))).movedim(-1, 0) / 255)
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot read the photo {path}: {error}") from error
    return photos


def noise(device: torch.device) -> Content:
    generator = torch.Generator(device).manual_seed(0)
    return lambda shape: torch.rand(shape, generator=generator, device=device)


def tilings(photos: Sequence[Tensor], device: torch.device) -> Content:
    """A photo repeated from a random corner. Unlike scaling, that keeps its edges and grain."""
    photos = [photo.to(device) for photo in photos]
    draw = random.Random(0)

    def tiling(shape: tuple[int, ...]) -> Tensor:
        photo = draw.choice(photos)
        colours, height, width = photo.shape
        channels, *outer, columns = (torch.arange(size, device=device) for size in shape)
        # Each plane of a volume starts one row further down.
        rows = torch.tensor(draw.randrange(height), device=device)
        for cells in outer:
            rows = rows[..., None] + cells
        lines = photo[channels % colours][..., (columns + draw.randrange(width)) % width]
        return lines[:, rows % height]

    return tiling


def full_scale(dtype: torch.dtype) -> int:
    """The value of white."""
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


@dataclass(frozen=True)
class BlurInput:
    """A layer's batch. Tensors have torch's axes here, whatever their memory order."""

    layer: BlurLayer
    batch: Tensor | list[Tensor]  # a list of samples if their sizes differ

    @classmethod
    def empty(cls, layer: BlurLayer, dtype: torch.dtype, device: torch.device) -> Self:
        """An uninitialised batch, which is enough for planning."""
        if layer.min_size is None:
            return cls(layer, empty(layer.input, dtype, device, layer.order))
        shapes = [(1, layer.input[1], *size) for size in layer.sizes]
        return cls(layer, [empty(shape, dtype, device, layer.order)[0] for shape in shapes])

    def fill(self, content: Content) -> Self:
        for sample in self.batch:
            sample.copy_(content(tuple(sample.shape)).double() * full_scale(sample.dtype))
        return self

    @property
    def nbytes(self) -> int:
        return sum(sample.nbytes for sample in self.batch)

    def stored(self, tensor: Tensor) -> Tensor:
        """The batch or a sample, with its axes in the order of its memory."""
        return tensor.movedim(self._channel_axis, -1) if self.layer.order == "last" else tensor

    def logical(self, stored: Tensor) -> Tensor:
        """The inverse of `stored`."""
        return stored.movedim(-1, self._channel_axis) if self.layer.order == "last" else stored

    @property
    def _channel_axis(self) -> int:
        return -self.layer.rank - 1

    def convolt_call(self) -> partial[Any]:
        """The call as a user writes it; its `func`, `args` and `keywords` suit `convolt.plan`."""
        layer = self.layer
        spatial = "DHW"[-layer.rank :]
        layout = f"{spatial}C" if layer.order == "last" else f"C{spatial}"
        sigma = layer.sigma if layer.min_sigma is None else _column(layer.sigmas)
        blur = partial(convolt.gaussian_blur, kernel_size=layer.kernel_size, sigma=sigma)
        if isinstance(self.batch, Tensor):
            return partial(blur, self.stored(self.batch), layout=f"N{layout}")
        return partial(blur, [self.stored(sample) for sample in self.batch], layout=layout)


def _column(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)[:, None]
