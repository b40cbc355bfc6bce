"""The public pooling functions: their checks, and the choice of torch's pooling or ours."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.compat.private import traced_only_inline
from convolt.core import arguments, dispatch
from convolt.core.arguments import Array, ArrayT, Padding, PerAxis, check_fits, drop_in, read_window
from convolt.core.devices import describe, why_no_numba
from convolt.core.dtypes import FLOATS, HALVES, INTEGERS
from convolt.core.geometry import Shape, Window
from convolt.core.layouts import Layout
from convolt.core.plans import CAPACITY, NO_ALGORITHM, Plan
from convolt.core.views import lies_last
from convolt.memory_order.api import to_channels_first, to_channels_last
from convolt.pooling.algorithms import has_cpu_kernel
from convolt.pooling.op import AVG_POOLS, MAX_POOLS, plan_max_pool, pool_maxima
from convolt.sliding.op import plan_slide, read_call, slide
from convolt.sliding.problem import WIDEST_VECTOR_STRIDE, Kind, Sliding, WindowRequest

# The kind of array that comes back is decided at run time.
# mypy: warn-return-any=False


def max_pool(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str | None = None,
) -> Any:
    """Each window's maximum, in 1-D to 3-D. The result is channels-last if the input is.

    Padding never wins, NaN does, and a tie goes to the first maximum.

    Args:
        input: `(batch, channels, *size)`, with any strides.
        kernel_size: One int, or one per axis, as are `stride` and `dilation`.
        stride: By default `kernel_size`.
        padding: Any form that `convolt.conv` takes, narrower than the window.
        ceil_mode: Add a last window that overhangs, where one starts before the image ends.
        return_indices: Also return each maximum's int64 index among its channel's pixels.
        layout: Names the input's axes from N, F, C, D, H and W, as in `"NHWC"`.
    """
    settings = kernel_size, stride, padding, dilation, ceil_mode
    return call_pool(input, "max_pool", layout, settings, return_indices)


def _max_pool_named(name: str) -> Callable[..., Any]:
    def function(
        input: Array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        layout: str | None = None,
    ) -> Any:
        settings = kernel_size, stride, padding, dilation, ceil_mode
        return call_pool(input, name, layout, settings, return_indices)

    return function


max_pool1d = drop_in(max_pool, 1, _max_pool_named)
max_pool2d = drop_in(max_pool, 2, _max_pool_named)
max_pool3d = drop_in(max_pool, 3, _max_pool_named)


def avg_pool(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str | None = None,
) -> ArrayT:
    """Each window's mean, in 1-D to 3-D. The result is channels-last if the input is.

    The sum is divided by `divisor_override`, or else by the number of the window's pixels. Padding
    counts among those if `count_include_pad`, and the overhang of `ceil_mode` never does. The other
    arguments are those of `max_pool`.
    """
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return call_pool(input, "avg_pool", layout, settings)


def avg_pool1d(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: str | None = None,
) -> ArrayT:
    """`torch.nn.functional.avg_pool1d`, plus the padding forms and keywords of `avg_pool`."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, None
    return call_pool(input, "avg_pool1d", layout, settings)


def _avg_pool_named(name: str) -> Callable[..., Any]:
    def function(
        input: ArrayT,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        layout: str | None = None,
    ) -> ArrayT:
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return call_pool(input, name, layout, settings)

    return function


# In 1-D, torch takes no `divisor_override`.
avg_pool2d = drop_in(avg_pool, 2, _avg_pool_named)
avg_pool3d = drop_in(avg_pool, 3, _avg_pool_named)


# What a call's `settings` hold, in the order of torch's functions. They get their names only when
# they are first read: a plain tuple is the cheapest key for the cache of requests.
_SETTINGS = {
    "max": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg": (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    ),
}
_DTYPES = (*FLOATS, *INTEGERS)
_FEWEST_LANES = 4  # of a row of windows, for a vector to beat torch's loop over them
_FEWEST_POOLED_VISITS = 1 << 19  # below it, torch is done in the time that our call takes to start
_FEWEST_GPU_VISITS = 1 << 24  # on which ours save three times the host time that they add
_MOST_INDUCTOR_TAPS = 25  # Inductor calls torch's eager kernel for a larger window


