"""Linear upsampling by each algorithm, against torch's in float64 on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from convolt.upsampling import MODES, upsample
from sliding.window_cases import ORDERS, assert_near, laid_out

CASES = {
    "image": ((2, 8, 5, 7), (2, 2)),
    "unequal factors": ((1, 3, 4, 3), (4, 8)),
    "one row": ((2, 5, 1, 6), (4, 1)),
    "volume": ((1, 4, 2, 3, 4), (2, 2, 2)),
    "clip": ((2, 2, 3, 2, 5), (1, 2, 2)),
}


def by_torch(x, factors, aligns):
    return F.interpolate(x, scale_factor=factors, mode=MODES[len(factors)], align_corners=aligns)


def check(name, aligns, device, order="first", dtype=torch.float32):
    shape, factors = CASES[name]
    x = laid_out(torch.randn(shape, device=device).to(dtype), order).requires_grad_()
    exact = x.detach().to("cpu", torch.float64).requires_grad_()
    y, expected = upsample(x, factors, aligns), by_torch(exact, factors, aligns)
    assert y.stride() == by_torch(x, factors, aligns).stride()
    assert_near(y.cpu(), expected)
    grad = laid_out(torch.randn_like(y), order)
    (wanted,) = torch.autograd.grad(expected, exact, grad.to(expected))
    assert_near(torch.autograd.grad(y, x, grad)[0].cpu(), wanted)


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_case(name, aligns, algorithm, device):
    check(name, aligns, device)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_orders_and_dtypes(order, dtype, algorithm, device):
    check("image", order == "gaps", device, order, dtype)


@pytest.mark.parametrize("aligns", [False, True])
def test_a_nan_reaches_only_the_results_that_it_has_a_share_in(aligns, force, device):
    force("triton")
    spoilt = torch.zeros(1, 1, 4, 5, dtype=torch.bool)
    spoilt[..., 1, 1] = spoilt[..., 3, 4] = True
    x = torch.randn(spoilt.shape).masked_fill(spoilt, torch.nan).to(device)
    shares = by_torch(spoilt.double(), (4, 2), aligns)
    assert torch.equal(upsample(x, (4, 2), aligns).isnan().cpu(), shares > 1e-9)


def test_every_kind_of_derivative(quick_algorithm, device):
    x = torch.randn(1, 1, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    function = partial(upsample, factors=(2, 2), align_corners=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["first", "last"])
def test_the_last_sample_of_a_result_past_32_bits(order, device):
    x = laid_out(torch.randn(9, 64, 1024, 1024, dtype=torch.bfloat16, device=device), order)
    y = upsample(x.requires_grad_(), (2, 2), True)
    alone = x[-1:].detach().requires_grad_()
    expected = upsample(alone, (2, 2), True)
    assert y.numel() > 2**31 and torch.equal(y[-1:], expected)
    grads = torch.autograd.grad(y, x, y)[0][-1:], torch.autograd.grad(expected, alone, expected)[0]
    assert torch.equal(*grads)
