"""What patches and pooling share: derivatives, transforms, layouts, arrays and layers."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt

OPERATORS = {
    "unfold": partial(convolt.unfold, kernel_size=2, padding=1, padding_mode="reflect"),
    "fold": lambda x: convolt.fold(x.flatten(2), (x.shape[2], x.shape[3] + 1), (1, 2)),
    "mean": lambda x: convolt.fold(convolt.unfold(x, 2) ** 2, x.shape[2:], 2, reduce="mean"),
    "max": partial(convolt.max_pool, kernel_size=3, stride=2, padding="same"),
    "average": partial(convolt.avg_pool, kernel_size=3, stride=2, padding=1, ceil_mode=True),
}
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


@each_operator
def test_derivatives_of_both_orders_and_modes(operator, quick_algorithm, device):
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(operator, x, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(operator, x, fast_mode=True)


@each_operator
def test_transforms_compose(operator, quick_algorithm, device):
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
def test_one_compiled_graph_serves_many_sizes(operator, quick_algorithm, device):
    torch.compiler.reset()
    compiled = torch.compile(operator, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 2, 9, 12), (4, 2, 13, 16)]):
        x = torch.randn(shape, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = compiled(x), operator(x)
        torch.testing.assert_close(*((y, torch.autograd.grad(y, x, y)) for y in results))


@each_operator
def test_empty_and_meta_tensors(operator, quick_algorithm, device):
    shape = operator(torch.randn(1, 2, 4, 5, device=device)).shape
    x = torch.randn(0, 2, 4, 5, device=device, requires_grad=True)
    assert operator(x).shape == (0, *shape[1:])
    assert torch.autograd.grad(operator(x).sum(), x)[0].shape == x.shape
    assert operator(torch.empty(1, 2, 4, 5, device="meta")).shape == shape


def test_numpy_arrays_come_back(quick_algorithm):
    x = np.arange(12.0).reshape(3, 4)[::-1]
    maxima, indices = convolt.max_pool(x, 2, 1, return_indices=True, layout="HW")
    assert isinstance(indices, np.ndarray) and maxima.tolist() == [[9, 10, 11], [5, 6, 7]]
    columns = convolt.unfold(x, 2, layout="HW")
    assert np.array_equal(convolt.fold(columns, (3, 4), 2, layout="HW", reduce="mean"), x)


@pytest.mark.parametrize("layout", ["NFHWC", "NCFHW", "HWNFC"])
def test_layouts_only_rename_axes(layout, quick_algorithm, device):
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


def test_accelerate_takes_the_layers_and_restore_returns_them(quick_algorithm, device):
    class Halved(torch.nn.MaxPool2d):
        def forward(self, x):
            return super().forward(x) / 2

    nn = torch.nn
    layers = [nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, divisor_override=3), nn.Unfold(2)]
    model = nn.Sequential(*layers, nn.Fold(4, 2), nn.Flatten(-2), nn.AvgPool1d(3), nn.MaxPool1d(2))
    ours = pickle.loads(pickle.dumps(convolt.accelerate(copy.deepcopy(model))))
    taken = convolt.report(ours).taken
    assert list(taken) == ["0", "1", "2", "3", "5", "6"]
    for shape in ((2, 3, 8, 8), (3, 8, 8)):
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(ours(x), model(x))
        torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), model(x))
    assert all(type(a) is type(b) for a, b in zip(convolt.restore(ours), model, strict=True))
    halved = convolt.accelerate(Halved(3, 2, "same"))  # which torch's own `forward` would refuse
    assert torch.equal(halved(x), convolt.max_pool2d(x, 3, 2, "same") / 2)


def test_layers_take_our_padding_and_ranks(quick_algorithm, device):
    x = torch.randn(2, 3, 9, device=device)
    assert torch.equal(convolt.nn.AvgPool1d(3, 2, "same")(x), convolt.avg_pool(x, 3, 2, "same"))
    columns = convolt.nn.Unfold((3,), stride=3)(x)
    assert torch.equal(convolt.nn.Fold((9,), 3, stride=3)(columns), x)
