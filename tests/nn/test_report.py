"""`convolt.report`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt


class Blur(nn.Module):
    def forward(self, x):
        return [self.smooth(x), F.max_pool2d(x, 2)]

    @torch.no_grad()
    def smooth(self, x):
        return [torch.conv2d(x, torch.ones(1, 1, k, k)) for k in (3, 5)]


class NamedLikeFunctions(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2d = nn.Conv2d(1, 1, 1)

    def forward(self, x):
        return convolt.max_pool2d(self.conv2d(x), 2).unfold(2, 1, 1)


class PoolByFunction(nn.MaxPool2d):
    def forward(self, x):
        return F.max_pool2d(x, self.kernel_size)


class PoolBySuper(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(x + 1)


class ConvByFunction(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


def wrap_forward(layer):
    """As offloading hooks do."""
    layer.forward = functools.update_wrapper(functools.partial(layer.forward), layer.forward)
    return layer


def replace_forward(layer):
    layer.forward = torch.tanh
    return layer


def test_follows_accelerate_and_restore():
    model = nn.Sequential(
        nn.Conv2d(1, 1, 1), nn.ReLU(), nn.MaxPool2d(2), convolt.nn.Conv1d(1, 1, 1)
    )
    before = convolt.report(model)
    assert before.taken == {"3": "Conv1d"}
    assert list(before.left) == ["0", "2"] and "call convolt.accelerate" in before.left["0"]

    convolt.accelerate(model, channels_last=True, precision="int8")
    model.append(nn.Unfold(2))
    after = convolt.report(model)
    assert after.taken["0"] == "Conv2d, channels-last, int8 where it gains"
    assert (list(after.taken), list(after.left)) == (["0", "2", "3"], ["4"])
    assert convolt.report(convolt.restore(model)).taken == before.taken


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConvByFunction(1, 1, 1),
        lambda: PoolBySuper(2),
        lambda: nn.LazyConv2d(1, 1),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(1, 1, 1)),
        lambda: convolt.nn.CausalConv1d(1, 1, 2),
        lambda: convolt.nn.DeformConv2d(1, 1, 1),
        lambda: convolt.nn.GaussianBlur(3),
        lambda: wrap_forward(convolt.accelerate(nn.AvgPool2d(2))),
        lambda: wrap_forward(nn.Conv2d(1, 1, 1)),
        lambda: wrap_forward(nn.ConvTranspose2d(1, 1, 1)),
        NamedLikeFunctions,
    ],
)
def test_taken(make):
    found = convolt.report(convolt.accelerate(make()))
    assert (len(found.taken), found.left) == (1, {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.AdaptiveAvgPool2d(1), "AdaptiveAvgPool2d: convolt has no adaptive pooling"),
        (lambda: nn.LPPool1d(2, 2), "power-average"),
        (lambda: nn.MaxUnpool2d(2), "unpooling"),
        (lambda: nn.FractionalMaxPool2d(2, 1), "fractional"),
        (lambda: torch.ao.nn.quantized.Conv2d(1, 1, 1), "quantised"),
        (lambda: torch.jit.script(nn.Conv2d(1, 1, 1)), "Conv2d: TorchScript"),
        (Blur, "calls torch's conv2d, max_pool2d;"),
        (lambda: PoolByFunction(2), "does not call `super"),
        (lambda: replace_forward(nn.ConvTranspose2d(1, 1, 1)), "an attribute hides"),
    ],
)
def test_left(make, reason):
    found = convolt.report(convolt.accelerate(nn.Sequential(make())))
    assert found.taken == {} and list(found.left) == ["0"]
    assert reason in found.left["0"]


def test_names_are_printed_as_text():
    model = nn.ModuleDict({"a\nLeft: 0\x1b[2J": nn.Conv1d(1, 1, 1), "{b}": nn.AdaptiveMaxPool1d(1)})
    found = convolt.report(convolt.accelerate(model))
    assert list(found.taken) == ["a\nLeft: 0\x1b[2J"]
    assert str(found).splitlines() == [
        "Taken: 1",
        r"  'a\nLeft: 0\x1b[2J'  Conv1d",
        "Left: 1",
        "  {b}  AdaptiveMaxPool1d: convolt has no adaptive pooling",
    ]


def test_a_model_may_be_one_layer_or_have_none():
    assert "  (model)  Fold" in str(convolt.report(convolt.nn.Fold(4, 2)))
    assert str(convolt.report(nn.Linear(1, 1))) == "Taken: 0\nLeft: 0"


def test_refuses_what_is_no_module():
    with pytest.raises(TypeError, match="model is a dict"):
        convolt.report({})


class Pooling(torch.nn.Module):
    @staticmethod
    def pool(x):
        return torch.nn.functional.avg_pool2d(x, 2)


def test_a_call_in_a_static_method_is_found():
    assert "avg_pool2d" in convolt.report(torch.nn.Sequential(Pooling())).left["0"]
