"""Group-wise 4-bit weights, in the form in which they pass from a checkpoint to a back end without loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

INT4_GROUP_SIZE = 32  # the consecutive inputs that share a scale and an offset
ZERO_POINT = 8  # the code of zero, in a format without offsets


@dataclass(frozen=True, kw_only=True)
class Int4Weight:
    """A matrix [..., out_features, in_features] whose elements are scale · code + offset, with codes from 0 to 15.

    It holds Q4_0 (offset = −8 · scale), Q4_K, AWQ, GPTQ and compressed-tensors exactly. A format with larger groups
    repeats its scales and offsets. `in_features` is a multiple of `INT4_GROUP_SIZE`.
    """

    packed_codes: Tensor  # uint8 [..., out_features, in_features / 2]; the even input is in the low four bits
    scales: Tensor  # float32 [..., out_features, in_features / 32], of either sign
    offsets: Tensor  # like `scales`
    dtype: torch.dtype  # of the model's activations, as if the weight were not quantized

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, offsets: Tensor, dtype: torch.dtype) -> "Int4Weight":
        """Pack `codes`, uint8 [..., out_features, in_features]."""
        packed_codes = codes[..., ::2] | codes[..., 1::2] << 4
        return cls(packed_codes=packed_codes, scales=scales.float(), offsets=offsets.float(), dtype=dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.packed_codes.shape[:-1], 2 * self.packed_codes.shape[-1]])

    @property
    def is_symmetric(self) -> bool:
        """Whether every element is (code − 8) · scale."""
        return torch.equal(self.offsets, self.scales * -ZERO_POINT)

    def __len__(self) -> int:
        return len(self.packed_codes)

    def unpack_codes(self) -> Tensor:
        """Return uint8 [..., out_features, in_features]."""
        return torch.stack([self.packed_codes & 15, self.packed_codes >> 4], -1).flatten(-2)


#: The weight of a matrix multiplication. Both types have `shape`, `dtype` and `len`.
Weight = Tensor | Int4Weight


def quantize_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return uint8 codes like `weights` [..., 32 · n], and scales [..., n], with weights ≈ (code − 8) · scale.

    The codes are Q4_0's, which maps a group's largest weight to −8. The scale is then refitted by least squares.
    """
    groups = weights.float().unflatten(-1, (-1, INT4_GROUP_SIZE))
    lowest = groups.amin(-1, keepdim=True)
    highest = groups.amax(-1, keepdim=True)
    extremes = torch.where(highest > -lowest, highest, lowest)
    levels = (groups / (extremes / -ZERO_POINT)).nan_to_num_(0, 0, 0).round_().clamp_(-ZERO_POINT, 15 - ZERO_POINT)
    scales = torch.linalg.vecdot(groups, levels) / torch.linalg.vecdot(levels, levels).clamp_min(1)
    return levels.add_(ZERO_POINT).to(torch.uint8).flatten(-2), scales


def dequantize(weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
    """Return a quantized `weight` as a tensor of `dtype`, by default its own. A tensor is returned unchanged."""
    if isinstance(weight, Tensor):
        return weight
    groups = weight.unpack_codes().unflatten(-1, (-1, INT4_GROUP_SIZE)).float()
    return groups.mul_(weight.scales[..., None]).add_(weight.offsets[..., None]).flatten(-2).to(dtype or weight.dtype)


def map_rows(weight: Weight, function: Callable[[Tensor], Tensor]) -> Weight:
    """Apply `function`, which may select, reorder, repeat, zero or move whole rows, but not compute with them."""
    if isinstance(weight, Tensor):
        return function(weight)
    return replace(
        weight,
        packed_codes=function(weight.packed_codes),
        scales=function(weight.scales),
        offsets=function(weight.offsets),
    )


def concatenate_rows(weights: Sequence[Weight]) -> Weight:
    """Concatenate `weights` along the first axis. Unless all are quantized, the result is dequantized."""
    quantized = [weight for weight in weights if isinstance(weight, Int4Weight)]
    if len(quantized) < len(weights):
        return torch.cat([dequantize(weight) for weight in weights])
    return replace(
        quantized[0],
        packed_codes=torch.cat([weight.packed_codes for weight in quantized]),
        scales=torch.cat([weight.scales for weight in quantized]),
        offsets=torch.cat([weight.offsets for weight in quantized]),
    )
