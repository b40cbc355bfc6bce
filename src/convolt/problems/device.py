"""What planning needs to know about a device."""

from dataclasses import dataclass

import torch

# The GPUs on which the default choices were measured. Elsewhere the vendor is the safer guess.
MEASURED_CAPABILITIES = (90,)
CPU_LINE_BYTES = 64  # of its caches


@dataclass(frozen=True)
class Device:
    """Plain facts, so that work can be planned and compiled for a GPU that is not present."""

    torch_device: torch.device
    name: str
    capability: int = 0  # 90 for sm_90; 0 where our GPU kernels cannot run
    processors: int = 0
    shared_bytes: int = 0  # the most shared memory that one program may use
    has_tma: bool = False  # the tensor memory accelerator of Hopper and later
    interpreted: bool = False  # the CPU, standing in for a GPU through Triton's interpreter
