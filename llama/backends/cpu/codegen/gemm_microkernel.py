"""The GEMM microkernel, whose columns are a panel of weights."""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.codegen.ir_values import IRValue, IRVariable, Prefetcher, make_prefetcher, unpack_fields
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing, StreamLayout
from llama.backends.cpu.codegen.microkernel import (
    ELEMENTS_PER_WORD,
    PANEL_WIDTH,
    ColumnLoader,
    Microkernel,
    StepEmitter,
)
from llama.backends.cpu.codegen.pointers import (
    I64,
    Pointer,
    define_intrinsic,
    emit_prefetch,
    get_element_bytes,
    intrinsic,
)
from llama.backends.cpu.codegen.simd import FLOATS, INTS, LANES, emit_constant, emit_load

SCALE_PREFETCH_GROUPS = 8


class GemmTileArgs(NamedTuple):
    """`out` = `initial_sums` + `x` · `panel`, in the layouts of `Microkernel`."""

    panel: StreamLayout  # uncompressed weights
    x: Pointer
    num_rows: int
    num_chunks: int
    scales: Pointer  # from `get_group_scales`; read only for int8 and 4-bit weights
    prefetch: StreamLayout
    prefetch_bytes: int  # from each stream of `prefetch`, spread evenly over the steps
    initial_sums: Pointer
    out: Pointer


def get_tile_dtypes(args_type: Any) -> tuple[str, str]:
    """Return the dtypes of x and of the weights, given the Numba type of a `GemmTileArgs`."""
    field_types = GemmTileArgs._make(args_type)
    return field_types.x.element, StreamLayout._make(field_types.panel).start.element


