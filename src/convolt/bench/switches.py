"""Changing something global, such as one of torch's switches, for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def switched(backend: object, name: str, value: object) -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves the other switches as they are."""
    previous = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, previous)
