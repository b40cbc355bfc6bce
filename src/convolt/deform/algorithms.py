"""One pass of a deformable convolution as a problem, and the ways to run it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from convolt.core.algorithm import Algorithm, Problem, Program, allocating
from convolt.core.devices import why_no_numba, why_no_triton
from convolt.core.geometry import Shape, Window
from convolt.core.plans import Context, Plan, first_that_applies
from convolt.core.views import INT32_LIMIT, LONGEST_AXIS, Operand, is_channels_last
from convolt.deform import torch_ops

_SOURCES = ("input", "offset", "weight", "mask")  # which both passes read
_GRADIENTS = ("input_grad", "offset_grad", "weight_grad", "mask_grad")

_MOST_GPU_PIXELS = INT32_LIMIT - 2**16  # with room for a tile's overhang
_LONGEST_CPU_AXIS = 1 << 29  # coordinates are int32, and move by offsets of up to 2**30
_FEWEST_CPU_SAMPLES = 1 << 16  # of all channels; a smaller call does not repay Numba's import


@dataclass(frozen=True)
class DeformProblem(Problem):
    """Operands have torch's axes. Results are dense; a gradient that is not wanted is None."""

    window: Window
    input: Operand
    offset: Operand
    weight: Operand
    mask: Operand | None
    bias: Operand | None = None
    output: Operand | None = None
    grad_output: Operand | None = None  # the backward pass has these five instead of those two
    input_grad: Operand | None = None
    offset_grad: Operand | None = None
    weight_grad: Operand | None = None
    mask_grad: Operand | None = None
    tf32: bool = False
    deterministic: bool = False

    @property
    def is_backward(self) -> bool:
        return self.grad_output is not None

    @property
    def name(self) -> str:
        return "deform_conv_backward" if self.is_backward else "deform_conv"

    @property
    def operands(self) -> dict[str, Operand | None]:
        names = (*_SOURCES, "grad_output" if self.is_backward else "bias", *self.results)
        return {name: getattr(self, name) for name in names}

    @property
    def results(self) -> tuple[str, ...]:
        return _GRADIENTS if self.is_backward else ("output",)

    @property
    def is_empty(self) -> bool:
        """An empty input is not enough: its padding is still sampled, and the bias added."""
        is_meta = self.device.torch_device.type == "meta"
        return is_meta or not any(r and r.numel for r in map(self.operands.get, self.results))

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def pixels(self) -> int:
        """Of the output, over the whole batch."""
        return self.offset.numel // self.offset.shape[1]

    @property
    def offset_groups(self) -> int:
        return self.offset.shape[1] // (self.taps * self.window.rank)

    @property
    def is_depthwise(self) -> bool:
        return self.weight.shape[:2] == (self.input.shape[1], 1)

    @property
    def longest_axis(self) -> int:
        """Of the input, with its padding."""
        window = self.window
        return max(map(sum, zip(window.before, self.input.shape[2:], window.after, strict=True)))


class Triton(Algorithm[DeformProblem]):
    """The input's gradient is summed with atomics, so in deterministic mode torch computes it."""

    name = "triton"

    def why_not(self, problem: DeformProblem) -> str | None:
        if not (problem.input.numel and problem.weight.numel):
            return "needs an input and a weight that are not empty"
        if problem.longest_axis >= LONGEST_AXIS or problem.pixels >= _MOST_GPU_PIXELS:
            return "counts pixels in 32 bits"
        wanted = [name for name in problem.results if problem.operands[name]]
        if problem.deterministic and wanted == ["input_grad"]:
            return "sums the input's gradient with atomics, which deterministic mode forbids"
        return why_no_triton(problem.device, *(o.dtype for o in problem.operands.values() if o))

    def prepare(self, problem: DeformProblem, config: None) -> Program:
        from convolt.deform.gpu import lower
        from convolt.runtime.recorder import record

        if not (problem.deterministic and problem.input_grad):
            return record(problem, lower)
        kernels = record(replace(problem, input_grad=None), lower)

        def fill(*tensors: Tensor | None) -> None:
            given, (input_grad, *other_grads) = tensors[:5], tensors[5:]
            kernels.run(*given, None, *other_grads)
            _backward_by_torch(problem.window, *given, input_grad, None, None, None)

        return replace(kernels, run=allocating(problem, fill), recording=None)


class Numba(Algorithm[DeformProblem]):
    name = "numba"

    def why_not(self, problem: DeformProblem) -> str | None:
        channels, *size = problem.input.shape[1:]
        if not (problem.input.numel and problem.weight.numel):
            return "needs an input and a weight that are not empty"
        if problem.longest_axis >= _LONGEST_CPU_AXIS or math.prod(size) >= INT32_LIMIT:
            return "counts pixels in 32 bits"
        if problem.pixels * problem.taps * channels < _FEWEST_CPU_SAMPLES:
            return f"needs at least {_FEWEST_CPU_SAMPLES:,} samples to repay importing Numba"
        return why_no_numba(problem.device)

    def prepare(self, problem: DeformProblem, config: None) -> Program:
        from convolt.deform import cpu

        fill: Any = cpu.backward if problem.is_backward else cpu.forward
        return Program(allocating(problem, functools.partial(fill, cpu.dims_of(problem))))


class Torch(Algorithm[DeformProblem]):
    name = "torch"

    def prepare(self, problem: DeformProblem, config: None) -> Program:
        fill = _backward_by_torch if problem.is_backward else _forward_by_torch
        return Program(allocating(problem, functools.partial(fill, problem.window)))


ALGORITHMS = (Triton(), Numba(), Torch())


def _forward_by_torch(window: Window, *tensors: Any) -> None:
    tensors[5].copy_(torch_ops.forward(window, tensors[:5]))


def _backward_by_torch(window: Window, *tensors: Any) -> None:
    grads = tensors[5:]
    found = torch_ops.backward(window, tensors[:5], [grad is not None for grad in grads])
    for grad, values in zip(grads, found, strict=True):
        if grad is not None:
            grad.copy_(values)


def output_shape(input: Sequence[int], offset: Sequence[int], weight: Sequence[int]) -> Shape:
    return (input[0], weight[0], *offset[2:])


def plan_forward(
    settings: tuple[Window, bool], context: Context, *operands: Any
) -> Plan[DeformProblem]:
    """The settings end with whether the output is channels-last."""
    (window, channels_last), (input, offset, weight, mask, bias, _) = settings, operands
    shape = output_shape(input.shape, offset.shape, weight.shape)
    output = Operand.dense(shape, input.dtype, channels_last)
    return _choose(context, window, input, offset, weight, mask, bias, output)


def plan_backward(
    settings: tuple[Window, tuple[bool, ...]], context: Context, *operands: Any
) -> Plan[DeformProblem]:
    """The settings end with which gradients are wanted. Each has its operand's memory order."""
    (window, wanted), sources = settings, operands[:4]
    grads = {
        name: Operand.dense(each.shape, each.dtype, is_channels_last(each.shape, each.strides))
        for name, each, is_wanted in zip(_GRADIENTS, sources, wanted, strict=True)
        if each and is_wanted
    }
    return _choose(context, window, *sources, grad_output=operands[4], **grads)


def _choose(context: Context, *fields: Any, **named: Any) -> Plan[DeformProblem]:
    named |= {"tf32": context.tf32, "deterministic": context.deterministic}
    problem = DeformProblem(*fields, **named, device=context.device)
    return first_that_applies(problem, ALGORITHMS, context.options)
