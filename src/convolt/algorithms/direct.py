"""Convolution by its definition, without tensor cores."""

from collections.abc import Sequence

from convolt.algorithms import planes
from convolt.algorithms.base import Prepared
from convolt.algorithms.layer import record, why_no_kernels
from convolt.problems.conv import ConvProblem


class Direct:
    """Runs every problem; on a GPU, in one launch and with no workspace."""

    name = "direct"

    def why_not(self, problem: ConvProblem) -> str | None:
        return planes.why_not(problem) if planes.runs_on_cpu(problem) else why_no_kernels(problem)

    def configs(self, problem: ConvProblem) -> Sequence[None]:
        return (None,)

    def prepare(self, problem: ConvProblem, config: None) -> Prepared:
        if planes.runs_on_cpu(problem):
            return planes.prepare(problem)
        from convolt.algorithms.lowering.direct import lower

        return record(problem, lower)
