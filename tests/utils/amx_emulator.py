"""`pytest -p tests.utils.amx_emulator` runs the AMX kernels on any CPU, by emulating each instruction in software.

The emulator follows Intel's manual. Like the hardware, it ends the process if a thread uses unconfigured registers.
"""

import ctypes

import numba
from llvmlite import binding, ir

from llama.backends.cpu.codegen import cpu_features

# This must precede the import of any kernel. The fake feature gives these kernels their own key in the kernel cache.
cpu_features.HOST = cpu_features.CpuFeatures(
    features=cpu_features.HOST.features | cpu_features.AMX_FEATURES | {"emulated"}
)

from llama.backends.cpu.codegen import amx  # noqa: E402
from llama.backends.cpu.codegen.pointers import (  # noqa: E402
    I64,
    JIT_OPTIONS,
    as_bfloat16,
    as_bytes,
    as_floats,
    as_ints,
    as_shorts,
    emit_call,
    jit_inline,
)
from llama.backends.cpu.codegen.simd import fma, load, splat, store  # noqa: E402

INSTRUCTIONS = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tileloaddt164", "tilestored64"]
INSTRUCTIONS += ["tdpbf16ps", "tdpbssd"]
CONFIGURE, RELEASE, ZERO, LOAD, STREAM, STORE, DOT_BFLOAT16, DOT_INT8 = range(8)
REGISTER_WORDS = 256

_libc = ctypes.CDLL(None)
_key = ctypes.c_uint()
assert _libc.pthread_key_create(ctypes.byref(_key), None) == 0
THREAD_LOCAL_KEY = _key.value
get_registers = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(("pthread_getspecific", _libc))
set_registers = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(("pthread_setspecific", _libc))
malloc = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(("malloc", _libc))
free = ctypes.CFUNCTYPE(None, ctypes.c_int64)(("free", _libc))
abort = ctypes.CFUNCTYPE(None)(("abort", _libc))


@jit_inline
def is_supported_config(config):
    """Only palette 1, with eight registers of 16 rows by 64 bytes, is emulated."""
    matches = config[0] == 1
    for i in range(1, 16):
        matches &= config[i] == 0
    for register in range(16):
        matches &= as_shorts(config + 16)[register] == (64 if register < 8 else 0)
        matches &= config[48 + register] == (16 if register < 8 else 0)
    return matches


@jit_inline
def unpack_register(register, elements_per_word, out):
    """Convert `register` [row][word][element] to float32 [element][row][word]."""
    converted = out + 4 * REGISTER_WORDS
    for i in range(0, REGISTER_WORDS * elements_per_word, 16):
        store(converted + i, load(register + i))
    for i in range(REGISTER_WORDS):
        for element in range(elements_per_word):
            out[element * REGISTER_WORDS + i] = converted[i * elements_per_word + element]


@jit_inline
def multiply_row(left, right, row, element):
    sums = splat(0)
    start = element * REGISTER_WORDS
    for word in range(16):
        sums = fma(splat(left[start + 16 * row + word]), load(right + start + 16 * word), sums)
    return sums


@jit_inline
def multiply_registers(instruction, sums, left_register, right_register, scratch):
    left = scratch
    right = scratch + 8 * REGISTER_WORDS
    if instruction == DOT_BFLOAT16:  # the first and the second elements of the words are summed separately
        unpack_register(as_bfloat16(left_register), 2, left)
        unpack_register(as_bfloat16(right_register), 2, right)
        for row in range(16):
            row_sums = multiply_row(left, right, row, 0) + multiply_row(left, right, row, 1)
            store(sums + 16 * row, load(sums + 16 * row) + row_sums)
        return
    unpack_register(as_bytes(left_register), 4, left)
    unpack_register(as_bytes(right_register), 4, right)
    products = scratch + 4 * REGISTER_WORDS
    for row in range(16):
        row_sums = splat(0)  # they are exact, because they stay under 2²⁴
        for element in range(4):
            row_sums = row_sums + multiply_row(left, right, row, element)
        store(products + 16 * row, row_sums)
    for i in range(REGISTER_WORDS):
        as_ints(sums)[i] += numba.int32(products[i])


@numba.cfunc("void(int64, int64, int64, int64)", **JIT_OPTIONS)
def execute_instruction(instruction, first, second, third):
    if instruction == CONFIGURE:
        set_registers(THREAD_LOCAL_KEY, malloc(24 * 4 * REGISTER_WORDS) if is_supported_config(as_bytes(first)) else 0)
    address = get_registers(THREAD_LOCAL_KEY)
    if not address or (instruction >= DOT_BFLOAT16 and (first in (second, third) or second == third)):
        abort()
    registers = as_floats(address)
    register = registers + first * REGISTER_WORDS
    if instruction == RELEASE:
        free(address)
        set_registers(THREAD_LOCAL_KEY, 0)
    elif instruction >= DOT_BFLOAT16:
        left = registers + second * REGISTER_WORDS
        right = registers + third * REGISTER_WORDS
        multiply_registers(instruction, register, left, right, registers + 8 * REGISTER_WORDS)
    elif instruction != CONFIGURE:
        for row in range(16):
            memory = as_floats(second + row * third)
            if instruction == STORE:
                store(memory, load(register + 16 * row))
            else:
                store(register + 16 * row, splat(0) if instruction == ZERO else load(memory))


def emit_emulated_instruction(builder, instruction, *operands):
    arguments = [I64(0)] * 3
    for index, operand in enumerate(operands):
        convert = builder.ptrtoint if isinstance(operand.type, ir.PointerType) else builder.zext
        arguments[index] = convert(operand, I64)
    emit_call(builder, "emulate_amx", ir.VoidType(), I64(INSTRUCTIONS.index(instruction)), *arguments)


binding.add_symbol("emulate_amx", execute_instruction.address)
amx.emit_instruction = emit_emulated_instruction
