"""cuDNN or oneDNN, through torch.

Torch pads only with zeros, and equally on both sides. Any other padding is written out.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.steps import Step, completed, delivering, step_dtype
from convolt.algorithms.vendor_faults import Detours, has_16_bit_cpu_sums, onednn_takes
from convolt.algorithms.vendor_padding import WrittenPadding
from convolt.compat import private
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FLOATS
from convolt.problems.operand import Operand

_convolution_backward = torch.ops.aten.convolution_backward.default

# Of a row. Beyond it, a depthwise weight gradient takes a route that is slower channels-last.
_ONEDNN_DEPTHWISE_TAPS = 3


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

    def configs(self, problem: ConvProblem) -> Sequence[Hashable]:
        return (None,)

    def prepare(self, problem: ConvProblem, config: None) -> Prepared:
        """The workspace counts the copies made here; torch does not tell its own."""
        if not has_16_bit_cpu_sums(problem):
            return _prepare(problem, widens=False)
        # Only oneDNN keeps them in float32. Torch's own loops add straight into the result.
        wide = _prepare(problem, widens=True)
        if not onednn_takes(step_dtype(problem)):
            return wide
        narrow = _prepare(problem, widens=False)

        def run(*operands: Tensor | None) -> Tensor:  # a plan may outlive the switch's setting
            return (narrow if private.onednn_enabled() else wide).run(*operands)

        return Prepared(run, (narrow if private.onednn_enabled() else wide).workspace_bytes)


def _prepare(problem: ConvProblem, *, widens: bool) -> Prepared:
    padding = WrittenPadding(problem)
    detours = Detours(problem, padding.shape, widens=widens)
    core = detours.around_torch(_torch_pass(problem, padding))
    step, copied_bytes = completed(core, problem, padding, detours.dtype)
    workspace = copied_bytes + detours.copied_bytes
    return Prepared(delivering(detours.around_all(step), problem), workspace)


def _torch_pass(problem: ConvProblem, written: WrittenPadding) -> Step:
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
    is_cpu = problem.device.torch_device.type == "cpu"
    lifted = window.rank == 1 and channels_last
    if is_cpu and problem.computes is Pass.WEIGHT_GRAD and problem.group_in_channels == 1 < groups:
        lifted &= window.kernel[-1] <= _ONEDNN_DEPTHWISE_TAPS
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

    step: Step
    if problem.computes is Pass.FORWARD:
        step = forward
    elif problem.computes is Pass.WEIGHT_GRAD:
        step = weight_grad
    elif (groups > 1 or is_cpu) and problem.bias is None and problem.dtype in FLOATS:
        # Only this route reaches torch's depthwise kernels. On a CPU it can be twice as fast.
        step = input_grad
    else:
        step = transposed
    if lifted:
        return lambda a, b, bias: step(a.unsqueeze(2), b.unsqueeze(2), bias).squeeze_(2)
    return step
