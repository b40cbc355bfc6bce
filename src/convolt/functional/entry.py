"""Operands that are not tensors: foreign arrays, and the stand-ins of `torch.fx`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.runtime.foreign import call_with_tensors, holds_foreign


def run_on_others(
    function: Callable[..., Any], names: Sequence[str], operands: Sequence[Any], *settings: Any
) -> Any:
    """`function(*operands, *settings)` if some operand is such a thing, and otherwise None.

    `function` calls this itself, unless its operands are plain tensors.
    """
    if any(isinstance(operand, Proxy) for operand in operands):
        return handle_torch_function(function, operands, *operands, *settings)  # one node
    if not holds_foreign(*operands):
        return None
    return call_with_tensors(lambda *tensors: function(*tensors[:-1], *settings), names, operands)
