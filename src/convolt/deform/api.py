"""`deform_conv`: reading its arguments, and giving its tensors torch's axes."""

# The kind of array that comes back is known only at run time.
# mypy: warn-return-any=False

import math
from typing import Any, NamedTuple

from convolt.compat import private
from convolt.core import arguments
from convolt.core.arguments import Array, ArrayT, Padding, PerAxis
from convolt.core.dispatch import runs_directly
from convolt.core.foreign import run_on_others
from convolt.core.geometry import Shape, Window, check_limits
from convolt.core.layouts import Layout
from convolt.core.options import current_options
from convolt.core.plans import Plan, find
from convolt.core.views import lies_last
from convolt.deform import op
from convolt.deform.algorithms import plan_forward
from convolt.deform.torch_ops import Tensors

_TENSORS = ("input", "offset", "weight", "bias", "mask")
_SETTINGS = ("stride", "padding", "dilation", "layout")


class DeformRequest(NamedTuple):
    window: Window
    shape: Shape  # of the result, in the caller's axes
    layout: Layout  # of the input; offset, mask and result have it too, with a channel axis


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
        offset: `(batch, offset groups * taps * rank, *output size)`, in pixels. Its channels count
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


@private.traced_only_inline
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
    given = (input, offset, weight, bias, mask)
    direct = runs_directly(input, offset, weight) and runs_directly(input, bias, mask)
    result = None if direct else run_on_others(call_deform, _TENSORS, given, settings, order)
    if result is not None:
        return result
    request, tensors, channels_last = _stage(given, settings, direct)
    channels_last = channels_last if order is None else order
    result = op.deform(request.window, tensors, channels_last, direct)
    if request.layout.is_torch:
        return result
    return request.layout.with_channels().result(result, request.shape, channels_last)


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from the function's arguments, by their names."""
    arrays, settings = (tuple(map(given.get, names)) for names in (_TENSORS, _SETTINGS))
    request, tensors, channels_last = _stage(arrays, settings, direct=False)
    plan = find(plan_forward, (request.window, channels_last), current_options(), (*tensors, None))
    return plan, request.shape


def _stage(
    given: tuple[Any, ...], settings: tuple[Any, ...], direct: bool
) -> tuple[DeformRequest, Tensors, bool]:
    """Check everything, and give the tensors torch's axes and their final dtype.

    Also tells whether the result is channels-last.
    """
    for name, tensor in zip(_TENSORS, given, strict=True):
        if name not in ("bias", "mask") if tensor is None else not direct:
            arguments.check_tensor(name, tensor)
    shapes = [None if tensor is None else tensor.shape for tensor in given]
    read: Any = _read_cached if direct else read_request  # symbolic sizes cannot be hashed
    request: DeformRequest = read(*shapes, settings)

    (input, offset, weight, bias, mask), layout = given, request.layout
    if not layout.is_torch:
        others = layout.with_channels()
        input, weight = layout.to_torch(input), layout.of_weight().to_torch(weight)
        offset, mask = others.to_torch(offset), None if mask is None else others.to_torch(mask)
    tensors = input, offset, weight, mask, bias
    if private.autocast_enabled():
        tensors = op.autocast_arguments(*tensors)
    op.check_kinds(tensors, "bias")
    return request, tensors, layout.has_channels_last or lies_last(input) or lies_last(weight)


def read_request(
    input: Shape,
    offset: Shape,
    weight: Shape,
    bias: Shape | None,
    mask: Shape | None,
    settings: tuple[Any, ...],
) -> DeformRequest:
    """Check shapes and settings. No tensor is needed, so eager calls cache the outcome."""
    stride, padding, dilation, layout = settings
    input, offset, weight = tuple(input), tuple(offset), tuple(weight)
    if len(weight) not in (4, 5):
        raise ValueError(
            f"weight of shape {weight} must have 4 or 5 axes: two for channels and 2 or 3 for the "
            "kernel."
        )
    axes = Layout.read(layout, "input", input, len(weight) - 2)
    image = axes.shape_to_torch(input)
    batch, channels, size = image[0], image[1], image[2:]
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
    arguments.check_bias(bias, out_channels)
    window = arguments.read_window(size, tuple(kernel), stride, dilation, padding, "zeros", False)
    arguments.check_fits("input", size, window, padding)
    check_limits(window, image)
    output_size, output_axes = window.output_size(size), axes.with_channels()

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


_read_cached = arguments.cached_by_settings(read_request)
