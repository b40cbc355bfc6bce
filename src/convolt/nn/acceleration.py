"""Moves an existing model onto our operators, and back."""

from collections import Counter
from itertools import chain
from typing import TypeVar

import torch
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize

from convolt.nn.classes import (
    accelerated_class,
    can_accelerate,
    change_class,
    has_own_forward,
    original_class,
)
from convolt.nn.routing import CHANNELS_LAST

Model = TypeVar("Model", bound=Module)

# Marks a layer whose weight `restore` has to make contiguous again. Pickles hold this name.
_REORDERED = "_convolt_reordered_weight"


def accelerate(model: Model, *, channels_last: bool = False) -> Model:
    """Run the model's sliding-window layers on convolt, in place, and return the model.

    Takes torch's `Conv*d`, `ConvTranspose*d`, `MaxPool*d`, `AvgPool*d`, `Fold` and `Unfold`, and
    torchvision's `DeformConv2d`, with their subclasses. Layers and parameters stay the same
    objects, so optimisers, hooks and `state_dict` carry on as before.

    Args:
        model: Any module, which may itself be such a layer.
        channels_last: Keep weights and the outputs of convolutions channels-last, in every rank.
            This saves transposes, but code that calls `.view` on them may need `.reshape`.
            Of several calls, the last decides.
    """
    layers = _layers(model)
    if not isinstance(channels_last, bool):
        raise TypeError(f"channels_last={channels_last!r} is not a bool; pass True or False.")
    for layer in layers:
        change_class(layer, accelerated_class)
    if channels_last:
        _enter_channels_last(model, layers)
    else:
        _leave_channels_last(layers)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. What it has learnt since is kept."""
    layers = _layers(model)
    for layer in layers:
        change_class(layer, original_class)
    _leave_channels_last(layers)
    return model


def _layers(model: Module) -> list[Module]:
    if not isinstance(model, Module):
        raise TypeError(
            f"model is a {type(model).__name__}, not a torch.nn.Module; if it holds modules, "
            "as a pipeline does, pass each of them."
        )
    return [module for module in model.modules() if can_accelerate(type(module))]


def _enter_channels_last(model: Module, layers: list[Module]) -> None:
    storage_users = Counter(
        tensor.untyped_storage().data_ptr()
        for tensor in chain(model.parameters(), model.buffers())
        if type(tensor) in (Parameter, torch.Tensor) and tensor.layout == torch.strided
    )
    for layer in layers:
        setattr(layer, CHANNELS_LAST, True)
        weight = layer._parameters.get("weight")  # absent if it is computed, as by weight norm
        if (
            type(weight) is Parameter  # neither lazy nor sharded
            and weight.is_contiguous()
            # New memory would cut the tie to another view of the old.
            and (weight.is_meta or storage_users[weight.untyped_storage().data_ptr()] == 1)
            # Such code may `.view` its weight.
            and not has_own_forward(parametrize.type_before_parametrizations(layer))
        ):
            _reorder(weight, channels_last=True)
            setattr(layer, _REORDERED, True)


def _leave_channels_last(layers: list[Module]) -> None:
    for layer in layers:
        vars(layer).pop(CHANNELS_LAST, None)
        if vars(layer).pop(_REORDERED, False):
            # Weight norm or pruning may since have moved the weight to another name.
            for parameter in layer.parameters():
                if parameter.dim() > 2:
                    _reorder(parameter, channels_last=False)


@torch.inference_mode(False)  # or the weight could never be trained again
def _reorder(weight: Parameter, *, channels_last: bool) -> None:
    """Change the memory order of a weight and its gradient, which stay the same objects."""
    axis = -1 if channels_last else 1
    for tensor in (weight, weight.grad):
        if tensor is not None:
            # Not `contiguous`, which keeps the strides of axes of size one; torch reads those.
            moved = tensor.data.movedim(1, axis).clone(memory_format=torch.contiguous_format)
            tensor.data = moved.movedim(axis, 1)
