"""`accelerate` knows a norm by what it computes, and leaves alone whatever differs from one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.nn import norm_costs
from nn.layer_checks import WRITES, assert_same_run, operators_of, reloaded, twins

CHANNELS = 6
FAST = False


def is_fast():
    return FAST


def coin():
    return bool(torch.rand(()) < 2)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.offset = (nn.Parameter(torch.ones(CHANNELS, 1, 1)) for _ in range(2))
        self.eps = 1e-3


class Rms(Custom):
    def forward(self, x):
        return x * (x.pow(2).mean(1, keepdim=True) + self.eps).rsqrt() * self.gain


class Unit(Custom):
    def forward(self, x):
        return F.normalize(x.float(), dim=1).to(x.dtype) * CHANNELS**0.5 * self.gain + 0.0


class Written(Custom):
    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        variance = (x - mean).pow(2).mean(1, keepdim=True)
        return F.gelu(self.offset + self.gain * ((x - mean) / torch.sqrt(variance + self.eps)))


class Permuted(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abcd":
            self.register_buffer(name, torch.ones(CHANNELS))

    def forward(self, x):
        scale = self.c.reshape(1, -1, 1, 1) * (self.a[None, :, None, None] + 1e-5).rsqrt()
        return x * scale + (self.b.view(-1, 1, 1) - self.d.view(-1, 1, 1) * scale)


class WithActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(CHANNELS)
        self.drop, self.act = nn.Dropout(0.0), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class Asks(nn.GroupNorm):
    def forward(self, x):
        if is_fast():
            import math

            return x * math.pi
        return super().forward(x)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(CHANNELS),
    "batch, bare": lambda: nn.BatchNorm2d(CHANNELS, affine=False, track_running_stats=False),
    "group": lambda: nn.GroupNorm(2, CHANNELS),
    "instance": lambda: nn.InstanceNorm2d(CHANNELS, affine=True),
    "rms": Rms,
    "unit": Unit,
    "written": Written,
    "permuted": lambda: Permuted(CHANNELS),
    "frozen": Frozen,
    "with activation": WithActivation,
    "asks": lambda: Asks(3, CHANNELS),
}


class Unbiased(Custom):
    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + self.eps).sqrt()


class EpsOutside(Custom):
    def forward(self, x):
        return x / (x.pow(2).mean(1, keepdim=True).sqrt() + 1e-8)


class Clamped(Custom):
    def forward(self, x):
        return Rms.forward(self, x).clamp(-1e4, 1e4)


class Detached(Custom):
    def forward(self, x):
        return x * (x.detach().pow(2).mean(1, keepdim=True) + self.eps).rsqrt()


class OnePlusGain(Custom):
    def forward(self, x):
        return x * (x.pow(2).mean(1, keepdim=True) + self.eps).rsqrt() * (1 + self.gain)


class BySize(nn.GroupNorm):
    def forward(self, x):
        return x + 0 if x.shape[2] == 4 else super().forward(x)


class Counts(nn.GroupNorm):
    count = 0

    def forward(self, x):
        self.count += 1
        return super().forward(x) * self.count


class Crops(Custom):
    def forward(self, x):
        x = x[..., :3]
        return x * (x.pow(2).mean(1, keepdim=True) + self.eps).rsqrt()


class Tosses(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x) if coin() else x


OTHERS = {
    "crops": Crops,
    "tosses": lambda: Tosses(2, CHANNELS),
    "unbiased": Unbiased,
    "eps outside": EpsOutside,
    "clamped": Clamped,
    "detached": Detached,
    "one plus gain": OnePlusGain,
    "by size": lambda: BySize(2, CHANNELS),
    "counts": lambda: Counts(2, CHANNELS),
    "cumulative": lambda: nn.BatchNorm2d(CHANNELS, momentum=None),
    "tracking instance": lambda: nn.InstanceNorm2d(CHANNELS, track_running_stats=True),
    "synchronised": lambda: nn.SyncBatchNorm(CHANNELS),
}


def holder(norm, device, **options):
    """The norm in a model with a convolution, before and after `accelerate`."""
    models = twins(nn.ModuleList([norm, nn.Conv2d(1, 1, 1)]), device, **options)
    return [model[0] for model in models]


def image(device, order=torch.contiguous_format):
    return (torch.randn(2, CHANNELS, 4, 5, device=device) + 1).contiguous(memory_format=order)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_norm_runs_on_our_kernels_with_the_same_answers(name, training, order, device):
    ours, theirs = holder(NORMS[name]().train(training), device)
    for _ in range(2):
        ran = assert_same_run(ours, theirs, image(device, order))
    assert ran["convolt.norm"] == ran["convolt.norm_backward"] == 1


@pytest.mark.parametrize("name", OTHERS)
def test_what_differs_from_a_norm_runs_its_own_code(name, device):
    ours, theirs = holder(OTHERS[name](), device)
    for _ in range(2):
        assert not assert_same_run(ours, theirs, image(device))["convolt.norm"]


@pytest.mark.parametrize("name", ["batch", "group", "unit", "frozen", "permuted"])
def test_dtypes_under_autocast(name, device):
    ours, theirs = holder(NORMS[name](), device)
    with torch.autocast(device.type, torch.float16):
        assert_same_run(ours, theirs, image(device).half(), tolerance=1e-2)


def test_a_norm_over_the_last_axis(device):
    ours, theirs = holder(nn.LayerNorm(CHANNELS), device)
    x = image(device).permute(0, 2, 3, 1)
    for each in (x, x.contiguous()):
        assert assert_same_run(ours, theirs, each)["convolt.norm"] == 1
    assert not assert_same_run(ours, theirs, x.flatten(1, 2))["convolt.norm"]


EDITS = {
    "eps": lambda norm: setattr(norm, "eps", 0.5),
    "momentum": lambda norm: setattr(norm, "momentum", 0.9),
    "eval": lambda norm: norm.eval(),
    "no bias": lambda norm: setattr(norm, "bias", None),
    "no statistics": lambda norm: setattr(norm, "track_running_stats", False),
    "frozen weight": lambda norm: norm.weight.requires_grad_(False),
    "activation": lambda norm: setattr(norm, "act", nn.Tanh()),
    "dropout": lambda norm: setattr(norm.drop, "p", 1.0),
    "hook on a child": lambda norm: norm.act.register_forward_hook(lambda _, __, y: y * 2),
    "patched child": lambda norm: setattr(norm.act, "forward", torch.sin),
    "parametrized": lambda norm: nn.utils.parametrize.register_parametrization(
        norm, "weight", nn.Sigmoid()
    ),
    **{name: lambda norm, write=write: write(norm.weight) for name, write in WRITES.items()},
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_warm_norm_follows_an_edit(edit, device):
    ours, theirs = holder(WithActivation(), device)
    assert_same_run(ours, theirs, image(device))
    for norm in (ours, theirs):
        EDITS[edit](norm)
    assert_same_run(ours, theirs, image(device))


@pytest.mark.parametrize(("owner", "name"), [(F, "batch_norm"), (torch, "batch_norm"), (F, "silu")])
def test_a_warm_norm_follows_a_patch(owner, name, device, monkeypatch):
    ours, theirs = holder(WithActivation(), device)
    assert_same_run(ours, theirs, image(device))
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stock(*args, **kwargs) * 2)
    assert not assert_same_run(ours, theirs, image(device))["convolt.norm"]


def test_a_global_switch_is_read_at_each_call(device, monkeypatch):
    ours, theirs = holder(Asks(3, CHANNELS), device)
    assert assert_same_run(ours, theirs, image(device))["convolt.norm"]
    monkeypatch.setitem(globals(), "FAST", True)
    assert not assert_same_run(ours, theirs, image(device))["convolt.norm"]


@pytest.mark.parametrize("name", ["frozen", "written"])
def test_an_input_that_torch_does_not_save_may_be_overwritten(name, device):
    def overwriting(norm):
        def forward(x):
            x += norm(x).sin()
            return x

        wrapper = nn.ModuleList([norm])
        wrapper.forward = forward
        return wrapper

    ours, theirs = map(overwriting, holder(NORMS[name](), device))
    assert assert_same_run(ours, theirs, image(device))["convolt.norm_backward"] == 1


def test_a_class_still_equals_its_original(device):
    model = nn.Sequential(nn.Conv2d(CHANNELS, 4, 1), nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    ours, theirs = twins(model.eval(), device)
    head, norm = ours[1], ours[1][0]
    assert type(norm) is not nn.BatchNorm2d
    assert type(norm) in (nn.BatchNorm2d,) and type(head) in {nn.Sequential}
    assert type(norm) not in (nn.BatchNorm3d, None)
    x = image(device)[:, :4]
    torch.testing.assert_close(torch.jit.trace(head, x)(x), theirs[1](x))
    torch.testing.assert_close(torch.jit.script(head)(x), theirs[1](x))


@pytest.mark.parametrize("name", ["batch", "batch, bare", "group", "instance", "with activation"])
def test_a_small_norm_trains_on_torchs_kernels(name, device, monkeypatch):
    monkeypatch.setattr(norm_costs, "may_leave", lambda _: True)  # as under default options
    ours, theirs = holder(NORMS[name](), device)
    for edit in ("eps", "new data", "eval"):
        assert not assert_same_run(ours, theirs, image(device))["convolt.norm"]
        for norm in (ours, theirs) if ours.weight is not None else ():
            EDITS[edit](norm)


class Tagged(torch.Tensor):
    """Only carries metadata, as MONAI's tensors do."""


