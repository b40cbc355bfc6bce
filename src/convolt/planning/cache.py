"""From a task and its tensors to a cached choice. What makes a new choice is imported late."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import profiled
from convolt.planning.options import Options
from convolt.planning.tasks import READS, Fused, Task, is_channels_last
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import Norm
from convolt.problems.operand import ALIGNMENT, Operand
from convolt.runtime.devices import check_precision, describe
from convolt.runtime.failures import KernelError

if TYPE_CHECKING:
    from convolt.planning.choice import Choice

# A training step of a large network needs a few hundred plans for each input size.
CAPACITY = 8192

# (strides, whether the address is aligned)
_Placement = tuple[tuple[int, ...], bool]
# Whether TF32 is allowed, cuDNN is on, results must be deterministic, and a tuner is being captured
_Switches = tuple[bool, bool, bool, bool]


def execute(
    task: Task,
    options: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    out: Tensor | None = None,
    fused: Fused | None = None,
) -> Tensor:
    """Run a task on plain tensors that have its shapes, one dtype and one device.

    A weight gradient writes `bias`, with the bias's gradient.
    """
    choice = find(task, options, first, second, bias, out, fused)
    tensors = (first, second, bias, out, *(() if fused is None else fused.tensors))
    if not private.autocast_enabled():
        return _run(choice, options, tensors)
    with private.without_autocast():  # the dtype is settled; torch must not change it
        return _run(choice, options, tensors)


def _run(choice: Choice, options: str, tensors: tuple[Tensor | None, ...]) -> Tensor:
    while True:
        try:
            with profiled(choice.label, tensors):
                return choice.prepared.run(*tensors)
        except torch.OutOfMemoryError:
            from convolt.planning.shortage import with_less_workspace

            leaner = with_less_workspace(choice, options)
            if leaner is None:
                raise
            choice = leaner
        except KernelError as failure:
            from convolt.planning.choice import on_torch

            choice = on_torch(choice, failure, options)


def find(
    task: Task,
    options: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    fused: Fused | None = None,
) -> Choice:
    return _choose(
        task,
        options,
        (first.stride(), first.data_ptr() % ALIGNMENT == 0),
        (second.stride(), second.data_ptr() % ALIGNMENT == 0),
        None if bias is None else (bias.stride(), bias.data_ptr() % ALIGNMENT == 0),
        None if out is None else (out.stride(), out.data_ptr() % ALIGNMENT == 0),
        first.dtype,
        first.device,
        _switches(first, options),
        None if fused is None else _fused_key(first, bias, fused),
    )


def _switches(first: Tensor, options: str) -> _Switches:
    """The state of torch on which a choice depends."""
    is_gpu_float32 = first.dtype is torch.float32 and first.is_cuda
    return (
        is_gpu_float32 and private.float32_precision("cuda", "conv") == "tf32",
        private.cudnn_enabled(),  # only a part of the key: the vendor reads the switch itself
        private.deterministic() or private.cudnn_deterministic(),
        "tune=True" in options and first.is_cuda and torch.cuda.is_current_stream_capturing(),
    )


def _fused_key(first: Tensor, bias: Tensor | None, fused: Fused) -> tuple[Any, ...]:
    operands = [
        None if t is None else (t.shape, t.stride(), t.data_ptr() % ALIGNMENT == 0, t.dtype)
        for t in (bias, *fused.tensors)
    ]
    return (
        fused.result_dtype(first, bias),
        fused.activation,
        fused.norm and fused.norm.eps,
        *operands,
    )


def _with_fused(problem: ConvProblem, key: tuple[Any, ...]) -> ConvProblem:
    dtype, activation, eps, *operands = key
    bias, scale, residual, history, *norm = (o and Operand(tuple(o[0]), *o[1:]) for o in operands)
    if scale and scale.numel == 1:
        scale = replace(scale, shape=problem.result.shape[1:2], strides=(0,))
    check_precision(problem.dtype, problem.device.torch_device)
    check_precision(dtype, problem.device.torch_device)
    result = replace(problem.result, dtype=dtype)
    if norm:
        problem = replace(problem, norm=Norm._make((*norm, eps)))
    if problem.computes is Pass.FORWARD:
        problem = replace(problem, output=result, history=history)
    else:
        problem = replace(problem, input=result)
    return replace(problem, bias=bias, scale=scale, residual=residual, activation=activation)


@functools.lru_cache(maxsize=CAPACITY)
def _choose(
    task: Task,
    options: str,
    first: _Placement,
    second: _Placement,
    bias: _Placement | None,
    out: _Placement | None,
    dtype: torch.dtype,
    device: torch.device,
    state: _Switches,
    fused: tuple[Any, ...] | None,
) -> Choice:
    from convolt.planning.decision import decide

    geometry, computes, channels_last = task
    tf32, _, is_deterministic, is_capturing = state
    operands = {
        role: Operand(geometry.shape(role), *placement)
        for role, placement in zip(READS[computes], (first, second), strict=True)
    }
    if channels_last is None:
        channels_last = any(is_channels_last(o.shape, o.strides) for o in operands.values())
    shape = geometry.shape(computes)
    operands[computes] = (
        Operand.dense(shape, channels_last=channels_last) if out is None else Operand(shape, *out)
    )
    biased = shape[0 if computes is Pass.WEIGHT_GRAD else 1]
    parsed = Options.parse(options)
    problem = ConvProblem(
        computes=computes,
        window=geometry.window,
        groups=geometry.groups,
        input=operands[Pass.INPUT_GRAD],
        weight=operands[Pass.WEIGHT_GRAD],
        output=operands[Pass.FORWARD],
        bias=None if bias is None else Operand((biased,), *bias),
        dtype=dtype,
        device=describe(device),
        tf32=tf32,
        workspace_limit=parsed.workspace_limit,
    )
    if fused is not None:
        problem = _with_fused(problem, fused)
    return decide(problem, parsed, is_deterministic=is_deterministic, is_capturing=is_capturing)
