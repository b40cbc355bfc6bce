"""Tensors in the dtype and the memory order that the CPU's deformable kernels take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from convolt.runtime.pages import prefer_huge_pages

Copy = Callable[[Tensor, Tensor], None]  # from a source to a target of its dtype, in any order


class Staging(NamedTuple):
    """Tensors keep torch's axes. One that already fits is used as it is."""

    dtype: torch.dtype
    copy: Copy

    def source(self, tensor: Tensor, *, channels_last: bool) -> Tensor:
        tensor = tensor.resolve_neg().to(self.dtype)
        staged = self.target(tensor, channels_last=channels_last)
        self.deliver(tensor, staged)
        return staged

    def target(self, result: Tensor, *, channels_last: bool) -> Tensor:
        """To be written, and then delivered to the result."""
        ordered = result.movedim(1, -1) if channels_last else result
        if result.dtype is self.dtype and ordered.is_contiguous():
            return result
        staged = self.empty(result, *ordered.shape)
        return staged.movedim(-1, 1) if channels_last else staged

    def partials(self, result: Tensor, count: int) -> Tensor:
        """A contiguous stack of terms, to be written and then delivered as their sum."""
        if count == 1:
            return self.target(result, channels_last=False)[None]
        return self.empty(result, count, *result.shape)

    def empty(self, like: Tensor, *shape: int) -> Tensor:
        tensor = like.new_empty(shape, dtype=self.dtype)
        prefer_huge_pages(tensor, tensor.nbytes)
        return tensor

    def deliver(self, source: Tensor, target: Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            self.copy(source.to(target.dtype), target)

    def deliver_sum(self, partials: Tensor, target: Tensor) -> None:
        """Adds in turn, since the order of torch's `sum` may depend on the number of threads."""
        total, *others = partials.unbind()
        for term in others:
            total.add_(term)
        self.deliver(total, target)
