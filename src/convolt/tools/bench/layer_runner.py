"""Running layers: compile ahead, check each result, then time it."""

import contextlib
import math
from dataclasses import asdict, replace

from torch import Tensor

from convolt.runtime.compiler import KernelBuild
from convolt.runtime.timing import Timer, launch_time, peak_bytes
from convolt.tools.bench.case import Case, Cases
from convolt.tools.bench.cases import cases_of
from convolt.tools.bench.ceilings import Ceilings
from convolt.tools.bench.layers import (
    CONV_PASSES,
    DTYPES,
    ConvLayer,
    Layer,
    WindowLayer,
    dtype_name,
)
from convolt.tools.bench.results import LayerResult, Measurement, Report
from convolt.tools.bench.runner import Runner, Settings, reason_of

# Some other libraries take seconds, and one such run says enough.
_PEER_PATIENCE_MS = 200


class LayerRunner(Runner[Layer]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._timer = Timer(settings.device, settings.budget_ms)
        self._ceilings = Ceilings(settings.device, self._timer)

    def builds(self, work: Layer) -> list[KernelBuild]:
        layer = self._as_run(work)
        cases, builds = self._cases(layer), list[KernelBuild]()
        for pass_name, order in self._wanted(layer):
            with contextlib.suppress(Exception):  # `run` meets it again, and records it
                builds += cases.builds(pass_name, order)
        return builds

    def run(self, work: Layer) -> LayerResult:
        layer = self._as_run(work)
        cases = self._cases(layer)
        with self._settings.conditions():
            measurements = [self._measure(cases, *each) for each in self._wanted(layer)]
        definition = asdict(layer)
        identity = {key: definition.pop(key) for key in ("name", "family", "op", "dtype")}
        return LayerResult(**identity, definition=definition, measurements=measurements)

    def report(self, results: list[LayerResult]) -> Report:
        copy_speed, rates = self._ceilings.copy_bytes_per_us, self._ceilings.flops_per_us
        ceilings = {
            "copy_gb_per_s": copy_speed and copy_speed / 1e3,
            "tflop_per_s": {dtype_name(dtype): rate / 1e6 for dtype, rate in rates.items()},
        }
        report = super().report(results)
        return replace(report, environment=report.environment | ceilings)

    def _as_run(self, layer: Layer) -> Layer:
        settings = self._settings
        layer = replace(layer, dtype=settings.dtype or layer.dtype or settings.usual_dtype)
        return layer.shrunk(settings.shrink) if settings.shrink else layer

    def _cases(self, layer: Layer) -> Cases:
        settings = self._settings
        return cases_of(layer, DTYPES[str(layer.dtype)], settings.device, settings.photos)

    def _wanted(self, layer: Layer) -> list[tuple[str, str]]:
        passes, orders = self._settings.passes, self._settings.orders
        return [
            (name, order)
            for name, order in layer.cases
            if not isinstance(layer, ConvLayer | WindowLayer)
            or (order in orders and (name in passes or name not in CONV_PASSES))
        ]

    def _measure(self, cases: Cases, pass_name: str, order: str) -> Measurement:
        found = Measurement(pass_name, order)
        try:
            case = cases.case(pass_name, order)
            found = replace(found, algorithm=case.algorithm, tolerance=case.tolerance)
            found = _checked(found, case)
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


def _checked(found: Measurement, case: Case) -> Measurement:
    # PyTorch goes first because it keeps the first cuDNN plan that it makes for a shape, and the
    # oracle's is made without a search. Its result stays alive so that ours cannot inherit it.
    _theirs = case.torch and case.torch()
    # Poison the memory that the next result will get, so that a tile left unwritten shows.
    _poison(case.convolt())
    result = case.convolt()
    tensors = _tensors(result)
    result_bytes = sum(tensor.nbytes for tensor in tensors)
    found = replace(found, operand_bytes=case.operand_bytes, result_bytes=result_bytes)
    if tensors[0].dtype != case.dtype:
        return replace(found, failure=f"Wrong result: {tensors[0].dtype} for {case.dtype}.")
    return found.judged(case.error(result), case.tolerance)
