"""Inductor counts the overhang of `ceil_mode` in an average's gradient. We do not pass that on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import convolt
from convolt.core import tracing

# Each with its input's size, and the arguments that follow the input.
CALLS = [
    ("avg_pool2d", (1, 4), ((1, 3), (1, 2), 0, True)),
    ("avg_pool1d", (6,), (3, 2, 1, True)),
    ("avg_pool2d", (6, 5), ((3, 2), 2, 1, True)),
    ("avg_pool2d", (6, 4), (3, 2, 1, True, False)),
    ("avg_pool2d", (6, 4), (3, 2, 1, True, True, 5)),
    ("avg_pool3d", (3, 4, 6), ((2, 1, 3), 2, (0, 0, 1), True)),
]
CHANNELS_FIRST = [call for call in CALLS if call[0] == "avg_pool2d"]
BACKWARD = torch.ops.aten.avg_pool2d_backward.default, torch.ops.aten.avg_pool3d_backward.default


def assert_compiles_right(calls, as_layers, device, backend):
    """In one graph, since a compile takes seconds."""

    def by(library):
        return [lambda x, c=call: getattr(library, c[0])(x, *c[2]) for call in calls]

    def applying(functions):
        return lambda inputs: [f(x) for f, x in zip(functions, inputs, strict=True)]

    def with_gradients(function):
        results = function(inputs)
        return results, torch.autograd.grad([each.square().sum() for each in results], inputs)

    inputs = [torch.randn(1, 2, *size, device=device, requires_grad=True) for _, size, _ in calls]
    ours = [convolt.nn.AvgPool2d(*rest) for *_, rest in calls] if as_layers else by(convolt)
    torch.compiler.reset()
    compiled = torch.compile(applying(ours), fullgraph=True, backend=backend)
    torch.testing.assert_close(with_gradients(compiled), with_gradients(applying(by(F))))


@pytest.mark.parametrize("as_layers", [False, True], ids=["functions", "layers as on a GPU"])
def test_no_graph_holds_the_faulty_form(as_layers, monkeypatch):
    """Inductor itself would take most of a minute on a CPU."""
    as_on_a_gpu = torch.compiler.assume_constant_result(lambda *_: True)
    monkeypatch.setattr(tracing, "is_free_to_choose", as_on_a_gpu)
    steps, calls = [], CHANNELS_FIRST if as_layers else CALLS
    backend = aot_autograd(
        fw_compiler=lambda graph, _: steps.extend(graph.graph.nodes) or make_boxed_func(graph)
    )
    assert_compiles_right(calls, as_layers, "cpu", backend)
    flags = [step.args[5:] for step in steps if step.target in BACKWARD]
    assert len(flags) == len(calls)
    assert all(divisor or not (ceil_mode and counts) for ceil_mode, counts, divisor in flags)


@pytest.mark.gpu
def test_layers_under_inductor(device):
    assert_compiles_right(CHANNELS_FIRST, True, device, "inductor")


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_form_for_compilers_has_torchs_windows(order):
    for size, kernel, stride in itertools.product(range(1, 7), range(2, 5), range(1, 4)):
        for padding in range(max((kernel - size + 1) // 2, 0), kernel // 2 + 1):
            x = torch.randn(2, 2, size, 7).contiguous(memory_format=order)
            with torch.device("cpu"):  # a mode, which could be a tracer's
                found = convolt.avg_pool2d(x, kernel, stride, padding, True)
            torch.testing.assert_close(found, F.avg_pool2d(x, kernel, stride, padding, True))
            assert found.stride() == convolt.avg_pool2d(x, kernel, stride, padding, True).stride()


@pytest.mark.parametrize("name", ["avg_pool2d", "max_pool2d"])
def test_dynamic_sizes(name):
    pool = torch.compile(getattr(convolt, name), backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (6, 7):
        x = torch.randn(2, 3, size, 9)
        expected = getattr(F, name)(x, 2, 2, 1, ceil_mode=True)
        torch.testing.assert_close(pool(x, 2, 2, 1, ceil_mode=True), expected)
