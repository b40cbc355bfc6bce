"""Choosing the algorithm for a problem."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.registry import ALGORITHMS
from convolt.algorithms.steps import with_epilogue
from convolt.planning import rules
from convolt.planning.bias_grad import sum_bias_grad
from convolt.planning.fallback import allow_torch
from convolt.planning.options import Options
from convolt.planning.tasks import NO_ALGORITHM
from convolt.planning.tuning.store import Trial
from convolt.problems.conv import ConvProblem, Pass
from convolt.runtime.failures import KernelError


@dataclass(frozen=True)
class Choice:
    problem: ConvProblem
    algorithm: str
    prepared: Prepared
    trials: tuple[Trial, ...] = ()  # if it was tuned

    @functools.cached_property
    def label(self) -> str:
        """Its name in the profiler."""
        return f"convolt.conv_{self.problem.computes.value} ({self.algorithm})"

    @functools.cached_property
    def vendor(self) -> "Choice":
        """Torch's way to run the same problem. Without cuDNN, it has plain kernels of its own."""
        return Choice(self.problem, "vendor", prepare("vendor", self.problem, None))


@dataclass(frozen=True)
class Verdict:
    algorithm: str
    prepared: Prepared | None  # None if it does not apply, or the options exclude it
    objection: str | None


def choose(problem: ConvProblem, options: Options) -> Choice:
    """The first algorithm, in the rules' order, to which there is no objection."""
    if has_nothing_to_sum(problem):
        return Choice(problem, NO_ALGORITHM, _with_bias_grad(problem, _without_sums(problem)))
    if options.algorithm is not None:
        verdict = judge(options.algorithm, problem, options)
        if verdict.prepared is None or verdict.objection is not None:
            raise ValueError(
                f"algorithm={options.algorithm!r} cannot run this {_title(problem)}: "
                f"{verdict.objection}. Pass algorithm=None to let convolt choose."
            )
        return Choice(problem, verdict.algorithm, verdict.prepared)

    refused = []
    for verdict in verdicts(problem, options):
        if verdict.prepared is not None and verdict.objection is None:
            return Choice(problem, verdict.algorithm, verdict.prepared)
        refused.append(verdict)
    needs = [verdict.prepared.workspace_bytes for verdict in refused if verdict.prepared]
    if needs:
        raise ValueError(
            f"workspace_limit={options.workspace_limit} is too small for this {_title(problem)}; "
            f"it needs at least {min(needs)} bytes."
        )
    if options.vendor and not options.exact_nonfinite:
        # Neither our kernels nor cuDNN can run it, but torch has plain kernels of its own.
        return Choice(problem, "vendor", prepare("vendor", problem, None))
    reasons = "".join(f"\n  {verdict.algorithm}: {verdict.objection}" for verdict in refused)
    cause, cure = "vendor=False", "vendor=True"
    if options.vendor:
        cause, cure = "exact_nonfinite=True", "exact_nonfinite=False"
    raise ValueError(
        f"{cause} leaves no algorithm for this {_title(problem)}; pass {cure}.{reasons}"
    )


def on_torch(failed: Choice, failure: KernelError, options: str) -> Choice:
    """In place of a choice whose kernels cannot be compiled or loaded."""
    problem = failed.problem
    if failed.algorithm == "vendor" or (
        Options.parse(options).exact_nonfinite and may_spread_nonfinite("vendor", problem)
    ):
        raise failure
    allow_torch(failure, options)
    return failed.vendor


def verdicts(problem: ConvProblem, options: Options) -> Iterator[Verdict]:
    return (judge(name, problem, options) for name in rules.preference(problem))


def judge(name: str, problem: ConvProblem, options: Options) -> Verdict:
    objection = objection_to(name, problem, options)
    if objection is not None:
        return Verdict(name, None, objection)
    limit = options.workspace_limit
    prepared = prepare(name, problem, ALGORITHMS[name].configs(problem)[0], limit)
    if limit is not None and prepared.workspace_bytes > limit:
        objection = f"needs {prepared.workspace_bytes} bytes, over workspace_limit={limit}"
    return Verdict(name, prepared, objection)


def objection_to(name: str, problem: ConvProblem, options: Options) -> str | None:
    """Whatever rules an algorithm out, apart from its workspace."""
    if name == "vendor" and not options.vendor:
        return "excluded by vendor=False"
    objection = ALGORITHMS[name].why_not(problem)
    if not objection and options.exact_nonfinite and may_spread_nonfinite(name, problem):
        return "may spread NaN or Inf, which exact_nonfinite=True rules out"
    return objection


def may_spread_nonfinite(name: str, problem: ConvProblem) -> bool:
    """To results that do not depend on it, as cuDNN does where it picks Winograd or an FFT."""
    return name == "vendor" and problem.device.torch_device.type == "cuda"


def has_nothing_to_sum(problem: ConvProblem) -> bool:
    tensors = (problem.input, problem.weight, problem.output)
    return problem.device.torch_device.type == "meta" or any(t.numel == 0 for t in tensors)


def prepare(name: str, problem: ConvProblem, config: Any, limit: int | None = None) -> Prepared:
    algorithm = ALGORITHMS[name]
    prepared = algorithm.prepare(problem, config)
    if prepared.sums_bias and limit is not None and prepared.workspace_bytes > limit:
        prepared = algorithm.prepare(replace(problem, bias=None), config)
    return _with_bias_grad(problem, prepared)


def _with_bias_grad(problem: ConvProblem, prepared: Prepared) -> Prepared:
    """Where a weight gradient's kernels do not sum the bias's gradient on the way, torch does."""
    if problem.computes is not Pass.WEIGHT_GRAD or not problem.bias or prepared.sums_bias:
        return prepared

    def run(input: Tensor, output: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        assert bias is not None
        sum_bias_grad(output, bias)
        return prepared.run(input, output, None, out)

    return replace(prepared, run=run, sums_bias=True)


def _without_sums(problem: ConvProblem) -> Prepared:
    result, dtype = problem.result, problem.result_dtype
    cell = (1,) * len(result.shape)

    def run(
        first: Tensor, _: Tensor, bias: Tensor | None, out: Tensor | None, *fused: Any
    ) -> Tensor:
        if out is None:
            out = first.new_empty_strided(result.shape, result.strides, dtype=dtype)
        if not fused:
            return out.zero_() if bias is None else out.copy_(bias.view(-1, *cell[2:]))
        zeros = first.new_zeros((1, result.shape[1], *cell[2:]), dtype=torch.float64)
        return out.copy_(with_epilogue(problem, zeros, bias, fused))

    return Prepared(run)


def _title(problem: ConvProblem) -> str:
    return f"{problem.computes.value.replace('_grad', ' gradient')} pass"
