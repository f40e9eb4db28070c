"""Reads stateserve's Prometheus metrics. For any other server, the snapshot is empty."""

import asyncio
import time
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from cache.common.errors import UserError
from server.tools.loadtest.client import Client

METRIC_PREFIX = "stateserve_"
# Each scrape costs the server a few milliseconds. The interval starts short so that short runs are sampled too.
MIN_POLL_INTERVAL_SECONDS = 0.05
MAX_POLL_INTERVAL_SECONDS = 0.5

_PARSED_PREFIXES = tuple(
    METRIC_PREFIX + group for group in ("cache_", "num_", "prefix_cache_", "spec_decode_", "weights_")
)
_COUNTER_BY_REPORT_KEY = {
    "prefix_hit_tokens": "prefix_cache_hits_total",
    "prefix_query_tokens": "prefix_cache_queries_total",
    "preemptions": "num_preemptions_total",
    "guessed_tokens": "spec_decode_num_accepted_tokens_total",
}


class MetricsSnapshot:
    """The samples of one scrape. It is false if the server exports no stateserve metrics."""

    def __init__(self, exposition: str) -> None:
        text = "".join(line for line in exposition.splitlines(keepends=True) if line.startswith(_PARSED_PREFIXES))
        self._samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __bool__(self) -> bool:
        return bool(self._samples)

    def sum_samples(self, name: str, **labels: str) -> int:
        """Sum the samples of `name` that have `labels`, over all other labels, `replica` included."""
        total = sum(
            sample.value
            for sample in self._samples
            if sample.name == METRIC_PREFIX + name and labels.items() <= sample.labels.items()
        )
        return round(total)


async def scrape_metrics(client: Client) -> MetricsSnapshot:
    response = await client.get("/metrics")
    return MetricsSnapshot(response.text)


class MetricsPoller:
    """Tracks the peaks of the gauges and the increases of the counters during one scenario."""

    def __init__(self, client: Client, initial_snapshot: MetricsSnapshot) -> None:
        self._client = client
        self._initial = initial_snapshot
        self._latest = initial_snapshot
        self._peaks = {"peak_cache_bytes": 0, "peak_running": 0, "peak_waiting": 0}

    async def poll_forever(self) -> None:
        start_time = time.perf_counter()
        while True:
            elapsed = time.perf_counter() - start_time
            await asyncio.sleep(min(MAX_POLL_INTERVAL_SECONDS, max(MIN_POLL_INTERVAL_SECONDS, elapsed)))
            await self.poll_once()

    async def poll_once(self) -> None:
        with suppress(UserError):  # the requests themselves report an unreachable server
            self._latest = await scrape_metrics(self._client) or self._latest
            current_values = {
                "peak_cache_bytes": self._latest.sum_samples("cache_bytes", state="active"),
                "peak_running": self._latest.sum_samples("num_requests_running"),
                "peak_waiting": self._latest.sum_samples("num_requests_waiting"),
            }
            self._peaks = {key: max(self._peaks[key], value) for key, value in current_values.items()}

    def summarize(self) -> dict[str, int]:
        """Return the `server` object of a result."""
        increases = {
            key: self._latest.sum_samples(counter) - self._initial.sum_samples(counter)
            for key, counter in _COUNTER_BY_REPORT_KEY.items()
        }
        return {"budget_bytes": self._initial.sum_samples("cache_budget_bytes")} | self._peaks | increases
