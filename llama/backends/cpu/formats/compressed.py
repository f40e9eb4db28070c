"""bfloat16 weights in 12 bits, without loss. `codegen/weight_compression.py` describes the encoding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.cpu_features import CpuFeatures
from llama.backends.cpu.codegen.ir_values import IRValue, emit_streaming_loop
from llama.backends.cpu.codegen.memory_streams import StreamAddressing
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer, prefetch
from llama.backends.cpu.codegen.weight_compression import (
    BLOCK_WEIGHTS,
    COMPRESSED_BLOCK_LINES,
    NUM_HIGH_BYTES,
    CompressedBlocks,
    DecompressionEmitter,
    ExponentTileEmitter,
    compress_blocks,
)
from llama.backends.cpu.formats.base import WeightFormat
from llama.backends.cpu.formats.packed_weights import GROUP_WEIGHTS, PackedWeights, get_group_address, get_streams
from llama.backends.cpu.formats.weight_packing import PanelWriter, map_slabs, to_panel_order

MAX_EXCEPTION_FRACTION = 0.005  # of a matrix's weights; with more, compression is not worth it


class CompressionMetadata(NamedTuple):
    min_high_byte: int
    first_exceptions: Pointer  # int32 [panel][group]: indices into `exceptions`
    exceptions: Pointer  # int64, as in `CompressedBlocks`


def _get_bits(weight: Tensor) -> np.ndarray:
    return weight.view(torch.uint16).numpy()


def _choose_min_high_byte(weight: Tensor) -> int | None:
    """Return the base whose codes cover the most weights, or None if there would be too many exceptions."""
    num_padded_weights = ceil_div(len(weight), PANEL_WIDTH) * ceil_div(weight.shape[1], GROUP_SIZE) * GROUP_WEIGHTS
    padding_fraction = 1 - weight.numel() / num_padded_weights
    high_bytes = _get_bits(weight[:: max(1, weight.numel() >> 16)]).ravel() >> 8 & 127
    coverage = np.convolve(np.bincount(high_bytes, minlength=128), np.ones(NUM_HIGH_BYTES), "valid") / high_bytes.size
    if weight.numel() >= 1 << 31 or 1 - coverage.max() + padding_fraction > MAX_EXCEPTION_FRACTION:
        return None
    return int(coverage.argmax())


class CompressedFormat(WeightFormat):
    metadata_class = CompressionMetadata
    decompressing_tile_emitter = ExponentTileEmitter

    def supports_cpu(self, cpu: CpuFeatures) -> bool:
        return cpu.supports_compression("bfloat16")

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights | None:
        min_high_byte = _choose_min_high_byte(weight)
        if min_high_byte is None:
            return None
        writer = PanelWriter(allocator, weight.shape, weight.dtype, compressed_block_lines=COMPRESSED_BLOCK_LINES)

        def pack_slab(first_panel: int, slab: Tensor) -> np.ndarray:
            bits = _get_bits(to_panel_order(slab)).ravel()
            lines, indices = compress_blocks(bits, min_high_byte)
            writer.write_blocks(first_panel, lines)
            exceptions: np.ndarray = (indices + first_panel * writer.num_groups * GROUP_WEIGHTS) << 32 | bits[indices]
            return exceptions

        slab_exceptions = map_slabs(pack_slab, weight)
        num_groups = writer.num_panels * writer.num_groups
        # A sentinel ends the search for the next exception. A tile may decompress a little past the last group.
        sentinel = (num_groups + 1) * GROUP_WEIGHTS << 32
        exceptions = torch.from_numpy(np.concatenate([*slab_exceptions, [sentinel]]))
        first_exceptions = torch.searchsorted(exceptions >> 32, torch.arange(num_groups) * GROUP_WEIGHTS)
        metadata = CompressionMetadata(
            min_high_byte=min_high_byte,
            first_exceptions=allocator.copy_tensor(first_exceptions, torch.int32),
            exceptions=allocator.copy_tensor(exceptions, torch.int64),
        )
        return writer.build(metadata)

    @staticmethod
    def emit_decompress(blocks: IRValue, num_weights: IRValue, out: StreamAddressing) -> None:
        decompressor = DecompressionEmitter(blocks, out)
        with emit_streaming_loop(num_weights.ceil_div(BLOCK_WEIGHTS)):
            decompressor.decompress_block()

    @staticmethod
    def get_compressed_blocks(weights: PackedWeights, panel: int, group: int, keeps_output: bool) -> CompressedBlocks:
        metadata = weights.metadata
        index = panel * weights.num_groups + group
        exceptions = metadata.exceptions + metadata.first_exceptions[index]
        prefetch(metadata.first_exceptions + index + 32)
        prefetch(exceptions + 16)
        return CompressedBlocks(
            streams=get_streams(weights, get_group_address(weights, panel, group)),
            min_high_byte=metadata.min_high_byte,
            first_weight=index * GROUP_WEIGHTS,
            exceptions=exceptions,
            keeps_output=int(keeps_output),
        )
