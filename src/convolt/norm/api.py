"""`batch_norm`, `group_norm`, `instance_norm` and `channel_norm`."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.core import arguments, warm
from convolt.core.activations import Activation, read_activation
from convolt.core.dispatch import all_run_directly, is_transformed, tensors_among
from convolt.core.dtypes import FLOATS, sum_dtype
from convolt.core.foreign import check_updatable, run_on_others, to_tensors
from convolt.core.geometry import Shape
from convolt.core.plans import Plan
from convolt.core.views import lies_last
from convolt.core.warm import Bound
from convolt.memory_order.api import in_order
from convolt.norm import torch_ops
from convolt.norm.bound import bind
from convolt.norm.problem import Normalization, Output, Over, Terms

_OPERANDS = Terms._fields[:6]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then the residual and the activation, rounded once.

    Args:
        input: `(batch, channels, *size)`, in any memory order. The result keeps that order.
        running_mean: One value per channel, as are the next three; each in any float dtype.
        running_var: Training updates both in place, if they are given.
        weight: Multiplies the normalised input.
        bias: Is added after that.
        training: Normalise by the batch's own statistics, and not by the running ones.
        momentum: The batch's share in the updated running statistics.
        eps: Is added to the variance.
        residual: Of the input's shape; is added before the activation.
        activation: Any that `conv` takes.
        out_dtype: Of the result. By default it is that of torch's function.
    """
    operands = input, weight, bias, residual, running_mean, running_var
    return _call(operands, "batch_norm", (training, momentum, eps), activation, out_dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, with the keywords of `batch_norm`."""
    operands = input, weight, bias, residual, None, None
    return _call(operands, "group_norm", (num_groups, eps), activation, out_dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the keywords of `batch_norm`."""
    operands = input, weight, bias, residual, running_mean, running_var
    return _call(operands, "instance_norm", (use_input_stats, momentum, eps), activation, out_dtype)


def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    residual: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A layer norm over axis 1 of each pixel, or with `center=False` an RMS norm.

    The other arguments are those of `batch_norm`.
    """
    operands = input, weight, bias, residual, None, None
    return _call(operands, "channel_norm", (center, eps), activation, out_dtype)


def _call(
    operands: tuple[Any, ...], name: str, settings: tuple[Any, ...], activation: Any, out_dtype: Any
) -> Tensor:
    key = present = None
    if not is_dynamo_compiling() and (out_dtype is None or isinstance(out_dtype, torch.dtype)):
        absent, present = [t is None for t in operands], [t for t in operands if t is not None]
        key = name, settings, activation, out_dtype and str(out_dtype), absent
        if present and (bound := warm.recall(key, present)):
            return bound.run(*operands, None)  # type: ignore[no-any-return]
    if not all(each is None or isinstance(each, Tensor) for each in operands):
        if settings[0] is True:  # `training` or `use_input_stats`, if there are running statistics
            for place in (4, 5):
                check_updatable(_OPERANDS[place], operands[place])
        rest = name, settings, activation, out_dtype
        if (result := run_on_others(_call_unpacked, _OPERANDS, operands, *rest)) is not None:
            return result  # type: ignore[no-any-return]
    given = Terms(*operands)
    norm, output, terms = _read(given, name, settings, activation, out_dtype)
    if key and present and _runs_directly(terms) and all(map(operator.is_, terms, given)):
        if (bound := bind(norm, output, terms)).is_torchs:
            bound = Bound(functools.partial(_by_torch, norm, output))
        warm.remember(key, present, bound)
        return bound.run(*terms)  # type: ignore[no-any-return]
    result = normalize(norm, output, terms)
    if given.running_mean is not None and norm.over is Over.GROUP:
        _update_from_instances(norm, given)
    elif given.running_mean is not None and norm.over is Over.BATCH:
        for running, updated in zip(operands[4:], terms[4:6], strict=True):
            if not running.is_contiguous():
                running.copy_(updated)
    return result


def _call_unpacked(*arguments: Any) -> Tensor:
    return _call(arguments[: len(_OPERANDS)], *arguments[len(_OPERANDS) :])


def normalize(norm: Normalization, output: Output, terms: Terms[Tensor]) -> Tensor:
    """Of checked tensors. Whatever traces or transforms the call sees torch's operators."""
    if _runs_directly(terms) and not (bound := bind(norm, output, terms)).is_torchs:
        return bound.run(*terms)  # type: ignore[no-any-return]
    return _by_torch(norm, output, *terms)


def _by_torch(norm: Normalization, output: Output, *tensors: Any) -> Tensor:
    terms = Terms(*tensors)
    device_type = terms.input.device.type
    if private.autocast_enabled() and device_type != "meta":
        with torch.autocast(device_type, enabled=False):  # the dtypes are final
            result = torch_ops.normalized(norm, terms, output.dtype)
    else:
        result = torch_ops.normalized(norm, terms, output.dtype)
    return in_order(result, True) if output.channels_last else result.contiguous()


def _runs_directly(terms: Terms[Tensor]) -> bool:
    return (
        not is_dynamo_compiling()
        and all_run_directly(tensors_among(terms))
        and not is_transformed()
    )


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    operands = Terms(*(to_tensors(each, given.get(each)) for each in _OPERANDS))
    settings = tuple(given[each] for each in _READERS[name][1])
    read = _read(operands, name, settings, given["activation"], given["out_dtype"])
    return bind(*read).plan, tuple(operands.input.shape)


# Reading the arguments


def _read(
    given: Terms[Tensor], name: str, settings: tuple[Any, ...], activation: Any, out_dtype: Any
) -> tuple[Normalization, Output, Terms[Tensor]]:
    _check_tensors(given)
    input = given.input
    norm = _READERS[name][0](given, *settings)._replace(activation=read_activation(activation))
    if out_dtype is None:
        is_widened = name in ("group_norm", "channel_norm") and input.is_cuda
        is_widened = is_widened and torch.is_autocast_enabled("cuda")
        out_dtype = sum_dtype(input.dtype) if is_widened else input.dtype
    elif out_dtype not in FLOATS:
        raise TypeError(f"out_dtype={out_dtype!r} is no float dtype; pass one, or None.")
    weight, bias, mean, variance = [
        None if each is None else each.contiguous() for each in (*given[1:3], *given[4:6])
    ]
    if norm.over is Over.GROUP:
        mean = variance = None
    terms = Terms(input, weight, bias, given.residual, mean, variance)
    return norm, Output(out_dtype, input.dim() > 2 and lies_last(input)), terms


def _check_tensors(terms: Terms[Tensor]) -> None:
    input = terms.input
    arguments.check_tensor("input", input)
    if input.dim() < 2:
        raise ValueError(
            f"input has shape {tuple(input.shape)}; pass one of (batch, channels, *size)."
        )
    for name, tensor in zip(_OPERANDS, terms, strict=False):
        if tensor is None:
            continue
        arguments.check_tensor(name, tensor)
        arguments.check_device(name, tensor, "input", input)
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} is {tensor.dtype}; convert it, as in {name}.float().")
        shape = input.shape if name in ("input", "residual") else input.shape[1:2]
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but input has {tuple(input.shape)}; "
                f"pass one of shape {tuple(shape)}."
            )
        if name.startswith("running") and tensor.requires_grad:
            raise ValueError(f"{name} requires a gradient, but can get none; detach it.")


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass a number.")
    return float(value)


