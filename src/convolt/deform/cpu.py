"""Deformable convolution and its gradients, in two or three dimensions.

Layout: contiguous, in float32 or float64.
    input [sample, cell, channel], output [sample, pixel, output], and their gradients likewise
    offsets [sample, offset group, tap, axis, pixel], masks [sample, offset group, tap, pixel]
    weight [channel in its group, tap, output], unless a kernel says otherwise
Tiles: one tap of a block of pixels, by the channels of a task.
Fast because: a tile is multiplied while it is in the cache, and positions serve many channels.

Threads claim tasks. Each sum belongs to one task, so no result depends on the number of threads.

Work is divided by the layer's shape alone, so that any number of threads gives the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import torch
from torch import Tensor

from convolt.core.geometry import Window, ceil_div
from convolt.deform import cpu_products
from convolt.deform.cpu_products import multiply_cells, multiply_matrices
from convolt.deform.cpu_samples import (
    INDEX_CELLS,
    Block,
    Layer,
    Scratch,
    blocks_per_sample,
    divide_scratch,
    enter_block,
    fill_columns,
    fill_dots,
    find_corners,
    float_cells,
    groups_over,
    scatter_columns,
    store_slopes,
    within_group,
)
from convolt.deform.problem import Gradients, Operands
from convolt.device.cpu.compiler import callback, inlined
from convolt.device.cpu.launch import launch
from convolt.device.cpu.pointers import Pointer, claim, clear
from convolt.device.cpu.tiles import Axis, Span, length
from convolt.device.cpu.vectors import lanes, load, store, zeros
from convolt.runtime.threads import prefer_huge_pages, threads_for

Copy = Callable[[Tensor, Tensor], None]  # from a source to a target of its dtype, in any order


_SAMPLE_COST = 16  # of interpolating one channel, in multiply-adds
_TASKS = 16  # for a gradient; more would take more partial sums
_FEWEST_TASKS = 4  # for which a task's products may lose their widest tiles
_WIDE_TASK, _NARROW_TASK = 64, 16  # channels: those of the widest tile, and of a cache line


class Job(NamedTuple):
    tasks: int
    task_channels: int
    product: int  # the address of `cell_product` in a depthwise layer, else of `matrix_product`


def forward_kernel(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    layer: Layer,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    weight: Pointer,
    bias: Pointer,
    output: Pointer,
) -> None:
    """A task is a block, with all channels."""
    scratch = divide_scratch(indices, floats, layer.channels)
    channels = Span(0, layer.channels)
    task = claim(unclaimed, 1)
    while task < job.tasks:
        block = enter_block(layer, scratch.origins, task)
        sums = output + (block.sample * layer.pixels + block.first) * layer.outputs
        for pixel in range(block.pixels):
            _copy_row(bias, sums + pixel * layer.outputs, layer.outputs)
        for tap in range(layer.taps):
            fill_columns(layer, scratch, block, input, offsets, masks, channels, tap)
            filters = weight + tap * layer.outputs
            if layer.is_depthwise:
                target, left = (sums, layer.outputs), (scratch.columns, scratch.pitch)
                shape = block.pixels, layer.outputs
                multiply_cells(job.product, target, left, (filters, 0), shape, True)
                continue
            for group in range(layer.channels // layer.group_channels):
                first = group * layer.group_outputs
                target = sums + first, layer.outputs
                left = scratch.columns + group * layer.group_channels, scratch.pitch
                right = filters + first, layer.taps * layer.outputs
                shape, terms = (block.pixels, layer.group_outputs), layer.group_channels
                multiply_matrices(job.product, target, left, right, shape, True, terms, 1)
        task = claim(unclaimed, 1)


def weight_grad(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    layer: Layer,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    grad_output: Pointer,
    partials: Pointer,
) -> None:
    """A task is some channels of a split of the blocks. Each split has its own partial gradient."""
    scratch = divide_scratch(indices, floats, job.task_channels)
    splits = job.tasks * job.task_channels // layer.channels
    blocks, pitch = layer.batch * blocks_per_sample(layer), layer.taps * layer.outputs
    task = claim(unclaimed, 1)
    while task < job.tasks:
        split, channels = _divide(layer, job, task)
        groups = groups_over(channels, layer.group_channels)
        first_block = blocks * split // splits
        for number in range(first_block, blocks * (split + 1) // splits):
            block, adds = enter_block(layer, scratch.origins, number), number > first_block
            grads = grad_output + (block.sample * layer.pixels + block.first) * layer.outputs
            for tap in range(layer.taps):
                fill_columns(layer, scratch, block, input, offsets, masks, channels, tap)
                sums = partials + (split * layer.group_channels * pitch + tap * layer.outputs)
                if layer.is_depthwise:
                    target, left = (sums + channels.start, 0), (scratch.columns, scratch.pitch)
                    right = grads + channels.start, layer.outputs
                    shape = block.pixels, length(channels)
                    multiply_cells(job.product, target, left, right, shape, adds)
                    continue
                for group in range(groups.start, groups.stop):
                    own = within_group(channels, group, layer.group_channels)
                    first = group * layer.group_outputs
                    target = sums + (own.start % layer.group_channels * pitch + first), pitch
                    left = scratch.columns + (own.start - channels.start), 1
                    right = grads + first, layer.outputs
                    shape = length(own), layer.group_outputs
                    terms, step = block.pixels, scratch.pitch
                    multiply_matrices(job.product, target, left, right, shape, adds, terms, step)
        task = claim(unclaimed, 1)


def data_grad(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    layer: Layer,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    weight: Pointer,
    grad_output: Pointer,
    input_grad: Pointer,
    offset_partials: Pointer,
    mask_partials: Pointer,
    wanted: tuple[bool, bool, bool],
) -> None:
    """The gradients of input, offsets and masks. A task is some channels of a sample.

    The weight is [output, tap, channel in its group], unless the layer is depthwise. Tasks take
    whole offset groups or equal parts of one, and each part has its own partial gradients.
    """
    scratch = divide_scratch(indices, floats, job.task_channels)
    wants_input, wants_offset, wants_mask = wanted
    blocks = blocks_per_sample(layer)
    mask_cells = layer.batch * layer.channels // layer.offset_channels * layer.taps * layer.pixels
    task = claim(unclaimed, 1)
    while task < job.tasks:
        sample, channels = _divide(layer, job, task)
        groups = groups_over(channels, layer.offset_channels)
        part = channels.start % layer.offset_channels // job.task_channels
        offset_grad = offset_partials + part * mask_cells * layer.rank
        mask_grad = mask_partials + part * mask_cells
        if wants_input:
            for cell in range(sample * layer.cells, (sample + 1) * layer.cells):
                clear(input_grad + (cell * layer.channels + channels.start), job.task_channels)
        for number in range(sample * blocks, (sample + 1) * blocks):
            block = enter_block(layer, scratch.origins, number)
            grads = grad_output + (sample * layer.pixels + block.first) * layer.outputs
            for tap in range(layer.taps):
                _fill_column_grads(layer, job, scratch, block, grads, weight, channels, tap)
                for group in range(groups.start, groups.stop):
                    find_corners(layer, scratch, block, offsets, masks, group, tap)
                    if wants_input:
                        scatter_columns(layer, scratch, block, input_grad, channels, group)
                    if wants_offset or wants_mask:
                        fill_dots(layer, scratch, block, input, channels, group)
                    for along in range(-1 if wants_mask else 0, layer.rank if wants_offset else 0):
                        target = mask_grad if along < 0 else offset_grad
                        store_slopes(layer, scratch, block, target, group, tap, along)
        task = claim(unclaimed, 1)


@inlined
def _fill_column_grads(
    layer: Layer,
    job: Job,
    scratch: Scratch,
    block: Block,
    grads: Pointer,
    weight: Pointer,
    channels: Span,
    tap: int,
) -> None:
    if layer.is_depthwise:
        target, left = (scratch.columns, scratch.pitch), (grads + channels.start, layer.outputs)
        right = weight + (tap * layer.outputs + channels.start), 0
        multiply_cells(job.product, target, left, right, (block.pixels, length(channels)), False)
        return
    groups, pitch = groups_over(channels, layer.group_channels), layer.taps * layer.group_channels
    for group in range(groups.start, groups.stop):
        own = within_group(channels, group, layer.group_channels)
        first = group * layer.group_outputs
        filters = weight + (first * pitch + tap * layer.group_channels)
        target = scratch.columns + (own.start - channels.start), scratch.pitch
        left = grads + first, layer.outputs
        right = filters + own.start % layer.group_channels, pitch
        shape = block.pixels, length(own)
        multiply_matrices(job.product, target, left, right, shape, False, layer.group_outputs, 1)


@inlined
def _divide(layer: Layer, job: Job, task: int) -> tuple[int, Span]:
    """A task's sample or split, and its channels."""
    outer, first = divmod(task * job.task_channels, layer.channels)
    return outer, Span(first, first + job.task_channels)


