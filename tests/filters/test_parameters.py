"""The forms that parameters take, and the errors for those that they cannot."""

import copy
import pickle

import numpy as np
import pytest
import torch

import convolt
from convolution.api.checks import raises
from filters.filter_checks import assert_matches, blurred, expected, random

pytestmark = pytest.mark.usefixtures("on_a_quick_algorithm")
PER_SAMPLE = [[0.5, 1.0], [0.0, 2.0], [1.5, 0.25]]


@pytest.mark.parametrize(
    ("sigma", "meant"),
    [
        (1, [[1, 1]] * 3),
        (np.float32(0.5), [[0.5, 0.5]] * 3),
        (torch.tensor(0.5), [[0.5, 0.5]] * 3),
        ([0.5], [[0.5, 0.5]] * 3),
        ((0.5, 2), [[0.5, 2]] * 3),
        ((torch.tensor(0.5), 2), [[0.5, 2]] * 3),
        ([[0.5], [0], [2]], [[0.5, 0.5], [0, 0], [2, 2]]),
        (PER_SAMPLE, PER_SAMPLE),
        (np.array(PER_SAMPLE[::-1])[::-1], PER_SAMPLE),
        (torch.tensor(PER_SAMPLE), PER_SAMPLE),
        (list(torch.tensor(PER_SAMPLE)), PER_SAMPLE),
    ],
)
def test_sigma(sigma, meant, device):
    x = random((3, 6, 8), device)
    for input, layout in [(x, "NHW"), (tuple(x), None)]:
        results = convolt.gaussian_blur(input, sigma=sigma, layout=layout)
        for image, y, own in zip(x, results, meant, strict=True):
            assert_matches(y, blurred(image, "HW", own))


def test_size_and_sigma_complete_each_other(device):
    x = random((2, 6, 8), device)
    y = convolt.gaussian_blur(x, [[None, 3], [7, 5]], [[1.1, None], [0.4, None]], layout="NHW")
    assert_matches(y[0], blurred(x[0], "HW", [1.1, 0.8], [9, 3]))
    assert_matches(y[1], blurred(x[1], "HW", [0.4, 1.1], [7, 5]))
    y = convolt.gaussian_blur(x, np.array([[3], [5]]), layout="NHW")
    assert_matches(y[1], blurred(x[1], "HW", [1.1, 1.1], [5, 5]))


@pytest.mark.parametrize("sizes", [None, 5, [[3, None], [None, 31], [1, 7]]])
def test_a_learned_sigma_blurs_as_a_fixed_one(sizes):
    x, sigma = random((3, 6, 7), "cpu"), torch.tensor([[0, 1 / 3], [1e-9, 0.7], [2, 900]])
    fixed = convolt.gaussian_blur(x, sizes, sigma, layout="NHW")
    assert_matches(convolt.gaussian_blur(x, sizes, sigma.requires_grad_(), layout="NHW"), fixed)


@pytest.mark.filterwarnings("error")
def test_narrow_parameters_neither_overflow_nor_round_their_neighbours():
    x = random((5, 6), "cpu")
    assert torch.equal(convolt.gaussian_blur(x, np.uint8(1)), x)
    assert_matches(
        convolt.gaussian_blur(x, 3, np.float16(4e4)), blurred(x, "HW", [4e4] * 2, [3, 3])
    )
    assert torch.equal(convolt.separable_filter(x, [[4097], torch.ones(1).half()]), 4097 * x)


@pytest.mark.parametrize("sigma", [0, 1e-30])
def test_no_blur_changes_no_bit(sigma, device):
    x = random((5, 6), device)
    assert torch.equal(convolt.gaussian_blur(x, 5, sigma), x)
    assert torch.equal(convolt.gaussian_blur(x, sigma=sigma), x)


