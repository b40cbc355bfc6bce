"""`convolt bench --models`."""

import collections
import gc
import importlib
import itertools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout
from torch import nn

import convolt
from convolt.core.options import Options, current_options
from convolt.tools.bench import models, rounds
from convolt.tools.bench.networks import WORKLOADS, Network, Workload
from convolt.tools.bench.results import LayerResult, Measurement, summarize_models
from convolt.tools.bench.runner import RunSettings
from convolt.tools.bench.switches import launching_nothing
from convolt.tools.bench.workers import Ended, Quiet, Turns, in_processes

SHAPES = (2, 3, 8, 8), (2, 3, 5, 5)
CONV = Network("torch.nn", "Conv2d", {"in_channels": 3, "out_channels": 4, "kernel_size": 3})
TRAINED = Workload("trained", "training", CONV, *SHAPES, dtype="float32")
CPU = torch.device("cpu")


@pytest.fixture
def bench_models(bench, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(workloads, *more):
        monkeypatch.setattr("convolt.tools.cli.bench.WORKLOADS", workloads)
        result = bench("--models", "--json", "out.json", *more)
        return result, json.loads(Path("out.json").read_text())["layers"]

    return run


@pytest.fixture
def in_this_process(monkeypatch):
    """So that a test's patches hold."""

    def in_processes(work, jobs, at_once):
        for job in jobs:
            messages = (*work(job), Ended(0))
            yield from ((job, each) for each in messages if not isinstance(each, Quiet))

    monkeypatch.setattr(models, "in_processes", in_processes)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_a_run_outlasts_a_crash_and_an_absent_package(bench_models, bench, device):
    crashing = replace(TRAINED, name="crashing", network=Network("os", "_exit", {"status": 3}))
    absent = replace(TRAINED, name="absent", network=Network("no_such_package.nets", "Net"))
    result, saved = bench_models([crashing, absent, TRAINED], "--pass", "eager")
    assert result.exit_code == 1
    assert "crashing eager last: Its process ended with status 3." in result.stdout
    assert "FAILED / FAILED" in result.stdout
    assert "no_such_package is not installed" in result.stdout
    assert [model["definition"]["source"] for model in saved] == ["os", "no_such_package", "torch"]
    assert [case["order"] for case in saved[2]["measurements"]] == ["first", "last"]
    for case in saved[2]["measurements"]:
        assert case["error"] <= case["tolerance"]
        assert min(case["convolt_us"], case["torch_us"]) > 0
        for key in ("torch_peak_bytes", "torch_busy_us"):
            assert (case[key] is not None) == (device.type == "cuda")
    assert bench("--load", "out.json").stdout == result.stdout


def test_eager_rows_are_saved_before_anything_compiles(bench_models, in_this_process, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(models, "_set_up_compiler", interrupt)
    result, saved = bench_models([TRAINED, replace(TRAINED, name="second")], "--order", "last")
    assert result.exit_code == 130
    assert [[case["pass_name"] for case in m["measurements"]] for m in saved] == [["eager"]] * 2


@pytest.mark.parametrize(("workers", "early"), [(1, 0), (2, 1), (16, 2)])
def test_slow_compiles_start_early_on_up_to_half_the_workers(workers, early, tmp_path):
    slow = replace(TRAINED, name="slow", compiles_slowly=True)
    settings = RunSettings(CPU, passes=("eager", "compiled"))
    jobs = models._queue([TRAINED, slow], settings, tmp_path, workers)
    assert [job.compiles for job in jobs] == [True] * early + [False] * 2 + [True] * (4 - early)
    assert all(job.workload is slow for job in jobs[:early])


def test_only_the_no_vendor_pass_excludes_the_vendor(bench_models, in_this_process, monkeypatch):
    seen = {}

    def spy(model, **_):
        options = seen[model] = set()
        model.register_forward_hook(lambda *_: options.add(Options.parse(current_options()).vendor))

    monkeypatch.setattr(convolt, "accelerate", spy)
    result, (saved,) = bench_models([TRAINED], "--pass=eager", "--pass=no-vendor", "--order=last")
    assert [case["pass_name"] for case in saved["measurements"]] == ["eager", "no-vendor"]
    assert [*seen.values()] == [{True}, {False}] and "no vendor" in result.stdout


def test_both_sides_of_a_compiled_case_are_compiled(bench_models, in_this_process, monkeypatch):
    compiled = []
    monkeypatch.setattr(models, "_set_up_compiler", lambda *_, **__: None)
    monkeypatch.setattr(torch, "compile", lambda m: compiled.append(m.model) or m.forward)
    result, (saved,) = bench_models([TRAINED], "--order", "first")
    assert result.exit_code == 0, result.output
    assert [case["pass_name"] for case in saved["measurements"]] == ["eager", "compiled"]
    assert [type(layer) is nn.Conv2d for layer in compiled] == [True, False]


@pytest.mark.parametrize("factor", [-1, math.nan])
def test_a_wrong_gradient_is_not_timed(factor, bench_models, in_this_process, monkeypatch):
    def spoil(model, **_):
        model.model.weight.register_hook(lambda grad: grad * factor)

    monkeypatch.setattr(convolt, "accelerate", spoil)
    result, (saved,) = bench_models([TRAINED], "--pass", "eager", "--order", "first")
    assert result.exit_code == 1
    assert "trained eager first: Wrong result" in result.stdout
    assert saved["measurements"][0]["convolt_us"] is None


def test_a_wrong_result_fails_however_wrong_pytorchs_is(bench_models, in_this_process, monkeypatch):
    monkeypatch.setattr(models, "_errors", lambda *_: [1.0])
    result, (saved,) = bench_models([TRAINED], "--pass", "eager", "--order", "first")
    assert "error 1, tolerance 0.75" in result.stdout
    assert saved["measurements"][0]["error_ratio"] == 1


def test_a_small_gradient_counts_like_a_large_one():
    expected = [torch.ones(3), torch.ones(3), torch.full((3,), 1e-6), torch.zeros(3)]
    results = [*expected[:2], -expected[2], expected[3]]
    assert models._errors(results, expected) == pytest.approx([0, math.sqrt(2)])


def test_training_keeps_float32_parameters_under_autocast():
    step = models._Step(nn.Conv2d(3, 4, 3), torch.randn(SHAPES[0]), torch.bfloat16, "last")
    output, grad = step.results()
    assert (output.dtype, grad.dtype) == (torch.bfloat16, torch.float32)
    assert output.is_contiguous(memory_format=torch.channels_last)


def test_a_dry_run_leaves_the_running_statistics():
    step = models._Step(nn.BatchNorm2d(3), torch.randn(SHAPES[0]), torch.float32)
    assert step.builds() == []
    assert not step.model.running_mean.any()


def test_a_plan_made_while_compiling_ahead_launches_later(device):
    x = torch.randn(1, 3, 7, 13, device=device)
    with launching_nothing():
        convolt.unfold(x, 3)
    assert torch.equal(convolt.unfold(x, 3), nn.functional.unfold(x, 3))


@pytest.mark.parametrize(("shortages", "expected"), [(1, [4, 4]), (2, [4, 4, 1])])
def test_a_case_that_ran_out_of_memory_runs_again(shortages, expected, monkeypatch, tmp_path):
    company = []

    def in_processes(work, waiting, at_once):
        while waiting:
            job = waiting.popleft()
            company.append(at_once)
            failures = {"last": "CUDA out of memory" if len(company) <= shortages else None}
            yield job, [Measurement("eager", o, failure=failures.get(o)) for _, o in job.cases]
            yield job, Ended(0)

    monkeypatch.setattr(models, "in_processes", in_processes)
    job = models.Job(TRAINED, (("eager", "first"), ("eager", "last")), RunSettings(CPU), tmp_path)
    found = [cases for _, cases in models._finished([job], 4)]
    assert found == [[Measurement("eager", "first")], [Measurement("eager", "last")]]
    assert company == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_others_pause_for_a_job_that_asks_for_quiet(tmp_path, monkeypatch):
    (tmp_path / "pausing.py").write_text(PAUSING)
    monkeypatch.syspath_prepend(tmp_path)
    work = importlib.import_module("pausing").work
    jobs = collections.deque([("asks", tmp_path), ("waits", tmp_path)])
    messages = [(job[0], each) for job, each in in_processes(work, jobs, 2)]
    assert ("asks", "paused") in messages and ("waits", "resumed") in messages


PAUSING = """
import os, time
from pathlib import Path
from convolt.tools.bench.workers import Quiet

def until(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)

def work(job):
    role, folder = job
    if role == "waits":
        (folder / "draft").write_text(str(os.getpid()))
        (folder / "draft").rename(folder / "pid")
        yield until((folder / "done").exists) and "resumed"
        return
    until((folder / "pid").exists)
    yield Quiet()
    status = Path(f"/proc/{(folder / 'pid').read_text()}/status")
    is_paused = until(lambda: "(stopped)" in status.read_text())
    (folder / "done").touch()
    yield is_paused and "paused"
"""


def free_slots(folder):
    count = 0
    for slot in range(8):
        try:
            with FileLock(folder / f"{slot}.lock", timeout=0):
                count += 1
        except Timeout:
            pass
    return count


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")], ids=repr
)
def test_turns_are_shared_until_memory_runs_out(error, tmp_path):
    one, two = Turns(tmp_path, CPU, 1), Turns(tmp_path, CPU, 1)
    with one.taken(alone=False):
        assert two.shared(lambda: free_slots(tmp_path)) == 6

    def hungry():
        if not two.is_alone:
            raise error
        return free_slots(tmp_path)

    assert (two.shared(hungry), free_slots(tmp_path)) == (0, 8)


def test_the_compiler_works_outside_the_turn(tmp_path):
    turns, seen = Turns(tmp_path, CPU, 1), []
    inductor, autograd = (
        importlib.import_module(f"torch.{name}.config") for name in ("_inductor", "_functorch")
    )
    with (
        inductor.patch(compile_threads=1),
        autograd.patch(force_non_lazy_backward_lowering=False),
        torch._dynamo.config.patch(recompile_limit=8),
        turns.taken(alone=True),
    ):
        models._set_up_compiler(turns, fast_search=False)
        try:
            backend = lambda graph, _: seen.append(free_slots(tmp_path)) or graph  # noqa: E731
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        finally:
            torch.compiler.reset()
        assert (seen, free_slots(tmp_path), turns.is_alone) == ([8], 0, True)


def test_the_speedup_withstands_a_drifting_host_and_a_stall(monkeypatch):
    clock, calls = SimpleNamespace(now=0.0), itertools.count()

    def step(seconds):
        call = next(calls)
        assert not gc.isenabled()
        clock.now += seconds * (1 + call // 2) + (call == 5)

    monkeypatch.setattr(rounds, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    races = [rounds.Race(lambda: step(0.001), lambda: step(0.002)) for _ in range(2)]
    rounds.run_races(races, 2000)
    for race in races:
        assert (race.their_us / race.our_us, race.error) == pytest.approx((2, 0), abs=1e-6)
    assert races[1].our_us < 2 * races[0].our_us  # one after the other, it would be three times
    assert next(calls) == 32
    assert gc.isenabled()


def test_busy_time_counts_overlapping_kernels_once():
    def event(start, end, kind="CUDA", is_user_annotation=False):
        return SimpleNamespace(
            time_range=SimpleNamespace(start=start, end=end),
            device_type=getattr(torch.autograd.DeviceType, kind),
            is_user_annotation=is_user_annotation,
        )

    kernels = [event(20, 21), event(0, 10), event(2, 3), event(8, 12)]
    assert models._busy_us([*kernels, event(0, 50, "CPU"), event(0, 50, "CUDA", True)]) == 13


def test_the_summary_names_the_worst_model_in_each_order():
    def model(name, *times):
        cases = [
            Measurement("eager", order, convolt_us=ours, torch_us=theirs)
            for order, (ours, theirs) in zip(("first", "last"), times, strict=True)
        ]
        return LayerResult(name, "training", "model", "bfloat16", {}, cases)

    first, last, best = summarize_models([model("a", (1, 8), (4, 3)), model("b", (2, 1), (1, 3))])
    assert (first.mean, first.worst, first.worst_model) == (pytest.approx(2), 0.5, "b")
    assert (last.slower, last.worst, last.worst_model) == (1, 0.75, "a")
    assert (best.order, best.slower, best.worst) == ("best", 0, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--models", "--suite", "layout"), "takes no file"),
        (("--models", "--pass", "forward"), "is for layers"),
        (("--pass", "eager"), "needs --models"),
        (("--fast-search",), "needs --models"),
        (("--models", "--name", "vgg"), "nnunet"),
    ],
)
def test_bad_usage(arguments, cause, bench):
    result = bench(*arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_the_names_of_the_first_release_remain():
    names = {"convnext-t", "replknet", "mednext", "nnunet", "resnet50", "video-vae"}
    assert names | {"video-vae-fp8"} <= {workload.name for workload in WORKLOADS}


@pytest.mark.parametrize(
    "workload", {repr(w.network): w for w in reversed(WORKLOADS)}.values(), ids=lambda w: w.name
)
def test_each_model_takes_its_full_input(workload):
    pytest.importorskip(workload.network.package)
    # RegNet works out its widths with tensors, which need values.
    with torch.device("cpu" if "regnet" in workload.name else "meta"):
        model = workload.network.imported()().eval().to("meta")
    with torch.device("meta"), torch.no_grad():
        output = model(torch.empty(workload.input))
    assert output.shape[0] == workload.input[0]


@pytest.mark.parametrize("is_hungry", [False, True])
def test_timing_waits_for_no_other_turn_unless_memory_is_short(is_hungry, tmp_path):
    job = models.Job(
        replace(TRAINED, gigabytes=1), (("eager", "first"),), RunSettings(CPU), tmp_path
    )
    trial, free = models._Trial(job), []

    def work():
        free.append(free_slots(tmp_path))
        assert not trial._turns.may_leave
        if is_hungry and not trial._turns.is_alone:
            raise torch.OutOfMemoryError

    asks = [isinstance(each, Quiet) for each in trial._undisturbed(work)]
    assert (asks, free) == (([True, False] * 2, [7, 0]) if is_hungry else ([True, False], [7]))
