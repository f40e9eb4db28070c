"""Measures how much slower requests are through the HTTP server than the engine's steps alone predict."""

import asyncio
import itertools
import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from cache.common.errors import UserError
from llama.cache_config import CacheConfig
from server.tools.loadtest.client import Client, RequestRecord
from server.tools.loadtest.summary import build_request_row
from server.tools.profile.fitting import solve_nonnegative
from server.tools.simulate.engine import SimulatedEngine
from server.tools.simulate.latency_profile import LatencyProfile, ServerOverhead, count_output_batches
from server.tools.simulate.simulation import Simulation
from server.tools.traces.tokens import PromptBuilder, list_ordinary_token_ids
from server.tools.traces.trace import Trace, TraceRequest

IDLE_SECONDS = 0.05  # before each burst, so that it includes the time to wake the engine's threads


class Burst(NamedTuple):
    """Requests that arrive together at an idle server."""

    num_requests: int
    num_prompt_tokens: int
    num_output_tokens: int

    def build_trace(self) -> Trace:
        request = TraceRequest(0.0, self.num_prompt_tokens, self.num_output_tokens)
        return Trace(name="burst", requests=[request] * self.num_requests)


class Latencies(NamedTuple):
    first_token: float
    between_tokens: float


#: The prompt of a single token takes one decode step, so the rest of its TTFT is overhead.
SINGLE_REQUEST = Burst(num_requests=1, num_prompt_tokens=1, num_output_tokens=24)
BURSTS = (SINGLE_REQUEST, Burst(num_requests=8, num_prompt_tokens=4, num_output_tokens=24))


async def measure_bursts(client: Client, vocab_size: int, seconds: float) -> dict[Burst, Latencies]:
    """Send `BURSTS` in turn for about `seconds`, after a round that warms up. Returns each one's median latencies."""
    model_entry = await client.describe_model(None)
    builder = PromptBuilder(list_ordinary_token_ids(vocab_size))
    indices = itertools.count()

    async def send_request(request: TraceRequest) -> Latencies:
        body = {
            "model": model_entry["id"],
            "prompt": builder.build_prompt(next(indices), request),
            "max_tokens": request.num_output_tokens,
            "ignore_eos": True,
        }
        record = RequestRecord(arrival_time=time.perf_counter())
        await client.stream_completion(body, record)
        if record.error:
            raise UserError(f"a request to the profiled server failed: {record.error}")
        row = build_request_row(record, 0)
        return Latencies(first_token=row["first_token"], between_tokens=row["between_tokens"])

    samples: dict[Burst, list[Latencies]] = defaultdict(list)
    deadline = time.perf_counter() + seconds
    for round_index in itertools.count():
        for burst in BURSTS:
            await asyncio.sleep(IDLE_SECONDS)
            latencies = await asyncio.gather(*map(send_request, burst.build_trace().requests))
            if round_index:
                samples[burst] += latencies
        if round_index and time.perf_counter() > deadline:
            break
    return {burst: Latencies(*map(median, zip(*values, strict=True))) for burst, values in samples.items()}


def fit_overhead(
    measured: dict[Burst, Latencies], profile: LatencyProfile, cache_config: CacheConfig
) -> ServerOverhead:
    """Explain the differences between `measured` and a simulation with `profile`, which has no overhead yet."""
    terms = []
    residuals = []
    for burst, latencies in measured.items():
        result = Simulation(burst.build_trace(), SimulatedEngine(cache_config, None, profile)).run()
        step_seconds = result["between_tokens"]["p50"]
        num_batches = count_output_batches(step_seconds)
        terms.append([num_batches, num_batches * burst.num_requests])
        residuals.append(latencies.between_tokens - step_seconds)
    per_batch, per_stream = solve_nonnegative(np.array(terms), np.array(residuals)).tolist()
    single = measured[SINGLE_REQUEST]
    return ServerOverhead(
        request_seconds=max(0.0, single.first_token - single.between_tokens),
        output_seconds=per_batch,
        output_seconds_per_stream=per_stream,
    )
