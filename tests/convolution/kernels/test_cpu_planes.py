"""`depthwise` and `direct` on the CPU's own kernels."""

import random
import sys
from dataclasses import replace

import numba
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution import cpu
from convolt.convolution.cpu.kernels import add_products
from convolt.convolution.problem import Pass
from convolt.convolution.select import choose
from convolt.core import devices, plans
from convolt.core.devices import Device, has_numba
from convolt.core.options import Options
from convolt.core.plans import forget_plans
from convolt.device.cpu import vectors
from convolt.device.cpu.pointers import pointer_to
from convolt.tools.check.convolutions import convolution
from convolt.tools.check.draws import Dice
from convolution.kernels.kernel_cases import Case, check
from convolution.kernels.test_nonfinite import check_footprints

CPU = Device(torch.device("cpu"), "cpu")
DEPTHWISE = Case((19, 37), (1, 1), 5, before=2, groups=3, order="first", dtype=torch.float32)
CASES = {
    "plain": DEPTHWISE,
    "1-D, with whole bundles and a rest": replace(DEPTHWISE, size=(300,)),
    "3-D, chained along the depth": replace(DEPTHWISE, size=(17, 3, 20), kernel=(5, 1, 1)),
    "strided": replace(DEPTHWISE, stride=(2, 3), order="last"),
    "stride 2, by whole registers": replace(DEPTHWISE, size=(9, 75), stride=2),
    "stride 2 in float64": replace(DEPTHWISE, size=(32,), stride=2, dtype=torch.float64),
    "rows of under a register": replace(DEPTHWISE, size=(14, 14)),
    "more zeros after": replace(DEPTHWISE, size=(8, 64), kernel=3, stride=2, before=0, after=1),
    "more zeros before": replace(DEPTHWISE, before=(4, 7), after=0),
    "zeros on one axis": replace(DEPTHWISE, before=1, after=3, mode=("zeros", "reflect")),
    "several planes a claim": replace(DEPTHWISE, size=(5, 9), groups=67),
    "stride past the kernel": replace(DEPTHWISE, kernel=2, stride=(5, 40), before=0),
    "dilated": replace(DEPTHWISE, dilation=(2, 3), stride=(2, 1), order="gaps"),
    "kernel past the image": replace(DEPTHWISE, size=(3, 2), kernel=9, before=4),
    "multiplier": replace(DEPTHWISE, channels=(1, 3), mode="reflect", flip=True),
    "many blocks": replace(DEPTHWISE, size=(140_000,), batch=1, groups=1),
    "bfloat16": replace(DEPTHWISE, mode="circular", dtype=torch.bfloat16),
    "float64": replace(DEPTHWISE, dtype=torch.float64),
}
every_pass = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)


@pytest.fixture
def real_cpu(monkeypatch):
    """Without a GPU, the CPU otherwise stands for Triton's interpreter."""
    monkeypatch.setattr(plans, "describe", lambda _: CPU)
    forget_plans()
    yield
    forget_plans()


@every_pass
@pytest.mark.parametrize("name", CASES)
def test_depthwise(name, computes):
    check("depthwise", CASES[name].problem(computes, CPU))


def test_direct_on_random_problems():
    for number in range(60):
        case = convolution(Dice(f"planes {number}"), CPU, lambda name, *_: name == "direct")
        assert [probe.fault() for probe in case.probes] == [None], case.title


@pytest.mark.usefixtures("real_cpu")
@pytest.mark.parametrize("shape", [(2, 2, 11, 21), (2, 2, 150)], ids=str)
def test_a_nan_reaches_only_what_depends_on_it(shape):
    taps = (3,) * (len(shape) - 2)
    for index in (0, -1, shape[-1] - 1):
        x, w = torch.randn(shape), torch.randn(2, 1, *taps, requires_grad=True)
        x.view(-1)[index] = torch.nan
        with convolt.options(vendor=False, exact_nonfinite=True):
            y = convolt.conv(x, w, groups=2)
        expected = (F.conv1d, F.conv2d)[len(taps) - 1](x.double(), w.double(), groups=2)
        assert torch.equal(y.isnan(), expected.isnan())
        ours, theirs = (torch.autograd.grad(each.sum(), w)[0] for each in (y, expected))
        assert torch.equal(ours.isnan(), theirs.isnan())


def random_problem(seed, computes):
    """With the name of its algorithm."""
    pick = random.Random(seed)
    rank = pick.randint(1, 3)

    def draw(low, high):
        return tuple(pick.randint(low, high) for _ in range(rank))

    case = replace(
        DEPTHWISE,
        size=(*draw(5, 9)[1:], pick.randint(5, 40)),
        channels=pick.choice([(1, 1), (1, 1), (2, 3)]),
        kernel=draw(1, 3),
        stride=draw(1, 3),
        dilation=draw(1, 2),
        before=draw(0, 3),
        after=draw(0, 3),
        mode=tuple(pick.choices(["zeros", "zeros", "reflect", "circular"], k=rank)),
        flip=seed % 2 == 0,
        order=pick.choice(["first", "last"]),
        bias=False,
    )
    return "depthwise" if case.channels == (1, 1) else "direct", case.problem(computes, CPU)


