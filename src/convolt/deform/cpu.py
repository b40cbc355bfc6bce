"""The CPU's kernels for deformable convolution and its gradients, in two or three dimensions.

Layout: contiguous, in float32 or float64.
    input [image, pixel, channel], output [image, pixel, output], and their gradients likewise
    offsets [image, offset group, tap, axis, pixel], masks [image, offset group, tap, pixel]
    weight [channel in its group, tap, output], unless a kernel says otherwise
Tiles: one tap of a block of pixels, by the channels of a task.
Fast because: a tile is multiplied while it is in the cache, and positions serve many channels.

Threads claim tasks. The shapes alone decide the tasks, and each sum belongs to one, so any number
of threads gives the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.deform.algorithms import DeformProblem
from convolt.deform.cpu_gemm import compiled, multiply
from convolt.deform.cpu_samples import (
    INDEX_ELEMENTS,
    Block,
    Dims,
    Scratch,
    blocks_per_image,
    divide_scratch,
    enter_block,
    fill_columns,
    fill_dots,
    find_corners,
    float_elements,
    groups_over,
    scatter_columns,
    store_slopes,
    within_group,
)
from convolt.device.cpu.compiler import inlined
from convolt.device.cpu.launch import claims, launch
from convolt.device.cpu.pointers import Pointer, clear
from convolt.device.cpu.tiles import Axis, Span, length
from convolt.device.cpu.vectors import lanes, load, store, zeros
from convolt.memory_order.algorithms import copy_into
from convolt.runtime.threads import prefer_huge_pages, threads_for

_SAMPLE_COST = 16  # of interpolating one channel, in MACs
_TASKS = 16  # for a gradient; more would take more partial sums
_FEWEST_TASKS = 4  # for which a task's GEMMs may lose their widest tiles
_WIDE_TASK, _NARROW_TASK = 64, 16  # channels: those of the widest tile, and of a cache line


class Job(NamedTuple):
    tasks: int
    task_channels: int
    product: int  # the address of `elementwise_product` if depthwise, else of `matrix_product`


def dims_of(problem: DeformProblem) -> Dims:
    window, (batch, channels, *size) = problem.window, problem.input.shape
    (outputs, group_channels), output_size = problem.weight.shape[:2], problem.offset.shape[2:]
    settings = size, output_size, window.kernel, window.stride, window.dilation, window.before
    untiled = 0, 0
    axes = [Axis(*map(int, each + untiled)) for each in zip(*settings, strict=True)]
    return Dims(
        axes=(axes[0], axes[1], axes[-1]),
        rank=window.rank,
        batch=batch,
        input_pixels=math.prod(size),
        pixels=math.prod(output_size),
        taps=problem.taps,
        channels=channels,
        outputs=outputs,
        group_channels=group_channels,
        group_outputs=outputs * group_channels // channels,
        offset_channels=channels // problem.offset_groups,
        is_depthwise=problem.is_depthwise,
        has_mask=problem.mask is not None,
    )


def forward(dims: Dims, *tensors: Any) -> None:
    """Like `backward`, it takes the problem's operands."""
    input, offset, weight, mask, bias, output = tensors
    sources, dtype = _sources(input, offset, mask), sum_dtype(input.dtype)
    weight = _staged(_as_matrix(weight), dtype, channels_last=True)
    bias = weight.new_zeros(dims.outputs) if bias is None else _staged(bias, dtype)
    target = _target(output, dtype, channels_last=True)
    tasks = dims.batch * blocks_per_image(dims)
    _run(forward_kernel, dims, tasks, dims.channels, *sources, weight, bias, target)
    _deliver(target, output)


