"""The storage formats of weights and of the KV cache.

A new format needs a class and a table entry here, and its conversion in the kernels: `multiply_vectors`,
`multiply_tile` and `embedding_kernel` for weights, and `store_kv`, `load_kv` and `_update_softmax` for the cache.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cache.common.dtypes import SCALE_BYTES
from cache.common.errors import UserError
from llama.backends.quantized_weights import INT4_GROUP_SIZE, ZERO_POINT, Int4Weight, quantize_weights
from llama.options import WeightsName

QUANTIZATION_CHUNK_ROWS = 4096  # so that no float32 copy of a whole weight is made


class PackedWeight(NamedTuple):
    values: Tensor  # [out_features, in_features]; if uint8, the `packed_codes` of an `Int4Weight`
    #: For int8, float32 [out_features]. For 4-bit codes, float16 [out_features, num_groups] with a zero point of 8, or
    #: float32 [out_features, num_groups, scale and offset].
    scales: Tensor | None


class WeightFormat(ABC):
    supports_cublas: ClassVar[bool]

    @abstractmethod
    def pack(self, weight: Tensor) -> PackedWeight:
        """Convert a contiguous `weight` [out_features, in_features] from the checkpoint's dtype."""


class UnquantizedWeightFormat(WeightFormat):
    """Keeps the checkpoint's dtype."""

    supports_cublas = True

    def pack(self, weight: Tensor) -> PackedWeight:
        return PackedWeight(values=weight, scales=None)


class Int8WeightFormat(WeightFormat):
    """Symmetric int8, with a scale for each output."""

    supports_cublas = False

    def pack(self, weight: Tensor) -> PackedWeight:
        values = torch.empty_like(weight, dtype=torch.int8)
        scales = weight.new_empty(len(weight), dtype=torch.float32)
        for start in range(0, len(weight), QUANTIZATION_CHUNK_ROWS):
            rows = slice(start, start + QUANTIZATION_CHUNK_ROWS)
            scales[rows] = weight[rows].abs().amax(1).float().clamp_min(1e-30) / 127
            values[rows] = (weight[rows] / scales[rows, None]).round_()
        return PackedWeight(values=values, scales=scales)


class Int4WeightFormat(WeightFormat):
    """4-bit codes in groups of 32 inputs. A matrix whose width is not a multiple of that is stored as int8."""

    supports_cublas = False

    def pack(self, weight: Tensor) -> PackedWeight:
        if weight.shape[1] % INT4_GROUP_SIZE:
            return Int8WeightFormat().pack(weight)
        chunks = [quantize_weights(rows) for rows in weight.split(QUANTIZATION_CHUNK_ROWS)]
        codes = torch.cat([codes for codes, _ in chunks])
        scales = torch.cat([scales for _, scales in chunks]).half().float()
        return self.pack_quantized(Int4Weight.from_codes(codes, scales, scales * -ZERO_POINT, weight.dtype))

    def pack_quantized(self, weight: Int4Weight) -> PackedWeight:
        """Convert `weight` without loss."""
        scales = weight.scales.half()
        if not weight.is_symmetric or not torch.equal(scales.float(), weight.scales):
            scales = torch.stack([weight.scales, weight.offsets], -1)
        return PackedWeight(values=weight.packed_codes.contiguous(), scales=scales.contiguous())


WEIGHT_FORMATS: dict[WeightsName, WeightFormat] = {
    "auto": UnquantizedWeightFormat(),
    "int8": Int8WeightFormat(),
    "int4": Int4WeightFormat(),
}


@dataclass(frozen=True, kw_only=True)
class KVFormat:
    storage_dtype: torch.dtype
    max_value: float  # the largest magnitude that is stored
    has_scales: bool = False  # a float32 scale for each key and each value
    key_packing: int = 1  # the elements of a key that one element of `storage_dtype` holds: 2 for 4 bits
    value_packing: int = 1

    def get_operand_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which attention multiplies its matrices."""
        if self.has_scales or model_dtype == torch.float32:
            return model_dtype
        return self.storage_dtype

    def check_alignment(self, unit_bytes: int) -> None:
        """Raise `UserError` if units of `unit_bytes` would misalign the scales."""
        if self.has_scales and unit_bytes % SCALE_BYTES:
            raise UserError("on a GPU, --kv-dtype int8 with an odd head size needs a --block-size of 2 or more")


KV_FORMATS = {
    "float32": KVFormat(storage_dtype=torch.float32, max_value=3e38),
    "bfloat16": KVFormat(storage_dtype=torch.bfloat16, max_value=3e38),
    "float16": KVFormat(storage_dtype=torch.float16, max_value=torch.finfo(torch.float16).max),
    "int8": KVFormat(storage_dtype=torch.int8, max_value=127.0, has_scales=True),
    "k8v4": KVFormat(storage_dtype=torch.int8, max_value=127.0, has_scales=True, value_packing=2),
    "int4": KVFormat(storage_dtype=torch.int8, max_value=127.0, has_scales=True, key_packing=2, value_packing=2),
}
