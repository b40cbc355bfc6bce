"""Pooling by each algorithm, against the float64 reference and torch."""

import itertools
from dataclasses import replace
from fractions import Fraction
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.pooling.reference import max_pool, sum_pool
from sliding.test_compiling import build
from sliding.window_cases import ORDERS, Case, assert_near, assert_nonfinite_alike, laid_out

CASES = {
    "stem": Case((2, 8, 14, 18), 3, 2, before=1),
    "odd sizes": Case((1, 5, 13, 11), 2, 2),
    "1-D": Case((2, 3, 150), 4, 3, before=3, after=0),
    "3-D": Case((1, 8, 5, 6, 8), (1, 3, 3), 2, before=(0, 1, 1)),
    "many windows over a pixel": Case((1, 4, 7, 8), 5, 1, before=2),
    "wide stride": Case((1, 2, 20, 21), (3, 6), 5, before=(0, 2)),
    "over 256 taps": Case((1, 2, 17, 33), 17, 16),
    "windows far apart": Case((2, 3, 13, 19), (5, 9), (4, 8), before=(2, 1)),
    "the whole image": Case((2, 3, 9, 10), (9, 10)),
    "dilated": Case((1, 3, 9, 12), 3, (1, 2), before=(2, 3), after=1, dilation=(2, 3)),
}


def check(case, device, order="first", dtype=torch.float32):
    # Few levels, so that most windows hold a tie.
    x = laid_out(torch.randint(-4, 0, case.shape, device=device).to(dtype), order).requires_grad_()
    exact = x.detach().double().requires_grad_()
    settings = case.settings | {"dilation": case.window.dilation}
    maxima, indices = convolt.max_pool(x, **settings, return_indices=True)
    expected, places = max_pool(exact, case.window)
    assert torch.equal(maxima.double(), expected) and torch.equal(indices, places)
    assert torch.equal(convolt.max_pool(x.detach(), **settings), maxima)
    assert_same_gradient(maxima, x, expected, exact, order)

    window = replace(case, dilation=1).window
    if all(
        max(*pad) < k for k, *pad in zip(window.kernel, window.before, window.after, strict=True)
    ):
        means = convolt.avg_pool(x, **case.settings, count_include_pad=False)
        counts = sum_pool(torch.ones_like(exact), window)
        expected = sum_pool(exact, window) / counts
        assert_near(means, expected)
        assert_same_gradient(means, x, expected, exact, order)


def assert_same_gradient(result, x, expected, exact, order):
    grad = laid_out(torch.randn(result.shape, device=x.device).to(x.dtype), order)
    (found,) = torch.autograd.grad(result, x, grad)
    assert_near(found, torch.autograd.grad(expected, exact, grad.double())[0])


@pytest.mark.parametrize("name", CASES)
def test_case(name, algorithm, device):
    check(CASES[name], device)


@pytest.mark.parametrize("order", ORDERS[1:])
@pytest.mark.parametrize("name", ["stem", "many windows over a pixel"])
def test_other_memory_orders(name, order, algorithm, device):
    check(CASES[name], device, order)


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_each_float(dtype, order, algorithm, device):
    check(CASES["stem"], device, order, dtype)


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(seed, quick_algorithm, device):
    check(Case.random(seed, pools=True), device, ORDERS[seed % 3])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64], ids=str)
def test_padding_never_wins_over_the_lowest_integer(dtype, algorithm, device):
    lowest = 0 if dtype is torch.bool else torch.iinfo(dtype).min
    x = torch.tensor([[[lowest, lowest, lowest, 1]]], device=device).to(dtype)
    maxima, indices = convolt.max_pool(x, 3, 2, 1, return_indices=True)
    assert maxima.tolist() == [[[lowest, 1]]] and indices.tolist() == [[[0, 3]]]


def test_integer_means_round_to_even(algorithm, device):
    x = torch.tensor([[[1, 2, 2, 3, -2, -3, 127, 127]]], dtype=torch.int8, device=device)
    assert convolt.avg_pool(x, 2).tolist() == [[[2, 2, -2, 127]]]
    assert convolt.avg_pool(x, 2, divisor_override=-1).tolist() == [[[-3, -5, 5, -128]]]


@pytest.mark.parametrize("divisor", [None, -7])
def test_means_of_int64_do_not_overflow(divisor, device):
    values = [2**63 - 1] * 4 + [-(2**63)] * 4 + torch.randint(-(2**63), 2**63 - 1, (60,)).tolist()
    x = torch.tensor([[values]], device=device)
    sums = [sum(values[first : first + 4]) for first in range(len(values) - 3)]
    means = convolt.avg_pool(x, 4, 1, divisor_override=divisor)
    assert means.flatten().tolist() == [round(Fraction(each, divisor or 4)) for each in sums]
    assert torch.equal(convolt.fold(convolt.unfold(x, 4), x.shape[2:], 4, reduce="mean"), x)


