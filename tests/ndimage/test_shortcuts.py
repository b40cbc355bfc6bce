"""Stencils, running sums and remembered calls, on arrays of several tiles."""

import numpy as np
import pytest
import torch
from scipy import ndimage as scipys

from convolt import ndimage
from convolt.filters import select

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
SHAPES = [(70_001,), (3, 20_001), (701, 350), (2, 5), (9, 130, 70), (40, 61, 3), (3, 50, 2, 70)]


@pytest.fixture(params=["numba", "torch"])
def algorithm(request, monkeypatch, without_interpreter):
    """Torch's operators ignore the shortcuts, and must give the same."""
    kept = [each for each in select.ALGORITHMS if each.name == request.param]
    monkeypatch.setattr(select, "ALGORITHMS", kept)


@pytest.fixture
def shortcuts(monkeypatch, without_interpreter):
    """Those of the passes that are planned."""
    found, plan = [], select._plan
    monkeypatch.setattr(
        select, "_plan", lambda key, *rest: found.append(key.shortcut[:2]) or plan(key, *rest)
    )
    return found


def assert_like_scipy(name, x, *arguments, **named):
    expected = getattr(scipys, name)(x.astype(float), *arguments, **named)
    found = getattr(ndimage, name)(x, *arguments, **named)
    largest = max(abs(np.nan_to_num(expected)).max(), 1)
    tolerance = 0.5001 if x.dtype.kind == "i" else (4e-6 if x.dtype == "f4" else 1e-12) * largest
    np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=f"{arguments} {named}")


