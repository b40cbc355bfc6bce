"""From a pooling function to a result: checks, and the choice between torch's and ours."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.compat.private import traced_only_inline
from convolt.core import arguments
from convolt.core.arguments import check_tensor, on_other
from convolt.core.dispatch import (
    is_intercepted,
    is_subclass,
    is_transformed,
    records_derivatives,
    runs_directly,
    taken_over,
)
from convolt.core.dtypes import FLOATS, INTEGERS
from convolt.core.geometry import Shape, Window
from convolt.core.options import current_options
from convolt.core.plans import NO_ALGORITHM, Plan, find
from convolt.core.views import lies_last
from convolt.memory_order.api import to_channels_first, to_channels_last
from convolt.pooling.algorithms import beats_torch_on_cpu
from convolt.pooling.op import max_pool
from convolt.sliding.op import plan_map, read_call, slide
from convolt.sliding.problem import (
    Direction,
    Kind,
    Sliding,
    WindowRequest,
    check_fits,
    checked_request,
    image_layout,
    unchecked_window,
)

_MAX_POOLS: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVG_POOLS: tuple[Callable[..., Tensor], ...] = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)


_MOST_UNROLLED_TAPS = 25  # Inductor calls torch's eager kernel for a larger pooling window


@traced_only_inline
def call_pool(input: Any, with_indices: bool, *settings: Any) -> Any:
    """`settings` are those of `read_pool`."""
    if not isinstance(input, Tensor):
        return on_other(call_pool, input, with_indices, *settings)
    request, image, channels_last = _stage(input, with_indices, settings)
    sliding, layout, is_max = request.sliding, request.layout, settings[2] is Kind.PICK

    if is_subclass(image) and request.torch_padding is not None:
        # Whatever `pool` does after torch's function leaves a finished result as it is.
        with taken_over(lambda plain: call_pool(plain, with_indices, None, *settings[1:]), image):
            results = pool(request, image, with_indices, *settings[7:])
    elif _leaves_to_torch(request, image, with_indices):
        results = pool(request, image, with_indices, *settings[7:])
        reorder = to_channels_last if channels_last else to_channels_first
        results = [each if each.is_quantized else reorder(each) for each in results]
    elif image.dtype not in (*FLOATS, *INTEGERS) and not (is_max and image.dtype is torch.bool):
        check_tensor("input", image)
        raise TypeError(
            f"input is {image.dtype}, which cannot be pooled; pass floats of 16 bits or more, "
            "signed integers, uint8 or uint16."
        )
    elif is_max:
        results = max_pool(sliding, channels_last, with_indices, image)
    else:
        results = [slide(sliding, False, channels_last, image)]

    if layout is not None:
        results = [layout.from_torch(each, request.shape) for each in results]
        if layout.has_channels_last or not channels_last:
            results = [each.contiguous() for each in results]
    return tuple(results) if with_indices else results[0]


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    is_max, with_indices = name.startswith("max"), given.get("return_indices", False)
    settings = (
        *(given["layout"], int(name[-2]) if name[-1] == "d" else None),
        Kind.PICK if is_max else Kind.AVERAGE,
        *(given["kernel_size"], given["stride"], given.get("dilation", 1), given["padding"]),
        *(given["ceil_mode"], given.get("count_include_pad", False), given.get("divisor_override")),
    )
    request, image, channels_last = _stage(given["input"], with_indices, settings)
    key: tuple[Any, ...] = request.sliding, Direction.FORWARD, channels_last
    if is_max:
        key = key[0], Direction.SEARCH, channels_last, records_derivatives(image), with_indices
    plan = find(plan_map, key, current_options(), (image, None, None, None))
    is_torchs = _leaves_to_torch(request, image, with_indices) and plan.algorithm != NO_ALGORITHM
    return plan.by_torch if is_torchs else plan, request.shape


def _stage(
    input: Tensor, with_indices: bool, settings: tuple[Any, ...]
) -> tuple[WindowRequest, Tensor, bool]:
    """Also gives the image with torch's axes, and whether the result is channels-last."""
    is_max = settings[2] is Kind.PICK
    request = read_call(_read_pool, input, (is_max, *settings[:2], *settings[3:]))
    sliding, layout, drop_in_rank = request.sliding, request.layout, settings[1]
    image = input if layout is None else layout.to_torch(input)
    if not is_max and sliding.window.rank == 3 and image.is_cpu:
        is_cast = image.dtype in FLOATS[:2] and torch.is_autocast_enabled("cpu")
        image = image.float() if is_cast else image  # as torch's autocast does, for this one alone
    named_last = layout is not None and layout.has_channels_last
    if drop_in_rank is None:
        channels_last = named_last or lies_last(image)
    else:
        channels_last = named_last or pools_last(is_max, with_indices, layout is None, image)
    return request, image, channels_last


