"""The Numba kernels of patches against the float64 reference, and the calls that get them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.core import devices
from convolt.patches import reference
from patches import test_patches
from sliding.window_cases import ORDERS, Case, assert_near

cpu = pytest.importorskip("convolt.sliding.cpu")

CPU = torch.device("cpu")
PATCHES = {name: case for name, case in test_patches.CASES.items() if case.mode == "zeros"} | {
    **{f"stride {n}": Case((2, 2, 5, 150), 3, n, before=2, flip=n == 2) for n in range(1, 6)},
    "one block": Case((2, 3, 9, 9), 9, 9),
    "blocks in 1-D": Case((2, 3, 30), 10, 10),
    "blocks": Case((2, 3, 20, 32), (4, 8), (4, 8)),
    "flipped blocks": Case((2, 3, 20, 32), (4, 8), (4, 8), flip=True),
    "blocks in 3-D": Case((2, 2, 6, 6, 27), (2, 3, 9), (2, 3, 9)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", PATCHES)
def test_unfold_and_fold(name, order, numba):
    test_patches.check(PATCHES[name], CPU, order)


@pytest.mark.parametrize("seed", range(120))
def test_random_windows_and_tiles(seed, numba, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE_ELEMENTS", (3, 17, 50, 1000)[seed % 4])
    case = replace(Case.random(seed, pools=False), mode="zeros")
    test_patches.check(case, CPU, ORDERS[seed % 5 % 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_floats(dtype, numba):
    case = Case((2, 2, 5, 150), 3, 2, before=1)
    columns = torch.randn(reference.unfold(torch.empty(case.shape), case.window).shape).to(dtype)
    image = convolt.fold(columns, case.shape[2:], **case.settings)
    assert_near(image, reference.fold(columns, case.window, case.shape[2:]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64], ids=str)
def test_unfold_moves_bits(dtype, numba):
    case = PATCHES["stride 2"]
    x = torch.randint(-1, 2, case.shape).to(dtype)
    expected = reference.unfold(x, case.window).to(dtype)
    assert torch.equal(convolt.unfold(x, **case.patch_settings), expected)


def test_nonfinite_terms_reach_only_their_pixels(numba):
    columns = torch.ones(1, 9, 16)
    columns[0, 4, 4] = torch.nan  # a vector that loads the row before also holds it
    assert convolt.fold(columns, (4, 4), 3, padding=1).isnan().nonzero().tolist() == [[0, 0, 1, 0]]


def test_fold_writes_channels_last(numba):
    columns = torch.randn(2, 27, 35)
    image = convolt.fold(columns, (7, 9), 3, layout="NHWC")
    torch.testing.assert_close(image, F.fold(columns, (7, 9), 3).movedim(1, -1))


def test_any_number_of_threads_gives_the_same_bits(numba, monkeypatch):
    x = torch.randn(2, 3, 150, 131, requires_grad=True)
    runs = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(cpu, "threads_for", lambda _, threads=threads: threads)
        y = convolt.unfold(x, 3, padding=1)
        runs.append([y, *torch.autograd.grad(y, x, y.sin())])
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize("has_numba", [True, False])
def test_large_calls_get_the_kernels_if_numba_is_there(has_numba, kernels_run, monkeypatch):
    monkeypatch.setattr(devices, "has_numba", lambda: has_numba)
    x = torch.randn(2, 32, 32, 32, requires_grad=True)
    results = [library.unfold(x, 3, padding=1) for library in (convolt, F)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, y)) for y in results))
    assert kernels_run == ["unfold_tiles", "fold_tiles"] * has_numba


def test_torch_keeps_what_it_does_as_fast(kernels_run):
    x = torch.randn(2, 32, 96, 96)
    convolt.unfold(x, 16, stride=16)
    convolt.unfold(x, 2, padding=1, padding_mode="reflect")
    assert not kernels_run
