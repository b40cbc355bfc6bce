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
from convolt.core.activations import activated, input_gradient, result_gives_derivative
from convolt.core.dispatch import all_run_directly, any_records_derivatives
from convolt.core.plans import CAPACITY
from convolt.core.scripts import AT_ONCE, Calls, Linked, Script, calling
from convolt.core.torch_ops import pulled_back
from convolt.core.warm import Guard, guard_of_plans, picking

_MOST_BACKWARDS = 4  # of a node, whose gradient may come in several memory orders

RESULT, BY_PRODUCT = -2, -1  # places in `Stage.keeps`, beside those of the operands

Needs = tuple[bool, ...]  # whether each of a stage's first operands gets a gradient


class Stage(NamedTuple):
    """A bound call that has gradients.

    A backward pass goes from the result's gradient and what was kept, to a gradient or None for
    each of `needs`.
    """

    forward: Script  # gives the result and a by-product
    needs: Needs
    keeps: tuple[int | None, ...]  # the places of what the backward pass reads
    # Both take a pass's `Needs`, and then its tensors.
    bind_backward: Callable[..., Script]  # for plain tensors like these
    unbound_backward: Callable[..., Sequence[Any]]  # if it is traced, or differentiated again
    copies: int | None = None  # the operand for which the by-product stands, if it does
    uncopy: Callable[[Tensor], Tensor] | None = None  # from the copy's gradient to the operand's


# Where an operand comes from: None if it is absent, `~i` for the result of the node's stage `i`,
# and otherwise a number that the caller has for the tensor.
Source = int | None


class _Step(NamedTuple):
    """A stage's backward pass. Gradients are numbered as they come."""

    stage: int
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
        self._backwards: tuple[tuple[Needs | None, Guard, Linked], ...] = ()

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
            self._forwards.append((stage.forward, picking(operands)))
            made[result] = index, RESULT
            if stage.copies is not None and stage.needs[stage.copies]:
                made[result + 1] = index, BY_PRODUCT
        # Only an output can be differentiated again, so all that is kept and has a gradient is one.
        hidden = [slot for slot in made if slot in kept and slot != result]
        self._result, self._hidden = result, [*map(made.get, hidden)]
        self._outputs_and_kept, self._outputs = [result, *hidden, *kept[1:]], 1 + len(hidden)
        return reads

    def _lay_out_backward(self, reads: list[tuple[Callable[[Any], Any], slice]]) -> None:
        """It lists a None, the result's gradient, and those of each stage's operands."""
        self._steps: list[_Step] = []
        self._arguments: dict[tuple[int, int], int] = {}  # of `apply`, by stage and operand
        returned, flowing, count = [0], {len(self._calls) - 1: 1}, 2
        for index, (stage, sources) in reversed([*enumerate(self._calls)]):
            self._steps.append(_Step(index, flowing[index], *reads[index]))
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

    @functools.cached_property
    def _forward(self) -> Linked:
        def script(calls: Calls, *operands: Any) -> list[Any]:
            values = [None, *operands]
            for forward, read in self._forwards:
                values += forward(calls, *read(values))
            values[self._result] = calls.call(library.as_new, values[self._result])
            return [values[slot] for slot in self._outputs_and_kept]

        return Linked(script, len(self.operands))

    def forward(self, ctx: Any, operands: list[Any]) -> Any:
        found = self._forward.consume(operands)
        ctx.node = self
        ctx.save_for_backward(*found[self._outputs :])
        ctx.set_materialize_grads(False)
        return tuple(found[: self._outputs])

    def backward(self, ctx: Any, grad: Any, hidden_grads: tuple[Any, ...]) -> Any:
        given = [grad, *ctx.saved_tensors]
        if len(self._steps) > 1:  # so that each tensor is freed as early as between separate nodes
            private.release_saved_tensors(ctx)
        wanted = None if private.wants_all_gradients() else private.wanted_gradients(ctx)
        is_usual = not any(map(is_not, hidden_grads, repeat(None)))
        for known, guard, linked in self._backwards if is_usual else ():
            if known == wanted and guard(*given):
                return linked.consume(given)
        return self._bind_backward(given, wanted, hidden_grads, is_usual)

    def _bind_backward(
        self, given: list[Any], wanted: Needs | None, hidden_grads: tuple[Any, ...], is_usual: bool
    ) -> Any:
        """Runs the pass. Each stage is bound once its gradient exists, for the next such pass."""
        is_bindable = is_usual and given[0] is not None and _are_plain(given)
        guard, count = guard_of_plans(given) if is_bindable else None, len(given)
        added, scripts = dict(zip(self._hidden, hidden_grads, strict=True)), dict[int, Script]()
        all_needs = self._needs_for(wanted)

        def bind_and_run(index: int, grad: Any, *kept: Any) -> Any:
            stage, grad = self._calls[index][0], _sum(grad, added.get((index, RESULT)))
            script = _backward_of(stage, all_needs[index], grad, kept)
            scripts[index] = _through_copy(stage, script, added.get((index, BY_PRODUCT)))
            return scripts[index](AT_ONCE, grad, *kept)

        def script(calls: Calls, *given: Any) -> Any:
            return self._walk([*given], lambda index, *values: scripts[index](calls, *values))

        grads = self._walk(given, bind_and_run)
        if guard is not None:
            entry = wanted, guard, Linked(script, count)
            self._backwards = entry, *self._backwards[: _MOST_BACKWARDS - 1]
        return grads

    def _walk(self, kept: list[Any], backward: Callable[..., Any]) -> Any:
        """`kept` begins with the gradient, and is emptied. `backward` also takes the stage."""
        grads, kept[0] = [None, kept[0]], None
        for index, source, read, spent in self._steps:
            grads += backward(index, grads[source], *read(kept))
            grads[source] = None
            del kept[spent]
        return self._returned(grads)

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


