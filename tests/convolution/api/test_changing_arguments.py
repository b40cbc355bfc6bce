"""No call's result, and no refusal, depends on the calls that came before it."""

import enum

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution.call import FORMS, read_cached


def _weight(x):
    return torch.linspace(-1, 1, 16, device=x.device).view(2, 2, 2, 2)


def _layer(cls, *args):
    def call(x, stride):
        torch.manual_seed(0)
        layer = cls(*args).to(x.device)
        layer.stride = stride
        return layer(x)

    return call


def _first(stride):
    return int(stride[0] if isinstance(stride, (tuple, list)) else stride)


def _deform(x, stride):
    side = 4 // _first(stride) + 1
    return convolt.deform_conv(x, x.new_zeros(1, 8, side, side), _weight(x), stride=stride)


def _fold(x, stride):
    columns = F.unfold(x, 2, stride=_first(stride))
    return convolt.fold(columns, 6, 2, stride=stride)


@torch.no_grad()
def _fused(x, stride):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.ReLU()).to(x.device)
    model[0].stride = stride
    return convolt.accelerate(model.eval(), fuse=True)(x)


CALLS = {
    "conv": lambda x, stride: convolt.conv(x, _weight(x), stride=stride),
    "conv2d": lambda x, stride: convolt.conv2d(x, _weight(x), stride=stride),
    "transposed": lambda x, stride: convolt.conv_transpose2d(x, _weight(x), stride=stride),
    "max_pool": lambda x, stride: convolt.max_pool2d(x, 2, stride),
    "avg_pool": lambda x, stride: convolt.avg_pool(x, 2, stride),
    "unfold": lambda x, stride: convolt.unfold(x, 2, stride=stride),
    "fold": _fold,
    "deform": _deform,
    "layer": _layer(convolt.nn.Conv2d, 2, 2, 2),
    "pooling layer": _layer(convolt.nn.AvgPool2d, 2),
    "fused": _fused,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def x(device):
    return torch.randn(1, 2, 6, 6, device=device)


@every_call
def test_a_setting_that_changes_in_place(call, x):
    expected = call(x, 1), call(x, 2)
    for number in (torch.tensor(1), np.array(1)):
        for stride in (number, (number, number)):
            for value in (1, 2):
                number[...] = value
                torch.testing.assert_close(call(x, stride), expected[value - 1])
    stride = [1, 1]
    call(x, stride)
    stride[:] = 2, 2
    torch.testing.assert_close(call(x, stride), expected[1])


@every_call
def test_what_only_equals_a_valid_setting_is_refused(call, x):
    for stride in (1, 2, (1, 1), (2, 2), np.int64(2)):
        call(x, stride)
    for stride in (2.0, True, (2, 2.0), (1, True), np.float64(2), np.True_, torch.tensor(True)):
        with pytest.raises(TypeError, match=r"stride=.* pass whole numbers"):
            call(x, stride)


@pytest.mark.parametrize(
    ("name", "valid", "equal"), [("groups", 1, True), ("padding", 0, 0.0), ("flip", True, 1)]
)
def test_so_it_is_for_every_setting(name, valid, equal, x):
    convolt.conv2d(x, _weight(x), **{name: valid})
    with pytest.raises(TypeError, match=f"{name}={equal}"):
        convolt.conv2d(x, _weight(x), **{name: equal})


def test_a_plan_keeps_the_settings_that_it_was_made_for(x):
    stride = [1, torch.tensor(1)]
    plan = convolt.plan(convolt.conv, x, _weight(x), stride=stride)
    stride[0] += 1
    stride[1] += 1
    assert plan(x, _weight(x)).shape == plan.output_shape == (1, 2, 5, 5)


def test_other_spellings_of_a_setting_share_its_plans():
    def read(stride, mode):
        settings = (stride, 0, 1, 1, mode, False, None)
        return read_cached(FORMS["conv"], (1, 1, 5, 5), (1, 1, 2, 2), None, settings)

    zeros = enum.StrEnum("Mode", ["ZEROS"]).ZEROS
    for stride in (torch.Size([2, 2]), (np.int32(2), torch.tensor(2)), [2, 2]):
        assert read(stride, zeros) is read(stride, "zeros") is read((2, 2), "zeros")
