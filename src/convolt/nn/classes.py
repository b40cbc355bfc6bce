"""The classes that the modules of an accelerated model take on.

A layer is accelerated by giving it a subclass of its class. Its attributes, and so its parameters
and hooks, are not touched, and nothing refers back to the instance, so a copy or a replica of the
layer computes with its own weights. The same goes for a wrapper, which pads for a convolution, for
a borrower, which uses one's weight, for a norm, for a linear upsampling, and for a parent, whose
children are fused.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeGuard

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils import parametrize
from torch.overrides import handle_torch_function

from convolt.compat import private
from convolt.compat.private import in_function_mode, traced_only_inline
from convolt.core.dispatch import any_subclass, in_foreign_mode
from convolt.core.warm import Bound
from convolt.nn import borrowing, conv, deform, pooling
from convolt.nn.blocks import has_transparent_children, may_defer, suits_placeholders
from convolt.nn.bytecode import Summary, attribute_values, read_forward
from convolt.nn.calls import SHARED_DTYPES, as_one_operator, wants_channels_last
from convolt.nn.fusion import fused_forward
from convolt.nn.guards import WRAPPED, Stock, all_hold, is_eager, read_stock
from convolt.nn.helper_modules import redirect_helpers
from convolt.nn.lookalikes import extends_lookalike, lookalike, original_class
from convolt.nn.memory import (
    bind_layer,
    forget_calls,
    is_left,
    is_small_convolution,
    last_bound,
    leave,
)
from convolt.nn.norm_calls import NORM_CLASSES, call_norm
from convolt.nn.readings import summary_of_norm
from convolt.nn.redirect import Defer, RedirectConvolutions, deferring_mode, fusing_mode
from convolt.nn.tracing import PARENTS, children_and_listed
from convolt.nn.upsampling import UPSAMPLINGS, upsampled

REPLACED = "_convolt_replaced"  # of a stand-in: the `Stock` that it stands for

# Our layer for each of torch's, which is its last base.
_REPLACEMENTS: dict[type[Module], type[Module]] = {
    ours.__bases__[-1]: ours for ours in (*conv.LAYERS, *pooling.LAYERS)
}
_CONVOLUTIONS = tuple(ours.__bases__[-1] for ours in conv.LAYERS)
_OUR_LAYERS = (*_REPLACEMENTS.values(), deform.DeformConv2d, deform.DeformConv3d)
_LAYERS = (*_REPLACEMENTS, *_OUR_LAYERS)

# A subclass that overrides none of these computes what torch's layer does.
_COMPUTING_METHODS = ("forward", *private.CONV_HELPERS)
# A model's own class that overrides one of these is left as it is.
_MACHINERY = ("__getattr__", "__getattribute__", "__reduce__", "__reduce_ex__")

_ACCELERATED: dict[type[Module], type[Module]] = {}  # by original class
_FUSED: dict[type[Module], type[Module]] = {}  # by original class
_BORROWERS: dict[type[Module], type[Module]] = {}  # by original class


# Which modules get a class


def can_accelerate(cls: type[Module]) -> bool:
    return issubclass(cls, _LAYERS) or deform.torchvision_base(cls) is not None


def is_accelerated(cls: type[Module]) -> bool:
    """Whether a layer's class is ours, was made by `accelerated_class`, or extends such a class."""
    return issubclass(cls, _OUR_LAYERS) or extends_lookalike(cls)


def is_convolution(module: object) -> TypeGuard[private.ConvNd]:
    return isinstance(module, _CONVOLUTIONS)


def is_wrapper(module: Module) -> bool:
    """Whether the module only pads or concatenates for a convolution, as far as its code shows."""
    children = list(module._modules.values())
    if len(children) != 1 or not is_convolution(children[0]) or children[0].transposed:
        return False
    summary = _summary_of(module)
    return summary is not None and summary.pads and not summary.leaks


def is_borrower(module: Module) -> bool:
    """Whether the module holds a convolution, and its own code convolves with a layer's weight."""
    cls = original_class(parametrize.type_before_parametrizations(module))
    return (
        _can_derive(cls)
        and any(map(is_convolution, module.modules()))
        and any(map(borrowing.convolving_methods, cls.__mro__))
        and borrowing.reads_weights(cls)
    )


def is_redirected(module: Module) -> bool:
    """Whether a borrower has its class."""
    cls = parametrize.type_before_parametrizations(module)
    return _BORROWERS.get(original_class(cls)) is cls


def is_norm(module: Module) -> bool:
    """Whether the module may be a norm, perhaps with an activation inside. Its first call tells."""
    cls = original_class(type(module))
    return _can_derive(cls) and not hasattr(cls, "cls_to_become") and bool(summary_of_norm(module))


