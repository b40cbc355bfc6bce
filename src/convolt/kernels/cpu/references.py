"""Named tuples passed by reference. Numba would copy every field at every call."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model


class _Reference(types.Type):  # type: ignore[misc]
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")


@intrinsic
def by_reference(_: Any, record: Any) -> Any:
    """The same fields, read-only, until the calling function returns."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return cgutils.alloca_once_value(builder, values[0])

    return _Reference(record)(record), emit


@register_model(_Reference)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _Reference) -> None:
        super().__init__(
            manager, reference, manager[reference.record].get_value_type().as_pointer()
        )


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        field = reference.record[reference.record.fields.index(name)]
        return _Reference(field) if isinstance(field, types.NamedTuple) else field


@lower_getattr_generic(_Reference)
def _get_field(_: Any, builder: ir.IRBuilder, reference: _Reference, value: Any, name: str) -> Any:
    index = reference.record.fields.index(name)
    field = cgutils.gep_inbounds(builder, value, 0, index)
    return field if isinstance(reference.record[index], types.NamedTuple) else builder.load(field)
