"""Running a kernel on tensors, with several threads."""

from collections.abc import Callable

import torch
from torch import Tensor

from convolt.kernels.cpu.compiler import kernel
from convolt.kernels.cpu.tensor_pointers import TensorPointer
from convolt.runtime.threads import share


def launch(
    function: Callable[..., None],
    threads: int,
    job: object,
    *arguments: object,
    scratch: tuple[int, torch.dtype] | None = None,
) -> None:
    """Each thread calls `function(job, unclaimed, [scratch,] *arguments)`; tensors become pointers.

    `unclaimed` is an int64 that starts at zero. `scratch` gives the cells and dtype of memory for
    one thread. Kernels clear it themselves: torch would wake its threads, which spin beside ours.
    """
    dtypes = tuple([each.dtype for each in arguments if isinstance(each, Tensor)])
    compiled = kernel(function, (dtypes, scratch and scratch[1]))
    passed = [TensorPointer(each) if isinstance(each, Tensor) else each for each in arguments]
    unclaimed = TensorPointer(torch.zeros(1, dtype=torch.int64, device="cpu"))
    own = [
        [TensorPointer(torch.empty(scratch[0], dtype=scratch[1], device="cpu"))] if scratch else []
        for _ in range(threads)
    ]
    share(lambda: compiled(job, unclaimed, *own.pop(), *passed), threads)
