"""The kernel functions that write one token in a packed `KVFormat`, which has several elements in each int16.

Field f of an int16 is its bits from f · (bits of an element) on. One head of one layer has this layout in a block:

    K   int16 [head_dim / (2 · fields)][block_size][2]   field f of [s][token][h] is element 2 · (s · fields + f) + h
    V   int16 [block_size / 2][head_dim / 4][2]          field f of [pair][u][token % 2] is element 4 · u + f
    float32 [block_size] key scales, and [block_size] value scales

So two shifts of a loaded vector give the operand that the int16 format would have loaded, and no two tokens share an
int16, which lets threads store neighboring tokens at once.
"""

import numpy as np

from llama.backends.cpu.codegen.pointers import Pointer, as_bytes, as_ints, jit_function, jit_inline
from llama.backends.cpu.codegen.reductions import find_max_magnitude
from llama.backends.cpu.codegen.simd import (
    LANES,
    Vec,
    fma,
    load_first,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store_first,
)
from llama.backends.cpu.formats.kv_quantization import EncodingScratch, KVSlot, quantize_int8
from llama.backends.op_specs import INT4_PEAKS

VALUE_FIELDS = 4
MIN_SCALE = np.float32(1e-30)  # a sum of value scales is a divisor
_ROUNDING_BIAS = 1.5 * 2**23  # a float32 of this magnitude has no fraction bits


@jit_inline
def _round_to_int4(x: Vec) -> Vec:
    return minimum(maximum(x, splat(-8)), splat(7)) + splat(_ROUNDING_BIAS) - splat(_ROUNDING_BIAS)


@jit_function
def _quantize_int4(x: Pointer, head_dim: int, out: Pointer, scale: Pointer) -> None:
    """Write int8 codes to `out`, by the rule that `INT4_PEAKS` describes."""
    magnitude = find_max_magnitude(x, head_dim)
    factor = splat(1) / splat(magnitude)
    best_fit = np.float32(-1)
    for peak in INT4_PEAKS:
        products = splat(0)
        code_squares = splat(0)
        for i in range(0, head_dim, LANES):
            values = load_first(x + i, head_dim - i) * factor
            codes = _round_to_int4(values * splat(peak))
            products = fma(values, codes, products)
            code_squares = fma(codes, codes, code_squares)
        product = reduce_sum(products)
        relative_scale = product / max(reduce_sum(code_squares), np.float32(1))
        if product * relative_scale > best_fit:  # the amount by which these codes reduce the squared error
            best_fit = product * relative_scale
            scale[0] = max(magnitude * relative_scale, MIN_SCALE)
            for i in range(0, head_dim, LANES):
                codes = _round_to_int4(load_first(x + i, head_dim - i) * factor * splat(peak))
                store_first(out + i, codes, head_dim - i)


@jit_inline
def _store_key(slot: KVSlot, codes: Pointer, head_dim: int, block_size: int, num_bits: int) -> None:
    codes_per_word = 32 // num_bits
    for index in range(head_dim // codes_per_word):
        word = 0
        for i in range(codes_per_word):
            word |= (codes[index * codes_per_word + i] & ((1 << num_bits) - 1)) << (i // 2 * num_bits + i % 2 * 16)
        as_ints(slot.key)[index * block_size] = word


@jit_inline
def _store_value(slot: KVSlot, value: Pointer, head_dim: int, block_size: int, codes: Pointer) -> None:
    _quantize_int4(value, head_dim, codes, slot.scale + block_size)
    for index in range(head_dim // VALUE_FIELDS):
        fields = 0
        for field in range(VALUE_FIELDS):
            fields |= (codes[index * VALUE_FIELDS + field] & 15) << (4 * field)
        slot.value[2 * index] = fields


@jit_inline
def store_int4_token(
    slot: KVSlot, key: Pointer, value: Pointer, head_dim: int, block_size: int, scratch: EncodingScratch
) -> None:
    codes = as_bytes(scratch.encoded)
    _store_value(slot, value, head_dim, block_size, codes)
    _quantize_int4(key, head_dim, codes, slot.scale)
    _store_key(slot, codes, head_dim, block_size, 4)


@jit_inline
def store_k8v4_token(
    slot: KVSlot, key: Pointer, value: Pointer, head_dim: int, block_size: int, scratch: EncodingScratch
) -> None:
    codes = as_bytes(scratch.encoded)
    _store_value(slot, value, head_dim, block_size, codes)
    quantize_int8(key, head_dim, codes, slot.scale)
    _store_key(slot, codes, head_dim, block_size, 8)
