"""Making a whole algorithm of a pass that knows only real floats, a bias and equal zero padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.base import Runner
from convolt.algorithms.torch_epilogue import finish, working_dtype
from convolt.algorithms.vendor_padding import WrittenPadding
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import Norm
from convolt.problems.operand import same_cells

# A `Runner`'s arguments without `out` -> a result in any memory order
Step = Callable[..., Tensor]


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
        step = _finishing(step, problem, dtype)
        copied += problem.result.numel
        copied += sum(each.numel for each in problem.operands) * (dtype != problem.dtype)
    return step, copied * dtype.itemsize


def step_dtype(problem: ConvProblem) -> torch.dtype:
    """The narrowest that will do."""
    if not problem.has_epilogue:
        return problem.dtype
    return working_dtype(problem.dtype, problem.result_dtype, scaled=bool(problem.scale))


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
        return lambda a, b, bias, *fused: step(padding.pad(a, *fused[2:3]), b, bias)
    per_channel = (-1,) + (1,) * problem.window.rank

    def run(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The bias comes last, or a border cell would get it once for each of its images.
        result = padding.fold(step(output, weight, None))
        return result if bias is None else result.add_(bias.view(per_channel))

    return run


def _finishing(step: Step, problem: ConvProblem, dtype: torch.dtype) -> Step:
    """The pass in `dtype`, and then its epilogue."""
    is_exact = problem.dtype is torch.int8

    def run(first: Tensor, second: Tensor, bias: Tensor | None, *fused: Any) -> Tensor:
        scale = fused[0] if fused else None
        inner = None
        if problem.computes is Pass.WEIGHT_GRAD:
            bias = None  # it is a gradient, which the caller sums
        if bias is not None and bias.dtype == dtype and scale is None and not is_exact:
            inner, bias = bias, None
        sums = step(first.to(dtype), second.to(dtype), inner, *(fused if problem.history else ()))
        if is_exact:
            sums = sums.round_()  # in case the vendor went by way of a transform
        return with_epilogue(problem, sums, bias, fused)

    return run


def with_epilogue(
    problem: ConvProblem, sums: Tensor, bias: Tensor | None, fused: Sequence[Any]
) -> Tensor:
    """By torch's operators. `fused` holds a `Runner`'s last arguments."""
    scale, residual = fused[:2] or (None, None)
    norm = Norm[Tensor]._make((*fused[3:], problem.norm.eps)) if problem.norm else None
    return finish(sums, bias, scale, residual, problem.activation, problem.result_dtype, norm)


def delivering(step: Step, problem: ConvProblem) -> Runner:
    """Give the result the promised strides, with a copy only if its cells lie elsewhere."""
    shape, strides = problem.result.shape, problem.result.strides
    is_fused = problem.has_epilogue or problem.history

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *fused: Any) -> Tensor:
        result = step(a, b, bias, *(fused if is_fused else ()))
        if out is None:
            found = result.stride()
            if found == strides:
                return result
            if same_cells(shape, found, strides):
                return result.as_strided_(shape, strides)
            out = result.new_empty_strided(shape, strides)
        return out.copy_(result)

    return run
