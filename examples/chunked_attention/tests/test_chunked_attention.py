import pytest
from chunked_attention import ChunkedAttention

from cache.testing import check_strategy


@pytest.mark.parametrize("chunk_size", [8, 7])
def test_strategy_keeps_the_cache_consistent(chunk_size):
    shape = {"num_layers": 2, "block_size": 4, "dtype": "float16", "num_kv_heads": 2, "head_dim": 8}
    check_strategy(ChunkedAttention(**shape, chunk_size=chunk_size), max_examples=30)
