"""Making a whole algorithm of a pass that knows only real floats, a bias and equal zero padding.

Borders are copied in slices, not gathered by index: the adjoint then needs no atomics, and neither
direction has a limit on the width or on the number of samples.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convolt.convolution.problem import ConvProblem, Pass
from convolt.core.algorithm import Runner
from convolt.core.epilogue import epilogue_by_torch, working_dtype
from convolt.core.torch_ops import BorderRun, border_runs, sum_bias_grad
from convolt.core.views import Operand, same_addresses
from convolt.runtime.threads import prefer_huge_pages

# (first, second, bias) -> a result in any memory order. A fused call adds its history and the
# epilogue's other terms.
Step = Callable[..., Tensor]


class WrittenPadding:
    """Splits a window's padding into the part that torch does and the part to write out."""

    def __init__(self, problem: ConvProblem, *, leaves_zeros: bool = False) -> None:
        """`leaves_zeros` is for a pass that takes unequal zero padding too."""
        window, input = problem.window, problem.input
        shape, whole = list(input.shape), list(input.shape)
        interior = [slice(None), slice(None)]
        left_to_torch = []
        self.borders: dict[int, tuple[int, str]] = {}  # by spatial axis: pixels before, and mode
        self._runs: list[BorderRun] = []
        self._zeros: list[tuple[slice, ...]] = []
        for index, mode in enumerate(window.mode):
            axis = index + 2
            length, outputs = input.shape[axis], problem.output.shape[axis]
            before, stride, span = window.before[index], window.stride[index], window.span[index]
            after = (outputs - 1) * stride + span - before - length  # as far as is really read
            reads_border = before > 0 or after > 0
            torch_outputs = (length + 2 * before - span) // stride + 1
            is_zeros = mode == "zeros" and not (problem.history and index == 0)
            if (leaves_zeros or torch_outputs == outputs) and (is_zeros or not reads_border):
                left_to_torch.append(before)
                interior.append(slice(None))
                continue
            left_to_torch.append(0)
            self.borders[index] = before, mode
            interior.append(slice(before, before + length))
            shape[axis] = before + length + after
            whole[axis] = before + length + max(after, 0)
            if mode == "zeros":
                borders = slice(0, before), slice(before + length, whole[axis])
                outer = (slice(None),) * axis
                self._zeros += [(*outer, each) for each in borders if each.start < each.stop]
            self._runs += border_runs(axis, mode, length, before, after)

        self.left_to_torch = tuple(left_to_torch)
        self.shape = tuple(shape)  # of the tensor that torch sees
        self.is_needed = bool(self.borders)
        # Pixels past the last window are cut off late, since a border may repeat them.
        self.whole_shape, channels_last = tuple(whole), input.strides[1] < input.strides[-1]
        self._whole = Operand.dense(self.whole_shape, input.dtype, channels_last)
        self._interior = tuple(interior)
        self._is_cpu = problem.device.torch_device.type == "cpu"
        self._read = tuple([slice(0, length) for length in shape])

    def pad(self, input: Tensor, history: Tensor | None = None) -> Tensor:
        padded = input.new_empty_strided(self._whole.shape, self._whole.strides)
        if padded.is_cpu:
            prefer_huge_pages(padded, padded.nbytes)
            for border in self._zeros:
                padded[border].zero_()
        elif self._zeros:
            padded.zero_()  # in one launch
        padded[self._interior] = input
        if history is not None:
            start = self._interior[2].start
            frames = slice(start - history.shape[2], start)
            padded[(*self._interior[:2], frames, *self._interior[3:])] = history
        for run in self._runs:
            run.fill(padded)
        return self.read(padded)

    def read(self, whole: Tensor) -> Tensor:
        """The part that torch gets."""
        return whole[self._read]

    def widens_to_fold(self, dtype: torch.dtype) -> bool:
        """Whether `fold` takes a float32 copy, so that it rounds no partial sum to 16 bits."""
        return self._is_cpu and dtype.itemsize == 2 and bool(self._runs)

    def fold(self, padded: Tensor) -> Tensor:
        """Add each border pixel to its source. Overwrites `padded`."""
        if self.shape != self._whole.shape:
            whole = padded.new_empty_strided(self._whole.shape, self._whole.strides).zero_()
            whole[self._read] = padded
            padded = whole
        dtype = padded.dtype
        if self.widens_to_fold(dtype):
            padded = padded.float()
        for run in reversed(self._runs):
            run.add_to_sources(padded)
        interior = padded[self._interior]
        if not interior.is_cpu:
            return interior.clone()
        result = torch.empty_like(interior, dtype=dtype)
        prefer_huge_pages(result, result.nbytes)
        return result.copy_(interior)


