"""Running a benchmark: compile ahead, check each result, then time it."""

import contextlib
import datetime
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import convolt
from convolt.core.devices import describe, library_versions
from convolt.core.failures import KernelError
from convolt.runtime.compiler import KernelBuild, compile_in_parallel
from convolt.runtime.timing import Timer, launch_time, peak_bytes
from convolt.tools.bench import layers
from convolt.tools.bench.blur_cases import BlurCases
from convolt.tools.bench.case import Case, Ceilings, LayerCases
from convolt.tools.bench.causal_cases import CausalCases
from convolt.tools.bench.conv_cases import (
    ConvCases,
    DeformCases,
    LayoutCases,
    PatchCases,
    PoolCases,
)
from convolt.tools.bench.layers import (
    BenchLayer,
    BlurLayer,
    CausalLayer,
    ConvLayer,
    DeformLayer,
    NdimageLayer,
    NormLayer,
    WindowLayer,
)
from convolt.tools.bench.ndimage_cases import NdimageCases
from convolt.tools.bench.norm_cases import NormCases
from convolt.tools.bench.results import BenchReport, LayerResult, Measurement
from convolt.tools.bench.switches import convolutions_use_tf32, switched

# Some other libraries take seconds, and one such run says enough.
_PEER_PATIENCE_MS = 200


@dataclass(frozen=True)
class RunSettings:
    device: torch.device
    dtype: str | None = None  # overrides each layer's own
    algorithm: str | None = None
    vendor: bool = True
    passes: tuple[str, ...] = layers.CONV_PASSES  # of convolutions, or of models
    orders: tuple[str, ...] = layers.ORDERS
    budget_ms: float = 25.0
    shrink: int | None = None  # the most elements of a tensor, in units of 2**20
    photos: tuple[str, ...] = ()  # files to blur in place of the usual photo
    fast_search: bool = False  # of models: cuDNN and Inductor try fewer kernels

    @property
    def usual_dtype(self) -> str:
        return "bfloat16" if self.device.type == "cuda" else "float32"

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        with (
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
            switched(torch.backends.cudnn, "benchmark", True),
            convolt.options(algorithm=self.algorithm, vendor=self.vendor),
            switched(KernelError, "warn_once", _refuse_fallback),
        ):
            yield


def _refuse_fallback(failure: KernelError) -> None:
    """Torch's time would stand under the name of our algorithm."""
    raise failure


