"""`accelerate(fuse=True)` joins calls where that is safe, and never changes a result."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from nn.layer_checks import (
    WRITES,
    assert_close,
    assert_matches,
    in_float64,
    is_channels_last,
    on_our_kernels,
    reloaded,
)

pytestmark = pytest.mark.usefixtures("onednn_takes_epilogues")


@contextlib.contextmanager
def without_torchs_norm():
    with torch.autograd.profiler.profile() as profile:
        yield
    assert "aten::batch_norm" not in {event.name for event in profile.function_events}


def norm(rank=2, **settings):
    layer = getattr(nn, f"BatchNorm{rank}d")(4, **settings)
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def stack():
    return nn.Sequential(conv(), norm(), nn.ReLU())


class Block(nn.Module):
    """As ResNets are written: one activation module for two places, and an addition in place."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = conv(), norm(), conv(), norm()
        self.drop, self.relu = nn.Identity(), nn.ReLU(inplace=True)
        self.downsample, self.gain = None, 1.0

    def forward(self, x):
        identity = x
        out = self.bn2(self.conv2(self._first_half(x)))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity * self.gain
        return self.relu(out)

    def _first_half(self, x):
        return self.relu(self.drop(self.bn1(self.conv1(x))))


class Functions(Block):
    def forward(self, x):
        x = F.leaky_relu(self.conv1(x), inplace=True)
        x = F.gelu(self.bn1(self.conv1(x)), approximate="tanh")
        return self.bn2(self.conv1(x)).relu()


class SecondUser(Block):
    def forward(self, x):
        y = self.conv1(x)
        z = self.bn2(self.conv2(x))
        self.relu(z)
        return self.bn1(y) + y + z


class Aliases(Block):
    def forward(self, x):
        alias = x = x.clone()
        y = self.conv1(x)
        x += 1
        rows = count = x.shape[2]
        count += 1
        return self.bn1(y) + alias * rows / count


class Branches(Block):
    def forward(self, x):
        return self.bn1(self.conv1(x)) if x.sum() > 0 else self.bn2(self.conv2(x))


class Stores(Block):
    def forward(self, x):
        self.gain += 1
        return self.bn1(self.conv1(x)) * self.gain


class CountsInABuffer(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count.add_(1)
        return self.bn1(self.conv1(x)) * self.count


class ChecksAType(Block):
    def forward(self, x):
        return self.bn1(self.conv1(x)) if isinstance(x, torch.Tensor) else x


class RaisesANegativeBase(Block):
    def forward(self, x):
        return self.bn1(self.conv1(x)) * (-2.0) ** x.round()


class ReadsAShapeEarly(Block):
    def forward(self, x):
        y = self.bn1(self.conv1(x))
        shape = y.shape
        return y.unsqueeze_(0).reshape(shape)


class Formats(Block):
    def forward(self, x):
        return self.bn1(self.conv1(x)) * len(f"{x.shape}")


def prepare(model, device, rank=2, **options):
    """The fused model, its float64 reference and an input."""
    reference = in_float64(model.eval())
    convolt.accelerate(model.to(device), fuse=True, **options)
    return model, reference, torch.randn(2, 4, *(4, 5, 3)[:rank], device=device)


@torch.no_grad()
def assert_same(model, reference, x):
    assert_close(model(x), reference(x.cpu().double()))


@torch.no_grad()
def assert_same_on_our_kernels(model, reference, x):
    expected = reference(x.cpu().double())
    with on_our_kernels():
        assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("build", "activations"),
    [
        (stack, ["relu"]),
        (Block, ["relu", None]),
        (Functions, ["leaky_relu", "gelu_tanh", "relu"]),
        (SecondUser, [None]),
        (Aliases, []),
        (CountsInABuffer, [None]),
        (RaisesANegativeBase, [None]),
        (ReadsAShapeEarly, [None]),
        (Formats, []),
        (Branches, []),
        (Stores, []),
        (ChecksAType, []),
        (lambda: nn.Sequential(conv(), nn.ReLU(), norm()), ["relu"]),
        (lambda: nn.Sequential(conv(), norm(affine=False), norm()), [None]),
        (lambda: nn.Sequential(conv(), norm(track_running_stats=False)), []),
        (lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(conv()), norm()), []),
    ],
)
def test_what_is_fused(build, activations, device, calls):
    model, reference, x = prepare(build(), device)
    for _ in range(2):
        assert_same(model, reference, x)
    assert [call.activation for call in calls] == activations * 2


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU6(), "relu6"),
        (nn.LeakyReLU(), "leaky_relu"),
        (nn.GELU(), "gelu"),
        (nn.SiLU(), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.LeakyReLU(0.2), "leaky_relu:0.2"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.ELU(), "elu"),
        (nn.Mish(), "mish"),
        (nn.ELU(0.5), None),
        (nn.Hardtanh(), None),
    ],
)
def test_activations(activation, name, device, calls):
    model, reference, x = prepare(nn.Sequential(conv(), norm(), activation), device)
    x *= 8  # so that results lie beyond each bend of the activations
    assert_same(model, reference, x)
    assert_same_on_our_kernels(model, reference, x)
    assert [call.activation for call in calls] == [name] * 2


