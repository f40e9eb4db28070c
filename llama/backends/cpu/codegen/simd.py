"""Vectors of 16 float32 lanes, with + − * /. LLVM maps one to an AVX-512 register, two of AVX2 or four of NEON.

The `emit_*` functions build LLVM IR, and the other functions are called from kernels. A lane mask is an integer whose
bit i selects lane i.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import lower_builtin, models, register_model, type_callable

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.pointers import (
    BYTE,
    I32,
    I64,
    Pointer,
    define_intrinsic,
    emit_call,
    emit_pointer_cast,
    get_element_bytes,
    intrinsic,
    jit_inline,
)

Vec = Any
LANES = 16
SHUFFLE_SEGMENT_BYTES = 16  # x86's unpack instructions work within segments of this size
LOG2_E = 1 / math.log(2)


def make_vector_type(scalar_type: ir.Type) -> ir.VectorType:
    return ir.VectorType(scalar_type, LANES)


FLOATS = make_vector_type(ir.FloatType())
INTS = make_vector_type(I32)
HALVES = make_vector_type(ir.HalfType())
BITS = make_vector_type(ir.IntType(1))


class VecType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vec")


VEC = VecType()


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec_type: VecType) -> None:
        super().__init__(manager, vec_type, FLOATS)


def _define_operator(operation: Any, emit: Callable[..., ir.Value]) -> None:
    type_callable(operation)(lambda context: lambda x, y: VEC if x == y == VEC else None)
    lower_builtin(operation, VecType, VecType)(lambda context, builder, signature, values: emit(builder, *values))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def emit_constant(value: float, vector_type: ir.VectorType = FLOATS) -> ir.Value:
    return ir.Constant(vector_type, [value] * vector_type.count)


def emit_shuffle(builder: ir.IRBuilder, x: ir.Value, lanes: Any, other: ir.Value | None = None) -> ir.Value:
    """Select `lanes` from the concatenation of `x` and `other`."""
    return builder.shuffle_vector(x, other or x, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_concat(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, low, range(2 * low.type.count), high) for low, high in pairs]
    return parts[0]


def emit_interleave(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, width: int) -> Iterator[ir.Value]:
    """Interleave elements of `width` bytes as x86 unpacks them: yield the segments' low halves, then the high ones."""
    vector_bytes = first.type.count * (1 if first.type.element == BYTE else 4)
    vector_type = ir.VectorType(ir.IntType(8 * width), vector_bytes // width)
    half_length = SHUFFLE_SEGMENT_BYTES // width // 2
    segments = range(0, vector_type.count, 2 * half_length)
    for half_start in (0, half_length):
        first_lanes = [segment + half_start + i for segment in segments for i in range(half_length)]
        lanes = [lane + offset for lane in first_lanes for offset in (0, vector_type.count)]
        result = emit_shuffle(builder, builder.bitcast(first, vector_type), lanes, builder.bitcast(second, vector_type))
        yield builder.bitcast(result, first.type)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(make_vector_type(scalar.type)(None), scalar, I32(0))
    return emit_shuffle(builder, vector, [0] * LANES)


def emit_fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def emit_mask(builder: ir.IRBuilder, lane_mask: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(lane_mask, ir.IntType(LANES)), BITS)


def _make_bits_type(element: str) -> ir.VectorType:
    return make_vector_type(ir.IntType(8 * get_element_bytes(element)))


def emit_load_bits(builder: ir.IRBuilder, pointer: ir.Value, element: str) -> ir.Value:
    return builder.load(emit_pointer_cast(builder, pointer, _make_bits_type(element)), align=1)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, element: str) -> ir.Value:
    """Load 16 elements, and convert them to float32."""
    bits = emit_load_bits(builder, pointer, element)
    if element.startswith("int"):
        return builder.sitofp(bits, FLOATS)
    if element == "float16":
        return builder.fpext(builder.bitcast(bits, HALVES), FLOATS)
    if element == "bfloat16":
        bits = builder.shl(builder.zext(bits, INTS), emit_constant(16, INTS))
    return builder.bitcast(bits, FLOATS)


