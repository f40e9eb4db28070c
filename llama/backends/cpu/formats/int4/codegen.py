"""The inner loops of the 4-bit formats. A panel's first tile unpacks the codes to bytes, which the other tiles read.

A packed word holds eight codes of one output: those of one word of x in its low nibbles, and of the next in its high
nibbles. Sixteen products of a code and an int8 input fit an int16 accumulator, so the inputs keep their full range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from llama.backends.cpu.codegen.cpu_features import CpuFeatures
from llama.backends.cpu.codegen.gemm_microkernel import SCALE_PREFETCH_GROUPS, GemmTileEmitter
from llama.backends.cpu.codegen.integer_dot import emit_dot_int16
from llama.backends.cpu.codegen.ir_values import IRValue, emit_streaming_loop, unpack_fields
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing, StreamLayout
from llama.backends.cpu.codegen.microkernel import (
    CORRECTIONS_OFFSET,
    GROUP_SIZE,
    PANEL_WIDTH,
    SCALES_OFFSET,
    TILE_ROWS,
    ColumnLoader,
    Microkernel,
    StepEmitter,
    TilePass,
)
from llama.backends.cpu.codegen.pointers import I32, I64, emit_prefetch, get_element_bytes
from llama.backends.cpu.codegen.simd import FLOATS, INTS, LANES, emit_constant, emit_fma, emit_load, emit_splat
from llama.backends.quantized_weights import INT4_GROUP_SIZE

RUNS_PER_GROUP = GROUP_SIZE // INT4_GROUP_SIZE  # a run is the inputs that share a scale
PANEL_VECTORS = PANEL_WIDTH // LANES
STEP_WORDS = 4  # of x. Their packed codes are four cache lines
STEP_WEIGHTS = STEP_WORDS * 4 * PANEL_WIDTH


class PackedCodes(NamedTuple):
    streams: StreamLayout
    keeps_output: int  # other tiles may read the unpacked codes


def _locate_vector(streams: StreamAddressing, step_start: IRValue, word: int, vector: int) -> IRValue:
    return streams.locate(step_start, (word * PANEL_VECTORS + vector) * CACHE_LINE_BYTES)


def _emit_unpack(packed: StreamAddressing, step_start: IRValue, word: int, vector: int) -> ir.Value:
    """Return the codes that multiply word `word` of the step, one in each byte."""
    builder = step_start.builder
    codes = _locate_vector(packed, step_start, word // 2, vector).load(INTS)
    if word % 2:
        codes = builder.lshr(codes, emit_constant(4, INTS))
    return builder.and_(codes, emit_constant(0x0F0F0F0F, INTS))


def emit_unpack_loop(blocks: IRValue, num_weights: IRValue, out: StreamAddressing) -> None:
    """Unpack `num_weights` codes from `blocks`, a `PackedCodes` struct."""
    packed = StreamAddressing(out.cpu, unpack_fields(blocks, PackedCodes).streams)
    with emit_streaming_loop(num_weights.ceil_div(STEP_WEIGHTS)) as step:
        source = packed.start + step * packed.compute_step_stride(STEP_WEIGHTS // 2)
        destination = out.start + step * out.compute_step_stride(STEP_WEIGHTS)
        for word in range(STEP_WORDS):
            for vector in range(PANEL_VECTORS):
                _locate_vector(out, destination, word, vector).store(_emit_unpack(packed, source, word, vector))


@dataclass(frozen=True, kw_only=True)
class Int4Microkernel(Microkernel):
    """Each run has its own scales. `load_scales` takes an index into [run][scale or offset][vector].

    Without offsets, a row's correction is the accumulators' initial value, which cancels the codes' zero point. With
    offsets, it is the float32 sum of the run's inputs.
    """

    has_offsets: bool

    def _emit_int8_group(
        self, tile_pass: TilePass, x: IRValue, begin_step: StepEmitter, load_scales: Callable[[int], ir.Value]
    ) -> None:
        builder = self.builder
        num_steps = LANES // RUNS_PER_GROUP // self.words_per_step
        for run in range(RUNS_PER_GROUP):
            run_x = x + 4 * run * LANES
            for (row, _), accumulator in tile_pass.accumulators.items():
                correction = emit_splat(builder, (run_x + 4 * (CORRECTIONS_OFFSET + row)).load(I32))
                builder.store(INTS(None) if self.has_offsets else correction, accumulator)
            with emit_streaming_loop(IRValue(builder, I64(num_steps))) as step:
                self._emit_step(tile_pass, x, step + run * num_steps, begin_step)
            if self.cpu.uses_int16_accumulators:
                builder.fence("acquire")  # emits no code, but keeps the totals in memory
            for vector in tile_pass.vectors:
                index = run * PANEL_VECTORS * (2 if self.has_offsets else 1) + vector
                offsets = load_scales(index + PANEL_VECTORS) if self.has_offsets else None
                self._add_run_to_totals(tile_pass, run_x, vector, load_scales(index), offsets)

    def _add_run_to_totals(
        self, tile_pass: TilePass, run_x: IRValue, vector: int, scales: ir.Value, offsets: ir.Value | None
    ) -> None:
        builder = self.builder
        for row in tile_pass.rows:
            sums = builder.load(tile_pass.accumulators[row, vector])
            if self.cpu.uses_int16_accumulators:
                sums = emit_dot_int16(builder, self.cpu, sums, emit_constant(0x10001, INTS), INTS(None))
            row_scale = emit_splat(builder, (run_x + 4 * (SCALES_OFFSET + row)).load(ir.FloatType()))
            scaled = builder.fmul(builder.sitofp(sums, FLOATS), row_scale)
            total = emit_fma(builder, scaled, scales, builder.load(tile_pass.totals[row, vector], align=1))
            if offsets is not None:
                input_sum = emit_splat(builder, (run_x + 4 * (CORRECTIONS_OFFSET + row)).load(ir.FloatType()))
                total = emit_fma(builder, input_sum, offsets, total)
            builder.store(total, tile_pass.totals[row, vector], align=1)


class Int4TileEmitter(GemmTileEmitter):
    """Multiplies unpacked codes. The scales are float16, or with `has_offsets` float32."""

    def __init__(self, cpu: CpuFeatures, x_dtype: str, weight_dtype: str, args: IRValue, *, has_offsets: bool) -> None:
        super().__init__(cpu, x_dtype, weight_dtype, args)
        self._has_offsets = has_offsets

    def create_microkernel(self, **fields: Any) -> Microkernel:
        return Int4Microkernel(**fields, has_offsets=self._has_offsets)

    def _load_scales(self, chunk: IRValue, vector: int) -> ir.Value:
        dtype = "float32" if self._has_offsets else "float16"
        vector_bytes = LANES * get_element_bytes(dtype)
        chunk_bytes = RUNS_PER_GROUP * PANEL_VECTORS * (2 if self._has_offsets else 1) * vector_bytes
        address = self._args.scales + chunk * chunk_bytes + vector * vector_bytes
        if vector * vector_bytes % CACHE_LINE_BYTES == 0:
            emit_prefetch(self.builder, (address + SCALE_PREFETCH_GROUPS * chunk_bytes).value)
        return emit_load(self.builder, address.value, dtype)


class UnpackingTileEmitter(Int4TileEmitter):
    """Multiplies the `PackedCodes` in `blocks`. It stores the unpacked codes only if they may be read."""

    def __init__(
        self, cpu: CpuFeatures, x_dtype: str, weight_dtype: str, args: IRValue, blocks: IRValue, *, has_offsets: bool
    ) -> None:
        super().__init__(cpu, x_dtype, weight_dtype, args, has_offsets=has_offsets)
        self._blocks = unpack_fields(blocks, PackedCodes)
        self._packed = StreamAddressing(cpu, self._blocks.streams)
        self._stores_codes = False

    @property
    def step_bytes(self) -> int:
        return STEP_WEIGHTS

    def emit(self) -> None:
        builder = self.builder
        keeps_output = builder.icmp_signed("!=", self._blocks.keeps_output.value, I64(0))
        with builder.if_else(keeps_output) as (storing_branch, other_branch):
            with storing_branch:
                # The first of several tiles is over half full, so LLVM can drop the loops for fewer rows.
                builder.assume(builder.icmp_signed(">", self._args.num_rows.value, I64(TILE_ROWS // 2)))
                self._stores_codes = True
                super().emit()
            with other_branch:
                max_rows = self.cpu.num_accumulators // PANEL_VECTORS
                builder.assume(builder.icmp_signed("<=", self._args.num_rows.value, I64(max_rows)))
                self._stores_codes = False
                super().emit()

    def begin_step(self, offset: IRValue, vectors: range) -> ColumnLoader:
        source = self._packed.start + offset.ceil_div(2)

        def load_columns(word: int, vector: int) -> ir.Value:
            codes = _emit_unpack(self._packed, source, word, vector)
            if self._stores_codes:
                _locate_vector(self.panel, self.panel.start + offset, word, vector).store(codes)
            return codes

        return load_columns
