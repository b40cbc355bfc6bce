"""The autograd node of bound calls: of one layer, or of several that feed each other.

A node written in Python costs the host as much as ten launches, so neighbours share one.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_not
from typing import Any, NamedTuple

from torch import Tensor

from convolt.compat import private
from convolt.core import library
from convolt.core.dispatch import all_run_directly, any_records_derivatives
from convolt.core.plans import CAPACITY
from convolt.core.warm import Guard, guard_of_plans, picking

_MOST_BACKWARDS = 4  # of a node, whose gradient may come in several memory orders

RESULT, BY_PRODUCT = -2, -1  # places in `Stage.keeps`, beside those of the operands

Needs = tuple[bool, ...]  # whether each of a stage's first operands gets a gradient
# From the result's gradient and what was kept, to a gradient or None for each of those.
Backward = Callable[..., Sequence[Any]]


class Stage(NamedTuple):
    """A bound call that has gradients."""

    forward: Callable[..., tuple[Tensor, Any]]  # gives the result and a by-product
    needs: Needs
    keeps: tuple[int | None, ...]  # the places of what the backward pass reads
    # Both take a pass's `Needs`, and then the arguments of a `Backward`.
    bind_backward: Callable[..., Backward]  # for plain tensors like these
    unbound_backward: Backward  # for a pass that is traced, or differentiated again
    copies: int | None = None  # the operand for which the by-product stands, if it does
    uncopy: Callable[[Tensor], Tensor] | None = None  # from the copy's gradient to the operand's


# Where an operand comes from: None if it is absent, `~i` for the result of the node's stage `i`,
# and otherwise a number that the caller has for the tensor.
Source = int | None


class _Step(NamedTuple):
    """A stage's backward pass. Gradients are numbered as they come."""

    backward: Backward
    source: int  # the gradient of the stage's result
    read: Callable[[Any], Any]  # from the kept tensors
    spent: slice  # the kept tensors that no later step reads


