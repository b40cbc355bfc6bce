"""Changing something global, such as one of torch's switches, for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from convolt.runtime.compiler import KernelBuild
from convolt.runtime.recorder import Recorder

_BACKENDS: Any = torch.backends  # whose newer switches have no annotations


@contextlib.contextmanager
def switched(backend: object, name: str, value: object) -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves the other switches as they are."""
    previous = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, previous)


def convolutions_use_tf32(device: torch.device) -> bool:
    """By the newer switch: torch refuses to read `allow_tf32` once a program has set that one."""
    return device.type == "cuda" and _BACKENDS.cudnn.conv.fp32_precision == "tf32"


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Keeps cuDNN, cuBLAS and oneDNN from rounding float32 operands."""
    cudnn, cuda, mkldnn = _BACKENDS.cudnn, _BACKENDS.cuda, _BACKENDS.mkldnn
    with contextlib.ExitStack() as stack:
        for backend in (cudnn.conv, cuda.matmul, mkldnn.conv, mkldnn.matmul):
            stack.enter_context(switched(backend, "fp32_precision", "ieee"))
        yield


@contextlib.contextmanager
def launching_nothing() -> Iterator[list[KernelBuild]]:
    """Gives the kernels that the block would have launched."""
    found: list[KernelBuild] = []

    def note(recorder: Recorder, *_: object) -> None:
        found.extend(recorder.builds)

    with switched(Recorder, "submit", note):
        yield found
