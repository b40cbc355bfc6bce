"""The three filters on every algorithm, against the reference."""

import pytest
import torch

import convolt
from convolt.filters import algorithms
from convolt.filters.problem import DTYPES
from filters.filter_checks import MODES, assert_matches, blurred, expected, random

SIZES = {"N": 2, "F": 2, "C": 3, "D": 4, "H": 5, "W": 7}
RAGGED = [(5, 9, 3), (1, 4, 3), (0, 3, 3), (8, 2, 3)]


@pytest.mark.parametrize(
    "layout", ["W", "NWC", "HW", "CFHW", "NFHWC", "HCWN", "WH", "DHW", "NCDHW"]
)
def test_layouts(layout, on_each_algorithm):
    x = random([SIZES[letter] for letter in layout], on_each_algorithm)
    windows = [torch.randn(2 + i) for i, letter in enumerate(layout) if letter in "DHW"]
    y = convolt.separable_filter(x, windows, layout=layout)
    assert y.is_contiguous()
    assert_matches(y, expected(x, layout, windows), torch.float32)


@pytest.mark.parametrize("modes", [*MODES, ("circular", "zeros")])
def test_windows_longer_than_the_image(modes, on_each_algorithm):
    images = [random(shape, on_each_algorithm) for shape in [(3, 5), (1, 2)]]
    windows = [torch.randn(9), torch.randn(12)]
    results = convolt.separable_filter(images, windows, padding_mode=modes)
    for x, y in zip(images, results, strict=True):
        assert_matches(y, expected(x, "HW", windows, modes))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype, on_each_algorithm):
    x = random((6, 9), on_each_algorithm, dtype)
    algorithm = convolt.plan(convolt.gaussian_blur, x, 3).algorithm
    if dtype is torch.bfloat16 and x.is_cpu and algorithm == "triton":
        pytest.skip("the interpreter has no bfloat16")
    assert_matches(convolt.gaussian_blur(x, 3, 0.9), blurred(x, "HW", [0.9] * 2, [3] * 2), dtype)
    level = torch.full((6, 9), 100).to(dtype).to(on_each_algorithm)
    y = convolt.gaussian_blur(level, 3, 0.7)
    assert_matches(y, level)
    assert dtype.is_floating_point or y.tolist() == level.tolist()


def test_integers_round_once_to_even_and_saturate(on_each_algorithm):
    def filtered(values, *args, dtype=torch.uint8, **kwargs):
        x = torch.tensor(values, dtype=dtype, device=on_each_algorithm)
        return convolt.separable_filter(x, *args, **kwargs).tolist()

    assert filtered([0, 1, 1, 0, 0], [[1 / 3] * 3], padding_mode="zeros") == [0, 1, 1, 0, 0]
    assert filtered([1, 3, 5, 7], [[1]], scale=0.5) == [0, 2, 2, 4]
    assert filtered([0, 200, 0], [[-1, 2, -1]]) == [0, 255, 0]
    assert filtered([200, 3], [[1]], scale=-2, out_dtype=torch.int16) == [-400, -6]
    floats = [float("nan"), -1e9, 1e9, 2.5]
    assert filtered(floats, [[1]], dtype=torch.float32, out_dtype=torch.int8) == [0, -128, 127, 2]
    assert filtered([2**31 - 2], [[0.5, 0.5]], dtype=torch.int32) == [2**31 - 2]


def test_a_list_with_windows_and_a_scale_for_each_sample(on_each_algorithm):
    images = [random(shape, on_each_algorithm) for shape in RAGGED]
    windows = [[torch.randn(1 + i).to(on_each_algorithm), torch.randn(5 - i)] for i in range(4)]
    scale = [[1], [-2], [3], [0.5]]
    results = convolt.separable_filter(images, windows, layout="HWC", scale=scale)
    assert isinstance(results, list)
    for x, y, own, (factor,) in zip(images, results, windows, scale, strict=True):
        assert_matches(y, expected(x, "HWC", own) * factor)


def test_each_sample_has_its_own_sigma(on_each_algorithm):
    impulses = torch.zeros(2, 9, 9, device=on_each_algorithm)
    impulses[:, 4, 4] = 1
    sigma = torch.tensor([[0.5], [2.0]], device=on_each_algorithm)
    centres = convolt.gaussian_blur(impulses, 5, sigma, layout="NHW")[:, 4, 4]
    assert centres.tolist() == pytest.approx([0.618694, 0.063191], abs=1e-6)


