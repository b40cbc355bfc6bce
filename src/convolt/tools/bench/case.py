"""What the runner needs of each operator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from convolt.runtime.compiler import KernelBuild
from convolt.runtime.timing import Timer
from convolt.tools.bench.ceilings import Ceilings


@dataclass(frozen=True)
class Case:
    """One pass in one memory order, with its operands in place."""

    algorithm: str
    dtype: torch.dtype  # of the result
    convolt: Callable[[], Tensor | list[Tensor]]
    torch: Callable[[], object] | None  # None where PyTorch lacks the operator
    error: Callable[[Any], float]  # of what `convolt` returns
    tolerance: float
    operand_bytes: int
    floor_us: Callable[[Timer, Ceilings], float]
    # Each sets up another library's call, or raises the reason that it cannot.
    peers: Mapping[str, Callable[[], Callable[[], object]]] = field(default_factory=dict)
    uniform: Callable[[], object] | None = None  # a ragged batch's pixels as one tensor


class Cases(Protocol):
    """The cases of one layer. It may hold tensors that they share."""

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        """The kernels that convolt would launch. Runs nothing."""

    def case(self, pass_name: str, order: str) -> Case: ...
