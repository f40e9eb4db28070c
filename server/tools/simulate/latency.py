"""Describes the work in a step, and estimates its duration from the hardware's peak rates."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cache.capacity import compute_formula_bytes
from cache.strategies import PagedKV
from llama.backends.batch import BatchLimits
from llama.cache_config import CacheConfig
from llama.config import KVMixerConfig
from server.engine.sequence import ScheduledSequence

#: The fractions of the peak rates that the roofline assumes.
BANDWIDTH_EFFICIENCY = 0.8
COMPUTE_EFFICIENCY = 0.6
#: The CUDA back end's. Importing it would need Triton.
GPU_BATCH_LIMITS = BatchLimits(
    max_num_batched_tokens=2048, max_num_logit_rows=576, max_prefill_tokens=2048, overlaps_steps=False
)


class StepWork(NamedTuple):
    num_tokens: int
    num_sequences: int
    num_logit_rows: int
    state_bytes: int  # that the step reads: each sequence's visible KV and its recurrent state
    prefill_attention_flops: int  # of the sequences that compute more than one token


class LatencyModel(Protocol):
    @property
    def limits(self) -> BatchLimits: ...

    @property
    def request_seconds(self) -> float:
        """The time for which a request occupies the API server, which passes one at a time to the engine."""

    def predict_step_seconds(self, work: StepWork) -> float: ...

    def describe(self) -> str:
        """Return a sentence that states the model's assumptions."""


class WorkCounter:
    """Counts a step's work from the strategies' formulas."""

    def __init__(self, cache_config: CacheConfig) -> None:
        #: Each KV strategy, with the FLOPs of one query and one key over all its heads and layers.
        self._kv_strategies: list[tuple[PagedKV, int]] = []
        self._recurrent_bytes = 0
        for mixer, strategy in cache_config.strategies.items():
            if isinstance(mixer, KVMixerConfig) and isinstance(strategy, PagedKV):
                self._kv_strategies.append((strategy, 4 * strategy.num_layers * mixer.num_heads * strategy.head_dim))
            else:
                self._recurrent_bytes += compute_formula_bytes([strategy], 1)

    def count_step(self, step: list[ScheduledSequence]) -> StepWork:
        """Call this before the tokens of `step` are committed."""
        lengths = [each.sequence.cache_state.num_computed_tokens + each.num_tokens for each in step]
        num_tokens = len(step)
        num_logit_rows = len(step)
        attention_flops = 0
        for scheduled, length in zip(step, lengths, strict=True):
            if scheduled.num_tokens == 1 and scheduled.should_sample:
                continue
            num_tokens += scheduled.num_tokens - 1
            num_logit_rows += scheduled.num_logit_rows - 1
            for strategy, flops_per_key in self._kv_strategies:
                mean_num_keys = strategy.count_retained_tokens(length - scheduled.num_tokens // 2)
                attention_flops += scheduled.num_tokens * mean_num_keys * flops_per_key
        return StepWork(num_tokens, len(step), num_logit_rows, self._count_state_bytes(lengths), attention_flops)

    def count_decode_step(self, lengths: list[int]) -> StepWork:
        """Count a step that computes the last token of sequences with these `lengths`."""
        return StepWork(len(lengths), len(lengths), len(lengths), self._count_state_bytes(lengths), 0)

    def _count_state_bytes(self, lengths: list[int]) -> int:
        num_bytes = self._recurrent_bytes * len(lengths)
        for strategy, _ in self._kv_strategies:
            num_bytes += sum(map(strategy.count_retained_tokens, lengths)) * strategy.token_bytes
        return num_bytes


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """The weights and the state each take the longer of the times for their bytes and for their FLOPs."""

    bytes_per_second: float  # the hardware's peak
    flops_per_second: float
    weights_bytes: int
    num_parameters: int
    num_active_parameters: int  # for each token
    limits: BatchLimits = GPU_BATCH_LIMITS
    request_seconds: float = 0.0

    def predict_step_seconds(self, work: StepWork) -> float:
        bandwidth = BANDWIDTH_EFFICIENCY * self.bytes_per_second
        compute = COMPUTE_EFFICIENCY * self.flops_per_second
        # In a mixture of experts, a weight is read if any of the step's tokens selects it.
        unread_share = (1 - self.num_active_parameters / self.num_parameters) ** work.num_tokens
        weights_seconds = max(
            (1 - unread_share) * self.weights_bytes / bandwidth,
            2 * self.num_active_parameters * work.num_tokens / compute,
        )
        return weights_seconds + max(work.state_bytes / bandwidth, work.prefill_attention_flops / compute)

    def describe(self) -> str:
        return (
            f"Step times are from a roofline: {BANDWIDTH_EFFICIENCY:.0%} of {self.bytes_per_second / 1e9:,g} GB/s "
            f"(--memory-bandwidth) and {COMPUTE_EFFICIENCY:.0%} of {self.flops_per_second / 1e12:,g} TFLOP/s "
            "(--tflops). Latencies are estimates; --latency-profile uses measured ones."
        )
