"""The one path from a public convolution function to a result."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.compat import private
from convolt.compat.private import in_forward_mode, traced_only_inline
from convolt.convolution import op
from convolt.convolution.bound import Binding, Leaving, bind, gradients_needed
from convolt.convolution.fused import (
    Tensors,
    check_fused,
    convolve_fused,
    fused_settings,
    run_fused,
)
from convolt.convolution.problem import Pass, Task
from convolt.convolution.request import Form, Request, Settings, read_request
from convolt.convolution.subpixel.weights import folded
from convolt.convolution.to_torch import convolves_last
from convolt.core import arguments, dispatch
from convolt.core.activations import read_activation
from convolt.core.arguments import Padding, PaddingMode, PerAxis, check_alike, check_tensor
from convolt.core.dispatch import (
    all_run_directly,
    any_records_derivatives,
    any_subclass,
    autocast,
    autocast_dtype,
    only_sets_device,
    records_derivatives,
    runs_directly,
    tensors_among,
)
from convolt.core.dtypes import FLOATS, LARGEST
from convolt.core.epilogue import TERMS, Epilogue, Norm
from convolt.core.foreign import run_on_others
from convolt.core.geometry import Shape
from convolt.core.options import current_options
from convolt.core.plans import Plan, find
from convolt.core.views import lies_last
from convolt.core.warm import Bound, recall, remember
from convolt.memory_order.api import in_order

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

_Staged = tuple[Request, Task, Tensor, Tensor, Tensor | None, Tensors | None]

read_cached = arguments.cached_by_settings(read_request)


@traced_only_inline
def call(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    settings: tuple[Any, ...],
    out: Any,
    epilogue: Epilogue[Any] | None = None,
    history: Tensor | None = None,
) -> Any:
    """Run the public function of this name. `settings` holds the fields of `Settings`.

    The epilogue is unchecked, and has the caller's axes. A history needs one, if only of the bias.
    """
    if out is None and not is_dynamo_compiling():
        given, key, present = _as_remembered(name, settings, first, second, bias, epilogue, history)
        if bound := recall(key, present):
            return bound.run(*given)
        if only_sets_device() and not any_subclass(*given):
            with private.without_function_modes():
                return call(name, first, second, bias, settings, None, epilogue, history)
    direct = runs_directly(first, second, bias)
    if direct and epilogue is not None:
        direct = _terms_run_directly(epilogue, history)
    if not direct or (out is not None and not isinstance(out, Tensor)):
        operands = (first, second, bias, *(epilogue[1:3] if epilogue else (None, None)), out)
        names = (*FORMS[name].operands, *TERMS[:3], "out")
        result = run_on_others(_call_on, names, operands, name, settings, epilogue, history)
        if result is not None:
            return result
    binds = direct and out is None and _can_bind(given, epilogue)
    staged = stage(name, first, second, bias, settings, out, epilogue, history, direct, binds)
    request, task, first, second, bias, fused = staged
    options = current_options()

    if out is not None and direct and (target := _direct_target(staged, out)) is not None:
        if fused is None:
            op.run_pass(task, options, first, second, bias, target)
        else:
            run_fused(task, options, fused, target)
        torch.autograd.graph.increment_version(out)  # our kernels write behind autograd's back
        return out

    if binds:
        bound, tensors = _bind(name, staged)
        if request.layouts is None and (as_given := _as_given(request, bound, tensors, given)):
            remember(key, present, as_given)
        result = bound.run(*tensors)
    elif fused is not None:
        result = convolve_fused(task, options, fused, direct)
    elif direct:
        result = op.convolve_directly(task, options, first, second, bias)
    elif any_subclass(first, second, bias) and task.computes is not Pass.WEIGHT_GRAD:
        result = _convolve_subclasses(name, staged)
    else:
        result = op.convolve_by_operator(task, options, first, second, bias)
    if request.layouts is None:
        return result if out is None else out.copy_(result)
    if out is None:
        return request.layouts[2].result(result, request.shape, lies_last(result))
    return out.copy_(request.layouts[2].from_torch(result, request.shape))


def _warm_tensors(
    first: Any, second: Any, bias: Any, epilogue: Epilogue[Any] | None, history: Any
) -> tuple[Any, ...]:
    """The arguments of `Bound.run`."""
    if epilogue is None:
        return first, second, bias
    return first, second, bias, history, *epilogue.terms[1:]


def _as_remembered(
    name: str, settings: Any, first: Any, second: Any, bias: Any, epilogue: Any, history: Any
) -> tuple[tuple[Any, ...], Any, Sequence[Any]]:
    """The arguments of `Bound.run`, and the two of `recall`."""
    if epilogue is None:
        given = first, second, bias
        return given, (name, settings), (first, second) if bias is None else given
    tensors = _warm_tensors(first, second, bias, epilogue, history)
    _, _, _, activation, norm, out_dtype, _ = epilogue
    absent = [each is None for each in tensors]
    key = name, settings, activation, norm and norm.eps, out_dtype and str(out_dtype), absent
    return tensors, key, [each for each in tensors if each is not None]


def _can_bind(given: tuple[Any, ...], epilogue: Epilogue[Any] | None) -> bool:
    """For plain operands. An epilogue has derivatives of its own."""
    if given[0] is None or given[1] is None or given[0].is_complex() or in_forward_mode():
        return False
    return epilogue is None or not any_records_derivatives(tensors_among(given))


def _bind(name: str, staged: _Staged, is_joined: bool = False) -> tuple[Bound, tuple[Any, ...]]:
    """And the tensors to run it on."""
    request, task, first, second, bias, fused = staged
    history, epilogue = fused[2:] if fused else (None, None)
    tensors = _warm_tensors(first, second, bias, epilogue, history)
    records = records_derivatives(first, second, bias) and not torch.is_inference_mode_enabled()
    needs = gradients_needed(first, second, bias) if records else ()
    settings = fused_settings(task, epilogue or Epilogue())
    leaving = Leaving.NEVER if fused else _leaving(name, staged)
    may_recompute = records and private.may_recompute()
    binding = Binding(
        settings, current_options(), needs, leaving, may_recompute, request.folding, is_joined
    )
    return find(bind, binding, binding.options, tensors), tensors


def _leaving(name: str, staged: _Staged) -> Leaving:
    """Torch may take a call that promises its memory order, or states one that it can give."""
    request, task, first, second, _, _ = staged
    stated = request.task.channels_last
    if request.folding or request.enlarging:  # no one function of torch's states the call
        return Leaving.NEVER
    if request.layouts is not None or (stated is None and FORMS[name].drop_in_rank is None):
        return Leaving.NEVER
    is_both = 1 in (request.shape[1], math.prod(request.shape[2:]))
    if is_both or stated in (
        None,
        convolves_last(task, first, second, lies_last(first), first.dtype),
    ):
        return Leaving.AS_IT_IS
    can_be_last = (
        stated and first.dim() > 3 and convolves_last(task, first, second, True, first.dtype)
    )
    return Leaving.REORDERED if can_be_last else Leaving.NEVER


def _as_given(
    request: Request, bound: Bound, staged: tuple[Any, ...], given: tuple[Any, ...]
) -> Bound | None:
    """For the caller's tensors, if staging has done no more than cast and enlarge the first."""
    if not all(map(operator.is_, staged[1:], given[1:])):
        return None
    if staged[0] is given[0] or bound.is_stateless:  # torch casts for itself
        return bound
    run, dtype, bound = bound.run, staged[0].dtype, bound._replace(stage=None)
    if request.enlarging is not None:
        enlarged = request.enlarging.apply
        return bound._replace(run=lambda first, *others: run(enlarged(first.to(dtype)), *others))
    return bound._replace(run=lambda first, *others: run(first.to(dtype), *others))


