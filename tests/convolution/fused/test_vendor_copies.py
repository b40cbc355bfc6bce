"""A large pass of cuDNN's is padded and finished by our copies."""

from dataclasses import replace

import pytest
import torch

import convolt
from convolt.convolution import vendor_copies
from convolt.convolution.call import layer_conv
from convolt.core import failures
from convolt.core.failures import KernelError
from convolt.core.geometry import PADDING_MODES
from convolt.runtime.recorder import Recorder
from convolution.api.checks import Layer, assert_matches
from convolution.fused.fused_checks import FusedCase, arranged, defined, random
from convolution.fused.test_padding_in_place import STREAMS, check_stream

pytestmark = pytest.mark.usefixtures("fresh_plans")
both_orders = pytest.mark.parametrize("order", ["first", "last"])

GROUPED = Layer((2, 8, 5, 7), (12, 4, 3, 3), padding=1, groups=2)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Every size counts as large."""
    names, submit = [], Recorder.submit

    def noting(recorder, *arguments):
        names.extend(launch.build.name for launch in recorder.launches)
        submit(recorder, *arguments)

    monkeypatch.setattr(Recorder, "submit", noting)
    monkeypatch.setattr(vendor_copies, "_FEWEST_RESULTS", 1)
    return names


@both_orders
@pytest.mark.parametrize("result_order", ["first", "last"])
def test_one_copy_applies_the_epilogue_and_the_order(order, result_order, launched, device):
    case = FusedCase("vendor", GROUPED)
    x, w = case.operands(device, torch.float32, order)
    bias, scale = torch.randn(2, 12, device=device)
    terms = {"scale": scale, "residual": random(case.shape, device, x.dtype), "activation": "silu"}
    with convolt.options(algorithm="vendor"):
        result = layer_conv(x, w, bias, 1, 1, 1, 2, channels_last=result_order == "last", **terms)
    assert_matches(result, defined(case.exact(x, w), bias, **terms), "vendor")
    assert result.is_contiguous() == (result_order == "first") and launched == ["copy_tiles"]


@both_orders
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_that_torch_lacks(mode, stride, order, launched, device):
    layer = replace(GROUPED, stride=stride, padding=((2, 0), (0, 3)), padding_mode=mode)
    case = FusedCase("vendor", layer)
    x, w = case.operands(device, torch.float16, order)
    out = arranged(random(case.shape, device, x.dtype), order)
    for result in (case.run(x, w), case.run(x, w, out=out)):
        assert_matches(result, case.exact(x, w), "vendor")
    assert launched


@both_orders
@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("name", ["video", "strided", "time-only"])
def test_a_history(name, frames, order, launched, device):
    check_stream("vendor", STREAMS[name], frames, order, device)
    assert len(launched) >= 2


def test_a_bias_alone_is_left_to_torch(launched, device):
    case = FusedCase("vendor", GROUPED)
    (x, w), bias = case.operands(device, torch.float32, "last"), torch.randn(12, device=device)
    assert_matches(case.run(x, w, bias), defined(case.exact(x, w), bias), "vendor")
    assert not launched


def test_a_workspace_limit_leaves_all_to_torch(launched, device):
    case = FusedCase("vendor", replace(GROUPED, padding_mode="reflect"))
    x, w = case.operands(device, torch.float32, "first")
    with convolt.options(workspace_limit=2 * x.nbytes):
        assert_matches(case.run(x, w), case.exact(x, w), "vendor")
    assert not launched


def test_torch_takes_over_from_copies_that_fail(monkeypatch, device):
    def fail(*_):
        raise KernelError("load its kernels", "OSError: no such driver")

    monkeypatch.setattr(failures, "_reported", set())
    monkeypatch.setattr(Recorder, "submit", fail)
    case = FusedCase("vendor", GROUPED)
    x, w = case.operands(device, torch.float32, "first")
    with pytest.warns(UserWarning, match="no such driver"):
        result = case.run(x, w, activation="relu")
    assert_matches(result, case.exact(x, w).relu(), "vendor")
