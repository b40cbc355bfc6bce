"""Derivatives, function transforms and autocast."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import convolt
from convolution.api.checks import Layer, applies, assert_matches, channels_last

SETTINGS = {"stride": 2, "padding": ((2, 1),), "groups": 2, "padding_mode": "reflect", "flip": True}

# Each function, with the shapes of its tensors.
FUNCTIONS = {
    "conv": (partial(convolt.conv, **SETTINGS), [(2, 4, 6), (6, 2, 3), (6,)]),
    "conv_transpose": (partial(convolt.conv_transpose, **SETTINGS), [(2, 6, 4), (6, 2, 3), (4,)]),
    "conv_input": (partial(convolt.grad.conv_input, (2, 4, 6), **SETTINGS), [(6, 2, 3), (2, 6, 4)]),
    "conv_weight": (
        lambda x, grad: convolt.grad.conv_weight(x, (6, 2, 3), grad, **SETTINGS),
        [(2, 4, 6), (2, 6, 4)],
    ),
}


def leaves(shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name, dtype):
    function, shapes = FUNCTIONS[name]
    tensors = leaves(shapes, dtype=dtype)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **checks)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_gradient_penalty_follows_torch(name, device):
    tensors = leaves([(2, 4, 7), (4, 4, 3), (4,)], device, torch.float32)

    def gradients(function, *tensors):
        loss = function(*tensors, 2, 1).relu_().square().sum()
        (slope,) = torch.autograd.grad(loss, tensors[0], create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), tensors)

    expected = gradients(getattr(F, name), *[tensor.double() for tensor in tensors])
    for result, wanted in zip(gradients(getattr(convolt, name), *tensors), expected, strict=True):
        assert_matches(result, wanted)


@pytest.mark.parametrize("last", ["x", "w"])
def test_each_gradient_has_the_order_of_its_tensor(last, device):
    x, w, _, output_grad = Layer((2, 4, 5, 5), (4, 4, 3, 3)).tensors(device)
    x, w = (channels_last(x), w) if last == "x" else (x, channels_last(w))
    y = convolt.conv(x.requires_grad_(), w.requires_grad_())
    x_grad, w_grad = torch.autograd.grad(y, (x, w), output_grad)
    assert (x_grad.stride(), w_grad.stride()) == (x.stride(), w.stride())


@pytest.mark.parametrize("order", [torch.clone, channels_last], ids=["first", "last"])
def test_the_bias_gradient_comes_with_the_weight_gradient(order, algorithm, device):
    layer = Layer((2, 2, 5, 8), (4, 1, 2, 3), padding=1, groups=2)
    x, w, bias, output_grad = layer.tensors(device, torch.float16)
    x, output_grad = order(x), order(output_grad)
    if not applies(algorithm, convolt.conv, x, w, **layer.settings):
        pytest.skip(f"{algorithm} does not apply")

    def gradients(conv, x, w, bias):
        leaves = w.requires_grad_(), bias.requires_grad_()
        return torch.autograd.grad(conv(x, *leaves, 1, 1, 1, 2), leaves, output_grad.to(x.dtype))

    expected = gradients(F.conv2d, x.double(), w.double(), bias.double())
    with convolt.options(algorithm=algorithm):
        for result, wanted in zip(gradients(convolt.conv2d, x, w, bias), expected, strict=True):
            assert_matches(result, wanted)


@pytest.mark.parametrize(("shape", "total"), [((0, 2, 4), 0), ((3, 2, 0), 6)], ids=str)
def test_the_bias_gradient_of_an_empty_input(shape, total, device):
    w, bias = leaves([(2, 2, 1), (2,)], device)
    convolt.conv(w.new_ones(shape), w, bias, padding=1).sum().backward()
    assert bias.grad.tolist() == [total, total]
    assert not w.grad.any()


def test_a_frozen_layer_does_not_keep_its_input():
    x = torch.randn(1, 2, 5, requires_grad=True).clone()
    y, alive = convolt.conv(x, torch.randn(2, 2, 3)), weakref.ref(x)
    del x
    assert y.requires_grad
    assert alive() is None


def test_changing_a_saved_tensor_is_noticed():
    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3, requires_grad=True)
    y = convolt.conv(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpointing():
    function, shapes = FUNCTIONS["conv"]
    tensors = leaves(shapes)
    loss = checkpoint(function, *tensors, use_reentrant=False).square().sum()
    expected = torch.autograd.grad(function(*tensors).square().sum(), tensors)
    torch.testing.assert_close(torch.autograd.grad(loss, tensors), expected)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("moving", [0, 1, 2], ids=["input", "weight", "bias"])
def test_forward_mode(moving, device):
    tensors = [torch.randn(shape, device=device) for shape in [(2, 4, 7), (4, 4, 3), (4,)]]
    tangent = torch.randn_like(tensors[moving])

    def along(function, dtype):
        fixed = [tensor.to(dtype) for tensor in tensors]
        return lambda tensor: function(*fixed[:moving], tensor.to(dtype), *fixed[moving + 1 :])

    _, expected = jvp(along(F.conv1d, torch.float64), (tensors[moving],), (tangent,))
    ours = along(convolt.conv1d, torch.float32)
    assert_matches(jvp(ours, (tensors[moving],), (tangent,))[1], expected)
    with forward_ad.dual_level():
        dual = ours(forward_ad.make_dual(tensors[moving], tangent))
        assert_matches(forward_ad.unpack_dual(dual).tangent, expected)


@pytest.mark.parametrize("inner", [jacfwd, jacrev])
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_nested_transforms(outer, inner):
    def loss(conv, x):
        return conv(x, x.sin(), x[:, 0, 0], padding=1).square().sum()

    x = torch.randn(2, 2, 3, dtype=torch.float64)
    expected = hessian(partial(loss, F.conv1d))(x)
    torch.testing.assert_close(outer(inner(partial(loss, convolt.conv1d)))(x), expected)


@pytest.mark.parametrize(
    "dims", [(0, None, None), (None, 1, None), (None, None, 1), (2, 0, 0)], ids=str
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_is_a_loop(name, dims):
    function, shapes = FUNCTIONS[name]
    dims = dims[-len(shapes) :] if dims[:2] == (None, None) else dims[: len(shapes)]
    slices = [leaves(shapes) for _ in range(3)]
    for other in slices[1:]:
        other[:] = [
            a if dim is None else b for a, b, dim in zip(slices[0], other, dims, strict=True)
        ]
    stacks = [
        tensors[0] if dim is None else torch.stack(tensors, dim)
        for tensors, dim in zip(zip(*slices, strict=True), dims, strict=True)
    ]
    expected = torch.stack([function(*tensors) for tensors in slices])
    torch.testing.assert_close(vmap(function, in_dims=dims)(*stacks), expected)


@pytest.mark.usefixtures("either_route")
def test_per_sample_gradients(device):
    def per_sample(conv, w, x):
        return vmap(grad(lambda w, x: conv(x, w, padding=1).square().sum()), (None, 0))(w, x)

    x, w = torch.randn(3, 2, 5, 5, device=device), torch.randn(4, 2, 3, 3, device=device)
    assert_matches(per_sample(convolt.conv2d, w, x), per_sample(F.conv2d, w.double(), x.double()))


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_autocast(name, device):
    tensors = leaves([(2, 4, 7), (4, 4, 3), (4,)], device, torch.float32)
    with torch.autocast(device.type, torch.float16):
        y = getattr(convolt, name)(tensors[0].half(), *tensors[1:])
    expected = getattr(F, name)(*[tensor.double() for tensor in tensors])
    assert y.dtype == torch.float16
    assert_matches(y, expected)
    gradients = [torch.autograd.grad(result.sum(), tensors) for result in (y, expected)]
    torch.testing.assert_close(*gradients, atol=2e-2, rtol=2e-3)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.func.functionalize], ids=["direct", "operator"]
)
def test_what_autocast_leaves_alone(wrap, device):
    x, w, _, output_grad = Layer((2, 4, 7), (4, 4, 3)).tensors(device)
    y, out = convolt.conv(x, w), torch.empty_like(output_grad)
    weight_grad = convolt.grad.conv_weight(x, w.shape, output_grad)
    with torch.autocast(device.type, torch.bfloat16):
        assert wrap(convolt.conv)(x.double(), w.double()).dtype == torch.float64
        torch.testing.assert_close(wrap(convolt.conv)(x, w, out=out), y)
        torch.testing.assert_close(
            wrap(convolt.grad.conv_weight)(x, w.shape, output_grad), weight_grad
        )


def test_vmap_over_no_weights(device):
    x, weights = torch.randn(2, 3, 8, device=device), torch.randn(0, 4, 3, 3, device=device)
    assert torch.vmap(lambda w: convolt.conv(x, w))(weights).shape == (0, 2, 4, 6)