@pytest.mark.parametrize("name", ["batch", "group", "instance", "with activation"])
def test_a_subclass_of_tensor_stays_one(name, device):
    ours, theirs = holder(NORMS[name](), device)
    x = image(device).as_subclass(Tagged)
    ran = assert_same_run(ours, theirs, x)
    assert ran["convolt.norm"] == ran["convolt.norm_backward"] == 1
    with convolt.options(vendor=False):
        assert type(ours(x)) is Tagged


def test_torchs_errors_stay(device):
    ours, _ = holder(nn.BatchNorm2d(CHANNELS), device)
    with convolt.options(vendor=False):
        with pytest.raises(ValueError, match="expected 4D input"):
            ours(image(device)[..., 0])
        with pytest.raises(ValueError, match="more than 1 value"):
            ours(image(device)[:1, :, :1, :1])
        with pytest.raises(RuntimeError):
            ours(image(device)[:, :5])


@pytest.mark.parametrize("name", ["group", "instance"])
def test_channels_last_is_kept_on_request(name, device):
    ours, _ = holder(NORMS[name](), device, channels_last=True)
    with convolt.options(vendor=False):
        y = ours(image(device, torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_computes_with_its_own_tensors(duplicate, device):
    ours, theirs = holder(WithActivation(), device)
    assert_same_run(ours, theirs, image(device))
    twin = duplicate(ours)
    nn.init.zeros_(ours.weight)
    assert assert_same_run(twin, theirs, image(device))["convolt.norm"]


def test_fx_takes_torchs_norm_for_a_leaf(device):
    ours, theirs = twins(nn.Sequential(nn.Conv2d(CHANNELS, 4, 1), nn.BatchNorm2d(4)), device)
    assert_same_run(torch.fx.symbolic_trace(ours), theirs, image(device))


def test_a_model_without_convolutions_keeps_its_classes(device):
    model = convolt.accelerate(nn.Sequential(nn.GroupNorm(2, CHANNELS), nn.ReLU()).to(device))
    classes = nn.Sequential, nn.GroupNorm, nn.ReLU
    assert all(type(each) is cls for each, cls in zip(model.modules(), classes, strict=True))
    with operators_of() as ran:
        model(image(device))
    assert ran["aten::group_norm"] == 1
