"""A case as the runner needs it: its tensors, its calls, and the floor under its time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

import convolt
from convolt.core.reference import worst_error
from convolt.core.views import dense_strides
from convolt.plans import CallPlan
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.timing import Timer
from convolt.tools.bench.layers import ConvLayer
from convolt.tools.bench.switches import convolutions_use_tf32, launching_nothing, switched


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


class DryRunCases(LayerCases[Layer]):
    """For calls of which no one plan shows all the kernels."""

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        if self.device.type != "cuda":
            return ()
        with launching_nothing() as found:
            self.case(pass_name, order).convolt()
        return tuple(found)


def plan_of(call: functools.partial[Any]) -> CallPlan:
    return convolt.plan(call.func, *call.args, **call.keywords)


def backward_call(
    result: Tensor, inputs: Sequence[Tensor], grad: Tensor
) -> Callable[[], list[Tensor]]:
    return lambda: list(torch.autograd.grad(result, inputs, grad, retain_graph=True))


def worst_of(results: Tensor | Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    results = [results] if isinstance(results, Tensor) else results
    return max(map(worst_error, map(Tensor.detach, results), expected))
