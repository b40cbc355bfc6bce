"""The timer's logic, on made-up clocks."""

import types

import pytest
import torch

from convolt.runtime import timing


@pytest.mark.parametrize(
    ("seconds", "patience_ms"), [((60.0, 0.010, 0.500, 0.012), 11), ((60.0, 0.012), 11)]
)
def test_the_host_timer_takes_the_median_after_a_warm_up(monkeypatch, seconds, patience_ms):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    seconds = list(seconds)

    def call():
        clock.now += seconds.pop(0)

    timer = timing.Timer(torch.device("cpu"), budget_ms=25)
    assert timer(call, patience_ms) == pytest.approx(12_000)
    assert not seconds


def test_calls_side_by_side_share_a_drift_of_the_cpus_speed(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def call(seconds):
        clock.now += seconds * (1 + 3 * (clock.now > 0.05))

    timer = timing.Timer(torch.device("cpu"), budget_ms=40)
    assert timer.side_by_side([lambda: call(1e-3), lambda: call(2e-3)]) == pytest.approx([1e3, 2e3])


class Stream:
    """A GPU's queue: work starts once the host has launched it and earlier work has ended."""

    def __init__(self):
        self.host_us = self.busy_until_us = 0.0

    def launch(self, host_us, device_us):
        self.host_us += host_us
        self.busy_until_us = max(self.busy_until_us, self.host_us) + device_us

    def zero_(self):
        self.launch(5, 70)

    def event(self):
        event = types.SimpleNamespace()
        event.record = lambda: (self.launch(2, 0), setattr(event, "at", self.busy_until_us))
        event.query = lambda: event.at <= self.host_us
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(timing, "_event", stream.event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return stream


@pytest.mark.parametrize("host_us", [5, 100, 400])
def test_device_time_leaves_out_the_hosts_gaps(stream, host_us):
    def call():
        stream.launch(host_us, 10)
        stream.launch(host_us, 20)

    assert timing._device_times(call, 5, stream) == pytest.approx([30] * 5)


def test_a_call_that_waits_for_the_gpu_is_still_timed(stream):
    def call():
        stream.launch(5, 30)
        stream.host_us = stream.busy_until_us

    assert timing._device_times(call, 3, stream) == pytest.approx([32] * 3)


@pytest.mark.gpu
def test_peak_memory_counts_what_a_call_holds_at_once(device):
    def call():
        torch.empty(1000, device=device)
        return torch.empty(3000, device=device), torch.empty(500, device=device)

    assert timing.peak_bytes(call, device) == 4 * 3500
