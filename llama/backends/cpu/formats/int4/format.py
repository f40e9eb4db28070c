"""4-bit codes with a scale for each run of 32 inputs, for `--weights int4` and for a checkpoint's `Int4Weight`."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.memory_streams import StreamAddressing
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer, as_floats
from llama.backends.cpu.codegen.simd import LANES, Vec, fma, load, splat
from llama.backends.cpu.formats.activation_packing import Group, load_group
from llama.backends.cpu.formats.base import RowBlock, TileRow, WeightFormat
from llama.backends.cpu.formats.int4.codegen import (
    RUNS_PER_GROUP,
    Int4TileEmitter,
    PackedCodes,
    UnpackingTileEmitter,
    emit_unpack_loop,
)
from llama.backends.cpu.formats.int4.quantize import quantize_inputs, split_scales
from llama.backends.cpu.formats.packed_weights import (
    PackedWeights,
    get_group_address,
    get_group_scales,
    get_streams,
    load_scale,
)
from llama.backends.cpu.formats.weight_packing import PanelWriter, map_slabs
from llama.backends.quantized_weights import ZERO_POINT, Int4Weight, quantize_weights


class Int4Metadata(NamedTuple):
    output_scales: Pointer  # float32 [panel][output], which multiply the runs' float16 scales


class AffineInt4Metadata(NamedTuple):
    """It only identifies the format."""


def _create_writer(allocator: BumpAllocator, shape: torch.Size, values_per_run: int, dtype: torch.dtype) -> PanelWriter:
    scales_per_group = RUNS_PER_GROUP * values_per_run
    return PanelWriter(
        allocator,
        shape,
        torch.int8,
        weights_per_element=2,
        scales_per_output=ceil_div(shape[1], GROUP_SIZE) * scales_per_group,
        scales_per_group=scales_per_group,
        scale_dtype=dtype,
    )


def _write_codes(writer: PanelWriter, first_panel: int, codes: Tensor) -> None:
    """Write a slab's uint8 `codes` [num_panels, 32, num_groups, 64]."""
    words = codes.contiguous().view(torch.int32)
    writer.write_uncompressed(first_panel, (words[..., ::2] | words[..., 1::2] << 4).view(torch.int8))


def _split_into_panels(values: Tensor) -> Tensor:
    """Pad `values` [num_outputs, num_runs] with zeros to [num_panels, 32, the runs of whole groups]."""
    padded = F.pad(values, (0, -values.shape[1] % RUNS_PER_GROUP, 0, -len(values) % PANEL_WIDTH))
    return padded.unflatten(0, (-1, PANEL_WIDTH))


