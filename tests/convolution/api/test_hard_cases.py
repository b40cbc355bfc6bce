"""Kinds of input that are known to break convolution libraries."""

import pytest
import torch

import convolt
from convolt.convolution import reference
from convolution.api.checks import Layer, assert_matches, channels_last, run_with


@pytest.fixture
def signal(device):
    return lambda *values: torch.tensor([[values]], dtype=torch.float32, device=device)


def assert_values(result, expected):
    torch.testing.assert_close(result[0, 0].cpu(), torch.tensor(expected, dtype=result.dtype))


def test_strided_same(signal, algorithm):
    x, w = signal(1, 2, 3, 4, 5, 6), signal(1, 1, 1)
    assert_values(run_with(algorithm, convolt.conv, x, w, stride=2, padding="same"), [6, 12, 11])


def test_unequal_padding(algorithm, device):
    x, w = torch.ones(1, 1, 4, 4, device=device), torch.ones(1, 1, 3, 3, device=device)
    y = run_with(algorithm, convolt.conv, x, w, stride=2, padding=((0, 1), (0, 1)))
    assert_values(y, [[9, 6], [6, 4]])


def test_circular_transposed(signal, algorithm):
    x, w = signal(1, 2, 3), signal(1, 10, 100)
    y = run_with(algorithm, convolt.conv_transpose, x, w, None, 2, 1, 1, padding_mode="circular")
    assert_values(y, [10, 102, 20, 203, 30, 301])


def test_reflection_wider_than_the_input(signal, algorithm):
    x, w = signal(1, 2, 3), signal(1)
    y = run_with(algorithm, convolt.conv, x, w, padding=4, padding_mode="reflect")
    assert_values(y, [1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3])


def test_expanded_weight(signal, algorithm):
    y = run_with(algorithm, convolt.conv, signal(1, 1, 1), signal(1).expand(1, 1, 2))
    assert_values(y, [2, 2])


def shifted(tensor):
    """The same values and strides, one element into a buffer."""
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def spread(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def expanded(tensor):
    return tensor[..., :1].expand(tensor.shape)


@pytest.mark.parametrize("view", [shifted, spread, expanded])
@pytest.mark.parametrize("taps", [1, 3])
def test_odd_views_after_plain_ones(view, taps, algorithm, device):
    """A plan for aligned, dense tensors must not serve the views."""
    layer = Layer((2, 8, 8), (8, 8, taps))
    x, w, bias, grad = layer.tensors(device, torch.float16)
    tensors = [channels_last(x), channels_last(w), bias, channels_last(grad)]
    layer.check_or_skip(algorithm, tensors)
    layer.check_or_skip(algorithm, [view(tensor) for tensor in tensors])


@pytest.mark.usefixtures("either_route")
def test_lazily_negated_view(device):
    layer = Layer((2, 3, 7), (2, 3, 3))
    x, w, _, _ = layer.tensors(device)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_matches(convolt.conv(negated, w), reference.forward(-x, w, layer.window, 1))


def test_any_stride_on_an_axis_of_one_cell(device):
    layer = Layer((3, 32, 8, 8, 40), (20, 8, 2, 1, 11), (1, 1, 3), dilation=(2, 2, 3), groups=4)
    x, w, bias, grad = layer.tensors(device)
    w = channels_last(w).as_strided(w.shape, (176, 1, 88, 0, 8))
    assert layer.check(["vendor"], (channels_last(x), w, bias, grad))


@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 64, 2, 8, 8), (64, 64, 3, 3, 3), padding=1),
        Layer((2, 3, 1, 12, 8), (128, 3, 2, 3, 4), padding=(1, 0, 0), dilation=(1, 2, 1)),
        Layer((3, 8, 8, 1), (24, 8, 3, 3), stride=(1, 3), padding=(0, 2), dilation=(2, 1)),
        Layer((3, 32, 7, 30), (64, 1, 3, 1), dilation=(2, 1), groups=32),
        Layer((1, 96, 9, 3, 2), (24, 32, 3, 3, 1), (1, 1, 3), 1, dilation=(2, 1, 3), groups=3),
        Layer((2, 1, 7, 4), (96, 1, 1, 3), stride=(1, 3)),
        Layer((2, 32, 7, 1), (32, 32, 1, 1), stride=(1, 2), padding=(0, 5), dilation=(1, 3)),
    ],
)
@pytest.mark.parametrize("order", [torch.clone, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layers_that_onednn_gets_wrong(layer, order, dtype):
    x, *others = layer.tensors("cpu", dtype)
    assert layer.check(["vendor"], (order(x), *others))


@pytest.mark.parametrize("options", [{}, {"algorithm": "vendor"}], ids=["small", "vendor"])
@pytest.mark.parametrize("misaligned", range(3), ids=["input", "weight", "gradient"])
def test_cudnn_gets_no_misaligned_tensor(misaligned, options, device):
    layer = Layer((1, 192, 22, 17), (32, 192, 3, 1), stride=(1, 2), dilation=2)
    x, w, _, grad = layer.tensors(device)
    tensors = [channels_last(each) for each in (x, w, grad)]
    dense = tensors[misaligned]
    shifted = dense.new_empty(dense.numel() + 1).as_strided(dense.shape, dense.stride(), 1)
    tensors[misaligned] = shifted.copy_(dense)
    leaves = [each.detach().requires_grad_() for each in tensors[:2]]
    with convolt.options(**options):
        y = convolt.conv2d(*leaves, stride=(1, 2), dilation=2)
    found = torch.autograd.grad(y, leaves, tensors[2])
    assert_matches(found[0], reference.input_grad(grad, w, layer.window, 1, layer.input))
    assert_matches(found[1], reference.weight_grad(x, grad, layer.window, 1, layer.weight))


def test_an_expanded_weight_with_an_axis_of_one_tap(device):
    layer = Layer((2, 96, 7, 8, 32), (9, 32, 3, 1, 11), (1, 1, 3), (0, 1, 1), (1, 1, 3), 3)
    _, w, _, grad = layer.tensors(device, torch.float16)
    w, grad = channels_last(w)[:, :, :1].expand(w.shape), channels_last(grad)
    expected = reference.input_grad(grad, w, layer.window, 3, layer.input)
    keywords = layer.settings | {"output_padding": 0, "out_dtype": torch.float32}
    assert_matches(run_with("vendor", convolt.conv_transpose, grad, w, **keywords), expected)


def test_empty_batch(algorithm, device):
    x = torch.empty(0, 3, 100, 50, device=device, requires_grad=True)
    w = torch.randn(16, 3, 3, 3, device=device, requires_grad=True)
    bias = torch.randn(16, device=device, requires_grad=True)
    with convolt.options(algorithm=algorithm):
        y = convolt.conv(x, w, bias)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 16, 98, 48), x.shape)
    assert torch.equal(w.grad, torch.zeros_like(w))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_empty_sums_leave_the_bias(device):
    bias = torch.tensor([1.0, 2.0], device=device)
    expected = bias.view(1, 2, 1).expand(1, 2, 2)
    no_channels = torch.empty(1, 0, 4, device=device), torch.empty(2, 0, 3, device=device)
    assert torch.equal(convolt.conv(*no_channels, bias), expected)
    no_cells = torch.empty(1, 1, 0, device=device), torch.ones(2, 1, 3, device=device)
    assert torch.equal(convolt.conv(*no_cells, bias, padding=2), expected)