class Runner:
    """Of layers or models. A case's fault is recorded in its measurement, and the others run."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._environment = {
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "device": describe(settings.device).name,
            "threads": torch.get_num_threads(),
            "python": platform.python_version(),
            **library_versions(settings.device),
            "tf32": convolutions_use_tf32(settings.device),
        }

    def report(self, results: list[LayerResult]) -> BenchReport:
        settings = asdict(self._settings) | {"device": str(self._settings.device)}
        return BenchReport(self._environment, settings, results)


def reason_of(fault: Exception) -> str:
    return f"{type(fault).__name__}: {fault}"


def cases_of(
    layer: BenchLayer, dtype: torch.dtype, device: torch.device, photos: Sequence[str] = ()
) -> LayerCases[Any]:
    if isinstance(layer, BlurLayer):
        return BlurCases(layer, dtype, device, photos)
    if isinstance(layer, WindowLayer):
        return (PatchCases if layer.op == "unfold" else PoolCases)(layer, dtype, device)
    if isinstance(layer, NormLayer):
        return NormCases(layer, dtype, device)
    if isinstance(layer, CausalLayer):
        return CausalCases(layer, dtype, device)
    if isinstance(layer, NdimageLayer):
        return NdimageCases(layer, dtype, device)
    if isinstance(layer, DeformLayer):
        return DeformCases(layer, dtype, device)
    if isinstance(layer, ConvLayer):
        return ConvCases(layer, dtype, device)
    return LayoutCases(layer, dtype, device)


class LayerRunner(Runner):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._timer = Timer(settings.device, settings.budget_ms)
        self._ceilings = Ceilings(settings.device, self._timer)

    def compile(
        self, works: Sequence[BenchLayer], on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        with self._settings.conditions():
            builds = [build for work in works for build in self.builds(work)]
        compile_in_parallel(builds, on_progress)

    def builds(self, work: BenchLayer) -> list[KernelBuild]:
        """The kernels that `run` would launch."""
        layer = self._as_run(work)
        cases, builds = self._cases(layer), list[KernelBuild]()
        for pass_name, order in self._wanted(layer):
            with contextlib.suppress(Exception):  # `run` meets it again, and records it
                builds += cases.builds(pass_name, order)
        return builds

    def run(self, work: BenchLayer) -> LayerResult:
        layer = self._as_run(work)
        cases = self._cases(layer)
        with self._settings.conditions():
            measurements = [self._measure(cases, *each) for each in self._wanted(layer)]
        definition = asdict(layer)
        identity = {key: definition.pop(key) for key in ("name", "family", "op", "dtype")}
        return LayerResult(**identity, definition=definition, measurements=measurements)

    def report(self, results: list[LayerResult]) -> BenchReport:
        copy_speed, rates = self._ceilings.copy_bytes_per_us, self._ceilings.flops_per_us
        ceilings = {
            "copy_gb_per_s": copy_speed and copy_speed / 1e3,
            "tflop_per_s": {
                name: rates[t] / 1e6 for name, t in layers.DTYPES.items() if t in rates
            },
        }
        report = super().report(results)
        return replace(report, environment=report.environment | ceilings)

    def _as_run(self, layer: BenchLayer) -> BenchLayer:
        settings = self._settings
        layer = replace(layer, dtype=settings.dtype or layer.dtype or settings.usual_dtype)
        return layer.shrunk(settings.shrink) if settings.shrink else layer

    def _cases(self, layer: BenchLayer) -> LayerCases[Any]:
        settings = self._settings
        return cases_of(layer, layers.DTYPES[str(layer.dtype)], settings.device, settings.photos)

    def _wanted(self, layer: BenchLayer) -> list[tuple[str, str]]:
        passes, orders = self._settings.passes, self._settings.orders
        return [
            (name, order)
            for name, order in layer.cases
            if not isinstance(layer, ConvLayer | WindowLayer | NormLayer | CausalLayer)
            or (order in orders and (name in passes or name not in layers.CONV_PASSES))
        ]

    def _measure(self, cases: LayerCases[Any], pass_name: str, order: str) -> Measurement:
        found = Measurement(pass_name, order)
        try:
            case = cases.case(pass_name, order)
            found = replace(found, algorithm=case.algorithm, tolerance=case.tolerance)
            found = _checked(found, case, cases.dtype)
            return found if found.failure else self._timed(found, case)
        except Exception as fault:
            return replace(found, failure=reason_of(fault))

    def _timed(self, found: Measurement, case: Case) -> Measurement:
        device, floor_us = self._settings.device, case.floor_us(self._timer, self._ceilings)
        ours, *theirs = self._timer.side_by_side([c for c in (case.convolt, case.torch) if c])
        found = replace(
            found,
            floor_us=floor_us,
            convolt_us=ours,
            torch_us=theirs[0] if theirs else None,
            uniform_us=self._timer(case.uniform) if case.uniform else None,
            host_us=launch_time(case.convolt, device),
            convolt_peak_bytes=peak_bytes(case.convolt, device),
            torch_peak_bytes=peak_bytes(case.torch, device) if case.torch else None,
        )
        for name, set_up in case.peers.items():
            try:
                found.peer_us[name] = self._timer(set_up(), _PEER_PATIENCE_MS)
            except ModuleNotFoundError as fault:
                found.peer_failures[name] = f"{fault.name} is not installed"
            except Exception as fault:
                found.peer_failures[name] = reason_of(fault)
        return found


def _tensors(result: Tensor | list[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _poison(result: Tensor | list[Tensor]) -> None:
    for tensor in _tensors(result):
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)


def _checked(found: Measurement, case: Case, dtype: torch.dtype) -> Measurement:
    # PyTorch goes first because it keeps the first cuDNN plan that it makes for a shape, and the
    # oracle's is made without a search. Its result stays alive so that ours cannot inherit it.
    _theirs = case.torch and case.torch()
    # Poison the memory that the next result will get, so that a tile left unwritten shows.
    _poison(case.convolt())
    result = case.convolt()
    tensors = _tensors(result)
    result_bytes = sum(tensor.nbytes for tensor in tensors)
    found = replace(found, operand_bytes=case.operand_bytes, result_bytes=result_bytes)
    if tensors[0].dtype != dtype:
        return replace(found, failure=f"Wrong result: {tensors[0].dtype} for {dtype}.")
    return found.judged(case.error(result), case.tolerance)