class Int4Format(WeightFormat):
    """Weights of (code − 8) · scale, with float16 scales: 4.5 bits each."""

    metadata_class: ClassVar[type] = Int4Metadata
    tile_emitter = partial(Int4TileEmitter, has_offsets=False)
    decompressing_tile_emitter = partial(UnpackingTileEmitter, has_offsets=False)

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights | None:
        writer = _create_writer(allocator, weight.shape, 1, torch.float16)

        def pack_slab(first_panel: int, slab: Tensor) -> Tensor:
            codes, scales = quantize_weights(slab)
            run_scales, output_scales = split_scales(scales.flatten(-2))
            _write_codes(writer, first_panel, codes)
            writer.write_scales(first_panel, run_scales)
            return output_scales

        return writer.build(Int4Metadata(output_scales=allocator.copy_tensor(torch.cat(map_slabs(pack_slab, weight)))))

    def try_pack_quantized(self, allocator: BumpAllocator, weight: Int4Weight) -> PackedWeights | None:
        scales = _split_into_panels(weight.scales)
        run_scales, output_scales = split_scales(scales)
        if not weight.is_symmetric or not torch.equal(run_scales * output_scales, scales):
            return None
        writer = _create_writer(allocator, weight.shape, 1, torch.float16)
        map_slabs(partial(_write_codes, writer), weight.unpack_codes())
        writer.write_scales(0, run_scales)
        return writer.build(Int4Metadata(output_scales=allocator.copy_tensor(output_scales)))

    @staticmethod
    def emit_decompress(blocks: IRValue, num_weights: IRValue, out: StreamAddressing) -> None:
        emit_unpack_loop(blocks, num_weights, out)

    @staticmethod
    def get_compressed_blocks(weights: PackedWeights, panel: int, group: int, keeps_output: bool) -> PackedCodes:
        streams = get_streams(weights, get_group_address(weights, panel, group))
        return PackedCodes(streams=streams, keeps_output=int(keeps_output))

    @staticmethod
    def pack_activations(weights: PackedWeights, block: RowBlock, x: Pointer, buffer: Pointer, out: TileRow) -> None:
        quantize_inputs(x, weights.num_inputs, out.tile, out.row, False)

    @staticmethod
    def finalize_sums(
        weights: PackedWeights, block: RowBlock, panel: int, row: int, first: Vec, second: Vec
    ) -> tuple[Vec, Vec]:
        output_scales = weights.metadata.output_scales + panel * PANEL_WIDTH
        return first * load(output_scales), second * load(output_scales + LANES)

    @staticmethod
    def dequantize_group(weights: PackedWeights, panel: int, lane: int, group: int, raw: Pointer) -> tuple[Group, Any]:
        a, b, c, d = load_group(raw, GROUP_SIZE)
        scales = get_group_scales(weights, panel, group) + lane
        first = splat(load_scale(scales, as_floats(raw)))
        second = splat(load_scale(scales + PANEL_WIDTH, as_floats(raw)))
        zero = splat(ZERO_POINT)
        values = (a - zero) * first, (b - zero) * first, (c - zero) * second, (d - zero) * second
        return values, weights.metadata.output_scales[panel * PANEL_WIDTH + lane]


class AffineInt4Format(Int4Format):
    """Weights of code · scale + offset, with float32 scales and offsets: 6 bits each. It holds any `Int4Weight`."""

    metadata_class = AffineInt4Metadata
    tile_emitter = partial(Int4TileEmitter, has_offsets=True)
    decompressing_tile_emitter = partial(UnpackingTileEmitter, has_offsets=True)
    finalize_sums = staticmethod(WeightFormat.finalize_sums)

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> None:
        return None

    def try_pack_quantized(self, allocator: BumpAllocator, weight: Int4Weight) -> PackedWeights:
        writer = _create_writer(allocator, weight.shape, 2, torch.float32)
        map_slabs(partial(_write_codes, writer), weight.unpack_codes())
        pairs = torch.stack([_split_into_panels(weight.scales), _split_into_panels(weight.offsets)], -1)
        writer.write_scales(0, pairs.flatten(-2))
        return writer.build(AffineInt4Metadata())

    @staticmethod
    def pack_activations(weights: PackedWeights, block: RowBlock, x: Pointer, buffer: Pointer, out: TileRow) -> None:
        quantize_inputs(x, weights.num_inputs, out.tile, out.row, True)

    @staticmethod
    def dequantize_group(weights: PackedWeights, panel: int, lane: int, group: int, raw: Pointer) -> tuple[Group, Any]:
        a, b, c, d = load_group(raw, GROUP_SIZE)
        scales = get_group_scales(weights, panel, group) + lane
        first_scale = splat(scales[0])
        first_offset = splat(scales[PANEL_WIDTH])
        second_scale = splat(scales[2 * PANEL_WIDTH])
        second_offset = splat(scales[3 * PANEL_WIDTH])
        values = (
            fma(a, first_scale, first_offset),
            fma(b, first_scale, first_offset),
            fma(c, second_scale, second_offset),
            fma(d, second_scale, second_offset),
        )
        return values, np.float32(1)
