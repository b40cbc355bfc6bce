"""Compiling, checking and timing an algorithm's configs on seeded tensors."""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.select import ALGORITHMS, ConvPlan
from convolt.core.algorithm import Program
from convolt.core.dtypes import FLOATS, FP8, rounded
from convolt.core.epilogue import Epilogue
from convolt.core.reference import (
    FP8_SUM_TOLERANCE,
    TOLERANCES,
    VENDOR_ALLOWANCE,
    WINOGRAD_TOLERANCE,
    Guarded,
    worst_error,
)
from convolt.core.tuning_cache import Trial
from convolt.core.views import Operand
from convolt.runtime.compiler import compile_for
from convolt.runtime.timing import Timer, launch_time

_INTEGER_DEVIATION = 3.0  # small, so that the longest sums still fit float16
_INT8_RESULT_DEVIATION = 16.0  # many levels, and little saturation

_COMPILING_SHARE = 0.75  # of the budget
_TIMING_MS = 10.0  # for each candidate
_HOPELESS = 2.0  # times the best so far; such a candidate is timed once

_MISHAPS = (OSError, torch.OutOfMemoryError, torch.AcceleratorError)
_SHORTAGE = "out of memory|ALLOC"  # as Triton and cuDNN say it, in a plain RuntimeError

# For any dtype. A miscompiled tile is off by more, and cuDNN's float32 by less.
_TOLERANCE = TOLERANCES[torch.bfloat16]