def is_parent(module: Module) -> bool:
    """Whether the module's `forward` can be followed, and may hold something to fuse."""

    def can_fuse(layer: Module) -> bool:
        return is_convolution(layer) or is_norm(layer)

    summary = _summary_of(module)
    if summary is None or not any(map(can_fuse, module.modules())):
        return False
    if suits_placeholders(module, summary):
        return True
    children = children_and_listed(module)
    return summary.traceable and (summary.adds or any(map(can_fuse, children)))


def only_lends(module: Module) -> bool:
    """Whether it has convolutions, and borrowers hold them all."""
    holders = [each for each in module.modules() if any(map(is_convolution, each.children()))]
    return bool(holders) and all(map(is_borrower, holders))


def _summary_of(module: Module) -> Summary | None:
    cls: Any = original_class(parametrize.type_before_parametrizations(module))
    summary = read_forward(cls) if _can_derive(cls) else None
    return None if summary is None or attribute_values(module, summary) is None else summary


def _can_derive(cls: Any) -> bool:
    """Whether a subclass of a model's own class would be made, called and copied as it is."""
    return (
        not can_accelerate(cls)
        and not any("__init_subclass__" in vars(base) for base in cls.__mro__[:-1])
        and all(getattr(cls, name) is getattr(Module, name) for name in _MACHINERY)
    )


# Deriving the classes


def accelerated_class(original: type[Module]) -> type[Module]:
    """The subclass of a layer's or wrapper's class that runs on our operators."""
    if is_accelerated(original):
        return original
    if original not in _ACCELERATED:
        _ACCELERATED[original] = _derive(original)
    return _ACCELERATED[original]


def fused_class(original: type[Module]) -> type[Module]:
    """The subclass of a parent's class that fuses its children's calls."""
    if original not in _FUSED:
        derived = _with_forward(original, fused_forward(original), _new_fused)
        _FUSED[original], PARENTS[derived] = derived, original
    return _FUSED[original]


def borrower_class(original: type[Module]) -> type[Module]:
    """The subclass of a borrower's class whose own convolutions run on our operators.

    Each of its bases that convolves gets a class just before it, which `super()` then finds.
    """
    if original not in _BORROWERS:
        bases = [
            type(base)(base.__name__, (base,), {n: _redirecting(base, n) for n in names})
            for base in original.__mro__
            if (names := borrowing.convolving_methods(base)) or base is original
        ]

        def __setstate__(self: Module, state: Any) -> None:
            original.__setstate__(self, state)  # type: ignore[no-untyped-call]
            redirect_helpers(self, wants_channels_last(self))

        namespace = {"__prepare_scriptable__": _restoring(original), "__setstate__": __setstate__}
        _BORROWERS[original] = lookalike(original, tuple(bases), namespace, _new_borrower)
    return _BORROWERS[original]


def norm_class(original: type[Module]) -> type[Module]:
    """The subclass of a norm's class that runs on our kernels."""
    if original not in NORM_CLASSES:
        derived = _with_forward(original, _norm_forward(original), _new_norm)
        if original.forward.__module__.startswith("torch."):
            private.traced_as(original.forward, derived.forward)
        NORM_CLASSES[original] = derived
    return NORM_CLASSES[original]


def _new_accelerated(original: type[Module]) -> Module:
    """An empty accelerated layer. Stored pickles call this: its name and argument are fixed."""
    cls = accelerated_class(original)
    return cls.__new__(cls)


def _new_fused(original: type[Module]) -> Module:
    """An empty fused parent. Stored pickles call this: its name and argument are fixed."""
    cls = fused_class(original)
    return cls.__new__(cls)


def _new_borrower(original: type[Module]) -> Module:
    """An empty redirected borrower. Stored pickles call this: its name and argument are fixed."""
    cls = borrower_class(original)
    return cls.__new__(cls)


def _new_norm(original: type[Module]) -> Module:
    """An empty accelerated norm. Stored pickles call this: its name and argument are fixed."""
    cls = norm_class(original)
    return cls.__new__(cls)


def _derive(original: type[Module]) -> type[Module]:
    if not can_accelerate(original):
        make = _upsampling_forward if original in UPSAMPLINGS else _wrapper_forward
        return _with_forward(original, make(original), _new_accelerated)

    namespace: dict[str, Any] = {}
    bases: tuple[type[Module], ...]
    base = deform.torchvision_base(original)
    if base is None:
        base = next(base for base in original.__mro__ if base in _REPLACEMENTS)
    elif base not in _STAND_INS:
        _STAND_INS[base] = _stand_in(base, deform.replacement_for(base))
    replacement = _STAND_INS[base]
    if original is base:
        bases = (replacement,)
    elif base in _CONVOLUTIONS and _has_own_forward(original, base):
        bases = (original,)
        forward = _subclass_forward(original, getattr(replacement, REPLACED))
        namespace["forward"] = _with_own_code(forward, original)
    else:  # the replacement also serves any `super().forward`
        bases = (original, replacement)

    after_first_call = getattr(original, "cls_to_become", None)  # of a lazy layer
    if after_first_call is not None and can_accelerate(after_first_call):
        namespace["cls_to_become"] = accelerated_class(after_first_call)
    return lookalike(original, bases, namespace, _new_accelerated)


