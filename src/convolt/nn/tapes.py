"""Records the calls that neighbouring layers make, and replays them with no check in between.

What one bound call returns has the layout for which the next was bound, so only the tensors from
outside need a guard. Calls with gradients are replayed in one autograd node.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convolt.core.scripts import Calls, Linked
from convolt.core.stages import Stage, joined
from convolt.core.warm import Bound

# A node holds its result's gradient until it ends. Past this size, which takes the GPU far longer
# than the host, that memory counts for more than a node saved.
_MOST_HIDDEN_ELEMENTS = 2**26
# Gradients leave a node together, and DDP wants to send some while others are being computed.
_MOST_STAGES = 8

# A tape numbers its values: None, the block's modules, the tensors from outside, and the results.
Slot = int
ABSENT, _MODULES, FIRST_TENSOR = range(3)


class _Call(NamedTuple):
    run: Callable[..., Any]
    operands: tuple[Slot, ...]
    stage: Stage | None = None
    is_large: bool = False


class Tape:
    """Runs each call as it records it. Every result but the last has to be read exactly once."""

    def __init__(self, modules: list[Any], tensors: Sequence[Any]) -> None:
        self._values = [None, modules, *tensors]
        self._first_result = len(self._values)
        # A guard notices when tensors that were one and the same are so no longer.
        self._slots = {id(each): slot for slot, each in enumerate(tensors, FIRST_TENSOR)}
        self._calls: list[_Call] = []
        self._is_blind = False  # since a module's own code has run, whose result may be anything
        self.can_replay = True
        self.questions: list[Callable[[], object]] = []  # on whose answers the calls rest

    def __getitem__(self, slot: Slot) -> Any:
        return self._values[slot]

    def has_stage(self, result: Slot) -> bool:
        """Whether the call that gave it can share its autograd node."""
        index = result - self._first_result
        return index >= 0 and self._calls[index].stage is not None

    def call(self, function: Callable[..., Any], *operands: Slot) -> Slot:
        """Of a function that suits any tensors."""
        return self._record(_Call(function, operands))

    def call_module(self, place: int, input: Slot) -> Slot:
        self._is_blind = True
        return self.call(lambda modules, input: modules[place](input), _MODULES, input)

    def call_bound(self, bound: Bound, tensors: Sequence[Any], input: Slot, *added: Slot) -> Slot:
        """The first tensor is the `input`. Of the others, those not `added` belong to modules."""
        slots = self._slots | {id(None): ABSENT} | {id(self[slot]): slot for slot in added}
        operands: Any = input, *(slots.get(id(each)) for each in tensors[1:])
        if self._is_blind or None in operands:
            return self.call_once(lambda *_: bound.run(*tensors), input, *added)
        return self._record(_Call(bound.run, operands, bound.stage))

    def call_once(self, function: Callable[..., Any], *operands: Slot) -> Slot:
        """Of a function that holds the tensors of this one call."""
        self.can_replay = False
        return self.call(function, *operands)

    def _record(self, call: _Call) -> Slot:
        result = call.run(*map(self._values.__getitem__, call.operands))
        for slot in self._results_among(call.operands):
            self._values[slot] = None
        is_large = call.stage is not None and result.numel() > _MOST_HIDDEN_ELEMENTS
        self._calls.append(call._replace(is_large=is_large))
        self._values.append(result)
        return len(self._values) - 1

    def _results_among(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot >= self._first_result]

    def replay(self) -> Linked:
        """It takes the modules and then the tensors, and holds none of them."""
        calls, first = self._calls, self._first_result
        readers: list[int | None] = [None] * len(calls)
        for index, call in enumerate(calls):
            for source in (slot - first for slot in self._results_among(call.operands)):
                if call.stage and calls[source].stage and not calls[source].is_large:
                    readers[source] = index
        steps = {
            first + span[-1]: self._joined(span) if len(span) > 1 else calls[span[0]][:2]
            for span in spans_of(readers, _MOST_STAGES)
        }

        def script(made: Calls, *given: Any) -> Any:
            values = dict(enumerate((None, *given)))
            for result, (run, operands) in steps.items():
                values[result] = made.call(run, *map(values.__getitem__, operands))
            return values[max(values)]

        return Linked(script, first - _MODULES)

    def _joined(self, span: range) -> tuple[Callable[..., Any], Sequence[Slot]]:
        inner = self._first_result + span.start

        def source_of(slot: Slot) -> int | None:
            return None if slot == ABSENT else slot if slot < inner else ~(slot - inner)

        calls = self._calls[span.start : span.stop]
        node = joined(*((call.stage, tuple(map(source_of, call.operands))) for call in calls))
        return node.run, node.operands


def spans_of(readers: Sequence[int | None], longest: float = math.inf) -> list[range]:
    """Cuts a sequence so that in each span only the last item's result is read from outside.

    `readers` gives the one later item that reads each result, or None to end a span there.
    """
    spans, stop = list[range](), len(readers)
    while stop:
        start = stop - 1
        while start and stop - start < longest and (readers[start - 1] or stop) < stop:
            start -= 1
        spans.insert(0, range(start, stop))
        stop = start
    return spans
