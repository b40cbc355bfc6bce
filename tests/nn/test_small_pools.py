"""Which small pooling layers an accelerated model leaves to torch."""

import pytest
import torch
from torch import nn

import convolt
from convolt.nn import pooling


@pytest.mark.parametrize(
    ("norms", "fuse", "is_ours"), [(8, True, True), (7, True, False), (8, False, False)]
)
def test_a_max_pool_trains_on_ours_where_norms_repay_it(norms, fuse, is_ours, device, monkeypatch):
    monkeypatch.setattr(pooling, "may_leave", lambda _: True)  # as on a GPU
    pool = nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(pool, nn.Conv2d(2, 2, 1), *(nn.BatchNorm2d(2) for _ in range(norms)))
    convolt.accelerate(model, fuse=fuse)
    x = torch.randn(2, 2, 9, 9, device=device, requires_grad=True)
    assert pooling.is_small_pool(pool, x.detach())
    with torch.no_grad():
        pool(x)  # which must not decide for training too
    assert pooling.is_small_pool(pool, x) != is_ours
    found, want = pool(x), nn.functional.max_pool2d(x, 3, 2, 1)
    if device.type == "cuda":  # on a CPU, our function itself leaves small calls to torch
        assert (found.grad_fn.name() != want.grad_fn.name()) == is_ours
    torch.testing.assert_close(*(torch.autograd.grad(y, x, y) for y in (found, want)))
    assert vars(convolt.restore(model)[0]).keys() == vars(nn.MaxPool2d(1)).keys()
