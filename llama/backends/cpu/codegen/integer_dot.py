"""Integer dot products, whose instructions differ between CPUs. Every variant is exact.

If the CPU `uses_int16_accumulators`, each half of a lane sums its int8 products in 16 bits, over a run of inputs. A
sum is at most the L2 norm of its weights times that of its inputs, so bounds on those norms prevent overflow.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.codegen.pointers import BYTE, I32, define_intrinsic, emit_call, emit_pointer_cast, intrinsic
from llama.backends.cpu.codegen.simd import INTS, LANES, emit_concat, emit_constant, emit_shuffle

I16 = ir.IntType(16)
INT16_RUN_SIZE = 32  # the inputs whose products one lane's two int16 accumulators sum
#: Rounding 16 elements adds at most 2 to their L2 norm, and (196 + 2)(163 + 2) < 2¹⁵.
MAX_WEIGHT_NORM = 196
MAX_INPUT_NORM = 163


def emit_register_barrier(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Return `vector` in the same x86 register. It emits no code, but LLVM can't move arithmetic across it."""
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0", [vector], True)


def _emit_per_register(
    builder: ir.IRBuilder, register_lanes: int, operation: Callable[..., ir.Value], *operands: ir.Value
) -> ir.Value:
    """Apply `operation` to each slice of `register_lanes` lanes of the `operands`, and concatenate the results."""
    results = []
    for first in range(0, LANES, register_lanes):
        lanes = range(first, first + register_lanes)
        results.append(operation(*(emit_shuffle(builder, operand, lanes) for operand in operands)))
    return emit_concat(builder, results)