def test_frames_share_their_samples_sigma(on_each_algorithm):
    clips, sigmas = random((2, 3, 5, 6), on_each_algorithm), [[0.4, 1.1], [0.0, 0.7], [0.6, 0.0]]
    y = convolt.gaussian_blur(clips, sigma=sigmas, layout="FNHW")
    for index, own in enumerate(sigmas):
        assert_matches(y[:, index], blurred(clips[:, index], "FHW", own))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_nan_reaches_its_footprint_only(as_tensor, on_each_algorithm):
    x = random((3, 7, 9), on_each_algorithm)
    x[:2, 3, 4] = torch.nan
    sigma = [[1.0, 0.0], [1.0, 2.0], [1.0, 1.0]]
    sigma = torch.tensor(sigma, device=on_each_algorithm) if as_tensor else sigma
    footprint = torch.zeros(3, 7, 9, dtype=torch.bool)
    footprint[0, 2:5, 4] = footprint[1, 1:6, 3:6] = True
    y = convolt.gaussian_blur(x, [[3, 5], [5, 3], [5, 5]], sigma, layout="NHW")
    assert torch.equal(y.isnan().cpu(), footprint)


def test_a_wide_blur_of_a_small_image(on_each_algorithm):
    x = random((3, 4), on_each_algorithm)
    assert_matches(convolt.gaussian_blur(x, sigma=(0, 250)), blurred(x, "HW", [0, 250]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flatten()[1:49].view(6, 8),
        lambda x: x.T,
        lambda x: x[::2, 1::3],
        lambda x: x[:1].expand(4, -1),
    ],
    ids=["offset", "transposed", "stepped", "expanded"],
)
def test_views(view, on_each_algorithm):
    x = view(random((9, 10), on_each_algorithm))
    y = convolt.gaussian_blur(x, 3, 0.8)
    assert y.is_contiguous()
    assert_matches(y, blurred(x, "HW", [0.8] * 2, [3] * 2))


def test_samples_may_differ_in_memory_order_and_channels(on_each_algorithm):
    images = [random(shape, on_each_algorithm) for shape in [(1, 1, 1), (4, 5, 3), (2, 6, 5)]]
    images += [images[1].permute(2, 0, 1), images[2].transpose(0, 1)]
    outs = [torch.empty_like(x) for x in images]
    for out in (None, outs):
        results = convolt.gaussian_blur(images, 3, 0.8, layout="HWC", out=out)
        for x, y in zip(images, results, strict=True):
            assert_matches(y, blurred(x, "HWC", [0.8] * 2, [3] * 2))


def test_channels_last_memory_is_kept(on_each_algorithm):
    batch = convolt.to_channels_last(random((2, 3, 4, 5), on_each_algorithm))
    for input, layout in [(batch, "NCHW"), ([batch[0], batch[1, :, 1:]], "CHW")]:
        results = convolt.gaussian_blur(input, 3, 0.8, layout=layout)
        for x, y in zip(input, results, strict=True):
            assert y.stride() == (1, 15, 3)
            assert_matches(y, blurred(x, "CHW", [0.8] * 2, [3] * 2))


@pytest.mark.parametrize("out_dtype", [None, torch.int16, torch.float32], ids=str)
def test_the_laplacian_is_rounded_once(out_dtype, on_each_algorithm):
    images = [random(shape, on_each_algorithm, torch.uint8) for shape in RAGGED]
    keywords = {"smoothing_size": 1, "scale": (0.3, 0.7), "out_dtype": out_dtype, "layout": "HWC"}
    results = convolt.laplacian(images, **keywords), [convolt.laplacian(images[0], **keywords)]
    for x, y in [*zip(images, results[0], strict=True), (images[0], results[1][0])]:
        rows, columns = (expected(x, "HWC", w) for w in ([[1, -2, 1], [1]], [[1], [1, -2, 1]]))
        assert_matches(y, 0.3 * rows + 0.7 * columns, out_dtype or torch.uint8)


