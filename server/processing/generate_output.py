"""The body of the response to POST /generate, which the Python API returns too. JSON omits a field at its default."""

from typing import Any

import msgspec
from msgspec import Struct

from cache.capacity import compute_formula_bytes
from cache.lookup import MissReason
from cache.strategies import PagedKV
from llama.cache_config import CacheConfig
from server.engine.messages import FinishReason, TokenLogprobs
from server.processing.output_processor import ChoiceDelta, ChoiceState


class TopLogprob(Struct, kw_only=True):
    id: int
    logprob: float


class Logprob(Struct, kw_only=True):
    id: int
    logprob: float
    top: list[TopLogprob]  # with the most likely first


class TokenUsage(Struct, kw_only=True):
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    completion_tokens: int


class SequenceCacheUsage(Struct, kw_only=True, omit_defaults=True):
    """The state of a sequence after its last step."""

    strategy: str
    tokens: int
    bytes: int  # in whole blocks
    formula_bytes: int
    miss_reason: MissReason | None  # why the prefix hit was not longer; None if all that could hit did
    dropped_tokens: int | None = None  # None if the strategies never drop a token


class Timing(Struct, kw_only=True):
    queue_seconds: float
    first_token_seconds: float | None
    total_seconds: float


class GenerateDelta(Struct, kw_only=True, omit_defaults=True):
    """An event of a stream, other than the last."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None


class GenerateOutput(GenerateDelta, kw_only=True):
    """A finished completion, or the last event of a stream."""

    finish_reason: FinishReason
    usage: TokenUsage
    cache: SequenceCacheUsage
    timing: Timing
    prompt_logprobs: list[Logprob | None] | None = None  # the first token has None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that POST /generate would send."""
        return msgspec.to_builtins(self)


def build_generate_delta(choice: ChoiceState, delta: ChoiceDelta) -> GenerateDelta:
    return GenerateDelta(text=delta.text, token_ids=delta.token_ids, logprobs=_convert_delta_logprobs(choice, delta))


def build_generate_output(cache_config: CacheConfig, choice: ChoiceState, delta: ChoiceDelta) -> GenerateOutput:
    """`delta` is the last one of `choice`."""
    assert delta.finish_reason
    num_tokens = choice.finish.num_computed_tokens
    num_dropped_tokens = cache_config.count_dropped_tokens(num_tokens)
    prompt_logprobs: list[Logprob | None] | None = None
    if choice.request.prompt_logprobs is not None:
        prompt_logprobs = [None, *map(_convert_logprobs, choice.prompt_logprobs)]
    return GenerateOutput(
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=_convert_delta_logprobs(choice, delta),
        finish_reason=delta.finish_reason,
        usage=TokenUsage(
            prompt_tokens=len(choice.request.prompt),
            cached_tokens=choice.num_cached_tokens,
            completion_tokens=choice.num_completion_tokens,
        ),
        cache=SequenceCacheUsage(
            strategy=cache_config.name,
            tokens=num_tokens,
            bytes=choice.finish.cache_bytes,
            formula_bytes=compute_formula_bytes(cache_config.layout.strategies, num_tokens),
            miss_reason=choice.miss_reason,
            dropped_tokens=num_dropped_tokens if num_dropped_tokens or _has_bounded_attention(cache_config) else None,
        ),
        timing=Timing(
            queue_seconds=choice.queue_seconds,
            first_token_seconds=choice.first_token_seconds,
            total_seconds=choice.total_seconds,
        ),
        prompt_logprobs=prompt_logprobs,
    )


def _has_bounded_attention(cache_config: CacheConfig) -> bool:
    return any(isinstance(each, PagedKV) and each.max_visible_tokens for each in cache_config.layout.strategies)


def _convert_delta_logprobs(choice: ChoiceState, delta: ChoiceDelta) -> list[Logprob] | None:
    if choice.request.logprobs is None:
        return None
    return [_convert_logprobs(entry) for entry in delta.logprobs]


def _convert_logprobs(entry: TokenLogprobs) -> Logprob:
    top = [TopLogprob(id=token_id, logprob=logprob) for token_id, logprob in entry.top]
    return Logprob(id=entry.id, logprob=entry.logprob, top=top)
