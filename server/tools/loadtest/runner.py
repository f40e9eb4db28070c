"""Runs one scenario, as a closed loop of concurrent clients or as an open loop of Poisson arrivals."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from cache.common.errors import UserError
from server.tools.loadtest.client import Client, RequestRecord
from server.tools.loadtest.metrics_scraper import MetricsPoller, scrape_metrics
from server.tools.loadtest.workload import Scenario, Workload
from server.tools.traces.trace import Prompt


class ScenarioRun:
    """`records` has the requests that have ended, and stays valid if `execute` fails or is canceled."""

    def __init__(self, client: Client, workload: Workload, scenario: Scenario) -> None:
        self.scenario = scenario
        self.records: list[RequestRecord] = []
        self.metrics_poller: MetricsPoller | None = None  # None unless the server is stateserve
        self.start_time = 0.0
        self.is_complete = False
        self._client = client
        self._workload = workload
        self._prefix = workload.make_prefix(scenario)

    async def execute(self, on_record: Callable[[], None] = lambda: None) -> None:
        """Send all requests of the scenario, and call `on_record` as each one ends."""
        self._on_record = on_record
        is_stateserve = bool(await scrape_metrics(self._client))
        if is_stateserve:
            # A new salt prevents prefix cache hits on the blocks of an earlier run.
            request_fields = {"cache_salt": secrets.token_hex(8)} | self._workload.request_fields
            self._workload = replace(self._workload, request_fields=request_fields)
        await self._warm_up()
        polling_task = None
        if is_stateserve:
            self.metrics_poller = MetricsPoller(self._client, await scrape_metrics(self._client))
            polling_task = asyncio.create_task(self.metrics_poller.poll_forever())
        self.start_time = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                await self._launch_conversations(group)
        except* UserError as errors:
            raise errors.exceptions[0] from None
        finally:
            if polling_task:
                polling_task.cancel()
        self.is_complete = True
        if self.metrics_poller:
            await self.metrics_poller.poll_once()

    async def _warm_up(self) -> None:
        """Send an untimed request, which checks that the server accepts the format and prefills the shared prefix."""
        workload = self._workload
        prompt = workload.append_turn(self._prefix, workload.make_random_prompt(self.scenario, "warm-up", num_tokens=1))
        body = workload.build_request_body(self.scenario, "warm-up", prompt, max_tokens=1)
        record = RequestRecord(arrival_time=time.perf_counter())
        await self._client.stream_completion(body, record)
        if record.error:
            raise UserError(
                f"{self._client.url} failed the warm-up request, sent as {workload.prompt_format}: {record.error}"
            )

    async def _launch_conversations(self, group: asyncio.TaskGroup) -> None:
        scenario = self.scenario
        if scenario.rate:
            for index, offset in enumerate(self._workload.generate_arrivals(scenario, scenario.rate)):
                arrival_time = self.start_time + offset
                await asyncio.sleep(arrival_time - time.perf_counter())
                group.create_task(self._run_conversation(index, arrival_time))
        else:
            remaining_indices = iter(range(scenario.conversations))  # all clients consume this one iterator
            for _ in range(scenario.clients or 1):
                group.create_task(self._run_client(remaining_indices))

    async def _run_client(self, conversation_indices: Iterator[int]) -> None:
        for index in conversation_indices:
            await self._run_conversation(index)

    async def _run_conversation(self, conversation_index: int, arrival_time: float | None = None) -> None:
        """`arrival_time` is the scheduled time of the first turn. Each later turn arrives when the last one ends."""
        workload = self._workload
        scenario = self.scenario
        history: Prompt = self._prefix
        for turn_index in range(scenario.turns):
            turn_key = (conversation_index, turn_index)
            history = workload.append_turn(history, workload.make_prompt(scenario, conversation_index, turn_index))
            body = workload.build_request_body(scenario, turn_key, history, scenario.output_tokens)
            if turn_index > 0 or arrival_time is None:
                arrival_time = time.perf_counter()
            record = RequestRecord(
                arrival_time=arrival_time, conversation_index=conversation_index, turn_index=turn_index
            )
            completion: Prompt = await self._send_request(body, record)
            if record.error:
                return
            if workload.prompt_format == "ids":
                # The API returns no token ids, so random ones replace the completion. The key is part of their seed.
                completion = workload.make_random_prompt(scenario, ("reply", *turn_key), record.num_output_tokens)
            history = workload.append_turn(history, completion, role="assistant")

    async def _send_request(self, body: dict[str, Any], record: RequestRecord) -> str:
        """Return the completion's text, and add `record` to `records`."""
        text = await self._client.stream_completion(body, record)
        self.records.append(record)
        self._on_record()
        if record.has_connection_error:
            await self._check_server_reachable()
        return text

    async def _check_server_reachable(self) -> None:
        try:
            await self._client.get("/v1/models")
        except UserError as error:
            raise UserError(f"the server became unreachable during the test: {error}") from None