def test_out_may_be_strided_or_the_input(on_each_algorithm):
    x, canvas = random((6, 7), on_each_algorithm), torch.zeros(14, 6, device=on_each_algorithm)
    exact, out = blurred(x, "HW", [0.8] * 2, [3] * 2), canvas[::2].T
    assert convolt.gaussian_blur(x, 3, 0.8, out=out) is out
    assert_matches(out, exact)
    assert not canvas[1::2].any()
    assert_matches(convolt.gaussian_blur(x, 3, 0.8, out=x), exact)
    exact = convolt.laplacian(x)
    assert_matches(convolt.laplacian(x, out=x), exact)


@pytest.mark.parametrize("where", ["apart", "swapped", "side by side"])
def test_out_for_a_list(where, on_each_algorithm):
    images = [random((4, 5), on_each_algorithm) for _ in range(2)]
    exact = [blurred(x, "HW", [0.8] * 2, [3] * 2) for x in images]
    outs = {
        "apart": [torch.empty_like(x) for x in images],
        "swapped": images[::-1],
        "side by side": list(images[0].new_empty(4, 10).chunk(2, 1)),
    }[where]
    assert convolt.gaussian_blur(images, 3, 0.8, out=outs) is outs
    for y, wanted in zip(outs, exact, strict=True):
        assert_matches(y, wanted)


def test_the_input_gradient_is_the_adjoint(on_each_algorithm):
    images = [random(shape, on_each_algorithm).requires_grad_() for shape in RAGGED]
    windows = [[torch.randn(1 + i), torch.randn(6 - i)] for i in range(4)]
    modes, grads = ("reflect", "zeros"), [torch.randn_like(x) for x in images]
    results = convolt.separable_filter(images, windows, layout="HWC", padding_mode=modes)
    found = torch.autograd.grad(results, images, grads)
    for x, own, grad, result in zip(images, windows, grads, found, strict=True):
        wide = x.detach().cpu().double().requires_grad_()
        exact = torch.autograd.grad(expected(wide, "HWC", own, modes), wide, grad.cpu().double())
        assert_matches(result, exact[0])


@pytest.mark.parametrize("mode", MODES[1:])
def test_backward_pads_one_axis_at_a_time_under_a_wide_blur(mode, on_a_quick_algorithm):
    volumes = [
        random(shape, on_a_quick_algorithm).requires_grad_() for shape in [(3, 4, 5), (2, 1, 6)]
    ]
    sigmas, grads = [9, 8, 7], [torch.randn_like(x) for x in volumes]
    with convolt.options(workspace_limit=200_000):  # padded on all axes, they take a megabyte
        results = convolt.gaussian_blur(volumes, sigma=sigmas, layout="DHW", padding_mode=mode)
    found = torch.autograd.grad(results, volumes, grads)
    for x, grad, result in zip(volumes, grads, found, strict=True):
        wide = x.detach().cpu().double().requires_grad_()
        exact = blurred(wide, "DHW", sigmas, modes=mode)
        assert_matches(result, torch.autograd.grad(exact, wide, grad.cpu().double())[0])


@pytest.mark.parametrize("length", [97, 3001])
def test_a_long_box_does_not_drift_on_torch(length, force_algorithm):
    levels = torch.arange(65535, 0, -1009).to(torch.uint16)
    images = levels.view(-1, 1, 1).expand(-1, 2, 40).to(force_algorithm("torch"))
    result = convolt.separable_filter(images, [1 / length] * length, layout="CHW")
    assert torch.equal(result.cpu(), images.cpu())


@pytest.mark.parametrize("layout", ["NFW", "NHWC", "NDHW"])
def test_torch_works_in_blocks(layout, force_algorithm, monkeypatch):
    for budget in ("_CPU_BLOCK_ELEMENTS", "_DEVICE_BLOCK_ELEMENTS"):
        monkeypatch.setattr(algorithms, budget, 5)
    x = random([SIZES[letter] for letter in layout], force_algorithm("torch"))
    windows = [torch.randn(6) for letter in layout if letter in "DHW"]
    assert_matches(
        convolt.separable_filter(x, windows, layout=layout), expected(x, layout, windows)
    )


def test_a_list_whose_first_sample_is_empty(on_each_algorithm):
    """An empty tensor has no address from which a kernel could find the others."""
    volumes = [random(shape, on_each_algorithm) for shape in [(0, 2, 3), (2, 3, 4), (1, 2, 2)]]
    results = convolt.gaussian_blur(volumes, 3, 0.8, layout="DHW")
    for x, y in zip(volumes[1:], results[1:], strict=True):
        assert_matches(y, blurred(x, "DHW", [0.8] * 3, [3] * 3))
