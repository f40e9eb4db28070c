"""The bytes that a step must read and the multiply-adds that it must compute, from a model's config."""

from collections.abc import Collection
from typing import NamedTuple

from cache.capacity import compute_formula_bytes, compute_formula_bytes_by_kind
from llama.cache_config import CacheConfig
from llama.config import AttentionConfig, DeltaNetConfig, KVMixerConfig, MoEConfig
from llama.models import count_active_parameters, count_parameters

DELTA_RULE_MULTIPLY_ADDS = 3  # for each element of the state: its products with k and with q, and its update


class StepCost(NamedTuple):
    weight_bytes: float
    gemm_multiply_adds: int
    state_bytes: int
    attention_multiply_adds: int
    delta_rule_multiply_adds: int


class StepCostCounter:
    """`weights_bytes` is the size of all the weights as stored."""

    def __init__(self, cache_config: CacheConfig, weights_bytes: int) -> None:
        config = cache_config.model_config
        self._strategies = cache_config.layout.strategies
        self._weights_bytes = weights_bytes
        num_active_weights = count_active_parameters(config)
        self._unselected_weight_fraction = 1 - num_active_weights / count_parameters(config)  # by one token
        bodies = [block.body for _, block in config.iter_blocks()]
        routings = [body.routing for body in bodies if isinstance(body, MoEConfig)]
        self._unselected_probability = 1 - routings[0].top_k / routings[0].num_experts if routings else 1.0
        self._num_head_weights = config.vocab_size * config.hidden_size
        self._num_layer_weights = num_active_weights - self._num_head_weights * (1 if config.tie_word_embeddings else 2)
        self._attention_mixers = [body for body in bodies if isinstance(body, KVMixerConfig)]
        self._delta_state_size = sum(
            mixer.num_channels * mixer.state_size for mixer in config.mixers if isinstance(mixer, DeltaNetConfig)
        )

    def count_step(self, batch: Collection[range], prefix_length: int) -> StepCost:
        """`batch` has the positions of each sequence, all of which share `prefix_length` tokens.

        Each token is assumed to select its experts uniformly and independently.
        """
        num_tokens = sum(map(len, batch))
        unread_fraction = self._unselected_weight_fraction * self._unselected_probability ** (num_tokens - 1)
        shared_bytes = compute_formula_bytes_by_kind(self._strategies, [prefix_length])["kv"]
        unshared_bytes = sum(compute_formula_bytes(self._strategies, each.stop) - shared_bytes for each in batch)
        return StepCost(
            weight_bytes=self._weights_bytes * (1 - unread_fraction),
            gemm_multiply_adds=num_tokens * self._num_layer_weights + len(batch) * self._num_head_weights,
            state_bytes=shared_bytes + unshared_bytes,
            attention_multiply_adds=sum(
                _count_attention_multiply_adds(mixer, each) for mixer in self._attention_mixers for each in batch
            ),
            delta_rule_multiply_adds=num_tokens * self._delta_state_size * DELTA_RULE_MULTIPLY_ADDS,
        )


def _count_attention_multiply_adds(mixer: KVMixerConfig, positions: range) -> int:
    """Position p attends to p + 1 keys, or to its window."""
    window = mixer.window or positions.stop
    within_window = range(positions.start, min(positions.stop, window))
    num_keys = sum(within_window) + len(within_window) + (len(positions) - len(within_window)) * window
    value_dim = mixer.head_dim if isinstance(mixer, AttentionConfig) else mixer.rank
    return num_keys * mixer.num_heads * (mixer.head_dim + value_dim)
