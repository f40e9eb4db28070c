"""The same kernel source compiles and runs for every instruction set."""

import os
import re
import subprocess
import sys

import numba
import pytest
import torch
from llvmlite import binding, ir

from llama.backends.cpu.codegen.cpu_features import AMX_FEATURES, HOST, CpuFeatures, detect_host_features
from llama.backends.cpu.codegen.gemm_microkernel import GemmTileArgs, GemmTileEmitter
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.memory_streams import StreamLayout
from llama.backends.cpu.codegen.pointers import BYTE, I64, Pointer
from llama.backends.cpu.codegen.weight_compression import CompressedBlocks, ExponentTileEmitter
from llama.backends.cpu.formats.int4.codegen import PackedCodes
from llama.backends.cpu.formats.int4.format import AffineInt4Format, Int4Format
from llama.backends.cpu.formats.int16.codegen import Int16TileEmitter
from llama.backends.cpu.kernels.attention_microkernel import emit_pv_product, emit_qk_product
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"
AVX2 = ["sse2", "avx", "avx2", "fma", "f16c"]
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
AVX512_BF16 = [*AVX512, "avx512vnni", "avx512bf16"]
TARGETS = {
    "AVX2": (X86, AVX2, ["vfmadd231ps", "ymm", "vpmaddubsw", "vpmaddwd", "vcvtph2ps", "vpshufb", "vpmullw"]),
    "AVX-VNNI": (X86, [*AVX2, "avxvnni"], ["vpdpbusd", "vpdpwssd"]),
    "AVX-512": (X86, AVX512, ["zmm", "vpmaddubsw", "vpshufb"]),
    "AVX-512 VNNI BF16": (X86, AVX512_BF16, ["vpdpbusd", "vpdpwssd", "vdpbf16ps"]),
    "NEON": (ARM, ["neon"], ["fmla", "fcvtl", "smlal"]),
    "NEON with dot products": (ARM, ["neon", "dotprod"], ["fmla", "sdot"]),
}


def format_features(features):
    return ",".join(f"+{feature}" for feature in features)


def to_llvm_type(annotation):
    if annotation is int:
        return I64
    if annotation is Pointer:
        return BYTE.as_pointer()
    return ir.LiteralStructType([to_llvm_type(field) for field in annotation.__annotations__.values()])


def create_function(module, annotations):
    """Return the builder of a new function, and its parameters."""
    signature = ir.FunctionType(ir.VoidType(), [to_llvm_type(annotation) for annotation in annotations])
    function = ir.Function(module, signature, module.get_unique_name("tile"))
    return ir.IRBuilder(function.append_basic_block()), function.args


def add_gemm_tile(module, cpu, emitter_class, x_dtype, weight_dtype, *blocks_classes):
    builder, parameters = create_function(module, [GemmTileArgs, *blocks_classes])
    emitter_class(cpu, x_dtype, weight_dtype, *(IRValue(builder, parameter) for parameter in parameters)).emit()
    builder.ret_void()


def add_attention_tile(module, cpu, emit, kv_dtype, num_integer_parameters):
    annotations = [Pointer, int, Pointer, Pointer, *[int] * num_integer_parameters, Pointer]
    builder, parameters = create_function(module, annotations)
    emit(builder, cpu, kv_dtype, *parameters)
    builder.ret_void()


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_microkernels_compile_to_the_target_instructions(name):
    triple, features, instructions = TARGETS[name]
    cpu = CpuFeatures(features=frozenset(features))
    module = ir.Module()
    add_gemm_tile(module, cpu, GemmTileEmitter, "float32", "float32")
    add_gemm_tile(module, cpu, GemmTileEmitter, "float32", "bfloat16")
    add_gemm_tile(module, cpu, GemmTileEmitter, "int8", "int8")
    add_gemm_tile(module, cpu, Int4Format.decompressing_tile_emitter, "int8", "int8", PackedCodes)
    add_gemm_tile(module, cpu, AffineInt4Format.tile_emitter, "int8", "int8")
    if cpu.has("avx512bf16"):
        add_gemm_tile(module, cpu, GemmTileEmitter, "bfloat16", "bfloat16")
    if cpu.supports_compression("bfloat16"):
        add_gemm_tile(module, cpu, ExponentTileEmitter, "float32", "bfloat16", CompressedBlocks)
    if cpu.uses_int16_gemm:
        add_gemm_tile(module, cpu, Int16TileEmitter, "int16", "int16", StreamLayout)
    add_attention_tile(module, cpu, emit_qk_product, "float16", num_integer_parameters=2)
    add_attention_tile(module, cpu, emit_qk_product, "int16", num_integer_parameters=2)
    add_attention_tile(module, cpu, emit_pv_product, "int8", num_integer_parameters=4)
    add_attention_tile(module, cpu, emit_pv_product, "int4", num_integer_parameters=4)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=format_features(features))
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert [instruction for instruction in instructions if instruction not in assembly] == []