def _read_pool(
    shape: Shape, is_max: bool, layout: Any, drop_in_rank: int | None, *window: Any
) -> WindowRequest:
    """With a flag for the kind, since a cache's key holds only built-in types."""
    return read_pool(shape, layout, drop_in_rank, Kind.PICK if is_max else Kind.AVERAGE, *window)


def _leaves_to_torch(request: WindowRequest, image: Tensor, with_indices: bool) -> bool:
    """Without a kernel, its pooling is faster than any that we could put together from parts."""
    sliding, dtype = request.sliding, image.dtype
    if image.is_cuda or request.torch_padding is None or image.shape[1] == 0:
        return False
    if image.is_quantized:
        return True
    window, size = sliding.window, sliding.image[2:]
    if sliding.kind is Kind.PICK:
        if suits_cpu_kernel(sliding, image, with_indices):
            return False
        # Torch gives a window that misses the image an index, and so a gradient, outside its plane.
        return dtype in FLOATS and all(d <= n for d, n in zip(window.dilation, size, strict=True))
    if window.rank == 2:
        return dtype in FLOATS
    fits = all(n >= k for n, k in zip(size, window.kernel, strict=True))
    return fits and not sliding.divisor and dtype in FLOATS[2:]


def suits_cpu_kernel(sliding: Sliding, image: Tensor, with_indices: bool) -> bool:
    """Whether our max pooling beats torch's.

    Traced programs keep torch's operator, which compilers fuse and other runtimes know.
    """
    if not (image.is_cpu and runs_directly(image) and beats_torch_on_cpu(sliding, image.dtype)):
        return False
    if sliding.window.rank == 1 and not (with_indices or records_derivatives(image)):
        return False  # for this alone torch has a vectorised kernel
    if sliding.window.rank == 3 and image.itemsize == 2 and torch.is_autocast_enabled("cpu"):
        return False  # torch's then gives float32
    return image.is_contiguous()


def read_pool(
    shape: Shape,
    layout: Any,
    drop_in_rank: int | None,
    kind: Kind,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    divisor_override: Any,
) -> WindowRequest:
    axes = image_layout(shape, layout, drop_in_rank)
    image = axes.shape_to_torch(shape)
    size = image[2:]
    if any(cells == 0 for cells in size):
        raise ValueError(
            f"input of shape {shape} has an empty spatial axis, so its windows hold nothing."
        )
    for key, flag in (("ceil_mode", ceil_mode), ("count_include_pad", count_include_pad)):
        if not isinstance(flag, int):
            raise TypeError(f"{key}={flag!r} must be True or False.")
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):
        stride = kernel_size
    given = unchecked_window(size, kernel_size, stride, dilation, padding, "zeros", False)
    before, after, span = given.before, list(given.after), given.span
    for axis, step in enumerate(given.stride):
        if before[axis] >= span[axis] or after[axis] >= span[axis]:
            raise ValueError(
                f"padding={padding!r} leaves a window with nothing but padding; on spatial axis "
                f"{axis} pass less than its span, {span[axis]}."
            )
        if ceil_mode:  # a last window may overhang, as long as it starts before the image ends
            after[axis] = min(after[axis] + step - 1, span[axis] - 1)
    window = Window(given.kernel, given.stride, given.dilation, before, tuple(after), given.mode)
    check_fits("input", size, window, padding)

    counted: list[int] = []
    if kind is Kind.AVERAGE:
        for pair in zip(before, given.after, strict=True):
            counted += pair if count_include_pad else (0, 0)
    sliding = Sliding(kind, window, image, tuple(counted), _read_divisor(divisor_override))
    is_usual = all(
        a == b and 2 * a <= k for a, b, k in zip(before, given.after, given.kernel, strict=True)
    )
    result = axes.shape_from_torch(sliding.windows, axes.batch_shape(shape))
    return checked_request(sliding, axes, result, before if is_usual else None)


