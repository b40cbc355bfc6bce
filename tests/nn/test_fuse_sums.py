"""`accelerate(fuse=True)` adds a shortcut within a convolution's call, where nothing can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from nn.layer_checks import assert_close, reloaded
from nn.test_fuse import assert_same, assert_same_on_our_kernels, conv, norm, prepare, stack

pytestmark = pytest.mark.usefixtures("onednn_takes_epilogues")


class Basic(nn.Module):
    """As in torchvision and timm: the shortcut comes after the convolution."""

    def __init__(self, downsample=None):
        super().__init__()
        self.conv, self.bn, self.relu = conv(), norm(), nn.ReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x):
        identity = x
        out = self.bn(self.conv(x))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class Unit(Basic):
    def forward(self, x):
        return self.bn(self.conv(x))


class Nested(nn.Module):
    """As in Transformers: no convolution is a child of the module that adds."""

    def __init__(self, shortcut=None):
        super().__init__()
        self.layer, self.activation = nn.Sequential(stack(), Unit()), nn.ReLU()
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x):
        residual = x
        x = self.layer(x)
        residual = self.shortcut(residual)
        x += residual
        return self.activation(x)


class Function(Basic):
    def forward(self, x):
        return F.silu(torch.add(x, self.conv(x))).add(self.conv(x))


class Scaled(Basic):
    def forward(self, x):
        return torch.add(self.bn(self.conv(x)), x, alpha=2)


class Doubles(Basic):
    def forward(self, x):
        y = self.conv(x)
        return y + y


class IntoTheInput(Basic):
    def forward(self, x):
        x += self.bn(self.conv(x))
        return self.relu(x)


class IntoASharedResult(Basic):
    def forward(self, x):
        alias = y = self.conv(x)
        y += self.bn(self.conv(x))
        return self.relu(y) * alias


class ChangesTheShortcut(Basic):
    def forward(self, x):
        y = self.bn(self.conv(x))
        self.relu(x)
        return y + x


class KeepsTheSum(Basic):
    def forward(self, x):
        y = self.bn(self.conv(x)) + x
        return F.relu(y) * y


class Listed(Basic):
    def forward(self, x):
        return [self.bn(self.conv(x))]


class ExtendsAList(Basic):
    def forward(self, x):
        alias = features = self.downsample(x)
        features += self.downsample(-x)
        return torch.cat(alias)


def projection(*first):
    return nn.Sequential(*first, conv(), norm())


def sums(calls):
    return [call.activation for call in calls if call.residual is not None]


@torch.no_grad()
@pytest.mark.parametrize(
    ("build", "activations"),
    [
        (Basic, ["relu"]),
        (lambda: Basic(projection()), ["relu"]),
        (lambda: Basic(projection(nn.AvgPool2d(1))), ["relu"]),
        (lambda: Basic(projection(nn.ReLU(inplace=True))), ["relu"]),
        (lambda: Basic(nn.Sequential()), ["relu"]),
        (lambda: Basic(nn.ReLU(inplace=True)), []),
        (lambda: Basic(nn.Sequential(conv(), nn.ReLU())), []),
        (lambda: Basic(nn.ConvTranspose2d(4, 4, 1)), []),
        (lambda: Basic(nn.Conv2d(4, 1, 1)), []),
        (Nested, ["relu"]),
        (lambda: Nested(Unit()), ["relu"]),
        (lambda: Nested(Nested()), ["relu"]),
        (Function, ["silu", None]),
        (lambda: ExtendsAList(Listed()), []),
        (KeepsTheSum, [None]),
        (Scaled, []),
        (Doubles, []),
        (IntoTheInput, []),
        (IntoASharedResult, []),
        (ChangesTheShortcut, []),
    ],
)
def test_which_sums_are_fused(build, activations, device, calls):
    model, reference, x = prepare(build(), device)
    x64 = x.to("cpu", torch.float64)
    assert_close(model(x), reference(x64))
    assert_close(x, x64)
    assert sums(calls) == activations


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("build", "activations"),
    [(Basic, ["relu"]), (lambda: Nested(Unit()), ["relu"]), (Function, ["silu", None])],
)
def test_our_kernels_add_the_shortcut(build, activations, channels_last, device, calls):
    model, reference, x = prepare(build(), device, channels_last=channels_last)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    assert_same_on_our_kernels(model, reference, x)
    assert sums(calls) == activations


class Left(Basic):
    def forward(self, x, other):
        return self.relu(other + self.conv(x))


class Right(Basic):
    def forward(self, x, other):
        return self.relu(self.conv(x) + other)


class InPlace(Basic):
    def forward(self, x, other):
        return self.relu(self.conv(x).add_(other))


TERMS = {
    "alike": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "smaller": lambda x: x[:1, :, :1],
    "larger": lambda x: torch.stack([x, x]),
    "wider": lambda x: x.double(),
    "integers": lambda x: x.long(),
    "bfloat16": lambda x: x.bfloat16(),
}


@torch.no_grad()
@pytest.mark.parametrize("cls", [Left, Right, InPlace])
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sum_has_torchs_shape_dtype_and_strides(cls, term, channels_last, device, calls):
    model, _, x = prepare(cls(), device, channels_last=channels_last)
    unfused = convolt.accelerate(copy.deepcopy(model), channels_last=channels_last)
    other = TERMS[term](torch.randn_like(x))
    if (cls, term) == (InPlace, "larger"):
        with pytest.raises(RuntimeError, match="broadcast"):
            model(x, other)
        return
    torch.testing.assert_close(model(x, other), unfused(x, other), check_stride=True)
    assert bool(sums(calls)) == (term == ("channels-last" if channels_last else "alike"))


@torch.no_grad()
@pytest.mark.parametrize("term", ["alike", "bfloat16"])
def test_autocast(term, device, calls):
    model, _, x = prepare(Right(), device)
    unfused, other = convolt.restore(copy.deepcopy(model)), TERMS[term](x)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(model(x, other), unfused(x, other), rtol=0.03, atol=0.03)
    assert bool(sums(calls)) == (term == "bfloat16")


def test_a_term_that_is_no_tensor(device):
    class AddsASize(Basic):
        def forward(self, x):
            return self.relu(x.shape[0] + self.bn(self.conv(x)))

    assert_same(*prepare(AddsASize(), device))


def test_a_child_that_may_be_given_none(device):
    class Defaults(Basic):
        def forward(self, x):
            return self.conv(self.default if x is None else x)

    class Nothing(nn.Module):
        def forward(self, x):
            return None

    child = Defaults()
    child.register_buffer("default", torch.randn(2, 4, 4, 5))
    assert_same(*prepare(Basic(nn.Sequential(Nothing(), child)), device))


def test_an_unbatched_input(device):
    model, reference, x = prepare(Function(), device)
    assert_same(model, reference, x[0])


EDITS = {
    "hook": lambda m: m.layer.register_forward_hook(lambda _, args, y: y * 2),
    "inner hook": lambda m: m.layer[1].bn.register_forward_hook(lambda _, args, y: y * 2),
    "aliasing hook": lambda m: m.layer.register_forward_hook(lambda _, args, y: args[0]),
    "training": lambda m: m.shortcut.train(),
    "new layer": lambda m: m.layer.append(nn.Tanh().eval()),
    "child": lambda m: setattr(m.shortcut, "bn", nn.Tanh().eval()),
    "weight": lambda m: m.shortcut.conv.weight.mul_(2),
}


@torch.no_grad()
@pytest.mark.parametrize("edit", EDITS)
def test_later_edits_within_children_take_effect(edit, device):
    model, reference, x = prepare(Nested(Unit()), device)
    model(x)
    for twin in (model, reference):
        EDITS[edit](twin)
    x64 = x.to("cpu", torch.float64)
    assert_close(model(x), reference(x64))
    assert_close(x, x64)


@torch.no_grad()
@pytest.mark.usefixtures("quantizing_always_pays")
def test_a_quantised_layer_adds_too(device, calls):
    model, reference, x = prepare(Basic(), device, precision="int8")
    expected = reference(x.cpu().double())
    assert torch.dist(model(x).cpu().double(), expected) < 0.03 * expected.norm()
    assert (calls[0].weight.dtype, sums(calls)) == (torch.int8, ["relu"])


def test_a_copy_stays_fused_and_restoring_undoes_it(device, calls):
    model, reference, x = prepare(Nested(), device)
    assert_same(reloaded(model), reference, x)
    assert sums(calls) == ["relu"]
    assert type(convolt.restore(model)) is Nested


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride, projects):
        super().__init__()
        body = [*normed(inputs, width), nn.ReLU(True), *normed(width, width, 3, stride)]
        self.body = nn.Sequential(*body, nn.ReLU(True), *normed(width, 4 * width))
        projection = nn.Sequential(*normed(inputs, 4 * width, 1, stride))
        self.shortcut = projection if projects else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def normed(inputs, outputs, kernel=1, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return conv, nn.BatchNorm2d(outputs)


def resnet50():
    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            layers.append(Bottleneck(inputs, 64 << stage, stride, projects=not block))
            inputs = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def test_every_block_of_resnet50_is_fused(calls):
    with torch.device("meta"):
        model = convolt.accelerate(resnet50().eval(), fuse=True, channels_last=True)
        x = torch.empty(2, 3, 64, 64)
    with torch.no_grad():
        model(x)
    assert (len(calls), sums(calls)) == (53, ["relu"] * 16)
