"""The register-tiled microkernel: a few rows of x times a few vectors of columns, accumulated in registers.

GEMM (`gemm_microkernel`) and attention's Q·K and P·V (`attention_microkernel`) share it, and differ only in how they
load the columns. x and the result have the same layout:

    [chunk][row][16 words]      a chunk of x is 16 steps; chunk v of the result is its v-th vector of columns

A word is one float32, two bfloat16, two int16 or four int8 values. A step multiplies one word of each row by the
columns. After its rows, a chunk of int8 has each row's scale, and then the correction that cancels `INT8_SUM_BIAS`.
With int16 accumulators or 4-bit weights it has one such vector for each run, and the correction is the accumulators'
initial value. In the int16 weight format, every second chunk has the rows' scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.codegen.integer_dot import INT16_RUN_SIZE, emit_dot_int8, emit_dot_int16
from llama.backends.cpu.codegen.ir_values import IRValue, Prefetcher, emit_streaming_loop
from llama.backends.cpu.codegen.pointers import I32, I64, define_type_constant, emit_call, emit_pointer_cast
from llama.backends.cpu.codegen.simd import FLOATS, INTS, LANES, emit_constant, emit_fma, emit_splat

TILE_ROWS = 6  # with four vectors each, they fill three quarters of AVX-512's registers
ATTENTION_VECTORS = 4
SCALES_OFFSET = TILE_ROWS * LANES  # in words, from the start of a chunk of integers
CORRECTIONS_OFFSET = SCALES_OFFSET + 8
#: A group's integer sum starts from the bits of this float32, so it needs no conversion to a float.
INT8_SUM_BIAS = 1.5 * 2**23

PANEL_WIDTH = 2 * LANES  # the outputs whose weights are stored together
GROUP_SIZE = 64  # the inputs that share a scale
ELEMENTS_PER_WORD = {"float32": 1, "float16": 1, "bfloat16": 2, "int16": 2, "int8": 4}  # adjacent weights of one output


def count_tile_rows(x_dtype: str) -> int:
    """bfloat16 tiles exist only with AVX-512, whose registers they fill with one set of accumulators."""
    return 12 if x_dtype == "bfloat16" else TILE_ROWS


def count_single_pass_rows(x_dtype: str) -> int:
    """Return the number of rows whose accumulators for a whole panel fit in the registers."""
    return min(count_tile_rows(x_dtype), HOST.num_accumulators * LANES // PANEL_WIDTH)


def count_chunk_words(x_dtype: str) -> int:
    num_scale_vectors = 2 if x_dtype == "int8" else 1
    return (count_tile_rows(x_dtype) + num_scale_vectors) * LANES


# The same functions for kernels, in which they take a pointer to x.
get_tile_rows = define_type_constant(count_tile_rows)
get_single_pass_rows = define_type_constant(count_single_pass_rows)
get_chunk_words = define_type_constant(count_chunk_words)

CHUNK_WORDS = count_chunk_words("float32")
INT8_CHUNK_WORDS = count_chunk_words("int8")


def emit_multiply_add(
    builder: ir.IRBuilder, cpu: CpuFeatures, dtype: str, column: ir.Value, word: ir.Value, sums: ir.Value
) -> ir.Value:
    if dtype == "float32":
        return emit_fma(builder, column, builder.bitcast(word, FLOATS), sums)
    if dtype == "bfloat16":
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, column, word)
    if dtype == "int8":
        return emit_dot_int8(builder, cpu, column, word, sums)
    return emit_dot_int16(builder, cpu, column, word, sums)


#: Takes the index of a word within the step and the index of a vector, and emits the load of those columns.
ColumnLoader = Callable[[int, int], ir.Value]
#: Takes the index of a step within its chunk.
StepEmitter = Callable[[IRValue], tuple[ColumnLoader, Prefetcher]]


@dataclass(frozen=True, kw_only=True)
class TilePass:
    """One loop over all the chunks, for as many vectors as fit in the registers. The keys are (row, vector)."""

    rows: range
    vectors: range
    accumulators: dict[tuple[int, int], ir.Value]  # pointers to the sums of the innermost loop
    totals: dict[tuple[int, int], ir.Value]  # pointers to the scaled float32 sums; without scales, the accumulators


@dataclass(frozen=True, kw_only=True)
class Microkernel:
    """Emits `out` = `initial_sums` + `x` · columns."""

    builder: ir.IRBuilder
    cpu: CpuFeatures
    x: IRValue
    x_dtype: str
    out: IRValue
    num_vectors: int
    num_chunks: IRValue
    #: Takes a chunk's index and the vectors of the pass. Returns the chunk's number of steps, and their emitter.
    begin_chunk: Callable[[IRValue, range], tuple[IRValue, StepEmitter]]
    prefetches_per_step: int
    initial_sums: IRValue | None = None  # in the layout of `out`; zeros by default
    words_per_step: int = 1
    num_accumulator_sets: int = 1  # a step's words are divided among the sets, which are consecutive in `out`
    load_scales: Callable[[IRValue, int], ir.Value] | None = None  # of int8 columns, by chunk and vector
    has_register_pressure: bool = False  # the operands take more registers than usual, so a full tile would spill
    has_int16_scales: bool = False  # x is int16, with a scale for each row and group

    def emit(self, num_rows: IRValue) -> None:
        """Emit a switch on `num_rows`, with a specialized loop nest for each value."""
        builder = self.builder
        max_accumulators = self.cpu.num_accumulators
        if self.has_register_pressure:
            max_accumulators -= 1
        num_vectors = self.num_accumulator_sets * self.num_vectors
        exit_block = builder.append_basic_block()
        switch = builder.switch(num_rows.value, exit_block)
        for height in range(1, count_tile_rows(self.x_dtype) + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(height), block)
            builder.position_at_end(block)
            max_width = min(num_vectors, max_accumulators // height)
            pass_width = max((width for width in (2, 4) if width <= max_width), default=1)
            for first in range(0, num_vectors, pass_width):
                self._emit_pass(range(height), range(first, first + pass_width))
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    def _emit_pass(self, rows: range, vectors: range) -> None:
        builder = self.builder
        is_int8 = self.x_dtype == "int8"
        chunk_words = count_chunk_words(self.x_dtype)
        sum_type = INTS if self.x_dtype.startswith("int") else FLOATS
        offsets = {(row, vector): 4 * (vector * chunk_words + row * LANES) for row in rows for vector in vectors}
        accumulators = {key: cgutils.alloca_once(builder, sum_type) for key in offsets}
        if self.has_int16_scales or (is_int8 and self.cpu.uses_int16_accumulators):  # no registers are left for totals
            totals = {key: emit_pointer_cast(builder, (self.out + offsets[key]).value, FLOATS) for key in offsets}
        elif is_int8:
            totals = {key: cgutils.alloca_once(builder, FLOATS) for key in offsets}
        else:
            totals = accumulators
        tile_pass = TilePass(rows=rows, vectors=vectors, accumulators=accumulators, totals=totals)

        for key, total in totals.items():
            builder.store(sum_type(None), accumulators[key])
            if self.initial_sums:
                builder.store((self.initial_sums + offsets[key]).load(FLOATS), total, align=1)
        with cgutils.for_range(builder, self.num_chunks.value) as loop:
            chunk = IRValue(builder, loop.index)
            x = self.x + chunk * (4 * chunk_words)
            num_steps, begin_step = self.begin_chunk(chunk, vectors)
            if self.load_scales:
                self._emit_int8_group(tile_pass, x, begin_step, partial(self.load_scales, chunk))
            else:
                with emit_streaming_loop(num_steps) as step:
                    self._emit_step(tile_pass, x, step, begin_step)
            if self.has_int16_scales:
                with builder.if_then(builder.trunc(loop.index, ir.IntType(1))):
                    self._finish_int16_group(tile_pass, x)
        for key, total in totals.items():
            value = builder.load(total, align=1)
            (self.out + offsets[key]).store(builder.sitofp(value, FLOATS) if value.type == INTS else value)

    def _finish_int16_group(self, tile_pass: TilePass, x: IRValue) -> None:
        """Scale the accumulators, add them to the totals, and reset them."""
        builder = self.builder
        for (row, vector), total in tile_pass.totals.items():
            accumulator = tile_pass.accumulators[row, vector]
            builder.fence("acquire")  # emits no code, but keeps the totals in memory
            scale = emit_splat(builder, (x + 4 * (SCALES_OFFSET + row)).load(ir.FloatType()))
            sums = builder.sitofp(builder.load(accumulator), FLOATS)
            builder.store(emit_fma(builder, sums, scale, builder.load(total, align=1)), total, align=1)
            builder.store(INTS(None), accumulator)

    def _emit_int8_group(
        self, tile_pass: TilePass, x: IRValue, begin_step: StepEmitter, load_scales: Callable[[int], ir.Value]
    ) -> None:
        """Accumulate one group as integers, scale the sums, and add them to the totals."""
        builder = self.builder
        num_runs = GROUP_SIZE // INT16_RUN_SIZE if self.cpu.uses_int16_accumulators else 1
        num_steps = LANES // num_runs // self.words_per_step
        for run in range(num_runs):
            row_scales = x + 4 * (run * LANES + SCALES_OFFSET)
            corrections = x + 4 * (run * LANES + CORRECTIONS_OFFSET)
            for (row, _), accumulator in tile_pass.accumulators.items():
                initial = emit_constant(INT8_SUM_BIAS)
                if self.cpu.uses_int16_accumulators:
                    initial = emit_splat(builder, (corrections + 4 * row).load(I32))
                builder.store(builder.bitcast(initial, INTS), accumulator)
            with emit_streaming_loop(IRValue(builder, I64(num_steps))) as step:
                self._emit_step(tile_pass, x, step + run * num_steps, begin_step)
            if self.cpu.uses_int16_accumulators:
                builder.fence("acquire")  # emits no code, but keeps the totals in memory
            column_scales = {vector: load_scales(vector) for vector in tile_pass.vectors}
            for row in tile_pass.rows:
                row_scale = emit_splat(builder, (row_scales + 4 * row).load(ir.FloatType()))
                correction = emit_splat(builder, (corrections + 4 * row).load(ir.FloatType()))
                for vector, column_scale in column_scales.items():
                    sums = builder.load(tile_pass.accumulators[row, vector])
                    scaled = self._scale_int8_sums(sums, row_scale, correction)
                    total = tile_pass.totals[row, vector]
                    builder.store(emit_fma(builder, scaled, column_scale, builder.load(total, align=1)), total, align=1)

    def _scale_int8_sums(self, sums: ir.Value, row_scale: ir.Value, correction: ir.Value) -> ir.Value:
        builder = self.builder
        if self.cpu.uses_int16_accumulators:
            widened = emit_dot_int16(builder, self.cpu, sums, emit_constant(0x10001, INTS), INTS(None))
            return builder.fmul(builder.sitofp(widened, FLOATS), row_scale)
        return emit_fma(builder, builder.bitcast(sums, FLOATS), row_scale, correction)

    def _emit_step(self, tile_pass: TilePass, x: IRValue, step: IRValue, begin_step: StepEmitter) -> None:
        load_columns, emit_prefetches = begin_step(step)
        x = x + step * (4 * self.words_per_step)
        # If the vectors take several passes, each pass issues its fraction of the prefetches.
        num_vectors = self.num_accumulator_sets * self.num_vectors
        first_prefetch = self.prefetches_per_step * tile_pass.vectors.start // num_vectors
        emit_prefetches(range(first_prefetch, self.prefetches_per_step * tile_pass.vectors.stop // num_vectors))
        is_full = self.cpu.is_avx2_only and len(tile_pass.accumulators) == self.cpu.num_accumulators
        for word in range(self.words_per_step):
            accumulator_set = word * self.num_accumulator_sets // self.words_per_step
            vectors = [vector for vector in tile_pass.vectors if vector // self.num_vectors == accumulator_set]
            load_batches = [[vector] for vector in vectors] if is_full else [vectors]
            for load_batch in load_batches:
                if is_full:  # emits no code, but stops LLVM from loading operands before it has registers for them
                    self.builder.fence("acquire")
                columns = {vector: load_columns(word, vector % self.num_vectors) for vector in load_batch}
                self._emit_products(tile_pass, x, word, columns)

    def _emit_products(self, tile_pass: TilePass, x: IRValue, word: int, columns: dict[int, ir.Value]) -> None:
        builder = self.builder
        for row in tile_pass.rows:
            inputs = emit_splat(builder, (x + 4 * (row * LANES + word)).load(I32))
            for vector, column in columns.items():
                accumulator = tile_pass.accumulators[row, vector]
                sums = emit_multiply_add(builder, self.cpu, self.x_dtype, column, inputs, builder.load(accumulator))
                builder.store(sums, accumulator)
