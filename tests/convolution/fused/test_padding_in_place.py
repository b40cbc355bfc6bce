"""Padding that repeats pixels, and a stream's history."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution.call import layer_conv
from convolt.convolution.gemm import staging
from convolt.core.geometry import PADDING_MODES
from convolt.core.plans import forget_plans
from convolt.runtime.recorder import Recorder
from convolution.api.checks import DISTINCT, Layer, applies, assert_matches, raises
from convolution.fused.fused_checks import FusedCase, arranged, defined, random

CAUSAL = ((2, 0), (1, 1), (1, 1))
VIDEO = Layer((1, 32, 3, 4, 64), (32, 32, 3, 3, 3), padding=CAUSAL)
STREAMS = {
    "video": replace(VIDEO, input=(2, 32, 2, 4, 5)),
    "strided": Layer((1, 32, 3, 4, 6), (16, 16, 3, 3, 3), 2, CAUSAL, groups=2),
    "depthwise-3d": Layer((2, 4, 2, 3, 8), (4, 1, 3, 3, 3), padding=CAUSAL, groups=4),
    "depthwise-1d": Layer((2, 8, 24), (8, 1, 4), padding=((3, 0),), groups=8),
    "one-frame": Layer((3, 8, 1), (16, 1, 3), padding=((4, 0),), dilation=2, groups=8),
    "time-only": Layer((2, 32, 2, 4, 8), (16, 32, 3, 1, 1), padding=((2, 0), 0, 0)),
}


@pytest.fixture
def copied(monkeypatch):
    """Gives the largest scratch memory so far. Edges are corrected whatever the input's size."""
    sizes, run = [0], Recorder.submit

    def counting(recorder, *args, **kwargs):
        sizes.append(recorder.scratch_bytes)
        return run(recorder, *args, **kwargs)

    monkeypatch.setattr(Recorder, "submit", counting)
    monkeypatch.setattr(staging, "_FEWEST_PATCHED_BYTES", 0)
    monkeypatch.setattr(staging, "_MACS_PER_PADDED_BYTE", 10**6)
    forget_plans()
    yield lambda: max(sizes)
    forget_plans()


def check_stream(algorithm, layer, frames, order, device):
    """With a history of so many frames."""
    x, w = FusedCase(algorithm, layer).operands(device, torch.float16, order)
    history = arranged(random((*x.shape[:2], frames, *x.shape[3:]), device, x.dtype), order)
    (before, after), *others = layer.padding
    joined = torch.cat([history, x], 2)
    whole = replace(layer, input=joined.shape, padding=((before - frames, after), *others))
    settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
    keywords = {"padding_mode": layer.padding_mode, "channels_last": order == "last"}
    with convolt.options(algorithm=algorithm):
        result = layer_conv(x, w, None, *settings, history=history, **keywords)
    assert_matches(result, FusedCase(None, whole).exact(joined, w), algorithm)
    return x


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", STREAMS)
def test_history_in_every_algorithm(name, order, device):
    layer = STREAMS[name]
    x, w = FusedCase(None, layer).operands(device, torch.float16, order)
    is_slow = device.type == "cpu" and w[0].numel() > 100  # to interpret term by term
    skipped = {"im2col", "direct"} if is_slow else {"im2col"}
    for algorithm in DISTINCT:
        if algorithm not in skipped and applies(algorithm, convolt.conv, x, w, **layer.settings):
            check_stream(algorithm, layer, layer.padding[0][0] - (order == "first"), order, device)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_gemm_reads_history_and_borders_in_place(mode, copied, device):
    layer = replace(VIDEO, padding_mode=("zeros", mode, mode))
    x = check_stream("implicit_gemm", layer, 2, "last", device)
    assert copied() <= (0 if mode == "zeros" else x.nbytes // 3)


@pytest.mark.parametrize("name", ["depthwise-3d", "depthwise-1d", "one-frame"])
def test_depthwise_reads_history_in_place(name, copied, device):
    layer = STREAMS[name]
    check_stream("depthwise", layer, 2, "first", device)
    assert copied() <= 2 * torch.Size(layer.weight).numel()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_edges_get_the_epilogue_too(mode, stride, copied, device):
    layer = Layer((2, 32, 3, 128), (32, 32, 5, 3), (1, stride), ((4, 3), 1), padding_mode=mode)
    case = FusedCase("implicit_gemm", layer)
    x, w = case.operands(device, torch.float16, "last")
    terms = {"residual": random(case.shape, device, x.dtype) * 9, "activation": "relu"}
    assert_matches(case.run(x, w, **terms), defined(case.exact(x, w), **terms))
    assert 0 < copied() < x.nbytes // 3


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_depthwise_follows_borders_without_a_copy(mode, copied, device):
    layer = Layer((2, 8, 5, 9), (8, 1, 3, 4), padding=((6, 1), (1, 11)), groups=8)
    layer = replace(layer, padding_mode=mode)
    case = FusedCase("depthwise", layer)
    x, w = case.operands(device, torch.float16, "last")
    assert_matches(case.run(x, w), case.exact(x, w))
    assert copied() <= w.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_stream_at_full_size(mode, order, device):
    layer = Layer((1, 128, 4, 128, 256), (128, 128, 3, 3, 3), padding=CAUSAL)
    check_stream(None, replace(layer, padding_mode=("zeros", mode, mode)), 2, order, device)


def test_gradients_reach_the_history(device):
    shapes = ((2, 3, 2), (2, 3, 4), (5, 3, 4))
    history, x, w = tensors = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    ours = layer_conv(x, w, None, 1, "causal", 1, 1, channels_last=False, history=history)
    theirs = F.conv1d(F.pad(torch.cat([history, x], 2), (1, 0)), w)
    grads = [torch.autograd.grad(y.square().sum(), tensors) for y in (ours, theirs)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_history_must_fit_the_padding(device):
    x, w = torch.zeros(2, 3, 4, device=device), torch.zeros(5, 3, 3, device=device)
    with raises(ValueError, "history of shape (2, 3, 4)"):
        layer_conv(x, w, None, 1, "causal", 1, 1, channels_last=False, history=x)
