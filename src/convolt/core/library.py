"""Registering operators whose derivatives hold under every transform.

`torch.library.register_autograd` knows only backward: under `torch.func.jvp` its operators give
zeros, with no error. Here an operator's autograd kernel applies a `Derivatives` class, which has
both rules, on the level of the current transform, as the kernels of torch's own operators do.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from convolt.compat import private
from convolt.compat.after_import import after_import
from convolt.compat.private import traced_only_inline
from convolt.core.dispatch import all_run_directly, is_differentiated, is_exporting_to_onnx
from convolt.core.views import dense_strides

LIBRARY: Any = torch.library.Library("convolt", "DEF")  # type: ignore[no-untyped-call]

Result = TypeVar("Result", Tensor, list[Tensor])


class Derivatives(private.SingleLevelFunction):  # type: ignore[misc]
    """`torch.autograd.Function` without the Python wrapper around its `apply`."""

    apply: Callable[..., Tensor]
    _compiled_autograd_key = staticmethod(private.compiled_autograd_key)

    def __init_subclass__(cls) -> None:
        traced_only_inline(vars(cls)["backward"].__func__)


def define(schema: str) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.convolt, name).default


def register(
    operator: Any,
    *,
    kernel: Callable[..., Result],
    fake: Callable[..., Result],
    differentiate: Callable[..., Result],
    vmap: Callable[..., tuple[Result, Any]] | None,
    onnx: Callable[..., Result] | None = None,
    autocast: Callable[..., Sequence[Any]] | None = None,
    compiled: Callable[..., tuple[Any, tuple[Any, ...]] | None] = lambda *_: None,
) -> None:
    """Give an operator its kernels; each takes the schema's arguments. Only the first of those
    may be a list of tensors.

    `differentiate(compute, *args)` applies a `Derivatives` whose forward returns the result of
    `compute`, which holds the arguments already and ignores any that it is given.

    `onnx` computes the same with torch's operators, for ONNX export. It is no entry in torch's
    table of decompositions, which `torch.compile` reads too.

    `autocast` gives the arguments as autocast would have them. Stored programs need that; the
    public functions have cast already.

    `compiled` may give another operator and its arguments, to stand for the call once a compiler
    has taken the derivatives. It needs `onnx`.
    """

    @traced_only_inline
    def autograd_kernel(keys: Any, *args: Any) -> Result:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if type(args[0]) is list:
            tensors += args[0]
        if all_run_directly(tensors) and not is_differentiated(tensors):
            return kernel(*args)  # as in a compiled program, which has its own backward
        if onnx is not None and is_exporting_to_onnx():
            return onnx(*args)
        backward_mode, forward_mode = torch.is_grad_enabled(), private.tangents_enabled()

        def compute(*_: object) -> Any:
            # `apply` turns both modes off, but outer transforms have yet to see this call.
            with (
                torch.set_grad_enabled(backward_mode),
                private.set_tangents_enabled(forward_mode),
                private.below_autograd(),
            ):
                return operator.redispatch(keys & private.keys_after_autograd, *args)

        with private.single_level_functions():
            return differentiate(compute, *args)

    LIBRARY.impl(operator, traced_only_inline(kernel), "CompositeExplicitAutograd")
    LIBRARY.impl(operator, autograd_kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    if vmap is not None:
        torch.library.register_vmap(operator, vmap, lib=LIBRARY)
    if autocast is not None:
        for key in ("AutocastCPU", "AutocastCUDA"):
            LIBRARY.impl(operator, functools.partial(_call_cast, operator, autocast), key)
    if onnx is not None and (mode := private.FunctionalTensorMode):
        rule = functools.partial(_functionalize, onnx, compiled)
        torch.library.register_torch_dispatch(operator, mode, rule, lib=LIBRARY)


def _call_cast(operator: Any, cast: Callable[..., Sequence[Any]], *args: Any) -> Any:
    converted = cast(*args)
    with private.without_autocast():
        return operator(*converted)


def _functionalize(
    onnx: Callable[..., Any],
    compiled: Callable[..., Any],
    mode: Any,
    operator: Any,
    types: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    if is_exporting_to_onnx():  # under `inference_mode`, that passes over the autograd kernel
        with mode:
            return onnx(*args)
    operator, args = compiled(*args) or (operator, args)
    return mode.__torch_dispatch__(operator, types, args, kwargs)


@contextlib.contextmanager
def primals(*saved: Tensor) -> Iterator[list[Tensor]]:
    """The scope of a `jvp` rule. Torch turns forward mode off there, which would hide the rule's
    work from an outer `jvp`; this turns it on, and strips the inner tangents instead."""
    with private.set_tangents_enabled(True):
        yield [private.unpack_dual(tensor, 0)[0] for tensor in saved]


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, channels_last))


def as_new(result: Tensor) -> Tensor:
    """Torch's kernels may give a view, which autograd would forbid changing in place."""
    return result.detach() if private.is_view(result) else result


def mapped_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    """For a `vmap` rule: with the mapped axis in front, even if the tensor has none."""
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def stacked(tensor: Tensor, dim: int | None, count: int, axis: int = 0) -> Tensor:
    """For a `vmap` rule: with the mapped axis as the outer part of another."""
    return mapped_first(tensor, dim, count).movedim(0, axis).flatten(axis, axis + 1)


def count_macs(operator: Any, macs: Callable[..., int]) -> None:
    """Tell torch's FLOP counter, which passes shapes. Like torch, count two FLOPs for a MAC."""

    def flops(*args: Any, **kwargs: Any) -> int:
        return 2 * macs(*args, **kwargs)

    def register(counter: ModuleType) -> None:
        counter.register_flop_formula(operator.overloadpacket)(flops)

    after_import("torch.utils.flop_counter", "its FLOP counts", register)
