"""Moves an existing model onto our operators, and back."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize

from convolt.functional.layers import check_precision
from convolt.nn.classes import (
    accelerated_class,
    can_accelerate,
    change_class,
    check_model,
    fused_class,
    has_own_forward,
    is_convolution,
    is_parent,
    is_wrapper,
    original_class,
)
from convolt.nn.layer_calls import PRECISION, PRECISIONS
from convolt.nn.routing import CHANNELS_LAST

Model = TypeVar("Model", bound=Module)

# Marks a layer whose weight `restore` has to make contiguous again. Pickles hold this name.
_REORDERED = "_convolt_reordered_weight"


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
        channels_last: Keep weights and the outputs of convolutions channels-last, in every rank.
            This saves transposes, but code that calls `.view` on them may need `.reshape`.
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

    for module in model.modules():
        if can_accelerate(type(module)):
            change_class(module, accelerated_class)
        elif is_wrapper(module):
            change_class(module, lambda cls: accelerated_class(original_class(cls)))
        elif fuse and is_parent(module):
            change_class(module, lambda cls: fused_class(original_class(cls)))
        else:
            change_class(module, original_class)
    _leave_precision(layers)
    if precision is not None:
        for layer in convolutions:
            setattr(layer, PRECISION, precision)
    if channels_last:
        _enter_channels_last(model, layers)
    else:
        _leave_channels_last(layers)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. What it has learnt since is kept."""
    layers = _layers(model)
    for module in model.modules():
        change_class(module, original_class)
    _leave_precision(layers)
    _leave_channels_last(layers)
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


def _leave_precision(layers: list[Module]) -> None:
    for layer in layers:
        vars(layer).pop(PRECISION, None)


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
