"""Arguments, layouts, layers and transforms of patches and pooling."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolution.api.checks import raises
from sliding.window_cases import laid_out

OPERATORS = {
    "unfold": partial(convolt.unfold, kernel_size=2, padding=1, padding_mode="reflect"),
    "fold": lambda x: convolt.fold(x.flatten(2), (x.shape[2], x.shape[3] + 1), (1, 2)),
    "mean": lambda x: convolt.fold(convolt.unfold(x, 2) ** 2, x.shape[2:], 2, reduce="mean"),
    "max": partial(convolt.max_pool, kernel_size=3, stride=2, padding="same"),
    "average": partial(convolt.avg_pool, kernel_size=3, stride=2, padding=1, ceil_mode=True),
}
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


@each_operator
def test_derivatives_of_both_orders_and_modes(operator, quick_route, device):
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(operator, x, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(operator, x, fast_mode=True)


def test_the_kernel_picks_a_tangent_at_the_winners(route, device):
    x, tangent = torch.randn(2, 1, 2, 6, 7, device=device)
    pools = (
        partial(library.max_pool2d, kernel_size=3, stride=2, padding=1) for library in (convolt, F)
    )
    torch.testing.assert_close(*(torch.func.jvp(pool, (x,), (tangent,)) for pool in pools))


@each_operator
def test_transforms_compose(operator, quick_route, device):
    stack = torch.randn(2, 3, 2, 4, 5, device=device)

    def loss(x):
        return operator(x).sin().sum()

    gradients = torch.func.vmap(torch.func.grad(loss), 1)(stack)
    for x, found in zip(stack.unbind(1), gradients, strict=True):
        torch.testing.assert_close(found, torch.autograd.grad(loss(x.requires_grad_()), x)[0])
    x = stack[:1, 0]
    torch.testing.assert_close(
        torch.func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x)
    )


@each_operator
def test_one_compiled_graph_serves_many_sizes(operator, quick_route, device):
    torch.compiler.reset()
    compiled = torch.compile(operator, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 2, 9, 12), (4, 2, 13, 16)]):
        x = torch.randn(shape, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = compiled(x), operator(x)
        torch.testing.assert_close(*((y, torch.autograd.grad(y, x, y)) for y in results))


def test_an_exported_program_trains_and_refuses_other_shapes(quick_route, device):
    pool = convolt.nn.MaxPool2d(3, 2, 1, return_indices=True)
    x = torch.randn(2, 3, 8, 8, device=device)
    program = torch.export.export(pool, (x,))
    assert "convolt.max_pool" in str(program.graph)
    results = program.module()(x.requires_grad_()), F.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close(*((*y, torch.autograd.grad(y[0].sum(), x)) for y in results))
    (node,) = [node for node in program.graph.nodes if "convolt" in str(node.target)]
    with raises(ValueError, "(1, 3, 8, 8)", "Trace the program again"):
        node.target(x[:1], *node.args[1:])


@each_operator
def test_empty_and_meta_tensors(operator, quick_route, device):
    shape = operator(torch.randn(1, 2, 4, 5, device=device)).shape
    x = torch.randn(0, 2, 4, 5, device=device, requires_grad=True)
    assert operator(x).shape == (0, *shape[1:])
    assert torch.autograd.grad(operator(x).sum(), x)[0].shape == x.shape
    assert operator(torch.empty(1, 2, 4, 5, device="meta")).shape == shape


def test_numpy_arrays_come_back(quick_route):
    x = np.arange(12.0).reshape(3, 4)[::-1]
    maxima, indices = convolt.max_pool(x, 2, 1, return_indices=True, layout="HW")
    assert isinstance(indices, np.ndarray) and maxima.tolist() == [[9, 10, 11], [5, 6, 7]]
    columns = convolt.unfold(x, 2, layout="HW")
    assert np.array_equal(convolt.fold(columns, (3, 4), 2, layout="HW", reduce="mean"), x)


@pytest.mark.parametrize("layout", ["NFHWC", "NCFHW", "HWNFC"])
def test_layouts_only_rename_axes(layout, quick_route, device):
    x = torch.randn(2, 3, 4, 5, 6, device=device)  # NFCHW
    order = ["NFCHW".index(letter) for letter in layout]
    named = x.permute(order).contiguous()
    pooled = F.avg_pool2d(x.flatten(0, 1), 2).unflatten(0, (2, 3))
    found = convolt.avg_pool(named, 2, layout=layout)
    torch.testing.assert_close(found, pooled.permute(order))
    columns = convolt.unfold(named, 2, layout=layout)
    assert torch.equal(columns, F.unfold(x.flatten(0, 1), 2).unflatten(0, (2, 3)))
    restored = convolt.fold(columns, (5, 6), 2, layout=layout, reduce="mean")
    torch.testing.assert_close(restored, named)
    assert found.is_contiguous() and restored.is_contiguous()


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


def test_accelerate_takes_the_layers_and_restore_returns_them(quick_route, device):
    class Halved(torch.nn.MaxPool2d):
        def forward(self, x):
            return super().forward(x) / 2

    nn = torch.nn
    layers = [nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, divisor_override=3), nn.Unfold(2)]
    model = nn.Sequential(*layers, nn.Fold(4, 2), nn.Flatten(-2), nn.AvgPool1d(3), nn.MaxPool1d(2))
    ours = pickle.loads(pickle.dumps(convolt.accelerate(copy.deepcopy(model))))
    taken = [type(layer).__module__.startswith("convolt") for layer in ours]
    assert taken == [True] * 4 + [False] + [True] * 2
    for shape in ((2, 3, 8, 8), (3, 8, 8)):
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(ours(x), model(x))
        torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), model(x))
    assert list(map(type, convolt.restore(ours))) == list(map(type, model))
    halved = convolt.accelerate(Halved(3, 2, "same"))  # which torch's own `forward` would refuse
    assert torch.equal(halved(x), convolt.max_pool2d(x, 3, 2, "same") / 2)


def test_layers_take_our_padding_and_ranks(quick_route, device):
    x = torch.randn(2, 3, 9, device=device)
    assert torch.equal(convolt.nn.AvgPool1d(3, 2, "same")(x), convolt.avg_pool(x, 3, 2, "same"))
    columns = convolt.nn.Unfold((3,), stride=3)(x)
    assert torch.equal(convolt.nn.Fold((9,), 3, stride=3)(columns), x)


def test_layers_take_what_torchs_do():
    x = torch.randn(2, 6, 6)
    model = torch.nn.Sequential(
        torch.nn.Unfold(np.array([2, 2])), torch.nn.Fold(torch.tensor([6, 6]), 2)
    )
    torch.testing.assert_close(model(x), convolt.accelerate(model)(x))
    assert convolt.nn.Unfold((2,))(x[0]).shape == (12, 5)
    volume = torch.randn(1, 2, 4, 4, 4)
    with torch.autocast("cpu"):
        assert torch.equal(convolt.avg_pool3d(volume.half(), 2), F.avg_pool3d(volume.half(), 2))
    quantized = torch.quantize_per_tensor(volume, 0.1, 0, torch.quint8)
    assert torch.equal(convolt.avg_pool3d(quantized, 2), F.avg_pool3d(quantized, 2))
    with raises(TypeError, "quantized"):
        convolt.unfold(quantized, 2)


def test_padding_alone_can_give_fold_its_rank():
    x = torch.randn(2, 3, 6, 6, 6)
    columns = convolt.unfold(x, 3, padding=(1, 1, 0))
    torch.testing.assert_close(convolt.fold(columns, 6, 3, padding=(1, 1, 0), reduce="mean"), x)


def test_a_window_that_misses_the_image_passes_no_gradient(device):
    x = torch.ones(2, 1, 1, 2, device=device, requires_grad=True)
    y, indices = convolt.max_pool(x, (1, 2), 1, (0, 1), (1, 3), return_indices=True)
    y.backward(torch.full_like(y, torch.nan))
    assert indices.flatten().tolist() == [-1, -1] and not x.grad.any()


X = torch.zeros(1, 2, 4, 5)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: convolt.unfold(X, 5), ValueError, ["too small", "axis 0", "spans 5"]),
        (lambda: convolt.unfold(X[0, 0], 2), ValueError, ["(4, 5)", "layout="]),
        (lambda: convolt.unfold(X, (2, 2, 2)), ValueError, ["kernel_size", "3 entries"]),
        (lambda: convolt.unfold(X, 2.0), TypeError, ["kernel_size=2.0"]),
        (lambda: convolt.unfold([1, 2], 2), TypeError, ["input is a list"]),
        (lambda: convolt.unfold(X.to_sparse(), 2), TypeError, ["sparse"]),
        (lambda: convolt.fold(X[0], (3, 3), 2), ValueError, ["5 windows", "has 4"]),
        (lambda: convolt.fold(X[0], (7,), 3), ValueError, ["4 rows", "takes 3"]),
        (lambda: convolt.fold(X, (3, 3), 2), ValueError, ["pass 3 axes"]),
        (lambda: convolt.fold(X[0], (6,), 2, reduce="max"), ValueError, ["reduce='max'"]),
        (lambda: convolt.max_pool(X, 2, padding=2), ValueError, ["nothing but padding"]),
        (lambda: convolt.max_pool(X, 2, 0), ValueError, ["stride=0"]),
        (lambda: convolt.max_pool(X.cfloat(), 2), TypeError, ["complex64"]),
        (lambda: convolt.max_pool1d(X, 2), ValueError, ["1-D pooling"]),
        (lambda: convolt.max_pool2d(X, 2, layout="NDHW"), ValueError, ["3 spatial axes"]),
        (lambda: convolt.avg_pool(X[..., :0], 1), ValueError, ["empty spatial axis"]),
        (lambda: convolt.avg_pool(X, 2, divisor_override=0), ValueError, ["divide by zero"]),
    ],
)
def test_errors_name_their_cause(call, kind, words):
    with raises(kind, *words):
        call()
