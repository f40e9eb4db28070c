"""The microkernels of attention: Q·K, whose columns are keys, and P·V, whose columns are elements of the values."""

from typing import Any

from llvmlite import ir
from numba.core import types

from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.codegen.ir_values import IRValue, make_prefetcher
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES
from llama.backends.cpu.codegen.microkernel import ATTENTION_VECTORS, Microkernel, StepEmitter
from llama.backends.cpu.codegen.pointers import define_intrinsic, get_element_bytes, intrinsic, widen_integer_types
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.formats.kv import KV_FORMATS


def emit_qk_product(builder: ir.IRBuilder, cpu: CpuFeatures, kv_dtype: str, *values: ir.Value) -> None:
    """`values` are the arguments of `compute_qk_product` after `kv_type`."""
    queries, num_rows, segments, prefetch_segments, row_bytes, head_dim, out = (
        IRValue(builder, value) for value in values
    )
    kv_format = KV_FORMATS[kv_dtype]
    keys = [segments.load_pointer(vector) for vector in range(ATTENTION_VECTORS)]
    prefetch_addresses = [prefetch_segments.load_pointer(vector) for vector in range(ATTENTION_VECTORS)]
    num_steps = head_dim.ceil_div(kv_format.rows_per_step * kv_format.key_fields)
    steps_per_chunk = LANES // kv_format.key_fields

    def begin_chunk(chunk: IRValue, vectors: range) -> tuple[IRValue, StepEmitter]:
        def begin_step(step: IRValue) -> Any:
            offset = (chunk * steps_per_chunk + step) * row_bytes * kv_format.rows_per_step
            prefetcher = make_prefetcher(lambda vector: prefetch_addresses[vector] + offset)
            return lambda word, vector: kv_format.emit_load_keys(keys[vector] + offset, row_bytes, word), prefetcher

        return (num_steps + chunk * -steps_per_chunk).clamp_max(steps_per_chunk), begin_step

    Microkernel(
        builder=builder,
        cpu=cpu,
        x=queries,
        x_dtype=kv_format.operand_dtype,
        out=out,
        num_vectors=ATTENTION_VECTORS,
        num_chunks=num_steps.ceil_div(steps_per_chunk),
        begin_chunk=begin_chunk,
        prefetches_per_step=ATTENTION_VECTORS,
        words_per_step=kv_format.key_fields,
        has_register_pressure=kv_format.has_register_pressure(cpu),
    ).emit(num_rows)


def emit_pv_product(builder: ir.IRBuilder, cpu: CpuFeatures, kv_dtype: str, *values: ir.Value) -> None:
    """`values` are the arguments of `compute_pv_product` after `kv_type`."""
    weights, num_rows, segments, prefetch_segments, column_offset, row_bytes, segment_size, num_tokens, out = (
        IRValue(builder, value) for value in values
    )
    kv_format = KV_FORMATS[kv_dtype]
    step_bytes = kv_format.rows_per_step * ATTENTION_VECTORS * LANES * get_element_bytes(kv_dtype)

    def begin_chunk(chunk: IRValue, vectors: range) -> tuple[IRValue, StepEmitter]:
        start = segments.load_pointer(chunk) + column_offset
        prefetch_start = prefetch_segments.load_pointer(chunk) + column_offset

        def begin_step(step: IRValue) -> Any:
            offset = step * row_bytes * kv_format.rows_per_step
            prefetcher = make_prefetcher(lambda line: prefetch_start + offset + CACHE_LINE_BYTES * line)
            return lambda _, vector: kv_format.emit_load_operand(start + offset, row_bytes, vector), prefetcher

        num_segment_tokens = (num_tokens + chunk * segment_size * -1).clamp_max(segment_size)
        return num_segment_tokens.ceil_div(kv_format.rows_per_step), begin_step

    Microkernel(
        builder=builder,
        cpu=cpu,
        x=weights,
        x_dtype=kv_format.operand_dtype,
        out=out,
        num_vectors=ATTENTION_VECTORS,
        num_chunks=num_tokens.ceil_div(segment_size),
        begin_chunk=begin_chunk,
        prefetches_per_step=step_bytes // kv_format.value_fields // CACHE_LINE_BYTES,
    ).emit(num_rows)


@intrinsic
def compute_qk_product(
    typing_context: Any,
    kv_type: Any,
    queries: Any,
    num_rows: Any,
    segments: Any,
    prefetch_segments: Any,
    row_bytes: Any,
    head_dim: Any,
    out: Any,
) -> Any:
    """Multiply a tile of `queries` by the four segments of keys whose addresses are in `segments`."""
    argument_types = widen_integer_types(
        kv_type, queries, num_rows, segments, prefetch_segments, row_bytes, head_dim, out
    )
    return define_intrinsic(
        types.void, argument_types, lambda builder, _, *values: emit_qk_product(builder, HOST, kv_type.element, *values)
    )


@intrinsic
def compute_pv_product(
    typing_context: Any,
    kv_type: Any,
    weights: Any,
    num_rows: Any,
    segments: Any,
    prefetch_segments: Any,
    column_offset: Any,
    row_bytes: Any,
    segment_size: Any,
    num_tokens: Any,
    out: Any,
) -> Any:
    """Multiply a tile of `weights` by 64 elements of each token's value, from byte `column_offset` of a step's rows."""
    argument_types = widen_integer_types(
        kv_type, weights, num_rows, segments, prefetch_segments, column_offset, row_bytes, segment_size, num_tokens, out
    )
    return define_intrinsic(
        types.void, argument_types, lambda builder, _, *values: emit_pv_product(builder, HOST, kv_type.element, *values)
    )
