"""Says when a module's code may run on placeholders: when nothing can read one unseen."""

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Sequential, functional
from torch.nn.parameter import is_lazy

from convolt.compat import private
from convolt.compat.private import in_forward_mode
from convolt.nn.bytecode import FOREIGN, Summary, attribute_values, plain_value, read_forward
from convolt.nn.conv import is_plain_convolution
from convolt.nn.guards import (
    MODULE_CALL,
    all_hold,
    is_eager,
    is_inference,
    needs_no_gradient,
    read_names,
    unwrapped,
)
from convolt.nn.memory import DEFERS, may_leave, note
from convolt.nn.norm_calls import NORM_CLASSES, takes_norms
from convolt.nn.readings import summary_of_norm
from convolt.nn.redirect import Defer
from convolt.nn.tracing import SKIPPED
from convolt.nn.upsampling import is_linear_upsampling

# Placeholders cost the host about 0.5 ms a block. That is hidden only if the GPU takes longer,
# here by a rough count of the block's arithmetic and of its passes over memory.
_LEAST_GPU_US = 500
_MACS_PER_US, _ELEMENTS_PER_US = 3.5e8, 1.2e5
_MOST_MODULES = 16  # a larger module is no block, and checking all of it would take too long

_SKIPPED = (
    *SKIPPED,
    *read_names(functional, "conv1d", "conv2d", "conv3d", "pad"),
    *read_names(Tensor, "float", "type_as", "__mul__", "__truediv__", "repeat", "clone"),
)


def may_defer(
    module: Module, summary: Summary | None, arguments: tuple[Any, ...], *, trusts_children: bool
) -> bool:
    """For the module's own code, in this call."""
    infers = is_inference(module, arguments)
    return infers and _is_plain_call(module, summary, arguments, trusts_children)


def _is_plain_call(
    module: Module, summary: Summary | None, arguments: tuple[Any, ...], trusts_children: bool
) -> bool:
    if summary is None or summary.leaks:
        return False
    values = attribute_values(module, summary)
    return (
        values is not None
        and (trusts_children or Module not in values)
        and plain_value(arguments) is not FOREIGN
    )


def suits_placeholders(module: Module, summary: Summary) -> bool:
    """Whether it looks like a block that upsamples, or one with a norm and more than plain code."""
    modules = [*module.modules()]
    if summary.leaks or len(modules) > _MOST_MODULES:
        return False
    has_norm = any(map(summary_of_norm, module.children()))
    return _upsamples(module, summary) or (
        has_norm and bool(summary.foreign or not summary.traceable)
    )


def _upsamples(module: Module, summary: Summary) -> bool:
    children = [*module.children()]
    has_convolution = any(isinstance(child, private.ConvNd) for child in children)
    return has_convolution and (summary.upsamples or any(map(_may_repeat_pixels, children)))


def _may_repeat_pixels(layer: Module) -> bool:
    summary = None if layer._modules or is_linear_upsampling(layer) else read_forward(type(layer))
    return summary is not None and summary.upsamples


def _folds_in_training(module: Module) -> bool:
    """Of a block that upsamples. Its norms would join nothing, which only a sure gain repays."""
    pairs = pairwise(module) if isinstance(module, Sequential) else ()
    is_sure = any(_may_repeat_pixels(a) and isinstance(b, private.ConvNd) for a, b in pairs)
    return is_sure or not any(map(summary_of_norm, module.modules()))


class _Size(NamedTuple):
    macs_per_pixel: int  # of the block's input, roughly
    trains: bool  # whether placeholders serve it then too


def _size_of(module: Module, summary: Summary | None) -> _Size | None:
    """None if the module is no such block."""
    if summary is None or not suits_placeholders(module, summary):
        return None
    weights = (each for each in module.parameters() if not is_lazy(each) and each.dim() > 2)
    upsamples = _upsamples(module, summary)
    macs = sum(each.numel() for each in weights) * (4 if upsamples else 1)
    return _Size(macs, upsamples and _folds_in_training(module))


def fusing_mode_for(
    module: Module, original: type[Module], arguments: tuple[Any, ...]
) -> Defer | None:
    """For a parent's eager call, if placeholders serve it. The first argument is its input."""
    if not (entries := module.__dict__.get(DEFERS)):
        note(module, DEFERS, _size_of(module, read_forward(original)))
        entries = module.__dict__[DEFERS]
    if (size := entries[0]) is None or type(input := arguments[0]) is not Tensor or input.dim() < 3:
        return None
    macs = size.macs_per_pixel * input.numel() / (input.shape[1] or 1)
    if macs / _MACS_PER_US + input.numel() / _ELEMENTS_PER_US < _LEAST_GPU_US and may_leave(input):
        return None
    if not (takes_norms(input.device) and is_eager()) or in_forward_mode():
        return None
    trains = not needs_no_gradient(module, arguments)
    if trains and not size.trains:
        return None
    is_plain = _is_plain_call(module, read_forward(original), arguments, True)
    if not (is_plain and has_transparent_children(module)):
        return None
    return Defer(module, fuses=True, trains=trains)


def has_transparent_children(module: Module) -> bool:
    """Whether they may be given placeholders."""
    return all_hold(_SKIPPED) and all(map(_is_transparent, module._modules.values()))


def _is_transparent(module: Module | None) -> bool:
    """Whether a call of the module shows its arguments to nothing but torch's functions."""
    if module is None:
        return True
    cls: Any = type(module)
    if (
        private.is_hooked(module)
        or "parametrizations" in module._modules
        or not MODULE_CALL.is_intact(module)
    ):
        return False
    original = unwrapped(cls)
    if NORM_CLASSES.get(original) is cls:  # its code runs on filled tensors
        return True
    if is_plain_convolution(module):
        return True
    summary = read_forward(original)
    if summary is None or summary.leaks or attribute_values(module, summary) is None:
        return False
    return all(map(_is_transparent, module._modules.values()))
