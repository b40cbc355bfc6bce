"""The algorithms that copy a tensor into other strides, or into another float dtype."""

import math
from dataclasses import dataclass

from torch import Tensor

from convolt.core.algorithm import Algorithm, Problem, Program, allocating
from convolt.core.devices import why_no_numba, why_no_triton
from convolt.core.dtypes import BITS
from convolt.core.epilogue import Epilogue
from convolt.core.options import current_options
from convolt.core.plans import Context, Plan, execute, first_that_applies
from convolt.core.views import Operand, View, dense_strides, same_addresses

_LEAST_CPU_BYTES = 1 << 20  # a smaller tensor stays in the cache, where torch copies it as fast


@dataclass(frozen=True)
class CopyProblem(Problem):
    source: Operand
    target: Operand

    name = "reorder"
    results = ("target",)

    @property
    def operands(self) -> dict[str, Operand | None]:
        return {"source": self.source, "target": self.target}

    @property
    def casts(self) -> bool:
        return self.source.dtype is not self.target.dtype


class Triton(Algorithm[CopyProblem]):
    name = "triton"

    def why_not(self, problem: CopyProblem) -> str | None:
        if problem.device.interpreted and not problem.casts:
            return "needs a real GPU"
        return why_no_triton(problem.device, problem.source.dtype, problem.target.dtype)

    def prepare(self, problem: CopyProblem, config: None) -> Program:
        from convolt.device.gpu.copy import convert, copy
        from convolt.runtime.recorder import record

        views = View.of("source", problem.source), View.of("target", problem.target)
        if problem.casts:
            return record(problem, lambda recorder, _: convert(recorder, *views, Epilogue()))
        return record(problem, lambda recorder, _: copy(recorder, *views))


class Numba(Algorithm[CopyProblem]):
    name = "numba"

    def why_not(self, problem: CopyProblem) -> str | None:
        shape, itemsize = problem.source.shape, problem.source.dtype.itemsize
        if problem.casts or problem.source.numel * itemsize < _LEAST_CPU_BYTES:
            return "is no faster than torch here"
        ends = problem.source.strides, problem.target.strides
        if len(shape) < 3 or not any(
            same_addresses(shape, first, dense_strides(shape))
            and same_addresses(shape, last, dense_strides(shape, True))
            for first, last in (ends, ends[::-1])
        ):
            return "needs tensors that are dense in opposite orders"
        if objection := why_no_numba(problem.device):
            return objection
        from convolt.memory_order.cpu import square_side

        if itemsize not in BITS or min(shape[1], math.prod(shape[2:])) < square_side(itemsize):
            return "needs channels and pixels that fill its square of registers"
        return None

    def prepare(self, problem: CopyProblem, config: None) -> Program:
        from convolt.memory_order.cpu import reorder

        return Program(allocating(problem, reorder))


class Torch(Algorithm[CopyProblem]):
    name = "torch"

    def prepare(self, problem: CopyProblem, config: None) -> Program:
        return Program(allocating(problem, lambda source, target: target.copy_(source)))


ALGORITHMS = (Triton(), Numba(), Torch())


def plan_copy(
    fresh: bool | Operand, context: Context, source: Operand, target: Operand | None
) -> Plan[CopyProblem]:
    """`fresh` describes the result of a call without a target, or says if it is channels-last."""
    if target is None:
        target = Operand.dense(source.shape, source.dtype, fresh) if type(fresh) is bool else fresh
    assert isinstance(target, Operand)
    problem = CopyProblem(source, target, device=context.device)
    return first_that_applies(problem, ALGORITHMS, context.options)


def copy_into(source: Tensor, target: Tensor | None, channels_last: bool = False) -> Tensor:
    """Between plain tensors of one shape, dtype and device. Without a target, into a dense one."""
    source = source.resolve_conj().resolve_neg()  # the kernels move bits, and would miss those
    result: Tensor = execute(plan_copy, channels_last, current_options(), source, target)
    return result
