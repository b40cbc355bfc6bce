"""Compiling, checking and timing candidates."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convolt.planning.choice import prepare
from convolt.planning.samples import Sample
from convolt.planning.tuning.candidates import Candidate
from convolt.planning.tuning.store import Trial
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FP8
from convolt.problems.operand import Operand
from convolt.runtime.compiler import compile_for
from convolt.runtime.timing import Timer, launch_time

_COMPILING_SHARE = 0.75  # of the budget
_TIMING_MS = 10.0  # for each candidate
_HOPELESS = 2.0  # times the best so far; such a candidate is timed once

# Twice the rounding of bfloat16. A miscompiled tile is off by more, and cuDNN's float32 by less.
_TOLERANCE = 2**-7
_VENDOR_TOLERANCE = 2**-4  # it rounds to the operands' dtype between partial sums
_FP8_OPERAND_TOLERANCE, _FP8_RESULT_TOLERANCE = 2**-5, 2**-3


def run_trials(problem: ConvProblem, found: Sequence[Candidate], seconds: float) -> list[Trial]:
    """Those that fit the time. The first to be right and the vendor are timed whatever it takes."""
    device = problem.device.torch_device
    trials: list[Trial] = []
    best = math.inf
    with _plain_calls(device):
        # Values of 8 bits are exact in TF32, so the trusted result needs none of torch's switches.
        sample = Sample(problem, torch.bfloat16)
        expected, timer = _trusted(problem, sample), Timer(device, _TIMING_MS)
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
                fault = sample.fault(candidate.prepared, expected, _tolerance(problem, candidate))
            except torch.OutOfMemoryError:
                raise  # says nothing of the candidate, so nothing may be stored
            except Exception as error:
                fault = f"failed with {type(error).__name__}: {str(error).strip()[-300:]}"
            if fault:
                trials.append(trial(fault=fault))
                continue
            call = partial(sample.run, candidate.prepared)
            microseconds = timer(call, patience_ms=_HOPELESS * best / 1e3)
            if microseconds < _HOPELESS * best:
                # The host queues one call while the GPU runs another, so the slower sets the pace.
                microseconds = max(microseconds, launch_time(call, device) or 0)
            best = min(best, microseconds)
            trials.append(trial(round(microseconds, 1)))
    return trials


@contextlib.contextmanager
def _plain_calls(device: torch.device) -> Iterator[None]:
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with current, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _trusted(problem: ConvProblem, sample: Sample) -> list[Tensor]:
    """The vendor's result in float32, before it is rounded, and then any gradient of the bias."""
    tensors = (sample.first, sample.second, sample.bias, *sample.fused)
    first, second, bias, *fused = (None if each is None else _widened(each) for each in tensors)
    roles = ("input", "weight", "output", "bias", "scale", "residual", "history")
    operands = {role: getattr(problem, role) for role in roles}
    dense: dict[str, Any] = {role: each and _dense(each) for role, each in operands.items()}
    wide = replace(problem, dtype=torch.float32, **dense)
    result = prepare("vendor", wide, None).run(first, second, bias, None, *fused)
    if bias is not None and problem.computes is Pass.WEIGHT_GRAD:
        return [result, bias]
    return [result]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True)  # without the sample's misalignment, or its memory


def _dense(operand: Operand) -> Operand:
    is_last = len(operand.shape) > 2 and operand.strides[1] < operand.strides[-1]
    return Operand.dense(operand.shape, channels_last=is_last)


def _tolerance(problem: ConvProblem, candidate: Candidate) -> float:
    if problem.result_dtype is FP8:
        return _FP8_RESULT_TOLERANCE
    if candidate.algorithm == "vendor":
        return _VENDOR_TOLERANCE
    return _FP8_OPERAND_TOLERANCE if problem.dtype is FP8 else _TOLERANCE
