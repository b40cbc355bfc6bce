"""Pointers, as in C: `pointer + offset` and `pointer[index]`, and references to records.

Unlike a Numba array, a pointer takes one register, wraps no negative index, and has any dtype.
"""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    type_callable,
)

from convolt.device.cpu.casts import element_type, item_type
from convolt.device.cpu.compiler import Dtypes, held_as, operation


@held_as(lambda pointer: element_type(pointer.element_dtype).as_pointer())
class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype) -> None:
        self.element_dtype = dtype
        super().__init__(f"Pointer({dtype})")

    if TYPE_CHECKING:

        def __add__(self, offset: int) -> "Pointer": ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: float) -> None: ...


@type_callable(operator.add)
def _type_of_sum(_: Any) -> Any:
    return lambda pointer, offset: pointer if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _add(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], [values[1]])


@type_callable(operator.getitem)
def _type_of_item(_: Any) -> Any:
    return lambda pointer, index: (
        item_type(pointer.element_dtype) if isinstance(pointer, Pointer) else None
    )


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
    return builder.load(builder.gep(values[0], [values[1]]))


@type_callable(operator.setitem)
def _type_of_assignment(_: Any) -> Any:
    return lambda pointer, index, value: types.void if isinstance(pointer, Pointer) else None


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    pointer, _, number = signature.args
    item = context.cast(builder, values[2], number, item_type(pointer.element_dtype))
    builder.store(item, builder.gep(values[0], [values[1]]))


@intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> Any:
    """To elements of a NumPy dtype, or to those of another pointer."""
    pointer = like if isinstance(like, Pointer) else Pointer(getattr(torch, like.dtype.name))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64, like), emit


@operation(returns=types.int64)
def address_of(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, ir.IntType(64))


@operation(returns=types.int64)
def distance(builder: ir.IRBuilder, start: ir.Value, end: ir.Value, *, dtypes: Dtypes) -> ir.Value:
    """In elements, from one pointer to another."""
    addresses = [builder.ptrtoint(each, ir.IntType(64)) for each in (end, start)]
    return builder.sdiv(builder.sub(*addresses), ir.IntType(64)(dtypes[0].itemsize))


@operation()
def clear(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value, *, dtypes: Dtypes) -> None:
    """Write zeros by the system's `memset`, which need not read the lines first."""
    cgutils.memset(builder, pointer, builder.mul(count, count.type(dtypes[0].itemsize)), 0)


@operation()
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start to load a cache line. It need not be mapped."""
    for_reading, in_every_level, as_data = map(cgutils.int32_t, (0, 3, 1))
    arguments = builder.inttoptr(address, cgutils.voidptr_t), for_reading, in_every_level, as_data
    kind = _procedure(arguments)
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments
    )


@operation()
def call(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> None:
    """Call a compiled callback on a tuple. Nothing checks its types."""
    call_address(builder, address, cgutils.unpack_tuple(builder, arguments))


def call_address(builder: ir.IRBuilder, address: ir.Value, arguments: Sequence[ir.Value]) -> None:
    """For the code of operations: call a function that returns nothing."""
    builder.call(builder.inttoptr(address, _procedure(arguments).as_pointer()), arguments)


def _procedure(arguments: Sequence[ir.Value]) -> ir.FunctionType:
    return ir.FunctionType(ir.VoidType(), [each.type for each in arguments])


@held_as(lambda reference: default_manager[reference.record].get_value_type().as_pointer())
class _Reference(types.Type):  # type: ignore[misc]
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")


@intrinsic
def by_reference(_: Any, record: Any) -> Any:
    """A named tuple's fields, read-only, until the calling function returns.

    A call passes the reference in one register, where it would copy each field of the tuple.
    """
    signature = _Reference(record)(record)
    return signature, lambda _, builder, __, values: cgutils.alloca_once_value(builder, *values)


@infer_getattr
class _ReferenceFields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        field = reference.record[reference.record.fields.index(name)]
        return _Reference(field) if isinstance(field, types.NamedTuple) else field


@lower_getattr_generic(_Reference)
def _get_field(_: Any, builder: ir.IRBuilder, reference: _Reference, value: Any, name: str) -> Any:
    index = reference.record.fields.index(name)
    field = cgutils.gep_inbounds(builder, value, 0, index)
    return field if isinstance(reference.record[index], types.NamedTuple) else builder.load(field)
