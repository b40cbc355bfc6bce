"""Patches and pooling as linear maps: one differentiable operator for them and their adjoints."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core import library
from convolt.core.algorithm import Algorithm
from convolt.core.arguments import cached_by_settings, check_tensor
from convolt.core.dispatch import records_derivatives, runs_directly
from convolt.core.geometry import PADDING_MODES, Window
from convolt.core.options import current_options
from convolt.core.plans import CAPACITY, Context, Plan, execute, first_that_applies
from convolt.core.views import Operand, lies_last
from convolt.sliding.problem import Direction, Kind, Sliding, SlidingProblem, WindowRequest
from convolt.sliding.torch_ops import coverage

SLIDING_SCHEMA = (
    "str kind, SymInt[] image, SymInt[] kernel, SymInt[] stride, SymInt[] dilation,"
    " SymInt[] before, SymInt[] after, str padding_mode, bool flip, SymInt[] counted,"
    " SymInt divisor"
)

# Exported programs store this name and schema: add arguments only at the end, with defaults.
OPERATOR = library.define(
    f"slide(Tensor input, Tensor? winners, bool adjoint, bool channels_last, {SLIDING_SCHEMA})"
    " -> Tensor"
)


class Family(NamedTuple):
    """What patches or pooling bring to the operator."""

    algorithms: Sequence[Algorithm[SlidingProblem]]  # the fastest first
    onnx: Callable[[Sliding, bool, Tensor], Tensor]  # takes whether it is the adjoint


FAMILIES: dict[Kind, Family] = {}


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
        kernel, stride, dilation, before, after = map(tuple, self[2:7])
        mode = tuple(self.padding_mode.split(","))
        window = Window(kernel, stride, dilation, before, after, mode, self.flip)
        return Sliding(
            Kind(self.kind), window, tuple(self.image), tuple(self.counted), self.divisor
        )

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


def settings_of(sliding: Sliding) -> SchemaArguments:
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


def plan_map(
    settings: tuple[Any, ...], context: Context, source: Operand, _: None, *others: Operand | None
) -> Plan[SlidingProblem]:
    """A search's settings end with whether it writes the argmax, and the indices."""
    sliding, direction, channels_last, *wanted = settings
    is_adjoint = direction is Direction.ADJOINT
    result = Operand.dense(
        sliding.image if is_adjoint else sliding.windows, source.dtype, channels_last
    )
    if wanted:
        pairs = zip(wanted, (sliding.argmax_dtype, torch.int64), strict=True)
        others = tuple(replace(result, dtype=dtype) if wants else None for wants, dtype in pairs)
    image, windows = (result, source) if is_adjoint else (source, result)
    argmax, indices = others
    problem = SlidingProblem(
        sliding, direction, image, windows, argmax, indices, device=context.device
    )
    return first_that_applies(problem, FAMILIES[sliding.kind].algorithms, context.options)


def apply(
    sliding: Sliding, adjoint: bool, channels_last: bool, input: Tensor, argmax: Tensor | None
) -> Tensor:
    """The linear map or its adjoint, on plain tensors that have its shapes and one device."""
    if sliding.kind is Kind.MEAN_PATCHES and not adjoint:
        input = input / coverage(sliding, input.device)
    settings = sliding, Direction.ADJOINT if adjoint else Direction.FORWARD, channels_last
    tensors = input.resolve_conj(), None, argmax, None
    result: Tensor = execute(plan_map, settings, current_options(), *tensors)
    return result


def slide(
    sliding: Sliding,
    adjoint: bool,
    channels_last: bool,
    input: Tensor,
    argmax: Tensor | None = None,
) -> Tensor:
    """Apply a map to checked tensors, by whichever route the context needs."""
    result: Tensor
    if not runs_directly(input, argmax):
        result = OPERATOR(input, argmax, adjoint, channels_last, *settings_of(sliding))
    elif records_derivatives(input):
        result = _Slide.apply(sliding, adjoint, channels_last, input, argmax, apply)
    else:
        result = apply(sliding, adjoint, channels_last, input, argmax)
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
        return compute(sliding, adjoint, channels_last, input, argmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sliding, adjoint, _ = ctx.map
        channels_last = ctx.input_is_last and not (adjoint and sliding.keeps_taps)
        input_grad = slide(sliding, not adjoint, channels_last, grad, *ctx.saved_tensors)
        return None, None, None, input_grad, None, None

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
        raise ValueError("convolt::slide takes an argmax for the kind 'pick', and for no other.")
    return apply(sliding, adjoint, channels_last, input, argmax)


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
    return _Slide.apply(
        SchemaArguments(*args).sliding(), adjoint, channels_last, input, argmax, compute
    )


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, argmax: Tensor | None, *args: Any
) -> tuple[Tensor, int]:
    count, settings = info.batch_size, SchemaArguments(*args[2:])
    argmax = None if argmax is None else library.stacked(argmax, dims[1], count)
    result = OPERATOR(
        library.stacked(input, dims[0], count), argmax, *args[:2], *settings.for_stack(count)
    )
    return result.unflatten(0, (count, settings.image[0])), 0


def _onnx(
    input: Tensor, argmax: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = SchemaArguments(*args).sliding()
    return FAMILIES[sliding.kind].onnx(sliding, adjoint, input)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    onnx=_onnx,
)


def read_call(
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
