"""The one route from a public convolution function to a result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.compat import private
from convolt.compat.dynamo import traced_only_inline
from convolt.compat.private import in_forward_mode
from convolt.functional.arguments import check_tensor
from convolt.functional.epilogues import NO_EXTRAS, Extras, arrays_of, read_fused
from convolt.functional.outputs import check_out, check_writable, may_overlap
from convolt.functional.request_cache import cached_by_settings
from convolt.functional.requests import Form, Request, read_request
from convolt.functional.small_calls import run_if_small
from convolt.functional.subclasses import CONVOLUTIONS, TRANSPOSED, taken_over
from convolt.functional.torch_orders import convolves_last, lies_last
from convolt.ops.conv import convolve_by_operator, convolve_directly
from convolt.ops.fused import convolve_fused
from convolt.ops.reorder import in_order
from convolt.ops.routing import any_subclass, autocast_dtype, runs_directly
from convolt.planning.cache import execute
from convolt.planning.options import current_options
from convolt.planning.tasks import Fused, Task, check_alike, check_device, is_channels_last
from convolt.problems.conv import Pass
from convolt.problems.epilogue import LARGEST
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

read_cached = cached_by_settings(read_request)


class Staged(NamedTuple):
    """A checked call, whose tensors have torch's axes and their final dtype."""

    request: Request
    task: Task
    first: Tensor
    second: Tensor
    bias: Tensor | None
    fused: Fused | None


@traced_only_inline
def call(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    settings: tuple[Any, ...],
    out: Any,
    options: str | None = None,
    extras: Extras | None = None,
) -> Any:
    """Run the public function of this name. `settings` holds the fields of `Settings`."""
    if out is None and extras is None:
        small = run_if_small(FORMS[name], first, second, bias, settings, options)
        if small is not None:
            return small
    direct = runs_directly(first, second, bias)
    if direct and extras is not None:
        direct = runs_directly(*arrays_of(extras))
    if not direct or (out is not None and not isinstance(out, Tensor)):
        operands = (first, second, bias, *(extras or NO_EXTRAS)[:2])
        if any(isinstance(operand, Proxy) for operand in operands):  # `torch.fx` gets one node
            return handle_torch_function(
                call, operands, name, first, second, bias, settings, out, None, extras
            )
        if holds_foreign(*operands, out):
            return _call_on_foreign(name, operands, settings, out, options, extras)
    staged = stage(name, first, second, bias, settings, out, extras, direct)
    request, task, first, second, bias, fused = staged
    if options is None:
        options = current_options()
    if out is not None and direct and (target := direct_target(staged, out)) is not None:
        execute(task, options, first, second, bias, target, fused)
        torch.autograd.graph.increment_version(out)  # our kernels write behind autograd's back
        return out

    if fused is not None:
        result = convolve_fused(task, options, first, second, bias, fused, direct)
    elif direct:
        result = convolve_directly(task, options, first, second, bias)
    elif any_subclass(first, second, bias) and _torch_has_function(task, first):
        result = _convolve_subclasses(name, staged, options)
    else:
        result = convolve_by_operator(task, options, first, second, bias)
    if request.layouts is not None:
        layout = request.layouts[2]
        channels_last = is_channels_last(result.shape, result.stride())
        result = layout.from_torch(result, request.shape)
        if out is None and (layout.has_channels_last or not channels_last):
            result = result.contiguous()  # copies only for layouts such as "NCFHW"
    return result if out is None else out.copy_(result)


