"""The kernels that change layouts, pad, and sum partial results."""

import pytest
import torch

from convolt.convolution import reference
from convolt.core.devices import describe
from convolt.core.geometry import PADDING_MODES, Window
from convolt.core.views import Operand, View, dense_strides
from convolt.device.gpu.copy import copy, fold, sum_axes
from convolt.runtime.recorder import Recorder

GUARD = 64  # elements around every tensor


def run(record, source, target, *more):
    """Returns the names of the kernels that ran."""
    recorder = Recorder(describe(source.device), ("source", "target"))
    views = View.of("source", Operand.of(source)), View.of("target", Operand.of(target))
    record(recorder, *views, *more)
    recorder.queue(source, target)
    return [launch.build.name for launch in recorder.launches]


def change_layout(shape, dtype, to_last, device, offset=GUARD):
    """Copy random bits into the other order, and check them and the memory around them."""
    size = (torch.Size(shape).numel() + 2 * offset) * dtype.itemsize
    buffers = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    source, target = (
        buffer.clone().view(dtype).as_strided(shape, dense_strides(shape, last), offset)
        for buffer, last in zip(buffers, (not to_last, to_last), strict=True)
    )
    expected = buffers[1].clone()
    expected.view(dtype).as_strided(shape, target.stride(), offset).copy_(source)
    kernels = run(copy, source, target)
    assert torch.equal(
        target.new_empty(0, dtype=torch.uint8).set_(target.untyped_storage()), expected
    )
    return kernels


directions = pytest.mark.parametrize("to_last", [True, False])


@directions
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128], ids=str
)
@pytest.mark.parametrize(
    "shape", [(2, 40, 48), (3, 37, 5, 7), (1, 3, 3, 5, 9), (5, 2, 1, 1, 8), (2, 131, 411)]
)
def test_layout_change(shape, dtype, to_last, device):
    assert change_layout(shape, dtype, to_last, device) == ["copy_tiles"]


@directions
@pytest.mark.parametrize("shape", [(2, 3, 36, 60), (1, 5, 32), (2, 6, 2, 4, 6), (3, 7, 4, 4)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
def test_few_narrow_channels_are_shuffled_in_registers(shape, dtype, to_last, device):
    assert change_layout(shape, dtype, to_last, device) == ["interleave_vectors"]
    assert change_layout(shape, dtype, to_last, device, offset=3) == ["copy_tiles"]


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_and_its_adjoint(mode, device):
    # A convolution with an identity kernel is the padding itself.
    window = Window((1, 1), (1, 1), (1, 1), (7, 1), (2, 11), (mode, mode))
    identity = torch.ones(4, 1, 1, 1, dtype=torch.float64, device=device)
    borders = {2: (7, mode), 3: (1, mode)}
    small = torch.randn(2, 4, 3, 5, dtype=torch.float64, device=device)
    expected = reference.forward(small, identity, window, 4)
    padded = torch.full_like(expected, torch.nan, memory_format=torch.channels_last)
    run(copy, small, padded, borders)
    assert torch.equal(padded, expected)

    run(fold, padded.normal_(), small, borders)
    torch.testing.assert_close(
        small, reference.input_grad(padded, identity, window, 4, small.shape)
    )


@pytest.mark.parametrize("terms", [2, 33, 70])
def test_partial_sums_are_rounded_once(terms, device):
    partials = torch.randint(-999, 999, (terms, 6, 9, 20), device=device).float()
    total = torch.empty(6, 20, 9, dtype=torch.float16, device=device).transpose(1, 2)
    run(sum_axes, partials, total)
    assert torch.equal(total, partials.sum(0).half())
