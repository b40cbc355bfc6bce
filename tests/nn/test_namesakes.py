"""A model's own `causal_conv1d_fn` or `_update` is replaced only if it computes what ours does."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convolt
from convolt.nn import namesakes
from nn.test_borrowers import operators_of

ACTIVATIONS = {None: lambda x: x, "silu": F.silu, "swish": F.relu, "tanh": torch.tanh}
ONE_LAUNCH = ["convolt.causal_conv1d_update"]


def causal_conv1d_update(hidden, conv_state, weight, bias=None, activation=None):
    whole = torch.cat([conv_state, hidden], -1).to(weight.dtype)
    conv_state.copy_(whole[..., -conv_state.shape[-1] :])
    output = F.conv1d(whole, weight[:, None], bias, groups=len(weight))
    return ACTIVATIONS[activation](output[..., -hidden.shape[-1] :]).to(hidden.dtype)


def keeping_the_state(hidden, conv_state, weight, bias=None, activation=None):
    whole = torch.cat([conv_state, hidden], -1)
    return F.conv1d(whole, weight[:, None], bias, groups=len(weight))[..., -1:]


keeping_the_state.__name__ = "causal_conv1d_update"


class Decoder(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 4, groups=8, bias=bias)

    def forward(self, x, state, activation=None):
        weight, bias = self.conv.weight[:, 0], self.conv.bias
        return causal_conv1d_update(x, state, weight, bias, activation=activation)


@pytest.fixture(autouse=True)
def _decoding_on_our_kernels():
    with convolt.options(vendor=False), torch.no_grad():
        yield


def check(device, activation=None, tokens=1, held=4, dtype=torch.float32, bias=True):
    """Compares two steps with torch's, and gives the convolutions of a third."""
    theirs = Decoder(bias).to(device, dtype)
    ours, state = (
        convolt.accelerate(copy.deepcopy(theirs)),
        torch.randn(2, 8, held).to(device, dtype),
    )
    their_state, tolerance = state.clone(), max(4 * torch.finfo(dtype).eps, 1e-5)
    for x in torch.randn(2, 2, tokens, 8).to(device, dtype).mT:
        found, expected = ours(x, state, activation), theirs(x, their_state, activation)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(state, their_state)
    return operators_of(lambda: ours(x, state, activation))


@pytest.mark.parametrize(
    "case",
    [{}, {"activation": "silu", "dtype": torch.float16}, {"held": 3, "bias": False}],
    ids=str,
)
def test_a_step_is_one_launch(case, device):
    assert check(device, **case) == ONE_LAUNCH


@pytest.mark.parametrize("case", [{"activation": "swish"}, {"activation": "tanh"}, {"tokens": 2}])
def test_other_calls_keep_the_models_code(case, device):
    assert check(device, **case) == ["convolt.causal_conv1d"]


def test_so_does_a_namesake_that_computes_something_else(monkeypatch, device):
    monkeypatch.setattr(sys.modules[__name__], "causal_conv1d_update", keeping_the_state)
    assert check(device) == ["convolt.causal_conv1d"]


def test_so_does_a_step_that_records_gradients(device):
    with torch.enable_grad():
        assert check(device) == ["convolt.causal_conv1d"]


def test_a_later_patch_of_torchs_function_holds(monkeypatch, device):
    assert check(device) == ONE_LAUNCH
    monkeypatch.setattr(F, "conv1d", lambda x, *_, **__: x + 1)
    assert check(device) == []


def test_the_trial_leaves_the_seed_alone(device):
    model, x = convolt.accelerate(Decoder().to(device)), torch.ones(2, 8, 1, device=device)
    before = torch.get_rng_state()
    model(x, x.repeat(1, 1, 6))
    assert torch.equal(torch.get_rng_state(), before)


# Whole sequences


