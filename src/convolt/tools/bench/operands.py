"""Tensors for a layer, made on the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from convolt.core.views import dense_strides
from convolt.tools.bench.layers import ConvLayer


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, order: str) -> Tensor:
    """An uninitialised tensor with its channels "first" or "last" in memory, in any rank."""
    strides = dense_strides(shape, order == "last")
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def reordered(tensor: Tensor, order: str) -> Tensor:
    """The same values in the given memory order, copied by PyTorch."""
    return empty(tuple(tensor.shape), tensor.dtype, tensor.device, order).copy_(tensor)


def randomize(tensor: Tensor, seed: int = 0, deviation: float = 1.0) -> Tensor:
    """Fill with random values. Zeros would hide wrong indexing, and run faster than real data."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    if tensor.is_floating_point():
        return tensor.normal_(std=deviation, generator=generator)
    return tensor.random_(generator=generator)


@dataclass(frozen=True)
class ConvOperands:
    """All that the three passes of a layer read."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    grad_output: Tensor

    @classmethod
    def empty(
        cls, layer: ConvLayer, dtype: torch.dtype, device: torch.device, order: str = "first"
    ) -> Self:
        """Uninitialised operands, which are enough for planning."""
        return cls(
            empty(layer.input, dtype, device, order),
            empty(layer.weight, dtype, device, order),
            torch.empty(layer.output[1], dtype=dtype, device=device) if layer.bias else None,
            empty(layer.output, dtype, device, order),
        )

    @classmethod
    def random(
        cls, layer: ConvLayer, dtype: torch.dtype, device: torch.device, order: str = "first"
    ) -> Self:
        """Seeded operands, with the same values in either order, that give outputs near 1."""
        operands = cls.empty(layer, dtype, device)
        macs_per_output = layer.flops / 2 / math.prod(layer.output)
        randomize(operands.input, seed=1)
        randomize(operands.weight, seed=2, deviation=macs_per_output**-0.5)
        randomize(operands.grad_output, seed=3)
        if operands.bias is not None:
            randomize(operands.bias, seed=4, deviation=0.5)
        return operands if order == "first" else operands.reordered(order)

    def reordered(self, order: str) -> Self:
        return self._map(lambda each: reordered(each, order) if each.dim() > 1 else each)

    def to(self, dtype: torch.dtype) -> Self:
        return self._map(lambda each: each.to(dtype))

    def _map(self, convert: Callable[[Tensor], Tensor]) -> Self:
        input, weight, grad_output = map(convert, (self.input, self.weight, self.grad_output))
        bias = None if self.bias is None else convert(self.bias)
        return type(self)(input, weight, bias, grad_output)
