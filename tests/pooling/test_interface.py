"""Pooling's arguments, memory orders, plans and errors."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolution.api.checks import raises
from sliding.window_cases import laid_out


def test_the_kernel_picks_a_tangent_at_the_argmax(algorithm, device):
    x, tangent = torch.randn(2, 1, 2, 6, 7, device=device)
    pools = (
        partial(library.max_pool2d, kernel_size=3, stride=2, padding=1) for library in (convolt, F)
    )
    torch.testing.assert_close(*(torch.func.jvp(pool, (x,), (tangent,)) for pool in pools))


def test_an_exported_program_trains_and_refuses_other_shapes(quick_algorithm, device):
    pool = convolt.nn.MaxPool2d(3, 2, 1, return_indices=True)
    x = torch.randn(2, 3, 8, 8, device=device)
    program = torch.export.export(pool, (x,))
    assert "convolt.max_pool" in str(program.graph)
    results = program.module()(x.requires_grad_()), F.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close(*((*y, torch.autograd.grad(y[0].sum(), x)) for y in results))
    (node,) = [node for node in program.graph.nodes if "convolt" in str(node.target)]
    with raises(ValueError, "(1, 3, 8, 8)", "Trace the program again"):
        node.target(x[:1], *node.args[1:])


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_drop_ins_give_torchs_memory_order(kind, rank, order, device):
    x = laid_out(torch.randn(2, 4, *[6] * rank, device=device), order)
    name = f"{kind}_pool{rank}d"
    found, expected = getattr(convolt, name)(x, 2), getattr(F, name)(x, 2)
    torch.testing.assert_close(found, expected)
    assert found.stride() == expected.stride() or (rank == 1 and found.is_contiguous())
    torch.testing.assert_close(getattr(convolt, name)(x[0], [2], []), expected[0])
    assert (getattr(convolt, f"{kind}_pool")(x, 2).stride(1) == 1) == (order == "last")


def test_a_window_that_misses_the_image_passes_no_gradient(device):
    x = torch.ones(2, 1, 1, 2, device=device, requires_grad=True)
    y, indices = convolt.max_pool(x, (1, 2), 1, (0, 1), (1, 3), return_indices=True)
    y.backward(torch.full_like(y, torch.nan))
    assert indices.flatten().tolist() == [-1, -1] and not x.grad.any()


def test_autocast_and_quantized_volumes_are_torchs():
    volume = torch.randn(1, 2, 4, 4, 4)
    with torch.autocast("cpu"):
        assert torch.equal(convolt.avg_pool3d(volume.half(), 2), F.avg_pool3d(volume.half(), 2))
    quantized = torch.quantize_per_tensor(volume, 0.1, 0, torch.quint8)
    assert torch.equal(convolt.avg_pool3d(quantized, 2), F.avg_pool3d(quantized, 2))


@pytest.mark.parametrize("name", ["max_pool", "max_pool1d", "avg_pool", "avg_pool1d"])
def test_a_plan_reads_the_arguments_as_the_call_does(name, algorithm, device):
    x, pool = torch.randn(2, 3, 10, device=device), getattr(convolt, name)
    plan = convolt.plan(pool, x, 3, 2, 1, ceil_mode=True)
    assert (plan.algorithm, plan.output_shape) == (algorithm, (2, 3, 6))
    assert torch.equal(plan(x), pool(x, 3, 2, 1, ceil_mode=True))


def test_a_plan_takes_the_dtypes_that_the_call_does(algorithm, device):
    x = torch.zeros(1, 2, 4, 5, device=device)
    assert convolt.plan(convolt.max_pool, x.bool(), 2).algorithm == algorithm
    with raises(TypeError, "complex64"):
        convolt.plan(convolt.max_pool, x.cfloat(), 2)


X = torch.zeros(1, 2, 4, 5)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: convolt.max_pool(X, 2, padding=2), ValueError, ["nothing but padding"]),
        (lambda: convolt.max_pool(X, 2, 0), ValueError, ["stride=0"]),
        (lambda: convolt.max_pool(X.cfloat(), 2), TypeError, ["complex64"]),
        (lambda: convolt.max_pool1d(X, 2), ValueError, ["1-D window"]),
        (lambda: convolt.max_pool2d(X, 2, layout="NDHW"), ValueError, ["3 spatial axes"]),
        (lambda: convolt.avg_pool(X[..., :0], 1), ValueError, ["empty spatial axis"]),
        (lambda: convolt.avg_pool(X, 2, divisor_override=0), ValueError, ["divide by zero"]),
    ],
)
def test_errors_name_their_cause(call, kind, words):
    with raises(kind, *words):
        call()
