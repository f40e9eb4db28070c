"""Typed pointers for kernels. A kernel is compiled once for each combination of element types in its arguments.

In a kernel, `pointer + n` advances by n elements, and `pointer[n]` loads or stores one. A 16-bit float is accessed
as its raw bits.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, overload, register_model, typeof_impl

Pointer = Any  # an `Address` in Python, and a raw pointer in a kernel

SCALAR_TYPES: dict[str, Any] = {
    "float32": types.float32,
    "float64": types.float64,
    "float16": types.int16,
    "bfloat16": types.int16,
    "int8": types.int8,
    "int16": types.int16,
    "int32": types.int32,
    "int64": types.int64,
    # The packed KV formats have several elements in each int16.
    "int4": types.int16,
    "k8v4": types.int16,
}
BYTE = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

# Numba's annotations omit these options, and include a typing context that an intrinsic's callers don't pass.
_njit: Any = numba.njit
intrinsic: Any = numba.extending.intrinsic
JIT_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}

#: Decorators for functions that only kernels can call.
jit_function = _njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **JIT_OPTIONS)
jit_inline = _njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **JIT_OPTIONS)


@dataclass(frozen=True)
class Address:
    """A pointer on the host. A null one can pass an element type to a kernel."""

    value: int
    element: str


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"{element}*")


def get_element_bytes(element: str) -> int:
    return int(SCALAR_TYPES[element].bitwidth) // 8


@typeof_impl.register(Address)
def _get_address_type(address: Address, context: Any) -> PointerType:
    return PointerType(address.element)


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        super().__init__(manager, pointer_type, BYTE.as_pointer())


def define_intrinsic(result_type: Any, argument_types: Any, emit: Callable[..., Any]) -> Any:
    """Return the signature and the code generator of an intrinsic whose body is `emit(builder, *values)`."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result_type is types.void else value

    return result_type(*argument_types), generate_code


def widen_integer_types(*argument_types: Any) -> list[Any]:
    """Return `argument_types` with every integer type replaced by int64."""
    return [types.int64 if isinstance(argument, types.Integer) else argument for argument in argument_types]


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *values: ir.Value) -> Any:
    signature = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_pointer_cast(builder: ir.IRBuilder, pointer: ir.Value, pointee: ir.Type) -> ir.Value:
    return builder.bitcast(pointer, pointee.as_pointer())


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, for_write: bool = False, level: int = 1) -> None:
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(for_write)), I32(4 - level), I32(1))


def _get_scalar_ir_type(element: str) -> ir.Type:
    float_types = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return float_types.get(element) or ir.IntType(8 * get_element_bytes(element))


@intrinsic
def _offset_pointer(typing_context: Any, pointer: Any, count: Any) -> Any:
    element_bytes = I64(get_element_bytes(pointer.element))

    def emit(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
        return builder.gep(address, [builder.mul(count, element_bytes)])

    return define_intrinsic(pointer, (pointer, types.int64), emit)


@intrinsic
def _load_scalar(typing_context: Any, pointer: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(emit_pointer_cast(builder, address, _get_scalar_ir_type(pointer.element)), align=1)

    return define_intrinsic(SCALAR_TYPES[pointer.element], (pointer,), emit)


@intrinsic
def _store_scalar(typing_context: Any, pointer: Any, value: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(value, emit_pointer_cast(builder, address, value.type), align=1)

    return define_intrinsic(types.void, (pointer, SCALAR_TYPES[pointer.element]), emit)


def _overload_operator(operation: Any, implementation: Any) -> None:
    """Numba requires the typing function to have the same parameters as `implementation`."""
    typing_function: Any = {
        2: lambda pointer, index: implementation if isinstance(pointer, PointerType) else None,
        3: lambda pointer, index, value: implementation if isinstance(pointer, PointerType) else None,
    }[implementation.__code__.co_argcount]
    overload(operation, jit_options=JIT_OPTIONS | {"forceinline": True})(typing_function)


_overload_operator(operator.add, lambda pointer, index: _offset_pointer(pointer, index))
_overload_operator(operator.getitem, lambda pointer, index: _load_scalar(_offset_pointer(pointer, index)))
_overload_operator(
    operator.setitem, lambda pointer, index, value: _store_scalar(_offset_pointer(pointer, index), value)
)


def _emit_byte_pointer(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """`value` is a pointer or an integer address."""
    return builder.inttoptr(value, BYTE.as_pointer()) if isinstance(value.type, ir.IntType) else value


def _define_cast(element: str) -> Any:
    return intrinsic(lambda typing_context, value: define_intrinsic(PointerType(element), (value,), _emit_byte_pointer))


as_floats = _define_cast("float32")
as_bfloat16 = _define_cast("bfloat16")
as_bytes = _define_cast("int8")
as_shorts = _define_cast("int16")
as_ints = _define_cast("int32")
as_longs = _define_cast("int64")


@intrinsic
def cast_like(typing_context: Any, prototype: Any, value: Any) -> Any:
    """Cast `value`, a pointer or an integer address, to the pointer type of `prototype`."""
    return define_intrinsic(prototype, (prototype, value), lambda builder, _, value: _emit_byte_pointer(builder, value))


@intrinsic
def get_address(typing_context: Any, pointer: Any) -> Any:
    return define_intrinsic(types.int64, (pointer,), lambda builder, address: builder.ptrtoint(address, I64))


def define_type_constant(compute_value: Callable[[str], int]) -> Any:
    """Return a kernel function that maps a pointer to `compute_value(element)`, evaluated at compile time."""

    def resolve_constant(typing_context: Any, pointer: Any) -> Any:
        return define_intrinsic(types.int64, (pointer,), lambda builder, _: I64(int(compute_value(pointer.element))))

    return intrinsic(resolve_constant)


get_item_bytes = define_type_constant(get_element_bytes)
is_integer = define_type_constant(lambda element: element.startswith("int"))


@intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    return define_intrinsic(types.void, (pointer,), emit_prefetch)


@intrinsic
def prefetch_l2(typing_context: Any, pointer: Any) -> Any:
    return define_intrinsic(types.void, (pointer,), lambda builder, address: emit_prefetch(builder, address, level=2))


@intrinsic
def prefetch_for_write(typing_context: Any, pointer: Any) -> Any:
    return define_intrinsic(
        types.void, (pointer,), lambda builder, address: emit_prefetch(builder, address, for_write=True)
    )


@jit_inline
def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator
