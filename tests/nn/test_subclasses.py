"""Tensor subclasses get torch's result, and those that only carry metadata get our kernels too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils._pytree import tree_map_only

import convolt
from convolt.convolution.call import call
from nn.layer_checks import our_passes
from nn.test_accelerate import Standardised
from nn.test_fuse import norm


class Tagged(torch.Tensor):
    """It carries metadata, in a way that Dynamo cannot trace, as MONAI's `MetaTensor` does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            torch._dynamo.graph_break()
            given = (*args, *(kwargs or {}).values())
            result.tag = next(filter(None, (getattr(arg, "tag", None) for arg in given)), None)
        return result


class Bare(torch.Tensor):
    pass


class Rounded(torch.Tensor):
    """It changes torch's functions, as fake quantisation does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in CHANGED:
            with torch._C.DisableTorchFunctionSubclass():
                args, kwargs = tree_map_only(
                    cls, lambda t: ((8 * t).round() / 8).as_subclass(cls), (args, kwargs)
                )
        return super().__torch_function__(func, types, args, kwargs)


CHANGED = (F.conv2d, F.conv_transpose2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.unfold, F.fold)


class Wrapped(torch.Tensor):
    """It has no memory of its own, and knows only torch's operators, as DTensor and torchao do."""

    def __new__(cls, inner):
        settings = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return cls._make_wrapper_subclass(cls, inner.shape, **settings)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.namespace not in ("aten", "prim", "prims"):
            raise NotImplementedError(func)
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapped(tensors["inner"])


def tagged(x):
    x = x.as_subclass(Tagged)
    x.tag = "scan"
    return x


KINDS = {
    "Tagged": tagged,
    "Bare": lambda x: x.as_subclass(Bare),
    "Rounded": lambda x: x.as_subclass(Rounded),
    "Wrapped": Wrapped,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert getattr(found, "tag", None) == getattr(expected, "tag", None)
    found, expected = (each.inner if type(each) is Wrapped else each for each in (found, expected))
    with torch._C.DisableTorchFunctionSubclass():
        torch.testing.assert_close(found.clone(), expected.clone(), rtol=1e-4, atol=1e-4)


@pytest.fixture
def x(device):
    torch.compiler.reset()
    return torch.randn(2, 4, 4, 4, device=device)


LAYERS = {
    "Conv2d": (4, 4, 3, 1, 1),
    "ConvTranspose2d": (4, 4, 3, 2, 1, 1),
    "MaxPool2d": (3, 2, 1),
    "AvgPool2d": (3, 2, 1, True),
    "Unfold": (2, 1, 1),
    "Fold": ((3, 3), 2),
}


@every_kind
@pytest.mark.parametrize("name", LAYERS)
def test_as_the_input_of_every_operator(name, kind, x):
    """Layers of `convolt.nn` call the public functions, so this covers those too."""
    plain, ours = (getattr(each, name)(*LAYERS[name]).to(x.device) for each in (nn, convolt.nn))
    ours.load_state_dict(plain.state_dict())
    given = KINDS[kind](x[:, 0] if name == "Fold" else x)
    accelerated = [convolt.accelerate(copy.deepcopy(plain), channels_last=f) for f in (False, True)]
    for layer in (ours, *accelerated, convolt.accelerate(copy.deepcopy(ours), channels_last=True)):
        assert_same(layer(given), plain(given))
    runs_ours = kind in ("Tagged", "Bare") and our_passes(ours, given.as_subclass(torch.Tensor))
    assert our_passes(ours, given) == our_passes(accelerated[0], given) == runs_ours


@every_kind
@pytest.mark.parametrize("cls", [nn.Conv2d, Standardised, convolt.nn.Conv2d])
def test_gradients(cls, kind, x):
    layer = cls(4, 4, 3, padding=1, device=x.device)
    plain = (nn.Conv2d if cls is convolt.nn.Conv2d else cls)(4, 4, 3, padding=1, device=x.device)
    plain.load_state_dict(layer.state_dict())
    given = KINDS[kind](x).requires_grad_()
    results = []
    for each in (convolt.accelerate(layer), plain):
        each(given).square().sum().backward()
        results.append((given.grad, each.weight.grad))
        given.grad = None
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


@torch.no_grad()
@pytest.mark.usefixtures("quantizing_always_pays")
@pytest.mark.parametrize("kind", ["Rounded", "Wrapped"])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "1.running_var", "3.weight"])
@pytest.mark.usefixtures("onednn_takes_epilogues")
def test_as_a_weight(name, kind, x):
    layers = nn.Conv2d(4, 4, 3), norm(), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2), nn.ReLU()
    plain = nn.Sequential(*layers).to(x.device).eval()
    precision = "int8" if name == "0.weight" else None
    model = convolt.accelerate(
        copy.deepcopy(plain), fuse=True, channels_last=True, precision=precision
    )
    for each in (model, plain):
        layer, key = each[int(name[0])], name[2:]
        held = layer._parameters if key in layer._parameters else layer._buffers
        held[key] = KINDS[kind](held[key].detach())
    assert_same(model(x), plain(x))


