"""`pytest -p tests.utils.avx512_emulator` runs the AVX-512 kernels, without VNNI and BF16, on a CPU with AVX2.

LLVM splits generic vector operations itself. The intrinsics that kernels call work within 16 bytes, so each can be
replaced by its AVX2 form on the two halves.
"""

from llvmlite import ir

from llama.backends.cpu.codegen import cpu_features, pointers

# This must precede the import of any kernel. The fake feature gives these kernels their own key in the kernel cache.
cpu_features.HOST = cpu_features.CpuFeatures(
    features=cpu_features.HOST.features - {"avxvnni"} | {"avx512f", "avx512bw", "emulated"}
)

from llama.backends.cpu.codegen.simd import emit_shuffle  # noqa: E402

AVX2_INTRINSICS = {
    "llvm.x86.avx512.pshuf.b.512": "llvm.x86.avx2.pshuf.b",
    "llvm.x86.avx512.pmaddubs.w.512": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
}
emit_native_call = pointers.emit_call


def emit_emulated_call(builder, name, result_type, *operands):
    if name not in AVX2_INTRINSICS:
        return emit_native_call(builder, name, result_type, *operands)
    half_type = ir.VectorType(result_type.element, result_type.count // 2)
    num_lanes = operands[0].type.count
    results = []
    for lanes in (range(num_lanes // 2), range(num_lanes // 2, num_lanes)):
        halves = [emit_shuffle(builder, operand, lanes) for operand in operands]
        results.append(emit_native_call(builder, AVX2_INTRINSICS[name], half_type, *halves))
    return emit_shuffle(builder, results[0], range(result_type.count), results[1])


pointers.emit_call = emit_emulated_call