@functools.lru_cache(maxsize=CAPACITY)
def activating(activation: str, as_if_in_place: bool) -> Stage:
    """By torch's operators, on the dense result of a stage. No other code may get either tensor."""
    # A saturated ELU's rounded result has lost the slope, so torch reads it only if it has to.
    reads_result = result_gives_derivative(activation) and (as_if_in_place or activation != "elu")

    def forward(input: Tensor) -> tuple[Tensor, None]:
        result = activated(input, activation)
        if as_if_in_place and result.stride() != input.stride():  # on axes of size one
            result.as_strided_(input.shape, input.stride())
        return result, None

    def backward(grad: Tensor, kept: Tensor) -> Any:
        return (input_gradient(activation, grad, kept, reads_result),)

    def unbound_backward(_: Needs, grad: Tensor, kept: Tensor) -> Any:
        if reads_result:
            return backward(grad, kept)
        return pulled_back(lambda input: activated(input, activation), [kept], grad)

    keeps, bound = (RESULT if reads_result else 0,), calling(backward, 1)
    return Stage(calling(forward, 2), (True,), keeps, lambda *_: bound, unbound_backward)


@functools.lru_cache(maxsize=CAPACITY)
def adding(term_is_left: bool, shape: tuple[int, ...], term_needs_grad: bool) -> Stage:
    """By torch's operators: a term of this shape, which may broadcast, to the result of a stage."""

    def forward(input: Tensor, term: Tensor) -> tuple[Tensor, None]:
        return term + input if term_is_left else input + term, None

    def backward(needs: Needs, grad: Tensor) -> Any:
        # Autocast would widen the sum, and between stages no engine casts it back.
        return grad, grad.sum_to_size(shape).to(grad.dtype) if needs[1] else None

    def bind_backward(needs: Needs, _: Tensor) -> Script:
        return calling(functools.partial(backward, needs), 2)

    return Stage(calling(forward, 2), (True, term_needs_grad), (), bind_backward, backward)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return all_run_directly(tensors) and not any_records_derivatives(tensors)


def _sum(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else one + other


def _backward_of(stage: Stage, needs: Needs, grad: Any, kept: Sequence[Any]) -> Script:
    if grad is None or not any(needs):
        return lambda *_: [None] * len(needs)
    if _are_plain([each for each in (grad, *kept) if each is not None]):
        return stage.bind_backward(needs, grad, *kept)
    return calling(functools.partial(stage.unbound_backward, needs), len(needs))


def _through_copy(stage: Stage, backward: Script, copy_grad: Tensor | None) -> Script:
    """A pass in which the copy has a gradient of its own is never linked."""
    place, uncopy = stage.copies, stage.uncopy
    if place is None or (copy_grad is None and uncopy is None):
        return backward

    def through_copy(calls: Calls, *values: Any) -> Sequence[Any]:
        grads = [*backward(calls, *values)]
        grad = _sum(grads[place], copy_grad)
        grads[place] = grad if grad is None or uncopy is None else calls.call(uncopy, grad)
        return grads

    return through_copy


class _Function(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, node: Node, *operands: Any) -> Any:
        return node.forward(ctx, [*operands])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *hidden_grads: Tensor | None) -> Any:
        return ctx.node.backward(ctx, grad, hidden_grads)
