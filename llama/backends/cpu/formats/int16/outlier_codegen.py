"""Intrinsics for the outliers, which are too sparse for the microkernel. Here a vector's lanes are a band of rows."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.integer_dot import I16, emit_register_barrier
from llama.backends.cpu.codegen.ir_values import IRValue, emit_streaming_loop
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing
from llama.backends.cpu.codegen.microkernel import PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import (
    I32,
    I64,
    define_intrinsic,
    emit_call,
    emit_prefetch,
    intrinsic,
    widen_integer_types,
)
from llama.backends.cpu.codegen.simd import emit_concat, emit_constant, emit_interleave, emit_shuffle, emit_splat
from llama.backends.cpu.formats.int16.codegen import INT16_BLOCK_LINES

BAND_SIZES = (4, 8, 16)  # in rows
MIN_BAND_SIZE = BAND_SIZES[0]
MAX_BAND_SIZE = BAND_SIZES[-1]
#: An outlier is an int32. From the top, it has its bfloat16 bits, its input within a span, and its output in the panel.
SPAN_INPUTS = (1 << 16) // PANEL_WIDTH
OUTLIERS_PER_RUN = 8  # they take about as long as one cache line from each stream takes to arrive


def _make_float_vector_type(num_lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), num_lanes)


def _define_band_intrinsic(arguments: tuple[Any, ...], emit: Callable[..., None]) -> Any:
    """Define an intrinsic whose first argument is one of `BAND_SIZES`. `emit` receives it as a constant."""

    def emit_cases(builder: ir.IRBuilder, band_size: ir.Value, *values: ir.Value) -> None:
        for size in BAND_SIZES:
            with builder.if_then(builder.icmp_signed("==", band_size, I64(size))):
                emit(builder, size, *(IRValue(builder, value) for value in values))

    return define_intrinsic(types.void, widen_integer_types(*arguments), emit_cases)


@intrinsic
def transpose(
    typing_context: Any, num_rows: Any, source: Any, stride: Any, num_columns: Any, out: Any, out_stride: Any
) -> Any:
    """Transpose a float32 matrix. `num_rows` is one of `BAND_SIZES`, and `num_columns` is rounded up to 4."""

    def emit(
        builder: ir.IRBuilder,
        num_rows: int,
        source: IRValue,
        stride: IRValue,
        num_columns: IRValue,
        out: IRValue,
        out_stride: IRValue,
    ) -> None:
        with cgutils.for_range(builder, num_columns.ceil_div(4).value) as loop:
            first_column = IRValue(builder, loop.index) * 4
            row_type = _make_float_vector_type(4)
            rows = [(source + (stride * row + first_column) * 4).load(row_type) for row in range(num_rows)]
            a, b, c, d = (emit_concat(builder, rows[first::4]) for first in range(4))
            pairs = zip(emit_interleave(builder, a, b, 4), emit_interleave(builder, c, d, 4), strict=True)
            columns = (column for upper, lower in pairs for column in emit_interleave(builder, upper, lower, 8))
            for index, column in enumerate(columns):
                (out + (first_column + index) * out_stride * 4).store(column)

    return _define_band_intrinsic((num_rows, source, stride, num_columns, out, out_stride), emit)


def _emit_outlier_product(
    builder: ir.IRBuilder, band_size: int, outlier: IRValue, inputs: IRValue, sums: IRValue
) -> None:
    band_type = _make_float_vector_type(band_size)
    index = builder.zext(outlier.load(I16), I64)
    x = inputs + IRValue(builder, builder.udiv(index, I64(PANEL_WIDTH))) * (4 * band_size)
    total = sums + IRValue(builder, builder.urem(index, I64(PANEL_WIDTH))) * (4 * band_size)
    # Without the barrier, LLVM would load the weight through a general-purpose register.
    words = emit_register_barrier(builder, emit_shuffle(builder, emit_splat(builder, outlier.load(I32)), range(8)))
    bits = builder.and_(words, emit_constant(-0x10000, words.type))
    weight = builder.bitcast(emit_shuffle(builder, bits, [lane % 8 for lane in range(band_size)]), band_type)
    name = f"llvm.fmuladd.v{band_size}f32"
    total.store(emit_call(builder, name, band_type, weight, x.load(band_type), total.load(band_type)))


@intrinsic
def accumulate_outliers(
    typing_context: Any, band_size: Any, outliers: Any, num_runs: Any, inputs: Any, sums: Any, prefetch: Any
) -> Any:
    """Add the products of `outliers` and `inputs` [input][band] to `sums` [output][band].

    With the smallest band, each run also prefetches one cache line from each stream of the `StreamLayout` `prefetch`.
    """

    def emit(
        builder: ir.IRBuilder,
        band_size: int,
        outliers: IRValue,
        num_runs: IRValue,
        inputs: IRValue,
        sums: IRValue,
        prefetch: IRValue,
    ) -> None:
        streams = StreamAddressing(HOST, prefetch)
        with emit_streaming_loop(num_runs) as run:
            if band_size == MIN_BAND_SIZE:
                for stream in range(INT16_BLOCK_LINES):
                    address = streams.locate(streams.start + run * CACHE_LINE_BYTES, stream * CACHE_LINE_BYTES)
                    emit_prefetch(builder, address.value)
            for index in range(OUTLIERS_PER_RUN):
                outlier = outliers + (run * OUTLIERS_PER_RUN + index) * 4
                _emit_outlier_product(builder, band_size, outlier, inputs, sums)

    return _define_band_intrinsic((band_size, outliers, num_runs, inputs, sums, prefetch), emit)