@every_pass
def test_nonfinite_values_keep_to_their_footprint(computes):
    for seed in range(30):
        check_footprints(*random_problem(seed, computes))


@pytest.mark.usefixtures("real_cpu")
def test_threads_change_no_bit(monkeypatch):
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((3, 4, 30, 40), (10, 2, 3, 3)))
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(cpu, "threads_for", lambda _, threads=threads: threads)
        with convolt.options(vendor=False):
            y = convolt.conv(x, w, groups=2)
        found.append([y, *torch.autograd.grad(y, (x, w), y)])
    assert all(map(torch.equal, *found))


@every_pass
def test_a_team_of_torchs_threads(computes, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(cpu, "threads_for", lambda _: 3)
    torch.set_num_threads(3)
    try:
        check("depthwise", replace(DEPTHWISE, groups=200).problem(computes, CPU))
    finally:
        torch.set_num_threads(before)


@pytest.mark.usefixtures("real_cpu")
def test_fsdp_can_still_free_the_parameters():
    layer = convolt.nn.Conv2d(2, 2, 3, groups=2, dtype=torch.float64)
    with convolt.options(vendor=False):
        layer(torch.randn(1, 2, 5, 5, dtype=torch.float64)).sum().backward()
    for tensor in (layer.weight, layer.bias, layer.weight.grad):
        assert tensor.untyped_storage().resizable()


def test_a_numba_that_cannot_compile_counts_as_absent(monkeypatch):
    assert has_numba.__wrapped__()
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    assert not has_numba.__wrapped__()
    monkeypatch.setitem(sys.modules, "numba", None)
    assert not has_numba.__wrapped__()


@every_pass
def test_few_taps_are_ours_only_channels_first_on_long_rows(computes):
    layer = replace(DEPTHWISE, size=(40, 40), kernel=3, before=1, groups=512)
    assert chosen(layer, computes) == "depthwise"
    for other in ({"order": "last"}, {"size": (160, 10)}, {"size": (120, 120), "stride": 3}):
        assert chosen(replace(layer, **other), computes) == "vendor"


@every_pass
def test_unequal_zeros_are_ours_and_take_no_copy(computes):
    layer = replace(DEPTHWISE, size=(32, 32), kernel=3, stride=2, before=0, after=1, groups=1024)
    choice = choose(layer.problem(computes, CPU), Options())
    assert choice.algorithm == "depthwise"
    assert choice.program.workspace_bytes < choice.problem.input.numel


def test_a_vast_padding_is_not_written_out():
    sparse = replace(DEPTHWISE, kernel=3, dilation=2**20, before=2**20)
    assert "write out the padding" in cpu.why_not(sparse.problem(Pass.FORWARD, CPU))


def test_products_are_added_without_a_masked_store():
    @numba.njit
    def add(address, values, real_lanes):
        acc = pointer_to(address, values.dtype)
        one = vectors.zeros(acc, 1)
        total, factor = vectors.load(acc, one), vectors.load(acc + vectors.lanes(one), one)
        vectors.store(acc, add_products(total, factor, factor, real_lanes))

    values = torch.full((64,), 3.0).numpy()
    add(values.ctypes.data, values, 2)
    assert values.tolist() == [12] * 2 + [3] * 62
    assert "maskmov" not in add.inspect_asm(add.signatures[0])  # which is slow on Zen


def chosen(case, computes, **options):
    return choose(case.problem(computes, CPU), Options(**options)).algorithm


@every_pass
def test_the_default_choice(computes, monkeypatch):
    large = replace(DEPTHWISE, size=(40, 40), kernel=21, before=10, groups=64)
    assert chosen(large, computes) == "depthwise"
    for others in (DEPTHWISE, replace(large, kernel=3, before=1, order="last", batch=64)):
        assert chosen(others, computes) == "vendor"
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    assert chosen(replace(large, size=(900, 900), groups=1), computes) == "vendor"
    dense = replace(large, channels=(16, 16), groups=1)
    assert (chosen(dense, computes), chosen(dense, computes, vendor=False)) == ("vendor", "direct")

    monkeypatch.setattr(devices, "has_numba", lambda: False)
    assert chosen(large, computes) == "vendor"
    with pytest.raises(ValueError, match=r"convolt\[cpu\]"):
        chosen(large, computes, vendor=False)


@pytest.mark.parametrize(("capability", "expected"), [("AVX512", "depthwise"), ("AVX2", "vendor")])
def test_strides_and_long_1d_windows_gain_only_on_wide_registers(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    strided = replace(DEPTHWISE, size=(80, 80), stride=2, groups=128)
    long = replace(DEPTHWISE, size=(800,), kernel=25, before=12, groups=256)
    assert chosen(strided, Pass.FORWARD) == chosen(strided, Pass.INPUT_GRAD) == expected
    assert chosen(long, Pass.INPUT_GRAD) == expected
    assert chosen(strided, Pass.WEIGHT_GRAD) == chosen(long, Pass.FORWARD) == "depthwise"


@pytest.mark.parametrize("taps", [3, 4])
def test_onednn_takes_a_channels_last_1d_weight_gradient_in_either_rank(taps):
    layer = Case((40,), (1, 1), taps, before=3, groups=20, dtype=torch.float32)
    check("vendor", layer.problem(Pass.WEIGHT_GRAD, CPU))
