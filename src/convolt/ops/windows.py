"""Patches and pooling as linear maps: one differentiable operator for them and their adjoints."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convolt.ops import library
from convolt.ops.routing import records_derivatives, runs_directly
from convolt.planning import windows as planning
from convolt.planning.cache import CAPACITY
from convolt.planning.tasks import is_channels_last
from convolt.problems.sliding import Kind, Sliding
from convolt.problems.window import PADDING_MODES, Window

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


class Settings(NamedTuple):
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

    def checked(self, adjoint: bool, input: Tensor, winners: Tensor | None = None) -> Sliding:
        """A traced program may be run on tensors that it was not traced for."""
        sliding = _cached_sliding(*[tuple(v) if type(v) is list else v for v in self])
        fits = input.shape == (sliding.windows if adjoint else sliding.image)
        if winners is not None:
            fits &= (winners.shape, winners.dtype) == (sliding.windows, sliding.winner_dtype)
            fits &= winners.device == input.device
        if not fits:
            raise ValueError(
                f"An operator of convolt got a tensor of shape {tuple(input.shape)}, which does "
                f"not fit its arguments: {self}. Trace the program again for this shape."
            )
        return sliding

    def for_stack(self, count: int) -> "Settings":
        """For `count` batches, one after another."""
        return self._replace(image=[self.image[0] * count, *self.image[1:]])


def settings_of(sliding: Sliding) -> Settings:
    window = sliding.window
    geometry = window.kernel, window.stride, window.dilation, window.before, window.after
    rest = ",".join(window.mode), window.flip, sliding.counted, sliding.divisor
    return Settings(sliding.kind.value, sliding.image, *geometry, *rest)


@functools.lru_cache(maxsize=CAPACITY)
def _cached_sliding(*values: Any) -> Sliding:
    sliding = Settings(*values).sliding()
    window = sliding.window
    is_sound = min(*window.kernel, *window.stride, *window.dilation) > 0 <= min(window.before)
    if not (is_sound and set(window.mode) <= set(PADDING_MODES)):
        raise ValueError(f"An operator of convolt got a window that cannot be: {window}.")
    return sliding


def slide(
    sliding: Sliding,
    adjoint: bool,
    channels_last: bool,
    input: Tensor,
    winners: Tensor | None = None,
) -> Tensor:
    """Apply a map to checked tensors, by whichever route the context needs."""
    result: Tensor
    if not runs_directly(input, winners):
        result = OPERATOR(input, winners, adjoint, channels_last, *settings_of(sliding))
    elif records_derivatives(input):
        result = _Slide.apply(sliding, adjoint, channels_last, input, winners, planning.apply)
    else:
        result = planning.apply(sliding, adjoint, channels_last, input, winners)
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
        winners: Tensor | None,
        compute: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(winners)
        ctx.save_for_forward(winners)
        ctx.map, ctx.input_is_last = (sliding, adjoint, channels_last), lies_last(input)
        return compute(sliding, adjoint, channels_last, input, winners)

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


def lies_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor.shape, tensor.stride())


def stacked(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    """With the axis that `vmap` maps over as part of the batch."""
    stack = tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return stack.flatten(0, 1)


def _kernel(
    input: Tensor, winners: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = Settings(*args).checked(adjoint, input, winners)
    if (winners is None) == (sliding.kind is Kind.PICK):
        raise ValueError("convolt::slide takes winners for the kind 'pick', and for no other.")
    return planning.apply(sliding, adjoint, channels_last, input, winners)


def _fake(
    input: Tensor, winners: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    sliding = Settings(*args).sliding()
    return library.empty(input, sliding.image if adjoint else sliding.windows, channels_last)


def _differentiate(
    compute: Callable[..., Tensor],
    input: Tensor,
    winners: Tensor | None,
    adjoint: bool,
    channels_last: bool,
    *args: Any,
) -> Tensor:
    return _Slide.apply(Settings(*args).sliding(), adjoint, channels_last, input, winners, compute)


def _vmap(
    info: Any, dims: Sequence[Any], input: Tensor, winners: Tensor | None, *args: Any
) -> tuple[Tensor, int]:
    count, settings = info.batch_size, Settings(*args[2:])
    winners = None if winners is None else stacked(winners, dims[1], count)
    result = OPERATOR(
        stacked(input, dims[0], count), winners, *args[:2], *settings.for_stack(count)
    )
    return result.unflatten(0, (count, settings.image[0])), 0


def _standard(
    input: Tensor, winners: Tensor | None, adjoint: bool, channels_last: bool, *args: Any
) -> Tensor:
    from convolt.ops.standard import windows

    return windows.slide(Settings(*args).sliding(), adjoint, input)


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    standard=_standard,
)
