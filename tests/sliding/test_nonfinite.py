"""A NaN or Inf reaches exactly the results that it does by the definition."""

from functools import partial

import torch

import convolt
from convolt.patches import reference
from convolt.pooling.reference import max_pool, sum_pool
from sliding.window_cases import Case


def spoilt(shape):
    values = torch.randn(shape)
    places = [0, -1, *torch.randint(values.numel(), (2,)).tolist()]
    values.view(-1)[places] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan])
    return values


def assert_same(ours, definition, shape, device):
    x = spoilt(shape).requires_grad_()
    results = ours(x.to(device)).cpu(), definition(x).float()
    grad = spoilt(results[0].shape)
    found, expected = ((y, *torch.autograd.grad(y, x, grad)) for y in results)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_patches(route_device):
    for seed in range(10):
        case = Case.random(seed, pools=True)  # whose padding is zeros, as the kernels need
        unfold = partial(convolt.unfold, **case.patch_settings)
        assert_same(unfold, partial(reference.unfold, window=case.window), case.shape, route_device)


def test_max_pooling(route_device):
    for seed in range(10):
        case = Case.random(seed, pools=True)
        pool = partial(convolt.max_pool, **case.settings, dilation=case.window.dilation)
        assert_same(
            pool,
            lambda x, case=case: max_pool(x, case.window)[0],
            case.shape,
            route_device,
        )


def test_average_pooling(route_device):
    for kernel, stride, before, after in [(3, 1, 1, 2), (3, 2, 0, 1), (2, 3, 1, 0)]:
        case = Case((2, 2, 7, 9), kernel, stride, before, after)
        pool = partial(convolt.avg_pool, **case.settings, divisor_override=1)
        assert_same(pool, partial(sum_pool, window=case.window), case.shape, route_device)
