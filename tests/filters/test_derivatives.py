"""Gradients for the input, the windows and sigma, and the `torch.func` transforms."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import convolt
from filters.filter_checks import MODES, assert_matches, blurred, random

pytestmark = pytest.mark.usefixtures("on_a_quick_algorithm")


def leaves(device, *shapes):
    return [random(shape, device, torch.float64).requires_grad_() for shape in shapes]


def assert_differentiable(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("mode", MODES)
def test_input_and_windows(mode, device):
    def function(x, *windows):
        return convolt.separable_filter(x, windows, layout="HNWC", padding_mode=mode)

    assert_differentiable(function, leaves(device, (2, 2, 5, 2), (7,), (2,)))


def test_a_list_with_windows_for_each_sample(device):
    def function(first, second, third, scale, *windows):
        rows = [windows[:2], windows[2:], windows[1:3]]
        return tuple(convolt.separable_filter([first, second, third], rows, scale=scale))

    inputs = leaves(device, (3, 4), (1, 2), (0, 3), (3, 1), (2,), (3,), (4,), (1,))
    assert_differentiable(function, inputs)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
def test_sigma(shape, device):
    (x,), sigma = leaves(device, (2, 2, 3, 4)), torch.rand(shape, dtype=torch.float64) + 0.5
    inputs = [x, sigma.to(device).requires_grad_()]
    assert_differentiable(
        lambda x, s: convolt.gaussian_blur(x, (3, 1, 5), s, layout="NDHW"), inputs
    )


def test_laplacian(device):
    def function(x, scale):
        return convolt.laplacian(x, (3, 5), scale=scale)

    assert_differentiable(function, leaves(device, (4, 5), (2,)))


def test_sigma_on_the_host_learns_from_integer_images(device):
    x = random((2, 6, 7), device, torch.uint8)
    sigma = torch.tensor([[0.8], [0.0]], requires_grad=True)
    y = convolt.gaussian_blur(x, sigma=sigma, layout="NHW", out_dtype=torch.float32)
    (grad,) = torch.autograd.grad(y.square().sum(), sigma)
    above, below = (blurred(x[0], "HW", [s, s]).square().sum() for s in (0.8001, 0.7999))
    assert grad.flatten().tolist() == pytest.approx([(above - below).item() / 0.0002, 0], rel=1e-3)
    assert not convolt.gaussian_blur(x, sigma=sigma, layout="NHW").requires_grad


def test_half_precision_gradients_have_the_same_bits_each_time(device):
    x = random((2, 3, 20, 30), device, torch.float16).requires_grad_()
    sigma, grad = torch.ones(2, 2, device=device, requires_grad=True), torch.randn_like(x)
    first, second = (
        torch.autograd.grad(convolt.gaussian_blur(x, 7, sigma, layout="NCHW"), (x, sigma), grad)
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))
    wide = x.detach().cpu().double().requires_grad_()
    exact = torch.autograd.grad(blurred(wide, "NCHW", [1, 1]), wide, grad.cpu().double())
    assert_matches(first[0], exact[0], torch.float16)


def test_results_may_be_changed_in_place_and_used_in_part(device):
    images = leaves(device, (3, 4), (2, 5))
    first, second = convolt.gaussian_blur(images, 3)
    kept = first.square()
    second.mul_(2)
    (kept.sum() * 0 + second.sum()).backward(retain_graph=True)
    assert images[1].grad.sum().item() == pytest.approx(20)
    assert not torch.autograd.grad(first.sum(), images[1])[0].any()


def test_windows_made_in_inference_mode_serve_training(device):
    (x,) = leaves(device, (3, 4))
    with torch.inference_mode():
        convolt.gaussian_blur(x, sigma=0.4321)
    convolt.gaussian_blur(x, sigma=0.4321).sum().backward()
    assert x.grad.sum().item() == pytest.approx(12)


def test_out_tells_autograd_of_the_write(device):
    (x,) = leaves(device, (3, 4))
    y = x.exp()
    with torch.no_grad():
        convolt.gaussian_blur([x], 3, out=[y])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("layout", ["CHW", "HNW", "list"])
def test_vmap(layout, dims, device):
    def function(x, sigma):
        if layout == "list":
            return torch.cat(convolt.gaussian_blur([x[0], x[1, 1:]], 3, sigma))
        return convolt.gaussian_blur(x, 3, sigma, layout=layout)

    rows = 1 if layout == "CHW" else 2
    stacks = random((3, 4, 2, 5), device), torch.rand(3, rows, 2, device=device)
    inputs = [stack if dim == 0 else stack[0] for stack, dim in zip(stacks, dims, strict=True)]
    one_by_one = [
        function(*[stack[index * (dim == 0)] for stack, dim in zip(stacks, dims, strict=True)])
        for index in range(3)
    ]
    torch.testing.assert_close(torch.vmap(function, dims)(*inputs), torch.stack(one_by_one))


def test_transforms_compose(device):
    def loss(sigma, x):
        return convolt.gaussian_blur(x, 3, sigma).square().sum()

    x, sigma = random((2, 4, 5), device, torch.float64), torch.rand(2).double().to(device) + 0.5
    hessian = torch.autograd.functional.hessian(lambda s: loss(s, x[0]), sigma)
    torch.testing.assert_close(torch.func.hessian(loss)(sigma, x[0]), hessian)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(sigma, x[0]), hessian)
    per_image = torch.vmap(torch.func.grad(loss), (None, 0))(sigma, x)
    torch.testing.assert_close(per_image[1], torch.func.grad(loss)(sigma, x[1]))
    assert torch.vmap(convolt.laplacian)(x[:0]).shape == (0, 4, 5)
