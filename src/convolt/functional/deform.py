"""Deformable convolution."""

# The kind of array that comes back is settled at run time.
# mypy: warn-return-any=False

from typing import TYPE_CHECKING, Any

from torch import Tensor

from convolt.algorithms.deform.operands import Operands
from convolt.compat import private
from convolt.compat.dynamo import traced_only_inline
from convolt.functional.arguments import Array, ArrayT, Padding, PerAxis, check_tensor
from convolt.functional.deform_requests import DeformRequest, read_request
from convolt.functional.entry import run_on_others
from convolt.functional.request_cache import cached_by_settings
from convolt.ops import deform_tensors
from convolt.ops.deform import deform_by_operator, deform_directly
from convolt.ops.routing import runs_directly
from convolt.planning import deform as planning

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild

_NAMES = ("input", "offset", "weight", "bias", "mask")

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
) -> "tuple[tuple[KernelBuild, ...], tuple[KernelBuild, ...]]":
    """The kernels of `deform_conv`, and those of its backward pass for all gradients.

    The result's gradient is taken to have the result's strides.
    """
    tensors, settings = (input, offset, weight, bias, mask), (stride, padding, dilation, layout)
    request, operands, bias, channels_last = _stage(tensors, settings, True)
    output = deform_tensors.empty_output(operands, channels_last)
    grads = planning.repeatable_part(deform_tensors.empty_gradients(operands, [True] * 4))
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
        operands, bias = deform_tensors.autocast(operands, bias)
    deform_tensors.check_kinds(operands, bias=bias)
    channels_last = (
        request.layout.has_channels_last
        or deform_tensors.has_channels_last(input)
        or deform_tensors.has_channels_last(weight)
    )
    return request, operands, bias, channels_last
