"""A warm call skips the checks, and still notices all that they would."""

import contextlib
import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convolt
from convolt.compat.private import guard_of
from convolt.convolution import call, to_torch
from convolt.core import warm
from convolt.nn import chains, classes, watch

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def checks(monkeypatch):
    """An entry for each call that is checked."""
    seen, stage = [], call.stage
    monkeypatch.setattr(call, "stage", lambda *args: seen.append(args[0]) or stage(*args))
    return seen


def test_torchs_guard_sees_what_we_leave_to_it(device):
    x = torch.randn(2, 3, 4, device=device)
    fits = guard_of([x])
    assert fits(x) and fits(x + 1)
    others = [x[:1], x.mT.contiguous().mT, x.double(), x.to("meta"), x.clone().requires_grad_()]
    others += [nn.Parameter(x, False), torch._neg_view(x), x.to_sparse(), x.cpu().numpy(), None]
    assert not any(map(fits, others))
    for scope in (
        torch.autocast(device.type),
        torch.inference_mode(),
        FlopCounterMode(display=False),
    ):
        with scope:
            assert not fits(x)
    seen = []
    for transform in (torch.vmap, torch.func.grad):
        transform(lambda y: seen.append(fits(x)) or y.sum())(x)
    assert seen == [False, False]


@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("options", [{}, {"channels_last": True}, {"fuse": True}], ids=str)
def test_only_a_models_first_call_is_checked(options, trains, vendor, checks, device):
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2)
    model = nn.Sequential(*layers, nn.Conv2d(2, 2, 1, padding=1, padding_mode="reflect"))
    model, x = model.to(device).eval(), torch.randn(2, 3, 4, 5, device=device)
    expected = model(x)
    convolt.accelerate(model, **options)
    with convolt.options(vendor=vendor), torch.set_grad_enabled(trains):
        first = model(x)
        count = len(checks)
        assert torch.equal(model(x.clone()), first) and len(checks) == count >= 3
    torch.testing.assert_close(first, expected)


def test_numpys_numbers_as_settings(checks, device):
    layer = convolt.accelerate(nn.Conv2d(4, 4, 2, groups=np.int64(2)).to(device))
    x = torch.randn(1, 4, 6, 6, device=device)
    assert torch.equal(layer(x), layer(x)) and len(checks) == 1
    layer.stride = np.int64(2)
    torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias, 2, groups=2))


def test_replicas_share_what_they_remember(monkeypatch, device):
    layer, x = convolt.accelerate(nn.Conv1d(2, 2, 2).to(device)), torch.randn(1, 2, 5).to(device)
    binds, bind = [], classes.bind_layer
    monkeypatch.setattr(classes, "bind_layer", lambda *args: binds.append(1) or bind(*args))
    for _ in range(3):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = layer.weight.clone(), layer.bias.clone()
        torch.testing.assert_close(replica(x), F.conv1d(x, layer.weight, layer.bias))
    assert len(binds) == 1


def test_channels_last_outlasts_the_weights_order(device):
    layer = nn.Conv2d(4, 8, 3).to(device, memory_format=torch.channels_last)
    convolt.accelerate(layer, channels_last=True)
    x = torch.randn(2, 4, 8, 8, device=device)
    for order in (torch.channels_last, torch.contiguous_format):
        assert layer.to(memory_format=order)(x).is_contiguous(memory_format=torch.channels_last)


def test_a_default_device_keeps_calls_warm(checks, device):
    layer, x = convolt.accelerate(nn.Conv1d(2, 2, 2).to(device)), torch.randn(1, 2, 5).to(device)
    with device:
        results = [layer(x) for _ in range(3)]
    assert len(checks) == 1
    torch.testing.assert_close(results[2], F.conv1d(x, layer.weight, layer.bias))


def shifted(tensor):
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory[1:].view_as(tensor).copy_(tensor)


