"""A request's state inside the engine."""

from typing import NamedTuple

from cache.block_hash import BlockHashChain
from cache.block_table import CacheScope, SequenceCacheState
from cache.layout import CacheLayout
from server.engine.messages import Request
from server.engine.ngram_proposer import NgramProposer
from server.engine.sampling_state import SamplingState


class Sequence:
    def __init__(
        self, request: Request, sampling_state: SamplingState, layout: CacheLayout, prompt_hashes: BlockHashChain
    ) -> None:
        self.request = request
        self.sampling_state = sampling_state
        self.token_ids = list(request.prompt)  # the prompt, then the generated tokens
        scope = CacheScope(salt=request.salt, tenant=request.tenant, retention_seconds=request.retention_seconds)
        self.cache_state = SequenceCacheState(layout, self.token_ids, scope, prompt_hashes)
        self.proposer = NgramProposer(self.token_ids)
        self.num_prompt_tokens = len(request.prompt)
        #: The most tokens that the model computes. A completion's last token is never computed.
        self.max_computed_tokens = self.num_prompt_tokens + max(0, request.max_tokens - 1)
        #: The first position whose logits are still needed for the prompt's log-probabilities.
        self.next_scored_position = self.num_prompt_tokens - 1 if request.prompt_logprobs is None else 0
        #: While the next token is still on the device: its index among the logit rows of the step in flight.
        self.pending_logit_row: int | None = None
        #: How many of its tokens are known to be finite. It lags the computed tokens where steps overlap.
        self.num_verified_tokens = 0
        self.num_cached_tokens: int | None = None  # the prefix hit at its first admission
        self.is_finished = False
        # These two are as of its last step, so that they outlast a preemption.
        self.last_num_computed_tokens = 0
        self.last_num_pages = 0

        # The rest is used only while the sequence waits.
        self.expected_hit_length = 0  # from the last lookup
        self.num_bypasses = 0  # admissions ahead of it while it was the queue's head
        self.num_priority_bypasses = 0  # later arrivals that were queued ahead of it
        #: A running sequence, and the length at which that one will have computed their common prefix.
        self.awaited_prefix: tuple[Sequence, int] | None = None

    @property
    def num_pending_tokens(self) -> int:
        """The number of tokens that the next step could compute."""
        num_known = len(self.token_ids)
        if self.pending_logit_row is not None:
            num_known += 1
        return min(num_known, self.max_computed_tokens) - self.cache_state.num_computed_tokens

    @property
    def num_uncached_tokens(self) -> int:
        """The number of tokens to compute before it samples. For a waiting sequence, this is an estimate."""
        return len(self.token_ids) - (self.cache_state.num_computed_tokens or self.expected_hit_length)

    @property
    def is_in_prefill(self) -> bool:
        return self.num_verified_tokens < self.num_prompt_tokens

    @property
    def is_scoring_prompt(self) -> bool:
        return self.next_scored_position < self.num_prompt_tokens - 1


class ScheduledSequence(NamedTuple):
    """One sequence's share of a step."""

    sequence: Sequence
    num_tokens: int  # not counting `draft_token_ids`
    should_sample: bool  # whether its last token yields a new one
    scored_positions: range = range(0)  # their logits give the prompt's log-probabilities
    draft_token_ids: tuple[int, ...] = ()  # proposals for the new token and those after it. Each is sampled from too

    @property
    def num_logit_rows(self) -> int:
        num_sampled = 1 + len(self.draft_token_ids) if self.should_sample else 0
        return len(self.scored_positions) + num_sampled
