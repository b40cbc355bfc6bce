"""Offsets past 2**31, and repeated bits."""

import threading

import pytest
import torch

import convolt

pytestmark = pytest.mark.gpu

# A group's share of 64 channels that suits each algorithm.
GROUP_CHANNELS = {
    "implicit_gemm": 64,
    "block_diagonal": 4,
    "strip_gemm": 4,
    "depthwise": 1,
    "banded": 1,
}


@pytest.fixture
def huge(request, device):
    """Five samples of more than 2**29 elements. Only the last, past 2**31, is not zero."""
    x = torch.zeros(5, 64, 2900, 2896, dtype=torch.bfloat16, device=device)
    x[-1].normal_()
    return convolt.to_channels_last(x) if request.param == "last" else x


@pytest.mark.parametrize("huge", ["first", "last"], indirect=True)
def test_the_last_sample_of_a_huge_batch_gives_what_it_gives_alone(huge):
    assert huge[-1].storage_offset() > 2**31 and huge[-1].any()

    def passes(x, w):
        settings = {"padding": 1, "groups": 64 // w.shape[1]}
        return (
            convolt.conv(x, w, **settings)[-1, :, -8:].clone(),
            convolt.conv_transpose(x, w, **settings)[-1, :, -8:].clone(),
            convolt.grad.conv_weight(x, w.shape, x, **settings) / 2**12,
        )

    algorithms = ["implicit_gemm", "block_diagonal", "depthwise"]  # bands would need 23 GB
    for algorithm in algorithms + ["strip_gemm"] * huge.is_contiguous():
        channels = GROUP_CHANNELS[algorithm]
        w = torch.randn(64, channels, 3, 3, dtype=huge.dtype, device=huge.device)
        w /= 3 * channels**0.5
        with convolt.options(algorithm=algorithm):
            whole, alone = passes(huge, w), passes(huge[-1:], w)
        torch.testing.assert_close({algorithm: whole}, {algorithm: alone}, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("algorithm", GROUP_CHANNELS)
def test_gradients_have_the_same_bits_on_every_run(algorithm, order, device):
    x, grad = torch.randn(2, 32, 64, 56, 56, dtype=torch.float16, device=device)
    x = x.contiguous(memory_format=order).requires_grad_()
    w = x.new_empty(64, GROUP_CHANNELS[algorithm], 3, 3).normal_().requires_grad_()
    bias = x.new_zeros(64).requires_grad_()
    with convolt.options(algorithm=algorithm):
        y = convolt.conv(x, w, bias, padding=1, groups=64 // w.shape[1])
    runs = [torch.autograd.grad(y, (x, w, bias), grad, retain_graph=True) for _ in range(20)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_a_thread_that_has_not_used_the_gpu_can_launch(device):
    x = torch.randn(2, 32, 16, 16, dtype=torch.float16, device=device)
    w = torch.randn(32, 32, 3, 3, dtype=torch.float16, device=device)
    results = []

    def run():
        with convolt.options(algorithm="implicit_gemm"):
            results.append(convolt.conv(x, w))

    run()
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert torch.equal(*results)


@pytest.mark.parametrize("order", [convolt.to_channels_first, convolt.to_channels_last])
def test_a_large_float32_layer_rounds_its_operands_to_tf32(order, device, monkeypatch):
    """Left to truncate these positive operands, the tensor cores would be off by 7e-4."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    x = order(torch.rand(2, 128, 256, 256, device=device))
    w, bias = torch.rand(128, 128, 3, 3, device=device), torch.rand(128, device=device)
    exact = torch.conv2d(x.double(), w.double(), bias.double(), padding=1)
    with convolt.options(algorithm="implicit_gemm"):
        ours = convolt.conv2d(x, w, bias, padding=1)
    assert torch.dist(ours, exact) < 1e-4 * exact.norm()