@inlined
def _copy_row(source: Pointer, target: Pointer, cells: int) -> None:
    register, scalar = zeros(target, 1), zeros(target, 0)
    whole = cells & -lanes(register)
    for cell in range(0, whole, lanes(register)):
        store(target + cell, load(source + cell, register))
    for cell in range(whole, cells):
        store(target + cell, load(source + cell, scalar))


class Staging(NamedTuple):
    """Tensors keep torch's axes. One that already fits is used as it is."""

    dtype: torch.dtype
    copy: Copy

    def source(self, tensor: Tensor, *, channels_last: bool) -> Tensor:
        tensor = tensor.resolve_neg().to(self.dtype)
        staged = self.target(tensor, channels_last=channels_last)
        self.deliver(tensor, staged)
        return staged

    def target(self, result: Tensor, *, channels_last: bool) -> Tensor:
        """To be written, and then delivered to the result."""
        ordered = result.movedim(1, -1) if channels_last else result
        if result.dtype is self.dtype and ordered.is_contiguous():
            return result
        staged = self.empty(result, *ordered.shape)
        return staged.movedim(-1, 1) if channels_last else staged

    def partials(self, result: Tensor, count: int) -> Tensor:
        """A contiguous stack of terms, to be written and then delivered as their sum."""
        if count == 1:
            return self.target(result, channels_last=False)[None]
        return self.empty(result, count, *result.shape)

    def empty(self, like: Tensor, *shape: int) -> Tensor:
        tensor = like.new_empty(shape, dtype=self.dtype)
        prefer_huge_pages(tensor, tensor.nbytes)
        return tensor

    def deliver(self, source: Tensor, target: Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            self.copy(source.to(target.dtype), target)

    def deliver_sum(self, partials: Tensor, target: Tensor) -> None:
        """Adds in turn, since the order of torch's `sum` may depend on the number of threads."""
        total, *others = partials.unbind()
        for term in others:
            total.add_(term)
        self.deliver(total, target)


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
    _run(forward_kernel, layer, tasks, layer.channels, *sources, weight, bias, target)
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
    _run(weight_grad, layer, splits * parts, channels, *sources, grad_output, partials)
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
    _run(data_grad, layer, tasks, channels, *tensors, wanted)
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
    job = Job(tasks, channels, product.address)
    scratch = (INDEX_CELLS, torch.int32), (float_cells(channels), input.dtype)
    launch(function, threads, job, layer, *values, scratch=scratch)


@functools.cache
def _product(dtype: torch.dtype, is_depthwise: bool) -> Any:
    function = cpu_products.cell_product if is_depthwise else cpu_products.matrix_product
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