EDITS = {
    "stride": lambda m: setattr(m, "stride", (2, 1)),
    "list": lambda m: m.dilation.__setitem__(1, 2),
    "padding": lambda m: setattr(m, "padding", "same"),
    "mode": lambda m: setattr(m, "padding_mode", "circular"),
    "no bias": lambda m: setattr(m, "bias", None),
    "other weight": lambda m: setattr(m.weight, "data", m.weight.data[..., :2].clone()),
    "misaligned weight": lambda m: setattr(m.weight, "data", shifted(m.weight.data)),
    "weight's order": lambda m: m.to(memory_format=torch.channels_last),
    "frozen": lambda m: m.weight.requires_grad_(False),
}


@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_a_warm_call(edit, vendor, device):
    layer = nn.Conv2d(16, 16, 3, padding=1).to(device)
    layer.dilation = [1, 1]
    x = torch.randn(2, 16, 5, 8, device=device, requires_grad=True)

    def results():
        y, leaves = layer(x), [x, *(p for p in layer.parameters() if p.requires_grad)]
        return y, *torch.autograd.grad(y.sin().sum(), leaves)

    convolt.accelerate(layer)
    with convolt.options(vendor=vendor):
        results()
        EDITS[edit](layer)
        found = results()
    convolt.restore(layer)
    expected = results()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert found[0].stride() == expected[0].stride()


def test_forward_mode_and_a_second_order_after_a_warm_call(device):
    x, w = (torch.randn(2, 2, n, device=device, requires_grad=True) for n in (6, 3))

    def derivatives(conv):
        for create_graph in (False, False, True):
            (grad,) = torch.autograd.grad(conv(x, w).sin().sum(), x, create_graph=create_graph)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.clone(), x.detach())
            tangent = forward_ad.unpack_dual(conv(dual, w)).tangent
        return tangent, *torch.autograd.grad(grad.square().sum(), w)

    with convolt.options(vendor=False):
        torch.testing.assert_close(derivatives(convolt.conv1d), derivatives(F.conv1d))


def test_a_tensor_may_be_given_twice(checks, device):
    x, w = torch.randn(1, 2, 5, device=device), torch.randn(2, 2, 1, device=device)
    for residual in (x + 1, x, x, x + 2):
        torch.testing.assert_close(convolt.conv(x, w, residual=residual), F.conv1d(x, w) + residual)
    assert len(checks) == 2


def test_an_accelerated_layer_takes_our_padding(device):
    layer, x = convolt.accelerate(nn.Conv1d(2, 2, 3).to(device)), torch.randn(1, 2, 5).to(device)
    layer.padding = "causal"
    torch.testing.assert_close(layer(x), F.conv1d(F.pad(x, (2, 0)), layer.weight, layer.bias))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_padded_average_has_the_right_gradient_channels_last(compiled, device):
    """On a GPU, torch 2.11's is wrong."""
    layer, x = nn.AvgPool2d(3, 1, 1), torch.randn(2, 4, 5, 6, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sin().sum(), x)
    convolt.accelerate(layer, channels_last=True)
    pool = torch.compile(layer, backend="aot_eager") if compiled else layer
    y = pool(x.to(device, memory_format=torch.channels_last))
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), x)[0], expected)


def test_the_order_follows_torchs_cpu_kernel():
    layer = nn.Conv3d(4, 4, 3)
    x = torch.randn(2, 4, 5, 5, 5).contiguous(memory_format=torch.channels_last_3d)
    ours = convolt.accelerate(copy.deepcopy(layer))
    for enabled in (True, False, True):
        with torch.backends.mkldnn.flags(enabled=enabled):
            assert ours(x).stride() == layer(x).stride()


def test_gradients_that_are_enabled_in_inference_mode(device):
    layer = convolt.accelerate(nn.Conv1d(2, 2, 2).to(device))
    with torch.inference_mode(), torch.enable_grad():
        x = torch.randn(1, 2, 5, device=device)
        expected = F.conv1d(x, layer.weight, layer.bias)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(convolt.conv1d(x, layer.weight, layer.bias), expected)


