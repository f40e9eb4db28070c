"""The engine, with no I/O: `submit` queues requests, `step` runs the model once, and `pop_outputs` returns results."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cache.accounting import measure_cache_usage, measure_tier_usage
from cache.block_hash import BlockHashChain
from cache.common.errors import UserError
from cache.lookup import MissReason, classify_misses
from cache.manager import CacheManager
from cache.strategies import PagedKV
from llama.backends.batch import BatchResult
from llama.cache_config import CacheConfig
from llama.config import KVMixerConfig
from llama.loader import LoadedModel
from llama.models import count_active_parameters
from server.engine.batch_builder import build_batch
from server.engine.grammar import GrammarCompiler
from server.engine.messages import (
    FLUSH_TIMEOUT_SECONDS,
    EngineInfo,
    EngineStats,
    FinishInfo,
    FinishReason,
    Request,
    RequestOutput,
    ScheduledEvent,
    TokenizerInfo,
    TokenLogprobs,
)
from server.engine.sampling_state import SamplingState, add_prompt_penalties, build_bias_adjustments
from server.engine.scheduler import Scheduler
from server.engine.sequence import ScheduledSequence, Sequence

logger = logging.getLogger(__name__)

MIN_LOGPROB = -9999.0  # JSON has no infinity
MIN_TIMED_TOKENS = 32  # a chunk this long measures what recomputing a token costs
SPEED_SMOOTHING = 0.2  # the weight of the latest such step
NON_FINITE_MESSAGE = (
    "the model computed a NaN or an infinity for this request: an embedding row is not finite, or a value overflowed, "
    "which --kv-dtype float32 may avoid"
)


class _InFlightBatch(NamedTuple):
    step: list[ScheduledSequence]
    wait: Callable[[], BatchResult]
    launch_time: float


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        tokenizer_info: TokenizerInfo | None = None,
        *,
        enable_prefix_caching: bool = True,
        enable_drafts: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.model = model
        self._clock = clock
        cache_config = model.cache_config
        layout = cache_config.layout
        self.info = EngineInfo(
            device=model.ops.device.type,
            max_context=cache_config.max_context,
            max_cached_tokens=layout.compute_max_tokens(model.budget_bytes, cache_config.max_context),
            budget_bytes=model.budget_bytes,
            page_bytes=layout.page_bytes,
            weights_bytes=model.ops.weights_bytes,
        )
        self.cache_manager = CacheManager(
            layout, model.budget_bytes, enable_prefix_caching, tiers=model.tiers, clock=clock
        )
        limits = model.executor.limits
        if not enable_drafts:
            limits = replace(limits, speculative_token_budget=0)
        self.scheduler = Scheduler(self.cache_manager, limits, _compute_attention_breakeven(cache_config))
        self.should_flush_outputs = False  # the outputs include a first token or a finished request

        config = cache_config.model_config
        tokenizer_info = tokenizer_info or TokenizerInfo(vocab_size=config.vocab_size)
        self._vocab_size = min(tokenizer_info.vocab_size, config.vocab_size)
        self._grammar_compiler = GrammarCompiler(tokenizer_info.tokenizer_json, self._vocab_size, config.eos_token_ids)
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._outputs: dict[int, RequestOutput] = {}
        self._in_flight: _InFlightBatch | None = None
        self._last_result_time = 0.0
        self._num_steps = 0
        self._num_step_tokens = 0
        self._num_prefill_tokens = 0
        self._num_miss_tokens: Counter[MissReason] = Counter()
        self._num_prefix_query_tokens = 0
        self._num_prefix_hit_tokens = 0
        self._num_draft_tokens = 0
        self._num_accepted_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences) or self._in_flight is not None or self.cache_manager.tiers.has_work

    def submit(self, *requests: Request, max_queue: int | None = None) -> bool:
        """Queue the choices of one API request, which differ only in their ids, prompts, lengths and seeds.

        Returns False, and queues none, if more than `max_queue` sequences would have to wait. An empty queue accepts
        any number, since a larger request could otherwise never run.
        """
        try:
            sequences = self._create_sequences(requests)
        except UserError as error:
            for request in requests:
                self._get_output(request.id).finish = FinishInfo(reason="error", error=str(error))
            self.should_flush_outputs = True
            return True
        if max_queue is not None and self.scheduler.waiting and self.scheduler.count_blocked(sequences) > max_queue:
            return False
        for sequence in sequences:
            self._sequences[sequence.request.id] = sequence
            self.scheduler.waiting.append(sequence)
        return True

    def abort(self, request_id: int) -> None:
        if request_id in self._sequences and self._sequences[request_id].is_in_prefill:
            self._collect_results()  # so that it leaves no unverified block in the prefix cache
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, "abort")

    def step(self) -> None:
        """Schedule and run one batch. Where steps overlap, this launches it and then reads the previous one."""
        if self._in_flight and any(each.sequence.sampling_state.needs_previous_token for each in self._in_flight.step):
            self._collect_results()
        tiers = self.cache_manager.tiers
        is_awaiting_tiers = tiers.has_work and not tiers.advance()
        step = self.scheduler.schedule()
        for sequence in self.scheduler.admitted:
            self._record_admission(sequence)
        launched = None
        if step:
            launched = _InFlightBatch(step=step, launch_time=self._clock(), wait=self._execute(step))
        elif is_awaiting_tiers and not self._in_flight:
            tiers.wait_briefly()
        self._collect_results()
        self._commit_step(step)
        self._in_flight = launched
        if not self.model.executor.limits.overlaps_steps:
            self._collect_results()

    def iter_steps(self) -> Iterator[list[RequestOutput]]:
        """Step until every request has finished, and yield each step's outputs. Requests may be added in between."""
        while self.has_work or self._outputs:
            self.step()
            yield self.pop_outputs()

    def flush_tiers(self) -> None:
        """Wait, for a few seconds at most, until the tiers have the state of every released sequence."""
        self.cache_manager.tiers.flush(FLUSH_TIMEOUT_SECONDS)

    def prefault_pages(self) -> bool:
        """Use a moment of idle time to prepare unused cache pages. Returns whether there may be more to do."""
        return self.model.executor.prefault_pages(len(self.cache_manager.pool.page_states))

    def pop_outputs(self) -> list[RequestOutput]:
        outputs = list(self._outputs.values())
        self._outputs = {}
        self.should_flush_outputs = False
        return outputs

    def get_stats(self) -> EngineStats:
        return EngineStats(
            cache_usage=measure_cache_usage(self.cache_manager),
            num_running=len(self.scheduler.running),
            num_waiting=len(self.scheduler.waiting),
            num_preemptions=self.scheduler.num_preemptions,
            num_prefix_query_tokens=self._num_prefix_query_tokens,
            num_prefix_hit_tokens=self._num_prefix_hit_tokens,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=self._num_accepted_tokens,
            num_steps=self._num_steps,
            num_step_tokens=self._num_step_tokens,
            num_prefill_tokens=self._num_prefill_tokens,
            num_miss_tokens=dict(self._num_miss_tokens),
            evicted_bytes=self.cache_manager.pool.num_evicted_pages * self.info.page_bytes,
            tiers=measure_tier_usage(self.cache_manager),
            workspace_bytes=self.model.executor.workspace_bytes,
            device_bytes=self.model.executor.get_device_memory(),
        )

    def _execute(self, step: list[ScheduledSequence]) -> Callable[[], BatchResult]:
        """Start `step` on the back end. The returned function waits for its result."""
        batch = build_batch(step, self.cache_manager.pop_page_copies(), self._vocab_size)
        return self.model.executor.execute(batch)

    def _create_sequences(self, requests: tuple[Request, ...]) -> list[Sequence]:
        """Work that depends only on the parameters is done once, and work that depends on a prompt once for each."""
        layout = self.cache_manager.layout
        params = requests[0].sampling
        bias_adjustments = build_bias_adjustments(params.logit_bias)
        create_matcher = None if params.grammar is None else self._grammar_compiler.compile(params.grammar)
        sequences = []
        prompt = None
        for request in requests:
            if request.prompt is not prompt:
                prompt = request.prompt
                prompt_hashes = BlockHashChain(request.salt, layout.block_size)
                get_adjustments = cache(
                    partial(add_prompt_penalties, bias_adjustments, prompt, params.repetition_penalty)
                )
            sampling_state = SamplingState(request.sampling, get_adjustments, create_matcher)
            sequences.append(Sequence(request, sampling_state, layout, prompt_hashes))
        return sequences

    def _get_output(self, request_id: int) -> RequestOutput:
        if request_id not in self._outputs:
            self._outputs[request_id] = RequestOutput(id=request_id)
        return self._outputs[request_id]

    def _record_admission(self, sequence: Sequence) -> None:
        if sequence.num_cached_tokens is not None:
            return  # it is resuming after a preemption
        hit_length = sequence.expected_hit_length
        sequence.num_cached_tokens = hit_length
        self._num_prefix_query_tokens += sequence.num_prompt_tokens
        self._num_prefix_hit_tokens += hit_length
        match = None if sequence.is_scoring_prompt else sequence.cache_state.history_match
        misses = classify_misses(self.cache_manager.layout, match, hit_length, sequence.num_prompt_tokens)
        self._num_miss_tokens.update(misses)
        event = ScheduledEvent(time=self._clock(), num_cached_tokens=hit_length, miss_reason=next(iter(misses), None))
        self._get_output(sequence.request.id).scheduled = event

    def _commit_step(self, step: list[ScheduledSequence]) -> None:
        """Later steps run after this one on the device, so its tokens count as computed once it is launched."""
        num_logit_rows = 0
        for scheduled in step:
            sequence = scheduled.sequence
            num_logit_rows += scheduled.num_logit_rows
            if sequence.is_finished:
                continue
            num_uncomputed_prompt_tokens = sequence.num_prompt_tokens - sequence.cache_state.num_computed_tokens
            if num_uncomputed_prompt_tokens > 0:
                self._num_prefill_tokens += min(num_uncomputed_prompt_tokens, scheduled.num_tokens)
            self._commit_tokens(sequence, scheduled.num_tokens)
            self._num_draft_tokens += len(scheduled.draft_token_ids)
            sequence.next_scored_position += len(scheduled.scored_positions)
            if scheduled.should_sample:
                sequence.pending_logit_row = num_logit_rows - 1

    def _commit_tokens(self, sequence: Sequence, num_tokens: int) -> None:
        self.cache_manager.commit_tokens(sequence.cache_state, num_tokens)
        sequence.last_num_computed_tokens = sequence.cache_state.num_computed_tokens
        sequence.last_num_pages = sequence.cache_state.num_pages

    def _collect_results(self) -> None:
        """Wait for the step in flight, if there is one, and turn its samples into outputs."""
        if self._in_flight is None:
            return
        step = self._in_flight.step
        result = self._in_flight.wait()
        now = self._clock()
        self._record_step(step, now - max(self._in_flight.launch_time, self._last_result_time))
        self._last_result_time = now
        self._in_flight = None
        for index in result.non_finite_sequences:
            self._fail_non_finite(step[index].sequence)
        stop = 0
        for scheduled in step:
            start = stop
            stop += scheduled.num_logit_rows
            if not scheduled.sequence.is_finished:
                self._process_samples(scheduled, result.samples[start:stop], now)

    def _record_step(self, step: list[ScheduledSequence], seconds: float) -> None:
        num_tokens = sum([scheduled.num_tokens for scheduled in step])
        self._num_steps += 1
        self._num_step_tokens += num_tokens
        if num_tokens - len(step) >= MIN_TIMED_TOKENS:
            restorer = self.cache_manager.tiers.restorer
            previous = restorer.seconds_per_token or seconds / num_tokens
            restorer.seconds_per_token = previous + SPEED_SMOOTHING * (seconds / num_tokens - previous)

    def _process_samples(self, scheduled: ScheduledSequence, samples: np.ndarray, now: float) -> None:
        sequence = scheduled.sequence
        start = sequence.num_verified_tokens
        sequence.num_verified_tokens += scheduled.num_tokens
        if start < sequence.num_prompt_tokens:
            self.cache_manager.offload_resume_points(sequence.cache_state, range(start, sequence.num_verified_tokens))
        if num_scored := len(scheduled.scored_positions):
            num_top = min(sequence.request.prompt_logprobs or 0, self._vocab_size)
            output = self._get_output(sequence.request.id)
            output.prompt_logprobs += [_to_token_logprobs(sample, num_top) for sample in samples[:num_scored]]
            samples = samples[num_scored:]
        if scheduled.should_sample:
            self._verify_draft(sequence, samples, scheduled.draft_token_ids, now)
        elif sequence.last_num_computed_tokens == sequence.max_computed_tokens:
            self._finish(sequence, "length")

    def _verify_draft(self, sequence: Sequence, samples: np.ndarray, draft: tuple[int, ...], now: float) -> None:
        """Append the first sample, and each later one while the model sampled exactly the draft token before it."""
        num_top = sequence.request.logprobs
        for index, token_id in enumerate(samples["token"].tolist()):
            if index:
                if sequence.is_finished or sequence.token_ids[-1] != draft[index - 1]:
                    return
                self._commit_tokens(sequence, 1)
                sequence.num_verified_tokens += 1
                self._num_accepted_tokens += 1
            if num_top is not None:
                logprobs = _to_token_logprobs(samples[index], min(num_top, self._vocab_size))
                self._get_output(sequence.request.id).logprobs.append(logprobs)
            self._append_token(sequence, token_id, now)

    def _append_token(self, sequence: Sequence, token_id: int, now: float) -> None:
        sequence.token_ids.append(token_id)
        sequence.pending_logit_row = None
        output = self._get_output(sequence.request.id)
        output.token_ids.append(token_id)
        output.token_times.append(now)
        num_generated = len(sequence.token_ids) - sequence.num_prompt_tokens
        if num_generated == 1:
            self.should_flush_outputs = True
        if token_id in sequence.request.stop_token_ids:
            self._finish(sequence, "stop")
            return
        try:
            sequence.sampling_state.accept_token(token_id)
        except UserError as error:
            self._finish(sequence, "error", str(error))
            return
        matcher = sequence.sampling_state.matcher
        if matcher and matcher.is_complete:
            self._finish(sequence, "stop")
        elif num_generated == sequence.request.max_tokens:
            self._finish(sequence, "length")

    def _fail_non_finite(self, sequence: Sequence) -> None:
        self.cache_manager.evict_prefix(sequence.cache_state, sequence.num_cached_tokens or 0)
        if not sequence.is_finished:
            num_tokens = sequence.last_num_computed_tokens
            logger.error("Sequence %d failed after %d tokens: %s", sequence.request.id, num_tokens, NON_FINITE_MESSAGE)
            self._finish(sequence, "error", NON_FINITE_MESSAGE, is_model_fault=True)

    def _finish(
        self, sequence: Sequence, reason: FinishReason, error: str | None = None, is_model_fault: bool = False
    ) -> None:
        self._get_output(sequence.request.id).finish = FinishInfo(
            reason=reason,
            num_computed_tokens=sequence.last_num_computed_tokens,
            cache_bytes=sequence.last_num_pages * self.info.page_bytes,
            error=error,
            is_model_fault=is_model_fault,
        )
        sequence.is_finished = True
        self.should_flush_outputs = True
        self.scheduler.remove(sequence)
        del self._sequences[sequence.request.id]


def _to_token_logprobs(sample: np.ndarray, num_top: int) -> TokenLogprobs:
    token_id, logprob, top_ids, top_logprobs = sample.item()
    top = zip(top_ids[:num_top].tolist(), map(_clamp_logprob, top_logprobs[:num_top].tolist()), strict=True)
    return TokenLogprobs(id=token_id, logprob=_clamp_logprob(logprob), top=list(top))


def _clamp_logprob(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB


def _compute_attention_breakeven(cache_config: CacheConfig) -> float:
    """Return the position at which full attention takes as many multiplications as the weights do."""
    multiplications_per_key = 0
    for mixer, strategy in cache_config.strategies.items():
        if isinstance(mixer, KVMixerConfig) and isinstance(strategy, PagedKV) and not strategy.max_visible_tokens:
            multiplications_per_key += strategy.num_layers * 2 * mixer.num_heads * mixer.head_dim
    if not multiplications_per_key:
        return math.inf
    return count_active_parameters(cache_config.model_config) / multiplications_per_key
