"""Says when a module's code may run on placeholders: when nothing can read one unseen."""

from typing import Any

from torch import Tensor
from torch.nn import Module, functional

from convolt.compat import private
from convolt.nn.bytecode import FOREIGN, Summary, attribute_values, plain_value, read_forward
from convolt.nn.conv import is_plain_convolution
from convolt.nn.guards import WRAPPED, all_hold, is_inference, read_names, read_stock
from convolt.nn.memory import DEFERS, may_leave, note
from convolt.nn.norm_calls import NORM_CLASSES, takes_norms
from convolt.nn.readings import summary_of_norm
from convolt.nn.tracing import SKIPPED

# The mode costs each of a block's calls host time, which only such an input makes up for.
FEWEST_ELEMENTS = 2**22
_MOST_MODULES = 16  # a larger module is no block, and checking all of it would take too long

_CALL = read_stock(Module, *private.CALL_METHODS)
_SKIPPED = (
    *SKIPPED,
    *read_names(functional, "conv1d", "conv2d", "conv3d", "pad"),
    *read_names(Tensor, "float", "type_as", "__mul__", "__truediv__"),
)


def may_defer(
    module: Module, summary: Summary | None, arguments: tuple[Any, ...], *, trusts_children: bool
) -> bool:
    """For the module's own code, in this call."""
    if summary is None or summary.leaks or not is_inference(module, arguments):
        return False
    values = attribute_values(module, summary)
    return (
        values is not None
        and (trusts_children or Module not in values)
        and plain_value(arguments) is not FOREIGN
    )


def suits_placeholders(module: Module, summary: Summary) -> bool:
    """Whether it looks like a block that upsamples, or one with a norm that no graph can hold."""
    modules = [*module.modules()]
    if summary.leaks or len(modules) > _MOST_MODULES:
        return False
    has_norm = any(map(summary_of_norm, module.children()))
    return _upsamples(module, summary) or (has_norm and not summary.traceable)


def _upsamples(module: Module, summary: Summary) -> bool:
    children = [*module.children()]
    leaves = [read_forward(type(child)) for child in children if not child._modules]
    has_convolution = any(isinstance(child, private.ConvNd) for child in children)
    return has_convolution and any(each and each.upsamples for each in (summary, *leaves))


def fuses_by_placeholders(
    module: Module, original: type[Module], arguments: tuple[Any, ...]
) -> bool:
    """For a parent's eager call. The first argument is the block's input."""
    if not (entries := module.__dict__.get(DEFERS)):
        summary = read_forward(original)
        note(module, DEFERS, summary is not None and suits_placeholders(module, summary))
        entries = module.__dict__[DEFERS]
    if not entries[0] or type(input := arguments[0]) is not Tensor:
        return False
    if not takes_norms(input.device) or (input.numel() < FEWEST_ELEMENTS and may_leave(input)):
        return False
    return (
        may_defer(module, read_forward(original), arguments, trusts_children=True)
        and all_hold(_SKIPPED)
        and all(map(_is_transparent, module._modules.values()))
    )


def _is_transparent(module: Module | None) -> bool:
    """Whether a call of the module shows its arguments to nothing but torch's functions."""
    if module is None:
        return True
    cls: Any = type(module)
    if (
        private.is_hooked(module)
        or "parametrizations" in module._modules
        or not _CALL.is_intact(module)
    ):
        return False
    original = WRAPPED.get(vars(cls).get("forward"), cls)
    if NORM_CLASSES.get(original) is cls:  # its code runs on filled tensors
        return True
    if is_plain_convolution(module):
        return True
    summary = read_forward(original)
    if summary is None or summary.leaks or attribute_values(module, summary) is None:
        return False
    return all(map(_is_transparent, module._modules.values()))
