"""cuDNN or oneDNN, through torch.

Torch pads only with zeros, and equally on both sides. Any other padding is written out.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared, Runner
from convolt.algorithms.torch_epilogue import finish, working_dtype
from convolt.algorithms.vendor_faults import Detours, same_cells
from convolt.algorithms.vendor_padding import WrittenPadding
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FLOATS
from convolt.problems.operand import Operand

# A `Runner`'s arguments without `out` -> a result in whatever memory order torch likes
_Step = Callable[..., Tensor]

_convolution_backward = torch.ops.aten.convolution_backward.default


class Vendor:
    name = "vendor"

    def why_not(self, problem: ConvProblem) -> str | None:
        if problem.device.torch_device.type != "cuda":
            return None
        if not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
            return "needs cuDNN, which this build of torch lacks"
        if not torch.backends.cudnn.enabled:
            return "needs cuDNN, which is off (torch.backends.cudnn.enabled is False)"
        return None

    def widens_nonfinite(self, problem: ConvProblem) -> bool:
        return problem.device.torch_device.type == "cuda"  # cuDNN may pick Winograd or an FFT

    def configs(self, problem: ConvProblem) -> Sequence[Hashable]:
        return (None,)

    def prepare(self, problem: ConvProblem, config: None) -> Prepared:
        """The workspace counts the copies made here; torch does not tell its own."""
        padding = WrittenPadding(problem)
        detours = Detours(problem, padding.shape)
        step = detours.around_torch(_torch_pass(problem, padding))
        copied = 0
        if problem.dtype.is_complex:
            step = _by_parts(step)
        if problem.window.flip:
            step = _flipping(step, problem)
            copied += problem.weight.numel
        if padding.is_needed:
            step = _padding(step, problem, padding)
            copied += math.prod(padding.shape)
        dtype = problem.dtype
        if problem.has_epilogue:
            dtype = working_dtype(dtype, problem.result_dtype, scaled=bool(problem.scale))
            step = _finishing(step, problem, dtype)
            copied += problem.result.numel
            copied += sum(each.numel for each in problem.operands) * (dtype != problem.dtype)
        workspace = copied * dtype.itemsize + detours.copied_bytes
        return Prepared(_delivering(detours.around_all(step), problem), workspace)


def _torch_pass(problem: ConvProblem, written: WrittenPadding) -> _Step:
    """The pass on an input that already holds its written padding."""
    window, groups = problem.window, problem.groups
    stride, dilation, padding = window.stride, window.dilation, written.left_to_torch
    axes = zip(written.shape[2:], padding, window.span, stride, strict=True)
    unread = tuple([(n + 2 * pad - span) % step for n, pad, span, step in axes])
    shape = problem.weight.shape if problem.computes is Pass.WEIGHT_GRAD else written.shape
    leader = problem.result
    if leader.shape[1] == 1 and problem.computes is not Pass.WEIGHT_GRAD:
        leader = problem.operands[0]  # one channel suits either order, so the operand needs no copy
    channels_last = leader.strides[1] < leader.strides[-1]

    # Torch makes 1-D tensors contiguous, but keeps 2-D ones channels-last.
    lifted = window.rank == 1 and channels_last
    if lifted:
        stride, dilation = (1, *stride), (1, *dilation)
        padding, unread = (0, *padding), (0, *unread)
        shape = (*shape[:2], 1, shape[2])
    none = (0,) * len(stride)
    strides = Operand.dense(shape, channels_last=channels_last).strides
    settings = (None, stride, padding, dilation, False, none, groups)

    def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(
            input, weight, bias, stride, padding, dilation, False, none, groups
        )

    def transposed(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(
            output, weight, bias, stride, padding, dilation, True, unread, groups
        )

    # Torch's backward takes the shape and memory order of a gradient from a tensor it never reads.
    def input_grad(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        like = output.new_empty_strided(shape, strides)
        result: Tensor = _convolution_backward(output, like, weight, *settings, (1, 0, 0))[0]
        return result

    def weight_grad(input: Tensor, output: Tensor, bias: Tensor | None) -> Tensor:
        like = output.new_empty_strided(shape, strides)
        result: Tensor = _convolution_backward(output, input, like, *settings, (0, 1, 0))[1]
        return result

    step: _Step
    if problem.computes is Pass.FORWARD:
        step = forward
    elif problem.computes is Pass.WEIGHT_GRAD:
        step = weight_grad
    elif groups > 1 and problem.bias is None and problem.dtype in FLOATS:
        step = input_grad  # only this route reaches torch's depthwise kernels
    else:
        step = transposed
    if lifted:
        return lambda a, b, bias: step(a.unsqueeze(2), b.unsqueeze(2), bias).squeeze_(2)
    return step


def _by_parts(step: _Step) -> _Step:
    """A complex pass as four real ones."""

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
        return torch.complex(
            step(a.real, b.real, real_bias) - step(a.imag, b.imag, None),
            step(a.real, b.imag, imaginary_bias) + step(a.imag, b.real, None),
        )

    return run


def _flipping(step: _Step, problem: ConvProblem) -> _Step:
    taps = tuple(range(2, 2 + problem.window.rank))
    if problem.computes is Pass.WEIGHT_GRAD:
        return lambda input, output, bias: step(input, output, bias).flip(taps)
    return lambda first, weight, bias: step(first, weight.flip(taps), bias)


def _padding(step: _Step, problem: ConvProblem, padding: WrittenPadding) -> _Step:
    if problem.computes is not Pass.INPUT_GRAD:
        return lambda a, b, bias, *fused: step(padding.pad(a, *fused[2:]), b, bias)
    per_channel = (-1,) + (1,) * problem.window.rank

    def run(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The bias comes last, or a border cell would get it once for each of its images.
        result = padding.fold(step(output, weight, None))
        return result if bias is None else result.add_(bias.view(per_channel))

    return run


def _finishing(step: _Step, problem: ConvProblem, dtype: torch.dtype) -> _Step:
    """The pass in `dtype`, and then its epilogue."""
    is_exact = problem.dtype is torch.int8

    def run(first: Tensor, second: Tensor, bias: Tensor | None, *fused: Any) -> Tensor:
        scale, residual, _ = fused or (None, None, None)
        inner = None
        if bias is not None and bias.dtype == dtype and scale is None and not is_exact:
            inner, bias = bias, None
        sums = step(first.to(dtype), second.to(dtype), inner, *(fused if problem.history else ()))
        if is_exact:
            sums = sums.round_()  # in case the vendor went by way of a transform
        return finish(sums, bias, scale, residual, problem.activation, problem.result_dtype)

    return run


def _delivering(step: _Step, problem: ConvProblem) -> Runner:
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
