"""Torch's spellings of what we fuse, for graphs, placeholders and the reading of norms."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from convolt.core.activations import LEAKY_SLOPE, activated, name_of, read_activation, slope_of


class Activation(NamedTuple):
    name: str
    in_place: bool

    def apply(self, input: Any) -> Any:
        """As the model's code would have."""
        if not self.in_place:
            return activated(input, self.name)
        if name_of(self.name) == "leaky_relu":
            return functional.leaky_relu(input, slope_of(self.name), inplace=True)
        return getattr(functional, self.name)(input, inplace=True)


_IN_PLACE = (torch.relu_, Tensor.relu_, "relu_")  # a graph holds a method by its name
_NAMES: dict[object, str] = {
    form: name
    for name, forms in {
        "relu": (nn.ReLU, functional.relu, torch.relu, Tensor.relu, "relu", *_IN_PLACE),
        "relu6": (functional.relu6,),
        "hardtanh": (nn.ReLU6, nn.Hardtanh, functional.hardtanh),
        "leaky_relu": (nn.LeakyReLU, functional.leaky_relu),
        "gelu": (nn.GELU, functional.gelu),
        "silu": (nn.SiLU, functional.silu),
        "hardswish": (nn.Hardswish, functional.hardswish),
        "elu": (nn.ELU, functional.elu),
        "mish": (nn.Mish, functional.mish),
    }.items()
    for form in forms
}
# The settings that decide what is computed, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "hardtanh": {"min_val": -1, "max_val": 1},
    "leaky_relu": {"negative_slope": LEAKY_SLOPE},
    "gelu": {"approximate": "none"},
    "elu": {"alpha": 1},
}
_BY_SETTINGS = {
    ("hardtanh", 0, 6): "relu6",
    ("gelu", "none"): "gelu",
    ("gelu", "tanh"): "gelu_tanh",
    ("elu", 1): "elu",
}
_STEEPEST = 1e30

_SCALINGS = (operator.mul, operator.truediv, torch.mul, torch.div, Tensor.mul, Tensor.div)
FACTORS = (1, 2, 4, 8)  # for which torch's arithmetic on coordinates is exact

CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
NEAREST_MODES = ("nearest", "nearest-exact")
LAYERS = tuple(form for form in _NAMES if isinstance(form, type))


def read_activation_call(form: object, settings: Mapping[str, Any]) -> Activation | None:
    """Of a function on one tensor with these keywords, or a layer's class with these attributes."""
    name = _NAMES.get(form)
    if name is not None and name in _SETTINGS:
        values = [settings.get(key, default) for key, default in _SETTINGS[name].items()]
        if not all(type(value) in (int, float, str) for value in values):
            return None
        if name != "leaky_relu":
            name = _BY_SETTINGS.get((name, *values))
        elif isinstance(values[0], str) or not abs(values[0]) < _STEEPEST:
            return None
        else:
            name = read_activation((name, values[0]))
    in_place = name not in ("gelu", "gelu_tanh") and settings.get("inplace", False)
    if name is None or type(in_place) is not bool:
        return None
    return Activation(name, in_place or form in _IN_PLACE)


def drops_nothing(func: object, keywords: Mapping[str, Any]) -> bool:
    """Whether it is a dropout that returns its input. Torch passes a mode all settings by name."""
    if func is not functional.dropout:
        return False
    share = keywords.get("p")
    is_valid = type(share) in (int, float) and 0 <= keywords["p"] <= 1
    return is_valid and (share == 0 or keywords.get("training") is False)


def scales_by_one(func: object, args: Sequence[Any]) -> bool:
    """As a block does whose output has a scale, which is mostly 1."""
    return func in _SCALINGS and len(args) == 2 and type(args[1]) in (int, float) and args[1] == 1


def nearest_factors(
    settings: Mapping[str, Any], old: Sequence[int], new: Sequence[int]
) -> tuple[int, ...] | None:
    """How often `F.interpolate`, from one spatial size to the other, repeats each pixel."""
    given = settings.get("scale_factor")
    given = [*given] if isinstance(given, (tuple, list)) else [given] * len(old)
    factors = [after / before for after, before in zip(new, old, strict=True)]
    is_exact = all(f in FACTORS and g in (None, f) for f, g in zip(factors, given, strict=True))
    return tuple(map(int, factors)) if is_exact else None
