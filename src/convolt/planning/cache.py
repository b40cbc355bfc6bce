"""From a task and its tensors to a cached choice. Every eager call comes through here."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convolt.planning.choice import Choice, choose
from convolt.planning.options import Options
from convolt.planning.shortage import with_less_workspace
from convolt.planning.tasks import READS, Fused, Task, is_channels_last
from convolt.planning.tuning.tuner import Leave, current_leave, tuned
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.operand import ALIGNMENT, Operand
from convolt.runtime.devices import check_precision, describe

# A training step of a large network needs a few hundred plans for each input size.
CAPACITY = 8192

# (strides, whether the address is aligned)
_Placement = tuple[tuple[int, ...], bool]

# The getters behind `torch.backends.cudnn`, whose properties cost several times as much.
_cudnn_enabled = torch._C._get_cudnn_enabled
_float32_precision = torch._C._get_fp32_precision_getter
_autocast_enabled = torch._C._is_any_autocast_enabled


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
    others = () if fused is None else fused.tensors
    while True:
        try:
            if not _autocast_enabled():
                return choice.prepared.run(first, second, bias, out, *others)
            with torch._C._DisableAutocast():  # the dtype is settled; torch must not change it
                return choice.prepared.run(first, second, bias, out, *others)
        except torch.OutOfMemoryError:
            leaner = with_less_workspace(choice, options)
            if leaner is None:
                raise
            choice = leaner


def find(
    task: Task,
    options: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    fused: Fused | None = None,
) -> Choice:
    dtype = first.dtype
    return _choose(
        task,
        options,
        (first.stride(), first.data_ptr() % ALIGNMENT == 0),
        (second.stride(), second.data_ptr() % ALIGNMENT == 0),
        None if bias is None else (bias.stride(), bias.data_ptr() % ALIGNMENT == 0),
        None if out is None else (out.stride(), out.data_ptr() % ALIGNMENT == 0),
        dtype,
        first.device,
        dtype is torch.float32 and first.is_cuda and _float32_precision("cuda", "conv") == "tf32",
        _cudnn_enabled(),
        current_leave(first.device) if "tune=True" in options else None,
        None if fused is None else _fused_key(first, bias, fused),
    )


def _fused_key(first: Tensor, bias: Tensor | None, fused: Fused) -> tuple[Any, ...]:
    operands = [
        None if t is None else (t.shape, t.stride(), t.data_ptr() % ALIGNMENT == 0, t.dtype)
        for t in (bias, *fused.tensors)
    ]
    return fused.result_dtype(first, bias), fused.activation, *operands


def _with_fused(problem: ConvProblem, key: tuple[Any, ...]) -> ConvProblem:
    dtype, activation, *operands = key
    bias, scale, residual, history = (o and Operand(tuple(o[0]), *o[1:]) for o in operands)
    if scale and scale.numel == 1:
        scale = replace(scale, shape=problem.result.shape[1:2], strides=(0,))
    check_precision(problem.dtype, problem.device.torch_device)
    check_precision(dtype, problem.device.torch_device)
    result = replace(problem.result, dtype=dtype)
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
    tf32: bool,
    cudnn_enabled: bool,  # only a part of the key: the vendor reads the switch itself
    leave: Leave | None,
    fused: tuple[Any, ...] | None,
) -> Choice:
    geometry, computes, channels_last = task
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
    choice = choose(problem if fused is None else _with_fused(problem, fused), parsed)
    return tuned(choice, parsed, leave) if leave and parsed.tune else choice