def _emit_convert(builder: ir.IRBuilder, x: ir.Value, element: str) -> ir.Value:
    """Return the bits of `x` rounded to `element`, ties to even. float16 saturates, and integers must be in range."""
    bits_type = _make_bits_type(element)
    if element.startswith("int"):
        return builder.trunc(builder.bitcast(builder.fadd(x, emit_constant(1.5 * 2**23)), INTS), bits_type)
    if element == "float16":
        clamped = _emit_minimum(builder, _emit_maximum(builder, x, emit_constant(-65504.0)), emit_constant(65504.0))
        return builder.bitcast(builder.fptrunc(clamped, HALVES), bits_type)
    bits = builder.bitcast(x, INTS)
    if element != "bfloat16":
        return bits
    if HOST.has("avx512bf16"):
        return emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", bits_type, x)
    is_odd = builder.and_(builder.lshr(bits, emit_constant(16, INTS)), emit_constant(1, INTS))
    rounded = builder.add(builder.add(bits, emit_constant(0x7FFF, INTS)), is_odd)
    return builder.trunc(builder.lshr(rounded, emit_constant(16, INTS)), bits_type)


def _emit_maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _emit_minimum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _emit_max_magnitude(builder: ir.IRBuilder, x: ir.Value, magnitudes: ir.Value) -> ir.Value:
    """The bits are compared as integers, which orders NaN above infinity."""
    bits = builder.and_(builder.bitcast(x, INTS), emit_constant(0x7FFFFFFF, INTS))
    max_bits = emit_call(builder, "llvm.umax.v16i32", INTS, bits, builder.bitcast(magnitudes, INTS))
    return builder.bitcast(max_bits, FLOATS)


