"""The CPU's kernels against the float64 reference, and the calls that get them by default."""

from dataclasses import replace

import pytest
import torch

from convolt.core import devices
from convolt.deform import algorithms, torch_ops
from deform import test_nonfinite, test_results
from deform.deform_checks import NAMES, SMALL, Case, leaves

pytest.importorskip("numba")

from convolt.deform import cpu

CPU = torch.device("cpu")
CASES = {name: case for name, case in test_results.CASES.items() if name != "float64"} | {
    "every-vector-width": Case((5, 6), (31, 127), 2),
    "many-terms": Case((3, 4), (143, 130), (1, 2)),
    "parts-of-an-offset-group": Case((11, 13), (128, 8), 2, batch=1, offset_groups=2),
    "parts-of-weight-groups": Case((4, 5), (192, 16), 2, batch=1, groups=8, offset_groups=3),
    "several-blocks-in-a-split": Case((10, 11), kernel=(1, 2), batch=13),
    "depthwise-blocks": Case((10, 11), (23, 23), (1, 2), groups=23, batch=13),
    "depthwise-parts": Case((3, 4, 9), (128, 128), (2, 1, 2), groups=128, batch=1),
    "channels-last": Case((5, 6, 7), (32, 5), (2, 1, 2), batch=1, channels_last=True),
    "one-pixel": Case((1, 1), (1, 1), batch=1),
}


@pytest.fixture(autouse=True)
def kernels_run(only, monkeypatch):
    """Leaves out the interpreter, and lists the Numba kernels as they are called."""
    names, run = [], cpu._run
    only("numba")
    monkeypatch.setattr(cpu, "_run", lambda f, *a: names.append(f.__name__) or run(f, *a))
    return names


@pytest.fixture
def numba(monkeypatch):
    """Force the kernels, on several threads."""
    monkeypatch.setattr(algorithms, "_FEWEST_CPU_SAMPLES", 0)
    monkeypatch.setattr(cpu, "threads_for", lambda _: 3)
    monkeypatch.setattr(torch_ops, "_pieces", None)


def train(case, tensors):
    ours = leaves(tensors)
    result = case.run(ours)
    return result, *torch.autograd.grad(result, list(ours.values()), result)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(case, numba):
    case.check(case.tensors())


@pytest.mark.parametrize("name", ["every-vector-width", "depthwise-blocks"])
def test_float64(name, numba, pytestconfig):
    if pytestconfig.args_source is pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("compiles every kernel again; `pytest tests` runs it")
    case = replace(CASES[name], dtype=torch.float64)
    case.check(case.tensors())


@pytest.mark.parametrize("wanted", NAMES)
def test_each_gradient_alone(wanted, numba):
    case = CASES["parts-of-an-offset-group"]
    case.check(case.tensors(), [wanted])


@pytest.mark.parametrize(
    "check",
    [
        test_results.test_whole_offsets_take_the_slope_towards_the_next_pixel,
        test_results.test_any_strides,
        test_results.test_broadcast_tensors_and_gradient,
        test_results.test_float32_offsets_beside_half_tensors,
        test_results.test_far_pixels_keep_their_fractions,
        test_nonfinite.test_wild_offsets_sample_zeros,
    ],
)
def test_what_the_other_algorithms_do(check, numba):
    check("numba", CPU)


@pytest.mark.parametrize("name", ["offset", "mask"])
def test_nan_positions(name, numba):
    test_nonfinite.test_a_nan_position_reaches_its_own_pixel_only(name, "numba", CPU)


@pytest.mark.parametrize("case", [SMALL, test_nonfinite.DEPTHWISE], ids=["dense", "depthwise"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_pixels(value, case, numba):
    test_nonfinite.test_a_nonfinite_pixel_keeps_to_its_footprint(value, case, "numba", CPU)


@pytest.mark.parametrize("changes", [{"batch": 0}, {"channels": (4, 0)}, {"size": (0, 4)}])
def test_empty_tensors(changes, monkeypatch):
    monkeypatch.setattr(algorithms, "_FEWEST_CPU_SAMPLES", 0)
    test_results.test_empty_tensors(changes, CPU)


def test_a_gradient_of_zeros_that_has_no_memory(numba):
    ours = leaves(replace(SMALL, channels_last=True).tensors())
    SMALL.run(ours).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in ours.values())


@pytest.mark.parametrize("name", ["parts-of-an-offset-group", "depthwise-blocks"])
def test_any_number_of_threads_gives_the_same_bits(name, numba, monkeypatch):
    case = CASES[name]
    tensors = case.tensors()
    shared = train(case, tensors)
    monkeypatch.setattr(cpu, "threads_for", lambda _: 1)
    assert all(map(torch.equal, shared, train(case, tensors)))


def test_large_calls_get_the_kernels(kernels_run):
    case = Case((16, 16), (16, 16))
    train(case, case.tensors())
    assert kernels_run == ["forward_kernel", "weight_grad_kernel", "data_grad_kernel"]


def test_small_calls_do_not_look_for_numba(kernels_run, monkeypatch):
    monkeypatch.setattr(devices, "has_numba", None)
    train(SMALL, SMALL.tensors())
    assert not kernels_run


def test_without_numba_torch_runs(kernels_run, monkeypatch):
    monkeypatch.setattr(devices, "has_numba", lambda: False)
    case = Case((16, 16), (16, 16))
    case.check(case.tensors())
    assert not kernels_run
