"""Convolution by its definition, without tensor cores."""

from convolt.convolution import cpu
from convolt.convolution.layer import record_layer, why_no_kernels
from convolt.convolution.problem import ConvProblem
from convolt.core.algorithm import Algorithm, Program


class Direct(Algorithm[ConvProblem]):
    """Runs every problem; on a GPU, in one launch and with no workspace."""

    name = "direct"

    def why_not(self, problem: ConvProblem) -> str | None:
        return cpu.why_not(problem) if cpu.runs_on_cpu(problem) else why_no_kernels(problem)

    def prepare(self, problem: ConvProblem, config: None) -> Program:
        if cpu.runs_on_cpu(problem):
            return cpu.prepare(problem)
        from convolt.convolution.direct.gpu import lower

        return record_layer(problem, lower)
