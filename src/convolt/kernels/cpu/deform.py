"""Deformable convolution and its gradients, in two or three dimensions.

Layout: contiguous, in float32 or float64.
    input [sample, cell, channel], output [sample, pixel, output], and their gradients likewise
    offsets [sample, offset group, tap, axis, pixel], masks [sample, offset group, tap, pixel]
    weight [channel in its group, tap, output], unless a kernel says otherwise
Tiles: one tap of a block of pixels, by the channels of a task.
Fast because: a tile is multiplied while it is in the cache, and positions serve many channels.

Threads claim tasks. Each sum belongs to one task, so no result depends on the number of threads.
"""

from typing import NamedTuple

from convolt.kernels.cpu.compiler import inlined
from convolt.kernels.cpu.deform_blocks import (
    Block,
    Layer,
    Scratch,
    blocks_per_sample,
    divide_scratch,
    enter_block,
    groups_over,
    within_group,
)
from convolt.kernels.cpu.deform_corners import find_corners, store_slopes
from convolt.kernels.cpu.deform_samples import fill_columns, fill_dots, scatter_columns
from convolt.kernels.cpu.pointers import Pointer, claim, clear
from convolt.kernels.cpu.products import multiply_cells, multiply_matrices
from convolt.kernels.cpu.vectors import lanes, load, store, zeros
from convolt.kernels.cpu.window_tiles import Span, length


class Job(NamedTuple):
    tasks: int
    task_channels: int
    product: int  # the address of `cell_product` in a depthwise layer, else of `matrix_product`


def forward(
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
