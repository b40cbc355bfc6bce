"""Torch's private names, which save host time or have no public form. Checked on 2.11 to 2.14.

One that is gone never breaks the import. Where it only saves time, a public form takes its place.
Otherwise it is listed in `MISSING`: `accelerate` then leaves models on torch, and a call that needs
the name raises an error that says so.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

MISSING: list[str] = []

_Question = Callable[[], bool]
_Scope = Callable[..., AbstractContextManager[object]]
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

Function = TypeVar("Function", bound=Callable[..., Any])


def absence() -> str:
    return (
        f"convolt needs {', '.join(MISSING)}, which torch {torch.__version__} lacks; "
        "upgrade convolt, or install an older torch."
    )


def optional(name: str, stand_in: Any) -> Any:
    """`name` is as `pkgutil.resolve_name` takes it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


def _required(name: str) -> Any:
    class Gone:
        """A class, so that code can still derive from it."""

        def __new__(cls, /, *args: object, **kwargs: object) -> Any:
            raise RuntimeError(absence())

        apply = classmethod(__new__)

    found = optional(name, Gone)
    if found is Gone:
        MISSING.append(name.replace(":", "."))
    return found


# Switches. Their public properties cost several times as much.

cudnn_enabled: _Question = optional(
    "torch._C:_get_cudnn_enabled", lambda: torch.backends.cudnn.enabled
)

cudnn_deterministic: _Question = optional(
    "torch._C:_get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic
)

onednn_enabled: _Question = optional(
    "torch._C:_get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled
)

deterministic: _Question = optional(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)

autocast_enabled: _Question = optional(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)

float32_precision: Callable[[str, str], str] = _required("torch._C:_get_fp32_precision_getter")


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


without_autocast: _Scope = optional("torch._C:_DisableAutocast", _without_autocast)


def onednn_has(dtype: torch.dtype) -> bool:
    """Whether it has kernels for this 16-bit dtype on this CPU. In doubt, no."""
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)())


# Devices and the profiler. Builds without CUDA lack the first two.

current_device: Callable[[], int] = optional("torch._C:_cuda_getDevice", torch.cuda.current_device)

current_stream: Callable[[int], int] = optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

is_profiling: _Question = optional("torch._C:_autograd._profiler_enabled", lambda: True)

# A range with a name and inputs, since the profiler would not see calls that skip the dispatcher.
profiled: Callable[[str, Sequence[Tensor | None]], AbstractContextManager[object]] = optional(
    "torch._C:_profiler._RecordFunctionFast", lambda name, _: torch.profiler.record_function(name)
)


# Shortcuts of compiled code.

# On the current device, without the dispatcher. It takes exact tuples.
empty_cuda: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = optional(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Takes a tuple of tensors.
increment_versions: Callable[[Any], None] = optional(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)

_TensorGuards = optional("torch._C:_dynamo.guards.TensorGuards", None)


# A number that no other dict has, on which Dynamo's guards rest. Every write replaces it, except
# from Python 3.12 on an `update` of an empty dict.
dict_version: Callable[[Any], object] = optional(
    "torch._C:_dynamo.guards.dict_version", lambda _: object()
)


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells, in one call, whether as many others are like these and would be dispatched alike.

    It compares classes, shapes, strides, dtypes, devices, `requires_grad` and dispatch keys. The
    keys show lazy negation, autocast, inference mode, dispatch modes and transforms. It refuses a
    tensor that is given twice.
    """
    if _TensorGuards is None:
        return lambda *_: False
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


# What intercepts calls.

dispatch_modes: Callable[[], int] = _required("torch._C:_len_torch_dispatch_stack")
in_function_mode: _Question = _required("torch._C:_is_torch_function_mode_enabled")

function_modes: Callable[[], list[Any]] = _required(
    "torch.overrides:_get_current_function_mode_stack"
)

without_function_modes: _Scope = _required("torch._C:DisableTorchFunction")
DeviceMode: type | None = optional("torch.utils._device:DeviceContext", None)
in_transform: _Question = _required("torch._C:_are_functorch_transforms_active")

in_jit_trace: _Question = optional("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]

_compile_context: Callable[[], object] = optional("torch._guards:CompileContext.try_get", bool)
_required("torch.compiler:_is_exporting_flag")
_required("torch.autograd.forward_ad:_current_level")

for _hooks in _GLOBAL_HOOKS:
    _required(f"torch.nn.modules.module:_global_{_hooks}")


saving_hooks: Callable[[bool], object] = optional(
    "torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: True
)


def may_recompute() -> bool:
    """Whether hooks get the tensors that autograd saves, as those of a checkpoint do."""
    return saving_hooks(True) is not None


forward_mode_level = functools.partial(getattr, forward_ad, "_current_level")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether the call is traced into a program that may be saved and run elsewhere."""
    # Dynamo in torch 2.11 takes the public getter for true under `torch.compile` too.
    return torch.compiler._is_exporting_flag


def is_compiling_to_run() -> bool:
    """Whether `torch.compile` is making a graph, which no one stores but its own cache."""
    return bool(_compile_context()) and not is_exporting()


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


# The base of torch's convolution layers.
if TYPE_CHECKING:
    ConvNd = torch.nn.modules.conv._ConvNd
else:
    ConvNd = torch.nn.Conv1d.__base__


# The insides of modules. `convolt.nn` spells out these names where a class overrides one, or where
# a call through this file would cost every layer host time. All are in torch 2.11, 2.13 and 2.14.

CALL_METHODS = ("__call__", "_call_impl")  # what runs before `forward`
CONV_FORWARD = "_conv_forward"
CONV_HELPERS = (CONV_FORWARD, "_output_padding")  # what a convolution's `forward` calls

HOOKS = tuple(f"_{hooks}" for hooks in _GLOBAL_HOOKS)

_MODULE_STATE = ("_modules", "_parameters", "_buffers", *HOOKS)

for _name in ("_call_impl", "_compiled_call_impl", *CONV_HELPERS):
    _required(f"torch.nn:ConvTranspose1d.{_name}")

MISSING += [f"torch.nn.Module.{n}" for n in _MODULE_STATE if n not in vars(torch.nn.Module())]

# By its annotation, since making a layer would draw random numbers.
if "_reversed_padding_repeated_twice" not in ConvNd.__annotations__:
    MISSING.append("torch.nn.Conv1d._reversed_padding_repeated_twice")


def is_stateless(module: torch.nn.Module) -> bool:
    state = module.__dict__
    return not (state["_parameters"] or state["_buffers"] or state["_modules"])


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs anything but its class's `forward`."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
        or has_global_hooks()
    )


