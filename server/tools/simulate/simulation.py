"""Submits a trace's requests to a simulated engine at their arrival times, and summarizes what happens to them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from server.engine.messages import Request, RequestOutput
from server.tools.percentiles import compute_percentiles
from server.tools.simulate.engine import SimulatedEngine
from server.tools.traces.tokens import COMMON_VOCAB_SIZE, PromptBuilder, list_ordinary_token_ids
from server.tools.traces.trace import Trace

#: Later arrivals wait in front of the engine, in order and without token ids. Scheduling a step takes time in
#: proportion to the engine's queue, and an overloaded run would otherwise hold most of the trace's tokens in it.
MAX_ENGINE_QUEUE = 64
#: A run is overloaded if its last prompt is done later than the last arrival by this share of the trace's duration,
#: and by at least `MIN_OVERLOAD_SECONDS`.
OVERLOAD_SHARE = 0.05
MIN_OVERLOAD_SECONDS = 5.0


@dataclass(slots=True, kw_only=True)
class SimulatedRequest:
    """Times are seconds on the engine's virtual clock."""

    arrival_time: float
    num_prompt_tokens: int
    num_output_tokens: int
    num_cached_tokens: int = 0
    admission_time: float = math.nan
    first_token_time: float | None = None
    finish_time: float = math.nan

    @property
    def first_token_seconds(self) -> float:
        assert self.first_token_time is not None
        return self.first_token_time - self.arrival_time


class Simulation:
    """One run of `trace` on a new `engine`. A request that is too long for the engine is rejected, as by a server."""

    def __init__(self, trace: Trace, engine: SimulatedEngine, skip_decode_steps: bool = True) -> None:
        self.requests: dict[int, SimulatedRequest] = {}  # the accepted ones, by their index in the trace
        self._trace = trace
        self._engine = engine
        self._skip_decode_steps = skip_decode_steps
        self._prompt_builder = PromptBuilder(list_ordinary_token_ids(COMMON_VOCAB_SIZE))
        self._submit_times = [*_iter_submit_times(trace, engine.latency_model.request_seconds), math.inf]
        self._num_arrived = 0  # at the engine
        self._num_submitted = 0  # or rejected
        self._peak_num_waiting = 0

    def run(self, on_request_end: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Return the measured keys of one of the report's `runs`. `on_request_end` is called once for each request."""
        self._on_request_end = on_request_end
        engine = self._engine
        while self._num_submitted < len(self._trace.requests) or engine.has_work:
            if not engine.has_work and self._num_submitted == self._num_arrived:
                engine.now = max(engine.now, self._submit_times[self._num_arrived])
            self._submit_arrivals()
            if not engine.has_work:
                continue
            engine.step()
            num_waiting = len(engine.scheduler.waiting) + self._num_arrived - self._num_submitted
            self._peak_num_waiting = max(self._peak_num_waiting, num_waiting)
            if engine.should_flush_outputs:
                for output in engine.pop_outputs():
                    self._record_output(output)
            if self._skip_decode_steps:
                engine.skip_decode_steps(self._submit_times[self._num_arrived])
        return self._summarize()

    def _submit_arrivals(self) -> None:
        engine = self._engine
        while self._submit_times[self._num_arrived] <= engine.now:
            self._num_arrived += 1
        while self._num_submitted < self._num_arrived and len(engine.scheduler.waiting) < MAX_ENGINE_QUEUE:
            index = self._num_submitted
            request = self._trace.requests[index]
            self._num_submitted += 1
            if request.num_prompt_tokens + request.num_output_tokens > engine.info.max_model_len:
                self._on_request_end()
                continue
            self.requests[index] = SimulatedRequest(
                arrival_time=request.arrival_seconds,
                num_prompt_tokens=request.num_prompt_tokens,
                num_output_tokens=request.num_output_tokens,
            )
            prompt = self._prompt_builder.build_prompt(index, request)
            engine.submit(Request(id=index, prompt=prompt, max_tokens=request.num_output_tokens))

    def _record_output(self, output: RequestOutput) -> None:
        request = self.requests[output.id]
        if output.scheduled:
            request.admission_time = output.scheduled.time
            request.num_cached_tokens = output.scheduled.num_cached_tokens
        if output.token_times and request.first_token_time is None:
            request.first_token_time = output.token_times[0]
        if output.finish:
            request.finish_time = output.token_times[-1]
            self._on_request_end()

    def _summarize(self) -> dict[str, Any]:
        engine = self._engine
        stats = engine.get_stats()
        page_bytes = engine.info.page_bytes
        requests = self.requests.values()
        num_prompt_tokens = sum(request.num_prompt_tokens for request in requests)
        num_cached_tokens = sum(request.num_cached_tokens for request in requests)
        duration = self._trace.duration_seconds
        backlog_seconds = max((request.first_token_time or 0 for request in requests), default=0) - duration
        token_intervals = [
            (request.finish_time - request.first_token_time) / (request.num_output_tokens - 1)
            for request in requests
            if request.num_output_tokens > 1 and request.first_token_time is not None
        ]
        return {
            "succeeded": len(requests),
            "rejected": len(self._trace.requests) - len(requests),
            "prompt_tokens": num_prompt_tokens,
            "cached_tokens": num_cached_tokens,
            "output_tokens": sum(request.num_output_tokens for request in requests),
            "hit_rate": num_cached_tokens / max(1, num_prompt_tokens),
            "tier_hit_tokens": {name: usage.num_hit_tokens for name, usage in stats.tiers.items()},
            "miss_tokens": stats.num_miss_tokens,
            "evicted_bytes": stats.evicted_bytes,
            "peak_active_bytes": engine.peak_active_pages * page_bytes,
            "peak_used_bytes": len(engine.cache_manager.pool.page_states) * page_bytes,
            "peak_running": engine.peak_num_running,
            "peak_waiting": self._peak_num_waiting,
            "preemptions": stats.num_preemptions,
            "seconds": engine.now,
            "busy_seconds": engine.busy_seconds,
            "overloaded": duration > 0 and backlog_seconds > max(MIN_OVERLOAD_SECONDS, OVERLOAD_SHARE * duration),
            "queue": compute_percentiles([request.admission_time - request.arrival_time for request in requests]),
            "first_token": compute_percentiles([request.first_token_seconds for request in requests]),
            "between_tokens": compute_percentiles(token_intervals),
        }


def _iter_submit_times(trace: Trace, request_seconds: float) -> Iterator[float]:
    """Yield the time at which each request has passed the API server."""
    time = 0.0
    for request in trace.requests:
        time = max(time, request.arrival_seconds) + request_seconds
        yield time
