"""What every convolution algorithm provides."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from convolt.problems.conv import ConvProblem
from convolt.runtime.compiler import KernelBuild

# (first operand, second operand, bias, out) -> result. A fused call adds scale, residual, history,
# and the terms of a norm if there is one. Without `out`, it allocates a result with the shape and
# strides of `problem.result`.
Runner = Callable[..., Tensor]


@dataclass(frozen=True)
class Prepared:
    """An algorithm bound to one problem. Kernels compile at the first run."""

    run: Runner
    workspace_bytes: int = 0
    builds: tuple[KernelBuild, ...] = ()  # what `run` launches, for compiling ahead of time
    sums_bias: bool = False  # whether a weight gradient's `run` also fills the bias's gradient


class Algorithm(Protocol):
    """No algorithm is given a problem in which any of the three tensors is empty."""

    name: str

    def why_not(self, problem: ConvProblem) -> str | None:
        """The reason that this algorithm cannot run the problem, if there is one."""

    def configs(self, problem: ConvProblem) -> Sequence[Hashable]:
        """Ways to run the problem, the likely fastest first."""

    def prepare(self, problem: ConvProblem, config: Any) -> Prepared:
        """Do all the work that does not depend on the tensors' contents or addresses."""
