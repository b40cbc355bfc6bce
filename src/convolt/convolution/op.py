"""The three passes of a convolution as one differentiable operator."""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.private import is_exporting
from convolt.convolution.problem import READS, Geometry, Pass, Task
from convolt.core import library
from convolt.core.arguments import check_alike
from convolt.core.dispatch import autocast, autocast_dtype, records_derivatives, runs_directly
from convolt.core.epilogue import Epilogue, Norm
from convolt.core.geometry import PADDING_MODES, Shape, Window
from convolt.core.options import FORCIBLE, current_options
from convolt.core.plans import CAPACITY, Plan, find, run
from convolt.core.torch_ops import bias_grad_of
from convolt.core.views import is_channels_last, lies_last
from convolt.core.warm import Bound, recall, remember
from convolt.memory_order.api import in_order

if TYPE_CHECKING:
    from convolt.convolution.select import ConvPlan

T = TypeVar("T")

# Exported programs store the operator's name and arguments: add others at the end, with defaults.
# They hold no word such as "same" and no rule for memory order, so that their meaning cannot drift.
SETTINGS_SCHEMA = (
    "str computes, SymInt[] shape, SymInt[] stride, SymInt[] dilation, SymInt[] before,"
    " SymInt[] after, str padding_mode, SymInt groups, bool flip, bool channels_last, str? options"
)

OPERATOR = library.define(
    f"convolution(Tensor first, Tensor second, Tensor? bias, {SETTINGS_SCHEMA}) -> Tensor"
)

# The dispatcher converts each integer of a list twice, and a Python kernel for autograd adds as
# much again. This operator has neither, and no exported program holds it. Inductor's cache does,
# so its schema must not change.
PACKED = library.define(
    "_packed_convolution(Tensor first, Tensor second, Tensor? bias, str settings, str options)"
    " -> Tensor"
)


class SchemaArguments(NamedTuple):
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


