"""The formats of cached keys and values. `kv_quantization` and `kv_packing` describe their layouts.

A kernel receives a format as a null pointer to its element type. The kernel functions at the end of this module
resolve that type to the format at compile time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.extending import overload

from cache.common.dtypes import PACKED_KV_BITS
from llama.backends.cpu.codegen.cpu_features import CpuFeatures
from llama.backends.cpu.codegen.integer_dot import emit_extract_field, emit_interleave_int8
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.pointers import JIT_OPTIONS, Address, define_type_constant, get_element_bytes
from llama.backends.cpu.codegen.simd import INTS, LANES, emit_load, emit_load_bits
from llama.backends.cpu.formats import kv_packing, kv_quantization
from llama.backends.op_specs import AttentionSpec
from llama.config import AttentionConfig, ModelConfig


class KVFormat:
    """How one dtype is stored in the cache and multiplied. This base class implements the floating-point dtypes."""

    operand_dtype = "float32"  # of the queries and the attention weights
    rows_per_step = 1  # the rows of K [head_dim][tokens] or V [tokens][head_dim] that one multiply-add consumes
    interleave_factor = 1  # the rows whose elements are stored alternately
    is_quantized = False  # whether each key and value has a scale
    has_separate_scales = False  # whether those scales are stored after the values
    key_fields = 1  # the elements of a key that one element of `type_tag` holds
    value_fields = 1
    prefetches_next_span = False  # a few segments ahead would be too few bytes to hide the memory's latency

    #: The kernel function `(slot, key, value, head_dim, block_size, scratch)`, which writes float32 `key` and `value`.
    store_token = staticmethod(kv_quantization.store_float_token)
    #: The kernel function `(keys, scales, block_size)`, which returns the key and value scales of 16 tokens.
    load_scales = staticmethod(kv_quantization.load_unit_scales)

    def __init__(self, dtype: str, max_magnitude: float = math.inf) -> None:
        self.dtype = dtype
        self.max_magnitude = max_magnitude  # a larger element would be stored as a wrong finite value
        self.type_tag = Address(0, dtype)

    def emit_load_operand(self, row: IRValue, row_bytes: IRValue, vector: int) -> ir.Value:
        """Load the 16 columns from 16 · `vector` on, of the `rows_per_step` rows that start at the address `row`."""
        address = row + vector * LANES * get_element_bytes(self.dtype)
        return emit_load(row.builder, address.value, self.dtype)

    def emit_load_keys(self, row: IRValue, row_bytes: IRValue, field: int) -> ir.Value:
        """Load the operand of 16 keys that is in `field` of the stored rows at `row`."""
        return self.emit_load_operand(row, row_bytes, 0)

    def has_register_pressure(self, cpu: CpuFeatures) -> bool:
        """Return whether loading keys takes so many registers that a full tile of scores would spill."""
        return False


class Int16KVFormat(KVFormat):
    operand_dtype = "int16"
    rows_per_step = 2
    interleave_factor = 2
    is_quantized = True
    store_token = staticmethod(kv_quantization.store_int16_token)
    load_scales = staticmethod(kv_quantization.load_int16_scales)

    def emit_load_operand(self, row: IRValue, row_bytes: IRValue, vector: int) -> ir.Value:
        return (row + 4 * LANES * vector).load(INTS)


class Int8KVFormat(KVFormat):
    operand_dtype = "int16"
    rows_per_step = 2
    is_quantized = True
    has_separate_scales = True
    store_token = staticmethod(kv_quantization.store_int8_token)
    load_scales = staticmethod(kv_quantization.load_int8_scales)

    def emit_load_operand(self, row: IRValue, row_bytes: IRValue, vector: int) -> ir.Value:
        # After an odd number of rows, the row that follows is multiplied by zero.
        first = row + vector * LANES
        rows = [emit_load_bits(row.builder, address.value, self.dtype) for address in (first, first + row_bytes)]
        return emit_interleave_int8(row.builder, *rows)

    def has_register_pressure(self, cpu: CpuFeatures) -> bool:
        return cpu.has("avx512f")


class PackedKVFormat(KVFormat):
    """Stores 4-bit values, and keys of 4 or 8 bits, in the basis of a `KVTransform`."""

    operand_dtype = "int16"
    rows_per_step = 2
    interleave_factor = 2
    is_quantized = True
    has_separate_scales = True
    value_fields = kv_packing.VALUE_FIELDS
    prefetches_next_span = True
    load_scales = staticmethod(kv_quantization.load_int8_scales)

    def __init__(self, dtype: str, store_token: Any) -> None:
        super().__init__(dtype)
        self.store_token = store_token
        self.key_fields = 16 // PACKED_KV_BITS[dtype].key

    def emit_load_operand(self, row: IRValue, row_bytes: IRValue, vector: int) -> ir.Value:
        return emit_extract_field(row.builder, row.load(INTS), vector, 16 // self.value_fields)

    def emit_load_keys(self, row: IRValue, row_bytes: IRValue, field: int) -> ir.Value:
        return emit_extract_field(row.builder, row.load(INTS), field, 16 // self.key_fields)


KV_FORMATS = {
    kv_format.dtype: kv_format
    for kv_format in (
        KVFormat("float32"),
        KVFormat("float16", max_magnitude=torch.finfo(torch.float16).max),
        KVFormat("bfloat16"),
        Int16KVFormat("int16"),
        Int8KVFormat("int8"),
        PackedKVFormat("int4", kv_packing.store_int4_token),
        PackedKVFormat("k8v4", kv_packing.store_k8v4_token),
    )
}


def choose_default_kv_dtype(config: ModelConfig, block_size: int) -> str:
    """Return int16, which is faster, if every attention layer supports it, and otherwise float16.

    Latent attention has no `AttentionConfig`, and stores only floats.
    """
    layers = [mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig)]
    return "int16" if block_size > 1 and layers and all(map(_supports_int16, layers)) else "float16"


def _supports_int16(config: AttentionConfig) -> bool:
    """A bias or a norm's weights can create outliers in a key, whose elements all share one scale."""
    return config.head_dim >= LANES and config.head_dim % 2 == 0 and not (config.qkv_bias or config.qk_norm)