@dataclass(frozen=True)
class PoolRequest(WindowRequest):
    is_max: bool
    is_drop_in: bool  # whose result has the memory order that torch's function gives
    torch_padding: Shape | None  # None unless torch's function can express the call
    ceil_mode: bool
    count_include_pad: bool


@traced_only_inline
def call_pool(
    input: Any,
    name: str,
    layout: Any,
    settings: tuple[Any, ...],
    with_indices: bool = False,
) -> Any:
    """Run the public function of this name."""
    if not isinstance(input, Tensor):
        return arguments.on_other(call_pool, input, name, layout, settings, with_indices)
    direct = dispatch.runs_directly(input)
    request = read_call(_read_request, input, (name, layout, settings), direct)
    image, channels_last = _stage(request, input, with_indices)

    if not direct and dispatch.is_subclass(image) and request.torch_padding is not None:
        # Whatever `_by_torch` does after torch's function leaves a finished result as it is.
        with dispatch.taken_over(
            lambda plain: call_pool(plain, name, None, settings, with_indices), image
        ):
            results = _by_torch(request, image, with_indices)
    elif _leaves_to_torch(request, image, with_indices):
        results = _by_torch(request, image, with_indices)
        reorder = to_channels_last if channels_last else to_channels_first
        results = [each if each.is_quantized else reorder(each) for each in results]
    else:
        _check_dtype(request, image)
        if request.is_max:
            results = pool_maxima(request.sliding, channels_last, with_indices, image, direct)
        else:
            results = [slide(request.sliding, False, channels_last, image, None, direct)]

    if (axes := request.layout) is not None:
        results = [axes.result(each, request.shape, channels_last) for each in results]
    return tuple(results) if with_indices else results[0]


def is_too_small(input: Tensor, name: str, settings: tuple[Any, ...]) -> bool:
    """Whether torch's layer would end a plain eager call on a GPU before ours had paid its way."""
    request = read_call(_read_request, input, (name, None, settings), direct=True)
    trains, padding = dispatch.records_derivatives(input), request.torch_padding
    if padding is None or (trains and not request.is_max and any(padding)):
        return False  # torch 2.11's gradient of a channels-last average ignores the padding
    return request.sliding.visits < _FEWEST_GPU_VISITS * (1 + trains)


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    settings = tuple(map(given.get, _SETTINGS[name[:3]]))
    input, with_indices = given["input"], given.get("return_indices", False)
    request = read_call(_read_request, input, (name, given["layout"], settings), direct=True)
    image, channels_last = _stage(request, input, with_indices)
    _check_dtype(request, image)
    if request.is_max:
        plan = plan_max_pool(request.sliding, channels_last, with_indices, image)
    else:
        plan = plan_slide(request.sliding, False, channels_last, image)
    is_torchs = _leaves_to_torch(request, image, with_indices) and plan.algorithm != NO_ALGORITHM
    return plan.by_torch if is_torchs else plan, request.shape


def _read_request(shape: Shape, name: str, layout: Any, settings: tuple[Any, ...]) -> PoolRequest:
    pool, rank = name[:3], int(name[-2]) if name.endswith("d") else None
    given = dict(zip(_SETTINGS[pool], settings, strict=True))
    axes = Layout.read(layout, "input", shape, rank)
    image = axes.shape_to_torch(shape)
    if any(length == 0 for length in image[2:]):
        raise ValueError(
            f"input of shape {shape} has an empty spatial axis, so its windows hold nothing."
        )
    ceil_mode = _read_flag(given, "ceil_mode")
    counts_padding = _read_flag(given, "count_include_pad")
    window, after = _read_window(image[2:], given, ceil_mode)

    counted: list[int] = []
    if pool == "avg":
        for pair in zip(window.before, after, strict=True):
            counted += pair if counts_padding else (0, 0)
    kind = Kind.PICK if pool == "max" else Kind.AVERAGE
    divisor = _read_divisor(given.get("divisor_override"))
    sliding = Sliding(kind, window, image, tuple(counted), divisor)
    result = axes.shape_from_torch(sliding.windows, axes.batch_shape(shape))
    padding = window.before if _torch_can_pad(window.kernel, window.before, after) else None
    others = pool == "max", rank is not None, padding, ceil_mode, counts_padding
    return PoolRequest.checked(sliding, axes, result, *others)


def _read_flag(given: dict[str, Any], name: str) -> bool:
    flag = given.get(name, False)
    if not isinstance(flag, int):
        raise TypeError(f"{name}={flag!r} must be True or False.")
    return bool(flag)


