"""Small GEMMs and elementwise products, as callbacks that run on the calling thread.

So a kernel multiplies a block while it is in the cache, and no sum depends on the number of
threads. Torch's `matmul` would wake its own threads, which then spin beside ours.
"""

import functools
from typing import Any, NamedTuple

import torch
from numba import types

from convolt.device.cpu.compiler import REGISTERS, callback, inlined
from convolt.device.cpu.pointers import Pointer, call
from convolt.device.cpu.vectors import (
    Vector,
    add,
    half_zeros,
    lanes,
    load,
    multiply_add,
    store,
    zeros,
)

_BLOCK_M = 6  # rows of a tile
_TILE_REGISTERS = REGISTERS // 8  # in a row, so that accumulators take three quarters of them all
_BLOCK_K = 128  # terms at once, so that the right operand of a column of tiles stays in the cache

_Rows = tuple[Pointer, int]  # the first element, and the pitch


class _Product(NamedTuple):
    target: Pointer
    target_pitch: int
    left: Pointer
    left_pitch: int
    right: Pointer
    right_pitch: int
    rows: int
    columns: int
    adds: int  # whether to what the target holds
    terms: int  # only a `matrix_product` has these two
    left_step: int


@functools.cache
def compiled(dtype: torch.dtype, is_elementwise: bool) -> Any:
    fields = [Pointer(dtype), types.int64] * 3 + [types.int64] * 5
    function = elementwise_product if is_elementwise else matrix_product
    return callback(function, types.NamedTuple(fields, _Product))


@inlined
def multiply(
    address: int,
    target: _Rows,
    left: _Rows,
    right: _Rows,
    shape: tuple[int, int],
    adds: bool,
    terms: int = 1,
    left_step: int = 1,
) -> None:
    """Call the product that is `compiled` at an address."""
    call(address, (_Product(*target, *left, *right, *shape, int(adds), terms, left_step),))


def matrix_product(whole: _Product) -> None:
    """`target[row, column]` gets the sum of `left[row, term] * right[term, column]`.

    Layout: rows are a pitch apart. Their elements are adjacent, or `left_step` apart in `left`.
    Fast because: a tile accumulates in registers, and each load serves a row or a column of it.
    """
    target, shape = whole.target, (whole.rows, whole.columns)
    register = zeros(target, 1)
    for first in range(0, whole.terms, _BLOCK_K):
        left = whole.left + first * whole.left_step, whole.left_pitch
        right = whole.right + first * whole.right_pitch, whole.right_pitch
        settings = whole.adds or first, min(_BLOCK_K, whole.terms - first), whole.left_step
        product = _Product(target, whole.target_pitch, *left, *right, *shape, *settings)
        done = _tiles(product, 0, zeros(target, _TILE_REGISTERS))
        done = _tiles(product, done, zeros(target, 2))
        done = _tiles(product, done, register)
        done = _tiles(product, done, half_zeros(register))
        done = _tiles(product, done, half_zeros(half_zeros(register)))
        _tiles(product, done, zeros(target, 0))


def elementwise_product(product: _Product) -> None:
    """`target[row, column]` gets `left[row, column] * right[row, column]`.

    A pitch of 0 repeats an operand's row, or sums all rows into the target's.
    """
    register = zeros(product.target, 1)
    done = _elements(product, 0, register)
    done = _elements(product, done, half_zeros(half_zeros(register)))
    _elements(product, done, zeros(product.target, 0))


@inlined
def _tiles(product: _Product, column: int, zero: Vector) -> int:
    """Fill as many columns as whole vectors cover, and return the next."""
    last, pitch = product.rows - 1, product.left_pitch
    while column + lanes(zero) <= product.columns:
        for row in range(0, product.rows, _BLOCK_M):
            # Rows past the end repeat the last, and are not stored.
            left0 = product.left + row * pitch
            left1 = product.left + min(row + 1, last) * pitch
            left2 = product.left + min(row + 2, last) * pitch
            left3 = product.left + min(row + 3, last) * pitch
            left4 = product.left + min(row + 4, last) * pitch
            left5 = product.left + min(row + 5, last) * pitch
            acc0 = acc1 = acc2 = acc3 = acc4 = acc5 = zero
            for term in range(product.terms):
                right = load(product.right + (term * product.right_pitch + column), zero)
                index = term * product.left_step
                acc0 = multiply_add(right, left0[index], acc0)
                acc1 = multiply_add(right, left1[index], acc1)
                acc2 = multiply_add(right, left2[index], acc2)
                acc3 = multiply_add(right, left3[index], acc3)
                acc4 = multiply_add(right, left4[index], acc4)
                acc5 = multiply_add(right, left5[index], acc5)
            _put(product, row, column, acc0)
            _put(product, row + 1, column, acc1)
            _put(product, row + 2, column, acc2)
            _put(product, row + 3, column, acc3)
            _put(product, row + 4, column, acc4)
            _put(product, row + 5, column, acc5)
        column += lanes(zero)
    return column


@inlined
def _elements(product: _Product, column: int, zero: Vector) -> int:
    """Fill as many columns as whole vectors cover, and return the next."""
    while column + lanes(zero) <= product.columns:
        acc = zero
        for row in range(product.rows):
            left = load(product.left + (row * product.left_pitch + column), zero)
            right = load(product.right + (row * product.right_pitch + column), zero)
            if product.target_pitch:
                _put(product, row, column, multiply_add(left, right, zero))
            else:
                acc = multiply_add(left, right, acc)
        if not product.target_pitch:
            _put(product, 0, column, acc)
        column += lanes(zero)
    return column


@inlined
def _put(product: _Product, row: int, column: int, acc: Vector) -> None:
    if row < product.rows:
        place = product.target + (row * product.target_pitch + column)
        store(place, add(load(place, acc), acc) if product.adds else acc)