def test_float32_is_exact_with_tf32_off(algorithm, device):
    x = torch.randn(2, 16, 4, 4, device=device)
    copies_channels = torch.eye(16, device=device).view(16, 16, 1, 1)
    assert torch.equal(run_with(algorithm, convolt.conv, x, copies_channels), x)


@pytest.mark.gpu
def test_exact_nonfinite_rules_out_cudnn(device):
    x, w, _, _ = Layer((1, 4, 6), (4, 4, 3)).tensors(device)
    with convolt.options(exact_nonfinite=True):
        assert convolt.plan(convolt.conv, x, w).algorithm != "vendor"
        with convolt.options(algorithm="vendor"), pytest.raises(ValueError, match="nonfinite"):
            convolt.conv(x, w)


@pytest.mark.gpu
def test_gradients_have_the_same_bits_on_every_run(device):
    x = torch.randn(4, 512, 2048, device=device, requires_grad=True)
    w = torch.randn(512, 1, 4, device=device, requires_grad=True)
    bias, grad = torch.randn(512, device=device, requires_grad=True), torch.randn_like(x)
    with convolt.options(vendor=False):
        y = convolt.conv(x, w, bias, padding="causal", groups=512)
    runs = [torch.autograd.grad(y, (x, w, bias), grad, retain_graph=True) for _ in range(4)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536, 1, 2), (1, 65536, 2)])
def test_more_samples_or_channels_than_a_grid_axis_holds(shape, algorithm, device):
    layer = Layer(shape, (2, shape[1], 3), padding=1, padding_mode="reflect")
    layer.check_or_skip(algorithm, layer.tensors(device))


@pytest.mark.gpu
def test_more_than_two_billion_elements(device):
    x, w = torch.randn(1, 2, 32800, 32800, device=device), torch.randn(2, 1, 3, 3, device=device)
    with convolt.options(vendor=False):
        last_rows = convolt.conv(x, w, padding=1, groups=2)[:, :, -4:].clone()
    crop = x[:, :, -5:].clone()
    window = Layer(tuple(crop.shape), (2, 1, 3, 3), padding=1).window
    assert_matches(last_rows, reference.forward(crop, w, window, 2)[:, :, 1:])


@pytest.mark.gpu
def test_patch_embedding_is_one_matrix_product(device):
    x = torch.randn(4096, 3, 2, 14, 14, device=device, dtype=torch.bfloat16)
    w = torch.randn(1280, 3, 2, 14, 14, device=device, dtype=torch.bfloat16)
    with convolt.options(algorithm="pointwise"):
        y = convolt.conv(x, w, stride=(2, 14, 14))
    assert_matches(y.flatten(1), x.flatten(1).double() @ w.flatten(1).double().T)


@pytest.mark.gpu
def test_video_layer_plans_no_column_buffer(device):
    x = torch.empty(1, 96, 6, 480, 832, device=device, dtype=torch.bfloat16)
    w = torch.empty(96, 96, 3, 3, 3, device=device, dtype=torch.bfloat16)
    with convolt.options(vendor=False):
        plan = convolt.plan(convolt.conv, x, w, padding=(0, 1, 1))
    assert plan.workspace_bytes <= 2**29 + 4 * w.nbytes  # Winograd's slab; columns take 8 GB
    for algorithm in ("banded", "implicit_gemm"):
        with convolt.options(algorithm=algorithm):
            plan = convolt.plan(convolt.conv, x, w, padding=(0, 1, 1))
        assert plan.workspace_bytes <= x.nbytes + 2 * w.nbytes