def _read_eps(eps: Any) -> float:
    if not _number("eps", eps) >= 0:
        raise ValueError(f"eps={eps!r} is not a variance; pass 0 or more, such as 1e-5.")
    return float(eps)


def _read_running(terms: Terms[Tensor], flag: str, is_own: Any, count: int) -> bool:
    """Whether statistics are taken from the input, `count` elements for each."""
    if not isinstance(is_own, bool):
        raise TypeError(f"{flag}={is_own!r} is not a bool; pass True or False.")
    absent = (terms.running_mean is None) + (terms.running_var is None)
    if absent == 1 or (absent and not is_own):
        way_out = "pass both or neither" if is_own else f"pass both, or {flag}=True"
        raise ValueError(f"running_mean or running_var is None; {way_out}.")
    if is_own and count == 1:
        raise ValueError(
            f"input has shape {tuple(terms.input.shape)}, which gives each variance one value; "
            f"pass a larger input, or {flag}=False."
        )
    return is_own


def _read_batch(terms: Terms[Tensor], training: Any, momentum: Any, eps: Any) -> Normalization:
    shape = terms.input.shape
    if not _read_running(terms, "training", training, shape[0] * math.prod(shape[2:])):
        return Normalization(Over.NOTHING, _read_eps(eps))
    return Normalization(Over.BATCH, _read_eps(eps), momentum=_number("momentum", momentum))


def _read_instance(terms: Terms[Tensor], is_own: Any, momentum: Any, eps: Any) -> Normalization:
    shape = terms.input.shape
    if not _read_running(terms, "use_input_stats", is_own, math.prod(shape[2:])):
        return Normalization(Over.NOTHING, _read_eps(eps))
    groups = shape[1] or 1
    return Normalization(Over.GROUP, _read_eps(eps), groups, _number("momentum", momentum))


def _read_group(terms: Terms[Tensor], num_groups: Any, eps: Any) -> Normalization:
    groups = arguments.integer("num_groups", num_groups, num_groups, 1)
    if terms.input.shape[1] % groups:
        raise ValueError(
            f"num_groups={groups} does not divide the input's {terms.input.shape[1]} channels; "
            "pass a number that does."
        )
    return Normalization(Over.GROUP, _read_eps(eps), groups)


def _read_channel(_: Terms[Tensor], center: Any, eps: Any) -> Normalization:
    if not isinstance(center, bool):
        raise TypeError(f"center={center!r} is not a bool; pass True or False.")
    return Normalization(Over.CHANNELS, _read_eps(eps), center=center)


# By a function's name: what reads its own settings, and their names.
_READERS: dict[str, tuple[Callable[..., Normalization], tuple[str, ...]]] = {
    "batch_norm": (_read_batch, ("training", "momentum", "eps")),
    "instance_norm": (_read_instance, ("use_input_stats", "momentum", "eps")),
    "group_norm": (_read_group, ("num_groups", "eps")),
    "channel_norm": (_read_channel, ("center", "eps")),
}
NORMS = tuple(_READERS)


def _update_from_instances(norm: Normalization, terms: Any) -> None:
    """An instance norm's running statistics follow the mean of its samples' own."""
    if terms.input.numel():
        values = terms.input.detach().flatten(2).to(sum_dtype(terms.input.dtype))
        variance, mean = torch.var_mean(values, 2)
        for running, own in ((terms.running_mean, mean), (terms.running_var, variance)):
            running.copy_(running * (1 - norm.momentum) + own.mean(0) * norm.momentum)
