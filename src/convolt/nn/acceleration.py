"""Moves an existing model onto our operators, and back, by changing the classes of its modules."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import MaxPool1d, MaxPool2d, MaxPool3d, Module
from torch.nn.utils import parametrize

from convolt.compat import private
from convolt.core.devices import check_precision
from convolt.nn import classes
from convolt.nn.bytecode import names_near_type_checks
from convolt.nn.calls import CHANNELS_LAST, FUSES, PRECISION, PRECISIONS, SPARES_MEMORY
from convolt.nn.classes import can_accelerate
from convolt.nn.helper_modules import redirect_helpers
from convolt.nn.lookalikes import original_class
from convolt.nn.memory import forget_calls
from convolt.nn.upsampling import is_linear_upsampling

Model = TypeVar("Model", bound=Module)
_Place = tuple[Any, Callable[[Any], None]]  # a value, and a way to put another there

_COLLECTIONS = (tuple, list, set, frozenset, dict)
_WRAPPED_METHODS = ("forward", private.CONV_FORWARD)
_DEPTH = 16  # a hook takes about three steps, and its state may lead on to those of all others
# Joining a norm saves the host about half of what a small max pool costs it in training.
_NORMS_THAT_REPAY_A_POOL = 8


def accelerate(
    model: Model, *, channels_last: bool = False, fuse: bool = True, precision: str | None = None
) -> Model:
    """Run the model's sliding-window layers and norms on convolt, in place, and return the model.

    Takes torch's `Conv*d`, `ConvTranspose*d`, `MaxPool*d`, `AvgPool*d`, `Fold` and `Unfold`, and
    torchvision's `DeformConv2d`, with their subclasses, and the `F.conv*` calls of a module that
    uses such a layer's weight itself. Layers and parameters stay the same objects, so optimisers,
    hooks and `state_dict` carry on as before. Of several calls, the last decides.

    Args:
        model: Any module, which may itself be such a layer.
        channels_last: Make the outputs of convolutions channels-last, in every rank, and let norms
            keep that order. This saves transposes, but code that calls `.view` on them may need
            `.reshape`.
        fuse: In a model that has convolutions, also take the norms, whatever their class, and
            linear upsampling. Run neighbouring convolutions, norms, additions, activations and
            nearest upsampling as one call.
        precision: `"int8"` or `"fp8"`: in inference, quantise the convolutions that gain by it.
    """
    layers = _layers(model)
    for name, flag in (("channels_last", channels_last), ("fuse", fuse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}={flag!r} is not a bool; pass True or False.")
    convolutions = [each for each in layers if classes.is_convolution(each) and not each.transposed]
    if precision is not None:
        _check_precision(precision, convolutions)

    if private.MISSING:
        warnings.warn(f"{private.absence()} The model stays on torch.", stacklevel=2)
        return model

    compared = compared_modules(model)
    fuse = fuse and any(map(classes.is_convolution, layers))
    norms = [module for module in model.modules() if classes.is_norm(module)]
    # As in a language model, nothing there can join a convolution, and looking costs host time.
    apart = {id(m) for part in filter(classes.only_lends, model.modules()) for m in part.modules()}
    for module in model.modules():
        if id(module) in compared:
            _change_class(module)
        elif classes.is_borrower(module):
            _change_class(module, classes.borrower_class)
        elif (
            can_accelerate(type(module))
            or classes.is_wrapper(module)
            or (fuse and is_linear_upsampling(module))
        ):
            _change_class(module, classes.accelerated_class)
        elif id(module) in apart:
            _change_class(module)
        elif fuse and classes.is_norm(module):
            _change_class(module, classes.norm_class)
        elif fuse and classes.is_parent(module):
            _change_class(module, classes.fused_class)
        else:
            _change_class(module)
        redirect_helpers(module, channels_last if classes.is_redirected(module) else None)
    _mark(layers, PRECISION, None)
    _mark(convolutions, PRECISION, precision)
    _mark(layers, CHANNELS_LAST, channels_last)
    _mark([*filter(classes.is_redirected, model.modules())], CHANNELS_LAST, channels_last)
    _mark(layers, FUSES, fuse)
    _mark(norms, CHANNELS_LAST, channels_last and fuse)
    pools = [layer for layer in layers if isinstance(layer, (MaxPool1d, MaxPool2d, MaxPool3d))]
    _mark(pools, SPARES_MEMORY, fuse and len(norms) >= _NORMS_THAT_REPAY_A_POOL * len(pools))
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. What it has learnt since is kept."""
    check_model(model)
    for module in model.modules():
        _change_class(module)
        redirect_helpers(module, None)
    for option in (PRECISION, CHANNELS_LAST, FUSES, SPARES_MEMORY):
        _mark([*model.modules()], option, None)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"model is a {type(model).__name__}, not a torch.nn.Module; if it holds modules, "
            "as a pipeline does, pass each of them."
        )


