"""A long 1-D convolution as a product of spectra, on `torch.fft`.

Each pass is a circular one, over a length that holds the padded input, so nothing wraps round.
"""

import math
from typing import Any

import torch
from torch import Tensor

from convolt.convolution.layer import LayerViews, why_no_kernels
from convolt.convolution.problem import READS, ConvProblem, Pass
from convolt.convolution.steps import WrittenPadding, completed, delivering
from convolt.core.algorithm import Algorithm, Program
from convolt.core.dtypes import FLOATS
from convolt.core.views import Operand, View
from convolt.runtime.recorder import Alarm, Recorder

# By sample, group, output and input channel, and frequency.
_SUBSCRIPTS = {Pass.INPUT_GRAD: "ngif", Pass.WEIGHT_GRAD: "goif", Pass.FORWARD: "ngof"}
_COPIES = 3  # of each tensor at the full length: its samples, its spectrum, and that reordered


class Fft(Algorithm[ConvProblem]):
    """Its time does not grow with the taps. Its workspace holds every channel's spectrum."""

    name = "fft"

    def why_not(self, problem: ConvProblem) -> str | None:
        if problem.window.rank != 1:
            return f"needs a 1-D layer, got {problem.window.rank} axes"
        if problem.dtype not in FLOATS:
            return f"needs real floats, got {problem.dtype}"
        return why_no_kernels(problem)

    def prepare(self, problem: ConvProblem, config: None) -> Program:
        from convolt.convolution.repair import raised_alarm, repair

        padding = WrittenPadding(problem, leaves_zeros=True)
        # Wide enough that the transforms add next to nothing to the result's own rounding.
        is_narrow = max(problem.dtype.itemsize, problem.result.dtype.itemsize) <= 2
        dtype = torch.float32 if is_narrow else torch.float64
        spectral = _SpectralPass(problem, padding)
        step, copied_bytes = completed(spectral, problem, padding, dtype)
        transform = delivering(step, problem)

        # One NaN or Inf reaches every frequency, and so all of a channel's results.
        mending = Recorder(problem.device, ("alarm", *problem.operands))
        words = View.of("alarm", Operand.dense((1,), torch.int64))
        repair(mending, LayerViews.of(problem), Alarm(words, doubts_finite=False))

        def run(first: Tensor, second: Tensor, out: Tensor | None, *rest: Any) -> Tensor:
            result: Tensor = transform(first, second, out, *rest)
            mending.queue(raised_alarm(first), first, second, result, *rest)
            return result

        signals = sum(
            math.prod(each.shape[:2]) for each in (problem.input, problem.weight, problem.output)
        )
        workspace = copied_bytes + _COPIES * signals * spectral.length * dtype.itemsize
        return Program(run, workspace, mending.builds)


class _SpectralPass:
    """The pass on an input that holds any padding but zeros. Tensors are named as `READS` does."""

    def __init__(self, problem: ConvProblem, padding: WrittenPadding) -> None:
        window, before, size = problem.window, padding.left_to_torch[0], padding.shape[2]
        starts = (problem.output.shape[2] - 1) * window.stride[0] + 1
        self.length = _fast_length(max(starts + window.span[0] - 1, before + size))
        self._computes, self._groups = problem.computes, problem.groups
        self._places = {
            Pass.INPUT_GRAD: slice(before, before + size),
            Pass.WEIGHT_GRAD: slice(0, window.span[0], window.dilation[0]),
            Pass.FORWARD: slice(0, starts, window.stride[0]),
        }
        read = ",".join(_SUBSCRIPTS[role] for role in READS[problem.computes])
        self._equation = f"{read}->{_SUBSCRIPTS[problem.computes]}"

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        computes = self._computes
        left, right = map(self._spectrum, (first, second), READS[computes])
        # The other two passes slide their second operand over the first, without reversing it.
        product = torch.einsum(
            self._equation, left, right if computes is Pass.INPUT_GRAD else right.conj()
        )
        sums: Tensor = torch.fft.irfft(product, self.length)[..., self._places[computes]]
        sums = sums.nan_to_num(math.nan, math.nan, math.nan)  # the repair looks only for NaN
        if computes is Pass.WEIGHT_GRAD:
            return sums.flatten(0, 1)
        return sums.flatten(1, 2) if bias is None else sums.flatten(1, 2).add_(bias[:, None])

    def _spectrum(self, tensor: Tensor, role: Pass) -> Tensor:
        signals = tensor.new_zeros((*tensor.shape[:2], self.length))
        signals[..., self._places[role]] = tensor
        channels = 0 if role is Pass.WEIGHT_GRAD else 1
        return torch.unflatten(torch.fft.rfft(signals), channels, (self._groups, -1))


def _fast_length(least: int) -> int:
    """The next even number with no prime factor above 5. A power of two can be twice as long."""
    odd_parts = (int(3**threes * 5**fives) for threes in range(6) for fives in range(4))
    return min(odd << max(((least - 1) // odd).bit_length(), 1) for odd in odd_parts)
