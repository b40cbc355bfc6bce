"""What all the filters share: kinds of array, complex numbers, and the result's dtype and place."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convolt.core.arguments import cached_by_settings, check_tensor
from convolt.core.dispatch import PLAIN_TYPES, records_derivatives
from convolt.core.foreign import run_on_others
from convolt.filters.problem import acc_dtype
from convolt.ndimage import passes, real
from convolt.ndimage.arguments import as_array, split_output
from convolt.ndimage.real import Linear

_MOST_LISTED_WEIGHTS = 2**12
_MOST_FILTERS = 128  # that are kept, since their windows may be long


class Filter(NamedTuple):
    """One term, or the root of the sum of the squares of several."""

    terms: Sequence[Linear]
    is_magnitude: bool = False
    conjugates: bool = False  # its weights
    together: real.Together | None = None  # gives the magnitude of a real input at once


# Takes the input's number of axes, and then a function's own arguments.
Reader = Callable[..., Filter]


def apply(
    read: Reader, settings: tuple[Any, ...], input: Any, output: Any, cval: Any, weights: Any = None
) -> Any:
    """With weights, the settings gain their shape and, if they are at hand, their values."""
    out, dtype = split_output(output)
    if weights is not None:
        values = _values_of(weights)
        settings = tuple(weights.shape), values, *settings
        weights = weights if values is None else None
    given = as_array(input), weights, out, read, settings, cval, dtype
    found = run_on_others(_on_tensors, ("input", "weights", "out"), given[:3], *given[3:])
    return _on_tensors(*given) if found is None else found


def _values_of(weights: Any) -> list[float] | None:
    """Unless they are complex, on a GPU, or seen by autograd or a tracer."""
    if type(weights) is np.ndarray:
        is_at_hand = weights.dtype.char in "?bBhHiIlLqQefd"
    else:
        is_plain = type(weights) in PLAIN_TYPES and passes.is_plain(weights)
        is_at_hand = is_plain and weights.is_cpu and not weights.is_complex()
    is_listed = is_at_hand and math.prod(weights.shape) <= _MOST_LISTED_WEIGHTS
    return weights.ravel().tolist() if is_listed else None


def _read(read: Reader, rank: int, settings: tuple[Any, ...]) -> Filter:
    return read(rank, *settings)


_cached = cached_by_settings(_read, _MOST_FILTERS)


def _on_tensors(
    x: Tensor, weights: Any, out: Tensor | None, read: Reader, settings: Any, cval: Any, dtype: Any
) -> Tensor:
    check_tensor("input", x)
    filter = (_read if is_dynamo_compiling() else _cached)(read, x.dim(), settings)
    is_complex = x.is_complex() or (weights is not None and weights.is_complex())
    if cval is None or isinstance(cval, (str, list, tuple)):
        raise TypeError(f"cval={cval!r} is not a number.")
    if (cval := complex(cval)).imag and not x.is_complex():
        error = ValueError if is_complex else TypeError
        raise error(f"cval={cval} is complex but input is not; pass a real one.")
    dtype = _result_dtype(x, out, dtype, is_complex)
    if weights is not None and filter.conjugates:
        weights = weights.conj().resolve_conj()

    x = real.in_c_order(x.resolve_conj() if is_complex else x)
    if x.numel() == 0:
        result = x.new_empty(x.shape, dtype=dtype)
    elif filter.together and not is_complex and (step := filter.together.step(x, cval.real, dtype)):
        result = step(x)
    elif is_complex or filter.is_magnitude:
        wide = acc_dtype(x.dtype.to_real(), dtype.to_real())
        terms = (_by_parts(term, x, weights, cval, wide) for term in filter.terms)
        total = _magnitude(terms) if filter.is_magnitude else next(terms)
        result = total.to(dtype) if is_complex else real.rounded(total, dtype)
    else:
        result = filter.terms[0](x, weights, cval.real, dtype)
    return result.contiguous() if out is None else out.copy_(result)


def _result_dtype(x: Tensor, out: Tensor | None, dtype: Any, is_complex: bool) -> Any:
    if out is not None:
        if out.shape != x.shape:
            raise RuntimeError(
                f"output has shape {tuple(out.shape)}; pass one of input's, {tuple(x.shape)}."
            )
        dtype = out.dtype
    if dtype is None:
        return acc_dtype(x.dtype.to_real(), torch.float32).to_complex() if is_complex else x.dtype
    if dtype.is_complex != is_complex:
        kind = "complex" if is_complex else "real"
        raise RuntimeError(f"output is {dtype}, but the result is {kind}; pass a {kind} dtype.")
    return dtype


def _by_parts(term: Linear, x: Tensor, weights: Any, cval: complex, dtype: torch.dtype) -> Tensor:
    if weights is not None and weights.is_complex():
        first, second = (_by_parts(term, x, w, cval, dtype) for w in (weights.real, weights.imag))
        if not x.is_complex():
            return torch.complex(first, second)
        return torch.complex(first.real - second.imag, first.imag + second.real)
    if not x.is_complex():
        return term(x, weights, cval.real, dtype)
    parts = (x.real, cval.real), (x.imag, cval.imag)
    return torch.complex(*[term(part, weights, value, dtype) for part, value in parts])


def _magnitude(terms: Iterator[Tensor]) -> Tensor:
    """The terms are new tensors. Writing to the first saves a CPU most of the time."""
    total = next(terms)
    if not records_derivatives(total):
        return functools.reduce(
            lambda s, term: s.addcmul_(term, term), terms, total.square_()
        ).sqrt_()
    squares = sum((term.square() for term in terms), total.square())
    is_flat = squares == 0  # where the root's gradient would be NaN
    return squares.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
