"""The frequencies of rotary embeddings, in float64 because a window's positions grow far past the trained context."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from llama.config import RopeConfig


@dataclass(frozen=True, kw_only=True)
class HeadRotation:
    """A model's rotation of a head, in terms of that of `AttentionSpec`, which pairs i with i + head_dim / 2.

    Where only the head's first elements rotate, reordering queries and keys alike gives those pairs and changes no
    score. The other pairs get a frequency of zero.
    """

    inv_freq: Tensor | None = None
    rope_scale: float = 1.0
    order: Tensor | None = None  # [head_dim]: the checkpoint's index of each element
    query_factors: Tensor | None = None  # [head_dim], after reordering: a scale that only the rotated elements have

    def reorder(self, tensor: Tensor) -> Tensor:
        """Reorder each head along the first axis of `tensor`."""
        if self.order is None:
            return tensor
        return tensor.unflatten(0, (-1, len(self.order)))[:, self.order].flatten(0, 1)

    def reorder_queries(self, tensor: Tensor) -> Tensor:
        """Like `reorder`, and also apply `query_factors`. `tensor` must be the last weight before the rotation."""
        tensor = self.reorder(tensor)
        if self.query_factors is None:
            return tensor
        factors = self.query_factors.to(tensor.device).repeat(len(tensor) // len(self.query_factors))
        return (tensor.movedim(0, -1) * factors).movedim(-1, 0).to(tensor.dtype)


def compute_head_rotation(rope: RopeConfig | None, head_dim: int) -> HeadRotation:
    if rope is None:
        return HeadRotation()
    rotary_dim = head_dim if rope.kind == "proportional" else int(head_dim * rope.fraction)
    inv_freq, rope_scale = compute_rope_parameters(rope, rotary_dim)
    if rotary_dim == head_dim:
        return HeadRotation(inv_freq=inv_freq, rope_scale=rope_scale)
    indices = torch.arange(head_dim)
    order = torch.cat([indices[:rotary_dim].view(2, -1), indices[rotary_dim:].view(2, -1)], 1).flatten()
    return HeadRotation(
        inv_freq=F.pad(inv_freq, (0, (head_dim - rotary_dim) // 2)),
        order=order,
        query_factors=None if rope_scale == 1 else torch.where(order < rotary_dim, rope_scale**2, 1.0),
    )


@cache
def compute_rope_parameters(rope: RopeConfig, head_dim: int) -> tuple[Tensor, float]:
    """Return inv_freq [head_dim / 2] in radians per position, and the factor on the cosines and sines."""
    pair_indices = torch.arange(head_dim // 2, dtype=torch.float64)
    inv_freq = rope.theta ** (-2 * pair_indices / head_dim)
    scaling = rope.scaling
    if rope.kind == "default":
        return inv_freq, 1.0
    if rope.kind == "longrope":
        factors = scaling["long_factor" if rope.uses_long_factor else "short_factor"]
        return inv_freq / torch.tensor(factors, dtype=torch.float64), _compute_longrope_scale(scaling)
    interpolated_inv_freq = inv_freq / scaling["factor"]
    if rope.kind == "linear":
        return interpolated_inv_freq, 1.0
    if rope.kind == "proportional":
        return interpolated_inv_freq.where(pair_indices < rope.fraction * head_dim // 2, 0), 1.0

    # Both other kinds keep the pairs that rotate many times within the original context, and interpolate the rest.
    original_context = scaling["original_max_position_embeddings"]
    if rope.kind == "llama3":
        num_rotations = original_context * inv_freq / math.tau
        ramp_width = max(scaling["high_freq_factor"] - scaling["low_freq_factor"], 1e-9)
        ramp = ((num_rotations - scaling["low_freq_factor"]) / ramp_width).clamp(0, 1)
        return torch.lerp(interpolated_inv_freq, inv_freq, ramp), 1.0

    def find_correction_dim(num_rotations: float) -> float:
        return head_dim / 2 * math.log(original_context / (num_rotations * math.tau), rope.theta)

    low = find_correction_dim(scaling.get("beta_fast", 32))
    high = find_correction_dim(scaling.get("beta_slow", 1))
    if scaling["truncate"]:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    ramp = ((pair_indices - low) / (high - low or 0.001)).clamp(0, 1)
    return torch.lerp(inv_freq, interpolated_inv_freq, ramp), _compute_yarn_scale(scaling)


def _compute_longrope_scale(scaling: dict[str, float]) -> float:
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    return math.sqrt(1 + math.log(max(1, scaling["factor"]), max(2, scaling["original_max_position_embeddings"])))


def _compute_yarn_scale(scaling: dict[str, float]) -> float:
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    log_factor = 0.1 * math.log(max(1, scaling["factor"]))
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        return (1 + log_factor * scaling["mscale"]) / (1 + log_factor * scaling["mscale_all_dim"])
    return 1 + log_factor
