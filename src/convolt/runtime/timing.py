"""The time and the memory that one call takes."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_FEWEST_RUNS = 3
_MOST_RUNS = 200
_MOST_FLUSHES = 64
_HOST_RUNS = 15


class Timer:
    """Gives a call's median time in microseconds, from about `budget_ms` of runs.

    On a GPU, which must be the current one, that is device time from a cold L2 cache.
    """

    def __init__(self, device: torch.device, budget_ms: float = 25.0) -> None:
        self._budget_seconds = budget_ms / 1e3
        self._flush: torch.Tensor | None = None
        if device.type == "cuda":
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            # Four times the cache's size, since it does not simply evict its oldest lines.
            self._flush = torch.empty(cache_bytes, dtype=torch.int32, device=device)

    def __call__(self, call: Callable[[], object], patience_ms: float = math.inf) -> float:
        """A call that takes longer than `patience_ms` is timed only once."""
        call()  # compiles, searches and allocates
        if self._flush is not None:
            torch.cuda.synchronize()
        began = time.perf_counter()
        times = self._times(call, 1)
        runs = math.ceil(self._budget_seconds / (time.perf_counter() - began))
        if times[0] <= patience_ms * 1e3:
            times += self._times(call, min(max(runs, _FEWEST_RUNS), _MOST_RUNS) - 1)
        return statistics.median(times)

    def side_by_side(self, calls: Sequence[Callable[[], object]]) -> list[float]:
        """Each call's time. On a CPU they take turns, since its speed drifts with other load."""
        if self._flush is not None:
            return [self(call) for call in calls]
        for call in calls:
            call()
        turns: list[tuple[Callable[[], object], list[float]]] = [(call, []) for call in calls]
        end = time.perf_counter() + self._budget_seconds * len(calls)
        for runs in range(1, _MOST_RUNS + 1):
            for call, times in turns if runs % 2 else reversed(turns):  # none always goes first
                times.append(_host_time(call))
            if runs >= _FEWEST_RUNS and time.perf_counter() > end:
                break
        return [statistics.median(times) for _, times in turns]

    def _times(self, call: Callable[[], object], runs: int) -> list[float]:
        if self._flush is None:
            return [_host_time(call) for _ in range(runs)]
        return _device_times(call, runs, self._flush)


def _host_time(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e6


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _device_times(call: Callable[[], object], runs: int, flush: torch.Tensor) -> list[float]:
    """Time runs whose kernels were all queued before the GPU reached the first of them.

    The flush keeps the GPU busy while the host launches. If the GPU gets to the start event first,
    it may sit idle between the events, so that run is dropped and the flush is made longer.
    """
    spans: list[tuple[Any, Any]] = []
    flushes = 2
    while len(spans) < runs:
        start, end = _event(), _event()
        for _ in range(flushes):
            flush.zero_()
        start.record()
        call()
        end.record()
        # No flush is long enough for a call that itself waits for the GPU.
        if start.query() and flushes < _MOST_FLUSHES:
            flushes *= 2
        else:
            spans.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in spans]


def launch_time(call: Callable[[], object], device: torch.device) -> float | None:
    """The median microseconds that the host takes to queue a call on a GPU."""
    if device.type != "cuda":
        return None
    times = []
    for _ in range(_HOST_RUNS):
        torch.cuda.synchronize()  # a full queue would make the host wait
        times.append(_host_time(call))
    return statistics.median(times)


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that a call holds at once, its result included. Known on GPUs only."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    # Requested bytes, unlike allocated ones, do not depend on which cached blocks are free.
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
