"""The latency model that `stateserve profile` fits, and its file."""

from bisect import bisect_left
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from cache.common.errors import UserError
from llama.backends.batch import BatchLimits
from server.engine.process import OUTPUT_INTERVAL_SECONDS
from server.tools.input_files import read_text
from server.tools.simulate.latency import StepWork

FORMAT_VERSION = 1
MAX_STEP_TOKENS = 1 << 20

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP_TOKENS)]


class Curve(msgspec.Struct, frozen=True, kw_only=True):
    """A piecewise linear function. Beyond its last point, it continues with its mean slope."""

    counts: list[Count]
    seconds: list[Seconds]

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.seconds) or len(self.counts) < 2 or self.counts != sorted(set(self.counts)):
            raise ValueError("counts must have at least 2 ascending values, and seconds one value for each")

    def evaluate(self, count: int) -> float:
        right = max(1, bisect_left(self.counts, count))
        left = right - 1
        if right == len(self.counts):
            left = 0
            right -= 1
        slope = (self.seconds[right] - self.seconds[left]) / (self.counts[right] - self.counts[left])
        return max(0.0, self.seconds[left] + slope * (count - self.counts[left]))


class StepTimes(msgspec.Struct, frozen=True, kw_only=True):
    """An engine step, with its scheduling and sampling, takes the sum of these terms."""

    tokens: Curve
    logit_rows: Curve
    seconds_per_state_byte: Seconds
    seconds_per_attention_flop: Seconds

    def __post_init__(self) -> None:
        if self.tokens.counts[0] > 1 or min(self.tokens.seconds) < 1e-9:
            raise ValueError("tokens must start at a count of at most 1, and each of its times must be positive")

    def predict_seconds(self, work: StepWork) -> float:
        return (
            self.tokens.evaluate(work.num_tokens)
            + self.logit_rows.evaluate(work.num_logit_rows)
            + self.seconds_per_state_byte * work.state_bytes
            + self.seconds_per_attention_flop * work.prefill_attention_flops
        )


class ServerOverhead(msgspec.Struct, frozen=True, kw_only=True):
    """What the HTTP server and a client on the same machine add: to a request's TTFT, and to each batch of outputs."""

    request_seconds: Seconds = 0.0
    output_seconds: Seconds = 0.0
    output_seconds_per_stream: Seconds = 0.0


class LatencyProfile(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    model: str
    num_parameters: int  # identifies the model's shape, under any name
    device: str
    limits: BatchLimits
    step: StepTimes
    server: ServerOverhead = ServerOverhead()
    median_step_error: float  # relative, over the measured steps

    def __post_init__(self) -> None:
        limits = self.limits
        sizes = (limits.max_num_batched_tokens, limits.max_num_logit_rows, limits.max_prefill_tokens)
        if not all(2 <= size <= MAX_STEP_TOKENS for size in sizes) or sizes[1] > sizes[0]:
            raise ValueError(f"limits must be from 2 to {MAX_STEP_TOKENS}, with no more logit rows than tokens")

    @property
    def request_seconds(self) -> float:
        return self.server.request_seconds

    def predict_step_seconds(self, work: StepWork) -> float:
        seconds = self.step.predict_seconds(work)
        output_seconds = self.server.output_seconds + self.server.output_seconds_per_stream * work.num_logit_rows
        return seconds + count_output_batches(seconds) * output_seconds

    def describe(self) -> str:
        return f"Step times are from a profile of {self.model} on {self.device}, without speculative decoding."


class _Header(msgspec.Struct):
    format: int


def count_output_batches(step_seconds: float) -> float:
    """Return the mean number of batches of outputs that the engine sends in a step."""
    return min(1.0, step_seconds / OUTPUT_INTERVAL_SECONDS)


def read_profile(path: Path) -> LatencyProfile:
    text = read_text(path)
    try:
        version = msgspec.json.decode(text, type=_Header).format
        if version != FORMAT_VERSION:
            raise UserError(
                f"{path} has format {version}, and this release reads {FORMAT_VERSION}; run `stateserve profile` again"
            )
        return msgspec.json.decode(text, type=LatencyProfile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a latency profile from `stateserve profile`: {error}") from None
