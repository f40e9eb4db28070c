"""The amount of the cache that an idle CPU back end makes resident."""

import pytest

from cache.layout import CacheLayout
from cache.strategies import RecurrentState
from llama.backends.cpu.executor import NUM_PREFAULTED_STATES, CpuExecutor
from llama.backends.cpu.graph import KernelGraph
from llama.backends.non_finite_tokens import NonFiniteTokens

STATE_BYTES = 128 << 10
MIN_PREFAULT_BYTES = 1 << 20


@pytest.mark.parametrize(
    ("weights_bytes", "expected_bytes"),
    [(128, MIN_PREFAULT_BYTES), (3 << 20, 3 << 20), (20 << 20, NUM_PREFAULTED_STATES * STATE_BYTES)],
)
def test_prefaulting_covers_new_states_up_to_the_size_of_the_weights(monkeypatch, weights_bytes, expected_bytes):
    monkeypatch.setattr("llama.backends.cpu.executor.PREFAULT_BYTES", MIN_PREFAULT_BYTES)
    strategy = RecurrentState(num_layers=1, block_size=16, dtype="float32", num_channels=256, state_size=128)
    layout = CacheLayout([strategy])
    graph = KernelGraph(max_num_rows=1, num_threads=1)
    graph.weights.allocate(weights_bytes // 4)
    executor = CpuExecutor(graph, NonFiniteTokens())
    executor.capture_graphs(lambda: graph.allocate_activations(8, is_logit_rows=True), layout, max_context=16)
    executor.allocate_cache(2 * expected_bytes // layout.page_bytes)
    executor.cache_pages.fill_(1)
    while executor.prefault_pages(0):
        pass
    assert (executor.cache_pages == 0).sum() == expected_bytes
