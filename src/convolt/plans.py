"""`plan`: what a call would do, without doing it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from convolt.causal import api as causal
from convolt.convolution import call as convolution
from convolt.core import plans
from convolt.core.arguments import check_tensor, frozen
from convolt.core.dispatch import all_run_directly
from convolt.core.foreign import to_tensors
from convolt.core.options import current_options, run_under
from convolt.core.plans import NO_ALGORITHM
from convolt.deform import api as deform
from convolt.filters import api as filters
from convolt.memory_order import api as memory_order
from convolt.norm import api as norms
from convolt.patches import api as patches
from convolt.pooling import api as pooling

# By a function's name. Each takes that and the function's arguments, and gives the plan and the
# result's shape.
_PLANNERS: dict[str, Callable[[str, dict[str, Any]], tuple[plans.Plan[Any], Any]]] = {
    **dict.fromkeys(convolution.FORMS, convolution.plan_call),
    **dict.fromkeys(causal.CAUSAL, causal.plan_call),
    "deform_conv": deform.plan_call,
    **dict.fromkeys(filters.FILTERS, filters.plan_call),
    **dict.fromkeys(norms.NORMS, norms.plan_call),
    **dict.fromkeys(("fold", "unfold"), patches.plan_call),
    **dict.fromkeys(("to_channels_first", "to_channels_last"), memory_order.plan_call),
    **{
        f"{kind}_pool{rank}": pooling.plan_call
        for kind in ("max", "avg")
        for rank in ("", "1d", "2d", "3d")
    },
}
# Each call of a plan brings these.
_OPERANDS = ("input", "x", "conv_state", "offset", "weight", "grad_output")
_TERMS = ("bias", "scale", "residual", "out")
_PACKING = ("seq_idx", "cu_seqlens", "cache_seqlens", "conv_state_indices")
_STATES = ("initial_states", "final_states_out", "running_mean", "running_var")
_ARRAYS = (*_OPERANDS, *_TERMS, *_PACKING, *_STATES, "mask", "windows")


class CallPlan:
    """One call's algorithm, chosen under the options that were in force when it was planned."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._function, self._options = function, current_options()
        parameters = inspect.signature(function).parameters
        self._signature = inspect.Signature(
            [each for name, each in parameters.items() if name not in ("input_size", "weight_size")]
        )
        arguments = self._without_absent(arguments)
        # Without the operands, so that they may be freed. A list of settings may change later.
        self._arguments = {
            name: value if name in _ARRAYS else frozen(value)
            for name, value in arguments.items()
            if name not in _OPERANDS
        }
        given = arguments | {
            name: to_tensors(name, arguments[name]) for name in _ARRAYS if name in arguments
        }
        tensors = [each for _, each in _leaves(given, _ARRAYS) if isinstance(each, Tensor)]
        if not all_run_directly(tensors):
            raise TypeError("plan needs plain tensors; call it outside tracing and transforms.")
        for name, each in _leaves(given, _OPERANDS):
            check_tensor(name, each)
        self.plan, self.output_shape = _PLANNERS[function.__name__](function.__name__, given)
        self._kinds = {name: _kind(each) for name, each in _leaves(given, _OPERANDS)}

    @property
    def algorithm(self) -> str:
        """The algorithm's name; "none" where there is nothing to compute."""
        return self.plan.algorithm

    @property
    def builds(self) -> tuple[Any, ...]:
        """The GPU kernels that it would compile."""
        return self.plan.program.builds

    @property
    def workspace_bytes(self) -> int:
        """The algorithm's scratch memory, apart from any that torch takes itself."""
        return self.plan.program.workspace_bytes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on new operands, in the function's order. Other arguments default to the plan's."""
        given = self._without_absent(self._signature.bind_partial(*args, **kwargs).arguments)
        if self._function.__name__ in convolution.FORMS:
            given = {k: v for k, v in given.items() if v is not None or k not in _TERMS}
        operands = dict(_leaves(given, _OPERANDS))
        if operands.keys() != self._kinds.keys():
            raise ValueError(
                f"The call does not bring {self._subject()}, for which the plan was made; "
                "make another plan, or call the function itself."
            )
        for name, each in operands.items():
            tensor = to_tensors(name, each)  # the function refuses what is no array
            if isinstance(tensor, Tensor) and _kind(tensor) != self._kinds[name]:
                found, planned = (
                    f"{s}, {t} on {d}" for s, t, d in (_kind(tensor), self._kinds[name])
                )
                raise ValueError(
                    f"{name} is {found} but the plan was made for {planned}; "
                    "make another plan, or call the function itself."
                )
        return run_under(self._options, self._function, **self._arguments | given)

    def __repr__(self) -> str:
        title = f"{self._function.__name__}: {self._subject()}"
        if isinstance(self.output_shape, tuple):
            title += f" -> {self.output_shape}"
        if self.algorithm == NO_ALGORITHM:
            return f"{title}\n  nothing to compute"
        verdicts, problem = self.plan.verdicts(), self.plan.problem
        width = max(map(len, verdicts))
        rows = [f"\n  {name:<{width}}  {text}" for name, text in verdicts.items()]
        return f"{title}, {problem.dtype} on {problem.device.name}{''.join(rows)}"

    def _without_absent(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A norm's weight is optional."""
        is_absent = self._function.__name__ in norms.NORMS and arguments.get("weight") is None
        return {k: v for k, v in arguments.items() if not (is_absent and k == "weight")}

    def _subject(self) -> str:
        if "input" in self._signature.parameters and "input" not in self._kinds:
            return f"a list of {len(self._kinds)} samples"
        return ", ".join(f"{name} {shape}" for name, (shape, *_) in self._kinds.items())


def _leaves(arguments: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Those of these names, with a list's items apart."""
    for name, value in arguments.items():
        if name in names and isinstance(value, (list, tuple)):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        elif name in names:
            yield name, value


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CallPlan:
    """Choose how `function(*args, **kwargs)` would run. Only `tune=True` launches anything.

    `function` is any of convolt's operators. Printing the plan lists each of its algorithms, with
    the reason if it does not apply.
    """
    name = getattr(function, "__name__", "")
    if name not in _PLANNERS or (function.__module__ or "").partition(".")[0] != "convolt":
        raise TypeError(
            f"function={function!r} has no plan; pass one of convolt's operators, such as "
            "convolt.conv, convolt.grad.conv_weight, convolt.max_pool or convolt.gaussian_blur."
        )
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return CallPlan(function, bound.arguments)
