"""The parts of Triton that it does not promise to keep, and how its releases differ.

Checked on 3.6 to 3.9. If this cannot be imported, GPU calls run on torch.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITCallable

__all__ = ["gdc_launch_dependents", "gdc_wait", "knobs"]

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

# Whether an operand of `tl.dot` that came through `tl.join` gets a layout with twice the depth in
# each lane. A wrong guess costs shuffles, and never changes a result.
JOIN_WIDENS_OPERANDS = _RELEASE < (3, 8)

# Whether Hopper's fp8 products are known to leave their accumulators alone; see `int8_products`.
# A wrong guess would change results, so a newer release has to be checked on a GPU first.
INT8_CAN_POSE_AS_FP8 = _RELEASE <= (3, 8)


def source_of(kernel: Any, signature: Sequence[Any], constants: Any, multiples: Any) -> Any:
    """The last two hold pairs of an argument's path, and its value or what divides it."""
    hash_callees_first(kernel)
    types = dict(zip(kernel.arg_names, signature, strict=True))
    promises = {path: [["tt.divisibility", multiple]] for path, multiple in multiples}
    return ASTSource(kernel, types, dict(constants), promises)


def compile_source(source: Any, capability: int, options: dict[str, Any]) -> Any:
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def hash_callees_first(function: Any) -> str:
    """Triton 3.6's cache key counts a callee's global constants only if that was hashed earlier.

    The key would thus depend on what else the process has compiled, and miss the cache on disk.
    """
    names, own = function.fn.__code__.co_names, function.fn.__globals__
    modules = [each for each in map(own.get, names) if isinstance(each, ModuleType)]
    ours = [vars(module) for module in modules if module.__name__.startswith("convolt.")]
    for scope in (own, *ours):  # a call may name `module.callee`
        for callee in map(scope.get, names):
            if isinstance(callee, JITCallable) and callee is not function:
                hash_callees_first(callee)
    return str(function.cache_key)


def interpreted_int64(value: int) -> Any:
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(np.array([value]), tl.int64), tl.int64)


def interpreted_descriptor(start: Any, shape: Any, strides: Any, box: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(start, shape, strides, box)
