"""Runs a block as a rewritten graph of its `forward`. Its children are left as they are.

A warm call takes one look at the block's modules, and then one guard for each group of layers.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from convolt.compat import private
from convolt.compat.private import has_global_hooks, in_forward_mode, in_function_mode
from convolt.core.dispatch import PLAIN_TYPES, all_run_directly
from convolt.core.scripts import Linked
from convolt.core.warm import Guard, guard_of_plans, picking
from convolt.nn.blocks import fusing_mode_for
from convolt.nn.chains import Runner
from convolt.nn.grouping import Group, Rewritten, rewrite
from convolt.nn.guards import all_hold, is_checkpointed, is_eager, needs_no_gradient
from convolt.nn.memory import BLOCKS, is_left, is_unfused, leave, may_leave, note, note_unfused
from convolt.nn.proxies import Inputs, Path
from convolt.nn.redirect import deferring_mode
from convolt.nn.tapes import FIRST_TENSOR, Tape
from convolt.nn.tracing import ONE_TENSOR, SKIPPED, Trace, collect_traces, is_settled
from convolt.nn.watch import Memo, Sight, watch_over

_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_TRACED_TYPES = _PLAIN_TYPES | {NoneType}
_MOST_KEYS, _MOST_VARIANTS = 256, 8  # of one block, and of one key
_MOST_SMALL_SIZES = 12  # for which a block records its training calls
_LARGE_INPUT = 2**23  # elements


def fused_forward(original: Any) -> Callable[..., Any]:
    """The `forward` of the subclass that takes the place of a parent's class, `original`."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or not args
            or is_left(self, args[0])
            or (in_function_mode() and deferring_mode())
        ):
            return original.forward(self, *args, **kwargs)
        values = (*args, *kwargs.values())
        if mode := fusing_mode_for(self, original, values):
            with mode:
                return original.forward(self, *args, **kwargs)
        inputs = tuple(map(type, values)), tuple(kwargs)
        if (
            not (is_unfused(self, inputs) or in_forward_mode() or is_checkpointed())
            and _TRACED_TYPES.issuperset(inputs[0])
            and is_eager()
            and not has_global_hooks()
            and (run := _begin(self, original, inputs, values))
        ):
            result = run.rewritten.forward(run.run_group, *run.holders, *values)
            if run.is_idle and inputs == ONE_TENSOR and all(map(is_settled, run.holders)):
                leave(self, args[0])
            return result
        return original.forward(self, *args, **kwargs)

    return forward


class _Entry(NamedTuple):
    """A group's calls, for tensors like those that they were recorded with."""

    guard: Guard
    stores_in: Callable[[Any], Any]  # with `names`: where the layers' own tensors are
    names: Sequence[str]
    replay: Linked | None  # None if each chain has to run on its own


class _Block:
    """What is known of a block for as long as its watch sees no change."""

    def __init__(self, module: Module, original: Any, inputs: Inputs) -> None:
        traces: list[tuple[Path, Trace | None]] = []
        collect_traces(module, original, inputs, (), traces)
        holders, graphs = zip(*traces, strict=True)
        self.key, self.watch = (module.training, inputs), watch_over(module, holders, graphs)
        self.holders_in = picking([self.watch.places[path] for path in holders])
        # The older kind of backward hook would be shown all that a shared node keeps.
        self.is_hindered = not all_hold(SKIPPED) or bool(module._backward_hooks)
        self.rewritten = None if self.is_hindered else rewrite(graphs, holders, inputs)
        self.entries: dict[object, tuple[_Entry, ...]] = {}
        self.memo = Memo()
        self._first_sizes: set[Size] = set()

    def repays_recording(self, input: Any) -> bool:
        """In training. A new size takes milliseconds to plan, and a small step gains far less."""
        if type(input) is not Tensor or input.is_nested:
            return True
        # Under these switches no choice may depend on earlier calls.
        if not (private.deterministic() or private.cudnn_deterministic()):
            if len(self._first_sizes) < _MOST_SMALL_SIZES:
                self._first_sizes.add(input.shape)
            if input.shape in self._first_sizes:
                return True
        return input.numel() >= _LARGE_INPUT or not may_leave(input)