def _layers(model: Module) -> list[Module]:
    check_model(model)
    return [module for module in model.modules() if can_accelerate(type(module))]


def _check_precision(precision: object, layers: Sequence[Module]) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(f"precision={precision!r} is unknown; pass 'int8', 'fp8' or None.")
    for device in {parameter.device for layer in layers for parameter in layer.parameters()}:
        check_precision(PRECISIONS[precision], device)


def _mark(layers: Sequence[Module], option: str, value: object) -> None:
    """A layer holds only the options that are on."""
    for layer in layers:
        if value:
            setattr(layer, option, value)
        else:
            vars(layer).pop(option, None)


def compared_modules(model: Module) -> set[int]:
    """The ids of the modules whose exact class the code of a module that holds them asks for.

    Given a subclass, a test such as `type(m) == nn.MaxPool2d` would silently take its other branch.
    """
    originals = {original_class(type(module)) for module in model.modules()}
    named = {cls: names_near_type_checks(cls) for cls in originals}
    compared: set[int] = set()
    for module in model.modules():
        values, names = named[original_class(type(module))]
        values = [*values, *(inspect.getattr_static(module, name, None) for name in names)]
        entries = (each for v in values for each in (v if type(v) in _COLLECTIONS else [v]))
        if asked := {each for each in entries if isinstance(each, type)}:
            compared |= {id(m) for m in module.modules() if original_class(type(m)) in asked}
    return compared


def _change_class(module: Module, derive: Callable[[Any], Any] = lambda original: original) -> None:
    """Give the module the class that `derive` makes of its original one."""
    old = parametrize.type_before_parametrizations(module)
    new = derive(original_class(old))
    forget_calls(module, will_remember=new is not original_class(old))
    if new is old:
        return
    if parametrize.is_parametrized(module):
        # Torch keeps parametrized tensors as properties of a class of its own, and expects that
        # class to stay outermost. Deep copies of the module share it, so it is copied, not edited.
        outer = type(module)
        new = type(outer.__name__, (new,), dict(vars(outer)))
    module.__class__ = new
    _rebind(module, old, new)
    # In torch 2.11, compiled code checks a module's class again only once its `__dict__` changes.
    vars(module)["training"] = vars(module).pop("training")


# Offloading hooks keep the bound `forward` that a module had, and set one that calls it. A new
# class does not reach the kept one, so it is found and replaced wherever it is held.


def _rebind(module: Module, old: type[Module], new: type[Module]) -> None:
    for name in _WRAPPED_METHODS:
        before, after = getattr(old, name, None), getattr(new, name, None)
        if name in vars(module) and before is not after and after is not None:
            for put in list(_holders(module, before)):
                put(MethodType(after, module))


def is_hidden(module: Module) -> bool:
    """Whether an attribute takes a method's place, and does not seem to call it."""
    names = [name for name in _WRAPPED_METHODS if name in vars(module)]
    return not all(any(_holders(module, getattr(type(module), name, None))) for name in names)


def _holders(module: Module, function: object) -> Iterator[Callable[[Any], None]]:
    """A setter for each place, within reach of the module's attributes, of its bound `function`."""
    places, seen = _attributes(module), set[int]()
    for _ in range(_DEPTH):
        inner: list[_Place] = []
        for value, put in places:
            is_own = isinstance(value, MethodType) and value.__self__ is module
            if is_own and value.__func__ is function:
                yield put
            elif id(value) not in seen:
                seen.add(id(value))
                inner += _places_in(value)
        places = inner


def _places_in(value: Any) -> list[_Place]:
    if isinstance(value, (Module, Tensor, ModuleType, type)):
        return []
    if type(value) is MethodType:
        return _places_in(value.__func__) + _places_in(value.__self__)
    places = _attributes(value)
    if type(value) is FunctionType:
        for cell in value.__closure__ or ():
            if cell != CellType():  # an empty one has no contents to read
                put = functools.partial(setattr, cell, "cell_contents")
                places.append((cell.cell_contents, put))
    elif type(value) is functools.partial:
        places.append((value.func, functools.partial(_set_function, value)))
    return places


def _attributes(value: object) -> list[_Place]:
    state = getattr(value, "__dict__", None)
    if type(state) is not dict:
        return []
    return [(each, functools.partial(state.__setitem__, name)) for name, each in state.items()]


def _set_function(partial: Any, function: Any) -> None:
    partial.__setstate__((function, partial.args, partial.keywords, vars(partial)))
