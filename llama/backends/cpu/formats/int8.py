"""int8 weights with a scale for each group of 64 inputs, for `--weights int8`.

Each group of the weights and of the inputs is rotated by a Hadamard transform. That leaves the product unchanged and
spreads outliers over their group, which halves the quantization error.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.integer_dot import INT16_RUN_SIZE, MAX_WEIGHT_NORM
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE
from llama.backends.cpu.codegen.pointers import Pointer, as_floats
from llama.backends.cpu.formats.activation_packing import Group, apply_hadamard, load_group, quantize_row_int8
from llama.backends.cpu.formats.base import RowBlock, TileRow, WeightFormat
from llama.backends.cpu.formats.packed_weights import PackedWeights, get_group_scales, load_scale
from llama.backends.cpu.formats.weight_packing import PanelWriter, map_slabs

_SIGN_FLIP = -128 if HOST.needs_unsigned_weights else 0  # XOR with it converts to the stored bytes, and back
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)


class Int8Metadata(NamedTuple):
    """It only identifies the format."""


class HadamardInt8Format(WeightFormat):
    metadata_class = Int8Metadata

    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights:
        num_groups = ceil_div(weight.shape[1], GROUP_SIZE)
        writer = PanelWriter(allocator, weight.shape, torch.int8, scales_per_output=num_groups)

        def pack_slab(first_panel: int, slab: Tensor) -> None:
            quantized, scales = self._quantize_slab(slab)
            writer.write_uncompressed(first_panel, quantized)
            writer.write_scales(first_panel, scales)

        map_slabs(pack_slab, weight)
        return writer.build(Int8Metadata())

    def _quantize_slab(self, slab: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stored bytes in the shape of `slab`, and their scales [num_panels, 32, num_groups]."""
        rotated = slab.float() @ (_HADAMARD / GROUP_SIZE)
        # AMX sums a whole output as integers, so all of its groups share one scale.
        ranges = rotated.abs().amax((-2, -1) if self.activations.uses_amx else -1, keepdim=True)
        if HOST.uses_int16_accumulators:
            squares = rotated.square().unflatten(-1, (-1, INT16_RUN_SIZE // 4, 2, 2))
            squared_norms = squares.sum(-3).sum(-1)  # [..., run, half of a lane]
            ranges = ranges.maximum(squared_norms.flatten(-2).amax(-1, keepdim=True).sqrt() * (127 / MAX_WEIGHT_NORM))
        # The margin keeps the weights within 127 after the scale is rounded to bfloat16.
        scales = (ranges * (1.004 / 127)).clamp_min(1e-30).bfloat16()
        return (rotated / scales).round_().to(torch.int8) ^ _SIGN_FLIP, scales[..., 0].expand(slab.shape[:-1])

    @staticmethod
    def pack_activations(weights: PackedWeights, block: RowBlock, x: Pointer, buffer: Pointer, out: TileRow) -> None:
        quantize_row_int8(x, weights.num_inputs, buffer, out.tile, out.row)

    @staticmethod
    def dequantize_group(weights: PackedWeights, panel: int, lane: int, group: int, raw: Pointer) -> tuple[Group, Any]:
        for i in range(GROUP_SIZE):
            raw[i] ^= _SIGN_FLIP
        values = apply_hadamard(load_group(raw, GROUP_SIZE))
        return values, load_scale(get_group_scales(weights, panel, group) + lane, as_floats(raw))
