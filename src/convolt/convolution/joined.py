"""A layer as steps of a compiled graph's scripts, bound as an eager call of it would be."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.compat import private
from convolt.convolution import op
from convolt.convolution.bound import Binding, Leaving, bind, bind_recasting_backward
from convolt.convolution.call import FORMS
from convolt.convolution.request import Request, Settings, read_request
from convolt.core import library
from convolt.core.dispatch import any_records_derivatives, tensors_among
from convolt.core.epilogue import Epilogue
from convolt.core.plans import find
from convolt.core.script_op import KINDS, Kind, traced_step
from convolt.core.scripts import Calls, Script
from convolt.core.views import dense_strides, lies_last
from convolt.memory_order.api import in_order


class _Settings(NamedTuple):
    name: str  # of the function
    call: tuple[Any, ...]  # all fields of `Settings`, with the memory order stated
    options: str
    activation: str | None = None
    eps: float | None = None  # if a frozen norm follows
    needs: tuple[bool, ...] = ()  # which of input, weight and bias a backward step serves
    orders: tuple[bool, ...] = ()  # whether the gradients of the first two are channels-last

    def request(self, input: Tensor, weight: Tensor) -> Request:
        """With any upsampling folded, where that can be done."""
        request = read_request(FORMS[self.name], input.shape, weight.shape, None, self.call)
        return request.folded[0] or request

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
        return traced_step("convolution", tuple(settings), input, weight, bias, residual, *flat)[0]
    is_plain = request.folding is None and residual is None and activation is None and norm is None
    return _Convolution.apply(input, weight, bias, settings) if is_plain else None


class _Convolution(library.Derivatives):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, settings: _Settings) -> Tensor:
        orders = lies_last(input), lies_last(weight)
        ctx.settings = settings._replace(needs=tuple(ctx.needs_input_grad[:3]), orders=orders)
        ctx.save_for_backward(input, weight)
        return traced_step("convolution", tuple(settings), input, weight, bias, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), settings = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():  # for a higher derivative
            saved = input, weight.to(input.dtype)
            return *op.gradients(settings.wanted(input, weight), grad, saved), None
        if Settings(*settings.call).channels_last:  # a compiler writes this order at no cost
            grad = in_order(grad, True)
        found = traced_step("convolution_backward", tuple(settings), grad, input, weight)
        return *[found.pop(0) if need else None for need in settings.needs], None


def _bind_forward(built_in: tuple[Any, ...], *tensors: Any) -> Script:
    settings = _Settings(*built_in)
    request, options = settings.request(*tensors[:2]), settings.options
    fused = request.task, settings.activation, settings.eps, None
    binding = Binding(fused, options, (), Leaving.NEVER, False, request.folding, True)
    bound = find(bind, binding, options, (*tensors[:3], None, None, *tensors[3:]))

    def script(calls: Calls, *given: Any) -> list[Any]:
        return [calls.call(_as_new, calls.call(bound.run, *given[:3], None, None, *given[3:]))]

    return script


def _bind_backward(built_in: tuple[Any, ...], grad: Tensor, input: Tensor, weight: Tensor) -> Any:
    settings, dtypes = _Settings(*built_in), (input.dtype, weight.dtype, weight.dtype)
    wanted = settings.wanted(input, weight)
    whole = find(bind_recasting_backward, wanted, settings.options, (grad, input, weight))

    def script(calls: Calls, *given: Any) -> list[Any]:
        found = zip(whole(calls, *given), dtypes, settings.needs, strict=True)
        return [
            calls.call(partial(_as_new, dtype=dtype), each) for each, dtype, need in found if need
        ]

    return script


def _as_new(result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The vendor may give a view, or the gradient of a parameter in the dtype of its copy."""
    if dtype is not None and dtype is not result.dtype:
        return result.to(dtype)
    return result.detach() if private.is_view(result) else result


def _fake_forward(built_in: tuple[Any, ...], input: Tensor, weight: Tensor, *_: Any) -> Any:
    request = _Settings(*built_in).request(input, weight)
    return [library.empty(input, request.shape, bool(request.task.channels_last))]


def _fake_backward(built_in: tuple[Any, ...], grad: Tensor, input: Tensor, weight: Tensor) -> Any:
    settings = _Settings(*built_in)
    shapes = input.shape, weight.shape, grad.shape[1:2]
    results = map(library.empty, (input, weight, weight), shapes, (*settings.orders, False))
    return [each for each, need in zip(results, settings.needs, strict=True) if need]


KINDS["convolution"] = Kind(_bind_forward, _fake_forward)
KINDS["convolution_backward"] = Kind(_bind_backward, _fake_backward)
