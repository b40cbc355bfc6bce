"""The same blur by other libraries, each with the same windows and borders.

A peer takes a batch and returns the call to time. It raises if it is not installed or cannot
blur that batch. The call returns a list of arrays that hold the samples in their order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convolt.filters.reference import gaussian_window
from convolt.tools.bench.blur_inputs import BlurInput
from convolt.tools.bench.switches import switched

Call = Callable[[], list[Any]]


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


def _ndimage(source: BlurInput, ndimage: Any, array: Callable[[Tensor], Any]) -> Call:
    """The passes of `gaussian_filter`, with the windows made and moved beforehand."""
    first_axis = 1 if source.layer.order == "last" else 2
    axes = range(first_axis, first_axis + source.layer.rank)
    parts = [
        (array(source.stored(batch)), array(gaussian_window(sigma, taps).to(batch.device)))
        for batch, sigma, taps in _parts(source)
    ]

    def blur(batch: Any, window: Any) -> Any:
        for axis in axes:
            batch = ndimage.correlate1d(batch, window, axis=axis, mode="mirror")
        return batch

    return lambda: [blur(*part) for part in parts]


def _scipy(source: BlurInput) -> Call:
    from scipy import ndimage

    return _ndimage(source, ndimage, Tensor.numpy)


def _cupy(source: BlurInput) -> Call:
    # CuPy and torch both default to CUDA's null stream, so torch's events time CuPy's kernels.
    import cupy
    from cupyx.scipy import ndimage

    return _ndimage(source, ndimage, cupy.from_dlpack)


def _opencv(source: BlurInput) -> Call:
    import cv2

    _check_images(source)
    cv2.setNumThreads(torch.get_num_threads())
    # It takes one image with its channels last, or one plane.
    is_planar = source.layer.order == "first"
    images = [
        (image.numpy(), (taps, taps), sigma)
        for batch, sigma, taps in _parts(source)
        for image in (batch.flatten(0, 1) if is_planar else source.stored(batch))
    ]
    blur = partial(cv2.GaussianBlur, borderType=cv2.BORDER_REFLECT_101)
    return lambda: [blur(*image) for image in images]


def _torchvision(source: BlurInput) -> Call:
    from torchvision.transforms.v2.functional import gaussian_blur

    _check_images(source)
    # Planar tensors are its usual input.
    parts = [(batch.contiguous(), [taps] * 2, [sigma] * 2) for batch, sigma, taps in _parts(source)]

    def call() -> list[Tensor]:
        # cuDNN would search anew for every image size and window.
        with switched(torch.backends.cudnn, "benchmark", False):
            return [gaussian_blur(*part) for part in parts]

    return call


# By the type of the device.
PEERS: dict[str, dict[str, Callable[[BlurInput], Call]]] = {
    "cuda": {"CuPy": _cupy, "torchvision": _torchvision},
    "cpu": {"OpenCV": _opencv, "SciPy": _scipy},
}
