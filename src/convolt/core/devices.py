"""What planning needs to know about a device."""

import functools
import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass

import torch

from convolt.compat import private
from convolt.core.dtypes import FP8, FP8_CAPABILITY
from convolt.core.failures import KernelError, attempting

# The GPUs on which the default choices were measured. Elsewhere the vendor is the safer guess.
MEASURED_CAPABILITIES = (90,)
CPU_LINE_BYTES = 64  # of its caches

_OLDEST_CAPABILITY = 80  # Triton's own limit


@dataclass(frozen=True)
class Device:
    """Plain facts, so that work can be planned and compiled for a GPU that is not present."""

    torch_device: torch.device
    name: str
    capability: int = 0  # 90 for sm_90; 0 where our GPU kernels cannot run
    sm_count: int = 0
    shared_bytes: int = 0  # the most shared memory that one CTA may use
    has_tma: bool = False  # the tensor memory accelerator of Hopper and later
    interpreted: bool = False  # the CPU, standing in for a GPU through Triton's interpreter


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
        sm_count = gpu.multi_processor_count
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Device(device, gpu.name, capability, sm_count, shared_bytes, capability >= 90)
    if device.type == "cpu" and has_triton and os.environ.get("TRITON_INTERPRET") == "1":
        # A Hopper with few SMs, so that small problems still loop over several tiles.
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


@private.constant_to_dynamo
def is_measured(device: torch.device) -> bool:
    """Whether it is a GPU of the kind to which the default choices were fitted."""
    return device.type == "cuda" and describe(device).capability in MEASURED_CAPABILITIES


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


def package_version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def library_versions(device: torch.device) -> dict[str, str | int | None]:
    on_gpu = device.type == "cuda"
    return {
        "convolt": package_version("convolt"),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,  # type: ignore[no-untyped-call]
    }


def why_no_triton(device: Device, *dtypes: torch.dtype) -> str | None:
    """What keeps every GPU kernel from computing in these dtypes."""
    if not device.capability:
        return f"needs Triton and an NVIDIA GPU from Ampere on, got {device.name}"
    if device.interpreted and torch.bfloat16 in dtypes:
        return "Triton's interpreter cannot compute in bfloat16"
    return None


def why_no_numba(device: Device) -> str | None:
    """Ask this last, since it imports Numba."""
    if device.torch_device.type != "cpu":
        return f"needs the CPU, got {device.torch_device}"
    return None if has_numba() else "needs Numba on the CPU: pip install 'convolt[cpu]'"
