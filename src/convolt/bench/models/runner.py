"""Running models: compile ahead, check each one's results, then time it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module

from convolt.bench.layers import DTYPES, MODEL_PASSES
from convolt.bench.models.steps import Step
from convolt.bench.models.workloads import Workload
from convolt.bench.operands import empty, randomize
from convolt.bench.results import LayerResult, Measurement
from convolt.bench.runner import Runner, reason_of
from convolt.bench.switches import switched
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.program import Program
from convolt.runtime.timing import Timer, peak_bytes

# Rounding grows with a network's depth, so our error is judged by PyTorch's own.
_ALLOWANCE = 2
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2**-7, 0.75  # a result of zeros has an error of 1
_QUANTIZED_ALLOWANCE = 16  # fp8 has four bits fewer than bfloat16


class ModelRunner(Runner[Workload]):
    def builds(self, work: Workload) -> list[KernelBuild]:
        """Only a run shows which layouts reach each layer, so this is one that launches nothing."""
        workload = self._as_run(work)
        if self._settings.device.type != "cuda":
            return []
        model, input = self._model_and_input(workload)
        with _launching_nothing() as found, contextlib.suppress(Exception):  # `run` records it
            for order in self._settings.orders:
                Step(workload, model, input, order, accelerated=True)()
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
            model, input = self._model_and_input(workload)
            with (
                switched(torch.backends.cudnn, "allow_tf32", False),
                switched(torch.backends.cudnn, "benchmark", False),
            ):
                expected = Step(workload, model, input.float()).results()
        except Exception as fault:
            cases = [replace(case, failure=reason_of(fault)) for case in cases]
        else:
            cases = [self._measure(case, workload, model, input, expected) for case in cases]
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

    def _model_and_input(self, workload: Workload) -> tuple[Module, Tensor]:
        dtype, device = DTYPES[self._dtype], self._settings.device
        torch.manual_seed(0)
        with device:
            model = workload.source[1]().to(dtype)
        return model, randomize(empty(workload.input, dtype, device, "first"))

    def _measure(
        self,
        case: Measurement,
        workload: Workload,
        model: Module,
        input: Tensor,
        expected: Sequence[Tensor],
    ) -> Measurement:
        compiled, device = case.pass_name == "compiled", self._settings.device
        try:
            if compiled:
                torch.compiler.reset()  # or earlier models would use up the limit on recompiles
            with self._settings.conditions():
                theirs, ours = (
                    Step(workload, model, input, case.order, accelerated=each, compiled=compiled)
                    for each in (False, True)
                )
                allowance = _ALLOWANCE * (_QUANTIZED_ALLOWANCE if workload.precision else 1)
                tolerances = [
                    min(max(allowance * error, _LEAST_TOLERANCE), _MOST_TOLERANCE)
                    for error in _errors(theirs.results(), expected)
                ]
                pairs = zip(_errors(ours.results(), expected), tolerances, strict=True)
                case = case.judged(*max(pairs, key=lambda pair: pair[0] / pair[1]))
                if case.failure:
                    return case
                # By the host's clock, since a model may wait for the host.
                timer = Timer(torch.device("cpu"), self._settings.budget_ms)
                convolt_us, torch_us = timer.side_by_side([ours, theirs])
                return replace(
                    case,
                    convolt_us=convolt_us,
                    torch_us=torch_us,
                    convolt_peak_bytes=peak_bytes(ours, device),
                    torch_peak_bytes=peak_bytes(theirs, device),
                )
        except Exception as fault:
            return replace(case, failure=reason_of(fault))


@contextlib.contextmanager
def _launching_nothing() -> Iterator[list[KernelBuild]]:
    """Gives the kernels that the block would have launched."""
    found: list[KernelBuild] = []

    def note(program: Program, *tensors: Tensor | None, programs: int | None = None) -> None:
        if Program.run is note:
            found.extend(program.builds)
        else:  # a cached plan has kept this stand-in
            program.run(*tensors, programs=programs)

    with switched(Program, "run", note):
        yield found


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
