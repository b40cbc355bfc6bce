"""`convolt.ndimage` beside the installed SciPy, on seeded random calls."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage as scipys

from convolt import ndimage
from convolt.filters import select

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
MODES += ["grid-mirror", "grid-wrap", "grid-constant", "constant"]
CALLS = 40  # of each function


@pytest.fixture(autouse=True)
def _as_users_run_it(device, monkeypatch, fresh_plans):
    """A CPU has Numba's kernels, and does not interpret Triton's."""
    if device.type == "cpu":
        monkeypatch.setattr(select, "ALGORITHMS", select.ALGORITHMS[1:])


def draw(name, random, complex_share=0.15):
    """An input in float64 or complex128, and a value for each of the function's other arguments."""

    def values(shape, may_be_complex=True):
        found = random.normal(size=shape)
        is_complex = may_be_complex and random.random() < complex_share
        return found + 1j * random.normal(size=shape) if is_complex else found

    def pick(options):
        return options[random.integers(len(options))]

    def one_or_each(count, value):
        return value() if random.random() < 0.4 else [value() for _ in range(count)]

    parameters, rank = (
        inspect.signature(getattr(scipys, name)).parameters,
        pick([1, 2, 2, 3, 3, 4, 5, 7]),
    )
    x = values(random.integers(1, 8 if rank < 5 else 4, rank))
    x = pick([x, x, np.asfortranarray(x), x[::-1], np.repeat(x, 2, -1)[..., ::2]])
    given, count = {"cval": pick([0.0, 0.0, 2.5, x.flat[0]])}, rank
    if "axis" in parameters:
        given["axis"] = int(random.integers(-rank, rank))
    if "axes" in parameters and random.random() < 0.6:
        count = random.integers(1, rank + 1)
        given["axes"] = [axis - pick([0, rank]) for axis in random.permutation(rank)[:count]]
    is_single = name.endswith("1d")

    def each(value, entries=count):
        return value() if is_single else one_or_each(entries, value)

    given["mode"] = pick(MODES) if "weights" in parameters else each(lambda: pick(MODES))
    if "sigma" in parameters:
        sigmas = [0.4, 1.0, 2.3] + [0] * (not is_single)
        given["sigma"] = each(lambda: pick(sigmas), rank if "magnitude" in name else count)
        given["truncate"] = pick([4.0, 1.5])
        given["radius"] = each(
            lambda: pick([None, None, 0, 3]), count if "order" in parameters else rank
        )
    if "order" in parameters:
        given["order"] = each(lambda: pick([0, 0, 1, 2, 3]))
    if "size" in parameters:
        given["size"] = each(lambda: pick([3, 4, 5, 11]))
        given["origin"] = each(lambda: pick([0, 0, -1, 1]))
    if "weights" in parameters:
        shape = random.integers(1, 7 if count < 4 else 3, 1 if is_single else count)
        given["weights"] = values(shape) * (random.random(shape) < pick([0.7, 1]))
        lowest, highest = -(min(shape) // 2), (min(shape) - 1) // 2
        given["origin"] = each(lambda: int(random.integers(lowest, highest + 1)))
    return x, given


def ours(name, x, device, **given):
    """On a CPU from NumPy's array, and on a GPU from a tensor."""
    if device.type == "cpu":
        return getattr(ndimage, name)(x, **given)
    return getattr(ndimage, name)(torch.from_numpy(x.copy("K")).to(device), **given).cpu().numpy()


def calls(name, count=CALLS, **more):
    random = np.random.default_rng([*name.encode()])
    return [draw(name, random, **more) for _ in range(count)]


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_signature(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert described(ndimage) == described(scipys)
    assert pickle.loads(pickle.dumps(getattr(ndimage, name))) is getattr(ndimage, name)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls(name, device):
    for x, given in calls(name):
        before, expected = x.copy(), getattr(scipys, name)(x, **given)
        found = ours(name, x, device, **given)
        assert found.dtype == expected.dtype and found.flags.c_contiguous
        assert np.array_equal(x, before) and not np.shares_memory(x, found)
        if "magnitude" in name:  # a complex root has two signs, and a small one magnifies errors
            found, expected = found**2, expected**2
        tolerance = 1e-10 * max(abs(expected).max(), 1)
        np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=f"{x.shape} {given}")


# SciPy's box is a running sum, which a NaN spoils for the rest of its row.
@pytest.mark.parametrize("name", [name for name in ndimage.__all__ if "uniform" not in name])
def test_a_nan_reaches_the_same_results(name, device):
    for number, (x, given) in enumerate(calls(name, 12, complex_share=0)):
        if number % 3:
            x.flat[x.size // 2] = np.nan
        else:
            given["cval"] = np.nan
        expected = np.isnan(getattr(scipys, name)(x, **given))
        assert np.array_equal(np.isnan(ours(name, x, device, **given)), expected), given


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32"])
@pytest.mark.parametrize("name", ["gaussian_filter", "correlate", "laplace"])
def test_dtypes_round_once_and_saturate(name, dtype, device):
    for x, given in calls(name, 4, complex_share=0):
        x = abs(40 * x).astype(dtype)
        exact, found = (
            getattr(scipys, name)(x.astype(float), **given),
            ours(name, x, device, **given),
        )
        assert found.dtype == dtype
        if x.dtype.kind == "f":
            step = 8 * np.finfo(dtype).eps * max(abs(exact).max(), x.max())
        else:
            limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            exact, step = exact.clip(*limits), 1 if x.dtype == "uint8" else 0.51
        assert abs(found - exact).max() <= step


def test_output():
    x = np.arange(12, dtype=np.uint8).reshape(3, 4) ** 2
    expected = scipys.sobel(x, 0, float)
    for output in (float, "f8", np.float64, np.dtype("f8"), torch.float64):
        np.testing.assert_array_equal(ndimage.sobel(x, 0, output), expected, strict=True)
    target = np.empty((4, 3))[::-1].T
    assert ndimage.sobel(x, 0, target) is target and np.array_equal(target, expected)
    in_place = x.astype(float)
    ndimage.laplace(in_place, in_place)
    assert np.array_equal(in_place, scipys.laplace(x.astype(float)))


@pytest.mark.parametrize("x", [np.array(3.0), np.ones((0, 3)), [[1.0, 2], [3, 5]]], ids=repr)
@pytest.mark.parametrize(
    "name", ["gaussian_filter", "gaussian_gradient_magnitude", "uniform_filter"]
)
def test_scalars_lists_and_empty_arrays(name, x):
    np.testing.assert_allclose(
        getattr(ndimage, name)(x, 2), getattr(scipys, name)(x, 2), strict=True
    )


@pytest.mark.parametrize("name", ndimage.__all__)
def test_gradients(name, device):
    for x, given in calls(name, 3):
        leaves = {"input": x} | ({"weights": given.pop("weights")} if "weights" in given else {})
        tensors = [
            torch.tensor(each.copy(), device=device, requires_grad=True) for each in leaves.values()
        ]

        def call(*tensors, given=given):
            result = getattr(ndimage, name)(*tensors, **given)
            return result.square() if "magnitude" in name else result

        assert torch.autograd.gradcheck(call, tensors, fast_mode=True, nondet_tol=1e-9)


def test_a_flat_image_has_a_finite_gradient(device):
    x = torch.zeros(5, 6, device=device, requires_grad=True)
    ndimage.gaussian_gradient_magnitude(x, 1).sum().backward()
    assert not x.grad.any()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        found = ndimage.gaussian_gradient_magnitude(dual, 1)
        assert not torch.autograd.forward_ad.unpack_dual(found).tangent.any()


def test_float32_stays_exact_under_tf32_and_autocast(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    x, weights = torch.randn(40, 50), torch.randn(5, 5)
    with torch.autocast(device.type):
        found = ndimage.correlate(x.to(device), weights)
    torch.testing.assert_close(
        found.cpu(), torch.tensor(scipys.correlate(x, weights)), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("gaussian_filter", {"sigma": [1, 2, 3]}, "sigma=.* 3 entries"),
        ("gaussian_filter", {"sigma": np.inf}, "sigma=inf"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, "order=-1"),
        ("gaussian_filter", {"sigma": 1, "mode": "symmetric"}, "mode='symmetric'"),
        ("gaussian_filter", {"sigma": 1, "axes": (0, -2)}, "twice"),
        ("gaussian_filter", {"sigma": 1, "axes": 1.5}, "float"),
        ("gaussian_filter", {"sigma": 1, "axes": [2]}, "out of range"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, "radius reaches"),
        ("gaussian_filter", {"sigma": 1, "truncate": -3}, "truncate=-3"),
        ("gaussian_filter", {"sigma": 1, "output": np.zeros(3)}, "output has shape"),
        ("gaussian_filter", {"sigma": 1, "output": complex}, "result is real"),
        ("gaussian_filter1d", {"sigma": 0}, "sigma is 0"),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}, "axis 2"),
        ("gaussian_laplace", {"sigma": 1, "size": 2}, "size"),
        ("uniform_filter1d", {"size": 0}, "size=0"),
        ("uniform_filter1d", {"size": 3, "origin": 2}, "origin=2"),
        ("correlate1d", {"weights": []}, "row of taps"),
        ("correlate1d", {"weights": [1], "cval": 1j}, "cval"),
        ("correlate1d", {"weights": [1j], "cval": 1j}, "cval"),
        ("correlate1d", {"weights": [1j], "output": np.zeros((4, 5))}, "result is complex"),
        ("convolve1d", {"weights": [1, 2], "origin": 1}, "origin=1"),
        ("correlate", {"weights": [1, 2]}, "taps on 2 axes"),
        ("convolve", {"weights": [[1, 2]], "mode": ["wrap", "wrap"]}, "mode="),
        ("sobel", {"axis": -3}, "axis -3"),
        ("sobel", {"cval": "1"}, "cval=.1. is not a number"),
        ("correlate1d", {"weights": None}, "row of taps"),
    ],
)
def test_a_bad_argument_raises_scipys_kind_of_error(name, given, cause):
    with pytest.raises(Exception) as theirs:
        getattr(scipys, name)(np.ones((4, 5)), **given)
    with pytest.raises(theirs.type, match=cause):
        getattr(ndimage, name)(np.ones((4, 5)), **given)


def test_a_meta_tensor_gives_the_results_shape():
    result = ndimage.correlate(torch.empty(4, 5, device="meta"), np.eye(3), output=np.float64)
    assert (result.is_meta, result.shape, result.dtype) == (True, (4, 5), torch.float64)
