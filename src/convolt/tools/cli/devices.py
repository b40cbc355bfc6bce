"""The `--device` option."""

from typing import Annotated

import torch
from typer import Option

DeviceName = Annotated[str | None, Option(help="cpu, cuda or cuda:N; the GPU if there is one.")]


def find_device(name: str | None) -> torch.device:
    # Torch also counts the GPUs whose driver is too old for it.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(count)]
    if gpus and name in (None, "cuda"):
        name = gpus[0]
    if name not in (None, "cpu", *gpus):
        raise ValueError(
            f"--device {name} is not one of this machine's: {', '.join(['cpu', *gpus])}."
        )
    return torch.device(name or "cpu")
