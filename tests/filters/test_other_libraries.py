"""The reference and the filters, against SciPy in float64 and against OpenCV."""

import numpy as np
import pytest
import torch

import convolt
from convolt.filters import reference
from filters.filter_checks import MODES, assert_matches, random

ndimage = pytest.importorskip("scipy.ndimage")

SCIPY_MODES = dict(zip(MODES, ["constant", "mirror", "reflect", "nearest", "wrap"], strict=True))


@pytest.mark.parametrize("mode", MODES)
def test_correlate1d(mode, on_a_quick_algorithm):
    x = random((3, 6, 11), on_a_quick_algorithm, torch.float64)
    windows = [torch.randn(length, dtype=torch.float64) for length in (8, 5, 2)]
    exact = x.cpu().numpy()
    for axis, window in enumerate(windows):
        exact = ndimage.correlate1d(exact, window.numpy(), axis, mode=SCIPY_MODES[mode])
    exact = torch.from_numpy(exact)
    assert_matches(reference.separable_filter(x, windows, [mode] * 3), exact)
    assert_matches(convolt.separable_filter(x, windows, layout="DHW", padding_mode=mode), exact)


def test_gaussian_filter(on_each_algorithm):
    x, sigma = random((5, 9, 12), on_each_algorithm), (0.6, 0.0, 1.7)
    exact = ndimage.gaussian_filter(
        x.cpu().double().numpy(), sigma, mode="mirror", radius=(2, 0, 6)
    )
    assert_matches(convolt.gaussian_blur(x, sigma=sigma, layout="DHW"), torch.from_numpy(exact))


def test_laplace(on_each_algorithm):
    x = random((4, 5, 7), on_each_algorithm)
    exact = torch.from_numpy(ndimage.laplace(x.cpu().double().numpy(), mode="mirror"))
    assert_matches(convolt.laplacian(x, smoothing_size=1, layout="DHW"), exact)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_opencv_blur(dtype, on_each_algorithm):
    cv2 = pytest.importorskip("cv2")
    x = random((13, 17, 3), on_each_algorithm, dtype)
    wide = x.cpu().double().numpy()
    theirs = cv2.GaussianBlur(wide, (3, 7), sigmaX=0.6, sigmaY=1.5)  # the innermost axis first
    assert_matches(convolt.gaussian_blur(x, (7, 3), (1.5, 0.6), layout="HWC"), torch.tensor(theirs))


def test_opencv_takes_the_same_sigma_from_a_size(on_a_quick_algorithm):
    cv2 = pytest.importorskip("cv2")
    x = random((13, 17), on_a_quick_algorithm)
    theirs = cv2.GaussianBlur(x.cpu().double().numpy(), (11, 13), 0)  # past its fixed tables
    assert_matches(convolt.gaussian_blur(x, (13, 11)), torch.from_numpy(theirs))


@pytest.mark.parametrize("size", [3, 5, 9, 23])
def test_opencv_laplacian(size, on_a_quick_algorithm):
    cv2 = pytest.importorskip("cv2")
    x = random((13, 17), on_a_quick_algorithm)
    theirs = cv2.Laplacian(x.cpu().numpy().astype(np.float64), cv2.CV_64F, ksize=size)
    assert_matches(convolt.laplacian(x, size), torch.from_numpy(theirs))
