"""Runs a fixed sequence of plans and other calls with little more than their launches.

Within a model, whose other layers empty the CPU's caches, each Python call costs microseconds. So a
bound call is written once, as a *script*: a function that makes its calls through a `Calls`. Given
symbols, it leaves a flat list of steps, which one loop then runs.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import OutOfMemoryError, uint8

from convolt.compat.private import is_profiling
from convolt.core import plans
from convolt.core.algorithm import Recording, empty_beside
from convolt.core.failures import KernelError
from convolt.core.plans import Plan
from convolt.core.rows import SCRATCH, Launching, Row, Slot, rows_of
from convolt.core.views import Operand
from convolt.core.warm import picking

# Takes a `Calls` and its arguments. It may pass values on and test them for None, but not look
# inside. It returns one value, or a sequence of them.
Script = Callable[..., Any]

# The list of a run's values begins with its arguments, and ends with these and `SCRATCH`.
_NONE, _STREAM, _UNUSED = range(SCRATCH - 3, SCRATCH)


class Calls:
    """Makes each call at once."""

    def run(self, plan: Plan[Any], *operands: Any) -> Any:
        return plans.run(plan, operands)

    def call(self, function: Callable[..., Any], *operands: Any, results: int | None = None) -> Any:
        """`results` counts those of a function that returns a sequence."""
        return function(*operands)

    def empty(self, operand: Operand, like: Any) -> Any:
        """For the next plan to write, on the device of a tensor that it reads."""
        return empty_beside(like, tuple(operand.shape), operand.strides, operand.dtype)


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
    empty: Operand | None = None  # the result, if it only allocates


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

    def empty(self, operand: Operand, like: Any) -> Any:
        result = self.call(functools.partial(AT_ONCE.empty, operand), like)
        self.calls[-1] = self.calls[-1]._replace(empty=operand)
        return result


def _slots_of(values: Sequence[Slot | None]) -> tuple[Slot, ...]:
    return tuple([_NONE if value is None else value for value in values])


class _Step(NamedTuple):
    fresh: Sequence[tuple[Slot, Callable[[], Any]]]  # the tensors to allocate first
    function: Callable[..., Any]
    read: Callable[[Any], Any]
    target: Slot | slice
    spent: Sequence[Slot]  # the values that no later step reads
    parts: "Sequence[_Step]" = ()  # of a row: the same calls, one by one


class Linked:
    """A script as a function of so many arguments. It frees each value after its last use."""

    __slots__ = ("_calls", "_launching", "_padding", "_recording", "_returned", "_steps", "script")

    def __init__(self, script: Script, arguments: int) -> None:
        notes = _Notes(arguments)
        self.script, returned = script, script(notes, *range(arguments))
        is_one = isinstance(returned, int)
        live = _slots_of([returned] if is_one else returned)
        self._returned = operator.itemgetter(returned) if is_one else picking(live)
        self._padding = [None] * (notes.slots - arguments - _NONE)
        self._calls, self._steps = notes.calls, _steps_of(notes.calls, {*live})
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
        _run(steps, values)
        return self._returned(values)

    def _load(self, first: Recording) -> list[_Step]:
        found = [_launching(*each, first) for each in zip(self._calls, self._steps, strict=True)]
        for index, call in enumerate(self._calls):
            if call.empty and found[index + 1] is None:  # its plan may be on another device
                found[index] = None
        steps: list[_Step] = []
        for is_launching, pairs in groupby(zip(found, self._steps, strict=True), _is_launching):
            calls, parts = map(list, zip(*pairs, strict=True))
            for row in rows_of(calls) if is_launching else ():
                steps.append(_step_of(row, first, parts[: len(row.calls)]))
                del parts[: len(row.calls)]
            steps += parts
        self._launching = steps
        return steps


def _run(steps: Sequence[_Step], values: list[Any]) -> None:
    for fresh, function, read, target, spent, parts in steps:
        try:
            for slot, allocate in fresh:
                values[slot] = allocate()
        except OutOfMemoryError:  # a plan may know a way that needs less
            for slot, _ in fresh:
                values[slot] = None
            function, read = functools.partial(_run, parts), lambda same: (same,)
        values[target] = function(*read(values))
        for slot in spent:
            values[slot] = None


def _steps_of(calls: Sequence[_Call], live: set[Slot]) -> list[_Step]:
    steps: list[_Step] = []
    for call in reversed(calls):
        spent = {*call.operands, *call.results} - live - {_NONE}
        live |= spent
        steps.append(_Step((), call.function, picking(call.operands), call.target, sorted(spent)))
    return steps[::-1]


def _recording_of(call: _Call) -> Recording | None:
    return None if call.plan is None else call.plan.program.recording


def _is_launching(pair: tuple[Launching | None, _Step]) -> bool:
    return pair[0] is not None


def _launching(call: _Call, step: _Step, first: Recording) -> Launching | None:
    """The call as its allocations and its launches, if it is no more than that."""
    if call.empty is not None:
        return Launching(None, (), {call.results.start: call.empty}, step.spent)
    recording = _recording_of(call)
    if call.plan is None or recording is None or recording.device != first.device:
        return None
    problem, slots = call.plan.problem, [*call.operands]
    if any(slots[place] != _NONE for place in problem.result_places):
        return None
    try:
        recording.loaded()
    except KernelError:  # which `plans.run` will meet, and report
        return None
    fresh, operands = {}, [*problem.operands.values()]
    slots += [_NONE] * (len(operands) - len(slots))
    for place, slot in zip(problem.result_places, call.results, strict=True):
        if result := operands[place]:
            slots[place], fresh[slot] = slot, result
    return Launching(recording, [*zip(slots, operands, strict=False)], fresh, step.spent)


def _step_of(row: Row, first: Recording, parts: Sequence[_Step]) -> _Step:
    # Torch's allocation takes no `Size`.
    layouts = {slot: (tuple(r.shape), tuple(r.strides), r.dtype) for slot, r in row.fresh.items()}
    if row.scratch_bytes:
        layouts[SCRATCH] = (row.scratch_bytes,), (1,), uint8
    fresh = [(slot, functools.partial(first.empty, *each)) for slot, each in layouts.items()]
    launches, slots = row.loaded(first)
    spent = row.spent + [SCRATCH] * bool(row.scratch_bytes)
    return _Step(fresh, launches.launch, picking([_STREAM, _NONE, *slots]), _UNUSED, spent, parts)
