"""The one cache of plans, and the one way in which a plan is run."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import is_profiling, profiled
from convolt.core import warm
from convolt.core.algorithm import Algorithm, P, Program, allocating
from convolt.core.devices import Device, describe
from convolt.core.failures import KernelError
from convolt.core.options import Options
from convolt.core.views import ALIGNMENT, Operand

# A training step of a large network needs a few hundred plans for each input size.
CAPACITY = 8192

NO_ALGORITHM = "none"  # there is nothing to compute: a tensor is empty, or on the meta device


class Context(NamedTuple):
    """What a plan depends on, besides a call's own arguments. `warm` guards the same."""

    device: Device
    options: Options
    tf32: bool  # whether the call is in float32, and torch lets convolutions round that to TF32
    cudnn_enabled: bool
    deterministic: bool
    cudnn_deterministic: bool
    capturing: bool  # whether a CUDA graph is being captured under `tune=True`


@dataclass(frozen=True)
class Plan(Generic[P]):
    """The choice for one problem."""

    problem: P
    options: Options
    algorithms: Sequence[Algorithm[P]]  # all of the operator's; the last is torch's
    algorithm: str
    program: Program

    @functools.cached_property
    def label(self) -> str:
        return f"convolt.{self.problem.name}"

    @functools.cached_property
    def by_torch(self) -> Self:
        last = self.algorithms[-1]
        return replace(self, algorithm=last.name, program=last.prepare(self.problem, None))

    @property
    def may_fall_back(self) -> bool:
        """Whether the options let torch take over from a kernel that fails to compile or load."""
        return self.options.vendor and self.options.algorithm in (None, "vendor")

    def with_less_workspace(self) -> "Plan[P] | None":
        """What to try once memory has run out."""
        return None

    def verdicts(self) -> dict[str, str]:
        """What each algorithm makes of the problem."""
        return {
            each.name: self.verdict(each.name, each.why_not(self.problem))
            for each in self.algorithms
        }

    def verdict(self, algorithm: str, objection: str | None) -> str:
        if algorithm == self.algorithm:
            return f"chosen; workspace {self.program.workspace_bytes:,} bytes"
        return "applies" if objection is None else f"does not apply: {objection}"


T = TypeVar("T")

# (settings, context, an `Operand` or None for each tensor) -> a plan, or a call bound to its plans
Planner = Callable[..., T]


def first_that_applies(problem: P, algorithms: Sequence[Algorithm[P]], options: Options) -> Plan[P]:
    """The results of an empty problem are zeros."""
    if problem.is_empty:
        places = problem.result_places

        def clear(*tensors: Tensor | None) -> None:
            for place in places:
                if (result := tensors[place]) is not None:
                    result.zero_()

        return Plan(problem, options, algorithms, NO_ALGORITHM, Program(allocating(problem, clear)))
    chosen = next(each for each in algorithms if each.why_not(problem) is None)
    program = chosen.prepare(problem, chosen.configs(problem)[0])
    return Plan(problem, options, algorithms, chosen.name, program)


def find(planner: Planner[T], settings: Hashable, options: str, tensors: Sequence[Any]) -> T:
    """The plan for these plain tensors, which are on the device of the first. Others may be None.

    The planner runs only on a miss. Nothing that depends on a tensor's values is ever cached,
    because a write to `weight.data` leaves no trace.
    """
    first = tensors[0]
    key = [
        planner,
        settings,
        options,
        first.device,
        first.dtype is torch.float32
        and first.is_cuda
        and private.float32_precision("cuda", "conv") == "tf32",
        private.cudnn_enabled(),
        private.deterministic(),
        private.cudnn_deterministic(),
        "tune=True" in options and first.is_cuda and torch.cuda.is_current_stream_capturing(),
    ]
    for t in tensors:  # before Python 3.12, a comprehension would cost a call
        key.append(t if t is None else (t.shape, t.stride(), t.dtype, not t.data_ptr() % ALIGNMENT))
    return _cached(*key)  # type: ignore[no-any-return]


def find_ahead(
    planner: Planner[T], settings: Hashable, options: str, context: Context, operands: Sequence[Any]
) -> T:
    """`find`, within a planner, for tensors that do not exist yet."""
    key = planner, settings, options, context.device.torch_device, *context[2:]
    found: T = _cached(*key, *[each and tuple(vars(each).values()) for each in operands])
    return found


@functools.lru_cache(maxsize=CAPACITY)
def _cached(
    planner: Planner[Any], settings: Hashable, options: str, device: torch.device, *rest: Any
) -> Any:
    """The key is flat, since each level of tuples costs a look-up time."""
    count = len(Context._fields) - 2
    context = Context(describe(device), Options.parse(options), *rest[:count])
    operands = [each and Operand(tuple(each[0]), *each[1:]) for each in rest[count:]]
    return planner(settings, context, *operands)


def run(plan: Plan[Any], operands: Sequence[Any]) -> Any:
    """A kernel that cannot be compiled or loaded has written nothing, so torch can take over."""
    has_fallen_back = False
    while True:
        program = plan.program
        if program.calls_torch and private.autocast_enabled():
            with private.without_autocast():  # the dtypes are final; torch must not change them
                return run(plan, operands)
        try:
            if not is_profiling():
                return program.run(*operands)
            with profiled(plan.label, operands):
                return program.run(*operands)
        except torch.OutOfMemoryError:
            if (leaner := plan.with_less_workspace()) is None:
                raise
            plan = leaner
        except KernelError as failure:
            if has_fallen_back or not plan.may_fall_back:
                raise
            failure.warn_once()
            plan, has_fallen_back = plan.by_torch, True


def execute(
    planner: Planner[Plan[Any]], settings: Hashable, options: str, *tensors: Tensor | None
) -> Any:
    return run(find(planner, settings, options, tensors), tensors)


def forget_plans() -> None:
    _cached.cache_clear()
    warm.forget()