def test_a_tensor_parameter_is_read_at_each_call(device):
    x, sigma = random((5, 6), device), torch.tensor(0.5)
    convolt.gaussian_blur(x, 3, (sigma, sigma))
    sigma.data.fill_(2)
    assert_matches(convolt.gaussian_blur(x, 3, (sigma, sigma)), blurred(x, "HW", [2, 2], [3, 3]))


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu(device):
    images = [random((9 + i, 20, 3), device) for i in range(3)]
    sigma = torch.tensor(PER_SAMPLE, device=device, requires_grad=True)
    windows = [[sigma[0], sigma[:, 0]], [sigma[:, 1], sigma[1]], [sigma[2], [1, 2, 3]]]

    def step():
        results = convolt.gaussian_blur(images, [[3], [5], [7]], sigma, layout="HWC")
        results = convolt.gaussian_blur(results, sigma=PER_SAMPLE, layout="HWC")
        results = convolt.separable_filter(results, windows, layout="HWC", scale=2)
        return convolt.laplacian(results, scale=sigma, layout="HWC")

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
    with raises(ValueError, "sigma", "kernel_size"):
        convolt.gaussian_blur(images, sigma=sigma, layout="HWC")


@pytest.mark.parametrize(
    "form",
    [
        lambda w: w,
        lambda w: w.tolist(),
        lambda w: w.numpy(),
        lambda w: list(w),
        lambda w: [[row[0].numpy(), tuple(row[1].tolist())] for row in w],
        lambda w: [[list(row[0]), row[1].int()] for row in w],
    ],
)
def test_windows_for_each_sample(form, device):
    x, windows = random((3, 5, 6), device), torch.randint(-5, 5, (3, 2, 4)).float()
    y = convolt.separable_filter(x, form(windows), layout="NHW")
    for index in range(3):
        assert_matches(y[index], expected(x[index], "HW", windows[index]))


@pytest.mark.parametrize("windows", [[1, 2, 4], [[1, 2, 4]], torch.tensor([1, 2, 4])])
def test_one_window_serves_every_axis(windows, device):
    x = random((5, 6), device)
    assert_matches(convolt.separable_filter(x, windows), expected(x, "HW", [[1, 2, 4]] * 2))


def test_laplacian_stencils(device):
    impulse = torch.zeros(5, 5, device=device)
    impulse[2, 2] = 1
    assert convolt.laplacian(impulse)[1:4, 1:4].tolist() == [[2, 0, 2], [0, -8, 0], [2, 0, 2]]
    cross = convolt.laplacian(impulse, smoothing_size=1, scale=(1, 10))
    assert cross[1:4, 1:4].tolist() == [[0, 1, 0], [10, -22, 10], [0, 1, 0]]


def test_laplacian_sizes_by_axis_and_sample(device):
    x = random((2, 6, 7), device)
    second = {3: [1, -2, 1], 5: [1, 0, -2, 0, 1]}
    smooth = {1: [1], 3: [1, 2, 1], 5: [1, 4, 6, 4, 1]}
    y = convolt.laplacian(x, (3, 5), [[None, None], [3, 1]], layout="NHW")
    for index, (across_rows, across_columns) in enumerate([(5, 3), (3, 1)]):
        rows = expected(x[index], "HW", [second[3], smooth[across_columns]])
        columns = expected(x[index], "HW", [smooth[across_rows], second[5]])
        assert_matches(y[index], rows + columns)


@pytest.mark.parametrize("sizes", [(3, None), ((3, 5, 7), None), (5, (1, 3, 5))])
def test_a_normalized_laplacian_is_exact_for_a_quadratic(sizes, device):
    d, h, w = torch.meshgrid(*[torch.arange(n, device=device) for n in (7, 8, 9)], indexing="ij")
    bowl = (d * d + 2 * h * h + 4 * w * w).double()
    assert convolt.laplacian(bowl, *sizes, normalized=True, layout="DHW")[3, 4, 4] == 14


def test_empty_and_meta_inputs(device):
    assert convolt.gaussian_blur([], sigma=1, layout="HWC") == []
    for shape in [(0, 4, 5), (2, 0, 5)]:
        x = torch.empty(shape, device=device, requires_grad=True)
        sigma = torch.ones(shape[0], 1, requires_grad=True)
        y = convolt.gaussian_blur(x, sigma=sigma, layout="NHW")
        grads = torch.autograd.grad(y.sum(), (x, sigma))
        assert y.shape == grads[0].shape == shape
        assert not grads[1].any()
    images = [torch.empty(shape, device="meta") for shape in [(4, 5), (2, 3)]]
    results = convolt.laplacian(images, out_dtype=torch.int8)
    assert [(y.shape, y.dtype, y.is_meta) for y in results] == [
        (x.shape, torch.int8, True) for x in images
    ]


