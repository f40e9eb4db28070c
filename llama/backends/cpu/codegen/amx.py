"""Intrinsics for Intel AMX, which has eight tile registers of 16 rows by 16 words. Register indices are constants.

A multiplication takes its left operand as [row][word] and its right one as [word][column], and adds to sums that are
[row][column]. A word is two bfloat16 or four int8 values. On a CPU without AMX, these intrinsics emit nothing.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.pointers import BYTE, I64, define_intrinsic, emit_call, intrinsic
from llama.backends.cpu.codegen.simd import LANES

REGISTER_ROWS = 16
REGISTER_WORDS = REGISTER_ROWS * LANES
_NUM_REGISTERS = 8
_TILE_CONFIG = (
    bytes([1]).ljust(16, b"\0")  # the palette
    + bytes([4 * LANES, 0] * _NUM_REGISTERS).ljust(32, b"\0")  # each register's bytes per row
    + bytes([REGISTER_ROWS] * _NUM_REGISTERS).ljust(16, b"\0")
)
_DOT_INSTRUCTIONS = {"bfloat16": "tdpbf16ps", "int8": "tdpbssd"}


def emit_instruction(builder: ir.IRBuilder, instruction: str, *operands: ir.Value) -> None:
    if HOST.has_amx:
        emit_call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


@intrinsic
def configure_tiles(typing_context: Any) -> Any:
    """Each thread must call this before it uses the tile registers."""

    def emit(builder: ir.IRBuilder) -> None:
        config = cgutils.global_constant(builder.module, "amx_tile_config", cgutils.make_bytearray(_TILE_CONFIG))
        emit_instruction(builder, "ldtilecfg", builder.bitcast(config, BYTE.as_pointer()))

    return define_intrinsic(types.void, (), emit)


@intrinsic
def release_tiles(typing_context: Any) -> Any:
    """Release the registers, so that context switches need not save them and the core can sleep."""
    return define_intrinsic(types.void, (), lambda builder: emit_instruction(builder, "tilerelease"))


@intrinsic(prefer_literal=True)
def zero_tile(typing_context: Any, register: Any) -> Any:
    def emit(builder: ir.IRBuilder, _: ir.Value) -> None:
        emit_instruction(builder, "tilezero", BYTE(register.literal_value))

    return define_intrinsic(types.void, (register,), emit)


def _define_transfer(instruction: str) -> Any:
    def transfer_tile(typing_context: Any, register: Any, pointer: Any, stride_words: Any) -> Any:
        def emit(builder: ir.IRBuilder, _: ir.Value, address: ir.Value, stride: ir.Value) -> None:
            emit_instruction(builder, instruction, BYTE(register.literal_value), address, builder.mul(stride, I64(4)))

        return define_intrinsic(types.void, (register, pointer, types.int64), emit)

    return intrinsic(prefer_literal=True)(transfer_tile)


load_tile = _define_transfer("tileloadd64")
stream_tile = _define_transfer("tileloaddt164")  # a non-temporal load, which leaves L1 to other data
store_tile = _define_transfer("tilestored64")


@intrinsic(prefer_literal=True)
def multiply_tiles(typing_context: Any, operand_type: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add `left` · `right` to `sums`. Only the element type of the pointer `operand_type` is used."""
    registers = [BYTE(register.literal_value) for register in (sums, left, right)]

    def emit(builder: ir.IRBuilder, *_: ir.Value) -> None:
        emit_instruction(builder, _DOT_INSTRUCTIONS[operand_type.element], *registers)

    return define_intrinsic(types.void, (operand_type, sums, left, right), emit)
