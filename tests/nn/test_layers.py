"""The layers of `convolt.nn`."""

import inspect
import pickle

import pytest
import torch

import convolt
from convolt import nn
from nn.layer_checks import assert_close, assert_matches, convolves_with, in_float64

NAMES = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
every_layer = pytest.mark.parametrize("name", NAMES)


def rank_of(name):
    return int(name[-2])


def sample(name, device):
    return torch.randn(2, 4, *(7, 6, 5)[: rank_of(name)], device=device)


def twins(name, device, *args, **kwargs):
    """Our layer, and torch's in float64 with the same weights."""
    theirs = getattr(torch.nn, name)(*args, **kwargs)
    ours = getattr(nn, name)(*args, **kwargs, device=device)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


@every_layer
def test_the_constructor_is_torchs(name):
    def parameters(cls):
        return [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]

    def seeded(cls):
        torch.manual_seed(1)
        return cls(4, 6, 3, 2, 1, groups=2, dilation=2, dtype=torch.float64)

    classes = getattr(nn, name), getattr(torch.nn, name)
    assert issubclass(*classes)
    assert parameters(classes[0]) == parameters(classes[1])
    ours, theirs = map(seeded, classes)
    assert repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@every_layer
@pytest.mark.parametrize("batched", [True, False])
def test_values_and_gradients(name, batched, device):
    ours, theirs = twins(name, device, 4, 6, 3, stride=2, padding=1, dilation=2, groups=2)
    x = sample(name, device) if batched else sample(name, device)[0]
    assert convolves_with(ours, x) == {"convolt"}
    assert_matches(ours, theirs, x)
    if x.is_cuda:  # where a layer this small went to torch
        with convolt.options(vendor=False):
            assert_matches(*twins(name, device, 4, 6, 3, stride=2, padding=1, groups=2), x)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding", [(2, 1), "same", "valid"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_torchs_padding(padding, mode, device):
    ours, theirs = twins("Conv2d", device, 4, 4, (2, 3), padding=padding, padding_mode=mode)
    x = sample("Conv2d", device)
    assert_matches(ours, theirs, x)
    assert_matches(convolt.accelerate(in_float64(theirs).to(x)), theirs, x)


@pytest.mark.parametrize(
    ("name", "settings", "weight", "x", "expected"),
    [
        ("Conv1d", {"stride": 2, "padding": "same"}, [1, 1, 1], [1, 2, 3, 4, 5, 6], [6, 12, 11]),
        ("Conv1d", {"padding": "causal"}, [1, 10, 100], [1, 2, 3], [100, 210, 321]),
        (
            "Conv1d",
            {"padding": [[2, 1]], "padding_mode": "symmetric"},
            [1],
            [1, 2],
            [2, 1, 1, 2, 2],
        ),
        ("Conv1d", {"padding": 3, "padding_mode": "reflect"}, [1], [1, 2], [2, 1] * 4),
        (
            "Conv2d",
            {"padding": ((1, 0), (0, 1)), "padding_mode": ["replicate", "zeros"]},
            [[1]],
            [[1], [2]],
            [[1, 0], [1, 0], [2, 0]],
        ),
        (
            "ConvTranspose1d",
            {"stride": 2, "padding": 1, "output_padding": 1, "padding_mode": "circular"},
            [1, 10, 100],
            [1, 2, 3],
            [10, 102, 20, 203, 30, 301],
        ),
        (
            "ConvTranspose1d",
            {"stride": 2, "padding": "same"},
            [1, 10, 100],
            [1, 2],
            [1, 10, 102, 20],
        ),
    ],
)
def test_padding_that_torch_lacks(name, settings, weight, x, expected, device):
    weight, x = (torch.tensor([[values]], device=device).float() for values in (weight, x))
    layer = getattr(nn, name)(1, 1, weight.shape[2:], bias=False, **settings, device=device)
    layer.load_state_dict({"weight": weight})
    assert_close(pickle.loads(pickle.dumps(layer))(x), torch.tensor([[expected]]).double())
    assert f"padding={layer.padding}" in repr(layer)


@pytest.mark.parametrize(
    "edits",
    [
        {"padding_mode": "circular"},
        {"padding": (0, 0)},
        {"padding": (0, 0), "padding_mode": "circular"},
        {"_reversed_padding_repeated_twice": (2, 0, 0, 1), "padding_mode": "circular"},
    ],
)
def test_edited_attributes_act_as_in_torch(edits, device):
    ours, theirs = twins("Conv2d", device, 4, 4, (2, 3), padding=(2, 1))
    vars(ours).update(edits)
    vars(theirs).update(edits)
    assert_matches(ours, theirs, sample("Conv2d", device))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("batched", [True, False])
def test_output_size_is_torchs(rank, batched, device):
    name = f"ConvTranspose{rank}d"
    ours, theirs = twins(name, device, 4, 6, 3, stride=2, padding=1, dilation=2, groups=2)
    x = sample(name, device) if batched else sample(name, device)[0]
    size = (16, 13, 12)[:rank]
    assert_matches(ours, theirs, x, output_size=size)
    y = ours(x, size)
    torch.testing.assert_close(ours(x, y.shape), y)


@pytest.mark.parametrize("padding", ["valid", ((2, 0), (0, 1))])
@pytest.mark.parametrize("size", [(6, 7), (7, 6)])
def test_output_size_gives_the_adjoint(padding, size, device):
    settings = {"stride": 2, "padding": padding, "padding_mode": "reflect", "bias": False}
    down = nn.Conv2d(4, 4, 3, **settings, dtype=torch.float64)
    up = nn.ConvTranspose2d(4, 4, 3, **settings, device=device)
    up.load_state_dict(down.state_dict())
    x = torch.randn(2, 4, *size, dtype=torch.float64, requires_grad=True)
    y = down(x)
    (expected,) = torch.autograd.grad(y, x, y)
    assert_close(up(y.to(up.weight), output_size=x.shape), expected)


@pytest.mark.parametrize(
    ("padding", "good", "bad", "message"),
    [
        (1, [10], [11], r"output_size=\[11\] is out of reach.* from \(9,\) to \(10,\)"),
        (1, [9], [8], r"from \(9,\) to \(10,\)"),
        ("same", [10], [11], r"from \(10,\) to \(10,\)"),
        (1, [1, 1, 9], [1, 9], r"output_size=\[1, 9\] does not suit"),
    ],
)
def test_output_size_limits(padding, good, bad, message):
    layer, x = nn.ConvTranspose1d(1, 1, 3, 2, padding), torch.ones(1, 1, 5)
    assert layer(x, good).shape[-1] == good[-1]
    with pytest.raises(ValueError, match=message):
        layer(x, bad)


def test_compiles_with_dynamic_sizes(device):
    ours, theirs = twins("ConvTranspose1d", device, 4, 6, 3, 2, 1, dilation=2, groups=2)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, size in [(7, 16), (9, 19)]:
        x = torch.randn(2, 4, length, device=device)
        assert_matches(compiled, theirs, x, output_size=[size])


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("padding", "full", ValueError),
        ("padding", -1, ValueError),
        ("padding", (1, 1, 1, 1), ValueError),
        ("padding", 1.5, TypeError),
        ("padding_mode", "wrap", ValueError),
        ("padding_mode", ("zeros",) * 3, ValueError),
        ("kernel_size", (3, 3, 3), ValueError),
        ("stride", 0, ValueError),
        ("groups", 3, ValueError),
    ],
)
def test_bad_arguments_are_refused_at_construction(cls, name, value, error):
    with pytest.raises(error, match=name):
        cls(4, 4, **{"kernel_size": 3, name: value})
