"""What the runner needs of each operator, and the floor that a device puts under its time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

import convolt
from convolt.plans import CallPlan
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.timing import Timer
from convolt.tools.bench.operands import empty, randomize
from convolt.tools.bench.switches import convolutions_use_tf32, switched

Layer = TypeVar("Layer")


class Ceilings:
    """The device's speeds of copying and of matmul, each measured when it is first needed."""

    def __init__(self, device: torch.device, timer: Timer) -> None:
        self._device = device
        self._timer = timer
        self.copy_bytes_per_us: float | None = None  # read plus written
        self.flops_per_us: dict[torch.dtype, float] = {}

    def floor_us(self, moved_bytes: int, flops: int, dtype: torch.dtype) -> float:
        if self.copy_bytes_per_us is None:
            size = 2**30 if self._device.type == "cuda" else 2**26  # far more than any cache
            self.copy_bytes_per_us = 2 * size / self.copy_us(size)
        if dtype not in self.flops_per_us:
            self.flops_per_us[dtype] = self._matmul_speed(dtype)
        return max(moved_bytes / self.copy_bytes_per_us, flops / self.flops_per_us[dtype])

    def copy_us(self, size: int) -> float:
        """The time to copy this many bytes, into memory that is already mapped."""
        source = randomize(torch.empty(math.ceil(size / 4), device=self._device))
        target = torch.empty_like(source)
        return self._timer(lambda: target.copy_(source))

    def _matmul_speed(self, dtype: torch.dtype) -> float:
        size = 16384 // max(dtype.itemsize, 2) if self._device.type == "cuda" else 512
        left, right, out = (
            randomize(torch.empty(size, size, dtype=dtype, device=self._device), seed)
            for seed in range(3)
        )
        # The matmul may use the tensor cores exactly when a convolution may.
        precision = "tf32" if convolutions_use_tf32(self._device) else "ieee"
        with switched(torch.backends.cuda.matmul, "fp32_precision", precision):
            return 2 * size**3 / self._timer(lambda: torch.mm(left, right.T, out=out))


@dataclass(frozen=True)
class Case:
    """One pass in one memory order, with its operands in place."""

    algorithm: str
    convolt: Callable[[], Tensor | list[Tensor]]
    torch: Callable[[], object] | None  # None where PyTorch lacks the operator
    error: Callable[[Any], float]  # of what `convolt` returns
    tolerance: float
    operand_bytes: int
    floor_us: Callable[[Timer, Ceilings], float]
    # Each sets up another library's call, or raises the reason that it cannot.
    peers: Mapping[str, Callable[[], Callable[[], object]]] = field(default_factory=dict)
    uniform: Callable[[], object] | None = None  # a ragged batch's pixels as one tensor


@dataclass
class LayerCases(ABC, Generic[Layer]):
    """The cases of one layer. It may hold tensors that they share."""

    layer: Layer
    dtype: torch.dtype  # of operands and results
    device: torch.device

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        """The kernels that convolt would launch, if they take long to compile. Runs nothing."""
        return ()

    @abstractmethod
    def case(self, pass_name: str, order: str) -> Case: ...

    def empty(self, shape: tuple[int, ...], order: str) -> Tensor:
        return empty(shape, self.dtype, self.device, order)


def plan_of(call: functools.partial[Any]) -> CallPlan:
    return convolt.plan(call.func, *call.args, **call.keywords)