class Node:
    """Each stage's result is read once by a later one, and the last is the node's."""

    def __init__(self, *calls: tuple[Stage, tuple[Source, ...]]) -> None:
        self._calls = calls
        # In the order of the backward pass, so that autograd sums as it would for separate nodes.
        uses = [source for _, sources in calls[::-1] for source in sources if source is not None]
        self.operands = [source for source in uses if source >= 0]  # the arguments of `run`
        self._lay_out_backward(self._lay_out_forward())
        self._backwards: tuple[tuple[Needs | None, Guard, Sequence[_Step]], ...] = ()

    def _slot_of(self, source: Source) -> int:
        """The forward pass lists a None, the operands, and each stage's result and by-product."""
        if source is None:
            return 0
        return 1 + (
            self.operands.index(source) if source >= 0 else len(self.operands) + 2 * ~source
        )

    def _lay_out_forward(self) -> list[tuple[Callable[[Any], Any], slice]]:
        """Gives each stage's `_Step.read` and `_Step.spent`."""
        kept, reads, self._forwards = [0], [], []
        made: dict[int, tuple[int, int]] = {}  # what has a gradient: the stage and its place
        for index, (stage, sources) in enumerate(self._calls):
            operands, result = [*map(self._slot_of, sources)], self._slot_of(~index)
            slots, before = (*operands, result, result + 1), len(kept)
            wanted = [0 if place is None else slots[place] for place in stage.keeps]
            kept += [slot for slot in dict.fromkeys(wanted) if slot not in kept]
            reads.append((picking([*map(kept.index, wanted)]), slice(before, None)))
            spent = [slot for slot in operands if slot in made and slot not in kept]
            self._forwards.append((stage.forward, picking(operands), spent))
            made[result] = index, RESULT
            if stage.copies is not None and stage.needs[stage.copies]:
                made[result + 1] = index, BY_PRODUCT
        # Only an output can be differentiated again, so all that is kept and has a gradient is one.
        hidden = [slot for slot in made if slot in kept and slot != result]
        self._result, self._kept = result, picking(kept[1:])
        self._outputs, self._hidden = picking([result, *hidden]), [*map(made.get, hidden)]
        return reads

    def _lay_out_backward(self, reads: list[tuple[Callable[[Any], Any], slice]]) -> None:
        """It lists a None, the result's gradient, and those of each stage's operands."""
        self._steps: list[_Step] = []
        self._arguments: dict[tuple[int, int], int] = {}  # of `apply`, by stage and operand
        returned, flowing, count = [0], {len(self._calls) - 1: 1}, 2
        for index, (stage, sources) in reversed([*enumerate(self._calls)]):
            self._steps.append(_Step(stage.unbound_backward, flowing[index], *reads[index]))
            for place, source in enumerate(sources):
                if source is not None and source >= 0:
                    self._arguments[index, place] = len(returned)
                    returned.append(count + place if place < len(stage.needs) else 0)
                elif source is not None:
                    flowing[~source] = count + place
            count += len(stage.needs)
        self._returned = picking(returned)

    def run(self, *operands: Any) -> Tensor:
        return _Function.apply(self, *operands)[0]

    def forward(self, ctx: Any, operands: tuple[Any, ...]) -> Any:
        values: list[Any] = [None, *operands]
        for forward, read, spent in self._forwards:
            values += forward(*read(values))
            for slot in spent:
                values[slot] = None
        if private.is_view(result := values[self._result]):  # which no ReLU could change in place
            values[self._result] = result.detach()
        ctx.node = self
        ctx.save_for_backward(*self._kept(values))
        ctx.set_materialize_grads(False)
        return tuple(self._outputs(values))

    def backward(self, ctx: Any, grad: Any, hidden_grads: tuple[Any, ...]) -> Any:
        saved = ctx.saved_tensors
        wanted = None if private.wants_all_gradients() else private.wanted_gradients(ctx)
        is_usual = not any(map(is_not, hidden_grads, repeat(None)))
        for known, guard, steps in self._backwards if is_usual else ():  # noqa: B007 - used below
            if known == wanted and guard(grad, *saved):
                break
        else:
            is_bindable = is_usual and grad is not None and _are_plain([grad, *saved])
            fits = guard_of_plans([grad, *saved]) if is_bindable else None
            steps = self._binding_steps(wanted, hidden_grads, fits)
        kept, grads = [None, *saved], [None, grad]
        if len(steps) > 1:  # so that each tensor is freed as early as between separate nodes
            del saved
            private.release_saved_tensors(ctx)
        for backward, source, read, spent in steps:
            grads += backward(grads[source], *read(kept))
            grads[source] = None
            del kept[spent]
        return self._returned(grads)

    def _binding_steps(
        self, wanted: Needs | None, hidden_grads: tuple[Any, ...], guard: Guard | None
    ) -> list[_Step]:
        """Steps that bind themselves as they run, for the next pass that fits the guard."""
        added, bound = dict(zip(self._hidden, hidden_grads, strict=True)), list[_Step]()
        all_needs = self._needs_for(wanted)

        def run(index: int, step: _Step, grad: Any, *kept: Any) -> Sequence[Any]:
            stage, needs = self._calls[index][0], all_needs[index]
            grad = _sum(grad, added.get((index, RESULT)))
            backward: Backward = functools.partial(stage.unbound_backward, needs)
            if grad is None or not any(needs):
                backward = lambda *_: [None] * len(needs)  # noqa: E731
            elif _are_plain([each for each in (grad, *kept) if each is not None]):
                backward = stage.bind_backward(needs, grad, *kept)
            backward = _through_copy(stage, backward, added.get((index, BY_PRODUCT)))
            bound.append(step._replace(backward=backward))
            if guard is not None and index == 0:
                self._backwards = (wanted, guard, bound), *self._backwards[: _MOST_BACKWARDS - 1]
            return backward(grad, *kept)

        indices = reversed(range(len(self._steps)))
        return [
            step._replace(backward=functools.partial(run, index, step))
            for index, step in zip(indices, self._steps, strict=True)
        ]

    def _needs_for(self, wanted: Needs | None) -> list[Needs]:
        """Of each stage, in a pass that wants the gradients of these arguments of `apply`."""
        found: list[Needs] = []

        def is_wanted(index: int, place: int, source: Source) -> bool:
            if source is not None and source < 0:
                return any(found[~source])
            return wanted is None or wanted[self._arguments[index, place]]

        for index, (stage, sources) in enumerate(self._calls):
            places = enumerate(stage.needs)
            found.append(tuple(need and is_wanted(index, p, sources[p]) for p, need in places))
        return found


joined = functools.lru_cache(maxsize=CAPACITY)(Node)  # blocks that are alike share a node


def alone(stage: Stage, operands: int) -> Callable[..., Tensor]:
    """The call of a stage in a node of its own."""
    return Node((stage, tuple(range(operands)))).run


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return all_run_directly(tensors) and not any_records_derivatives(tensors)


def _sum(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else one + other


def _through_copy(stage: Stage, backward: Backward, copy_grad: Tensor | None) -> Backward:
    place, uncopy = stage.copies, stage.uncopy
    if place is None or (copy_grad is None and uncopy is None):
        return backward

    def through_copy(*tensors: Any) -> Sequence[Any]:
        grads = [*backward(*tensors)]
        grad = _sum(grads[place], copy_grad)
        grads[place] = grad if grad is None or uncopy is None else uncopy(grad)
        return grads

    return through_copy


class _Function(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, node: Node, *operands: Any) -> Any:
        return node.forward(ctx, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *hidden_grads: Tensor | None) -> Any:
        return ctx.node.backward(ctx, grad, hidden_grads)
