"""The fastest way to run a problem that has been seen to be right."""

import itertools
import math
import os
import threading
import warnings
from dataclasses import replace

from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.select import ConvPlan, best_of, objection_to, offered, preference
from convolt.convolution.trials import Search, run_trials
from convolt.core.activations import name_of
from convolt.core.geometry import next_power_of_2
from convolt.core.options import Options
from convolt.core.plans import NO_ALGORITHM
from convolt.core.tuning_cache import Trial, store_for
from convolt.core.views import ALIGNMENT, Operand

_MOST_CONFIGS = 8  # of one algorithm, in the order of its model of time
# `direct` wins only where launches outweigh the work, and one large run could outlast the budget.
_MOST_DIRECT_MACS = 2**26
_MOST_SPLIT_RESULTS = 2**22  # which give every SM a tile without `split_k`
_USUAL_SECONDS = 10.0
_LEAST_GAIN = 1.03  # over the untuned choice; less may be noise

_lock = threading.Lock()  # two tuners at once would time each other


class UnstoredWarning(UserWarning):
    """Something kept a search from its end, so a later process tunes the problem again."""


def budget_seconds() -> float:
    text = os.environ.get("CONVOLT_TUNE_SECONDS") or str(_USUAL_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= threading.TIMEOUT_MAX:
        raise ValueError(f"CONVOLT_TUNE_SECONDS={text!r} must be a number of seconds, 0 or more.")
    return seconds


def tuned(untuned: ConvPlan, *, may_measure: bool) -> ConvPlan:
    """The fastest stored plan of the problem's bucket, which is measured now if there is none."""
    problem, options = untuned.problem, untuned.options
    has_no_rival = not problem.device.capability or options.algorithm == "vendor"
    if has_no_rival or untuned.algorithm == NO_ALGORITHM:
        return untuned
    store, name = store_for(problem.device), bucket(problem, options)
    stored = store.get(name)
    fastest = best_of(stored, problem, options)
    if fastest or not may_measure:
        return fastest or replace(untuned, trials=stored)
    with _lock:
        if fastest := best_of(store.get(name), problem, options):  # from the lock's last holder
            return fastest
        trials, mishaps = _searched(untuned)
        trials = _ranked(trials, name)
        fastest = best_of(trials, problem, options)
        if fastest is None and trials:
            faults = "".join(f"\n  {trial.algorithm} {trial.fault}" for trial in trials)
            raise RuntimeError(f"No algorithm gives the right result for {name}:{faults}")
        if mishaps:
            outcome = "uses the best that it found" if fastest else "runs untuned"
            text = f"convolt could not finish tuning {name}, and {outcome}: {mishaps[0]}"
            warnings.warn(text, UnstoredWarning, stacklevel=1)
        if fastest:
            (store.remember if mishaps else store.put)(name, tuple(trials))
    return fastest or untuned


def rivals_of(untuned: ConvPlan) -> list[str]:
    """The algorithms that are worth timing, the untuned one first. They may not apply."""
    problem, options = untuned.problem, untuned.options
    skipped = {"col2im"}  # which is `im2col` by another name
    if problem.macs > _MOST_DIRECT_MACS:
        skipped.add("direct")
    if problem.computes is Pass.WEIGHT_GRAD or problem.result.numel > _MOST_SPLIT_RESULTS:
        skipped.add("split_k")  # whose weight gradient is that of `implicit_gemm`
    others = () if options.algorithm else preference(problem, options)
    return [*dict.fromkeys([untuned.algorithm, *(name for name in others if name not in skipped)])]


def candidates(untuned: ConvPlan) -> list[ConvPlan]:
    """Algorithms take turns, so a short budget reaches them all."""
    offers = [
        itertools.islice(offered(name, untuned.problem, untuned.options), _MOST_CONFIGS)
        for name in rivals_of(untuned)
    ]
    return [each for turn in itertools.zip_longest(*offers) for each in turn if each]


def _searched(untuned: ConvPlan) -> Search:
    seconds, problem = budget_seconds(), untuned.problem
    found = candidates(untuned)
    if all(each.algorithm == "vendor" for each in found):
        return Search([], [])
    try:
        return run_trials(problem, found, seconds)
    except Exception as error:  # no memory for the sample, say
        return Search([], [error.with_traceback(None)])


def _ranked(trials: list[Trial], name: str) -> list[Trial]:
    """The fastest first, and failures last, each with its warning."""
    for trial in trials:
        if trial.fault:
            warnings.warn(
                f"convolt dropped {trial.algorithm} {trial.config}, which {trial.fault}, "
                f"for {name}. Please report this, with the output of `convolt info`.",
                stacklevel=1,
            )

    def score(trial: Trial) -> float:
        time = math.inf if trial.microseconds is None else trial.microseconds
        return time / _LEAST_GAIN if trial is trials[0] else time

    return sorted(trials, key=score)


def bucket(problem: ConvProblem, options: Options) -> str:
    """A name for all problems that differ from this one only by nearby batch and image sizes.

    Those round up to powers of two. Channels do not, since 96 and 128 want different tiles.
    """
    window = problem.window
    batch, _, *size = map(next_power_of_2, problem.input.shape)
    tensors = (problem.input, problem.weight, problem.output)
    terms = {name: problem.operands[name] for name in ("bias", "scale", "residual", "history")}
    parts = {
        "batch": batch,
        "size": _joined(*size),
        "weight": _joined(*problem.weight.shape),
        "groups": problem.groups,
        "stride": _joined(*window.stride),
        "dilation": _joined(*window.dilation),
        "before": _joined(*window.before),
        "after": _joined(*window.after),
        "mode": _joined(*window.mode),
        "flip": window.flip,
        "dtype": "tf32" if problem.tf32 else problem.dtype,
        "result": problem.result.dtype,
        "order": _joined(*(_order(each) for each in tensors)),
        **{name: each and _term(each) for name, each in terms.items()},
        "norm": problem.epilogue.norm is not None,
        "activation": name_of(problem.epilogue.activation),
        "algorithm": options.algorithm,
        "no_vendor": objection_to("vendor", problem, options) is not None,
        "workspace_limit": options.workspace_limit,
    }
    named = (f"{k}={v}" for k, v in parts.items() if v is not None and v is not False)
    return " ".join([problem.computes.value, *named]).replace("torch.", "")


def _joined(*values: object) -> str:
    return ",".join(map(str, values))


def _term(operand: Operand) -> str:
    steps = enumerate(zip(operand.shape, operand.strides, strict=True))
    repeated = [f"repeats{axis}" for axis, (length, step) in steps if length > 1 and not step]
    return _joined(operand.dtype, _order(operand), *repeated)


def _order(operand: Operand) -> str:
    """Its innermost axis, and whether that is read in whole vectors."""
    axes = [axis for axis, length in enumerate(operand.shape) if length > 1]
    inner = next((axis for axis in axes if operand.strides[axis] == 1), None)
    if inner is None:
        return "strided"
    itemsize = operand.dtype.itemsize
    pitches = (operand.strides[axis] * itemsize for axis in axes if axis != inner)
    is_aligned = operand.aligned and all(pitch % ALIGNMENT == 0 for pitch in pitches)
    return ("last" if inner == 1 else "first") + ("" if is_aligned else "-unaligned")