def _has_own_forward(cls: type[Module], base: type[Module]) -> bool:
    return any(getattr(cls, n, None) is not getattr(base, n, None) for n in _COMPUTING_METHODS)


def _with_forward(
    original: type[Module], forward: Callable[..., Any], new: Callable[[type[Module]], Module]
) -> type[Module]:
    # `torch.fx` and some libraries read the arguments' names.
    forward = functools.wraps(original.forward)(_with_own_code(forward, original))
    namespace = {"forward": forward, "__prepare_scriptable__": _restoring(original)}
    return lookalike(original, (original,), namespace, new)


def _restoring(original: type[Module]) -> Callable[[Module], Module]:
    def __prepare_scriptable__(self: Module) -> Module:
        self.__class__ = original
        forget_calls(self, will_remember=False)
        return self

    return __prepare_scriptable__


def _with_own_code(forward: Callable[..., Any], original: type[Module]) -> Callable[..., Any]:
    """`torch.compile` allows each code object only a few graphs, so classes must not share one."""
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{original.__name__}")
    WRAPPED[forward] = original
    return forward


# Their methods


def _stand_in(base: type[Module], replacement: type[Module]) -> type[Module]:
    """A subclass of our layer, `replacement`, that falls back on the library's own, `base`."""
    name = "forward" if replacement.forward is not base.forward else private.CONV_FORWARD
    ours, theirs = getattr(replacement, name), read_stock(base, name)
    # A hook may wrap our method on the layer, so the one that it replaces is looked up on `base`.
    replaced = Stock(theirs.methods[1:], ((base, *theirs.methods[0]), *theirs.bindings))
    original: Any = base
    is_transposed = base in _CONVOLUTIONS and name == "forward"
    drop_in = base.__name__.lower()  # read from a layer's class, it would cost a guard for each

    def applies(layer: Module, input: Any) -> bool:
        return (
            isinstance(layer, replacement)  # after `restore`, a hook may still hold our method
            and replaced.is_intact(layer)
            and not in_foreign_mode()
            and (not isinstance(input, Tensor) or input.dtype in SHARED_DTYPES)
        )

    @traced_only_inline
    def by_original(self: Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass of weight may not even have its true shape, so only torch's code can take it.
        with RedirectConvolutions(self) if applies(self, input) else nullcontext():
            return getattr(base, name)(self, input, *args, **kwargs)

    def bound_call(self: Module, *given: Any) -> Bound | None:
        """That of a plain eager convolution, unless torch's code for it has been patched."""
        bound = last_bound(self, given)
        if bound is None:
            bound = bind_layer(self, given) if applies(self, given[0]) else None
        elif not replaced.is_intact(self):
            return None
        if bound is not None and bound.is_torchs:
            # Otherwise the result's order rests on the weight's, which `leave` does not guard.
            if not wants_channels_last(self) or given[0].movedim(1, -1).is_contiguous():
                leave(self, given[0])
        return bound

    @traced_only_inline
    def _conv_forward(self: Module, input: Any, weight: Tensor, bias: Tensor | None) -> Any:
        if is_dynamo_compiling():
            # Dynamo takes NumPy's integers for tensors, which only torch's function can read.
            if not (isinstance(self.groups, int) or wants_channels_last(self)):
                return original._conv_forward(self, input, weight, bias)
            if self.padding_mode == "zeros" and applies(self, input):
                window = self.stride, self.padding, self.dilation, self.groups
                result = as_one_operator(drop_in, self, input, weight, bias, *window)
                if result is not None:
                    return result
        elif is_left(self, input):
            return original._conv_forward(self, input, weight, bias)
        elif bound := bound_call(self, input, weight, bias):
            if bound.is_torchs:
                return original._conv_forward(self, input, weight, bias)
            return bound.run(input, weight, bias)
        if applies(self, input) and not any_subclass(input, weight, bias):
            return ours(self, input, weight, bias)
        return by_original(self, input, weight, bias)

    @traced_only_inline
    def run(self: Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        if is_left(self, input):
            return original.forward(self, input, *args, **kwargs)
        weights = self._parameters  # without any, our function serves subclasses as torch's does
        if not (args or kwargs or is_dynamo_compiling()):
            if is_transposed and "weight" in weights and "bias" in weights:  # none is computed
                if bound := bound_call(self, input, weights["weight"], weights["bias"]):
                    if bound.is_torchs:
                        return original.forward(self, input)
                    return bound.run(input, weights["weight"], weights["bias"])
            elif pooling.is_small_pool(self, input):
                leave(self, input)
                return original.forward(self, input)
        if applies(self, input) and not (weights and any_subclass(input, *args, *weights.values())):
            return ours(self, input, *args, **kwargs)
        return by_original(self, input, *args, **kwargs)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs)  # a frame to start from, if the layer is compiled alone

    method = functools.wraps(ours)(
        _with_own_code(forward, base) if name == "forward" else _conv_forward
    )
    namespace = {"__module__": __name__, name: method, REPLACED: replaced}
    if call := getattr(replacement, conv.CALL, None):
        methods = {**dict(call.methods), name: method, **dict(replaced.methods)}
        namespace[conv.CALL] = Stock(tuple(methods.items()), replaced.bindings)
    return type(base.__name__, (replacement,), namespace)


def _subclass_forward(original: type[Module], stock: Stock) -> Callable[..., Any]:
    """Runs the `forward` of a convolution's subclass under the mode that is safe for it."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and not in_foreign_mode():  # spares it the questions below
            with RedirectConvolutions(self):
                return original.forward(self, *args, **kwargs)
        if outer := deferring_mode():  # whose module has checked this one
            with outer.within(self):
                return original.forward(self, *args, **kwargs)
        if (args and _needs_no_mode(self, self, args[0])) or in_foreign_mode():
            return original.forward(self, *args, **kwargs)
        # A patch of torch's code would be shown the placeholder.
        defers = is_eager() and all_hold(stock.bindings)
        defers = defers and _may_defer(self, original, (*args, *kwargs.values()), False)
        # Not `super()`: a lazy layer has changed class by the time that its first call gets here.
        with Defer(self) if defers else RedirectConvolutions(self):
            return original.forward(self, *args, **kwargs)

    return forward


def _wrapper_forward(original: type[Module]) -> Callable[..., Any]:
    """Runs a wrapper's `forward` with its padding deferred, where that is safe."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_eager() and len(self._modules) == 1 and not fusing_mode():
            layer: Any = next(iter(self._modules.values()))
            if (
                is_convolution(layer)
                and not (args and _needs_no_mode(self, layer, args[0]))
                and _may_defer(self, original, (*args, *kwargs.values()), True)
                and has_transparent_children(self)
            ):
                with Defer(layer):
                    return original.forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return forward


def _redirecting(base: type[Module], name: str) -> Callable[..., Any]:
    """For a borrower's method. Dynamo traces a mode away, so there it costs nothing."""

    def method(self: Module, *args: Any, **kwargs: Any) -> Any:
        function = getattr(base, name)
        if not is_dynamo_compiling():
            return borrowing.redirected(function, wants_channels_last(self))(self, *args, **kwargs)
        if in_foreign_mode():
            return function(self, *args, **kwargs)
        with RedirectConvolutions(self):
            return function(self, *args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=f"{name}_of_{base.__name__}")
    return functools.wraps(getattr(base, name))(method)


def _needs_no_mode(module: Module, layer: Module, input: Any) -> bool:
    """Whether the module's code can run as it is, since its convolution would go to torch."""
    if is_left(module, input):
        return True
    if is_small := is_small_convolution(layer, input):
        leave(module, input)
    return is_small


def _may_defer(
    module: Module, original: Any, arguments: tuple[Any, ...], trusts_children: bool
) -> bool:
    summary = read_forward(original)
    pads = summary is not None and summary.pads
    return pads and may_defer(module, summary, arguments, trusts_children=trusts_children)


def _upsampling_forward(original: type[Module]) -> Callable[..., Any]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        result = upsampled(self, args[0], original) if len(args) == 1 and not kwargs else None
        return original.forward(self, *args, **kwargs) if result is None else result

    return forward


def _norm_forward(original: type[Module]) -> Callable[..., Any]:
    """Dynamo traces the original code, in whose graph `graph_chains` finds the norm again."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original.forward(self, *args, **kwargs)
        if in_function_mode() and fusing_mode():  # which fills the placeholders among the arguments
            if kwargs or len(args) != 1:
                return handle_torch_function(original.forward, (), self, *args, **kwargs)
            return handle_torch_function(call_norm, (), self, args[0], original)
        if kwargs or len(args) != 1 or is_left(self, args[0]):
            return original.forward(self, *args, **kwargs)
        return call_norm(self, args[0], original)

    return forward


# Made now, so that a method which is patched for a while is not taken for patched for good.
_STAND_INS = {base: _stand_in(base, ours) for base, ours in _REPLACEMENTS.items()}