def _emit_compare_ge(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", x, y), ir.IntType(LANES)), I64)


def _emit_butterfly(builder: ir.IRBuilder, x: ir.Value, distance: int) -> ir.Value:
    return emit_shuffle(builder, x, [lane ^ distance for lane in range(LANES)])


def _emit_reduce(builder: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        x = combine(builder, x, _emit_butterfly(builder, x, distance))
    return builder.extract_element(x, I32(0))


def _emit_sum_by_pair_parity(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for distance in (8, 4, 1):
        x = builder.fadd(x, _emit_butterfly(builder, x, distance))
    return x


def _emit_hadamard(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for distance in (8, 4, 2, 1):
        signs = ir.Constant(FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = emit_fma(builder, x, signs, _emit_butterfly(builder, x, distance))
    return x


def _emit_polynomial(
    builder: ir.IRBuilder, x: ir.Value, function: Any, degree: int, domain: tuple[float, float]
) -> ir.Value:
    """Evaluate the Chebyshev interpolant of `function` on `domain`."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain).convert(kind=np.polynomial.Polynomial)
    coefficients = [emit_constant(float(np.float32(coefficient))) for coefficient in fit.coef[::-1]]
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = emit_fma(builder, value, x, coefficient)
    return value


def _emit_exp2(builder: ir.IRBuilder, x: ir.Value, degree: int = 5) -> ir.Value:
    x = _emit_maximum(builder, x, emit_constant(-127.0))
    magic = emit_constant(1.5 * 2**23 + 127)  # adding it leaves the biased, rounded exponent in the low bits
    exponent = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(exponent, magic))
    slope = _emit_polynomial(
        builder, fraction, lambda f: np.expm1((f + 1e-30) / LOG2_E) / (f + 1e-30), degree - 1, (-0.5, 0.5)
    )
    power = builder.bitcast(builder.shl(builder.bitcast(exponent, INTS), emit_constant(23, INTS)), FLOATS)
    return builder.fmul(emit_fma(builder, slope, fraction, emit_constant(1.0)), power)


def _emit_log1p(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """`x` must be in [0, 1]."""
    return builder.fmul(x, _emit_polynomial(builder, x, lambda u: np.log1p(u) / u, 8, (0, 1)))


def _emit_erfcx(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Approximate exp(x²) · erfc(x) for `x` in [0, 10], as a polynomial in t = 2 / (2 + x). Beyond 10 it is finite."""
    t = builder.fdiv(emit_constant(2.0), builder.fadd(x, emit_constant(2.0)))
    function = np.vectorize(lambda t: math.exp((2 / t - 2) ** 2) * math.erfc(2 / t - 2))
    return _emit_polynomial(builder, t, function, 9, (1 / 6, 1))


def _define_function(result_type: Any, argument_types: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    typing_functions: dict[int, Any] = {
        1: lambda typing_context, x: define_intrinsic(result_type, argument_types, emit),
        2: lambda typing_context, x, y: define_intrinsic(result_type, argument_types, emit),
        3: lambda typing_context, x, y, z: define_intrinsic(result_type, argument_types, emit),
    }
    return intrinsic(typing_functions[len(argument_types)])


splat = _define_function(VEC, (types.float32,), emit_splat)
fma = _define_function(VEC, (VEC, VEC, VEC), emit_fma)
#: These two return the second argument in the lanes where either argument is NaN.
maximum = _define_function(VEC, (VEC, VEC), _emit_maximum)
minimum = _define_function(VEC, (VEC, VEC), _emit_minimum)
#: The maximum of |first| and a non-negative second argument. It is NaN where either is NaN.
compute_max_magnitude = _define_function(VEC, (VEC, VEC), _emit_max_magnitude)
absolute = _define_function(VEC, (VEC,), lambda builder, x: emit_call(builder, "llvm.fabs.v16f32", FLOATS, x))
reduce_sum = _define_function(types.float32, (VEC,), lambda builder, x: _emit_reduce(builder, x, ir.IRBuilder.fadd))
reduce_max = _define_function(types.float32, (VEC,), lambda builder, x: _emit_reduce(builder, x, _emit_maximum))
swap_neighbors = _define_function(VEC, (VEC,), lambda builder, x: _emit_butterfly(builder, x, 1))
#: Lane i receives the sum of all lanes j for which j // 2 and i // 2 have the same parity.
reduce_sum_by_pair_parity = _define_function(VEC, (VEC,), _emit_sum_by_pair_parity)
hadamard = _define_function(VEC, (VEC,), _emit_hadamard)
#: Requires x ≤ 127. It is exactly 1 at 0 and exactly 0 for x ≤ −127, and elsewhere its relative error is 3e-7.
exp2 = _define_function(VEC, (VEC,), _emit_exp2)
#: The same, with a relative error of 2e-4.
exp2_approx = _define_function(VEC, (VEC,), lambda builder, x: _emit_exp2(builder, x, degree=3))
_log1p = _define_function(VEC, (VEC,), _emit_log1p)
_erfcx = _define_function(VEC, (VEC,), _emit_erfcx)

where = _define_function(
    VEC, (types.int64, VEC, VEC), lambda builder, lane_mask, x, y: builder.select(emit_mask(builder, lane_mask), x, y)
)
#: Returns the mask of the lanes in which x ≥ y.
compare_ge = _define_function(types.int64, (VEC, VEC), _emit_compare_ge)
count_lanes = _define_function(types.int64, (types.int64,), lambda builder, lane_mask: builder.ctpop(lane_mask))
find_first_lane = _define_function(
    types.int64, (types.int64,), lambda builder, lane_mask: builder.cttz(lane_mask, ir.IntType(1)(0))
)


@intrinsic
def load(typing_context: Any, pointer: Any) -> Any:
    """It always reads 16 elements, so every buffer is padded at its end."""
    return define_intrinsic(VEC, (pointer,), lambda builder, address: emit_load(builder, address, pointer.element))


@intrinsic
def store(typing_context: Any, pointer: Any, x: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
        bits = _emit_convert(builder, x, pointer.element)
        builder.store(bits, emit_pointer_cast(builder, address, bits.type), align=1)

    return define_intrinsic(types.void, (pointer, VEC), emit)


@intrinsic
def store_two(typing_context: Any, pointer: Any, first: Any, second: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, first: ir.Value, second: ir.Value) -> None:
        if pointer.element == "bfloat16" and HOST.has("avx512bf16"):
            bits_type = ir.VectorType(ir.IntType(16), 2 * LANES)
            bits = emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", bits_type, second, first)
        else:
            bits = emit_concat(builder, [_emit_convert(builder, x, pointer.element) for x in (first, second)])
        builder.store(bits, emit_pointer_cast(builder, address, bits.type), align=1)

    return define_intrinsic(types.void, (pointer, VEC, VEC), emit)


@intrinsic
def transpose(typing_context: Any, source: Any, source_stride: Any, out: Any, out_stride: Any) -> Any:
    """Transpose 16 rows of 16 elements from `source` to `out`. The strides of the rows are in elements."""

    def emit(
        builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, out_address: ir.Value, out_stride: ir.Value
    ) -> None:
        def locate_row(start: ir.Value, stride: ir.Value, row: int) -> ir.Value:
            return builder.gep(start, [builder.mul(stride, I64(row * get_element_bytes(source.element)))])

        rows = [emit_load_bits(builder, locate_row(address, stride, row), source.element) for row in range(LANES)]
        for bit in (1, 2, 4, 8):  # each stage exchanges one bit of the row index with that bit of the lane index
            rows = [
                emit_shuffle(
                    builder,
                    rows[row & ~bit],
                    [(lane & ~bit | row & bit) + (LANES if lane & bit else 0) for lane in range(LANES)],
                    rows[row | bit],
                )
                for row in range(LANES)
            ]
        for row, bits in enumerate(rows):
            builder.store(
                bits, emit_pointer_cast(builder, locate_row(out_address, out_stride, row), bits.type), align=1
            )

    return define_intrinsic(types.void, (source, types.int64, source, types.int64), emit)


@intrinsic
def _store_masked(typing_context: Any, pointer: Any, x: Any, lane_mask: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, x: ir.Value, lane_mask: ir.Value) -> None:
        bits = _emit_convert(builder, x, pointer.element)
        name = f"llvm.masked.store.v16{bits.type.element}.p0"
        emit_call(builder, name, ir.VoidType(), bits, address, I32(1), emit_mask(builder, lane_mask))

    return define_intrinsic(types.void, (pointer, VEC, types.int64), emit)


@jit_inline
def mask_first_lanes(count: int) -> int:
    return (1 << max(0, min(count, LANES))) - 1


@jit_inline
def load_first(pointer: Pointer, count: int) -> Vec:
    """Load a vector, and zero its lanes from `count` on."""
    return load(pointer) if count >= LANES else where(mask_first_lanes(count), load(pointer), splat(0))


@jit_inline
def store_first(pointer: Pointer, x: Vec, count: int) -> None:
    if count >= LANES:
        store(pointer, x)
    else:
        _store_masked(pointer, x, mask_first_lanes(count))


@jit_inline
def _compute_sigmoid_denominator(x: Vec) -> Vec:
    return splat(1) + exp2(minimum(x * splat(-LOG2_E), splat(126)))


@jit_inline
def sigmoid(x: Vec) -> Vec:
    return splat(1) / _compute_sigmoid_denominator(x)


@jit_inline
def silu(x: Vec) -> Vec:
    return x / _compute_sigmoid_denominator(x)


@jit_inline
def softplus(x: Vec) -> Vec:
    return maximum(x, splat(0)) + _log1p(exp2(absolute(x) * splat(-LOG2_E)))


@jit_inline
def gelu(x: Vec) -> Vec:
    z = absolute(x) * splat(math.sqrt(0.5))
    tail_probability = splat(0.5) * _erfcx(z) * exp2(z * z * splat(-LOG2_E))
    return x * where(compare_ge(x, splat(0)), splat(1) - tail_probability, tail_probability)


@jit_inline
def gelu_tanh(x: Vec) -> Vec:
    """It uses the identity (1 + tanh(u)) / 2 = sigmoid(2u)."""
    return x * sigmoid(fma(x * x, splat(0.044715), splat(1)) * x * splat(2 * math.sqrt(2 / math.pi)))
