"""A linked script gives what its calls would, however it is run."""

import threading
import weakref

import pytest
import torch

from convolt.core import failures, plans
from convolt.core.failures import KernelError
from convolt.core.scripts import AT_ONCE, Linked
from convolt.core.views import Operand
from convolt.memory_order.algorithms import plan_copy
from convolt.runtime.recorder import Recorder

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def x(device):
    return torch.randn(2, 5, 6, device=device)


@pytest.fixture
def cast(x):
    """A plan of one launch, whose kernel has been loaded on this thread."""
    plan = plans.find(plan_copy, Operand.dense(x.shape, torch.float16, True), "", (x, None))
    plans.run(plan, (x, None))
    return plan


@pytest.fixture
def linked(cast):
    def script(calls, x):
        low, high = calls.call(torch.aminmax, x, results=2)
        return calls.run(cast, calls.call(torch.neg, x), None), None, high, low

    return Linked(script, 1)


@pytest.fixture
def careful_runs(monkeypatch):
    seen, run = [], plans.run
    monkeypatch.setattr(plans, "run", lambda *args: seen.append(args[0]) or run(*args))
    return seen


def assert_right(results, x):
    assert torch.equal(results[0], (-x).half()) and results[0].stride() == (30, 1, 5)
    assert results[1:] == (None, x.max(), x.min())


def test_it_launches_for_itself(linked, careful_runs, x):
    for each in (x, x + 1):
        assert_right(linked(each), each)
    assert not careful_runs
    assert_right(linked.script(AT_ONCE, x), x)


def test_a_script_takes_in_those_that_it_calls(linked, careful_runs, x):
    outer = Linked(lambda calls, x: calls.call(linked, calls.call(torch.sin, x)), 1)
    assert_right(outer(x), x.sin())
    assert not careful_runs


def test_each_value_is_freed_after_its_last_use(x):
    watched = []

    def increment(value):
        assert not any(each() is not None for each in watched)
        watched.append(weakref.ref(value))
        return value + 1

    def script(calls, value):
        for _ in range(3):
            value = calls.call(increment, value)
        return value

    torch.testing.assert_close(Linked(script, 1).consume([x.clone()]), x + 3)
    assert len(watched) == 3


def test_the_profiler_and_a_dry_run_see_a_warm_call(linked, x, monkeypatch):
    linked(x)
    with torch.autograd.profiler.profile() as profile:
        assert_right(linked(x), x)
    assert "convolt.reorder" in {event.name for event in profile.function_events}
    submitted = []
    monkeypatch.setattr(Recorder, "submit", lambda *args: submitted.append(args))
    linked(x)
    assert len(submitted) == 1


def test_a_new_thread(linked, x):
    linked(x)
    results = []
    thread = threading.Thread(target=lambda: results.extend([linked(x), linked(x)]))
    thread.start()
    thread.join()
    assert_right(results[0], x)
    assert_right(results[1], x)


def test_a_plan_takes_over_when_memory_runs_out(cast, linked, careful_runs, x, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cast.program.recording, "empty", run_out)
    assert_right(linked(x), x)
    assert careful_runs == [cast]


def test_torch_takes_over_from_a_kernel_that_cannot_be_loaded(cast, linked, x, monkeypatch):
    def fail(_):
        raise KernelError("load its kernels", "OSError: no such driver")

    monkeypatch.setattr(failures, "_reported", set())
    monkeypatch.setattr(Recorder, "loaded", fail)
    monkeypatch.setattr(cast.program.recording, "_loaded", None)
    with pytest.warns(UserWarning, match="no such driver"):
        assert_right(linked(x), x)


@pytest.mark.gpu
def test_it_follows_the_current_stream(linked, x):
    linked(x)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**7)
        results = linked(later := x + 1)
    side.synchronize()
    assert_right(results, later)