def settings_of(task: Task, options: str, first: Tensor, second: Tensor) -> SchemaArguments:
    geometry, computes, channels_last = task
    if channels_last is None:
        channels_last = lies_last(first) or lies_last(second)
    window = geometry.window
    return SchemaArguments(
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


def read_settings(args: Sequence[Any]) -> SchemaArguments:
    return SchemaArguments(*[tuple(arg) if type(arg) is list else arg for arg in args])  # type: ignore[arg-type]


def task_of(first: Shape, second: Shape, settings: SchemaArguments) -> Task:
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
    task = task_of(first, second, SchemaArguments(*settings))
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


def _checked_plan(
    first: Tensor, second: Tensor, bias: Tensor | None, settings: SchemaArguments
) -> Plan[Any]:
    check_alike("second", second, "first", first)
    if bias is not None:
        check_alike("bias", bias, "first", first)
    task = checked_task(first.shape, second.shape, None if bias is None else bias.shape, *settings)
    return find(plan_pass, task, settings.resolved_options(), (first, second, None, None, bias))


def _run_for_operator(plan: Plan[Any], first: Tensor, second: Tensor, bias: Any) -> Tensor:
    return library.as_new(run(plan, (first, second, None, None, bias)))


def packed_call(
    first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> tuple[Any, tuple[Any, ...]] | None:
    """The same call by `PACKED`, unless a size is symbolic or the program is exported."""
    settings = read_settings(args)
    sizes = (*settings.shape, *settings.stride, *settings.dilation, settings.groups)
    sizes += (*settings.before, *settings.after)
    if settings.options is None or not private.is_compiling_to_run() or not _are_static(sizes):
        return None
    return PACKED, (first, second, bias, repr(settings[:-1]), settings.options)


@functools.lru_cache(maxsize=CAPACITY)
def unpacked(settings: str, options: str) -> SchemaArguments:
    return read_settings((*ast.literal_eval(settings), options))


def written_once(grad: Tensor, channels_last: bool | None) -> Tensor:
    """An output's gradient, as one buffer that the passes and the bias's sum all read."""
    if channels_last:  # a compiler writes this order at no cost, where each pass would copy it
        grad = in_order(grad, True)
    if (
        not private.is_compiling_to_run()
        or records_derivatives(grad)  # the hint below has none
        or not _are_static(grad.stride())  # or Inductor could not sort them
        or not private.is_dense(grad)
    ):
        return grad
    # Inductor would write a reshaped result, such as an instance norm's, anew for each reader.
    return private.with_fixed_strides(grad)


def _are_static(sizes: Sequence[int]) -> bool:
    return all(type(size) is int for size in sizes)


def _packed_kernel(first: Tensor, second: Tensor, bias: Tensor | None, *packed: str) -> Tensor:
    """A compiled model that waits for the host waits for this."""
    tensors = (first, second) if bias is None else (first, second, bias)
    bound = recall(packed, tensors)
    if bound is None:
        plan = _checked_plan(first, second, bias, unpacked(*packed))
        bound = Bound(functools.partial(_run_for_operator, plan))
        if runs_directly(*tensors):
            remember(packed, tensors, bound)
    result: Tensor = bound.run(first, second, bias)
    return result


def _packed_fake(first: Tensor, second: Tensor, bias: Tensor | None, *packed: str) -> Tensor:
    settings = unpacked(*packed)
    return library.empty(first, settings.shape, settings.channels_last)


library.LIBRARY.impl(PACKED, _packed_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(PACKED, _packed_fake, lib=library.LIBRARY)


def plan_pass(task: Task, *others: Any) -> "ConvPlan":
    return plan_fused((task, None, None, None), *others)


def plan_fused(settings: tuple[Any, ...], *others: Any) -> "ConvPlan":
    """The settings are those of `fused_settings`. Only a first plan loads the algorithms."""
    from convolt.convolution import planner

    task, activation, eps, out_dtype = settings
    norm = None if eps is None else Norm(None, None, None, None, eps)
    return planner.plan_pass(task, Epilogue(None, None, None, activation, norm, out_dtype), *others)


def _algorithm_names() -> Iterable[str]:
    from convolt.convolution.select import ALGORITHMS

    return ALGORITHMS


def run_pass(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Any, out: Any = None
) -> Tensor:
    """On plain tensors that have been checked. A weight gradient fills `bias` with its gradient."""
    tensors = first, second, out, None, bias
    result: Tensor = run(find(plan_pass, task, options, tensors), tensors)
    return result


def convolve(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    """Run a task whose tensors have been checked, by whichever path the context needs."""
    if runs_directly(first, second, bias):
        return convolve_directly(task, options, first, second, bias)
    return convolve_by_operator(task, options, first, second, bias)


def convolve_directly(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    if records_derivatives(first, second, bias):
        return Convolution.apply(first, second, bias, task, options, run_pass)
    return run_pass(task, options, first, second, bias)


def convolve_by_operator(
    task: Task, options: str, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    return call_operator(OPERATOR, first, second, bias, *settings_of(task, options, first, second))


def call_operator(operator: Callable[..., Tensor], first: Tensor, *args: Any) -> Tensor:
    if autocast_dtype(first) == first.dtype:
        return operator(first, *args)
    # The caller has passed over autocast, as backward and `out=` do.
    with torch.autocast(first.device.type, enabled=False):
        return operator(first, *args)


class Wanted(NamedTuple):
    """The gradients that a call's backward pass has to compute."""

    task: Task
    options: str
    needs: tuple[bool, ...]  # of first, second and bias
    strides: tuple[Shape, Shape]  # of first and second, whose memory orders the gradients take

    @property
    def keeps_second(self) -> bool:
        """An operand's gradient needs only the other operand: a frozen layer keeps no activations.

        But a trained weight is kept as torch keeps it, since torch may recompute a checkpoint.
        """
        return self.needs[0] or (self.needs[1] and self.task.computes is not Pass.WEIGHT_GRAD)

    def sums_bias(self, task: Task) -> bool:
        """Of one of `passes`. A weight gradient reads the output's, and can sum it on the way."""
        is_forward = self.task.computes is Pass.FORWARD
        return self.needs[2] and is_forward and task.computes is Pass.WEIGHT_GRAD

    def passes(self, grad: T, saved: Sequence[T]) -> Iterator[tuple[int, Task, T, T]]:
        """For each operand that needs a gradient: its index, the task, and what that reads."""
        geometry, computes, _ = self.task
        for index, role in enumerate(READS[computes]):
            if self.needs[index]:
                other = saved[1 - index]
                first, second = (grad, other) if READS[role][0] is computes else (other, grad)
                channels_last = is_channels_last(geometry.shape(role), self.strides[index])
                yield index, Task(geometry, role, channels_last), first, second


def gradients(wanted: Wanted, grad: Tensor, saved: Sequence[Any]) -> list[Any]:
    """Of first, second and bias, by calls that can be traced and differentiated."""
    if isinstance(grad, private.FunctionalTensor):
        grad = written_once(grad, wanted.task.channels_last)
    grads = [None, None, bias_grad_of(grad) if wanted.needs[2] else None]
    conjugates = [each.conj() if each is not None and each.is_complex() else each for each in saved]
    for index, task, first, second in wanted.passes(grad, conjugates):
        grads[index] = convolve(task, wanted.options, first, second, None)
    return grads


class Convolution(library.Derivatives):
    """Each pass is linear in both operands, and its derivatives are the other two passes."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        task: Task,
        options: str,
        compute: Callable[..., Tensor],
    ) -> Tensor:
        needs = ctx.needs_input_grad[:3]
        ctx.wanted = wanted = Wanted(task, options, needs, (first.stride(), second.stride()))
        ctx.save_for_backward(first if needs[1] else None, second if wanted.keeps_second else None)
        ctx.save_for_forward(first, second)  # released when `apply` returns
        ctx.set_materialize_grads(False)
        return library.as_new(compute(task, options, first, second, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        return (*gradients(ctx.wanted, grad, ctx.saved_tensors), None, None, None)

    @staticmethod
    def jvp(
        ctx: Any, d_first: Tensor | None, d_second: Tensor | None, d_bias: Tensor | None, *_: None
    ) -> Tensor:
        task, options = ctx.wanted[:2]
        with library.primals(*ctx.saved_tensors) as (first, second):
            if d_first is None and d_second is None:
                assert d_bias is not None
                shape = task.geometry.shape(task.computes)
                return d_bias.view(shape[1], *[1] * (len(shape) - 2)).expand(shape).clone()
            if d_second is None:
                assert d_first is not None
                return convolve(task, options, d_first, second, d_bias)
            tangent = convolve(task, options, first, d_second, d_bias)
            if d_first is None:
                return tangent
            return tangent + convolve(task, options, d_first, second, None)


def _kernel(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    plan = _checked_plan(first, second, bias, read_settings(args))
    return _run_for_operator(plan, first, second, bias)


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    settings = SchemaArguments(*args)
    return library.empty(first, settings.shape, settings.channels_last)


def _differentiate(
    compute: Callable[..., Tensor], first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> Tensor:
    settings = SchemaArguments(*args)
    task = task_of(first.shape, second.shape, settings)
    options = settings.resolved_options()
    return Convolution.apply(first, second, bias, task, options, compute)


def _vmap(
    info: Any, dims: Sequence[Any], first: Tensor, second: Tensor, bias: Tensor | None, *args: Any
) -> tuple[Tensor, int]:
    """The mapped axis joins the batch if all share one weight and bias, and the groups if not."""
    settings = SchemaArguments(*args)
    computes, count = Pass(settings.computes), info.batch_size

    if count == 0:
        return first.new_empty((0, *settings.shape)), 0

    def grouped_axis(role: Pass) -> int:
        return 0 if role is Pass.WEIGHT_GRAD else 1

    if computes is not Pass.WEIGHT_GRAD and dims[1] is None and dims[2] is None:
        axis, groups = 0, settings.groups
        first = library.stacked(first, dims[0], count, 0)
    else:
        axis, groups = grouped_axis(computes), settings.groups * count
        first = library.stacked(first, dims[0], count, 1)
        second = library.stacked(second, dims[1], count, grouped_axis(READS[computes][1]))
        bias = None if bias is None else library.stacked(bias, dims[2], count, 0)
    shape = list(settings.shape)
    shape[axis] = shape[axis] * count
    result = OPERATOR(first, second, bias, *settings._replace(shape=shape, groups=groups))
    return result.unflatten(axis, (count, settings.shape[axis])), axis


def _onnx(first: Tensor, second: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    from convolt.convolution.onnx import convolution

    return convolution(
        task_of(first.shape, second.shape, SchemaArguments(*args)), first, second, bias
    )


def count_macs(first: Shape, second: Shape, *args: Any, **_: Any) -> int:
    """The same for all three passes of a layer. Both schemas end in the settings."""
    settings = SchemaArguments(*args[-len(SchemaArguments._fields) :])
    return task_of(first, second, settings).geometry.macs


library.register(
    OPERATOR,
    kernel=_kernel,
    fake=_fake,
    differentiate=_differentiate,
    vmap=_vmap,
    onnx=_onnx,
    autocast=lambda *args: (*map(autocast, args[:3]), *args[3:]),
    compiled=packed_call,
)

library.count_macs(OPERATOR, count_macs)
library.count_macs(PACKED, lambda a, b, _, *packed, **__: count_macs(a, b, *unpacked(*packed)))
FORCIBLE.append(_algorithm_names)
