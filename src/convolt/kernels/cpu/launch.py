"""Running a kernel on tensors, with several threads."""

from collections.abc import Callable, Sequence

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
    scratch: Sequence[tuple[int, torch.dtype]] = (),
) -> None:
    """Each thread calls `function(job, unclaimed, *scratch, *arguments)`; tensors become pointers.

    `unclaimed` is an int64 that starts at zero. `scratch` gives the cells and dtypes of a thread's
    own memory. Kernels clear that themselves: torch would wake its threads, which spin beside ours.
    """
    dtypes = [each.dtype for each in arguments if isinstance(each, Tensor)]
    compiled = kernel(function, (*dtypes, *[dtype for _, dtype in scratch]))
    passed = [TensorPointer(each) if isinstance(each, Tensor) else each for each in arguments]
    unclaimed = TensorPointer(torch.zeros(1, dtype=torch.int64, device="cpu"))
    own = [
        [TensorPointer(torch.empty(cells, dtype=dtype, device="cpu")) for cells, dtype in scratch]
        for _ in range(threads)
    ]
    share(lambda: compiled(job, unclaimed, *own.pop(), *passed), threads)