@pytest.mark.parametrize("kind", ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_kind_of_layer(kind, channels_last, device):
    rank = int(kind[-2])
    model = nn.Sequential(getattr(nn, kind)(4, 4, 2, groups=2), norm(rank), nn.SiLU())
    model, reference, x = prepare(model, device, rank, channels_last=channels_last)
    expected = reference(x.cpu().double())
    with torch.no_grad(), convolt.options(vendor=False):
        model(x)  # which reads the norm, by running it on a tiny input
        with without_torchs_norm():
            y = model(x)
    assert_close(y, expected)
    assert is_channels_last(y) == channels_last


def test_a_norm_over_another_axis_of_an_unbatched_input(device):
    model = nn.Sequential(nn.Conv1d(4, 4, 1), norm(1), nn.ReLU())
    model, reference, x = prepare(model, device, 1)
    assert_same(model, reference, x[0])


def _train(model):
    x = torch.linspace(-1, 2, 72).view(2, 4, 3, 3).to(model.conv1.weight)
    model.bn1.train()(x)
    model.bn1.eval()


def _step_fused(model):
    for parameter in model.bn1.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.bn1.parameters(), lr=0.25, fused=True).step()


EDITS = {
    "fused optimiser": _step_fused,
    "weight": lambda m: m.conv1.weight.mul_(2),
    "new bias": lambda m: setattr(m.conv1, "bias", nn.Parameter(m.conv1.bias * 2)),
    "statistics": _train,
    "eps": lambda m: setattr(m.bn1, "eps", 0.5),
    "training norm": lambda m: m.bn1.train(),
    "load": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "round trip": lambda m: [m.to(dtype) for dtype in (torch.bfloat16, m.conv1.weight.dtype)],
    "child": lambda m: setattr(m, "relu", nn.Tanh().eval()),
    "new child": lambda m: setattr(m, "downsample", nn.Tanh().eval()),
    "attribute": lambda m: setattr(m, "gain", 3.0),
    "hook": lambda m: m.conv1.register_forward_hook(lambda _, args, y: y + 1),
    "pre-hook": lambda m: m.relu.register_forward_pre_hook(lambda _, args: args[0] - 1),
    "forward": lambda m: setattr(m.bn1, "forward", torch.tanh),
}


@torch.no_grad()
@pytest.mark.parametrize("edit", EDITS)
def test_later_edits_take_effect(edit, device):
    model, reference, x = prepare(Block(), device)
    model(x)
    for twin in (model, reference):
        EDITS[edit](twin)
    assert_same(model, reference, x)


@torch.inference_mode()
def test_loading_into_inference_tensors(device):
    model, reference, x = prepare(Block(), device)
    model(x)
    for twin in (model, reference):
        EDITS["load"](twin)
    assert_same(model, reference, x)


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_any_write_to_any_tensor_takes_effect(kind, write, device):
    model, reference, x = prepare(nn.Sequential(kind(4, 4, 3), norm(), nn.SiLU()), device)
    model(x)
    for tensors in zip(
        *[[*m.parameters(), *m.buffers()][:6] for m in (model, reference)], strict=True
    ):
        for tensor in tensors:
            WRITES[write](tensor)
        expected = reference(x.cpu().double())
        assert_close(model(x), expected)
        with convolt.options(algorithm="direct"), without_torchs_norm():
            assert_close(model(x), expected)


def test_global_hooks_see_every_child(device, calls):
    model, reference, x = prepare(stack(), device)
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1):
        assert_same(model, reference, x)
    assert not calls


def test_a_backward_hook_fires_in_a_frozen_model(device):
    model, _, x = prepare(nn.Sequential(nn.Tanh(), *stack()).requires_grad_(False), device)
    prompt, fired = torch.ones((), device=device, requires_grad=True), []
    model[0].register_forward_hook(lambda _, args, y: y + prompt)
    model[1].register_full_backward_hook(lambda *_: fired.append(True))
    model(x).sum().backward()
    assert fired == [True]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["compiled", "traced"])
def test_a_sibling_may_be_compiled(kind, device, calls):
    model, reference, x = prepare(stack().append(nn.Tanh()), device)
    last = model[-1]
    model[-1] = (
        torch.jit.trace(last, x) if kind == "traced" else torch.compile(last, backend="eager")
    )
    assert_same(model.eval(), reference, x)
    assert [call.activation for call in calls] == ["relu"]


def test_each_class_has_its_own_limit_of_compiled_graphs(device):
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for build in (Block, Functions):
            model, reference, x = prepare(build(), device)
            assert_same(torch.compile(model, fullgraph=True, backend="eager"), reference, x)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_take_the_original_forward(training, device, calls):
    model, reference, x = prepare(Block(), device)
    assert_matches(model.train(training), reference.train(training), x)
    assert not calls


@pytest.mark.parametrize("build", [stack, Block])
def test_compiling_and_tracing(build, device):
    model, reference, x = prepare(build(), device)
    assert_same(model, reference, x)
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True, backend="eager"), reference, x)
    assert_same(torch.export.export(model, (x,)).module(), reference, x)
    assert_same(torch.fx.symbolic_trace(model), reference, x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("undo", [convolt.restore, partial(convolt.accelerate, fuse=False)])
def test_copies_stay_fused_when_the_model_does_not(duplicate, undo, device, calls):
    model, reference, x = prepare(Block(), device)
    assert_same(model, reference, x)
    twin = duplicate(model)
    assert type(undo(model)) is Block
    assert (b"convolt" in pickle.dumps(model)) == (undo is not convolt.restore)
    nn.init.zeros_(model.conv1.weight)
    calls.clear()
    assert_same(twin, reference, x)
    assert len(calls) == 2


def test_a_bad_flag_changes_nothing():
    model = stack()
    with pytest.raises(TypeError, match="fuse='yes'"):
        convolt.accelerate(model, fuse="yes")
    assert type(model[0]) is nn.Conv2d
