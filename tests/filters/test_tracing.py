"""Filters under `torch.compile`, export and the other tracers."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import convolt
from convolution.api.checks import assert_same_step, raises
from filters.filter_checks import random

pytestmark = pytest.mark.usefixtures("on_a_quick_algorithm")
FILTER = torch.ops.convolt.separable_filter.default


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blur = convolt.nn.GaussianBlur(3, torch.nn.Parameter(torch.tensor([0.7, 1.2])))
        self.window = torch.nn.Parameter(torch.randn(2))

    def forward(self, x):
        x = convolt.separable_filter(self.blur(x), [self.window, [1, 2, 3]], layout="NCHW", scale=2)
        x = convolt.gaussian_blur(x, sigma=(0.6, 0), layout="NCHW", padding_mode="circular")
        return convolt.laplacian(x, (3, 5), normalized=True, layout="NCHW")


def test_the_stored_schema_does_not_change():
    assert str(FILTER._schema) == (
        "convolt::separable_filter(Tensor[] samples, Tensor taps, Tensor lengths, int[] longest, "
        "int[] places, str padding_mode, ScalarType dtype, bool channels_last, int[] growth, "
        "bool adjoint, str? options) -> Tensor[]"
    )


@pytest.mark.parametrize(
    ("growth", "adjoint", "expected"),
    [(0, False, [13, 21, 32]), (1, False, [32, 13, 21, 32, 13]), (0, True, [12, 23, 31])],
)
def test_the_stored_arguments_keep_their_meaning(growth, adjoint, expected, device):
    taps, lengths = torch.tensor([[[[1.0, 10, 100]]]]), torch.tensor([[[2]]], dtype=torch.int32)
    settings = ([3], [5], "circular", torch.float32, False, [growth], adjoint, None)
    (y,) = FILTER([torch.tensor([1.0, 2, 3], device=device)], taps, lengths, *settings)
    assert y.tolist() == expected


def test_opcheck(device):
    samples = [random(shape, device).requires_grad_() for shape in [(2, 4), (3, 5)]]
    taps = torch.randn(1, 2, 1, 3, device=device, requires_grad=True)
    lengths = torch.tensor([[[2], [3]]], dtype=torch.int32, device=device)
    settings = ([3], [2, 5], "reflect", torch.float32, True, [0], False, None)
    outcomes = torch.library.opcheck(FILTER, (samples, taps, lengths, *settings))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_dynamic_shapes_compile_once(device):
    network, counter = Network().to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(5, 3, 9, 12), (2, 4, 10, 7)]:
        assert_same_step(compiled, network, random(shape, device))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor(device):
    network = Network().to(device)
    x = convolt.to_channels_last(random((2, 3, 9, 12), device))
    assert_same_step(torch.compile(network, fullgraph=True), network, x)


def test_lists_out_and_changing_numbers_compile(device):
    def function(images, sigma, outs):
        convolt.gaussian_blur(images, sigma=[[sigma], [0], [2], [1]], layout="HWC", out=outs)
        return convolt.laplacian(outs, layout="HWC", out_dtype=torch.int16)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    images = [random((4 + i, 5, 3), device, torch.uint8) for i in range(4)]
    for sigma in (0.5, 2.5, 3.5):
        outs = [[torch.empty_like(x) for x in images] for _ in range(2)]
        results = compiled(images, sigma, outs[0]), function(images, sigma, outs[1])
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*outs)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict, device):
    network, file = Network().to(device), io.BytesIO()
    sizes = {"x": dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)}
    example = (random((2, 3, 9, 12), device),)
    program = torch.export.export(network, example, dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    x = random((3, 3, 8, 7), device)
    torch.testing.assert_close(torch.export.load(file).module()(x), network(x))


def test_symbolic_trace_records_the_calls(device):
    network, x = Network().to(device), random((2, 3, 5, 6), device)
    torch.testing.assert_close(torch.fx.symbolic_trace(network)(x), network(x))


def test_a_trace_refuses_tensors_that_it_was_not_made_for(device):
    def function(x):
        return convolt.gaussian_blur(x, sigma=[[1], [2]], layout="NW")

    x = random((3, 5), device)
    traced = make_fx(function)(x[:2])
    torch.testing.assert_close(traced(x[1:]), function(x[1:]))
    with raises(ValueError, "do not fit"):
        traced(x)


def test_a_traced_sigma_needs_a_kernel_size():
    with raises(ValueError, "pass kernel_size"):
        torch.vmap(lambda sigma: convolt.gaussian_blur(torch.ones(4), sigma=sigma))(torch.ones(2))


def test_tensor_subclasses(device):
    x = random((4, 5), device)
    pair, y = convolt.gaussian_blur(TwoTensor(x, 2 * x), 3), convolt.gaussian_blur(x, 3)
    torch.testing.assert_close((pair.a, pair.b), (y, 2 * y))
    torch.testing.assert_close(convolt.gaussian_blur([x] * 4 + [x._neg_view()], 3)[-1], -y)
