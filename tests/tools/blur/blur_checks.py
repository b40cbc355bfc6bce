"""Made-up pixels, and SciPy's blur of them."""

import numpy as np
from scipy import ndimage


def noise(shape, dtype=np.uint8):
    values = np.random.default_rng(0).random(shape)
    scale = 1 if np.dtype(dtype).kind == "f" else min(np.iinfo(dtype).max, 2**40)
    return (values * scale).astype(dtype)


def exact_blur(pixels, sigma):
    """`sigma` has a value for every axis, and 0 for those that are left alone."""
    radius = [int(np.ceil(3 * each)) for each in sigma]
    return ndimage.gaussian_filter(np.asarray(pixels, float), sigma, mode="mirror", radius=radius)


def exact_blur_with_alpha(pixels):
    """Sigma 1, on the axes HWC with alpha last."""
    pixels = np.asarray(pixels, float)
    alpha = exact_blur(pixels[..., -1:], (1, 1, 0))
    colours = exact_blur(pixels[..., :-1] * pixels[..., -1:], (1, 1, 0)) / alpha
    return np.concatenate([colours, alpha], -1)


def exact_blur_around(pixels, holes, sigma):
    """The holes keep their values, and the rest is averaged without them."""
    sums, weights = exact_blur(np.where(holes, 0, pixels), sigma), exact_blur(~holes, sigma)
    return np.divide(sums, weights, out=pixels.astype(float), where=~holes)


def assert_close(result, exact):
    result = np.asarray(result)
    assert result.shape == exact.shape
    if result.dtype.kind == "f":
        assert np.abs(result - exact).max() <= max(1e-5, np.finfo(result.dtype).eps)
    else:
        assert np.abs(result - exact.round()).max() <= 1


def assert_blurred(result, source, sigma):
    assert np.asarray(result).dtype == source.dtype
    assert_close(result, exact_blur(source, sigma))
