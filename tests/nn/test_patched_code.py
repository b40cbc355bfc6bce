"""Whatever a program patches, before or after `accelerate`, it gets what torch would give."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import convolt
from nn.layer_checks import convolves_with
from nn.test_deferred_padding import Wrapper, extension
from nn.test_fuse import Block, Functions, norm

pytestmark = pytest.mark.usefixtures("onednn_takes_epilogues")


def shifted(function):
    """Unlike a factor, this does not commute with any layer."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) - 0.5)


def refusing(function):
    def refuse(*_):
        raise LookupError("patched")

    return refuse


def outcome(model, x):
    try:
        return model(x)
    except LookupError:
        return None


def assert_same(model, plain, x):
    torch.testing.assert_close(outcome(model, x), outcome(plain, x), rtol=1e-4, atol=1e-4)


def network():
    return nn.Sequential(
        *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), norm(), nn.Identity(), nn.ReLU()),
        *(nn.ConvTranspose2d(4, 4, 2, 2), nn.SiLU(), nn.MaxPool2d(2), nn.AvgPool2d(2, 1)),
        *(nn.Unfold(2), nn.Fold((3, 3), 2)),
    ).eval()


METHODS = [
    (nn.Conv2d, "forward", shifted),
    (nn.Conv2d, "_conv_forward", shifted),
    (nn.Conv2d, "_call_impl", shifted),
    (nn.ConvTranspose2d, "forward", shifted),
    (nn.ConvTranspose2d, "_output_padding", refusing),
    (nn.BatchNorm2d, "forward", shifted),
    (nn.BatchNorm2d, "_check_input_dim", refusing),
    *[(cls, "forward", shifted) for cls in (nn.Identity, nn.ReLU, nn.SiLU, nn.Sequential)],
    *[(cls, "forward", shifted) for cls in (nn.MaxPool2d, nn.AvgPool2d, nn.Unfold, nn.Fold)],
]
FUNCTIONS = "conv2d conv_transpose2d pad batch_norm relu max_pool2d avg_pool2d unfold fold"
SHARED = [
    *METHODS,
    (nn.modules.batchnorm._BatchNorm, "forward", shifted),
    (nn.ReLU, "__call__", shifted),
    (nn.Module, "__call__", shifted),
    *[(F, name, shifted) for name in FUNCTIONS.split()],
    *[(torch, name, shifted) for name in ("relu", "batch_norm")],
]


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 4, 4, device=device)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("owner", "name", "patch"), SHARED, ids=name_of)
def test_a_patched_class_or_function(owner, name, patch, x, calls):
    plain = network().to(x.device)
    before, after = copy.deepcopy(plain), convolt.accelerate(copy.deepcopy(plain), fuse=True)
    unpatched = after(x)
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(owner, name, patch(getattr(owner, name)))
        convolt.accelerate(before, fuse=True)
        assert patch is refusing or not torch.allclose(plain(x), unpatched, atol=1e-3)
        for model in (before, after):
            assert_same(model, plain, x)
        calls.clear()
        outcome(after, x)
        assert owner is not torch or not any(call.activation for call in calls)
    calls.clear()
    assert_same(after, plain, x)
    assert [call.activation for call in calls] == ["relu"]  # it is fused again
    assert_same(before, plain, x)


@pytest.mark.parametrize("accelerate_first", [False, True])
@pytest.mark.parametrize(("cls", "name", "patch"), METHODS, ids=name_of)
def test_a_patched_instance(cls, name, patch, accelerate_first, x):
    plain = network().to(x.device)
    model = copy.deepcopy(plain)
    if accelerate_first:
        convolt.accelerate(model, fuse=True)(x)
    for each in (model, plain):
        layer = next(layer for layer in each.modules() if isinstance(layer, cls))
        setattr(layer, name, patch(getattr(layer, name)))
    assert_same(convolt.accelerate(model, fuse=True), plain, x)
    assert_same(convolt.restore(model), plain, x)


def wrap_rows(self, input, weight, bias):
    return F.conv2d(F.pad(input, (1, 1, 0, 0), "circular"), weight, bias)


@pytest.mark.parametrize("compiles", [False, True])
def test_seamless_tiles(compiles, device, monkeypatch):
    layer = nn.Conv2d(1, 1, (1, 3), padding=(0, 1), bias=False, device=device)
    nn.init.ones_(convolt.accelerate(layer).weight)
    torch.compiler.reset()
    model = torch.compile(layer, fullgraph=True, backend="eager") if compiles else layer
    x = torch.tensor([[[[1.0, 2, 3]]]], device=device)
    assert model(x).round().flatten().tolist() == [3, 6, 5]
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", wrap_rows)
    assert model(x).round().flatten().tolist() == [6, 6, 6]
    assert "patched" in convolt.report(layer).left[""]


