"""The CPU's kernels against the float64 reference, and the calls that get them by default."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.core.devices import Device
from convolt.memory_order import algorithms as copies
from convolt.patches import reference
from convolt.pooling.reference import max_pool
from patches import test_patches
from pooling import test_pooling
from sliding.window_cases import ORDERS, Case, assert_near, laid_out

pytest.importorskip("numba")

from convolt.core import devices, plans
from convolt.memory_order import cpu as numba_reorder
from convolt.pooling import algorithms as pooling
from convolt.sliding import cpu

CPU = torch.device("cpu")
POOLS = {name: case for name, case in test_pooling.CASES.items() if name != "over 256 taps"} | {
    "planes that take turns, and a rest": Case((1, 11, 6, 7), 5, 1, before=2),
    "slabs that take turns": Case((1, 2, 19, 4, 5), 3, (2, 1, 1), before=1),
    "256 taps": Case((1, 2, 33, 50), 16, (16, 2)),
    **{f"stride {n}": Case((2, 2, 5, 150), 3, n, before=1) for n in range(1, 6)},
}
PATCHES = {name: case for name, case in test_patches.CASES.items() if case.mode == "zeros"} | {
    **{f"stride {n}": Case((2, 2, 5, 150), 3, n, before=2, flip=n == 2) for n in range(1, 6)},
    "one block": Case((2, 3, 9, 9), 9, 9),
    "blocks in 1-D": Case((2, 3, 30), 10, 10),
    "blocks": Case((2, 3, 20, 32), (4, 8), (4, 8)),
    "flipped blocks": Case((2, 3, 20, 32), (4, 8), (4, 8), flip=True),
    "blocks in 3-D": Case((2, 2, 6, 6, 27), (2, 3, 9), (2, 3, 9)),
}


def check_pool(case, order="first", dtype=torch.float32):
    values = torch.randint(-4, 0, case.shape).to(dtype)  # so that most windows hold a tie
    chance = torch.rand(case.shape)
    values[chance < 0.2], values[chance > 0.98] = -torch.inf, torch.nan
    x, exact = laid_out(values, order).requires_grad_(), values.double().clone().requires_grad_()
    settings = case.settings | {"dilation": case.window.dilation}
    maxima, indices = convolt.max_pool(x, **settings, return_indices=True)
    expected, cells = max_pool(exact, case.window)
    assert torch.equal(indices, cells)
    for found in (maxima, convolt.max_pool(x.detach(), **settings)):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=0, equal_nan=True)
    test_pooling.assert_same_gradient(maxima, x, expected, exact, order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", POOLS)
def test_max_pool(name, order, numba):
    check_pool(POOLS[name], order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", PATCHES)
def test_unfold_and_fold(name, order, numba):
    test_patches.check(PATCHES[name], CPU, order)


@pytest.mark.parametrize("seed", range(120))
def test_random_windows_and_tiles(seed, numba, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE_CELLS", (3, 17, 50, 1000)[seed % 4])
    order = ORDERS[seed % 5 % 3]
    test_patches.check(replace(Case.random(seed, pools=False), mode="zeros"), CPU, order)
    case = Case.random(seed, pools=True)
    size = [n + d for n, d in zip(case.shape[2:], case.dilation, strict=True)]  # no window misses
    size[-1] += seed % 7 * 9
    check_pool(replace(case, shape=(*case.shape[:2], *size)), order)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_floats(dtype, numba):
    case = POOLS["stride 2"]
    check_pool(case, dtype=dtype)
    columns = torch.randn(reference.unfold(torch.empty(case.shape), case.window).shape).to(dtype)
    image = convolt.fold(columns, case.shape[2:], **case.settings)
    assert_near(image, reference.fold(columns, case.window, case.shape[2:]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64], ids=str)
def test_unfold_moves_bits(dtype, numba):
    case = PATCHES["stride 2"]
    x = torch.randint(-1, 2, case.shape).to(dtype)
    expected = reference.unfold(x, case.window).to(dtype)
    assert torch.equal(convolt.unfold(x, **case.patch_settings), expected)


def test_nonfinite_terms_reach_only_their_cells(numba):
    columns = torch.ones(1, 9, 16)
    columns[0, 4, 4] = torch.nan  # a vector that loads the row before also holds it
    assert convolt.fold(columns, (4, 4), 3, padding=1).isnan().nonzero().tolist() == [[0, 0, 1, 0]]
    test_pooling.test_an_infinite_gradient_reaches_only_the_winner(numba, CPU)


def test_ceil_mode_and_an_expanded_gradient(numba):
    x = torch.randn(2, 3, 8, 38, requires_grad=True)
    results = [library.max_pool2d(x, 3, 2, 0, 1, True) for library in (convolt, F)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


def test_fold_writes_channels_last(numba):
    columns = torch.randn(2, 27, 35)
    image = convolt.fold(columns, (7, 9), 3, layout="NHWC")
    torch.testing.assert_close(image, F.fold(columns, (7, 9), 3).movedim(1, -1))


def test_any_number_of_threads_gives_the_same_bits(numba, monkeypatch):
    x = torch.randn(2, 3, 150, 131, requires_grad=True)
    runs = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(cpu, "threads_for", lambda _, threads=threads: threads)
        results = convolt.unfold(x, 3, padding=1), convolt.max_pool(x, 3, 1, 1)
        runs.append([*results, *[torch.autograd.grad(y, x, y.sin())[0] for y in results]])
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.fixture
def kernels_run(monkeypatch, fresh_plans):
    """The names of the kernels that the default rules launch, on a CPU that interprets nothing."""
    names, launch = [], cpu.launch
    for module in (plans, pooling):
        monkeypatch.setattr(module, "describe", lambda device: Device(device, device.type))
    monkeypatch.setattr(
        cpu, "launch", lambda f, *a, **k: names.append(f.__name__) or launch(f, *a, **k)
    )
    pooling.beats_torch_on_cpu.cache_clear()
    yield names
    pooling.beats_torch_on_cpu.cache_clear()


def train_and_fold():
    x = torch.randn(2, 32, 64, 64, requires_grad=True)
    results = []
    for library in (convolt, F):
        pooled = library.max_pool2d(x, 3, 2, 1)
        columns = library.unfold(pooled, 3, padding=1)
        results.append((pooled, columns, torch.autograd.grad(columns, x, columns)))
    torch.testing.assert_close(*results)


def test_large_calls_get_the_kernels(kernels_run):
    train_and_fold()
    assert kernels_run == ["search", "unfold_tiles", "fold_tiles", "scatter"]


def test_without_numba_torch_runs(kernels_run, monkeypatch):
    monkeypatch.setattr(devices, "has_numba", lambda: False)
    train_and_fold()
    assert not kernels_run


def test_torch_keeps_what_it_does_as_fast(kernels_run):
    x = torch.randn(2, 32, 96, 96)
    convolt.max_pool(laid_out(x, "last"), 3, 2)
    convolt.max_pool(x[:1, :1], 3, 2)
    convolt.max_pool(x, 8)
    convolt.max_pool(x.flatten(2), 3, 2)
    convolt.unfold(x, 16, stride=16)
    convolt.unfold(x, 2, padding=1, padding_mode="reflect")
    assert convolt.max_pool(x[:0], 3, 2).shape == (0, 32, 47, 47)
    program = torch.export.export(convolt.nn.MaxPool2d(3, 2), (x,))
    assert "convolt" not in str(program.graph) and not kernels_run


def test_autocast_still_widens_a_volume(kernels_run):
    x = torch.randn(1, 16, 32, 32, 32).bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(convolt.max_pool3d(x, 2), F.max_pool3d(x, 2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 37, 5, 7), (2, 150, 3, 11, 17)], ids=str)
def test_layout_changes(shape, dtype, monkeypatch):
    monkeypatch.setattr(copies, "_LEAST_CPU_BYTES", 0)
    monkeypatch.setattr(numba_reorder, "threads_for", lambda _: 3)
    x = torch.randint(256, (1 + torch.Size(shape).numel(),)).to(dtype)[1:].view(shape)  # misaligned
    last = convolt.to_channels_last(x)
    first = convolt.to_channels_first(last)
    assert last.movedim(1, -1).is_contiguous() and first.is_contiguous()
    assert torch.equal(last, x) and torch.equal(first, x)
    plans = convolt.plan(convolt.to_channels_last, x), convolt.plan(convolt.to_channels_first, last)
    assert {plan.algorithm for plan in plans} == {"numba"}
    for other in (x[:, :3], x[..., ::2], x.conj()):
        assert torch.equal(convolt.to_channels_last(other), other)