def drawn(random, shape):
    x = (random.normal(size=shape) * 4).astype(random.choice(["f4", "f4", "f8", "i2"]))
    return x if random.random() < 0.7 else np.repeat(x, 2, -1)[..., ::2]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stencils(shape, algorithm):
    random = np.random.default_rng(shape)
    for mode in MODES:
        x, axes = drawn(random, shape), sorted(random.permutation(len(shape))[:3].tolist())
        size = random.integers(1, 6, len(axes))
        weights = random.normal(size=size) * (random.random(size) < 0.8)
        origin = [int(random.integers(-(n // 2), (n + 1) // 2)) for n in size]
        if x.dtype.kind == "f":
            x.flat[x.size // 3] = np.nan
        assert_like_scipy("correlate", x, weights, mode=mode, origin=origin, axes=axes)
        assert_like_scipy("laplace", x, mode=[*random.choice(MODES, len(axes))], axes=axes)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_long_boxes(shape, without_interpreter):
    random = np.random.default_rng(shape)
    for mode in MODES * 2:
        size = random.choice([1, 5, 16, 48, 64, 101, 300], len(shape))
        origin = [int(random.integers(-(n // 2), (n + 1) // 2)) for n in size]
        named = {"mode": mode, "origin": origin, "cval": random.choice([0, 2.0])}
        assert_like_scipy("uniform_filter", drawn(random, shape), size.tolist(), **named)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("size", [(50, 1), (1, 70), (60, 49)], ids=str)
def test_a_long_box_keeps_an_outlier_to_the_windows_that_hold_it(size, value, algorithm):
    x, spot = np.ones((200, 300), np.float32), np.zeros((200, 300))
    x[90, 140], spot[90, 140] = value, 1
    is_reached = scipys.maximum_filter(spot, size) > 0
    found = ndimage.uniform_filter(x, size)
    np.testing.assert_allclose(found[~is_reached], 1, 1e-6)
    np.testing.assert_allclose(found[is_reached], value / np.prod(size), 1e-5)


@pytest.mark.parametrize("size", [48, 257, 5001])
def test_a_long_box_neither_drifts_nor_overflows(size, without_interpreter):
    levels = np.arange(65535, 0, -9001, np.uint16)[:, None, None] * np.ones((5, 70), np.uint16)
    assert np.array_equal(ndimage.uniform_filter(levels, size, axes=(1, 2)), levels)
    huge = np.full((5, 70), 3e38, np.float32)
    np.testing.assert_allclose(ndimage.uniform_filter(huge, size), huge, 1e-6)


def test_threads_change_no_bit(without_interpreter):
    x, before, found = np.random.rand(900, 1100).astype(np.float32), torch.get_num_threads(), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        found.append([ndimage.uniform_filter(x, 70), ndimage.convolve(x, x[:4, :5])])
    torch.set_num_threads(before)
    assert np.array_equal(*found)


def test_each_takes_one_pass(shortcuts):
    x = np.ones((11, 13))
    ndimage.laplace(x)
    ndimage.correlate(x, [[1, 0, 2], [3, 4, 0]])
    ndimage.uniform_filter(x, 101)
    ndimage.uniform_filter(np.ones((11, 13, 3)), (101, 60, 1))
    ndimage.gaussian_filter(x, 1)
    assert shortcuts == [(6, False), (4, False), (0, True), (0, True), (0, False)]


@pytest.mark.parametrize("name", ["gaussian_filter1d", "uniform_filter"])
def test_tensors_that_no_kernel_reads_are_refused(name, without_interpreter):
    x, narrow, function = torch.rand(8, 8), torch.float8_e5m2fnuz, getattr(ndimage, name)
    for input, output in [(x.to(narrow), x.dtype), (x, narrow), (x.to_sparse(), None)]:
        with pytest.raises(TypeError, match=r"float8|sparse"):
            function(input, 3, output=output)
    with pytest.raises(TypeError, match="quantized"):
        function(torch.quantize_per_tensor(x, 0.01, 0, torch.quint8), 3, output=x.dtype)


def test_memory_follows_the_taps_and_not_their_square(monkeypatch, without_interpreter):
    made, plan = [], select.plans.first_that_applies
    monkeypatch.setattr(
        select.plans, "first_that_applies", lambda *a: made.append(plan(*a)) or made[-1]
    )
    weights = np.concatenate([np.ones(2000), np.arange(2000) % 2])
    assert_like_scipy("correlate", np.random.rand(3000), weights)
    assert made[-1].problem.taps.numel < 32 * len(weights)
    ndimage.uniform_filter1d(np.ones((16, 256), np.float32), 300_000, 0)
    assert made[-1].program.workspace_bytes < 100 * 300_000


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_a_repeated_call_sees_what_has_changed(kind, without_interpreter):
    x, weights, sigma = np.random.rand(9, 20), kind([1.0, 2.0, 3.0]), [1.0, 2.0]
    for each in (x, x[0], x.astype("f4"), x.T, x):
        weights[0] += 1
        sigma[0] += 1
        assert_like_scipy("correlate1d", each, weights)
        assert_like_scipy("gaussian_filter", each, sigma[: each.ndim])


def test_a_repeated_call_still_records_its_gradient(device):
    x = torch.randn(6, 7, device=device, dtype=torch.float64)
    with torch.inference_mode():
        expected = ndimage.convolve(x, np.eye(2)), ndimage.uniform_filter(x, 4, origin=1)
    x.requires_grad_()
    found = ndimage.convolve(x, np.eye(2)), ndimage.uniform_filter(x, 4, origin=1)
    torch.testing.assert_close(found, expected)
    assert torch.autograd.grad(sum(found).sum(), x)[0].sum().item() == pytest.approx(3 * 42)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_own_kind_back(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, x = pytest.importorskip(library), np.random.rand(30, 40).astype(np.float32)
    for name, weights in (("correlate", x[:3, :3]), ("convolve1d", x[0, :5])):
        found = getattr(ndimage, name)(module.asarray(x), module.asarray(weights))
        assert type(found) is type(module.asarray(x))
        np.testing.assert_allclose(found.tolist(), getattr(scipys, name)(x, weights), 1e-5)
