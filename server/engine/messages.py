"""The messages between the API server process and the engine process: length-prefixed MessagePack on one socket.

    API server → engine    Start, then TokenizerInfo, then any of Submit, Abort, ClearCache, FlushTiers, PageMapRequest
    engine → API server    Ready or Failed, then any of EngineOutputs, SubmitResult, TierResult and PageMap

The engine may send a LogRecord at any time. Times are from `time.monotonic()`, which both processes share.
"""

import struct
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cache.accounting import CacheUsage, TierUsage
from cache.lookup import MissReason
from llama.options import ModelOptions

HEARTBEAT_SECONDS = 1.0  # an idle engine still sends `EngineOutputs` this often
FLUSH_TIMEOUT_SECONDS = 4
SAMPLE_SEED_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one prompt's samples

FinishReason = Literal["stop", "length", "abort", "error"]


class Start(Struct, tag=True, kw_only=True):
    options: ModelOptions
    checkpoint_directory: str  # has config.json, and the weights unless they are random


class TokenizerInfo(Struct, tag=True, kw_only=True):
    vocab_size: int  # ids from this one on are never sampled
    tokenizer_json: str | None = None  # for grammars


class SamplingParams(Struct, kw_only=True):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all tokens
    min_p: float = 0.0
    seed: int | None = None  # in [-2⁶³, 2⁶⁴)
    logit_bias: dict[int, float] = {}
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    grammar: str | None = None  # in llguidance's format; the completion finishes with "stop" once it is matched


class Request(Struct, kw_only=True):
    """One completion. The caller has checked every id against the vocabulary, and the length against `EngineInfo`."""

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()  # includes the model's EOS tokens, unless those are ignored
    logprobs: int | None = None  # the number of alternatives to return beside each token's log-probability
    prompt_logprobs: int | None = None
    min_tokens: int = 0  # `stop_token_ids` can't be sampled before the completion has this many tokens
    priority: int = 0  # a lower value is admitted sooner and preempted later
    salt: bytes = b""  # requests share cached state only if their salts are equal
    tenant: bytes = b""  # identifies the API key, which `salt` must cover too
    retention_seconds: float = 0.0  # for this long, the request's state is evicted last


class RequestGroup(Struct, kw_only=True):
    """The choices of one API request. What they share is sent and stored once."""

    template: Request  # has the first choice's id, and every field other than `prompt` and `max_tokens`
    prompts: list[list[int]]
    max_tokens: list[int]  # for each prompt
    num_samples: int  # for each prompt

    @property
    def ids(self) -> range:
        return range(self.template.id, self.template.id + len(self.prompts) * self.num_samples)

    def build_requests(self) -> list[Request]:
        """Return a request for each sample of each prompt, in the order of `ids`."""
        first = self.template.sampling
        samplings = [first]
        for sample_index in range(1, self.num_samples):
            seed = None if first.seed is None else (first.seed + sample_index * SAMPLE_SEED_STRIDE) % 2**64
            samplings.append(replace(first, seed=seed))
        ids = iter(self.ids)
        return [
            replace(self.template, id=next(ids), prompt=prompt, max_tokens=max_tokens, sampling=sampling)
            for prompt, max_tokens in zip(self.prompts, self.max_tokens, strict=True)
            for sampling in samplings
        ]


class Submit(Struct, tag=True, kw_only=True):
    group: RequestGroup
    max_queue: int | None = None  # if set, the engine checks this limit and answers with a `SubmitResult`


class SubmitResult(Struct, tag=True):
    """Results come in the order of the `Submit` messages. A group that is not accepted gets no `RequestOutput`."""

    is_accepted: bool


class Abort(Struct, tag=True):
    """The request still gets its `FinishInfo`, with the reason "abort". An id that has finished is ignored."""

    id: int


class ClearCache(Struct, tag=True):
    """Drops one tenant's reusable state from memory and from every tier. The answer is a `TierResult`."""

    tenant: bytes


class FlushTiers(Struct, tag=True):
    """Finishes the pending writes to the tiers, and holds up all steps. The answer is a `TierResult`."""


