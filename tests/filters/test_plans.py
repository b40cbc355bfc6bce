"""The choice of an algorithm, plans, and the limit on scratch memory."""

import dataclasses

import pytest
import torch

import convolt
from convolt.core import plans
from convolt.core.algorithm import Program
from convolt.core.devices import describe
from convolt.filters import gpu
from convolt.filters.algorithms import Torch
from convolution.api.checks import raises
from filters.filter_checks import assert_matches, blurred, random


def test_the_first_algorithm_that_applies_is_chosen(device, monkeypatch, fresh_plans):
    def chosen(device):
        return convolt.plan(convolt.laplacian, torch.ones(4, device=device)).algorithm

    pytest.importorskip("numba")
    with convolt.options(algorithm="vendor"):  # which binds convolutions only
        assert chosen(device) == "triton"
    monkeypatch.setattr(
        plans, "describe", lambda where: dataclasses.replace(describe(where), capability=0)
    )
    plans.forget_plans()
    assert chosen("cpu") == "numba"
    assert chosen(device) == ("torch" if device.type == "cuda" else "numba")


def test_a_plan_runs_on_new_data(on_each_algorithm):
    shapes = [(4, 5), (6, 3)]
    old, new = ([random(shape, on_each_algorithm) for shape in shapes] for _ in range(2))
    plan = convolt.plan(convolt.gaussian_blur, old, 3, [[0.5], [1]])
    assert plan.output_shape == shapes
    assert f"{plan.algorithm}  chosen; workspace {plan.workspace_bytes:,} bytes" in repr(plan)
    assert bool(plan.builds) == (plan.algorithm == "triton" and old[0].is_cuda)
    assert_matches(plan(new)[1], blurred(new[1], "HW", [1, 1], [3, 3]))
    plan(new, sigma=[[2], [1]], out=old)
    assert_matches(old[0], blurred(new[0], "HW", [2, 2], [3, 3]))


def test_a_plan_refuses_other_samples(on_a_quick_algorithm):
    x = random((4, 5), on_a_quick_algorithm)
    plan = convolt.plan(convolt.separable_filter, x, [[1, 2]])
    assert plan.output_shape == (4, 5)
    assert ("numba   does not apply: needs the CPU" in repr(plan)) == x.is_cuda
    with raises(ValueError, "input is (5, 4)", "made for (4, 5)"):
        plan(x.T)
    with raises(ValueError, "does not bring input (4, 5)"):
        plan([x])


@pytest.mark.parametrize("input", [[], torch.ones(0, 3), torch.ones(2, 3, device="meta")])
def test_a_plan_for_nothing(input):
    plan = convolt.plan(convolt.gaussian_blur, input, 3)
    assert (plan.algorithm, plan.workspace_bytes, plan.builds) == ("none", 0, ())
    assert "nothing to compute" in repr(plan)


def test_the_workspace_limit(on_each_algorithm):
    x, named = random((3, 4, 5), on_each_algorithm), {"window_size": 5, "layout": "DHW"}
    plan = convolt.plan(convolt.laplacian, x, **named)
    needed = plan.workspace_bytes
    assert needed >= x.nbytes
    with convolt.options(workspace_limit=needed):
        assert_matches(convolt.laplacian(x, **named), plan(x))
    out = torch.zeros_like(x)
    with convolt.options(workspace_limit=needed - 1), raises(ValueError, f"needs {needed} bytes"):
        convolt.laplacian(x, out=out, **named)
    assert not out.any()


def test_a_huge_image_needs_less_scratch_than_itself_in_float32(on_each_algorithm):
    x = torch.empty(16860, 10750, dtype=torch.uint8, device=on_each_algorithm)
    assert convolt.plan(convolt.gaussian_blur, x, 131).workspace_bytes <= 4 * x.numel()


def test_a_whole_list_is_one_run_of_each_pass(force_algorithm, monkeypatch):
    runs = []
    monkeypatch.setattr(Torch, "prepare_pass", lambda *_: Program(lambda *args: runs.append(args)))
    images = [random((3 + i, 4), force_algorithm("torch")) for i in range(20)]
    convolt.gaussian_blur(images, sigma=torch.rand(20, 2))
    assert len(runs) == 1
    convolt.laplacian(images)
    assert len(runs) == 1 + 3


def test_a_tensor_runs_the_cached_plan_and_a_list_leaves_none(on_a_quick_algorithm, monkeypatch):
    ran, run, x = [], plans.run, random((4, 5), on_a_quick_algorithm)
    monkeypatch.setattr(
        plans, "run", lambda plan, operands: ran.append(plan) or run(plan, operands)
    )
    planned = convolt.plan(convolt.gaussian_blur, x, 3).plan
    convolt.gaussian_blur(x.clone(), 3)
    assert ran.pop() is planned

    misses = plans._cached.cache_info().misses
    for images in ([x, x[1:]], [x, x[1:]], [x, x[2:]]):
        convolt.gaussian_blur(images, 3)
    assert plans._cached.cache_info().misses == misses
    assert len({plan.problem for plan in ran}) == 2


def test_a_plan_follows_the_number_of_threads(force_algorithm, monkeypatch):
    x, workspaces = torch.empty(2000, 2000, device=force_algorithm("numba")), []
    for threads in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        workspaces.append(convolt.plan(convolt.gaussian_blur, x, 9).workspace_bytes)
    assert workspaces[0] < workspaces[1]


def test_the_profiler_shows_the_first_samples_shape(on_a_quick_algorithm):
    x = random((4, 5), on_a_quick_algorithm)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        convolt.gaussian_blur(x, 3)
        convolt.gaussian_blur([x[1:], x], 3)
    events = [each for each in profile.events() if each.name == "convolt.separable_filter"]
    assert [each.input_shapes[0] for each in events] == [[4, 5], [3, 5]]


def test_taps_at_any_address(monkeypatch, device, fresh_plans):
    """A kernel loads four at once, and a GPU faults if those are not aligned."""
    addresses, upload = [], gpu._upload

    def noting(*given, **named):
        addresses.append((placed := upload(*given, **named))[0].data_ptr())
        return placed

    monkeypatch.setattr(gpu, "_upload", noting)
    x, window = random((20,), device), random((9,), device)[1:]
    assert_matches(convolt.separable_filter(x, window), convolt.separable_filter(x, window.clone()))
    assert [each % 16 for each in addresses] == [0, 0]
