"""What happens when a kernel cannot be compiled or loaded, for every operator.

with fallback:
    return by_kernels()
return by_torch()
"""

import functools

from convolt.planning.options import Options, current_options
from convolt.runtime.failures import KernelError


def allow_torch(failure: KernelError, options: str) -> None:
    """Warn once; or raise the failure, if the options insist on our kernels."""
    if _insists(options):
        raise failure
    failure.warn_once()


@functools.lru_cache(maxsize=256)
def _insists(options: str) -> bool:
    parsed = Options.parse(options)
    return not parsed.vendor or parsed.algorithm not in (None, "vendor")


class Fallback:
    def __init__(self, options: str | None = None) -> None:
        self._options = options  # by default, those in force

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        if not isinstance(error, KernelError):
            return False
        allow_torch(error, current_options() if self._options is None else self._options)
        return True


fallback = Fallback()
