"""Checking a deformable convolution's shapes and settings.

Nothing here sees a tensor, so eager calls look the outcome up in a cache.
"""

import math
from typing import Any, NamedTuple

from convolt.functional import arguments
from convolt.functional.layouts import Layout
from convolt.functional.limits import check_limits
from convolt.planning.tasks import Shape
from convolt.problems.window import Window


class DeformRequest(NamedTuple):
    window: Window
    shape: Shape  # of the result, in the caller's axes
    layout: Layout  # of the input; offset, mask and result have it too, with a channel axis


def read_request(
    input: Shape,
    offset: Shape,
    weight: Shape,
    bias: Shape | None,
    mask: Shape | None,
    settings: tuple[Any, ...],
) -> DeformRequest:
    stride, padding, dilation, layout = settings
    input, offset, weight = tuple(input), tuple(offset), tuple(weight)
    axes = _read_layout(input, weight, layout)
    batch, channels, *size = axes.shape_to_torch(input)
    out_channels, group_channels, *kernel = axes.of_weight().shape_to_torch(weight)
    if any(length == 0 for length in (channels, group_channels, *kernel)):
        raise ValueError(
            f"input of shape {input} and weight of shape {weight} leave nothing to sample; "
            "pass at least one input channel, and one tap per axis."
        )
    if channels % group_channels != 0 or out_channels % (channels // group_channels) != 0:
        raise ValueError(
            f"input of shape {input} has {channels} channels, which make no whole groups with "
            f"weight of shape {weight}; pass a weight for (out, in / groups) channels, where "
            f"groups divides both, and check that the axes are {axes.letters}."
        )
    if bias is not None and tuple(bias) != (out_channels,):
        raise ValueError(
            f"bias has shape {tuple(bias)}; pass one value per output channel, ({out_channels},)."
        )
    window = _read_window(tuple(size), tuple(kernel), stride, padding, dilation)
    check_limits(window, (batch, channels, *size))
    output_size, output_axes = window.output_size(tuple(size)), axes.with_channels()

    def with_channels(count: int) -> Shape:
        return output_axes.shape_from_torch((batch, count, *output_size), axes.batch_shape(input))

    taps, offset_groups = math.prod(kernel), 1
    if len(offset) == len(output_axes.letters):
        offset_groups = output_axes.shape_to_torch(offset)[1] // (taps * window.rank)
    if offset_groups == 0 or offset != with_channels(offset_groups * taps * window.rank):
        raise ValueError(
            f"offset has shape {offset}; pass {with_channels(taps * window.rank)}, which is "
            f"{window.rank} channels for each of {taps} taps at the output's size, "
            "or a multiple of those channels for several offset groups."
        )
    if channels % offset_groups != 0:
        raise ValueError(
            f"offset of shape {offset} holds {offset_groups} offset groups; "
            f"pass a number of them that divides the input's {channels} channels."
        )
    if mask is not None and tuple(mask) != with_channels(offset_groups * taps):
        raise ValueError(
            f"mask has shape {tuple(mask)}; pass {with_channels(offset_groups * taps)}, "
            "which is one channel for each tap of each offset group."
        )
    return DeformRequest(window, with_channels(out_channels), axes)


def _read_layout(input: Shape, weight: Shape, layout: object) -> Layout:
    rank = len(weight) - 2
    if rank not in (2, 3):
        raise ValueError(
            f"weight of shape {weight} must have 4 or 5 axes: two for channels and 2 or 3 for the "
            "kernel."
        )
    if layout is None:
        if len(input) not in (rank + 1, rank + 2):
            raise ValueError(
                f"input of shape {input} does not suit a {rank}-D weight of shape {weight}; pass "
                f"{rank + 2} axes, or {rank + 1} without a batch, or name the axes with layout=."
            )
        return Layout.torch_axes(rank, batched=len(input) == rank + 2)
    named = Layout.parse(layout, rank)
    if len(named.letters) != len(input):
        raise ValueError(
            f"layout={layout!r} does not suit input of shape {input}; "
            "pass one letter for each axis."
        )
    return named


def _read_window(size: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any) -> Window:
    rank = len(kernel)
    stride = arguments.integers("stride", stride, rank, 1)
    dilation = arguments.integers("dilation", dilation, rank, 1)
    span = tuple([dilation[axis] * (kernel[axis] - 1) + 1 for axis in range(rank)])
    before, after = arguments.padding_widths(padding, size, span, stride)
    for axis in range(rank):
        padded = size[axis] + before[axis] + after[axis]
        if padded < span[axis]:
            raise ValueError(
                f"input is too small for the weight: spatial axis {axis} has {padded} cells with "
                f"padding={padding!r}, and the kernel spans {span[axis]}. Pad more, or use a "
                "smaller kernel or dilation."
            )
    return Window(kernel, stride, dilation, before, after, ("zeros",) * rank)
