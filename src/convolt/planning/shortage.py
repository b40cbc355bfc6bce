"""Carrying on when a workspace cannot be allocated."""

import functools
import warnings
from dataclasses import replace

import torch

from convolt.planning.choice import Choice, verdicts
from convolt.planning.options import Options
from convolt.planning.tuning.store import Trial
from convolt.planning.tuning.tuner import best_of
from convolt.problems.conv import ConvProblem


def with_less_workspace(failed: Choice, options: str) -> Choice | None:
    """The next choice to try. The plan itself stays, since memory may be free at the next call."""
    needed = failed.prepared.workspace_bytes
    if not needed or torch.are_deterministic_algorithms_enabled():  # another sums in another order
        return None
    leaner = _within(failed.problem, options, needed - 1, failed.trials)
    if leaner is not None:
        warnings.warn(
            f"convolt ran out of memory in {failed.algorithm}, whose workspace is {needed:,} "
            f"bytes. It tries {leaner.algorithm}, which needs less but may be much slower.",
            stacklevel=1,
        )
    return leaner


@functools.lru_cache(maxsize=256)
def _within(
    problem: ConvProblem, options: str, limit: int, trials: tuple[Trial, ...]
) -> Choice | None:
    problem = replace(problem, workspace_limit=limit)
    limited = replace(Options.parse(options), workspace_limit=limit)
    if tried := best_of(trials, problem, limited):
        return tried
    faulty = {trial.algorithm for trial in trials if trial.fault}
    for verdict in verdicts(problem, limited):
        name = verdict.algorithm
        is_allowed = limited.algorithm in (None, name) and name not in faulty
        if is_allowed and verdict.prepared and not verdict.objection:
            return Choice(problem, name, verdict.prepared, trials)
    return None
