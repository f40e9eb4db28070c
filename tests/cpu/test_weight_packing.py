"""The choice of a weight format, and the losslessness of exponent compression."""

import numpy as np
import pytest
import torch

from llama.backends.cpu.allocator import BumpAllocator, get_data_address
from llama.backends.cpu.codegen.cpu_features import AMX_FEATURES, HOST, CpuFeatures
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, NUM_STREAMS, StreamLayout
from llama.backends.cpu.codegen.microkernel import ELEMENTS_PER_WORD, PANEL_WIDTH
from llama.backends.cpu.formats import registry
from llama.backends.cpu.formats.compressed import CompressedFormat
from llama.backends.cpu.formats.dispatch import decompress, get_compressed_blocks
from llama.backends.cpu.formats.int8 import HadamardInt8Format
from llama.backends.cpu.formats.int16.format import Int16Format
from llama.backends.cpu.formats.packed_weights import GROUP_WEIGHTS
from llama.backends.cpu.formats.plain import PlainFormat
from llama.backends.cpu.graph import KernelGraph
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS
from llama.options import ModelOptions
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

INTEL_AVX512 = {"avx2", "avx512f", "avx512bf16"}
CPU_FEATURES = {
    "NEON": {"neon"},
    "AVX2": {"avx2"},
    "Intel AVX-512": INTEL_AVX512,
    "AMD AVX-512": INTEL_AVX512 | {"sse4a"},
    "AMX": INTEL_AVX512 | AMX_FEATURES,
}


@pytest.mark.parametrize(
    ("cpu_name", "dtype", "options", "properties", "expected"),
    [
        ("NEON", "bfloat16", {}, {}, PlainFormat(registry.FLOAT32)),
        ("AVX2", "float16", {}, {}, PlainFormat(registry.FLOAT32)),
        ("AVX2", "bfloat16", {}, {}, Int16Format(registry.INT16)),
        ("AVX2", "bfloat16", {}, {"is_recurrent": True}, CompressedFormat(registry.FLOAT32)),
        ("AVX2", "bfloat16", {}, {"num_weights": 4096}, CompressedFormat(registry.FLOAT32)),
        ("AVX2", "float32", {"weights": "int8"}, {}, HadamardInt8Format(registry.INT8)),
        ("AVX2", "float32", {"weights": "int8"}, {"precision": "exact"}, PlainFormat(registry.FLOAT32)),
        ("Intel AVX-512", "bfloat16", {}, {}, CompressedFormat(registry.FLOAT32)),
        ("AMD AVX-512", "bfloat16", {}, {}, CompressedFormat(registry.BFLOAT16)),
        ("AMD AVX-512", "bfloat16", {}, {"precision": "exact_inputs"}, CompressedFormat(registry.FLOAT32)),
        ("AMX", "bfloat16", {}, {}, CompressedFormat(registry.AMX_BFLOAT16)),
        ("AMX", "bfloat16", {}, {"is_recurrent": True}, CompressedFormat(registry.AMX_SPLIT_BFLOAT16)),
        ("AMX", "bfloat16", {"kv_dtype": "float32"}, {}, CompressedFormat(registry.FLOAT32)),
        ("AMX", "bfloat16", {"weights": "int8"}, {}, HadamardInt8Format(registry.AMX_SPLIT_INT8)),
    ],
)
def test_table_gives_the_preferred_format_first(cpu_name, dtype, options, properties, expected):
    cpu = CpuFeatures(features=frozenset(CPU_FEATURES[cpu_name]))
    formats = registry.find_formats(dtype, ModelOptions(**options), cpu=cpu, **{"is_recurrent": False} | properties)
    assert formats[0] == expected


def test_format_without_its_own_metadata_class_is_rejected():
    with pytest.raises(TypeError, match="needs its own metadata_class"):
        type("DerivedFormat", (PlainFormat,), {})


def decompress_matrix(args_pointer, batch_pointer, task, scratch):
    weights, out = args_pointer[0]
    if task != COUNT_TASKS:
        num_weights = weights.num_panels * weights.num_groups * GROUP_WEIGHTS
        decompress(weights, get_compressed_blocks(weights, 0, 0, True), num_weights, out)
    return 1


@pytest.mark.skipif(not HOST.supports_compression("bfloat16"), reason="this CPU does not compress weights")
@pytest.mark.parametrize("deviation", [1e-34, 0.02, 1e36])
def test_compression_preserves_every_bit(deviation):
    """Some weights are random bits: isolated ones, a run, the first and the last. The matrix has several slabs."""
    rng = np.random.default_rng(7)
    dtype = torch.bfloat16
    weight = torch.from_numpy(rng.normal(0, deviation, (1600, 384))).to(dtype)
    indices = [0, *rng.integers(weight.numel(), size=500), *range(1000, 1200), -1]
    noise = rng.integers(256, size=(len(indices), dtype.itemsize), dtype=np.uint8)
    weight.view(torch.uint8).view(-1, dtype.itemsize)[indices] = torch.from_numpy(noise)
    allocator = BumpAllocator()
    packed = CompressedFormat(registry.FLOAT32).try_pack_weights(allocator, weight)
    assert allocator.num_bytes < 0.9 * weight.nbytes

    out = torch.zeros_like(weight).view(NUM_STREAMS, -1)
    streams = StreamLayout(start=get_data_address(out), stream_stride=out[0].nbytes, num_streams=NUM_STREAMS)
    graph = KernelGraph(max_num_rows=1, num_threads=1)
    graph.add_kernel(decompress_matrix, (packed, streams))
    thread_pool = graph.create_thread_pool(allocator)
    thread_pool.run()
    thread_pool.shutdown()

    per_word = ELEMENTS_PER_WORD["bfloat16"]
    words = weight.view(torch.uint8).view(-1, PANEL_WIDTH, 384 // per_word, per_word * dtype.itemsize)
    actual = out.view(torch.uint8).view(NUM_STREAMS, -1, CACHE_LINE_BYTES).transpose(0, 1)
    assert torch.equal(actual.flatten(), words.transpose(1, 2).flatten())
