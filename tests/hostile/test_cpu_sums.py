"""On a CPU, sums of 16-bit floats are kept in float32, also in the calls that torch runs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.compat import private
from convolt.tools.bench.switches import switched

pytestmark = pytest.mark.usefixtures("without_interpreter")
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_rounded_once(function, shapes, dtype, roundings=1):
    """Terms are positive, so that partial sums grow until they swallow them."""
    tensors = [(1 + torch.rand(shape)).div(4).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in tensors]
    result, expected = function(*tensors), function(*exact)
    grad = (1 + torch.rand(result.shape)).div(4).to(dtype)
    found = result, *torch.autograd.grad(result, tensors, grad)
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == dtype
        tolerance = 0.51 * roundings * torch.finfo(dtype).eps
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=0)


@pytest.fixture(params=["oneDNN on", "oneDNN off"])
def onednn(request):
    with switched(torch.backends.mkldnn, "enabled", request.param == "oneDNN on"):
        yield


CONVOLUTIONS = {
    "batch": (convolt.conv, (300, 1, 1), (1, 1, 1), (1,)),
    "taps": (convolt.conv2d, (1, 2, 24, 24), (2, 2, 13, 13), (2,)),
    "dilated": (partial(convolt.conv, dilation=2), (300, 2, 5, 5), (2, 2, 2, 2), (2,)),
    "volume": (partial(convolt.conv, groups=2), (40, 2, 7, 7, 7), (2, 1, 4, 4, 4), (2,)),
    "transposed": (convolt.conv_transpose, (3, 2, 12, 12), (2, 2, 13, 13), (2,)),
}


@every_dtype
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, dtype, onednn):
    function, *shapes = CONVOLUTIONS[name]
    with convolt.options(algorithm="vendor"):
        assert_rounded_once(function, shapes, dtype)


def test_onednn_gets_16_bits_only_on_a_processor_where_it_takes_them(monkeypatch):
    seen, convolution = [], torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *a: seen.append(a[0].dtype) or convolution(*a))
    for size, takes in ((301, False), (302, True)):  # sizes that no other test has planned
        monkeypatch.setattr(private, "onednn_has", lambda _, takes=takes: takes)
        with convolt.options(algorithm="vendor"):
            convolt.conv(torch.ones(size, 1, 1).bfloat16(), torch.ones(1, 1, 1).bfloat16())
    assert seen == [torch.float32, torch.bfloat16]


def test_a_weight_gradient_of_300_ones(onednn):
    ones = torch.ones(300, 1, 1, dtype=torch.bfloat16)
    assert convolt.grad.conv_weight(ones, (1, 1, 1), ones).item() == 300


@every_dtype
def test_padding_that_wraps_many_times(dtype, onednn):
    conv = partial(convolt.conv, padding=400, padding_mode="circular")
    with convolt.options(algorithm="vendor"):
        assert_rounded_once(conv, [(1, 1, 2), (1, 1, 3)], dtype, roundings=2)


@pytest.mark.parametrize("name", ["conv", "conv, twice differentiable", "deform_conv"])
def test_threads_keep_their_shares_of_a_lone_bias_in_float32(name):
    grad = torch.ones(2, 1, 200, 200, dtype=torch.bfloat16)
    grad[1], grad[0, 0, 0, 0] = -1, 8
    x, w, bias = torch.ones_like(grad), grad.new_ones(1, 1, 1, 1), grad.new_ones(1)
    bias.requires_grad_()
    with convolt.options(algorithm="vendor"):
        if name == "deform_conv":
            result = convolt.deform_conv(x, grad.new_zeros(2, 2, 200, 200), w, bias)
        else:
            result = convolt.conv(x, w, bias)
    twice = "twice" in name
    (found,) = torch.autograd.grad(result, bias, grad.requires_grad_(twice), create_graph=twice)
    assert found.item() == 7


def with_a_peak(x):
    """Which wins every window."""
    factors = torch.ones_like(x)
    factors[(..., *[size // 2 for size in x.shape[2:]])] = 8
    return x * factors


WINDOWS = {
    "avg_pool1d": (lambda x: convolt.avg_pool1d(x, 512, 1), (1, 2, 1100)),
    "avg_pool2d": (lambda x: convolt.avg_pool2d(x, 16, 1), (1, 2, 40, 40)),
    "avg_pool3d": (lambda x: convolt.avg_pool3d(x, 8, 1), (1, 1, 15, 15, 15)),
    "max_pool1d": (lambda x: convolt.max_pool1d(with_a_peak(x), 300, 1), (1, 2, 599)),
    "max_pool2d": (lambda x: convolt.max_pool2d(with_a_peak(x), 19, 1), (1, 2, 37, 37)),
    "max_pool3d": (lambda x: convolt.max_pool3d(with_a_peak(x), 7, 1), (1, 1, 13, 13, 13)),
    "unfold": (lambda x: convolt.unfold(x, 19), (1, 1, 37, 37)),
    "blur": (lambda x: convolt.gaussian_blur(x, sigma=100.0), (3, 700)),
}


@every_dtype
@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name, dtype):
    function, shape = WINDOWS[name]
    assert_rounded_once(function, [shape], dtype)


@every_dtype
def test_deformable_convolution(dtype):
    def deform(x, w, bias):
        return convolt.deform_conv(x, torch.full((300, 8, 2, 2), 0.25), w, bias)

    assert_rounded_once(deform, [(300, 2, 3, 3), (2, 2, 2, 2), (2,)], dtype)


def test_pooling_keeps_torchs_dtypes_and_indices():
    x = torch.randn(1, 2, 5, 5, 5).bfloat16().requires_grad_()
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            results = [f.max_pool3d(x, 3, 1, return_indices=True) for f in (convolt, F)]
        torch.testing.assert_close(*results)
