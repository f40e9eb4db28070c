"""The Prometheus counters and histograms of requests, and the labels that a scrape adds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, Summary
from prometheus_client.registry import Collector

from cache.capacity import compute_formula_bytes
from llama.cache_config import CacheConfig
from server.engine.messages import FinishInfo, FinishReason, Request

PREFIX = "stateserve_"
LATENCY_BUCKETS_SECONDS = (
    *(0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640),
)
TOKEN_BUCKETS = tuple(digit * 10**exponent for exponent in range(7) for digit in (1, 2, 5))


class Completion(Protocol):
    """The measurements of one choice of a request."""

    request: Request
    finish_reason: FinishReason | None
    num_completion_tokens: int
    prefill_seconds: float  # from admission to the first token
    decode_seconds: float  # from the first token to the last


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry, alternative_configs: Mapping[str, CacheConfig]) -> None:
        """`alternative_configs` has a config for each `strategy` label of the projected bytes."""
        self.registry = registry
        self.prompt_tokens = self._add_counter(
            "prompt_tokens", "Prompt tokens of admitted sequences, cached ones included."
        )
        self.generation_tokens = self._add_counter("generation_tokens", "Generated tokens.")
        finished = self._add_counter("request_success", "Sequences that have finished.", "finished_reason")
        self.finished = {reason: finished.labels(reason) for reason in ("stop", "length", "abort", "error")}
        self.rejected = self._add_counter("requests_rejected", "Requests rejected because the queue was full.")
        self.time_to_first_token = self._add_histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.inter_token_latency = self._add_histogram(
            "inter_token_latency_seconds", "Between two tokens of a completion."
        )
        self.end_to_end_latency = self._add_histogram(
            "e2e_request_latency_seconds", "From a request's arrival to the end of its completion."
        )
        self.queue_time = self._add_histogram("request_queue_time_seconds", "From joining the queue to being admitted.")
        self._prefill_time = self._add_histogram("request_prefill_time_seconds", "From admission to the first token.")
        self._decode_time = self._add_histogram("request_decode_time_seconds", "From the first token to the last.")
        self._time_per_output_token = self._add_histogram(
            "request_time_per_output_token_seconds", "A completion's mean time between two tokens."
        )
        self._prompt_length = self._add_histogram("request_prompt_tokens", "A completion's prompt.", TOKEN_BUCKETS)
        self._completion_length = self._add_histogram(
            "request_generation_tokens", "A completion's generated tokens.", TOKEN_BUCKETS
        )
        self._max_completion_length = self._add_histogram(
            "request_max_num_generation_tokens", "The tokens of a request's longest completion.", TOKEN_BUCKETS
        )
        self._finished_cache_bytes = Summary(
            PREFIX + "request_cache_bytes", "The size of a sequence's blocks when it ended.", registry=registry
        )
        self._finished_cache_tokens = self._add_counter("finished_cache_tokens", "Computed tokens of ended sequences.")
        projected_bytes = self._add_counter(
            "finished_projected_bytes", "The same sequences under each strategy's formula.", "strategy"
        )
        self._finished_projections = [
            (projected_bytes.labels(name), config.layout.strategies) for name, config in alternative_configs.items()
        ]

    def observe_cache_usage(self, finish: FinishInfo) -> None:
        """Record the state of a sequence that has ended, which the gauges miss if it lived between two scrapes."""
        if num_tokens := finish.num_computed_tokens:
            self._finished_cache_bytes.observe(finish.cache_bytes)
            self._finished_cache_tokens.inc(num_tokens)
            for counter, strategies in self._finished_projections:
                counter.inc(compute_formula_bytes(strategies, num_tokens))

    def observe_request(self, completions: Sequence[Completion]) -> None:
        """Record the `completions` of a request that has ended. Those that were aborted or failed are omitted."""
        finished = [each for each in completions if each.finish_reason in ("stop", "length")]
        for completion in finished:
            num_tokens = completion.num_completion_tokens
            self._prompt_length.observe(len(completion.request.prompt))
            self._completion_length.observe(num_tokens)
            if num_tokens > 0:
                self._prefill_time.observe(completion.prefill_seconds)
                self._decode_time.observe(completion.decode_seconds)
            if num_tokens > 1:
                self._time_per_output_token.observe(completion.decode_seconds / (num_tokens - 1))
        if finished:
            self._max_completion_length.observe(max(each.num_completion_tokens for each in finished))

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, description, labels, registry=self.registry)

    def _add_histogram(
        self, name: str, description: str, buckets: Sequence[float] = LATENCY_BUCKETS_SECONDS
    ) -> Histogram:
        return Histogram(PREFIX + name, description, buckets=buckets, registry=self.registry)


class LabeledCollector(Collector):
    """Merges groups of metric families by name, and adds each group's labels to all of its samples."""

    def __init__(self, groups: Iterable[tuple[Iterable[Metric], dict[str, str]]]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Metric]:
        merged_families: dict[str, Metric] = {}
        for families, labels in self._groups:
            for family in families:
                merged = merged_families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | labels, sample.value)
        yield from merged_families.values()
