"""A script's launches are joined into rows, which give the same values in no more memory."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from convolt.core import plans, rows, scripts
from convolt.core.rows import Launching, Row, rows_of
from convolt.core.scripts import AT_ONCE, Linked
from convolt.core.views import Operand
from convolt.memory_order.algorithms import plan_copy
from convolt.norm import bound
from convolt.norm.problem import Normalization, Output, Over, Terms

pytestmark = pytest.mark.usefixtures("fresh_plans")


def random_calls(seed):
    """Each reads one or two of the values before it. Values 0 and 1 come from outside."""
    draw = random.Random(seed)
    values = [Operand.dense((draw.choice((0, 700, 2**20, 2**24)),), torch.int8) for _ in range(12)]
    reads = [
        draw.sample(range(max(slot - 3, 0), slot), draw.randint(1, 2)) for slot in range(2, 12)
    ]
    returned = {11, *draw.sample(range(12), 2)}
    calls = []
    for slot, read in enumerate(reads, 2):
        later = {*itertools.chain(*reads[slot - 1 :]), *returned}
        recording = SimpleNamespace(scratch_bytes=draw.choice((0, 100, 2**22)))
        operands = [(each, values[each]) for each in (*read, slot)]
        calls.append(Launching(recording, operands, {slot: values[slot]}, {*read, slot} - later))
    return calls, values


def peak_of(joined, values, frees_arguments):
    level = peak = 0
    for row in joined:
        peak = max(peak, level + row.held_bytes)
        freed = [slot for slot in row.spent if slot > 1 or frees_arguments]
        level += sum(values[s].nbytes for s in row.fresh) - sum(values[s].nbytes for s in freed)
    return peak


@pytest.mark.parametrize("frees_arguments", [False, True])
def test_rows_do_not_raise_the_peak(frees_arguments):
    counts = []
    for calls, values in map(random_calls, range(200)):
        joined = [*rows_of(calls)]
        assert [call for row in joined for call in row.calls] == calls
        apart = peak_of([Row([call]) for call in calls], values, frees_arguments)
        assert peak_of(joined, values, frees_arguments) <= apart + rows._MOST_SLACK_BYTES
        counts.append(len(joined))
    assert sum(counts) < 5 * len(counts)


def test_values_that_are_needed_together_do_not_overlap():
    for calls, values in map(random_calls, range(200)):
        row = Row(calls)
        for index, call in enumerate(calls):
            gone = {slot for earlier in calls[:index] for slot in earlier.spent}
            alive = {*range(2, index + 3)} - gone - row.fresh.keys()
            pieces = [(row._offsets[slot], values[slot].nbytes) for slot in alive]
            pieces = [piece for piece in pieces if piece[1]]
            pieces += [(row._own_offsets[index], call.scratch_bytes)] * bool(call.scratch_bytes)
            ends = [*sorted(pieces), (row.scratch_bytes, 0)]
            assert all(a % 512 == 0 and a + n <= b for (a, n), (b, _) in itertools.pairwise(ends))


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 5, 6, device=device)


@pytest.fixture
def script(x):
    """A cast, a norm with scratch of its own, and two more casts."""
    last = x.half().contiguous(memory_format=torch.channels_last)
    turn = plans.find(plan_copy, Operand.of(last), "", (x, None))
    widen = plans.find(plan_copy, Operand.of(x), "", (last, None))
    norm = bound.bind(Normalization(Over.GROUP, 1e-5, 2), Output(last.dtype, True), Terms(last)).run

    def script(calls, x):
        turned = calls.run(turn, x, None)
        normal = calls.call(norm, turned, *[None] * 6)
        return calls.run(widen, normal, None), calls.run(widen, turned, None)

    script(AT_ONCE, x)  # so that the kernels are loaded on this thread
    return script


@pytest.fixture
def one_row(monkeypatch):
    monkeypatch.setattr(scripts, "rows_of", lambda calls: [Row(calls)])


def test_a_row_gives_the_bits_of_its_calls(script, one_row, x):
    linked = Linked(script, 1)
    inputs = x, x.sin(), x
    for results, input in zip([linked(each) for each in inputs], inputs, strict=True):
        assert all(map(torch.equal, results, script(AT_ONCE, input)))
    (row,) = linked._launching
    assert len(row.fresh) == 3  # both results, and one tensor for all else


def test_scripts_that_are_alike_share_their_launches(script, x):
    first, second = Linked(script, 1), Linked(lambda calls, _, x: script(calls, x), 2)
    assert all(map(torch.equal, first(x), second(None, x)))
    assert [row.function for row in first._launching] == [row.function for row in second._launching]


def test_its_calls_run_apart_when_a_row_finds_no_memory(script, one_row, x, monkeypatch):
    linked, allocations = Linked(script, 1), itertools.count()
    empty = linked._recording.empty

    def scarce(*layout):
        if next(allocations) == 2:
            raise torch.OutOfMemoryError
        return empty(*layout)

    monkeypatch.setattr(linked._recording, "empty", scarce)
    assert all(map(torch.equal, linked(x), script(AT_ONCE, x)))
    assert next(allocations) > 2
