"""The 12-bit encoding of int16 weights, and the inner loop that decodes it.

Divided by its scales, nearly every bfloat16 weight is an integer: an 8-bit mantissa times one of 16 signed powers of
two. The others are stored as zeros here, and are multiplied separately, as outliers.

A block is two words of each of a panel's two vectors. It has one cache line in each of three streams:

    the powers' codes [vector][32 bytes], with a word in each nibble;   for each vector, mantissas [word][32 bytes]
"""

from functools import partial

import numpy as np
from llvmlite import ir

from llama.backends.cpu.codegen.gemm_microkernel import DecompressingTileEmitter
from llama.backends.cpu.codegen.integer_dot import I16
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing
from llama.backends.cpu.codegen.microkernel import ColumnLoader
from llama.backends.cpu.codegen.pointers import BYTE, emit_call
from llama.backends.cpu.codegen.simd import INTS, LANES, emit_concat, emit_constant, emit_interleave

INT16_BLOCK_LINES = 3
_POWERS = np.array([sign << shift for sign in (1, -1) for shift in range(8)], "<i2")  # by code
_BYTES = ir.VectorType(BYTE, 2 * LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)


def encode_blocks(integers: np.ndarray) -> list[np.ndarray]:
    """Encode int16 `integers`, which are in panel order. Returns the blocks' cache lines, each [num_blocks, 64]."""
    integers = integers.reshape(-1, 2, 2, 2 * LANES)  # [block, word, vector, weight]
    magnitudes = np.abs(integers)
    high_bytes = (magnitudes >> 8).astype(np.uint8)
    codes = sum((high_bytes >= 1 << shift).view(np.uint8) for shift in range(7))
    mantissas = (magnitudes >> codes).astype(np.uint8)
    codes |= (integers < 0) * np.uint8(8)
    # `emit_interleave` undoes this permutation.
    codes = (codes[:, 0] | codes[:, 1] * 16).view("V8").reshape(-1, 2, 2).mT.copy()
    lines = (codes, mantissas[:, :, 0], mantissas[:, :, 1])
    return [line.view(np.uint8).reshape(-1, CACHE_LINE_BYTES) for line in lines]


def emit_decode_columns(source: StreamAddressing, offset: IRValue, word: int, vector: int) -> ir.Value:
    """Decode one word of one vector of the block at byte `offset` of each stream."""
    builder = offset.builder
    block = source.start + offset
    code_pairs = (block + vector * CACHE_LINE_BYTES // 2).load(_BYTES)
    if word:
        codes = builder.lshr(code_pairs, emit_constant(4, _BYTES))
    else:
        codes = builder.and_(code_pairs, emit_constant(15, _BYTES))
    tables = (_BYTES(2 * table) for table in _POWERS.view(np.int8).reshape(-1, 2).T.tolist())
    low_bytes, high_bytes = (emit_call(builder, "llvm.x86.avx2.pshuf.b", _BYTES, table, codes) for table in tables)
    powers = builder.bitcast(emit_concat(builder, list(emit_interleave(builder, low_bytes, high_bytes, 1))), _SHORTS)
    mantissas = source.locate(block, (1 + vector) * CACHE_LINE_BYTES + word * CACHE_LINE_BYTES // 2).load(_BYTES)
    return builder.bitcast(builder.mul(builder.zext(mantissas, _SHORTS), powers), INTS)


class Int16TileEmitter(DecompressingTileEmitter):
    """Decodes the weights in registers, just before they are multiplied."""

    prefetches_per_step = INT16_BLOCK_LINES

    def begin_step(self, offset: IRValue, vectors: range) -> ColumnLoader:
        # A tile that is short enough for a single pass is the only tile, so no other needs the decoded weights.
        return partial(self._decode_columns, offset, len(vectors) == 1)

    def _decode_columns(self, offset: IRValue, keeps_output: bool, word: int, vector: int) -> ir.Value:
        columns = emit_decode_columns(StreamAddressing(self.cpu, self.blocks), offset, word, vector)
        if keeps_output:
            self.panel.locate(self.panel.start + offset, word * self.word_bytes + vector * CACHE_LINE_BYTES).store(
                columns
            )
        return columns
