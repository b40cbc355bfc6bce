"""Norms by the definition. Nothing here calls torch's norms. Results are float64."""

import torch
from torch import Tensor

from convolt.core.activations import activated, name_of
from convolt.norm.problem import Normalization, Over, Terms

# Where an activation's slope jumps.
_KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
_KINK_MARGIN = 1e-3


def statistics(norm: Normalization, input: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's mean and biased variance."""
    values = input.double().reshape(*input.shape[:2], -1)
    if norm.over is Over.GROUP:
        values = values.reshape(len(input), norm.groups, -1)
    axes = {Over.BATCH: (0, 2), Over.GROUP: (2,), Over.CHANNELS: (1,)}[norm.over]
    mean = values.mean(axes, keepdim=True).expand_as(values)
    mean = mean if norm.center else mean.new_zeros(mean.shape)
    variance = (values - mean).square().mean(axes, keepdim=True).expand_as(values)
    return mean.reshape(input.shape), variance.reshape(input.shape)


def normalized(norm: Normalization, terms: Terms[Tensor]) -> Tensor:
    """Running statistics are left as they are."""
    input = terms.input

    def by_channel(term: Tensor | None, absent: float) -> Tensor | float:
        return absent if term is None else term.double().reshape(-1, *[1] * (input.dim() - 2))

    if norm.over is Over.NOTHING:
        mean, variance = by_channel(terms.running_mean, 0), by_channel(terms.running_var, 1)
    else:
        mean, variance = statistics(norm, input)
    assert isinstance(variance, Tensor)
    variance = variance.clamp(min=norm.eps) if norm.eps_is_floor else variance + norm.eps
    result = (input.double() - mean) / variance.sqrt()
    result = result * by_channel(terms.weight, 1) + by_channel(terms.bias, 0)
    if terms.residual is not None:
        result = result + terms.residual.double()
    return activated(result, norm.activation)


def near_kinks(norm: Normalization, terms: Terms[Tensor]) -> Tensor | None:
    """The elements whose gradient may be that of either side, depending on a rounding."""
    kinks = _KINKS.get(name_of(norm.activation) or "")
    if kinks is None:
        return None
    with torch.no_grad():
        values = normalized(norm._replace(activation=None), terms)
        return torch.stack([(values - kink).abs() < _KINK_MARGIN for kink in kinks]).any(0)
