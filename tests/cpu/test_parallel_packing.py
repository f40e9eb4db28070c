"""Weights that several threads pack are the same as those that one packs."""

import pytest
import torch

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.formats import weight_packing
from llama.backends.cpu.formats.compressed import CompressedFormat
from llama.backends.cpu.formats.int8 import HadamardInt8Format
from llama.backends.cpu.formats.int16.format import Int16Format
from llama.backends.cpu.formats.plain import PlainFormat
from llama.backends.cpu.formats.registry import FLOAT32, INT8, INT16

FORMATS = [PlainFormat(FLOAT32), CompressedFormat(FLOAT32), Int16Format(INT16), HadamardInt8Format(INT8)]


@pytest.mark.parametrize("weight_format", FORMATS, ids=lambda weight_format: type(weight_format).__name__)
def test_parallel_packing_writes_the_same_bytes(monkeypatch, weight_format):
    weight = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    monkeypatch.setattr(weight_packing, "SLAB_WEIGHTS", 1 << 14)
    num_threads = torch.get_num_threads()

    def pack_bytes():
        allocator = BumpAllocator(huge_pages=False)
        assert weight_format.try_pack_weights(allocator, weight)
        return allocator._regions[0][: allocator.num_bytes]

    expected = pack_bytes()
    monkeypatch.setattr(weight_packing, "MIN_PARALLEL_WEIGHTS", 0)
    assert torch.equal(pack_bytes(), expected)
    assert torch.get_num_threads() == num_threads