def _read_divisor(divisor_override: Any) -> int:
    if divisor_override is None:
        return 0
    divisor = arguments.integer("divisor_override", divisor_override, divisor_override, -(2**31))
    if divisor == 0:
        raise ValueError("divisor_override=0 would divide by zero; pass another number, or None.")
    if isinstance(divisor, int) and divisor >= 2**63:
        raise ValueError(f"divisor_override={divisor} is too large; pass less than 2**63.")
    return divisor


def pool(
    request: WindowRequest,
    image: Tensor,
    with_indices: bool,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Sequence[Tensor]:
    """The result, and then the indices if asked."""
    window, dtype = request.sliding.window, image.dtype
    widens = dtype in FLOATS[:2] and _sums_gradient_in_16_bits(window, image)
    image, padding = image.float() if widens else image, request.torch_padding
    assert padding is not None
    shared = image, window.kernel, window.stride, padding
    if request.sliding.kind is Kind.PICK:
        found = _MAX_POOLS[window.rank - 1](*shared, window.dilation, bool(ceil_mode), with_indices)
        results = found if with_indices else [found]
    else:
        results = [average(*shared, bool(ceil_mode), bool(count_include_pad), divisor)]
    return [results[0].to(dtype), *results[1:]] if widens else results


def _sums_gradient_in_16_bits(window: Window, image: Tensor) -> bool:
    """On a CPU, torch adds the terms of overlapping windows straight into the gradient."""
    if not (image.is_cpu and (records_derivatives(image) or is_transformed())):
        return False
    if window.rank == 3 and torch.is_autocast_enabled("cpu"):
        return False  # it pools in float32, and returns that
    return any(step < span for step, span in zip(window.stride, window.span, strict=True))


def average(
    image: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Torch's average pooling, of any rank. The sequences have an entry for each axis.

    If padding is counted, Inductor's backward pass also counts the overhang of `ceil_mode`. So a
    call that may be compiled counts none, and has its padding written out.
    """
    rank = len(kernel)
    function = _AVG_POOLS[rank - 1]
    if divisor:
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad, divisor)
    if not (ceil_mode and count_include_pad and is_intercepted() and image.is_floating_point()):
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad)
    if all(width == 0 for width in padding):
        return function(image, kernel, stride, padding, True, False)
    padded = F.pad(image, [width for width in padding[::-1] for _ in range(2)])
    result = function(padded, kernel, stride, 0, True, False)
    for axis in range(-rank, 0):  # no window starts in the padding after the image
        starts = (image.shape[axis] + padding[axis] + stride[axis] - 1) // stride[axis]
        result = result.narrow(axis, 0, min(starts, result.shape[axis]))
    return result.clone()  # dense, in the same memory order


def pools_last(is_max: bool, with_indices: bool, is_batch: bool, image: Tensor) -> bool:
    """`image` has a batch axis, even if the caller's tensor has none."""
    rank = image.dim() - 2
    if rank == 3 and not is_max:
        return False
    if not is_batch:
        return rank == 3 and image.movedim(1, -1).is_contiguous() and not image.is_contiguous()
    if rank == 1 and is_max and image.is_cpu and not (with_indices or records_derivatives(image)):
        return False  # the one 1-D kernel; all other calls are 2-D ones
    return lies_last(image)


def pool_by_torch(is_max: bool, input: Tensor, *settings: Any) -> Any:
    """None if our operator should run. `settings` are those of torch's 2-D function."""
    kernel, padding = arguments.integers("kernel_size", settings[0], 2, 1), settings[2]
    dilation = arguments.integers("dilation", settings[3] if is_max else 1, 2, 1)
    if arguments.depends_on_size(padding) or not inductor_pools_well(kernel, dilation):
        return None
    before, after = arguments.fixed_padding(padding, 2)
    if before != after or 2 * before[0] > kernel[0] or 2 * before[1] > kernel[1]:
        return None
    if is_max:
        return F.max_pool2d(input, kernel, settings[1], before, *settings[3:])
    stride = kernel if settings[1] in (None, (), []) else settings[1]
    stride = arguments.integers("stride", stride, 2, 1)
    return average(input, kernel, stride, before, *settings[3:])


def inductor_pools_well(kernel: Sequence[int], dilation: Sequence[int]) -> bool:
    """Whether it writes a 2-D kernel of its own, which takes its neighbours' memory order."""
    return math.prod(kernel) <= _MOST_UNROLLED_TAPS and max(dilation) == 1
