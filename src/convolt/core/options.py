"""The user's say in the choice of algorithm.

Options travel as text, such as `"vendor=False;algorithm='direct';"`, in which later entries win.
Text is what an operator's schema can hold, what `torch.compile` can guard on, and cheap to hash.
"""

import ast
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict, Unpack


@dataclass(frozen=True)
class Options:
    algorithm: str | None = None
    vendor: bool = True
    tune: bool = False
    workspace_limit: int | None = None
    exact_nonfinite: bool = False
    host_bound: bool = False  # not the user's: a call is so short that only its host time counts

    @classmethod
    @functools.lru_cache(maxsize=256)
    def parse(cls, text: str) -> "Options":
        entries = (entry.partition("=") for entry in text.split(";") if entry)
        return cls(**{name: ast.literal_eval(value) for name, _, value in entries})


class Changes(TypedDict, total=False):
    algorithm: str | None
    vendor: bool
    tune: bool
    workspace_limit: int | None
    exact_nonfinite: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.text = ""


HOST_BOUND = "host_bound=True;"

_NAMES = tuple(Changes.__annotations__)
_DEFAULTS = "".join(f"{field.name}={field.default!r};" for field in fields(Options))
# An operator that obeys `algorithm=` adds a function that lists its algorithms, and so loads them.
FORCIBLE: list[Callable[[], Iterable[str]]] = []
_thread = _Thread()
_process_text = ""
_process_lock = threading.Lock()


def current_options() -> str:
    return _process_text + _thread.text


def has_default_options() -> bool:
    return not (text := current_options()) or Options.parse(text) == Options()


@contextlib.contextmanager
def options(**changes: Unpack[Changes]) -> Iterator[None]:
    """Change options for this thread within a `with` block; those not named keep their values.

    A backward pass runs under the options of its forward call.

    Args:
        algorithm: Run every convolution with this algorithm, or fail. Default None: choose.
        vendor: Whether cuDNN or oneDNN may be chosen. Default True.
        tune: Time the ways to run each new kind of convolution, and keep the fastest right one in
            a cache on disk. Default False: choose by rules.
        workspace_limit: The most scratch memory for one pass, in bytes. Default None: no limit.
        exact_nonfinite: Rule out cuDNN, which may spread a NaN or Inf to results that do not
            depend on it. Our own kernels never do. Default False.
    """
    outer = _thread.text
    _thread.text = outer + _encode(changes)
    try:
        yield
    finally:
        _thread.text = outer


def run_under(text: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it under the options that an earlier `current_options` gave, and under no others."""
    if text == current_options():
        return function(*args, **kwargs)
    outer, _thread.text = _thread.text, _DEFAULTS + text
    try:
        return function(*args, **kwargs)
    finally:
        _thread.text = outer


def set_options(**changes: Unpack[Changes]) -> None:
    """Change options for the whole process. Those that an open `options` block names still win."""
    global _process_text
    with _process_lock:
        changed = Options.parse(_process_text + _encode(changes))
        _process_text = _encode({name: getattr(changed, name) for name in _NAMES})


def _encode(changes: Mapping[str, object]) -> str:
    text = ""
    for name, value in changes.items():
        _check(name, value)
        text += f"{name}={value!r};"
    return text


def _check(name: str, value: object) -> None:
    if name not in _NAMES:
        raise TypeError(f"{name}={value!r} is not an option; the options are {', '.join(_NAMES)}.")
    if name in ("vendor", "tune", "exact_nonfinite"):
        if type(value) is not bool:
            raise TypeError(f"{name}={value!r} must be True or False.")
    elif value is None:
        return
    elif name == "algorithm":
        known = [each for names in FORCIBLE for each in names()]
        if type(value) is not str or value not in known:
            raise ValueError(
                f"algorithm={value!r} is unknown; pass None or one of {', '.join(known)}."
            )
    elif type(value) is not int:
        raise TypeError(f"workspace_limit={value!r} must be an int, in bytes, or None.")
    elif value < 0:
        raise ValueError(f"workspace_limit={value} is negative; pass 0 or more bytes, or None.")