class Causal(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 3)
        self.kernel_size = 3

    def forward(self, x):
        return super().forward(F.pad(x, (self.kernel_size - 1, 0)))


class Widening(nn.Conv1d):
    width = 0
    padding = property(lambda self: (self.width,), lambda *_: None)


def test_settings_that_a_subclass_has_replaced(device):
    x = torch.randn(1, 2, 5, device=device)
    causal, widening = (convolt.accelerate(m.to(device)) for m in (Causal(), Widening(2, 2, 3)))
    for widening.width in (0, 0, 1):
        assert causal(x).shape == x.shape
        assert widening(x).shape[2] == 3 + 2 * widening.width


def test_a_layer_that_is_frozen_under_a_checkpoint(device):
    layer = convolt.accelerate(nn.Conv1d(2, 2, 3).to(device))
    x = torch.randn(1, 2, 5, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), x)
    y = checkpoint(layer.requires_grad_(False), x, use_reentrant=False)
    convolt.accelerate(layer)  # which forgets its calls
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["parametrized", "traced"])
def test_a_fused_block_with_an_odd_child_runs_again_and_is_freed(kind, device):
    x = torch.randn(1, 2, 5, device=device)
    odd = (
        weight_norm(nn.Conv1d(2, 2, 1)) if kind == "parametrized" else torch.jit.trace(nn.Tanh(), x)
    )
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU(), odd).to(device).eval()
    with torch.no_grad():
        expected = model(x)
        convolt.accelerate(model, fuse=True)
        torch.testing.assert_close([model(x), model(x)], [expected] * 2)
    weights = [weakref.ref(each) for each in model.parameters()]
    del model, odd
    gc.collect()
    assert [each() for each in weights] == [None] * len(weights)


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_block_that_would_not_gain_stops_being_checked(has_norm, device, monkeypatch):
    """Torch gets the convolution, and in float32 the vendor would get it with its epilogue too."""
    monkeypatch.setattr(chains, "may_leave", lambda _: True)
    monkeypatch.setattr(to_torch, "is_cheaper", lambda *_: True)
    monkeypatch.setattr(chains.norm_calls, "takes_norms", lambda _: False)  # which would gain
    monkeypatch.setattr(watch, "_WATCHES", {})  # an earlier test's would be tried with a look
    looks, look = [], watch.Watch.look
    monkeypatch.setattr(watch.Watch, "look", lambda *args: looks.append(1) or look(*args))
    layers = nn.Conv2d(64, 64, 1), *[nn.BatchNorm2d(64)] * has_norm, nn.SiLU()
    model, x = nn.Sequential(*layers).to(device).eval(), torch.randn(2, 64, 3, 3, device=device)
    with torch.no_grad():
        expected = model(x)
        convolt.accelerate(model, fuse=True)
        results = [model(x) for _ in range(3)]
    assert len(looks) == 1 and torch.equal(results[0], results[2])
    torch.testing.assert_close(results[0], expected)


def test_the_memory_of_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(warm, "_MOST_KEYS", 3)
    monkeypatch.setattr(warm, "_MOST_VARIANTS", 2)
    for length in range(3, 8):
        for outputs in range(1, 5):
            convolt.conv1d(torch.ones(1, 1, length), torch.ones(outputs, 1, 2))
    assert 0 < len(warm._variants) <= 3 and max(map(len, warm._variants.values())) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_a_small_accelerated_layer_runs_torchs_own_code(autocast, device):
    layers = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.ConvTranspose2d(4, 4, 2)
    x = torch.randn(2, 4, 6, 6, device=device, requires_grad=True)
    for layer in (*layers, nn.MaxPool2d(2), nn.AvgPool2d(2)):
        with torch.autocast("cuda") if autocast else contextlib.nullcontext():
            expected = layer.to(device)(x)
            for found in [convolt.accelerate(layer)(x) for _ in range(2)]:
                assert torch.equal(found, expected)
                assert type(found.grad_fn) is type(expected.grad_fn)