def completed(
    step: Step, problem: ConvProblem, padding: WrittenPadding, dtype: torch.dtype
) -> tuple[Step, int]:
    """A step in `dtype` with torch's operators for the rest, and the bytes of their copies."""
    copied = 0
    if problem.dtype.is_complex:
        step = _by_parts(step)
    if problem.window.flip:
        step = _flipping(step, problem)
        copied += problem.weight.numel
    if padding.is_needed:
        step = _padding(step, problem, padding)
        widens = problem.computes is Pass.INPUT_GRAD and padding.widens_to_fold(dtype)
        copied += math.prod(padding.shape) * (3 if widens else 1)
    if problem.has_epilogue or dtype != problem.dtype:
        step = _with_epilogue(step, problem, dtype)
        copied += problem.result.numel
        copied += sum(each.numel for each in problem.inputs) * (dtype != problem.dtype)
    return step, copied * dtype.itemsize


def step_dtype(problem: ConvProblem) -> torch.dtype:
    """The narrowest that will do."""
    if not problem.has_epilogue:
        return problem.dtype
    return working_dtype(problem.dtype, problem.result.dtype, scaled=bool(problem.epilogue.scale))


def _by_parts(step: Step) -> Step:
    """A complex pass as four real ones."""

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
        return torch.complex(
            step(a.real, b.real, real_bias) - step(a.imag, b.imag, None),
            step(a.real, b.imag, imaginary_bias) + step(a.imag, b.real, None),
        )

    return run


def _flipping(step: Step, problem: ConvProblem) -> Step:
    taps = tuple(range(2, 2 + problem.window.rank))
    if problem.computes is Pass.WEIGHT_GRAD:
        return lambda input, output, bias: step(input, output, bias).flip(taps)
    return lambda first, weight, bias: step(first, weight.flip(taps), bias)


def _padding(step: Step, problem: ConvProblem, padding: WrittenPadding) -> Step:
    if problem.computes is not Pass.INPUT_GRAD:
        return lambda a, b, bias, history=None, *_: step(padding.pad(a, history), b, bias)
    per_channel = (-1,) + (1,) * problem.window.rank

    def run(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The bias comes last, or a border pixel would get it once for each of its images.
        result = padding.fold(step(output, weight, None))
        return result if bias is None else result.add_(bias.view(per_channel))

    return run


def _with_epilogue(step: Step, problem: ConvProblem, dtype: torch.dtype) -> Step:
    """The pass in `dtype`, and then its epilogue."""
    is_exact = problem.dtype is torch.int8
    is_unscaled = problem.epilogue.scale is None and not is_exact

    def run(first: Tensor, second: Tensor, bias: Any, history: Any = None, *terms: Any) -> Tensor:
        inner = None
        if bias is not None and bias.dtype == dtype and is_unscaled:
            inner, bias = bias, None
        sums = step(first.to(dtype), second.to(dtype), inner, *[history] * bool(problem.history))
        if is_exact:
            sums = sums.round_()  # in case the vendor went by way of a transform
        epilogue = problem.epilogue.with_terms((bias, *terms))
        return epilogue_by_torch(sums, epilogue, problem.result.dtype)

    return run


def delivering(step: Step, problem: ConvProblem) -> Runner:
    """Give the result the promised strides, with a copy only if its elements lie elsewhere."""
    shape, strides = problem.result.shape, problem.result.strides
    is_fused = problem.has_epilogue or problem.history

    def run(a: Tensor, b: Tensor, out: Any, history: Any, bias: Any, *terms: Any) -> Any:
        result = step(a, b, bias, history, *terms) if is_fused else step(a, b, bias)
        if out is None:
            found = result.stride()
            if found == strides:
                return result
            if same_addresses(shape, found, strides):
                return result.as_strided_(shape, strides)
            out = result.new_empty_strided(shape, strides)
        return out.copy_(result)

    return with_bias_grad(problem, run)


def with_bias_grad(problem: ConvProblem, run: Runner) -> Runner:
    """For a pass that does not sum the bias's gradient on the way. Torch then does."""
    if problem.computes is not Pass.WEIGHT_GRAD or problem.bias is None:
        return run

    def with_sum(input: Tensor, output: Tensor, weight: Any, _: None, bias: Any, *__: None) -> Any:
        sum_bias_grad(output, bias)
        return run(input, output, weight, None, None)

    return with_sum
