"""What runs of layers and of models share."""

import contextlib
import datetime
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

import torch

import convolt
from convolt.core.devices import describe, library_versions
from convolt.runtime.compiler import KernelBuild, compile_in_parallel
from convolt.tools.bench.layers import CONV_PASSES, ORDERS
from convolt.tools.bench.results import LayerResult, Report
from convolt.tools.bench.switches import convolutions_use_tf32, switched

Work = TypeVar("Work")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: str | None = None  # overrides each layer's own
    algorithm: str | None = None
    vendor: bool = True
    passes: tuple[str, ...] = CONV_PASSES  # of convolutions, or of models
    orders: tuple[str, ...] = ORDERS
    budget_ms: float = 25.0
    shrink: int | None = None  # the most elements of a tensor, in units of 2**20
    photos: tuple[str, ...] = ()  # files to blur in place of the usual photo

    @property
    def usual_dtype(self) -> str:
        return "bfloat16" if self.device.type == "cuda" else "float32"

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        with (
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
            switched(torch.backends.cudnn, "benchmark", True),
            convolt.options(algorithm=self.algorithm, vendor=self.vendor),
        ):
            yield


class Runner(ABC, Generic[Work]):
    """A fault in one case is recorded in its measurement, and the other cases still run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._environment = _environment(settings.device)

    @abstractmethod
    def builds(self, work: Work) -> list[KernelBuild]:
        """The kernels that `run` would launch."""

    @abstractmethod
    def run(self, work: Work) -> LayerResult: ...

    def compile(
        self, works: Sequence[Work], on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        with self._settings.conditions():
            builds = [build for work in works for build in self.builds(work)]
        compile_in_parallel(builds, on_progress)

    def report(self, results: list[LayerResult]) -> Report:
        settings = asdict(self._settings) | {"device": str(self._settings.device)}
        return Report(self._environment, settings, results)


def reason_of(fault: Exception) -> str:
    return f"{type(fault).__name__}: {fault}"


def _environment(device: torch.device) -> dict[str, Any]:
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": describe(device).name,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **library_versions(device),
        "tf32": convolutions_use_tf32(device),
    }
