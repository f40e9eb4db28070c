"""Attention in the packed KV dtypes, against the reference back end."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from cache.strategies import SlidingWindow
from llama.backends.op_specs import AttentionSpec
from llama.config import AttentionConfig
from tests.cuda.op_cases import make_frequencies, make_shared_kv_case
from tests.cuda.op_runner import assert_ops_match_reference, make_cache_ref, make_tensor
from tests.utils.checkpoint import VOCAB
from tests.utils.kv_transform import make_kv_transform


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "k8v4"])
def test_shared_kv_matches_reference(dtype):
    assert_ops_match_reference(*make_shared_kv_case(2, 1, 24, kv_dtype=dtype), ([9, 1], [1, 3]), tolerance=0.01)


@pytest.mark.slow
def test_window_across_two_ranges_of_key_means_matches_reference():
    strategy = SlidingWindow(num_layers=1, block_size=32, dtype="int4", num_kv_heads=2, head_dim=8, window=20, sinks=3)
    spec = AttentionSpec(
        config=AttentionConfig(num_heads=6, num_kv_heads=2, head_dim=8, scale=0.5, rope=None),
        cache=make_cache_ref(strategy),
        dtype=torch.float32,
        inv_freq=make_frequencies(8),
        kv_transform=replace(make_kv_transform(strategy), range_shift=6),  # a tile has at most 64 keys here
    )

    def build_forward(ops, move):
        op = ops.prepare_attention(move(spec))
        return lambda x: ops.attend(x, op)

    assert_ops_match_reference(build_forward, make_tensor(VOCAB, 10 * 8), strategy, ([60], [6], [1]), tolerance=0.01)
