"""The layers, and accelerating torchvision's."""

import pickle
from dataclasses import replace

import pytest
import torch

from convolt.nn import DeformConv2d, DeformConv3d, accelerate, restore
from deform.deform_checks import SMALL, Case, assert_near

pytestmark = pytest.mark.usefixtures("without_kernels")


def check_layer(layer, case):
    tensors = case.tensors() | {"weight": layer.weight, "bias": layer.bias}
    result = layer(tensors["input"], tensors["offset"], tensors["mask"])
    assert_near(result, case.expect(tensors), 1e-5)
    return result


def test_2d():
    layer = DeformConv2d(4, 6, (2, 3), 2, "same", (1, 2), 2)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert 0.8 < layer.weight.abs().max() * 12**0.5 <= 1
    case = Case(kernel=(2, 3), stride=2, padding="same", dilation=(1, 2), groups=2, offset_groups=4)
    check_layer(pickle.loads(pickle.dumps(layer)), case)


def test_3d():
    layer = DeformConv3d(4, 6, 2, padding=1, bias=False, dtype=torch.float64)
    assert list(layer.state_dict()) == ["weight"]
    assert "kernel_size=(2, 2, 2)" in repr(layer) and "bias=False" in repr(layer)
    check_layer(layer, Case((3, 3, 4), kernel=2, mask=False, dtype=torch.float64))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"groups": 4}, "groups=4"),
        ({"stride": (1, 1, 1)}, "stride="),
        ({"padding": -1}, "padding="),
    ],
)
def test_bad_settings(changes, words):
    with pytest.raises(ValueError, match=words):
        DeformConv2d(4, 6, 3, **changes)


@pytest.mark.parametrize("subclassed", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_accelerate_knows_torchvisions_layer_by_its_name(channels_last, subclassed):
    theirs = type("DeformConv2d", (torch.nn.Module,), {"__module__": "torchvision.ops.deform_conv"})

    class Modulated(theirs):
        def forward(self, input, offset, mask):
            return super().forward(input, offset, mask)

    layer = DeformConv2d(4, 6, 2, padding=(1, 0))
    layer.__class__ = original = Modulated if subclassed else theirs
    result = check_layer(accelerate(layer, channels_last=channels_last), SMALL)
    assert result.is_contiguous() != channels_last
    assert type(restore(layer)) is original


def test_torchvisions_weights_and_settings_carry_over():
    ops = pytest.importorskip("torchvision.ops")
    theirs, ours = (cls(4, 6, 2, 1, (1, 0), 1, 2) for cls in (ops.DeformConv2d, DeformConv2d))
    ours.load_state_dict(theirs.state_dict())
    tensors = replace(SMALL, groups=2).tensors()
    inputs = (tensors["input"], tensors["offset"], tensors["mask"])
    expected = theirs(*inputs)
    assert_near(ours(*inputs), expected, 1e-5)
    assert torch.equal(accelerate(theirs)(*inputs), ours(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accelerated_layer_keeps_torchvisions_order_dtype_and_precision(dtype):
    layer = DeformConv2d(4, 6, 2, padding=(1, 0))
    layer.__class__ = type(
        "DeformConv2d", (torch.nn.Module,), {"__module__": "torchvision.ops.deform_conv"}
    )
    tensors = SMALL.tensors()
    x = tensors["input"].to(dtype, memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        result = accelerate(layer)(x, tensors["offset"], tensors["mask"])
    assert torch.equal(result, layer(x.float(), tensors["offset"], tensors["mask"]).to(dtype))
    assert (result.is_contiguous(), result.dtype) == (True, x.dtype)
