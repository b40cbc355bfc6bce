"""`accelerate(precision=...)` quantises inference, and only inference."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.convolution import quantize
from convolt.nn import acceleration
from nn.layer_checks import WRITES, assert_matches, in_float64, reloaded

pytestmark = pytest.mark.usefixtures("quantizing_always_pays")

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
TOLERANCES = {"int8": 0.02, "fp8": 0.08}
every_precision = pytest.mark.parametrize("precision", DTYPES)


class Cached(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(torch.cat([x[:, :, :1], x], 2), (1, 1, 1, 0)))


class Doubled(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, 2 * self.weight)


def prepare(model, device, precision="int8", **options):
    """The marked model, its float64 reference and an input."""
    if precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    reference = in_float64(model.eval())
    convolt.accelerate(model.to(device), precision=precision, **options)
    return model, reference, torch.randn(2, 16, 5, 4, device=device)


@torch.no_grad()
def assert_near(y, reference, x, precision="int8"):
    """In each channel, since those have their own scales."""
    expected = reference(x.cpu().double()).transpose(0, 1).flatten(1)
    error = y.cpu().transpose(0, 1).flatten(1) - expected
    assert (error.norm(dim=1) <= 2 * TOLERANCES[precision] * expected.norm(dim=1)).all()


@torch.no_grad()
@every_precision
@pytest.mark.parametrize("cls", [nn.Conv2d, Cached])
def test_values_dtype_and_memory_order(cls, precision, device, calls):
    layer = cls(16, 16, 3, padding=1, bias=False)
    layer.weight.mul_(torch.logspace(-3, 3, 16).view(-1, 1, 1, 1))[5].zero_()
    plain = copy.deepcopy(layer).to(device)
    layer, reference, x = prepare(layer, device, precision)
    for given in (x, convolt.to_channels_last(x)):
        y = layer(given)
        assert_near(y, reference, x, precision)
        assert (y.dtype, y.stride()) == (x.dtype, plain(given).stride())
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert_near(y, reference, x, precision)
    assert y.dtype == torch.bfloat16
    assert [call.weight.dtype for call in calls] == [DTYPES[precision]] * 3
    assert calls[0].weight.stride(1) == 1


@torch.no_grad()
@every_precision
def test_with_fusion(precision, device, calls):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    model[1].weight.uniform_(1, 4), model[1].bias.fill_(2)
    model, reference, x = prepare(model, device, precision, fuse=True, channels_last=True)
    assert_near(model(x), reference, x, precision)
    assert (calls[0].weight.dtype, calls[0].activation) == (DTYPES[precision], "relu")
    assert_near(model[0](x), reference[0], x, precision)


@torch.no_grad()
def test_a_stream(device, calls):
    layer, reference, x = prepare(convolt.nn.CausalConv1d(16, 16, 3), device)
    x = x.flatten(2)
    first, state = layer.step(x[..., :7])
    assert_near(torch.cat([first, layer.step(x[..., 7:], state)[0]], 2), reference, x)
    assert [call.input.dtype for call in calls] == [torch.int8] * 2


def test_other_calls_keep_their_precision(device, calls, monkeypatch):
    layer, reference, x = prepare(nn.Conv2d(16, 16, 3), device)
    assert_matches(layer, reference, x)
    with torch.no_grad():
        layer.train()(x)
        layer.eval()(x[0])
        copy.deepcopy(layer).double()(x.double())
        for other in (Doubled(16, 16, 3), nn.ConvTranspose2d(16, 16, 3)):
            prepare(other, device)[0](x)
        convolt.accelerate(copy.deepcopy(layer))(x)
        monkeypatch.setattr("convolt.nn.calls.quantizing_pays", lambda *_: False)
        layer(x)
    assert not calls


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("fuse", [False, True])
def test_any_write_to_any_tensor_takes_effect(fuse, write, device, calls):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))
    model, reference, x = prepare(model, device, fuse=fuse)
    model(x)
    tensors = [[*each.parameters(), *each.buffers()][:6] for each in (model, reference)]
    for pair in zip(*tensors, strict=True):
        for tensor in pair:
            WRITES[write](tensor)
        assert_near(model(x), reference, x)
    assert {call.weight.dtype for call in calls} == {torch.int8}


@torch.no_grad()
@every_precision
def test_copies_and_restore(precision, device):
    layer, _, x = prepare(nn.Conv2d(16, 16, 3), device, precision)
    y = layer(x)
    for twin in (copy.deepcopy(layer), reloaded(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), y)
    assert b"convolt" not in pickle.dumps(convolt.restore(layer))


@torch.no_grad()
@pytest.mark.parametrize(("cls", "precision"), [(nn.Conv2d, "fp8"), (Cached, "int8")])
def test_a_graph_derives_its_own_weights(cls, precision, device):
    layer, reference, x = prepare(cls(16, 16, 3), device, precision)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(layer, (x,)).module()
    for other in (compiled, exported):
        torch.testing.assert_close(other(x), layer(x))
    layer.weight.data.neg_(), reference.weight.neg_()
    assert_near(compiled(x), reference, x, precision)


@pytest.mark.parametrize(("precision", "error"), [("int4", ValueError), (torch.int8, TypeError)])
def test_an_unknown_precision_changes_nothing(precision, error):
    layer = nn.Conv1d(1, 1, 1)
    with pytest.raises(error, match=r"precision=.*'int8', 'fp8' or None"):
        convolt.accelerate(layer, precision=precision)
    assert type(layer) is nn.Conv1d


def test_a_device_without_fp8_changes_nothing(monkeypatch):
    def refuse(dtype, device):
        raise ValueError("no fp8")

    monkeypatch.setattr(acceleration, "check_precision", refuse)
    layer = nn.Conv1d(1, 1, 1)
    with pytest.raises(ValueError, match="no fp8"):
        convolt.accelerate(layer, precision="fp8")
    assert type(layer) is nn.Conv1d


@pytest.mark.parametrize(
    ("shape", "weight", "paying_orders"),
    [
        ((1, 512, 256, 256), (512, 512, 3, 3), {"first", "last"}),
        ((1, 128, 1024, 1024), (128, 128, 3, 3), {"first"}),  # which saves a transpose
        ((128, 256, 56, 56), (64, 256, 1, 1), set()),
        ((1, 512, 4, 4), (512, 512, 3, 3), set()),
        ((64, 512, 256, 256), (512, 1, 3, 3), set()),
    ],
)
def test_only_layers_that_gain_are_quantized(shape, weight, paying_orders, monkeypatch):
    first = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    inputs = {"first": first, "last": first.contiguous(memory_format=torch.channels_last)}
    rest = (weight, (1, 1), shape[1] // weight[1])
    assert not any(quantize.quantizing_pays(x, *rest) for x in inputs.values())
    monkeypatch.setattr(quantize, "is_measured", lambda _: True)
    paying = {order for order, x in inputs.items() if quantize.quantizing_pays(x, *rest)}
    assert paying == paying_orders
