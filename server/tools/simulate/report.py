"""Formats a simulation's results as tables and as an HTML page."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, PercentFormatter

from server.tools.reporting import plots
from server.tools.reporting.files import write_json, write_text
from server.tools.reporting.html import render_page
from server.tools.reporting.tables import create_console, format_number, print_table
from server.tools.simulate.sizes import SizeFormat
from server.tools.slo import format_max_rate

Run = dict[str, Any]

_SERIES_COLORS = (plots.BLUE, plots.ORANGE, plots.GREEN, plots.PURPLE, plots.RED, plots.OLIVE)
_SERIES_MARKERS = "os^Dv"


class _Table(NamedTuple):
    key: str
    title: str
    header: list[str]
    rows: list[list[str]]


def print_report(report: dict[str, Any]) -> None:
    for table in _build_tables(report["runs"]):
        print_table(table.title, table.header, table.rows)
    console = create_console()
    console.print()
    for note in report["notes"]:
        console.print(note)
    print_warnings(report)


def print_warnings(report: dict[str, Any]) -> None:
    for warning in _list_warnings(report):
        create_console(stderr=True).print(warning, style="bold")


def write_report(report: dict[str, Any], output_directory: Path) -> None:
    write_json(output_directory / "report.json", report)
    runs = report["runs"]
    charts = [
        _draw_budget_curve(runs, "Hit rate, as a share of prompt tokens", lambda run: run["hit_rate"], is_share=True),
        _draw_budget_curve(runs, "TTFT at p95, in seconds", lambda run: run["first_token"]["p95"], is_share=False),
    ]
    page = render_page(
        "server.tools.simulate",
        "report.html",
        report=report,
        charts=charts,
        tables=_build_tables(runs),
        warnings=_list_warnings(report),
    )
    write_text(output_directory / "report.html", page)


def _list_warnings(report: dict[str, Any]) -> list[str]:
    warnings = []
    duration = report["trace"]["seconds"]
    if overloaded := [run for run in report["runs"] if run["overloaded"]]:
        seconds = max(run["seconds"] for run in overloaded)
        warnings.append(
            f"* Overloaded: requests arrive faster than this hardware and budget serve them, so the trace's "
            f"{duration:,.0f} s take up to {seconds:,.0f} s and the queue keeps growing. Spread the arrivals with a "
            f"--time-scale more than {seconds / duration:.2g} times as large, or describe faster hardware."
        )
    if any(run["rejected"] for run in report["runs"]):
        warnings.append(
            "Rejected requests are too long for the budget or for --max-context. The other columns leave them out."
        )
    return warnings


def _build_tables(runs: list[Run]) -> list[_Table]:
    format_size = _choose_size_format(runs).format_size
    cache_columns: dict[str, Callable[[Run], str]] = {
        "Hit rate": lambda run: f"{run['hit_rate']:.1%}",
        "Peak active": lambda run: format_size(run["peak_active_bytes"]),
        "Peak used": lambda run: format_size(run["peak_used_bytes"]),
        "Preemptions": lambda run: f"{run['preemptions']:,}",
        "Rejected": lambda run: f"{run['rejected']:,}",
    }
    if any(run["tier_hit_tokens"] for run in runs):
        cache_columns["From tiers"] = _format_tier_share
    latency_columns: dict[str, Callable[[Run], str]] = {
        "Peak\nrunning": lambda run: f"{run['peak_running']:,}",
        "Peak\nwaiting": lambda run: f"{run['peak_waiting']:,}",
    }
    for name, key in (("Queue", "queue"), ("TTFT", "first_token"), ("TPOT", "between_tokens")):
        for percentile in ("p50", "p95"):
            latency_columns[f"{name}\n{percentile}"] = _create_latency_formatter(key, percentile)
    if "max_rate" in runs[0]:
        latency_columns["Max\nrate"] = format_max_rate
    return [
        _build_table("cache", "Cache", cache_columns, runs),
        _build_table("latency", "Queueing and latency, in ms", latency_columns, runs),
    ]


def _choose_size_format(runs: list[Run]) -> SizeFormat:
    keys = ("cache_budget_bytes", "host_cache_budget_bytes", "disk_cache_budget_bytes")
    return SizeFormat(run[key] for run in runs for key in keys)


def _format_tier_share(run: Run) -> str:
    return f"{sum(run['tier_hit_tokens'].values()) / max(1, run['prompt_tokens']):.1%}"


def _create_latency_formatter(key: str, percentile: str) -> Callable[[Run], str]:
    return lambda run: format_number(run[key][percentile], scale=1000)


def _build_table(key: str, title: str, columns: dict[str, Callable[[Run], str]], runs: list[Run]) -> _Table:
    size_format = _choose_size_format(runs)
    rows = []
    for run in runs:
        label = _format_series(run, size_format) + ("*" if run["overloaded"] else "")
        cells = [format_cell(run) for format_cell in columns.values()]
        rows.append([label, size_format.format_size(run["cache_budget_bytes"]), *cells])
    return _Table(key=key, title=title, header=["Strategy", "Budget", *columns], rows=rows)


def _format_series(run: Run, size_format: SizeFormat) -> str:
    """Name everything but the budget that distinguishes `run`."""
    parts = [run["strategy"]]
    for tier in ("host", "disk"):
        if budget_bytes := run[f"{tier}_cache_budget_bytes"]:
            parts.append(f"{size_format.format_size(budget_bytes)} {tier}")
    return " + ".join(parts)


def _draw_budget_curve(runs: list[Run], title: str, get_value: Callable[[Run], float | None], is_share: bool) -> Figure:
    """The axis is logarithmic. An unlimited budget is drawn at its right end, after a dotted segment."""
    figure, (axes,) = plots.create_panels()
    size_format = _choose_size_format(runs)
    budgets = sorted({run["cache_budget_bytes"] for run in runs} - {None})
    unlimited_position = 1.0
    if budgets:
        unlimited_position = budgets[-1] * max(2, (budgets[-1] / budgets[0]) ** 0.3)
    labels = {budget: size_format.format_size(budget) for budget in budgets}
    if any(run["cache_budget_bytes"] is None for run in runs):
        labels[unlimited_position] = "unlimited"

    series: dict[str, dict[float, float]] = {}
    for run in runs:
        if (value := get_value(run)) is not None:
            series.setdefault(_format_series(run, size_format), {})[run["cache_budget_bytes"] or unlimited_position] = (
                value
            )
    styles = zip(itertools.cycle(_SERIES_COLORS), itertools.cycle(_SERIES_MARKERS))
    for (name, values), (color, marker) in zip(series.items(), styles, strict=False):
        positions = sorted(values)
        finite_positions = [position for position in positions if position != unlimited_position]
        axes.plot(positions, [values[each] for each in positions], ":", color=color, marker=marker, clip_on=False)
        axes.plot(finite_positions, [values[each] for each in finite_positions], color=color, marker=marker, label=name)

    axes.set_title(title)
    axes.set_xlabel("Cache budget")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(FixedLocator(_select_ticks(list(labels))))
    plots.set_tick_format(axes.xaxis, lambda position: labels.get(position, ""))
    if is_share:
        axes.set_ylim(0, max(0.01, *(1.1 * run["hit_rate"] for run in runs)))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif series:
        plots.set_log_y_axis(axes, "")
    if series:
        plots.add_legend(figure, axes, num_columns=2)
    return figure


def _select_ticks(positions: list[float]) -> list[float]:
    """Keep those of the ascending `positions` whose labels don't overlap on a logarithmic axis."""
    min_ratio = (positions[-1] / positions[0]) ** (1 / 7)
    ticks = [positions[-1]]
    for position in reversed(positions[:-1]):
        if position * min_ratio <= ticks[-1]:
            ticks.append(position)
    return ticks
