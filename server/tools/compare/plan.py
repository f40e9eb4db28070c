"""Chooses the sequence lengths, the load and the passkeys with which every strategy is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from cache.common.errors import UserError
from server.tools.loadtest.workload import Scenario

DEFAULT_LENGTHS = [100, 250, 500, 1000, 1500, 2000]
DEFAULT_PROMPT_TOKENS = 256
DEFAULT_OUTPUT_TOKENS = 96
PASSKEY_LENGTH_DIVISORS = (4, 2, 1)  # of the greatest length
MIN_PASSKEY_LENGTH = 128  # leaves space for filler text, even with a character-level tokenizer
MAX_KEEPALIVE_TOKENS = 256  # the output tokens that keep a sequence running while the gauges are read


@dataclass(frozen=True, kw_only=True)
class MeasurementOptions:
    """The values of the command's flags. None selects a default that fits the context."""

    concurrencies: Sequence[int]
    lengths: Sequence[int] | None = None  # ascending
    num_prompt_tokens: int | None = None
    num_output_tokens: int | None = None
    num_passkey_depths: int = 0


@dataclass(frozen=True, kw_only=True)
class MeasurementPlan:
    lengths: Sequence[int]  # ascending: where the cache's bytes are measured
    max_length: int  # of any request's prompt and completion together
    scenarios: Sequence[Scenario]
    passkey_lengths: Sequence[int]


def build_measurement_plan(options: MeasurementOptions, max_context: int) -> MeasurementPlan:
    num_prompt_tokens = options.num_prompt_tokens or min(DEFAULT_PROMPT_TOKENS, max_context // 2)
    num_output_tokens = options.num_output_tokens or max(2, min(DEFAULT_OUTPUT_TOKENS, max_context // 4))
    request_length = num_prompt_tokens + num_output_tokens
    if request_length > max_context:
        raise UserError(
            f"--prompt-tokens and --output-tokens add up to {request_length:,}, and the context is {max_context:,}"
        )
    num_keepalive_tokens = min(MAX_KEEPALIVE_TOKENS, max_context // 2)
    length_limit = max_context - num_keepalive_tokens
    lengths = options.lengths or _choose_default_lengths(length_limit)
    if lengths[-1] > length_limit:
        raise UserError(
            f"--tokens can be at most {length_limit:,}: the context of {max_context:,} must also hold "
            f"{num_keepalive_tokens} output tokens"
        )
    scenarios = [
        Scenario(
            clients=num_clients,
            conversations=max(2, num_clients),
            prompt_tokens=num_prompt_tokens,
            output_tokens=num_output_tokens,
        )
        for num_clients in options.concurrencies
    ]
    max_length = max(request_length, lengths[-1] + num_keepalive_tokens)
    passkey_lengths = [lengths[-1] // divisor for divisor in PASSKEY_LENGTH_DIVISORS]
    return MeasurementPlan(
        lengths=lengths,
        max_length=max_length,
        scenarios=scenarios,
        passkey_lengths=[length for length in passkey_lengths if length >= MIN_PASSKEY_LENGTH],
    )


def _choose_default_lengths(limit: int) -> list[int]:
    if DEFAULT_LENGTHS[-1] <= limit:
        return DEFAULT_LENGTHS
    return sorted({max(1, limit * num_quarters // 4) for num_quarters in range(1, 5)})
