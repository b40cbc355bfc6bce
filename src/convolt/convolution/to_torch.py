"""Where calls follow torch: it gets the layers that would not gain, and results take its order.

An eager model often waits for the host, and then each microsecond of a call counts in full, while
what the GPU saves counts for nothing. So a layer takes our kernels only if they cost the host no
more than torch's, or save the GPU far more than they cost.

Models call `.view` on results, so their memory order is part of the answer. In torch it depends on
the kernel that serves a call, and so on the device, the dtype and even the sizes.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.convolution.op import Wanted
from convolt.convolution.problem import ConvProblem, Pass, Task, has_channels_last
from convolt.core.devices import MEASURED_CAPABILITIES
from convolt.core.dispatch import onednn_takes, runs_directly
from convolt.core.dtypes import FLOATS
from convolt.core.epilogue import Epilogue
from convolt.core.options import Options
from convolt.core.plans import Context, Plan
from convolt.core.scripts import Script, calling
from convolt.core.stages import BY_PRODUCT, Needs, Stage, alone
from convolt.core.torch_ops import TORCH_PAD_MODES, convolution_backward, pad_keeps_order
from convolt.core.views import ALIGNMENT, Operand, lies_last
from convolt.core.warm import Bound

# Torch leaves a single float32 sample to its own kernel, up to this batch * channels * D * H.
_MOST_ROWS_WITHOUT_ONEDNN = 20480

# Host time in microseconds, from `benchmarks/latency.py layers`. But within a model, whose other
# layers empty the CPU's caches, Python takes 2.5 times as long: `_OUR_CALL` and `_OUR_NODE` say so.
_LAUNCH, _OUR_PASS, _OUR_CALL = 5, 3, 10
_OUR_NODE, _VENDOR_DETOUR = 100, 18  # beyond torch's own node, and its own call of cuDNN
_TORCH_BIAS, _TORCH_CAST, _SUM_DETOUR = 9, 13, 40
_TORCH_DEPTHWISE_PASS, _TORCH_PASS, _TORCH_TRANSPOSING_PASS = 15, 25, 32
# That a layer has to save by our low guess, if it costs the host more. The true ratio is about 3.
GPU_TIME_PER_HOST_TIME = 2
# Of a pass. Up to it, our kernels trail cuDNN's by far less than its call costs the host.
_LONGEST_HOST_BOUND_FLOOR = 40


def is_host_bound(task: Task, context: Context, dtype: torch.dtype) -> bool:
    """Whether the default choice for a joined layer should count host time alone."""
    is_free = _may_choose(context) and context.device.capability in MEASURED_CAPABILITIES
    return is_free and is_brief(task, dtype) and not context.options.host_bound


def is_brief(task: Task, dtype: torch.dtype) -> bool:
    from convolt.convolution import rules

    return rules.floor_us(task.geometry, dtype) < _LONGEST_HOST_BOUND_FLOOR


def _may_choose(context: Context) -> bool:
    is_gpu = context.device.torch_device.type == "cuda" and context.cudnn_enabled
    return is_gpu and replace(context.options, host_bound=False) == Options()


def is_cheaper(
    task: Task,
    context: Context,
    operands: tuple[Operand, Operand, Operand | None],
    needs: tuple[bool, ...],
    casts: bool,
    is_joined: bool,
    plan_of: Callable[..., Plan[ConvProblem]],
) -> bool:
    """Whether torch should run the layer, gradients and all.

    `casts` is for autocast's. A layer that `is_joined` to others' autograd node needs none itself.
    """
    from convolt.convolution import planner, rules

    first, second, bias = operands
    if not _may_choose(context) or first.dtype not in FLOATS or not first.numel:
        return False
    if rules.is_small(task.geometry) and not context.options.host_bound:
        planner.note_small(task.geometry)
        return True

    forward = planner.problem_of(task, Epilogue(), context, first, second, None, None, bias)
    calls: list[tuple[Any, ...]] = [(task, first, second, None, None, bias)]
    if needs:
        wanted = Wanted(task, "", needs, (first.strides, second.strides))
        for _, each, *reads in wanted.passes(forward.result, (first, second)):
            calls.append((each, *reads, None, None, bias if wanted.sums_bias(each) else None))
    plans = [plan_of(*call) for call in calls]
    saving = rules.saving_us(task.geometry, first.dtype, channels_last=has_channels_last(forward))
    ours = [plan for plan in plans if plan.algorithm != "vendor"]
    # Torch takes a pass over the result to add a bias, and another to sum its gradient.
    result_us = rules.copy_us(forward.result.numel, first.dtype)
    saved = sum(saving + result_us * bool(plan.problem.bias) for plan in ours)
    if needs and not needs[1]:  # torch would keep a frozen layer's input
        saved += saving + result_us
    extra = _OUR_CALL * (not is_joined) + sum(_extra_host_us(plan, casts) for plan in plans)
    extra += _OUR_NODE * bool(needs and not is_joined) + (_OUR_PASS + _LAUNCH - _TORCH_CAST) * casts
    if context.options.host_bound:
        return extra > 0 or not ours
    return not saved or saved < GPU_TIME_PER_HOST_TIME * extra


def _extra_host_us(plan: Plan[ConvProblem], casts: bool) -> float:
    """Of one pass, beyond what it takes in torch's layer."""
    problem, program = plan.problem, plan.program
    if not program.launches:
        return _VENDOR_DETOUR
    theirs = _TORCH_PASS if has_channels_last(problem) else _TORCH_TRANSPOSING_PASS
    if problem.group_in_channels == 1 < problem.groups:
        theirs = _TORCH_DEPTHWISE_PASS
    elif math.prod(problem.window.kernel) == 1:
        theirs = _TORCH_PASS
    if problem.bias is not None:
        theirs += -_SUM_DETOUR if program.calls_torch else _TORCH_BIAS + _TORCH_CAST * casts
    theirs += _TORCH_CAST * (casts and problem.computes is Pass.WEIGHT_GRAD)
    return _OUR_PASS + _LAUNCH * program.launches - theirs