def bind_call(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    settings: Any,
    epilogue: Any = None,
    is_joined: bool = False,
) -> Bound | None:
    """What `call` would run on these tensors, for a layer to remember. None if there is no such."""
    given, key, present = _as_remembered(name, settings, first, second, bias, epilogue, None)
    key = (key,) if is_joined else key
    if bound := recall(key, present):
        return bound
    if not (all_run_directly(present) and _can_bind(given, epilogue)):
        return None
    staged = stage(name, first, second, bias, settings, None, epilogue, None, True, True)
    if staged[0].layouts is not None:
        return None
    if bound := _as_given(staged[0], *_bind(name, staged, is_joined), given):
        remember(key, present, bound)
    return bound


def epilogue_of(bias: Any, scale: Any, residual: Any, activation: Any, out_dtype: Any) -> Any:
    """None for a bias alone, which every algorithm adds anyway."""
    if scale is None and residual is None and activation is None and out_dtype is None:
        return None
    return Epilogue(bias, scale, residual, read_activation(activation), None, out_dtype)


def plan_call(name: str, given: dict[str, Any]) -> tuple[Plan[Any], Shape]:
    """For `convolt.plan`: from a function's arguments, by their names."""
    form, out = FORMS[name], given["out"]
    named = {key: given[key] for key in Settings._fields if key in given}
    # As the function passes them, so that both share a plan.
    whole = Settings(**named, size=form.size and given[form.size])
    settings = tuple(whole) if "upsample" in given else whole[:-2]
    epilogue = epilogue_of(*map(given.get, (*Epilogue._fields[:4], "out_dtype")))
    first, second, bias = map(given.get, (*form.operands, "bias"))
    binds = out is None and _can_bind(_warm_tensors(first, second, bias, epilogue, None), epilogue)
    staged = stage(name, first, second, bias, settings, out, epilogue, None, True, binds)
    request, task, first, second, bias, fused = staged
    if binds and (plan := _bind(name, staged)[0].plan):
        return plan, request.shape
    if binds:  # torch takes the whole call
        tensors = first, autocast(second), None, None, autocast(bias)
        return find(op.plan_pass, task, current_options(), tensors).by_torch, request.shape
    reads = first, second, None if out is None else _direct_target(staged, out), None
    if fused is None:
        return find(op.plan_pass, task, current_options(), (*reads, bias)), request.shape
    key, terms = fused_settings(task, fused[3]), fused[3].terms
    return find(op.plan_fused, key, current_options(), (*reads, *terms)), request.shape


