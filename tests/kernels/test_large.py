"""Offsets past 2**31, and repeated bits."""

import threading

import pytest
import torch

import convolt
from kernels.kernel_cases import Case

pytestmark = pytest.mark.gpu


@pytest.fixture
def huge(request, device):
    """Five samples of more than 2**29 elements. Only the last, past 2**31, is not zero."""
    x = torch.zeros(5, 64, 2900, 2896, dtype=torch.bfloat16, device=device)
    x[-1].normal_()
    yield convolt.to_channels_last(x) if request.param == "last" else x
    del x
    torch.cuda.empty_cache()  # other test processes share the GPU


@pytest.mark.parametrize("huge", ["first", "last"], indirect=True)
def test_the_last_sample_of_a_huge_batch_gives_what_it_gives_alone(huge):
    assert huge[-1].storage_offset() > 2**31 and huge[-1].any()
    w = torch.randn(64, 64, 3, 3, dtype=huge.dtype, device=huge.device) / 24
    passes = (
        lambda x: convolt.conv(x, w, padding=1)[-1, :, -8:].clone(),
        lambda x: convolt.conv_transpose(x, w, padding=1)[-1, :, -8:].clone(),
        lambda x: convolt.grad.conv_weight(x, w.shape, x, padding=1) / 2**12,
    )
    with convolt.options(algorithm="implicit_gemm"):
        for run in passes:
            torch.testing.assert_close(run(huge), run(huge[-1:]), atol=0.02, rtol=0.02)


def test_a_split_weight_gradient_has_the_same_bits_on_every_run(device):
    case = Case((56, 56), (64, 64), before=1, batch=32)
    x, grad = torch.randn(2, case.batch, 64, *case.size, dtype=case.dtype, device=device)
    with convolt.options(algorithm="implicit_gemm"):
        runs = [convolt.grad.conv_weight(x, (64, 64, 3, 3), grad, padding=1) for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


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
