"""Times whole steps by the host's clock, in rounds, since the host's speed drifts."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

_STEADY_ERROR, _STEADY_ROUNDS = 0.005, 8  # a speed-up that is known this well needs no more rounds


@dataclass
class Race:
    """Two sides of one case. Each call of a side has to wait for the GPU."""

    ours: Callable[[], object]
    theirs: Callable[[], object]
    conditions: Callable[[], AbstractContextManager[None]] = nullcontext
    _their_seconds: list[float] = field(default_factory=list)
    _logs: list[float] = field(default_factory=list)  # of our time over theirs, in each round

    @property
    def their_us(self) -> float:
        return statistics.median(self._their_seconds) * 1e6

    @property
    def our_us(self) -> float:
        """Theirs times the median ratio within a round."""
        return self.their_us * math.exp(statistics.median(self._logs))

    @property
    def error(self) -> float:
        """The relative standard error of that ratio, under normal noise."""
        middle = statistics.median(self._logs)
        deviation = statistics.median(abs(each - middle) for each in self._logs)
        return 1.86 * deviation / math.sqrt(len(self._logs))

    @property
    def is_steady(self) -> bool:
        return len(self._logs) >= _STEADY_ROUNDS and self.error <= _STEADY_ERROR

    def run_two_rounds(self) -> None:
        """So that each side goes first once."""
        with self.conditions():
            for steps in ((self.ours, self.theirs), (self.theirs, self.ours)):
                seconds = {step: _seconds(step) for step in steps}
                self._their_seconds.append(seconds[self.theirs])
                self._logs.append(math.log(seconds[self.ours] / seconds[self.theirs]))


def run_races(races: Sequence[Race], budget_ms: float) -> None:
    """They take turns, so that their times can be compared too. The budget is each side's."""
    began, budget = time.perf_counter(), 2 * len(races) * budget_ms / 1e3
    collects = gc.isenabled()
    gc.disable()  # a full collection would land on one side
    try:
        while True:
            for race in races:
                race.run_two_rounds()
            are_steady = all(race.is_steady for race in races)
            # A few short rounds may agree by chance.
            if time.perf_counter() - began >= (budget / 8 if are_steady else budget):
                return
    finally:
        if collects:
            gc.enable()


def _seconds(step: Callable[[], object]) -> float:
    gc.collect(0)  # cycles of the last step may hold tensors
    began = time.perf_counter()
    step()
    return time.perf_counter() - began
