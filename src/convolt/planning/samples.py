"""Seeded tensors for a problem, on which an algorithm can be checked and timed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.torch_epilogue import rounded
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FLOATS
from convolt.problems.operand import Operand
from convolt.reference.errors import worst_error
from convolt.runtime.guarded import Guarded

_INTEGER_DEVIATION = 3.0  # small, so that the longest sums still fit float16
_INT8_RESULT_DEVIATION = 16.0  # many levels, and little saturation


class Sample:
    """Has the problem's strides and alignments. It draws nothing from torch's own generators."""

    def __init__(self, problem: ConvProblem, drawn_as: torch.dtype, seed: int = 0) -> None:
        """Values have no more bits than `drawn_as` holds."""
        self._problem, self._drawn_as = problem, drawn_as
        self._device = problem.device.torch_device
        self._generator = torch.Generator(self._device).manual_seed(seed)

        terms = max(problem.products / problem.result.numel, 1)
        wanted = _INT8_RESULT_DEVIATION if problem.result_dtype is torch.int8 else 1.0
        is_integer = problem.dtype is torch.int8
        deviation = _INTEGER_DEVIATION if is_integer else (wanted**2 / terms) ** 0.25
        sums = deviation**2 * terms**0.5
        self._typical = wanted if problem.scale else min(sums, wanted)

        # The repeats in an expanded gradient never cancel, and their sum could overflow float16.
        shift = _repeats(problem.output) ** 0.5 if problem.computes is Pass.WEIGHT_GRAD else 1
        self.first = self._drawn(problem.operands[0], deviation * shift)
        self.second = self._drawn(problem.operands[1], deviation / shift)
        # A scale near 0 would hide the sums.
        self.scale = problem.scale and self._drawn(problem.scale, wanted / sums / 8, wanted / sums)
        self.residual = problem.residual and self._drawn(problem.residual, wanted)
        self.history = problem.history and self._drawn(problem.history, deviation)
        # Terms near 1 suit a variance, and leave the sums at their scale.
        norm = problem.norm
        self.norm = norm.map(lambda term: self._drawn(term, 0.1, 1.0)) if norm else None
        self._results = [Guarded(problem.result, problem.result_dtype, self._device)]
        if problem.bias and problem.computes is Pass.WEIGHT_GRAD:
            self._results.append(Guarded(problem.bias, problem.dtype, self._device))
            self.bias: Tensor | None = self._results[1].tensor
        else:
            self.bias = problem.bias and self._drawn(problem.bias, wanted)

    @property
    def fused(self) -> tuple[Tensor | None, ...]:
        """A runner's last arguments."""
        is_fused = self._problem.has_epilogue or self._problem.history
        norm = self.norm.terms if self.norm else ()
        return (self.scale, self.residual, self.history, *norm) if is_fused else ()

    def run(self, prepared: Prepared, out: Tensor | None = None) -> None:
        prepared.run(self.first, self.second, self.bias, out, *self.fused)

    def fault(self, prepared: Prepared, expected: Sequence[Tensor], tolerance: float) -> str | None:
        """What is wrong with a run, if anything.

        `expected` holds the unrounded result, and then any gradient of the bias.
        """
        try:
            self.run(prepared, self._results[0].tensor)
            pairs = zip(self._results, expected, strict=True)
            error = max(self._error(result.tensor, values) for result, values in pairs)
        finally:
            intact = [result.wipe() for result in self._results]
        if not all(intact):
            return "wrote outside its result"
        return f"is off by {error:.2g}, over {tolerance:.2g}" if error > tolerance else None

    def _error(self, result: Tensor, expected: Tensor) -> float:
        if result.dtype not in FLOATS:
            expected = rounded(expected, result.dtype).to(expected.dtype)
        # Sums that differ in their last bit may round to neighbouring integers.
        is_exact = self._problem.dtype is torch.int8 and expected.dtype is torch.float64
        is_exact &= not self._problem.scale and result.dtype is torch.int32
        slack = 0 if result.is_floating_point() or is_exact else 1
        return worst_error(result, expected, slack=slack, typical=self._typical)

    def _drawn(self, operand: Operand, deviation: float, mean: float = 0.0) -> Tensor:
        dtype = operand.dtype or self._problem.dtype
        guarded = Guarded(operand, dtype, self._device)
        values = torch.empty_like(guarded.cells, dtype=self._drawn_as)
        values.normal_(mean, deviation, generator=self._generator)
        guarded.cells.copy_(rounded(values, dtype))
        return guarded.tensor


def _repeats(activation: Operand) -> int:
    """How often each stored value occurs in its channel."""
    steps = enumerate(zip(activation.shape, activation.strides, strict=True))
    return math.prod(length for axis, (length, step) in steps if axis != 1 and not step)