@pytest.mark.parametrize("window", [(3, 2, 1), (7, 8, 2)], ids=str)
def test_nonfinite_values_win_as_in_torch(window, algorithm, device):
    x = torch.randn(1, 2, 11, 11)
    x[0, 0, 2, 2] = x[0, 0, 2, 3] = torch.nan
    x[0, 1, :5] = -torch.inf
    expected = F.max_pool2d(x, *window, return_indices=True)
    found = convolt.max_pool2d(x.to(device), *window, return_indices=True)
    found += (convolt.max_pool2d(x.to(device), *window),)
    torch.testing.assert_close(found, (*expected, expected[0]), equal_nan=True, check_device=False)


def test_an_infinite_gradient_reaches_only_the_argmax(algorithm, device):
    x = torch.randn(1, 1, 6, 6, device=device, requires_grad=True)
    y = convolt.max_pool(x, 3, 2, 1)
    grad = torch.ones_like(y)
    grad[0, 0, 1, 1] = torch.inf
    assert (~torch.autograd.grad(y, x, grad)[0].isfinite()).sum() == 1


def test_nonfinite_maxima_follow_the_definition(algorithm_device):
    for seed in range(10):
        case = Case.random(seed, pools=True)
        pool = partial(convolt.max_pool, **case.settings, dilation=case.window.dilation)
        assert_nonfinite_alike(
            pool, lambda x, case=case: max_pool(x, case.window)[0], case.shape, algorithm_device
        )


def test_nonfinite_means_follow_the_definition(algorithm_device):
    for kernel, stride, before, after in [(3, 1, 1, 2), (3, 2, 0, 1), (2, 3, 1, 0)]:
        case = Case((2, 2, 7, 9), kernel, stride, before, after)
        pool = partial(convolt.avg_pool, **case.settings, divisor_override=1)
        assert_nonfinite_alike(
            pool, partial(sum_pool, window=case.window), case.shape, algorithm_device
        )


@pytest.mark.parametrize("counts_padding", [True, False])
def test_ceil_mode_matches_torch(counts_padding, algorithm, device):
    for size, (kernel, stride, padding) in itertools.product(
        (2, 5, 6), ((3, 2, 1), (2, 3, 1), (3, 2, 0))
    ):
        x = torch.randn(1, 2, size, 7, device=device, requires_grad=True)
        results = []
        for library in (convolt, F):
            means = library.avg_pool2d(x, kernel, stride, padding, True, counts_padding)
            maxima = library.max_pool2d(x, kernel, stride, padding, 1, True)
            results.append((means, maxima, torch.autograd.grad((means * maxima).sum(), x)))
        torch.testing.assert_close(*results)


def test_same_padding_puts_the_odd_pixel_after(algorithm, device):
    x = -torch.arange(1.0, 7.0, device=device).view(1, 1, 6)
    assert convolt.max_pool(x.flip(2), 3, 2, "same").tolist() == [[[-4, -2, -1]]]
    assert convolt.avg_pool(x, 3, 2, "same", count_include_pad=False).tolist() == [[[-2, -4, -5.5]]]


def test_training_keeps_one_byte_for_each_window(quick_algorithm, device):
    saved = []
    x = torch.randn(2, 8, 17, 17, 17, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = convolt.max_pool3d(x, 3, 2, 1)
    assert [tensor.nbytes for tensor in saved] == [y.numel()]
    grad = torch.randn_like(y)
    runs = [torch.autograd.grad(y, x, grad, retain_graph=True)[0] for _ in range(5)]
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.zeros(3, 4, 14000, 14000, dtype=torch.float16, device=device)
    x[-1, -1].normal_()
    results = []
    for image in (x.requires_grad_(), x[-1:, -1:].detach().requires_grad_()):
        y = convolt.max_pool(image, 3, 2, 1)
        results.append([each[-1, -1].clone() for each in (y, *torch.autograd.grad(y, image, y))])
    assert all(map(torch.equal, *results))


def test_planes_that_lie_past_32_bits(device):
    pitch = 2**29 + 64
    memory = torch.empty(5 * pitch, dtype=torch.uint8, device=device)  # few pages are touched
    x = memory.as_strided((1, 5, 5, 5), (0, pitch, 5, 1)).random_()
    window = Case(x.shape, 3, before=1).window
    assert torch.equal(convolt.max_pool(x, 3, 1, 1).double(), max_pool(x, window)[0])


@pytest.mark.parametrize("channels_last", [False, True])
def test_global_pooling_has_one_kernel_for_all_sizes(channels_last):
    cases = [Case((4, 64, side, side + 1), (side, side + 1)) for side in range(9, 40)]
    assert len({build("average", case, channels_last) for case in cases}) == 1
