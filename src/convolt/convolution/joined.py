"""A layer as steps of a compiled graph's scripts, bound as an eager call of it would be."""

from itertools import compress
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import inductor
from convolt.convolution import op, planner
from convolt.convolution.bound import Binding, Leaving, backward_script, bind, gradients_needed
from convolt.convolution.call import FORMS
from convolt.convolution.request import Request, Settings, read_request
from convolt.core import library
from convolt.core.devices import describe
from convolt.core.dispatch import any_records_derivatives, tensors_among
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Shape
from convolt.core.options import Options
from convolt.core.plans import Context, find
from convolt.core.script_op import Kind, traced_step
from convolt.core.scripts import Calls, Script
from convolt.core.tracing import are_constants
from convolt.core.views import Operand, dense_strides, lies_last
from convolt.memory_order.api import in_order

_FORWARD, _BACKWARD = f"{__name__}:FORWARD", f"{__name__}:BACKWARD"


class _Settings(NamedTuple):
    name: str  # of the function
    call: tuple[Any, ...]  # all fields of `Settings`, with the memory order stated
    options: str
    activation: str | None = None
    eps: float | None = None  # if a frozen norm follows
    # The rest is for training.
    needs: tuple[bool, ...] = ()  # which of input, weight and bias get a gradient
    orders: tuple[bool, ...] = ()  # whether those of the first two are channels-last
    copy: Shape | None = None  # the strides of the weight's cast, which the forward step gives too

    def request(self, input: Tensor | Operand, weight: Tensor | Operand) -> Request:
        """With any upsampling folded, where that can be done."""
        request = read_request(FORMS[self.name], input.shape, weight.shape, None, self.call)
        return request.folded[0] or request

    def gradient_dtypes(self, input: Tensor) -> tuple[torch.dtype, ...]:
        return input.dtype, *[torch.float32 if self.copy else input.dtype] * 2

    def wanted(self, input: Tensor, weight: Tensor) -> op.Wanted:
        first, second = map(dense_strides, (input.shape, weight.shape), self.orders)
        return op.Wanted(
            self.request(input, weight).task, self.options, self.needs, (first, second)
        )


def convolve(
    name: str,
    call: tuple[Any, ...],
    options: str,
    input: Tensor,
    weight: Tensor,
    epilogue: Epilogue[Tensor],
) -> Tensor | None:
    """While AOTAutograd traces a checked call, whose input is cast. None if no step states it."""
    bias, _, residual, activation, norm = epilogue[:5]
    settings = _Settings(name, call, options, activation, norm and norm.eps)
    request, parameters = settings.request(input, weight), tensors_among((weight, bias))
    if request.enlarging is not None:
        return None
    if any(each.dtype is not torch.float32 for each in parameters):  # which a plan casts itself
        weight, bias = weight.to(input.dtype), bias if bias is None else bias.to(input.dtype)
    if not any_records_derivatives(tensors_among((input, weight, *epilogue.terms))):
        terms = epilogue.terms[3:]
        flat = [each if each is None else each.flatten().contiguous() for each in terms]
        return traced_step(_FORWARD, tuple(settings), input, weight, bias, residual, *flat)[0]
    is_plain = request.folding is None and residual is None and activation is None and norm is None
    if not (is_plain and are_constants(weight.shape)):
        return None
    needs, orders = gradients_needed(input, weight, bias), (lies_last(input), lies_last(weight))
    settings = settings._replace(needs=needs, orders=orders)
    if weight.dtype is not input.dtype:
        settings = settings._replace(copy=_cast_strides(settings, input, weight))
    return _Convolution.apply(input, weight, bias, settings)


def _cast_strides(settings: _Settings, input: Tensor, weight: Tensor) -> Shape:
    """Those that suit the traced sizes. Any would be right."""
    first, second = (
        Operand.dense(inductor.hinted(each.shape), each.dtype, is_last)
        for each, is_last in zip((input, weight), settings.orders, strict=True)
    )
    options = Options.parse(settings.options)
    context = Context(describe(input.device), options, False, True, False, False, False)
    task = settings.request(first, second).task
    return planner.cast_weight(task, context, first, second, settings.needs).strides


class _Convolution(library.Derivatives):
    """A cast weight is kept, as torch keeps it, so that an optimiser may step before `backward`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, settings: _Settings) -> Tensor:
        result, *cast = traced_step(_FORWARD, tuple(settings), input, weight, bias)
        ctx.settings, ctx.weight = settings, weight
        ctx.save_for_backward(input, *cast or [weight])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), settings = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():  # for a higher derivative
            saved = input, ctx.weight.to(input.dtype)
            return *op.gradients(settings.wanted(input, weight), grad, saved), None
        if Settings(*settings.call).channels_last:  # a compiler writes this order at no cost
            grad = in_order(grad, True)
        found = traced_step(_BACKWARD, tuple(settings), grad, input, weight)
        return *[found.pop(0) if need else None for need in settings.needs], None


def _bind_forward(built_in: tuple[Any, ...], *tensors: Any) -> Script:
    settings = _Settings(*built_in)
    request, options, needs = settings.request(*tensors[:2]), settings.options, settings.needs
    fused = request.task, settings.activation, settings.eps, None
    rest = needs, Leaving.NEVER, False, request.folding, False, settings.copy
    bound = find(bind, Binding(fused, options, *rest), options, _with_gaps(tensors))

    def script(calls: Calls, *given: Any) -> list[Any]:
        if not needs:
            return [calls.call(bound.run, *_with_gaps(given))]
        result, weight = bound.stage.forward(calls, *given)
        return [result, *[weight] * bool(settings.copy)]

    return script


def _with_gaps(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the history and the scale of a bound call that has an epilogue."""
    return (*tensors[:3], None, None, *tensors[3:]) if tensors[3:] else tensors


def _bind_backward(built_in: tuple[Any, ...], grad: Tensor, input: Tensor, weight: Tensor) -> Any:
    settings = _Settings(*built_in)
    dtypes = settings.gradient_dtypes(input)
    key = settings.wanted(input, weight), dtypes[1]
    whole, written = find(backward_script, key, settings.options, (grad, input, weight))

    def script(calls: Calls, *given: Any) -> list[Any]:
        found = compress(zip(whole(calls, *given), written, dtypes, strict=True), settings.needs)
        return [
            each if own is dtype else calls.call(methodcaller("to", dtype), each)
            for each, own, dtype in found
        ]

    return script


def _fake_forward(built_in: tuple[Any, ...], input: Tensor, weight: Tensor, *_: Any) -> Any:
    settings = _Settings(*built_in)
    request = settings.request(input, weight)
    cast = [input.new_empty_strided(weight.shape, settings.copy)] if settings.copy else []
    return [library.empty(input, request.shape, bool(request.task.channels_last)), *cast]


def _fake_backward(built_in: tuple[Any, ...], grad: Tensor, input: Tensor, weight: Tensor) -> Any:
    settings = _Settings(*built_in)
    likes = (input.new_empty(0, dtype=each) for each in settings.gradient_dtypes(input))
    shapes = input.shape, weight.shape, grad.shape[1:2]
    return [*compress(map(library.empty, likes, shapes, (*settings.orders, False)), settings.needs)]


FORWARD = Kind(_bind_forward, _fake_forward)
BACKWARD = Kind(_bind_backward, _fake_backward)
