"""Pointers, as in C: `pointer + cells` and `pointer[cell]`.

Unlike a Numba array, one takes a single register, wraps no negative index, and has any torch dtype.
"""

import operator
from typing import TYPE_CHECKING, Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from convolt.kernels.cpu.casts import cell_type


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype) -> None:
        self.cell_dtype = dtype
        super().__init__(f"Pointer({dtype})")

    if TYPE_CHECKING:

        def __add__(self, cells: int) -> "Pointer": ...
        def __getitem__(self, cell: int) -> Any: ...
        def __setitem__(self, cell: int, value: int) -> None: ...


def scalar_type(dtype: torch.dtype) -> Any:
    return getattr(types, str(dtype).removeprefix("torch."))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, cell_type(pointer.cell_dtype).as_pointer())


@intrinsic
def pointer_to(_: Any, address: Any, array: Any) -> Any:
    """A pointer to cells of the array's dtype."""
    pointer = Pointer(getattr(torch, array.dtype.name))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64, array), emit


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


@type_callable(operator.add)
def _type_of_sum(_: Any) -> Any:
    return lambda pointer, cells: pointer if isinstance(pointer, Pointer) else None


@type_callable(operator.getitem)
def _type_of_item(_: Any) -> Any:
    return lambda pointer, cell: (
        scalar_type(pointer.cell_dtype) if isinstance(pointer, Pointer) else None
    )


@type_callable(operator.setitem)
def _type_of_assignment(_: Any) -> Any:
    return lambda pointer, cell, value: types.void if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _add(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], [values[1]])


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
    return builder.load(builder.gep(values[0], [values[1]]))


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Integer)
def _set(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
    builder.store(values[2], builder.gep(values[0], [values[1]]))
