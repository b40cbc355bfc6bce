"""Moves an existing model onto our operators, and back."""

import warnings
from collections.abc import Sequence
from typing import TypeVar

from torch.nn import Module

from convolt.compat import private
from convolt.core.devices import check_precision
from convolt.nn.classes import (
    accelerated_class,
    can_accelerate,
    change_class,
    check_model,
    fused_class,
    is_convolution,
    is_parent,
    is_wrapper,
    original_class,
)
from convolt.nn.layer_calls import PRECISION, PRECISIONS
from convolt.nn.routing import CHANNELS_LAST
from convolt.nn.type_checks import compared_modules

Model = TypeVar("Model", bound=Module)


def accelerate(
    model: Model, *, channels_last: bool = False, fuse: bool = False, precision: str | None = None
) -> Model:
    """Run the model's sliding-window layers on convolt, in place, and return the model.

    Takes torch's `Conv*d`, `ConvTranspose*d`, `MaxPool*d`, `AvgPool*d`, `Fold` and `Unfold`, and
    torchvision's `DeformConv2d`, with their subclasses. Layers and parameters stay the same
    objects, so optimisers, hooks and `state_dict` carry on as before. Of several calls, the last
    decides.

    Args:
        model: Any module, which may itself be such a layer.
        channels_last: Make the outputs of convolutions channels-last, in every rank. This saves
            transposes, but code that calls `.view` on them may need `.reshape`.
        fuse: In inference, run a convolution as one call with the batch norm, residual addition
            and activation after it.
        precision: `"int8"` or `"fp8"`: in inference, quantise the convolutions that gain by it.
    """
    layers = _layers(model)
    for name, flag in (("channels_last", channels_last), ("fuse", fuse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}={flag!r} is not a bool; pass True or False.")
    convolutions = [layer for layer in layers if is_convolution(layer) and not layer.transposed]
    if precision is not None:
        _check_precision(precision, convolutions)

    if private.MISSING:
        warnings.warn(f"{private.absence()} The model stays on torch.", stacklevel=2)
        return model

    compared = compared_modules(model)
    for module in model.modules():
        if id(module) in compared:
            change_class(module, original_class)
        elif can_accelerate(type(module)):
            change_class(module, accelerated_class)
        elif is_wrapper(module):
            change_class(module, lambda cls: accelerated_class(original_class(cls)))
        elif fuse and is_parent(module):
            change_class(module, lambda cls: fused_class(original_class(cls)))
        else:
            change_class(module, original_class)
    _mark(layers, PRECISION, None)
    _mark(convolutions, PRECISION, precision)
    _mark(layers, CHANNELS_LAST, channels_last)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. What it has learnt since is kept."""
    layers = _layers(model)
    for module in model.modules():
        change_class(module, original_class)
    for option in (PRECISION, CHANNELS_LAST):
        _mark(layers, option, None)
    return model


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