def _terms_run_directly(epilogue: Epilogue[Any], history: Tensor | None) -> bool:
    scale = None if isinstance(epilogue.scale, numbers.Real) else epilogue.scale
    return runs_directly(scale, epilogue.residual, history, intercepted=False)


def _call_on(first: Any, second: Any, bias: Any, scale: Any, residual: Any, *rest: Any) -> Any:
    """`call`, with the epilogue's operands beside the others."""
    out, name, settings, epilogue, history = rest
    epilogue = epilogue and epilogue._replace(bias=bias, scale=scale, residual=residual)
    return call(name, first, second, bias, settings, out, epilogue, history)


def stage(
    name: str,
    first: Any,
    second: Any,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    out: Tensor | None,
    epilogue: Epilogue[Any] | None,
    history: Tensor | None,
    direct: bool,
    binds: bool,
) -> _Staged:
    """Check everything, and give the tensors torch's axes and their final dtype.

    A call that `binds` casts its parameters, and folds its weight, for itself.
    """
    form, is_uncast, is_cast_by_folding = FORMS[name], False, False
    if not direct or second is None or first is None:
        check_tensor(form.operands[0], first)
        check_tensor(form.operands[1], second)
        if bias is not None:
            check_tensor("bias", bias)
    bias_shape = None if bias is None else bias.shape
    read = read_cached if direct else read_request  # symbolic sizes have no hash
    request = read(form, first.shape, second.shape, bias_shape, settings)
    if request.enlarging is not None:
        request = _upsampling_route(request, first, second, bias, epilogue, out)

    if first.dtype in LARGEST:
        if form.size is not None:
            raise TypeError(
                f"{form.operands[0]} is {first.dtype}, which {name} does not take; "
                "convert the tensors to float16 or wider."
            )
        epilogue = epilogue or Epilogue()
    elif private.autocast_enabled() and out is None and form.size is None:
        # As in torch, neither the gradient functions nor calls with `out` are cast.
        first, history = autocast(first), autocast(history)
        is_uncast = binds and _can_cast_later(first, second, bias)
        if not is_uncast:
            bias = autocast(bias)
            is_cast_by_folding = request.folding is not None and _is_castable(second, first)
            second = second if is_cast_by_folding else autocast(second)
    dtype = first.dtype
    if not is_uncast:
        if not is_cast_by_folding:
            check_alike(form.operands[1], second, form.operands[0], first)
        if epilogue is None and bias is not None:
            check_alike("bias", bias, form.operands[0], first)
    if out is not None:
        check_tensor("out", out)

    task = request.task
    if request.layouts is not None:
        first, second = request.layouts[0].to_torch(first), request.layouts[1].to_torch(second)
    is_upsampled = request.folding is not None or request.enlarging is not None
    if is_upsampled and task.channels_last is None:  # by the operands as they were given
        task = Task(task.geometry, task.computes, lies_last(first) or lies_last(second))
    if epilogue is not None:
        epilogue = _read_epilogue(request, first, bias, epilogue, out)
        check_fused(task, (first, second, history, epilogue))
    if out is not None:
        terms = epilogue.terms if epilogue else [bias]
        arguments.check_out(out, request.shape, first, second, *terms)
        if epilogue is None:
            check_alike("out", out, form.operands[0], first)
        else:
            arguments.check_result_dtype(out, epilogue.result_dtype(dtype))
            arguments.check_device("out", out, form.operands[0], first)
    if form.drop_in_rank is not None and task.channels_last is None:
        is_last = lies_last(first)
        if (is_last or lies_last(second)) and not convolves_last(
            task, first, second, is_last, dtype
        ):
            task = Task(task.geometry, task.computes, False)
    if request.enlarging is not None:
        first = request.enlarging.apply(first)
    if request.folding is not None and not binds:
        second = folded(second, request.folding, dtype, bool(task.channels_last))
    fused = None if epilogue is None else (first, second, history, epilogue)
    return request, task, first, second, bias, fused


