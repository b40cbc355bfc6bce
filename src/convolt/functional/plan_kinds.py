"""What the tensors that a plan runs on must share with those that it was made for."""

from typing import NamedTuple

import torch
from torch import Tensor

from convolt.runtime.foreign import to_tensors

NOT_PLAIN = "plan needs plain tensors; call it outside tracing and transforms."


class Kind(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def text(self) -> str:
        return f"{tuple(self.shape)}, {self.dtype} on {self.device}"


def kind_of(tensor: Tensor) -> Kind:
    return Kind(tensor.shape, tensor.dtype, tensor.device)


def check_kind(name: str, value: object, kind: Kind) -> None:
    """What is no array at all is left for the call to refuse."""
    tensor = value if isinstance(value, Tensor) else to_tensors(name, value)
    if isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype, tensor.device) != kind:
        raise ValueError(
            f"{name} is {kind_of(tensor).text()} but the plan was made for {kind.text()}; "
            "make another plan, or call the function itself."
        )
