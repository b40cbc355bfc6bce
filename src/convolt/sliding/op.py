"""`convolt::slide`: one differentiable operator for each linear map of windows, and its adjoint."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.algorithm import Algorithm
from convolt.core.arguments import cached_by_settings, check_tensor
from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.geometry import PADDING_MODES, Window
from convolt.core.options import current_options, run_under
from convolt.core.plans import CAPACITY, Context, Plan, execute, find, first_that_applies
from convolt.core.views import Operand, lies_last
from convolt.sliding.problem import Kind, Sliding, SlidingProblem, WindowRequest
from convolt.sliding.torch_ops import coverage

Request = TypeVar("Request", bound=WindowRequest)

SLIDING_SCHEMA = (
    "str kind, SymInt[] image, SymInt[] kernel, SymInt[] stride, SymInt[] dilation,"
    " SymInt[] before, SymInt[] after, str padding_mode, bool flip, SymInt[] counted,"
    " SymInt divisor"
)

# Exported programs store this name and schema: add arguments only at the end, with defaults.
# `winners` is the argmax.
OPERATOR = library.define(
    f"slide(Tensor input, Tensor? winners, bool adjoint, bool channels_last, {SLIDING_SCHEMA})"
    " -> Tensor"
)


class Family(NamedTuple):
    """What patches, pooling or upsampling bring to the operator."""

    algorithms: Sequence[Algorithm[SlidingProblem]]  # the fastest first
    onnx: Callable[[Sliding, bool, Tensor], Tensor]  # takes whether it is the adjoint


FAMILIES: dict[Kind, Family] = {}  # each family adds its own kinds


class SchemaArguments(NamedTuple):
    """A `Sliding`, as `SLIDING_SCHEMA` states it."""

    kind: str
    image: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    padding_mode: str  # one per axis, with commas between
    flip: bool
    counted: Sequence[int]
    divisor: int

    def sliding(self) -> Sliding:
        kind, image, *geometry, modes, flip, counted, divisor = self
        kernel, stride, dilation, before, after = map(tuple, geometry)
        window = Window(kernel, stride, dilation, before, after, tuple(modes.split(",")), flip)
        return Sliding(Kind(kind), window, tuple(image), tuple(counted), divisor)

    def checked(self, adjoint: bool, input: Tensor, argmax: Tensor | None = None) -> Sliding:
        """A traced program may be run on tensors that it was not traced for."""
        sliding = _cached_sliding(*[tuple(v) if type(v) is list else v for v in self])
        fits = input.shape == (sliding.windows if adjoint else sliding.image)
        if argmax is not None:
            fits &= (argmax.shape, argmax.dtype) == (sliding.windows, sliding.argmax_dtype)
            fits &= argmax.device == input.device
        if not fits:
            raise ValueError(
                f"An operator of convolt got a tensor of shape {tuple(input.shape)}, which does "
                f"not fit its arguments: {self}. Trace the program again for this shape."
            )
        return sliding

    def for_stack(self, count: int) -> "SchemaArguments":
        """For `count` batches, one after another."""
        return self._replace(image=[self.image[0] * count, *self.image[1:]])


def schema_arguments(sliding: Sliding) -> SchemaArguments:
    window = sliding.window
    geometry = window.kernel, window.stride, window.dilation, window.before, window.after
    rest = ",".join(window.mode), window.flip, sliding.counted, sliding.divisor
    return SchemaArguments(sliding.kind.value, sliding.image, *geometry, *rest)


@functools.lru_cache(maxsize=CAPACITY)
def _cached_sliding(*values: Any) -> Sliding:
    sliding = SchemaArguments(*values).sliding()
    window = sliding.window
    is_sound = min(*window.kernel, *window.stride, *window.dilation) > 0 <= min(window.before)
    if not (is_sound and set(window.mode) <= set(PADDING_MODES)):
        raise ValueError(f"An operator of convolt got a window that cannot be: {window}.")
    return sliding


def read_call(
    read: Callable[..., Request], input: Tensor, settings: tuple[Any, ...], direct: bool
) -> Request:
    """`read(input.shape, *settings)`, from a cache. `settings` must be a plain tuple."""
    if direct:  # symbolic sizes cannot be hashed
        return _read_cached(read, input.shape, settings)  # type: ignore[no-any-return]
    check_tensor("input", input)
    return read(tuple(input.shape), *settings)


@cached_by_settings
def _read_cached(read: Callable[..., Any], shape: torch.Size, settings: tuple[Any, ...]) -> Any:
    return read(tuple(shape), *settings)


def _plan(
    key: tuple[Sliding, bool, bool],
    context: Context,
    source: Operand,
    _: None,
    argmax: Operand | None,
) -> Plan[SlidingProblem]:
    sliding, adjoint, channels_last = key
    shape = sliding.image if adjoint else sliding.windows
    result = Operand.dense(shape, source.dtype, channels_last)
    image, windows = (result, source) if adjoint else (source, result)
    problem = SlidingProblem(sliding, adjoint, image, windows, argmax, device=context.device)
    return first_that_applies(problem, FAMILIES[sliding.kind].algorithms, context.options)


def plan_slide(sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor) -> Plan[Any]:
    """The plan that `slide` would run."""
    return find(_plan, (sliding, adjoint, channels_last), current_options(), (input, None, None))


def slide(
    sliding: Sliding,
    adjoint: bool,
    channels_last: bool,
    input: Tensor,
    argmax: Tensor | None = None,
    direct: bool = False,  # whether the caller has found that the tensors run directly
) -> Tensor:
    """Apply a map to checked tensors. A plain eager call skips torch's dispatcher."""
    result: Tensor
    if not (direct or runs_directly(input, argmax)):
        result = OPERATOR(input, argmax, adjoint, channels_last, *schema_arguments(sliding))
    elif records_derivatives(input):
        result = _Slide.apply(sliding, adjoint, channels_last, input, argmax, _run)
    else:
        result = _run(sliding, adjoint, channels_last, input, argmax)
    return result