class GemmTileEmitter:
    """Emits the inner loop for uncompressed weights. `args` is a `GemmTileArgs` struct."""

    def __init__(self, cpu: CpuFeatures, x_dtype: str, weight_dtype: str, args: IRValue) -> None:
        self.builder = args.builder
        self.cpu = cpu
        self._x_dtype = x_dtype
        self._weight_dtype = weight_dtype
        self._args = unpack_fields(args, GemmTileArgs)
        self.panel = StreamAddressing(cpu, self._args.panel)
        self._prefetch = StreamAddressing(cpu, self._args.prefetch)
        weight_bytes = get_element_bytes(weight_dtype)
        self._num_accumulator_sets = cpu.count_accumulator_sets(x_dtype, weight_bytes)
        #: The size of one word of every output in the panel.
        self.word_bytes = PANEL_WIDTH * ELEMENTS_PER_WORD[weight_dtype] * weight_bytes
        self._x_words_per_weight_word = 2 if x_dtype == "float32" and weight_dtype == "bfloat16" else 1

    @property
    def step_bytes(self) -> int:
        """The size of the uncompressed weights of one step."""
        # If a word takes one instruction, two words per step halve the loop overhead.
        is_unrolled = self._x_dtype == "bfloat16" or (self._x_dtype == "int8" and self.cpu.has("avx512vnni"))
        num_words = 2 if is_unrolled else self._num_accumulator_sets
        return max(num_words * self.word_bytes, self.cpu.num_streams * CACHE_LINE_BYTES)

    @property
    def prefetches_per_step(self) -> int:
        return min(4, self.step_bytes // CACHE_LINE_BYTES)

    def begin_step(self, offset: IRValue, vectors: range) -> ColumnLoader:
        """Return the loader of the step at byte `offset` of each stream, for the pass over `vectors`."""
        return partial(self.load_columns, self.panel.start + offset)

    def load_columns(self, step_start: IRValue, x_word: int, vector: int) -> ir.Value:
        builder = self.builder
        weight_word = x_word // self._x_words_per_weight_word
        address = self.panel.locate(step_start, weight_word * self.word_bytes + vector * self.word_bytes // 2)
        if ELEMENTS_PER_WORD[self._weight_dtype] == 1:
            return emit_load(builder, address.value, self._weight_dtype)
        words = address.load(INTS)
        if self._x_words_per_weight_word == 1:
            return words
        if x_word % 2:
            return builder.bitcast(builder.and_(words, emit_constant(-0x10000, INTS)), FLOATS)
        return builder.bitcast(builder.shl(words, emit_constant(16, INTS)), FLOATS)

    def create_microkernel(self, **fields: Any) -> Microkernel:
        return Microkernel(**fields)

    def emit(self) -> None:
        args = self._args
        words_per_step = self._x_words_per_weight_word * self.step_bytes // self.word_bytes
        num_steps = LANES // words_per_step
        increments_per_step = self.prefetches_per_step if self.cpu.num_streams == 1 else 1
        prefetch_stride = args.prefetch_bytes.ceil_div(args.num_chunks * num_steps * increments_per_step)
        prefetch_address = IRVariable(self._prefetch.start)
        prefetcher = partial(self._emit_prefetches, prefetch_address, prefetch_stride)

        def begin_chunk(chunk: IRValue, vectors: range) -> tuple[IRValue, StepEmitter]:
            if self.cpu.num_streams > 1:  # each pass prefetches different streams, so it starts from the beginning
                prefetch_address.exchange(self._prefetch.start + chunk * num_steps * prefetch_stride)

            def begin_step(step: IRValue) -> tuple[ColumnLoader, Prefetcher]:
                offset = (chunk * num_steps + step) * self.panel.compute_step_stride(self.step_bytes)
                return self.begin_step(offset, vectors), prefetcher

            return IRValue(self.builder, I64(num_steps)), begin_step

        self.create_microkernel(
            builder=self.builder,
            cpu=self.cpu,
            x=args.x,
            x_dtype=self._x_dtype,
            out=args.out,
            num_vectors=PANEL_WIDTH // LANES,
            num_chunks=args.num_chunks,
            begin_chunk=begin_chunk,
            prefetches_per_step=self.prefetches_per_step,
            initial_sums=args.initial_sums,
            words_per_step=words_per_step,
            num_accumulator_sets=self._num_accumulator_sets,
            load_scales=self._load_scales if self._x_dtype == "int8" else None,
            has_int16_scales=self._x_dtype == "int16",
        ).emit(args.num_rows)

    def _emit_prefetches(self, address: IRVariable, stride: IRValue, indices: range) -> None:
        if self.cpu.num_streams == 1:
            make_prefetcher(lambda _: address.post_increment(stride))(indices)
            return
        streams = self._prefetch
        start = address.post_increment(stride)
        make_prefetcher(lambda index: start + streams.stream_stride * (streams.num_streams + -1).clamp_max(index))(
            indices
        )
        if self.panel.compute_step_stride(self.step_bytes) > CACHE_LINE_BYTES:
            # Only a block with a single tile needs the second cache lines. They would cost other blocks 2%.
            needs_second_line = self.builder.icmp_signed(">", stride.value, I64(CACHE_LINE_BYTES))
            with self.builder.if_then(needs_second_line, likely=False):
                make_prefetcher(lambda index: start + streams.stream_stride * index + CACHE_LINE_BYTES)(indices)

    def _load_scales(self, chunk: IRValue, vector: int) -> ir.Value:
        address = self._args.scales + (chunk * PANEL_WIDTH + vector * LANES) * 2
        if vector == 0:
            emit_prefetch(self.builder, (address + SCALE_PREFETCH_GROUPS * PANEL_WIDTH * 2).value)
        return emit_load(self.builder, address.value, "bfloat16")


class DecompressingTileEmitter(GemmTileEmitter):
    """The base of the inner loops that also decompress the weights into `args.panel`, so that memory is never idle.

    `blocks` is the result of the format's `get_compressed_blocks`. Subclasses override `begin_step`.
    """

    def __init__(self, cpu: CpuFeatures, x_dtype: str, weight_dtype: str, args: IRValue, blocks: IRValue) -> None:
        super().__init__(cpu, x_dtype, weight_dtype, args)
        self.blocks = blocks


@intrinsic
def has_two_accumulator_sets(typing_context: Any, x: Any, weights: Any) -> Any:
    """Return, as a constant, whether the tile for these two pointer types writes two partial sums of each output."""
    num_sets = HOST.count_accumulator_sets(x.element, get_element_bytes(weights.element))
    return define_intrinsic(types.boolean, (x, weights), lambda builder, *_: ir.IntType(1)(num_sets > 1))
