"""The ways to run a problem that are worth a trial."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from convolt.algorithms.base import Prepared
from convolt.algorithms.registry import ALGORITHMS
from convolt.planning import rules
from convolt.planning.choice import objection_to, prepare
from convolt.planning.options import Options
from convolt.problems.conv import ConvProblem

_MOST_CONFIGS = 8  # of one algorithm, in the order of its model of time
# `direct` wins only where launches outweigh the work, and one large run could outlast the budget.
_MOST_DIRECT_PRODUCTS = 2**26


@dataclass(frozen=True)
class Candidate:
    algorithm: str
    config: str
    is_default: bool
    prepared: Prepared


def candidates(problem: ConvProblem, options: Options, untuned: str) -> list[Candidate]:
    """The untuned algorithm first. Algorithms take turns, so a short budget reaches them all."""
    skipped = {"col2im"}  # which is `im2col` by another name
    if problem.products > _MOST_DIRECT_PRODUCTS:
        skipped.add("direct")
    others = () if options.algorithm else rules.preference(problem)
    names = dict.fromkeys([untuned, *(name for name in others if name not in skipped)])
    offers = [itertools.islice(offered(name, problem, options), _MOST_CONFIGS) for name in names]
    return [each for turn in itertools.zip_longest(*offers) for each in turn if each]


def offered(
    name: str, problem: ConvProblem, options: Options, only: str | None = None
) -> Iterator[Candidate]:
    """An algorithm's configurations that the options allow, or the one that is named `only`."""
    if name not in ALGORITHMS or objection_to(name, problem, options) is not None:
        return
    limit = options.workspace_limit
    for index, config in enumerate(ALGORITHMS[name].configs(problem)):
        if only in (None, repr(config)):
            prepared = prepare(name, problem, config, limit)
            if limit is None or prepared.workspace_bytes <= limit:
                yield Candidate(name, repr(config), index == 0, prepared)