class Sample:
    """Has the problem's strides and alignments. It draws nothing from torch's own generators."""

    def __init__(self, problem: ConvProblem, drawn_as: torch.dtype, seed: int = 0) -> None:
        """Values have no more bits than `drawn_as` holds."""
        self._problem, self._drawn_as = problem, drawn_as
        self._device = problem.device.torch_device
        self._generator = torch.Generator(self._device).manual_seed(seed)

        terms = max(problem.macs / problem.result.numel, 1)
        wanted = _INT8_RESULT_DEVIATION if problem.result.dtype is torch.int8 else 1.0
        is_integer = problem.dtype is torch.int8
        deviation = _INTEGER_DEVIATION if is_integer else (wanted**2 / terms) ** 0.25
        sums = deviation**2 * terms**0.5
        self._typical = wanted if problem.epilogue.scale else min(sums, wanted)

        # The repeats in an expanded gradient never cancel, and their sum could overflow float16.
        shift = _repeats(problem.output) ** 0.5 if problem.computes is Pass.WEIGHT_GRAD else 1
        self.first = self._drawn(problem.inputs[0], deviation * shift)
        self.second = self._drawn(problem.inputs[1], deviation / shift)
        epilogue = problem.epilogue
        bias, scale, residual, norm = problem.bias, epilogue.scale, epilogue.residual, epilogue.norm
        self.history = problem.history and self._drawn(problem.history, deviation)
        self._results = [Guarded(problem.result, self._device)]
        if bias and problem.computes is Pass.WEIGHT_GRAD:
            self._results.append(Guarded(bias, self._device))
            self.epilogue = Epilogue(self._results[1].tensor)
            return
        self.epilogue = Epilogue(
            bias and self._drawn(bias, wanted),
            scale and self._drawn(scale, wanted / sums / 8, wanted / sums),  # 0 would hide the sums
            residual and self._drawn(residual, wanted),
            epilogue.activation,
            # Terms near 1 suit a variance, and leave the sums at their scale.
            norm.map(lambda term: self._drawn(term, 0.1, 1.0)) if norm else None,
        )

    def operands(self, out: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return self.first, self.second, out, self.history, *self.epilogue.terms

    def run(self, program: Program, out: Tensor | None = None) -> None:
        program.run(*self.operands(out))

    def fault(self, program: Program, expected: Sequence[Tensor], tolerance: float) -> str | None:
        """What is wrong with a run, if anything.

        `expected` holds the unrounded result, and then any gradient of the bias.
        """
        try:
            self.run(program, self._results[0].tensor)
            pairs = zip(self._results, expected, strict=True)
            error = max(self._error(result.tensor, values) for result, values in pairs)
        finally:
            intact = [result.wipe() for result in self._results]
        if not all(intact):
            return "wrote outside its result"
        return f"is off by {error:.2g}, over {tolerance:.2g}" if error > tolerance else None

    def _error(self, result: Tensor, expected: Tensor) -> float:
        if result.dtype not in FLOATS:
            expected = rounded(expected, result.dtype).to(expected.dtype)
        # Sums that differ in their last bit may round to neighbouring integers.
        is_exact = self._problem.dtype is torch.int8 and expected.dtype is torch.float64
        is_exact &= not self._problem.epilogue.scale and result.dtype is torch.int32
        slack = 0 if result.is_floating_point() or is_exact else 1
        return worst_error(result, expected, slack=slack, typical=self._typical)

    def _drawn(self, operand: Operand, deviation: float, mean: float = 0.0) -> Tensor:
        guarded = Guarded(operand, self._device)
        values = torch.empty_like(guarded.elements, dtype=self._drawn_as)
        values.normal_(mean, deviation, generator=self._generator)
        guarded.elements.copy_(rounded(values, operand.dtype))
        return guarded.tensor


def _repeats(activation: Operand) -> int:
    """How often each stored value occurs in its channel."""
    steps = enumerate(zip(activation.shape, activation.strides, strict=True))
    return math.prod(length for axis, (length, step) in steps if axis != 1 and not step)


class Search(NamedTuple):
    trials: list[Trial]
    mishaps: list[Exception]  # of the machine, which say nothing of the candidate that met them


def run_trials(problem: ConvProblem, found: Sequence[ConvPlan], seconds: float) -> Search:
    """Those that fit the time. The first to be right and the vendor are timed whatever it takes."""
    search, best = Search([], []), math.inf
    with _plain_calls(problem.device.torch_device):
        bench = _Bench(problem)
        builds = (build for each in found for build in each.program.builds)
        compiled = compile_for(seconds * _COMPILING_SHARE, builds)
        # Counted from here, so that one slow compile does not waste the others.
        deadline = time.monotonic() + seconds * (1 - _COMPILING_SHARE)
        for candidate in found:
            is_compiled = compiled.issuperset(candidate.program.builds)
            is_needed = best == math.inf or candidate.algorithm == "vendor"
            if not (is_needed or (is_compiled and time.monotonic() < deadline)):
                continue
            trial = partial(Trial, candidate.algorithm, candidate.config, candidate.is_default)
            try:
                if fault := bench.fault(candidate):
                    search.trials.append(trial(fault=fault))
                    continue
                microseconds = bench.microseconds(candidate, _HOPELESS * best)
                best = min(best, microseconds)
                search.trials.append(trial(round(microseconds, 1)))
            except Exception as error:
                if isinstance(error, _MISHAPS) or re.search(_SHORTAGE, str(error)):
                    search.mishaps.append(error.with_traceback(None))  # which holds tensors
                else:
                    text = f"failed with {type(error).__name__}: {str(error).strip()[-300:]}"
                    search.trials.append(trial(fault=text))
    return search


class _Bench:
    """A problem's sample, with the result that it should give."""

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, self._device = problem, problem.device.torch_device
        # Values of 8 bits are exact in TF32, so the trusted result needs none of torch's switches.
        self._sample = Sample(problem, torch.bfloat16)
        self._expected = _trusted(problem, self._sample, torch.float32)
        self._timer = Timer(self._device, _TIMING_MS)

    def fault(self, candidate: ConvPlan) -> str | None:
        tolerance = _tolerance(self._problem, candidate)
        fault = self._sample.fault(candidate.program, self._expected, tolerance)
        if fault and self._expected[0].dtype is not torch.float64:
            # cuDNN may have gone by way of a transform, whose values TF32 does round.
            with contextlib.suppress(torch.OutOfMemoryError):
                self._expected = _trusted(self._problem, self._sample, torch.float64)
                return self.fault(candidate)
        return fault

    def microseconds(self, candidate: ConvPlan, hopeless: float) -> float:
        call = partial(self._sample.run, candidate.program)
        on_device = self._timer(call, patience_ms=hopeless / 1e3)
        if on_device > hopeless:
            return on_device
        # The host queues one call while the GPU runs another, so the slower sets the pace.
        return max(on_device, launch_time(call, self._device) or 0)


@contextlib.contextmanager
def _plain_calls(device: torch.device) -> Iterator[None]:
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with (
        current,
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        private.outside_batched_gradients(),
    ):
        yield


def _trusted(problem: ConvProblem, sample: Sample, dtype: torch.dtype) -> list[Tensor]:
    """The vendor's result in a wide dtype, and then any gradient of the bias."""

    def dense(operand: Operand) -> Operand:
        is_last = len(operand.shape) > 2 and operand.strides[1] < operand.strides[-1]
        return Operand.dense(operand.shape, dtype, is_last)

    def widened(tensor: Tensor) -> Tensor:
        wide = dense(Operand.of(tensor))
        return tensor.new_empty_strided(wide.shape, wide.strides, dtype=dtype).copy_(tensor)

    tensors = [None if each is None else widened(each) for each in sample.operands()]
    result = ALGORITHMS["vendor"].prepare(problem.map(dense), None).run(*tensors)
    bias: Any = dict(zip(problem.operands, tensors, strict=True))["bias"]
    return [result, bias] if problem.computes is Pass.WEIGHT_GRAD and problem.bias else [result]


def _tolerance(problem: ConvProblem, candidate: ConvPlan) -> float:
    if problem.result.dtype is FP8:
        return TOLERANCES[FP8]
    if candidate.algorithm == "vendor":
        return _TOLERANCE * VENDOR_ALLOWANCE
    if candidate.algorithm == "winograd":
        return WINOGRAD_TOLERANCE
    return FP8_SUM_TOLERANCE if problem.dtype is FP8 else _TOLERANCE
