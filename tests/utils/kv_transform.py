"""Transforms for tests that run attention in a packed KV dtype without a model."""

import torch

from cache.common.dtypes import PACKED_KV_BITS
from llama.layers.kv_transform import KVMoments, fit_kv_transform


def make_kv_transform(strategy):
    """Return a transform whose matrices all differ, or None if the dtype of `strategy` needs none."""
    if strategy.dtype not in PACKED_KV_BITS:
        return None
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(4, strategy.num_kv_heads, 2 * strategy.head_dim, strategy.head_dim, generator=generator)
    keys, values, queries, output_weights = samples.mT @ samples
    key_means = 0.3 * samples[0, :, :2]
    return fit_kv_transform(
        KVMoments(
            key_means=key_means, range_shift=8, keys=keys, values=values, queries=queries, output_weights=output_weights
        )
    )
