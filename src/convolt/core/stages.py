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

# From the result's gradient and what was kept, to a gradient or None for each of `Stage.needs`.
Backward = Callable[..., Sequence[Any]]


class Stage(NamedTuple):
    """A bound call that has gradients."""

    forward: Callable[..., tuple[Tensor, Any]]  # gives the result and a by-product
    needs: tuple[bool, ...]  # whether each of the first operands gets a gradient
    keeps: tuple[int | None, ...]  # the places of what the backward pass reads
    bind_backward: Callable[..., Backward]  # for plain tensors like those that it is given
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
        self._stages = [stage for stage, _ in calls]
        # In the order of the backward pass, so that autograd sums as it would for separate nodes.
        uses = [source for _, sources in calls[::-1] for source in sources if source is not None]
        self.operands = [source for source in uses if source >= 0]  # the arguments of `run`

        # The forward pass lists a None, the operands, and each stage's result and by-product.
        first_made = 1 + len(self.operands)

        def slot_of(source: Source) -> int:
            if source is None:
                return 0
            return 1 + self.operands.index(source) if source >= 0 else first_made + 2 * ~source

        self._forwards, kept, reads = [], [0], []
        for index, (stage, sources) in enumerate(calls):
            slots = [*map(slot_of, sources)]
            self._forwards.append((stage.forward, picking(slots)))
            slots += slot_of(~index), slot_of(~index) + 1
            wanted, before = [0 if p is None else slots[p] for p in stage.keeps], len(kept)
            kept += [slot for slot in dict.fromkeys(wanted) if slot not in kept]
            reads.append((picking([*map(kept.index, wanted)]), slice(before, None)))
        self._kept = picking(kept[1:])

        # Only an output can be differentiated again, so all that is kept and has a gradient is one.
        made = {slot_of(~index): (index, RESULT) for index in range(len(calls))}
        for index, stage in enumerate(self._stages):
            if stage.copies is not None and stage.needs[stage.copies]:
                made[slot_of(~index) + 1] = index, BY_PRODUCT
        self._result = slot_of(~(len(calls) - 1))
        hidden = [slot for slot in made if slot in kept and slot != self._result]
        self._outputs, self._hidden = picking([self._result, *hidden]), [*map(made.get, hidden)]

        # The backward pass lists a None, the result's gradient, and those of each stage's operands.
        self._steps: list[_Step] = []
        returned, flowing, count = [0], {len(calls) - 1: 1}, 2
        for index, (stage, sources) in reversed([*enumerate(calls)]):
            self._steps.append(_Step(stage.unbound_backward, flowing[index], *reads[index]))
            for place, source in enumerate(sources):
                if source is not None and source >= 0:
                    returned.append(count + place if place < len(stage.needs) else 0)
                elif source is not None:
                    flowing[~source] = count + place
            count += len(stage.needs)
        self._returned = picking(returned)
        self._backwards: tuple[tuple[Guard, Sequence[_Step]], ...] = ()

    def run(self, *operands: Any) -> Tensor:
        return _Function.apply(self, *operands)[0]

    def forward(self, ctx: Any, operands: tuple[Any, ...]) -> Any:
        values = [None, *operands]
        for forward, read in self._forwards:
            values += forward(*read(values))
        result: Any = values[self._result]
        if private.is_view(result):  # autograd would forbid `ReLU(inplace=True)` to change it
            values[self._result] = result.detach()
        ctx.node = self
        ctx.save_for_backward(*self._kept(values))
        ctx.set_materialize_grads(False)
        return tuple(self._outputs(values))

    def backward(self, ctx: Any, grad: Tensor | None, hidden_grads: tuple[Any, ...]) -> Any:
        saved = ctx.saved_tensors
        is_usual = not any(map(is_not, hidden_grads, repeat(None)))
        for guard, steps in self._backwards if is_usual else ():  # noqa: B007 - used after the loop
            if guard(grad, *saved):
                break
        else:
            steps = self._binding_steps(grad, saved, hidden_grads, is_usual)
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
        self, grad: Any, saved: tuple[Any, ...], hidden_grads: tuple[Any, ...], is_usual: bool
    ) -> list[_Step]:
        """Steps that bind themselves as they run, for the next pass like this one."""
        added, bound = dict(zip(self._hidden, hidden_grads, strict=True)), list[_Step]()
        is_bindable = is_usual and grad is not None and _are_plain([grad, *saved])
        guard = guard_of_plans([grad, *saved]) if is_bindable else None

        def run(index: int, step: _Step, grad: Any, *kept: Any) -> Sequence[Any]:
            stage, grad = self._stages[index], _sum(grad, added.get((index, RESULT)))
            backward: Backward = step.backward
            if grad is None:
                backward = lambda *_: [None] * len(stage.needs)  # noqa: E731
            elif _are_plain([each for each in (grad, *kept) if each is not None]):
                backward = stage.bind_backward(grad, *kept)
            backward = _through_copy(stage, backward, added.get((index, BY_PRODUCT)))
            bound.append(step._replace(backward=backward))
            if guard is not None and index == 0:
                self._backwards = (guard, bound), *self._backwards[: _MOST_BACKWARDS - 1]
            return backward(grad, *kept)

        indices = reversed(range(len(self._steps)))
        return [
            step._replace(backward=functools.partial(run, index, step))
            for index, step in zip(indices, self._steps, strict=True)
        ]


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
