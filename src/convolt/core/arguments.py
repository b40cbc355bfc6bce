"""Reading and checking the arguments that operators share: tensors, a window's settings, `out`."""

import contextlib
import functools
import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from convolt.core.foreign import check_unmasked, is_masked, run_on_others
from convolt.core.geometry import PADDING_MODES, Shape, Window
from convolt.core.plans import CAPACITY
from convolt.core.warm import FORMAT, is_built_in

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
PaddingMode = str | Sequence[str]

Ints = tuple[int, ...]

_PADDING_FORMS = "an int, one int or one (before, after) pair per axis, 'valid', 'same' or 'causal'"

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_UNFIT: Any = object()  # in place of a result, for settings that their encoding does not identify


class Array(Protocol):
    """A tensor, or a NumPy, CuPy or JAX array."""

    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a torch.Tensor or an array.")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(
            f"{name} is a sparse, nested, quantized or MKL-DNN tensor; pass a plain dense one."
        )


def check_alike(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    """Kernels read every tensor of a call as one dtype on one device."""
    if tensor.dtype != first.dtype:
        raise TypeError(
            f"{name} is {tensor.dtype} but {first_name} is {first.dtype}; "
            f"convert one of them, as in {name}.to({first.dtype})."
        )
    check_device(name, tensor, first_name, first)


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on {tensor.device} but {first_name} is on {first.device}; "
            f"move one of them, as in {name}.to('{first.device}')."
        )


def on_other(call: Callable[..., Any], input: Any, *settings: Any) -> Any:
    """`call(input, *settings)` for an input that is no tensor."""
    result = run_on_others(call, ["input"], [input], *settings)
    if result is None:
        check_tensor("input", input)
    return result


def check_bias(shape: Shape | None, channels: int) -> None:
    if shape is not None and tuple(shape) != (channels,):
        raise ValueError(
            f"bias has shape {tuple(shape)}; pass one value per output channel, ({channels},)."
        )


def is_bool(value: object) -> bool:
    return isinstance(value, bool) or (isinstance(value, Tensor) and value.dtype is torch.bool)


def integer(name: str, whole: object, value: Any, minimum: int) -> int:
    """Read `value`, which is the argument `whole` or an entry of it."""
    if is_bool(value):  # most likely a flag in the wrong place
        raise TypeError(f"{name}={whole!r} holds a bool; pass whole numbers.")
    if not isinstance(value, (int, torch.SymInt)):
        check_unmasked(name, value)
        try:
            value = operator.index(value)
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"{name}={whole!r} holds a {kind}; pass whole numbers.") from None
    if value < minimum:
        raise ValueError(f"{name}={whole!r} is too small; pass {minimum} or more.")
    return value  # type: ignore[no-any-return]


def one_per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """As in torch, a single entry stands for all axes."""
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(entries) == 1:
        return entries * rank
    if len(entries) != rank:
        nested = (
            " Write (before, after) pairs nested, as in ((1, 2),)." if name == "padding" else ""
        )
        raise ValueError(
            f"{name}={value!r} has {len(entries)} entries for {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; pass one value, or one per axis.{nested}"
        )
    return entries


def integers(name: str, value: PerAxis, rank: int, minimum: int) -> Ints:
    return tuple([integer(name, value, v, minimum) for v in one_per_axis(name, value, rank)])


def shape(name: str, value: Sequence[int]) -> Ints:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name}={value!r} is not a shape; pass a tuple of sizes.")
    return tuple([integer(name, value, size, 0) for size in value])


def padding_modes(value: PaddingMode, rank: int) -> tuple[str, ...]:
    modes = one_per_axis("padding_mode", value, rank)
    for mode in modes:
        if not isinstance(mode, str) or mode not in PADDING_MODES:
            raise ValueError(
                f"padding_mode={value!r} is unknown; pass one of {', '.join(PADDING_MODES)}, "
                "or one of them per axis."
            )
    return modes


def depends_on_size(padding: Padding) -> bool:
    return isinstance(padding, str) and padding in ("same", "causal")


def fixed_padding(padding: Padding, rank: int) -> tuple[Ints, Ints]:
    """(before, after) for the forms that need no sizes."""
    if isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f"padding={padding!r} is unknown; pass {_PADDING_FORMS}.")
        padding = 0
    before, after = [], []
    for entry in one_per_axis("padding", padding, rank):
        pair = entry if isinstance(entry, (tuple, list)) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"padding={padding!r} holds {entry!r}; pass {_PADDING_FORMS}.")
        before.append(integer("padding", padding, pair[0], 0))
        after.append(integer("padding", padding, pair[1], 0))
    return tuple(before), tuple(after)


