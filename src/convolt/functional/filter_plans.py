"""The plan of a filter."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from convolt.functional.filter_calls import FILTERS, FilterCall, call_filter, stage_filter
from convolt.functional.filter_samples import are_plain, batches, listed
from convolt.functional.plan_kinds import NOT_PLAIN, check_kind, kind_of
from convolt.planning.filters import choose
from convolt.planning.options import current_options
from convolt.planning.tasks import NO_ALGORITHM
from convolt.runtime.devices import describe
from convolt.runtime.foreign import to_tensors

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild


class FilterPlan:
    """One call's route, chosen under the options that were in force when it was planned."""

    algorithm = NO_ALGORITHM  # the route's name; "none" for empty or meta tensors
    workspace_bytes = 0
    builds: tuple[KernelBuild, ...] = ()  # internal, for the benchmark

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._name, self._signature = function.__name__, inspect.signature(function)
        self._parameters = list(inspect.signature(FILTERS[self._name]).parameters)[1:]
        self._options = current_options()
        self._arguments = {**arguments, "input": None}  # so that the samples may be freed

        input, out = (to_tensors(name, arguments[name]) for name in ("input", "out"))
        samples, outs, self._is_list = listed(input, out)
        if samples:
            direct = are_plain(samples, outs)
            task, terms = stage_filter(self._call(arguments), samples, self._is_list, outs, direct)
            if not direct:
                raise TypeError(NOT_PLAIN)
            if chosen := choose(task, terms, self._options, *batches(task, samples, outs)):
                route, work = chosen
                self.algorithm, self.workspace_bytes = route.name, work.workspace_bytes(route)
                self.builds = sum(map(route.builds, work.filterings), ())
        self._kinds = list(map(kind_of, samples))

    @property
    def output_shape(self) -> tuple[int, ...] | list[tuple[int, ...]]:
        shapes = [tuple(kind.shape) for kind in self._kinds]
        return shapes if self._is_list else shapes[0]

    def __call__(self, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run on new samples. The function's other arguments default to the plan's."""
        samples, _, is_list = listed(input, None)
        if (is_list, len(samples)) != (self._is_list, len(self._kinds)):
            planned = f"a list of {len(self._kinds)} samples" if self._is_list else "one array"
            raise ValueError(
                f"input is not {planned}, for which the plan was made; "
                "make another plan, or call the function itself."
            )
        for index, (sample, kind) in enumerate(zip(samples, self._kinds, strict=True)):
            check_kind(f"input[{index}]" if is_list else "input", sample, kind)
        arguments = self._arguments | self._signature.bind_partial(input, *args, **kwargs).arguments
        return call_filter(self._call(arguments), input, arguments["out"], self._options)

    def __repr__(self) -> str:
        from convolt.algorithms.filters.registry import ROUTES

        subject = f"{len(self._kinds)} samples" if self._is_list else f"input {self.output_shape}"
        if self.algorithm == NO_ALGORITHM:
            return f"{self._name}: {subject}\n  nothing to compute"
        device = describe(self._kinds[0].device)
        lines = [f"{self._name}: {subject}, {self._kinds[0].dtype} on {device.name}"]
        width = max(len(route.name) for route in ROUTES)
        for route in ROUTES:
            objection = route.why_not(device)
            verdict = "applies" if objection is None else f"does not apply: {objection}"
            if route.name == self.algorithm:
                verdict = f"chosen; workspace {self.workspace_bytes:,} bytes"
            lines.append(f"  {route.name:<{width}}  {verdict}")
        return "\n".join(lines)

    def _call(self, arguments: dict[str, Any]) -> FilterCall:
        parameters = tuple([arguments[name] for name in self._parameters])
        return FilterCall(self._name, parameters, *map(arguments.get, FilterCall._fields[2:]))
