"""A model's own `cat` and `pad` move into the convolution, and never change a result."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.nn.deferred_padding import Padded
from nn.layer_checks import assert_matches, in_float64, is_channels_last, reloaded

pytestmark = pytest.mark.usefixtures("subclasses_are_redirected")


@pytest.fixture
def copies(monkeypatch):
    """The placeholders that had to be filled."""
    filled, compute = [], Padded.compute
    monkeypatch.setattr(Padded, "compute", lambda padded: filled.append(padded) or compute(padded))
    return filled


class Cached(nn.Conv3d):
    def forward(self, x, cache=None):
        widths = [1, 1, 1, 1, 2, 0]
        if cache is not None:
            x = torch.cat([cache.to(x.device), x], dim=2)
            widths[4] -= cache.shape[2]
        return super().forward(F.pad(x, widths))


class Wrapper(nn.Module):
    def __init__(self, widths=(1, 2, 2, 0), mode="replicate", **settings):
        super().__init__()
        self.widths, self.mode = widths, mode
        self.conv = nn.Conv2d(4, 4, 3, **settings)

    def forward(self, x):
        return self.conv(F.pad(x, self.widths, mode=self.mode))


class ReadsIt(Wrapper):
    def forward(self, x):
        x = F.pad(x, self.widths)
        return self.conv(x) + x.sum()


class ReturnsIt(Wrapper):
    def forward(self, x):
        self.kept = F.pad(x, self.widths)
        return self.conv(self.kept), self.kept


class OverwritesTheSource(Wrapper):
    def forward(self, x):
        x = x.clone()
        padded = F.pad(x, self.widths)
        x.zero_()
        return self.conv(padded)


class PadsWithOnes(Wrapper):
    def forward(self, x):
        return self.conv(F.pad(x, self.widths, value=1.0))


class RepeatsTheCache(Wrapper):
    def forward(self, x):
        return self.conv(F.pad(torch.cat((x * 2, x), 2), self.widths, self.mode))


class PadsTheWeight(Wrapper):
    def forward(self, x):
        return F.conv2d(F.pad(x, self.widths), F.pad(self.conv.weight, (1, 0)))


def extension(x):
    """Reads its argument where no mode sees it."""
    with torch._C.DisableTorchFunction():
        return x.clone()


class CallsAGlobal(nn.Conv2d):
    def forward(self, x):
        return super().forward(extension(F.pad(x, (1, 1))))


class CallsAnAttribute(nn.Conv2d):
    def forward(self, x):
        return super().forward(self.function(F.pad(x, (1, 1))))


class CallsAnArgument(nn.Conv2d):
    def forward(self, x, function):
        return super().forward(function(F.pad(x, (1, 1))))


class CallsFromAMethod(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1)))

    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(extension(x), weight, bias)


@torch.no_grad()
def assert_unchanged(model, *args):
    expected = model(*args)
    actual = convolt.accelerate(model)(*args)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    convolt.restore(model)


def image(device):
    return torch.randn(2, 4, 5, 6, device=device)


@pytest.mark.parametrize("frames", [0, 1, 2])
def test_a_cache_is_read_in_place(frames, device, calls, copies):
    layer = Cached(4, 4, 3, device=device)
    orders = (convolt.to_channels_first, convolt.to_channels_last)
    for order, cache_order in itertools.product(orders, repeat=2):
        x = order(torch.randn(2, 4, 2, 4, 5, device=device))
        cache = cache_order(torch.randn(2, 4, frames, 4, 5, device=device)) if frames else None
        assert_unchanged(layer, x, cache)
        assert calls[-1].input is x
        if order is convolt.to_channels_first or cache_order is order or cache is None:
            assert calls[-1].history is cache
        else:
            assert is_channels_last(calls[-1].history) and torch.equal(calls[-1].history, cache)
    assert not copies


@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect", "circular"])
def test_a_wrapper_makes_no_padded_copy(mode, device, calls, copies):
    model = Wrapper(mode=mode, stride=2).to(device)
    for x in (convolt.to_channels_last(image(device)), image(device)):
        assert_unchanged(model, x)
        assert calls[-1].input is x
    with torch.inference_mode():
        assert is_channels_last(convolt.accelerate(model, channels_last=True)(x))
    assert calls[-1].input is x
    assert not copies


@pytest.mark.parametrize(
    ("mode", "widths", "own", "merges"),
    [
        ("constant", (1, 0), {"padding": "same"}, True),
        ("replicate", (1, 0, 2, 0), {"padding": 1, "padding_mode": "replicate"}, True),
        ("reflect", (0, 0, 2, 0), {"padding": (0, 1)}, True),
        ("replicate", (1, 0, 2, 0), {"padding": 1}, False),
        ("reflect", (1, 0, 2, 0), {"padding": 1, "padding_mode": "reflect"}, False),
        ("constant", (1, -1), {}, False),
    ],
)
def test_paddings_merge_only_where_that_is_exact(mode, widths, own, merges, device, calls):
    assert_unchanged(Wrapper(widths, mode, **own).to(device), image(device))
    assert bool(calls) == merges


@pytest.mark.parametrize(
    "cls", [ReadsIt, ReturnsIt, OverwritesTheSource, PadsWithOnes, RepeatsTheCache, PadsTheWeight]
)
def test_other_uses_see_the_real_values(cls, device):
    model = cls().to(device)
    model.kept = None
    assert_unchanged(model, image(device))


def test_an_unbatched_input(device):
    assert_unchanged(Wrapper(mode="constant").to(device), image(device)[0])


@pytest.mark.parametrize("cls", [CallsAGlobal, CallsAnAttribute, CallsAnArgument, CallsFromAMethod])
def test_foreign_code_is_never_given_a_placeholder(cls, device):
    layer = cls(4, 4, 3, device=device)
    layer.function = extension
    assert_unchanged(layer, image(device), *[extension] * (cls is CallsAnArgument))


def test_a_hook_is_never_given_a_placeholder(device):
    model = Wrapper().to(device)
    model.conv.register_forward_pre_hook(lambda _, args: extension(args[0]))
    assert_unchanged(model, image(device))


@torch.no_grad()
def test_padding_that_torch_refuses_is_still_refused(device):
    model = convolt.accelerate(Wrapper((6, 0, 0, 0), "reflect").to(device))
    with pytest.raises(RuntimeError, match="Padding size"):
        model(image(device))


def test_a_wrapper_trains_compiles_and_traces(device, calls):
    model, x = Wrapper().to(device), image(device)
    reference = in_float64(model)
    assert_matches(convolt.accelerate(model), reference, x)
    assert not calls
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for other in (compiled, torch.fx.symbolic_trace(model)):
            torch.testing.assert_close(other(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_wrapper_is_copied_and_restored(duplicate, device, calls):
    model, x = convolt.accelerate(Wrapper().to(device)), image(device)
    y = duplicate(model)(x)
    assert calls[-1].input is x
    assert type(convolt.restore(model)) is Wrapper
    assert b"convolt" not in pickle.dumps(model)
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)


VIDEO_VAES = {
    "AutoencoderKLWan": {
        "base_dim": 4,
        "z_dim": 4,
        "dim_mult": [1, 1, 1],
        "num_res_blocks": 1,
        "temperal_downsample": [True, True],
    },
    "AutoencoderKLHunyuanVideo": {
        "latent_channels": 4,
        "block_out_channels": (4, 4, 4, 4),
        "layers_per_block": 1,
        "norm_num_groups": 2,
    },
}


@torch.no_grad()
@pytest.mark.parametrize("name", VIDEO_VAES)
def test_video_vaes(name, device, calls, copies):
    vae = getattr(pytest.importorskip("diffusers"), name)(**VIDEO_VAES[name]).to(device).eval()
    clip = torch.randn(1, 3, 9, 16, 16, device=device)

    def round_trip():
        latents = vae.encode(clip).latent_dist.mode()
        return latents, vae.decode(latents).sample

    expected, used = round_trip(), []
    for module in vae.modules():
        if "CausalConv3d" in type(module).__name__:
            module.register_forward_hook(lambda *_: used.append(None))
    for channels_last in (False, True):
        convolt.accelerate(vae, channels_last=channels_last)
        torch.testing.assert_close(round_trip(), expected, rtol=1e-3, atol=1e-3)
    assert len(calls) == len(used) > 0
    assert not copies
