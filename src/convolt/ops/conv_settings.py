"""A convolution pass as an operator's arguments, and the way back from them to a task."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convolt.compat import private
from convolt.compat.private import is_exporting
from convolt.planning.cache import CAPACITY, execute
from convolt.planning.options import current_options
from convolt.planning.tasks import READS, Geometry, Shape, Task, check_alike, is_channels_last
from convolt.problems.conv import Pass
from convolt.problems.window import PADDING_MODES, Window

# Exported programs store these arguments: add others only at the end, with defaults.
# They hold no word such as "same" and no rule for memory order, so that their meaning cannot drift.
SETTINGS_SCHEMA = (
    "str computes, SymInt[] shape, SymInt[] stride, SymInt[] dilation, SymInt[] before,"
    " SymInt[] after, str padding_mode, SymInt groups, bool flip, bool channels_last, str? options"
)


class Settings(NamedTuple):
    """The schema's arguments after the tensors."""

    computes: str  # a `Pass` value
    shape: Sequence[int]  # of the result
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    padding_mode: str  # one per axis, with commas between
    groups: int
    flip: bool
    channels_last: bool
    options: str | None  # None: those in force when the operator runs

    def resolved_options(self) -> str:
        return current_options() if self.options is None else self.options


def settings_of(task: Task, options: str, first: Tensor, second: Tensor) -> Settings:
    geometry, computes, channels_last = task
    if channels_last is None:
        channels_last = _is_channels_last(first) or _is_channels_last(second)
    window = geometry.window
    return Settings(
        computes=computes.value,
        shape=geometry.shape(computes),
        stride=window.stride,
        dilation=window.dilation,
        before=window.before,
        after=window.after,
        padding_mode=",".join(window.mode),
        groups=geometry.groups,
        flip=window.flip,
        channels_last=channels_last,
        options=None if is_exporting() else options,
    )


def read_settings(args: Sequence[Any]) -> Settings:
    return Settings(*[tuple(arg) if type(arg) is list else arg for arg in args])  # type: ignore[arg-type]


def _is_channels_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor.shape, tensor.stride())


def task_of(first: Shape, second: Shape, settings: Settings) -> Task:
    computes = Pass(settings.computes)
    first_role, second_role = READS[computes]
    shapes = {first_role: tuple(first), second_role: tuple(second), computes: tuple(settings.shape)}
    weight = shapes[Pass.WEIGHT_GRAD]
    window = Window(
        kernel=weight[2:],
        stride=tuple(settings.stride),
        dilation=tuple(settings.dilation),
        before=tuple(settings.before),
        after=tuple(settings.after),
        mode=tuple(settings.padding_mode.split(",")),
        flip=settings.flip,
    )
    geometry = Geometry(
        window, settings.groups, shapes[Pass.INPUT_GRAD], weight, shapes[Pass.FORWARD]
    )
    return Task(geometry, computes, settings.channels_last)


@functools.lru_cache(maxsize=CAPACITY)
def checked_task(first: Shape, second: Shape, bias: Shape | None, *settings: Any) -> Task:
    """A traced program may be run on tensors that it was not traced for."""
    task = task_of(first, second, Settings(*settings))
    geometry, window = task.geometry, task.geometry.window
    input, weight, groups = geometry.input, geometry.weight, geometry.groups
    fits = (
        len(input) == len(weight) == len(window.mode) + 2
        and set(window.mode) <= set(PADDING_MODES)
        and min(groups, *window.kernel, *window.stride, *window.dilation) > 0
        and min(window.before) >= 0
        and (input[1], 0) == (weight[1] * groups, weight[0] % groups)
        and geometry.output == (input[0], weight[0], *window.output_size(input[2:]))
    )
    if bias is not None:
        fits &= task.computes is not Pass.WEIGHT_GRAD and bias == geometry.shape(task.computes)[1:2]
    if not fits:
        raise ValueError(
            f"convolt::convolution got tensors that do not fit its arguments: {geometry}, "
            f"bias {bias}. Trace the program again for these shapes."
        )
    return task


def check_and_execute(
    first: Tensor, second: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    check_alike("second", second, "first", first)
    if bias is not None:
        check_alike("bias", bias, "first", first)
    task = checked_task(first.shape, second.shape, None if bias is None else bias.shape, *settings)
    result = execute(task, settings.resolved_options(), first, second, bias)
    return result.detach() if private.is_view(result) else result
