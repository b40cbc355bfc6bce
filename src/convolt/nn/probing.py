"""Tells whether a module is a norm by what it computes, whatever its class is called.

Its `forward` runs once on a tiny input, on a shallow copy, while a tape records torch's calls. That
also shows the dtype and the memory order that torch gives the result. The code is a norm if:
- the tape is one of torch's norm functions, or
- it holds only arithmetic, and equals one of our formulas on random numbers in float64. Two such
  smooth functions that agree at random points agree everywhere.
An activation may follow. The code may not read sizes, values, or anything that is not watched.
"""

import builtins
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from convolt.compat import private
from convolt.core.dtypes import FLOATS
from convolt.core.views import dense_strides
from convolt.nn.bytecode import Summary, only_reads, with_globals
from convolt.nn.patterns import drops_nothing, read_activation_call
from convolt.norm import reference
from convolt.norm.problem import Normalization, Output, Over, Terms

_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal"),
    *("__rsub__", "__rdiv__", "__rtruediv__", "__pow__", "mean", "sum", "var"),
    *("normalize", "layer_norm", "rms_norm", "permute", "transpose", "movedim", "contiguous"),
    *("view", "reshape", "unsqueeze", "__getitem__"),
}
_CASTS = {Tensor.float, Tensor.to, Tensor.type_as}
_NORMS = {functional.batch_norm, functional.group_norm, functional.instance_norm}
# Their answers are the same for all inputs that share a reading.
_FACTS = {Tensor.dim, Tensor.is_floating_point, private.torch_assert} | {
    getattr(Tensor, name).__get__ for name in ("ndim", "dtype", "device", "is_cuda", "is_cpu")
}
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]

_INPUT = ""  # its name among the module's tensors
_SIZES = (2, 3, 2, 5)  # of the tiny input's axes, apart from the channels

Question = tuple[Callable[[], object], object]  # and its answer


class Kind(NamedTuple):
    """What the inputs that share a reading have in common."""

    axis: int  # of the channels: 1 or -1
    channels: int
    rank: int
    channels_last: bool
    dtype: torch.dtype
    device: torch.device


class Form(NamedTuple):
    """The norm that a module computes."""

    norm: Normalization
    names: Terms[str]  # of the module's tensors
    output: Output  # as torch gives it
    questions: tuple[Question, ...]  # about global switches, which each call has to repeat
    calls: int  # of torch's operators
    is_torchs: bool  # whether the first of them is torch's norm function, on the input as it is
    saves_input: bool = False  # for backward, so that the model cannot overwrite it


class _Unknown(Exception):
    """The code does something that a norm of ours would not."""


class _Slot(NamedTuple):
    """On the tape: the input or a tensor of the module by name, or an earlier call's result."""

    key: Any


