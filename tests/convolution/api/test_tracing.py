"""`torch.compile`, export and the other tracers."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import convolt
from convolution.api.checks import assert_same_step, channels_last, raises

CONVOLUTION, REORDER = torch.ops.convolt.convolution.default, torch.ops.convolt.reorder.default


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(4, 3, 3, 3) / 4)
        self.up = torch.nn.Parameter(torch.randn(4, 2, 2, 2) / 4)
        self.bias = torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = convolt.to_channels_last(x)
        x = convolt.conv(x, self.down, self.bias, 2, "same", padding_mode=("reflect", "zeros"))
        x = convolt.conv_transpose2d(x.tanh(), self.up, stride=2)
        return convolt.to_channels_first(x)


def test_the_stored_schemas_do_not_change():
    assert str(CONVOLUTION._schema) == (
        "convolt::convolution(Tensor first, Tensor second, Tensor? bias, str computes, "
        "SymInt[] shape, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after, "
        "str padding_mode, SymInt groups, bool flip, bool channels_last, str? options) -> Tensor"
    )
    assert str(REORDER._schema) == "convolt::reorder(Tensor input, bool channels_last) -> Tensor"


@pytest.mark.parametrize(
    ("computes", "first", "second", "expected"),
    [
        ("forward", [1, 2, 3], [1, 10], [31, 23]),
        ("input_grad", [1, 2], [1, 10], [1, 20, 12]),
        ("weight_grad", [1, 2, 3], [1, 10], [31, 23]),
    ],
)
def test_the_stored_arguments_keep_their_meaning(computes, first, second, expected):
    first, second = torch.tensor([[first]]).float(), torch.tensor([[second]]).float()
    window = ([2], [1], [1], [0], "circular", 1, True)
    result = CONVOLUTION(first, second, None, computes, [1, 1, len(expected)], *window, False, None)
    assert result.tolist() == [[expected]]


@pytest.mark.parametrize("last", [False, True])
def test_opcheck(last, device):
    x, w, bias = (
        torch.randn(shape, device=device, requires_grad=True)
        for shape in [(2, 3, 6), (4, 3, 3), (4,)]
    )
    settings = ("forward", [2, 4, 3], [2], [1], [0], [1], "reflect", 1, False, last, None)
    assert set(torch.library.opcheck(CONVOLUTION, (x, w, bias, *settings)).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(REORDER, (x, last)).values()) == {"SUCCESS"}


def test_dynamic_shapes_compile_once(device):
    network, counter = Network().to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(5, 3, 9, 12), (2, 3, 10, 7), (6, 3, 8, 8)]:
        assert_same_step(compiled, network, torch.randn(shape, device=device))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_on_our_kernels(mode, device):
    network = Network().to(device)
    compiled = torch.compile(network, fullgraph=True, mode=mode)
    with convolt.options(vendor=False):
        for _ in range(3):  # warm up, record and replay
            assert_same_step(compiled, network, torch.randn(2, 3, 9, 12, device=device))


def test_every_keyword_compiles(device):
    def function(x, w, out):
        y = convolt.conv(x, w, padding=[(1, 0), 2], flip=True, layout="NFHWC")
        with convolt.options(workspace_limit=2**30):
            convolt.grad.conv_weight(x, w.shape, y, padding=[(1, 0), 2], layout="NFHWC", out=out)
        return y, convolt.grad.conv_input(x.shape, w, y, padding=[(1, 0), 2], layout="NFHWC")

    x, w = torch.randn(2, 2, 5, 6, 3, device=device), torch.randn(4, 2, 2, 3, device=device)
    outs = torch.empty_like(w), torch.empty_like(w)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, w, outs[0]), function(x, w, outs[1]), check_stride=True)
    torch.testing.assert_close(*outs)


def test_transforms_and_autocast_compile(device):
    def function(x, w):
        def loss(w, x):
            return convolt.conv(x, w).square().sum()

        with torch.autocast(device.type, torch.bfloat16):
            low = convolt.conv(x, w)
        tangent = torch.func.jvp(convolt.conv, (x, w), (x.cos(), w.cos()))[1]
        return low, tangent, torch.vmap(torch.func.grad(loss), (None, 0))(w, x)

    x, w = torch.randn(2, 3, 6, device=device), torch.randn(4, 3, 3, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, w), function(x, w))


def test_compiled_autograd_after_an_eager_forward():
    network, x = Network(), torch.randn(2, 3, 9, 12)
    expected = torch.autograd.grad(network(x).square().sum(), network.down)
    loss = network(x).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close((network.down.grad,), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict, device):
    network, file = Network().to(device), io.BytesIO()
    sizes = {"x": dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)}
    example = (torch.randn(2, 3, 9, 12, device=device),)
    program = torch.export.export(network, example, dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()

    x = torch.randn(3, 3, 8, 7, device=device)
    torch.testing.assert_close(loaded(x), network(x))
    tangents = [torch.func.jvp(function, (x,), (x,))[1] for function in (loaded, network)]
    torch.testing.assert_close(*tangents)
    with torch.autocast(device.type, torch.bfloat16):
        assert loaded(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "trace",
    [
        lambda network, x: torch.fx.symbolic_trace(network),
        lambda network, x: make_fx(network)(x),
    ],
    ids=["fx", "make_fx"],
)
def test_tracers_record_the_calls(trace):
    network = Network()
    traced, x = trace(network, torch.randn(2, 3, 9, 12)), torch.randn(2, 3, 9, 12)
    torch.testing.assert_close(traced(x), network(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with raises(RuntimeError, "torch.jit.trace", "torch.export"):
        torch.jit.trace(Network(), torch.randn(2, 3, 9, 12))


def test_a_trace_refuses_shapes_that_it_was_not_made_for():
    traced = make_fx(lambda x, w: convolt.conv(x, w))(torch.ones(1, 1, 9), torch.ones(1, 1, 3))
    with raises(ValueError, "do not fit"):
        traced(torch.ones(1, 1, 5), torch.ones(1, 1, 3))


def test_fake_tensors_have_the_real_strides():
    x, w = channels_last(torch.randn(2, 3, 7, 3)), torch.randn(4, 3, 3, 3)
    with FakeTensorMode() as mode:
        fake = convolt.conv(mode.from_tensor(x), mode.from_tensor(w))
    real = convolt.conv(x, w)
    assert (fake.shape, fake.stride()) == (real.shape, real.stride())


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    x, w = torch.randn(2, 3, 7), torch.randn(4, 3, 3)
    y = convolt.conv(x, w)
    assert type(convolt.conv(x.as_subclass(Tagged), w)) is Tagged
    pair = convolt.conv(TwoTensor(x, 2 * x), w)
    torch.testing.assert_close((pair.a, pair.b), (y, 2 * y))
