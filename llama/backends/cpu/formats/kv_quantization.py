"""The kernel functions of each `KVFormat`: they write one token's key and value, and read scales back.

One head of one layer has this layout in a block:

    floats    K [head_dim][block_size]         V [block_size][head_dim]
    int8      the same, followed by float32 [block_size] key scales and [block_size] value scales
    int16     K [head_dim / 2][block_size][2]  V [block_size / 2][head_dim][2]

Integers are multiplied twice as fast as floats. An int16 vector is scaled by its L2 norm, so that no dot product of two
overflows. Its scale is a power of two and takes no extra bytes: the exponents of a token's key and value replace the
lowest bits of the key's first elements.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_ints,
    cast_like,
    define_intrinsic,
    intrinsic,
    jit_function,
    jit_inline,
)
from llama.backends.cpu.codegen.reductions import compute_l2_norm, find_max_magnitude
from llama.backends.cpu.codegen.simd import (
    FLOATS,
    INTS,
    LANES,
    VEC,
    Vec,
    emit_constant,
    emit_load_bits,
    load,
    splat,
    store_first,
)

MAX_INT16_NORM = 32700
#: In each of this many pairs of an int16 key, the first element holds two bits of the key's exponent, and the second
#: two bits of the value's.
NUM_EXPONENT_PAIRS = 4


class KVSlot(NamedTuple):
    """The location of one token of one head in the cache."""

    key: Pointer
    value: Pointer
    scale: Pointer  # the key's separate scale, if the format has one. The value's is `block_size` floats later


class EncodingScratch(NamedTuple):
    scales: Pointer  # float32 [2], for the key and the value
    encoded: Pointer  # float32 [head_dim], which is reinterpreted as the format's elements


@jit_inline
def _convert_vector(x: Pointer, head_dim: int, factor: Vec, out: Pointer) -> None:
    for i in range(0, head_dim, LANES):
        store_first(out + i, load(x + i) * factor, head_dim - i)


@jit_inline
def _scatter_elements(source: Pointer, count: int, out: Pointer, stride: int) -> None:
    for i in range(count):
        out[i * stride] = source[i]


@jit_inline
def store_float_key(out: Pointer, key: Pointer, head_dim: int, block_size: int, buffer: Pointer) -> None:
    encoded = cast_like(out, buffer)
    _convert_vector(key, head_dim, splat(1), encoded)
    _scatter_elements(encoded, head_dim, out, block_size)


@jit_inline
def store_float_token(
    slot: KVSlot, key: Pointer, value: Pointer, head_dim: int, block_size: int, scratch: EncodingScratch
) -> None:
    _convert_vector(value, head_dim, splat(1), slot.value)
    store_float_key(slot.key, key, head_dim, block_size, scratch.encoded)


@jit_inline
def load_unit_scales(keys: Pointer, scales: Pointer, block_size: int) -> tuple[Vec, Vec]:
    return splat(1), splat(1)


@jit_function
def quantize_int8(x: Pointer, head_dim: int, out: Pointer, scale: Pointer) -> None:
    scale[0] = find_max_magnitude(x, head_dim) / 127
    _convert_vector(x, head_dim, splat(1) / splat(scale[0]), out)


@jit_inline
def store_int8_token(
    slot: KVSlot, key: Pointer, value: Pointer, head_dim: int, block_size: int, scratch: EncodingScratch
) -> None:
    encoded = cast_like(slot.key, scratch.encoded)
    quantize_int8(value, head_dim, slot.value, slot.scale + block_size)
    quantize_int8(key, head_dim, encoded, slot.scale)
    _scatter_elements(encoded, head_dim, slot.key, block_size)


@jit_inline
def load_int8_scales(keys: Pointer, scales: Pointer, block_size: int) -> tuple[Vec, Vec]:
    return load(scales), load(scales + block_size)


@jit_function
def _quantize_int16(x: Pointer, head_dim: int, out: Pointer, scale: Pointer) -> None:
    scale[0] = compute_l2_norm(x, head_dim) * (1 / MAX_INT16_NORM)
    as_ints(scale)[0] = (as_ints(scale)[0] + 0x7FFFFF) & 0x7F800000  # rounds up to a power of two
    _convert_vector(x, head_dim, splat(1) / splat(scale[0]), out)


@jit_inline
def _embed_exponents(key: Pointer, scales: Pointer) -> None:
    for i in range(2 * NUM_EXPONENT_PAIRS):
        bits = (as_ints(scales)[i % 2] >> (23 + i // 2 * 2)) & 3
        key[i] = (key[i] + 2 - bits) & ~3 | bits  # the nearest integer that ends in `bits`


@jit_inline
def store_int16_token(
    slot: KVSlot, key: Pointer, value: Pointer, head_dim: int, block_size: int, scratch: EncodingScratch
) -> None:
    encoded = cast_like(slot.key, scratch.encoded)
    _quantize_int16(value, head_dim, encoded, scratch.scales + 1)
    for i in range(head_dim):  # scalar stores, because another thread may be writing the token that is interleaved
        slot.value[2 * i] = encoded[i]
    _quantize_int16(key, head_dim, encoded, scratch.scales)
    _embed_exponents(encoded, scratch.scales)
    _scatter_elements(as_ints(encoded), head_dim // 2, as_ints(slot.key), block_size)


@intrinsic
def _extract_scales(typing_context: Any, keys: Any, block_size: Any) -> Any:
    """Rebuild the scales of 16 tokens from the lowest bits of their 32-bit words."""

    def emit(builder: ir.IRBuilder, keys: ir.Value, block_size: ir.Value) -> ir.Value:
        bits = INTS(None)
        for pair in range(NUM_EXPONENT_PAIRS):
            address = builder.gep(keys, [builder.mul(block_size, block_size.type(4 * pair))])
            low_bits = builder.and_(emit_load_bits(builder, address, "int32"), emit_constant(3, INTS))
            bits = builder.or_(bits, builder.shl(low_bits, emit_constant(23 + 2 * pair, INTS)))
        return builder.bitcast(bits, FLOATS)

    return define_intrinsic(VEC, (keys, types.int64), emit)


@jit_inline
def load_int16_scales(keys: Pointer, scales: Pointer, block_size: int) -> tuple[Vec, Vec]:
    return _extract_scales(keys, block_size), _extract_scales(keys + 1, block_size)