class TierResult(Struct, tag=True):
    """Results come in the order of their messages."""

    is_successful: bool


class PageMapRequest(Struct, tag=True):
    max_cells: int


class LogRecord(Struct, tag=True, kw_only=True):
    """A record of the engine process, which the API server passes to its own `logging` handlers."""

    logger_name: str
    level: int
    message: str


class EngineInfo(Struct, kw_only=True):
    """The properties of a loaded engine."""

    device: str
    max_context: int  # the prompt and the completion together
    #: The tokens of one sequence that the cache budget holds. A completion's last token is never cached.
    max_cached_tokens: int
    budget_bytes: int
    page_bytes: int
    weights_bytes: int

    @property
    def max_model_len(self) -> int:
        """The most tokens of a prompt and its completion that both the context and the cache budget allow."""
        return min(self.max_context, self.max_cached_tokens + 1)


class Ready(Struct, tag=True, kw_only=True):
    info: EngineInfo
    pickled_cache_config: bytes  # pickled, because it holds instances of plug-in classes


class Failed(Struct, tag=True):
    message: str


class TokenLogprobs(Struct, array_like=True, kw_only=True):
    id: int
    logprob: float  # finite
    top: list[tuple[int, float]]  # (id, logprob), with the most likely first


class ScheduledEvent(Struct, kw_only=True):
    """A request's first admission."""

    time: float
    num_cached_tokens: int
    miss_reason: MissReason | None = None  # why the hit was not longer


class FinishInfo(Struct, kw_only=True):
    reason: FinishReason
    num_computed_tokens: int = 0
    cache_bytes: int = 0  # the size of the sequence's blocks after its last step
    error: str | None = None
    is_model_fault: bool = False  # the error was not caused by the request's fields


class RequestOutput(Struct, omit_defaults=True, kw_only=True):
    """What one request has produced since its previous output. A stop token is the last of `token_ids`."""

    id: int
    token_ids: list[int] = []
    token_times: list[float] = []  # when each token was sampled
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []  # from the prompt's second token on, in chunks, before any `token_ids`
    scheduled: ScheduledEvent | None = None
    finish: FinishInfo | None = None


class EngineStats(Struct, kw_only=True):
    cache_usage: CacheUsage
    num_running: int
    num_waiting: int
    num_preemptions: int  # this and the other counts are totals since the start
    num_steps: int
    num_step_tokens: int  # the tokens that those steps computed
    num_prefill_tokens: int  # the part of them that was in prompts
    num_prefix_query_tokens: int
    num_prefix_hit_tokens: int
    num_draft_tokens: int
    num_accepted_tokens: int
    num_miss_tokens: dict[MissReason, int]  # prompt tokens that could have hit
    evicted_bytes: int  # from the block pool
    tiers: dict[str, TierUsage]  # "host" and "disk", if they are enabled
    workspace_bytes: int
    device_bytes: dict[str, int]  # allocated, reserved and total on a GPU; empty on the CPU


class EngineOutputs(Struct, tag=True, kw_only=True):
    outputs: list[RequestOutput]
    stats: EngineStats


class PageMap(Struct, tag=True, kw_only=True):
    """The states of the pages that were ever allocated, in cells of consecutive pages. All later pages are free."""

    num_pages: int
    pages_per_cell: int
    cells: bytes  # the highest state in each cell: 0 free, 1 reusable, 2 active, 3 shared


ToEngine = Start | TokenizerInfo | Submit | Abort | ClearCache | FlushTiers | PageMapRequest
FromEngine = LogRecord | Ready | Failed | EngineOutputs | SubmitResult | TierResult | PageMap

_LENGTH_PREFIX = struct.Struct("<I")


def encode_message(message: ToEngine | FromEngine) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH_PREFIX.pack(len(body)) + body


class MessageDecoder:
    """Splits a byte stream into messages of `message_type`, which is `ToEngine` or `FromEngine`."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def decode(self, data: bytes) -> Iterator[Any]:
        """Yield the messages that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _LENGTH_PREFIX.size:
            end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            body = self._buffer[_LENGTH_PREFIX.size : end]
            del self._buffer[:end]
            yield self._decoder.decode(body)
