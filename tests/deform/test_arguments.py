"""Layouts, kinds of tensors, and errors."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from convolt import deform_conv
from deform.deform_checks import SMALL, Case, assert_near, leaves

pytestmark = pytest.mark.usefixtures("without_kernels")

PER_PIXEL = ("input", "offset", "mask")


def is_channels_last(tensor):
    return tensor.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("size", [(3, 4), (3, 3, 4)])
@pytest.mark.parametrize("last", [None, "input", "weight", "offset"])
def test_memory_order(last, size):
    case = Case(size, kernel=2)
    tensors = case.tensors()
    if last:
        tensors[last] = replace(case, channels_last=True).tensors()[last]
    tensors = leaves(tensors)
    result = case.run(tensors)
    assert is_channels_last(result) if last in ("input", "weight") else result.is_contiguous()
    grads = torch.autograd.grad(result.sum(), list(tensors.values()))
    assert [grad.stride() for grad in grads] == [t.stride() for t in tensors.values()]


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("NHWC", lambda t: t.movedim(1, -1)),
        ("HWC", lambda t: t[0].movedim(0, -1)),
        (None, lambda t: t[0]),
        ("NFCHW", lambda t: t.unflatten(0, (2, 2))),
        ("NCFHW", lambda t: t.unflatten(0, (2, 2)).transpose(1, 2)),
    ],
)
def test_layouts(layout, arrange):
    case = replace(SMALL, batch=4)
    tensors = case.tensors()
    arranged = tensors | {name: arrange(tensors[name]).contiguous() for name in PER_PIXEL}
    if layout and layout.endswith("C"):
        arranged["weight"] = tensors["weight"].movedim(1, -1)
    result = deform_conv(**arranged, **case.settings, layout=layout)
    assert result.is_contiguous()
    assert_near(result, arrange(case.expect(tensors)), 1e-5)


def test_an_input_without_a_channel_axis():
    case = replace(SMALL, channels=(1, 3))
    tensors = case.tensors()
    result = deform_conv(
        **tensors | {"input": tensors["input"][:, 0]}, **case.settings, layout="NHW"
    )
    assert_near(result, case.expect(tensors), 1e-5)


def test_settings_may_be_lists():
    tensors = SMALL.tensors()
    result = deform_conv(**tensors, stride=[1, 1], padding=[[1, 1], 0], dilation=[1])
    assert torch.equal(result, SMALL.run(tensors))


def test_meta_tensors():
    tensors = leaves(SMALL.tensors("meta"))
    result = SMALL.run(tensors)
    result.sum().backward()
    assert result.is_meta and result.shape == (2, 6, 4, 3)
    assert all(tensor.grad.shape == tensor.shape for tensor in tensors.values())


def test_numpy_arrays_come_back_as_such():
    tensors = SMALL.tensors()
    result = SMALL.run({name: tensor.numpy() for name, tensor in tensors.items()})
    assert isinstance(result, np.ndarray)
    assert np.array_equal(result, SMALL.run(tensors).numpy())


def test_autocast_leaves_positions_in_float32(device):
    tensors = leaves(SMALL.tensors(device))
    with torch.autocast(device.type, torch.bfloat16):
        result = SMALL.run(tensors)
    cast = {name: tensors[name].bfloat16() for name in ("input", "weight", "bias")}
    assert result.dtype == torch.bfloat16 and torch.equal(result, SMALL.run(tensors | cast))
    result.sum().backward()
    assert all(tensor.grad.dtype == torch.float32 for tensor in tensors.values())


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": [1.0]}, TypeError, "input is a list"),
        ({"offset": None}, TypeError, "offset is a NoneType"),
        ({"input": None}, TypeError, "input is a NoneType"),
        ({"mask": 1.0}, TypeError, "mask is a float"),
        ({"mask": torch.zeros(2, 4, 4, 3).to_sparse()}, TypeError, "mask is a sparse"),
        ({"input": torch.zeros(2, 4, 3, 4).long()}, TypeError, "input is torch.int64"),
        ({"offset": torch.zeros(2, 8, 4, 3).int()}, TypeError, "offset is torch.int32"),
        ({"weight": torch.zeros(6, 4, 2, 2).half()}, TypeError, "weight is torch.float16"),
        ({"bias": torch.zeros(6).double()}, TypeError, "bias is torch.float64"),
        ({"mask": torch.zeros(2, 4, 4, 3, device="meta")}, ValueError, "mask is on meta"),
        ({"weight": torch.zeros(6, 4, 2)}, ValueError, "4 or 5 axes"),
        ({"weight": torch.zeros(6, 3, 2, 2)}, ValueError, "no whole groups"),
        ({"weight": torch.zeros(5, 2, 2, 2)}, ValueError, "no whole groups"),
        ({"weight": torch.zeros(6, 4, 0, 2)}, ValueError, "nothing to sample"),
        ({"weight": torch.zeros(6, 4, 2, 5)}, ValueError, "too small"),
        ({"input": torch.zeros(3, 4)}, ValueError, "does not suit"),
        ({"offset": torch.zeros(2, 8, 3, 4)}, ValueError, r"pass \(2, 8, 4, 3\)"),
        ({"offset": torch.zeros(2, 9, 4, 3)}, ValueError, "offset has shape"),
        ({"offset": torch.zeros(2, 0, 4, 3)}, ValueError, "offset has shape"),
        ({"offset": torch.zeros(8, 4, 3)}, ValueError, "offset has shape"),
        ({"offset": torch.zeros(2, 24, 4, 3)}, ValueError, "3 offset groups"),
        ({"mask": torch.zeros(2, 8, 4, 3)}, ValueError, r"pass \(2, 4, 4, 3\)"),
        ({"bias": torch.zeros(5)}, ValueError, "bias has shape"),
        ({"stride": 0}, ValueError, "stride=0"),
        ({"dilation": 1.0}, TypeError, "dilation=1.0"),
        ({"padding": "full"}, ValueError, "padding='full'"),
        ({"layout": "HWC"}, ValueError, "one letter for each axis"),
    ],
)
def test_errors(changes, error, words):
    with pytest.raises(error, match=words):
        deform_conv(**SMALL.tensors() | SMALL.settings | changes)