def _upsampling_route(
    request: Request, input: Tensor, weight: Tensor, bias: Any, epilogue: Any, out: Any
) -> Request:
    """The request with a folded weight, if that gives the same answers."""
    dtype = input.dtype if out is not None else autocast_dtype(input)
    if dtype not in FLOATS or any_subclass(input, weight, bias):
        return request
    out_dtype = None if epilogue is None else epilogue.out_dtype
    if out_dtype in FLOATS and torch.promote_types(out_dtype, dtype) is not dtype:
        return request  # so wide a result would show how the folded weight was rounded
    trains = weight.requires_grad and torch.is_grad_enabled()
    return request.folded[1 if trains else 0] or request


def _is_castable(weight: Tensor, input: Tensor) -> bool:
    """Whether the weight would pass the checks once autocast had cast it."""
    return autocast_dtype(weight) is input.dtype and weight.device == input.device


def _can_cast_later(first: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether both are float32 parameters, and would pass the checks once they had been cast."""
    parameters = (weight,) if bias is None else (weight, bias)
    is_alike = all(
        each.dtype is torch.float32 and each.device == first.device for each in parameters
    )
    return is_alike and autocast_dtype(weight) is first.dtype is not torch.float32


def _direct_target(staged: _Staged, out: Tensor) -> Tensor | None:
    """For plain operands: `out` with torch's axes, if a kernel can write straight into it."""
    request, _, first, second, bias, fused = staged
    if not runs_directly(out):
        return None
    arguments.check_writable(out)
    terms = fused[3].terms if fused else [bias]
    if in_forward_mode() or arguments.may_overlap(out, first, second, *terms):
        return None
    if request.layouts is None:
        return out
    target = request.layouts[2].to_torch(out)
    return target if target.data_ptr() == out.data_ptr() else None


def _read_epilogue(
    request: Request, first: Tensor, bias: Tensor | None, given: Epilogue[Any], out: Tensor | None
) -> Epilogue[Tensor]:
    _, scale, residual, activation, norm, out_dtype, _ = given
    if scale is not None:
        scale = _read_scale(scale, first, out_dtype)
    if residual is not None:
        residual = _read_residual(residual, request)
    if out_dtype is None and out is not None and first.dtype in LARGEST:
        out_dtype = out.dtype
    return Epilogue(bias, scale, residual, activation, norm, out_dtype)


def _read_scale(scale: Any, first: Tensor, out_dtype: Any) -> Tensor:
    if isinstance(scale, numbers.Real):
        is_wide = first.dtype is torch.float64 or out_dtype is torch.float64
        return first.new_full((), float(scale), dtype=torch.float64 if is_wide else torch.float32)
    check_tensor("scale", scale)
    tensor: Tensor = scale
    return tensor.to(first.device) if tensor.dim() == 0 else tensor  # as in torch's arithmetic


def _read_residual(residual: Tensor, request: Request) -> Tensor:
    check_tensor("residual", residual)
    shape = request.shape
    if tuple(residual.shape) != shape:
        check_broadcasts(residual, shape)
        residual = residual.expand(shape)
    return residual if request.layouts is None else request.layouts[2].to_torch(residual)


def check_broadcasts(residual: Tensor, shape: Shape) -> None:
    sizes = zip(residual.shape[::-1], shape[::-1], strict=False)
    if residual.dim() > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"residual has shape {tuple(residual.shape)}; pass one that broadcasts to the "
            f"result's, {shape}."
        )