class Packed(torch.Tensor):
    """It stores a weight in another shape and dtype, as GGUF loaders do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.conv2d:
                args = (args[0], args[1].view(torch.float32).view(4, 4, 3, 3), *args[2:])
            return func(*args, **(kwargs or {}))


@torch.no_grad()
def test_a_packed_weight(x):
    layer = nn.Conv2d(4, 4, 3, device=x.device)
    expected = layer(x)
    layer._parameters["weight"] = layer.weight.flatten().view(torch.uint8).as_subclass(Packed)
    assert_same(convolt.accelerate(layer)(x), expected)


@torch.no_grad()
def test_a_subclass_that_arises_within_a_fused_parent(x):
    plain = nn.Sequential(nn.Tanh(), nn.Conv2d(4, 4, 3), norm(), nn.ReLU()).to(x.device).eval()
    plain[0].register_forward_hook(lambda _, args, y: y.as_subclass(Rounded))
    assert_same(convolt.accelerate(copy.deepcopy(plain), fuse=True)(x), plain(x))


@pytest.mark.parametrize("kind", ["Tagged", "Wrapped"])
def test_paddings_and_layouts_that_torch_lacks(kind, x):
    w = torch.randn(3, 2, 2, 4, device=x.device)
    settings = {"padding": "causal", "padding_mode": "replicate", "flip": True, "layout": "NHWC"}
    found = convolt.conv(KINDS[kind](x), w, **settings)
    assert_same(found, KINDS[kind](convolt.conv(x, w, **settings)))
    assert found.is_contiguous()


@torch.no_grad()
@pytest.mark.parametrize("kind", ["Bare", "Wrapped"])
def test_a_stream(kind, x):
    layer, x = convolt.nn.CausalConv1d(4, 4, 3, device=x.device), x.flatten(2)
    _, state = layer.step(KINDS[kind](x[..., :5]))
    found, _ = layer.step(KINDS[kind](x[..., 5:]), state)
    assert_same(found, KINDS[kind](layer(x)[..., 5:]))


def unet(x):
    layers = nn.Conv2d(4, 4, 3, padding=1), nn.MaxPool2d(2), Standardised(4, 4, 1)
    return nn.Sequential(*layers, nn.Tanh(), nn.ConvTranspose2d(4, 4, 2, 2)).to(x.device)


@torch.no_grad()
@every_kind
def test_compiled_with_no_more_graphs_than_torch(kind, x):
    plain, given, counts = unet(x), KINDS[kind](x), []
    for model in (plain, convolt.accelerate(copy.deepcopy(plain))):
        torch.compiler.reset()
        counter = CompileCounter()
        assert_same(torch.compile(model, backend=counter)(given), plain(given))
        counts.append(counter.frame_count)
    assert counts[1] <= counts[0]


def test_dynamo_compiles_none_of_our_functions_alone(x):
    """As it would try to beneath a caller that it has given up on, for any tensor."""
    counter, w = CompileCounter(), torch.randn(4, 4, 3, 3, device=x.device, requires_grad=True)
    layer = convolt.accelerate(nn.Conv2d(4, 4, 1, device=x.device))

    @torch.compiler.disable(recursive=False)
    def step():
        layer(x).sum().backward()
        call("conv", x, w, None, (1, 0, 1, 1, "zeros", False, None), None).sum().backward()

    torch.compile(lambda: step(), backend=counter)()
    assert counter.frame_count == 0


@pytest.mark.parametrize("function", [convolt.conv, convolt.conv_transpose])
@pytest.mark.parametrize("mode", ["zeros", "circular", "symmetric"])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_subclass_keeps_the_memory_order_of_a_plain_tensor(function, mode, rank, device):
    x = convolt.to_channels_last(torch.randn(2, 4, *[5] * rank, device=device))
    w = torch.randn(4, 4, *[3] * rank, device=device)
    settings = {"padding": ((2, 0),) * rank, "padding_mode": mode}
    found = function(x.as_subclass(Bare), w, **settings)
    assert found.stride() == function(x, w, **settings).stride()
