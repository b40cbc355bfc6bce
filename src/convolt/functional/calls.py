"""The one route from a public convolution function to a result."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.functional.arguments import check_tensor, with_tuples
from convolt.functional.outputs import check_out, check_writable, may_overlap
from convolt.functional.requests import Form, Request, read_request
from convolt.ops.conv import convolve_by_operator, convolve_directly
from convolt.ops.routing import autocast_dtype, in_forward_mode, runs_directly
from convolt.planning.cache import CAPACITY, execute
from convolt.planning.options import current_options
from convolt.planning.tasks import Shape, Task, check_alike, is_channels_last
from convolt.problems.conv import Pass
from convolt.runtime.foreign import call_with_tensors, holds_foreign

FORMS = {
    form.name: form
    for form in (
        Form("conv", Pass.FORWARD, ("input", "weight")),
        Form("conv1d", Pass.FORWARD, ("input", "weight"), drop_in_rank=1),
        Form("conv2d", Pass.FORWARD, ("input", "weight"), drop_in_rank=2),
        Form("conv3d", Pass.FORWARD, ("input", "weight"), drop_in_rank=3),
        Form("conv_transpose", Pass.INPUT_GRAD, ("input", "weight")),
        Form("conv_transpose1d", Pass.INPUT_GRAD, ("input", "weight"), drop_in_rank=1),
        Form("conv_transpose2d", Pass.INPUT_GRAD, ("input", "weight"), drop_in_rank=2),
        Form("conv_transpose3d", Pass.INPUT_GRAD, ("input", "weight"), drop_in_rank=3),
        Form("conv_input", Pass.INPUT_GRAD, ("grad_output", "weight"), size="input_size"),
        Form("conv_weight", Pass.WEIGHT_GRAD, ("input", "grad_output"), size="weight_size"),
    )
}

_cached_request = functools.lru_cache(maxsize=CAPACITY)(read_request)
_autocast_enabled = torch._C._is_any_autocast_enabled


def call(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    settings: tuple[Any, ...],
    out: Any,
    options: str | None = None,
) -> Any:
    """Run the public function of this name. `settings` holds the fields of `Settings`."""
    direct = runs_directly(first, second, bias)
    if not direct and any(isinstance(tensor, Proxy) for tensor in (first, second, bias)):
        tensors = (first, second, bias)  # `torch.fx.symbolic_trace` records the call as one node
        return handle_torch_function(call, tensors, name, *tensors, settings, out)
    may_be_foreign = not direct or (out is not None and not isinstance(out, Tensor))
    if may_be_foreign and holds_foreign(first, second, bias, out):

        def on_tensors(first: Tensor, second: Tensor, bias: Tensor | None, out: Any) -> Any:
            return call(name, first, second, bias, settings, out, options)

        names = (*FORMS[name].operands, "bias")
        return call_with_tensors(on_tensors, names, (first, second, bias), out)
    request, task, first, second, bias = stage(name, first, second, bias, settings, out, direct)
    if options is None:
        options = current_options()
    if out is not None and (target := direct_target(request, first, second, bias, out)) is not None:
        execute(task, options, first, second, bias, target)
        torch.autograd.graph.increment_version(out)  # our kernels write behind autograd's back
        return out

    convolve = convolve_directly if direct else convolve_by_operator
    result = convolve(task, options, first, second, bias)
    if request.layouts is not None:
        layout = request.layouts[2]
        channels_last = is_channels_last(result.shape, result.stride())
        result = layout.from_torch(result, request.shape)
        if out is None and (layout.has_channels_last or not channels_last):
            result = result.contiguous()  # copies only for layouts such as "NCFHW"
    return result if out is None else out.copy_(result)


def stage(
    name: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    out: Tensor | None,
    direct: bool,
) -> tuple[Request, Task, Tensor, Tensor, Tensor | None]:
    """Check everything, and give the operands torch's axes and their final dtype."""
    form = FORMS[name]
    if not direct or second is None or first is None:
        check_tensor(form.operands[0], first)
        check_tensor(form.operands[1], second)
        if bias is not None:
            check_tensor("bias", bias)
    bias_shape = None if bias is None else bias.shape
    read = _read_cached if direct else read_request  # symbolic sizes cannot be hashed
    request = read(form, first.shape, second.shape, bias_shape, settings)

    # As in torch, neither the gradient functions nor calls with `out` are cast.
    if _autocast_enabled() and out is None and form.size is None:
        first, second = first.to(autocast_dtype(first)), second.to(autocast_dtype(second))
        bias = None if bias is None else bias.to(autocast_dtype(bias))
    dtype, device = first.dtype, first.device
    if second.dtype != dtype or second.device != device:
        check_alike(form.operands[1], second, form.operands[0], first)
    if bias is not None and (bias.dtype != dtype or bias.device != device):
        check_alike("bias", bias, form.operands[0], first)
    if dtype is torch.int8:
        raise TypeError(
            f"{form.operands[0]} is torch.int8, whose sums would wrap around; "
            "convert the tensors to a floating-point dtype."
        )
    if out is not None:
        check_out(out, request.shape, first, second, bias)
        check_alike("out", out, form.operands[0], first)

    task = request.task
    if dtype is torch.float64 and task.channels_last is None and _torch_is_contiguous(form, first):
        task = Task(task.geometry, task.computes, False)
    if request.layouts is not None:
        first, second = request.layouts[0].to_torch(first), request.layouts[1].to_torch(second)
    return request, task, first, second, bias


def direct_target(
    request: Request, first: Tensor, second: Tensor, bias: Tensor | None, out: Tensor
) -> Tensor | None:
    """`out` with torch's axes, if a kernel can write straight into it."""
    if not (runs_directly(first, second, bias) and runs_directly(out)):
        return None
    check_writable(out)
    if in_forward_mode() or may_overlap(out, first, second, bias):
        return None
    if request.layouts is None:
        return out
    target = request.layouts[2].to_torch(out)
    return target if target.data_ptr() == out.data_ptr() else None


def _read_cached(
    form: Form, first: Shape, second: Shape, bias: Shape | None, settings: tuple[Any, ...]
) -> Request:
    try:
        return _cached_request(form, first, second, bias, settings)
    except TypeError:  # a list, which cannot be hashed, or a fault that is raised again below
        pass
    with contextlib.suppress(TypeError):
        return _cached_request(form, first, second, bias, with_tuples(settings))
    return read_request(form, first, second, bias, settings)


def _torch_is_contiguous(form: Form, first: Tensor) -> bool:
    """In float64, torch has channels-last kernels only for 2-D on the CPU."""
    return form.drop_in_rank is not None and (first.is_cuda or form.drop_in_rank == 3)
