"""The `WeightFormat` of int16 weights. AVX2 multiplies int16 1.5× as fast as float32."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.ir_values import IRValue, emit_streaming_loop
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamAddressing
from llama.backends.cpu.codegen.microkernel import CHUNK_WORDS, GROUP_SIZE, PANEL_WIDTH, SCALES_OFFSET
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_floats,
    as_ints,
    as_shorts,
    ceil_div,
    jit_function,
    jit_inline,
    prefetch,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, Vec, fma, load, reduce_sum, splat, store, store_two
from llama.backends.cpu.codegen.weight_compression import BLOCK_WEIGHTS
from llama.backends.cpu.formats.activation_packing import GROUP_VECTORS, Group, load_group, store_group
from llama.backends.cpu.formats.base import RowBlock, TileRow, WeightFormat
from llama.backends.cpu.formats.int16.codegen import (
    INT16_BLOCK_LINES,
    Int16TileEmitter,
    emit_decode_columns,
    encode_blocks,
)
from llama.backends.cpu.formats.int16.outlier_codegen import SPAN_INPUTS
from llama.backends.cpu.formats.int16.outliers import (
    get_outliers,
    get_row_buffer,
    multiply_outliers,
    reserve_outlier_scratch,
    transpose_full_band,
)
from llama.backends.cpu.formats.int16.quantize import Int16Metadata, Int16Quantizer, SlabMetadata
from llama.backends.cpu.formats.packed_weights import PackedWeights, load_scale
from llama.backends.cpu.formats.weight_packing import PanelWriter, map_slabs, to_panel_order


@jit_inline
def _load_scaled_group(x: Pointer, scales: Pointer) -> Group:
    values = load_group(x, GROUP_SIZE)
    factors = load_group(scales, GROUP_SIZE)
    return values[0] * factors[0], values[1] * factors[1], values[2] * factors[2], values[3] * factors[3]


@jit_function
def _quantize_row_int16(
    x: Pointer, width: int, metadata: Int16Metadata, copy: Pointer, tile: Pointer, row: int
) -> None:
    """Store `x` [width] as int16 in row `row` of `tile`, and as float32 in `copy`, padded to whole groups."""
    num_groups = ceil_div(width, GROUP_SIZE)
    for index in range(num_groups):
        start = index * GROUP_SIZE
        store_group(copy + start, load_group(x + start, width - start))
        a, b, c, d = _load_scaled_group(copy + start, metadata.input_scales + start)
        norm = math.sqrt(reduce_sum(fma(a, a, b * b) + fma(c, c, d * d)) + np.float32(1e-30))
        tile[(2 * index + 1) * CHUNK_WORDS + SCALES_OFFSET + row] = norm * np.float32(1 / metadata.max_input_norm)
    for index in range(num_groups):
        start = index * GROUP_SIZE
        a, b, c, d = _load_scaled_group(copy + start, metadata.input_scales + start)
        chunk = tile + 2 * index * CHUNK_WORDS
        factor = splat(np.float32(1) / chunk[CHUNK_WORDS + SCALES_OFFSET + row])
        store_two(as_shorts(chunk + row * LANES), a * factor, b * factor)
        store_two(as_shorts(chunk + (CHUNK_WORDS + row * LANES)), c * factor, d * factor)


class Int16Format(WeightFormat):
    metadata_class = Int16Metadata
    decompressing_tile_emitter = Int16TileEmitter

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights | None:
        quantizer = Int16Quantizer(weight)
        if not quantizer.is_beneficial:
            return None
        writer = PanelWriter(
            allocator, weight.shape, torch.int16, compressed_block_lines=INT16_BLOCK_LINES, scales_per_output=1
        )

        def pack_slab(first_panel: int, slab: Tensor) -> SlabMetadata:
            integers, scales, metadata = quantizer.quantize_slab(slab)
            writer.write_blocks(first_panel, encode_blocks(to_panel_order(integers).numpy()))
            writer.write_scales(first_panel, scales)
            return metadata

        return writer.build(quantizer.pack_metadata(allocator, map_slabs(pack_slab, weight)))

    def reserve_scratch(self, layout: ScratchLayout, weights: PackedWeights, block_rows: int) -> tuple[int, ...]:
        return reserve_outlier_scratch(layout, weights, block_rows)

    @staticmethod
    def emit_decompress(blocks: IRValue, num_weights: IRValue, out: StreamAddressing) -> None:
        source = StreamAddressing(out.cpu, blocks)
        with emit_streaming_loop(num_weights.ceil_div(BLOCK_WEIGHTS)) as block:
            offset = block * CACHE_LINE_BYTES
            for word in range(2):
                for vector in range(2):
                    columns = emit_decode_columns(source, offset, word, vector)
                    out.locate(out.start + offset, (2 * word + vector) * CACHE_LINE_BYTES).store(columns)

    @staticmethod
    def pack_activations(weights: PackedWeights, block: RowBlock, x: Pointer, buffer: Pointer, out: TileRow) -> None:
        copy = get_row_buffer(weights, block, out.index_in_block)
        _quantize_row_int16(x, weights.num_inputs, weights.metadata, copy, out.tile, out.row)
        transpose_full_band(weights, block, out.index_in_block)

    @staticmethod
    def begin_panel(weights: PackedWeights, block: RowBlock, panel: int, prefetch_address: Pointer) -> int:
        prefetch(weights.scales + panel * PANEL_WIDTH)
        return multiply_outliers(weights, block, panel, prefetch_address)

    @staticmethod
    def finalize_sums(
        weights: PackedWeights, block: RowBlock, panel: int, row: int, first: Vec, second: Vec
    ) -> tuple[Vec, Vec]:
        scales = weights.scales + panel * PANEL_WIDTH
        products = block.scratch + (block.offsets.products + row * PANEL_WIDTH)
        return fma(first, load(scales), load(products)), fma(second, load(scales + LANES), load(products + LANES))

    @staticmethod
    def dequantize_group(weights: PackedWeights, panel: int, lane: int, group: int, raw: Pointer) -> tuple[Group, Any]:
        start = group * GROUP_SIZE
        integers = load_group(raw, GROUP_SIZE)
        values = as_floats(raw)
        output_scale = splat(load_scale(weights.scales + (panel * PANEL_WIDTH + lane), values))
        for vector in range(GROUP_VECTORS):
            input_scales = load(weights.metadata.input_scales + (start + vector * LANES))
            store(values + vector * LANES, integers[vector] * output_scale * input_scales)
        outliers, num_outliers = get_outliers(weights, panel, start)
        for i in range(num_outliers):
            offset = (outliers[i] & 0xFFFF) - (start % SPAN_INPUTS * PANEL_WIDTH + lane)
            is_in_group = offset & ~((GROUP_SIZE - 1) * PANEL_WIDTH) == 0
            if is_in_group and outliers[i]:  # a zero is padding
                as_ints(values)[offset // PANEL_WIDTH] = outliers[i] & -0x10000
        return load_group(values, GROUP_SIZE), np.float32(1)
