"""The routes from `unfold`, `fold` and the pooling functions to a result."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.compat.dynamo import traced_only_inline
from convolt.functional import torch_pooling
from convolt.functional.arguments import check_tensor
from convolt.functional.entry import run_on_others
from convolt.functional.memory_order import to_channels_first, to_channels_last
from convolt.functional.request_cache import cached_by_settings
from convolt.functional.subclasses import taken_over
from convolt.functional.torch_orders import lies_last, pools_last
from convolt.functional.window_requests import WindowRequest, read_fold, read_pool, read_unfold
from convolt.ops.max_pool import max_pool
from convolt.ops.routing import is_subclass, records_derivatives, runs_directly
from convolt.ops.windows import slide
from convolt.planning.tasks import Shape
from convolt.planning.windows import beats_torch_on_cpu
from convolt.problems.sliding import FLOATS, INTEGERS, Kind, Sliding


@traced_only_inline
def call_unfold(input: Any, *settings: Any) -> Any:
    if not isinstance(input, Tensor):
        return _on_other(call_unfold, input, *settings)
    if input.is_quantized:
        check_tensor("input", input)
    request = _read(read_unfold, input, settings)
    if request.layout is None:
        return _patches(request.sliding, False, False, input)
    return _patches(request.sliding, False, False, request.layout.to_torch(input)).view(
        request.shape
    )


@traced_only_inline
def call_fold(input: Any, *settings: Any) -> Any:
    if not isinstance(input, Tensor):
        return _on_other(call_fold, input, *settings)
    request = _read(read_fold, input, settings)
    sliding, layout = request.sliding, request.layout
    if layout is None:
        return _patches(sliding, True, False, input)
    image = _patches(sliding, True, layout.has_channels_last, input.reshape(sliding.windows))
    return layout.from_torch(image, request.shape).contiguous()  # copies only as for "NCFHW"


@traced_only_inline
def call_pool(input: Any, with_indices: bool, *settings: Any) -> Any:
    """`settings` are those of `read_pool`."""
    if not isinstance(input, Tensor):
        return _on_other(call_pool, input, with_indices, *settings)
    is_max = settings[2] is Kind.PICK
    request = _read(_read_pool, input, (is_max, *settings[:2], *settings[3:]))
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

    if is_subclass(image) and request.torch_padding is not None:
        # Whatever `pool` does after torch's function leaves a finished result as it is.
        with taken_over(lambda plain: call_pool(plain, with_indices, None, *settings[1:]), image):
            results = torch_pooling.pool(request, image, with_indices, *settings[7:])
    elif _leaves_to_torch(request, image, with_indices):
        results = torch_pooling.pool(request, image, with_indices, *settings[7:])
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
        if named_last or not channels_last:
            results = [each.contiguous() for each in results]
    return tuple(results) if with_indices else results[0]


def _patches(sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor) -> Tensor:
    window = sliding.window
    if not (
        is_subclass(input)
        and input.is_floating_point()
        and (sliding.kind, window.rank, window.flip) == (Kind.PATCHES, 2, False)
        and window.before == window.after
        and window.pads_with_zeros
    ):
        return slide(sliding, adjoint, channels_last, input)
    settings: Any = window.kernel, window.dilation, window.before, window.stride
    with taken_over(lambda plain: slide(sliding, adjoint, channels_last, plain), input):
        return (
            F.fold(input, sliding.image[2:], *settings) if adjoint else F.unfold(input, *settings)
        )


def _on_other(call: Callable[..., Any], input: Any, *settings: Any) -> Any:
    result = run_on_others(call, ["input"], [input], *settings)
    if result is None:
        check_tensor("input", input)
    return result


def _read(
    read: Callable[..., WindowRequest], input: Tensor, settings: tuple[Any, ...]
) -> WindowRequest:
    if runs_directly(input):  # symbolic sizes cannot be hashed
        return _read_cached(read, input.shape, settings)
    check_tensor("input", input)
    return read(tuple(input.shape), *settings)


@cached_by_settings
def _read_cached(
    read: Callable[..., WindowRequest], shape: torch.Size, settings: tuple[Any, ...]
) -> WindowRequest:
    return read(tuple(shape), *settings)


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
