"""The instruction sets that kernels may use: those of the host, or those in Numba's NUMBA_CPU_FEATURES."""

import ctypes
import sys
from dataclasses import dataclass

import numba
from llvmlite import binding

AMX_FEATURES = frozenset({"amx-tile", "amx-bf16", "amx-int8"})
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


@dataclass(frozen=True)
class CpuFeatures:
    """A set of LLVM feature names, and the code generation choices that follow from it."""

    features: frozenset[str]

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni") or self.has("avxvnni")

    @property
    def has_amx(self) -> bool:
        return self.features >= AMX_FEATURES

    @property
    def is_amd(self) -> bool:
        return self.has("sse4a")

    @property
    def is_avx2_only(self) -> bool:
        """Registers are scarce: a full tile leaves four of AVX2's free, and each holds half a vector."""
        return self.has("avx2") and not self.has("avx512f")

    @property
    def has_fast_bfloat16_dot(self) -> bool:
        """Whether bfloat16 is faster than float32. Intel's vector instruction for it has half the throughput."""
        return self.has_amx or (self.has("avx512bf16") and self.is_amd)

    @property
    def uses_int16_accumulators(self) -> bool:
        """Without VNNI, x86 multiplies int8 into int16, and widening each product would double the time."""
        return self.has("avx2") and not (self.has_vnni or self.has_amx)

    @property
    def needs_unsigned_weights(self) -> bool:
        """The vector instructions of x86 multiply unsigned bytes by signed ones."""
        return self.has("avx2") and not self.has_amx

    @property
    def uses_int16_gemm(self) -> bool:
        """Whether the int16 weight format is available. It is laid out for AVX2's registers and memory streams."""
        return self.is_avx2_only and not self.has_amx

    @property
    def num_accumulators(self) -> int:
        """The 16-lane vectors that stay in registers beside a tile's operands: three quarters of the register file."""
        return 24 if self.has("avx512f") else 6

    @property
    def num_streams(self) -> int:
        """The memory streams of a weight matrix. Zen 3 reads 1.3× faster from several; AVX-512 cores are untested."""
        return 4 if self.is_avx2_only and not self.has_amx else 1

    def supports_compression(self, dtype: str) -> bool:
        """Vectors narrower than AVX2's decompress weights more slowly than memory delivers them."""
        return self.has("avx2") and dtype in ("bfloat16", "int16")

    def count_accumulator_sets(self, x_dtype: str, weight_bytes: int) -> int:
        """Return the number of partial sums of each output.

        One row fills only two AVX-512 registers, which is too few to hide the FMA latency with widened weights.
        """
        return 2 if self.has("avx512f") and weight_bytes == 2 and x_dtype == "float32" else 1


def _request_amx_permission() -> bool:
    """Linux kills a process that uses AMX without permission. Kernels before 5.16 and some sandboxes deny it."""
    request = map(ctypes.c_long, (_ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and ctypes.CDLL(None).arch_prctl(*request) == 0


def detect_host_features() -> CpuFeatures:
    flags = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    if flags is None:
        flags = binding.get_host_cpu_features().flatten()
    cpu = CpuFeatures(features=frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+")))
    if cpu.has_amx and not _request_amx_permission():
        return CpuFeatures(features=cpu.features - AMX_FEATURES)
    return cpu


HOST = detect_host_features()
