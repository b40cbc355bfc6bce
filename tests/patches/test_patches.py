"""`unfold` and `fold` by each algorithm, against the float64 reference."""

from functools import partial

import pytest
import torch

import convolt
from convolt.core.geometry import PADDING_MODES
from convolt.patches import reference
from sliding.window_cases import ORDERS, Case, assert_near, assert_nonfinite_alike, laid_out

CASES = {
    "several tiles": Case((2, 5, 13, 19), 3, before=1),
    "1-D": Case((2, 3, 50), 4, 3, before=3, after=0, dilation=2, flip=True),
    "3-D": Case((1, 8, 4, 5, 6), (2, 3, 2), (1, 2, 3), before=(1, 0, 1)),
    "tiles the image": Case((2, 3, 16, 24), 8, 8),
    "tiles a padded image": Case((2, 3, 7, 9), (2, 4), (2, 4), before=1, after=(0, 2)),
    "leaves gaps": Case((1, 2, 11, 10), 2, 3),
    "stride and dilation share a factor": Case((1, 2, 30), 5, 6, before=2, dilation=4),
    "runs of planes": Case((3, 12, 5, 5), 3),
    "runs of reflected planes": Case((2, 4, 9), 3, 2, before=1, mode="reflect", flip=True),
    "many taps": Case((1, 1, 12, 12), 9, before=2),
    **{mode: Case((1, 2, 3, 7), 3, (1, 2), (7, 1), (4, 2), mode=mode) for mode in PADDING_MODES},
}


def check(case, device, order="first"):
    window, size = case.window, case.shape[2:]
    x = laid_out(torch.randn(case.shape, device=device), order).requires_grad_()
    columns = convolt.unfold(x, **case.patch_settings)
    assert columns.is_contiguous()
    assert torch.equal(columns.double(), reference.unfold(x, window))

    grad = laid_out(torch.randn(columns.shape, device=device), order)
    total = reference.fold(grad, window, size)
    assert_near(torch.autograd.grad(columns, x, grad)[0], total)
    counts = reference.fold(torch.ones_like(grad), window, size).clamp(min=1)
    assert_near(convolt.fold(grad, size, **case.patch_settings, reduce="mean"), total / counts)


@pytest.mark.parametrize("name", CASES)
def test_case(name, algorithm, device):
    check(CASES[name], device)


@pytest.mark.parametrize("order", ORDERS[1:])
@pytest.mark.parametrize("name", ["3-D", "tiles the image", "reflect"])
def test_other_memory_orders(name, order, algorithm, device):
    check(CASES[name], device, order)


@pytest.mark.parametrize("seed", range(30))
def test_random_windows(seed, quick_algorithm, device):
    check(Case.random(seed, pools=False), device, ORDERS[seed % 4 % 3])


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint8, torch.uint16, torch.int64, torch.uint64, torch.float8_e4m3fn),
        *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_a_mean_undoes_unfold_exactly_in_every_dtype(dtype, algorithm, device):
    values = torch.randint(1, 240, (1, 2, 5, 6), device=device)
    if dtype is torch.int64:
        values += 2**58  # more bits than float64 holds
    x = (values * (1 + 2j) if dtype.is_complex else values).to(dtype)
    columns = convolt.unfold(x, 3, padding=1)
    restored = convolt.fold(columns, (5, 6), 3, padding=1, reduce="mean")
    assert columns.dtype == restored.dtype == dtype
    assert torch.equal(restored.view(torch.uint8), x.view(torch.uint8))


def test_integer_sums_saturate_and_means_round_to_even(algorithm, device):
    columns = torch.tensor([[[100, 100, -100, 2, -2], [101, -100, 3, -1, 5]]], device=device)
    columns = columns.to(torch.int8)
    assert convolt.fold(columns, (6,), 2).tolist() == [[[100, 127, -128, 5, -3, 5]]]
    assert convolt.fold(columns, (6,), 2, reduce="mean").tolist() == [[[100, 100, -100, 2, -2, 5]]]


def test_integer_patches_keep_torchs_order(algorithm, device):
    columns = convolt.unfold(torch.arange(9, device=device).view(1, 1, 3, 3), 2)
    assert columns.tolist() == [[[0, 1, 3, 4], [1, 2, 4, 5], [3, 4, 6, 7], [4, 5, 7, 8]]]


def test_a_nan_reaches_only_its_pixel(algorithm, device):
    columns = torch.ones(1, 9, 16, device=device)
    columns[0, 4, 5] = torch.nan
    image = convolt.fold(columns, (4, 4), 3, padding=1)
    assert image.isnan().nonzero().tolist() == [[0, 0, 1, 1]]


def test_nonfinite_values_follow_the_definition(algorithm_device):
    for seed in range(10):
        case = Case.random(seed, pools=True)  # whose padding is zeros, as the kernels need
        unfold = partial(convolt.unfold, **case.patch_settings)
        assert_nonfinite_alike(
            unfold, partial(reference.unfold, window=case.window), case.shape, algorithm_device
        )


def test_a_lazy_conjugate_is_applied(algorithm, device):
    x = torch.randn(1, 1, 6, dtype=torch.complex64, device=device)
    assert torch.equal(convolt.unfold(x.conj(), 2), convolt.unfold(x, 2).conj())


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.randint(20, (1, 1, 16000, 16000), dtype=torch.uint8, device=device)
    columns = convolt.unfold(x, 3, padding=1)
    assert columns.numel() > 2**31
    assert torch.equal(columns[0, 8].view(16000, -1)[:-1, :-1], x[0, 0, 1:, 1:])
    assert torch.equal(convolt.fold(columns, x.shape[2:], 3, padding=1, reduce="mean"), x)


def test_planes_that_lie_past_32_bits(device):
    pitch = 2**29 + 64
    memory = torch.empty(5 * pitch, dtype=torch.uint8, device=device)  # few pages are touched
    x = memory.as_strided((1, 5, 5, 5), (0, pitch, 5, 1)).random_()
    window = Case(x.shape, 3, before=1).window
    assert torch.equal(convolt.unfold(x, 3, padding=1).double(), reference.unfold(x, window))
