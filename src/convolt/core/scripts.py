"""Runs a fixed sequence of plans and other calls with little more than their launches.

Within a model, whose other layers empty the CPU's caches, each Python call costs microseconds. So a
bound call is written once, as a *script*: a function that makes its calls through a `Calls`. Given
symbols, it leaves a flat list of steps, which one loop then runs.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import OutOfMemoryError, uint8

from convolt.compat.private import is_profiling
from convolt.core import plans
from convolt.core.algorithm import Recording
from convolt.core.failures import KernelError
from convolt.core.plans import Plan
from convolt.core.warm import picking

# Takes a `Calls` and its arguments. It may pass values on and test them for None, but not look
# inside. It returns one value, or a sequence of them.
Script = Callable[..., Any]

Slot = int  # in the list of a run's values, which begins with its arguments and ends with these
_NONE, _STREAM, _SCRATCH, _UNUSED = range(-4, 0)


class Calls:
    """Makes each call at once."""

    def run(self, plan: Plan[Any], *operands: Any) -> Any:
        return plans.run(plan, operands)

    def call(self, function: Callable[..., Any], *operands: Any, results: int | None = None) -> Any:
        """`results` counts those of a function that returns a sequence."""
        return function(*operands)


AT_ONCE = Calls()


def calling(function: Callable[..., Any], results: int | None = None) -> Script:
    """The script of one call."""
    return lambda calls, *operands: calls.call(function, *operands, results=results)


class _Call(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Slot, ...]
    results: range
    target: Slot | slice  # for what the function returns
    plan: Plan[Any] | None = None


class _Notes(Calls):
    """Notes each call, and answers with slots."""

    def __init__(self, arguments: int) -> None:
        self.calls: list[_Call] = []
        self.slots = arguments

    def run(self, plan: Plan[Any], *operands: Any) -> Any:
        def run(*tensors: Any) -> Any:
            return plans.run(plan, tensors)

        count = len(plan.problem.results)
        results = self.call(run, *operands, results=count if count > 1 else None)
        self.calls[-1] = self.calls[-1]._replace(plan=plan)
        return results

    def call(self, function: Callable[..., Any], *operands: Any, results: int | None = None) -> Any:
        if isinstance(function, Linked):
            return function.script(self, *operands)
        slots = range(self.slots, self.slots + (1 if results is None else results))
        target = slots.start if results is None else slice(slots.start, slots.stop)
        self.calls.append(_Call(function, _slots_of(operands), slots, target))
        self.slots = slots.stop
        return slots.start if results is None else [*slots]


def _slots_of(values: Sequence[Slot | None]) -> tuple[Slot, ...]:
    return tuple([_NONE if value is None else value for value in values])


class _Step(NamedTuple):
    fresh: Sequence[tuple[Slot, Callable[[], Any]]]  # the tensors to allocate first
    function: Callable[..., Any]
    read: Callable[[Any], Any]
    target: Slot | slice
    spent: Sequence[Slot]  # the values that no later step reads
    call: _Call


class Linked:
    """A script as a function of so many arguments. It frees each value after its last use."""

    __slots__ = ("_launching", "_padding", "_recording", "_returned", "_steps", "script")

    def __init__(self, script: Script, arguments: int) -> None:
        notes = _Notes(arguments)
        self.script, returned = script, script(notes, *range(arguments))
        is_one = isinstance(returned, int)
        live = _slots_of([returned] if is_one else returned)
        self._returned = operator.itemgetter(returned) if is_one else picking(live)
        self._padding = [None] * (notes.slots - arguments - _NONE)
        self._steps = _steps_of(notes.calls, {*live})
        self._recording = next(filter(None, map(_recording_of, notes.calls)), None)
        self._launching: list[_Step] | None = None  # the steps that skip `plans.run`

    def __call__(self, *arguments: Any) -> Any:
        return self.consume([*arguments])

    def consume(self, values: list[Any]) -> Any:
        """The call on a list of arguments, which it takes over."""
        values += self._padding
        steps, recording = self._steps, self._recording
        if recording and not is_profiling() and (stream := recording.usual_stream()) is not None:
            values[_STREAM], steps = stream, self._launching or self._load(recording)
        for fresh, function, read, target, spent, call in steps:
            try:
                for slot, allocate in fresh:
                    values[slot] = allocate()
            except OutOfMemoryError:  # the plan may know a way that needs less
                for slot, _ in fresh:
                    values[slot] = None
                function, read, target = call.function, picking(call.operands), call.target
            values[target] = function(*read(values))
            for slot in spent:
                values[slot] = None
        return self._returned(values)

    def _load(self, first: Recording) -> list[_Step]:
        self._launching = [_launching(step, first) or step for step in self._steps]
        return self._launching


def _steps_of(calls: Sequence[_Call], live: set[Slot]) -> list[_Step]:
    steps: list[_Step] = []
    for call in reversed(calls):
        spent = {*call.operands, *call.results} - live - {_NONE}
        live |= spent
        dropped = sorted(spent) if steps else []  # after the last step, the whole list goes
        steps.append(_Step((), call.function, picking(call.operands), call.target, dropped, call))
    return steps[::-1]


def _recording_of(call: _Call) -> Recording | None:
    return None if call.plan is None else call.plan.program.recording


def _launching(step: _Step, first: Recording) -> _Step | None:
    """The step as its allocations and its launches, if it is no more than that."""
    call, recording = step.call, _recording_of(step.call)
    if call.plan is None or recording is None or recording.device != first.device:
        return None
    problem, slots = call.plan.problem, [*call.operands]
    if any(slots[place] != _NONE for place in problem.result_places):
        return None
    try:
        launches = recording.loaded()
    except KernelError:  # which `plans.run` will meet, and report
        return None
    fresh, spent, operands = [], step.spent, [*problem.operands.values()]
    if size := recording.scratch_bytes:
        fresh.append((_SCRATCH, functools.partial(recording.empty, (size,), (1,), uint8)))
        spent = [*spent, _SCRATCH]
    for place, slot in zip(problem.result_places, call.results, strict=True):
        if result := operands[place]:
            layout = tuple(result.shape), tuple(result.strides), result.dtype
            fresh.append((slot, functools.partial(recording.empty, *layout)))
            slots[place] = slot
    read = picking([_STREAM, _NONE, *launches.pointed([*slots, _SCRATCH])])
    return _Step(fresh, launches.launch, read, _UNUSED, spent, call)
