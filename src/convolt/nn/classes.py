"""The classes that accelerated layers take on.

A layer is accelerated by giving it a subclass of its class. Its attributes, and so its parameters
and hooks, are not touched, and nothing refers back to the instance, so a copy or a replica of the
layer computes with its own weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from convolt.nn import conv, deform, windows
from convolt.nn.redirect import RedirectConvolutions
from convolt.nn.routing import wants_channels_last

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
_TORCH_LAYERS = tuple(_REPLACEMENTS)
_OUR_LAYERS = (*_REPLACEMENTS.values(), deform.DeformConv2d, deform.DeformConv3d)

# A subclass that overrides none of these computes what torch's layer does.
_COMPUTING_METHODS = ("forward", "_conv_forward", "_output_padding")

_ACCELERATED: dict[type[Module], type[Module]] = {}  # by original class
_ORIGINALS: dict[type[Module], type[Module]] = {}  # by accelerated class


def can_accelerate(cls: type[Module]) -> bool:
    return issubclass(cls, _TORCH_LAYERS + _OUR_LAYERS) or deform.torchvision_base(cls) is not None


def accelerated_class(original: type[Module]) -> type[Module]:
    """The subclass of a layer's class that runs on our operators."""
    if issubclass(original, (*_OUR_LAYERS, *_ORIGINALS)):
        return original
    if original not in _ACCELERATED:
        derived = _derive(original)
        _ACCELERATED[original], _ORIGINALS[derived] = derived, original
    return _ACCELERATED[original]


def original_class(cls: type[Module]) -> type[Module]:
    """The inverse of `accelerated_class`."""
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
    # In torch 2.11, compiled code checks a layer's class again only once its `__dict__` changes.
    vars(layer)["training"] = vars(layer).pop("training")


def has_own_forward(cls: type[Module]) -> bool:
    """Whether the class computes with code that is neither torch's nor ours."""
    known = (*_TORCH_LAYERS, *_OUR_LAYERS, deform.torchvision_base(cls))
    base = next(base for base in cls.__mro__ if base in known)
    return any(
        getattr(cls, name, None) is not getattr(base, name, None) for name in _COMPUTING_METHODS
    )


def _derive(original: type[Module]) -> type[Module]:
    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find the derived class by name.
        return _new_accelerated, (original,), self.__getstate__()

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # Not `super()`: a lazy layer has changed class by the time that its first call gets here.
        with RedirectConvolutions(wants_channels_last(self)):
            return original.forward(self, *args, **kwargs)

    namespace: dict[str, Any] = {"__module__": __name__, "__reduce_ex__": __reduce_ex__}
    bases: tuple[type[Module], ...]
    if base := deform.torchvision_base(original):
        replacement = deform.replacement_for(base)  # type: ignore[arg-type]
    else:
        base = next(base for base in original.__mro__ if base in _REPLACEMENTS)
        replacement = _REPLACEMENTS[base]
    if original is base:
        bases = (replacement,)
    elif base in _CONVOLUTIONS and has_own_forward(original):
        bases = (original,)
        namespace["forward"] = forward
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
