"""Each GPU kernel that `ndimage` reaches, against SciPy, on arrays of a few tiles."""

import numpy as np
import pytest
import torch
from scipy import ndimage as scipys

import convolt
from convolt import ndimage
from convolt.filters import gpu
from convolt.filters.gpu import signals
from convolt.ndimage import passes

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]


@pytest.fixture
def ways(monkeypatch, fresh_plans):
    """Those of the launches that are planned, with the passes arranged as for a GPU."""
    found, form_of, launch_of = [], passes.form_of, gpu.launch_of

    def noting(problem, sweep, *rest):
        found.append(sweep.way if rest[-1] is None else f"{sweep.way} in pieces")
        return launch_of(problem, sweep, *rest)

    monkeypatch.setattr(passes, "form_of", lambda *given: (*form_of(*given)[:3], False, False))
    monkeypatch.setattr(gpu, "launch_of", noting)
    return found


@pytest.fixture
def check(device):
    def compare(name, shape, *arguments, dtype="f4", nan=False, **named):
        x = (np.random.default_rng(shape).normal(size=shape) * 40).astype(dtype)
        if nan:
            x.flat[x.size // 3] = np.nan
        expected = getattr(scipys, name)(x.astype(float), *arguments, **named)
        found = getattr(ndimage, name)(torch.from_numpy(x).to(device), *arguments, **named)
        share = {"f4": 4e-6, "f8": 1e-12}.get(dtype)
        tolerance = share * max(abs(np.nan_to_num(expected)).max(), 40) if share else 0.501
        np.testing.assert_allclose(found.cpu(), expected, 0, tolerance)

    return compare


@pytest.mark.parametrize(
    ("shape", "size", "mode", "dtype"),
    [
        ((19, 140), (3, 3), "reflect", "f4"),
        ((20, 9, 3), (10, 2, 1), "mirror", "f4"),
        ((3, 18, 7), (3, 2, 3), "constant", "f4"),
        ((2, 3, 2), (2, 7, 6), "wrap", "f8"),
        ((2, 2, 5, 4), (2, 1, 3, 2), "nearest", "i2"),
        ((9, 40), (5, 1), "wrap", "f4"),
    ],
    ids=str,
)
def test_dense_weights_with_holes(shape, size, mode, dtype, check, ways):
    weights = np.random.default_rng(size).normal(size=size)
    weights.flat[1::5] = 0
    origin = [(n - 1) // 2 for n in size]
    check("correlate", shape, weights, mode=mode, origin=origin, dtype=dtype, nan=dtype != "i2")
    assert ways == ["stencil"]


@pytest.mark.parametrize("name", ["laplace", "sobel"])
def test_a_small_cube_takes_one_launch(name, check, ways):
    check(name, (3, 17, 9), mode=["mirror", "constant", "wrap"], nan=True)
    assert ways == ["stencil"]


@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude"])
@pytest.mark.parametrize(
    ("shape", "sigma", "mode", "dtype"),
    [
        ((20, 270), (0.8, 1.5), "reflect", "f4"),
        ((9, 12), 1, "constant", "i2"),
        ((3, 5, 6), (0.5, 0.7, 1), "nearest", "f4"),
        ((10, 7), (1, 0.4), "wrap", "f8"),
    ],
    ids=str,
)
def test_derivatives_read_the_input_once(name, shape, sigma, mode, dtype, check, ways):
    check(name, shape, sigma, mode=mode, dtype=dtype, nan=dtype == "f8")
    assert ways == ["tiles"] * (len(shape) - 1)


def test_derivatives_with_a_mode_each_take_a_pass_each(check, ways):
    check("gaussian_gradient_magnitude", (9, 12), 1, mode=["wrap", "nearest"])
    assert ways == ["tiles"] * 2


@pytest.mark.parametrize(
    ("shape", "size", "mode", "dtype"),
    [
        ((150, 40), (64, 1), "reflect", "f4"),
        ((35, 150), (1, 101), "mirror", "f4"),
        ((70, 60, 3), (50, 63, 1), "constant", "i2"),
        ((20, 300), (5, 130), "wrap", "f8"),
        ((3, 7), (49, 100), "reflect", "f4"),
        ((2, 700), (1, 2500), "nearest", "f8"),
    ],
    ids=str,
)
def test_long_boxes(shape, size, mode, dtype, check, ways):
    check("uniform_filter", shape, size, mode=mode, origin=[-(n // 3) for n in size], dtype=dtype)
    assert ways.count("box") == sum(n > 32 for n in size)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_long_box_keeps_an_outlier_to_the_windows_that_hold_it(value, ways, device):
    x = torch.ones(2, 400, device=device)
    x[1, 150:152] = value
    is_reached = scipys.maximum_filter1d(x.cpu() != 1, 70)
    found = ndimage.uniform_filter1d(x, 70).cpu().numpy()
    np.testing.assert_allclose(found[~is_reached], 1, 1e-6)
    np.testing.assert_allclose(found[1, 120:180], value / 35, 1e-5)
    assert ways == ["box"]


@pytest.fixture
def short_rows(monkeypatch, device):
    """Gives the length of a signal with a few rows."""
    if device.type == "cpu":
        monkeypatch.setattr(signals, "_ROW", 128)
    return 5 * signals._ROW + 777


@pytest.mark.parametrize("mode", MODES[::2] + MODES[3:4])
@pytest.mark.parametrize(
    ("name", "argument", "way"),
    [
        ("gaussian_filter1d", 2, "tiles"),
        ("uniform_filter1d", 70, "box"),
        ("correlate", [0, 0, 0, 0, 0, 3, 0, 1, 2], "stencil"),
    ],
    ids=["tiles", "box", "stencil"],
)
def test_a_long_signal_is_cut_into_rows(name, argument, way, mode, check, ways, short_rows):
    check(name, (short_rows,), argument, mode=mode)
    assert ways == [f"{way} in pieces"]


@pytest.mark.parametrize("sigma", [1, pytest.param(50, marks=pytest.mark.gpu)])
def test_so_are_a_few_signals(sigma, check, ways, short_rows):
    check("gaussian_filter1d", (short_rows, 2), sigma, 0)
    check("gaussian_filter1d", (2, short_rows), sigma)
    assert ways == ["tiles in pieces"] * 2


def test_so_is_a_list_of_signals(ways, short_rows, device):
    samples = [torch.randn(length, device=device) for length in (3, short_rows, 0, 300)]
    window = [1.0, -2.0, 4.0, 3.0, 0.5]
    found = convolt.separable_filter(samples, window, layout="W", padding_mode="circular")
    for result, x in zip(found, samples, strict=True):
        expected = scipys.correlate1d(x.cpu().double(), window, mode="wrap")
        np.testing.assert_allclose(result.cpu(), expected, atol=1e-5)
    assert ways == ["tiles in pieces"]


@pytest.mark.gpu
def test_a_repeated_filter_uploads_once_for_each_stream(monkeypatch, device, fresh_plans):
    uploads, upload = [], gpu._upload
    monkeypatch.setattr(gpu, "_upload", lambda *a, **k: uploads.append(1) or upload(*a, **k))
    x = torch.randn(30, 40, device=device)

    def compare(sigma):
        expected = scipys.gaussian_filter(x.cpu(), sigma, radius=4)
        found = ndimage.gaussian_filter(x, sigma, radius=4)
        np.testing.assert_allclose(found.cpu(), expected, atol=1e-5)
        return len(uploads)

    assert [compare(sigma) for sigma in (1, 1, 2, 2, 1)] == [1, 1, 2, 2, 3]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert compare(1) == 4