def forward_kernel(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    dims: Dims,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    weight: Pointer,
    bias: Pointer,
    output: Pointer,
) -> None:
    """A task is a block, with all channels."""
    scratch = divide_scratch(indices, floats, dims.channels)
    channels = Span(0, dims.channels)
    for task in claims(unclaimed, job.tasks, 1):
        block = enter_block(dims, scratch.origins, task)
        acc = output + (block.image * dims.pixels + block.first) * dims.outputs
        for pixel in range(block.pixels):
            _copy_row(bias, acc + pixel * dims.outputs, dims.outputs)
        for tap in range(dims.taps):
            fill_columns(dims, scratch, block, input, offsets, masks, channels, tap)
            weights = weight + tap * dims.outputs
            if dims.is_depthwise:
                target, left = (acc, dims.outputs), (scratch.columns, scratch.pitch)
                shape = block.pixels, dims.outputs
                multiply(job.product, target, left, (weights, 0), shape, True)
                continue
            for group in range(dims.channels // dims.group_channels):
                first = group * dims.group_outputs
                target = acc + first, dims.outputs
                left = scratch.columns + group * dims.group_channels, scratch.pitch
                right = weights + first, dims.taps * dims.outputs
                shape, terms = (block.pixels, dims.group_outputs), dims.group_channels
                multiply(job.product, target, left, right, shape, True, terms)


@inlined
def _copy_row(source: Pointer, target: Pointer, count: int) -> None:
    register, scalar = zeros(target, 1), zeros(target, 0)
    whole = count & -lanes(register)
    for index in range(0, whole, lanes(register)):
        store(target + index, load(source + index, register))
    for index in range(whole, count):
        store(target + index, load(source + index, scalar))


def backward(dims: Dims, *tensors: Any) -> None:
    input, offset, weight, mask, grad_output = tensors[:5]
    input_grad, offset_grad, weight_grad, mask_grad = tensors[5:]
    sources, dtype = _sources(input, offset, mask), sum_dtype(input.dtype)
    grad_output = _staged(grad_output, dtype, channels_last=True)
    if weight_grad is not None:
        _weight_grad(dims, (*sources, grad_output), weight_grad)
    data_grads = input_grad, offset_grad, mask_grad
    if any(grad is not None for grad in data_grads):
        weight = _as_matrix(weight) if dims.is_depthwise else weight
        weight = _staged(weight, dtype, channels_last=True)
        _data_grad(dims, (*sources, weight, grad_output), *data_grads)


def _weight_grad(dims: Dims, sources: tuple[Tensor, ...], grad: Tensor) -> None:
    channels = min(n for n in _task_widths(dims) if n >= min(_WIDE_TASK, dims.channels))
    parts = dims.channels // channels
    splits = min(ceil_div(_TASKS, parts), dims.batch * blocks_per_image(dims))
    partials = _empty(sources[0].dtype, splits, *grad.shape[1:], dims.outputs)
    _run(weight_grad_kernel, dims, splits * parts, channels, *sources, partials)
    partials = partials.movedim(-1, 1)
    if grad.is_contiguous():  # a plain transpose, for which there is a kernel
        partials, grad = partials.flatten(2)[:, None], _as_matrix(grad)
    _deliver_sum(partials, grad)


def weight_grad_kernel(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    dims: Dims,
    input: Pointer,
    offsets: Pointer,
    masks: Pointer,
    grad_output: Pointer,
    partials: Pointer,
) -> None:
    """A task is some channels of a split of the blocks. Each split has its own partial gradient."""
    scratch = divide_scratch(indices, floats, job.task_channels)
    splits = job.tasks * job.task_channels // dims.channels
    blocks, pitch = dims.batch * blocks_per_image(dims), dims.taps * dims.outputs
    for task in claims(unclaimed, job.tasks, 1):
        split, channels = _divide(dims, job, task)
        groups = groups_over(channels, dims.group_channels)
        first_block = blocks * split // splits
        for number in range(first_block, blocks * (split + 1) // splits):
            block, adds = enter_block(dims, scratch.origins, number), number > first_block
            grads = grad_output + (block.image * dims.pixels + block.first) * dims.outputs
            for tap in range(dims.taps):
                fill_columns(dims, scratch, block, input, offsets, masks, channels, tap)
                acc = partials + (split * dims.group_channels * pitch + tap * dims.outputs)
                if dims.is_depthwise:
                    target, left = (acc + channels.start, 0), (scratch.columns, scratch.pitch)
                    right = grads + channels.start, dims.outputs
                    shape = block.pixels, length(channels)
                    multiply(job.product, target, left, right, shape, adds)
                    continue
                for group in range(groups.start, groups.stop):
                    own = within_group(channels, group, dims.group_channels)
                    first = group * dims.group_outputs
                    target = acc + (own.start % dims.group_channels * pitch + first), pitch
                    left = scratch.columns + (own.start - channels.start), 1
                    right = grads + first, dims.outputs
                    shape = length(own), dims.group_outputs
                    terms, step = block.pixels, scratch.pitch
                    multiply(job.product, target, left, right, shape, adds, terms, step)


def _data_grad(dims: Dims, sources: tuple[Tensor, ...], *grads: Tensor | None) -> None:
    """The gradients are those of the input, offset and mask."""
    channels, dtype, unused = _data_task_channels(dims), sources[0].dtype, sources[0].new_empty(0)
    tasks, parts = dims.batch * dims.channels // channels, ceil_div(dims.offset_channels, channels)
    input_grad, *others = grads
    input_acc = unused if input_grad is None else _target(input_grad, dtype, channels_last=True)
    partials = [unused if grad is None else _partials(grad, dtype, parts) for grad in others]
    wanted = tuple([grad is not None for grad in grads])
    _run(data_grad_kernel, dims, tasks, channels, *sources, input_acc, *partials, wanted)
    if input_grad is not None:
        _deliver(input_acc, input_grad)
    for terms, grad in zip(partials, others, strict=True):
        if grad is not None:
            _deliver_sum(terms, grad)


def data_grad_kernel(
    job: Job,
    unclaimed: Pointer,
    indices: Pointer,
    floats: Pointer,
    dims: Dims,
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
    """The gradients of input, offsets and masks. A task is some channels of an image.

    The weight is [output, tap, channel in its group], unless the layer is depthwise. Tasks take
    whole offset groups or equal parts of one, and each part has its own partial gradients.
    """
    scratch = divide_scratch(indices, floats, job.task_channels)
    wants_input, wants_offset, wants_mask = wanted
    blocks = blocks_per_image(dims)
    mask_elements = dims.batch * dims.channels // dims.offset_channels * dims.taps * dims.pixels
    for task in claims(unclaimed, job.tasks, 1):
        image, channels = _divide(dims, job, task)
        groups = groups_over(channels, dims.offset_channels)
        part = channels.start % dims.offset_channels // job.task_channels
        offset_grad = offset_partials + part * mask_elements * dims.rank
        mask_grad = mask_partials + part * mask_elements
        if wants_input:
            for pixel in range(image * dims.input_pixels, (image + 1) * dims.input_pixels):
                clear(input_grad + (pixel * dims.channels + channels.start), job.task_channels)
        for number in range(image * blocks, (image + 1) * blocks):
            block = enter_block(dims, scratch.origins, number)
            grads = grad_output + (image * dims.pixels + block.first) * dims.outputs
            for tap in range(dims.taps):
                _fill_column_grads(dims, job, scratch, block, grads, weight, channels, tap)
                for group in range(groups.start, groups.stop):
                    find_corners(dims, scratch, block, offsets, masks, group, tap)
                    if wants_input:
                        scatter_columns(dims, scratch, block, input_grad, channels, group)
                    if wants_offset or wants_mask:
                        fill_dots(dims, scratch, block, input, channels, group)
                    for along in range(-1 if wants_mask else 0, dims.rank if wants_offset else 0):
                        target = mask_grad if along < 0 else offset_grad
                        store_slopes(dims, scratch, block, target, group, tap, along)


@inlined
def _fill_column_grads(
    dims: Dims,
    job: Job,
    scratch: Scratch,
    block: Block,
    grads: Pointer,
    weight: Pointer,
    channels: Span,
    tap: int,
) -> None:
    if dims.is_depthwise:
        target, left = (scratch.columns, scratch.pitch), (grads + channels.start, dims.outputs)
        right = weight + (tap * dims.outputs + channels.start), 0
        multiply(job.product, target, left, right, (block.pixels, length(channels)), False)
        return
    groups, pitch = groups_over(channels, dims.group_channels), dims.taps * dims.group_channels
    for group in range(groups.start, groups.stop):
        own = within_group(channels, group, dims.group_channels)
        first = group * dims.group_outputs
        weights = weight + (first * pitch + tap * dims.group_channels)
        target = scratch.columns + (own.start - channels.start), scratch.pitch
        left = grads + first, dims.outputs
        right = weights + own.start % dims.group_channels, pitch
        shape = block.pixels, length(own)
        multiply(job.product, target, left, right, shape, False, dims.group_outputs)


@inlined
def _divide(dims: Dims, job: Job, task: int) -> tuple[int, Span]:
    """A task's image or split, and its channels."""
    outer, first = divmod(task * job.task_channels, dims.channels)
    return outer, Span(first, first + job.task_channels)


def _data_task_channels(dims: Dims) -> int:
    """As many as leave enough tasks: each part of an offset group finds its corners again."""
    widths = _task_widths(dims)
    for width in widths:
        tasks = dims.batch * dims.channels // width
        if tasks >= (_TASKS if width > _WIDE_TASK else _FEWEST_TASKS):
            return width
    return widths[-1]


def _task_widths(dims: Dims) -> list[int]:
    """From the widest: all channels, then equal parts that are whole offset groups or divide one.

    Parts are whole cache lines, so that threads write to none in common.
    """
    group, widest = dims.offset_channels, dims.channels // 2 // _NARROW_TASK * _NARROW_TASK
    parts = [n for n in range(widest, 0, -_NARROW_TASK) if dims.channels % n == 0]
    return [dims.channels, *(n for n in parts if n % group == 0 or group % n == 0)]


def _run(kernel: Callable[..., None], dims: Dims, tasks: int, channels: int, *values: Any) -> None:
    dtype, samples = values[0].dtype, dims.batch * dims.pixels * dims.taps * dims.channels
    threads = min(threads_for(samples * (dims.group_outputs + _SAMPLE_COST)), tasks)
    job = Job(tasks, channels, compiled(dtype, dims.is_depthwise).address)
    scratch = (INDEX_ELEMENTS, torch.int32), (float_elements(channels), dtype)
    launch(kernel, threads, job, dims, *values, scratch=scratch)


# Staging. Tensors keep torch's axes, and one that already fits the kernels is used as it is.


def _sources(input: Tensor, offset: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    dtype = sum_dtype(input.dtype)
    input, offset = _staged(input, dtype, channels_last=True), _staged(offset, dtype)
    return input, offset, input.new_empty(0) if mask is None else _staged(mask, dtype)


def _as_matrix(weight: Tensor) -> Tensor:
    """With its outputs in the place of channels, so that channels-last order transposes it."""
    return weight.flatten(1)[None]


def _staged(tensor: Tensor, dtype: torch.dtype, *, channels_last: bool = False) -> Tensor:
    tensor = tensor.resolve_neg().to(dtype)
    staged = _target(tensor, dtype, channels_last=channels_last)
    _deliver(tensor, staged)
    return staged


def _target(result: Tensor, dtype: torch.dtype, *, channels_last: bool = False) -> Tensor:
    """To be written, and then delivered to the result."""
    ordered = result.movedim(1, -1) if channels_last else result
    if result.dtype is dtype and ordered.is_contiguous():
        return result
    staged = _empty(dtype, *ordered.shape)
    return staged.movedim(-1, 1) if channels_last else staged


def _partials(result: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    """A contiguous stack of terms, to be written and then delivered as their sum."""
    return _target(result, dtype)[None] if count == 1 else _empty(dtype, count, *result.shape)


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    prefer_huge_pages(tensor, tensor.nbytes)
    return tensor


def _deliver(source: Tensor, target: Tensor) -> None:
    if source.data_ptr() != target.data_ptr():
        copy_into(source.to(target.dtype), target)


def _deliver_sum(partials: Tensor, target: Tensor) -> None:
    """Adds in turn, since the order of torch's `sum` may depend on the number of threads."""
    _deliver(functools.reduce(Tensor.add_, partials.unbind()), target)
