"""Deformable convolution.

Nothing here sees a tensor, so eager calls look the outcome up in a cache.
"""

# The kind of array that comes back is settled at run time.
# mypy: warn-return-any=False
from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from convolt.compat import private
from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.arguments import Array, ArrayT, Padding, PerAxis, cached_by_settings, check_tensor
from convolt.core.dispatch import runs_directly
from convolt.core.foreign import run_on_others
from convolt.core.geometry import Shape, Window, check_limits
from convolt.core.layouts import Layout
from convolt.deform import op
from convolt.deform import select as planning
from convolt.deform.op import deform_by_operator, deform_directly
from convolt.deform.problem import Operands

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild


_NAMES = ("input", "offset", "weight", "bias", "mask")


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


_read_cached = cached_by_settings(read_request)


def deform_conv(
    input: ArrayT,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    layout: str | None = None,
) -> ArrayT:
    """Convolve in 2 or 3 dimensions, with each tap of each output pixel moved by an offset.

    The input is interpolated linearly, and is zero outside. The shapes give the rank and both
    numbers of groups. The result is channels-last if the input or the weight is.

    Args:
        input: `(batch, in, *size)` or `(in, *size)`, with any strides.
        offset: `(batch, offset groups * taps * rank, *output size)`, in cells. Its channels count
            axes fastest, the outermost first, then taps. It may have any floating-point dtype.
        weight: `(out, in / groups, *kernel)`.
        bias: One value per output channel.
        stride: One int, or one per axis.
        padding: Any form that `conv` takes.
        dilation: One int, or one per axis.
        mask: `(batch, offset groups * taps, *output size)`, a factor for each sample. It may have
            any floating-point dtype.
        layout: Names the axes of input, offset and mask, as in `"NHWC"`. With C last, the weight
            is `(out, *kernel, in / groups)`.
    """
    return call_deform(input, offset, weight, bias, mask, (stride, padding, dilation, layout))


def builds(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    layout: str | None = None,
) -> tuple[tuple[KernelBuild, ...], tuple[KernelBuild, ...]]:
    """The kernels of `deform_conv`, and those of its backward pass for all gradients.

    The result's gradient is taken to have the result's strides.
    """
    tensors, settings = (input, offset, weight, bias, mask), (stride, padding, dilation, layout)
    request, operands, bias, channels_last = _stage(tensors, settings, True)
    output = op.empty_output(operands, channels_last)
    grads = planning.repeatable_part(op.empty_gradients(operands, [True] * 4))
    forward = planning.forward_program(request.window, operands, bias, output)
    backward = planning.backward_program(request.window, operands, output, grads)
    return forward.builds if forward else (), backward.builds if backward else ()


@traced_only_inline
def call_deform(
    input: Any,
    offset: Any,
    weight: Any,
    bias: Any,
    mask: Any,
    settings: tuple[Any, ...],
    order: bool | None = None,
) -> Any:
    """`order` says whether the result is channels-last, where a layer states that."""
    tensors = (input, offset, weight, bias, mask)
    direct = runs_directly(input, offset, weight) and runs_directly(input, bias, mask)
    if (
        not direct
        and (result := run_on_others(call_deform, _NAMES, tensors, settings, order)) is not None
    ):
        return result
    request, operands, bias, channels_last = _stage(tensors, settings, direct)
    channels_last = channels_last if order is None else order
    deform = deform_directly if direct else deform_by_operator
    result = deform(request.window, operands, bias, channels_last)
    if not request.layout.is_torch:
        layout = request.layout.with_channels()
        result = layout.from_torch(result, request.shape)
        if layout.has_channels_last or not channels_last:
            result = result.contiguous()  # copies only for layouts such as "NCFHW"
    return result


def _stage(
    tensors: tuple[Any, ...], settings: tuple[Any, ...], direct: bool
) -> tuple[DeformRequest, Operands[Tensor], Tensor | None, bool]:
    """Check everything, and give the tensors torch's axes and their final dtype.

    Also tells whether the result is channels-last.
    """
    for name, tensor in zip(_NAMES, tensors, strict=True):
        if name not in ("bias", "mask") if tensor is None else not direct:
            check_tensor(name, tensor)
    shapes = [None if tensor is None else tensor.shape for tensor in tensors]
    read: Any = _read_cached if direct else read_request  # symbolic sizes cannot be hashed
    request: DeformRequest = read(*shapes, settings)

    input, offset, weight, bias, mask = tensors
    if not request.layout.is_torch:
        others = request.layout.with_channels()
        input, weight = request.layout.to_torch(input), request.layout.of_weight().to_torch(weight)
        offset, mask = others.to_torch(offset), None if mask is None else others.to_torch(mask)
    operands = Operands(input, offset, weight, mask)
    if private.autocast_enabled():
        operands, bias = op.autocast(operands, bias)
    op.check_kinds(operands, bias=bias)
    channels_last = (
        request.layout.has_channels_last
        or op.has_channels_last(input)
        or op.has_channels_last(weight)
    )
    return request, operands, bias, channels_last
