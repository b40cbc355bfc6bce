"""The list of algorithms, and the choice among them under a call's options."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convolt.convolution import rules
from convolt.convolution.depthwise import Depthwise
from convolt.convolution.direct import Direct
from convolt.convolution.fft import Fft
from convolt.convolution.gemm import ImplicitGemm
from convolt.convolution.im2col import Col2im, Im2col
from convolt.convolution.problem import ConvProblem
from convolt.convolution.rewrites import Banded, BlockDiagonal, Pointwise, SplitK
from convolt.convolution.steps import with_bias_grad
from convolt.convolution.strip_gemm import StripGemm
from convolt.convolution.vendor import Vendor
from convolt.convolution.winograd import Winograd
from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.epilogue import epilogue_by_torch
from convolt.core.options import Options
from convolt.core.plans import NO_ALGORITHM, Plan
from convolt.core.tuning_cache import Trial

# In the order in which they are tried once the rules' favourites have refused a problem.
_ALL: tuple[Algorithm[ConvProblem], ...] = (
    BlockDiagonal(),
    Pointwise(),
    ImplicitGemm(),
    Direct(),
    Depthwise(),
    Banded(),
    StripGemm(),
    Im2col(),  # this and the next are never faster, but their workspace shrinks to fit
    Col2im(),
    SplitK(),
    Winograd(),
    Fft(),
    Vendor(),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _ALL}
# Their errors follow the largest values nearby, not a result's own terms, so most calls name them.
TRANSFORMS = ("winograd", "fft")


@dataclass(frozen=True)
class ConvPlan(Plan[ConvProblem]):
    config: str = ""  # its name
    is_default: bool = True  # whether that is the algorithm's first
    trials: tuple[Trial, ...] = ()  # if it was tuned

    @classmethod
    def of(cls, problem: ConvProblem, options: Options, name: str, program: Program) -> "ConvPlan":
        return cls(problem, options, tuple(ALGORITHMS.values()), name, program)

    @functools.cached_property
    def label(self) -> str:
        return f"convolt.{self.problem.name} ({self.algorithm})"

    @property
    def may_fall_back(self) -> bool:
        is_ruled_out = self.options.exact_nonfinite and may_spread_nonfinite("vendor", self.problem)
        return super().may_fall_back and not is_ruled_out

    def with_operands(self, **changes: Any) -> "ConvPlan | None":
        """The same GPU kernels, if they can take these operands in place of the problem's."""
        if not self.program.launches:
            return None
        epilogue = self.problem.epilogue._replace(bias=changes.pop("bias", self.problem.bias))
        problem = replace(self.problem, epilogue=epilogue, **changes)
        return next(offered(self.algorithm, problem, self.options, only=self.config), None)

    def with_less_workspace(self) -> "ConvPlan | None":
        """The plan itself stays in the cache, since memory may be free at the next call."""
        if torch.are_deterministic_algorithms_enabled() or self._leaner is None:
            return None  # another algorithm would sum in another order
        warnings.warn(
            f"convolt ran out of memory in {self.algorithm}, whose workspace is "
            f"{self.program.workspace_bytes:,} bytes. It tries {self._leaner.algorithm}, which "
            "needs less but may be much slower.",
            stacklevel=1,
        )
        return self._leaner

    @functools.cached_property
    def _leaner(self) -> "ConvPlan | None":
        if (limit := self.program.workspace_bytes - 1) < 0:
            return None
        problem = replace(self.problem, workspace_limit=limit)
        options = replace(self.options, workspace_limit=limit)
        if tried := best_of(self.trials, problem, options):
            return tried
        faulty = {trial.algorithm for trial in self.trials if trial.fault}
        for name in [options.algorithm] if options.algorithm else preference(problem, options):
            plan, objection = _judge(name, problem, options)
            if plan and not objection and name not in faulty:
                return replace(plan, trials=self.trials)
        return None

    def verdicts(self) -> dict[str, str]:
        found = {}
        for name in preference(self.problem, self.options):
            plan, objection = _judge(name, self.problem, self.options)
            text = self.verdict(name, objection)
            if plan and not objection and name != self.algorithm:
                text += f"; workspace {plan.program.workspace_bytes:,} bytes"
            own = [trial for trial in self.trials if trial.algorithm == name]
            if times := [trial.microseconds for trial in own if trial.microseconds is not None]:
                text += f"; timed at {min(times):,.1f} us, the best of {len(times)}"
            text += "".join(f"; dropped one that {trial.fault}" for trial in own if trial.fault)
            spreads = may_spread_nonfinite(name, self.problem) and not objection
            found[name] = text + "; may spread NaN or Inf" * spreads
        return found


def preference(problem: ConvProblem, options: Options) -> tuple[str, ...]:
    """Every algorithm's name, the likely fastest first, whether or not it applies."""
    return tuple(dict.fromkeys((*rules.favourites(problem, options.host_bound), *ALGORITHMS)))


def leader(problem: ConvProblem, options: Options) -> str:
    """The algorithm that `choose` will most likely take."""
    names = (name for name in preference(problem, options) if options.vendor or name != "vendor")
    return options.algorithm or next(names)


