"""Carrying on when a workspace cannot be allocated."""

import functools
import warnings
from dataclasses import replace

import torch

from convolt.planning.choice import Choice, choose
from convolt.planning.options import Options
from convolt.problems.conv import ConvProblem


def with_less_workspace(failed: Choice, options: str) -> Choice | None:
    """The next choice to try. The plan itself stays, since memory may be free at the next call."""
    needed = failed.prepared.workspace_bytes
    if not needed or torch.are_deterministic_algorithms_enabled():  # another sums in another order
        return None
    leaner = _within(failed.problem, options, needed - 1)
    if leaner is not None:
        warnings.warn(
            f"convolt ran out of memory in {failed.algorithm}, whose workspace is {needed:,} "
            f"bytes. It tries {leaner.algorithm}, which needs less but may be much slower.",
            stacklevel=1,
        )
    return leaner


@functools.lru_cache(maxsize=256)
def _within(problem: ConvProblem, options: str, limit: int) -> Choice | None:
    limited = replace(Options.parse(options), workspace_limit=limit)
    try:
        return choose(replace(problem, workspace_limit=limit), limited)
    except ValueError:
        return None
