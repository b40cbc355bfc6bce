"""Dtypes that the routes have no kernels for, by way of copies in the dtype of the sums."""

from convolt.algorithms.filters.base import CONVERTED_DTYPES, Filtering, Route
from convolt.algorithms.filters.batches import Batch
from convolt.problems.device import Device
from convolt.reference.filters import rounded
from convolt.runtime.compiler import KernelBuild

_ROUNDING_COPIES = 3  # of a target's sums, which `rounded` holds at once


class Converting:
    """Another route, with a copy before or after it."""

    def __init__(self, route: Route) -> None:
        self._route, self.name = route, route.name

    def why_not(self, device: Device) -> str | None:
        return self._route.why_not(device)

    def workspace_bytes(self, filtering: Filtering) -> int:
        inner, elements = _in_sum_dtype(filtering), 0
        if inner.sources is not filtering.sources:
            elements += inner.sources.packing()[2]
        if inner.targets is not filtering.targets:
            largest = int(inner.targets.shapes.prod(1).max())
            elements += inner.targets.packing()[2] + _ROUNDING_COPIES * largest
        return elements * filtering.sum_dtype.itemsize + self._route.workspace_bytes(inner)

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        return self._route.builds(_in_sum_dtype(filtering))

    def run(self, filtering: Filtering) -> None:
        sources, targets, *_ = filtering
        inner = _in_sum_dtype(filtering)
        if inner.sources is not sources:
            for copy, source in zip(inner.sources.tensors, sources.tensors, strict=True):
                copy.copy_(source)
        self._route.run(inner)
        if inner.targets is not targets:
            for target, sums in zip(targets.tensors, inner.targets.tensors, strict=True):
                target.copy_(rounded(sums, target.dtype))


def _in_sum_dtype(filtering: Filtering) -> Filtering:
    """With empty stand-ins for the batches that need them."""

    def stand_in(batch: Batch) -> Batch:
        return batch.empty_like(filtering.sum_dtype) if batch.dtype in CONVERTED_DTYPES else batch

    sources, targets, *_ = filtering
    return filtering._replace(sources=stand_in(sources), targets=stand_in(targets))
