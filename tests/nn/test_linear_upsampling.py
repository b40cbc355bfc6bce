"""`accelerate` takes a linear `nn.Upsample`, and no answer changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from nn.layer_checks import assert_same_run, operators_of, reloaded, twins


def bilinear(**settings):
    return nn.Upsample(**{"scale_factor": 2, "mode": "bilinear", **settings})


def decoders(layer, device, **options):
    rank = 3 if layer.mode == "trilinear" else 2
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(4, 4, 1), layer)
    return *twins(model, device, **options), torch.randn(2, 4, *(2, 3, 4)[-rank:], device=device)


LAYERS = {  # and whether our kernel runs it
    "bilinear": (bilinear(), True),
    "corners": (nn.UpsamplingBilinear2d(scale_factor=4), True),
    "trilinear": (nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"), True),
    "to a size": (bilinear(size=(6, 8), scale_factor=None), False),
    "by a fraction": (bilinear(scale_factor=(2, 1.5)), False),
    "by one": (bilinear(scale_factor=1), False),
    "bicubic": (bilinear(mode="bicubic"), False),
}


@pytest.mark.parametrize("order", [convolt.to_channels_first, convolt.to_channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, order, device):
    layer, is_ours = LAYERS[name]
    ours, theirs, x = decoders(layer, device)
    ran = assert_same_run(ours, theirs, order(x))
    assert ran["convolt.upsample"] == ran["convolt.upsample_backward"] == is_ours


def test_small_calls_stay_on_torch_by_default(device):
    ours, _, x = decoders(bilinear(), device)
    with torch.autograd.profiler.profile() as profile:
        ours(x)
    assert not any(event.name.startswith("convolt.upsample") for event in profile.function_events)


def test_without_fuse_and_after_restore_it_is_torchs(device):
    assert type(decoders(bilinear(), device, fuse=False)[0][1]) is nn.Upsample
    assert type(convolt.restore(decoders(bilinear(), device)[0])[1]) is nn.Upsample


def test_a_pickle_opens_accelerated(device):
    ours, theirs, x = decoders(bilinear(), device)
    assert assert_same_run(reloaded(ours), theirs, x)["convolt.upsample"]


def test_later_settings_count(device):
    ours, theirs, x = decoders(bilinear(), device)
    for name, value in (("align_corners", True), ("scale_factor", 4.0), ("mode", "bicubic")):
        for model in (ours, theirs):
            setattr(model[1], name, value)
        assert_same_run(ours, theirs, x)


@pytest.mark.parametrize(("owner", "name"), [(F, "interpolate"), (nn.Upsample, "forward")])
def test_a_patch_wins(owner, name, device, monkeypatch):
    ours, theirs, x = decoders(bilinear(), device)
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    assert not assert_same_run(ours, theirs, x)["convolt.upsample"]


def test_autocast_gives_torchs_dtype(device):
    ours, theirs, x = decoders(bilinear(), device)
    with torch.autocast(device.type, torch.float16), operators_of() as ran:
        torch.testing.assert_close(ours(x), theirs(x), rtol=4e-3, atol=4e-3)
    assert ran["convolt.upsample"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_compiled_it_is_ours_only_in_training(trains, dynamic, device):
    ours, theirs, x = decoders(bilinear(align_corners=True), device)
    torch.compiler.reset()
    fast = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with torch.set_grad_enabled(trains):
        assert bool(assert_same_run(fast, theirs, x)["convolt.upsample"]) == trains


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_torchs_operator(strict, device):
    ours, _, x = decoders(bilinear(), device)
    with convolt.options(vendor=False):
        graph = str(torch.export.export(ours, (x,), strict=strict).graph)
    assert "upsample_bilinear2d" in graph and "convolt.slide" not in graph
