"""cuDNN or oneDNN, through torch.

Torch pads only with zeros, and equally on both sides. Any other padding is written out.

`Detours` steers round inputs on which torch 2.11 or 2.13 crashes or returns garbage;
`tests/convolution/api/test_hard_cases.py` keeps examples.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.steps import Step, WrittenPadding, completed, delivering, step_dtype
from convolt.convolution.vendor_copies import OwnCopies, between_copies, gains_by_copies
from convolt.core.algorithm import Algorithm, Program
from convolt.core.dtypes import FLOATS, HALVES
from convolt.core.torch_ops import convolution_backward
from convolt.core.views import Operand, dense_strides, same_addresses

# Of a row. Beyond it, a depthwise weight gradient takes a path that is slower channels-last.
_ONEDNN_DEPTHWISE_TAPS = 3

_SHORTEST_SAFE_ROW = 5


class Vendor(Algorithm[ConvProblem]):
    name = "vendor"

    def why_not(self, problem: ConvProblem) -> str | None:
        if problem.device.torch_device.type != "cuda":
            return None
        if not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
            return "needs cuDNN, which this build of torch lacks"
        if not torch.backends.cudnn.enabled:
            return "needs cuDNN, which is off (torch.backends.cudnn.enabled is False)"
        return None

    def configs(self, problem: ConvProblem) -> Sequence[OwnCopies | None]:
        """Without a config, all is left to torch."""
        return (OwnCopies(), None) if gains_by_copies(problem) else (None,)

    def prepare(self, problem: ConvProblem, config: OwnCopies | None) -> Program:
        """The workspace counts the copies made here; torch does not tell its own."""
        if config is not None:
            padding = WrittenPadding(problem)
            return between_copies(problem, padding, _torch_pass(problem, padding))
        if not has_16_bit_cpu_sums(problem):
            return _prepare(problem, widens=False)
        # Only oneDNN keeps them in float32. Torch's own loops add straight into the result.
        wide = _prepare(problem, widens=True)
        if not private.onednn_has(step_dtype(problem)):
            return wide
        narrow = _prepare(problem, widens=False)

        def run(*operands: Tensor | None) -> Any:  # a plan may outlive the switch's setting
            return (narrow if private.onednn_enabled() else wide).run(*operands)

        return Program(run, (narrow if private.onednn_enabled() else wide).workspace_bytes)


def _prepare(problem: ConvProblem, *, widens: bool) -> Program:
    padding = WrittenPadding(problem)
    detours = Detours(problem, padding.shape, widens=widens)
    core = detours.around_torch(_torch_pass(problem, padding))
    step, copied_bytes = completed(core, problem, padding, detours.dtype)
    workspace = copied_bytes + detours.copied_bytes
    return Program(delivering(detours.around_all(step), problem), workspace)


def _torch_pass(problem: ConvProblem, written: WrittenPadding) -> Step:
    """The pass on an input that already holds its written padding."""
    window, groups = problem.window, problem.groups
    stride, dilation, padding = window.stride, window.dilation, written.left_to_torch
    axes = zip(written.shape[2:], padding, window.span, stride, strict=True)
    unread = tuple([(n + 2 * pad - span) % step for n, pad, span, step in axes])
    shape = problem.weight.shape if problem.computes is Pass.WEIGHT_GRAD else written.shape
    leader = problem.result
    if leader.shape[1] == 1 and problem.computes is not Pass.WEIGHT_GRAD:
        leader = problem.inputs[0]  # one channel suits either order, so the operand needs no copy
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
    strides = dense_strides(shape, channels_last)
    settings = (None, stride, padding, dilation, False, none, groups)
    is_transposed = problem.computes is Pass.INPUT_GRAD
    geometry = stride, padding, dilation, is_transposed, unread if is_transposed else none, groups

    def convolve(first: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(first, weight, bias, *geometry)

    # Torch's backward takes the shape and memory order of a gradient from a tensor it never reads.
    def input_grad(output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        like = output.new_empty_strided(shape, strides)
        result: Tensor = convolution_backward(output, like, weight, *settings, (1, 0, 0))[0]
        return result

    def weight_grad(input: Tensor, output: Tensor, bias: Tensor | None) -> Tensor:
        like = output.new_empty_strided(shape, strides)
        result: Tensor = convolution_backward(output, input, like, *settings, (0, 1, 0))[1]
        return result

    step: Step = weight_grad if problem.computes is Pass.WEIGHT_GRAD else convolve
    if is_transposed and (groups > 1 or is_cpu) and not problem.bias and problem.dtype in FLOATS:
        # Only this path reaches torch's depthwise kernels. On a CPU it can be twice as fast.
        step = input_grad
    if lifted:
        return lambda a, b, bias: step(a.unsqueeze(2), b.unsqueeze(2), bias).squeeze_(2)
    return step


class _Fix(NamedTuple):
    """What is done to an operand before anything else."""

    run: Callable[[Tensor], Tensor]
    copies: bool


_CLONE = _Fix(torch.clone, copies=True)


def has_16_bit_cpu_sums(problem: ConvProblem) -> bool:
    return problem.device.torch_device.type == "cpu" and step_dtype(problem) in HALVES


class Detours:
    """The wrappers that one problem needs, and the bytes of the copies that they make."""

    def __init__(self, problem: ConvProblem, padded: Sequence[int], *, widens: bool) -> None:
        """Torch gets an input of the `padded` shape; in float32 if the caller `widens` it."""
        self._problem = problem
        self._transposes = False
        self.dtype = torch.float32 if widens else step_dtype(problem)  # in which torch computes
        if problem.device.torch_device.type != "cpu":
            # Some of cuDNN's gradients load vectors wherever a tensor starts, and fault.
            self._fixes = [None if each.aligned else _CLONE for each in problem.inputs]
            return
        window, self._fixes = problem.window, [_made_usual(each) for each in problem.inputs]
        if problem.computes is Pass.FORWARD and window.stride[-1] > 1:
            # oneDNN's channels-last kernel overruns on some strided rows of a few pixels.
            self._transposes = min(padded[-1], problem.output.shape[-1]) < _SHORTEST_SAFE_ROW
        if self.dtype in HALVES and problem.computes is not Pass.INPUT_GRAD:
            # Its 16-bit kernels fail there in either order, on some axes shorter than the window,
            # and in some dilated weight gradients.
            is_short = any(n < span for n, span in zip(padded[2:], window.span, strict=True))
            is_dilated = problem.computes is Pass.WEIGHT_GRAD and max(window.dilation) > 1
            if self._transposes or is_short or is_dilated:
                self.dtype = torch.float32

    @property
    def copied_bytes(self) -> int:
        problem, total = self._problem, 0
        for operand, fix in zip(problem.inputs, self._fixes, strict=True):
            moves = fix is not None and fix.copies
            first = dense_strides(operand.shape, False)
            turns = self._transposes and not same_addresses(operand.shape, operand.strides, first)
            total += operand.numel * (moves * problem.dtype.itemsize + turns * self.dtype.itemsize)
        return total

    def around_torch(self, step: Step) -> Step:
        def transposing(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
            return step(_channels_first(a), _channels_first(b), bias)

        return transposing if self._transposes else step

    def around_all(self, step: Step) -> Step:
        first, second = self._fixes

        def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
            return step(first.run(a) if first else a, second.run(b) if second else b, *rest)

        return run if first or second else step


def _channels_first(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the stride of a lone channel."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _made_usual(operand: Operand) -> _Fix | None:
    """An odd stride on an axis of length one can make torch and oneDNN disagree on the order."""
    shape = operand.shape
    usual = [dense_strides(shape, last) for last in (False, True)]
    if operand.strides in usual or 1 not in shape:
        return None
    if alike := [each for each in usual if same_addresses(shape, operand.strides, each)]:
        return _Fix(lambda tensor: tensor.as_strided(shape, alike[0]), copies=False)
    strides = usual[operand.strides[1] < operand.strides[-1]]  # torch would copy it in any case
    return _Fix(lambda tensor: tensor.new_empty_strided(shape, strides).copy_(tensor), copies=True)
