"""Computes a run's throughput and latency statistics. The keys are those of the JSON and CSV reports.

Times are in seconds. `first_token` is TTFT, `between_tokens` is TPOT, and `between_events` is ITL.
"""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from server.tools.loadtest.client import RequestRecord
from server.tools.loadtest.runner import ScenarioRun
from server.tools.percentiles import compute_percentiles
from server.tools.slo import LatencySLO

_LATENCY_KEYS = ("first_token", "between_tokens", "end_to_end")


def build_request_row(record: RequestRecord, start_time: float) -> dict[str, Any]:
    """Convert `record` to a row of requests.csv."""
    ttft = None
    tpot = None
    if record.event_times and not record.error:
        ttft = record.event_times[0] - record.arrival_time
        if record.num_output_tokens > 1:
            # One event may carry several tokens, so the divisor is the token count from `usage`.
            tpot = (record.event_times[-1] - record.event_times[0]) / (record.num_output_tokens - 1)
    return {
        "conversation": record.conversation_index,
        "turn": record.turn_index,
        "planned": record.arrival_time - start_time,
        "sent_late": record.send_time - record.arrival_time,
        "first_token": ttft,
        "between_tokens": tpot,
        "end_to_end": record.end_time - record.arrival_time,
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": record.num_cached_tokens,
        "output_tokens": record.num_output_tokens,
        "error": record.error,
    }


def summarize_run(run: ScenarioRun, slo: LatencySLO) -> dict[str, Any]:
    """Return one element of the report's `results`. `run.records` must not be empty."""
    succeeded = [record for record in run.records if not record.error]
    rows = [build_request_row(record, run.start_time) for record in succeeded]
    duration = max(record.end_time for record in run.records) - run.start_time
    num_prompt_tokens = sum(record.num_prompt_tokens for record in succeeded)
    num_output_tokens = sum(record.num_output_tokens for record in succeeded)
    cached_counts = [record.num_cached_tokens for record in succeeded if record.num_cached_tokens is not None]
    num_within_slo = sum(slo.is_met(row["first_token"], row["between_tokens"]) for row in rows)
    event_intervals = np.concatenate([[], *(np.diff(record.event_times) for record in succeeded)])
    return {
        "scenario": asdict(run.scenario),
        "complete": run.is_complete,
        "seconds": duration,
        "succeeded": len(succeeded),
        "failed": len(run.records) - len(succeeded),
        "prompt_tokens": num_prompt_tokens,
        "cached_tokens": sum(cached_counts) if cached_counts else None,
        "output_tokens": num_output_tokens,
        "requests_per_second": len(succeeded) / duration,
        "prompt_tokens_per_second": num_prompt_tokens / duration,
        "output_tokens_per_second": num_output_tokens / duration,
        "goodput_per_second": num_within_slo / duration,
        "goodput_share": num_within_slo / len(run.records),
        **{key: compute_percentiles([row[key] for row in rows if row[key] is not None]) for key in _LATENCY_KEYS},
        "between_events": compute_percentiles(event_intervals),
        "sent_late": compute_percentiles([record.send_time - record.arrival_time for record in run.records]),
        "server": run.metrics_poller.summarize() if run.metrics_poller else None,
        "errors": dict(Counter(record.error for record in run.records if record.error).most_common()),
    }
