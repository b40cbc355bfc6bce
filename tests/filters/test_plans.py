"""The choice of a route, plans, and the limit on scratch memory."""

import dataclasses

import pytest
import torch

import convolt
from convolt.core.devices import describe
from convolt.filters import select as planning
from convolution.api.checks import raises
from filters.filter_checks import assert_matches, blurred, random


def test_the_first_route_that_applies_is_chosen(device, monkeypatch):
    def chosen(device):
        return convolt.plan(convolt.laplacian, torch.ones(4, device=device)).algorithm

    pytest.importorskip("numba")
    with convolt.options(algorithm="vendor"):  # which binds convolutions only
        assert chosen(device) == "triton"
    monkeypatch.setattr(
        planning, "describe", lambda where: dataclasses.replace(describe(where), capability=0)
    )
    assert chosen("cpu") == "numba"
    assert chosen(device) == ("torch" if device.type == "cuda" else "numba")


def test_a_plan_runs_on_new_data(on_each_route):
    shapes = [(4, 5), (6, 3)]
    old, new = ([random(shape, on_each_route) for shape in shapes] for _ in range(2))
    plan = convolt.plan(convolt.gaussian_blur, old, 3, [[0.5], [1]])
    assert plan.output_shape == shapes
    assert f"{plan.algorithm:<6}  chosen; workspace {plan.workspace_bytes:,} bytes" in repr(plan)
    assert bool(plan.builds) == (plan.algorithm == "triton" and old[0].is_cuda)
    assert_matches(plan(new)[1], blurred(new[1], "HW", [1, 1], [3, 3]))
    plan(new, sigma=[[2], [1]], out=old)
    assert_matches(old[0], blurred(new[0], "HW", [2, 2], [3, 3]))


def test_a_plan_refuses_other_samples(on_a_quick_route):
    x = random((4, 5), on_a_quick_route)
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


def test_the_workspace_limit(on_each_route):
    x = random((4, 5), on_each_route)
    needed = convolt.plan(convolt.laplacian, x).workspace_bytes
    assert needed >= x.nbytes
    with convolt.options(workspace_limit=needed):
        assert_matches(convolt.laplacian(x), convolt.plan(convolt.laplacian, x)(x))
    out = torch.zeros_like(x)
    with convolt.options(workspace_limit=needed - 1), raises(ValueError, f"needs {needed} bytes"):
        convolt.laplacian(x, out=out)
    assert not out.any()


def test_a_huge_image_needs_less_scratch_than_itself_in_float32(on_each_route):
    x = torch.empty(16860, 10750, dtype=torch.uint8, device=on_each_route)
    assert convolt.plan(convolt.gaussian_blur, x, 131).workspace_bytes <= 4 * x.numel()


def test_a_list_is_one_run_of_the_route_for_each_pass(on_a_quick_route, monkeypatch):
    route, runs = planning.choose_route(on_a_quick_route), []
    monkeypatch.setattr(route, "run", runs.append)
    images = [random((3 + i, 4), on_a_quick_route) for i in range(20)]
    convolt.gaussian_blur(images, sigma=torch.rand(20, 2))
    assert len(runs) == 1
    convolt.laplacian(images)
    assert len(runs) == 1 + 3
