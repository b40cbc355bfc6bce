"""Hooks that take a layer's `forward` keep it on convolt, whether they came before or after."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import convolt
from nn.layer_checks import convolves_with
from nn.test_accelerate import Standardised
from nn.test_deferred_padding import VIDEO_VAES, Wrapper
from nn.test_fuse import stack


def offloaded(layer):
    """A wrapper for its calls. The weights are on the meta device between them."""
    held = dict(layer._parameters)

    def around(forward, *args, **kwargs):
        layer._parameters.update(held)
        result = forward(*args, **kwargs)
        unload()
        return result

    def unload():
        layer._parameters.update({k: v if v is None else v.to("meta") for k, v in held.items()})

    unload()
    return around


def in_an_attribute(layer):
    """As Accelerate does."""
    layer._kept, around = layer.forward, offloaded(layer)
    layer.forward = functools.partial(lambda module, *args: around(module._kept, *args), layer)


def in_an_object(layer):
    """As Diffusers does, here with two hooks."""

    def add(around):
        kept = SimpleNamespace(forward=layer.forward, around=around)
        layer.forward = lambda x: kept.around(kept.forward, x)

    add(offloaded(layer))
    add(lambda forward, x: forward(x))


def in_a_closure(layer):
    forward, around = layer.forward, offloaded(layer)
    layer.forward = lambda x: around(forward, x)


def network():
    layers = Standardised(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2), Wrapper(), stack()
    return nn.Sequential(*layers, nn.Unfold(1)).eval()


@torch.no_grad()
@pytest.mark.parametrize("hook", [in_an_attribute, in_an_object, in_a_closure])
@pytest.mark.parametrize("accelerate_first", [False, True])
def test_offloaded_layers_run_on_convolt(accelerate_first, hook, device):
    model, x = network().to(device), torch.randn(2, 4, 5, 4, device=device)
    expected = model(x)
    if accelerate_first:
        convolt.accelerate(model, fuse=True)
    for module in model.modules():
        hook(module)
    if not accelerate_first:
        convolt.accelerate(model, fuse=True)

    assert (len(convolt.report(model).taken), convolt.report(model).left) == (5, {})
    assert convolves_with(model, x) == {"convolt"}
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
    assert convolves_with(convolt.restore(model), x) == {"aten"}
    torch.testing.assert_close(model(x), expected)


@torch.no_grad()
def test_a_hook_that_came_first_compiles(device):
    model, x = network().to(device), torch.randn(2, 4, 5, 4, device=device)
    expected = model(x)
    for layer in model:
        layer._kept = layer.forward
        layer.forward = functools.partial(lambda module, x: module._kept(x), layer)
    torch.compiler.reset()
    fast = torch.compile(convolt.accelerate(model), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-4)


def test_a_method_that_is_kept_elsewhere_outlives_restore(device):
    layer, x = nn.MaxPool1d(2), torch.randn(1, 2, 4, device=device)
    kept = [convolt.accelerate(layer).forward]
    torch.testing.assert_close(kept[0](x), layer(x))
    assert convolves_with(lambda: convolt.restore(layer) and kept[0](x)) == set()


@torch.no_grad()
def test_diffusers_hooks_on_a_video_vae(device, calls):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.hooks import HookRegistry, ModelHook

    vae = diffusers.AutoencoderKLWan(**VIDEO_VAES["AutoencoderKLWan"]).to(device).eval()
    unhooked = convolt.report(convolt.accelerate(copy.deepcopy(vae)))
    for module in vae.modules():
        for name in ("first", "second"):
            HookRegistry.check_if_exists_or_initialize(module).register_hook(ModelHook(), name)
    assert vars(convolt.report(convolt.accelerate(vae))) == vars(unhooked)

    x = torch.randn(1, 3, 2, 4, 4, device=device)
    vae.encoder.conv_in(x)
    assert calls[0].input is x  # its padding is still read in place
