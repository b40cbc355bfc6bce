"""`convolt bench --models`."""

import itertools
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import convolt
from convolt.nn import calls
from convolt.tools.bench import models as runner
from convolt.tools.bench import networks
from convolt.tools.bench.models import WORKLOADS, Workload
from convolt.tools.bench.results import LayerResult, Measurement, summarize_models
from convolt.tools.bench.runner import RunSettings
from convolt.tools.bench.switches import launching_nothing


def tiny():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))


@pytest.fixture
def bench_tiny(bench, monkeypatch, tmp_path):
    shapes = (2, 3, 8, 8), (2, 3, 5, 5)
    workloads = [
        Workload("trained", "training", *shapes, tiny, ("no_such_package", None)),
        Workload("fused", "inference", *shapes, None, ("torch", tiny), fuse=True),
    ]
    monkeypatch.setattr("convolt.tools.cli.bench.WORKLOADS", workloads)
    monkeypatch.chdir(tmp_path)
    return lambda *more: bench("--models", "--pass", "eager", "--json", "out.json", *more)


def test_a_run_reports_both_orders_and_can_be_shown_again(bench_tiny, bench, device):
    result = bench_tiny()
    assert result.exit_code == 0, result.output
    models = json.loads(Path("out.json").read_text())["layers"]
    assert [model["definition"]["source"] for model in models] == ["convolt", "torch"]
    for model in models:
        assert [case["order"] for case in model["measurements"]] == ["first", "last"]
        for case in model["measurements"]:
            assert case["error"] <= case["tolerance"]
            assert min(case["convolt_us"], case["torch_us"]) > 0
            assert (case["torch_peak_bytes"] is not None) == (device.type == "cuda")
    assert bench("--load", "out.json").stdout == result.stdout


@pytest.mark.parametrize("factor", [-1, math.nan])
def test_a_wrong_gradient_is_not_timed(factor, bench_tiny, monkeypatch):
    right = calls._DROP_INS[1]

    def spoilt(*args, **kwargs):
        output = right(*args, **kwargs)
        output.register_hook(lambda grad: grad * factor)
        return output

    monkeypatch.setattr(calls, "_DROP_INS", (None, spoilt, None))
    result = bench_tiny("--name", "trained", "--order", "first")
    assert result.exit_code == 1
    assert "trained eager first: Wrong result" in result.stdout
    assert "speed" not in result.stdout


def test_a_small_gradient_counts_like_a_large_one():
    expected = [torch.ones(3), torch.ones(3), torch.full((3,), 1e-6), torch.zeros(3)]
    results = [*expected[:2], -expected[2], expected[3]]
    assert runner._errors(results, expected) == pytest.approx([0, math.sqrt(2)])


def test_a_wrong_result_fails_however_wrong_pytorchs_is(bench_tiny, monkeypatch):
    monkeypatch.setattr(runner, "_errors", lambda *_: [1.0])
    assert "error 1, tolerance 0.75" in bench_tiny("--name", "trained", "--order", "first").stdout


def test_a_plan_made_while_compiling_ahead_launches_later(device):
    x = torch.randn(1, 3, 7, 13, device=device)
    with launching_nothing():
        convolt.unfold(x, 3)
    assert torch.equal(convolt.unfold(x, 3), nn.functional.unfold(x, 3))


def test_workloads_of_one_model_share_pytorchs_side(device):
    built = []
    plain = Workload("plain", "inference", (2, 3, 8, 8), (), lambda: built.append(1) or tiny())
    models = runner.ModelRunner(
        RunSettings(device, passes=("eager",), orders=("last",), budget_ms=1)
    )
    models.compile([plain])
    (one,), (two,) = (models.run(w).measurements for w in (plain, replace(plain, fuse=True)))
    assert (one.failure, two.failure, len(built)) == (None, None, 1)
    assert one.torch_us == two.torch_us
    assert one.convolt_us != two.convolt_us


def test_sides_that_break_their_graph_do_not_share_the_compilers_cache(device, monkeypatch):
    events = []
    monkeypatch.setattr(torch.compiler, "reset", lambda: events.append("reset"))
    monkeypatch.setattr(torch, "compile", lambda m: lambda x: events.append(id(m)) or m(x))
    broken = Workload("broken", "inference", (2, 3, 8, 8), (), tiny, breaks_graphs=True)
    settings = RunSettings(device, passes=("compiled",), orders=("first",), budget_ms=1)
    (case,) = runner.ModelRunner(settings).run(broken).measurements
    assert case.failure is None
    _, theirs, between, ours = (event for event, _ in itertools.groupby(events))
    assert between == "reset" and theirs != ours


def test_a_long_step_is_timed_once(monkeypatch):
    monkeypatch.setattr(runner, "_LONG_STEP_MS", 200)
    runs = []
    times = runner._times([lambda: runs.append(time.sleep(0.2)), lambda: runs.append("short")], 1)
    assert runs.count(None) == 1 < runs.count("short")
    assert times[0] >= 2e5 > times[1]


def test_each_side_gets_its_faster_order():
    cases = [
        Measurement("eager", "first", convolt_us=2, torch_us=9),
        Measurement("eager", "last", convolt_us=4, torch_us=6),
        Measurement("compiled", "first", convolt_us=1, torch_us=9),
        Measurement("compiled", "last", failure="OutOfMemoryError"),
    ]
    (row,) = summarize_models([LayerResult("net", "training", "model", "bfloat16", {}, cases)])
    assert (row.ours.order, row.theirs.order, row.speedup) == ("first", "last", 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--models", "--suite", "layout"), "takes no file"),
        (("--models", "--pass", "forward"), "is for layers"),
        (("--pass", "eager"), "needs --models"),
        (("--models", "--name", "vgg"), "nnunet"),
    ],
)
def test_bad_usage(arguments, cause, bench):
    result = bench(*arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("build", "published"), [(networks.resnet50, 25_557_032), (networks.convnext_tiny, 28_589_128)]
)
def test_our_definitions_have_torchvisions_number_of_parameters(build, published):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == published


@pytest.mark.parametrize("workload", WORKLOADS[:-1], ids=lambda workload: workload.name)
def test_our_definitions_take_their_inputs(workload):
    with torch.device("meta"), torch.no_grad():
        output = workload.own().eval()(torch.empty(workload.input))
    volumes, frames = (2, 14, 128, 128, 128), (1, 3, 20, 480, 832)
    assert output.shape in ((workload.input[0], 1000), volumes, frames)