def _begin(module: Module, original: Any, inputs: Inputs, values: tuple[Any, ...]) -> "_Run | None":
    """None if the block has nothing to fuse, or too little to gain."""
    key = module.training, inputs
    for block in module.__dict__.get(BLOCKS, ()):
        if block.key == key and (sight := block.watch.look(module, block.memo)):
            break
    else:
        block = _Block(module, original, inputs)
        if (sight := block.watch.look(module, block.memo)) is None:  # another thread has changed it
            return None
        note(module, BLOCKS, block)
        is_hopeless = block.rewritten is None and not block.is_hindered
        if is_hopeless and all(map(is_settled, block.holders_in(sight.modules))):
            note_unfused(module, inputs)
    if block.rewritten is None:
        return None
    infers = needs_no_gradient(module, values)
    is_worth_it = infers or block.repays_recording(values[0])
    return _Run(block, block.rewritten, sight, infers) if is_worth_it else None


class _Run:
    """One call of a rewritten graph."""

    __slots__ = ("_block", "_infers", "_sight", "holders", "is_idle", "rewritten")

    def __init__(self, block: _Block, rewritten: Rewritten, sight: Sight, infers: bool) -> None:
        self._block, self.rewritten, self._sight, self._infers = block, rewritten, sight, infers
        self.holders = block.holders_in(sight.modules)
        self.is_idle = True  # whether the block's own code would have made the same calls

    def run_group(self, place: int, *given: Any) -> Any:
        input, (modules, stores) = given[0], self._sight
        watch, memo = self._block.watch, self._block.memo
        if not (watch.is_calm or watch.look(modules[0], memo)):  # a hook, say, has changed it
            return self._as_written(self.rewritten.groups[place], given)
        key = place, self._infers, type(input) is Tensor and not input.is_nested and input.shape
        for guard, stores_in, names, replay in self._block.entries.get(key, ()):
            tensors = *given, *map(dict.get, stores_in(stores), names)
            if guard(*tensors):
                if replay is None:
                    return _in_turn(self.rewritten.groups[place], given, self.run_group)
                self.is_idle = False
                return replay.consume([modules, *tensors])
        return self._record(key, self.rewritten.groups[place], given)

    def _as_written(self, group: Group, given: tuple[Any, ...]) -> Any:
        block, chains, self.is_idle = self._sight.modules[0], self.rewritten.chains, False
        return _in_turn(group, given, lambda at, *terms: chains[at].run_as_written(block, *terms))

    def _record(self, key: object, group: Group, given: tuple[Any, ...]) -> Any:
        sight, watch, chains = self._sight, self._block.watch, self.rewritten.chains
        paths = (path for place in group.chains for path in chains[place].paths)
        own = [each for path in paths for each in sight.tensors_at(watch.places[path])]
        tensors = *given, *(sight.stores[store][name] for store, name in own)
        tape = Tape(sight.modules, tensors)
        runner = Runner(tape, sight.modules, watch.places, self._infers, len(group.chains) > 1)
        slots = range(FIRST_TENSOR, FIRST_TENSOR + len(given))
        # Before the calls, of which one in place may make its operand require a gradient.
        is_plain = _PLAIN_TYPES.issuperset(map(type, tensors)) and all_run_directly(tensors)
        fits = guard_of_plans(tensors) if is_plain else None
        result = tape[_in_turn(group, slots, lambda at, *slots: runner.run(chains[at], *slots))]
        self.is_idle &= not runner.has_gained
        if fits is not None and (tape.can_replay or len(group.chains) > 1):
            entry = _Entry(
                _asking(fits, tape.questions),
                picking([store for store, _ in own]),
                [name for _, name in own],
                tape.replay() if tape.can_replay else None,
            )
            entries = self._block.entries
            if len(entries) >= _MOST_KEYS:
                entries.clear()
            entries[key] = entry, *entries.get(key, ())[: _MOST_VARIANTS - 1]
        return result


def _asking(guard: Guard, questions: Sequence[Callable[[], object]]) -> Guard:
    """Which also sees that these functions still give today's answers."""
    asked = [*dict.fromkeys(questions)]
    answers = [question() for question in asked]
    if not asked:
        return guard
    return lambda *tensors: guard(*tensors) and [each() for each in asked] == answers


def _in_turn(group: Group, given: Sequence[Any], run_chain: Callable[..., Any]) -> Any:
    """`run_chain` takes a chain's place and its operands. No result outlives its reader."""
    values = dict(enumerate(given))
    for index, (place, operands) in enumerate(zip(*group, strict=True), len(given)):
        read = [values[each] if each < len(given) else values.pop(each) for each in operands]
        values[index] = run_chain(place, *read)
    return values[index]
