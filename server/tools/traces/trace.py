"""A trace in memory, and its scaling in time and length."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from cache.common.errors import UserError

#: Text, token ids, or a chat's messages.
Prompt = str | list[int] | list[dict[str, Any]]

MAX_REQUEST_TOKENS = 1 << 24  # of a prompt, and of an output
MAX_DURATION_SECONDS = 1e9


class TraceRequest(NamedTuple):
    """A prompt starts with shared spans, and its remaining tokens are in no other prompt.

    Two spans have the same tokens, as far as both reach, if their ids are equal.
    """

    arrival_seconds: float  # after the first request's arrival
    num_prompt_tokens: int  # an estimate if `prompt` is text or messages
    num_output_tokens: int
    span_ids: tuple[int | str, ...] = ()
    span_ends: tuple[int, ...] = ()  # ascending, and at most `num_prompt_tokens`
    prompt: Prompt | None = None  # if the file has the prompt itself, which then has no spans


@dataclass(frozen=True, kw_only=True)
class Trace:
    name: str
    requests: list[TraceRequest]  # in the order of arrival; never empty
    num_skipped_rows: int = 0  # with a length of 0, which marks a failed request

    @property
    def duration_seconds(self) -> float:
        return self.requests[-1].arrival_seconds

    @property
    def rate(self) -> float | None:
        """The mean arrivals per second, or None if all requests arrive together."""
        return (len(self.requests) - 1) / self.duration_seconds if self.duration_seconds else None

    def require_rate(self) -> float:
        if self.rate is None:
            raise UserError(
                f"--find-max-rate scales the arrival times, and all requests of {self.name} arrive together"
            )
        return self.rate

    def list_total_lengths(self) -> list[int]:
        return [request.num_prompt_tokens + request.num_output_tokens for request in self.requests]

    def scale_time(self, factor: float) -> Self:
        """Multiply every arrival time by `factor`, which divides the rate by it."""
        if not (factor >= 0 and self.duration_seconds * factor <= MAX_DURATION_SECONDS):
            raise UserError(
                f"--time-scale must be at least 0, and keep the trace within {MAX_DURATION_SECONDS:,.0f} s, "
                f"not {factor:g}"
            )
        if factor == 1:
            return self
        requests = [request._replace(arrival_seconds=request.arrival_seconds * factor) for request in self.requests]
        return replace(self, requests=requests)

    def scale_to_rate(self, rate: float) -> Self:
        """Scale the arrival times so that their mean is `rate` per second."""
        return self.scale_time(self.require_rate() / rate)

    def scale_lengths(self, factor: float) -> Self:
        """Multiply the lengths of prompts, outputs and shared spans by `factor`. Each stays at least 1."""
        if factor == 1:
            return self
        max_length = max(max(request.num_prompt_tokens, request.num_output_tokens) for request in self.requests)
        if not 0 < max_length * factor <= MAX_REQUEST_TOKENS:
            raise UserError(
                f"--length-scale must be above 0, and keep each length within {MAX_REQUEST_TOKENS:,} tokens, "
                f"not {factor:g}"
            )
        if any(request.prompt is not None for request in self.requests):
            raise UserError(f"--length-scale needs a trace of lengths, and {self.name} has the prompts themselves")

        def scale_length(length: int) -> int:
            return max(1, math.floor(length * factor + 0.5))

        requests = [
            request._replace(
                num_prompt_tokens=scale_length(request.num_prompt_tokens),
                num_output_tokens=scale_length(request.num_output_tokens),
                span_ends=tuple(map(scale_length, request.span_ends)),
            )
            for request in self.requests
        ]
        return replace(self, requests=requests)

    def summarize(self) -> dict[str, Any]:
        """Return the `trace` object of a report."""
        return {
            "name": self.name,
            "requests": len(self.requests),
            "skipped_rows": self.num_skipped_rows,
            "seconds": self.duration_seconds,
            "rate": self.rate,
            "prompt_tokens": sum(request.num_prompt_tokens for request in self.requests),
            "output_tokens": sum(request.num_output_tokens for request in self.requests),
        }

    def describe(self) -> str:
        summary = self.summarize()
        text = (
            f"{self.name}: {summary['requests']:,} requests in {summary['seconds']:,.1f} s, with "
            f"{summary['prompt_tokens']:,} prompt tokens and {summary['output_tokens']:,} output tokens"
        )
        if self.num_skipped_rows:
            text += f"; rows skipped for a length of 0: {self.num_skipped_rows:,}"
        return text
