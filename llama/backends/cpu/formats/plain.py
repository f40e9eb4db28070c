"""float32, float16 or bfloat16 weights, stored as they are."""

from typing import NamedTuple

from torch import Tensor

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.formats.base import WeightFormat
from llama.backends.cpu.formats.packed_weights import PackedWeights
from llama.backends.cpu.formats.weight_packing import PanelWriter, map_slabs


class PlainMetadata(NamedTuple):
    """It only identifies the format."""


class PlainFormat(WeightFormat):
    metadata_class = PlainMetadata

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights:
        writer = PanelWriter(allocator, weight.shape, weight.dtype)
        map_slabs(writer.write_uncompressed, weight)
        return writer.build(PlainMetadata())
