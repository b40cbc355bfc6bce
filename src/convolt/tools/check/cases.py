"""What a check is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convolt.runtime.compiler import KernelBuild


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
