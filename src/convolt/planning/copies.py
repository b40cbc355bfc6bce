"""Copies between memory orders."""

from torch import Tensor

from convolt.runtime.compiler import KernelBuild


def copy_into(source: Tensor, target: Tensor) -> None:
    """Copy between plain tensors of one shape, dtype and device, whatever their strides."""
    target.copy_(source)


def copy_builds(source: Tensor, target: Tensor) -> tuple[KernelBuild, ...]:
    """The kernels that `copy_into` would launch."""
    return ()