def test_autocast_and_default_dtype_and_device_change_nothing(device):
    x = random((5, 6), device)
    with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        y = convolt.gaussian_blur(x, sigma=0.77)
    assert_matches(y, blurred(x, "HW", [0.77] * 2), torch.float32)


def test_the_layer(device):
    x, layer = random((2, 3, 5, 6), device), convolt.nn.GaussianBlur(5, (0.5, 1))
    exact = blurred(x, "NCHW", [0.5, 1], [5, 5])
    assert_matches(pickle.loads(pickle.dumps(layer))(x), exact)
    assert_matches(layer([x[0], x[1]])[1], exact[1])
    assert not layer.state_dict()
    assert "sigma=(0.5, 1)" in repr(layer)

    fixed = convolt.nn.GaussianBlur(5, torch.tensor([0.5, 1]), layout="NHWC").to(device)
    assert list(fixed.state_dict()) == ["sigma"]
    assert_matches(fixed(x.movedim(1, -1)), exact.movedim(1, -1))
    learned = copy.deepcopy(convolt.nn.GaussianBlur(5, torch.nn.Parameter(torch.tensor(1.0))))
    learned.to(device)(x).square().sum().backward()
    assert next(learned.parameters()).grad < 0


IMAGE, BATCH = torch.ones(4, 5), torch.ones(3, 4, 5)
BLUR, SEPARABLE, LAPLACIAN = convolt.gaussian_blur, convolt.separable_filter, convolt.laplacian


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: BLUR(IMAGE), ValueError, "kernel_size and sigma"),
        (lambda: BLUR(IMAGE, (3, None), (1, None)), ValueError, "both None"),
        (lambda: BLUR(IMAGE, 4), ValueError, "kernel_size holds 4"),
        (lambda: BLUR(IMAGE, -1), ValueError, "kernel_size holds -1"),
        (lambda: BLUR(IMAGE, (3, 3.5)), TypeError, "kernel_size holds 3.5"),
        (lambda: BLUR(IMAGE, sigma=-1), ValueError, "sigma holds -1"),
        (lambda: BLUR(IMAGE, sigma=(1, torch.nan)), ValueError, "sigma holds nan"),
        (lambda: BLUR(IMAGE, 3, torch.tensor(torch.inf)), ValueError, "sigma holds inf"),
        (lambda: BLUR(IMAGE, sigma=[1e308, 1e308]), ValueError, "sigma holds 1e+308"),
        (lambda: BLUR(IMAGE, 3, 10**400), ValueError, "sigma holds 1000"),
        (lambda: BLUR(IMAGE, sigma=1e9), ValueError, "6,000,000,001 taps"),
        (lambda: BLUR(BATCH, sigma=[[1], [1e6], [1]], layout="NHW"), ValueError, "3 windows"),
        (lambda: BLUR(IMAGE, 10**400 + 1), ValueError, "kernel_size holds 1000"),
        (lambda: BLUR(IMAGE, sigma="1"), TypeError, "sigma holds '1'"),
        (lambda: BLUR(IMAGE, sigma=[]), ValueError, "sigma has entries of shape (0,)"),
        (lambda: BLUR(BATCH, sigma=[1, 2, 3], layout="NHW"), ValueError, "(3, 1) or (3, 2)"),
        (lambda: BLUR(BATCH, sigma=[[1], [2]], layout="NHW"), ValueError, "shape (2, 1)"),
        (lambda: BLUR(BATCH, sigma=[[1], [2], [3, 4]], layout="NHW"), ValueError, "rows"),
        (lambda: BLUR(IMAGE, 3, torch.ones(1, device="meta")), ValueError, "sigma is on meta"),
        (lambda: BLUR(BATCH, 3), ValueError, "pass a layout"),
        (lambda: BLUR(BATCH, 3, layout="HW"), ValueError, "one letter for each axis"),
        (lambda: BLUR(BATCH, 3, layout="HHW"), ValueError, "repeated"),
        (lambda: BLUR(IMAGE, 3, layout="NC"), ValueError, "0 spatial axes"),
        (lambda: BLUR([BATCH], 3, layout="NHW"), ValueError, "one sample"),
        (lambda: BLUR(IMAGE, 3, padding_mode="wrap"), ValueError, "padding_mode='wrap'"),
        (lambda: BLUR(IMAGE.cfloat(), 3), TypeError, "input is torch.complex64"),
        (lambda: BLUR(IMAGE, 3, out_dtype="int8"), TypeError, "out_dtype='int8'"),
        (lambda: BLUR(None, 3), TypeError, "input is a NoneType"),
        (lambda: BLUR([1.0, 2.0], 3), TypeError, "input[0] is a float"),
        (lambda: BLUR([IMAGE] * 4 + [IMAGE.to_sparse()], 3), TypeError, "input[4] is a sparse"),
        (lambda: BLUR([IMAGE, IMAGE.half()], 3), TypeError, "input[1] is torch.float16"),
        (lambda: BLUR([IMAGE, IMAGE.to("meta")], 3), ValueError, "input[1] is on meta"),
        (lambda: BLUR([IMAGE, BATCH], 3), ValueError, "input[1] has 3 axes"),
        (lambda: BLUR(IMAGE, 3, out=IMAGE.T), ValueError, "out has shape (5, 4)"),
        (lambda: BLUR(IMAGE, 3, out=IMAGE.half()), TypeError, "out_dtype=torch.float16"),
        (lambda: BLUR(IMAGE, 3, out=IMAGE.to("meta")), ValueError, "out is on meta"),
        (lambda: BLUR(IMAGE, 3, out=IMAGE[:1].expand(4, 5)), ValueError, "overlap each other"),
        (lambda: BLUR([IMAGE], 3, out=IMAGE), TypeError, "pass a list"),
        (lambda: BLUR([IMAGE], 3, out=[]), ValueError, "out has 0 items"),
        (lambda: BLUR([IMAGE] * 2, 3, out=[IMAGE, IMAGE.T]), ValueError, "out has shape"),
        (
            lambda: BLUR(IMAGE, 3, torch.ones(1, requires_grad=True), out=IMAGE),
            ValueError,
            "cannot record gradients",
        ),
        (lambda: SEPARABLE(IMAGE, 3), ValueError, "windows has 0 levels"),
        (lambda: SEPARABLE(IMAGE, None), TypeError, "windows holds None"),
        (lambda: SEPARABLE(IMAGE, [[1], []]), ValueError, "empty window"),
        (lambda: SEPARABLE(IMAGE, [[1]] * 3), ValueError, "windows has entries of shape (3,)"),
        (lambda: SEPARABLE(IMAGE, [[1], 2]), ValueError, "unlike forms"),
        (lambda: SEPARABLE(IMAGE, [IMAGE[0], IMAGE]), ValueError, "not 1-D"),
        (lambda: SEPARABLE(IMAGE, IMAGE[0].cfloat()), TypeError, "real numbers"),
        (lambda: SEPARABLE(IMAGE, [1], scale=(1, 2)), ValueError, "scale has entries"),
        (lambda: LAPLACIAN(IMAGE, 1), ValueError, "from 3 to 23"),
        (lambda: LAPLACIAN(IMAGE, 3, 25), ValueError, "smoothing_size holds 25"),
        (lambda: LAPLACIAN(IMAGE, normalized=1), TypeError, "True or False"),
        (lambda: LAPLACIAN(IMAGE, normalized=True, scale=2), ValueError, "conflicts"),
        (lambda: convolt.nn.GaussianBlur(), ValueError, "both None"),
    ],
)
def test_errors(call, kind, words):
    with raises(kind, words):
        call()


@pytest.mark.parametrize(
    ("valid", "equal"), [(3, 3.0), (1, True), ((3, 3), (3, 3.0)), (((3,), (3,)), ((3,), (3.0,)))]
)
def test_a_size_is_refused_whatever_came_before(valid, equal):
    images = torch.rand(2, 4, 5)
    BLUR(images, valid, 1.0, layout="NHW")
    with pytest.raises(TypeError, match="kernel_size holds"):
        BLUR(images, equal, 1.0, layout="NHW")


def test_a_parameter_that_changes_in_place_is_read_again():
    image = torch.rand(6, 7)
    for sigma in (torch.ones(2), np.ones(2), [1.0, 1.0], (torch.tensor(1.0), 1.0)):
        BLUR(image, 5, sigma)
        if isinstance(sigma, tuple):
            sigma[0].add_(1)
        else:
            sigma[0] += 1
        torch.testing.assert_close(BLUR(image, 5, sigma), BLUR(image, 5, (2.0, 1.0)))
