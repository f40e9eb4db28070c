"""Turns the engine's outputs into text: detokenization, stop strings, token counts and timing."""

import time
from typing import NamedTuple

from cache.lookup import MissReason
from server.engine.messages import FinishInfo, FinishReason, Request, RequestGroup, RequestOutput, TokenLogprobs
from server.metrics import RequestMetrics
from server.processing.request_builder import GenerationRequest
from server.processing.served_model import ServedModel
from server.processing.text.detokenizer import Detokenizer, StopChecker


class ChoiceDelta(NamedTuple):
    """What a choice has produced since its previous delta."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    text_offsets: list[int]  # for each of `token_ids`, where it starts in the completion's text
    finish_reason: FinishReason | None


class ChoiceState:
    """One completion in progress. Once `has_matched_stop_string` is set, the caller must abort its request."""

    finish: FinishInfo  # set together with `finish_reason`

    def __init__(
        self,
        *,
        index: int,
        request: Request,
        detokenizer: Detokenizer | None,
        stop_strings: list[str],
        include_stop_string: bool,
        arrival_time: float,
        metrics: RequestMetrics | None,
    ) -> None:
        self.index = index
        self.request = request
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.miss_reason: MissReason | None = None
        self.num_completion_tokens = 0
        self.queue_seconds = 0.0
        self.prefill_seconds = 0.0  # from the first admission to the first token
        self.decode_seconds = 0.0  # from the first token to the last
        self.first_token_seconds: float | None = None
        self.total_seconds = 0.0
        self.matched_stop_string: str | None = None
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._stop_checker = StopChecker(stop_strings, detokenizer) if stop_strings and detokenizer else None
        self._include_stop_string = include_stop_string
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._submit_time = time.monotonic()
        self._last_token_time = 0.0
        self._text_length = 0
        self._clear_delta()

    @property
    def has_matched_stop_string(self) -> bool:
        return self.matched_stop_string is not None

    @property
    def has_delta(self) -> bool:
        return bool(self._token_ids or self.finish_reason)

    @property
    def num_pending_logprobs(self) -> int:
        """An upper bound on the log-probabilities that formatting the next delta involves."""
        may_include_prompt = self.finish_reason or len(self._token_ids) == self.num_completion_tokens
        return len(self._logprobs) + (len(self.prompt_logprobs) if may_include_prompt else 0)

    def add_output(self, output: RequestOutput) -> None:
        if output.scheduled:
            self.num_cached_tokens = output.scheduled.num_cached_tokens
            self.miss_reason = output.scheduled.miss_reason
            self.queue_seconds = output.scheduled.time - self._submit_time
            if self._metrics:
                self._metrics.prompt_tokens.inc(len(self.request.prompt))
                self._metrics.queue_time.observe(self.queue_seconds)
        self.prompt_logprobs += output.prompt_logprobs
        if output.token_ids and not self.has_matched_stop_string:
            num_tokens = self._detokenize_until_stop(output.token_ids)
            self._token_ids += output.token_ids[:num_tokens]
            self._logprobs += output.logprobs[:num_tokens]
            self._record_tokens(output.token_times[:num_tokens])
        if output.finish:
            self._record_finish(output.finish)

    def pop_delta(self) -> ChoiceDelta:
        delta = ChoiceDelta(
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            text_offsets=self._text_offsets,
            finish_reason=self.finish_reason,
        )
        self._clear_delta()
        return delta

    def _clear_delta(self) -> None:
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._text_offsets: list[int] = []

    def _detokenize_until_stop(self, token_ids: list[int]) -> int:
        """Return how many of `token_ids` belong to the completion, which ends at a stop string."""
        for num_tokens, token_id in enumerate(token_ids, 1):
            text = self._detokenizer.decode_token(token_id) if self._detokenizer else ""
            self._text_offsets.append(self._text_length)
            self._text_length += len(text)
            if self._stop_checker:
                can_match = self.num_completion_tokens + num_tokens > self.request.min_tokens
                text, self.matched_stop_string = self._stop_checker.add_token(token_id, text, can_match)
            self._texts.append(text)
            if self.matched_stop_string:
                if self._include_stop_string:
                    self._texts.append(self.matched_stop_string)
                return num_tokens
        return len(token_ids)

    def _record_tokens(self, token_times: list[float]) -> None:
        for token_time in token_times:
            if self.first_token_seconds is None:
                self.first_token_seconds = token_time - self._arrival_time
                self.prefill_seconds = token_time - self._submit_time - self.queue_seconds
                if self._metrics:
                    self._metrics.time_to_first_token.observe(self.first_token_seconds)
            elif self._metrics:
                self._metrics.inter_token_latency.observe(token_time - self._last_token_time)
            self.decode_seconds = token_time - self._arrival_time - self.first_token_seconds
            self._last_token_time = token_time
        self.num_completion_tokens += len(token_times)
        if self._metrics:
            self._metrics.generation_tokens.inc(len(token_times))

    def _record_finish(self, finish: FinishInfo) -> None:
        self.finish = finish
        self.total_seconds = time.monotonic() - self._arrival_time
        self.finish_reason = "stop" if self.has_matched_stop_string else finish.reason
        if self._stop_checker:
            self._texts.append(self._stop_checker.pending_text)
        if self._metrics:
            self._metrics.observe_cache_usage(finish)
            self._metrics.finished[self.finish_reason].inc()
            if self.finish_reason in ("stop", "length"):
                self._metrics.end_to_end_latency.observe(self.total_seconds)


def create_choices(
    model: ServedModel,
    request: GenerationRequest,
    group: RequestGroup,
    arrival_time: float,
    metrics: RequestMetrics | None = None,
) -> list[ChoiceState]:
    """Return a choice for each engine request of `group`, which was built from `request`."""
    tokenizer = model.tokenizer
    include_stop_string = request.body.include_stop_str_in_output
    hidden_token_ids = frozenset[int]() if include_stop_string else group.template.stop_token_ids
    if tokenizer and request.body.skip_special_tokens:
        hidden_token_ids |= tokenizer.special_token_ids - request.visible_token_ids
    return [
        ChoiceState(
            index=index,
            request=engine_request,
            detokenizer=Detokenizer(tokenizer, hidden_token_ids) if tokenizer else None,
            stop_strings=request.stop_strings,
            include_stop_string=include_stop_string,
            arrival_time=arrival_time,
            metrics=metrics,
        )
        for index, engine_request in enumerate(group.build_requests())
    ]
