"""The gradients of a deformable convolution, as one operator.

To be differentiated in their turn, they are composed of torch's operations, whose rules then apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from convolt.algorithms.deform import torch_route
from convolt.algorithms.deform.operands import Gradients, Operands
from convolt.ops import deform_tensors, library
from convolt.ops.routing import all_run_directly, any_records_derivatives, has_tangent
from convolt.planning import deform as planning
from convolt.problems.window import Window

# Exported programs store this name and schema: add arguments only at the end, with defaults.
# It returns the gradients of the first four tensors, and an empty one for each that is not wanted.
OPERATOR = library.define(
    "deform_conv_backward(Tensor input, Tensor offset, Tensor weight, Tensor? mask,"
    " Tensor grad_output, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
)


def gradients(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    """By whichever route the context needs."""
    tensors = _present((*operands, grad_output))
    if all_run_directly(tensors) and not any_records_derivatives(tensors):
        return _compute(window, operands, grad_output, wanted)
    found = OPERATOR(*operands, grad_output, *deform_tensors.settings_of(window), wanted)
    return Gradients(*[grad if keep else None for grad, keep in zip(found, wanted, strict=True)])


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _results(grads: Gradients[Tensor], like: Tensor) -> Any:
    return tuple([like.new_empty(0) if grad is None else grad for grad in grads])


def _compute(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    grads = deform_tensors.empty_gradients(operands, wanted)
    planning.backward(window, operands, grad_output, grads)
    return grads


def _read(args: Sequence[Any]) -> tuple[Window, Operands[Tensor], Tensor, Sequence[bool]]:
    operands = Operands(*args[:4])
    return deform_tensors.window_of(operands.weight, args[5:9]), operands, args[4], args[9]


def _kernel(*args: Any) -> Any:
    window, operands, grad_output, wanted = _read(args)
    deform_tensors.check_kinds(operands, grad_output=grad_output)
    deform_tensors.check_shapes(window, operands, None, grad_output)
    return _results(_compute(window, operands, grad_output, wanted), grad_output)


def _fake(*args: Any) -> Any:
    _, operands, grad_output, wanted = _read(args)
    return _results(deform_tensors.empty_gradients(operands, wanted), grad_output)


def _differentiate(compute: Callable[..., Any], *args: Any) -> Any:
    window, operands, grad_output, wanted = _read(args)
    tensors = _present((*operands, grad_output))
    if any_records_derivatives(tensors) or any(map(has_tangent, tensors)):
        found = torch_route.backward(window, operands, grad_output, wanted, differentiable=True)
        return _results(found, grad_output)
    return compute()


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, tuple[int, ...]]:
    """The mapped axis joins both kinds of groups, since each entry has its own weight gradient."""
    count, axes = info.batch_size, (1, 1, 0, 1, 1)
    stacks = deform_tensors.stacked(args[:5], dims[:5], count)
    if count == 0:
        return tuple(args[4].new_empty(0 if s is None else s.shape) for s in stacks[:4]), (0,) * 4
    grads = OPERATOR(*map(deform_tensors.merged, stacks, axes), *args[5:])
    places = tuple(axis if keep else 0 for axis, keep in zip(axes[:4], args[9], strict=True))
    split = (g.unflatten(place, (count, -1)) for g, place in zip(grads, places, strict=True))
    return tuple(split), places


library.register(OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap)
