"""Remembering what a call's settings mean, by their exact values and types.

The settings themselves cannot be the key. A tensor hashes by identity and may change, a list has no
hash, and 2.0 and True equal ints that are valid where they are not.
"""

import contextlib
import functools
import marshal
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from convolt.functional.arguments import is_bool
from convolt.planning.cache import CAPACITY
from convolt.runtime.foreign import is_masked

Result = TypeVar("Result")

_FORMAT = 2  # later ones also encode which objects are shared, so equal settings could differ
_REFUSED: Any = object()


def cached_by_settings(read: Callable[..., Result]) -> Callable[..., Result]:
    """`read`, with a cache. Its last argument holds a caller's settings; the others are hashable.

    The key is marshal's encoding, which tells types apart several times faster than a loop would.
    """

    @functools.lru_cache(maxsize=CAPACITY)
    def by_encoding(known: tuple[Any, ...], encoded: bytes) -> Result:
        settings = frozen(marshal.loads(encoded))
        if (with_tuples := marshal.dumps(settings, _FORMAT)) != encoded:
            return by_encoding(known, with_tuples)  # one result, since plans go by its identity
        try:
            return read(*known, settings)
        except (TypeError, ValueError):  # also for NumPy's integers, which come back as bytes
            return _REFUSED  # type: ignore[no-any-return]

    def cached(*args: Any) -> Result:
        try:
            result = by_encoding(args[:-1], marshal.dumps(args[-1], _FORMAT))
            if result is not _REFUSED:
                return result
        except ValueError:  # not a built-in type
            pass
        with contextlib.suppress(ValueError):
            result = by_encoding(args[:-1], marshal.dumps(frozen(args[-1]), _FORMAT))
            if result is not _REFUSED:
                return result
        return read(*args)  # so that the error quotes what the caller passed

    return cached


def frozen(value: Any) -> Any:
    """Its present value in built-in tuples, ints and strings. Anything else is left as it is."""
    if isinstance(value, (tuple, list)):
        return tuple(map(frozen, value))
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__index__") and not is_bool(value) and not is_masked(value):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    return value
