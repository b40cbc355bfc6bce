"""Pointers, as in C: `pointer + offset` and `pointer[index]`, and references to records.

Unlike a Numba array, a pointer takes one register, wraps no negative index, and has any dtype.
"""

import operator
from typing import TYPE_CHECKING, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from convolt.device.cpu.casts import element_type, item_type


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype) -> None:
        self.element_dtype = dtype
        super().__init__(f"Pointer({dtype})")

    if TYPE_CHECKING:

        def __add__(self, offset: int) -> "Pointer": ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: int) -> None: ...


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, element_type(pointer.element_dtype).as_pointer())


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


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Integer)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    pointer, _, integer = signature.args
    item = context.cast(builder, values[2], integer, item_type(pointer.element_dtype))
    builder.store(item, builder.gep(values[0], [values[1]]))


@intrinsic
def pointer_to(_: Any, address: Any, numpy_dtype: Any) -> Any:
    pointer = Pointer(getattr(torch, numpy_dtype.dtype.name))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64, numpy_dtype), emit


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(values[0], ir.IntType(64))

    return types.int64(pointer), emit


@intrinsic
def clear(_: Any, pointer: Any, count: Any) -> Any:
    """Write zeros by the system's `memset`, which need not read the lines first."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        size = builder.mul(values[1], ir.IntType(64)(pointer.element_dtype.itemsize))
        cgutils.memset(builder, values[0], size, 0)

    return types.void(pointer, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to load a cache line. It need not be mapped."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        line = builder.inttoptr(values[0], cgutils.voidptr_t)
        for_reading, in_every_level, as_data = map(cgutils.int32_t, (0, 3, 1))
        arguments = line, for_reading, in_every_level, as_data
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(types.int64), emit


@intrinsic
def claim(_: Any, counter: Any, count: Any) -> Any:
    """Add to an int64 that threads share, and return what it held."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", *values, "monotonic")

    return types.int64(counter, types.int64), emit


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a compiled callback on a tuple of pointers and int64s."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        items = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        function = ir.FunctionType(ir.VoidType(), [item.type for item in items])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), items)

    return types.void(types.int64, arguments), emit


class _Reference(types.Type):  # type: ignore[misc]
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")


@register_model(_Reference)
class _ReferenceModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _Reference) -> None:
        record = manager[reference.record].get_value_type()
        super().__init__(manager, reference, record.as_pointer())


@intrinsic
def by_reference(_: Any, record: Any) -> Any:
    """A named tuple's fields, read-only, until the calling function returns.

    A call passes the reference in one register, where it would copy each field of the tuple.
    """

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return cgutils.alloca_once_value(builder, values[0])

    return _Reference(record)(record), emit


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
