"""Running models: compile ahead, check each one's results, then time it."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from convolt.runtime.compiler import KernelBuild, compile_together
from convolt.runtime.timing import Timer, peak_bytes
from convolt.tools.bench.layers import DTYPES, MODEL_PASSES
from convolt.tools.bench.models.steps import Step
from convolt.tools.bench.models.workloads import Workload
from convolt.tools.bench.operands import empty, randomize
from convolt.tools.bench.results import LayerResult, Measurement
from convolt.tools.bench.runner import Runner, Settings, reason_of
from convolt.tools.bench.switches import exact_float32, launching_nothing, switched

# Rounding grows with a network's depth, so our error is judged by PyTorch's own.
_ALLOWANCE = 2
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2**-7, 0.75  # a result of zeros has an error of 1
_QUANTIZED_ALLOWANCE = 16  # fp8 has four bits fewer than bfloat16
_LONG_STEP_MS = 400  # from which one timing will do


@dataclass(frozen=True)
class _Baseline:
    """PyTorch's side of a case."""

    errors: list[float]
    us: float
    peak_bytes: int | None


@dataclass
class _Subject:
    """What the workloads of one architecture and input share, whatever `accelerate` is given."""

    model: Module
    input: Tensor
    expected: list[Tensor] | None = None
    baselines: dict[tuple[str, str], _Baseline] = field(default_factory=dict)  # by pass and order


class ModelRunner(Runner[Workload]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._subjects: dict[Hashable, _Subject] = {}

    def builds(self, work: Workload) -> list[KernelBuild]:
        """Only a run shows which layouts reach each layer, so this is one that launches nothing."""
        workload, settings = self._as_run(work), self._settings
        if settings.device.type != "cuda" or "eager" not in settings.passes:
            return []
        with launching_nothing() as found, contextlib.suppress(Exception):  # `run` records it
            subject = self._subject(workload)
            for order in settings.orders:
                Step(workload, subject.model, subject.input, order, accelerated=True).results()
        return found

    def run(self, work: Workload) -> LayerResult:
        workload, settings = self._as_run(work), self._settings
        cases = [
            Measurement(name, order)
            for name in MODEL_PASSES
            for order in settings.orders
            if name in settings.passes
        ]
        try:
            subject = self._subject(workload)
            if subject.expected is None:
                with exact_float32(), switched(torch.backends.cudnn, "benchmark", False):
                    subject.expected = Step(
                        workload, subject.model, subject.input.float()
                    ).results()
        except Exception as fault:
            cases = [replace(case, failure=reason_of(fault)) for case in cases]
        else:
            cases = [self._measure(case, workload, subject) for case in cases]
        definition = {
            "input": workload.input,
            "source": workload.source[0],
            "fuse": workload.fuse,
            "precision": workload.precision,
        }
        return LayerResult(workload.name, workload.family, "model", self._dtype, definition, cases)

    @property
    def _dtype(self) -> str:
        return self._settings.dtype or self._settings.usual_dtype

    def _as_run(self, workload: Workload) -> Workload:
        return workload.shrunk() if self._settings.shrink else workload

    def _subject(self, workload: Workload) -> _Subject:
        build = workload.source[1]
        key = build, workload.input, workload.family
        if key not in self._subjects:
            dtype, device = DTYPES[self._dtype], self._settings.device
            torch.manual_seed(0)
            with device:
                model = build().to(dtype)
            input = randomize(empty(workload.input, dtype, device, "first"))
            self._subjects[key] = _Subject(model, input)
        return self._subjects[key]

    def _measure(self, case: Measurement, workload: Workload, subject: _Subject) -> Measurement:
        try:
            with self._settings.conditions():
                return self._compare(case, workload, subject)
        except Exception as fault:
            return replace(case, failure=reason_of(fault))

    def _compare(self, case: Measurement, workload: Workload, subject: _Subject) -> Measurement:
        compiled, device = case.pass_name == "compiled", self._settings.device
        if compiled:
            torch.compiler.reset()  # or earlier models would use up the limit on recompiles
        step = partial(Step, workload, subject.model, subject.input, case.order, compiled=compiled)
        steps, expected = [step(accelerated=True)], subject.expected or []
        key = case.pass_name, case.order
        if compiled and workload.breaks_graphs and key not in subject.baselines:
            # Side by side, the two would share each module's limit, and one would run eagerly.
            subject.baselines[key] = self._alone(step(), expected)
            torch.compiler.reset()
        baseline = subject.baselines.get(key)
        if baseline is None:
            steps.append(step())
        their_errors = baseline.errors if baseline else _errors(steps[1].results(), expected)

        if compiled and device.type == "cuda":  # its kernels differ from those of `builds`
            with launching_nothing() as found:
                steps[0].results()
            compile_together(found)
        allowance = _ALLOWANCE * (_QUANTIZED_ALLOWANCE if workload.precision else 1)
        tolerances = [
            min(max(allowance * error, _LEAST_TOLERANCE), _MOST_TOLERANCE) for error in their_errors
        ]
        pairs = zip(_errors(steps[0].results(), expected), tolerances, strict=True)
        case = case.judged(*max(pairs, key=lambda pair: pair[0] / pair[1]))
        if case.failure:
            return case

        peaks = [peak_bytes(each, device) for each in steps]  # on a GPU, also the warm-up
        times = _times(steps, self._settings.budget_ms)
        if baseline is None:
            baseline = subject.baselines[key] = _Baseline(their_errors, times[1], peaks[1])
        return replace(
            case,
            convolt_us=times[0],
            torch_us=baseline.us,
            convolt_peak_bytes=peaks[0],
            torch_peak_bytes=baseline.peak_bytes,
        )

    def _alone(self, step: Step, expected: Sequence[Tensor]) -> _Baseline:
        step()  # the next call compiles what preceded the first break
        errors, peak = _errors(step.results(), expected), peak_bytes(step, self._settings.device)
        return _Baseline(errors, _times([step], self._settings.budget_ms)[0], peak)


def _times(steps: Sequence[Callable[[], None]], budget_ms: float) -> list[float]:
    """Of steps that have run before, in µs by the host's clock, since a GPU may wait for it."""
    times = {}
    for step in steps:
        began = time.perf_counter()
        step()
        times[step] = (time.perf_counter() - began) * 1e6
    short = [step for step in steps if times[step] < max(budget_ms, _LONG_STEP_MS) * 1e3]
    times.update(zip(short, Timer(torch.device("cpu"), budget_ms).side_by_side(short), strict=True))
    return [times[step] for step in steps]


def _errors(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The output's relative distance, and the root mean square of the gradients'. NaN is infinite.

    Each gradient is scaled by its own norm, since ConvNeXt's differ by a factor of 10^6.
    """
    output, *grads = (
        float(torch.dist(result.float(), right) / right.norm())
        for result, right in zip(results, expected, strict=True)
        if right.any()  # a layer that was dropped at random has no gradient
    )
    errors = [output, math.hypot(*grads) / math.sqrt(len(grads))] if grads else [output]
    return [math.inf if math.isnan(error) else error for error in errors]