def _convolve_subclasses(name: str, staged: _Staged) -> Tensor:
    """By torch's functions, with any padding that they lack written out."""
    from convolt.convolution.onnx import convolution

    request, task, first, second, bias, _ = staged
    is_last = task.channels_last
    if is_last is None and FORMS[name].drop_in_rank is None:
        is_last = lies_last(first) or lies_last(second)
    name = "conv_transpose" if name == "conv_input" else name

    def convolve(*args: Any) -> Tensor:
        stride, padding, dilation, transposed, added, groups = args[3:]
        order = request.task.channels_last
        settings = (stride, padding, dilation, groups, "zeros", False, None, added, None, order)
        with dispatch.taken_over(lambda a, b, c: call(name, a, b, c, settings, None), *args[:3]):
            if transposed:
                return dispatch.TRANSPOSED[len(stride) - 1](*args[:5], added, groups, dilation)
            return dispatch.CONVOLUTIONS[len(stride) - 1](*args[:6], groups)

    result = convolution(task, first, second, bias, convolve)
    return in_order(result, True) if is_last else result  # torch's padding may lose the order


def layer_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: PaddingMode = "zeros",
    *,
    channels_last: bool,
    history: Tensor | None = None,
    scale: Tensor | None = None,
    norm: Norm[Tensor] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`conv`, with the result's memory order stated.

    `history` holds the frames that precede a batched input. They take the place of the last pixels
    of the zero padding before the first spatial axis. The caller has checked `norm`.
    """
    settings = stride, padding, dilation, groups, padding_mode, False, None, 0, None, channels_last
    epilogue: Epilogue[Tensor] | None = Epilogue(bias, scale, residual, activation, norm, out_dtype)
    if all(each is None for each in (history, scale, norm, residual, activation, out_dtype)):
        epilogue = None
    result: Tensor = call("conv", input, weight, bias, settings, None, epilogue, history)
    return result
