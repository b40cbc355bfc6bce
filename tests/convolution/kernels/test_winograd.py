"""Winograd's transforms: any window, any scale, slabs, and what a later frame may not reach."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from convolt.convolution import repair
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.convolution.winograd.matrices import OUTPUTS, matrices
from convolt.core.geometry import PADDING_MODES
from convolution.api.checks import raises
from convolution.kernels.kernel_cases import (
    GPUS,
    Case,
    check,
    expected,
    problem_on,
    random_tensor,
    with_epilogue,
)

WINOGRAD = ALGORITHMS["winograd"]
each_pass = pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)

CAUSAL = {"before": (2, 1, 1), "after": (0, 1, 1), "batch": 1, "bias": False}
SIGNAL = Case((9,), (3, 2), before=2, after=0, batch=1, bias=False, dtype=torch.float32, tf32=True)
WIDE = replace(SIGNAL, size=(14,), channels=(8, 32), before=1, after=1)


def run(problem, first, second, form=None):
    configs = WINOGRAD.configs(problem)
    config = next(each for each in configs if form in (None, each.form[1:]))
    return WINOGRAD.prepare(problem, config).run(first, second, None, None)


def distance(found, want):
    return float(torch.dist(found.double(), want) / want.norm())


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_matrices_give_the_filter_and_its_gradient(outputs):
    draw = np.random.default_rng(0).normal
    input, weight, grad = draw(size=outputs + 2), draw(size=3), draw(size=outputs)
    for weight_grad, partner in ((False, weight), (True, grad)):
        of_input, of_partner, of_result = map(np.array, matrices(outputs, weight_grad=weight_grad))
        found = of_result @ ((of_partner @ partner) * (of_input @ input))
        np.testing.assert_allclose(found, np.correlate(input, partner), atol=1e-9)
        assert max(np.abs(each).sum(1).max() for each in (of_input, of_partner)) < 1 + 1e-9


def random_case(rng, is_interpreted):
    rank = rng.randint(1, 3)
    windows = [rng.choice([(3, 1, 1)] * 5 + [(1, 1, 1), (2, 1, 2), (3, 2, 1)]) for _ in range(rank)]
    longest = (10, 6, 4)[rank - 1] if is_interpreted else (300, 40, 14)[rank - 1]
    widths = (1, 2, 3) if is_interpreted else (3, 24, 64, 96, 130)
    before, after = (tuple(rng.choice((0, 1, 1, 2, 3)) for _ in range(rank)) for _ in range(2))
    return Case(
        tuple(rng.randint(3, longest) for _ in range(rank)),
        (rng.choice((*widths, 16)), rng.choice(widths)),
        *zip(*windows, strict=True),
        before,
        after,
        tuple(rng.choice((*PADDING_MODES, *["zeros"] * 4)) for _ in range(rank)),
        groups=rng.choice((1, 1, 2)),
        batch=rng.randint(1, 2),
        flip=rng.random() < 0.3,
        order=rng.choice(("first", "last", "last", "gaps")),
        dtype=rng.choice((torch.float16, torch.float32 if is_interpreted else torch.bfloat16)),
        tf32=is_interpreted,
    )


@pytest.mark.parametrize("seed", range(18))
def test_random_layer_in_random_slabs(seed, device):
    rng, computes = random.Random(seed), list(Pass)[seed % len(Pass)]
    cases = (random_case(rng, device.type == "cpu") for _ in range(100))
    problems = (problem_on(case, computes, device) for case in cases)
    problem = next(each for each in problems if WINOGRAD.why_not(each) is None)
    place = rng.randrange(len(configs := WINOGRAD.configs(problem)))
    if seed % 2:
        limit = WINOGRAD.prepare(problem, configs[place]).workspace_bytes * 0.8
        configs = WINOGRAD.configs(replace(problem, workspace_limit=int(limit)))
    check("winograd", problem, [configs[place]], tolerance=8e-3)


@each_pass
@pytest.mark.parametrize(
    "scales", [(1e-20, 1e20), (1e20, 1e10), (1e-20, 1e-10), (3e2, 1.0)], ids=str
)
def test_any_scale_of_the_operands(scales, computes, device):
    problem = problem_on(SIGNAL, computes, device)
    tensors = [
        random_tensor(each, device) * n for each, n in zip(problem.inputs, scales, strict=True)
    ]
    assert distance(run(problem, *tensors), expected(problem, *tensors, None)) < 2e-3


def test_each_sample_and_each_output_channel_has_its_own_scale(device):
    problem = problem_on(replace(SIGNAL, batch=2), Pass.FORWARD, device)
    x, w = (random_tensor(each, device) for each in problem.inputs)
    x[0] *= 1e-15
    w[1] *= 1e15
    found, want = run(problem, x, w), expected(problem, x, w, None)
    assert max(map(distance, found.flatten(0, 1), want.flatten(0, 1))) < 2e-3


@pytest.mark.parametrize("later", [3.0, 50.0, 1e20, torch.nan], ids=str)
@pytest.mark.parametrize("form", [(4, 1), (4, 4)], ids=str)
def test_a_causal_result_does_not_depend_on_later_frames(form, later, device):
    case = replace(SIGNAL, size=(4, 4), channels=(8, 2), before=(2, 1), after=(0, 1))
    problem = problem_on(case, Pass.FORWARD, device)
    x, w = (random_tensor(each, device) for each in problem.inputs)
    want = expected(problem, x, w, None)[:, :, :2]
    x[:, :, 2:] *= later
    assert distance(run(problem, x, w, form=form)[:, :, :2], want) < 5e-3


def worst_pixel(found, want):
    return float(((found.double() - want).norm(dim=1) / want.norm(dim=1)).max())


@pytest.mark.parametrize("outlier", [1e3, 1e30])
def test_an_outlier_spoils_no_other_pixel(outlier, device):
    problem = problem_on(WIDE, Pass.FORWARD, device)
    x, w = (random_tensor(each, device) for each in problem.inputs)
    x[:, :, 5] *= outlier
    assert worst_pixel(run(problem, x, w), expected(problem, x, w, None)) < 5e-3


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6, 1e12])
def test_weights_may_undo_the_scales_of_input_channels(ratio, device):
    problem = problem_on(WIDE, Pass.FORWARD, device)
    x, w = (random_tensor(each, device) for each in problem.inputs)
    x[:, ::2] *= ratio
    w[:, ::2] /= ratio
    assert distance(run(problem, x, w), expected(problem, x, w, None)) < 3e-3


@pytest.mark.parametrize("scales", [(1, 1), (1e-9, 1e4), (0, 1), (1, 0)], ids=str)
def test_usual_operands_need_no_repair(scales, device, monkeypatch):
    monkeypatch.setattr(repair, "repair", lambda *_: None)
    problem = problem_on(WIDE, Pass.FORWARD, device)
    x, w = (random_tensor(each, device) * n for each, n in zip(problem.inputs, scales, strict=True))
    want = expected(problem, x, w, None)
    assert torch.dist(run(problem, x, w).double(), want) <= 2e-3 * want.norm()


@pytest.mark.parametrize("order", ["first", "last"])
def test_a_wide_stream_is_repaired_on_tensor_cores(order, device):
    case = Case((4, 3), (72, 80), before=(2, 1), after=(0, 1), batch=1, order=order)
    past = case.operand((1, 72, 2, 3))
    problem = replace(problem_on(case, Pass.FORWARD, device), history=past)
    operands = *problem.inputs, past, problem.bias
    x, w, history, bias = (random_tensor(each, device) for each in operands)
    x[:, :, 3] *= 100
    program = WINOGRAD.prepare(problem, WINOGRAD.configs(problem)[0])
    found = program.run(x, w, None, history, bias)
    whole = problem_on(replace(case, size=(6, 3), before=(0, 1)), Pass.FORWARD, device)
    want = expected(whole, torch.cat([history, x], 2), w, bias)
    assert distance(found[:, :, :3], want[:, :, :3]) < 4e-4


@pytest.mark.parametrize(("frames", "order"), [(2, "last"), (1, "first")])
def test_a_stream_with_an_epilogue_in_slabs(frames, order, device):
    case = replace(Case((5, 3, 2), (3, 2), **CAUSAL), bias=True, mode=("zeros", "reflect", "zeros"))
    problem = problem_on(case, Pass.FORWARD, device)
    past = replace(case, order=order).operand((1, 3, frames, 3, 2))
    operands = (*problem.inputs, past, problem.bias, problem.output)
    x, w, history, bias, residual = (random_tensor(each, device) for each in operands)
    fused = with_epilogue(
        replace(problem, history=past), residual=problem.output, activation="relu"
    )
    config = next(each for each in WINOGRAD.configs(fused) if each.form == (1, 4, 4, 1))
    program = WINOGRAD.prepare(fused, replace(config, extent=(1, 4, 3, 2)))
    found = program.run(x, w, None, history, bias, None, residual)
    whole = replace(case, size=(5 + frames, 3, 2), before=(2 - frames, 1, 1))
    sums = expected(problem_on(whole, Pass.FORWARD, device), torch.cat([history, x], 2), w, bias)
    assert distance(found, (sums + residual).relu()) < 3e-3


@each_pass
@pytest.mark.parametrize("limit", [None, 200_000_000, 80_000_000])
def test_slabs_fit_the_workspace(limit, computes):
    case = Case((4, 352, 640), (256, 256), dtype=torch.bfloat16, **CAUSAL)
    problem = replace(case.problem(computes, GPUS["sm_90"]), workspace_limit=limit)
    program = WINOGRAD.prepare(problem, WINOGRAD.configs(problem)[0])
    assert program.workspace_bytes <= (limit or 600_000_000)


@pytest.mark.parametrize(
    ("changes", "computes", "cause"),
    [
        ({"dtype": torch.float32}, Pass.FORWARD, "16-bit floats or TF32"),
        ({"kernel": 5}, Pass.FORWARD, "an axis with 3 taps"),
        ({"dilation": 2}, Pass.FORWARD, "an axis with 3 taps"),
        ({"stride": (1, 2)}, Pass.INPUT_GRAD, "a stride of 1"),
        ({"kernel": (2, 3), "after": 0}, Pass.FORWARD, "a causal layer"),
    ],
)
def test_refusals_name_their_cause(changes, computes, cause):
    case = replace(Case((9, 9), before=1), **changes)
    assert cause in WINOGRAD.why_not(case.problem(computes, GPUS["sm_90"]))


@pytest.mark.parametrize("name", ["winograd", "fft"])
def test_a_small_layer_takes_a_transform_only_by_name(name, device):
    x, w = (torch.randn(shape, device=device).half() for shape in ((1, 2, 8), (2, 2, 3)))
    assert f"only under algorithm={name!r}" in str(convolt.plan(convolt.conv, x, w))
    with convolt.options(algorithm=name):
        assert distance(convolt.conv(x, w), torch.conv1d(x.double(), w.double())) < 2e-3
        with raises(ValueError, name, "cannot run"):
            convolt.conv(x[..., None], w[..., None], dilation=2)


@pytest.mark.gpu
@each_pass
@pytest.mark.parametrize("scale", [1.0, 1e-20, 1e20])
@pytest.mark.parametrize(
    "case",
    [
        Case((4, 40, 72), (192, 192), **CAUSAL),
        Case((61, 70), (256, 128), before=1, bias=False, order="first"),
    ],
    ids=["video", "image"],
)
def test_error_in_bfloat16_stays_near_that_of_rounding(case, scale, computes, device):
    problem = problem_on(replace(case, dtype=torch.bfloat16), computes, device)
    first, second = (random_tensor(each, device) for each in problem.inputs)
    first = F.silu(first, inplace=True).mul_(scale)
    want = expected(problem, first, second, None)
    found = run(problem, first, second)
    assert distance(found, want) < 2.5 * distance(want.bfloat16(), want)
    assert torch.equal(found, run(problem, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_the_default_choice_is_right_beside_garbage(order, device):
    x = torch.randn(1, 384, 4, 64, 96, device=device).bfloat16().to(memory_format=order)
    w = torch.randn(384, 384, 3, 3, 3, device=device).bfloat16()
    padding = (2, 0), (1, 1), (1, 1)
    plan = convolt.plan(convolt.conv, x, w, padding=padding)
    assert plan.algorithm == "winograd" or torch.cuda.get_device_capability() != (9, 0)
    for garbage in (0.0, 1e30, torch.nan):
        x[..., 90:] = garbage
        want = torch.conv3d(F.pad(x[..., :90].double(), (1, 0, 1, 1, 2, 0)), w.double())
        assert worst_pixel(convolt.conv(x, w, padding=padding)[..., :89], want) < 2e-2


@pytest.mark.gpu
@each_pass
def test_samples_beyond_32_bit_offsets(computes, device):
    problem = problem_on(Case((9, 10), (32, 32), before=1, bias=False), computes, device)
    near = problem.inputs[0]
    far = replace(near, strides=(2**31 + 64, *near.strides[1:]))
    name = "output" if computes is Pass.INPUT_GRAD else "input"
    check("winograd", replace(problem, **{name: far}), tolerance=8e-3)