def test_a_patch_that_precedes_the_import():
    code = """
import functools, torch
stock = torch.nn.ReLU.forward, torch.nn.MaxPool1d.forward
torch.nn.ReLU.forward = functools.wraps(stock[0])(lambda self, x: stock[0](self, x) + 1)
torch.nn.MaxPool1d.forward = lambda self, x: -stock[1](self, x)
import convolt
model = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1), torch.nn.ReLU(), torch.nn.MaxPool1d(2))
x = torch.randn(1, 1, 4)
with torch.no_grad():
    torch.testing.assert_close(model(x), convolt.accelerate(model.eval(), fuse=True)(x))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class Extends(Block):
    def forward(self, x):
        return super().forward(x) * 2


def shifted_method(self, x):
    return self.relu(self.bn1(self.conv1(x))) - 0.5


@pytest.mark.parametrize(
    ("build", "owner", "name", "value"),
    [
        (Block, Block, "forward", shifted_method),
        (Block, Block, "_first_half", shifted_method),
        (Extends, Block, "forward", shifted_method),
        (Functions, F, "leaky_relu", shifted(F.leaky_relu)),
        (Functions, torch.Tensor, "relu", shifted(torch.Tensor.relu)),
    ],
    ids=name_of,
)
def test_a_parent_that_is_patched_after_its_first_call(build, owner, name, value, x, monkeypatch):
    plain = build().to(x.device).eval()
    model = convolt.accelerate(copy.deepcopy(plain), fuse=True)
    unpatched = model(x)
    monkeypatch.setattr(owner, name, value)
    assert not torch.allclose(plain(x), unpatched, atol=1e-3)
    assert_same(model, plain, x)


class Pads(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1)))


@pytest.mark.parametrize("build", [Wrapper, lambda: Pads(4, 4, 3)])
@pytest.mark.parametrize(
    ("owner", "name", "place"), [(nn.Conv2d, "_conv_forward", 1), (F, "conv2d", 0)], ids=name_of
)
def test_a_patch_is_never_given_a_placeholder(build, owner, name, place, x, monkeypatch):
    plain = build().to(x.device)
    model, stock = convolt.accelerate(copy.deepcopy(plain)), getattr(owner, name)
    model(x)
    monkeypatch.setattr(
        owner, name, lambda *args: stock(*args[:place], extension(args[place]), *args[place + 1 :])
    )
    assert_same(model, plain, x)


def test_an_attribute_that_hides_a_parameter(x):
    plain = network().to(x.device)
    model = convolt.accelerate(copy.deepcopy(plain), fuse=True)
    for each in (model, plain):
        vars(each[0])["weight"] = -each[0].weight
    assert_same(model, plain, x)


class Shifts(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result - 0.5 if func in (F.conv2d, F.batch_norm, F.max_pool2d) else result


@pytest.mark.parametrize("build", [network, lambda: Pads(4, 4, 3)])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_programs_own_mode_sees_torchs_functions(compiles, build, x):
    plain = build().to(x.device)
    model = convolt.accelerate(copy.deepcopy(plain), fuse=True)
    torch.compiler.reset()
    with Shifts():
        assert_same(torch.compile(model, backend="aot_eager") if compiles else model, plain, x)
    with torch.device(x.device):  # a mode too, which changes no function that we stand for
        assert convolves_with(model, x) == {"convolt"}


def test_integers_keep_torchs_rules():
    x = torch.tensor([[[[1, 2], [2, 2]]]])
    assert convolt.accelerate(nn.AvgPool2d(2))(x).item() == 1  # where `avg_pool` rounds to 2
    for layer in (nn.Conv2d(1, 1, 1, bias=False), Pads(1, 1, 1, bias=False)):
        layer.weight = nn.Parameter(torch.ones(1, 1, 1, 1, dtype=torch.int8), requires_grad=False)
        assert convolt.accelerate(layer)(x.to(torch.int8)).dtype == torch.int8


class SkipsPooling(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 1), nn.MaxPool2d(2))
        self.initialise()

    def initialise(self):
        for layer in self:
            if type(layer) is nn.Conv2d:
                nn.init.ones_(layer.bias)

    def forward(self, x):
        for layer in self.kept():
            x = layer(x)
        return x

    def kept(self):
        return [layer for layer in self if type(layer) is not nn.MaxPool2d]


def test_code_that_asks_for_an_exact_class(x):
    plain = nn.Sequential(SkipsPooling(), nn.MaxPool2d(2)).to(x.device)
    model = convolt.accelerate(copy.deepcopy(plain))
    assert_same(model, plain, x)
    assert list(convolt.report(model).taken) == ["0.0", "1"]
    assert "exact class" in convolt.report(model).left["0.1"]


def is_exactly(layer, kind):
    return type(layer) is kind


class Asks(nn.Sequential):
    KINDS = (nn.MaxPool2d,)

    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 1), nn.MaxPool2d(2))
        self.kinds = {nn.MaxPool2d}

    def forward(self, x):
        for layer in self:
            x = layer(x) * (2 if self.asks(layer) else 1)
        return x


@pytest.mark.parametrize(
    "asks",
    [
        lambda self, layer: type(layer) in self.kinds,
        lambda self, layer: layer.__class__ in Asks.KINDS,
        lambda self, layer: is_exactly(layer, nn.MaxPool2d),
        staticmethod(lambda layer: type(layer) is nn.MaxPool2d),
        classmethod(lambda cls, layer: type(layer) in cls.KINDS),
    ],
)
def test_ways_to_ask_for_an_exact_class(asks, x):
    plain = type("Net", (Asks,), {"asks": asks})().to(x.device)
    model = convolt.accelerate(copy.deepcopy(plain))
    assert_same(model, plain, x)
    assert list(convolt.report(model).taken) == ["0"]
