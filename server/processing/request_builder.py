"""Checks a request against the model's limits, and turns it into the engine's requests."""

import itertools
from dataclasses import dataclass
from hashlib import sha256

from cache.common.errors import UserError
from server.engine.messages import EngineInfo, Request, RequestGroup, SamplingParams
from server.processing.errors import RequestError, make_context_length_error
from server.processing.preprocessing import build_response_grammar, check_token_ids, preprocess_chat, preprocess_prompt
from server.processing.retention import parse_retention_seconds
from server.processing.schemas import GenerateRequest, GenerationFields
from server.processing.served_model import ServedModel

DEFAULT_GENERATE_MAX_TOKENS = 256
MAX_CHOICES = 1024
MAX_PROMPT_ENTRIES = 1 << 22  # prompt tokens of all choices, and the log-probabilities requested for them
MAX_BUFFERED_TOKENS = 1 << 23  # of all choices, in a response that is not streamed
MAX_BUFFERED_LOGPROBS = 1 << 20  # in such a response: each token's own, and its alternatives

_first_request_ids = itertools.count(step=MAX_CHOICES)


@dataclass(kw_only=True)
class GenerationRequest:
    """A tokenized request, in the form that all routes share."""

    body: GenerationFields
    prompts: list[list[int]]
    default_max_tokens: int | None  # None generates until the context or the cache budget is full
    grammar: str | None
    num_samples: int = 1  # for each prompt
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    visible_token_ids: frozenset[int] = frozenset()  # special tokens whose text the route needs

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.num_samples

    @property
    def stop_strings(self) -> list[str]:
        return [self.body.stop] if isinstance(self.body.stop, str) else self.body.stop


def preprocess_generate_request(model: ServedModel, body: GenerateRequest) -> GenerationRequest:
    """Tokenize a request of POST /generate or of the Python API."""
    if body.prompt is None:
        prompt = preprocess_chat(model, body)
    else:
        prompt = preprocess_prompt(model, body.prompt, body.add_special_tokens)
    prompt_logprobs: int | None = body.prompt_logprobs
    if isinstance(prompt_logprobs, bool):
        prompt_logprobs = 0 if prompt_logprobs else None
    return GenerationRequest(
        body=body,
        prompts=[prompt],
        default_max_tokens=DEFAULT_GENERATE_MAX_TOKENS,
        grammar=build_response_grammar(model, body),
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
    )


def build_request_group(model: ServedModel, request: GenerationRequest, tenant: bytes = b"") -> RequestGroup:
    """Requests share cached prefixes only if their `tenant` and their `cache_salt` are equal."""
    explicit_fields = request.body.model_fields_set
    defaults = {key: value for key, value in model.sampling_defaults.items() if key not in explicit_fields}
    body = request.body.model_copy(update=defaults)
    _check_request_size(request)
    logit_bias = {int(token_id): bias for token_id, bias in body.logit_bias.items()}
    check_token_ids(model, logit_bias, "logit_bias")
    check_token_ids(model, body.stop_token_ids, "stop_token_ids")
    if request.stop_strings:
        model.require_tokenizer("stop")
    stop_token_ids = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_token_ids |= model.eos_token_ids
    sampling = SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(0, body.top_k) if body.top_p else 1,
        min_p=body.min_p,
        seed=body.seed,
        logit_bias=logit_bias,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        grammar=request.grammar,
    )
    template = Request(
        id=next(_first_request_ids),
        prompt=[],
        max_tokens=0,
        sampling=sampling,
        stop_token_ids=stop_token_ids,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        min_tokens=body.min_tokens,
        priority=body.priority,
        salt=sha256(tenant + body.cache_salt.encode()).digest(),
        tenant=tenant,
        retention_seconds=parse_retention_seconds(body.prompt_cache_retention),
    )
    max_tokens = [_resolve_max_tokens(model.info, request, len(prompt)) for prompt in request.prompts]
    if not body.stream:
        max_tokens = _limit_buffered_tokens(request, max_tokens)
    return RequestGroup(
        template=template, prompts=request.prompts, max_tokens=max_tokens, num_samples=request.num_samples
    )


def _limit_buffered_tokens(request: GenerationRequest, max_tokens: list[int]) -> list[int]:
    """Bound a response that is held in memory until it is complete. A default shrinks; an explicit value must fit."""
    total_limit = MAX_BUFFERED_TOKENS
    detail = ""
    if request.logprobs is not None:
        total_limit = MAX_BUFFERED_LOGPROBS // (1 + request.logprobs)
        detail = f" with {1 + request.logprobs} log-probabilities each"
    limit = total_limit // request.num_choices
    field, requested = _get_required_tokens(request.body)
    if requested > limit:
        raise RequestError(
            f"a response that is not streamed holds at most {total_limit:,} tokens{detail}, which is {limit:,} for "
            f"each of {request.num_choices} choices, and {field} is {requested}; lower it, or set stream",
            param=field,
        )
    return [min(num_tokens, limit) for num_tokens in max_tokens]


def _check_request_size(request: GenerationRequest) -> None:
    if request.num_choices > MAX_CHOICES:
        raise UserError(f"the prompts times n make {request.num_choices} choices; the limit is {MAX_CHOICES}")
    num_entries = sum(map(len, request.prompts)) * request.num_samples * (1 + (request.prompt_logprobs or 0))
    if num_entries > MAX_PROMPT_ENTRIES:
        raise UserError(
            f"the prompt tokens of all choices, with the alternatives requested for them, are {num_entries:,}; "
            f"the limit is {MAX_PROMPT_ENTRIES:,}"
        )


def _resolve_max_tokens(info: EngineInfo, request: GenerationRequest, num_prompt_tokens: int) -> int:
    """A default shrinks to fit the context and the cache budget. An explicit `max_tokens` must fit both."""
    requested = request.body.max_tokens
    field, min_tokens = _get_required_tokens(request.body)
    detail = f"{field} is {min_tokens}"
    if requested is None and min_tokens == 0:
        min_tokens = 1
        detail = "the completion needs 1"
    reason = f"the prompt has {num_prompt_tokens} tokens and {detail}"
    if num_prompt_tokens + min_tokens > info.max_context:
        raise make_context_length_error(
            f"this model's maximum context length is {info.max_context} tokens, but {reason}"
        )
    if num_prompt_tokens + max(0, min_tokens - 1) > info.max_cached_tokens:
        raise make_context_length_error(
            f"the cache budget (--cache-budget) holds {info.max_cached_tokens} tokens, but {reason}"
        )
    if requested is not None:
        return requested
    num_available_tokens = info.max_model_len - num_prompt_tokens
    return max(min_tokens, min(num_available_tokens, request.default_max_tokens or num_available_tokens))


def _get_required_tokens(body: GenerationFields) -> tuple[str, int]:
    """Return the name and the value of the field that says how many completion tokens must fit."""
    if body.max_tokens is None:
        return "min_tokens", body.min_tokens
    return "max_tokens", body.max_tokens
