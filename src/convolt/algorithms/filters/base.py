"""What every way of running a separable filter is given, and provides."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from convolt.algorithms.filters.batches import Batch
from convolt.problems.device import Device

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild

# Those that every route reads and writes itself.
DTYPES = (
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
# Those that `conversions` adds.
CONVERTED_DTYPES = (torch.bool, torch.uint32, torch.int64, torch.uint64)
ALL_DTYPES = (*DTYPES, *CONVERTED_DTYPES)

_WIDE = frozenset((torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64))


def sum_dtype(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Float32 cannot tell the levels of an int32 apart."""
    return torch.float64 if source in _WIDE or target in _WIDE else torch.float32


class Windows(NamedTuple):
    """A window for each filtered axis, outermost first: in one row for all, or one a sample.

    Cell `i` of a result is the sum over `t < length` of `taps[t] * source[i + t - before]`. The
    two tensors are contiguous, and lie both on the CPU or both on the samples' device.
    """

    taps: Tensor  # (rows, axes, max(longest)), float32 or float64
    spans: Tensor  # (rows, axes, 2), int32: each window's length, at least 1, and its `before`
    longest: tuple[int, ...]  # on each axis, no less than any length


class Filtering(NamedTuple):
    """One call. Targets overlap neither the sources nor each other, and hold some cell.

    A target's filtered axes may differ in size from its source's. A sample whose source is empty
    has an empty target. Sums are kept in `sum_dtype` between the axes, and are rounded once:
    integers to nearest, with ties to even; they saturate, and NaN becomes 0.
    """

    sources: Batch
    targets: Batch
    windows: Windows
    modes: tuple[str, ...]  # of padding, on each filtered axis

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.sources.dtype, self.targets.dtype)


class Route(Protocol):
    name: str

    def why_not(self, device: Device) -> str | None:
        """The reason that this route cannot run on the device, if there is one."""

    def workspace_bytes(self, filtering: Filtering) -> int:
        """The scratch memory that `run` takes."""

    def builds(self, filtering: Filtering) -> tuple[KernelBuild, ...]:
        """The GPU kernels that `run` launches, for compiling ahead of time."""

    def run(self, filtering: Filtering) -> None:
        """Fill the targets."""
