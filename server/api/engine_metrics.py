"""The Prometheus metrics of the cache and the scheduler, read from the engine's latest statistics at each scrape."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import get_args

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from cache.capacity import compute_formula_bytes_by_kind
from cache.lookup import MissReason
from llama.cache_config import CacheConfig
from server.engine.client import EngineClient
from server.metrics import PREFIX


class EngineCollector(Collector):
    def __init__(self, engine: EngineClient, alternative_configs: Mapping[str, CacheConfig]) -> None:
        """`alternative_configs` has a config for each `strategy` label of the projected bytes."""
        self._engine = engine
        self._alternative_configs = alternative_configs
        self._processes = {"front": psutil.Process(), "engine": engine.process}

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats  # one snapshot, so that the accounting identities hold
        usage = stats.cache_usage
        lengths = usage.sequence_lengths
        cache_bytes = GaugeMetricFamily(
            PREFIX + "cache_bytes", "Bytes of the block pool in use.", labels=["kind", "state"]
        )
        for state, bytes_by_kind in (("active", usage.active_bytes), ("reusable", usage.reusable_bytes)):
            for kind, num_bytes in bytes_by_kind.items():
                cache_bytes.add_metric([kind, state], num_bytes)
        yield cache_bytes

        active_fraction = sum(usage.active_bytes.values()) / usage.budget_bytes
        for name, description, value in (
            ("cache_budget_bytes", "The size of the block pool.", usage.budget_bytes),
            ("cache_free_bytes", "Unused bytes of the block pool.", usage.free_bytes),
            ("cache_tokens", "Computed tokens of the sequences that have state.", sum(lengths)),
            ("kv_cache_usage_perc", "The active fraction of the block pool, from 0 to 1.", active_fraction),
            ("weights_bytes", "The size of the loaded weights.", self._engine.info.weights_bytes),
            ("workspace_bytes", "The size of a step's buffers.", stats.workspace_bytes),
            ("num_requests_running", "Sequences that have state.", stats.num_running),
            ("num_requests_waiting", "Sequences in the queue, preempted ones included.", stats.num_waiting),
        ):
            yield GaugeMetricFamily(PREFIX + name, description, value)

        formula_bytes = compute_formula_bytes_by_kind(self._engine.cache_config.layout.strategies, lengths)
        projected_bytes = {
            name: sum(compute_formula_bytes_by_kind(config.layout.strategies, lengths).values())
            for name, config in self._alternative_configs.items()
        }
        tier_bytes = {name: tier.used_bytes for name, tier in stats.tiers.items()}
        tier_budget_bytes = {name: tier.budget_bytes for name, tier in stats.tiers.items()}
        for name, description, label, values in (
            ("cache_formula_bytes", "The formula at the sequences' lengths.", "kind", formula_bytes),
            ("cache_padding_bytes", "Active bytes that the formula doesn't count.", "kind", usage.padding_bytes),
            ("cache_shared_bytes", "Bytes saved by prefix sharing.", "kind", usage.shared_bytes),
            ("cache_projected_bytes", "The same sequences under each strategy's formula.", "strategy", projected_bytes),
            ("resident_memory_bytes", "The resident size of each process.", "process", self._measure_resident_bytes()),
            ("device_memory_bytes", "The GPU's memory.", "state", stats.device_bytes),
            ("cache_tier_bytes", "Bytes of state in each tier.", "tier", tier_bytes),
            ("cache_tier_budget_bytes", "The size limit of each tier.", "tier", tier_budget_bytes),
        ):
            yield _add_samples(GaugeMetricFamily(PREFIX + name, description, labels=[label]), values)

        tier_hit_tokens = {name: tier.num_hit_tokens for name, tier in stats.tiers.items()}
        miss_tokens = {reason: stats.num_miss_tokens.get(reason, 0) for reason in get_args(MissReason)}
        for name, description, label, values in (
            ("cache_tier_hit_tokens", "Prompt tokens whose state was loaded from each tier.", "tier", tier_hit_tokens),
            ("prefix_cache_miss_tokens", "Prompt tokens not found in the prefix cache.", "reason", miss_tokens),
        ):
            yield _add_samples(CounterMetricFamily(PREFIX + name, description, labels=[label]), values)

        for name, description, value in (
            ("num_preemptions", "Times that a sequence was preempted for an older one.", stats.num_preemptions),
            ("prefill_tokens", "Prompt tokens that steps have computed.", stats.num_prefill_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.num_prefix_query_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.num_prefix_hit_tokens),
            ("cache_evicted_bytes", "Bytes of reusable state evicted from the block pool.", stats.evicted_bytes),
            ("spec_decode_num_draft_tokens", "Draft tokens that were verified.", stats.num_draft_tokens),
            ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", stats.num_accepted_tokens),
        ):
            yield CounterMetricFamily(PREFIX + name, description, value)
        # In vLLM these belong to a histogram. They are untyped, because Prometheus reserves `_total` for counters.
        yield UnknownMetricFamily(PREFIX + "iteration_tokens_total_count", "Engine steps.", stats.num_steps)
        yield UnknownMetricFamily(PREFIX + "iteration_tokens_total_sum", "Their tokens.", stats.num_step_tokens)

    def _measure_resident_bytes(self) -> dict[str, int]:
        resident_bytes = {}
        for name, process in self._processes.items():
            with suppress(psutil.NoSuchProcess):
                resident_bytes[name] = process.memory_info().rss
        return resident_bytes


def _add_samples(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int]) -> Metric:
    """`family` has one label, and `values` maps each value of that label to its sample."""
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