def padding_widths(padding: Padding, size: Ints, span: Ints, stride: Ints) -> tuple[Ints, Ints]:
    """(before, after) for any form, on an input of this size."""
    if not depends_on_size(padding):
        return fixed_padding(padding, len(size))
    before, after = [], []
    for axis, step in enumerate(stride):
        total: Any = span[axis] - 1
        if padding == "causal" and axis == 0:
            before.append(total)
        else:
            if step != 1:  # just enough for ceil(size / stride) outputs
                total -= (size[axis] - 1) % step
                if span[axis] < step:  # only then, since a tracer may guard on the comparison
                    total = max(total, 0)
            before.append(total // 2)
        after.append(total - before[-1])
    return tuple(before), tuple(after)


def layer_padding(padding: Padding, rank: int) -> str | Ints | tuple[Ints, ...]:
    """Check it, and return it as a name, as torch's one int per axis, or else as pairs."""
    if isinstance(padding, str) and padding in ("valid", "same", "causal"):
        return padding
    before, after = fixed_padding(padding, rank)
    return before if before == after else tuple(zip(before, after, strict=True))


def read_window(
    size: Shape, kernel_size: Any, stride: Any, dilation: Any, padding: Any, mode: Any, flip: Any
) -> Window:
    """Each setting is checked, but not whether the window fits the image."""
    rank = len(size)
    kernel = integers("kernel_size", kernel_size, rank, 1)
    steps = integers("stride", stride, rank, 1)
    gaps = integers("dilation", dilation, rank, 1)
    if not isinstance(flip, bool):
        raise TypeError(f"flip={flip!r} must be True or False.")
    span = tuple([gaps[axis] * (kernel[axis] - 1) + 1 for axis in range(rank)])
    before, after = padding_widths(padding, size, span, steps)
    return Window(kernel, steps, gaps, before, after, padding_modes(mode, rank), flip)


def check_fits(name: str, size: Shape, window: Window, padding: Any) -> None:
    for axis, span in enumerate(window.span):
        if size[axis] + window.before[axis] + window.after[axis] < span:
            raise ValueError(
                f"{name} is too small: spatial axis {axis} has {size[axis]} pixels and "
                f"padding={padding!r}, but the window spans {span}. Pad more, or use a smaller "
                "kernel or dilation."
            )
        if window.mode[axis] != "zeros" and size[axis] == 0:
            raise ValueError(
                f"padding_mode={window.mode[axis]!r} has nothing to repeat on spatial axis {axis} "
                f"of {name}; pass 'zeros'."
            )


def cached_by_settings(
    read: Callable[..., Result], capacity: int = CAPACITY
) -> Callable[..., Result]:
    """`read`, with a cache. Its last argument holds a caller's settings; the others are hashable.

    The settings themselves cannot be the key. A tensor hashes by identity and may change, a list
    has no hash, and 2.0 and True equal ints that are valid where they are not. The key is marshal's
    encoding, which tells types apart several times faster than a loop would.
    """

    @functools.lru_cache(maxsize=capacity)
    def by_encoding(known: tuple[Any, ...], encoded: bytes) -> Result:
        settings = marshal.loads(encoded)
        if not is_built_in(settings):
            return _UNFIT  # type: ignore[no-any-return]
        result = read(*known, settings)  # with any lists, so that an error quotes what was passed
        with_tuples = marshal.dumps(frozen(settings), FORMAT)
        # All spellings share one result, since plans go by its identity.
        return result if with_tuples == encoded else by_encoding(known, with_tuples)

    def cached(*args: Any) -> Result:
        try:
            encoded = marshal.dumps(args[-1], FORMAT)
        except ValueError:  # not a built-in type; to check first would cost what the cache saves
            encoded = b""
        if encoded and (result := by_encoding(args[:-1], encoded)) is not _UNFIT:
            return result
        settings = frozen(args[-1])
        return cached(*args[:-1], settings) if is_built_in(settings) else read(*args)

    return cached


def frozen(value: Any) -> Any:
    """Its present value in built-in tuples, ints and strings. Anything else is left as it is."""
    if isinstance(value, (tuple, list)):
        return tuple(map(frozen, value))
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__index__") and not is_bool(value) and not is_masked(value):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    return value


def check_out(out: Tensor, shape: Shape, *operands: Tensor | None) -> None:
    check_tensor("out", out)
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; pass one of shape {shape}.")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (out, *operands)):
        raise ValueError(
            "out= cannot record gradients, but an argument requires them; "
            "leave out= away, or call under torch.no_grad()."
        )


def check_result_dtype(out: Tensor, dtype: torch.dtype) -> None:
    """For a function that takes `out_dtype`."""
    if out.dtype != dtype:
        raise TypeError(
            f"out is {out.dtype} but the result is {dtype}; pass out_dtype={out.dtype} too."
        )


def check_writable(out: Tensor, name: str = "out") -> None:
    """For plain tensors; torch's own copy checks the others."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode; write to it there, or pass a clone.")
    if out.is_contiguous():
        return
    extent = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < extent:
            raise ValueError(
                f"{name} has shape {tuple(out.shape)} and strides {out.stride()}, so its elements "
                "may overlap each other; pass a tensor that is not expanded or unfolded."
            )
        extent += (size - 1) * stride


def may_overlap(out: Tensor, *operands: Tensor | None) -> bool:
    """Whether the addresses from `out`'s first element to its last meet those of an operand."""
    start, stop = _address_range(out)
    for operand in operands:
        if operand is not None:
            other_start, other_stop = _address_range(operand)
            if start < other_stop and other_start < stop:
                return True
    return False


def _address_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
    return start, start + (last + 1) * tensor.itemsize


def drop_in(general: Function, rank: int, named: Callable[[str], Any]) -> Function:
    """`named(name)` as a public function, such as `conv2d`, which takes what `general` takes.

    Its closure must hold no int, which `torch.compile(dynamic=True)` would make symbolic.
    """
    name = f"{general.__name__}{rank}d"
    function = named(name)
    # Tracebacks and profiles show the code's name, and Dynamo counts recompiles by code object.
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"`torch.nn.functional.{name}`, plus the padding forms and keywords of "
        f"`{general.__name__}`."
    )
    return function  # type: ignore[no-any-return]
