"""`to_channels_last` and `to_channels_first`."""

import pytest
import torch

import convolt
from convolt.memory_order import algorithms
from convolution.api.checks import channels_last

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def assert_round_trip(x):
    last = convolt.to_channels_last(x)
    first = convolt.to_channels_first(last)
    assert last.movedim(1, -1).is_contiguous()
    assert first.is_contiguous()
    assert last.dtype == first.dtype == x.dtype
    assert torch.equal(last, x)
    assert torch.equal(first, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_element_size(dtype, device):
    assert_round_trip(torch.randint(0, 100, (4, 72, 53, 56), device=device).to(dtype))


@pytest.mark.parametrize(
    "shape", [(3, 4), (2, 3, 5), (2, 3, 4, 5, 6), (2, 3, 2, 4, 2, 3), (0, 3, 4), (2, 3, 0)], ids=str
)
def test_every_rank(shape, device):
    assert_round_trip(torch.randn(shape, device=device))


def test_any_strides(device):
    x = torch.randn(3, 6, 9, 8, device=device)
    for view in (x[::2, 1:5, :, 1::3], x.permute(3, 2, 0, 1), x[:, :1].expand(3, 4, 9, 8)):
        assert_round_trip(view)
    assert_round_trip(torch.complex(x, x).conj())
    assert_round_trip(torch.complex(x, x).conj().imag)


def test_nothing_is_copied_if_the_order_is_right(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    last, vector = channels_last(x), x[0, 0, 0]
    assert convolt.to_channels_first(x) is x
    assert convolt.to_channels_last(last) is last
    assert convolt.to_channels_last(vector) is vector


def test_the_order_of_one_channel_reaches_the_next_convolution():
    x, w = torch.randn(2, 1, 5, 5), torch.randn(4, 1, 3, 3)
    last = convolt.to_channels_last(x)
    assert last.data_ptr() == x.data_ptr()
    assert convolt.conv(last, w).stride(1) == 1
    assert convolt.conv(convolt.to_channels_first(last), w).is_contiguous()


def test_derivatives_and_transforms(device):
    def squared(x):
        return convolt.to_channels_first(convolt.to_channels_last(x) ** 2)

    x = torch.randn(2, 3, 4, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(squared, x, check_forward_ad=True, check_batched_grad=True)
    stack = torch.randn(2, 5, 3, 4, device=device)
    assert torch.equal(torch.vmap(squared, in_dims=1, out_dims=1)(stack), stack**2)
    hessian = torch.func.jacfwd(torch.func.jacfwd(lambda x: squared(x).sum()))(x)
    torch.testing.assert_close(hessian.reshape(24, 24), 2 * torch.eye(24).to(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 37, 5, 7), (2, 150, 3, 11, 17)], ids=str)
def test_the_numba_kernel(shape, dtype, monkeypatch, fresh_plans):
    cpu = pytest.importorskip("convolt.memory_order.cpu")
    monkeypatch.setattr(algorithms, "_LEAST_CPU_BYTES", 0)
    monkeypatch.setattr(cpu, "threads_for", lambda _: 3)
    x = torch.randint(256, (1 + torch.Size(shape).numel(),)).to(dtype)[1:].view(shape)  # misaligned
    assert_round_trip(x)
    last = channels_last(x)
    plans = convolt.plan(convolt.to_channels_last, x), convolt.plan(convolt.to_channels_first, last)
    assert {plan.algorithm for plan in plans} == {"numba"}
    for other in (x[:, :3], x[..., ::2], x.conj()):
        assert torch.equal(convolt.to_channels_last(other), other)
