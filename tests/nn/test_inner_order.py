"""Between a block's wide layers a tensor passes channels-last, and no other code can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.convolution import rules
from convolt.nn import chains, tapes
from nn.layer_checks import assert_same_run, is_channels_last, twins

pytestmark = pytest.mark.usefixtures("fresh_plans")
in_both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


@pytest.fixture
def narrow_layers_turn(monkeypatch):
    """And in float32, where a comparison is sharp."""
    monkeypatch.setattr(chains, "TILE_CHANNELS", 4)
    monkeypatch.setattr(chains, "HALVES", (torch.float32,))


@pytest.fixture
def orders(monkeypatch):
    """A letter for the result of each call that is recorded: channels-first or -last."""
    seen, record = [], tapes.Tape._record

    def recording(tape, call):
        slot = record(tape, call)
        seen.append("L" if is_channels_last(tape[slot]) else "F")
        return slot

    monkeypatch.setattr(tapes.Tape, "_record", recording)
    return seen


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return F.relu(self.body(x) + x)


def conv(kernel, channels=4, **settings):
    return nn.Conv2d(channels, channels, kernel, padding=kernel // 2, **settings)


def normed(kernel, channels=4):
    return conv(kernel, channels, bias=False), nn.BatchNorm2d(channels)


def bottleneck(channels=4):
    first, second, third = (normed(kernel, channels) for kernel in (1, 3, 1))
    return Residual(*first, nn.ReLU(True), *second, nn.ReLU(True), *third)


def preactivated(kernel):
    return nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv(kernel))


def pair(first, second):
    return nn.Sequential(first, nn.GELU(), second)


def with_last_weight(layer):
    return layer.to(memory_format=torch.channels_last)


# The block, its input's size, and the orders of its calls in inference and in training.
BLOCKS = {
    "bottleneck": (bottleneck, (3, 4), "LLF", "LLLLFF"),
    "norm first": (lambda: preactivated(3), (3, 4), "LF", "LF"),
    "norm before 1x1": (lambda: preactivated(1), (3, 4), "FF", "FF"),
    "group norm between": (lambda: nn.Sequential(conv(3), preactivated(3)), (3, 4), "LLF", "LLF"),
    "1-D": (lambda: pair(nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3, 2)), (9,), "LF", "LLF"),
    "3-D": (lambda: pair(nn.Conv3d(4, 4, 2), nn.Conv3d(4, 4, 1)), (3, 2, 3), "LF", "LLF"),
    "reflected": (lambda: pair(conv(3), conv(3, padding_mode="reflect")), (3, 4), "LF", "LLF"),
    "grouped reader": (lambda: pair(conv(1), conv(3, groups=2)), (3, 4), "FF", "FFF"),
    "last weight": (lambda: pair(conv(1), with_last_weight(conv(3))), (3, 4), "FL", "FFL"),
}


@in_both_modes
@pytest.mark.parametrize("name", BLOCKS)
def test_results_and_strides_are_torchs(name, trains, narrow_layers_turn, orders, device):
    build, size, *expected = BLOCKS[name]
    ours, theirs = twins(build().train(trains), device)
    with torch.set_grad_enabled(trains):
        for _ in ("recorded", "replayed"):
            assert_same_run(ours, theirs, torch.randn(2, 4, *size, device=device), tolerance=2e-3)
    assert "".join(orders) == expected[trains]


@in_both_modes
@pytest.mark.parametrize(("channels", "turns"), [(64, True), (48, False)])
def test_only_wide_layers_turn_under_autocast(channels, turns, trains, orders, device):
    ours, theirs = twins(bottleneck(channels).train(trains), device)
    x = torch.randn(2, channels, 3, 4, device=device).half()
    with torch.set_grad_enabled(trains), torch.autocast(device.type, torch.float16):
        with convolt.options(vendor=False):
            found = ours(x)
        expected = theirs(x)
    assert ("L" in orders) == turns and found.stride() == expected.stride()
    assert (found - expected).norm() < 0.01 * expected.norm()


@in_both_modes
def test_a_module_that_runs_its_own_code_gets_torchs_order(
    trains, narrow_layers_turn, monkeypatch, device
):
    norm = nn.GroupNorm(2, 4)
    ours, theirs = twins(nn.Sequential(conv(3), norm, nn.ReLU(), conv(3)).train(trains), device)
    seen, call_module = [], tapes.Tape.call_module

    def spying(tape, place, input):
        seen.append(tape[input].is_contiguous())
        return call_module(tape, place, input)

    monkeypatch.setattr(tapes.Tape, "call_module", spying)
    monkeypatch.setattr(chains.norm_calls, "_bind_in", lambda *_: None)
    with torch.set_grad_enabled(trains):
        for _ in range(2):
            assert_same_run(ours, theirs, torch.randn(2, 4, 3, 4, device=device), tolerance=2e-3)
    assert seen and all(seen)


@in_both_modes
def test_a_hook_sees_torchs_strides(trains, narrow_layers_turn, device):
    ours, theirs = twins(bottleneck().train(trains), device)
    x, seen = torch.randn(2, 4, 3, 4, device=device), []
    with torch.set_grad_enabled(trains):
        assert_same_run(ours, theirs, x, tolerance=2e-3)
        ours.body[3].register_forward_hook(lambda _, args, y: seen.extend((*args, y)))
        assert_same_run(ours, theirs, x, tolerance=2e-3)
    assert len(seen) == 2 and all(each.is_contiguous() for each in seen)


def test_a_layer_that_goes_to_the_vendor_turns_nothing(
    narrow_layers_turn, orders, monkeypatch, device
):
    monkeypatch.setattr(rules, "favourites", lambda *_: ("vendor",))
    monkeypatch.setattr(chains.norm_calls, "takes_norms", lambda _: True)
    ours, theirs = twins(pair(conv(3), conv(3)), device)
    x = torch.randn(2, 4, 3, 4, device=device)
    torch.testing.assert_close(ours(x), theirs(x), atol=2e-3, rtol=2e-3)
    assert set(orders) == {"F"}
