"""A kernel that cannot be compiled or loaded costs one warning, and the call runs on torch."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution import rules
from convolt.convolution.problem import Pass
from convolt.convolution.quantize import quantized
from convolt.core import devices, failures
from convolt.core.failures import KernelError
from convolt.runtime import compiler, driver
from convolt.runtime.recorder import Recorder
from convolution.kernels.kernel_cases import GPUS, Case
from convolution.kernels.test_compiling import builds


@pytest.fixture(autouse=True)
def _nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(failures, "_reported", set())


def break_kernels(monkeypatch):
    def run(recorder, *tensors, **more):
        raise KernelError("load its kernels", "OSError: no such driver")

    monkeypatch.setattr(Recorder, "submit", run)


def with_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return result, *torch.autograd.grad(result.square().sum(), leaves)


def filter_of(x):
    return x.new_tensor([[1.0, 2, 3], [0, 1, -1], [2, 0, 1]]).expand(4, 1, 3, 3).clone()


def offsets_of(x):
    return torch.linspace(-1.3, 1.4, 2 * 18 * 4 * 7, device=x.device).view(2, 18, 4, 7)


UNEQUAL = ((0, 1), (1, 0))  # or a CPU would hand the call to torch whole
CALLS = {
    "conv": lambda x: with_gradients(
        lambda x, w: convolt.conv(x, w, padding=1, groups=4, activation="relu"), x, filter_of(x)
    ),
    "max_pool": lambda x: with_gradients(lambda x: convolt.max_pool(x, (2, 2), padding=UNEQUAL), x),
    "avg_pool": lambda x: with_gradients(lambda x: convolt.avg_pool(x, (3, 2), padding=UNEQUAL), x),
    "unfold": lambda x: with_gradients(lambda x: convolt.unfold(x, (2, 2)), x),
    "blur": lambda x: with_gradients(
        lambda x: convolt.gaussian_blur(x, sigma=1.0, layout="NCHW"), x
    ),
    "deform": lambda x: with_gradients(convolt.deform_conv, x, offsets_of(x), filter_of(x)),
    "quantize": lambda x: quantized(x, None, x.new_ones(3), torch.int8),
    "quantize_weight": lambda x: quantized(x, None, None, torch.int8),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_operator_warns_once_and_runs_on_torch(name, device, monkeypatch):
    monkeypatch.setattr(rules, "_beats_vendor", lambda *_: True)
    x = torch.randn(2, 4, 6, 9, device=device)
    with convolt.options(workspace_limit=2**31 + 9):  # no other test's plan
        expected = CALLS[name](x)
        break_kernels(monkeypatch)
        with pytest.warns(UserWarning, match="no such driver") as caught:
            found = [CALLS[name](x) for _ in range(2)]
    assert len(caught) == 1
    for results in found:
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
        assert results[0].stride() == expected[0].stride()


@pytest.mark.parametrize("options", [{"vendor": False}, {"algorithm": "direct"}], ids=str)
@pytest.mark.parametrize("name", ["conv", "max_pool", "blur", "deform"])
def test_it_is_an_error_if_the_options_insist_on_our_kernels(name, options, device, monkeypatch):
    break_kernels(monkeypatch)
    with convolt.options(**options), pytest.raises(RuntimeError, match="no such driver"):
        CALLS[name](torch.randn(2, 4, 6, 9, device=device))


def test_a_failed_compile_names_its_root_cause_and_is_not_repeated(monkeypatch):
    attempts = []

    def fail(build):
        attempts.append(build)
        raise RuntimeError("at 3:4") from ValueError("sm_110a is not defined")

    monkeypatch.setattr(compiler, "_compiled", fail)
    monkeypatch.setattr(compiler, "_failures", {})
    [build] = builds("direct", Case((9,)), Pass.FORWARD, replace(GPUS["sm_100"], capability=110))
    for _ in range(2):
        with pytest.raises(KernelError, match=r"conv_direct for sm_110: ValueError: sm_110a is"):
            compiler.compile_kernel(build)
    assert attempts == [build]


def test_a_platform_without_the_driver_fails_before_any_compile(monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: ctypes.CDLL("no-such-libcuda.so"))
    monkeypatch.setattr("convolt.runtime.recorder.compile_together", pytest.fail)
    with pytest.raises(KernelError, match="no-such-libcuda"):
        Recorder(GPUS["sm_90"]).loaded()


def test_a_triton_that_lacks_a_name_leaves_the_gpu_to_torch(monkeypatch):
    gpu = SimpleNamespace(name="H100", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.delitem(sys.modules, "convolt.compat.triton", raising=False)
    monkeypatch.delattr("triton.compiler.ASTSource")
    with pytest.warns(UserWarning, match="import Triton: ImportError.*ASTSource"):
        assert devices.describe.__wrapped__(torch.device("cuda", 0)).capability == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step", ["convolt.runtime.compiler._compiled", "convolt.runtime.driver.load"]
)
def test_an_accelerated_model_survives_a_real_failure(step, device, monkeypatch):
    def fail(*_):
        raise OSError("out of order")

    monkeypatch.setattr(step, fail)
    monkeypatch.setattr(compiler, "_failures", {})
    taps = 11 + step.endswith("load")  # whose kernels no other test has loaded
    monkeypatch.setattr("convolt.pooling.api._FEWEST_GPU_VISITS", 0)
    model = convolt.accelerate(torch.nn.MaxPool2d((2, taps), (3, 5)))
    x = torch.randn(2, 8, 40, 40, device=device)
    with pytest.warns(UserWarning, match="out of order"):
        assert torch.equal(model(x), F.max_pool2d(x, (2, taps), (3, 5)))
    assert torch.equal(convolt.to_channels_last(x), x)
