"""A filter as a sum of separable terms. A blur has one term, and a Laplacian one for each axis."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convolt.algorithms.filters.base import Windows


@dataclass(frozen=True, eq=False)
class Terms:
    """A window's tap `length // 2` lies on the cell that it computes.

    Taps past its length are ignored. The tensors lie both on the CPU or both with the samples.
    """

    taps: Tensor  # (terms, rows, axes, at least max(longest)); one row for all, or one a sample
    lengths: Tensor  # (terms, rows, axes), int32
    longest: tuple[int, ...]  # on each axis, no less than any length

    @classmethod
    def of_arrays(
        cls, taps: NDArray[np.floating], lengths: NDArray[np.int32], longest: tuple[int, ...]
    ) -> "Terms":
        """One term, from contiguous arrays. NumPy makes its windows in less time than torch."""
        spans = np.empty((*lengths.shape, 2), np.int32)
        spans[..., 0], spans[..., 1] = lengths, lengths >> 1
        terms = cls(torch.from_numpy(taps[None]), torch.from_numpy(lengths[None]), longest)
        windows = Windows(torch.from_numpy(taps), torch.from_numpy(spans), longest)
        vars(terms)["windows"] = (windows,)
        return terms

    @functools.cached_property
    def windows(self) -> tuple[Windows, ...]:
        return self._windows(self.taps, self.lengths >> 1)

    def along(self, kept: int) -> "Terms":
        """The same on one axis, while the others are left as they are."""
        taps, lengths, longest = self.taps.clone(), self.lengths.clone(), list(self.longest)
        for axis in range(len(longest)):
            if axis != kept:
                taps[:, :, axis], lengths[:, :, axis], longest[axis] = 1, 1, 1
        return Terms(taps, lengths, tuple(longest))

    def shifted(self, cells: tuple[int, ...]) -> tuple[Windows, ...]:
        """The windows for a target that starts this many cells before its source."""
        return self._windows(self.taps, _added(self.lengths >> 1, cells))

    def flipped(self, cells: tuple[int, ...]) -> tuple[Windows, ...]:
        """The adjoint's windows, likewise."""
        last = self.lengths - 1
        backwards = last[..., None] - torch.arange(self.taps.shape[-1], device=last.device)
        return self._windows(self.taps.gather(-1, backwards.clamp(min=0)), _added(last >> 1, cells))

    def _windows(self, taps: Tensor, before: Tensor) -> tuple[Windows, ...]:
        if taps.shape[-1] != max(self.longest):
            taps = taps[..., : max(self.longest)]
        taps, spans = taps.detach().contiguous(), torch.stack((self.lengths, before), -1)
        return tuple([Windows(taps[i], spans[i], self.longest) for i in range(taps.shape[0])])


@functools.cache
def identity(axes: int) -> Windows:
    """Windows that only copy, and cast."""
    taps = torch.ones((1, 1, axes, 1), dtype=torch.float32, device="cpu")
    return Terms(taps, taps[..., 0].int(), (1,) * axes).windows[0]


def _added(table: Tensor, cells: tuple[int, ...]) -> Tensor:
    """One axis at a time, since sending `cells` to a GPU would cost more."""
    return torch.stack([table[..., axis] + count for axis, count in enumerate(cells)], -1)
