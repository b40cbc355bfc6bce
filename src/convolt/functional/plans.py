"""`plan`: what a call would do, without doing it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from convolt.functional.arguments import Array
from convolt.functional.calls import FORMS, call, direct_target, stage
from convolt.functional.epilogues import arrays_of, extras
from convolt.functional.filter_calls import FILTERS
from convolt.functional.filter_plans import FilterPlan
from convolt.functional.plan_kinds import NOT_PLAIN, check_kind, kind_of
from convolt.functional.request_cache import frozen
from convolt.functional.requests import Form, Settings
from convolt.ops.routing import runs_directly
from convolt.planning.cache import find
from convolt.planning.options import Options, current_options
from convolt.planning.tasks import NO_ALGORITHM
from convolt.problems.conv import ConvProblem
from convolt.runtime.foreign import to_tensors

if TYPE_CHECKING:
    from convolt.planning.tuning.store import Trial
    from convolt.runtime.compiler import KernelBuild


class Plan:
    """One call's algorithm, chosen under the options that were in force when it was planned."""

    def __init__(self, form: Form, arguments: dict[str, Any]) -> None:
        self._form = form
        self._options = current_options()
        self._bias: Array | None = arguments.get("bias")
        self._out: Array | None = arguments["out"]
        # The names of the two tensors, in the order in which the function takes them.
        self._names = [name for name in arguments if name in form.operands]
        given = {name: arguments[name] for name in Settings._fields if name in arguments}
        settings = Settings(**given, size=form.size and arguments[form.size])
        # As the function passes them, so that both share a choice.
        self._settings = frozen(settings[:-1])
        self._scale, self._residual = arguments.get("scale"), arguments.get("residual")
        self._words = arguments.get("activation"), arguments.get("out_dtype")

        names = (*form.operands, "bias", "out", "scale", "residual")
        tensors = {name: to_tensors(name, arguments.get(name)) for name in names}
        first, second, bias, out, scale, residual = tensors.values()
        epilogue = extras(scale, residual, *self._words)
        direct = runs_directly(first, second, bias)
        direct &= epilogue is None or runs_directly(*arrays_of(epilogue))
        staged = stage(form.name, first, second, bias, self._settings, out, epilogue, direct)
        request, task, first, second, bias, fused = staged
        if not direct:
            raise TypeError(NOT_PLAIN)
        self._kinds = [kind_of(tensors[name]) for name in self._names]
        target = None if out is None else direct_target(staged, out)
        self._choice = find(task, self._options, first, second, bias, target, fused)
        self._shape = request.shape

    @property
    def algorithm(self) -> str:
        """The algorithm's name; "none" for empty or meta tensors."""
        return self._choice.algorithm

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def workspace_bytes(self) -> int:
        """The algorithm's scratch memory, apart from any that cuDNN or oneDNN takes itself."""
        return self._choice.prepared.workspace_bytes

    @property
    def problem(self) -> ConvProblem:
        """Internal, for the benchmark."""
        return self._choice.problem

    @property
    def builds(self) -> tuple[KernelBuild, ...]:
        """Internal, for the benchmark."""
        return self._choice.prepared.builds

    def __call__(
        self,
        one: Array,
        two: Array,
        /,
        bias: Array | None = None,
        *,
        out: Array | None = None,
        scale: Array | float | None = None,
        residual: Array | None = None,
    ) -> Any:
        """Run on new tensors, in the function's order. The others default to the plan's."""
        for name, tensor, kind in zip(self._names, (one, two), self._kinds, strict=True):
            check_kind(name, tensor, kind)
        if self._form.size is not None and any(x is not None for x in (bias, scale, residual)):
            raise TypeError(
                f"{self._form.name} takes no bias, scale or residual; "
                f"pass {' and '.join(self._names)}."
            )
        first, second = (one, two) if self._names[0] == self._form.operands[0] else (two, one)
        bias = self._bias if bias is None else bias
        out = self._out if out is None else out
        scale = self._scale if scale is None else scale
        epilogue = extras(scale, self._residual if residual is None else residual, *self._words)
        name = self._form.name
        return call(name, first, second, bias, self._settings, out, self._options, epilogue)

    def __repr__(self) -> str:
        from convolt.planning.choice import may_spread_nonfinite, verdicts

        problem = self.problem
        operands = zip(self._names, self._kinds, strict=True)
        shapes = ", ".join(f"{name} {tuple(kind.shape)}" for name, kind in operands)
        title = f"{self._form.name}: {shapes} -> {self._shape}"
        lines = [f"{title}, {problem.dtype} on {problem.device.name}"]
        if self.algorithm == NO_ALGORITHM:
            return f"{lines[0]}\n  nothing to compute"
        rows = {}
        for verdict in verdicts(problem, Options.parse(self._options)):
            if verdict.algorithm == self.algorithm:
                rows[verdict.algorithm] = f"chosen; workspace {self.workspace_bytes:,} bytes"
            elif verdict.prepared is None or verdict.objection is not None:
                rows[verdict.algorithm] = f"does not apply: {verdict.objection}"
            else:
                size = verdict.prepared.workspace_bytes
                rows[verdict.algorithm] = f"applies; workspace {size:,} bytes"
            rows[verdict.algorithm] += _outcome(verdict.algorithm, self._choice.trials)
            if may_spread_nonfinite(verdict.algorithm, problem) and verdict.objection is None:
                rows[verdict.algorithm] += "; may spread NaN or Inf"
        width = max(map(len, rows))
        return "\n".join(lines + [f"  {name:<{width}}  {text}" for name, text in rows.items()])


def _outcome(algorithm: str, trials: Sequence[Trial]) -> str:
    own = [trial for trial in trials if trial.algorithm == algorithm]
    times = [trial.microseconds for trial in own if trial.microseconds is not None]
    timed = f"; timed at {min(times):,.1f} us, the best of {len(times)}" if times else ""
    return timed + "".join(f"; dropped one that {trial.fault}" for trial in own if trial.fault)


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan | FilterPlan:
    """Choose how `function(*args, **kwargs)` would run. Only `tune=True` launches anything.

    `function` is a convolution, one of its two gradients, or a filter.
    Printing the plan lists every algorithm, with the reason if it does not apply.
    """
    name = getattr(function, "__name__", "")
    if name not in FORMS | FILTERS or not (function.__module__ or "").startswith("convolt."):
        raise TypeError(
            f"function={function!r} has no plan; pass one of convolt's convolutions or filters, "
            "such as convolt.conv, convolt.grad.conv_weight or convolt.gaussian_blur."
        )
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if name in FILTERS:
        return FilterPlan(function, bound.arguments)
    return Plan(FORMS[name], bound.arguments)
