"""Replays a trace against a server, as an open loop."""

import asyncio
import time
from dataclasses import dataclass
from statistics import fmean

from server.tools.loadtest.client import Client, RequestRecord
from server.tools.loadtest.runner import ScenarioRun
from server.tools.loadtest.workload import WORDS, Scenario, Workload
from server.tools.traces.tokens import PromptBuilder, list_ordinary_token_ids
from server.tools.traces.trace import Prompt, Trace, TraceRequest


@dataclass(frozen=True, kw_only=True)
class TraceScenario(Scenario):
    """The rate and the lengths are the trace's means. The rate is None if all requests arrive together."""

    @property
    def load_label(self) -> str:
        return f"trace, {self.rate:.3g}/s" if self.rate else "trace"


def create_trace_scenario(trace: Trace) -> TraceScenario:
    return TraceScenario(
        rate=trace.rate,
        conversations=len(trace.requests),
        prompt_tokens=round(fmean(request.num_prompt_tokens for request in trace.requests)),
        output_tokens=round(fmean(request.num_output_tokens for request in trace.requests)),
    )


class TraceRun(ScenarioRun):
    """A record's `conversation_index` is its request's index in the trace."""

    def __init__(self, client: Client, workload: Workload, trace: Trace) -> None:
        super().__init__(client, workload, create_trace_scenario(trace))
        self._trace = trace
        token_ids = range(len(WORDS))
        if workload.prompt_format == "ids":
            token_ids = list_ordinary_token_ids(workload.vocab_size)
        self._prompt_builder = PromptBuilder(token_ids, seed=workload.derive_seed(self.scenario, "trace"))

    async def _launch_conversations(self, group: asyncio.TaskGroup) -> None:
        for index, request in enumerate(self._trace.requests):
            prompt = self._workload.append_turn(self._prefix, self._build_prompt(index, request))
            body = self._workload.build_request_body(self.scenario, index, prompt, request.num_output_tokens)
            record = RequestRecord(arrival_time=self.start_time + request.arrival_seconds, conversation_index=index)
            await asyncio.sleep(record.arrival_time - time.perf_counter())
            group.create_task(self._send_request(body, record))

    def _build_prompt(self, index: int, request: TraceRequest) -> Prompt:
        if request.prompt is not None:
            return request.prompt
        token_ids = self._prompt_builder.build_prompt(index, request)
        if self._workload.prompt_format == "ids":
            return token_ids
        return " ".join(WORDS[token_id] for token_id in token_ids)
