"""The Triton kernels against the float64 reference."""

import random

import pytest
import torch

from convolt.core.activations import ACTIVATIONS
from convolt.norm import reference
from convolt.norm.api import normalize
from convolt.norm.problem import Normalization, Output, Over, Terms
from norm.norm_checks import NORMS, assert_near, check, make_terms, ordered

every_norm = pytest.mark.parametrize("name", NORMS)
both_orders = pytest.mark.parametrize("order", ["first", "last"])


@every_norm
@both_orders
def test_several_ragged_tiles(name, order, device):
    norm = NORMS[name]._replace(activation="silu")
    check(norm, make_terms(norm, (3, 6, 37, 64), device, torch.float16, order))


@pytest.mark.parametrize("seed", range(24))
def test_random_call(seed, device):
    draw = random.Random(seed)
    size = [draw.choice([1, 2, 3, 4, 7, 8]) for _ in range(draw.randrange(4))]
    shape = (draw.choice([2, 3, 5]), 2 * draw.choice([1, 3, 4, 20, 36]), *size)
    norm = draw.choice([*NORMS.values()])._replace(activation=draw.choice([None, *ACTIVATIONS]))
    if norm.over is Over.GROUP:
        norm = norm._replace(groups=draw.choice([1, 2, shape[1] // 2]))
    dtypes = [torch.float16, torch.float32, torch.float64] + [torch.bfloat16] * (
        device.type == "cuda"
    )
    dtype, orders = draw.choice(dtypes), ["first", "last", "gaps"]
    residual = draw.choice([None, None, *orders])
    terms = make_terms(norm, shape, device, dtype, draw.choice(orders), residual, seed % 5 > 0)
    output = Output(draw.choice([dtype, dtype, torch.float32]), bool(size) and draw.random() < 0.5)
    grad = ordered(torch.randn(shape, device=device).to(output.dtype), draw.choice(orders))
    check(norm, terms, output, grad)


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu:0.2"])
@pytest.mark.parametrize("name", ["batch", "rms"])
@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(wanted, name, activation, device):
    norm = NORMS[name]._replace(activation=activation)
    terms = make_terms(norm, (2, 4, 5), device, residual="first")
    for place in range(4):
        terms[place].requires_grad_(place == wanted)
    check(norm, terms)


@pytest.mark.parametrize("name", ["layer", "rms"])
@both_orders
def test_more_channels_than_a_tile_holds(name, order, device):
    check(NORMS[name], make_terms(NORMS[name], (1, 2100, 3), device, order=order))


def test_more_parts_than_a_row_holds(device):
    norm = NORMS["group"]._replace(groups=1)
    check(norm, make_terms(norm, (1, 2100, 3), device))


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
@both_orders
def test_a_large_mean_does_not_cancel_the_variance(name, order, device):
    input = ordered(torch.randn(2, 8, 900, device=device) + 1000, order)
    input[0, 0, 0] = 1100  # a shift by the first element would not do either
    found = normalize(NORMS[name], Output(torch.float32, False), Terms(input))
    expected = reference.normalized(NORMS[name], Terms(input))
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-3)


@every_norm
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["input", "grad"])
def test_nonfinite_values_keep_to_their_footprint(name, value, where, device):
    terms = make_terms(NORMS[name], (3, 6, 5), device, order="last")
    grad = torch.randn(3, 6, 5, device=device)
    (terms.input.detach() if where == "input" else grad)[1, 4, 2] = value
    check(NORMS[name], terms, grad=grad)


def test_a_floor_under_the_variance(device):
    norm = Normalization(Over.CHANNELS, 3.0, center=False, eps_is_floor=True)
    check(norm, make_terms(norm, (2, 4, 30), device))


@both_orders
def test_running_statistics_and_the_count_of_batches(order, device):
    norm = NORMS["batch"]
    terms = make_terms(norm, (3, 10, 50), device, order=order)
    terms = terms._replace(batches=torch.tensor(7, device=device))
    variance, mean = torch.var_mean(terms.input.detach().double(), (0, 2))
    expected = [
        0.75 * old + 0.25 * new for old, new in zip(terms[4:6], (mean, variance), strict=True)
    ]
    check(norm, terms)
    assert_near(terms.running_mean, expected[0], torch.float32)
    assert_near(terms.running_var, expected[1], torch.float32)
    assert terms.batches == 8


def test_a_gradient_that_repeats_one_value(device):
    norm = NORMS["group"]._replace(activation="gelu")
    grad = torch.ones((), device=device).expand(2, 4, 3, 3)
    check(norm, make_terms(norm, grad.shape, device, order="last"), grad=grad)


@pytest.mark.gpu
@every_norm
@both_orders
def test_a_model_sized_input_gives_the_same_bits_twice(name, order, device):
    norm = NORMS[name]._replace(activation="silu")
    terms = make_terms(norm, (16, 96, 28, 28), device, torch.bfloat16, order, order)
    grad = ordered(torch.randn_like(terms.input), order)
    first = check(norm, terms, grad=grad)
    results = [normalize(norm, Output(first.dtype, order == "last"), terms) for _ in range(2)]
    grads = [torch.autograd.grad(each, terms[:4], grad) for each in results]
    assert torch.equal(results[0], first) and all(map(torch.equal, *grads))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "order"), [("batch", "last"), ("group", "first"), ("rms", "last")]
)
def test_past_two_to_the_31_elements(name, order, device):
    """The input repeats a small one, so every repeat has that one's result and gradient."""
    norm, repeats = NORMS[name], 2**15 + 1
    small = make_terms(norm, (2, 16, 2048), device, torch.float16, order, affine=False)
    grad = torch.randn_like(small.input)
    expected = reference.normalized(norm, small)
    (expected_grad,) = torch.autograd.grad(expected, small.input, grad.double())

    def repeated(tensor):
        if order == "first":
            return tensor.detach().repeat(1, 1, repeats)
        return tensor.detach().movedim(1, -1).repeat(1, repeats, 1).movedim(-1, 1)

    input = repeated(small.input).requires_grad_()
    found = normalize(norm, Output(input.dtype, order == "last"), Terms(input))
    assert_near(found[..., -2048:], expected, input.dtype)
    (found,) = torch.autograd.grad(found, input, repeated(grad))
    assert_near(found[..., -2048:], expected_grad.double(), input.dtype)