def _call_on_foreign(
    name: str,
    operands: tuple[Any, ...],
    settings: tuple[Any, ...],
    out: Any,
    options: str | None,
    extras: Extras | None,
) -> Any:
    """Apart from `call`, where the cells of this closure would slow every call."""

    def on_tensors(first: Tensor, second: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        given = extras and (*rest[:2], *extras[2:])
        return call(name, first, second, bias, settings, rest[2], options, given)

    names = (*FORMS[name].operands, "bias", "scale", "residual")
    return call_with_tensors(on_tensors, names, operands, out)


def _torch_has_function(task: Task, first: Tensor) -> bool:
    return task.computes is not Pass.WEIGHT_GRAD and first.dtype not in LARGEST


def _convolve_subclasses(name: str, staged: Staged, options: str) -> Tensor:
    """By torch's functions, with any padding that they lack written out."""
    from convolt.ops.standard.conv import convolution

    request, task, first, second, bias, _ = staged
    is_last = task.channels_last
    if is_last is None and FORMS[name].drop_in_rank is None:
        is_last = lies_last(first) or lies_last(second)
    name = "conv_transpose" if name == "conv_input" else name

    def convolve(*args: Any) -> Tensor:
        stride, padding, dilation, transposed, added, groups = args[3:]
        order = request.task.channels_last
        settings = (stride, padding, dilation, groups, "zeros", False, None, added, None, order)
        with taken_over(lambda a, b, c: call(name, a, b, c, settings, None, options), *args[:3]):
            if transposed:
                return TRANSPOSED[len(stride) - 1](*args[:5], added, groups, dilation)
            return CONVOLUTIONS[len(stride) - 1](*args[:6], groups)

    result = convolution(task, first, second, bias, convolve)
    return in_order(result, True) if is_last else result  # torch's padding may lose the order


def stage(
    name: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    out: Tensor | None,
    extras: Extras | None,
    direct: bool,
) -> Staged:
    form = FORMS[name]
    if not direct or second is None or first is None:
        check_tensor(form.operands[0], first)
        check_tensor(form.operands[1], second)
        if bias is not None:
            check_tensor("bias", bias)
    bias_shape = None if bias is None else bias.shape
    read = read_cached if direct else read_request  # symbolic sizes have no hash
    request = read(form, first.shape, second.shape, bias_shape, settings)

    if first.dtype in LARGEST:
        if form.size is not None:
            raise TypeError(
                f"{form.operands[0]} is {first.dtype}, which {name} does not take; "
                "convert the tensors to float16 or wider."
            )
        extras = extras or NO_EXTRAS
    elif private.autocast_enabled() and out is None and form.size is None:
        # As in torch, neither the gradient functions nor calls with `out` are cast.
        first, second = first.to(autocast_dtype(first)), second.to(autocast_dtype(second))
        bias = None if bias is None else bias.to(autocast_dtype(bias))
        if extras is not None and (history := extras[2]) is not None:
            extras = (*extras[:2], history.to(autocast_dtype(history)), *extras[3:])
    dtype, device = first.dtype, first.device
    if second.dtype != dtype or second.device != device:
        check_alike(form.operands[1], second, form.operands[0], first)
    if out is not None:
        check_tensor("out", out)
    fused = None
    if extras is not None:
        fused = read_fused(request, first, bias, extras, out)
        dtype = fused.result_dtype(first, bias)
    elif bias is not None and (bias.dtype != dtype or bias.device != device):
        check_alike("bias", bias, form.operands[0], first)
    if out is not None:
        check_out(out, request.shape, first, second, bias, *(fused.tensors if fused else ()))
        _check_out_kind(out, dtype, form, first, fused)

    task = request.task
    if request.layouts is not None:
        first, second = request.layouts[0].to_torch(first), request.layouts[1].to_torch(second)
    if form.drop_in_rank is not None and task.channels_last is None:
        is_last = lies_last(first)
        if (is_last or lies_last(second)) and not convolves_last(
            task, first, second, is_last, first.dtype
        ):
            task = Task(task.geometry, task.computes, False)
    return Staged(request, task, first, second, bias, fused)


def layer_is_last(
    input_is_last: bool, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> bool:
    """Whether a drop-in's result is channels-last. `settings` end with the padding mode."""
    if not (input_is_last or lies_last(weight)):
        return False
    read = read_cached if runs_directly(input, weight) else read_request
    task = read(FORMS["conv"], input.shape, weight.shape, None, (*settings, False, None)).task
    dtype = autocast_dtype(input) if private.autocast_enabled() else input.dtype
    return convolves_last(task, input, weight, input_is_last, dtype)


def direct_target(staged: Staged, out: Tensor) -> Tensor | None:
    """For plain operands: `out` with torch's axes, if a kernel can write straight into it."""
    request, _, first, second, bias, fused = staged
    if not runs_directly(out):
        return None
    check_writable(out)
    if in_forward_mode() or may_overlap(
        out, first, second, bias, *(fused.tensors if fused else ())
    ):
        return None
    if request.layouts is None:
        return out
    target = request.layouts[2].to_torch(out)
    return target if target.data_ptr() == out.data_ptr() else None


def _check_out_kind(
    out: Tensor, dtype: torch.dtype, form: Form, first: Tensor, fused: Fused | None
) -> None:
    if fused is None:
        check_alike("out", out, form.operands[0], first)
    elif out.dtype != dtype:
        raise TypeError(
            f"out is {out.dtype} but the result is {dtype}; pass out_dtype={out.dtype}."
        )
    check_device("out", out, form.operands[0], first)
