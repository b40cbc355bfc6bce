"""Sends the convolutions in a subclass's own `forward` to our operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convolt.nn.routing import convolve

# (rank, transposed) by function. `torch.nn.functional` holds these same objects.
_CONVOLUTIONS: dict[Callable[..., Any], tuple[int, bool]] = {
    torch.conv1d: (1, False),
    torch.conv2d: (2, False),
    torch.conv3d: (3, False),
    torch.conv_transpose1d: (1, True),
    torch.conv_transpose2d: (2, True),
    torch.conv_transpose3d: (3, True),
}


class RedirectConvolutions(TorchFunctionMode):
    """While entered, this thread's calls of torch's convolution functions run ours instead.

    That reaches code which calls `F.conv2d` itself as well as code which calls `super().forward`.
    """

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _CONVOLUTIONS:
            return func(*args, **kwargs)
        rank, transposed = _CONVOLUTIONS[func]
        return convolve(rank, transposed, self.channels_last, *args, **kwargs)