# Parts of the tracer that `torch.fx` does not export.
if TYPE_CHECKING:
    GraphAppendingTracer = torch.fx.proxy.GraphAppendingTracer
    ProxyAttribute = torch.fx.proxy.Attribute
else:
    GraphAppendingTracer = _required("torch.fx.proxy:GraphAppendingTracer")
    ProxyAttribute = _required("torch.fx.proxy:Attribute")


torch_assert = optional("torch:_assert", None)  # which models call in place of `assert`


# Kinds of tensor.

FakeTensor: type = _required("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor: type = _required("torch._subclasses.functional_tensor:FunctionalTensor")
FunctionalTensorMode = optional("torch._subclasses.functional_tensor:FunctionalTensorMode", None)
has_storage: Callable[[Tensor], bool] = _required("torch._C:_has_storage")
is_zero_tensor: Callable[[Tensor], bool] = _required("torch:Tensor._is_zerotensor")
is_view: Callable[[Tensor], bool] = optional("torch:Tensor._is_view", lambda _: True)

is_dense: Callable[[Tensor], bool] = optional(
    "torch._prims_common:is_non_overlapping_and_dense_or_false", lambda _: False
)

unflatten_like: Callable[[Tensor, list[Tensor]], list[Tensor]] = _required(
    "torch._C:_nn.unflatten_dense_tensors"
)


def with_fixed_strides(tensor: Tensor) -> Tensor:
    """A hint to Inductor, which this imports."""
    force = optional("torch._inductor.inductor_prims:force_stride_order", lambda same, _: same)
    result: Tensor = force(tensor, tensor.stride())
    return result


# Derivatives that hold under every transform.

SingleLevelFunction = _required("torch.autograd.function:_SingleLevelFunction")
# In a backward pass that does not retain the graph, as compiled code does.
release_saved_tensors: Callable[[Any], object] = (
    operator.methodcaller("maybe_clear_saved_tensors")
    if hasattr(torch.autograd.function.BackwardCFunction, "maybe_clear_saved_tensors")
    else id
)
compiled_autograd_key = optional("torch.autograd:Function._compiled_autograd_key", None)

single_level_functions: _Scope = _required(
    "torch._functorch.utils:enable_single_level_autograd_function"
)

below_autograd: _Scope = _required("torch._C:_AutoDispatchBelowAutograd")
below_views: _Scope = _required("torch._C:_AutoDispatchBelowADInplaceOrView")
keys_after_autograd = _required("torch._C:_after_autograd_keyset")
tangents_enabled: _Question = _required("torch._C:_is_fwd_grad_enabled")
set_tangents_enabled: _Scope = _required("torch.autograd.forward_ad:_set_fwd_grad_enabled")
unpack_dual: Callable[[Tensor, int], tuple[Tensor, Tensor | None]] = _required("torch:_unpack_dual")
_parse_key = _required("torch._C:_dispatch_key_parse")
_excluding_keys: _Scope = _required("torch._C:_ExcludeDispatchKeyGuard")


# Whether the running backward pass wants every gradient, as `backward()` does but not `grad()`.
wants_all_gradients: _Question = optional(
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid", lambda: True
)
_will_execute = optional("torch._C:_will_engine_execute_node", lambda _: True)


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less those that the running backward pass would drop."""

    def is_wanted(node: object) -> bool:
        try:
            return bool(_will_execute(node))
        except RuntimeError:  # it is a leaf that `grad()` asks for
            return True

    wanted = (is_wanted(node) for node, _ in ctx.next_functions if node is not None)
    return tuple([needs and next(wanted, True) for needs in ctx.needs_input_grad])


def outside_batched_gradients() -> AbstractContextManager[object]:
    """They forbid random numbers, as in `jacobian(vectorize=True)`."""
    return _excluding_keys(torch.DispatchKeySet(_parse_key("VmapMode")))


def traced_only_inline(function: Function) -> Function:
    """Dynamo traces it within a caller, but never compiles it, or what it calls, on its own.

    That is how torch's layers are treated. Otherwise, once Dynamo has given up on a caller, it
    makes a graph of each function beneath, down to our launcher. Unlike `torch.compiler.disable`
    this breaks no graph, adds no frame and does not import Dynamo.
    """
    with contextlib.suppress(AttributeError, TypeError):  # then there are only more graphs
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def traced_as(torchs: Callable[..., Any], forward: Callable[..., Any]) -> None:
    """Makes a `forward` traced only inline, unless its module is given to `torch.compile` alone.

    Dynamo makes that exception by the name of the code's file. Line numbers remain ours.
    """
    file = f"{torchs.__code__.co_filename} (convolt)"
    forward.__code__ = forward.__code__.replace(co_filename=file)
    traced_only_inline(forward)


def constant_to_dynamo(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def core_library() -> str:
    """The path of the library through which torch's OpenMP can be found."""
    return torch._C.__file__
