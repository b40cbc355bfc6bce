"""Frames that a model repeats, or cuts for its cache, cost no copy of the clip."""

import copy
import itertools

import pytest
import torch
from torch import nn

import convolt
from nn.test_deferred_padding import assert_unchanged, copies, extension  # noqa: F401

pytestmark = pytest.mark.usefixtures("subclasses_are_redirected")
ORDERS = (convolt.to_channels_first, convolt.to_channels_last)


class ChecksItsSize(nn.Conv3d):
    def forward(self, x):
        return super().forward(x if x.shape[2] < 100 else x[:, :, :100])


class Streams(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ChecksItsSize(4, 4, 3, padding=(0, 1, 1))

    def forward(self, x, cache=None):
        x = torch.cat(([x[:, :, :1]] * 2 if cache is None else [cache]) + [x], dim=2)
        cache = x[:, :, -2:].clone()
        return self.conv(x), cache


class RepeatsBothEnds(Streams):
    def forward(self, x):
        first = x[:, :, :1, :, :].repeat((1, 1, 2, 1, 1))
        last = x[:, :, -1:].repeat(1, 1, 1, 1, 1)
        return self.conv(torch.concatenate([first, x, last], dim=2))


class RepeatsAnotherFrame(Streams):
    def forward(self, x):
        return self.conv(torch.cat([x[:, :, 1:2], x[:, :, :1], x], 2))


class OverwritesARepeat(Streams):
    def forward(self, x):
        before, after = x[:, :, :1].repeat(1, 1, 2, 1, 1), x[:, :, :1].repeat(1, 1, 2, 1, 1)
        before.mul_(2)
        clips = torch.cat([before, x], 2), torch.cat([after, x], 2)
        after.zero_()
        return self.conv(clips[0]), self.conv(clips[1]), clips[1], after


class OverwritesTheFrame(Streams):
    def forward(self, x):
        x = x.clone()
        first = x[:, :, :1].repeat(1, 1, 2, 1, 1)
        x[:, :, :1].zero_()
        return self.conv(torch.cat([first, x], 2))


class WritesThroughACut(Streams):
    def forward(self, x):
        clip = torch.cat([x[:, :, :1], x], 2)
        clip[:, :, -2:].zero_()
        return self.conv(clip), x


class WritesBehindACut(Streams):
    def forward(self, x):
        clip = torch.cat([x[:, :, :1], x], 2)
        view = clip[:, :, -2:]
        clip.mul_(2)
        return self.conv(clip), view.clone(), view


class ReshapesBehindACut(Streams):
    def forward(self, x):
        clip = torch.cat([x[:, :, :1], x], 2)
        view = clip[:, :, -2:]
        clip.transpose_(3, 4)
        return self.conv(clip), view


class CutsThePadding(Streams):
    def forward(self, x):
        clip = torch.cat([x * 2, x], 2)
        return self.conv(clip), clip[:, :, 2:4].clone(), clip[:, :, 5:5].clone()


def clip(device, batch=2, frames=3):
    return torch.randn(batch, 4, frames, 4, 5, device=device)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_stream_is_read_in_place(has_cache, batch, device, calls, copies):  # noqa: F811
    model = Streams().to(device)
    for order, cache_order in itertools.product(ORDERS, repeat=2):
        x = order(clip(device, batch))
        assert_unchanged(model, x, cache_order(clip(device, batch, 2)) if has_cache else None)
        assert calls[-1].input is x
    assert not copies


@pytest.mark.parametrize("frames", [1, 3])
def test_repeated_ends_are_read_in_place(frames, device, calls, copies):  # noqa: F811
    for order in ORDERS:
        x = order(clip(device, frames=frames))
        assert_unchanged(RepeatsBothEnds().to(device), x)
        assert calls[-1].input is x and calls[-1].history is None
    assert not copies


@pytest.mark.parametrize(
    "cls",
    [
        *(Streams, RepeatsAnotherFrame, OverwritesARepeat, OverwritesTheFrame),
        *(WritesThroughACut, WritesBehindACut, ReshapesBehindACut, CutsThePadding),
    ],
)
def test_other_uses_see_the_real_values(cls, device):
    for order in ORDERS:
        x = order(clip(device, frames=1 if cls is Streams else 3))
        assert_unchanged(cls().to(device), x)


class StreamsSound(Streams):
    def forward(self, x, cache=None):
        x = torch.cat(([x[:, :, :1]] * 2 if cache is None else [cache]) + [x], dim=2)
        return self.conv(x), x[:, :, -2:].clone().view(len(x), -1), x.view(len(x), -1)


@pytest.mark.parametrize("has_cache", [False, True])
def test_joined_sound_is_channels_first_as_in_torch(has_cache, device):
    model = StreamsSound()
    model.conv = nn.Conv1d(4, 4, 3)
    x, cache = (torch.randn(2, length, 4, device=device).mT for length in (6, 2))
    assert_unchanged(model.to(device), x, cache if has_cache else None)


class AddsBehindACut(Streams):
    def forward(self, x, terms):
        clip = torch.cat([x[:, :, :1], x], 2)
        view = clip[:, :, -2:]
        clip += terms[0]
        return self.conv(clip), view


def test_a_cut_shares_a_gradient_that_its_whole_gets_later(device):
    theirs = AddsBehindACut().to(device).requires_grad_(False)
    ours, term = convolt.accelerate(copy.deepcopy(theirs)), clip(device, frames=4).requires_grad_()
    grads = [torch.autograd.grad(m(clip(device), [term])[1].sum(), term) for m in (ours, theirs)]
    torch.testing.assert_close(*grads)


class Leaks(nn.Conv3d):
    def forward(self, x):
        return super().forward(extension(x))


def test_a_subclass_with_foreign_code_is_never_given_a_placeholder(device):
    model = Streams()
    model.conv = Leaks(4, 4, 3)
    assert_unchanged(model.to(device), clip(device))


@pytest.mark.parametrize("name", ["cogvideox", "mochi", "ltx", "causal ltx"])
def test_the_layers_of_diffusers(name, device, calls, copies):  # noqa: F811
    vaes = pytest.importorskip("diffusers.models.autoencoders")
    if name.endswith("ltx"):
        layer = vaes.autoencoder_kl_ltx.LTXVideoCausalConv3d(4, 4, is_causal=name != "ltx")
    else:
        mode = "first" if name == "cogvideox" else "replicate"
        layer = vaes.autoencoder_kl_cogvideox.CogVideoXCausalConv3d(4, 4, 3, pad_mode=mode)
    caches = [()] + [(clip(device, frames=2),)] * (name == "cogvideox")
    for order, cache in itertools.product(ORDERS, caches):
        x = order(clip(device))
        assert_unchanged(layer.to(device), x, *cache)
        assert calls[-1].input is x
    assert not copies
