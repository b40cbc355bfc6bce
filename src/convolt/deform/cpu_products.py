"""Products of small matrices, as callbacks that run on the calling thread.

A kernel can so multiply a block while it is in the cache, and no sum depends on the number of
threads. Torch's products would wake its own threads, which then spin beside ours.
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

_TILE_ROWS = 6
_TILE_REGISTERS = REGISTERS // 8  # in a row, so that the sums take three quarters of them all
_TERMS_AT_ONCE = 128  # so that the right operand of a column of tiles stays in the cache

_Rows = tuple[Pointer, int]  # the first cell, and the pitch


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
def multiply_cells(
    address: int, target: _Rows, left: _Rows, right: _Rows, shape: tuple[int, int], adds: bool
) -> None:
    """Call the `cell_product` that is compiled at an address."""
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

    Layout: rows are a pitch apart. Their cells are neighbours, or `left_step` apart in `left`.
    Fast because: a tile's sums stay in registers, and each load serves a row or a column of it.
    """
    register = zeros(target, 1)
    for first in range(0, terms, _TERMS_AT_ONCE):
        product = _Product(
            target,
            target_pitch,
            left + first * left_step,
            left_pitch,
            right + first * right_pitch,
            right_pitch,
            rows,
            columns,
            adds != 0 or first > 0,
        )
        count = min(_TERMS_AT_ONCE, terms - first)
        done = _tiles(product, count, left_step, 0, zeros(target, _TILE_REGISTERS))
        done = _tiles(product, count, left_step, done, zeros(target, 2))
        done = _tiles(product, count, left_step, done, register)
        done = _tiles(product, count, left_step, done, half_zeros(register))
        done = _tiles(product, count, left_step, done, half_zeros(half_zeros(register)))
        _tiles(product, count, left_step, done, zeros(target, 0))


def cell_product(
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
    done = _cells(product, 0, register)
    done = _cells(product, done, half_zeros(half_zeros(register)))
    _cells(product, done, zeros(target, 0))


@inlined
def _tiles(product: _Product, terms: int, left_step: int, column: int, zero: Vector) -> int:
    """Fill as many columns as whole vectors cover, and return the next."""
    last, pitch = product.rows - 1, product.left_pitch
    while column + lanes(zero) <= product.columns:
        for row in range(0, product.rows, _TILE_ROWS):
            # Rows past the end repeat the last, and are not stored.
            left0 = product.left + row * pitch
            left1 = product.left + min(row + 1, last) * pitch
            left2 = product.left + min(row + 2, last) * pitch
            left3 = product.left + min(row + 3, last) * pitch
            left4 = product.left + min(row + 4, last) * pitch
            left5 = product.left + min(row + 5, last) * pitch
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
            for term in range(terms):
                right = load(product.right + (term * product.right_pitch + column), zero)
                cell = term * left_step
                sum0 = multiply_add(right, left0[cell], sum0)
                sum1 = multiply_add(right, left1[cell], sum1)
                sum2 = multiply_add(right, left2[cell], sum2)
                sum3 = multiply_add(right, left3[cell], sum3)
                sum4 = multiply_add(right, left4[cell], sum4)
                sum5 = multiply_add(right, left5[cell], sum5)
            _put(product, row, column, sum0)
            _put(product, row + 1, column, sum1)
            _put(product, row + 2, column, sum2)
            _put(product, row + 3, column, sum3)
            _put(product, row + 4, column, sum4)
            _put(product, row + 5, column, sum5)
        column += lanes(zero)
    return column


@inlined
def _cells(product: _Product, column: int, zero: Vector) -> int:
    """Fill as many columns as whole vectors cover, and return the next."""
    while column + lanes(zero) <= product.columns:
        total = zero
        for row in range(product.rows):
            left = load(product.left + (row * product.left_pitch + column), zero)
            right = load(product.right + (row * product.right_pitch + column), zero)
            if product.target_pitch:
                _put(product, row, column, add_product(left, right, zero))
            else:
                total = add_product(left, right, total)
        if not product.target_pitch:
            _put(product, 0, column, total)
        column += lanes(zero)
    return column


@inlined
def _put(product: _Product, row: int, column: int, sums: Vector) -> None:
    if row < product.rows:
        place = product.target + (row * product.target_pitch + column)
        store(place, add(load(place, sums), sums) if product.adds else sums)