def _read_window(size: Shape, given: dict[str, Any], ceil_mode: bool) -> tuple[Window, Shape]:
    """With the overhang of `ceil_mode` as more padding; and the padding after, without that."""
    kernel_size, stride, padding = given["kernel_size"], given["stride"], given["padding"]
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):
        stride = kernel_size
    dilation = given.get("dilation", 1)
    plain = read_window(size, kernel_size, stride, dilation, padding, "zeros", False)
    before, after, span = plain.before, list(plain.after), plain.span
    for axis, step in enumerate(plain.stride):
        if before[axis] >= span[axis] or after[axis] >= span[axis]:
            raise ValueError(
                f"padding={padding!r} leaves a window with nothing but padding; on spatial axis "
                f"{axis} pass less than its span, {span[axis]}."
            )
        if ceil_mode:  # a last window may overhang, as long as it starts before the image ends
            after[axis] = min(after[axis] + step - 1, span[axis] - 1)
    window = Window(plain.kernel, plain.stride, plain.dilation, before, tuple(after), plain.mode)
    check_fits("input", size, window, padding)
    return window, plain.after


def _read_divisor(divisor_override: Any) -> int:
    if divisor_override is None:
        return 0
    divisor = arguments.integer("divisor_override", divisor_override, divisor_override, -(2**31))
    if divisor == 0:
        raise ValueError("divisor_override=0 would divide by zero; pass another number, or None.")
    if isinstance(divisor, int) and divisor >= 2**63:
        raise ValueError(f"divisor_override={divisor} is too large; pass less than 2**63.")
    return divisor


def _check_dtype(request: PoolRequest, image: Tensor) -> None:
    if image.dtype not in _DTYPES and not (request.is_max and image.dtype is torch.bool):
        arguments.check_tensor("input", image)
        raise TypeError(
            f"input is {image.dtype}, which cannot be pooled; pass floats of 16 bits or more, "
            "signed integers, uint8 or uint16."
        )


def _stage(request: PoolRequest, input: Tensor, with_indices: bool) -> tuple[Tensor, bool]:
    """The image with torch's axes, and whether the result is channels-last."""
    layout, rank = request.layout, request.sliding.window.rank
    image = input if layout is None else layout.to_torch(input)
    if rank == 3 and not request.is_max and _is_under_cpu_autocast(image):
        image = image.float()  # as torch's autocast does, for this one alone
    if layout is not None and layout.has_channels_last:
        return image, True
    if not request.is_drop_in:
        return image, lies_last(image)
    # The rest is what torch's functions do.
    if rank == 3 and not request.is_max:
        return image, False
    if layout is not None:  # as without a batch
        is_last = rank == 3 and image.movedim(1, -1).is_contiguous()
        return image, is_last and not image.is_contiguous()
    if rank == 1 and request.is_max and _gets_torchs_1d_kernel(image, with_indices):
        return image, False
    return image, lies_last(image)


def _is_under_cpu_autocast(image: Tensor) -> bool:
    """Torch then pools a volume of 16-bit floats in float32, and returns that."""
    return image.is_cpu and image.dtype in HALVES and torch.is_autocast_enabled("cpu")


def _gets_torchs_1d_kernel(image: Tensor, with_indices: bool) -> bool:
    """Of a 1-D max pooling. That kernel is vectorised; all other calls become 2-D ones."""
    return image.is_cpu and not (with_indices or dispatch.records_derivatives(image))


def _torch_can_pad(kernel: Shape, before: Shape, after: Shape) -> bool:
    return all(a == b and 2 * a <= k for a, b, k in zip(before, after, kernel, strict=True))


def _leaves_to_torch(request: PoolRequest, image: Tensor, with_indices: bool) -> bool:
    """The choice between torch's pooling function and our algorithms.

    Where we have no faster kernel, that function beats any that we could put together from parts.
    """
    if image.is_cuda or request.torch_padding is None or image.shape[1] == 0:
        return False
    if image.is_quantized:
        return True
    sliding, dtype = request.sliding, image.dtype
    window, size = sliding.window, sliding.image[2:]
    if not request.is_max:
        if window.rank == 2:
            return dtype in FLOATS
        fits = all(n >= k for n, k in zip(size, window.kernel, strict=True))
        return fits and not sliding.divisor and dtype in (torch.float32, torch.float64)
    if (
        image.is_cpu
        and dispatch.runs_directly(image)  # compilers fuse torch's operator, and runtimes know it
        and _numba_beats_torch(sliding, dtype)
        and image.is_contiguous()
        and not (window.rank == 1 and _gets_torchs_1d_kernel(image, with_indices))
        and not (window.rank == 3 and _is_under_cpu_autocast(image))
    ):
        return False
    # Torch gives a window that misses the image an index, and so a gradient, outside its plane.
    return dtype in FLOATS and all(d <= n for d, n in zip(window.dilation, size, strict=True))


