"""Bool, and the integers that no kernel reads itself."""

import itertools

import numpy as np
import pytest
import torch

import convolt
from convolt.filters.problem import CONVERTED_DTYPES
from convolution.api.checks import raises
from filters.filter_checks import assert_matches, blurred, expected

WIDE = [np.uint32, np.int64, np.uint64]


def on(device, array):
    return torch.from_numpy(array).to(device)


@pytest.mark.parametrize("dtype", WIDE)
def test_sums_are_exact_and_saturate(dtype, on_each_algorithm):
    limits = np.iinfo(dtype)
    step = max((limits.max + 1) >> 50, 1)  # so that float64 holds every sum
    top = limits.max + 1 - step
    values = [0, 3, 2**31 + 1, 5, 0, top // step // 2 * step, top, top, 0, limits.min, 0, top, 0]
    exact = [2 * b - a for a, b in itertools.pairwise([0, *values])]
    found = convolt.separable_filter(
        on(on_each_algorithm, np.array(values, dtype)), [-1, 2], padding_mode="zeros"
    )
    assert found.cpu().numpy().dtype == dtype
    assert found.cpu().tolist() == [min(max(each, limits.min), limits.max) for each in exact]


@pytest.mark.parametrize("dtype", CONVERTED_DTYPES, ids=str)
def test_results_round_to_even_and_take_nan_as_zero(dtype, on_each_algorithm):
    values = [0.5, 0.75, 1.5, 2.5, torch.nan, torch.inf, -torch.inf]
    x = torch.tensor(values, dtype=torch.float64, device=on_each_algorithm)
    found = convolt.separable_filter(x, [1], out_dtype=dtype).cpu().tolist()
    if dtype is torch.bool:
        assert found == [False, True, True, True, False, True, False]
    else:
        assert found == [0, 1, 2, 2, 0, torch.iinfo(dtype).max, torch.iinfo(dtype).min]


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_a_list_of_any_sizes_and_strides(dtype, on_each_algorithm):
    whole = np.random.default_rng(0).integers(2 if dtype is bool else 2**33, size=(7, 9))
    whole = on(on_each_algorithm, whole.astype(dtype))
    samples, sigmas = [whole[:4, ::2], whole[:0], whole.T], [[0.7], [1.0], [1.2]]
    results = convolt.gaussian_blur(samples, sigma=sigmas)
    for sample, (sigma,), result in zip(samples, sigmas, results, strict=True):
        assert (result.dtype, result.shape) == (sample.dtype, sample.shape)
        if sample.numel():
            exact = blurred(sample, "HW", [sigma] * 2)
            assert torch.equal(result.cpu(), exact > 0.5 if dtype is bool else exact.round().long())


@pytest.mark.usefixtures("on_a_quick_algorithm")
@pytest.mark.parametrize("dtype", [bool, *WIDE])
def test_arrays_in_place_and_in_several_terms(dtype):
    array = np.random.default_rng(0).integers(2 if dtype is bool else 2**30, size=(5, 6))
    array = array.astype(dtype)
    terms = [[1, -2, 1], [1]], [[1], [1, -2, 1]]
    exact = sum(expected(torch.from_numpy(array), "HW", windows) for windows in terms)
    assert convolt.laplacian(array, 3, 1, out_dtype=int).tolist() == exact.tolist()
    soft = convolt.gaussian_blur(array, 3)
    assert convolt.gaussian_blur(array, 3, out=array) is array
    assert soft.dtype == dtype and np.array_equal(array, soft)


@pytest.mark.usefixtures("on_a_quick_algorithm")
def test_any_byte_but_zero_is_true():
    mask = np.array([0, 255, 1], np.uint8).view(bool)  # as Pillow makes them
    assert convolt.separable_filter(mask, [1], out_dtype=np.float32).tolist() == [0, 1, 1]


@pytest.mark.usefixtures("on_a_quick_algorithm")
@pytest.mark.parametrize("dtype", [bool, np.uint16, *WIDE])
def test_windows_of_any_integers(dtype):
    image, windows = torch.rand(4, 5), [np.array([1, 0, 1], dtype), np.array([1, 1], dtype)]
    assert_matches(convolt.separable_filter(image, windows), expected(image, "HW", windows))


def test_the_operator_takes_them_and_sigma_has_a_gradient(on_a_quick_algorithm):
    x = torch.randint(1000, (2, 5, 6), device=on_a_quick_algorithm)

    def loss(sigma, image):
        return convolt.gaussian_blur(image, 5, sigma, out_dtype=torch.float64).square().sum()

    slopes = torch.vmap(torch.func.grad(loss), (None, 0))
    sigma = torch.tensor(1.1, dtype=torch.float64)
    torch.testing.assert_close(slopes(sigma, x), slopes(sigma, x.double()))


def test_the_copies_count_as_workspace(on_a_quick_algorithm):
    x = torch.ones(40, 50, dtype=torch.int64, device=on_a_quick_algorithm)
    plain = convolt.plan(convolt.gaussian_blur, x.double(), 3).workspace_bytes
    plan = convolt.plan(convolt.gaussian_blur, x, 3)
    assert plan.workspace_bytes >= plain + 2 * x.nbytes
    assert torch.equal(plan(x), x)
    with convolt.options(workspace_limit=plain + 1), raises(ValueError, "workspace_limit"):
        convolt.gaussian_blur(x, 3)
