"""Separable filters on the GPU: a launch for an image, two for a volume, whatever the batch."""

from convolt.algorithms.filters.base import Filtering
from convolt.problems.device import Device
from convolt.runtime.compiler import KernelBuild


class TritonRoute:
    name = "triton"

    def why_not(self, device: Device) -> str | None:
        if not device.capability:
            return f"needs Triton and an NVIDIA GPU from Ampere on, got {device.name}"
        return None

    def workspace_bytes(self, filtering: Filtering) -> int:
        from convolt.algorithms.filters import launches

        return launches.workspace_bytes(filtering)

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        from convolt.algorithms.filters import launches

        return launches.builds(filtering)

    def run(self, filtering: Filtering) -> None:
        from convolt.algorithms.filters import launches

        launches.run(filtering)
