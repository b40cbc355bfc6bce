"""The path that every operator takes: a problem, an algorithm and its config, a program."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from convolt.compat import private
from convolt.core.devices import Device
from convolt.core.views import Operand

# Takes a problem's operands in their order, and allocates each result that it is given as None.
# Like an operator of torch, it returns its one result, or a tuple of several.
Runner = Callable[..., Any]


@dataclass(frozen=True)
class Problem:
    """All that decides how a call runs. It holds no tensors, and its fields name the operands."""

    device: Device = field(kw_only=True)

    @property
    def name(self) -> str:
        """Of the operation, in the profiler."""
        raise NotImplementedError

    @property
    def operands(self) -> dict[str, Operand | None]:
        """Results included, in the order in which a program takes them. None marks one absent."""
        raise NotImplementedError

    @property
    def results(self) -> tuple[str, ...]:
        """The operands that a program returns. They overlap no other, nor themselves."""
        raise NotImplementedError

    @property
    def result_places(self) -> list[int]:
        """Where the results lie among the operands."""
        return list(map(list(self.operands).index, self.results))

    @property
    def dtype(self) -> torch.dtype:
        """Of the first operand, which is never absent."""
        return next(filter(None, self.operands.values())).dtype

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute. No algorithm is given such a problem."""
        is_meta = self.device.torch_device.type == "meta"
        return is_meta or any(each and not each.numel for each in self.operands.values())


P = TypeVar("P", bound=Problem)


class Config(Protocol):
    """One way in which an algorithm can run a problem, such as a tile shape."""

    @property
    def name(self) -> str:
        """From `config_name`."""


class Launches(Protocol):
    """Kernels that are ready to run."""

    # Picks those that `launch` takes from a program's operands and, after them, its scratch.
    pointed: Callable[[Sequence[Any]], Sequence[Any]]

    def launch(self, stream: int, ctas: int | None, *tensors: Any) -> None:
        """`ctas` replaces the recorded grids."""


Place = tuple[int, int]  # of an operand: its index among a run's tensors, and the bytes into that


class Recording(Protocol):
    """A program that only allocates its results and launches, for a script to do that itself."""

    device: Device
    scratch_bytes: int
    empty: Callable[..., Tensor]  # on the current device; takes the shape, strides and dtype

    def loaded(self) -> Launches:
        """On the current device. Raises a `KernelError`."""

    def loaded_row(self, parts: "tuple[tuple[Any, tuple[Place, ...]], ...]") -> Launches:
        """Of loaded recordings like this one, each with the places of its operands and scratch."""

    def usual_stream(self) -> int | None:
        """The current one, unless a run needs more care than `empty` and `Launches` take."""


@dataclass(frozen=True)
class Program:
    """An algorithm bound to one problem and config. Its kernels compile at the first run."""

    run: Runner
    workspace_bytes: int = 0
    builds: tuple[Any, ...] = ()  # the `KernelBuild`s that it launches, to compile ahead of time
    launches: int = 0  # of our GPU kernels in one run, where that number is fixed
    recording: Recording | None = None

    @functools.cached_property
    def calls_torch(self) -> bool:
        """Whether it may run operators of torch's, which autocast would change."""
        return self.recording is None


class Algorithm(Generic[P]):
    """A way to run problems: Triton kernels, Numba kernels or torch's operators."""

    name: str

    def why_not(self, problem: P) -> str | None:
        """The reason that this algorithm cannot run the problem, if there is one."""
        return None

    def configs(self, problem: P) -> Sequence[Config | None]:
        """The likely fastest first."""
        return (None,)

    def prepare(self, problem: P, config: Any) -> Program:
        """Do all the work that does not depend on the tensors' contents or addresses."""
        raise NotImplementedError


def config_name(**settings: object) -> str:
    """Tuning caches hold these names, so a keyword must outlive any renaming of its field.

    A setting that is off is left out, so that a new one changes no stored name.
    """
    texts = {
        key: "x".join(map(str, value)) if isinstance(value, tuple) else value
        for key, value in sorted(settings.items())
    }
    return " ".join(f"{key}={text}" for key, text in texts.items() if text)


def allocator_beside(like: Tensor) -> Callable[..., Tensor]:
    """On the device of a plain tensor. It takes the shape, the strides and the dtype."""
    if like.is_cuda and like.get_device() == private.current_device():
        return private.empty_cuda
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def empty_beside(
    like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return allocator_beside(like)(shape, strides, dtype)


def allocating(problem: Problem, fill: Callable[..., object]) -> Runner:
    """A runner around a function that is given every operand, and writes the results."""
    operands, places = list(problem.operands.values()), problem.result_places
    fresh = [
        (place, tuple(result.shape), tuple(result.strides), result.dtype)
        for place in places
        if (result := operands[place])
    ]
    results_of = operator.itemgetter(*places)

    def run(*given: Any) -> Any:
        tensors, empty = [*given], allocator_beside(given[0])
        for place, shape, strides, dtype in fresh:
            if tensors[place] is None:
                tensors[place] = empty(shape, strides, dtype)
        fill(*tensors)
        return results_of(tensors)

    return run
