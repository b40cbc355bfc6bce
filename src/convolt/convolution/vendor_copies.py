"""cuDNN's forward pass between two of our copies: one pads its input, and one finishes its result.

Torch would take a pass over memory for each term and each border, and a slow one to transpose.
"""

from typing import Any

import torch
from torch import Tensor

from convolt.convolution.layer import TIME, LayerViews, by_group
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.steps import Step, WrittenPadding, step_dtype
from convolt.core.algorithm import Program, config_name, empty_beside
from convolt.core.devices import MEASURED_CAPABILITIES, why_no_triton
from convolt.core.epilogue import channel_numbers
from convolt.core.views import Operand, View, is_channels_last, same_addresses
from convolt.runtime.recorder import Recorder

_FEWEST_RESULTS = 2**22  # below which the passes that are saved would not repay a compile
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class OwnCopies:
    name = config_name(own_copies=True)


def gains_by_copies(problem: ConvProblem) -> bool:
    """Whether they apply, and spare torch more than a bias."""
    device, dtypes = problem.device, {problem.dtype, problem.result.dtype}
    applies = (
        problem.computes is Pass.FORWARD
        and device.capability in MEASURED_CAPABILITIES
        and why_no_triton(device, *dtypes) is None
        and problem.result.numel >= _FEWEST_RESULTS
        and problem.workspace_limit is None  # torch alone may need less
        and problem.window.rank > 1
        and not problem.window.flip
        and dtypes.issubset(_DTYPES)
        and step_dtype(problem) is problem.dtype
        and all(each.aligned for each in problem.inputs)
    )
    if not applies:
        return False
    padding = WrittenPadding(problem)
    return padding.is_needed or _needs_finish(problem, _sums_of(problem, padding))


def _sums_of(problem: ConvProblem, padding: WrittenPadding) -> Operand:
    """As torch will lay them out. A padded copy is channels-last, which spares cuDNN its own."""
    is_last = any(is_channels_last(each.shape, each.strides) for each in problem.inputs)
    return Operand.dense(problem.result.shape, problem.dtype, is_last or padding.is_needed)


def _needs_finish(problem: ConvProblem, sums: Operand) -> bool:
    is_in_order = same_addresses(sums.shape, sums.strides, problem.result.strides)
    return problem.has_epilogue or not is_in_order


def between_copies(problem: ConvProblem, padding: WrittenPadding, convolve: Step) -> Program:
    """`convolve` is torch's pass on an input that holds its written padding."""
    from convolt.convolution.gemm.staging import copy_padded
    from convolt.device.gpu.copy import convert

    layer, sums, result = LayerViews.of(problem), _sums_of(problem, padding), problem.result
    whole = Operand.dense(padding.whole_shape, problem.dtype, True)
    pad = Recorder(problem.device, ("input", "history", "padded"))
    if padding.is_needed:
        target = by_group(View.of("padded", whole), problem.groups)
        borders = {TIME + axis: border for axis, border in padding.borders.items()}
        copy_padded(pad, layer.input, target, borders, layer.history)
    finish = Recorder(problem.device, ("sums", *problem.operands))
    if _needs_finish(problem, sums) or problem.bias:
        source = by_group(View.of("sums", sums), problem.groups)
        channels = channel_numbers(layer.output) if layer.epilogue.has_channel_terms else None
        convert(finish, source, layer.output, layer.epilogue, channels)

    def padded(input: Tensor, history: Tensor | None) -> Tensor:
        copy = empty_beside(input, whole.shape, whole.strides, whole.dtype)
        pad.queue(input, history, copy)
        return padding.read(copy)

    def run(input: Tensor, weight: Tensor, out: Any, history: Any, *terms: Any) -> Any:
        found = convolve(padded(input, history) if pad.launches else input, weight, None)
        if not same_addresses(sums.shape, found.stride(), sums.strides):  # cuDNN has declined it
            found = empty_beside(found, sums.shape, sums.strides, sums.dtype).copy_(found)
        if not finish.launches:
            if out is not None:
                return out.copy_(found)
            return found.as_strided_(result.shape, result.strides)  # on axes of size one
        if out is None:
            out = empty_beside(found, result.shape, result.strides, result.dtype)
        finish.queue(found, None, None, out, None, *terms)
        return out

    elements = sums.numel + whole.numel * padding.is_needed
    return Program(run, elements * problem.dtype.itemsize, pad.builds + finish.builds)
