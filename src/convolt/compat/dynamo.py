"""Dynamo's private switch for a function's frames. Checked on torch 2.11 to 2.14."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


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