def convolving(
    task: Task, first: Operand, second: Operand, needs: tuple[bool, ...], is_joined: bool
) -> Bound | None:
    """The call by `torch.convolution`, if that can state it, and run it as safely as we do."""
    geometry, is_transposed = task.geometry, task.computes is Pass.INPUT_GRAD
    window = geometry.window
    # In another mode torch's layer copies its input, even if it pads by nothing.
    if window.flip or set(window.mode) != {"zeros"}:
        return None
    extra = (0,) * window.rank
    if is_transposed:
        extra = geometry.output_padding
        if not all(0 <= pixels < step for pixels, step in zip(extra, window.stride, strict=True)):
            return None
    elif window.before != window.after:
        return None
    rest = window.stride, window.before, window.dilation, is_transposed, extra, geometry.groups
    if not needs:
        return Bound(
            lambda input, weight, bias: torch.convolution(input, weight, bias, *rest),
            is_torchs=True,
            is_stateless=True,
        )
    # Torch would keep a frozen layer's input, and cuDNN's gradients can fault on misaligned memory.
    if not (needs[1] and first.aligned and second.aligned):
        return None
    if is_joined:
        stage = _stage(task, rest, first, second, needs)
        return Bound(alone(stage, 3), is_torchs=True, stage=stage)

    def convolve(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = torch.convolution(input, weight, bias, *rest)
        result.grad_fn.register_prehook(_aligned)  # type: ignore[union-attr]
        return result

    return Bound(convolve, is_torchs=True)


def _stage(
    task: Task, settings: Any, first: Operand, second: Operand, needs: tuple[bool, ...]
) -> Stage:
    """The calls that torch's own nodes make. Autograd casts the gradients back."""
    dtype, casts = first.dtype, second.dtype is not first.dtype
    channels = task.geometry.shape(task.computes)[1:2] if needs[2] else None

    def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if casts:  # left to autocast, a copy without a gradient would enter its cache
            weight, bias = weight.to(dtype), bias if bias is None else bias.to(dtype)
        return torch.convolution(input, weight, bias, *settings), weight

    def bind_backward(needs: Needs, grad: Tensor, *_: Tensor) -> Script:
        if grad.data_ptr() % ALIGNMENT:
            return calling(functools.partial(unbound_backward, needs), 3)
        return calling(lambda *given: convolution_backward(*given, channels, *settings, needs), 3)

    def unbound_backward(needs: Needs, grad: Tensor, *kept: Tensor) -> Any:
        (grad,) = _aligned((grad,)) or (grad,)
        return convolution_backward(grad, *kept, channels, *settings, needs)

    keeps, copies = ((0, BY_PRODUCT), 1) if casts else ((0, 1), None)
    return Stage(calling(forward, 2), needs, keeps, bind_backward, unbound_backward, copies)


def _aligned(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    (grad,) = grads
    if grad is not None and runs_directly(grad) and grad.data_ptr() % ALIGNMENT:
        return (grad.clone(),)
    return None


def convolves_last(
    task: Task, input: Tensor, weight: Tensor, input_is_last: bool, dtype: torch.dtype
) -> bool:
    """For a batch. Its order and dtype are given, since it may be yet to be written or cast."""
    if input_is_last:
        window = task.geometry.window
        modes = window.mode
        if modes[0] in TORCH_PAD_MODES and len(set(modes)) == 1:
            input_is_last = pad_keeps_order(modes[0], input)
        elif len(modes) == 1:  # torch calls `contiguous`, which may leave a single channel be
            is_padded = task.computes is Pass.FORWARD and window.before != window.after
            input_is_last = not is_padded and input.is_contiguous()
    if not (input_is_last or lies_last(weight)):
        return False
    if input.is_cuda:
        is_on = dtype is not torch.float64 and _ask(private.cudnn_enabled)
        return is_on and not _output_padding_is_big(task)
    if weight.dim() < 5:
        return True
    return _runs_on_onednn(task, dtype) if input.is_cpu else dtype is not torch.float64


def _output_padding_is_big(task: Task) -> bool:
    """Neither cuDNN nor oneDNN takes one that reaches the stride, which needs a dilation."""
    geometry = task.geometry
    window = geometry.window
    if task.computes is Pass.FORWARD or max(window.dilation) == 1:
        return False
    return any(n >= step for n, step in zip(geometry.output_padding, window.stride, strict=True))


def _runs_on_onednn(task: Task, dtype: torch.dtype) -> bool:
    """On a CPU, torch's own 3-D kernels know only channels-first."""
    if not _ask(onednn_takes, dtype) or _output_padding_is_big(task):
        return False
    if dtype is not torch.float32:
        return True
    geometry = task.geometry
    window = geometry.window
    shape = geometry.input if task.computes is Pass.FORWARD else geometry.output
    batch, rows = shape[0], shape[1]
    for axis in (0, 1):
        before, after = window.before[axis], window.after[axis]
        written = after - before if window.mode[axis] == "zeros" else after + before  # by `F.pad`
        rows = rows * (shape[2 + axis] + (written if task.computes is Pass.FORWARD else 0))
    is_pointwise = max(*window.kernel[1:], *window.stride, *window.dilation) == 1
    if is_pointwise and _ask(torch.get_num_threads) == 1 and batch < 16:
        return False
    return (
        geometry.groups > 1
        or min(window.kernel[1:]) > 3
        or batch > 1
        or rows > _MOST_ROWS_WITHOUT_ONEDNN
    )


def _ask(question: Callable[..., Any], *args: Any) -> Any:
    """About torch's state, which Dynamo cannot trace."""
    if is_dynamo_compiling():
        from convolt.core.tracing import constant_result

        return constant_result(question, *args)
    return question(*args)
