"""From the tensors of a deformable convolution to calls of its Numba kernels.

Work is divided by the layer's shape alone, so that any number of threads gives the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

from convolt.algorithms.deform.numba_staging import Copy, Staging
from convolt.algorithms.deform.operands import Gradients, Operands
from convolt.kernels.cpu import deform, products
from convolt.kernels.cpu.compiler import callback
from convolt.kernels.cpu.deform_blocks import INDEX_CELLS, Layer, blocks_per_sample, float_cells
from convolt.kernels.cpu.launch import launch
from convolt.kernels.cpu.pointers import Pointer
from convolt.kernels.cpu.window_tiles import Axis
from convolt.problems.integers import ceil_div
from convolt.problems.window import Window
from convolt.runtime.threads import threads_for

_SAMPLE_COST = 16  # of interpolating one channel, in multiply-adds
_TASKS = 16  # for a gradient; more would take more partial sums
_FEWEST_TASKS = 4  # for which a task's products may lose their widest tiles
_WIDE_TASK, _NARROW_TASK = 64, 16  # channels: those of the widest tile, and of a cache line


def forward(
    window: Window, operands: Operands[Tensor], bias: Tensor | None, output: Tensor, copy: Copy
) -> None:
    layer, staging = _layer(window, operands), _staging(operands, copy)
    sources = _sources(staging, operands)
    weight = staging.source(_as_matrix(operands.weight), channels_last=True)
    bias = weight.new_zeros(layer.outputs) if bias is None else bias
    bias = staging.source(bias, channels_last=False)
    target = staging.target(output, channels_last=True)
    tasks = layer.batch * blocks_per_sample(layer)
    _run(deform.forward, layer, tasks, layer.channels, *sources, weight, bias, target)
    staging.deliver(target, output)


def backward(
    window: Window,
    operands: Operands[Tensor],
    grad_output: Tensor,
    grads: Gradients[Tensor],
    copy: Copy,
) -> None:
    layer, staging = _layer(window, operands), _staging(operands, copy)
    sources = _sources(staging, operands)
    grad_output = staging.source(grad_output, channels_last=True)
    if grads.weight is not None:
        _weight_grad(layer, staging, sources, grad_output, grads.weight)
    if any(grad is not None for grad in (grads.input, grads.offset, grads.mask)):
        weight = _as_matrix(operands.weight) if layer.is_depthwise else operands.weight
        weight = staging.source(weight, channels_last=True)
        _data_grad(layer, staging, (*sources, weight), grad_output, grads)


def _weight_grad(
    layer: Layer, staging: Staging, sources: tuple[Tensor, ...], grad_output: Tensor, grad: Tensor
) -> None:
    channels = min(n for n in _task_widths(layer) if n >= min(_WIDE_TASK, layer.channels))
    parts = layer.channels // channels
    splits = min(ceil_div(_TASKS, parts), layer.batch * blocks_per_sample(layer))
    partials = staging.empty(grad, splits, *grad.shape[1:], layer.outputs)
    _run(deform.weight_grad, layer, splits * parts, channels, *sources, grad_output, partials)
    partials = partials.movedim(-1, 1)
    if grad.is_contiguous():  # a plain transpose, for which there is a kernel
        partials, grad = partials.flatten(2)[:, None], _as_matrix(grad)
    staging.deliver_sum(partials, grad)


def _data_grad(
    layer: Layer,
    staging: Staging,
    sources: tuple[Tensor, ...],
    grad_output: Tensor,
    grads: Gradients[Tensor],
) -> None:
    channels = _data_task_channels(layer)
    tasks = layer.batch * layer.channels // channels
    parts = ceil_div(layer.offset_channels, channels)
    input, offset, _, mask = grads
    unused = grad_output.new_empty(0)
    input_sums = unused if input is None else staging.target(input, channels_last=True)
    partials = [unused if g is None else staging.partials(g, parts) for g in (offset, mask)]
    wanted = input is not None, offset is not None, mask is not None
    tensors = *sources, grad_output, input_sums, *partials
    _run(deform.data_grad, layer, tasks, channels, *tensors, wanted)
    if input is not None:
        staging.deliver(input_sums, input)
    for terms, grad in zip(partials, (offset, mask), strict=True):
        if grad is not None:
            staging.deliver_sum(terms, grad)


def _data_task_channels(layer: Layer) -> int:
    """As many as leave enough tasks: each part of an offset group finds its corners again."""
    widths = _task_widths(layer)
    for width in widths:
        tasks = layer.batch * layer.channels // width
        if tasks >= (_TASKS if width > _WIDE_TASK else _FEWEST_TASKS):
            return width
    return widths[-1]


def _task_widths(layer: Layer) -> list[int]:
    """From the widest: all channels, then equal shares that are whole offset groups or divide one.

    Shares are whole cache lines, so that threads write to none in common.
    """
    group, widest = layer.offset_channels, layer.channels // 2 // _NARROW_TASK * _NARROW_TASK
    shares = [n for n in range(widest, 0, -_NARROW_TASK) if layer.channels % n == 0]
    return [layer.channels, *(n for n in shares if n % group == 0 or group % n == 0)]


def _run(
    function: Callable[..., None],
    layer: Layer,
    tasks: int,
    channels: int,
    *values: Any,
) -> None:
    input = values[0]
    samples = layer.batch * layer.pixels * layer.taps * layer.channels
    threads = min(threads_for(samples * (layer.group_outputs + _SAMPLE_COST)), tasks)
    product = _product(input.dtype, layer.is_depthwise)
    job = deform.Job(tasks, channels, product.address)
    scratch = (INDEX_CELLS, torch.int32), (float_cells(channels), input.dtype)
    launch(function, threads, job, layer, *values, scratch=scratch)


@functools.cache
def _product(dtype: torch.dtype, is_depthwise: bool) -> Any:
    function = products.cell_product if is_depthwise else products.matrix_product
    matrices, counts = [Pointer(dtype), numba.int64] * 3, [numba.int64] * (3 if is_depthwise else 5)
    return callback(function, *matrices, *counts)


def _staging(operands: Operands[Tensor], copy: Copy) -> Staging:
    return Staging(torch.promote_types(operands.input.dtype, torch.float32), copy)


def _sources(staging: Staging, operands: Operands[Tensor]) -> tuple[Tensor, ...]:
    """The input, offsets and masks."""
    input = staging.source(operands.input, channels_last=True)
    offsets = staging.source(operands.offset, channels_last=False)
    if operands.mask is None:
        return input, offsets, input.new_empty(0)
    return input, offsets, staging.source(operands.mask, channels_last=False)


def _as_matrix(weight: Tensor) -> Tensor:
    """With its outputs in the place of channels, so that channels-last order transposes it."""
    return weight.flatten(1)[None]


def _layer(window: Window, operands: Operands[Tensor]) -> Layer:
    input, offset, weight, mask = operands
    (batch, channels, *size), (outputs, group_channels) = input.shape, weight.shape[:2]
    output_size, taps = offset.shape[2:], math.prod(window.kernel)
    settings = size, output_size, window.kernel, window.stride, window.dilation, window.before
    untiled = 0, 0
    axes = [Axis(*map(int, each + untiled)) for each in zip(*settings, strict=True)]
    return Layer(
        axes=(axes[0], axes[1], axes[-1]),
        rank=window.rank,
        batch=batch,
        cells=math.prod(size),
        pixels=math.prod(output_size),
        taps=taps,
        channels=channels,
        outputs=outputs,
        group_channels=group_channels,
        group_outputs=outputs * group_channels // channels,
        offset_channels=channels * taps * window.rank // offset.shape[1],
        is_depthwise=group_channels == 1 and outputs == channels,
        has_mask=mask is not None,
    )
