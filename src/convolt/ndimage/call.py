"""What all the filters share: kinds of array, complex numbers, and the result's dtype and place."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.core.foreign import run_on_others
from convolt.filters.problem import acc_dtype
from convolt.ndimage import real
from convolt.ndimage.arguments import split_output
from convolt.ndimage.real import Line

# Takes the input, the weights or None, `cval` and the result's dtype, all of them real.
Linear = Callable[[Tensor, Any, float, torch.dtype], Tensor]


class Filter(NamedTuple):
    """The sum of its terms, or the root of the sum of their squares."""

    terms: Sequence[Linear]
    is_magnitude: bool = False
    conjugates: bool = False  # its weights


def along(lines: Sequence[Line]) -> Linear:
    return lambda x, _, cval, dtype: real.separable(x, lines, cval, dtype)


def apply(filter: Filter, input: Any, output: Any, cval: Any, weights: Any = None) -> Any:
    out, dtype = split_output(output)
    operands, settings = (input, weights, out), (filter, cval, dtype)
    found = run_on_others(_on_tensors, ("input", "weights", "out"), operands, *settings)
    return _on_tensors(*operands, *settings) if found is None else found


def _on_tensors(
    x: Tensor, weights: Any, out: Tensor | None, filter: Filter, cval: Any, dtype: Any
) -> Tensor:
    is_complex = x.is_complex() or (weights is not None and weights.is_complex())
    if (cval := complex(cval)).imag and not x.is_complex():
        error = ValueError if is_complex else TypeError
        raise error(f"cval={cval} is complex but input is not; pass a real one.")
    dtype = _result_dtype(x, out, dtype, is_complex)
    if weights is not None and filter.conjugates:
        weights = weights.conj().resolve_conj()

    x = real.in_c_order(x.resolve_conj())
    if x.numel() == 0:
        result = x.new_empty(x.shape, dtype=dtype)
    elif is_complex or filter.is_magnitude or len(filter.terms) > 1:
        wide = acc_dtype(x.dtype.to_real(), dtype.to_real())
        run = _by_parts if is_complex else _on_reals
        total = _combined(
            (run(t, x, weights, cval, wide) for t in filter.terms), filter.is_magnitude
        )
        result = total.to(dtype) if is_complex else real.rounded(total, dtype)
    else:
        result = _on_reals(filter.terms[0], x, weights, cval, dtype)
    return result.contiguous() if out is None else out.copy_(result)


def _result_dtype(x: Tensor, out: Tensor | None, dtype: Any, is_complex: bool) -> Any:
    if out is not None:
        if out.shape != x.shape:
            raise RuntimeError(
                f"output has shape {tuple(out.shape)}; pass one of input's, {tuple(x.shape)}."
            )
        dtype = out.dtype
    if dtype is None:
        wide = acc_dtype(x.dtype.to_real(), torch.float32)
        return wide.to_complex() if is_complex else x.dtype
    if dtype.is_complex != is_complex:
        kind = "complex" if is_complex else "real"
        raise RuntimeError(f"output is {dtype}, but the result is {kind}; pass a {kind} dtype.")
    return dtype


def _on_reals(term: Linear, x: Tensor, weights: Any, cval: complex, dtype: torch.dtype) -> Tensor:
    return term(x, weights, cval.real, dtype)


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


def _combined(terms: Iterator[Tensor], is_magnitude: bool) -> Tensor:
    """The terms are new tensors. Writing to the first saves a CPU most of the time."""
    total = next(terms)
    if not is_magnitude:
        return functools.reduce(Tensor.add if total.requires_grad else Tensor.add_, terms, total)
    if not total.requires_grad:
        return functools.reduce(
            lambda s, term: s.addcmul_(term, term), terms, total.square_()
        ).sqrt_()
    squares = sum((term.square() for term in terms), total.square())
    is_flat = squares == 0  # where the root's gradient would be NaN
    return squares.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
