"""Facts about the devices that are present."""

import functools
import importlib.util
import os

import torch

from convolt.problems.device import MEASURED_CAPABILITIES, Device
from convolt.problems.epilogue import FP8, FP8_CAPABILITY
from convolt.runtime.failures import KernelError, attempting

_OLDEST_CAPABILITY = 80  # Triton's own limit


@functools.cache
def describe(device: torch.device) -> Device:
    """Describe the device that a tensor lives on."""
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        capability = gpu.major * 10 + gpu.minor
        is_supported = has_triton and not torch.version.hip and capability >= _OLDEST_CAPABILITY
        if not (is_supported and _triton_imports()):
            return Device(device, gpu.name)
        processors = gpu.multi_processor_count
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Device(device, gpu.name, capability, processors, shared_bytes, capability >= 90)
    if device.type == "cpu" and has_triton and os.environ.get("TRITON_INTERPRET") == "1":
        # A Hopper with few processors, so that small problems still loop over several tiles.
        return Device(device, "Triton interpreter", 90, 3, 227 * 1024, True, interpreted=True)
    return Device(device, device.type)


def _triton_imports() -> bool:
    try:
        with attempting("import Triton"):
            importlib.import_module("convolt.compat.triton")
    except KernelError as failure:
        failure.warn_once()
        return False
    return True


def is_measured(device: torch.device) -> bool:
    """Whether it is a GPU of the kind to which the default choices were fitted."""
    return device.type == "cuda" and describe(device).capability in MEASURED_CAPABILITIES


# What `torch.compiler.assume_constant_result` does, without its slow import of Dynamo.
is_measured._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def has_numba() -> bool:
    """Whether it can compile. Another package may have brought one that this NumPy breaks."""
    try:
        import numba
    except ImportError:
        return False
    return not numba.config.DISABLE_JIT


def check_precision(dtype: torch.dtype, device: torch.device) -> None:
    if dtype is FP8 and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major * 10 + minor < FP8_CAPABILITY:
            raise ValueError(
                f"{torch.cuda.get_device_name(device)} has no fp8 arithmetic, which came with "
                f"compute capability {FP8_CAPABILITY / 10}; use int8 or bfloat16 on this GPU."
            )
