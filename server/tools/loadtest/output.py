"""Formats a load test's results as tables, JSON and CSV."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cache.common.units import format_size
from server.tools.loadtest.runner import ScenarioRun
from server.tools.loadtest.summary import build_request_row
from server.tools.reporting.files import write_json, write_text
from server.tools.reporting.tables import MISSING, create_console, format_number, print_table
from server.tools.slo import LatencySLO, format_max_rate

SEND_DELAY_WARNING_SECONDS = 0.05

_PERCENTILES = ("p50", "p90", "p95", "p99")
_THROUGHPUT_HEADER = (
    "Load",
    "Tokens\nin",
    "out",
    "Requests\nsucceeded",
    "failed",
    "req/s",
    "Output\ntokens/s",
    "Goodput\nreq/s",
    "share",
)
_LATENCY_HEADER = ("Load", "TTFT\np50", "p90", "p95", "p99", "TPOT\np50", "p90", "p95", "p99", "ITL\nmax")
_SERVER_HEADER = (
    "Load",
    "Peak\ncache",
    "Of\nbudget",
    "Running",
    "Waiting",
    "Prefix\nhits",
    "Preemptions",
    "Accepted\ntokens",
)


def print_report(report: dict[str, Any], runs: Sequence[ScenarioRun]) -> None:
    labeled_results = list(zip(_format_run_labels(runs), report["results"], strict=True))
    targets = LatencySLO(**report["targets"]).describe()
    print_table(
        "Throughput",
        _THROUGHPUT_HEADER,
        [[label, *_format_throughput_cells(result)] for label, result in labeled_results],
        f"Goodput counts requests with {targets}.",
    )
    print_table(
        "Latency in ms",
        _LATENCY_HEADER,
        [[label, *_format_latency_cells(result)] for label, result in labeled_results],
    )
    server_rows = [[label, *_format_server_cells(result)] for label, result in labeled_results if result["server"]]
    if server_rows:
        note = "Accepted tokens is the share of output tokens that came from speculative decoding."
        print_table("Server", _SERVER_HEADER, server_rows, note)
    console = create_console()
    send_delay = max(result["sent_late"]["p90"] for result in report["results"])
    if send_delay > SEND_DELAY_WARNING_SECONDS:
        console.print(f"\nThis process was short of CPU: latencies include its send delay, {send_delay:.2f} s at p90.")
    if "max_rate" in report:
        console.print(f"\nThe highest rate with {targets} at p95, in requests a second: {format_max_rate(report)}")
    if not all(run.is_complete for run in runs):
        console.print("\n* Incomplete run: only the requests that had ended are counted.")


def print_errors(report: dict[str, Any]) -> None:
    error_counts: Counter[str] = Counter()
    for result in report["results"]:
        error_counts.update(result["errors"])
    for message, count in error_counts.most_common():
        create_console(stderr=True).print(f"{count:>6} × {message}", style="red")


def write_report(report: dict[str, Any], runs: Sequence[ScenarioRun], output_directory: Path) -> None:
    write_json(output_directory / "loadtest.json", report)
    summary_rows = [{"run": index} | _flatten_result(result) for index, result in enumerate(report["results"])]
    _write_csv(output_directory / "summary.csv", summary_rows)
    # Every `error` cell starts with our own text, so a server's message can't become a spreadsheet formula.
    request_rows = [
        {"run": index} | build_request_row(record, run.start_time)
        for index, run in enumerate(runs)
        for record in run.records
    ]
    _write_csv(output_directory / "requests.csv", request_rows)


def _format_run_labels(runs: Sequence[ScenarioRun]) -> list[str]:
    """Label each run with its load, and with the lengths that differ between `runs`."""
    labels = [run.scenario.load_label for run in runs]
    for field_name, suffix in (("prefix_tokens", "shared"), ("prompt_tokens", "in"), ("output_tokens", "out")):
        lengths = [getattr(run.scenario, field_name) for run in runs]
        if len(set(lengths)) > 1:
            labels = [f"{label}, {length} {suffix}" for label, length in zip(labels, lengths, strict=True)]
    return [label if run.is_complete else f"{label}*" for label, run in zip(labels, runs, strict=True)]


def _format_throughput_cells(result: dict[str, Any]) -> list[str]:
    num_succeeded = result["succeeded"]
    mean_lengths = [MISSING, MISSING]
    if num_succeeded:
        mean_lengths = [f"{result[key] / num_succeeded:,.0f}" for key in ("prompt_tokens", "output_tokens")]
    return [
        *mean_lengths,
        f"{num_succeeded:,}",
        f"{result['failed']:,}",
        format_number(result["requests_per_second"]),
        format_number(result["output_tokens_per_second"]),
        format_number(result["goodput_per_second"]),
        f"{result['goodput_share']:.0%}",
    ]


def _format_latency_cells(result: dict[str, Any]) -> list[str]:
    latencies = [result[key][percentile] for key in ("first_token", "between_tokens") for percentile in _PERCENTILES]
    latencies.append(result["between_events"]["max"])
    return [format_number(seconds, scale=1000) for seconds in latencies]


def _format_server_cells(result: dict[str, Any]) -> list[str]:
    server = result["server"]
    return [
        format_size(server["peak_cache_bytes"]),
        f"{server['peak_cache_bytes'] / max(1, server['budget_bytes']):.0%}",
        f"{server['peak_running']:,}",
        f"{server['peak_waiting']:,}",
        f"{server['prefix_hit_tokens'] / max(1, server['prefix_query_tokens']):.0%}",
        f"{server['preemptions']:,}",
        f"{server['guessed_tokens'] / max(1, result['output_tokens']):.0%}",
    ]


def _flatten_result(result: dict[str, Any]) -> dict[str, Any]:
    """Convert `result` to a row of summary.csv. A key that the scenario has too gets the prefix `total_`."""
    row = dict(result["scenario"])
    for key, value in result.items():
        if key in row:
            row[f"total_{key}"] = value
        elif not isinstance(value, dict):
            row[key] = value
        elif key not in ("scenario", "errors"):
            row |= {f"{key}_{nested_key}": nested_value for nested_key, nested_value in value.items()}
    row.pop("server", None)
    return row


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    buffer = io.StringIO()
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(buffer, column_names)
    writer.writeheader()
    for row in rows:
        writer.writerow({name: round(value, 6) if isinstance(value, float) else value for name, value in row.items()})
    write_text(path, buffer.getvalue())
