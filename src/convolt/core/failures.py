"""Kernels that cannot be compiled or loaded."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator

_MOST_CHARACTERS = 600  # of a cause; a compiler may quote the whole kernel

_reported: set[str] = set()


class KernelError(RuntimeError):
    """Raised before the kernel's program has launched anything. It holds only text."""

    def __init__(self, step: str, cause: str) -> None:
        super().__init__(step, cause)
        self.step, self.cause = step, cause

    def __str__(self) -> str:
        return f"convolt could not {self.step}: {self.cause}"

    def warn_once(self) -> None:
        """One cause tends to break every kernel, and its first line names it."""
        kind = self.cause.partition("\n")[0]
        if kind not in _reported:
            _reported.add(kind)
            text = textwrap.shorten(str(self), _MOST_CHARACTERS)
            warnings.warn(f"{text}\nThe calls that need it run on torch.", stacklevel=1)


@contextlib.contextmanager
def attempting(step: str) -> Iterator[None]:
    """Turn whatever a compiler or a driver raises into a `KernelError`."""
    try:
        yield
    except KernelError:
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        raise KernelError(step, f"{type(root).__name__}: {root}") from error
