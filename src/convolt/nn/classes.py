"""The classes that accelerated layers take on.

A layer is accelerated by giving it a subclass of its class. Its attributes, and so its parameters
and hooks, are not touched, and nothing refers back to the instance, so a copy or a replica of the
layer computes with its own weights. The same goes for a convolution's wrapper, and for a parent
whose children are fused.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from convolt.compat import private
from convolt.nn import conv, deform, windows
from convolt.nn.fusion import fused_forward
from convolt.nn.held_methods import rebind
from convolt.nn.own_forwards import subclass_forward, with_own_code, wrapper_forward
from convolt.nn.plain_code import Reading, attribute_values, read_forward
from convolt.nn.roles import PARENTS
from convolt.nn.stand_ins import REPLACED, stand_in

_CONVOLUTIONS: dict[type[Module], type[Module]] = {
    torch.nn.Conv1d: conv.Conv1d,
    torch.nn.Conv2d: conv.Conv2d,
    torch.nn.Conv3d: conv.Conv3d,
    torch.nn.ConvTranspose1d: conv.ConvTranspose1d,
    torch.nn.ConvTranspose2d: conv.ConvTranspose2d,
    torch.nn.ConvTranspose3d: conv.ConvTranspose3d,
}
_REPLACEMENTS = _CONVOLUTIONS | {
    torch.nn.MaxPool1d: windows.MaxPool1d,
    torch.nn.MaxPool2d: windows.MaxPool2d,
    torch.nn.MaxPool3d: windows.MaxPool3d,
    torch.nn.AvgPool1d: windows.AvgPool1d,
    torch.nn.AvgPool2d: windows.AvgPool2d,
    torch.nn.AvgPool3d: windows.AvgPool3d,
    torch.nn.Fold: windows.Fold,
    torch.nn.Unfold: windows.Unfold,
}
# Made now, so that a method which is patched for a while is not taken for patched for good.
_STAND_INS = {base: stand_in(base, ours) for base, ours in _REPLACEMENTS.items()}
_TORCH_LAYERS = tuple(_REPLACEMENTS)
_OUR_LAYERS = (*_REPLACEMENTS.values(), deform.DeformConv2d, deform.DeformConv3d)

# A subclass that overrides none of these computes what torch's layer does.
_COMPUTING_METHODS = ("forward", "_conv_forward", "_output_padding")

_MACHINERY = ("__getattr__", "__getattribute__", "__reduce__", "__reduce_ex__")

_ACCELERATED: dict[type[Module], type[Module]] = {}  # by original class
_FUSED: dict[type[Module], type[Module]] = {}  # by original class
_ORIGINALS: dict[type[Module], type[Module]] = {}  # by accelerated or fused class


def can_accelerate(cls: type[Module]) -> bool:
    return issubclass(cls, _TORCH_LAYERS + _OUR_LAYERS) or deform.torchvision_base(cls) is not None


def is_accelerated(cls: type[Module]) -> bool:
    """Whether a layer's class is ours, was made by `accelerated_class`, or extends such a one."""
    return issubclass(cls, (*_OUR_LAYERS, *_ORIGINALS))


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"model is a {type(model).__name__}, not a torch.nn.Module; if it holds modules, "
            "as a pipeline does, pass each of them."
        )


def is_convolution(module: object) -> TypeGuard[private.ConvNd]:
    return isinstance(module, tuple(_CONVOLUTIONS))


def is_wrapper(module: Module) -> bool:
    """Whether the module only pads or concatenates for a convolution, as far as its code shows."""
    children = list(module._modules.values())
    if len(children) != 1 or not is_convolution(children[0]) or children[0].transposed:
        return False
    reading = _read(module)
    return reading is not None and reading.pads


def is_parent(module: Module) -> bool:
    """Whether the module's `forward` can be traced, and may hold something to fuse."""
    if not any(map(is_convolution, module.modules())):
        return False
    reading = _read(module)
    if reading is None or not reading.traceable:
        return False
    return reading.adds or any(map(is_convolution, module.children()))


def accelerated_class(original: type[Module]) -> type[Module]:
    """The subclass of a layer's or wrapper's class that runs on our operators."""
    if is_accelerated(original):
        return original
    if original not in _ACCELERATED:
        derived = _derive(original)
        _ACCELERATED[original], _ORIGINALS[derived] = derived, original
    return _ACCELERATED[original]


