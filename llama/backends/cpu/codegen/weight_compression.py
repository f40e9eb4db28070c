"""Lossless exponent compression of bfloat16 weights to 12 bits.

Nearly all of a matrix's exponents lie within 16 of a base, so a 4-bit code gives a weight's high byte: the sign, and
all but the last bit of the exponent. The few other weights are listed as exceptions.

A block is 128 weights in three cache lines. The first has their codes, and the other two have their low bytes. All are
permuted so that x86's interleave instructions, which work within 16 bytes, restore the order.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from llama.backends.cpu.codegen.cpu_features import CpuFeatures
from llama.backends.cpu.codegen.gemm_microkernel import DecompressingTileEmitter
from llama.backends.cpu.codegen.integer_dot import I16
from llama.backends.cpu.codegen.ir_values import IRValue, IRVariable, unpack_fields
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing, StreamLayout
from llama.backends.cpu.codegen.microkernel import ColumnLoader
from llama.backends.cpu.codegen.pointers import BYTE, I32, I64, Pointer, emit_call
from llama.backends.cpu.codegen.simd import (
    SHUFFLE_SEGMENT_BYTES,
    emit_constant,
    emit_interleave,
    emit_shuffle,
    emit_splat,
    make_vector_type,
)

BLOCK_WEIGHTS = 2 * CACHE_LINE_BYTES
COMPRESSED_BLOCK_LINES = 3
DECOMPRESSED_BLOCK_BYTES = 2 * BLOCK_WEIGHTS
NUM_HIGH_BYTES = 8  # of each sign, that the codes cover
_HIGH_BYTE_OFFSETS = [sign + offset for sign in (0, -128) for offset in range(NUM_HIGH_BYTES)]  # by code


class CompressedBlocks(NamedTuple):
    """A range of consecutive blocks."""

    streams: StreamLayout
    min_high_byte: int
    first_weight: int  # its index in the matrix
    exceptions: Pointer  # the first in the range. Each is two int32 values: the weight's bits, and its index
    keeps_output: int  # if 0, each decompressed block overwrites an earlier one


def compress_blocks(bits: np.ndarray, min_high_byte: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the three cache lines of the blocks of uint16 `bits`, each [num_blocks, 64], and the exception indices."""
    rebased = bits.ravel() - np.uint16(min_high_byte << 8)
    exception_indices = np.flatnonzero(rebased & np.uint16(128 - NUM_HIGH_BYTES << 8) != 0)
    segments = rebased.view(f"V{SHUFFLE_SEGMENT_BYTES}").reshape(-1, 2, CACHE_LINE_BYTES // SHUFFLE_SEGMENT_BYTES)
    permuted = segments.mT.copy().view(np.uint16).reshape(-1, 2, CACHE_LINE_BYTES)
    low_bytes = permuted.astype(np.uint8)
    high_bytes = (permuted >> 8).astype(np.uint8)
    codes = high_bytes & NUM_HIGH_BYTES - 1 | high_bytes >> 4 & NUM_HIGH_BYTES
    return [codes[:, 0] | codes[:, 1] * 16, low_bytes[:, 0], low_bytes[:, 1]], exception_indices


class DecompressionEmitter:
    """Emits the code that decompresses `blocks`, a `CompressedBlocks` struct, into `out`, one block at a time."""

    def __init__(self, blocks: IRValue, out: StreamAddressing, num_live_blocks: int = 1) -> None:
        """The last `num_live_blocks`, a power of two, stay in `out` even without `keeps_output`."""
        builder = blocks.builder
        fields = unpack_fields(blocks, CompressedBlocks)
        self._builder = builder
        self._source = StreamAddressing(out.cpu, fields.streams)
        self._out = out
        self._next_block = IRVariable(self._source.start)
        self._next_weight = IRVariable(fields.first_weight)
        self._next_exception = IRVariable(fields.exceptions)
        self._next_out_offset = IRVariable(IRValue(builder, I64(0)))
        ring_mask = I64((num_live_blocks - 1) * out.compute_step_stride(DECOMPRESSED_BLOCK_BYTES))
        self._out_offset_mask = builder.or_(builder.neg(fields.keeps_output.value), ring_mask)
        register_bytes = 64 if out.cpu.has("avx512bw") else 32
        self._register_type = ir.VectorType(BYTE, register_bytes)
        base = emit_splat(builder, builder.trunc(fields.min_high_byte.value, BYTE))
        table = builder.add(base, make_vector_type(BYTE)(_HIGH_BYTE_OFFSETS))
        self._table = emit_shuffle(builder, table, [byte % SHUFFLE_SEGMENT_BYTES for byte in range(register_bytes)])

    def decompress_block(self) -> IRValue:
        """Decompress the next block, and return the address of its weights."""
        builder = self._builder
        register_type = self._register_type
        source_stride = self._source.compute_step_stride(COMPRESSED_BLOCK_LINES * CACHE_LINE_BYTES)
        block = self._next_block.post_increment(source_stride)
        out_offset = self._next_out_offset.post_increment(self._out.compute_step_stride(DECOMPRESSED_BLOCK_BYTES))
        out = self._out.start + IRValue(builder, builder.and_(out_offset.value, self._out_offset_mask))
        lookup = "llvm.x86.avx512.pshuf.b.512" if register_type.count == 64 else "llvm.x86.avx2.pshuf.b"
        for offset in range(0, CACHE_LINE_BYTES, register_type.count):
            code_pairs = (block + offset).load(register_type)
            low_nibbles = builder.and_(code_pairs, emit_constant(15, register_type))
            high_nibbles = builder.lshr(code_pairs, emit_constant(4, register_type))
            for index, codes in enumerate([low_nibbles, high_nibbles]):
                high_bytes = emit_call(builder, lookup, register_type, self._table, codes)
                low_bytes = self._source.locate(block, (1 + index) * CACHE_LINE_BYTES + offset).load(register_type)
                for half, weights in enumerate(emit_interleave(builder, low_bytes, high_bytes, 1)):
                    self._out.locate(out, (2 * index + half) * CACHE_LINE_BYTES + offset).store(weights)
        self._patch_exceptions(out)
        return out

    def _patch_exceptions(self, out: IRValue) -> None:
        builder = self._builder
        first_weight = builder.trunc(self._next_weight.post_increment(BLOCK_WEIGHTS).value, I32)
        loop_header = builder.append_basic_block()
        builder.branch(loop_header)
        builder.position_at_end(loop_header)
        exception = self._next_exception.load()
        index = builder.sub((exception + 4).load(I32), first_weight)
        with builder.if_then(builder.icmp_unsigned("<", index, I32(BLOCK_WEIGHTS)), likely=False):
            address = self._out.locate(out, IRValue(builder, builder.zext(index, I64)) * 2)
            address.store(exception.load(I16))
            self._next_exception.post_increment(8)
            builder.branch(loop_header)


class ExponentTileEmitter(DecompressingTileEmitter):
    """Decompresses one block in each step of the first pass."""

    step_bytes = DECOMPRESSED_BLOCK_BYTES
    prefetches_per_step = COMPRESSED_BLOCK_LINES

    def __init__(self, cpu: CpuFeatures, x_dtype: str, weight_dtype: str, args: IRValue, blocks: IRValue) -> None:
        super().__init__(cpu, x_dtype, weight_dtype, args, blocks)
        # With few registers, the weights pass through memory. Decompressing one step early hides that latency.
        is_pipelined = cpu.is_avx2_only
        self._decompressor = DecompressionEmitter(blocks, self.panel, num_live_blocks=2 if is_pipelined else 1)
        self._previous_block = IRVariable(self._decompressor.decompress_block()) if is_pipelined else None

    def begin_step(self, offset: IRValue, vectors: range) -> ColumnLoader:
        if vectors.start > 0:
            return super().begin_step(offset, vectors)
        block = self._decompressor.decompress_block()
        if self._previous_block:
            block = self._previous_block.exchange(block)
        return partial(self.load_columns, block)