COMPILE_FOR_AMX = """
import sys
from llama.backends.cpu.codegen import cpu_features
# Nothing runs, so the operating system's permission is not needed.
cpu_features.HOST = cpu_features.CpuFeatures(features=cpu_features.HOST.features | cpu_features.AMX_FEATURES)
from llama.backends.cpu.codegen import compiler
from tests.utils.engine import create_engine
for weights in ("auto", "int8"):
    create_engine(sys.argv[1], weights=weights)
for kernel in compiler._compiled.values():
    print(kernel._library.get_asm_str())
"""


@pytest.mark.slow
@pytest.mark.skipif(not HOST.has("sse2"), reason="Numba compiles for the host's architecture")
def test_kernels_compile_for_amx(checkpoint, tmp_path):
    features = format_features([*AVX512_BF16, *AMX_FEATURES])
    environment = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_FOR_AMX, checkpoint("gqa", torch.bfloat16)]
    assembly = subprocess.check_output(command, env=os.environ | environment, text=True)
    instructions = ["ldtilecfg", "tileloaddt1", "tdpbf16ps", "tdpbssd", "tilestored", "tilerelease"]
    assert [instruction for instruction in instructions if instruction not in assembly] == []


@pytest.mark.parametrize("is_permitted", [False, True])
def test_amx_is_used_only_with_permission(monkeypatch, is_permitted):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", format_features(["avx512f", *AMX_FEATURES]))
    monkeypatch.setattr("llama.backends.cpu.codegen.cpu_features._request_amx_permission", lambda: is_permitted)
    assert detect_host_features().features == {"avx512f"} | (AMX_FEATURES if is_permitted else set())


PARITY = "tests/llama/test_hf_parity.py"
BATCH_INVARIANCE = "tests/engine/test_batch_invariance.py::test_output_is_identical_in_a_batch_and_after_a_prefix_hit"
INT8_ACCURACY = "tests/llama/test_strategies.py::test_int8_weights_stay_close"
EXPERTS_TEST = "tests/cpu/test_experts.py::test_16_bit_experts_are_accurate_and_batch_invariant"
STATEFUL_TEST = "tests/cpu/test_stateful_ops.py::test_operation_matches_reference_and_is_batch_invariant"
STATEFUL_TESTS = [f"{STATEFUL_TEST}[{name}]" for name in ("odd delta rule", "latent")]
INT4_TEST = "tests/cpu/test_int4_format.py::test_gemm_is_accurate_and_batch_invariant[shape1-Int4Format]"
INT8_TESTS = [
    INT4_TEST,
    EXPERTS_TEST,
    INT8_ACCURACY,
    f"{BATCH_INVARIANCE}[int8 weights]",
    "tests/llama/test_non_finite.py::test_int8_inputs_propagate_overflow",
]
COMPRESSION_TESTS = [
    "tests/cpu/test_weight_packing.py::test_compression_preserves_every_bit",
    f"{PARITY}::test_large_matrices_are_stored_losslessly",
    f"{BATCH_INVARIANCE}[large bfloat16]",
]


def assert_tests_pass(tests, *options, **environment):
    command = [sys.executable, "-m", "pytest", "-q", *options, *tests]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert re.search(r"\b\d+ passed", result.stdout), f"every test was skipped: {result.stdout[-3000:]}"


@pytest.mark.slow
@pytest.mark.parametrize("features", [AVX2, ["sse2", "avx", "f16c"]], ids=["AVX2", "generic vectors"])
def test_kernels_are_correct_with_fewer_cpu_features(features):
    if not HOST.features >= set(features):
        pytest.skip(f"this CPU lacks some of {features}")
    tests = [
        f"{PARITY}::test_model_type_matches_transformers[hybrid-rope-auto]",
        f"{PARITY}::test_16_bit_checkpoint_matches_transformers[odd-dtype0]",
        f"{PARITY}::test_int8_accumulators_do_not_overflow",
        f"{PARITY}::test_default_kv_dtype_keeps_its_precision_at_any_scale[1.0]",
        *STATEFUL_TESTS,
        *INT8_TESTS,
    ]
    if features == AVX2:
        tests += [*COMPRESSION_TESTS, "tests/cpu/test_int16_format.py"]
    assert_tests_pass(tests, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=format_features(features))


@pytest.mark.slow
@pytest.mark.skipif(not HOST.is_avx2_only, reason="needs AVX2; with AVX-512, the other tests run these kernels")
def test_avx512_kernels_are_correct_on_the_emulator():
    tests = [*COMPRESSION_TESTS, INT8_ACCURACY, INT4_TEST, EXPERTS_TEST]
    assert_tests_pass(tests, "-p", "tests.utils.avx512_emulator")


@pytest.mark.slow
def test_amx_kernels_are_correct_on_the_emulator():
    tests = [
        f"{PARITY}::test_large_matrices_are_stored_losslessly[mamba-dtype1-auto]",
        f"{PARITY}::test_rounded_inputs_stay_close",
        f"{BATCH_INVARIANCE}[large bfloat16]",
        *INT8_TESTS,
    ]
    assert_tests_pass(tests, "-p", "tests.utils.amx_emulator")
