"""The GPU kernel of separable filters, against the float64 reference."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from convolt.core.geometry import PADDING_MODES
from convolt.filters import reference
from convolt.filters.algorithms import Triton
from convolt.filters.problem import AXES, CHANNEL, DTYPES, FRAME, SAMPLE
from filters.filter_checks import Pass

TRITON = Triton()
GUARD = 100  # the value around every target
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-6, torch.float64: 1e-13}


@dataclass(frozen=True)
class Case:
    """Each of `shapes` is a tensor's. `lengths` has a row for all samples, or one for each."""

    layout: str
    shapes: tuple
    lengths: tuple
    mode: str = "reflect"
    dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype | None = None
    growth: int = 0  # of the targets, on each filtered axis
    step: int = 1  # between the sources' elements

    @property
    def filtered(self):
        return [axis for axis, letter in enumerate(self.layout) if letter in "DHW"]

    @property
    def places(self):
        spatial = iter(range(AXES - len(self.filtered), AXES))
        others = {"N": SAMPLE, "F": FRAME, "C": CHANNEL}
        return tuple(
            others[letter] if letter in others else next(spatial) for letter in self.layout
        )

    def source(self, shape, device):
        values = torch.rand(*shape[:-1], shape[-1] * self.step + 1, dtype=torch.float64)
        if not self.dtype.is_floating_point:
            limits = torch.iinfo(self.dtype)
            values = values * (limits.max - limits.min) + limits.min
        return values.to(self.dtype).to(device)[..., 1 :: self.step]

    def target(self, shape, device):
        sizes = [n + self.growth * (axis in self.filtered) for axis, n in enumerate(shape)]
        buffer = torch.full([n + 2 for n in sizes], GUARD).to(self.out_dtype or self.dtype)
        buffer = buffer.to(device)
        return buffer, buffer[(slice(1, -1),) * len(sizes)]

    def windows(self, device):
        lengths = torch.tensor(self.lengths)
        taps = torch.rand(*lengths.shape, int(lengths.max()), dtype=torch.float64) - 0.2
        taps[torch.arange(taps.shape[-1]) >= lengths[..., None]] = torch.nan  # never to be applied
        taps /= taps.abs().nansum(-1, keepdim=True)
        spans = torch.stack([lengths, (lengths + self.growth) // 2], -1).int()
        return taps.to(device), spans.to(device)

    def filtering(self, sources, targets, windows):
        return Pass(sources, targets, self.places, *windows, (self.mode,) * len(self.filtered))


def check(case, device, windows_on="cpu"):
    sources = [case.source(shape, device) for shape in case.shapes]
    buffers, targets = zip(*(case.target(shape, device) for shape in case.shapes), strict=True)
    windows = case.windows(windows_on)
    filtering = case.filtering(sources, targets, windows)
    filtering.run(TRITON)

    acc_dtype = filtering.problem.acc_dtype
    order = sorted(range(len(case.layout)), key=case.places.__getitem__)
    got, given = ([each.cpu().permute(order) for each in group] for group in (targets, sources))
    if "N" in case.layout:
        got, given = got[0], given[0]
    for index, (result, source) in enumerate(zip(got, given, strict=True)):
        row = index % len(case.lengths)
        lengths, before = filtering.spans[row].T.tolist()
        taps = [each[:n].cpu() for each, n in zip(filtering.taps[row], lengths, strict=True)]
        size = result.shape[-len(taps) :]
        exact = reference.separable_filter(source, taps, filtering.modes, before, size)
        if result.is_floating_point():
            scale = max(source.double().abs().flatten().tolist(), default=0)
            tolerance = max(TOLERANCE[result.dtype], TOLERANCE[acc_dtype]) * scale
        else:
            limits = torch.iinfo(result.dtype)
            exact, tolerance = exact.clamp(limits.min, limits.max), 0.52
            tolerance += 0.25 * (result.dtype is source.dtype is torch.uint8)  # float16 between
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=tolerance)
    for buffer, target in zip(buffers, targets, strict=True):
        target.copy_(torch.full(target.shape, GUARD).to(target.dtype))
        assert (buffer.cpu().double() == GUARD).all(), "wrote outside"


IMAGE = Case("HWC", ((19, 23, 3),), ((5, 4),))
CASES = {
    "several tiles": Case("HWC", ((50, 200, 3),), ((7, 7),), dtype=torch.uint8),
    "bytes, long windows": Case("HWC", ((40, 70, 3),), ((65, 50),), "zeros", torch.uint8),
    "bytes, too long for bands": Case("HWC", ((5, 9, 3),), ((66, 3),), dtype=torch.uint8),
    "bytes, widest band": Case("HW", ((3, 80),), ((1, 192),), "circular", torch.uint8),
    "bytes in planes": Case("NCHW", ((2, 5, 18, 40),), ((17, 9), (18, 1)), dtype=torch.uint8),
    "long windows": Case("NHWC", ((1, 20, 150, 3),), ((19, 61),)),
    "windows longer than the image": Case("HW", ((3, 5),), ((17, 24),), "symmetric"),
    "too long to go across": Case("HW", ((5, 40),), ((3, 401),), "circular"),
    "both too long": Case("HW", ((3, 6),), ((390, 401),), "replicate"),
    "planes": Case("NCHW", ((2, 5, 18, 40),), ((3, 9), (8, 1))),
    "many channels": Case("HWC", ((5, 9, 70),), ((2, 3),)),
    "frames": Case("FCHW", ((2, 3, 4, 7),), ((3, 3),), step=2),
    "volume": Case("DHW", ((18, 5, 21),), ((5, 3, 9),), dtype=torch.int16),
    "volumes with channels": Case("NDHWC", ((2, 3, 4, 9, 2),), ((3, 1, 5), (2, 4, 3))),
    "signals": Case("NW", ((20, 530),), ((11,),)),
    "signals with their own windows": Case("NW", ((2, 30),), ((11,), (4,))),
    "signal with many channels": Case("WC", ((21, 40),), ((6,),), "zeros"),
    "axes of size 1": Case("DHW", ((1, 6, 1),), ((3, 3, 3),)),
    "ragged": Case(
        "HWC", ((17, 170, 3), (0, 4, 3), (1, 1, 3), (35, 9, 1)), ((3, 13), (1, 1), (5, 2), (9, 1))
    ),
    "an empty sample first": Case("HW", ((0, 4), (5, 6)), ((3, 3),)),
    "ragged volumes": Case("DHW", ((2, 9, 4), (7, 3, 20)), ((3, 2, 5), (1, 4, 3)), "zeros"),
    "larger targets": Case("DHW", ((3, 14, 7), (2, 2, 2)), ((5, 5, 5),), "zeros", growth=4),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    check(CASES[name], device)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_each_mode(mode, device):
    check(replace(IMAGE, mode=mode, lengths=((9, 50),)), device, windows_on=device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype(dtype, device):
    if dtype is torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter's bfloat16 is wrong")
    check(replace(IMAGE, dtype=dtype), device)
    check(replace(IMAGE, dtype=dtype, out_dtype=torch.float32), device)


@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [each for each in DTYPES if not each.is_floating_point], ids=str)
def test_integers_round_to_even_and_saturate(dtype, source, device):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, 126.6, 300, -300, 7e4, -7e4, 1e10, -1e10]
    x = torch.tensor([*values, torch.inf, -torch.inf, torch.nan], dtype=source, device=device)
    y = torch.empty_like(x, dtype=dtype)
    identity = torch.ones(1, 1, 1), torch.tensor([[[1, 0]]], dtype=torch.int32)
    Case("W", (), ()).filtering([x], [y], identity).run(TRITON)
    assert y.cpu().tolist() == reference.rounded(x.cpu().double(), dtype).tolist()


@pytest.mark.parametrize("gain", [1, 3])
@pytest.mark.parametrize("taps", [3, 7, 61])
def test_bytes_gain_no_bias(taps, gain, device):
    """Rounded to float16, three thirds fall short by 0.06 of a level at 255."""
    x = torch.randint(200, 256, (96, 160), dtype=torch.uint8, device=device) // gain
    y = torch.empty_like(x)
    window = torch.full((taps,), 1 / taps, dtype=torch.float64)
    window = torch.stack([window, window * gain])
    spans = torch.tensor([[[taps, taps // 2]] * 2], dtype=torch.int32)
    filtering = Case("HW", (), ()).filtering([x], [y], (window[None], spans))
    filtering.run(TRITON)
    exact = reference.separable_filter(x.cpu(), window, filtering.modes)
    assert (y.cpu() - exact).abs().max() < 0.65
    assert (y.cpu() - exact.round()).mean().abs() < 0.015


@pytest.mark.parametrize("taps", [301, pytest.param(1777, marks=pytest.mark.gpu)])
def test_a_long_box_leaves_constant_images_constant(taps, device):
    levels = torch.arange(65535, 30000, -1111).view(-1, 1, 1).expand(-1, 2, 3)
    x = levels.to(torch.uint16).to(device)
    y = torch.empty_like(x)
    spans = torch.tensor([[[taps, taps // 2]] * 2], dtype=torch.int32)
    windows = torch.full((1, 2, taps), 1 / taps), spans
    Case("CHW", (), ()).filtering([x], [y], windows).run(TRITON)
    assert torch.equal(y.cpu().long(), levels)


def test_a_nan_reaches_only_its_footprint(device):
    case = Case("HWC", (), ((3, 11),), "zeros")
    x = torch.rand(20, 30, 3, device=device)
    x[0, 0, 2] = x[16, 15, 1] = torch.nan
    y = torch.empty_like(x)
    case.filtering([x], [y], case.windows("cpu")).run(TRITON)
    footprint = torch.zeros(x.shape, dtype=torch.bool)
    footprint[:2, :6, 2] = footprint[15:18, 10:21, 1] = True
    assert torch.equal(y.isnan().cpu(), footprint)


@pytest.mark.parametrize("seed", range(100 if torch.cuda.is_available() else 4))
def test_random_batches(seed, device):
    pick = random.Random(seed)
    layout = pick.choice(["W", "CW", "WC", "HW", "HWC", "CHW", "FHWC", "DHW", "CDHW", "DHWC"])
    rank = sum(letter in "DHW" for letter in layout)
    most = {1: 3000, 2: 400, 3: 50}[rank] if device.type == "cuda" else 20
    shapes = tuple(
        tuple(pick.randint(1, most if letter in "DHW" else 5) for letter in layout)
        for _ in range(pick.randint(1, 4))
    )
    lengths = tuple(tuple(pick.randint(1, 40) for _ in range(rank)) for _ in shapes)
    mode, dtype = pick.choice(["zeros", "reflect"]), pick.choice([torch.uint8, torch.float32])
    check(Case(layout, shapes, lengths, mode, dtype), device)


def test_a_volume_takes_one_float32_copy_and_an_image_nothing(device):
    def workspace(case):
        tensors = [torch.empty(shape, dtype=torch.uint8, device=device) for shape in case.shapes]
        return case.filtering(tensors, tensors, case.windows("cpu")).program(TRITON).workspace_bytes

    assert workspace(Case("HWC", ((300, 200, 3),), ((131, 131),))) == 0
    assert workspace(Case("HW", ((30, 20),), ((1501, 1501),))) == 4 * 600
    assert workspace(Case("DHW", ((4, 5, 6), (7, 8, 9)), ((13, 13, 401),))) == 4 * (120 + 504)


@pytest.mark.gpu
def test_no_size_or_window_compiles_a_kernel(device):
    builds = set()
    for size, taps in ((1, 1), (17, 3), (256, 8), (1001, 61), (64, 255)):
        case = Case("HWC", ((size, size + 1, 3),) * taps, ((taps, taps),))
        tensors = [torch.empty(shape, device=device) for shape in case.shapes]
        builds |= set(case.filtering(tensors, tensors, case.windows("cpu")).program(TRITON).builds)
    assert len(builds) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(46400, 46400), (2, 2**30 + 5)], ids=str)
def test_more_than_2_to_the_31_elements(shape, device):
    case = Case("HW", (), ((3, 5),), dtype=torch.uint8)
    x = torch.randint(256, shape, dtype=torch.uint8, device=device)
    y, windows = torch.empty_like(x), case.windows("cpu")
    case.filtering([x], [y], windows).run(TRITON)
    taps = [windows[0][0, 0, :3], windows[0][0, 1]]
    exact = reference.separable_filter(x[-40:, -40:].cpu(), taps, ["reflect"] * 2).clamp(0, 255)
    assert (y[-30:, -30:].cpu() - exact[-30:, -30:]).abs().max() <= 0.77


@pytest.mark.gpu
@pytest.mark.parametrize("windows_on", ["cpu", "cuda"])
def test_a_cuda_graph_replays_a_ragged_batch(windows_on, device):
    case = CASES["ragged volumes"]
    sources = [case.source(shape, device) for shape in case.shapes]
    targets = [torch.empty_like(each) for each in sources]
    filtering = case.filtering(sources, targets, case.windows(windows_on))
    program, operands = filtering.program(TRITON), filtering.operands
    program.run(*operands)
    expected = [2 * each for each in targets]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        program.run(*operands)
    for name in ("volume", "frames", "ragged volumes"):  # other calls, whose tables must not stay
        check(CASES[name], device)
    for each in sources:
        each *= 2
    graph.replay()
    assert all(map(torch.equal, targets, expected))
