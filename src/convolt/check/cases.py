"""What a check is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from convolt.problems.epilogue import FP8
from convolt.runtime.compiler import KernelBuild

# The largest `worst_error` of a right result: twice its rounding, or what long sums gather.
TOLERANCES = {
    FP8: 2**-3,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-9,
    torch.float32: 2**-14,
    torch.float64: 2**-40,
}


@dataclass(frozen=True)
class Probe:
    """One way to compute a case."""

    route: str  # a convolution's algorithm, or another operator's name
    config: str
    fault: Callable[[], str | None]  # runs it, and says what is wrong, if anything
    builds: tuple[KernelBuild, ...] = ()


@dataclass(frozen=True)
class Case:
    """It holds no tensor until a probe runs, and lets go of them with the case."""

    title: str
    probes: Sequence[Probe]
