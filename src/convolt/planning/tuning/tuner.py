"""The fastest way to run a problem that has been seen to be right."""

import itertools
import math
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace

from convolt.planning.choice import Choice
from convolt.planning.options import Options
from convolt.planning.tasks import NO_ALGORITHM
from convolt.planning.tuning.buckets import bucket
from convolt.planning.tuning.candidates import candidates, offered
from convolt.planning.tuning.store import Trial, store_for
from convolt.planning.tuning.trials import Search, run_trials
from convolt.problems.conv import ConvProblem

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


def tuned(untuned: Choice, options: Options, *, may_measure: bool) -> Choice:
    """The stored winner of the problem's bucket, which is measured now if there is none."""
    problem = untuned.problem
    has_no_rival = not problem.device.capability or options.algorithm == "vendor"
    if has_no_rival or untuned.algorithm == NO_ALGORITHM:
        return untuned
    store, name = store_for(problem.device), bucket(problem, options)
    stored = store.get(name)
    winner = best_of(stored, problem, options)
    if winner or not may_measure:
        return winner or replace(untuned, trials=stored)
    with _lock:
        if winner := best_of(store.get(name), problem, options):  # from the lock's last holder
            return winner
        trials, mishaps = _searched(untuned, options)
        trials = _ranked(trials, name)
        winner = best_of(trials, problem, options)
        if winner is None and trials:
            faults = "".join(f"\n  {trial.algorithm} {trial.fault}" for trial in trials)
            raise RuntimeError(f"No algorithm gives the right result for {name}:{faults}")
        if mishaps:
            outcome = "uses the best that it found" if winner else "runs untuned"
            text = f"convolt could not finish tuning {name}, and {outcome}: {mishaps[0]}"
            warnings.warn(text, UnstoredWarning, stacklevel=1)
        if winner:
            (store.remember if mishaps else store.put)(name, tuple(trials))
    return winner or untuned


def _searched(untuned: Choice, options: Options) -> Search:
    seconds, problem = budget_seconds(), untuned.problem
    found = candidates(problem, options, untuned.algorithm)
    if all(each.algorithm == "vendor" for each in found):
        return Search([], [])
    try:
        return run_trials(problem, found, seconds)
    except Exception as error:  # no memory for the sample, say
        return Search([], [error.with_traceback(None)])


def _ranked(trials: list[Trial], name: str) -> list[Trial]:
    """The winner first, and failures last, each with its warning."""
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


def best_of(trials: Sequence[Trial], problem: ConvProblem, options: Options) -> Choice | None:
    """The first right one that applies. Another size of the bucket may offer other tiles."""
    faulty = {(trial.algorithm, trial.config) for trial in trials if trial.fault}
    for trial in trials:
        if trial.fault:
            continue
        matches = offered(trial.algorithm, problem, options, only=trial.config)
        stand_ins = offered(trial.algorithm, problem, options) if trial.is_default else ()
        match = next(itertools.chain(matches, stand_ins), None)
        if match and (match.algorithm, match.config) not in faulty:
            return Choice(problem, match.algorithm, match.prepared, tuple(trials))
    return None
