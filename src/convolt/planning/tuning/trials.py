"""Compiling, checking and timing candidates."""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.planning.choice import prepare
from convolt.planning.samples import Sample
from convolt.planning.tuning.candidates import Candidate
from convolt.planning.tuning.store import Trial
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FP8
from convolt.problems.operand import Operand
from convolt.reference.errors import FP8_SUM_TOLERANCE, TOLERANCES, VENDOR_ALLOWANCE
from convolt.runtime.compiler import compile_for
from convolt.runtime.timing import Timer, launch_time

_COMPILING_SHARE = 0.75  # of the budget
_TIMING_MS = 10.0  # for each candidate
_HOPELESS = 2.0  # times the best so far; such a candidate is timed once

_MISHAPS = (OSError, torch.OutOfMemoryError, torch.AcceleratorError)
_SHORTAGE = "out of memory|ALLOC"  # as Triton and cuDNN say it, in a plain RuntimeError

# For any dtype. A miscompiled tile is off by more, and cuDNN's float32 by less.
_TOLERANCE = TOLERANCES[torch.bfloat16]


class Search(NamedTuple):
    trials: list[Trial]
    mishaps: list[Exception]  # of the machine, which say nothing of the candidate that met them


def run_trials(problem: ConvProblem, found: Sequence[Candidate], seconds: float) -> Search:
    """Those that fit the time. The first to be right and the vendor are timed whatever it takes."""
    search, best = Search([], []), math.inf
    with _plain_calls(problem.device.torch_device):
        bench = _Bench(problem)
        builds = (build for each in found for build in each.prepared.builds)
        compiled = compile_for(seconds * _COMPILING_SHARE, builds)
        # Counted from here, so that one slow compile does not waste the others.
        deadline = time.monotonic() + seconds * (1 - _COMPILING_SHARE)
        for candidate in found:
            is_compiled = compiled.issuperset(candidate.prepared.builds)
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

    def fault(self, candidate: Candidate) -> str | None:
        tolerance = _tolerance(self._problem, candidate)
        fault = self._sample.fault(candidate.prepared, self._expected, tolerance)
        if fault and self._expected[0].dtype is not torch.float64:
            # cuDNN may have gone by way of a transform, whose values TF32 does round.
            with contextlib.suppress(torch.OutOfMemoryError):
                self._expected = _trusted(self._problem, self._sample, torch.float64)
                return self.fault(candidate)
        return fault

    def microseconds(self, candidate: Candidate, hopeless: float) -> float:
        call = partial(self._sample.run, candidate.prepared)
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

    def widened(tensor: Tensor) -> Tensor:
        dense = _dense(Operand.of(tensor))
        return tensor.new_empty_strided(dense.shape, dense.strides, dtype=dtype).copy_(tensor)

    tensors = (sample.first, sample.second, sample.bias, *sample.fused)
    first, second, bias, *fused = (None if each is None else widened(each) for each in tensors)
    roles = ("input", "weight", "output", "bias", "scale", "residual", "history")
    operands = {role: getattr(problem, role) for role in roles}
    dense: dict[str, Any] = {role: each and _dense(each) for role, each in operands.items()}
    wide = replace(problem, dtype=dtype, norm=problem.norm and problem.norm.map(_dense), **dense)
    result = prepare("vendor", wide, None).run(first, second, bias, None, *fused)
    if bias is not None and problem.computes is Pass.WEIGHT_GRAD:
        return [result, bias]
    return [result]


def _dense(operand: Operand) -> Operand:
    is_last = len(operand.shape) > 2 and operand.strides[1] < operand.strides[-1]
    return Operand.dense(operand.shape, channels_last=is_last)


def _tolerance(problem: ConvProblem, candidate: Candidate) -> float:
    if problem.result_dtype is FP8:
        return TOLERANCES[FP8]
    if candidate.algorithm == "vendor":
        return _TOLERANCE * VENDOR_ALLOWANCE
    return FP8_SUM_TOLERANCE if problem.dtype is FP8 else _TOLERANCE
