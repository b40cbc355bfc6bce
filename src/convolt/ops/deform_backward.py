"""The gradients of a deformable convolution, as one operator.

To be differentiated in their turn, they are composed of torch's operations, whose rules then apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.deform import torch_route
from convolt.algorithms.deform.operands import Gradients, Operands
from convolt.ops import deform_tensors, library
from convolt.ops.routing import all_run_directly, any_records_derivatives, has_tangent
from convolt.planning import deform as planning
from convolt.problems.window import Window

# Exported programs store this name and schema: add arguments only at the end, with defaults.
# It returns the gradients of those of the first four tensors that are wanted.
OPERATOR = library.define(
    "deform_conv_backward(Tensor input, Tensor offset, Tensor weight, Tensor? mask,"
    " Tensor grad_output, SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after,"
    " bool[] wanted) -> Tensor[]"
)


def gradients(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    """By whichever route the context needs."""
    tensors = _present((*operands, grad_output))
    if all_run_directly(tensors) and not any_records_derivatives(tensors):
        return _compute(window, operands, grad_output, wanted)
    found = iter(OPERATOR(*operands, grad_output, *deform_tensors.settings_of(window), wanted))
    return Gradients(*[next(found) if is_wanted else None for is_wanted in wanted])


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _compute(
    window: Window, operands: Operands[Tensor], grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients[Tensor]:
    grads = deform_tensors.empty_gradients(operands, wanted)
    planning.backward(window, operands, grad_output, grads)
    return grads


def _read(args: Sequence[Any]) -> tuple[Window, Operands[Tensor], Tensor, Sequence[bool]]:
    operands = Operands(*args[:4])
    return deform_tensors.window_of(operands.weight, args[5:9]), operands, args[4], args[9]


def _kernel(*args: Any) -> list[Tensor]:
    window, operands, grad_output, wanted = _read(args)
    deform_tensors.check_kinds(operands, grad_output=grad_output)
    deform_tensors.check_shapes(window, operands, None, grad_output)
    return _present(_compute(window, operands, grad_output, wanted))


def _fake(*args: Any) -> list[Tensor]:
    _, operands, _, wanted = _read(args)
    return _present(deform_tensors.empty_gradients(operands, wanted))


def _differentiate(compute: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    tensors = _present(args[:5])
    if any_records_derivatives(tensors) or any(map(has_tangent, tensors)):
        return _present(torch_route.backward(*_read(args)))
    return compute()


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[list[Tensor], list[int]]:
    """The mapped axis joins both kinds of groups, since each entry has its own weight gradient."""
    count, wanted = info.batch_size, args[9]
    stacks = deform_tensors.stacked(args[:5], dims[:5], count)
    wanted_stacks = _present([s if w else None for s, w in zip(stacks[:4], wanted, strict=True)])
    if count == 0:
        return [torch.zeros_like(stack) for stack in wanted_stacks], [0] * len(wanted_stacks)
    axes = (1, 1, 0, 1, 1)
    merged = map(deform_tensors.merged, stacks, axes)
    grad_axes = [axis for axis, is_wanted in zip(axes[:4], wanted, strict=True) if is_wanted]
    grads = zip(OPERATOR(*merged, *args[5:]), grad_axes, strict=True)
    return [grad.unflatten(axis, (count, -1)) for grad, axis in grads], grad_axes


library.register(OPERATOR, kernel=_kernel, fake=_fake, differentiate=_differentiate, vmap=_vmap)
