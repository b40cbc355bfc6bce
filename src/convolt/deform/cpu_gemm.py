"""Small GEMMs and elementwise products, as callbacks that run on the calling thread.

So a kernel multiplies a block while it is in the cache, and no sum depends on the number of
threads. Torch's `matmul` would wake its own threads, which then spin beside ours.
"""

from typing import NamedTuple

from convolt.device.cpu.compiler import REGISTERS, inlined
from convolt.device.cpu.pointers import Pointer, call
from convolt.device.cpu.vectors import (
    Vector,
    add,
    add_product,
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
    adds: bool  # to what the target holds


@inlined
def multiply_matrices(
    address: int,
    target: _Rows,
    left: _Rows,
    right: _Rows,
    shape: tuple[int, int],
    adds: bool,
    terms: int,
    left_step: int,
) -> None:
    """Call the `matrix_product` that is compiled at an address."""
    settings = 1 if adds else 0, terms, left_step
    call(address, target + left + right + shape + settings)


@inlined
def multiply_elements(
    address: int, target: _Rows, left: _Rows, right: _Rows, shape: tuple[int, int], adds: bool
) -> None:
    """Call the `elementwise_product` that is compiled at an address."""
    settings = (1 if adds else 0,)
    call(address, target + left + right + shape + settings)


def matrix_product(
    target: Pointer,
    target_pitch: int,
    left: Pointer,
    left_pitch: int,
    right: Pointer,
    right_pitch: int,
    rows: int,
    columns: int,
    adds: int,
    terms: int,
    left_step: int,
) -> None:
    """`target[row, column]` gets the sum of `left[row, term] * right[term, column]`.

    Layout: rows are a pitch apart. Their elements are adjacent, or `left_step` apart in `left`.
    Fast because: a tile accumulates in registers, and each load serves a row or a column of it.
    """
    register = zeros(target, 1)
    for first in range(0, terms, _BLOCK_K):
        lefts = left + first * left_step, left_pitch
        rights = right + first * right_pitch, right_pitch
        accumulates = adds != 0 or first > 0
        product = _Product(target, target_pitch, *lefts, *rights, rows, columns, accumulates)
        count = min(_BLOCK_K, terms - first)
        done = _tiles(product, count, left_step, 0, zeros(target, _TILE_REGISTERS))
        done = _tiles(product, count, left_step, done, zeros(target, 2))
        done = _tiles(product, count, left_step, done, register)
        done = _tiles(product, count, left_step, done, half_zeros(register))
        done = _tiles(product, count, left_step, done, half_zeros(half_zeros(register)))
        _tiles(product, count, left_step, done, zeros(target, 0))


def elementwise_product(
    target: Pointer,
    target_pitch: int,
    left: Pointer,
    left_pitch: int,
    right: Pointer,
    right_pitch: int,
    rows: int,
    columns: int,
    adds: int,
) -> None:
    """`target[row, column]` gets `left[row, column] * right[row, column]`.

    A pitch of 0 repeats an operand's row, or sums all rows into the target's.
    """
    product = _Product(
        target, target_pitch, left, left_pitch, right, right_pitch, rows, columns, adds != 0
    )
    register = zeros(target, 1)
    done = _elements(product, 0, register)
    done = _elements(product, done, half_zeros(half_zeros(register)))
    _elements(product, done, zeros(target, 0))


@inlined
def _tiles(product: _Product, terms: int, left_step: int, column: int, zero: Vector) -> int:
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
            for term in range(terms):
                right = load(product.right + (term * product.right_pitch + column), zero)
                index = term * left_step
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
                _put(product, row, column, add_product(left, right, zero))
            else:
                acc = add_product(left, right, acc)
        if not product.target_pitch:
            _put(product, 0, column, acc)
        column += lanes(zero)
    return column


@inlined
def _put(product: _Product, row: int, column: int, acc: Vector) -> None:
    if row < product.rows:
        place = product.target + (row * product.target_pitch + column)
        store(place, add(load(place, acc), acc) if product.adds else acc)