def fused_class(original: type[Module]) -> type[Module]:
    """The subclass of a parent's class that fuses its children's calls."""
    if original not in _FUSED:
        derived = _with_forward(original, fused_forward(original), _new_fused)
        _FUSED[original], _ORIGINALS[derived], PARENTS[derived] = derived, original, original
    return _FUSED[original]


def original_class(cls: type[Module]) -> type[Module]:
    """The inverse of `accelerated_class` and `fused_class`."""
    return _ORIGINALS.get(cls, cls)


def change_class(layer: Module, convert: Callable[[type[Module]], type[Module]]) -> None:
    """Replace the layer's class by `convert` of it."""
    old = parametrize.type_before_parametrizations(layer)
    new = convert(old)
    if new is old:
        return
    if parametrize.is_parametrized(layer):
        # Torch keeps parametrized tensors as properties of a class of its own, and expects that
        # class to stay outermost. Deep copies of the layer share it, so it is copied, not edited.
        outer = type(layer)
        new = type(outer.__name__, (new,), dict(vars(outer)))
    layer.__class__ = new
    rebind(layer, old, new)
    # In torch 2.11, compiled code checks a layer's class again only once its `__dict__` changes.
    vars(layer)["training"] = vars(layer).pop("training")


def _has_own_forward(cls: type[Module]) -> bool:
    """Whether the class computes with code that is not torch's."""
    base = next(base for base in cls.__mro__ if base in _TORCH_LAYERS)
    return any(
        getattr(cls, name, None) is not getattr(base, name, None) for name in _COMPUTING_METHODS
    )


def _read(module: Module) -> Reading | None:
    cls: Any = original_class(parametrize.type_before_parametrizations(module))
    reading = read_forward(cls) if _can_derive(cls) else None
    return None if reading is None or attribute_values(module, reading) is None else reading


def _can_derive(cls: Any) -> bool:
    """Whether a subclass of a model's own class would be made, called and copied as it is."""
    return (
        not can_accelerate(cls)
        and not any("__init_subclass__" in vars(base) for base in cls.__mro__[:-1])
        and all(getattr(cls, name) is getattr(Module, name) for name in _MACHINERY)
    )


def _namespace(new: Callable[[type[Module]], Module], original: type[Module]) -> dict[str, Any]:
    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find the derived class by name.
        return new, (original,), self.__getstate__()

    return {"__module__": __name__, "__reduce_ex__": __reduce_ex__}


def _with_forward(
    original: type[Module], forward: Callable[..., Any], new: Callable[[type[Module]], Module]
) -> type[Module]:
    # `torch.fx` and some libraries read the arguments' names.
    forward = functools.wraps(original.forward)(with_own_code(forward, original))
    return type(original.__name__, (original,), _namespace(new, original) | {"forward": forward})


def _derive(original: type[Module]) -> type[Module]:
    if not can_accelerate(original):
        return _with_forward(original, wrapper_forward(original), _new_accelerated)

    namespace = _namespace(_new_accelerated, original)
    bases: tuple[type[Module], ...]
    base = deform.torchvision_base(original)
    if base is None:
        base = next(base for base in original.__mro__ if base in _REPLACEMENTS)
    elif base not in _STAND_INS:
        _STAND_INS[base] = stand_in(base, deform.replacement_for(base))
    replacement = _STAND_INS[base]
    if original is base:
        bases = (replacement,)
    elif base in _CONVOLUTIONS and _has_own_forward(original):
        bases = (original,)
        namespace["forward"] = with_own_code(
            subclass_forward(original, getattr(replacement, REPLACED)), original
        )
    else:  # the replacement also serves any `super().forward`
        bases = (original, replacement)

    after_first_call = getattr(original, "cls_to_become", None)  # of a lazy layer
    if after_first_call is not None and can_accelerate(after_first_call):
        namespace["cls_to_become"] = accelerated_class(after_first_call)

    # The name stays, since initialisers and sharding policies pick layers by it.
    return type(original.__name__, bases, namespace)


def _new_accelerated(original: type[Module]) -> Module:
    """An empty accelerated layer. Stored pickles call this: its name and argument are fixed."""
    cls = accelerated_class(original)
    return cls.__new__(cls)


def _new_fused(original: type[Module]) -> Module:
    """An empty fused parent. Stored pickles call this: its name and argument are fixed."""
    cls = fused_class(original)
    return cls.__new__(cls)
