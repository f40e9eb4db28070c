"""Decides how many tokens each sequence computes in a step: continuous batching with chunked prefill.

The scheduler has no prefill and decode phases, and is independent of the kind of state in the cache.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from cache.common.math import ceil_div
from cache.manager import CacheManager
from llama.backends.batch import BatchLimits
from server.engine.sequence import ScheduledSequence, Sequence
from server.engine.waiting_queue import WaitingQueue, get_reserved_length

MAX_SCORED_TOKENS = 64  # prompt positions with log-probabilities in one step, which bounds the logits' memory
MIN_CHUNK_TOKENS = 16  # a prompt's chunk is not reduced below this for its cost
MAX_BACKLOG = 4  # a step that also decodes gets a prefill budget for each pending prompt, up to this many

_get_num_uncached_tokens = attrgetter("num_uncached_tokens")
_get_priority = attrgetter("request.priority")


@dataclass(kw_only=True)
class _PrefillState:
    """The progress of adding prompts to one step."""

    step: list[ScheduledSequence]
    is_mixed: bool  # whether decoding sequences wait for this step
    scored_budget: int  # prompt positions that may still be scored
    may_admit: bool
    leaders: dict[Sequence, None]  # running sequences whose prompts are being computed, as an ordered set
    scheduled: set[Sequence] = field(default_factory=set)
    num_reserved_pages: int | None = None  # for the running sequences; counted at the first admission


class Scheduler:
    def __init__(self, cache: CacheManager, limits: BatchLimits, attention_breakeven: float) -> None:
        """`attention_breakeven` is the position at which a token takes twice as long as one at position 0."""
        self.limits = limits
        self.running: list[Sequence] = []  # in the order of priority, and then of admission
        self.waiting = WaitingQueue(cache)
        self.admitted: list[Sequence] = []  # by the last call of `schedule`
        self.num_preemptions = 0
        self._cache = cache
        self._attention_breakeven = attention_breakeven
        self._max_scored = min(MAX_SCORED_TOKENS, limits.max_num_logit_rows // 2)
        self._max_running = limits.max_num_logit_rows - self._max_scored

    def remove(self, sequence: Sequence) -> None:
        if sequence.cache_state in self._cache.sequences:
            self.running.remove(sequence)
            self._cache.release(sequence.cache_state, sequence.num_verified_tokens)
            self.waiting.reset_failures()
        else:
            self.waiting.remove(sequence)

    def preempt_newest(self) -> Sequence:
        """Preempt the newest of the sequences with the highest `priority` value."""
        newest = self.running.pop()
        self._cache.release(newest.cache_state, newest.num_verified_tokens)
        self.waiting.prepend(newest)
        self.num_preemptions += 1
        return newest

    def count_blocked(self, arrivals: list[Sequence]) -> int:
        """Estimate how many sequences the next step would leave in the queue if `arrivals` joined it."""
        queue_length = len(self.waiting) + len(arrivals)
        prompt_lengths = [sequence.num_pending_tokens for sequence in self.running if sequence.num_pending_tokens > 1]
        num_decoding = len(self.running) - len(prompt_lengths)
        token_budget = self._compute_token_budget(num_decoding, len(prompt_lengths) + queue_length)
        token_budget -= sum(prompt_lengths)
        free_pages = self._cache.num_unreserved_pages - self._count_reserved_pages()
        num_admitted = 0
        for sequence in chain(self.waiting, arrivals):
            free_pages -= self._cache.layout.count_peak_pages(get_reserved_length(sequence))
            if free_pages < 0 or token_budget <= 0 or len(self.running) + num_admitted >= self._max_running:
                break
            token_budget -= sequence.num_uncached_tokens
            num_admitted += 1
        return queue_length - num_admitted

    def schedule(self) -> list[ScheduledSequence]:
        """Give each decoding sequence one token, and share the rest of the step among the prompts."""
        self.admitted = []
        step: list[ScheduledSequence] = []
        prompts = []
        num_preemptions = self.num_preemptions
        for sequence in self.running:  # preemption shortens the list from its end
            num_pending = sequence.num_pending_tokens
            if num_pending > 1 or sequence.is_scoring_prompt:
                prompts.append(sequence)
            elif num_pending and self._allocate_slots(sequence, 1, may_preempt=True):
                step.append(ScheduledSequence(sequence, num_tokens=1, should_sample=sequence.request.max_tokens > 0))
        num_decoding = len(step)
        if prompts or self.waiting:
            self._add_prompts(step, prompts, may_admit=num_preemptions == self.num_preemptions)
        if len(step) == num_decoding < self.limits.speculative_token_budget:
            self._add_drafts(step)
        return step

    def _add_drafts(self, step: list[ScheduledSequence]) -> None:
        """Share the unused part of a small step's budget among its sequences. Draft tokens need no new blocks."""
        step_cost = sum(self._compute_token_cost(scheduled.sequence) for scheduled in step)
        token_budget = self.limits.speculative_token_budget - round(step_cost)
        for index, scheduled in enumerate(step):
            sequence = scheduled.sequence
            max_tokens = min(
                ceil_div(token_budget, len(step) - index),
                sequence.max_computed_tokens - len(sequence.token_ids),
                self._cache.count_lookahead_slots(sequence.cache_state),
            )
            if max_tokens > 0 and not sequence.sampling_state.needs_previous_token:
                draft = sequence.proposer.propose(max_tokens, self.limits.draft_length_reduction)
                step[index] = scheduled._replace(draft_token_ids=draft)
                token_budget -= len(draft)

    def _compute_token_budget(self, num_decoding: int, num_prompts: int) -> int:
        """The prompt tokens of a step in which `num_decoding` sequences decode."""
        token_budget = self.limits.max_num_batched_tokens - num_decoding
        if not num_decoding:
            return token_budget
        return min(token_budget, max(min(num_prompts, MAX_BACKLOG) * self.limits.max_prefill_tokens, 2 * num_decoding))

    def _add_prompts(self, step: list[ScheduledSequence], prompts: list[Sequence], may_admit: bool) -> None:
        """Up to half of the budget goes to prompts much shorter than the oldest, and the rest in arrival order.

        So a long prompt neither blocks short ones nor starves.
        """
        token_budget = self._compute_token_budget(len(step), len(prompts) + len(self.waiting))
        state = _PrefillState(
            step=step,
            is_mixed=bool(step),
            scored_budget=self._max_scored // 2,
            may_admit=may_admit and len(self.running) < self._max_running,
            leaders=dict.fromkeys(
                other for other in self.running if other.is_in_prefill and other.cache_state.num_computed_tokens
            ),
        )
        candidates = [sequence for sequence in prompts if sequence.cache_state in self._cache.sequences]
        if state.may_admit:
            self.waiting.estimate_prefix_hits()
            candidates += self.waiting.list_candidates()
        if not candidates:
            return
        by_length = sorted(candidates, key=_get_num_uncached_tokens)
        max_length = candidates[0].num_uncached_tokens // 2
        short_prompts = (sequence for sequence in by_length if sequence.num_uncached_tokens <= max_length)
        token_budget -= self._add_in_order(state, short_prompts, token_budget // 2)
        state.scored_budget += self._max_scored - self._max_scored // 2
        token_budget -= self._add_in_order(state, candidates, token_budget)
        self._add_in_order(state, by_length, token_budget)  # these bypass a prompt that doesn't fit in the cache

    def _add_in_order(self, state: _PrefillState, sequences: Iterable[Sequence], token_budget: int) -> int:
        """Schedule `sequences`, and admit waiting ones until one doesn't fit. Returns the budget that they used."""
        used = 0
        may_admit = True
        for sequence in sequences:
            if used >= token_budget:
                break
            if sequence in state.scheduled:
                continue
            if sequence.cache_state not in self._cache.sequences:
                if not (may_admit and state.may_admit) or self.waiting.is_deferred(sequence):
                    continue
                if not self._admit(state, sequence):
                    may_admit = self.waiting.is_deferred(sequence)
                    continue
            used += self._add_prompt(state, sequence, token_budget - used)
        return min(used, token_budget)

    def _add_prompt(self, state: _PrefillState, sequence: Sequence, token_budget: int) -> int:
        """Schedule a chunk of a running sequence's prompt. Returns its tokens, weighted by their cost."""
        start = sequence.cache_state.num_computed_tokens
        num_tokens = min(token_budget, sequence.num_pending_tokens)
        cost = self._compute_token_cost(sequence) if state.is_mixed else 1
        num_tokens = max(min(num_tokens, MIN_CHUNK_TOKENS), min(num_tokens, int(token_budget / cost)))
        if sequence.is_scoring_prompt:
            num_tokens = min(num_tokens, max(0, sequence.next_scored_position - start) + state.scored_budget)
        if not num_tokens:
            return 0

        num_preemptions = self.num_preemptions
        pages_before = self._count_missing_pages(sequence)
        num_tokens = self._allocate_slots(sequence, num_tokens, may_preempt=not state.step)
        if num_preemptions != self.num_preemptions:
            state.may_admit = False
        if not num_tokens:
            return 0
        if state.num_reserved_pages is not None:
            state.num_reserved_pages += self._count_missing_pages(sequence) - pages_before
        scored = range(
            max(start, sequence.next_scored_position), min(start + num_tokens, sequence.num_prompt_tokens - 1)
        )
        should_sample = num_tokens == sequence.num_pending_tokens and sequence.request.max_tokens > 0
        state.step.append(
            ScheduledSequence(sequence, num_tokens=num_tokens, should_sample=should_sample, scored_positions=scored)
        )
        state.scheduled.add(sequence)
        state.scored_budget -= len(scored)
        if start < sequence.num_prompt_tokens:
            state.leaders[sequence] = None
        return round(num_tokens * cost)

    def _admit(self, state: _PrefillState, sequence: Sequence) -> bool:
        head = self.waiting.find_starved_head()
        if head and head is not sequence and not (self._admit(state, head) and state.may_admit):
            return False
        if state.num_reserved_pages is None:
            state.num_reserved_pages = self._count_reserved_pages()
        if not self.waiting.try_admit(sequence, state.num_reserved_pages, state.leaders):
            return False
        state.num_reserved_pages += self._count_missing_pages(sequence)
        insort(self.running, sequence, key=_get_priority)
        self.admitted.append(sequence)
        state.may_admit = len(self.running) < self._max_running
        return True

    def _count_missing_pages(self, sequence: Sequence) -> int:
        return self._cache.count_required_pages(sequence.cache_state, get_reserved_length(sequence))

    def _count_reserved_pages(self) -> int:
        return sum(map(self._count_missing_pages, self.running))

    def _compute_token_cost(self, sequence: Sequence) -> float:
        return 1 + sequence.cache_state.num_computed_tokens / self._attention_breakeven

    def _allocate_slots(self, sequence: Sequence, num_tokens: int, may_preempt: bool) -> int:
        while not (num_allocated := self._cache.allocate_slots(sequence.cache_state, num_tokens)) and may_preempt:
            if self.preempt_newest() is sequence:
                break
        return num_allocated
