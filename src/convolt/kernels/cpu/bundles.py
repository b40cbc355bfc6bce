"""Vectors whose registers lie a gap apart in memory, such as one column of several rows."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convolt.kernels.cpu.casts import call_llvm, cell_type
from convolt.kernels.cpu.compiler import HAS_MASK_REGISTERS, REGISTER_BYTES
from convolt.kernels.cpu.vectors import broadcast, some_lanes

_INDEX = ir.IntType(32)


@intrinsic
def load_bundle(_: Any, pointer: Any, gap: Any, like: Any) -> Any:
    """Register `i` of a vector like the one given comes from `pointer + i * gap`."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        places = _places(builder, values[0], values[1], like)
        return _joined(builder, [builder.load(place, align=1) for place in places])

    return like(pointer, types.int64, like), emit


@intrinsic
def store_bundle(_: Any, pointer: Any, gap: Any, vector: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        places = _places(builder, values[0], values[1], vector)
        for place, register in zip(places, _split(builder, values[2], vector), strict=True):
            builder.store(register, place, align=1)

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def load_alternate(_: Any, pointer: Any, like: Any) -> Any:
    """Every second cell. Nothing past the last of them is read."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        halves = [builder.load(place, align=1) for place in _halves(builder, values[0], like)]
        cells = [cell + (cell >= like.lanes) for cell in range(0, 2 * like.lanes, 2)]
        return builder.shuffle_vector(*halves, ir.VectorType(_INDEX, like.lanes)(cells))

    return like(pointer, like), emit


@intrinsic
def store_alternate(_: Any, pointer: Any, vector: Any) -> Any:
    """To every second cell. Those between are written back, so no other thread may own them."""
    count = vector.lanes

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        places = _halves(builder, values[0], vector)
        halves = [builder.load(place, align=1) for place in places]
        for place, half, first in zip(places, halves, (0, count - 1), strict=True):
            cells = enumerate(range(first, first + count))
            chosen = [lane if cell % 2 else count + cell // 2 for lane, cell in cells]
            mixed = builder.shuffle_vector(half, values[1], ir.VectorType(_INDEX, count)(chosen))
            builder.store(mixed, place, align=1)

    return types.void(pointer, vector), emit


@intrinsic
def slid(_: Any, vector: Any, register: Any) -> Any:
    """Without its first register, and with another after its last."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return _joined(builder, [*_split(builder, values[0], vector)[1:], values[1]])

    return vector(vector, register), emit


@intrinsic
def add_products(_: Any, total: Any, left: Any, right: Any, real_lanes: Any) -> Any:
    """One register, plus the products of two vectors' registers in its first `real_lanes`."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        pairs = list(zip(*(_split(builder, value, left) for value in values[1:3]), strict=True))
        sums = values[0] if HAS_MASK_REGISTERS else builder.fmul(*pairs.pop(0))
        for pair in pairs:
            sums = call_llvm(builder, "fmuladd", *pair, sums)
        lanes = ir.VectorType(_INDEX, total.lanes)(list(range(total.lanes)))
        limit = broadcast(builder, builder.trunc(values[3], _INDEX), total.lanes)
        is_real = builder.icmp_signed("<", lanes, limit)
        if HAS_MASK_REGISTERS:
            return builder.select(is_real, sums, values[0])
        # LLVM would turn that choice into AVX's masked store, which takes a dozen clocks on Zen.
        return builder.fadd(values[0], builder.select(is_real, sums, sums.type(None)))

    return total(total, left, right, types.int64), emit


def _width(vector: Any) -> int:
    return int(REGISTER_BYTES // vector.cell_dtype.itemsize)


def _places(builder: ir.IRBuilder, pointer: Any, gap: Any, vector: Any) -> list[ir.Value]:
    register = ir.VectorType(cell_type(vector.cell_dtype), _width(vector)).as_pointer()
    offsets = [builder.mul(gap, gap.type(i)) for i in range(vector.lanes // _width(vector))]
    return [builder.bitcast(builder.gep(pointer, [offset]), register) for offset in offsets]


def _halves(builder: ir.IRBuilder, pointer: Any, vector: Any) -> list[ir.Value]:
    """The places of two vectors that share one cell."""
    whole = ir.VectorType(cell_type(vector.cell_dtype), vector.lanes).as_pointer()
    return [
        builder.bitcast(builder.gep(pointer, [_INDEX(n)]), whole) for n in (0, vector.lanes - 1)
    ]


def _split(builder: ir.IRBuilder, value: ir.Value, vector: Any) -> list[ir.Value]:
    width = _width(vector)
    return [some_lanes(builder, value, first, width) for first in range(0, vector.lanes, width)]


def _joined(builder: ir.IRBuilder, registers: list[ir.Value]) -> ir.Value:
    """Of a power of two of registers. LLVM takes them apart again at no cost."""
    while len(registers) > 1:
        count = 2 * registers[0].type.count
        both = ir.VectorType(_INDEX, count)(list(range(count)))
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [builder.shuffle_vector(low, high, both) for low, high in pairs]
    return registers[0]