class _Step(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Size:
    """Stands for a size that other inputs do not share. Any use of it ends the reading."""

    def __eq__(self, other: object) -> bool:
        raise _Unknown

    def __bool__(self) -> bool:
        raise _Unknown

    __hash__ = None  # type: ignore[assignment]


class _Tape(TorchFunctionMode):
    """Casts between floats, and dropouts that are off, leave no step."""

    def __init__(self, tensors: dict[str, Tensor], axis: int) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.counter: str | None = None  # the integer to which the code adds 1
        self.cast: set[str | int] = set()
        self._tensors, self._axis, self._alive = tensors, axis, [*tensors.values()]
        self._slots = {id(tensor): _Slot(name) for name, tensor in tensors.items()}

    def slot(self, value: Any) -> Any:
        return self._slots[id(value)] if isinstance(value, Tensor) else value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is private.torch_assert and isinstance(args[0], Tensor):  # which reads a value
            raise _Unknown
        if func in _FACTS:
            return func(*args, **kwargs)
        if drops_nothing(func, kwargs):  # within a compiler, torch's gives a copy
            return args[0]
        if func in (_SHAPE, Tensor.size):
            shape, axis = self._shape(args[0]), [*args[1:], *kwargs.values()]
            return shape[axis[0]] if axis else shape
        step = _Step(func, _mapped(args, self.slot), dict(_mapped(kwargs, self.slot)))
        if func is Tensor.add_:
            return self._count(step)
        activation = read_activation_call(func, kwargs) if len(args) == 1 else None
        if activation and activation.in_place and self._is_given(args[0]):
            raise _Unknown
        is_plain = kwargs.get("out") is None and kwargs.get("rounding_mode") is None
        if func is Tensor.__getitem__:  # a slice may leave the tiny input whole, and crop another
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            is_plain = all(each is None or each is ... or each == slice(None) for each in indices)
        is_arithmetic = func.__name__ in _ARITHMETIC and is_plain
        if not (activation or is_arithmetic or func in _CASTS or func in _NORMS):
            raise _Unknown
        result = func(*args, **kwargs)
        if result.dtype not in FLOATS or result.device != args[0].device:
            raise _Unknown
        self._alive.append(result)
        if func in _CASTS:
            self._slots[id(result)] = step.args[0]
            self.cast |= set() if result is args[0] else {step.args[0].key}
        else:
            self._slots[id(result)] = _Slot(len(self.steps))
            self.steps.append(step)
        return result

    def _is_given(self, tensor: Tensor) -> bool:
        return any(tensor.data_ptr() == each.data_ptr() for each in self._tensors.values())

    def _shape(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor is not self._tensors[_INPUT]:
            raise _Unknown
        axis = self._axis % tensor.dim()
        return tuple(n if a == axis else _Size() for a, n in enumerate(tensor.shape))

    def _count(self, step: _Step) -> Tensor:
        counter = self._tensors[step.args[0].key]
        is_count = counter.dtype is torch.int64 and counter.dim() == 0
        if self.counter is not None or not is_count or step.args[1:] != (1,) or step.kwargs:
            raise _Unknown
        self.counter = step.args[0].key
        return counter


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A slot is a tuple, but counts as one value."""
    if isinstance(value, _Slot) or not isinstance(value, (tuple, list, dict)):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(each, convert) for key, each in value.items()}
    return type(value)(_mapped(each, convert) for each in value)


def read_form(
    module: Module, original: type[Module], summary: Summary, tensors: dict[str, Tensor], kind: Kind
) -> Form | None:
    """`tensors` are those of the module's own that the code names. None if it is no norm."""
    questions: list[Question] = []

    def compute(input: Tensor, given: dict[str, Tensor]) -> Any:
        shallow = object.__new__(original)
        vars(shallow).update(vars(module) | given)
        return _watched_forward(original, summary, questions)(shallow, input)

    form = form_of(compute, tensors, kind)
    return form and form._replace(questions=tuple(questions))


def form_of(
    compute: Callable[[Tensor, dict[str, Tensor]], Any], tensors: dict[str, Tensor], kind: Kind
) -> Form | None:
    """Of code that takes an input and copies of the tensors."""
    saved: list[Tensor] = []
    watching = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0])
    try:
        with torch.inference_mode(False), torch.enable_grad(), watching:
            copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            input = _tiny_input(kind).requires_grad_()
            with _Tape(given := copies | {_INPUT: input}, kind.axis) as tape:
                result = compute(input, copies)
        saves_input = any(each.data_ptr() == input.data_ptr() for each in saved)
        return _identified(tape, result, given, kind)._replace(saves_input=saves_input)
    except Exception:  # the original code raises any real fault
        return None
    finally:
        saved.clear()  # a cycle through autograd's nodes, which no collector sees


def _tiny_input(kind: Kind) -> Tensor:
    shape = (_SIZES[0], kind.channels, *_SIZES[1 : kind.rank - 1])
    strides = dense_strides(shape, kind.channels_last)
    input = torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device)
    return input.zero_().movedim(1, kind.axis)


def _output(result: Tensor, input: Tensor, kind: Kind) -> Output:
    if result.shape != input.shape:
        raise _Unknown
    result = result.movedim(kind.axis, 1)
    orders = [dense_strides(result.shape, is_last) for is_last in (False, True)]
    return Output(result.dtype, bool(orders.index(result.stride())))


def _watched_forward(
    original: type[Module], summary: Summary, questions: list[Question]
) -> Callable[..., Any]:
    """The `forward`, in which foreign names fail, unless they only read a switch."""

    def ask(function: Callable[[], object]) -> object:
        questions.append((function, answer := function()))
        if type(answer) is not bool:
            raise _Unknown
        return answer

    forward: Any = original.forward
    scope = forward.__globals__ | {"__builtins__": vars(builtins).copy()}
    for name in summary.foreign:
        scope["__builtins__"].pop(name, None)
        if only_reads(value := scope.pop(name, None)):
            scope[name] = functools.partial(ask, value)
    return with_globals(forward, scope)


