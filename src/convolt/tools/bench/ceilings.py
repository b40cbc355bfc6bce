"""The device's measured limits, and the floor that they put under a layer's time."""

import math

import torch

from convolt.runtime.timing import Timer
from convolt.tools.bench.operands import randomize
from convolt.tools.bench.switches import convolutions_use_tf32, switched


class Ceilings:
    """Each limit is measured when it is first needed."""

    def __init__(self, device: torch.device, timer: Timer) -> None:
        self._device = device
        self._timer = timer
        self.copy_bytes_per_us: float | None = None  # read plus written
        self.flops_per_us: dict[torch.dtype, float] = {}

    def floor_us(self, moved_bytes: int, flops: int, dtype: torch.dtype) -> float:
        if self.copy_bytes_per_us is None:
            self.copy_bytes_per_us = self._copy_speed()
        if dtype not in self.flops_per_us:
            self.flops_per_us[dtype] = self._product_speed(dtype)
        return max(moved_bytes / self.copy_bytes_per_us, flops / self.flops_per_us[dtype])

    def copy_us(self, size: int) -> float:
        """The time to copy this many bytes, into memory that is already mapped."""
        source = randomize(torch.empty(math.ceil(size / 4), device=self._device))
        target = torch.empty_like(source)
        return self._timer(lambda: target.copy_(source))

    def _copy_speed(self) -> float:
        size = 2**30 if self._device.type == "cuda" else 2**26  # far more than any cache
        return 2 * size / self.copy_us(size)

    def _product_speed(self, dtype: torch.dtype) -> float:
        size = 16384 // max(dtype.itemsize, 2) if self._device.type == "cuda" else 512
        left, right, product = (
            randomize(torch.empty(size, size, dtype=dtype, device=self._device), seed)
            for seed in range(3)
        )
        # The product may use the tensor cores exactly when a convolution may.
        precision = "tf32" if convolutions_use_tf32(self._device) else "ieee"
        with switched(torch.backends.cuda.matmul, "fp32_precision", precision):
            return 2 * size**3 / self._timer(lambda: torch.mm(left, right.T, out=product))
