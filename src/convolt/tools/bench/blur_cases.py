"""The cases of blurs: their batches, their check, and other libraries' versions of them."""

import math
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
from convolt.filters.reference import gaussian_window, separable_filter
from convolt.runtime.compiler import KernelBuild
from convolt.tools.bench.case import Case, LayerCases, empty, plan_of
from convolt.tools.bench.layers import BlurLayer
from convolt.tools.bench.switches import switched

# Gives float32 values from 0 to 1, in the shape (channels, *size).
Content = Callable[[tuple[int, ...]], Tensor]
# Returns arrays that hold the blurred samples in their order.
PeerCall = Callable[[], list[Any]]

# The largest `blur_error` of a right result, for values from 0 to 1. Integers may be one level out.
_TOLERANCES = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 1e-5,
    torch.float64: 2**-32,
}

# The reference takes a CPU seconds for one large image.
_CHECKED_SAMPLES = {"cuda": 16, "cpu": 2}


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
        for steps in outer:
            rows = rows[..., None] + steps
        lines = photo[channels % colours][..., (columns + draw.randrange(width)) % width]
        return lines[:, rows % height]

    return tiling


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
            white = 1 if sample.is_floating_point() else torch.iinfo(sample.dtype).max
            sample.copy_(content(tuple(sample.shape)).double() * white)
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
        per_sample = torch.tensor(layer.sigmas, dtype=torch.float64)[:, None]
        sigma = layer.sigma if layer.min_sigma is None else per_sample
        blur = partial(convolt.gaussian_blur, kernel_size=layer.kernel_size, sigma=sigma)
        if isinstance(self.batch, Tensor):
            return partial(blur, self.stored(self.batch), layout=f"N{layout}")
        return partial(blur, [self.stored(sample) for sample in self.batch], layout=layout)


def blur_error(source: BlurInput, result: Tensor | list[Tensor]) -> float:
    """The largest difference from float64, in samples spread from the first to the last.

    `result` has its axes in memory order, as convolt's call gives them. A NaN counts as infinite.
    """
    layer, samples = source.layer, list(source.batch)
    results = [source.logical(each) for each in result]
    if [each.shape for each in results] != [each.shape for each in samples]:
        return math.inf
    count = min(_CHECKED_SAMPLES[samples[0].device.type], len(samples))
    sigmas, errors = layer.sigmas, []
    for index in torch.linspace(0, len(samples) - 1, count).round().int().tolist():
        weights = [gaussian_window(sigmas[index], layer.kernel_size)] * layer.rank
        exact = separable_filter(samples[index], weights, ["reflect"] * layer.rank)
        expected = exact if samples[index].is_floating_point() else exact.round()
        errors.append((results[index].double() - expected).abs().max().item())
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _parts(source: BlurInput) -> list[tuple[Tensor, float, int]]:
    """(batch, sigma, taps) for each call that a library with one size and sigma a call needs."""
    layer = source.layer
    if isinstance(source.batch, Tensor) and layer.min_sigma is None:
        batches, sigmas = [source.batch], [layer.sigma]
    else:
        batches, sigmas = [sample[None] for sample in source.batch], layer.sigmas
    return [
        (batch, sigma, len(gaussian_window(sigma, layer.kernel_size)))
        for batch, sigma in zip(batches, sigmas, strict=True)
    ]


def _check_images(source: BlurInput) -> None:
    if source.layer.rank != 2:
        raise ValueError("it blurs 2-D images only")


def _ndimage(source: BlurInput, ndimage: Any, array: Callable[[Tensor], Any]) -> PeerCall:
    """The passes of `gaussian_filter`, with the taps made and moved beforehand."""
    first_axis = 1 if source.layer.order == "last" else 2
    axes = range(first_axis, first_axis + source.layer.rank)
    parts = [
        (array(source.stored(batch)), array(gaussian_window(sigma, taps).to(batch.device)))
        for batch, sigma, taps in _parts(source)
    ]

    def blur(batch: Any, weights: Any) -> Any:
        for axis in axes:
            batch = ndimage.correlate1d(batch, weights, axis=axis, mode="mirror")
        return batch

    return lambda: [blur(*part) for part in parts]


def _scipy(source: BlurInput) -> PeerCall:
    from scipy import ndimage

    return _ndimage(source, ndimage, Tensor.numpy)


def _cupy(source: BlurInput) -> PeerCall:
    # CuPy and torch both default to CUDA's null stream, so torch's events time CuPy's kernels.
    import cupy
    from cupyx.scipy import ndimage

    return _ndimage(source, ndimage, cupy.from_dlpack)


def _opencv(source: BlurInput) -> PeerCall:
    import cv2

    _check_images(source)
    cv2.setNumThreads(torch.get_num_threads())
    # It takes one image with its channels last, or one plane.
    is_channels_first = source.layer.order == "first"
    images = [
        (image.numpy(), (taps, taps), sigma)
        for batch, sigma, taps in _parts(source)
        for image in (batch.flatten(0, 1) if is_channels_first else source.stored(batch))
    ]
    blur = partial(cv2.GaussianBlur, borderType=cv2.BORDER_REFLECT_101)
    return lambda: [blur(*image) for image in images]


def _torchvision(source: BlurInput) -> PeerCall:
    from torchvision.transforms.v2.functional import gaussian_blur

    _check_images(source)
    # Channels-first tensors are its usual input.
    parts = [(batch.contiguous(), [taps] * 2, [sigma] * 2) for batch, sigma, taps in _parts(source)]

    def call() -> list[Tensor]:
        # cuDNN would search anew for every image size and kernel size.
        with switched(torch.backends.cudnn, "benchmark", False):
            return [gaussian_blur(*part) for part in parts]

    return call


# By the type of the device. Each takes a batch and returns the call to time, with convolt's taps
# and borders. It raises if its library is not installed or cannot blur that batch.
PEERS: dict[str, dict[str, Callable[[BlurInput], PeerCall]]] = {
    "cuda": {"CuPy": _cupy, "torchvision": _torchvision},
    "cpu": {"OpenCV": _opencv, "SciPy": _scipy},
}


@dataclass
class BlurCases(LayerCases[BlurLayer]):
    photos: Sequence[str]

    def _inputs(self) -> list[BlurInput]:
        """The layer's batch and, if that is ragged, one tensor of as many pixels."""
        layers = [self.layer, self.layer.uniform()] if self.layer.min_size else [self.layer]
        return [BlurInput.empty(layer, self.dtype, self.device) for layer in layers]

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        plans = [plan_of(source.convolt_call()) for source in self._inputs()]
        return tuple(build for plan in plans for build in plan.builds)

    def case(self, pass_name: str, order: str) -> Case:
        device, is_noise = self.device, pass_name == "random"
        content = noise(device) if is_noise else tilings(read_photos(self.photos), device)
        source, *uniform = (each.fill(content) for each in self._inputs())
        call = source.convolt_call()
        return Case(
            algorithm=plan_of(call).algorithm,
            convolt=call,
            torch=None,
            error=partial(blur_error, source),
            tolerance=_TOLERANCES.get(self.dtype, 1.0),
            operand_bytes=source.nbytes,
            floor_us=lambda _, ceilings: ceilings.copy_us(source.nbytes),
            peers={name: partial(peer, source) for name, peer in PEERS[device.type].items()},
            uniform=uniform[0].convolt_call() if uniform else None,
        )