def _cast_words(builder: ir.IRBuilder, words: ir.Value, element_type: ir.IntType) -> ir.Value:
    return builder.bitcast(words, ir.VectorType(element_type, words.type.count * 32 // element_type.width))


def _to_unsigned(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """Add 128 to each byte."""
    return builder.xor(words, emit_constant(-0x7F7F7F80, INTS))


def _emit_vnni_dot(builder: ir.IRBuilder, cpu: CpuFeatures, instruction: str, *operands: ir.Value) -> ir.Value:
    register_lanes = 16 if cpu.has("avx512vnni") else 8

    def emit(*registers: ir.Value) -> ir.Value:
        return emit_call(builder, f"llvm.x86.avx512.{instruction}.{32 * register_lanes}", registers[0].type, *registers)

    return _emit_per_register(builder, register_lanes, emit, *operands)


def _emit_generic_dot(builder: ir.IRBuilder, bits: int, column: ir.Value, word: ir.Value, sums: ir.Value) -> ir.Value:
    for shift in range(0, 32, bits):
        shifted = (builder.shl(words, emit_constant(shift, INTS)) for words in (column, word))
        factors = (builder.ashr(words, emit_constant(32 - bits, INTS)) for words in shifted)
        sums = builder.add(sums, builder.mul(*factors))
    return sums


def emit_dot_int8(
    builder: ir.IRBuilder, cpu: CpuFeatures, column: ir.Value, word: ir.Value, sums: ir.Value
) -> ir.Value:
    """Add the four int8 products of each lane of `column` and `word` to that lane of `sums`.

    On x86, `column` is unsigned, with a zero point of 128. `compute_zero_point_correction` or
    `store_int16_corrections` cancels that.
    """

    def emit_x86(sums: ir.Value, *factors: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if sums.type.count == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        halves = _cast_words(builder, sums, I16)
        products = emit_call(builder, name, halves.type, *(_cast_words(builder, words, BYTE) for words in factors))
        return builder.bitcast(builder.add(halves, products), sums.type)

    def emit_neon(sums: ir.Value, *factors: ir.Value) -> ir.Value:
        operands = (_cast_words(builder, words, BYTE) for words in factors)
        return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)

    if cpu.has_vnni:
        return _emit_vnni_dot(builder, cpu, "vpdpbusd", sums, column, word)
    if cpu.uses_int16_accumulators:
        return _emit_per_register(builder, 16 if cpu.has("avx512bw") else 8, emit_x86, sums, column, word)
    if cpu.has("dotprod"):
        return _emit_per_register(builder, 4, emit_neon, sums, column, word)
    return _emit_generic_dot(builder, 8, column, word, sums)


def emit_dot_int16(
    builder: ir.IRBuilder, cpu: CpuFeatures, column: ir.Value, word: ir.Value, sums: ir.Value
) -> ir.Value:
    """Add the two int16 products of each lane of `column` and `word` to that lane of `sums`."""

    def emit_x86(sums: ir.Value, *factors: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if sums.type.count == 16 else "llvm.x86.avx2.pmadd.wd"
        products = emit_call(builder, name, sums.type, *(_cast_words(builder, words, I16) for words in factors))
        sums = builder.add(sums, products)
        return emit_register_barrier(builder, sums) if cpu.is_avx2_only else sums

    def emit_neon(sums: ir.Value, *factors: ir.Value) -> ir.Value:
        for first in (0, 1):
            halves = (emit_shuffle(builder, _cast_words(builder, words, I16), range(first, 8, 2)) for words in factors)
            sums = builder.add(sums, builder.mul(*(builder.sext(half, sums.type) for half in halves)))
        return sums

    if cpu.has_vnni:
        return _emit_vnni_dot(builder, cpu, "vpdpwssd", sums, column, word)
    if cpu.has("avx2"):
        return _emit_per_register(builder, 16 if cpu.has("avx512bw") else 8, emit_x86, sums, column, word)
    if cpu.has("neon"):
        return _emit_per_register(builder, 4, emit_neon, sums, column, word)
    return _emit_generic_dot(builder, 16, column, word, sums)


@intrinsic
def compute_zero_point_correction(typing_context: Any, inputs: Any) -> Any:
    """Return what the zero point of any column adds in `emit_dot_int8`, over the 64 int8 values at `inputs`."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        if not HOST.has_vnni:
            return I32(0)
        # CPUs have an instruction that sums unsigned bytes.
        unsigned = _to_unsigned(builder, builder.load(emit_pointer_cast(builder, address, INTS), align=1))
        widened = builder.zext(_cast_words(builder, unsigned, BYTE), ir.VectorType(I32, 64))
        unsigned_sum = emit_call(builder, "llvm.vector.reduce.add.v64i32", I32, widened)
        return builder.mul(builder.sub(unsigned_sum, I32(64 * 128)), I32(128))

    return define_intrinsic(types.int32, (inputs,), emit)


@intrinsic
def store_int16_corrections(typing_context: Any, inputs: Any, out: Any) -> Any:
    """For each run of the 64 int8 `inputs`, store the two initial int16 sums that cancel the columns' zero point.

    They are the word `out[run * LANES]`.
    """

    def emit(builder: ir.IRBuilder, address: ir.Value, out: ir.Value) -> None:
        zeros = INTS(None)
        zero_points = _to_unsigned(builder, zeros)
        words = builder.load(emit_pointer_cast(builder, address, INTS), align=1)
        sums = emit_dot_int8(builder, HOST, zero_points, words, zeros)
        sums = builder.sub(_cast_words(builder, zeros, I16), _cast_words(builder, sums, I16))
        for distance in (8, 4, 2):
            sums = builder.add(sums, emit_shuffle(builder, sums, [lane ^ distance for lane in range(2 * LANES)]))
        for run, lane in enumerate(range(0, LANES, INT16_RUN_SIZE // 4)):
            correction = builder.extract_element(builder.bitcast(sums, INTS), I32(lane))
            builder.store(correction, builder.gep(emit_pointer_cast(builder, out, I32), [I32(run * LANES)]))

    return define_intrinsic(types.void, (inputs, out), emit)


def emit_extract_field(builder: ir.IRBuilder, words: ir.Value, field: int, num_bits: int) -> ir.Value:
    """Sign-extend the `num_bits` bits from `field` · `num_bits` on of each int16 in `words`, for `emit_dot_int16`."""
    halves = _cast_words(builder, words, I16)
    halves = builder.shl(halves, emit_constant(16 - (field + 1) * num_bits, halves.type))
    return builder.bitcast(builder.ashr(halves, emit_constant(16 - num_bits, halves.type)), INTS)


def emit_interleave_int8(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Sign-extend two int8 vectors to one vector of int16 pairs, for `emit_dot_int16`."""
    # The shuffle puts each byte in the upper half of an int16.
    indices = [lane + offset for lane in range(LANES) for offset in (0, 0, LANES, LANES)]
    pairs_type = ir.VectorType(I16, 2 * LANES)
    pairs = builder.bitcast(emit_shuffle(builder, first, indices, second), pairs_type)
    return builder.bitcast(builder.ashr(pairs, emit_constant(8, pairs_type)), INTS)