def causal_conv1d_fn(hidden, weight, bias=None, activation=None, scale=1, **kwargs):
    taps, padding = weight[:, None], weight.shape[1] - 1
    whole = F.conv1d(hidden.to(weight.dtype), taps, bias, padding=padding, groups=len(weight))
    output = ACTIVATIONS[activation](whole[..., : hidden.shape[2]])
    return (output * scale).to(hidden.dtype)


def freezing_the_weight(hidden, weight, bias=None, activation=None):
    taps = weight[:, None].detach() + 0 * weight[:, None]
    return F.conv1d(hidden, taps, bias, padding=3, groups=len(weight))[..., :-3] * 1


def looking_ahead(hidden, weight, bias=None, activation=None):
    return F.conv1d(hidden, weight[:, None], bias, padding=3, groups=len(weight))[..., 3:] * 1


freezing_the_weight.__name__ = looking_ahead.__name__ = "causal_conv1d_fn"


class Mixer(Decoder):
    def forward(self, x, **keywords):
        return causal_conv1d_fn(x, self.conv.weight[:, 0], self.conv.bias, **keywords)


def is_replaced(device, dtype=torch.float32, bias=True, run=lambda call, x: call(x), **keywords):
    """Compares a training step with torch's, and tells whether the function's body was skipped."""
    theirs = Mixer(bias).to(device)
    ours, x = convolt.accelerate(copy.deepcopy(theirs)), torch.randn(2, 9, 8).to(device, dtype).mT

    def step(model):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            output = run(functools.partial(model, **keywords), leaf)
            grads = torch.autograd.grad(output, [leaf, *model.parameters()], x)
        return output, grads, output.stride()

    tolerance = 1e-5 if dtype is torch.float32 else 2e-2
    torch.testing.assert_close(step(ours), step(theirs), atol=tolerance, rtol=tolerance)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        step(ours)
    names = {event.name for event in trace.events()}
    assert "convolt.causal_conv1d" in names or dtype is not torch.float32
    return "aten::mul" not in names


@pytest.mark.parametrize("case", [{}, {"activation": "silu"}, {"bias": False}], ids=str)
def test_a_sequence_is_one_launch(case, device):
    assert is_replaced(device, **case)


@pytest.mark.parametrize(
    "case", [{"activation": "swish"}, {"scale": 2}, {"dtype": torch.float16}], ids=str
)
def test_other_sequences_keep_the_models_code(case, device):
    assert not is_replaced(device, **case)


@pytest.mark.parametrize("namesake", [freezing_the_weight, looking_ahead], ids=["frozen", "ahead"])
def test_so_does_a_namesake_with_other_values_or_gradients(namesake, monkeypatch, device):
    monkeypatch.setattr(sys.modules[__name__], "causal_conv1d_fn", namesake)
    assert not is_replaced(device)


def test_float32_weights_under_autocast(device):
    def run(call, x):
        with torch.autocast(device.type, torch.float16):
            return call(x)

    assert is_replaced(device, torch.float16, run=run, activation="silu")


def test_a_checkpoint_does_not_see_the_trial(monkeypatch, device):
    monkeypatch.setattr("convolt.causal.api.is_measured", lambda _: True)  # no option counts there
    namesakes._convolves_alike.cache_clear()
    with torch.enable_grad():
        model, x = Mixer().to(device), torch.randn(3, 8, 5, device=device)
        expected = torch.autograd.grad(model(x).sum(), model.conv.weight)
        output = checkpoint(convolt.accelerate(model), x, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), model.conv.weight), expected)
    assert namesakes._convolves_alike.cache_info().currsize == 1


def test_a_trial_in_inference_mode_passes(device):
    namesakes._convolves_alike.cache_clear()
    model, x = convolt.accelerate(Mixer().to(device)), torch.randn(3, 8, 7, device=device)
    with torch.inference_mode():
        model(x, activation="silu")
    assert namesakes._convolves_alike.cache_info().currsize == 1
    assert is_replaced(device, activation="silu")