def _identified(tape: _Tape, result: Tensor, tensors: dict[str, Tensor], kind: Kind) -> Form:
    steps = tape.steps.copy()
    if tape.slot(result) != _Slot(len(steps) - 1):
        raise _Unknown
    activation = read_activation_call(steps[-1].func, steps[-1].kwargs)
    if activation and steps.pop().args != (_Slot(len(steps) - 1),):
        raise _Unknown
    if len(steps) == 1 and steps[0].func in _NORMS and kind.axis == 1:
        norm, names = _from_arguments(steps[0], kind)
    elif all(step.func.__name__ in _ARITHMETIC for step in steps):
        norm, names = _by_values(steps, tensors, kind)
    else:
        raise _Unknown
    if any(name is not None and tensors[name].numel() != kind.channels for name in names[1:]):
        raise _Unknown
    if norm.over is Over.BATCH and not tape.cast.isdisjoint(names[4:6]):  # a copy is updated
        raise _Unknown
    if tape.counter is not None and norm.over is not Over.BATCH:
        raise _Unknown
    norm = norm._replace(activation=activation and activation.name)
    is_torchs = steps[0].func in _NORMS and not tape.cast
    output, calls = _output(result, tensors[_INPUT], kind), len(tape.steps) + len(tape.cast)
    return Form(norm, names._replace(batches=tape.counter), output, (), calls, is_torchs)


def _from_arguments(step: _Step, kind: Kind) -> tuple[Normalization, Terms[str]]:
    call = inspect.signature(step.func).bind(*step.args, **step.kwargs)
    call.apply_defaults()
    given = call.arguments
    names = Terms[str]._make(given.get(name) and given[name].key for name in Terms._fields)
    if names.input != _INPUT or _INPUT in names[1:]:
        raise _Unknown
    eps = float(given["eps"])
    if step.func is functional.group_norm:
        return Normalization(Over.GROUP, eps, int(given["num_groups"])), names
    if not given.get("training", given.get("use_input_stats")):
        return Normalization(Over.NOTHING, eps), names
    if step.func is functional.batch_norm:
        return Normalization(Over.BATCH, eps, momentum=float(given["momentum"])), names
    if names.running_mean is not None:  # torch updates those in a way of its own
        raise _Unknown
    return Normalization(Over.GROUP, eps, kind.channels), names


def _by_values(
    steps: list[_Step], tensors: dict[str, Tensor], kind: Kind
) -> tuple[Normalization, Terms[str]]:
    """Replays the tape in float64, and tries each formula with each use of the module's tensors."""
    leaves: list[Any] = []
    _mapped([step[1:] for step in steps], leaves.append)
    used = sorted({each.key for each in leaves if isinstance(each, _Slot)} & {*tensors} - {_INPUT})
    draw = functools.partial(
        torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu"
    )
    values: dict[Any, Tensor] = {name: draw(tensors[name].shape) + 0.5 for name in used}
    shape = tensors[_INPUT].movedim(kind.axis, 1).shape
    # Pixels of every scale, so that the place and the size of eps show.
    pixels = shape.numel() // kind.channels
    scales = torch.logspace(-15, 3, pixels, dtype=torch.float64, device="cpu")
    input = (draw(shape) - 0.3) * scales.view(shape[0], 1, *shape[2:])
    values[_INPUT] = input.movedim(1, kind.axis)

    def value_of(each: Any) -> Any:
        return values[each.key] if isinstance(each, _Slot) else each

    for index, (func, args, kwargs) in enumerate(steps):
        values[index] = func(*_mapped(args, value_of), **_mapped(kwargs, value_of))
    expected = values[len(steps) - 1].movedim(kind.axis, 1)
    constants = {each for each in leaves if type(each) is float and 0 < each < 1}
    for norm, names in _candidates(used, sorted(constants), kind.channels):
        terms = Terms[Tensor]._make([input, *(name and values[name] for name in names[1:])])
        found = reference.normalized(norm, terms)
        if found.shape == expected.shape and torch.allclose(found, expected, 1e-9, 1e-12):
            return norm, names
    raise _Unknown


def _candidates(
    tensors: list[Any], constants: list[float], channels: int
) -> Iterator[tuple[Normalization, Terms[str]]]:
    roles = ("weight", "bias", "running_mean", "running_var")
    for chosen in itertools.permutations(roles, len(tensors)):
        names = Terms(_INPUT, **dict(zip(chosen, tensors, strict=True)))
        for eps in (*constants, 0.0):
            if names.running_mean and names.running_var:
                yield Normalization(Over.NOTHING, eps), names
            elif not (names.running_mean or names.running_var):
                yield Normalization(Over.CHANNELS, eps), names
                rms = Normalization(Over.CHANNELS, eps, center=False)
                yield rms, names
                yield rms._replace(eps=eps**2 / channels, eps_is_floor=True), names
