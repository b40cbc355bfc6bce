"""One operator for a row of bound calls, in the graphs that Inductor compiles.

Through the dispatcher and its guard, a call costs the host as much as four launches. So neighbours
share both, and run as one linked script. No exported program holds this operator.
"""

import ast
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.dispatch import all_run_directly
from convolt.core.plans import CAPACITY
from convolt.core.scripts import AT_ONCE, Calls, Linked, Script
from convolt.core.warm import Bound, recall, remember

OPERATOR = library.define("_script(Tensor[] inputs, str steps) -> Tensor[]")


class Kind(NamedTuple):
    """Both take a step's settings, and then its tensors, which have been checked."""

    bind: Callable[..., Script]  # whose results are a list of tensors in new memory
    fake: Callable[..., list[Tensor]]


# By name, since a stored graph may be the first to need the module.
_kind_named: Callable[[str], Kind] = functools.cache(pkgutil.resolve_name)


class Step(NamedTuple):
    kind: str  # a `Kind`, as `module:name`
    settings: tuple[Any, ...]  # of built-in constants
    operands: tuple[int | None, ...]  # places among the inputs and then all steps' results


class Steps(NamedTuple):
    """The operator takes them spelt out, which costs the dispatcher least."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...] | None = None  # their places; by default the last step's results

    def spelt(self) -> str:
        return repr(([*map(tuple, self.steps)], self.outputs))

    @classmethod
    @functools.lru_cache(maxsize=CAPACITY)
    def read(cls, text: str) -> "Steps":
        steps, outputs = ast.literal_eval(text)
        return cls(tuple(map(Step._make, steps)), outputs)

    def follow(self, inputs: Sequence[Any], run: Callable[..., Sequence[Any]]) -> list[Any]:
        """`run` takes a step and its operands."""
        values, results = [*inputs], list[Any]()
        for step in self.steps:
            results = [*run(step, *[None if at is None else values[at] for at in step.operands])]
            values += results
        return results if self.outputs is None else [values[at] for at in self.outputs]


def traced_step(kind: str, settings: tuple[Any, ...], *operands: Tensor | None) -> list[Tensor]:
    """A call of the operator for one step. It has no derivatives."""
    inputs = [each for each in operands if each is not None]
    places = iter(range(len(inputs)))
    step = Step(
        kind, settings, tuple([each if each is None else next(places) for each in operands])
    )
    results: list[Tensor] = OPERATOR(inputs, Steps((step,)).spelt())
    return results


def _kernel(inputs: list[Tensor], text: str) -> Any:
    if bound := recall(text, inputs):
        return bound.run(*inputs)
    steps, scripts = Steps.read(text), dict[int, Script]()

    def bind_and_run(step: Step, *tensors: Any) -> Any:
        scripts[id(step)] = _kind_named(step.kind).bind(step.settings, *tensors)
        return scripts[id(step)](AT_ONCE, *tensors)

    def script(calls: Calls, *given: Any) -> list[Any]:
        found = steps.follow(given, lambda step, *operands: scripts[id(step)](calls, *operands))
        return [calls.call(library.as_new, each) for each in found]

    results = [*map(library.as_new, steps.follow(inputs, bind_and_run))]
    if all_run_directly(inputs):
        remember(text, inputs, Bound(Linked(script, len(inputs))))
    return results


def _fake(inputs: list[Tensor], text: str) -> list[Tensor]:
    def run(step: Step, *tensors: Any) -> list[Tensor]:
        return _kind_named(step.kind).fake(step.settings, *tensors)

    return Steps.read(text).follow(inputs, run)


library.LIBRARY.impl(OPERATOR, _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _fake, lib=library.LIBRARY)