def choose_kv_format(spec: AttentionSpec) -> KVFormat:
    if spec.strategy.dtype == "int16" and spec.has_key_outliers:
        return KV_FORMATS["float16"]
    return KV_FORMATS[spec.strategy.dtype]


def _define_dispatcher(get_function: Callable[[KVFormat], Any]) -> Any:
    """Return a kernel function `(kv_type, *args)` that calls `get_function(kv_format)(*args)`."""

    def dispatch(kv_type: Any, *args: Any) -> Any:
        raise TypeError("only a kernel can call this function")

    @overload(dispatch, jit_options=JIT_OPTIONS | {"forceinline": True}, strict=False)
    def resolve_function(kv_type: Any, *args: Any) -> Any:
        function = get_function(KV_FORMATS[kv_type.element])
        return lambda kv_type, *args: function(*args)

    return dispatch


store_token = _define_dispatcher(lambda kv_format: kv_format.store_token)
load_scales = _define_dispatcher(lambda kv_format: kv_format.load_scales)
get_interleave_factor = define_type_constant(lambda dtype: KV_FORMATS[dtype].interleave_factor)
is_quantized = define_type_constant(lambda dtype: KV_FORMATS[dtype].is_quantized)
has_separate_scales = define_type_constant(lambda dtype: KV_FORMATS[dtype].has_separate_scales)
get_key_fields = define_type_constant(lambda dtype: KV_FORMATS[dtype].key_fields)
get_value_fields = define_type_constant(lambda dtype: KV_FORMATS[dtype].value_fields)
prefetches_next_span = define_type_constant(lambda dtype: KV_FORMATS[dtype].prefetches_next_span)
has_transform = define_type_constant(lambda dtype: dtype in PACKED_KV_BITS)
