"""A model's own `causal_conv1d_update` becomes one launch only if it computes what ours does."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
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