@functools.lru_cache(maxsize=CAPACITY)
def _numba_beats_torch(sliding: Sliding, dtype: torch.dtype) -> bool:
    """At the max pooling of a contiguous image, of which torch takes one window at a time."""
    row, cpu = sliding.slides[-1], describe(torch.device("cpu"))
    fills_vectors = row.stride <= WIDEST_VECTOR_STRIDE and row.output_size >= _FEWEST_LANES
    if cpu.interpreted or not fills_vectors or sliding.visits < _FEWEST_POOLED_VISITS:
        return False
    return has_cpu_kernel(sliding, dtype) and not why_no_numba(cpu)


def pool_under_inductor(
    is_max: bool, input: Tensor, kernel_size: Any, stride: Any, padding: Any, *rest: Any
) -> Any:
    """A 2-D pooling under Inductor, with the arguments of torch's function; None to leave it to us.

    For a small window Inductor writes a kernel of its own, in its neighbours' memory order.
    """
    kernel = arguments.integers("kernel_size", kernel_size, 2, 1)
    dilation = arguments.integers("dilation", rest[0] if is_max else 1, 2, 1)
    is_small = math.prod(kernel) <= _MOST_INDUCTOR_TAPS and max(dilation) == 1
    if arguments.depends_on_size(padding) or not is_small:
        return None
    before, after = arguments.fixed_padding(padding, 2)
    if not _torch_can_pad(kernel, before, after):
        return None
    if is_max:
        return F.max_pool2d(input, kernel, stride, before, *rest)
    stride = arguments.integers("stride", kernel if stride in (None, (), []) else stride, 2, 1)
    return _average(input, kernel, stride, before, *rest)


def _by_torch(request: PoolRequest, image: Tensor, with_indices: bool) -> Sequence[Tensor]:
    """The result of torch's pooling function, and then the indices if asked."""
    window, dtype, ceil_mode = request.sliding.window, image.dtype, request.ceil_mode
    widens = dtype in HALVES and _sums_gradient_in_16_bits(window, image)
    assert request.torch_padding is not None
    shared = image.float() if widens else image, window.kernel, window.stride, request.torch_padding
    if request.is_max:
        found = MAX_POOLS[window.rank - 1](*shared, window.dilation, ceil_mode, with_indices)
        results = found if with_indices else [found]
    else:
        results = [_average(*shared, ceil_mode, request.count_include_pad, request.sliding.divisor)]
    return [results[0].to(dtype), *results[1:]] if widens else results


def _sums_gradient_in_16_bits(window: Window, image: Tensor) -> bool:
    """On a CPU, torch adds the terms of overlapping windows straight into the gradient."""
    if not (image.is_cpu and (dispatch.records_derivatives(image) or dispatch.is_transformed())):
        return False
    if window.rank == 3 and _is_under_cpu_autocast(image):
        return False
    return any(step < span for step, span in zip(window.stride, window.span, strict=True))


def _average(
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
    function = AVG_POOLS[rank - 1]
    if divisor:
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad, divisor)
    overhangs = ceil_mode and count_include_pad
    if not (overhangs and dispatch.is_intercepted() and image.is_floating_point()):
        return function(image, kernel, stride, padding, ceil_mode, count_include_pad)
    if all(width == 0 for width in padding):
        return function(image, kernel, stride, padding, True, False)
    padded = F.pad(image, [width for width in padding[::-1] for _ in range(2)])
    result = function(padded, kernel, stride, 0, True, False)
    for axis in range(-rank, 0):  # no window starts in the padding after the image
        starts = (image.shape[axis] + padding[axis] + stride[axis] - 1) // stride[axis]
        result = result.narrow(axis, 0, min(starts, result.shape[axis]))
    return result.clone()  # dense, in the same memory order
