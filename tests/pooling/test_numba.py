"""Max pooling's Numba kernels against the float64 reference, and the calls that get them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.core import devices
from convolt.pooling.reference import max_pool
from pooling import test_pooling
from sliding.window_cases import ORDERS, Case, laid_out

cpu = pytest.importorskip("convolt.sliding.cpu")

CPU = torch.device("cpu")
POOLS = {name: case for name, case in test_pooling.CASES.items() if name != "over 256 taps"} | {
    "planes that take turns, and a rest": Case((1, 11, 6, 7), 5, 1, before=2),
    "slabs that take turns": Case((1, 2, 19, 4, 5), 3, (2, 1, 1), before=1),
    "256 taps": Case((1, 2, 33, 50), 16, (16, 2)),
    **{f"stride {n}": Case((2, 2, 5, 150), 3, n, before=1) for n in range(1, 6)},
}


def check_pool(case, order="first", dtype=torch.float32):
    values = torch.randint(-4, 0, case.shape).to(dtype)  # so that most windows hold a tie
    chance = torch.rand(case.shape)
    values[chance < 0.2], values[chance > 0.98] = -torch.inf, torch.nan
    x, exact = laid_out(values, order).requires_grad_(), values.double().clone().requires_grad_()
    settings = case.settings | {"dilation": case.window.dilation}
    maxima, indices = convolt.max_pool(x, **settings, return_indices=True)
    expected, places = max_pool(exact, case.window)
    assert torch.equal(indices, places)
    for found in (maxima, convolt.max_pool(x.detach(), **settings)):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=0, equal_nan=True)
    test_pooling.assert_same_gradient(maxima, x, expected, exact, order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", POOLS)
def test_max_pool(name, order, numba):
    check_pool(POOLS[name], order)


@pytest.mark.parametrize("seed", range(120))
def test_random_windows_and_tiles(seed, numba, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE_ELEMENTS", (3, 17, 50, 1000)[seed % 4])
    case = Case.random(seed, pools=True)
    size = [n + d for n, d in zip(case.shape[2:], case.dilation, strict=True)]  # no window misses
    size[-1] += seed % 7 * 9
    check_pool(replace(case, shape=(*case.shape[:2], *size)), ORDERS[seed % 5 % 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_floats(dtype, numba):
    check_pool(POOLS["stride 2"], dtype=dtype)


def test_an_infinite_gradient_reaches_only_the_argmax(numba):
    test_pooling.test_an_infinite_gradient_reaches_only_the_argmax(numba, CPU)


def test_ceil_mode_and_an_expanded_gradient(numba):
    x = torch.randn(2, 3, 8, 38, requires_grad=True)
    results = [library.max_pool2d(x, 3, 2, 0, 1, True) for library in (convolt, F)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


def test_any_number_of_threads_gives_the_same_bits(numba, monkeypatch):
    x = torch.randn(2, 3, 150, 131, requires_grad=True)
    runs = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(cpu, "threads_for", lambda _, threads=threads: threads)
        y = convolt.max_pool(x, 3, 1, 1)
        runs.append([y, *torch.autograd.grad(y, x, y.sin())])
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize("has_numba", [True, False])
def test_large_calls_get_the_kernels_if_numba_is_there(has_numba, kernels_run, monkeypatch):
    monkeypatch.setattr(devices, "has_numba", lambda: has_numba)
    x = torch.randn(2, 32, 64, 64, requires_grad=True)
    results = [library.max_pool2d(x, 3, 2, 1) for library in (convolt, F)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, y)) for y in results))
    assert kernels_run == ["search", "scatter"] * has_numba


def test_torch_keeps_what_it_does_as_fast(kernels_run):
    x = torch.randn(2, 32, 96, 96)
    convolt.max_pool(laid_out(x, "last"), 3, 2)
    convolt.max_pool(x[:1, :1], 3, 2)
    convolt.max_pool(x, 8)
    convolt.max_pool(x.flatten(2), 3, 2)
    assert convolt.max_pool(x[:0], 3, 2).shape == (0, 32, 47, 47)
    program = torch.export.export(convolt.nn.MaxPool2d(3, 2), (x,))
    assert "convolt" not in str(program.graph) and not kernels_run


def test_autocast_still_widens_a_volume(kernels_run):
    x = torch.randn(1, 16, 32, 32, 32).bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(convolt.max_pool3d(x, 2), F.max_pool3d(x, 2))
