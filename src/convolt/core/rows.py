"""Joins a script's neighbouring launches into *rows*, each of which takes one call to launch.

A value that ends within its row never becomes a tensor: it lies in the row's scratch memory. But a
row allocates all at its start and frees all at its end, so it is cut before it would raise the
peak of memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from convolt.core.algorithm import Launches, Place, Recording
from convolt.core.geometry import round_up
from convolt.core.views import BLOCK_BYTES, Operand

Slot = int  # a script's number for a value
SCRATCH = -1  # the slot of a row's own memory

# A row may raise the peak by this share, and so many bytes at most: enough for statistics and sums.
_SLACK, _MOST_SLACK_BYTES = 1 / 32, 2**21


class Launching(NamedTuple):
    """A call that only allocates and launches."""

    recording: Recording | None  # None if it only allocates
    operands: Sequence[tuple[Slot, Operand | None]]  # in a program's order, results included
    fresh: Mapping[Slot, Operand]
    spent: Sequence[Slot]  # the values that no later call reads

    @property
    def scratch_bytes(self) -> int:
        return self.recording.scratch_bytes if self.recording else 0


class Row:
    def __init__(self, calls: Sequence[Launching]) -> None:
        self.calls, spent = calls, {slot for call in calls for slot in call.spent}
        fresh = {slot: result for call in calls for slot, result in call.fresh.items()}
        self.fresh = {slot: result for slot, result in fresh.items() if slot not in spent}
        self.spent = sorted(spent - fresh.keys())
        self.scratch_bytes = 0
        self._offsets: dict[Slot, int] = {}  # of the values in the scratch
        self._own_offsets: list[int] = []  # of each call's own scratch
        taken: dict[Slot, range] = {}
        for call in calls:
            for slot in sorted(call.fresh.keys() & spent):
                self._offsets[slot] = self._take(taken, slot, call.fresh[slot].nbytes)
            self._own_offsets.append(self._take(taken, SCRATCH, call.scratch_bytes))
            for slot in (*call.spent, SCRATCH):
                taken.pop(slot, None)

    @property
    def held_bytes(self) -> int:
        return self.scratch_bytes + sum(result.nbytes for result in self.fresh.values())

    def loaded(self, first: Recording) -> tuple[Launches, Sequence[Slot]]:
        """With the slots of the tensors that they take. Rows that are alike share them."""
        indices: dict[Slot, int] = {}

        def place_of(slot: Slot, offset: int = 0) -> Place:
            if slot in self._offsets:
                slot, offset = SCRATCH, self._offsets[slot]
            return indices.setdefault(slot, len(indices)), offset

        parts = [
            (call.recording, (*(place_of(s) for s, _ in call.operands), place_of(SCRATCH, own)))
            for call, own in zip(self.calls, self._own_offsets, strict=True)
            if call.recording
        ]
        launches = first.loaded_row(tuple(parts))
        return launches, launches.pointed([*indices])

    def _take(self, taken: dict[Slot, range], slot: Slot, size: int) -> int:
        """The offset of the first gap that is large enough."""
        start = 0
        for piece in sorted(taken.values(), key=lambda each: each.start):
            if start + size <= piece.start:
                break
            start = max(start, round_up(piece.stop, BLOCK_BYTES))
        taken[slot] = range(start, start + size)
        self.scratch_bytes = max(self.scratch_bytes, start + size if size else 0)
        return start


def rows_of(calls: Sequence[Launching]) -> Iterator[Row]:
    """In order. The caller may hold the values from outside, or leave them to be freed."""
    own = {slot: result for call in calls for slot, result in call.fresh.items()}
    every = {slot: each for call in calls for slot, each in call.operands if each}
    rooms = [*map(min, _rooms(calls, own), _rooms(calls, every | own))]
    start = 0
    while start < len(calls):
        row = Row(calls[start : start + 1])
        for stop in range(start + 2, len(calls) + 1):
            if (longer := Row(calls[start:stop])).held_bytes > rooms[start]:
                break
            row = longer
        yield row
        start += len(row.calls)


def _rooms(calls: Sequence[Launching], freed: Mapping[Slot, Operand]) -> list[int]:
    """Before each call, the bytes left until the peak that they would reach one by one."""
    added = [sum(result.nbytes for result in call.fresh.values()) for call in calls]
    dropped = [sum(freed[slot].nbytes for slot in call.spent if slot in freed) for call in calls]
    levels = [*accumulate(map(int.__sub__, added, dropped), initial=0)][:-1]
    peak = max(map(sum, zip(levels, added, (call.scratch_bytes for call in calls), strict=True)))
    slack = min(int(_SLACK * (peak - min(levels))), _MOST_SLACK_BYTES)
    return [peak + slack - level for level in levels]