def choose(problem: ConvProblem, options: Options) -> ConvPlan:
    """The first algorithm, in the rules' order, to which there is no objection."""
    if problem.is_empty:
        return ConvPlan.of(problem, options, NO_ALGORITHM, _epilogue_of_zeros(problem))
    objections, needs = {}, []
    for name in [options.algorithm] if options.algorithm else preference(problem, options):
        plan, objections[name] = _judge(name, problem, options)
        if plan and not objections[name]:
            return plan
        needs += [plan.program.workspace_bytes] if plan else []

    title = f"{problem.computes.value.replace('_grad', ' gradient')} pass"
    if options.algorithm:
        raise ValueError(
            f"algorithm={options.algorithm!r} cannot run this {title}: "
            f"{objections[options.algorithm]}. Pass algorithm=None to let convolt choose."
        )
    if needs:
        raise ValueError(
            f"workspace_limit={options.workspace_limit} is too small for this {title}; "
            f"it needs at least {min(needs)} bytes."
        )
    if options.vendor and not options.exact_nonfinite:
        # Neither our kernels nor cuDNN can run it, but torch has plain kernels of its own.
        return ConvPlan.of(problem, options, "vendor", ALGORITHMS["vendor"].prepare(problem, None))
    reasons = "".join(f"\n  {name}: {objection}" for name, objection in objections.items())
    cause, cure = "vendor=False", "vendor=True"
    if options.vendor:
        cause, cure = "exact_nonfinite=True", "exact_nonfinite=False"
    raise ValueError(f"{cause} leaves no algorithm for this {title}; pass {cure}.{reasons}")


def offered(
    name: str, problem: ConvProblem, options: Options, only: str | None = None
) -> Iterator[ConvPlan]:
    """A plan for each config that the options allow, or for the one that is named `only`."""
    if name not in ALGORITHMS or objection_to(name, problem, options) is not None:
        return
    limit = options.workspace_limit
    for plan in _plans(name, problem, options, only):
        if limit is None or plan.program.workspace_bytes <= limit:
            yield plan


def best_of(trials: Sequence[Trial], problem: ConvProblem, options: Options) -> ConvPlan | None:
    """The first right one that applies. Another size of the bucket may offer other tiles."""
    faulty = {(trial.algorithm, trial.config) for trial in trials if trial.fault}
    for trial in trials:
        if trial.fault:
            continue
        matches = offered(trial.algorithm, problem, options, only=trial.config)
        stand_ins = offered(trial.algorithm, problem, options) if trial.is_default else ()
        match = next(itertools.chain(matches, stand_ins), None)
        if match and (match.algorithm, match.config) not in faulty:
            return replace(match, trials=tuple(trials))
    return None


def objection_to(name: str, problem: ConvProblem, options: Options) -> str | None:
    """Whatever rules an algorithm out, apart from its workspace."""
    if name == "vendor" and not options.vendor:
        return "excluded by vendor=False"
    objection = ALGORITHMS[name].why_not(problem)
    needs_no_name = name == "winograd" and rules.is_safe_for_winograd(problem)
    if not (objection or needs_no_name) and name in TRANSFORMS and options.algorithm != name:
        return f"rounds more than the definition, so it runs here only under algorithm={name!r}"
    if not objection and options.exact_nonfinite and may_spread_nonfinite(name, problem):
        return "may spread NaN or Inf, which exact_nonfinite=True rules out"
    return objection


def may_spread_nonfinite(name: str, problem: ConvProblem) -> bool:
    """To results that do not depend on it, as cuDNN does where it picks Winograd or an FFT."""
    return name == "vendor" and problem.device.torch_device.type == "cuda"


def _judge(name: str, problem: ConvProblem, options: Options) -> tuple[ConvPlan | None, str | None]:
    """The plan of its first config, if that exists, and any objection."""
    if objection := objection_to(name, problem, options):
        return None, objection
    plan, limit = next(_plans(name, problem, options)), options.workspace_limit
    if limit is not None and plan.program.workspace_bytes > limit:
        objection = f"needs {plan.program.workspace_bytes} bytes, over workspace_limit={limit}"
    return plan, objection


def _plans(
    name: str, problem: ConvProblem, options: Options, only: str | None = None
) -> Iterator[ConvPlan]:
    for index, config in enumerate(ALGORITHMS[name].configs(problem)):
        if only in (None, label := config.name if config else ""):
            plan = ConvPlan.of(problem, options, name, ALGORITHMS[name].prepare(problem, config))
            yield replace(plan, config=label, is_default=index == 0)


def _epilogue_of_zeros(problem: ConvProblem) -> Program:
    result = problem.result
    shape = (1, result.shape[1], *[1] * problem.window.rank)

    def fill(first: Tensor, second: Tensor, out: Tensor, history: Any, *terms: Any) -> None:
        epilogue = problem.epilogue.with_terms(terms)
        if problem.has_epilogue:
            zeros = first.new_zeros(shape, dtype=torch.float64)
            out.copy_(epilogue_by_torch(zeros, epilogue, result.dtype))
        elif epilogue.bias is None:
            out.zero_()
        else:
            out.copy_(epilogue.bias.view(shape))

    return Program(with_bias_grad(problem, allocating(problem, fill)))