def _run(
    sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor, argmax: Tensor | None
) -> Tensor:
    """On plain tensors that have the map's shapes and one device."""
    if sliding.kind is Kind.MEAN_PATCHES and not adjoint:
        input = input / coverage(sliding, input.device)
    key = sliding, adjoint, channels_last
    result: Tensor = execute(_plan, key, current_options(), input.resolve_conj(), None, argmax)
    return result


class _Slide(library.Derivatives):
    """A linear map is its own derivative, and its adjoint is its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        sliding: Sliding,
        adjoint: bool,
        channels_last: bool,
        input: Tensor,
        argmax: Tensor | None,
        compute: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(argmax)
        ctx.save_for_forward(argmax)
        ctx.map, ctx.input_is_last = (sliding, adjoint, channels_last), lies_last(input)
        ctx.options = current_options()
        return compute(sliding, adjoint, channels_last, input, argmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sliding, adjoint, _ = ctx.map
        channels_last = ctx.input_is_last and not (adjoint and sliding.keeps_taps)
        call = sliding, not adjoint, channels_last, grad, *ctx.saved_tensors
        return None, None, None, run_under(ctx.options, slide, *call), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        sliding, adjoint, channels_last = ctx.map
        with library.primals():
            return slide(sliding, adjoint, channels_last, tangents[3], *ctx.saved_tensors)


def _kernel(
    input: Tensor, argmax: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = SchemaArguments(*args).checked(adjoint, input, argmax)
    if (argmax is None) == (sliding.kind is Kind.PICK):
        raise ValueError("convolt::slide takes `winners` for the kind 'pick', and for no other.")
    return _run(sliding, adjoint, channels_last, input, argmax)


def _fake(
    input: Tensor, argmax: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = SchemaArguments(*args).sliding()
    return library.empty(input, sliding.image if adjoint else sliding.windows, channels_last)


def _differentiate(
    compute: Callable[..., Tensor],
    input: Tensor,
    argmax: Tensor | None,
    adjoint: bool,
    channels_last: bool,
    *args: Any,
) -> Tensor:
    sliding = SchemaArguments(*args).sliding()
    return _Slide.apply(sliding, adjoint, channels_last, input, argmax, compute)


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, argmax: Tensor | None, *args: Any
) -> tuple[Tensor, int]:
    adjoint, channels_last, *rest = args
    count, settings = info.batch_size, SchemaArguments(*rest)
    input = library.stacked(input, dims[0], count)
    argmax = None if argmax is None else library.stacked(argmax, dims[1], count)
    result = OPERATOR(input, argmax, adjoint, channels_last, *settings.for_stack(count))
    return result.unflatten(0, (count, settings.image[0])), 0


def _onnx(
    input: Tensor, argmax: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = SchemaArguments(*args).sliding()
    return FAMILIES[sliding.kind].onnx(sliding, adjoint, input)


library.register(
    OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap, onnx=_onnx
)
