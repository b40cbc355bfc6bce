"""Results have the strides that torch gives them, on a seeded sweep of layers and inputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import convolt

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])

COUNT = 100
DTYPES = (torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16)
MODES = ("zeros", "zeros", "reflect", "replicate", "circular")


def last(tensor):
    """Unlike `contiguous`, this also gives axes of size one the strides of that order."""
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


ORDERS = (
    lambda x: x,
    last,
    last,
    lambda x: last(torch.cat([x, x], 1))[:, : x.shape[1]],
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
)


def convolution(rank, channels, choice):
    groups = choice((1, 1, channels))
    settings = {"groups": groups, "dilation": choice((1, 1, 2)), "stride": choice((1, 1, 2))}
    sizes = channels, groups * choice((1, 2)), [choice((1, 2, 3, 4)) for _ in range(rank)]
    if choice((False, False, True)):
        added = choice(range(max(settings["stride"], settings["dilation"])))
        return getattr(nn, f"ConvTranspose{rank}d")(*sizes, output_padding=added, **settings)
    padding = choice((0, 1, "same") if settings["stride"] == 1 else (0, 1))
    cls = getattr(nn, f"Conv{rank}d")
    return cls(*sizes, padding=padding, padding_mode=choice(MODES), **settings)


def pooling(rank, channels, choice):
    window = choice((1, 2, 3)), choice((1, 2))
    if choice((False, True)):
        return getattr(nn, f"AvgPool{rank}d")(*window, window[0] // 2)
    cls = getattr(nn, f"MaxPool{rank}d")
    return cls(*window, window[0] // 2, return_indices=choice((False, True)))


def patches(rank, channels, choice):
    return nn.Unfold(choice((1, 2)), padding=1)


def fused(rank, channels, choice):
    layer = convolution(rank, channels, choice)
    norm = getattr(nn, f"BatchNorm{rank}d")(layer.out_channels)
    return nn.Sequential(layer, *choice(([norm], [norm, nn.ReLU()], [nn.SiLU()]))).eval()


def cases(build, rank, device):
    """Layers of torch's, with an input that they take and their results."""
    choice, count = random.Random(rank).choice, COUNT
    while count:
        shape = choice((1, 2)), choice((1, 3, 4)), *[choice((1, 15, 16)) for _ in range(rank)]
        dtype = choice(DTYPES)
        layer = build(rank, shape[1], choice).to(device, dtype)
        if 1 in shape[2:] and build in (convolution, fused):
            first = next(each for each in layer.modules() if hasattr(each, "groups"))
            if dtype.itemsize == 2 or max(first.stride) > 1:  # oneDNN crashes on some of these
                continue
        if choice((False, False, True)):
            for parameter in layer.parameters():
                parameter.data = last(parameter.data) if parameter.dim() > 2 else parameter.data
        x = choice(ORDERS)(torch.randn(shape).to(device, dtype))
        x = x[0] if build is not fused and choice(range(5)) == 0 else x
        x = x.detach().requires_grad_(build is not fused and choice((False, True)))
        try:
            expected = layer(x)
        except RuntimeError:  # too small an input, or a dtype that torch lacks here
            continue
        count -= 1
        yield layer, x, expected


def placement(result):
    """The strides that matter to `.view`, which are those of axes longer than one."""
    if isinstance(result, tuple):
        return [placement(each) for each in result]
    return [stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1]


def assert_all_alike(results):
    wrong = [
        f"{layer} on {x.shape}, {x.stride()}, {x.dtype}: {placement(found)}, not {placement(right)}"
        for layer, x, right, found in results
        if placement(found) != placement(right)
    ]
    assert not wrong, "\n".join(wrong)


@every_rank
@pytest.mark.parametrize("build", [convolution, fused])
@pytest.mark.usefixtures("onednn_takes_epilogues")
def test_convolutions(build, rank, device):
    """The order is settled before an algorithm is chosen, and the vendor compiles nothing."""
    results = []
    with torch.set_grad_enabled(build is not fused):
        for layer, x, expected in cases(build, rank, device):
            convolt.accelerate(layer, fuse=True)
            with convolt.options(algorithm="vendor"):
                results.append((layer, x, expected, layer(x)))
    assert_all_alike(results)


@pytest.mark.parametrize(
    ("build", "rank"), [(pooling, 1), (pooling, 2), (pooling, 3), (patches, 2)]
)
def test_pooling_and_patches(build, rank, device):
    """Fake tensors spare a kernel for each window."""
    results = []
    for layer, x, expected in cases(build, rank, device):
        with FakeTensorMode() as mode:
            results.append((layer, x, expected, convolt.accelerate(layer)(mode.from_tensor(x))))
    assert_all_alike(results)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("path", ["eager", "ours", "compiled", "deferred"])
def test_a_circular_layer_can_still_be_viewed(path, padding, device):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (0, 0, 0, 0)))

    cls = Padded if path == "deferred" else nn.Conv2d
    layer = cls(3, 4, 3, padding=padding, padding_mode="circular", device=device)
    x = torch.rand(2, 8, 8, 3, device=device).permute(0, 3, 1, 2)
    with torch.no_grad(), convolt.options(vendor=path != "ours"):
        expected = layer(x).view(2, -1)
        convolt.accelerate(layer)
        if path == "compiled":
            torch.compiler.reset()
            layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(layer(x).view(2, -1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_volume_on_the_cpu(dynamic, batch):
    """There torch has a channels-last kernel only for some sizes."""
    layer, x = nn.Conv3d(3, 4, 3), last(torch.rand(batch, 3, 5, 6, 7))
    expected = layer(x).stride()
    torch.compiler.reset()
    fast = torch.compile(
        convolt.accelerate(layer), fullgraph=True, dynamic=dynamic, backend="eager"
    )
    assert fast(x).stride() == expected


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "has_cudnn", "is_last"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"dtype": torch.float64}, True, False),
        ({"padding_mode": "reflect"}, True, False),
        ({"padding_mode": "replicate"}, True, False),
    ],
)
@pytest.mark.parametrize("cls", [convolt.nn.Conv2d, convolt.nn.Conv3d])
def test_the_rules_of_a_gpu(cls, settings, has_cudnn, is_last, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    layer = cls(3, 4, 3, padding=1, bias=False, **settings)
    x = last(torch.empty(1, 3, *layer.kernel_size, dtype=layer.weight.dtype))
    with FakeTensorMode():
        x, weight = (
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")
            for each in (x, layer.weight)
        )
        y = torch.func.functional_call(layer, {"weight": weight}, x)
    assert y.is_contiguous() != is_last
