"""Runs a whole load test against one server: each scenario in order, or a search for the highest rate."""

import logging
import math
import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

from server.tools.loadtest.client import Client, RequestRecord
from server.tools.loadtest.replay import TraceRun
from server.tools.loadtest.runner import ScenarioRun
from server.tools.loadtest.summary import summarize_run
from server.tools.loadtest.workload import (
    PromptFormat,
    Scenario,
    Workload,
    choose_prompt_format,
    compute_default_conversations,
)
from server.tools.progress import create_progress
from server.tools.reporting.tables import create_console
from server.tools.slo import LatencySLO, RateSearch
from server.tools.traces.tokens import COMMON_VOCAB_SIZE
from server.tools.traces.trace import Prompt, Trace

logger = logging.getLogger(__name__)

MAX_TRIAL_CONVERSATIONS = 50_000  # bounds the default of --requests while the search raises the rate


@dataclass(kw_only=True)
class Sweep:
    """`build_report` also works after `execute` has failed or was interrupted."""

    client: Client
    scenarios: Sequence[Scenario]  # with `trace` or `find_max_rate`, exactly one
    seed: int
    trace: Trace | None = None
    find_max_rate: bool = False  # the scenario's rate is then the first that is tried
    num_trial_conversations: int | None = None  # by default, it follows each trial's rate
    model: str | None = None  # by default, the first that the server lists
    prompt_format: PromptFormat | None = None  # by default, the result of `choose_prompt_format`
    user_prompts: Sequence[Prompt] = ()
    request_fields: dict[str, Any] = field(default_factory=dict)
    slo: LatencySLO = field(default_factory=LatencySLO)
    _started_runs: list[ScenarioRun] = field(default_factory=list)
    _search: RateSearch | None = None
    _is_complete: bool = False

    @property
    def runs(self) -> list[ScenarioRun]:
        """The runs in which at least one request has ended."""
        return [run for run in self._started_runs if run.records]

    async def execute(self) -> None:
        _raise_open_file_limit()
        workload = await self._create_workload()
        console = create_console(stderr=True)
        console.print(f"Sending {self.prompt_format} to {self.model!r} at {self.client.url}, with --seed {self.seed}")
        if self.find_max_rate:
            await self._search_max_rate(workload)
        elif self.trace:
            await self._execute_run(TraceRun(self.client, workload, self.trace), "1/1")
        else:
            for number, scenario in enumerate(self.scenarios, 1):
                await self._execute_run(ScenarioRun(self.client, workload, scenario), f"{number}/{len(self.scenarios)}")
        self._is_complete = True

    def build_report(self) -> dict[str, Any]:
        report = {
            "url": self.client.url,
            "model": self.model,
            "sent_as": self.prompt_format,
            "seed": self.seed,
            "targets": asdict(self.slo),
            "complete": self._is_complete,
            "results": [summarize_run(run, self.slo) for run in self.runs],
        }
        if self.trace:
            report["trace"] = self.trace.summarize()
        if self._search:
            report |= self._search.summarize()
        return report

    async def _execute_run(self, run: ScenarioRun, label: str) -> None:
        self._started_runs.append(run)
        scenario = run.scenario
        with create_progress(f"{label}  {scenario.load_label:<11}", scenario.conversations * scenario.turns) as advance:
            await run.execute(on_record=advance)

    async def _search_max_rate(self, workload: Workload) -> None:
        (scenario,) = self.scenarios
        assert scenario.rate
        self._search = RateSearch(scenario.rate, self.slo)
        while rate := self._search.next_rate:
            run: ScenarioRun
            if self.trace:
                run = TraceRun(self.client, workload, self.trace.scale_to_rate(rate))
            else:
                default_count = min(MAX_TRIAL_CONVERSATIONS, compute_default_conversations(None, rate))
                trial = replace(scenario, rate=rate, conversations=self.num_trial_conversations or default_count)
                run = ScenarioRun(self.client, workload, trial)
            await self._execute_run(run, f"trial {len(self._started_runs) + 1}")
            result = summarize_run(run, self.slo)
            self._search.record_trial(
                result, has_failures=bool(result["failed"]), is_rate_independent=_is_rate_independent(run.records)
            )

    async def _create_workload(self) -> Workload:
        """Query the server, and resolve `model` and `prompt_format`."""
        model_entry = await self.client.describe_model(self.model)
        self.model = str(model_entry["id"])
        given_prompts = self.user_prompts
        if self.trace:
            given_prompts = [request.prompt for request in self.trace.requests if request.prompt]
            _warn_about_long_requests(self.trace, model_entry.get("max_model_len"))
        num_turns = self.scenarios[0].turns
        self.prompt_format = choose_prompt_format(self.prompt_format, given_prompts, num_turns, model_entry)
        vocab_size = model_entry.get("vocab_size")
        return Workload(
            prompt_format=self.prompt_format,
            seed=self.seed,
            vocab_size=vocab_size if isinstance(vocab_size, int) and vocab_size > 0 else COMMON_VOCAB_SIZE,
            user_prompts=self.user_prompts,
            request_fields={"model": self.model} | self.request_fields,
        )


def _is_rate_independent(records: list[RequestRecord]) -> bool:
    """Return whether the server rejected a request as invalid, or never had two requests at once."""
    if any((record.error or "").startswith("HTTP 400") for record in records):
        return True
    ordered = sorted(records, key=attrgetter("arrival_time"))
    return all(earlier.end_time <= later.arrival_time for earlier, later in pairwise(ordered))


def _warn_about_long_requests(trace: Trace, max_model_len: object) -> None:
    if not isinstance(max_model_len, int) or max_model_len < 1:
        return
    lengths = trace.list_total_lengths()
    if num_too_long := sum(length > max_model_len for length in lengths):
        logger.warning(
            "warning: %d of the requests exceed the server's max_model_len of %d tokens, and will fail. "
            "All fit if --length-scale is %d times smaller",
            num_too_long,
            max_model_len,
            math.ceil(max(lengths) / max_model_len),
        )


def _raise_open_file_limit() -> None:
    """Each concurrent request needs a file descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports an unlimited hard limit, but rejects it as the soft limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
